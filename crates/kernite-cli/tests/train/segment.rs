//! Training on masks, and predicting them.

use std::fs::{self, File};
use std::path::Path;

use image::{GrayImage, ImageBuffer, Luma, Rgb, RgbImage};
use tempfile::{TempDir, tempdir};

use crate::{fails, json_lines, kernite, metrics, succeeds};

const MODEL: &str = r#"
input = [3, 24, 24]
layers = [{ type = "conv", channels = 8, kernel = 3, padding = 1 }, { type = "relu" }, { type = "conv", channels = 3, kernel = 1 }]"#;
const TRAIN: &str = "train --model maps.toml --data data --batch-size 2 --rate 0.02";

/// A band of class 1 on the left and a block of class 2 at the lower right, so that a stray flip or crop shows.
fn mask(number: u32) -> GrayImage {
    let (width, height) = (60 + 3 * number, 70 - 2 * number);
    let class = |x, y| if x < 14 + number { 1 } else { 2 * u8::from(x > width / 2 && y > height / 2) };
    GrayImage::from_fn(width, height, |x, y| Luma([class(x, y)]))
}

/// Twelve pictures whose colours tell their classes.
fn workshop(save_mask: impl Fn(&GrayImage, &Path)) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("maps.toml"), MODEL).unwrap();
    let [images, masks] = ["images", "masks"].map(|name| folder.path().join("data").join(name));
    [&images, &masks].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    for (number, mask) in (0..12).map(|number| (number, mask(number))) {
        let pixel =
            |x, y| Rgb([0, 1, 2].map(|class| ((x * 7 + y * 5) % 60) as u8 + 150 * u8::from(mask[(x, y)][0] == class)));
        RgbImage::from_fn(mask.width(), mask.height(), pixel).save(images.join(format!("{number}.v2.jpg"))).unwrap();
        save_mask(&mask, &masks.join(format!("{number}.v2.png")));
    }
    folder
}

fn as_grey(mask: &GrayImage, path: &Path) {
    mask.save(path).unwrap();
}

fn recoded(mask: &GrayImage, values: [u8; 3]) -> GrayImage {
    GrayImage::from_fn(mask.width(), mask.height(), |x, y| Luma([values[usize::from(mask[(x, y)][0])]]))
}

#[test]
fn each_loss_learns_masks_that_are_predicted_at_their_own_size() {
    let workshop = workshop(as_grey);
    let folder = workshop.path();
    for loss in ["cross-entropy", "binary-cross-entropy", "dice"] {
        succeeds(&mut kernite(folder, &format!("{TRAIN} --epochs 12 --loss {loss} --out {loss}")));
        let last = metrics(&folder.join(loss)).pop().unwrap();
        assert!(last["test_mean_iou"].as_f64().unwrap() > 0.85, "{loss}: {last}");
    }
    assert!(fs::read_to_string(folder.join("dice/report.html")).unwrap().contains("alt=\"prediction\""));
    succeeds(&mut kernite(folder, "predict --model dice --out found data/images"));
    for number in 0..12 {
        let (found, right) = (image::open(folder.join(format!("found/{number}.v2.png"))).unwrap(), mask(number));
        let found = found.as_luma8().unwrap();
        assert_eq!(found.dimensions(), right.dimensions());
        assert!(found.iter().zip(right.iter()).filter(|(found, right)| found != right).count() < right.len() / 15);
    }
    let scores = &json_lines(&succeeds(&mut kernite(folder, "eval --model dice --data data --json")))[0];
    assert!(scores["examples"] == 12 && scores["mean_iou"].as_f64().unwrap() > 0.85, "{scores}");

    fails(&mut kernite(folder, "predict --model dice --out found found"), &["would replace the picture"]);
    fails(&mut kernite(folder, "predict --model dice --out other found data/images"), &["would both be"]);
}

#[test]
fn masks_give_the_same_weights_however_they_are_stored() {
    let weights = |save_mask: &dyn Fn(&GrayImage, &Path)| {
        let folder = workshop(save_mask);
        succeeds(&mut kernite(folder.path(), &format!("{TRAIN} --epochs 1 --out run")));
        fs::read(folder.path().join("run/model.safetensors")).unwrap()
    };
    let as_palette = |mask: &GrayImage, path: &Path| {
        let mut encoder = png::Encoder::new(File::create(path).unwrap(), mask.width(), mask.height());
        encoder.set_color(png::ColorType::Indexed);
        encoder.set_depth(png::BitDepth::Two);
        encoder.set_palette(&[9, 9, 9, 128, 0, 0, 0, 128, 0][..]);
        let byte = |four: &[u8]| four.iter().zip([6, 4, 2, 0]).map(|(class, shift)| class << shift).sum();
        let packed: Vec<u8> = mask.chunks(mask.width() as usize).flat_map(|row| row.chunks(4).map(byte)).collect();
        encoder.write_header().unwrap().write_image_data(&packed).unwrap();
    };
    let as_wide_tiff = |mask: &GrayImage, path: &Path| {
        let wide = ImageBuffer::from_fn(mask.width(), mask.height(), |x, y| Luma([u16::from(mask[(x, y)][0])]));
        wide.save(path.with_extension("TIF")).unwrap();
    };
    let as_rgba =
        |mask: &GrayImage, path: &Path| image::DynamicImage::from(mask.clone()).to_rgba8().save(path).unwrap();
    let plain = weights(&as_grey);
    assert!(weights(&as_palette) == plain && weights(&as_wide_tiff) == plain && weights(&as_rgba) == plain);

    let [ones, whites, ignored] = [[0, 1, 1], [0, 255, 255], [0, 1, 255]]
        .map(|values| weights(&|mask, path| as_grey(&recoded(mask, values), path)));
    assert!(ones == whites && ones != ignored);
}

#[test]
fn soft_edges_get_a_warning() {
    let disc = |x: u32, y: u32| Luma([(128.0 * (23.0 - (x as f32 - 30.3).hypot(y as f32 - 24.1))) as u8]);
    let workshop = workshop(|mask, path| as_grey(&GrayImage::from_fn(mask.width(), mask.height(), disc), path));
    let output = kernite(workshop.path(), &format!("{TRAIN} --epochs 1")).output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("black and white with soft edges"));
}

#[test]
fn a_missing_or_misfitting_mask_is_named_before_training() {
    let workshop = workshop(as_grey);
    let (folder, file) = (workshop.path(), workshop.path().join("data/masks/7.v2.png"));
    let refused = |words: &[&str]| fails(&mut kernite(folder, TRAIN), &[words, &["7.v2"]].concat());
    fails(&mut kernite(folder, "train --data data"), &["masks", "unet"]);
    as_grey(&mask(3), &file);
    refused(&["69 x 64", "81 x 56"]);
    fs::copy(folder.join("data/images/7.v2.jpg"), &file).unwrap();
    refused(&["JPEG"]);
    RgbImage::from_pixel(81, 56, Rgb([128, 0, 0])).save(&file).unwrap();
    refused(&["colour"]);
    fs::write(&file, "junk").unwrap();
    refused(&["mask"]);
    fs::remove_file(&file).unwrap();
    refused(&["has no mask"]);
    assert!(!folder.join("runs").exists());
}

#[test]
fn masks_resume_exactly_with_every_option() {
    let workshop = workshop(as_grey);
    let options = "--loss dice --balance --mixup 0.4 --color-jitter 0.3 --label-smoothing 0.1 --no-flip";
    crate::options::assert_resumes_exactly(workshop.path(), &format!("{TRAIN} {options}"));
}

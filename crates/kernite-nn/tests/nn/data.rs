//! IDX files and picture folders, as people have them.

use std::fs;
use std::io::Write;
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::webp::WebPEncoder;
use image::{DynamicImage, ImageEncoder, ImageFormat, Rgb, RgbImage, Rgba, RgbaImage};
use kernite_nn::layer::Layer;
use kernite_nn::{Dataset, Loss, Model, Precision, Predictor, Result, Weights};
use tempfile::tempdir;

use crate::{assert_close, assert_fails, cpu};

fn open(folder: &Path, loss: Loss) -> Result<(Dataset, Vec<String>)> {
    let mut warnings = Vec::new();
    Ok((Dataset::open(folder, loss, 0, &mut |warning| warnings.push(warning))?, warnings))
}

fn idx(sizes: &[u32], values: &[u8]) -> Vec<u8> {
    let header = sizes.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, sizes.len() as u8].into_iter().chain(header).chain(values.iter().copied()).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn idx_files_load_in_any_packing_and_faults_name_the_file() {
    let files = [
        ("train-images-idx3-ubyte.gz", gzip(&idx(&[3, 2, 4], &[9; 24]))),
        ("train-labels.idx1-ubyte", idx(&[3], &[0, 2, 1])),
        ("t10k-images-idx3-ubyte", idx(&[1, 2, 4], &[7; 8])),
        ("t10k-images-idx3-ubyte.gz", gzip(&idx(&[1, 2, 4], &[7; 8]))),
        ("t10k-labels-idx1-ubyte.gz", idx(&[1], &[2])),
    ];
    let with = |changed: usize, bytes: &[u8]| {
        let folder = tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
        fs::write(folder.path().join(files[changed].0), bytes).unwrap();
        open(folder.path(), Loss::CrossEntropy)
    };
    let (data, _) = with(0, &files[0].1).unwrap();
    assert_eq!(
        (data.train().len(), data.test().len(), data.test().shape(), data.classes().len()),
        (3, 1, Some([1, 2, 4]), 3)
    );

    let faults = [
        (0, files[0].1[..files[0].1.len() - 4].to_vec(), "truncated"),
        (0, idx(&[3, 2, 4], &[9; 23]), "23 of 24"),
        (0, idx(&[3, 2, 4], &[9; 25]), "more than"),
        (0, idx(&[u32::MAX; 3], &[]), "expected 1 to"),
        (0, b"<html>".to_vec(), "not an IDX file"),
        (1, idx(&[2], &[0, 2]), "3 pictures"),
        (2, idx(&[1, 4, 2], &[7; 8]), "[1, 4, 2]"),
        (4, idx(&[1], &[200]), "label 200"),
    ];
    for (file, bytes, words) in faults {
        assert_fails(with(file, &bytes), &[files[file].0, words]);
    }
}

/// Four flat quarters, which survive JPEG.
fn quarters() -> DynamicImage {
    RgbImage::from_fn(32, 32, |x, y| Rgb([40 + 150 * (x / 16) as u8, 60 + 120 * (y / 16) as u8, 90])).into()
}

fn encoded(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// The input that a model gets from a picture file.
fn seen(bytes: &[u8]) -> Result<Vec<f32>> {
    let (folder, model) = (tempdir().unwrap(), Model::new([3, 2, 2], [Layer::relu()])?);
    let path = folder.path().join("picture.JPG");
    fs::write(&path, bytes).unwrap();
    Ok(Predictor::new(&cpu(), &model, &Weights::default(), 1, Precision::F32)?.predict(&[path])?.remove(0)?.output)
}

#[test]
fn every_encoding_of_a_picture_gives_the_same_input() {
    let png = |image: DynamicImage| seen(&encoded(&image, ImageFormat::Png)).unwrap();
    let expected = png(quarters());
    assert!(expected[0] + 0.3 < expected[1] && expected[4] + 0.3 < expected[6]);
    for image in [quarters().to_rgba8().into(), quarters().to_rgb16().into(), quarters().to_rgba16().into()] {
        assert_eq!(png(image), expected);
    }
    for format in
        [ImageFormat::Bmp, ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Jpeg, ImageFormat::Tiff, ImageFormat::Pnm]
    {
        assert_close(&format!("{format:?}"), &seen(&encoded(&quarters(), format)).unwrap(), &expected, 0.02);
    }
    let grey = DynamicImage::from(quarters().to_luma8());
    for image in [grey.clone(), grey.to_luma16().into(), grey.to_luma_alpha8().into()] {
        assert_eq!(png(image), png(grey.to_rgb8().into()));
    }
    assert_eq!(png(RgbaImage::from_pixel(1, 5, Rgba([9, 9, 9, 0])).into()), [1.0; 12]);
}

#[test]
fn a_picture_is_upright_wherever_its_orientation_is_written() {
    let (expected, turned) = (seen(&encoded(&quarters(), ImageFormat::Png)).unwrap(), quarters().rotate270());
    let exif = &b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"[..];
    let as_long = &b"II*\0\x08\0\0\0\x01\0\x12\x01\x04\0\x01\0\0\0\x06\0\0\0\0\0\0\0"[..];
    let named = [b"Exif\0\0", exif].concat();
    let mut files = Vec::new();
    for exif in [exif, as_long, &named] {
        let (mut jpeg, mut webp) = (Vec::new(), Vec::new());
        let mut encoders = (JpegEncoder::new(&mut jpeg), WebPEncoder::new_lossless(&mut webp));
        encoders.0.set_exif_metadata(exif.into()).and(encoders.1.set_exif_metadata(exif.into())).unwrap();
        turned.write_with_encoder(encoders.0).and(turned.write_with_encoder(encoders.1)).unwrap();
        files.extend([jpeg, webp]);
    }

    let (png, jpeg) = (encoded(&turned, ImageFormat::Png), encoded(&turned, ImageFormat::Jpeg));
    let digits: String = named.iter().map(|byte| format!("{byte:02x}")).collect();
    let profile = format!("\nexif\n      32\n{}\n{}\n", &digits[..30], &digits[30..]);
    let mut packed = flate2::write::ZlibEncoder::new(b"zTXtRaw profile type APP1\0\0".to_vec(), Default::default());
    packed.write_all(profile.as_bytes()).unwrap();
    for chunk in [
        [b"eXIf", exif].concat(),
        [b"eXIf", &named[..]].concat(),
        [b"tEXtRaw profile type exif\0", profile.as_bytes()].concat(),
        packed.finish().unwrap(),
        b"iTXtXML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>6</tiff:Orientation>".to_vec(),
    ] {
        let mut sum = flate2::Crc::new();
        sum.update(&chunk);
        let chunk = [&(chunk.len() as u32 - 4).to_be_bytes(), &chunk[..], &sum.sum().to_be_bytes()].concat();
        // After the header, and after the pixels.
        files.extend([33, png.len() - 12].map(|at| [&png[..at], &chunk, &png[at..]].concat()));
    }
    let xmp = b"http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation=\"6\"/>";
    files.push([&jpeg[..2], &[0xff, 0xe1, 0, xmp.len() as u8 + 2], xmp, &jpeg[2..]].concat());

    // The size, 8-bit RGB from byte 256, the orientation, three samples, and one strip.
    let tags = [(256u16, 32u16), (257, 32), (258, 8), (262, 2), (273, 256), (274, 6), (277, 3), (278, 32), (279, 3072)];
    let mut tiff = b"II*\0\x08\0\0\0\x09\0".to_vec();
    tiff.extend(tags.into_iter().flat_map(|(tag, value)| [tag, 3, 1, 0, value, 0]).flat_map(u16::to_le_bytes));
    tiff.resize(256, 0);
    files.push([&tiff, turned.as_bytes()].concat());

    for (number, file) in files.iter().enumerate() {
        assert_close(&format!("file {number}"), &seen(file).unwrap(), &expected, 0.02);
    }
}

#[test]
fn a_jpeg_without_its_end_marker_is_read_only_if_it_is_whole() {
    let grain =
        RgbImage::from_fn(24, 16, |x, y| Rgb([x * 37 + y * y * 11, x * x * 7, x * y * 5].map(|value| value as u8)));
    let whole = encoded(&grain.into(), ImageFormat::Jpeg);
    let (scans, expected) = (&whole[..whole.len() - 2], seen(&whole).unwrap());
    for trailer in [&b""[..], &[0; 500], b"Image_UTC_Data1580000000SEFT", b"\xff\xe1\xff\xd8\x01", &[0xff; 9]] {
        assert_eq!(seen(&[scans, trailer].concat()).unwrap(), expected, "{trailer:?}");
    }
    // Within the last blocks, a zero from the padding can be a valid end.
    let cuts = (2..200).step_by(7).map(|lost| (lost, 0)).chain((200..400).step_by(7).map(|lost| (lost, 500)));
    for (len, padding) in cuts.map(|(lost, padding)| (scans.len() - lost, padding)) {
        assert_fails(seen(&[&scans[..len], &vec![0; padding]].concat()), &["picture.JPG"]);
    }
}

#[test]
fn cut_and_oversized_pictures_are_refused() {
    for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Pnm] {
        let bytes = encoded(&quarters(), format);
        assert_fails(seen(&bytes[..bytes.len() - 30]), &["picture.JPG"]);
    }
    assert_fails(seen(&encoded(&quarters().to_rgb32f().into(), ImageFormat::Tiff)), &["floating-point"]);
    let mut huge = encoded(&quarters(), ImageFormat::Bmp);
    huge[18..26].copy_from_slice(&[20_000u32.to_le_bytes(); 2].concat());
    assert_fails(seen(&huge), &["20000 x 20000", "limit"]);
}

fn folder_of(names: impl IntoIterator<Item = String>) -> tempfile::TempDir {
    let (folder, picture) = (tempdir().unwrap(), encoded(&quarters(), ImageFormat::Jpeg));
    for name in names {
        let path = folder.path().join(&name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, if name.contains("pic") { &picture[..] } else { b"junk" }).unwrap();
    }
    folder
}

#[test]
fn a_folder_is_split_by_class_and_its_junk_left_out() {
    let pictures = (0..10).flat_map(|n| [format!("crème brûlée/pic{n}.JPG"), format!("train/2019/pic {n}.jpeg")]);
    let junk = [
        ".DS_Store",
        "train/Thumbs.db",
        "train/._pic.jpg",
        "__MACOSX/pic.jpg",
        "train/broken.png",
        "notes/a.txt",
        "pic.jpg",
    ];
    let (data, warnings) = open(folder_of(pictures.chain(junk.map(String::from))).path(), Loss::CrossEntropy).unwrap();
    assert_eq!(
        (data.classes(), data.train().len(), data.test().len()),
        (&["crème brûlée".into(), "train".into()][..], 16, 4)
    );
    assert_eq!(warnings.len(), 3, "{warnings:?}");
    assert!(
        ["notes", "pic.jpg", "broken.png"].iter().zip(&warnings).all(|(name, warning)| warning.contains(name)),
        "{warnings:?}"
    );
}

#[test]
fn folders_may_bring_their_own_split_or_be_flat() {
    let sizes = |names: &[&str], loss| {
        open(folder_of(names.iter().map(|name| format!("{name}pic.jpg"))).path(), loss)
            .map(|(data, _)| [data.train().len(), data.test().len()])
    };
    assert_eq!(
        sizes(&["Train/a/", "Train/b/", "val/b/1", "val/b/2", "val/b/3", "test/"], Loss::CrossEntropy).unwrap(),
        [2, 3]
    );
    assert_eq!(sizes(&["1", "2", "3", "4", "more/5"], Loss::SquaredError).unwrap(), [4, 1]);
    assert_fails(sizes(&["1", "2"], Loss::CrossEntropy), &["subfolders"]);
    assert_fails(sizes(&["train/a/", "train/b/", "test/c/"], Loss::CrossEntropy), &["\"c\""]);
    assert_fails(sizes(&["a/", "b/"], Loss::CrossEntropy), &["too few"]);
    assert_fails(sizes(&[], Loss::CrossEntropy), &["neither"]);
}

#[test]
fn a_test_folder_without_classes_gives_way_to_a_share_of_the_training_one() {
    let open_with = |tests: &[&str]| {
        let train = (0..10).map(|n| format!("train/{}/pic{n}.jpg", n % 2));
        let folder = folder_of(train.chain(tests.iter().map(|name| format!("{name}/pic.jpg"))));
        let (data, warnings) = open(folder.path(), Loss::CrossEntropy).unwrap();
        ([data.train().len(), data.test().len()], warnings.concat())
    };
    for test in ["test", "test/test", "val/images"] {
        let (sizes, warning) = open_with(&[test]);
        assert!(
            sizes == [8, 2] && warning.contains("no folders of classes") && warning.contains("held out"),
            "{warning}"
        );
    }
    assert_eq!(open_with(&["val", "test/1"]), ([10, 1], String::new()));
    assert!(open_with(&["test1"]).1.contains("train as one class"));
}

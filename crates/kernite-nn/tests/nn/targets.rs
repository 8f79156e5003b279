//! Targets stay with their pictures.

use image::{GrayImage, Luma};
use kernite_nn::layer::{Conv, Layer, Linear, Pool};
use kernite_nn::{Array, Examples, Loss, Model, Settings, Trainer};

use crate::{cpu, devices};

const SIDE: usize = 32;
const COUNT: usize = 7;

/// A ramp in the central square, whose slope differs from picture to picture.
fn brightness(picture: usize, row: f64, column: f64) -> f64 {
    0.1 + (0.8 - 0.05 * picture as f64) * column + 0.01 * picture as f64 * row
}

/// The loss of one epoch in which nothing is learnt, on pictures that are twice as wide as their central crop.
fn loss(device: &kernite::Device, layers: Vec<Layer>, target: impl Fn(usize) -> Vec<f32>, settings: Settings) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let paths = Vec::from_iter((0..COUNT).map(|picture| folder.path().join(format!("{picture}.png"))));
    for (picture, path) in paths.iter().enumerate() {
        let pixel = |x: u32, y: u32| {
            let [row, column] = [f64::from(y), f64::from(x) - 32.0].map(|at| (at + 0.5) / 64.0);
            Luma([(255.0 * brightness(picture, row, column)).round() as u8])
        };
        GrayImage::from_fn(128, 64, pixel).save(path).unwrap();
    }
    let model = Model::new([1, SIDE, SIDE], layers).unwrap().with_loss(Loss::SquaredError);
    let mut weights = model.initial_weights(0);
    for (name, array) in weights.clone().iter() {
        weights.insert(name, Array::new(array.sizes(), vec![1.0; array.values().len()]).unwrap());
    }
    let examples = Examples::from_files(paths).with_targets((0..COUNT).flat_map(target).collect());
    Trainer::new(device, &model, &weights, &examples, &settings.batch_size(3).rate(1e-30))
        .unwrap()
        .epoch()
        .unwrap()
        .loss
}

/// Two channels of the picture itself, at `side` by `side`.
fn map(picture: usize, side: usize) -> Vec<f32> {
    let middle = |index: usize| (index as f64 + 0.5) / side as f64;
    Vec::from_iter((0..side * side).map(|at| brightness(picture, middle(at / side), middle(at % side)) as f32))
        .repeat(2)
}

#[test]
fn a_mask_is_cropped_and_flipped_with_its_picture() {
    for (device, scale) in devices().into_iter().map(|device| (device, 1)).chain([(cpu(), 2)]) {
        let layers = || vec![Layer::average_pool(Pool::new(scale)), Conv::new(2, 1).bias(false).into()];
        let [moved, still] = [Settings::new(), Settings::new().augment(false)]
            .map(|settings| loss(&device, layers(), |picture| map(picture, SIDE / scale), settings));
        // Taking the nearest value is off by up to half a step of the ramp. A flip alone would bring 0.07.
        let half_step = 0.4 * scale as f64 / SIDE as f64;
        assert!(still < 1e-5 && still < moved && moved < half_step.powi(2), "{moved} and {still} at 1/{scale}");
    }
}

#[test]
fn pictures_stay_still_for_targets_that_cannot_move() {
    let coordinates = || vec![Linear::new(2).into()];
    let trimmed = || vec![Conv::new(2, 3).into()];
    for (layers, len) in [(&coordinates as &dyn Fn() -> Vec<Layer>, 2), (&trimmed, 2 * 30 * 30)] {
        let [usual, still, moved] = [Settings::new(), Settings::new().augment(false), Settings::new().augment(true)]
            .map(|settings| loss(&cpu(), layers(), |_| vec![0.0; len], settings));
        assert!(usual == still && moved != still, "{usual}, {still} and {moved}");
    }
}

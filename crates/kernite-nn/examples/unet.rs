//! Trains a U-Net to find discs and squares, in a loop of its own that makes up each batch.
//!
//! `cargo run --release -p kernite-nn --example unet [DEVICE]`

use kernite::Device;
use kernite_nn::{Blueprint, Dataset, Examples, Precision, Predictor, Result, Settings, Trainer};

const SIDE: usize = 32;
const BATCH: usize = 8;
const STEPS: usize = 150;

/// Noisy pictures, each with a disc (class 1) or a square (class 2) that are equally bright.
fn shapes(count: usize, state: &mut u64) -> Result<Examples> {
    let mut below = |limit: usize| {
        *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (*state >> 33) as usize % limit
    };
    let (mut pixels, mut masks) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let (class, radius, centre) = (1 + below(2) as u8, 5 + below(4), [8 + below(16), 8 + below(16)]);
        for pixel in 0..SIDE * SIDE {
            let [down, across] = [(pixel / SIDE).abs_diff(centre[0]), (pixel % SIDE).abs_diff(centre[1])];
            let is_inside =
                if class == 1 { down.pow(2) + across.pow(2) < radius.pow(2) } else { down.max(across) < radius };
            pixels.push(below(150) as u8 + 100 * u8::from(is_inside));
            masks.push(class * u8::from(is_inside));
        }
    }
    Examples::from_pixels([1, SIDE, SIDE], &pixels)?.with_masks([SIDE, SIDE], &masks)
}

fn main() -> Result<()> {
    let (device, mut random) = (Device::open(&std::env::args().nth(1).unwrap_or("auto".into()))?, 1);
    let classes = ["ground", "disc", "square"].map(String::from).into();
    let data = Dataset::new(shapes(BATCH, &mut random)?, shapes(64, &mut random)?, classes);
    let (model, weights) = Blueprint::find("unet")?.fit(&data, None, 0)?;

    let mut trainer = Trainer::new(&device, &model, &weights, data.train(), &Settings::new().batch_size(BATCH))?;
    for step in 0..STEPS {
        trainer.set_rate(0.003 * (1.0 - step as f64 / STEPS as f64))?;
        let loss = trainer.step_on(&shapes(BATCH, &mut random)?)?;
        if step % 25 == 0 {
            println!("step {step:3}  loss {loss:.4}");
        }
    }

    let scores = Predictor::new(&device, &model, &trainer.weights()?, 16, Precision::F32)?.evaluate(data.test())?;
    for (class, score) in scores.classes.iter().enumerate() {
        println!("{:6}  IoU {:.2}", model.class(class), score.iou().unwrap_or(0.0));
    }
    Ok(())
}

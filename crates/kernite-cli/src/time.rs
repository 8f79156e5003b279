//! `kernite time`.

use std::io::{self, Write};
use std::time::Instant;

use kernite::{Device, DeviceKind};
use kernite_nn::{Blueprint, Dataset, Examples, Optimizer, Precision, Predictor, Settings, Shape, Trainer};
use serde_json::json;

use crate::profile;

/// The made-up data fills about this many bytes, so that a timed epoch is neither one launch nor a long wait.
const DATA_BYTES: usize = 16 << 20;
const CPU_DATA_BYTES: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 1 << 28;

#[derive(clap::Args)]
pub struct Arguments {
    /// Any model that `train` takes
    #[arg(long, default_value = "cnn")]
    model: String,
    /// The shape of an input [default: that of the model's pictures]
    #[arg(long, value_name = "C,H,W", value_parser = shape)]
    input: Option<Shape>,
    /// The width of a classifier's output [default: 1000, or 2 for unet]
    #[arg(long, value_name = "N")]
    classes: Option<u16>,
    /// Examples in a batch
    #[arg(long, default_value_t = 128, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch_size: u32,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// f32, tf32, bf16 or f64
    #[arg(long, default_value = "f32")]
    precision: Precision,
    /// adam, adamw, amsgrad, sgd or adadelta
    #[arg(long, default_value = "adam")]
    optimizer: Optimizer,
    /// How long to keep measuring
    #[arg(long, default_value_t = 3, value_name = "N")]
    seconds: u64,
    /// Time prediction, from host memory to host memory, instead of training
    #[arg(long)]
    predict: bool,
    /// Print each layer's time too. Waiting for each layer slows the step
    #[arg(long, conflicts_with = "predict")]
    profile: bool,
}

fn shape(text: &str) -> Result<Shape, &'static str> {
    let sizes: Option<Vec<_>> =
        text.split([',', 'x']).map(|size| size.trim().parse::<u16>().ok().map(usize::from)).collect();
    sizes.and_then(|sizes| sizes.try_into().ok()).ok_or("expected channels, height and width, such as 3,224,224")
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let &Arguments { precision, optimizer, seconds, .. } = arguments;
    let classes = arguments.classes.unwrap_or(if arguments.model.eq_ignore_ascii_case("unet") { 2 } else { 1000 });
    let (device, blueprint) = (Device::open(&arguments.device)?, Blueprint::find(&arguments.model)?);
    let (shape, batch) = (arguments.input.unwrap_or(blueprint.picture_input(None)), arguments.batch_size as usize);
    let batch_bytes = shape.into_iter().fold(batch, usize::saturating_mul);
    if !(1..=MAX_BATCH_BYTES).contains(&batch_bytes) {
        return Err(format!("a batch has {batch_bytes} values; expected 1 to {MAX_BATCH_BYTES}").into());
    }
    let data_bytes = if device.kind() == DeviceKind::Cpu { CPU_DATA_BYTES } else { DATA_BYTES };
    let batches = (data_bytes / batch_bytes).clamp(2, 100);
    let pixels: Vec<_> = (0..batches * batch_bytes)
        .map(|index| ((index as u64).wrapping_pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect();
    let labels: Vec<_> = (0..classes.max(1).into()).cycle().take(batches * batch).collect();
    let examples = Examples::from_pixels(shape, &pixels)?.with_labels(&labels)?;
    let data = Dataset::new(examples.clone(), examples, (0..classes).map(|class| class.to_string()).collect());
    let (model, weights) = blueprint.fit(&data, None, 0)?;
    if model.input() != shape {
        return Err(format!("--input is {shape:?}, but the model takes {:?}", model.input()).into());
    }

    let (seconds, layers) = if arguments.predict {
        let predictor = Predictor::new(&device, &model, &weights, batch, precision)?;
        let inputs: Vec<_> = pixels[..batch_bytes].iter().map(|&byte| f32::from(byte) / 255.0).collect();
        (median_seconds(seconds, || predictor.run(&inputs).map(drop))?, Vec::new())
    } else {
        let settings =
            Settings::new().batch_size(batch).precision(precision).optimizer(optimizer).profile(arguments.profile);
        let mut examples = data.train().clone();
        if model.segments() {
            let [_, height, width] = model.output();
            let masks = (0..classes).cycle().take(examples.len() * height * width).map(|class| class as u8);
            examples = Examples::from_pixels(shape, &pixels)?.with_masks([height, width], &Vec::from_iter(masks))?;
        }
        let mut trainer = Trainer::new(&device, &model, &weights, &examples, &settings)?;
        (median_seconds(seconds, || trainer.epoch().map(drop))? / batches as f64, trainer.take_profile()?)
    };
    if arguments.profile {
        eprintln!("{}", profile::table(&layers));
    }
    let rounded = |value: f64| (value * 1e3).round() / 1e3;
    let result = json!({ "device": device.model(), "ms_per_batch": rounded(seconds * 1e3), "images_per_s": rounded(batch as f64 / seconds) });
    Ok(writeln!(io::stdout(), "{result}")?)
}

/// Of at least three runs, so that the first, with its cold caches, never decides.
fn median_seconds(duration: u64, mut work: impl FnMut() -> kernite_nn::Result<()>) -> crate::Result<f64> {
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || began.elapsed().as_secs() < duration {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}

//! `kernite predict`.

use std::io::{self, Write};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use kernite::Device;
use kernite_nn::{Guess, Model, Precision, Prediction, Predictor, find_pictures};
use serde_json::json;

use crate::segment;

/// The pictures that are decoded and run together.
const BATCH: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder or its best.safetensors, a timm model's folder, a Hugging Face id or an ONNX file
    #[arg(long)]
    model: String,
    /// JPEG, PNG, WebP, GIF, BMP, TIFF or PPM files, or folders of them
    #[arg(required = true, value_name = "PICTURE")]
    pictures: Vec<PathBuf>,
    /// For a model that segments: write each picture's classes to FOLDER/NAME.png
    #[arg(long, value_name = "FOLDER", conflicts_with = "raw")]
    out: Option<PathBuf>,
    /// Print one JSON object for each picture
    #[arg(long)]
    json: bool,
    /// Add the model's raw output, such as its logits, to each JSON object
    #[arg(long, requires = "json")]
    raw: bool,
    /// How many classes to list
    #[arg(long, default_value = "5", value_name = "N")]
    top: NonZero<usize>,
    /// auto, cpu, cuda[:N] or opencl[:N]
    #[arg(long, default_value = "auto")]
    device: String,
    /// f32, tf32, bf16 or f64
    #[arg(long, default_value = "f32")]
    precision: Precision,
}

pub fn run(arguments: &Arguments) -> crate::Result {
    let (device, pictures) = (Device::open(&arguments.device)?, pictures(&arguments.pictures)?);
    // Even batches leave the least of the last one empty.
    let batch = pictures.len().div_ceil(pictures.len().div_ceil(BATCH));
    let warn = &mut |warning| eprintln!("warning: {warning}");
    let predictor = Predictor::open(&device, &arguments.model, batch, arguments.precision, warn)?;
    let model = predictor.model();
    if arguments.out.is_some() && !model.segments() {
        return Err(format!("--out writes masks, but {} does not segment", arguments.model).into());
    }
    let mask_files = arguments.out.as_ref().map(|folder| segment::mask_files(folder, &pictures)).transpose()?;
    let mut unread = 0;
    for (start, paths) in (0..).step_by(batch).zip(pictures.chunks(batch)) {
        let mut texts = Vec::new();
        if model.segments() && !arguments.raw {
            for (index, mask) in (start..).zip(predictor.segment(paths)?) {
                let (file, top) = (mask_files.as_ref().map(|files| &files[index]), arguments.top.get());
                mask.iter().zip(file).try_for_each(|(mask, file)| mask.save(file))?;
                texts.push(
                    mask.map(|mask| segment::describe(model, &pictures[index], &mask, file, top, arguments.json)),
                );
            }
        } else {
            let each = paths.iter().zip(predictor.predict(paths)?);
            texts.extend(each.map(|(path, found)| found.map(|found| describe(arguments, model, path, &found))));
        }
        for text in texts {
            match text {
                Ok(text) => writeln!(io::stdout(), "{text}")?,
                Err(error) if pictures.len() == 1 => return Err(error.into()),
                Err(error) => {
                    eprintln!("warning: skipping {error}");
                    unread += 1;
                }
            }
        }
    }
    if unread == 0 { Ok(()) } else { Err(format!("{unread} of {} pictures could not be read", pictures.len()).into()) }
}

/// The files, with each folder's pictures in its place.
fn pictures(paths: &[PathBuf]) -> crate::Result<Vec<PathBuf>> {
    let mut pictures = Vec::new();
    for path in paths {
        let found = if path.is_dir() { find_pictures(path)? } else { vec![path.clone()] };
        if found.is_empty() {
            return Err(format!("{} has no pictures", path.display()).into());
        }
        pictures.extend(found);
    }
    Ok(pictures)
}

fn describe(arguments: &Arguments, model: &Model, path: &Path, prediction: &Prediction) -> String {
    let top = (model.loss().classifies() && !model.segments()).then(|| prediction.top(arguments.top.get()));
    if !arguments.json {
        let line = |guess: &Guess| format!("\n  {:5.1}%  {}", 100.0 * guess.probability, model.class(guess.index));
        let error = prediction.squared_error.map(|error| format!("\n  squared error {error:.5}"));
        return [path.display().to_string()].into_iter().chain(top.iter().flatten().map(line)).chain(error).collect();
    }
    let entry = |&Guess { index, probability, .. }: &Guess| json!({ "index": index, "label": model.class(index), "probability": probability });
    let fields = [
        ("file", Some(json!(path.to_string_lossy()))),
        ("top", top.map(|top| top.iter().map(entry).collect())),
        ("squared_error", prediction.squared_error.map(|error| json!(error))),
        ("output", arguments.raw.then(|| json!(prediction.output))),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect::<serde_json::Value>().to_string()
}

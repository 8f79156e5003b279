//! Running a trained model.

mod engine;

use std::fmt;
use std::path::Path;

use kernite::Device;
use kernite_onnx::ModelFile;

use self::engine::Engine;
use crate::data::picture::{self, Picture};
use crate::data::{Crop, Formats, Loader, in_parallel, len};
use crate::error::{Result, ensure};
use crate::format::Format;
use crate::model::check_shape;
use crate::settings::MAX_BATCH;
use crate::weights::transposed;
use crate::{Blueprint, Loss, Model, Precision, Shape, Weights, onnx, room};

/// A model ready to run. Threads may share one, and then share its weights.
///
/// It runs as an ONNX session. With a custom layer or in f64 it runs the trainer's pass, for one thread at a time.
pub struct Predictor {
    pub(crate) model: Model,
    pub(crate) batch: usize,
    engine: Engine,
}

/// A model's output for one picture.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// In row-major order. A classifier's are its logits.
    pub output: Vec<f32>,
    /// The mean squared difference from the input, if the model is an autoencoder.
    pub squared_error: Option<f64>,
}

/// A class, and the probability that a model gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Guess {
    /// Its index: see [`Model::class`].
    pub index: usize,
    /// From 0 to 1.
    pub probability: f64,
}

impl Prediction {
    /// The likeliest classes, best first.
    pub fn top(&self, count: usize) -> Vec<Guess> {
        let mut order: Vec<_> = (0..self.output.len()).collect();
        order.sort_by(|&a, &b| self.output[b].total_cmp(&self.output[a]));
        let total = log_sum_exp(&self.output);
        let guess = |index| Guess { index, probability: (f64::from(self.output[index]) - total).exp() };
        order.into_iter().take(count).map(guess).collect()
    }
}

impl Predictor {
    /// Plans and compiles for `batch` examples at a time. Any number can then be run.
    pub fn new(device: &Device, model: &Model, weights: &Weights, batch: usize, precision: Precision) -> Result<Self> {
        check_batch(batch)?;
        let engine = Engine::new(device, model, weights, batch, precision)?;
        rehearse(&engine, batch, model.input)?;
        Ok(Self { model: model.clone(), batch, engine })
    }

    /// As [`new`](Self::new), for an ONNX file or a trained model that [`Blueprint::find`] finds.
    pub fn open(
        device: &Device,
        name: &str,
        batch: usize,
        precision: Precision,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        let path = Path::new(name);
        if !path.is_dir() && (name.ends_with(".onnx") || Format::of_file(path) == Some(Format::Onnx)) {
            let in_file = |error: crate::Error| error.in_file(name);
            Format::Onnx.expect(path).map_err(in_file)?;
            return Self::of_file(device, ModelFile::open(path)?, batch, precision, warn).map_err(in_file);
        }
        let (model, weights) = Blueprint::find(name)?.load()?;
        Self::new(device, &model, &weights, batch, precision)
    }

    /// As [`new`](Self::new), for the bytes of an ONNX file that takes a batch of pictures.
    ///
    /// One that lacks the metadata of [`Model::to_onnx`] is taken for an ImageNet classifier, with a warning.
    pub fn from_onnx(
        device: &Device,
        bytes: impl AsRef<[u8]> + Send + 'static,
        batch: usize,
        precision: Precision,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        Self::of_file(device, ModelFile::from_bytes(bytes)?, batch, precision, warn)
    }

    fn of_file(
        device: &Device,
        file: ModelFile,
        mut batch: usize,
        precision: Precision,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        let entries = file.metadata().properties.clone();
        let (engine, input) = Engine::of_file(device, file, precision)?;
        if let Engine::Session { fixed_batch: Some(fixed), .. } = engine {
            batch = fixed;
        }
        check_batch(batch)?;
        check_shape("the input", input)?;
        let output = rehearse(&engine, batch, input)?;
        Ok(Self { model: onnx::described(&entries, [input, output], warn)?, batch, engine })
    }

    /// Its shapes and classes. One from an ONNX file has no layers to train or to run elsewhere.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The outputs for inputs that need no preprocessing. Both are `[example, channel, row, column]`.
    pub fn run(&self, inputs: &[f32]) -> Result<Vec<f32>> {
        let (shape, count) = (self.model.input, inputs.len());
        ensure!(Data: count.is_multiple_of(len(shape)), "{count} values are not a whole number of {shape:?}");
        room::require(2 * size_of::<f32>() * (count / len(shape)) * len(self.model.output()), "the outputs")?;
        let outputs = inputs.chunks(self.batch * len(shape)).map(|batch| self.run_row_major(batch));
        Ok(outputs.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The prediction for each picture, or why it cannot be read. They are decoded in parallel, a batch at a time.
    pub fn predict(&self, pictures: &[impl AsRef<Path> + Sync]) -> Result<Vec<Result<Prediction>>> {
        self.predictions(pictures, |path| picture::read(path.as_ref(), Formats::All))
    }

    /// As [`predict`](Self::predict), from the bytes of each picture's file.
    pub fn predict_bytes(&self, pictures: &[impl AsRef<[u8]> + Sync]) -> Result<Vec<Result<Prediction>>> {
        self.predictions(pictures, |bytes| picture::from_bytes(bytes.as_ref()))
    }

    fn predictions<T: Sync>(
        &self,
        pictures: &[T],
        read: impl Fn(&T) -> Result<Picture> + Sync,
    ) -> Result<Vec<Result<Prediction>>> {
        let (shape, preprocess, mut predictions) = (self.model.input, self.model.framing(), Vec::new());
        picture::check_channels(shape)?;
        let is_autoencoder = self.model.loss == Loss::SquaredError && self.model.output() == shape;
        for pictures in pictures.chunks(self.batch) {
            self.require_room()?;
            let inputs = in_parallel(pictures, |picture| {
                let values = preprocess.normalised(&preprocess.fit(&read(picture)?, shape, Crop::Central));
                Ok(transposed(&values, shape[1] * shape[2], shape[0]).into_owned())
            });
            let outputs = self.run_row_major(&Vec::from_iter(inputs.iter().flatten().map(Vec::as_slice)).concat())?;
            let mut outputs = outputs.chunks(len(self.model.output()));
            predictions.extend(inputs.into_iter().map(|input: Result<Vec<f32>>| {
                let (input, output) = (input?, outputs.next().expect("an output for each input"));
                Ok(Prediction {
                    output: output.into(),
                    squared_error: is_autoencoder.then(|| squared_error(output, &input)),
                })
            }));
        }
        Ok(predictions)
    }

    /// For the inputs and outputs on the host.
    pub(crate) fn require_room(&self) -> Result<()> {
        Loader::<f32>::require_room(self.batch * (len(self.model.input) + len(self.model.output())))
    }

    /// The outputs for at most a batch of inputs, both channels-last.
    pub(crate) fn run_batch(&self, inputs: &[f32]) -> Result<Vec<f32>> {
        let ([channels, height, width], to) = (self.model.input, self.model.output());
        let outputs = self.run_row_major(&transposed(inputs, height * width, channels))?;
        Ok(transposed(&outputs, to[0], to[1] * to[2]).into_owned())
    }

    fn run_row_major(&self, inputs: &[f32]) -> Result<Vec<f32>> {
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let ((outputs, shape), expected) = (self.engine.run(inputs, self.model.input)?, self.model.output());
        ensure!(Model: shape == expected, "the model gives {shape:?} for these inputs, and {expected:?} for others");
        Ok(outputs)
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Predictor({} of {:?} to {:?})", self.batch, self.model.input, self.model.output())
    }
}

fn check_batch(batch: usize) -> Result<()> {
    ensure!(Settings: (1..=MAX_BATCH).contains(&batch), "the batch size is {batch}; expected 1 to {MAX_BATCH}");
    Ok(())
}

/// Runs a batch of zeros, so that planning, compiling and any lack of memory come first. Gives the shape of an output.
fn rehearse(engine: &Engine, batch: usize, input: Shape) -> Result<Shape> {
    Loader::<f32>::require_room(batch * len(input))?;
    Ok(engine.run(&vec![0.0; batch * len(input)], input)?.1)
}

pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let greatest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    greatest + logits.iter().map(|&logit| (f64::from(logit) - greatest).exp()).sum::<f64>().ln()
}

pub(crate) fn squared_error(output: &[f32], target: &[f32]) -> f64 {
    output.iter().zip(target).map(|(output, target)| f64::from(output - target).powi(2)).sum::<f64>()
        / output.len() as f64
}

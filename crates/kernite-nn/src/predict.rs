//! Running a trained model.

use std::fmt;
use std::path::Path;

use kernite::{Device, Recording};

use crate::data::{Crop, Formats, Loader, channels_last, in_parallel, len, picture};
use crate::error::{Result, ensure};
use crate::exec::{Mode, Packed, Parameters, Pass, Pool, Slot, Tape, stages};
use crate::model::{folded, image_desc};
use crate::settings::MAX_BATCH;
use crate::weights::transposed;
use crate::{Loss, Model, Precision, Weights};

/// A model ready to run: batch norms folded, filters packed, and the pass recorded for one batch size.
pub struct Predictor {
    pub(crate) model: Model,
    pub(crate) batch: usize,
    input: Slot,
    output: Slot,
    pass: Recording,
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
        ensure!(Settings: (1..=MAX_BATCH).contains(&batch), "the batch size is {batch}; expected 1 to {MAX_BATCH}");
        let (graph, weights) = folded(model, weights)?;
        let (parameters, stages) = (Parameters::new(device, &graph, precision, &weights)?, stages(&graph, false));
        drop(weights);
        let input = image_desc(precision.dtype(), batch, model.input)?;
        let (input, mut packed) = (Slot::zeros(device, input.dtype(), &[input.len()])?.seen_as(input), Packed::new());
        let mut queue = |pool: &mut Pool| {
            let mode = Mode::Predicting(&mut packed);
            let mut pass = Pass::new(device, &graph, &parameters, precision, mode, pool, input.clone());
            (0..stages.len()).try_for_each(|index| pass.forward(&stages, index, &mut Tape::default()))?;
            Ok::<_, crate::Error>(pass.output())
        };
        let layout = Pool::measure(device, |pool| queue(pool).map(drop))?;
        let mut pool = Pool::new(device, [&layout])?;
        let mut queue = || {
            pool.begin(&layout);
            queue(&mut pool)
        };
        queue()?;
        let mut output = input.clone();
        let pass = device.stream().record(|| queue().map(|recorded| output = recorded))?;
        Ok(Self { model: model.clone(), batch, input, output, pass })
    }

    /// The outputs for inputs that need no preprocessing. Both are `[example, channel, row, column]`.
    pub fn run(&mut self, inputs: &[f32]) -> Result<Vec<f32>> {
        let inputs = channels_last(self.model.input, inputs)?;
        let outputs = inputs.chunks(self.batch * len(self.model.input)).map(|batch| self.run_batch(batch));
        Ok(self.row_major(&outputs.collect::<Result<Vec<_>>>()?.concat()))
    }

    /// The prediction for each picture, or why it cannot be read. They are decoded in parallel, a batch at a time.
    pub fn predict(&mut self, pictures: &[impl AsRef<Path> + Sync]) -> Result<Vec<Result<Prediction>>> {
        let (shape, preprocess, mut predictions) = (self.model.input, &self.model.preprocess, Vec::new());
        picture::check_channels(shape)?;
        for paths in pictures.chunks(self.batch) {
            self.require_room()?;
            let inputs = in_parallel(paths, |path| {
                Ok(preprocess.normalised(&preprocess.fit(
                    &picture::read(path.as_ref(), Formats::All)?,
                    shape,
                    Crop::Central,
                )))
            });
            let outputs = self.run_batch(&inputs.iter().flatten().map(Vec::as_slice).collect::<Vec<_>>().concat())?;
            let mut outputs = outputs.chunks(len(self.model.output()));
            predictions.extend(inputs.into_iter().map(|input: Result<Vec<f32>>| {
                let (input, output) = (input?, outputs.next().expect("an output for each input"));
                let is_autoencoder = self.model.loss == Loss::SquaredError && self.model.output() == shape;
                Ok(Prediction {
                    output: self.row_major(output),
                    squared_error: is_autoencoder.then(|| squared_error(output, &input)),
                })
            }));
        }
        Ok(predictions)
    }

    /// For the inputs and outputs on the host.
    pub(crate) fn require_room(&self) -> Result<()> {
        Loader::<f32>::require_room(self.input.desc.len() + self.output.desc.len())
    }

    /// The outputs for at most a batch of inputs, both channels-last.
    pub(crate) fn run_batch(&self, inputs: &[f32]) -> Result<Vec<f32>> {
        self.input.upload(inputs)?;
        self.pass.replay()?;
        let mut outputs = self.output.download()?;
        outputs.truncate(inputs.len() / len(self.model.input) * len(self.model.output()));
        Ok(outputs)
    }

    fn row_major(&self, outputs: &[f32]) -> Vec<f32> {
        let [channels, height, width] = self.model.output();
        transposed(outputs, height * width, channels).into()
    }
}

impl fmt::Debug for Predictor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Predictor({} to {})", self.input.desc, self.output.desc)
    }
}

pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    let greatest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    greatest + logits.iter().map(|&logit| (f64::from(logit) - greatest).exp()).sum::<f64>().ln()
}

pub(crate) fn squared_error(output: &[f32], target: &[f32]) -> f64 {
    output.iter().zip(target).map(|(output, target)| f64::from(output - target).powi(2)).sum::<f64>()
        / output.len() as f64
}

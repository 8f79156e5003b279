//! Scoring a model on examples with answers.

use crate::data::{Crop, IGNORED, Loader, in_parallel, len};
use crate::exec::{DICE_SMOOTHING, LEAST_WEIGHT};
use crate::predict::{log_sum_exp, squared_error};
use crate::{Examples, Guess, Loss, Model, Predictor, Result};

/// How a model does on a set of examples.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean loss, with no smoothing or balancing.
    pub loss: f64,
    /// The share of examples whose best guess is right, for a classifier, or of pixels, for a model that segments.
    pub accuracy: Option<f64>,
    /// One for each example.
    pub verdicts: Vec<Verdict>,
    /// The mean of the classes' [`iou`](ClassScore::iou), for a model that segments.
    pub mean_iou: Option<f64>,
    /// The mean of the classes' [`recall`](ClassScore::recall).
    pub mean_recall: Option<f64>,
    /// One for each class.
    pub classes: Vec<ClassScore>,
}

/// How a model does on one example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verdict {
    /// Its loss.
    pub loss: f64,
    /// Its label and the best guess, for a classifier.
    pub classified: Option<(usize, Guess)>,
}

/// How a model does on one class, in examples or in pixels of its output.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ClassScore {
    /// Those that are of the class.
    pub actual: u64,
    /// Those that were taken for it.
    pub predicted: u64,
    /// Those that are both.
    pub found: u64,
}

impl ClassScore {
    /// The share of the class that was found, if it has any members.
    pub fn recall(&self) -> Option<f64> {
        share(self.found, self.actual)
    }

    /// The share of those taken for the class that are of it, if any were.
    pub fn precision(&self) -> Option<f64> {
        share(self.found, self.predicted)
    }

    /// Intersection over union, if the class occurs or was predicted.
    pub fn iou(&self) -> Option<f64> {
        share(self.found, self.actual + self.predicted - self.found)
    }
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0), |(sum, count), value| (sum + value, count + 1));
    (count > 0).then(|| sum / f64::from(count))
}

/// A verdict, and each label with the class that it was taken for.
type Outcome = (Verdict, Vec<(usize, usize)>);

impl Predictor {
    /// The loss and the scores on examples with answers.
    pub fn evaluate(&self, examples: &Examples) -> Result<Evaluation> {
        let model = &self.model;
        model.check_examples(examples)?;
        let (shape, preprocess, source) = (model.input, model.framing(), examples.clone());
        let batches = (0..examples.len()).collect::<Vec<_>>().chunks(self.batch).map(Vec::from).collect();
        let loader = Loader::start(batches, len(shape), move |index| source.input(index, shape, &preprocess))?;
        let mut classes = vec![ClassScore::default(); if model.loss.classifies() { model.class_count() } else { 0 }];
        let mut verdicts = Vec::new();
        while verdicts.len() < examples.len() {
            let inputs = loader.next()?;
            let outputs = self.run_batch(&inputs)?;
            let each = (verdicts.len()..).zip(inputs.chunks(len(shape)).zip(outputs.chunks(len(model.output()))));
            let judge = |&(index, (input, output)): &_| judge(model, examples, index, input, output);
            for outcome in in_parallel(&Vec::from_iter(each), judge) {
                let (verdict, pairs) = outcome?;
                verdicts.push(verdict);
                for (label, guess) in pairs {
                    classes[label].actual += 1;
                    classes[guess].predicted += 1;
                    classes[label].found += u64::from(label == guess);
                }
            }
        }
        let total = |count: fn(&ClassScore) -> u64| classes.iter().map(count).sum();
        Ok(Evaluation {
            loss: verdicts.iter().map(|verdict| verdict.loss).sum::<f64>() / verdicts.len() as f64,
            accuracy: share(total(|class| class.found), total(|class| class.actual)),
            verdicts,
            mean_iou: mean(classes.iter().filter_map(ClassScore::iou)).filter(|_| model.segments()),
            mean_recall: mean(classes.iter().filter_map(ClassScore::recall)),
            classes,
        })
    }
}

fn judge(model: &Model, examples: &Examples, index: usize, input: &[f32], output: &[f32]) -> Result<Outcome> {
    let shape = model.output();
    if model.segments() {
        let mask = examples.mask(index, shape, model.input, Crop::Central)?;
        // A file may have changed since its classes were checked.
        let counts = |label: &u8| *label != IGNORED && usize::from(*label) < model.class_count();
        let pixels = output.chunks(shape[0]).zip(&mask).filter(|(_, label)| counts(label));
        let pixels = Vec::from_iter(pixels.map(|(logits, &label)| (logits, usize::from(label))));
        let pairs = pixels.iter().map(|&(logits, label)| (label, best_class(logits))).collect();
        return Ok((Verdict { loss: class_loss(model.loss, shape[0], &pixels), classified: None }, pairs));
    }
    if let Some(labels) = examples.labels.as_ref().filter(|_| model.loss.classifies()) {
        let (label, index) = (labels[index] as usize, first_greatest(output));
        let guess = Guess { index, probability: (f64::from(output[index]) - log_sum_exp(output)).exp() };
        let loss = class_loss(model.loss, shape[0], &[(output, label)]);
        return Ok((Verdict { loss, classified: Some((label, guess)) }, vec![(label, index)]));
    }
    let target = model.target_shape(examples).map(|shape| examples.targets(index..index + 1, shape)).transpose()?;
    Ok((Verdict { loss: squared_error(output, target.as_deref().unwrap_or(input)), classified: None }, Vec::new()))
}

/// The first class with the greatest logit.
fn first_greatest(logits: &[f32]) -> usize {
    (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0)
}

/// The same for a pixel, whose logit, if it has only one, is that of class 1.
pub(crate) fn best_class(logits: &[f32]) -> usize {
    if let [logit] = logits { usize::from(*logit > 0.0) } else { first_greatest(logits) }
}

/// The loss of one example, from the logits and the label of each of its pixels that count.
fn class_loss(loss: Loss, outputs: usize, pixels: &[(&[f32], usize)]) -> f64 {
    let count = (pixels.len() as f64).max(LEAST_WEIGHT);
    match loss {
        Loss::Dice => {
            let mut sums = vec![(0.0, 0.0); outputs];
            for &(logits, label) in pixels {
                let total = log_sum_exp(logits);
                for (class, ((common, both), &logit)) in sums.iter_mut().zip(logits).enumerate() {
                    let (chance, share) = ((f64::from(logit) - total).exp(), f64::from(u8::from(class == label)));
                    (*common, *both) = (*common + chance * share, *both + chance + share);
                }
            }
            let scores = sums.iter().map(|(common, both)| (2.0 * common + DICE_SMOOTHING) / (both + DICE_SMOOTHING));
            1.0 - scores.sum::<f64>() / outputs as f64
        }
        Loss::BinaryCrossEntropy => {
            let term =
                |logit: f64, is_so: bool| (if is_so { -logit } else { logit }).max(0.0) + (-logit.abs()).exp().ln_1p();
            let pixel = |&(logits, label): &(&[f32], usize)| -> f64 {
                (usize::from(outputs == 1)..)
                    .zip(logits)
                    .map(|(class, &logit)| term(logit.into(), class == label))
                    .sum()
            };
            pixels.iter().map(pixel).sum::<f64>() / count / outputs as f64
        }
        _ => pixels.iter().map(|&(logits, label)| log_sum_exp(logits) - f64::from(logits[label])).sum::<f64>() / count,
    }
}

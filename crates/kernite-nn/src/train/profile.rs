//! The per-layer report of time, gradient and weight change.

use std::collections::HashMap;
use std::time::Duration;

use kernite::{DType, Device};

use crate::exec::{Slot, Stage, stages};
use crate::layer::Role;
use crate::{Model, Result, Weights};

/// Elements between the stages' sums, which keeps each aligned.
const SPACING: usize = 4;

/// What one layer did, with those fused into it. The input, the loss and the update have a line each too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerProfile {
    /// The name of the layer.
    pub name: String,
    /// Such as `batch-norm + relu`.
    pub operations: String,
    /// The mean time of its forward pass, with the wait for the device.
    pub forward: Duration,
    /// The same of its backward pass, if it has one.
    pub backward: Option<Duration>,
    /// The mean square of the gradient at its output, if it has a backward pass.
    pub gradient: Option<f64>,
    /// The root mean square of its weights' change since the last profile, if it has any.
    pub weight_change: Option<f64>,
}

/// A part of a step that is timed by itself. Stages go by their index.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Section {
    Input,
    Forward(usize),
    Loss,
    /// The profile's own work.
    Probe,
    Backward(usize),
    Update,
}

pub(super) struct Profile {
    pub batches: usize,
    pub times: HashMap<Section, Duration>,
    /// For each stage, the sum over batches of its incoming gradient's mean square.
    pub squares: Slot,
    /// As they were at the last profile.
    pub weights: Weights,
}

impl Profile {
    pub fn new(device: &Device, model: &Model, weights: &Weights) -> Result<Self> {
        let squares = Slot::zeros(device, DType::F32, &[model.graph.nodes.len() * SPACING])?;
        Ok(Self { batches: 0, times: HashMap::new(), squares, weights: weights.try_clone()? })
    }

    pub fn probe(&self, stage: usize) -> Result<Slot> {
        self.squares.part(stage * SPACING, &[1])
    }

    pub fn take(&mut self, model: &Model, weights: Weights) -> Result<Vec<LayerProfile>> {
        let (squares, batches) = (self.squares.download()?, std::mem::take(&mut self.batches).max(1) as f64);
        let (times, before) = (std::mem::take(&mut self.times), std::mem::replace(&mut self.weights, weights));
        self.squares.clear()?;
        let time = |section| times.get(&section).map(|total| total.div_f64(batches));
        let line = |name: &str, operations: &str, section| LayerProfile {
            name: name.into(),
            operations: operations.into(),
            forward: time(section).unwrap_or_default(),
            backward: None,
            gradient: None,
            weight_change: None,
        };
        let layer = |(index, stage): (usize, Stage<'_>)| {
            let backward = time(Section::Backward(index));
            let gradient = backward.map(|_| f64::from(squares[index * SPACING]) / batches);
            let weight_change = weight_change(&stage, &before, &self.weights);
            LayerProfile {
                backward,
                gradient,
                weight_change,
                ..line(&stage.node.name, &stage.operations(), Section::Forward(index))
            }
        };
        let ends = [line("loss", &model.loss.to_string(), Section::Loss), line("update", "optimizer", Section::Update)];
        let layers = stages(&model.graph).into_iter().enumerate().map(layer);
        Ok([line("input", "gather", Section::Input)].into_iter().chain(layers).chain(ends).collect())
    }
}

fn weight_change(stage: &Stage<'_>, before: &Weights, after: &Weights) -> Option<f64> {
    let (mut sum, mut count) = (0.0, 0);
    for parameter in stage.node.parameters.iter().filter(|parameter| parameter.role != Role::Statistic) {
        let pairs = before.get(&parameter.name)?.values.iter().zip(&after.get(&parameter.name)?.values);
        sum += pairs.map(|(old, new)| f64::from(new - old).powi(2)).sum::<f64>();
        count += parameter.len();
    }
    (count > 0).then(|| (sum / count as f64).sqrt())
}

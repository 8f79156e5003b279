//! One forward pass through the stages, and the backward pass that it leaves behind.

use std::collections::HashMap;

use kernite::Device;
use kernite::op::Expression;

use super::{Parameters, Pool, Slot, Stage};
use crate::layer::Kind;
use crate::model::{Graph, image_desc};
use crate::{Precision, Result, Shape};

pub(crate) enum Mode<'a> {
    /// With the random state of each layer that draws, by its output.
    Training(&'a HashMap<usize, Slot>),
    Predicting,
}

/// Turns the gradient of a stage's output, which it may overwrite, into those of its inputs and parameters.
pub(super) type Backward<'a> = Box<dyn FnOnce(&mut Pass<'a>, Slot) -> Result<()> + 'a>;

/// A stage's output, and its backward step.
pub(super) type Step<'a> = Result<(Slot, Backward<'a>)>;

/// The backward step of each stage that needs one. It holds the buffers that those read.
#[derive(Default)]
pub(crate) struct Tape<'a>(HashMap<usize, Backward<'a>>);

impl Tape<'_> {
    pub fn has(&self, stage: &Stage<'_>) -> bool {
        self.0.contains_key(&stage.output)
    }
}

pub(crate) struct Pass<'a> {
    pub(super) device: &'a Device,
    pub(super) graph: &'a Graph,
    pub(super) parameters: &'a Parameters,
    pub(super) precision: Precision,
    pub(super) mode: Mode<'a>,
    pub(super) pool: &'a mut Pool,
    pub(super) batch: usize,
    /// The values that a later stage will read.
    values: HashMap<usize, Slot>,
    /// Where the maxima were, by the pool's output.
    pub(super) indices: HashMap<usize, Slot>,
    /// Whether each value depends on something that learns.
    wanted: Vec<bool>,
    /// No two share memory, so each may be changed in place.
    gradients: HashMap<usize, Slot>,
    /// What some gradients have yet to be multiplied by, so that one pass can do that and add the next term.
    factors: HashMap<usize, Slot>,
}

impl<'a> Pass<'a> {
    pub fn new(
        device: &'a Device,
        graph: &'a Graph,
        parameters: &'a Parameters,
        precision: Precision,
        mode: Mode<'a>,
        pool: &'a mut Pool,
        input: Slot,
    ) -> Self {
        let mut wanted = vec![false; graph.last().output + 1];
        for node in &graph.nodes {
            wanted[node.output] = node.learns() || node.reads().any(|value| wanted[value]);
        }
        let (batch, indices, gradients) = (input.desc.sizes()[0], HashMap::new(), HashMap::new());
        Self {
            device,
            graph,
            parameters,
            precision,
            mode,
            pool,
            batch,
            values: [(0, input)].into(),
            indices,
            wanted,
            gradients,
            factors: HashMap::new(),
        }
    }

    /// Runs the stage at `index`, after those before it.
    pub fn forward(&mut self, stages: &[Stage<'a>], index: usize, tape: &mut Tape<'a>) -> Result<()> {
        let stage = stages[index];
        let (x, addend) = (self.values[&stage.input].clone(), stage.addend.map(|value| self.values[&value].clone()));
        let inputs = || [x.clone()].into_iter().chain(stage.node.others.iter().map(|other| self.values[other].clone()));
        let joined: Vec<_> = if stage.node.others.is_empty() { Vec::new() } else { inputs().collect() };
        self.values.retain(|&value, _| stages[index + 1..].iter().flat_map(Stage::reads).any(|read| read == value));
        let result = match &stage.node.kind {
            Kind::Conv(conv) => self.conv(stage, Some(conv), x, addend),
            Kind::Linear(_) => self.conv(stage, None, x, addend),
            Kind::ConvTranspose(conv) => self.transposed_conv(stage, conv, x),
            Kind::BatchNorm(norm) => self.batch_norm(stage, norm, x, addend),
            Kind::Lrn(lrn) => self.lrn(stage, lrn.operation(), x),
            Kind::Unpool {} => self.unpool(stage, x),
            Kind::Upsample { factor } => self.upsample(stage, factor.0, x),
            Kind::Dropout { probability } => self.dropout(stage, *probability, x),
            Kind::Flatten {} | Kind::Reshape { .. } => self.reshape(stage, x),
            Kind::Softmax {} => self.softmax(stage, x),
            Kind::Custom(custom) => self.custom(stage, &**custom, x),
            Kind::UpsampleBilinear { .. } | Kind::Resize { .. } => self.resize(stage, x),
            Kind::Residual { .. } => self.sum(stage, 1.0, &joined),
            Kind::Sum { factor, .. } => self.sum(stage, factor.unwrap_or(1.0), &joined),
            Kind::Product { .. } => self.product(stage, joined),
            Kind::Concat { .. } => self.concat(stage, &joined),
            Kind::Scale { .. } => self.scale(stage, x, addend),
            Kind::StochasticDepth { probability } => self.stochastic_depth(stage, *probability, x, addend),
            Kind::Attention { heads, .. } => self.attention(stage, *heads, x),
            Kind::Tokens { .. } => self.tokens(stage, &x),
            Kind::PositionEmbedding {} => self.position_embedding(stage, x),
            Kind::Select { start, .. } => self.select(stage, *start, &x),
            kind => match (kind.pool(), kind.activation(), kind.norm()) {
                (Some(pool), ..) => self.pooling(stage, pool, x),
                (_, Some(activation), _) => self.activation(stage, activation, x),
                (.., norm) => self.norm(stage, norm.expect("the norms are all that is left"), x),
            },
        };
        let (y, backward) = result.map_err(|error| error.within(stage.node))?;
        self.values.insert(stage.output, y);
        if self.wanted[stage.output] {
            tape.0.insert(stage.output, backward);
        }
        Ok(())
    }

    /// The model's output, after the last stage.
    pub fn output(&mut self) -> Slot {
        self.values.remove(&self.graph.last().output).expect("the last stage has run")
    }

    /// The gradient that has reached a stage, after the backward steps of those after it.
    pub fn incoming(&mut self, stage: &Stage<'a>) -> Result<Option<Slot>> {
        self.gradient(stage.output)
    }

    pub fn backward(&mut self, stage: &Stage<'a>, tape: &mut Tape<'a>) -> Result<()> {
        self.gradient(stage.output)?;
        match (tape.0.remove(&stage.output), self.gradients.remove(&stage.output)) {
            (Some(backward), Some(dy)) => backward(self, dy).map_err(|error| error.within(stage.node)),
            _ => Ok(()),
        }
    }

    /// Room for a batch of this shape.
    pub(super) fn fresh(&mut self, shape: Shape) -> Result<Slot> {
        self.pool.take(&image_desc(self.precision.dtype(), self.batch, shape)?)
    }

    pub(super) fn wants(&self, value: usize) -> bool {
        self.wanted[value]
    }

    /// The gradient of `value` so far, if it has one.
    fn gradient(&mut self, value: usize) -> Result<Option<Slot>> {
        self.factors.remove(&value).map_or(Ok(()), |factor| self.gradients[&value].multiply(&factor))?;
        Ok(self.gradients.get(&value).cloned())
    }

    /// Where to write a gradient of `value`, and the `beta` that keeps what other readers have written there.
    pub(super) fn target(&mut self, value: usize) -> Result<(Slot, f64)> {
        if let Some(gradient) = self.gradient(value)? {
            return Ok((gradient, 1.0));
        }
        let gradient = self.fresh(self.graph.shape(value))?;
        self.gradients.insert(value, gradient.clone());
        Ok((gradient, 0.0))
    }

    /// Makes `gradient` that of `value`, or adds it to the one that is there.
    pub(super) fn hand_on(&mut self, value: usize, gradient: Slot) -> Result<()> {
        match self.gradient(value)? {
            Some(sum) => return sum.add(&gradient),
            None if self.wanted[value] => drop(self.gradients.insert(value, gradient)),
            None => {}
        }
        Ok(())
    }

    /// As [`hand_on`](Self::hand_on), for `gradient * factor`.
    pub(super) fn hand_on_product(&mut self, value: usize, gradient: Slot, factor: Slot) -> Result<()> {
        if let Some(sum) = self.gradient(value)? {
            return sum.evaluate(&(Expression::input(0) * Expression::input(1)), &[gradient, factor], 1.0);
        }
        self.factors.insert(value, factor);
        self.gradients.insert(value, gradient);
        Ok(())
    }

    /// Adds `alpha * term`, broadcast, to the gradient of `value`.
    pub(super) fn spread(&mut self, value: usize, term: Slot, alpha: f64) -> Result<()> {
        let Some(factor) = self.factors.remove(&value) else {
            let (sum, beta) = self.target(value)?;
            return sum.blend(&term, alpha, beta);
        };
        let [old, first, second] = std::array::from_fn(Expression::input);
        self.gradients[&value].replace(&(old * first + second * Expression::real(alpha)), &[factor, term])
    }
}

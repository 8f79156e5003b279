//! The architecture of a recurrent network, and where its weights lie.

use crate::error::{Result, ensure};

/// What one step computes. `W` and `R` are a gate's matrices for the input and for the state, each with its bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RnnCell {
    /// `h = max(W x + R h, 0)`.
    Relu,
    /// `h = tanh(W x + R h)`.
    Tanh,
    /// Gates `r, z, n`, with `n = tanh(W x + r * (R h))` and `h = (1 - z) * n + z * h`, as in PyTorch and cuDNN.
    Gru,
    /// As `Gru`, but `n = tanh(W x + R (r * h))`, which is ONNX's default. It is for inference only.
    GruResetFirst,
    /// Gates `i, f, g, o`, with `c = f * c + i * g` and `h = o * tanh(c)`.
    Lstm,
}

/// The way that a layer goes through each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RnnDirection {
    /// From the first step to the last.
    Forward,
    /// From each example's own last step to its first.
    Reverse,
    /// Forward as direction 0 and in reverse as direction 1, each with weights of its own.
    Both,
}

/// A part of the weights of one layer and direction. Gates are stacked along its first axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RnnParameter {
    /// `[gates * hidden, the layer's inputs]`.
    InputMatrix,
    /// `[gates * hidden, outputs]`.
    StateMatrix,
    /// `[outputs, hidden]`.
    Projection,
    /// `[gates * hidden]`.
    InputBias,
    /// `[gates * hidden]`.
    StateBias,
}

const MATRICES: [RnnParameter; 3] = [RnnParameter::InputMatrix, RnnParameter::StateMatrix, RnnParameter::Projection];
const BIASES: [RnnParameter; 2] = [RnnParameter::InputBias, RnnParameter::StateBias];

/// Within these, no count of weights overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_LAYERS: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Network {
    pub cell: RnnCell,
    pub inputs: usize,
    pub hidden: usize,
    pub projection: Option<usize>,
    pub layers: usize,
    pub direction: RnnDirection,
    /// Whether there is one for the input, and one for the state.
    pub biases: [bool; 2],
}

impl Network {
    pub fn check(&self) -> Result<()> {
        let Self { cell, inputs, hidden, projection, layers, .. } = *self;
        for (name, width) in [("inputs", inputs), ("hidden", hidden), ("projection", self.outputs())] {
            ensure!((1..=MAX_WIDTH).contains(&width), "{name} is {width}; expected 1 to {MAX_WIDTH}");
        }
        ensure!((1..=MAX_LAYERS).contains(&layers), "layers is {layers}; expected 1 to {MAX_LAYERS}");
        ensure!(
            projection.is_none() || cell == RnnCell::Lstm,
            "only an LSTM has a projection, but the cell is {cell:?}"
        );
        Ok(())
    }

    pub fn gates(&self) -> usize {
        match self.cell {
            RnnCell::Relu | RnnCell::Tanh => 1,
            RnnCell::Gru | RnnCell::GruResetFirst => 3,
            RnnCell::Lstm => 4,
        }
    }

    pub fn directions(&self) -> usize {
        if self.direction == RnnDirection::Both { 2 } else { 1 }
    }

    pub fn is_reversed(&self, direction: usize) -> bool {
        direction == 1 || self.direction == RnnDirection::Reverse
    }

    /// The width of the state that one direction puts out and feeds back.
    pub fn outputs(&self) -> usize {
        self.projection.unwrap_or(self.hidden)
    }

    /// The width of what `layer` takes, and of what the one before it gives.
    pub fn inputs_of(&self, layer: usize) -> usize {
        if layer == 0 { self.inputs } else { self.directions() * self.outputs() }
    }

    /// The rows and columns of a parameter. One that is absent has no rows.
    pub fn sizes(&self, layer: usize, parameter: RnnParameter) -> [usize; 2] {
        let gates = self.gates() * self.hidden;
        match parameter {
            RnnParameter::InputMatrix => [gates, self.inputs_of(layer)],
            RnnParameter::StateMatrix => [gates, self.outputs()],
            RnnParameter::Projection => [self.projection.unwrap_or(0), self.hidden],
            RnnParameter::InputBias => [gates * usize::from(self.biases[0]), 1],
            RnnParameter::StateBias => [gates * usize::from(self.biases[1]), 1],
        }
    }

    /// Where a parameter of direction 0 starts among the weights, and how much later that of direction 1 does.
    pub fn place(&self, layer: usize, parameter: RnnParameter) -> [usize; 2] {
        let is_bias = BIASES.contains(&parameter);
        let (start, kind) =
            if is_bias { (self.before(self.layers, &MATRICES), &BIASES[..]) } else { (0, &MATRICES[..]) };
        let earlier = &kind[..kind.iter().take_while(|&&other| other != parameter).count()];
        [start + self.before(layer, kind) + self.len(layer, earlier), self.len(layer, kind)]
    }

    pub fn weights(&self) -> usize {
        self.before(self.layers, &MATRICES) + self.before(self.layers, &BIASES)
    }

    fn len(&self, layer: usize, parameters: &[RnnParameter]) -> usize {
        parameters.iter().map(|&parameter| self.sizes(layer, parameter).iter().product::<usize>()).sum()
    }

    /// The elements that `parameters` have in all directions of the layers before `layer`.
    fn before(&self, layer: usize, parameters: &[RnnParameter]) -> usize {
        self.directions() * (layer.min(1) * self.len(0, parameters) + layer.saturating_sub(1) * self.len(1, parameters))
    }
}

//! A pass over a recurrent network as engines see it, and what training keeps between its passes.
//!
//! Engines work on **rows**, one for each step of each example: `time * batch + example` if the sequences are padded,
//! and the caller's own rows if they are packed. Rows of padding hold zeros wherever a gradient sums over them.
//!
//! An example of length `n` takes its **steps** `0..n` at times `0..n`, or in reverse at times `n - 1` down to 0.

use super::network::{Network, RnnCell};
use crate::{DType, TensorDesc};

/// Operand slots. A gradient has the slot of what it is the gradient of.
pub(crate) mod slot {
    pub const X: usize = 0;
    pub const WEIGHTS: usize = 1;
    pub const LENGTHS: usize = 2;
    /// The hidden state, and then the cell's.
    pub const INITIAL: [usize; 2] = [3, 4];
    pub const Y: usize = 5;
    pub const LAST: [usize; 2] = [6, 7];
    pub const RESERVE: usize = 8;
    pub const DROPOUT: usize = 9;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Inference,
    Training,
    BackwardData,
    BackwardWeights,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RnnProblem {
    pub pass: Pass,
    pub network: Network,
    pub dtype: DType,
    pub tf32: bool,
    pub steps: usize,
    pub batch: usize,
    pub rows: usize,
    pub is_packed: bool,
    pub lengths: Option<TensorDesc>,
    /// What `y` holds past an example's length.
    pub padding: f64,
    /// The threshold and the scale of a [`DropoutProblem`](crate::op::dropout::DropoutProblem) over
    /// `[layers - 1, steps, batch, directions * outputs]`.
    pub dropout: Option<(u64, f64)>,
    /// Strides along time, examples, directions and features. Packed rows count as the examples of one time.
    pub x: [usize; 4],
    pub y: [usize; 4],
    /// Strides along layers with their directions, examples and features, for the hidden state and the cell's.
    pub initial: [Option<[usize; 3]>; 2],
    pub last: [Option<[usize; 3]>; 2],
}

/// A matrix with a row for each row of the problem, for each direction.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rows {
    /// In elements of the accumulator's type. An engine may keep narrower elements there, at the same strides.
    pub start: usize,
    pub pitch: usize,
    pub direction: usize,
}

/// One layer's part of the reserve. What a cell lacks has a pitch of 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Saved {
    /// What both directions read, after dropout.
    pub input: Rows,
    /// The hidden state before the row's step.
    pub previous: Rows,
    /// The input's products at first, and then the gates after their activations.
    pub gates: Rows,
    /// An LSTM's cell before the step, or a GRU's `R h` for the gate `n`.
    pub cells: Rows,
    pub unprojected: Rows,
    /// Of the input's products.
    pub gate_gradients: Rows,
    /// Of the state's products. Only a GRU's are not `gate_gradients`.
    pub state_gradients: Rows,
    /// Of the projection's result.
    pub output_gradients: Rows,
}

/// The reserve starts with the two halves of dropout's key, as u32.
const HEADER: usize = 64;

/// Rows of `width` start on cache lines, and do not crowd into a few of a cache's sets.
pub(crate) fn pitch(width: usize) -> usize {
    let whole = width.next_multiple_of(16);
    if whole > 0 && whole.is_multiple_of(256) { whole + 32 } else { whole }
}

impl RnnProblem {
    /// The elements of the reserve. It never shrinks as rows are added.
    pub fn reserve(&self) -> usize {
        self.start_of(self.network.layers)
    }

    pub fn saved(&self, layer: usize) -> Saved {
        self.laid_out(layer, self.start_of(layer)).0
    }

    fn start_of(&self, layer: usize) -> usize {
        HEADER + layer.min(1) * self.laid_out(0, 0).1 + layer.saturating_sub(1) * self.laid_out(1, 0).1
    }

    /// A layer's part from `end` on, and where the next starts.
    fn laid_out(&self, layer: usize, mut end: usize) -> (Saved, usize) {
        let network = &self.network;
        let mut take = |matrices: usize, width: usize| {
            let rows = Rows { start: end, pitch: pitch(width), direction: self.rows * pitch(width) };
            end += matrices * rows.direction;
            rows
        };
        let input = take(1, network.inputs_of(layer));
        let mut each = |width| take(network.directions(), width);
        let (gates, projects) = (network.gates() * network.hidden, usize::from(network.projection.is_some()));
        let gate_gradients = each(gates);
        let saved = Saved {
            input,
            previous: each(network.outputs()),
            gates: each(gates),
            cells: each(network.hidden * usize::from(network.gates() > 1)),
            unprojected: each(network.hidden * projects),
            gate_gradients,
            state_gradients: if network.cell == RnnCell::Gru { each(gates) } else { gate_gradients },
            output_gradients: each(network.outputs() * projects),
        };
        (saved, end)
    }

    /// The times and the examples that `x` and `y` have strides for.
    pub fn grid(&self) -> [usize; 2] {
        if self.is_packed { [1, self.rows] } else { [self.steps, self.batch] }
    }

    /// Whether some rows may be padding.
    pub fn has_padding(&self) -> bool {
        self.lengths.is_some() && !self.is_packed
    }

    /// The widths of the hidden state and of the cell's, which is 0 outside an LSTM.
    pub fn state_widths(&self) -> [usize; 2] {
        [self.network.outputs(), if self.network.cell == RnnCell::Lstm { self.network.hidden } else { 0 }]
    }
}

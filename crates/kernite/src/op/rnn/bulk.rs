//! The products of a layer that take all rows at once.

use super::network::RnnParameter;
use super::problem::{Pass, RnnProblem, Rows, pitch};
use crate::op::matmul::{MatMulProblem, MatrixStrides};

/// A product, and where `a`, `b` and `c` start: as [`Rows::start`] in the reserve, or in elements of the weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bulk {
    pub product: MatMulProblem,
    pub starts: [usize; 3],
}

impl RnnProblem {
    /// `sizes` are the batch, m, n and k. Each operand has strides for the batch, its rows and its columns.
    pub fn product(&self, [batch, m, n, k]: [usize; 4], [a, b, c]: [[usize; 3]; 3]) -> MatMulProblem {
        let strides = |sizes: [usize; 3], strides: [usize; 3]| {
            let [batch, row, column] = std::array::from_fn(|axis| if sizes[axis] > 1 { strides[axis] } else { 0 });
            MatrixStrides { batch, row, column }
        };
        let [a, b, c] = [strides([batch, m, k], a), strides([batch, k, n], b), strides([batch, m, n], c)];
        MatMulProblem { dtype: self.dtype, tf32: self.tf32, batch, m, n, k, a, b, c, epilogue: None }
    }

    /// Forward, the gates of all directions from the layer's input. Backward, the input's gradient from those of one
    /// direction's gates. Rows have the reserve's strides, wherever they are.
    pub fn input_product(&self, layer: usize) -> MatMulProblem {
        let [gates, inputs] = self.network.sizes(layer, RnnParameter::InputMatrix);
        let [_, step] = self.network.place(layer, RnnParameter::InputMatrix);
        let (input, products) = ([0, pitch(inputs), 1], [self.rows * pitch(gates), pitch(gates), 1]);
        match self.pass {
            Pass::BackwardData => self.product([1, self.rows, inputs, gates], [products, [0, inputs, 1], input]),
            _ => self
                .product([self.network.directions(), self.rows, gates, inputs], [input, [step, 1, inputs], products]),
        }
    }

    /// The gradient of each of a layer's matrices, for all directions.
    pub fn weight_products(&self, layer: usize) -> impl Iterator<Item = Bulk> {
        let saved = self.saved(layer);
        let each = [
            (RnnParameter::InputMatrix, saved.gate_gradients, Rows { direction: 0, ..saved.input }),
            (RnnParameter::StateMatrix, saved.state_gradients, saved.previous),
            (RnnParameter::Projection, saved.output_gradients, saved.unprojected),
        ];
        each.into_iter().filter(|(_, a, _)| a.pitch > 0).map(move |(matrix, a, b)| {
            let ([m, n], [start, step]) = (self.network.sizes(layer, matrix), self.network.place(layer, matrix));
            let strides = [[a.direction, 1, a.pitch], [b.direction, b.pitch, 1], [step, n, 1]];
            let product = self.product([self.network.directions(), m, n, self.rows], strides);
            Bulk { product, starts: [a.start, b.start, start] }
        })
    }

    /// Each bias that a layer has, and the rows whose sum is its gradient.
    pub fn bias_sums(&self, layer: usize) -> impl Iterator<Item = (RnnParameter, Rows)> {
        let saved = self.saved(layer);
        let each = [(RnnParameter::InputBias, saved.gate_gradients), (RnnParameter::StateBias, saved.state_gradients)];
        each.into_iter().zip(self.network.biases).filter_map(|(sum, is_present)| is_present.then_some(sum))
    }
}

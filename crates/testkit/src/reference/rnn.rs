//! Recurrent networks, one example and one step at a time.

use kernite::op::{self, RnnCell, RnnDirection};

use super::tape::{Node, Tape};
use crate::Array;

/// The settings of [`op::Rnn`] that shape its weights.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is the setting of that name")]
pub struct Rnn {
    pub cell: RnnCell,
    pub inputs: usize,
    pub hidden: usize,
    pub projection: Option<usize>,
    pub layers: usize,
    pub direction: RnnDirection,
    pub biases: [bool; 2],
}

/// Padded sequences, and the hidden and the cell states at one end of them. Or the gradients of those.
#[derive(Clone, Debug)]
pub struct Sequences {
    /// `[steps, batch, ..]`.
    pub values: Array,
    /// Each is `[layers * directions, batch, features]`.
    pub states: [Array; 2],
}

/// A forward pass, which can be differentiated.
#[derive(Debug)]
pub struct Unrolled {
    /// `y`, with zeros for padding, and the last states.
    pub outputs: Sequences,
    inputs: Sequences,
    tape: Tape,
    /// The sequences and the two states, at each end.
    nodes: [[Vec<Node>; 3]; 2],
    weights: Vec<Node>,
}

/// The parts of one direction's weights.
#[derive(Clone, Copy)]
struct Weights<'a> {
    matrices: [&'a [Node]; 3],
    biases: [&'a [Node]; 2],
}

impl Rnn {
    /// The same network in Kernite's terms.
    pub fn operation(&self) -> op::Rnn {
        let rnn = op::Rnn::new(self.cell, self.inputs, self.hidden).layers(self.layers).direction(self.direction);
        self.projection.into_iter().fold(rnn.biases(self.biases[0], self.biases[1]), op::Rnn::projection)
    }

    /// How many there are, and the width of each one's output.
    pub fn directions(&self) -> [usize; 2] {
        [1 + usize::from(self.direction == RnnDirection::Both), self.projection.unwrap_or(self.hidden)]
    }

    /// Runs each example for its length. `kept` has dropout's factors, as `[layers - 1, steps, batch, features]`.
    pub fn forward(&self, inputs: &Sequences, weights: &Array, lengths: &[usize], kept: Option<&Array>) -> Unrolled {
        let ([directions, outputs], steps, batch) = (self.directions(), inputs.values.sizes[0], lengths.len());
        let mut tape = Tape::default();
        let first = [&inputs.values, &inputs.states[0], &inputs.states[1]].map(|array| tape.variables(&array.values));
        let (weights, zero) = (tape.variables(&weights.values), tape.node(0.0, []));
        let [mut x, mut h, mut c] = first.clone();
        for (layer, parts) in self.split(&weights).chunks(directions).enumerate() {
            let (width, mut y) = (x.len() / (steps * batch), vec![zero; steps * batch * directions * outputs]);
            for (direction, example) in (0..directions).flat_map(|way| (0..batch).map(move |example| (way, example))) {
                let (state, length) = ((layer * directions + direction) * batch + example, lengths[example]);
                let (h, c) = (&mut h[state * outputs..][..outputs], &mut c[state * self.hidden..][..self.hidden]);
                for step in 0..length {
                    let is_reversed = direction == 1 || self.direction == RnnDirection::Reverse;
                    let row = if is_reversed { length - 1 - step } else { step } * batch + example;
                    self.step(&mut tape, parts[direction], &x[row * width..][..width], h, c);
                    y[(row * directions + direction) * outputs..][..outputs].copy_from_slice(h);
                }
            }
            if let Some(kept) = kept.filter(|_| layer + 1 < self.layers) {
                let factors = &kept.values[layer * y.len()..];
                y.iter_mut().zip(factors).for_each(|(y, &factor)| *y = tape.sum(&[(*y, factor)]));
            }
            x = y;
        }
        let array = |sizes: &[usize], nodes: &[Node]| Array {
            sizes: sizes.into(),
            values: nodes.iter().map(|it| it.value).collect(),
        };
        let states = [array(&inputs.states[0].sizes, &h), array(&inputs.states[1].sizes, &c)];
        let outputs = Sequences { values: array(&[steps, batch, directions, outputs], &x), states };
        Unrolled { outputs, inputs: inputs.clone(), tape, nodes: [first, [x, h, c]], weights }
    }

    /// By layer and then direction: all the matrices, and after them all the biases.
    fn split<'a>(&self, mut weights: &'a [Node]) -> Vec<Weights<'a>> {
        let [directions, outputs] = self.directions();
        let rows = match self.cell {
            RnnCell::Lstm => 4,
            RnnCell::Gru | RnnCell::GruResetFirst => 3,
            _ => 1,
        } * self.hidden;
        let mut take = |len: usize| weights.split_off(..len).expect("there are too few weights");
        let matrices = Vec::from_iter((0..self.layers * directions).map(|index| {
            let inputs = if index < directions { self.inputs } else { directions * outputs };
            [rows * inputs, rows * outputs, self.projection.unwrap_or(0) * self.hidden].map(&mut take)
        }));
        let with_biases = |matrices| Weights { matrices, biases: self.biases.map(|has| take(rows * usize::from(has))) };
        let parts = matrices.into_iter().map(with_biases).collect();
        assert!(weights.is_empty(), "there are too many weights");
        parts
    }

    fn step(&self, tape: &mut Tape, weights: Weights<'_>, x: &[Node], h: &mut [Node], c: &mut [Node]) {
        // One unit of one gate, from the input or from the state.
        let linear = |tape: &mut Tape, which: usize, gate: usize, unit: usize, vector: &[Node]| {
            let row = gate * self.hidden + unit;
            let product = tape.dot(&weights.matrices[which][row * vector.len()..][..vector.len()], vector);
            weights.biases[which].get(row).map_or(product, |&bias| tape.sum(&[(product, 1.0), (bias, 1.0)]))
        };
        let gate = |tape: &mut Tape, gate: usize, activation: fn(&mut Tape, Node) -> Node, h: &[Node]| {
            Vec::from_iter((0..self.hidden).map(|unit| {
                let terms = [(linear(tape, 0, gate, unit, x), 1.0), (linear(tape, 1, gate, unit, h), 1.0)];
                let sum = tape.sum(&terms);
                activation(tape, sum)
            }))
        };
        let result = match self.cell {
            RnnCell::Relu => gate(tape, 0, |tape, x| tape.sum(&[(x, f64::from(x.value > 0.0))]), h),
            RnnCell::Tanh => gate(tape, 0, Tape::tanh, h),
            RnnCell::Lstm => {
                let [i, f, g, o] =
                    [0, 1, 2, 3].map(|it| gate(tape, it, if it == 2 { Tape::tanh } else { Tape::sigmoid }, h));
                Vec::from_iter((0..self.hidden).map(|unit| {
                    c[unit] = tape.dot(&[f[unit], i[unit]], &[c[unit], g[unit]]);
                    let squashed = tape.tanh(c[unit]);
                    tape.dot(&[o[unit]], &[squashed])
                }))
            }
            _ => {
                let ([r, z], one) = ([0, 1].map(|it| gate(tape, it, Tape::sigmoid, h)), tape.node(1.0, []));
                let n = if self.cell == RnnCell::GruResetFirst {
                    let reset = Vec::from_iter(r.iter().zip(&*h).map(|(&r, &h)| tape.dot(&[r], &[h])));
                    gate(tape, 2, Tape::tanh, &reset)
                } else {
                    Vec::from_iter((0..self.hidden).map(|unit| {
                        let terms = [linear(tape, 0, 2, unit, x), linear(tape, 1, 2, unit, h)];
                        let sum = tape.dot(&terms, &[one, r[unit]]);
                        tape.tanh(sum)
                    }))
                };
                Vec::from_iter((0..self.hidden).map(|unit| {
                    let rest = tape.sum(&[(one, 1.0), (z[unit], -1.0)]);
                    tape.dot(&[rest, z[unit]], &[n[unit], h[unit]])
                }))
            }
        };
        let projected = Vec::from_iter(weights.matrices[2].chunks(self.hidden).map(|row| tape.dot(row, &result)));
        h.copy_from_slice(if self.projection.is_some() { &projected } else { &result });
    }
}

impl Unrolled {
    /// The gradients of the inputs and of the weights, from those of the outputs.
    pub fn backward(&self, gradients: &Sequences) -> (Sequences, Array) {
        let ([first, last], Sequences { values, states: [h, c] }) = (&self.nodes, gradients);
        let factors = [values, h, c].into_iter().flat_map(|array| array.values.iter().copied());
        let gradient = self.tape.gradient(last.iter().flatten().copied().zip(factors));
        let array = |sizes: &[usize], nodes: &[Node]| Array {
            sizes: sizes.into(),
            values: nodes.iter().map(&gradient).collect(),
        };
        let states = [0, 1].map(|which| array(&self.inputs.states[which].sizes, &first[1 + which]));
        (
            Sequences { values: array(&self.inputs.values.sizes, &first[0]), states },
            array(&[self.weights.len()], &self.weights),
        )
    }
}

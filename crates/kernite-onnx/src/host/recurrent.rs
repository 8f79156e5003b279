//! `LSTM`, `GRU` and `RNN` in full: with peepholes, clipping, coupled gates and any activations.

use super::arguments::{Arguments, Inputs, choice, sizes_of};
use super::layout::{filled, permuted};
use super::numbers::{Wide, dot};
use crate::array::{Array, Value};
use crate::error::{Result, ensure, error};
use crate::graph::{Node, sizes_from};

/// A function with its `alpha` and `beta`.
#[derive(Clone, Copy)]
struct Activation(fn(f64, f64, f64) -> f64, f64, f64);

/// Each direction's activations in turn. Only those that take an `alpha` or a `beta` use one of those lists up.
fn activations(node: &Node, usual: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let named = node.texts("activations")?.map(|names| Vec::from_iter(names.iter().map(String::as_str)));
    let names = named.filter(|names| !names.is_empty()).unwrap_or_else(|| usual.repeat(directions));
    ensure!(names.len() >= usual.len() * directions, "{names:?} are too few activations");
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter().copied();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter().copied();
    let parse = |name: &str| {
        let mut alpha = |default: f64| alphas.next().unwrap_or(default);
        let mut beta = |default: f64| betas.next().unwrap_or(default);
        Ok(match &*name.to_lowercase() {
            "relu" => Activation(|x, _, _| x.max(0.0), 0.0, 0.0),
            "tanh" => Activation(|x, _, _| x.tanh(), 0.0, 0.0),
            "sigmoid" => Activation(|x, _, _| (1.0 + (-x).exp()).recip(), 0.0, 0.0),
            "affine" => Activation(|x, a, b| a * x + b, alpha(1.0), beta(0.0)),
            "leakyrelu" => Activation(|x, a, _| if x < 0.0 { a * x } else { x }, alpha(0.01), 0.0),
            "thresholdedrelu" => Activation(|x, a, _| if x > a { x } else { 0.0 }, alpha(1.0), 0.0),
            "scaledtanh" => Activation(|x, a, b| a * (b * x).tanh(), alpha(1.0), beta(1.0)),
            "hardsigmoid" => Activation(|x, a, b| (a * x + b).clamp(0.0, 1.0), alpha(0.2), beta(0.5)),
            "elu" => Activation(|x, a, _| if x < 0.0 { a * x.exp_m1() } else { x }, alpha(1.0), 0.0),
            "softsign" => Activation(|x, _, _| x / (1.0 + x.abs()), 0.0, 0.0),
            "softplus" => Activation(|x, _, _| x.max(0.0) + (-x.abs()).exp().ln_1p(), 0.0, 0.0),
            _ => return Err(error!("the activation {name:?} is unknown")),
        })
    };
    names.into_iter().map(parse).collect()
}

/// One direction's parameters. Gates are in the file's order: `i, o, f, c` or `z, r, h`.
struct Cell<'a> {
    hidden: usize,
    input_weights: &'a [f64],
    state_weights: &'a [f64],
    /// Those of the input, then those of the state.
    biases: &'a [f64],
    peepholes: &'a [f64],
    activations: &'a [Activation],
    clip: f64,
    couples_gates: bool,
    resets_last: bool,
}

impl Cell<'_> {
    fn activate(&self, which: usize, sum: f64) -> f64 {
        let Activation(function, alpha, beta) = self.activations[which];
        function(sum.clamp(-self.clip, self.clip), alpha, beta)
    }

    fn step(&self, x: &[f64], state: &mut [f64], memory: &mut [f64]) {
        let (hidden, rows, before) = (self.hidden, self.biases.len() / 2, state.to_vec());
        let of_input = |row: usize| dot(&self.input_weights[row * x.len()..][..x.len()], x) + self.biases[row];
        let of_state = |row: usize, state: &[f64]| {
            dot(&self.state_weights[row * hidden..][..hidden], state) + self.biases[rows + row]
        };
        let sum = |gate: usize, unit: usize| of_input(gate * hidden + unit) + of_state(gate * hidden + unit, &before);
        match rows / hidden {
            1 => (0..hidden).for_each(|unit| state[unit] = self.activate(0, sum(0, unit))),
            3 => {
                let resets = Vec::from_iter((0..hidden).map(|unit| self.activate(0, sum(1, unit))));
                let reset = Vec::from_iter(resets.iter().zip(&before).map(|(reset, value)| reset * value));
                for (unit, row) in (2 * hidden..rows).enumerate() {
                    let recalled =
                        if self.resets_last { resets[unit] * of_state(row, &before) } else { of_state(row, &reset) };
                    let kept = self.activate(0, sum(0, unit));
                    state[unit] = (1.0 - kept) * self.activate(1, of_input(row) + recalled) + kept * before[unit];
                }
            }
            _ => {
                let Activation(squash, alpha, beta) = self.activations[2];
                for (unit, memory) in memory.iter_mut().enumerate() {
                    let gate = |gate: usize, memory: f64| {
                        self.activate(0, sum(gate, unit) + self.peepholes[gate * hidden + unit] * memory)
                    };
                    let admitted = gate(0, *memory);
                    let kept = if self.couples_gates { 1.0 - admitted } else { gate(2, *memory) };
                    *memory = kept * *memory + admitted * self.activate(1, sum(3, unit));
                    state[unit] = gate(1, *memory) * squash(*memory, alpha, beta);
                }
            }
        }
    }
}

pub(super) fn network(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (gates, usual): (usize, &[&str]) = match &*node.operator {
        "LSTM" => (4, &["sigmoid", "tanh", "tanh"]),
        "GRU" => (3, &["sigmoid", "tanh"]),
        _ => (1, &["tanh"]),
    };
    let direction = choice(node, "direction", &["forward", "reverse", "bidirectional"])?;
    let (directions, is_batch_first) = (1 + usize::from(direction == "bidirectional"), node.flag("layout", false)?);
    let reordered =
        |array: &Array, order: &[usize]| if is_batch_first { permuted(array, order) } else { Ok(array.clone()) };
    sizes_of::<3>("the input", inputs.floats(0)?)?;
    let data = reordered(inputs.array(0)?, &[1, 0, 2])?;
    let ([steps, batch, width], [.., hidden]) = (sizes_of("the input", &data)?, sizes_of::<3>("R", inputs.array(2)?)?);
    let (rows, clip) = (gates * hidden, node.float("clip")?.unwrap_or(f64::INFINITY));
    ensure!(hidden > 0 && clip > 0.0, "the hidden size is {hidden} and clip is {clip}; expected both above 0");
    inputs.array(1)?;
    let or_zeros = |index: usize, sizes: &[usize]| inputs.sized(index, sizes)?.map_or_else(|| filled(sizes, 0.0), Ok);
    let (input_weights, state_weights) =
        (or_zeros(1, &[directions, rows, width])?, or_zeros(2, &[directions, rows, hidden])?);
    let (biases, peepholes) = (or_zeros(3, &[directions, 2 * rows])?, or_zeros(7, &[directions, 3 * hidden])?);
    let (state_sizes, output_sizes) = ([directions, batch, hidden], [steps, directions, batch, hidden]);
    let initial = |index: usize| {
        let values = or_zeros(index, &if is_batch_first { [batch, directions, hidden] } else { state_sizes })?;
        if is_batch_first {
            Ok(permuted(&Array::from_vec(&[batch, directions, hidden], values)?, &[1, 0, 2])?.reals())
        } else {
            Result::<_>::Ok(values)
        }
    };
    let (mut states, mut memories, mut output) = (initial(5)?, initial(6)?, filled(&output_sizes, 0.0)?);
    let lengths =
        inputs.ints(4)?.map_or_else(|| filled(&[batch], steps), |lengths| sizes_from("sequence_lens", &lengths))?;
    let fits = lengths.len() == batch && lengths.iter().all(|&length| length <= steps);
    ensure!(fits, "the lengths {lengths:?} do not fit {batch} sequences of {steps} steps");
    let (activations, values) = (activations(node, usual, directions)?, data.reals());
    for (at, (state, memory)) in states.chunks_mut(hidden).zip(memories.chunks_mut(hidden)).enumerate() {
        let (way, sample) = (at / batch, at % batch);
        let cell = Cell {
            hidden,
            input_weights: &input_weights[way * rows * width..],
            state_weights: &state_weights[way * rows * hidden..],
            biases: &biases[way * 2 * rows..][..2 * rows],
            peepholes: &peepholes[way * 3 * hidden..],
            activations: &activations[way * usual.len()..],
            clip,
            couples_gates: node.flag("input_forget", false)?,
            resets_last: node.flag("linear_before_reset", false)?,
        };
        if lengths[sample] == 0 {
            state.fill(0.0);
            memory.fill(0.0);
        }
        for index in 0..lengths[sample] {
            let step = if way == 1 || direction == "reverse" { lengths[sample] - 1 - index } else { index };
            cell.step(&values[(step * batch + sample) * width..][..width], state, memory);
            output[(step * directions * batch + at) * hidden..][..hidden].copy_from_slice(state);
        }
    }
    let written = |sizes: &[usize], values: &[f64], order: &[usize]| -> Result<Value> {
        Ok(reordered(&f64::write(data.element_type(), sizes, values)?, order)?.into())
    };
    let last = |values: &[f64]| written(&state_sizes, values, &[1, 0, 2]);
    Ok(vec![written(&output_sizes, &output, &[2, 0, 1, 3])?, last(&states)?, last(&memories)?])
}

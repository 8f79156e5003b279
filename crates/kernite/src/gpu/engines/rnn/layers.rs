//! A pass through the layers: the products over all rows, and the copies at either end.

use super::rows::{DRAWS, Layer, Matrix, Move, Side, Steps, context_at, multiplying, operands, parameter};
use crate::gpu::engines::{Context, best};
use crate::gpu::launch::{Factor, KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::nest::Axes;
use crate::op::reduce::{self, ReduceProblem};
use crate::op::rnn::{Bulk, Pass, RnnProblem, pitch, slot};
use crate::op::{Problem, Reduction, RnnParameter};
use crate::{DType, TensorDesc};

struct Layers<'a> {
    problem: &'a RnnProblem,
    context: Context<'a>,
    recipe: Recipe,
    table: Place,
    /// For every layer and direction.
    states: [Matrix; 2],
}

/// Any pass but that for the weights.
pub(super) fn pass(problem: &RnnProblem, steps: impl Steps, context: Context<'_>) -> Result<Recipe, String> {
    let RnnProblem { network, dtype, batch, .. } = *problem;
    let mut recipe = Recipe::default();
    let table = recipe.workspace((1 + batch + problem.steps) * size_of::<i32>());
    let count = network.layers * network.directions();
    let states =
        problem.state_widths().map(|width| Matrix::new(&mut recipe, dtype.accumulator(), [count, batch, width]));
    let mut layers = Layers { problem, context, recipe, table, states };
    let mut ends = [(slot::INITIAL, problem.initial), (slot::LAST, problem.last)];
    ends.rotate_left(usize::from(problem.pass == Pass::BackwardData));
    layers.prepare();
    layers.move_states(ends[0], false);
    if problem.pass == Pass::BackwardData {
        layers.backward(&steps)?
    } else {
        layers.forward(&steps)?
    }
    layers.move_states(ends[1], true);
    Ok(layers.recipe)
}

impl<'a> Layers<'a> {
    fn prepare(&mut self) {
        let RnnProblem { lengths, steps, batch, rows, is_packed, pass, dropout, .. } = *self.problem;
        let draws = pass == Pass::Training && dropout.is_some();
        let launch =
            KernelLaunch::new("rnn_prepare", include_str!("../../kernels/portable/rnn_prepare.cl"), DType::F32)
                .header(DRAWS)
                .output("table", DType::I32, self.table)
                .when(draws, |it| {
                    it.output("state", DType::I64, slot::DROPOUT).output("key", DType::I32, slot::RESERVE)
                })
                .flag("HAS_LENGTHS", lengths.is_some())
                .flag("IS_PACKED", is_packed)
                .flag("DROPS", draws)
                .index("steps", steps)
                .index("batch", batch)
                .index("rows", rows)
                .grid(1, self.context.device.threads(64));
        let launch = lengths.into_iter().fold(launch, |launch, lengths| {
            launch.input("lengths", lengths.dtype(), slot::LENGTHS).index("lengths_step", lengths.strides()[0])
        });
        self.recipe.run.push(launch, 0.0);
    }

    /// Starts the states from tensors or from zeros, or ends by writing them out.
    fn move_states(&mut self, (slots, strides): ([usize; 2], [Option<[usize; 3]>; 2]), is_output: bool) {
        let RnnProblem { network, dtype, batch, .. } = *self.problem;
        for (which, width) in self.problem.state_widths().into_iter().enumerate().filter(|&(_, width)| width > 0) {
            let (matrix, tensor) =
                (self.states[which], strides[which].map(|it| Side::of_states(slots[which], dtype, it)));
            let own = Side::of_states(matrix.place, matrix.dtype, matrix.strides());
            let (from, Some(to)) = (if is_output { (Some(own), tensor) } else { (tensor, Some(own)) }) else {
                continue;
            };
            let sizes = [network.layers * network.directions(), batch, 1, width];
            Move { sizes, from, to, padding: None }.add(&mut self.recipe, self.table, self.context);
        }
    }

    /// Copies the operand `X` or `Y` into `rows`, or with the value of its padding out of them.
    fn move_rows(&mut self, slot: usize, rows: Matrix, outgoing: Option<f64>) {
        let (RnnProblem { network, dtype, x, y, .. }, [times, examples]) = (*self.problem, self.problem.grid());
        let (strides, directions, features) =
            if slot == slot::X { (x, 1, network.inputs) } else { (y, network.directions(), network.outputs()) };
        let tensor = Side { place: slot.into(), dtype, strides };
        let own =
            Side { place: rows.place, dtype: rows.dtype, strides: [examples * rows.pitch, rows.pitch, features, 1] };
        let (from, to) = if outgoing.is_some() { (own, tensor) } else { (tensor, own) };
        let padding = self.problem.has_padding().then(|| outgoing.unwrap_or(0.0));
        let sizes = [times, examples, directions, features];
        Move { sizes, from: Some(from), to, padding }.add(&mut self.recipe, self.table, self.context);
    }

    /// What passes into each layer and out of the last, in two buffers that take turns.
    fn flows(&mut self, dtype: DType) -> impl Fn(usize) -> Matrix + use<> {
        let RnnProblem { network, rows, .. } = *self.problem;
        let widest = std::cmp::max_by_key(network.inputs, network.inputs_of(1), |&width| pitch(width));
        let flows = [widest, network.inputs_of(1)].map(|width| Matrix::new(&mut self.recipe, dtype, [1, rows, width]));
        move |layer| Matrix { pitch: pitch(network.inputs_of(layer)), ..flows[layer % 2] }
    }

    fn layer(&self, index: usize, out: Matrix, gates: Matrix) -> Layer<'a> {
        let states = self.states.map(|all| all.skip(index * self.problem.network.directions()));
        Layer { problem: self.problem, index, table: self.table, states, out, gates }
    }

    /// `c = a w + beta * c`, with the input's matrices from `direction` on.
    fn multiply(&mut self, layer: usize, direction: usize, [a, c]: [Matrix; 2], beta: f64) -> Result<(), String> {
        let places =
            [a.place, parameter(self.problem, layer, RnnParameter::InputMatrix).skip(direction).place, c.place];
        let product = multiplying(&self.problem.input_product(layer), c.dtype, context_at(self.context, &places))?;
        self.recipe.append(product, &operands(places, 1.0, beta));
        Ok(())
    }

    fn forward(&mut self, steps: &impl Steps) -> Result<(), String> {
        let (problem, RnnProblem { network, dtype, rows, pass, .. }) = (self.problem, *self.problem);
        let (flow, saves, real) = (self.flows(dtype), pass == Pass::Training, dtype.accumulator());
        let sizes = [network.directions(), if saves { 0 } else { rows }, network.gates() * network.hidden];
        let own_gates = Matrix::new(&mut self.recipe, real, sizes);
        let input = |layer| match saves && layer < network.layers {
            true => Matrix::saved(problem.saved(layer).input, dtype),
            false => flow(layer),
        };
        self.move_rows(slot::X, input(0), None);
        for index in 0..network.layers {
            let gates = if saves { Matrix::saved(problem.saved(index).gates, real) } else { own_gates };
            self.multiply(index, 0, [input(index), gates], 0.0)?;
            let layer = self.layer(index, input(index + 1), gates);
            steps.add(&mut self.recipe, &layer, self.context)?;
        }
        self.move_rows(slot::Y, input(network.layers), Some(problem.padding));
        Ok(())
    }

    fn backward(&mut self, steps: &impl Steps) -> Result<(), String> {
        let RnnProblem { network, dtype, .. } = *self.problem;
        let gradient = self.flows(dtype.accumulator());
        self.move_rows(slot::Y, gradient(network.layers), None);
        for index in (0..network.layers).rev() {
            let saved = self.problem.saved(index);
            let layer = self.layer(index, gradient(index + 1), Matrix::saved(saved.gates, dtype.accumulator()));
            steps.add(&mut self.recipe, &layer, self.context)?;
            for direction in 0..network.directions() {
                let gates = Matrix::saved(saved.gate_gradients, dtype).skip(direction);
                self.multiply(index, direction, [gates, gradient(index)], direction as f64)?;
            }
        }
        self.move_rows(slot::X, gradient(0), Some(0.0));
        Ok(())
    }
}

pub(super) fn weight_gradients(problem: &RnnProblem, context: Context<'_>) -> Result<Recipe, String> {
    let RnnProblem { network, dtype, rows, .. } = *problem;
    let (mut recipe, alpha, beta) = (Recipe::default(), Factor::Alpha(slot::WEIGHTS), Factor::Beta(slot::WEIGHTS));
    let saved = |start: usize| Place::from(slot::RESERVE).plus(start * dtype.accumulator().size());
    for layer in 0..network.layers {
        for Bulk { product, starts: [a, b, c] } in problem.weight_products(layer) {
            let places = [saved(a), saved(b), Place::from(slot::WEIGHTS).plus(c * dtype.size())];
            recipe.append(multiplying(&product, dtype, context_at(context, &places))?, &operands(places, alpha, beta));
        }
        for (bias, gradients) in problem.bias_sums(layer) {
            let (from, to) = (Matrix::saved(gradients, dtype), parameter(problem, layer, bias));
            let desc = |rows, matrix: Matrix| {
                let sizes = [network.directions(), rows, network.gates() * network.hidden];
                TensorDesc::strided(dtype, &sizes, &matrix.strides()).map_err(|error| error.to_string())
            };
            let sum =
                ReduceProblem { reduction: Reduction::Sum, axes: Axes::of([1]), x: desc(rows, from)?, y: desc(1, to)? };
            let result = Binding { slot: reduce::slot::Y, place: to.place, alpha, beta };
            let summing = best(&Problem::Reduce(sum), context_at(context, &[from.place, to.place]))?;
            recipe.append(summing, &[Binding::plain(reduce::slot::X, from.place), result]);
        }
    }
    Ok(recipe)
}

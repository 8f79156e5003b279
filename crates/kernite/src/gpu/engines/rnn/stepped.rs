//! Steps of any size, as a loop of launches: the best product for all examples and directions, and then their cells.

use super::rows::{Layer, Matrix, Move, Side, Steps, context_at, multiplying, operands, parameter};
use crate::gpu::engines::Context;
use crate::gpu::engines::copying::{copy, copy_slots};
use crate::gpu::recipe::Recipe;
use crate::op::rnn::{Pass, Phase, RnnProblem, Stage, pitch};

/// A cell's kernel waits for the lengths, then for its rows, and then for its stores.
const CELL_LATENCY_CYCLES: f64 = 2000.0;

/// Each phase, and the recipe of its product.
pub(super) struct Stepped(Vec<(Phase, Recipe)>);

impl Stepped {
    pub fn new(problem: &RnnProblem, context: Context<'_>) -> Result<Self, String> {
        let (batch, context) = (problem.batch, Context { aligned: true, ..context });
        let planned = problem.phases().into_iter().map(|phase| {
            let (depth, columns) = (phase.depth, phase.gates * phase.units);
            let rows = |width| [batch * pitch(width), pitch(width), 1];
            let strides = [rows(depth), [columns * pitch(depth), 1, pitch(depth)], rows(columns)];
            let product = problem.product([problem.network.directions(), batch, columns, depth], strides);
            Ok((phase, multiplying(&product, problem.dtype.accumulator(), context)?))
        });
        planned.collect::<Result<_, _>>().map(Self)
    }
}

impl Steps for Stepped {
    fn add(&self, recipe: &mut Recipe, layer: &Layer<'_>, context: Context<'_>) -> Result<(), String> {
        let RnnProblem { network, dtype, batch, pass, .. } = *layer.problem;
        let (directions, state, is_backward) = (network.directions(), layer.states[0], pass == Pass::BackwardData);
        let mut each = Vec::new();
        for (phase, _) in &self.0 {
            let (depth, columns) = (phase.depth, phase.gates * phase.units);
            let source = parameter(layer.problem, layer.index, phase.parameter);
            let from = source.place.plus(phase.start * dtype.size());
            let packed = recipe.packed(directions * columns * pitch(depth) * dtype.size());
            let strides =
                [[source.direction, phase.strides[1], phase.strides[0]], [columns * pitch(depth), pitch(depth), 1]];
            let packing =
                copy(dtype, &[directions, columns, depth], &strides[0], &strides[1], context_at(context, &[from]))?;
            recipe.append_to_pack(packing, &copy_slots(from, packed));
            let left = Matrix::new(recipe, dtype, [directions, batch, depth]);
            let adds_to_state = is_backward && each.is_empty();
            let sums =
                if adds_to_state { state } else { Matrix::new(recipe, state.dtype, [directions, batch, columns]) };
            each.push((left, packed, sums, if adds_to_state { 1.0 } else { 0.0 }));
        }
        if !is_backward {
            let [from, to] = [state, each[0].0].map(|it| Side::of_states(it.place, it.dtype, it.strides()));
            let sizes = [directions, batch, 1, network.outputs()];
            Move { sizes, from: Some(from), to, padding: None }.add(recipe, layer.table, context);
        }

        let start = recipe.run.mark();
        for (index, (phase, product)) in self.0.iter().enumerate() {
            let (left, packed, sums, beta) = each[index];
            // Backward, the first step has no product before it and the last has one after it.
            if !(is_backward && index == 0) {
                recipe.append(product.clone(), &operands([left.place, packed, sums.place], 1.0, beta));
            }
            let stage = match phase.stage {
                Stage::Cell(_) => "STAGE_CELL",
                Stage::Reset => "STAGE_RESET",
                Stage::Output => "STAGE_OUTPUT",
            };
            let count = directions * batch * phase.units;
            let launch = layer
                .kernel("rnn_step", include_str!("../../kernels/portable/rnn_step.cl"))
                .define("STAGE", stage)
                .turn("turn")
                .index("hidden", network.hidden)
                .index("count", count)
                .divisor("units", phase.units)
                .divisor("examples", batch)
                .cover(count, 128);
            let launch = each[(index + 1) % each.len()].0.bind(sums.bind(launch, "sums"), "fed");
            let bytes = count * (3 * network.gates() + 4) * state.dtype.size();
            recipe
                .run
                .push(launch, CELL_LATENCY_CYCLES / context.device.clock + context.device.memory_seconds(bytes as f64));
        }
        if is_backward {
            let (left, packed, sums, beta) = each[0];
            recipe.append(self.0[0].1.clone(), &operands([left.place, packed, sums.place], 1.0, beta));
        }
        recipe.run.repeat(start, layer.problem.steps);
        Ok(())
    }
}

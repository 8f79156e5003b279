//! Norms whose rows stay in registers, so that memory is crossed once: see `kernels/team.h`.

use super::launches::{TEAM, inputs, kernel, streamed, sum_partials, traffic};
use crate::gpu::engines::walk::{Fit, THREADS, Walk, dividing};
use crate::gpu::engines::{Context, require};
use crate::gpu::recipe::Recipe;
use crate::op::norm::NormProblem;

const FORWARD: &str = include_str!("../../kernels/portable/norm_rows_forward.cl");
const BACKWARD: &str = include_str!("../../kernels/portable/norm_rows_backward.cl");

/// The most threads of a team, which leaves each of them 128 registers.
const LARGEST_TEAM: usize = 512;

/// The bytes of reals that a thread holds of its row, and fewer if it also has two sums for each.
const HELD_BYTES: usize = 128;
const HELD_BYTES_WITH_SUMS: usize = 96;

/// The bytes that a thread should have in flight, and the least that a team should read together.
const FETCHED_BYTES: usize = 64;

/// Of rows that lie side by side: the most in a vector, since each has sums of its own, and the bytes that a block
/// should read together, and must.
const MOST_STATES: usize = 4;
const RUN_BYTES: [usize; 2] = [128, 32];
/// Such a run costs as much as this many more bytes.
const WASTED_BYTES: f64 = 8.0;

pub(super) fn recipe(problem: &NormProblem, context: Context<'_>) -> Result<Recipe, String> {
    let (dtype, real, learns) = (problem.x.dtype(), problem.statistics.dtype(), problem.learns());
    require!(!(learns && problem.is_grouped()), "gives no gradients for the parameters of a group norm");
    let (streamed, inputs) = (streamed(problem), inputs(problem));
    let tensors = [&streamed[..], &inputs, &[("statistics", problem.statistics)]].concat();
    let (kept, reduced) = (Walk::new(&tensors, problem.reduced.others()), Walk::new(&tensors, problem.reduced));
    let is_side_by_side = reduced.steps()[0] != 1;
    let (inner, outer) = if is_side_by_side { (kept, reduced) } else { (reduced, kept) };
    let steps = inner.steps();
    require!(steps[0] == 1, "needs x contiguous along an axis");
    let moves = |&tensor: &usize| tensor < streamed.len() || tensor + 1 < tensors.len() && steps[tensor] != 0;
    let widest = Fit::Tight.lanes(context, dtype).min(if is_side_by_side { MOST_STATES } else { usize::MAX });
    let width = |tensor| dividing(inner.lanes(tensor, widest), outer.strides(tensor));
    let lanes = (0..tensors.len()).filter(moves).map(width).min().unwrap_or(1);
    let (inner, vector_bytes) = (inner.in_vectors(lanes), lanes * dtype.size());
    let (kept, reduced) = if is_side_by_side { (inner, outer) } else { (outer, inner) };

    let held_bytes = if learns && !is_side_by_side { HELD_BYTES_WITH_SUMS } else { HELD_BYTES };
    let (most, vectors) = ((held_bytes / (lanes * real.size())).min(16), reduced.len());
    let (team, least_teams) = if is_side_by_side {
        (vectors.div_ceil(most.min(8)), RUN_BYTES.map(|run| run / vector_bytes))
    } else {
        let usual = (FETCHED_BYTES / vector_bytes).min(most).min(8);
        (vectors.div_ceil(usual).max(vectors.min(FETCHED_BYTES / vector_bytes)), [1; 2])
    };
    let team = team.next_power_of_two().min(context.device.threads(LARGEST_TEAM).div_ceil(least_teams[1]));
    let held = vectors.div_ceil(team);
    require!(held <= most, "needs rows of at most {} elements", most * team * if is_side_by_side { 1 } else { lanes });
    let threads = (team * least_teams[0]).clamp(if learns { THREADS } else { THREADS / 2 }, LARGEST_TEAM);
    let threads = context.device.threads(threads);
    let mut blocks = kept.len().div_ceil(threads / team);
    if learns {
        // As many as run at a time, since each leaves sums to add.
        blocks = blocks.min(context.device.units * LARGEST_TEAM / threads);
    }

    let mut launch = match problem.dy {
        Some(_) => kernel("norm_rows_backward", BACKWARD, problem).flag("LEARNS", learns),
        None => kernel("norm_rows_forward", FORWARD, problem),
    };
    for ((name, _), &step) in inputs.iter().zip(&steps[streamed.len()..]) {
        launch = launch.reads(name, lanes, step, &[]);
    }
    let launch = launch
        .header(TEAM)
        .flag("IS_SIDE_BY_SIDE", is_side_by_side)
        .define("LANES", lanes)
        .define("TEAM", team)
        .define("HELD", held)
        .walk("kept", &kept, Fit::Tight)
        .walk("reduced", &reduced, Fit::Tight)
        .index("statistics_lane", steps[tensors.len() - 1])
        .index("kept_count", kept.len())
        .index("reduced_count", vectors)
        .grid(blocks, threads);
    let waste = if is_side_by_side { WASTED_BYTES / (threads / team * vector_bytes) as f64 } else { 0.0 };
    let seconds = Fit::Tight.seconds(context.device, traffic(problem)) * (1.0 + waste);
    if !learns {
        return Ok(Recipe::single(launch, seconds));
    }
    let (mut recipe, count) = (Recipe::default(), problem.parameters.span());
    let partials = recipe.workspace(2 * blocks * count * real.size());
    let launch = launch.output("partials", real, partials).index("parameter_count", count);
    recipe.run.push(launch.resident_blocks(LARGEST_TEAM / threads.max(THREADS)), seconds);
    sum_partials(&mut recipe, problem, partials, blocks, context);
    Ok(recipe)
}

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

pub(super) fn recipe(problem: &NormProblem, context: Context<'_>) -> Result<Recipe, String> {
    let (dtype, real, learns) = (problem.x.dtype(), problem.statistics.dtype(), problem.learns());
    require!(!(learns && problem.is_grouped()), "gives no gradients for the parameters of a group norm");
    let (streamed, inputs) = (streamed(problem), inputs(problem));
    let tensors = [&streamed[..], &inputs, &[("statistics", problem.statistics)]].concat();
    let (kept, reduced) = (Walk::new(&tensors, problem.reduced.others()), Walk::new(&tensors, problem.reduced));
    let steps = reduced.steps();
    require!(steps[0] == 1, "needs x contiguous along a normalised axis");
    let moves = |&tensor: &usize| tensor < streamed.len() || steps[tensor] != 0;
    let width = |tensor| dividing(reduced.lanes(tensor, Fit::Tight.lanes(context, dtype)), kept.strides(tensor));
    let lanes = (0..tensors.len()).filter(moves).map(width).min().unwrap_or(1);
    let (reduced, vector_bytes) = (reduced.in_vectors(lanes), lanes * dtype.size());

    let most = (if learns { HELD_BYTES_WITH_SUMS } else { HELD_BYTES } / (lanes * real.size())).min(16);
    let (vectors, usual) = (reduced.len(), (FETCHED_BYTES / vector_bytes).min(most).min(8));
    let team = vectors.div_ceil(usual).max(vectors.min(FETCHED_BYTES / vector_bytes)).next_power_of_two();
    let team = context.device.threads(team.min(LARGEST_TEAM));
    let held = vectors.div_ceil(team);
    require!(held <= most, "needs rows of at most {} elements", most * team * lanes);
    let threads = context.device.threads(team.max(if learns { THREADS } else { THREADS / 2 }));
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
        .define("LANES", lanes)
        .define("TEAM", team)
        .define("HELD", held)
        .walk("kept", &kept, Fit::Tight)
        .walk("reduced", &reduced, Fit::Tight)
        .index("kept_count", kept.len())
        .index("reduced_count", vectors)
        .grid(blocks, threads);
    let seconds = Fit::Tight.seconds(context.device, traffic(problem));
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

//! Attention for a few queries, as in decoding: the keys are split among blocks, whose parts a second launch joins.

use super::super::{Context, require};
use super::operands::{kernel, lanes};
use crate::gpu::recipe::Recipe;
use crate::op::attention::{AttentionProblem, slot};

const MOST_QUERIES: usize = 16;

/// The rows that a block keeps in registers.
const MOST_ROWS: usize = 4;

/// The keys that a team has on their way at a time.
const ROUNDS: usize = 4;

/// What a unit holds at once, which keeps enough loads on their way to fill the memory's bandwidth.
const RESIDENT_BLOCKS: usize = 3;

/// Blocks this many times over even out the units' last round of work, if each still has `LEAST_STEPS`.
const WAVES: usize = 2;
const LEAST_STEPS: usize = 4;

/// A thread's instructions for a row and a key, beyond its products. It is an estimate from the source.
const SCORE_COST: usize = 16;

pub(super) fn recipe(problem: &AttentionProblem, context: Context<'_>) -> Result<Recipe, String> {
    let AttentionProblem { dtype, batch, heads, width, value_width, .. } = *problem;
    let (device, queries, keys) = (context.device, problem.queries.longest, problem.keys.longest);
    require!(problem.gradients.is_none(), "takes only the forward pass");
    require!(queries <= MOST_QUERIES, "takes at most {MOST_QUERIES} queries");
    let (inputs, threads, real) = ([slot::Q, slot::K, slot::V], device.threads(128), dtype.accumulator());
    require!(threads >= 32, "needs blocks of 32 threads");

    let lanes = lanes(problem, &inputs, context);
    let team = (width.max(value_width) / lanes).next_power_of_two().min(32);
    // Of a key, and of a value, in one thread.
    let elements = width.max(value_width).div_ceil(team * lanes) * lanes;
    let rounds = if elements * dtype.size().max(4 / lanes) > 16 { ROUNDS / 2 } else { ROUNDS };
    let sharing = problem.sharing();
    let rows = (queries * sharing).next_power_of_two().min(MOST_ROWS * 4 / real.size());
    let (tiles, groups) = ((queries * sharing).div_ceil(rows), heads / sharing);
    let (unsplit, step) = (batch * groups * tiles, threads / team * rounds);
    let places = device.units * RESIDENT_BLOCKS;
    let splits = (WAVES * places / unsplit).min(keys / (LEAST_STEPS * step)).max(1);

    let mut recipe = Recipe::default();
    let all_rows = batch * heads * queries;
    let part_bytes = (all_rows * splits).saturating_mul((value_width + 2) * real.size());
    let parts = recipe.workspace(part_bytes);
    let blocks = unsplit * splits;
    let split = kernel("attention_split", include_str!("../../kernels/portable/attention_split.cl"), problem)
        .rows(problem, &inputs)
        .output("parts", real, parts)
        .define("LANES", lanes)
        .define("TEAM", team)
        .define("ROWS", rows)
        .define("ROUNDS", rounds)
        .divisor("tiles", tiles)
        .divisor("groups", groups)
        .divisor("sharing", sharing)
        .divisor("splits", splits)
        .grid(blocks, threads);
    let streamed = (batch * groups) as f64 * (keys * (width + value_width) * dtype.size()) as f64;
    let instructions = unsplit as f64 * (keys * team * (rows * (2 * elements + SCORE_COST) + 2 * elements)) as f64;
    let idleness = (places as f64 / blocks as f64).max(1.0);
    let seconds = device.memory_seconds(streamed).max(2.0 * instructions / device.flops(dtype));
    recipe.run.push(split, seconds * idleness);

    let merge = kernel("attention_merge", include_str!("../../kernels/portable/attention_merge.cl"), problem)
        .rows(problem, &[slot::OUT])
        .statistics(problem)
        .input("parts", real, parts)
        .index("splits", splits)
        .divisor("queries", queries)
        .index("count", all_rows * value_width)
        .cover(all_rows * value_width, 128);
    recipe.run.push(merge, device.memory_seconds(part_bytes as f64));
    Ok(recipe)
}

//! The backward pass on `wgmma` in five products, where separate passes take seven: see `sm90/attention_fused.cu`.

use super::super::product::wgmma::START_CYCLES;
use super::super::{Bid, Context, require};
use super::operands::Summary;
use super::passes::{self, Pass, padded};
use super::wgmma::Shape;
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{NARROW_EXTENT, Recipe};
use crate::op::attention::AttentionProblem;

/// A job's keys, and the queries of a piece of dq.
const KEYS: usize = 128;
const PIECE_ROWS: usize = 64;

/// A unit's cycles for a visit: for each score, and for each score and column.
const SCORE_CYCLES: [f64; 2] = [0.12, 0.0027];
/// What a job takes to begin and to store.
const JOB_CYCLES: f64 = 3000.0;
/// By how many visits a job should trail the one whose sums it adds to, so that it seldom waits.
const TRAILING_VISITS: f64 = 2.3;
/// The sums are dense over the longest length, and may have this many times the rows of ragged queries.
const MOST_PADDING: usize = 4;

pub(super) fn bid(problem: &AttentionProblem, context: Context<'_>) -> Option<Bid> {
    let applies = context.device.level >= Level::Sm90 && problem.gradients.is_some();
    applies.then(|| Bid::new("attention-wgmma-fused", recipe(problem, context)))
}

fn recipe(problem: &AttentionProblem, context: Context<'_>) -> Result<Recipe, String> {
    passes::check(problem, context)?;
    let AttentionProblem { batch, heads, width, queries, .. } = *problem;
    // The two pieces of a visit lie side by side, or else one above the other.
    let (other, piece_columns) = match padded(width) {
        128 => (PIECE_ROWS, 64),
        ..=64 => (2 * PIECE_ROWS, width),
        _ => return Err("needs a width of up to 64, or of 104 to 128".into()),
    };
    require!(
        queries.ragged.is_none_or(|ragged| batch * queries.longest <= MOST_PADDING * ragged.rows),
        "needs ragged queries of similar lengths"
    );
    let pass = Pass { problem, context, owns_keys: true, sums_first: true, sums_second: true };
    let piece_bytes = PIECE_ROWS * piece_columns * DType::F32.size();
    let shape = Shape {
        consumers: 2,
        other,
        bias_stages: usize::from(pass.can_stage_bias()),
        takes_turns: false,
        reserved_bytes: 2 * (KEYS * other * problem.dtype.size() + piece_bytes),
    };
    require!(shape.fits(pass), "has no tile that fits");

    let (device, tile, tiles) = (context.device, [KEYS, other], pass.tiles(KEYS));
    let group_heads =
        ((TRAILING_VISITS * device.units as f64 / pass.visits(tile)).ceil() as usize).clamp(1, pass.heads());
    let jobs = pass.heads().next_multiple_of(group_heads).saturating_mul(tiles);
    require!(jobs <= NARROW_EXTENT, "counts only to 2^30");
    let launch = shape
        .launch(pass, ("attention_fused", include_str!("../../kernels/sm90/attention_fused.cu")), tiles)?
        .define("PIECE_COLUMNS", piece_columns)
        .divisor("group_heads", group_heads)
        .index("all_jobs", jobs)
        .index("batch", batch)
        .grid(jobs.min(device.units), 3 * 128);

    let scoring = pass.scoring_cycles(tile, shape.bias_stages > 0) * SCORE_CYCLES[0] / passes::SCORE_CYCLES;
    let visit = scoring + (KEYS * other * (width + problem.value_width) / 2) as f64 * SCORE_CYCLES[1];
    // At the start, each job of a head waits for the one before it.
    let waiting = TRAILING_VISITS * (tiles.min(device.units / group_heads).max(1) - 1) as f64 / 2.0;
    let rounds = (pass.heads() * tiles).div_ceil(device.units) as f64;
    let seconds = pass.seconds(START_CYCLES + waiting * visit + rounds * (pass.visits(tile) * visit + JOB_CYCLES));

    Ok(passes::backward(problem, context, other, |recipe, summary| {
        let bytes = (batch * heads * summary.pitch / other).saturating_mul(2 * piece_bytes);
        let (sums, marks) = (recipe.workspace(bytes), summary.marks.plus(DType::I32.size()));
        let with_sums = |launch: KernelLaunch| {
            launch.summary(summary).output("dq_sums", DType::F32, sums).output("marks", DType::I32, marks)
        };
        recipe.run.push(with_sums(launch.output("counter", DType::I32, summary.marks)), seconds);

        let pass = Pass { owns_keys: false, sums_second: false, ..pass };
        let (kernel, tiles) =
            (("attention_dq", include_str!("../../kernels/sm90/attention_dq.cu")), pass.tiles(PIECE_ROWS));
        let launch = pass.launch(kernel, [PIECE_ROWS, other], tiles, false).define("PIECE_COLUMNS", piece_columns);
        recipe.run.push(with_sums(launch.grid(pass.heads() * tiles, 128)), device.memory_seconds(1.5 * bytes as f64));
    }))
}

const _: () = assert!(PIECE_ROWS / 2 >= Summary::ROWS_PER_MARK, "each piece has a mark");

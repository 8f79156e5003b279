//! Attention on plain multiply-adds, which takes every problem.
//!
//! Each gradient has a launch of its own, which makes the scores again, so that every sum has one owner.

use super::super::Context;
use super::operands::{Summary, kernel, lanes};
use crate::DType;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::attention::{AttentionProblem, Bias, Strides, slot};

/// The share of the peak that the products reach. It is an estimate from the instructions of a step.
const SUSTAINED_SHARE: f64 = 0.4;

/// A score's mask, exponential and way through shared memory, in multiply-adds.
const SCORE_COST: usize = 24;

/// As `attention_tiles.h` names them.
#[derive(Clone, Copy)]
struct Tiles<'a> {
    problem: &'a AttentionProblem,
    context: Context<'a>,
    threads: usize,
    across: usize,
    side: usize,
}

pub(super) fn recipe(problem: &AttentionProblem, context: Context<'_>) -> Recipe {
    let (tiles, mut recipe) = (Tiles::new(problem, context), Recipe::default());
    let Some(gradients) = problem.gradients else {
        let (launch, seconds) = tiles.result(slot::OUT);
        return Recipe::single(launch.statistics(problem), seconds);
    };
    let summary = Summary::add(&mut recipe, problem, tiles.own().max(tiles.other()), context);
    let results = [slot::DQ, slot::DK, slot::DV].map(|slot| tiles.result(slot));
    for (launch, seconds) in results.into_iter().chain(gradients.dbias.map(|dbias| tiles.bias_gradient(dbias))) {
        recipe.run.push(launch.summary(summary), seconds);
    }
    recipe
}

/// What the pitch of the summary must be a multiple of, for [`bias_gradient`].
pub(super) fn summary_tile(problem: &AttentionProblem, context: Context<'_>) -> usize {
    Tiles::new(problem, context).own()
}

/// The launch for the gradient of the bias, which still lacks its summary, and its time.
pub(super) fn bias_gradient(problem: &AttentionProblem, dbias: Bias, context: Context<'_>) -> (KernelLaunch, f64) {
    Tiles::new(problem, context).bias_gradient(dbias)
}

impl<'a> Tiles<'a> {
    fn new(problem: &'a AttentionProblem, context: Context<'a>) -> Self {
        let device = context.device;
        let threads = device.threads(if device.is_processor() { 64 } else { 256 });
        // Both sizes keep a block within the 32 KiB of shared memory that every device has.
        let side = if problem.dtype == DType::F64 { 2 } else { 4 };
        Self { problem, context, threads, across: threads.min(16), side }
    }

    fn own(self) -> usize {
        self.threads / self.across * self.side
    }

    fn other(self) -> usize {
        self.across * self.side
    }

    fn kernel(self, name: &'static str, text: &'static str, owns_keys: bool) -> KernelLaunch {
        let inputs = [slot::Q, slot::K, slot::V, slot::DOUT];
        let inputs = &inputs[..3 + usize::from(self.problem.gradients.is_some())];
        kernel(name, text, self.problem)
            .header(include_str!("../../kernels/attention_tiles.h"))
            .rows(self.problem, inputs)
            .define("LANES", lanes(self.problem, inputs, self.context).min(4))
            .define("ACROSS", self.across)
            .define("SIDE", self.side)
            .flag("OWNS_KEYS", owns_keys)
            .flag("UNROLLS", !self.context.device.is_processor())
    }

    /// The launch for the output or the gradient in `slot`, and its time.
    fn result(self, slot: usize) -> (KernelLaunch, f64) {
        let AttentionProblem { batch, heads, key_heads, value_heads, width, value_width, .. } = *self.problem;
        let (result, source, result_width, own_heads) = match slot {
            slot::OUT => ("out", "v", value_width, heads),
            slot::DQ => ("dq", "k", width, heads),
            slot::DK => ("dk", "q", width, key_heads),
            _ => ("dv", "dout", value_width, value_heads),
        };
        let (owns_keys, of_scores) = (matches!(slot, slot::DK | slot::DV), matches!(slot, slot::DQ | slot::DK));
        let tiles = if owns_keys { self.problem.keys } else { self.problem.queries }.longest.div_ceil(self.own());
        let blocks = (batch * own_heads).saturating_mul(tiles);
        let launch = self
            .kernel("attention", include_str!("../../kernels/portable/attention.cl"), owns_keys)
            .rows(self.problem, &[slot])
            .define("RESULT", result)
            .define("SOURCE", source)
            .define("RESULT_WIDTH", result_width)
            .flag("IS_FORWARD", slot == slot::OUT)
            .flag("OF_SCORES", of_scores)
            .divisor("tiles", tiles)
            .divisor("own_heads", own_heads)
            .index("sharing", heads / own_heads)
            .grid(blocks, self.threads);
        (launch, self.seconds(blocks, width + value_width + if of_scores { width } else { 0 }))
    }

    fn bias_gradient(self, Bias { dtype, strides }: Bias) -> (KernelLaunch, f64) {
        let (problem, Strides { batch, head, row, column }) = (self.problem, strides);
        let axes = [
            ("example", problem.batch, batch),
            ("head", problem.heads, head),
            ("query", problem.queries.longest.div_ceil(self.own()), row),
            ("key", problem.keys.longest.div_ceil(self.other()), column),
        ];
        let mut launch = self
            .kernel("attention_bias", include_str!("../../kernels/portable/attention_bias.cl"), false)
            .output("dbias", dtype, slot::DBIAS)
            .strides("dbias", strides);
        let (mut all_blocks, mut all_visits) = (1usize, 1usize);
        for (axis, count, stride) in axes {
            let (blocks, visits) = if stride == 0 { (1, count) } else { (count, 1) };
            launch = launch.divisor(format!("{axis}_blocks"), blocks).divisor(format!("{axis}_visits"), visits);
            (all_blocks, all_visits) = (all_blocks.saturating_mul(blocks), all_visits.saturating_mul(visits));
        }
        let seconds = self.seconds(all_blocks, problem.width + problem.value_width);
        (launch.index("visits", all_visits).grid(all_blocks, self.threads), seconds)
    }

    /// The time of `blocks` that visit all scores, with `products` multiply-adds for each.
    fn seconds(self, blocks: usize, products: usize) -> f64 {
        let (problem, device) = (self.problem, self.context.device);
        let padding = |length: usize, tile: usize| length.next_multiple_of(tile) as f64 / length as f64;
        let scores = problem.scores()
            * padding(problem.queries.longest, self.own())
            * padding(problem.keys.longest, self.other());
        let idleness = blocks.div_ceil(device.units) as f64 * device.units as f64 / blocks as f64;
        2.0 * scores * (products + SCORE_COST) as f64 * idleness / (SUSTAINED_SHARE * device.flops(problem.dtype))
    }
}

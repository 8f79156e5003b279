//! What the two engines on tensor cores share: the passes of `sm80/attention_pass.h`, and the choice of their tiles.

use super::super::product::schedule::overlapped;
use super::super::shortlist::declined;
use super::super::{Bid, Context, require};
use super::operands::{Summary, kernel, lanes};
use super::portable;
use crate::DType;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::attention::{AttentionProblem, Mask, Strides, slot};

/// How many tilings are offered, so that tuning can mend the cost model's errors.
const OFFERS: usize = 4;

/// A unit's cycles for each score. Its exponentials take 1/16, and little else fails to hide behind them.
pub(super) const SCORE_CYCLES: f64 = 1.15 / 16.0;
/// What each of these adds, as a share of that. They are estimates from the instructions.
const STAGED_BIAS_SHARE: f64 = 0.4;
const DIRECT_BIAS_SHARE: f64 = 1.5;
const DROPOUT_SHARE: f64 = 2.5;

/// The registers that dropout, or a bias that is read from global memory, takes from a thread.
const EXTRA_REGISTERS: usize = 26;

#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub problem: &'a AttentionProblem,
    pub context: Context<'a>,
    pub owns_keys: bool,
    pub sums_first: bool,
    pub sums_second: bool,
}

/// One way to run a pass.
#[derive(Clone)]
pub(super) struct Tiling {
    pub name: String,
    /// The rows of a visit.
    pub other: usize,
    pub seconds: f64,
    pub launch: KernelLaunch,
}

/// The bids of an engine that gives each pass's `tilings`, quickest first.
pub(super) fn bids(
    engine: &str,
    problem: &AttentionProblem,
    context: Context<'_>,
    tilings: impl Fn(Pass<'_>) -> Result<Vec<Tiling>, String>,
) -> Vec<Bid> {
    let passes = match choices(problem, context, tilings) {
        Ok(passes) => passes,
        Err(reason) => return declined(engine, reason),
    };
    let offer = |rank: usize| {
        let chosen = Vec::from_iter(passes.iter().map(|tilings| &tilings[rank.min(tilings.len() - 1)]));
        let recipe = match chosen[..] {
            [forward] => Recipe::single(forward.launch.clone(), forward.seconds),
            _ => {
                let visit = chosen[1..].iter().map(|tiling| tiling.other).fold(1, least_common_multiple);
                backward(problem, context, visit, |recipe, summary| {
                    chosen
                        .iter()
                        .for_each(|tiling| recipe.run.push(tiling.launch.clone().summary(summary), tiling.seconds));
                })
            }
        };
        let names = Vec::from_iter(chosen.iter().map(|tiling| tiling.name.as_str()));
        Bid::new(format!("{engine}-{}", names.join("+")), Ok(recipe))
    };
    (0..passes.iter().map(Vec::len).max().unwrap_or(0).min(OFFERS)).map(offer).collect()
}

/// The summary, then what `add_passes` adds, and then the gradient of the bias. Passes that own keys copy the summary of
/// `visit` queries at a time.
pub(super) fn backward(
    problem: &AttentionProblem,
    context: Context<'_>,
    visit: usize,
    add_passes: impl FnOnce(&mut Recipe, Summary),
) -> Recipe {
    let (mut recipe, dbias) = (Recipe::default(), problem.gradients.and_then(|gradients| gradients.dbias));
    let tile = least_common_multiple(visit, dbias.map_or(1, |_| portable::summary_tile(problem, context)));
    let summary = Summary::add(&mut recipe, problem, tile, context);
    add_passes(&mut recipe, summary);
    if let Some(dbias) = dbias {
        let (launch, seconds) = portable::bias_gradient(problem, dbias, context);
        recipe.run.push(launch.summary(summary), seconds);
    }
    recipe
}

/// What every pass needs of the problem.
pub(super) fn check(problem: &AttentionProblem, context: Context<'_>) -> Result<(), String> {
    require!(matches!(problem.dtype, DType::F16 | DType::BF16), "needs f16 or bf16");
    let tensors = [slot::Q, slot::K, slot::V, slot::OUT, slot::DOUT, slot::DQ, slot::DK, slot::DV];
    let tensors = &tensors[..if problem.gradients.is_some() { 8 } else { 4 }];
    require!(lanes(problem, tensors, context) == 8, "needs contiguous rows in aligned pieces of 16 bytes");
    require!(
        problem.gradients.is_none() || problem.key_heads == problem.value_heads,
        "needs as many heads of values as of keys"
    );
    Ok(())
}

/// The tilings of each pass that the problem takes.
fn choices(
    problem: &AttentionProblem,
    context: Context<'_>,
    tilings: impl Fn(Pass<'_>) -> Result<Vec<Tiling>, String>,
) -> Result<Vec<Vec<Tiling>>, String> {
    check(problem, context)?;
    let of = |owns_keys, sums_first, sums_second| {
        let found = tilings(Pass { problem, context, owns_keys, sums_first, sums_second })?;
        require!(!found.is_empty(), "has no tile that fits");
        Ok(found)
    };
    if problem.gradients.is_none() {
        return Ok(vec![of(false, false, true)?]);
    }
    let queries = of(false, true, false)?;
    // The sums of dk and dv may not fit in registers together.
    Ok(match of(true, true, true) {
        Ok(keys) => vec![queries, keys],
        Err(_) => vec![queries, of(true, true, false)?, of(true, false, true)?],
    })
}

fn least_common_multiple(a: usize, b: usize) -> usize {
    (1..=b).map(|times| times * a).find(|multiple| multiple.is_multiple_of(b)).unwrap_or(a * b)
}

/// The columns of a panel of the kernels' `Tile`.
pub(super) fn panel(columns: usize) -> usize {
    if columns.div_ceil(32) % 2 == 1 { 32 } else { 64 }
}

pub(super) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(32)
}

impl Pass<'_> {
    pub fn is_forward(self) -> bool {
        self.sums_second && !self.owns_keys
    }

    /// The widths of the tensors whose products make scores or their gradients.
    pub fn multiplied(self) -> impl Iterator<Item = usize> {
        [self.problem.width].into_iter().chain(self.sums_first.then_some(self.problem.value_width))
    }

    /// The widths of the tensors whose rows are summed.
    pub fn summed(self) -> impl Iterator<Item = usize> {
        let first = self.sums_first.then_some(self.problem.width);
        first.into_iter().chain(self.sums_second.then_some(self.problem.value_width))
    }

    /// The tensors that it reads.
    pub fn inputs(self) -> &'static [usize] {
        &[slot::Q, slot::K, slot::V, slot::DOUT][..if self.is_forward() { 3 } else { 4 }]
    }

    /// From a number for the own side and one for the other, those for the queries and for the keys; or the reverse.
    pub fn sides<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.owns_keys { [second, first] } else { [first, second] }
    }

    /// Whether the bias can pass through shared memory, like the other operands.
    pub fn can_stage_bias(self) -> bool {
        self.problem.bias.is_some_and(|bias| {
            let Strides { batch, head, row, column } = bias.strides;
            let is_aligned = self.context.aligned && (batch | head | row).is_multiple_of(8);
            bias.dtype.size() == 2 && column == 1 && row > 0 && is_aligned
        })
    }

    /// In shared memory: a job's own rows, a visit's rows with their summary, and a visit's bias.
    pub fn bytes(self, [own, other]: [usize; 2]) -> [usize; 3] {
        let row = 2 * (padded(self.problem.width) + padded(self.problem.value_width));
        let [queries, keys] = self.sides([own, other]);
        let own_row = 2 * self.multiplied().map(padded).sum::<usize>();
        [own * own_row, other * (row + if self.owns_keys { 8 } else { 0 }), 2 * queries * padded(keys)]
    }

    /// Beyond those for scores and sums.
    pub fn extra_registers(self, stages_bias: bool) -> usize {
        let is_direct = self.problem.bias.is_some() && !stages_bias;
        EXTRA_REGISTERS * (usize::from(is_direct) + usize::from(self.problem.dropout.is_some()))
    }

    /// A unit's cycles for all but the products of a visit.
    pub fn scoring_cycles(self, [own, other]: [usize; 2], stages_bias: bool) -> f64 {
        let bias = self.problem.bias.map_or(0.0, |_| if stages_bias { STAGED_BIAS_SHARE } else { DIRECT_BIAS_SHARE });
        (own * other) as f64 * SCORE_CYCLES * (1.0 + bias + self.problem.dropout.map_or(0.0, |_| DROPOUT_SHARE))
    }

    /// A unit's cycles to fetch a visit's rows from the cache.
    pub fn fetching_cycles(self, tile: [usize; 2], stages_bias: bool) -> f64 {
        let [_, visit_bytes, bias_bytes] = self.bytes(tile);
        (visit_bytes + if stages_bias { bias_bytes } else { 0 }) as f64 / self.context.device.l2_bytes_per_cycle as f64
    }

    fn lengths(self) -> [usize; 2] {
        self.sides([self.problem.queries.longest, self.problem.keys.longest])
    }

    fn own_heads(self) -> usize {
        if self.owns_keys { self.problem.key_heads } else { self.problem.heads }
    }

    /// The jobs of one head.
    pub fn tiles(self, own: usize) -> usize {
        self.lengths()[0].div_ceil(own)
    }

    /// Of all examples.
    pub fn heads(self) -> usize {
        self.problem.batch * self.own_heads()
    }

    /// About how many a job makes.
    pub fn visits(self, [own, other]: [usize; 2]) -> f64 {
        let (problem, [own_length, other_length]) = (self.problem, self.lengths());
        let met = problem.scores() / (problem.batch * problem.heads) as f64 / own_length as f64;
        // The tiles that the diagonal crosses are half wasted.
        let waste = if own.is_multiple_of(other) { own } else { own + other } as f64 / 2.0;
        let all = other_length.div_ceil(other) as f64;
        let each = if problem.mask == Mask::None { all } else { all.min((met + waste) / other as f64) };
        each * (problem.heads / self.own_heads()) as f64
    }

    /// The time of a pass in which the busiest unit works for `cycles`.
    pub fn seconds(self, cycles: f64) -> f64 {
        let (problem, device) = (self.problem, self.context.device);
        let rows = problem.heads * problem.queries.longest + problem.key_heads * problem.keys.longest;
        let bytes = 2.0 * problem.batch as f64 * rows as f64 * (problem.width + problem.value_width) as f64;
        overlapped(cycles / device.clock, device.memory_seconds(bytes))
    }

    /// A kernel after `attention_band.h`, whose heads each have their tiles dealt into `places`.
    pub fn launch(
        self,
        (name, text): (&'static str, &'static str),
        [own, other]: [usize; 2],
        places: usize,
        stages_bias: bool,
    ) -> KernelLaunch {
        let results = if self.owns_keys { [slot::DK, slot::DV] } else { [slot::DQ, slot::OUT] };
        kernel(name, text, self.problem)
            .header(include_str!("../../kernels/sm80/fragments.h"))
            .header(include_str!("../../kernels/sm80/warp.h"))
            .header(include_str!("../../kernels/sm80/attention_pass.h"))
            .header(include_str!("../../kernels/sm80/attention_band.h"))
            .rows(self.problem, self.inputs())
            .rows(self.problem, &results[usize::from(!self.sums_first)..=usize::from(self.sums_second)])
            .when(self.is_forward(), |launch| launch.statistics(self.problem))
            .flag("OUT_IS_BF16", self.problem.dtype == DType::BF16)
            .flag("OWNS_KEYS", self.owns_keys)
            .flag("SUMS_FIRST", self.sums_first)
            .flag("SUMS_SECOND", self.sums_second)
            .flag("STAGES_BIAS", stages_bias)
            .define("OWN", own)
            .define("OTHER", other)
            .index("tiles", self.tiles(own))
            .divisor("places", places)
            .divisor("own_heads", self.own_heads())
    }
}

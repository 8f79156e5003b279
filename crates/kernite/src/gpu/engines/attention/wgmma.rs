//! Attention on `wgmma` and TMA.

use super::super::product::tma::Addressable;
use super::super::product::wgmma::{BARRIER_BYTES, CYCLES_PER_COLUMN, Left, START_CYCLES, Warpgroups, with_wgmma};
use super::super::{Bid, Context, require};
use super::operands::name_of;
use super::passes::{self, Pass, Tiling, panel};
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::NARROW_EXTENT;
use crate::op::attention::{AttentionProblem, Mask, Sequence, Strides, slot};

/// The rows of a visit.
const VISITS: [usize; 7] = [160, 128, 96, 80, 64, 48, 32];

/// For two consumers and for three: a thread's registers, and how many of them may hold scores and sums.
const REGISTERS: [[usize; 2]; 2] = [[232, 192], [160, 128]];

/// For two consumers and for three: the share of the shorter of a visit's products and scoring that is not hidden.
const EXPOSED_SHARES: [f64; 2] = [0.25, 0.15];
/// Each consumer's barriers and waits in a visit, and what a job takes to begin and to store.
const VISIT_CYCLES: f64 = 70.0;
const JOB_CYCLES: f64 = 1500.0;

/// How a block takes a pass.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub consumers: usize,
    pub other: usize,
    /// The buffers of the bias, or 0 if it does not pass through shared memory.
    pub bias_stages: usize,
    pub takes_turns: bool,
    /// Shared memory that the kernel has other uses for.
    pub reserved_bytes: usize,
}

pub(super) fn bids(problem: &AttentionProblem, context: Context<'_>) -> Vec<Bid> {
    if context.device.level < Level::Sm90 {
        Vec::new()
    } else {
        passes::bids("attention-wgmma", problem, context, tilings)
    }
}

fn tilings(pass: Pass<'_>) -> Result<Vec<Tiling>, String> {
    let problem = pass.problem;
    require!(problem.key_pages.is_none() && problem.value_pages.is_none(), "takes no pages");
    let all = |stages_bias| {
        let (bias_stages, takes_turns) = (if stages_bias { 2 } else { 0 }, pass.is_forward());
        let shape = |consumers, other| Shape { consumers, other, bias_stages, takes_turns, reserved_bytes: 0 };
        let shapes = [2, 3].into_iter().flat_map(|consumers| VISITS.map(|other| shape(consumers, other)));
        Vec::from_iter(shapes.filter(|shape| shape.fits(pass)))
    };
    let mut shapes = Some(all(pass.can_stage_bias())).filter(|all| !all.is_empty()).unwrap_or_else(|| all(false));
    shapes.sort_by(|a, b| a.seconds(pass).total_cmp(&b.seconds(pass)));
    shapes.truncate(3);
    // The model cannot tell whether turns pay, so the best tile is offered both ways.
    shapes.extend(shapes.first().map(|&best| Shape { takes_turns: !best.takes_turns, ..best }));
    shapes.into_iter().map(|shape| shape.tiling(pass)).collect()
}

/// Whether an example may end before the operand does.
fn is_cut(sequence: Sequence) -> bool {
    sequence.lengths.is_some() || sequence.ragged.is_some()
}

/// Adds `name_map`, for tiles of `lines` rows by `columns`. An axis that broadcasts has one place.
fn with_map(
    launch: KernelLaunch,
    (name, dtype, slot): (&str, DType, usize),
    [batch, heads, rows, width]: [usize; 4],
    Strides { batch: batch_stride, head, row, .. }: Strides,
    [lines, columns]: [usize; 2],
) -> Result<KernelLaunch, String> {
    require!(batch.max(heads).max(rows) <= NARROW_EXTENT, "counts only to 2^30");
    let outer = |size: usize, stride: usize| (if stride == 0 { 1 } else { size }, stride);
    let tensor =
        Addressable::new(name, dtype, &[(width, 1), (rows, row), outer(heads, head), outer(batch, batch_stride)])?;
    Ok(launch.tensor_map(format!("{name}_map"), tensor.tiled(&[panel(columns), lines]), slot))
}

impl Shape {
    fn tile(self) -> [usize; 2] {
        [64 * self.consumers, self.other]
    }

    /// The buffers of a job's own rows and of a visit's, and the bytes of all.
    fn buffers(self, pass: Pass<'_>) -> Option<[usize; 3]> {
        let [own_bytes, visit_bytes, bias_bytes] = pass.bytes(self.tile());
        let fixed = BARRIER_BYTES + self.reserved_bytes + self.bias_stages * bias_bytes;
        // Going forward, keys and values are released half a visit apart, so two buffers of each go further.
        let middle = if pass.is_forward() && !self.holds_queries(pass) { [[2, 2], [1, 3]] } else { [[1, 3], [2, 2]] };
        let counts = [[2, 4], [2, 3], middle[0], middle[1], [1, 2]];
        let sized = counts.map(|[own, visits]| [own, visits, fixed + own * own_bytes + visits * visit_bytes]);
        sized.into_iter().find(|&[.., bytes]| bytes <= pass.context.device.shared)
    }

    fn stages_bias(self) -> bool {
        self.bias_stages > 0
    }

    /// What is left of a thread's registers for scores and sums, if they fit.
    fn spare_registers(self, pass: Pass<'_>) -> Option<usize> {
        // Going forward, a visit's scores are held beside the packed weights of the one before.
        let scores = if pass.is_forward() { 3 * self.other / 4 } else { pass.multiplied().count() * self.other / 2 };
        let held = pass.summed().sum::<usize>() / 2 + scores + pass.extra_registers(self.stages_bias());
        REGISTERS[self.consumers - 2][1].checked_sub(held)
    }

    /// Whether the queries stay in registers, which spares shared memory a third of its reads for the scores.
    fn holds_queries(self, pass: Pass<'_>) -> bool {
        pass.is_forward() && self.spare_registers(pass) >= Some(pass.problem.width.next_multiple_of(16) / 4)
    }

    pub fn fits(self, pass: Pass<'_>) -> bool {
        self.spare_registers(pass).is_some() && self.buffers(pass).is_some()
    }

    /// The places of a head's tiles, and the blocks.
    fn schedule(self, pass: Pass<'_>) -> [usize; 2] {
        let (problem, units, tiles) = (pass.problem, pass.context.device.units, pass.tiles(self.tile()[0]));
        let jobs = pass.heads().saturating_mul(tiles);
        // Only the card can balance jobs whose lengths are in a table, by starting a block wherever one ends.
        if is_cut(problem.queries) || is_cut(problem.keys) {
            return [tiles, jobs];
        }
        let places = if problem.mask != Mask::None && jobs > units { tiles.div_ceil(2) } else { tiles };
        [places, pass.heads().saturating_mul(places).min(units)]
    }

    fn seconds(self, pass: Pass<'_>) -> f64 {
        let (tile, dtype) = (self.tile(), pass.problem.dtype);
        let scores = Warpgroups { dtype, left: Left::Shared, consumers: self.consumers, rows: 1, columns: self.other };
        let multiplying = pass.multiplied().map(|width| width.div_ceil(16)).sum::<usize>() as f64 * scores.cycles();
        let summing = (self.other / 16 * pass.summed().sum::<usize>()) as f64 * CYCLES_PER_COLUMN;
        let (products, scoring) =
            (self.consumers as f64 * (multiplying + summing), pass.scoring_cycles(tile, self.stages_bias()));
        let visit = products.max(scoring) + EXPOSED_SHARES[self.consumers - 2] * products.min(scoring);
        let visit = visit + self.consumers as f64 * VISIT_CYCLES;
        let visit = visit.max(pass.fetching_cycles(tile, self.stages_bias()));
        let [places, _] = self.schedule(pass);
        let unit_places = pass.heads().saturating_mul(places).div_ceil(pass.context.device.units);
        let jobs = unit_places as f64 * pass.tiles(tile[0]) as f64 / places as f64;
        pass.seconds(START_CYCLES + jobs * (pass.visits(tile) * visit + JOB_CYCLES))
    }

    fn tiling(self, pass: Pass<'_>) -> Result<Tiling, String> {
        let kernel = match pass.is_forward() {
            true => ("attention_forward", include_str!("../../kernels/sm90/attention_forward.cu")),
            false => ("attention_backward", include_str!("../../kernels/sm90/attention_backward.cu")),
        };
        let [places, blocks] = self.schedule(pass);
        let launch = self
            .launch(pass, kernel, places)?
            .flag("HOLDS_QUERIES", self.holds_queries(pass))
            .index("all_places", pass.heads().saturating_mul(places))
            .grid(blocks, 128 * (self.consumers + 1));
        let name = format!("{}x{}{}", self.tile()[0], self.other, if self.takes_turns { "t" } else { "" });
        Ok(Tiling { name, other: self.other, seconds: self.seconds(pass), launch })
    }

    /// A kernel after `attention_products.h`, with no grid yet.
    pub fn launch(
        self,
        pass: Pass<'_>,
        kernel: (&'static str, &'static str),
        places: usize,
    ) -> Result<KernelLaunch, String> {
        let problem = pass.problem;
        let [own_stages, stages, bytes] = self.buffers(pass).ok_or("has no tile that fits")?;
        let launch = pass.launch(kernel, self.tile(), places, self.stages_bias());
        let mut widths = vec![self.other, problem.width, problem.value_width];
        widths.sort_unstable();
        widths.dedup();
        let mut launch = with_wgmma(launch, problem.dtype, &widths)
            .header(include_str!("../../kernels/sm90/hopper.h"))
            .header(include_str!("../../kernels/sm90/attention_feeds.h"))
            .header(include_str!("../../kernels/sm90/attention_products.h"))
            .flag("AWAITS_BY_ITSELF", true)
            .flag("TAKE_TURNS", self.takes_turns)
            .flag("CUTS_QUERIES", is_cut(problem.queries))
            .flag("CUTS_KEYS", is_cut(problem.keys))
            .define("CONSUMERS", self.consumers)
            .define("CONSUMER_REGISTERS", REGISTERS[self.consumers - 2][0])
            .define("OWN_STAGES", own_stages)
            .define("STAGES", stages)
            .define("BIAS_STAGES", self.bias_stages.max(1))
            .resident_blocks(1)
            .dynamic_shared(bytes);

        let AttentionProblem { batch, heads, queries, keys, .. } = *problem;
        let [query_lines, key_lines] = pass.sides(self.tile());
        for &slot in pass.inputs() {
            let (sequence, lines, heads) = match slot {
                slot::K => (keys, key_lines, problem.key_heads),
                slot::V => (keys, key_lines, problem.value_heads),
                _ => (queries, query_lines, heads),
            };
            let (name, strides, width) = (name_of(slot), problem.strides(slot), problem.width_of(slot));
            let rows = sequence.ragged.map_or(sequence.longest, |ragged| ragged.rows);
            require!(rows > 0, "needs a row of {name}");
            launch =
                with_map(launch, (name, problem.dtype, slot), [batch, heads, rows, width], strides, [lines, width])?;
        }
        let Some(bias) = problem.bias.filter(|_| self.stages_bias()) else { return Ok(launch) };
        let sizes = [batch, heads, queries.longest, keys.longest];
        with_map(launch, ("bias", bias.dtype, slot::BIAS), sizes, bias.strides, [query_lines, key_lines])
    }
}

//! The product of two matrices on `wgmma` and TMA.

use super::Product;
use super::bulk_store::BulkStore;
use super::output::Output;
use super::schedule::{Schedule, may_split, overlapped};
use super::tma::{Addressable, Right};
use super::wgmma::{BARRIER_BYTES, Left, TEAM_LAYOUTS, Teams, Warpgroups, job_cycles, stages};
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{NARROW_EXTENT, Recipe};

/// The depth of a step.
const ROW_BYTES: usize = 128;

/// On the output's bytes where its rows are contiguous, since a warp then writes only half of each line at a time.
const TRANSPOSED_STORE_FACTOR: f64 = 1.4;

/// For TMA to copy a line that starts within a sector.
const UNALIGNED_LINE_CYCLES: f64 = 4.3;

/// In tiles, the height of the bands that blocks go through, so that those in progress form a square. Rows of so few
/// tiles need none.
const TALLEST_BAND: usize = 16;
const NARROW_COLUMN_TILES: usize = 8;

struct Operands<'a> {
    product: &'a Product,
    terms: usize,
    left: Addressable,
    is_left_transposed: bool,
    right: Right,
}

pub(super) fn bids(product: &Product, context: Context<'_>) -> Vec<Bid> {
    sum_bids(product, 1, context)
}

/// For the sum of so many products into an output of one group. The operands' `batch` steps from term to term.
pub(in crate::gpu) fn sum_bids(product: &Product, terms: usize, context: Context<'_>) -> Vec<Bid> {
    if context.device.level < Level::Sm90 || product.dtype == DType::F64 {
        return Vec::new();
    }
    let operands = match Operands::new(product, terms, context) {
        Ok(operands) => operands,
        Err(reason) => return declined("wgmma", reason),
    };
    let left = if operands.is_left_transposed && product.dtype == DType::F32 { Left::Registers } else { Left::Shared };
    let tilings = operands.right.tile_widths(product.right.size).into_iter().flat_map(|columns| {
        TEAM_LAYOUTS.map(|[consumers, count, rows]| Teams {
            warpgroups: Warpgroups { dtype: product.dtype, left, consumers, rows, columns },
            count,
        })
    });
    let scheduled = tilings.filter(Teams::fit_in_registers).map(|teams| (teams, operands.schedule(teams, context)));
    quickest("wgmma", Ok(scheduled.map(|tiling| (tiling.1.seconds, tiling)).collect()), |_, (teams, schedule)| {
        let mut recipe = Recipe::default();
        product.output.produce(&mut recipe, &schedule, |output| operands.launch(teams, &schedule, output, context));
        (teams.name(ROW_BYTES), recipe)
    })
}

impl<'a> Operands<'a> {
    fn new(product: &'a Product, terms: usize, context: Context<'_>) -> Result<Self, String> {
        let Product { dtype, depth, left, right, output, .. } = product;
        require!(context.aligned, "needs operands aligned to 16 bytes");
        require!(
            left.size.max(right.size).max(terms * depth).max(output.groups) <= NARROW_EXTENT,
            "counts only to 2^30"
        );
        let [[deep, rows, lefts], [right_depth, columns, rights]] = [left, right].map(|it| {
            [
                (*depth, it.depth_step),
                (it.size, it.step),
                (if it.batch > 0 { terms * output.groups } else { 1 }, it.batch),
            ]
        });
        let tensor = |inner, outer| Addressable::new("the left matrix", *dtype, &[inner, outer, lefts]);
        let (left, is_left_transposed) =
            tensor(deep, rows).map(|plain| (plain, false)).or_else(|_| tensor(rows, deep).map(|it| (it, true)))?;
        let right = Right::new("the right matrix", *dtype, [right_depth, columns, (1, 0), rights])?;
        Ok(Self { product, terms, left, is_left_transposed, right })
    }

    fn steps(&self) -> usize {
        self.terms * self.term_steps()
    }

    fn term_steps(&self) -> usize {
        (self.product.depth * self.product.dtype.size()).div_ceil(ROW_BYTES)
    }

    /// Along the rows, the columns and the groups.
    fn tiles(&self, teams: Teams) -> [usize; 3] {
        let Product { left, right, output, .. } = self.product;
        [left.size.div_ceil(teams.rows()), right.size.div_ceil(teams.warpgroups.columns), output.groups]
    }

    /// To load a step's lines where they start within sectors.
    fn unaligned_step_cycles(&self, teams: Teams) -> f64 {
        let Product { dtype, left, right, .. } = self.product;
        let tiles = [(left, teams.rows()), (right, teams.warpgroups.columns)].into_iter();
        let unaligned = tiles.filter(|(it, _)| !(it.step.max(it.depth_step) * dtype.size()).is_multiple_of(32));
        unaligned.map(|(it, lines)| lines.min(it.size) as f64 * UNALIGNED_LINE_CYCLES).sum()
    }

    /// The depth whole, or split so that few tiles fill the device.
    fn schedule(&self, teams: Teams, context: Context<'_>) -> Schedule {
        let (device, output, tiles) = (context.device, &self.product.output, self.tiles(teams));
        let (count, step) = (tiles.iter().product::<usize>(), teams.step_cycles(ROW_BYTES, tiles[1]));
        let step = step.max(self.unaligned_step_cycles(teams));
        let written = output.bytes() * if output.access(1).along_rows { TRANSPOSED_STORE_FACTOR } else { 1.0 };
        let Product { left, right, .. } = self.product;
        let right = match self.right.is_transposed {
            true => self.product.bytes_in_runs(right, teams.warpgroups.columns),
            false => self.product.bytes(right),
        };
        let memory = device.memory_seconds(self.terms as f64 * (self.product.bytes(left) + right) + written);
        let with = |splits: usize| {
            let split_steps = self.steps().div_ceil(splits);
            let splits = self.steps().div_ceil(split_steps);
            let storing = teams.storing_cycles(output) * if splits > 1 { 4 / output.dtype.size() } else { 1 } as f64;
            let jobs = (count * splits).div_ceil(device.units);
            let working = job_cycles(jobs, teams.count, split_steps as f64 * step, storing) / device.clock;
            let seconds = overlapped(working, memory) + output.summing_seconds(splits, device);
            Schedule { splits, split_steps, seconds }
        };
        let split = with((device.units / count).max(1));
        let others = Some(split).filter(|split| may_split(output, split.splits, context));
        others.into_iter().fold(with(1), |whole, split| if split.seconds < whole.seconds { split } else { whole })
    }

    fn launch(&self, teams: Teams, schedule: &Schedule, output: &Output, context: Context<'_>) -> KernelLaunch {
        let (Product { dtype, left, right, .. }, warpgroups) = (self.product, teams.warpgroups);
        let (chunk, stage_bytes) = (ROW_BYTES / dtype.size(), (teams.rows() + warpgroups.columns) * ROW_BYTES);
        let bulk = BulkStore::new(output, schedule.splits, warpgroups);
        let bulk_bytes = BulkStore::bytes(bulk.as_ref());
        let (tiles, stages) = (self.tiles(teams), stages(stage_bytes, bulk_bytes, context.device).min(16));
        let tallest = if tiles[1] > NARROW_COLUMN_TILES { TALLEST_BAND } else { 1 };
        let band = (1..=tallest).rfind(|&band| tiles[0].is_multiple_of(band)).unwrap_or(1);
        let jobs = tiles.iter().product::<usize>() * schedule.splits;
        let left_box = [chunk, if self.is_left_transposed { chunk } else { teams.rows() }];
        let launch = warpgroups.launch("wgmma_matrix", include_str!("../../kernels/sm90/matrix.cu"), output);
        self.right
            .bind(BulkStore::bind(bulk.as_ref(), launch, output), "right", right.slot, [ROW_BYTES, warpgroups.columns])
            .define("ROW_BYTES", ROW_BYTES)
            .define("TEAMS", teams.count)
            .define("STAGES", stages)
            .flag("QUADS", false)
            .flag("LEFT_IS_TRANSPOSED", self.is_left_transposed)
            .tensor_map("left", self.left.tiled(&left_box), left.slot)
            .index("left_matrices", (left.batch > 0).into())
            .index("right_matrices", (right.batch > 0).into())
            .index("all_jobs", jobs)
            .index("all_steps", self.steps())
            .index("split_steps", schedule.split_steps)
            .divisor("term_steps", self.term_steps())
            .divisor("splits", schedule.splits)
            .divisor("band", band)
            .divisor("bands", tiles[0] / band)
            .divisor("column_tiles", tiles[1])
            .dynamic_shared(stages * stage_bytes + bulk_bytes + BARRIER_BYTES)
            .grid(jobs.min(context.device.units), warpgroups.threads())
    }
}

//! How a product's depth is split among blocks, so that few tiles still fill the device, and how the parts
//! are added up.

use super::output::{Output, Strides};
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::Context;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;

/// What one block costs, in cycles.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct BlockCost {
    /// Of a unit's throughput, for each step of the depth.
    pub step: f64,
    /// The least that a step takes, however idle the unit is.
    pub step_latency: f64,
    /// Of a unit's throughput, to begin and to store.
    pub ends: f64,
    /// The blocks that one unit runs at a time.
    pub resident: usize,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Schedule {
    pub splits: usize,
    pub split_steps: usize,
    /// With the summing of the splits.
    pub seconds: f64,
}

impl Schedule {
    /// Whether an uneven spread of blocks would cost more than an early start saves.
    pub fn is_long(&self) -> bool {
        self.seconds > 20e-6
    }
}

/// Cycles from a block's start to its first tile, and from its last sum to its end.
const BLOCK_LATENCY: f64 = 2000.0;

/// A sum of more steps than this is split if there is room, since its rounding error grows with its length.
const LONG_SUM: usize = 4096;

/// Partial sums may take this much memory when the caller sets no limit.
const MAX_PARTIAL_BYTES: usize = 128 << 20;

/// The quickest split of `tiles` tiles of `steps` steps each, which read `input_bytes` between them.
pub(in crate::gpu) fn schedule(
    tiles: usize,
    steps: usize,
    cost: BlockCost,
    input_bytes: f64,
    output: &Output,
    context: Context<'_>,
) -> Schedule {
    let device = context.device;
    let (steps, slots) = (steps.max(1), device.units * cost.resident);
    let memory = device.memory_seconds(input_bytes + output.bytes());
    let scattering = output.scattering_seconds(device);
    let with = |splits: usize| {
        let split_steps = steps.div_ceil(splits.clamp(1, steps));
        let (splits, length) = (steps.div_ceil(split_steps), split_steps as f64);
        let (block, blocks) = (length * cost.step + cost.ends, tiles * splits);
        let alone = length * cost.step.max(cost.step_latency) + cost.ends + BLOCK_LATENCY;
        let wave =
            |blocks: usize| if blocks == 0 { 0.0 } else { (blocks.div_ceil(device.units) as f64 * block).max(alone) };
        let work = ((blocks / slots) as f64 * wave(slots) + wave(blocks % slots)) / device.clock;
        Schedule {
            splits,
            split_steps,
            seconds: overlapped(work, memory) + scattering + output.summing_seconds(splits, device),
        }
    };
    let filling = [device.units / 2, device.units, slots, 2 * slots, 3 * slots, 4 * slots].map(|blocks| blocks / tiles);
    let fitting = |schedule: &Schedule| may_split(output, schedule.splits, context);
    let candidates = [1, 2, 3, 4, steps.div_ceil(LONG_SUM)].into_iter().chain(filling).map(with).filter(fitting);
    let rank = |schedule: &Schedule| (schedule.split_steps > LONG_SUM, schedule.seconds.to_bits());
    candidates.min_by_key(rank).unwrap_or_else(|| with(1))
}

/// Whether there is room for the partial sums.
pub(in crate::gpu) fn may_split(output: &Output, splits: usize, context: Context<'_>) -> bool {
    output.partial_bytes(splits) <= context.workspace_limit.unwrap_or(usize::MAX).min(MAX_PARTIAL_BYTES)
}

/// The time of two activities that mostly, but not wholly, hide each other.
pub(in crate::gpu) fn overlapped(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).powf(0.25)
}

impl Output {
    /// The bytes of the partial sums when the depth is split so many ways.
    pub fn partial_bytes(&self, splits: usize) -> usize {
        if splits > 1 { self.len().saturating_mul(splits * self.dtype.accumulator().size()) } else { 0 }
    }

    /// The time to add the partial sums, which mostly stay in the cache.
    pub fn summing_seconds(&self, splits: usize, device: &Capabilities) -> f64 {
        let bytes = self.partial_bytes(splits);
        let in_cache = if bytes < device.l2_bytes / 2 { 1.0 } else { 2.0 };
        if splits > 1 { device.memory_seconds(in_cache * bytes as f64) + Capabilities::LAUNCH_SECONDS } else { 0.0 }
    }

    /// Adds the launch that `product` makes for an output, and if there are several splits, the one that sums them.
    pub fn produce(&self, recipe: &mut Recipe, schedule: &Schedule, product: impl FnOnce(&Self) -> KernelLaunch) {
        match schedule.splits {
            1 => recipe.run.push(product(self), schedule.seconds),
            _ => self.produce_through_partials(recipe, schedule, product),
        }
    }

    /// As `produce`, but `product` always gets a gapless output.
    pub fn produce_through_partials(
        &self,
        recipe: &mut Recipe,
        schedule: &Schedule,
        product: impl FnOnce(&Self) -> KernelLaunch,
    ) {
        let Schedule { splits, seconds, .. } = *schedule;
        let (access, real) = (self.access(4), self.dtype.accumulator());
        let (rows, columns) = (self.rows(), self.columns);
        let (inner, outer) = if access.along_rows { (rows, columns) } else { (columns, rows) };
        let (row, column) = if access.along_rows { (1, rows) } else { (columns, 1) };
        let stepped = |size: usize, stride: usize| if size > 1 { stride } else { 0 };
        let digit = |i: usize| stepped(self.row_sizes[i], row * self.rows_within(i));
        let partials = Self {
            dtype: real,
            place: recipe.workspace(self.len() * splits * real.size()),
            blend: (1.0.into(), 0.0.into()),
            strides: Strides {
                rows: std::array::from_fn(digit),
                column: stepped(columns, column),
                group: rows * columns,
            },
            split_stride: self.len(),
            aligned: true,
            is_interleaved: false,
            epilogue: None,
            ..*self
        };
        recipe.run.push(product(&partials), seconds - Capabilities::LAUNCH_SECONDS);

        const THREADS: usize = 256;
        let items = self.len() / access.vector;
        let parts = match splits {
            64.. if items < 1 << 14 => 32,
            16.. if items < 1 << 17 => 8,
            _ => 1,
        };
        let launch = KernelLaunch::new("sum_splits", include_str!("../../kernels/portable/sum_splits.cl"), real)
            .define("PARTS", parts)
            .input("partials", real, partials.place)
            .index("splits", splits)
            .index("split_size", self.len())
            .divisor("inner_size", inner)
            .divisor("outer_size", outer)
            .grid(items.div_ceil(THREADS / parts), THREADS)
            .shrinks_to(parts);
        recipe.run.push(self.bind(launch, access), 0.0);
    }
}

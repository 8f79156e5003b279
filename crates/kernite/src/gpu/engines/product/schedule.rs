//! How a product's depth is split among blocks, so that few tiles still fill the device.

use super::output::Output;
use crate::gpu::engines::Context;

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

/// From a block's start to its first tile, and from its last sum to its end.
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
    let with = |splits: usize| {
        let split_steps = steps.div_ceil(splits.clamp(1, steps));
        let (splits, length) = (steps.div_ceil(split_steps), split_steps as f64);
        let (block, blocks) = (length * cost.step + cost.ends, tiles * splits);
        let alone = length * cost.step.max(cost.step_latency) + cost.ends + BLOCK_LATENCY;
        let wave =
            |blocks: usize| if blocks == 0 { 0.0 } else { (blocks.div_ceil(device.units) as f64 * block).max(alone) };
        let work = ((blocks / slots) as f64 * wave(slots) + wave(blocks % slots)) / device.clock;
        Schedule { splits, split_steps, seconds: overlapped(work, memory) + output.summing_seconds(splits, device) }
    };
    let limit = context.workspace_limit.unwrap_or(usize::MAX).min(MAX_PARTIAL_BYTES);
    let filling = [device.units / 2, device.units, slots, 2 * slots, 3 * slots, 4 * slots].map(|blocks| blocks / tiles);
    let fitting = |schedule: &Schedule| output.partial_bytes(schedule.splits) <= limit;
    let candidates = [1, 2, 3, 4, steps.div_ceil(LONG_SUM)].into_iter().chain(filling).map(with).filter(fitting);
    let rank = |schedule: &Schedule| (schedule.split_steps > LONG_SUM, schedule.seconds.to_bits());
    candidates.min_by_key(rank).unwrap_or_else(|| with(1))
}

/// The time of two activities that mostly, but not wholly, hide each other.
pub(in crate::gpu) fn overlapped(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).powf(0.25)
}

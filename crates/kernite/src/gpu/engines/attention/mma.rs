//! Attention on `mma.sync`, for every card from sm_80 on, and for pages, which TMA does not follow.

use super::super::product::mma::{form, sustained_lanes};
use super::super::product::schedule::overlapped;
use super::super::{Bid, Context};
use super::passes::{self, Pass, Tiling};
use crate::gpu::capabilities::Level;
use crate::op::attention::AttentionProblem;

/// A block's warps, each one's bands of 16 rows, and the rows of a visit.
const SHAPES: [[usize; 3]; 11] = [
    [4, 2, 128],
    [4, 2, 64],
    [4, 2, 32],
    [8, 2, 64],
    [8, 2, 32],
    [8, 1, 128],
    [8, 1, 64],
    [8, 1, 32],
    [4, 1, 64],
    [4, 1, 32],
    [4, 1, 16],
];

/// A thread's registers beyond its scores and sums.
const OTHER_REGISTERS: usize = 60;
/// The shared memory that the driver takes for each block.
const RESERVED_BYTES: usize = 1024;
/// What shared memory gives a unit in each cycle.
const SHARED_BYTES_PER_CYCLE: f64 = 128.0;
/// A unit's cycles for the barriers and the copies of a visit, and for a job to begin and to store.
const VISIT_CYCLES: f64 = 120.0;
const JOB_CYCLES: f64 = 2500.0;

pub(super) fn bids(problem: &AttentionProblem, context: Context<'_>) -> Vec<Bid> {
    if context.device.level < Level::Sm80 {
        return Vec::new();
    }
    passes::bids("attention-mma", problem, context, |pass| {
        let all = |stages_bias| Vec::from_iter(SHAPES.into_iter().filter_map(|shape| tiling(pass, shape, stages_bias)));
        let mut tilings = Some(all(pass.can_stage_bias())).filter(|all| !all.is_empty()).unwrap_or_else(|| all(false));
        tilings.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(tilings)
    })
}

fn tiling(pass: Pass<'_>, [warps, bands, other]: [usize; 3], stages_bias: bool) -> Option<Tiling> {
    let (device, tile) = (pass.context.device, [16 * warps * bands, other]);
    let [own_bytes, visit_bytes, bias_bytes] = pass.bytes(tile);
    let stages = if pass.is_forward() { 1 } else { 2 };
    let bytes = own_bytes + stages * (visit_bytes + if stages_bias { bias_bytes } else { 0 });
    let (summed, depth) = (pass.summed().sum::<usize>(), pass.multiplied().map(|width| width.next_multiple_of(16)));
    let held = bands * (summed + other * pass.multiplied().count()) / 2;
    let registers = (held + OTHER_REGISTERS + pass.extra_registers(stages_bias)).next_multiple_of(8);
    if registers > 256 || bytes > device.shared {
        return None;
    }
    let by_memory = (device.shared + RESERVED_BYTES) / (bytes + RESERVED_BYTES);
    let resident = by_memory.min(device.resident(32 * warps, registers));

    let (depth, jobs) = (depth.sum::<usize>(), pass.heads().saturating_mul(pass.tiles(tile[0])));
    let multiplying = (tile[0] * other * (depth + summed)) as f64 / sustained_lanes(device, 2);
    let loading =
        (2 * (warps * other * (depth + summed) + tile[0] * depth) + visit_bytes) as f64 / SHARED_BYTES_PER_CYCLE;
    let (products, scoring) = (overlapped(multiplying, loading), pass.scoring_cycles(tile, stages_bias) + VISIT_CYCLES);
    // A warp does one or the other, so they overlap only among a scheduler's warps, and best if of different blocks.
    let (unit_jobs, blocks) = (jobs.div_ceil(device.units), resident.min(jobs.div_ceil(device.units)) as f64);
    let visit = products.max(scoring) + products.min(scoring) / (blocks * (warps as f64 / 4.0).sqrt());
    let visit = visit.max(pass.fetching_cycles(tile, stages_bias));
    let seconds = pass.seconds(unit_jobs as f64 * (pass.visits(tile) * visit + JOB_CYCLES / blocks));

    let kernel = ("attention_mma", include_str!("../../kernels/sm80/attention.cu"));
    let launch = pass
        .launch(kernel, tile, pass.tiles(tile[0]), stages_bias)
        .define("MMA_FORM", form(pass.problem.dtype))
        .define("BANDS", bands)
        .resident_blocks(resident)
        .dynamic_shared(bytes)
        .grid(jobs, 32 * warps);
    Some(Tiling { name: format!("{}x{other}w{warps}", tile[0]), other, seconds, launch })
}

//! The tiled product on plain multiply-adds, for every device and for strict f32.

use super::contraction::{Contraction, Copying, Tile};
use super::schedule::{BlockCost, Schedule, schedule};
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::engines::shortlist::quickest;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;

/// A block's rows and columns, and each thread's.
type Shape = ([usize; 2], [usize; 2]);

const SHAPES: [Shape; 12] = [
    ([128, 128], [16, 8]),
    ([128, 128], [8, 8]),
    ([128, 64], [8, 8]),
    ([64, 128], [8, 8]),
    ([64, 64], [8, 8]),
    ([256, 32], [8, 8]),
    ([128, 32], [8, 4]),
    ([256, 16], [8, 4]),
    ([64, 64], [4, 4]),
    ([128, 16], [4, 4]),
    ([128, 8], [4, 4]),
    ([32, 32], [4, 4]),
];

/// A thread's instructions to copy into shared memory: for each vector, and for each of its elements.
const COPY_INSTRUCTIONS: [f64; 2] = [10.0, 1.5];
/// The same in a plain product, and a thread's further instructions in each step.
const PLAIN_COPY_INSTRUCTIONS: [f64; 2] = [4.0, 1.0];
const STEP_INSTRUCTIONS: usize = 90;
/// On a step, and on a block's ends, when a thread's sums leave room for few warps.
const FEW_WARPS_FACTORS: [f64; 2] = [1.03, 2.5];
/// On a copy whose threads each read a sector of their own.
const SCATTERED_COPY_FACTOR: f64 = 4.0;
/// Instruction slots for each word read from shared memory, which serves a quarter of the lanes at a time.
const SHARED_READ_SLOTS: f64 = 3.9;
/// On a step, when no other block on the unit fills its stalls, and the least cycles that it then takes.
const LONE_BLOCK_FACTOR: f64 = 1.6;
const LEAST_STEP_CYCLES: f64 = 700.0;
/// A thread's instructions to find its tile and list its sites.
const START_INSTRUCTIONS: usize = 200;

struct Tiling {
    tile: Tile,
    own: [usize; 2],
    copying: [Copying; 2],
    resident: usize,
    schedule: Schedule,
}

/// The `parts` run one after another, with one tile.
pub(in crate::gpu) fn bids(parts: &[Contraction], context: Context<'_>) -> Vec<Bid> {
    // On a processor a new tile costs more to compile than it ever saves.
    let shapes = if context.device.is_processor() { &SHAPES[SHAPES.len() - 1..] } else { &SHAPES };
    // Only CUDA is sure to give a thread the registers for the largest share, and then only in f32.
    let most_sums =
        if context.device.level >= Level::Cuda && parts.iter().all(|it| it.dtype != DType::F64) { 128 } else { 64 };
    let fits = |([m, n], [own_m, own_n]): &&Shape| {
        own_m * own_n <= most_sums && m * n / (own_m * own_n) <= context.device.max_threads
    };
    let candidates = shapes.iter().filter(fits).map(|&shape| {
        let tilings: Vec<_> = parts.iter().map(|part| tiling(part, shape, context)).collect();
        (tilings.iter().map(|tiling| tiling.schedule.seconds).sum(), tilings)
    });
    quickest("gemm", Ok(candidates.collect()), |_, tilings| {
        let mut recipe = Recipe::default();
        for (part, Tiling { tile, own, copying, resident, schedule }) in parts.iter().zip(&tilings) {
            part.output.produce(&mut recipe, schedule, |output| {
                let launch =
                    KernelLaunch::new("gemm", include_str!("../../kernels/portable/gemm.cl"), part.dtype.accumulator())
                        .define("OWN_M", own[0])
                        .define("OWN_N", own[1])
                        .define("DEPTH_FOR", if context.device.is_processor() { "ROLLED_FOR" } else { "UNROLLED_FOR" })
                        .resident_blocks((512 / tile.threads).min(*resident))
                        .when(schedule.is_long(), KernelLaunch::starts_late);
                part.bind(output.bind(launch, output.access(4)), *tile, *copying, schedule.split_steps)
            });
        }
        let Tile { m, n, threads, .. } = tilings[0].tile;
        (format!("{m}x{n}w{}", threads / 32), recipe)
    })
}

fn tiling(part: &Contraction, ([m, n], [own_m, own_n]): Shape, context: Context<'_>) -> Tiling {
    let (device, real) = (context.device, part.dtype.accumulator());
    let threads = m * n / (own_m * own_n);
    let shared = |k: usize| 2 * k * (m + n + 8) * real.size() + (2 * threads + m) * 24;
    let widest = (16 / part.dtype.size()).min(4);
    let copying = part.copying(widest).map(|c| Copying { vector: if c.vector == widest { widest } else { 1 }, ..c });
    // What is fetched waits in registers, which also bounds the depth of a step.
    let held = |k: usize| k * (m + n) / threads * real.size() / 4;
    let fits = |&k: &usize| shared(k) <= device.static_shared && held(k) <= if own_m * own_n >= 64 { 18 } else { 24 };
    let tile = Tile { m, n, k: [16, 8].into_iter().find(fits).unwrap_or(4), threads };

    let registers = (own_m * own_n + 2 * (own_m + own_n)) * real.size() / 4 + 32;
    let resident = device.resident(threads, registers.next_multiple_of(32)).clamp(1, 8);
    let [each_vector, each_element] =
        if part.plain_steps(copying).is_some() { PLAIN_COPY_INSTRUCTIONS } else { COPY_INSTRUCTIONS };
    let copy_cost = |copying: Copying| {
        (each_vector / copying.vector as f64 + each_element)
            * if copying.is_coalesced() { 1.0 } else { SCATTERED_COPY_FACTOR }
    };
    let penalty = device.penalty(real) as f64;
    // Small shares of the tile wait for shared memory.
    let reads = (real.size() * (own_m + own_n)) as f64 / (4 * own_m * own_n) as f64;
    let arithmetic = (m * n) as f64 * (penalty + reads).max(SHARED_READ_SLOTS * reads);
    let instructions = tile.k as f64
        * (arithmetic + m as f64 * copy_cost(copying[0]) + n as f64 * copy_cost(copying[1]))
        + (STEP_INSTRUCTIONS * threads) as f64;
    let [step_stalls, end_stalls] = if own_m * own_n > 64 { FEW_WARPS_FACTORS } else { [1.0; 2] };
    let lanes = device.lanes as f64;
    let cost = BlockCost {
        step: step_stalls * instructions / lanes,
        step_latency: (LONE_BLOCK_FACTOR * instructions / threads.min(device.lanes) as f64).max(LEAST_STEP_CYCLES),
        ends: end_stalls
            * ((m * n) as f64 * part.output.cycles_to_store() + (START_INSTRUCTIONS * threads) as f64 / lanes),
        resident,
    };
    let schedule =
        schedule(part.tiles(tile), part.depth().div_ceil(tile.k), cost, part.input_bytes, &part.output, context);
    Tiling { tile, own: [own_m, own_n], copying, resident, schedule }
}

//! The tiled product on `mma.sync`, for every card from sm_80 on, for f64, and for what TMA cannot address.

use super::contraction::{Contraction, Copying, Tile};
use super::output::{Access, Output};
use super::schedule::{BlockCost, Schedule, overlapped, schedule};
use crate::DType;
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::shortlist::quickest;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;

/// A block's rows and columns, and each warp's.
type Shape = ([usize; 2], [usize; 2]);

const SHAPES: [Shape; 13] = [
    ([192, 128], [48, 64]),
    ([96, 128], [48, 64]),
    ([256, 128], [64, 64]),
    ([128, 128], [64, 64]),
    ([256, 64], [64, 64]),
    ([128, 128], [64, 32]),
    ([128, 64], [64, 32]),
    ([128, 64], [32, 32]),
    ([256, 32], [64, 32]),
    ([128, 32], [32, 32]),
    ([64, 64], [32, 32]),
    ([128, 16], [32, 16]),
    ([32, 32], [16, 16]),
];

/// The share of the tensor cores' peak that `mma.sync` sustains, and that in the narrow types where `wgmma` exists.
const SUSTAINED_SHARE: f64 = 0.9;
const SUSTAINED_SHARE_BESIDE_WGMMA: f64 = 0.62;
/// A unit's cycles for a warp's copy: its own price, and that of each byte of a vector.
const COPY_CYCLES: [f64; 2] = [3.0, 0.25];
/// On a copy whose elements have gaps between them.
const SPACED_COPY_FACTOR: f64 = 2.5;
/// A unit's cycles for a warp's copy of scattered elements, or of those too short for `cp.async`.
const SCATTERED_COPY_CYCLES: f64 = 24.0;
/// What each TF32 operand that is not contiguous along the depth adds to a step, as a share of it.
const TURNING_SHARE: f64 = 0.25;
/// On a step, when no other block on the unit fills its stalls: with one warp for each scheduler, and with two.
const LONE_BLOCK_FACTORS: [f64; 2] = [1.3, 1.1];
/// The least cycles that a step takes, and what it waits beyond its work if its copies block.
const LEAST_STEP_CYCLES: f64 = 350.0;
const BLOCKING_COPY_CYCLES: f64 = 1500.0;
/// A unit's cycles for a block to list its sites and fill its ring.
const START_CYCLES: f64 = 1600.0;

struct Tiling {
    tile: Tile,
    warp: [usize; 2],
    copying: [Copying; 2],
    stages: usize,
    stage_bytes: usize,
    resident: usize,
    schedule: Schedule,
}

/// The `parts` run one after another, with one tile.
pub(in crate::gpu) fn bids(parts: &[Contraction], context: Context<'_>) -> Vec<Bid> {
    let candidates = SHAPES.iter().filter_map(|&shape| {
        let tilings: Vec<_> = parts.iter().map(|part| tiling(part, shape, context)).collect::<Option<_>>()?;
        Some((tilings.iter().map(|tiling| tiling.schedule.seconds).sum(), tilings))
    });
    quickest("mma", Ok(candidates.collect()), |_, tilings| {
        let mut recipe = Recipe::default();
        for (part, tiling) in parts.iter().zip(&tilings) {
            part.output.produce(&mut recipe, &tiling.schedule, |output| launch(part, tiling, output));
        }
        let Tile { m, n, threads, .. } = tilings[0].tile;
        (format!("{m}x{n}w{}", threads / 32), recipe)
    })
}

/// Adds what `fragments.h` needs to store to `output`.
pub(in crate::gpu) fn with_fragments(launch: KernelLaunch, output: &Output) -> KernelLaunch {
    let mut access = output.access(16 / output.dtype.size());
    // A lane holds pairs of columns, and trades with its neighbours only for a whole 16 bytes.
    access.vector = match access.vector * output.dtype.size() {
        16 if access.along_rows && output.dtype == DType::F32 => 4,
        _ if access.along_rows => 1,
        16 => access.vector,
        _ => access.vector.min(2),
    };
    with_vectors(launch, output, access)
}

/// The same for a kernel whose lanes hold the vectors of `access` with no trade.
pub(in crate::gpu) fn with_vectors(launch: KernelLaunch, output: &Output, access: Access) -> KernelLaunch {
    output
        .bind(launch, access)
        .rarely_blends("out")
        .header(include_str!("../../kernels/sm80/fragments.h"))
        .header(include_str!("../../kernels/sm80/vectors.h"))
        .header(match output.epilogue {
            Some(_) => include_str!("../../kernels/sm80/fused_fragments.h"),
            None => include_str!("../../kernels/sm80/bare_fragments.h"),
        })
        .flag("OUT_IS_BF16", output.dtype == DType::BF16)
}

/// The instruction for `dtype`, as a kernel's source writes a string.
pub(in crate::gpu) fn form(dtype: DType) -> String {
    match dtype {
        DType::F64 => r#""m16n8k4.row.col.f64.f64.f64.f64""#.into(),
        DType::F32 => r#""m16n8k8.row.col.f32.tf32.tf32.f32""#.into(),
        half => format!(r#""m16n8k16.row.col.f32.{half}.{half}.f32""#),
    }
}

/// The multiply-adds that a unit sustains in each cycle, on elements of `size` bytes.
pub(in crate::gpu) fn sustained_lanes(device: &Capabilities, size: usize) -> f64 {
    device.tensor_lanes as f64
        * match size {
            8 => SUSTAINED_SHARE / 16.0,
            _ if device.tensor_lanes > 1024 => SUSTAINED_SHARE_BESIDE_WGMMA * 2.0 / size as f64,
            _ => SUSTAINED_SHARE * 2.0 / size as f64,
        }
}

fn launch(part: &Contraction, tiling: &Tiling, output: &Output) -> KernelLaunch {
    let launch = KernelLaunch::new("mma", include_str!("../../kernels/sm80/mma.cu"), part.dtype.accumulator())
        .header(include_str!("../../kernels/sm80/warp.h"))
        .define("MMA_FORM", form(part.dtype))
        .define("WARP_M", tiling.warp[0])
        .define("WARP_N", tiling.warp[1])
        .define("STAGES", tiling.stages)
        .resident_blocks(tiling.resident)
        .when(tiling.schedule.is_long(), KernelLaunch::starts_late)
        .dynamic_shared(tiling.stages * tiling.stage_bytes);
    part.bind(with_fragments(launch, output), tiling.tile, tiling.copying, tiling.schedule.split_steps)
}

fn tiling(part: &Contraction, ([m, n], warp): Shape, context: Context<'_>) -> Option<Tiling> {
    let (device, size) = (context.device, part.dtype.size());
    let (warps, sum_registers) = (m * n / (warp[0] * warp[1]), warp[0] * warp[1] / 32 * size.max(4) / 4);
    let threads = 32 * warps;
    let copying = part.copying(16 / size);
    if !m.is_power_of_two() && !copying[0].along_depth {
        return None;
    }
    let (fragment_registers, other_registers) = ((warp[0] + warp[1]) / 2, if size == 8 { 48 } else { 32 });
    let registers = match sum_registers {
        ..=64 => (sum_registers + fragment_registers + other_registers).max(96).next_multiple_of(32),
        _ => 256,
    };
    let most_resident = device.resident(threads, registers).max(1);
    let stage_bytes = |k: usize| (m + n) * k * size;
    let tables = m * 16 + threads * 48 + 1024;
    let stages =
        |k: usize, resident: usize| ((device.shared / resident).saturating_sub(tables) / stage_bytes(k)).min(4);
    // A step has at least two products along the depth, so that one can be loaded during the other.
    let least = (64 / size).max(16);
    let depths = [if part.depth() <= least { least } else { 128 / size }, least];
    // Long lines matter more than a third or fourth resident block.
    let choices = [
        (depths[0], most_resident.min(4)),
        (depths[0], most_resident.min(3)),
        (depths[0], most_resident.min(2)),
        (depths[1], most_resident.min(2)),
        (depths[0], 1),
        (depths[1], 1),
    ];
    let (k, resident) =
        choices.into_iter().find(|&(k, resident)| stages(k, resident) >= 3).filter(|_| sum_registers <= 128)?;
    let tile = Tile { m, n, k, threads };

    let rate = sustained_lanes(device, size);
    let copies = [(m, copying[0]), (n, copying[1])].map(|(extent, c)| (extent * k) as f64 / (32 * c.vector) as f64);
    let lines = |c: Copying| match c.vector * size {
        bytes @ 4.. if c.is_coalesced() => {
            (COPY_CYCLES[0] + bytes as f64 * COPY_CYCLES[1]) * if c.spacing > 1 { SPACED_COPY_FACTOR } else { 1.0 }
        }
        _ => SCATTERED_COPY_CYCLES,
    };
    let fragment_words = (warps * (warp[0] + warp[1]) * k * size) as f64 / 128.0;
    let shared_cycles = fragment_words + copies[0] * lines(copying[0]) + copies[1] * lines(copying[1]);
    let is_blocking = copying.iter().any(|c| c.vector * size < 4);
    let step = overlapped(
        overlapped((m * n * k) as f64 / rate, shared_cycles),
        ((m + n) * k * size) as f64 / device.l2_bytes_per_cycle as f64,
    );
    // TF32 has no transposing load of fragments.
    let turned = copying.iter().filter(|c| size == 4 && !c.along_depth).count();
    let step = step * (1.0 + TURNING_SHARE * turned as f64);
    // The f64 instructions are so long that two warps for each scheduler keep it busy.
    let stalls = if size == 8 && warps >= 8 { 1.0 } else { LONE_BLOCK_FACTORS[usize::from(warps >= 8)] };
    let cost = BlockCost {
        step,
        step_latency: if is_blocking { BLOCKING_COPY_CYCLES + step } else { (stalls * step).max(LEAST_STEP_CYCLES) },
        ends: (m * n) as f64 * part.output.cycles_to_store_fragments() + START_CYCLES,
        resident,
    };
    let schedule = schedule(part.tiles(tile), part.depth().div_ceil(k), cost, part.input_bytes, &part.output, context);
    Some(Tiling { tile, warp, copying, stages: stages(k, resident), stage_bytes: stage_bytes(k), resident, schedule })
}

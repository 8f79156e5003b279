//! The tiled product on plain multiply-adds, for every device and for strict f32.

use super::contraction::{Contraction, Copying, Tile};
use super::schedule::{BlockCost, schedule};
use crate::DType;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::Launch;
use crate::gpu::recipe::Recipe;

/// A block's rows and columns, and each thread's.
type Shape = ([usize; 2], [usize; 2]);

const SHAPES: [Shape; 7] = [
    ([128, 128], [8, 8]),
    ([128, 64], [8, 8]),
    ([128, 32], [8, 4]),
    ([64, 64], [4, 4]),
    ([128, 16], [4, 4]),
    ([128, 8], [4, 4]),
    ([32, 32], [4, 4]),
];

pub(super) fn bids(parts: &Result<Vec<Contraction>, String>, context: Context<'_>) -> Vec<Bid> {
    // On a processor a new tile costs more to compile than it ever saves.
    let shapes = if context.device.is_processor() { &SHAPES[SHAPES.len() - 1..] } else { &SHAPES };
    let bid = |&shape: &Shape| {
        let add = |mut recipe: Recipe, part| {
            add_product(&mut recipe, part, shape, context);
            recipe
        };
        let recipe = parts.as_ref().map(|parts| parts.iter().fold(Recipe::default(), add));
        Bid::new(format!("gemm-{}x{}", shape.0[0], shape.0[1]), recipe.map_err(String::clone))
    };
    shapes.iter().map(bid).collect()
}

fn add_product(recipe: &mut Recipe, part: &Contraction, ([m, n], [own_m, own_n]): Shape, context: Context<'_>) {
    let (device, real) = (context.device, part.dtype.accumulator());
    let threads = m * n / (own_m * own_n);
    let shared = |k: usize| 2 * k * (m + n + 8) * real.size() + (2 * threads + m) * 24;
    let widest = (16 / part.dtype.size()).min(4);
    let copying = part.copying(widest).map(|c| Copying { vector: if c.vector == widest { widest } else { 1 }, ..c });
    // What is fetched waits in registers, which also bounds the depth of a step.
    let held = |k: usize| k * (m + n) / threads * real.size() / 4;
    let fits = |&k: &usize| shared(k) <= device.static_shared && held(k) <= if own_m * own_n == 64 { 16 } else { 24 };
    let tile = Tile { m, n, k: [16, 8].into_iter().find(fits).unwrap_or(4), threads };

    let registers = (own_m * own_n + 2 * (own_m + own_n)) * real.size() / 4 + 32;
    let resident = (65_536 / (threads * registers.next_multiple_of(32))).clamp(1, 8);
    let copy_cost =
        |copying: Copying| (10.0 / copying.vector as f64 + 1.5) * if copying.is_coalesced { 1.0 } else { 4.0 };
    let penalty = if real == DType::F64 { device.f64_penalty as f64 } else { 1.0 };
    let arithmetic = (m * n) as f64 * (penalty + (real.size() * (own_m + own_n)) as f64 / (4 * own_m * own_n) as f64);
    let instructions =
        tile.k as f64 * (arithmetic + m as f64 * copy_cost(copying[0]) + n as f64 * copy_cost(copying[1]));
    let lanes = device.lanes as f64;
    let cost = BlockCost {
        step: instructions / lanes,
        step_latency: (1.3 * instructions / threads as f64).max(700.0),
        ends: (8 * m * n + 200 * threads) as f64 / lanes,
        resident,
    };
    let plan = schedule(part.tiles(tile), part.depth().div_ceil(tile.k), cost, part.input_bytes, &part.output, context);
    part.output.produce(recipe, plan.splits, plan.seconds, |output| {
        let launch = Launch::new("gemm", include_str!("../../kernels/portable/gemm.cl"), real)
            .define("OWN_M", own_m)
            .define("OWN_N", own_n)
            .define("DEPTH_LOOP", if device.is_processor() { "NO_UNROLL" } else { "UNROLL" })
            .resident_blocks(resident.min(512 / threads));
        part.bind(output.bind(launch, output.access(4)), tile, copying, plan.split_steps)
    });
}

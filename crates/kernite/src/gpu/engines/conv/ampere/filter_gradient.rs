//! The filter gradient.

use std::array::from_fn;

use super::patch::{Image, Patch, Sizes, best_tile, bind_box, inward, parts, volume};
use super::{NAME, Warps, chunk_widths, even_part, room};
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{BlockCost, Schedule, schedule};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// Warps along the taps' channels and along the filters, the most rows that each may have, and its filters.
const LAYOUTS: [[usize; 4]; 9] = [
    [8, 1, 80, 64],
    [4, 1, 80, 64],
    [4, 2, 80, 64],
    [4, 2, 144, 32],
    [2, 2, 144, 32],
    [8, 1, 144, 32],
    [4, 1, 144, 32],
    [8, 1, 144, 16],
    [4, 1, 144, 16],
];

const TILE_PIXELS: [usize; 3] = [128, 256, 512];
/// What the kernel multiplies in one go.
const PIXEL_MULTIPLE: usize = 32;
/// For each step, to find its tile and meet at a barrier.
const STEP_CYCLES: f64 = 150.0;
/// On its products, for finding each fragment in the patch.
const ADDRESSING_FACTOR: f64 = 1.15;
/// The least that a step takes, when the copies for it began only one step before.
const COPY_LATENCY_CYCLES: f64 = 1500.0;
/// For a block to list its sites, and the partial sums that it stores in each cycle.
const START_CYCLES: f64 = 800.0;
const PARTIAL_SUMS_PER_CYCLE: f64 = 7.0;

struct Operands<'a> {
    problem: &'a ConvProblem,
    source: Image,
    gradient: Image,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    warps: Warps,
    /// A block's share of the window.
    taps: Sizes,
    /// In a chunk of a pixel's channels.
    vectors: usize,
    tile: Sizes,
    source: Patch,
    gradient: Patch,
    stages: usize,
    resident: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined(NAME, reason),
    };
    let (whole, halo) = (operands.gradient.sizes, operands.halo(operands.window()));
    let tiles = TILE_PIXELS.map(|most| best_tile(whole, halo, most, |it| it.next_multiple_of(PIXEL_MULTIPLE)));
    let mut candidates = Vec::new();
    for layout in LAYOUTS {
        for vectors in chunk_widths(operands.source.vectors) {
            let tilings = tiles.iter().flatten().filter_map(|&tile| operands.tiling(layout, vectors, tile, context));
            let timed = tilings.map(|tiling| (tiling, operands.schedule(tiling, context)));
            let best = timed.min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
            candidates.extend(best.map(|best| (best.1.seconds, best)));
        }
    }
    quickest(NAME, Ok(candidates), |_, (tiling, schedule)| {
        let mut recipe = Recipe::default();
        operands.output.produce(&mut recipe, &schedule, |output| operands.launch(tiling, &schedule, output));
        let Tiling { warps, vectors, gradient, .. } = tiling;
        let [down, across] = warps.across;
        (format!("{}x{}w{down}x{across}v{vectors}p{}", warps.rows(), warps.columns(), gradient.pixels), recipe)
    })
}

impl Tiling {
    fn stage_bytes(&self) -> usize {
        self.source.bytes + self.gradient.bytes
    }

    fn shared_bytes(&self) -> usize {
        let lists = self.source.list_bytes() + self.gradient.list_bytes() + 4 * self.gradient.pixels;
        self.stages * self.stage_bytes() + lists
    }
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let (source, gradient) = (Image::of(problem, slot::X)?, Image::of(problem, slot::Y)?);
        Ok(Self { problem, source, gradient, output: Output::of_filter_with_channels_last(problem) })
    }

    fn window(&self) -> Sizes {
        inward(self.problem.geometry.window, 1)
    }

    fn halo(&self, taps: Sizes) -> Sizes {
        let dilation = inward(self.problem.geometry.dilation, 1);
        from_fn(|axis| (taps[axis] - 1) * dilation[axis])
    }

    fn tiling(&self, layout: [usize; 4], vectors: usize, tile: Sizes, context: Context<'_>) -> Option<Tiling> {
        let [down, across, most_rows, columns] = layout;
        let mut spare = Some(down * most_rows / (8 * vectors)).filter(|&taps| taps > 0)?;
        let taps = self.window().map(|size| {
            let part = even_part(size, spare);
            spare /= part;
            part
        });
        let rows = (8 * vectors * volume(taps)).div_ceil(down).next_multiple_of(16);
        let warps = Warps { across: [down, across], own: [rows, columns] };
        let source = self.source.patch(tile, self.halo(taps), vectors)?;
        let gradient = self.gradient.patch(tile, [0; 4], warps.columns() / 8)?.padded(PIXEL_MULTIPLE);
        let choices = (1..=warps.most_resident(context.device)).rev().flat_map(|resident| {
            [3, 2].map(|stages| Tiling { warps, taps, vectors, tile, source, gradient, stages, resident })
        });
        choices.into_iter().find(|tiling| tiling.shared_bytes() <= room(tiling.resident, context.device))
    }

    /// The parts of the filter, which each split has a block for.
    fn parts(&self, tiling: Tiling) -> usize {
        let column_tiles = self.output.columns.div_ceil(tiling.warps.columns());
        column_tiles * volume(parts(self.window(), tiling.taps)) * self.chunks(tiling) * self.problem.groups
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        self.source.vectors / tiling.vectors
    }

    fn steps(&self, tiling: Tiling) -> usize {
        volume(parts(self.gradient.sizes, tiling.tile))
    }

    fn schedule(&self, tiling: Tiling, context: Context<'_>) -> Schedule {
        let Tiling { warps, source, gradient, .. } = tiling;
        // The cache serves a short pixel no faster than half a line.
        let copied = source.pixels * (16 * tiling.vectors).max(64) + 2 * gradient.pixels * warps.columns();
        let step = ADDRESSING_FACTOR * warps.cycles(gradient.pixels / 16, copied, self.problem.dtype, context.device)
            + STEP_CYCLES;
        let cost = BlockCost {
            step,
            step_latency: (warps.latency_factor() * step).max(COPY_LATENCY_CYCLES / (tiling.stages - 1) as f64),
            ends: START_CYCLES + (warps.rows() * warps.columns()) as f64 / PARTIAL_SUMS_PER_CYCLE,
            resident: tiling.resident,
        };
        let input_bytes = self.source.bytes + self.gradient.bytes;
        schedule(self.parts(tiling), self.steps(tiling), cost, input_bytes, &self.output, context)
    }

    fn launch(&self, tiling: Tiling, schedule: &Schedule, output: &Output) -> KernelLaunch {
        let (problem, geometry) = (self.problem, &self.problem.geometry);
        let text = include_str!("../../../kernels/sm80/halo_filter_gradient.cu");
        let mut launch = tiling.warps.launch("mma_halo_filter_gradient", text, problem.dtype, output);
        launch = self.gradient.bind(self.source.bind(launch, "source", &tiling.source), "gradient", &tiling.gradient);
        for i in 0..3 {
            launch = launch
                .signed(format!("lower{i}"), -(geometry.pad[2 - i] as isize))
                .index(format!("dilation{i}"), geometry.dilation[2 - i]);
        }
        let (window_parts, tiles) = (parts(self.window(), tiling.taps), parts(self.gradient.sizes, tiling.tile));
        [("taps_size", tiling.taps), ("parts", window_parts), ("tiles", tiles)]
            .into_iter()
            .fold(launch, |launch, (name, sizes)| bind_box(launch, name, sizes))
            .define("CHUNK_VECTORS", tiling.vectors)
            .define("STAGES", tiling.stages)
            .index("stage_bytes", tiling.stage_bytes())
            .index("window_d", geometry.window[0])
            .index("flip", problem.flip.into())
            .index("all_steps", self.steps(tiling))
            .index("split_steps", schedule.split_steps)
            .divisor("chunks", self.chunks(tiling))
            .divisor("splits", schedule.splits)
            .resident_blocks(tiling.resident)
            .when(schedule.is_long(), KernelLaunch::starts_late)
            .dynamic_shared(tiling.shared_bytes())
            .grid(self.parts(tiling) * schedule.splits, tiling.warps.threads())
    }
}

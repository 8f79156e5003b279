//! The filter gradient at stride 1, with one load of the source serving many taps.

use super::halo::MAX_BOX;
use super::maps::Image;
use super::{AXES, LOWERCASE_AXES, produce_filter, row_widths, split_cost, within_taps};
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{Schedule, schedule};
use crate::gpu::engines::product::tma::Addressable;
use crate::gpu::engines::product::wgmma::{BARRIER_BYTES, Left, Warpgroups, loading_cycles, stages};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// The most pixels in a step, whose products are all unrolled.
const MAX_PIXELS: usize = 512;

/// The least that a step takes: a barrier's round trip, and TMA's walk through two boxes.
const LEAST_STEP_CYCLES: f64 = 300.0;
/// Of a step's loading, what multiplying does not hide.
const EXPOSED_CYCLES_PER_BYTE: f64 = 1e-3;

struct Operands<'a> {
    problem: &'a ConvProblem,
    source: Addressable,
    gradient: Addressable,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    warpgroups: Warpgroups,
    row_bytes: usize,
    /// The copies of the filters in a product's 64 rows.
    stack: usize,
    height: usize,
    width: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("halo", reason),
    };
    let [_, window_h, window_w] = problem.geometry.window;
    let even_parts = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
    let stack = (64 / problem.filters.next_power_of_two()).clamp(1, 4).min(window_h.next_power_of_two());
    let mut candidates = Vec::new();
    for row_bytes in row_widths(problem.channels, problem.dtype, false) {
        let mut widths = Vec::from([512, 256].map(|bytes| even_parts(window_w, bytes / row_bytes) * row_bytes / 2));
        widths.dedup();
        for (columns, consumers) in
            widths.into_iter().flat_map(|n| (1..=window_h.div_ceil(stack).min(4)).map(move |count| (n, count)))
        {
            let warpgroups = Warpgroups { dtype: problem.dtype, left: Left::Shared, consumers, rows: 1, columns };
            let tiles = [8, 16, 24, 32, 40, 48, 56, 64]
                .into_iter()
                .flat_map(|width| (2..=32).step_by(2).map(move |height| (height, width)));
            let tilings = tiles.map(|(height, width)| Tiling { warpgroups, row_bytes, stack, height, width });
            let fitting = tilings.filter(|&tiling| warpgroups.fit_in_registers() && operands.fits(tiling, context));
            let quickest_tile = fitting.min_by(|&a, &b| operands.cycles(a).total_cmp(&operands.cycles(b)));
            candidates.extend(quickest_tile.map(|tiling| {
                let schedule = operands.schedule(tiling, context);
                (schedule.seconds, (tiling, schedule))
            }));
        }
    }
    quickest("halo", Ok(candidates), |_, (tiling, schedule)| {
        (tiling.name(), operands.recipe(tiling, &schedule, context))
    })
}

impl Tiling {
    fn taps_w(&self) -> usize {
        2 * self.warpgroups.columns / self.row_bytes
    }

    fn name(&self) -> String {
        let Self { warpgroups, height, width, .. } = self;
        format!("{height}x{width}x{}x{}g{}", self.taps_w(), self.row_bytes / 2, warpgroups.consumers)
    }
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let (source, gradient) = (Image::of(problem, slot::X).spatial(3)?, Image::of(problem, slot::Y).spatial(3)?);
        Ok(Self { problem, source, gradient, output: Output::of_filter_with_channels_last(problem) })
    }

    /// The rows by which the last copy of the filters is shifted.
    fn shift(&self, tiling: Tiling) -> usize {
        (tiling.stack - 1) * self.problem.geometry.dilation[1]
    }

    /// The gradient's box and the source's, as channels, width and height.
    fn boxes(&self, tiling: Tiling) -> [[usize; 3]; 2] {
        let [_, down, across] = self.problem.geometry.dilation;
        let source_h = tiling.height + (tiling.warpgroups.consumers - 1) * tiling.stack * down;
        [
            [64 / tiling.stack, tiling.width, tiling.height + self.shift(tiling)],
            [tiling.row_bytes / 2, tiling.width + (tiling.taps_w() - 1) * across, source_h],
        ]
    }

    fn stage_bytes(&self, tiling: Tiling) -> usize {
        self.boxes(tiling).iter().map(|sizes| (2 * sizes.iter().product::<usize>()).next_multiple_of(1024)).sum()
    }

    fn fits(&self, tiling: Tiling, context: Context<'_>) -> bool {
        tiling.height * tiling.width <= MAX_PIXELS
            && self.boxes(tiling).as_flattened().iter().all(|&side| side <= MAX_BOX)
            && stages(self.stage_bytes(tiling), 0, context.device) >= 4
    }

    /// The tiles along the height and the width of an image.
    fn across(&self, tiling: Tiling) -> [usize; 2] {
        let [_, height, width] = self.problem.geometry.output;
        [(height + self.shift(tiling)).div_ceil(tiling.height), width.div_ceil(tiling.width)]
    }

    fn steps(&self, tiling: Tiling) -> usize {
        self.problem.batch * self.problem.geometry.output[0] * self.across(tiling).iter().product::<usize>()
    }

    /// The parts of the filter: along its width, height and depth, its channels, its filters and its groups.
    fn parts(&self, tiling: Tiling) -> [usize; 6] {
        let (problem, [depth, height, width]) = (self.problem, self.problem.geometry.window);
        [
            width.div_ceil(tiling.taps_w()),
            height.div_ceil(tiling.warpgroups.consumers * tiling.stack),
            depth,
            (2 * problem.channels).div_ceil(tiling.row_bytes),
            problem.filters.div_ceil(64 / tiling.stack),
            problem.groups,
        ]
    }

    fn step_cycles(&self, tiling: Tiling) -> f64 {
        let (warpgroups, bytes) = (tiling.warpgroups, self.stage_bytes(tiling));
        let multiplying = (warpgroups.consumers * tiling.height * tiling.width / 16) as f64 * warpgroups.cycles();
        multiplying.max(loading_cycles(bytes, 2, 0)).max(LEAST_STEP_CYCLES) + bytes as f64 * EXPOSED_CYCLES_PER_BYTE
    }

    fn cycles(&self, tiling: Tiling) -> f64 {
        self.steps(tiling) as f64 * self.step_cycles(tiling)
    }

    fn schedule(&self, tiling: Tiling, context: Context<'_>) -> Schedule {
        let cost = split_cost(tiling.warpgroups, self.step_cycles(tiling));
        let input_bytes = [slot::X, slot::Y].map(|slot| Image::of(self.problem, slot).bytes()).iter().sum();
        schedule(self.parts(tiling).iter().product(), self.steps(tiling), cost, input_bytes, &self.output, context)
    }

    fn recipe(&self, tiling: Tiling, schedule: &Schedule, context: Context<'_>) -> Recipe {
        let (problem, geometry, warpgroups) = (self.problem, &self.problem.geometry, tiling.warpgroups);
        let (parts, across, [gradient, source]) = (self.parts(tiling), self.across(tiling), self.boxes(tiling));
        let stages = stages(self.stage_bytes(tiling), 0, context.device).min(8);
        produce_filter(&self.output, schedule, |output| {
            let text = include_str!("../../../kernels/sm90/halo_filter_gradient.cu");
            let mut launch =
                warpgroups.launch("wgmma_halo_filter_gradient", text, &within_taps(output, problem.channels));
            for i in 0..3 {
                launch = launch
                    .define(format!("DILATION_{}", AXES[i]), geometry.dilation[i])
                    .signed(format!("lower_{}", LOWERCASE_AXES[i]), -(geometry.pad[i] as isize));
            }
            let names = ["parts_w", "parts_h", "window_d", "chunks", "filter_tiles", "groups"];
            names
                .into_iter()
                .zip(parts)
                .fold(launch, |launch, (name, count)| launch.divisor(name, count))
                .define("ROW_BYTES", tiling.row_bytes)
                .define("STACK", tiling.stack)
                .define("TAPS_W", tiling.taps_w())
                .define("TILE_H", tiling.height)
                .define("TILE_W", tiling.width)
                .define("STAGES", stages)
                .tensor_map("gradient", self.gradient.tiled(&gradient), slot::Y)
                .tensor_map("source", self.source.tiled(&source), slot::X)
                .index("group_channels", problem.channels)
                .index("window_h", geometry.window[1])
                .index("window_w", geometry.window[2])
                .index("flip", problem.flip.into())
                .index("all_steps", self.steps(tiling))
                .index("split_steps", schedule.split_steps)
                .divisor("tiles_h", across[0])
                .divisor("tiles_w", across[1])
                .divisor("output_d", geometry.output[0])
                .dynamic_shared(stages * self.stage_bytes(tiling) + BARRIER_BYTES)
                .grid(parts.iter().product::<usize>() * schedule.splits, warpgroups.threads())
        })
    }
}

//! The filter gradient in TF32 that reads NCHW in place, with one load of the source serving every tap.

use std::array::from_fn;

use super::halo::MAX_BOX;
use super::maps::Image;
use super::{LOWERCASE_AXES, split_cost};
use crate::DType;
use crate::gpu::capabilities::Capabilities;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{Schedule, schedule};
use crate::gpu::engines::product::tma::Addressable;
use crate::gpu::engines::product::wgmma::{
    BARRIER_BYTES, Left, REGISTER_FILL_CYCLES, Warpgroups, loading_cycles, stages,
};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// The pixels of a tile's row, and those of a product.
const TILE_WIDTH: usize = 32;
const SLICE: usize = 8;

/// Consumers, and each one's products of 64 rows.
const WARPGROUP_LAYOUTS: [[usize; 2]; 5] = [[2, 1], [2, 2], [2, 3], [3, 1], [3, 2]];

/// For each step, to find its tile and meet at its barriers.
const STEP_CYCLES: f64 = 60.0;
/// For a warpgroup to gather a product's rows, when neighbouring pixels meet in no bank.
const GATHERING_CYCLES: f64 = 16.0;
/// On loading, since the rows of a box start within lines of the cache.
const STRADDLING_FACTOR: f64 = 1.5;
/// On a step, when only one other buffer is being filled.
const SHORT_RING_FACTOR: f64 = 1.1;

struct Operands<'a> {
    problem: &'a ConvProblem,
    source: Addressable,
    gradient: Addressable,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    warpgroups: Warpgroups,
    /// The taps of the height that lie side by side in a product's columns: one, or all.
    stack: usize,
    /// In channels.
    chunk: usize,
    height: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("planes", reason),
    };
    let geometry = &problem.geometry;
    let can_stack = geometry.window[1] > 1 && geometry.stride[1] == 1 && geometry.dilation[1] == 1;
    let even_part = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
    let mut candidates = Vec::new();
    for stack in [1].into_iter().chain(can_stack.then_some(geometry.window[1])) {
        let limits = [256, 192, 128, 64].map(|columns| columns / stack / 16 * 16).into_iter().filter(|&most| most > 0);
        let mut widths = Vec::from_iter(limits.map(|most| even_part(problem.filters, most).next_multiple_of(16)));
        widths.dedup();
        for (filters, [consumers, rows]) in widths.into_iter().flat_map(|n| WARPGROUP_LAYOUTS.map(|it| (n, it))) {
            let warpgroups =
                Warpgroups { dtype: DType::F32, left: Left::Registers, consumers, rows, columns: stack * filters };
            let most_channels @ 1.. = 64 * consumers * rows / (geometry.taps() / stack) else { continue };
            let chunk = even_part(problem.channels, most_channels.min(MAX_BOX));
            let tilings = (1..=8).map(|height| Tiling { warpgroups, stack, chunk, height });
            let timed = tilings
                .filter(|&tiling| operands.fits(tiling, context.device))
                .map(|tiling| (tiling, operands.schedule(tiling, context)));
            candidates.extend(timed.min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds)).map(|it| (it.1.seconds, it)));
        }
    }
    quickest("planes", Ok(candidates), |_, (tiling, schedule)| {
        let Tiling { warpgroups: Warpgroups { consumers, rows, .. }, stack, height, .. } = tiling;
        let name = format!("{consumers}x{}x{stack}x{}h{height}", 64 * rows, tiling.filters());
        (name, operands.recipe(tiling, &schedule, context))
    })
}

impl Tiling {
    fn filters(&self) -> usize {
        self.warpgroups.columns / self.stack
    }
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let (source, gradient) = (Image::of(problem, slot::X).rows()?, Image::of(problem, slot::Y).rows()?);
        Ok(Self { problem, source, gradient, output: Output::of_filter_with_channels_last(problem) })
    }

    /// The pixels by which a patch starts before its first window, so as to start on 16 bytes.
    fn lead(&self) -> usize {
        self.problem.geometry.pad[2].wrapping_neg() % 4
    }

    /// The gradient's box and the source's, as width, channels, height and depth.
    fn boxes(&self, tiling: Tiling) -> [[usize; 4]; 2] {
        let geometry = &self.problem.geometry;
        let width = self.lead() + (TILE_WIDTH - 1) * geometry.stride[2] + geometry.extent(2);
        let height = (tiling.height - 1) * geometry.stride[1] + if tiling.stack > 1 { 1 } else { geometry.extent(1) };
        // With an odd number of vectors in a row, eight channels meet every bank.
        let pitch = 4 * (width.div_ceil(4) | 1);
        [
            [TILE_WIDTH, tiling.filters(), tiling.height + tiling.stack - 1, 1],
            [pitch, tiling.chunk, height, geometry.extent(0)],
        ]
    }

    fn stage_bytes(&self, tiling: Tiling) -> usize {
        let elements: usize = self.boxes(tiling).iter().map(|sizes| sizes.iter().product::<usize>()).sum();
        (4 * elements).next_multiple_of(1024)
    }

    fn stages(&self, tiling: Tiling, device: &Capabilities) -> usize {
        stages(self.stage_bytes(tiling), 0, device).min(8)
    }

    fn fits(&self, tiling: Tiling, device: &Capabilities) -> bool {
        tiling.warpgroups.fit_in_registers()
            && self.boxes(tiling).as_flattened().iter().all(|&side| side <= MAX_BOX)
            && self.stages(tiling, device) >= 2
    }

    /// The first of the rows that are walked, and how many: the gradient's, or the source's if they meet a stack.
    fn lines(&self, tiling: Tiling) -> [usize; 2] {
        let geometry = &self.problem.geometry;
        let reached = (geometry.output[1] + tiling.stack - 1).saturating_sub(geometry.pad[1]);
        if tiling.stack > 1 { [geometry.pad[1], reached.clamp(1, geometry.input[1])] } else { [0, geometry.output[1]] }
    }

    /// The tiles along the height and the width of an image.
    fn across(&self, tiling: Tiling) -> [usize; 2] {
        [self.lines(tiling)[1].div_ceil(tiling.height), self.problem.geometry.output[2].div_ceil(TILE_WIDTH)]
    }

    fn steps(&self, tiling: Tiling) -> usize {
        self.problem.batch * self.problem.geometry.output[0] * self.across(tiling).iter().product::<usize>()
    }

    /// The parts of the filter: along its channels, its filters and its groups.
    fn parts(&self, tiling: Tiling) -> [usize; 3] {
        let problem = self.problem;
        [problem.channels.div_ceil(tiling.chunk), problem.filters.div_ceil(tiling.filters()), problem.groups]
    }

    fn schedule(&self, tiling: Tiling, context: Context<'_>) -> Schedule {
        let (warpgroups, geometry, [down, across]) = (tiling.warpgroups, &self.problem.geometry, self.across(tiling));
        let height = self.lines(tiling)[1] as f64 / down as f64;
        let slices = geometry.output[2].div_ceil(SLICE) as f64 / across as f64;
        let conflicts = (1 << geometry.stride[2].trailing_zeros().min(2)).min(tiling.chunk.div_ceil(4)) as f64;
        let product = warpgroups.cycles().max(GATHERING_CYCLES * conflicts + warpgroups.columns as f64 / 4.0);
        let line = (warpgroups.consumers * warpgroups.rows) as f64 * slices * product + REGISTER_FILL_CYCLES;
        let (parts, stalls) =
            (self.parts(tiling), if self.stages(tiling, context.device) < 3 { SHORT_RING_FACTOR } else { 1.0 });
        let loading = STRADDLING_FACTOR * loading_cycles(self.stage_bytes(tiling), parts[0] * parts[1], 0);
        let cost = split_cost(warpgroups, stalls * (height * line).max(loading) + STEP_CYCLES);
        let input_bytes = [slot::X, slot::Y].map(|slot| Image::of(self.problem, slot).bytes()).iter().sum();
        schedule(parts.iter().product(), self.steps(tiling), cost, input_bytes, &self.output, context)
    }

    fn recipe(&self, tiling: Tiling, schedule: &Schedule, context: Context<'_>) -> Recipe {
        let (problem, geometry, warpgroups) = (self.problem, &self.problem.geometry, tiling.warpgroups);
        let (parts, across, [gradient, source]) = (self.parts(tiling), self.across(tiling), self.boxes(tiling));
        let ([first_line, lines], stages) = (self.lines(tiling), self.stages(tiling, context.device));
        let patch: [isize; 3] =
            from_fn(|i| [0, first_line as isize, -(self.lead() as isize)][i] - geometry.pad[i] as isize);
        let mut recipe = Recipe::default();
        self.output.produce(&mut recipe, schedule, |output| {
            let text = include_str!("../../../kernels/sm90/planes_filter_gradient.cu");
            let is_in_fours = [tiling.chunk, problem.channels].iter().all(|count| count.is_multiple_of(4));
            let output = Output { aligned: output.aligned && is_in_fours && output.strides.rows[3] == 1, ..*output };
            let mut launch = warpgroups.launch("wgmma_planes_filter_gradient", text, &output);
            for (i, axis) in LOWERCASE_AXES.into_iter().enumerate() {
                launch = launch
                    .signed(format!("patch_{axis}"), patch[i])
                    .index(format!("dilation_{axis}"), geometry.dilation[i]);
            }
            let names = ["chunks", "filter_tiles", "groups"];
            names
                .into_iter()
                .zip(parts)
                .fold(launch, |launch, (name, count)| launch.divisor(name, count))
                .define("STACK", tiling.stack)
                .define("CHUNK", tiling.chunk)
                .define("TILE_H", tiling.height)
                .define("PITCH", source[0])
                .define("PATCH_H", source[2])
                .define("PATCH_D", source[3])
                .define("STRIDE_H", geometry.stride[1])
                .define("STRIDE_W", geometry.stride[2])
                .define("LAST_SLICES", ((geometry.output[2] - 1) % TILE_WIDTH + 1).div_ceil(SLICE))
                .define("STAGES", stages)
                .flag("QUADS", false)
                .tensor_map("gradient", self.gradient.tiled(&gradient), slot::Y)
                .tensor_map("source", self.source.unswizzled(&source), slot::X)
                .signed("gradient_h", first_line as isize + 1 - tiling.stack as isize)
                .index("first_w", self.lead())
                .index("stride_d", geometry.stride[0])
                .index("group_channels", problem.channels)
                .index("window_d", geometry.window[0])
                .divisor("gathered_h", geometry.window[1] / tiling.stack)
                .divisor("window_w", geometry.window[2])
                .index("flip", problem.flip.into())
                .index("lines", lines)
                .index("output_w", geometry.output[2])
                .index("all_steps", self.steps(tiling))
                .index("split_steps", schedule.split_steps)
                .divisor("tiles_h", across[0])
                .divisor("tiles_w", across[1])
                .divisor("output_d", geometry.output[0])
                .dynamic_shared(stages * self.stage_bytes(tiling) + BARRIER_BYTES)
                .grid(parts.iter().product::<usize>() * schedule.splits, warpgroups.threads())
        });
        recipe
    }
}

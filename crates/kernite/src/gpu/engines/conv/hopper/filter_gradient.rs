//! The filter gradient, with TMA gathering each tap's pixels.

use super::maps::{Image, Windows};
use super::{IN_STEP_SHARE, produce_filter, row_widths, split_cost, within_taps};
use crate::gpu::engines::conv::phase::forward_axis;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{Schedule, schedule};
use crate::gpu::engines::product::tma::Addressable;
use crate::gpu::engines::product::wgmma::{BARRIER_BYTES, Left, Warpgroups, loading_cycles, stages};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};

use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// Warpgroups along the filters and along the taps' channels, and each one's products of 64 filters.
const WARPGROUP_LAYOUTS: [[usize; 3]; 8] =
    [[2, 1, 1], [2, 1, 2], [3, 1, 1], [1, 2, 1], [1, 3, 1], [1, 2, 2], [1, 3, 2], [1, 1, 1]];

/// The least that a step takes: a barrier's round trip, and a warp's issuing of the panels.
const LEAST_STEP_CYCLES: f64 = 520.0;
/// The share of loading that multiplying does not hide.
const EXPOSED_SHARE: f64 = 0.02;

struct Operands<'a> {
    problem: &'a ConvProblem,
    windows: Windows,
    gradient: Addressable,
    output: Output,
}

#[derive(Clone, Copy)]
struct Tiling {
    warpgroups: Warpgroups,
    groups_n: usize,
    row_bytes: usize,
    pixels: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("wgmma", reason),
    };
    let mut candidates = Vec::new();
    for row_bytes in row_widths(problem.channels, problem.dtype, false) {
        for ([groups_m, groups_n, rows], columns) in
            WARPGROUP_LAYOUTS.into_iter().flat_map(|layout| [64, 128, 192, 256].map(|n| (layout, n)))
        {
            let warpgroups =
                Warpgroups { dtype: problem.dtype, left: Left::Shared, consumers: groups_m * groups_n, rows, columns };
            let deep = Tiling { warpgroups, groups_n, row_bytes, pixels: 64 };
            let tiling =
                if stages(deep.stage_bytes(), 0, context.device) >= 4 { deep } else { Tiling { pixels: 32, ..deep } };
            // A lane of one warp fetches each panel.
            if warpgroups.fit_in_registers() && tiling.panels() <= 32 {
                let schedule = operands.schedule(tiling, context);
                candidates.push((schedule.seconds, (tiling, schedule)));
            }
        }
    }
    quickest("wgmma", Ok(candidates), |_, (tiling, schedule)| {
        (tiling.name(), operands.recipe(tiling, &schedule, context))
    })
}

impl Tiling {
    fn filters(&self) -> usize {
        self.warpgroups.consumers / self.groups_n * self.warpgroups.rows * 64
    }

    fn panels(&self) -> usize {
        self.groups_n * self.warpgroups.columns * 2 / self.row_bytes
    }

    fn stage_bytes(&self) -> usize {
        self.pixels * (2 * self.filters() + self.panels() * self.row_bytes)
    }

    fn name(&self) -> String {
        format!("{}x{}x{}p{}", self.filters(), self.groups_n, self.warpgroups.columns, self.row_bytes / 2)
    }
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let axes = std::array::from_fn(|axis| forward_axis(problem, axis));
        let (windows, gradient) =
            (Windows::new(Image::of(problem, slot::X), &axes)?, Image::of(problem, slot::Y).flat()?);
        Ok(Self { problem, windows, gradient, output: Output::of_filter_with_channels_last(problem) })
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        (2 * self.problem.channels).div_ceil(tiling.row_bytes)
    }

    /// Along the filters, along the panels, and along the pixels.
    fn tiles(&self, tiling: Tiling) -> [usize; 3] {
        let (panels, pixels) =
            (self.problem.geometry.taps() * self.chunks(tiling), Image::of(self.problem, slot::Y).pixels());
        [
            self.problem.filters.div_ceil(tiling.filters()),
            panels.div_ceil(tiling.panels()),
            pixels.div_ceil(tiling.pixels),
        ]
    }

    fn schedule(&self, tiling: Tiling, context: Context<'_>) -> Schedule {
        let (warpgroups, [row_tiles, column_tiles, steps]) = (tiling.warpgroups, self.tiles(tiling));
        let multiplying = (warpgroups.consumers * warpgroups.rows * tiling.pixels / 16) as f64 * warpgroups.cycles();
        let loading = loading_cycles(
            tiling.pixels * tiling.panels() * tiling.row_bytes.max(64),
            row_tiles,
            2 * tiling.pixels * tiling.filters(),
        );
        let cost = split_cost(
            warpgroups,
            multiplying.max(IN_STEP_SHARE * loading).max(LEAST_STEP_CYCLES) + EXPOSED_SHARE * loading,
        );
        let input_bytes = self.windows.image.bytes() + Image::of(self.problem, slot::Y).bytes();
        schedule(row_tiles * column_tiles * self.problem.groups, steps, cost, input_bytes, &self.output, context)
    }

    fn recipe(&self, tiling: Tiling, schedule: &Schedule, context: Context<'_>) -> Recipe {
        let (problem, warpgroups, [row_tiles, column_tiles, steps]) =
            (self.problem, tiling.warpgroups, self.tiles(tiling));
        let stages = stages(tiling.stage_bytes(), 0, context.device).min(12);
        produce_filter(&self.output, schedule, |output| {
            let text = include_str!("../../../kernels/sm90/filter_gradient.cu");
            let launch = warpgroups.launch("wgmma_filter_gradient", text, &within_taps(output, problem.channels));
            self.windows
                .bind_every_tap(launch, problem, tiling.row_bytes, tiling.pixels)
                .define("GROUPS_N", tiling.groups_n)
                .define("PIXELS", tiling.pixels)
                .define("STAGES", stages)
                .tensor_map("gradient", self.gradient.tiled(&[64, tiling.pixels]), slot::Y)
                .index("panels", problem.geometry.taps() * self.chunks(tiling))
                .index("all_steps", steps)
                .index("split_steps", schedule.split_steps)
                .divisor("chunks", self.chunks(tiling))
                .divisor("row_tiles", row_tiles)
                .divisor("column_tiles", column_tiles)
                .divisor("splits", schedule.splits)
                .dynamic_shared(stages * tiling.stage_bytes() + BARRIER_BYTES)
                .grid(row_tiles * column_tiles * schedule.splits * problem.groups, warpgroups.threads())
        })
    }
}

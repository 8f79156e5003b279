//! The filter gradient in TF32, from a channels-last source.

use super::maps::{Image, Windows};
use super::{IN_STEP_SHARE, split_cost, within_taps};
use crate::gpu::engines::conv::phase::forward_axis;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{Schedule, schedule};
use crate::gpu::engines::product::tma::{Addressable, tile_widths};
use crate::gpu::engines::product::wgmma::{
    BARRIER_BYTES, Left, REGISTER_FILL_CYCLES, Warpgroups, loading_cycles, stages,
};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// Consumers, and each one's products of 64 rows.
const WARPGROUP_LAYOUTS: [[usize; 2]; 5] = [[2, 1], [2, 2], [2, 3], [3, 1], [3, 2]];

/// A step that turns the gradient: its own price, and that of each panel of the source and of the gradient. These were
/// fitted on an H200.
const TURNING_STEP_CYCLES: usize = 80;
const SOURCE_PANEL_CYCLES: usize = 95;
const TURNED_PANEL_CYCLES: usize = 220;

struct Operands<'a> {
    problem: &'a ConvProblem,
    windows: Windows,
    gradient: Addressable,
    /// Whether the gradient has its channels contiguous, and the kernel transposes it.
    turns: bool,
    output: Output,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("planar", reason),
    };
    let widths = tile_widths(problem.filters, false).into_iter();
    let tilings = widths.map(|width| width.next_multiple_of(if operands.turns { 32 } else { 1 })).flat_map(|columns| {
        WARPGROUP_LAYOUTS.map(|[consumers, rows]| Warpgroups {
            dtype: problem.dtype,
            left: Left::Registers,
            consumers,
            rows,
            columns,
        })
    });
    // Beside three consumers the producer has too few registers to turn.
    let tilings = tilings.filter(|warpgroups| !operands.turns || warpgroups.consumers == 2);
    let scheduled = tilings
        .filter(Warpgroups::fit_in_registers)
        .map(|warpgroups| (warpgroups, operands.schedule(warpgroups, context)));
    quickest("planar", Ok(scheduled.map(|tiling| (tiling.1.seconds, tiling)).collect()), |_, (warpgroups, schedule)| {
        let way = if operands.turns { "turning-" } else { "" };
        let name = format!("{way}{}x{}x{}", warpgroups.consumers, 64 * warpgroups.rows, warpgroups.columns);
        (name, operands.recipe(warpgroups, &schedule, context))
    })
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let windows =
            Windows::new(Image::of(problem, slot::X), &std::array::from_fn(|axis| forward_axis(problem, axis)))?;
        let image = Image::of(problem, slot::Y);
        let (gradient, turns) =
            image.flat_planes().map(|map| (map, false)).or_else(|_| image.flat().map(|map| (map, true)))?;
        Ok(Self { problem, windows, gradient, turns, output: Output::of_filter_with_channels_last(problem) })
    }

    fn panels(&self) -> usize {
        self.problem.geometry.taps() * self.problem.channels.div_ceil(32)
    }

    /// Along the panels, along the filters, and along the pixels.
    fn tiles(&self, warpgroups: Warpgroups) -> [usize; 3] {
        let pixels = Image::of(self.problem, slot::Y).pixels();
        [
            self.panels().div_ceil(2 * warpgroups.consumers * warpgroups.rows),
            self.problem.filters.div_ceil(warpgroups.columns),
            pixels.div_ceil(32),
        ]
    }

    fn schedule(&self, warpgroups: Warpgroups, context: Context<'_>) -> Schedule {
        let ([row_tiles, column_tiles, steps], rows) =
            (self.tiles(warpgroups), warpgroups.consumers * warpgroups.rows * 64);
        let multiplying = (rows / 16) as f64 * warpgroups.cycles() + REGISTER_FILL_CYCLES;
        let loading = match self.turns {
            true => {
                (TURNING_STEP_CYCLES + (SOURCE_PANEL_CYCLES * rows + TURNED_PANEL_CYCLES * warpgroups.columns) / 32)
                    as f64
            }
            false => IN_STEP_SHARE * loading_cycles(rows * 128, column_tiles, warpgroups.columns * 128),
        };
        let cost = split_cost(warpgroups, multiplying.max(loading));
        let input_bytes = self.windows.image.bytes() + Image::of(self.problem, slot::Y).bytes();
        schedule(row_tiles * column_tiles * self.problem.groups, steps, cost, input_bytes, &self.output, context)
    }

    fn recipe(&self, warpgroups: Warpgroups, schedule: &Schedule, context: Context<'_>) -> Recipe {
        let (problem, [row_tiles, column_tiles, steps]) = (self.problem, self.tiles(warpgroups));
        let stage_bytes = (warpgroups.consumers * warpgroups.rows * 64 + warpgroups.columns) * 128;
        let (stages, mut recipe) = (stages(stage_bytes, 0, context.device).min(12), Recipe::default());
        self.output.produce(&mut recipe, schedule, |output| {
            let text = include_str!("../../../kernels/sm90/planar_filter_gradient.cu");
            let launch =
                warpgroups.launch("wgmma_planar_filter_gradient", text, &within_taps(output, problem.channels));
            self.windows
                .bind_every_tap(launch, problem, 128, 32)
                .define("STAGES", stages)
                .flag("QUADS", false)
                .flag("TURNS", self.turns)
                .tensor_map(
                    "gradient",
                    self.gradient.tiled(&[32, if self.turns { 32 } else { warpgroups.columns }]),
                    slot::Y,
                )
                .index("panels", self.panels())
                .index("all_steps", steps)
                .index("split_steps", schedule.split_steps)
                .divisor("chunks", problem.channels.div_ceil(32))
                .divisor("row_tiles", row_tiles)
                .divisor("column_tiles", column_tiles)
                .divisor("splits", schedule.splits)
                .dynamic_shared(stages * stage_bytes + BARRIER_BYTES)
                .grid(row_tiles * column_tiles * schedule.splits * problem.groups, warpgroups.threads())
        });
        recipe
    }
}

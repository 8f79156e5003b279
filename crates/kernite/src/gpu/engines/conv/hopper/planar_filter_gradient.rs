//! The filter gradient in TF32, from a channels-last source.

use super::maps::{Addressable, Image, Windows};
use super::{
    BARRIER_BYTES, Left, Products, filter_output, loading_cycles, split_cost, stages, tile_widths, within_taps,
};
use crate::gpu::engines::conv::phase::forward_axis;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{Schedule, schedule};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, slot};

/// Consumers, and each one's products of 64 rows.
const WARPGROUP_LAYOUTS: [[usize; 2]; 5] = [[2, 1], [2, 2], [2, 3], [3, 1], [3, 2]];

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
        WARPGROUP_LAYOUTS.map(|[consumers, rows]| Products {
            dtype: problem.dtype,
            left: Left::Planar,
            consumers,
            rows,
            columns,
        })
    });
    // Beside three consumers the producer has too few registers to turn.
    let tilings = tilings.filter(|products| !operands.turns || products.consumers == 2);
    let scheduled =
        tilings.filter(Products::fit_in_registers).map(|products| (products, operands.schedule(products, context)));
    quickest("planar", Ok(scheduled.map(|tiling| (tiling.1.seconds, tiling)).collect()), |_, (products, schedule)| {
        let way = if operands.turns { "turning-" } else { "" };
        let name = format!("{way}{}x{}x{}", products.consumers, 64 * products.rows, products.columns);
        (name, operands.recipe(products, &schedule, context))
    })
}

impl<'a> Operands<'a> {
    fn new(problem: &'a ConvProblem) -> Result<Self, String> {
        let windows =
            Windows::new(Image::of(problem, slot::X), &std::array::from_fn(|axis| forward_axis(problem, axis)))?;
        let image = Image::of(problem, slot::Y);
        let (gradient, turns) =
            image.flat_planes().map(|map| (map, false)).or_else(|_| image.flat().map(|map| (map, true)))?;
        Ok(Self { problem, windows, gradient, turns, output: filter_output(problem) })
    }

    fn panels(&self) -> usize {
        self.problem.geometry.taps() * self.problem.channels.div_ceil(32)
    }

    /// Along the panels, along the filters, and along the pixels.
    fn tiles(&self, products: Products) -> [usize; 3] {
        let pixels = Image::of(self.problem, slot::Y).pixels();
        [
            self.panels().div_ceil(2 * products.consumers * products.rows),
            self.problem.filters.div_ceil(products.columns),
            pixels.div_ceil(32),
        ]
    }

    fn schedule(&self, products: Products, context: Context<'_>) -> Schedule {
        let ([row_tiles, column_tiles, steps], rows) = (self.tiles(products), products.consumers * products.rows * 64);
        let multiplying = (rows / 16) as f64 * products.cycles() + 40.0;
        let loading = match self.turns {
            // Fitted to an H200, where each small panel has a price of its own.
            true => (80 + 95 * rows / 32 + 220 * products.columns / 32) as f64,
            false => 0.9 * loading_cycles(rows * 128, column_tiles, products.columns * 128),
        };
        let cost = split_cost(products, multiplying.max(loading));
        let input_bytes = self.windows.image.bytes() + Image::of(self.problem, slot::Y).bytes();
        schedule(row_tiles * column_tiles * self.problem.groups, steps, cost, input_bytes, &self.output, context)
    }

    fn recipe(&self, products: Products, schedule: &Schedule, context: Context<'_>) -> Recipe {
        let (problem, [row_tiles, column_tiles, steps]) = (self.problem, self.tiles(products));
        let stage_bytes = (products.consumers * products.rows * 64 + products.columns) * 128;
        let (stages, mut recipe) = (stages(stage_bytes, 0, context.device).min(12), Recipe::default());
        self.output.produce(&mut recipe, schedule, |output| {
            let text = include_str!("../../../kernels/sm90/planar_filter_gradient.cu");
            let launch =
                products.launch("wgmma_planar_filter_gradient", text, false, &within_taps(output, problem.channels));
            self.windows
                .bind_every_tap(launch, problem, 128, 32)
                .define("STAGES", stages)
                .flag("QUADS", false)
                .flag("TURNS", self.turns)
                .tensor_map(
                    "gradient",
                    self.gradient.tiled(&[32, if self.turns { 32 } else { products.columns }]),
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
                .grid(row_tiles * column_tiles * schedule.splits * problem.groups, products.threads())
        });
        recipe
    }
}

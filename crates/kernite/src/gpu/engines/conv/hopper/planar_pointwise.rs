//! 1x1 layers in TF32 that read NCHW in place, and products whose left matrix is transposed.

use super::maps::{Addressable, Filter, Image};
use super::{BARRIER_BYTES, Left, Products, job_cycles, loading_cycles, stages, tile_widths};
use crate::gpu::engines::conv::phase::Gather;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;

/// Consumers, the teams that they form, and each one's products of 64 rows.
const WARPGROUP_LAYOUTS: [[usize; 3]; 5] = [[2, 1, 1], [2, 1, 2], [3, 1, 1], [2, 2, 1], [2, 2, 2]];

struct Operands {
    image: Image,
    source: Addressable,
    filter: Filter,
    output: Output,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("planar", reason),
    };
    let tilings = tile_widths(operands.output.columns, false).into_iter().flat_map(|columns| {
        WARPGROUP_LAYOUTS.map(|[consumers, teams, rows]| {
            (Products { dtype: problem.dtype, left: Left::Planar, consumers, rows, columns }, teams)
        })
    });
    let fitting = tilings.filter(|(products, _)| products.fit_in_registers());
    let candidates = fitting.map(|(products, teams)| (operands.seconds(products, teams, context), (products, teams)));
    quickest("planar", Ok(candidates.collect()), |seconds, (products, teams)| {
        (
            format!("{}x{}t{teams}", tile_rows(products, teams), products.columns),
            operands.recipe(products, teams, seconds, context),
        )
    })
}

fn tile_rows(products: Products, teams: usize) -> usize {
    products.consumers / teams * products.rows * 64
}

impl Operands {
    fn new(problem: &ConvProblem) -> Result<Self, String> {
        let geometry = &problem.geometry;
        require!(
            geometry.stride == [1; 3] && geometry.input == geometry.output && geometry.pad == [0; 3],
            "needs stride 1 and no padding"
        );
        let (gather, output) = (Gather::of(problem)?, Output::of(problem, true));
        let image = Image::of(problem, gather.source_slot);
        Ok(Self { image, source: image.planes()?, filter: Filter::new(problem, &gather, output.columns)?, output })
    }

    fn image_pixels(&self) -> usize {
        self.image.sizes.iter().product()
    }

    /// Along the rows and along the columns.
    fn tiles(&self, products: Products, teams: usize) -> [usize; 2] {
        let rows = self.output.row_sizes[0] * self.image_pixels().next_multiple_of(32);
        [rows.div_ceil(tile_rows(products, teams)), self.output.columns.div_ceil(products.columns)]
    }

    /// Whether each lane sums four neighbouring pixels, and so stores whole lines without trading values.
    fn has_quads(&self, products: Products) -> bool {
        let access = self.output.access(4);
        products.rows == 2 && access.along_rows && access.vector == 4 && self.image_pixels().is_multiple_of(4)
    }

    fn seconds(&self, products: Products, teams: usize, context: Context<'_>) -> f64 {
        let (device, rows, [row_tiles, column_tiles]) =
            (context.device, tile_rows(products, teams), self.tiles(products, teams));
        // A warpgroup with no partner leaves the tensor cores idle while it fills its registers.
        let multiplying =
            (rows / 16) as f64 * products.cycles() + if teams > 1 { 120.0 + rows as f64 * 2.0 } else { 40.0 };
        let step = multiplying.max(loading_cycles(rows * 128, column_tiles, products.columns * 128));
        let (jobs, steps) =
            ((row_tiles * column_tiles * self.output.groups).div_ceil(device.units), self.image.channels.div_ceil(32));
        let storing = products.storing_cycles(products.consumers / teams, &self.output);
        let storing = storing * if self.has_quads(products) { 0.7 } else { 1.0 };
        let cycles = job_cycles(jobs, teams, steps as f64 * step, storing);
        overlapped(
            cycles / device.clock,
            device.memory_seconds(self.image.bytes() + self.filter.bytes + self.output.bytes()),
        )
    }

    fn recipe(&self, products: Products, teams: usize, seconds: f64, context: Context<'_>) -> Recipe {
        let ([row_tiles, column_tiles], stage_bytes) =
            (self.tiles(products, teams), (tile_rows(products, teams) + products.columns) * 128);
        let (tiles, stages) =
            (row_tiles * column_tiles * self.output.groups, stages(stage_bytes, 0, context.device).min(16));
        let launch = products.launch(
            "wgmma_planar_pointwise",
            include_str!("../../../kernels/sm90/planar_pointwise.cu"),
            false,
            &self.output,
        );
        let launch = self
            .filter
            .bind(launch, 128, products.columns)
            .define("ROW_BYTES", 128)
            .flag("QUADS", self.has_quads(products))
            .define("TEAMS", teams)
            .define("STAGES", stages)
            .tensor_map("source", self.source.tiled(&[32, 32]), self.image.slot)
            .index("chunks", self.image.channels.div_ceil(32))
            .index("tiles", tiles)
            .index("image_pixels", self.image_pixels())
            .divisor("image_panels", self.image_pixels().div_ceil(32))
            .divisor("row_tiles", row_tiles)
            .divisor("column_tiles", column_tiles)
            .dynamic_shared(stages * stage_bytes + BARRIER_BYTES)
            .grid(tiles.min(context.device.units), products.threads());
        Recipe::single(launch, seconds)
    }
}

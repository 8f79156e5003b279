//! 1x1 layers in TF32 that read NCHW in place.

use super::maps::{Filter, Image};
use crate::gpu::engines::conv::phase::Gather;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::product::tma::Addressable;
use crate::gpu::engines::product::wgmma::{BARRIER_BYTES, Left, TEAM_LAYOUTS, Teams, Warpgroups, job_cycles, stages};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;

/// What storing four neighbouring pixels from each lane takes, as a share of storing fragments.
const QUAD_STORE_SHARE: f64 = 0.7;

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
    let tilings = operands.filter.operand.tile_widths(operands.output.columns).into_iter().flat_map(|columns| {
        TEAM_LAYOUTS.map(|[consumers, count, rows]| Teams {
            warpgroups: Warpgroups { dtype: problem.dtype, left: Left::Registers, consumers, rows, columns },
            count,
        })
    });
    let candidates = tilings.filter(Teams::fit_in_registers).map(|teams| (operands.seconds(teams, context), teams));
    quickest("planar", Ok(candidates.collect()), |seconds, teams| {
        let name = format!("{}x{}t{}", teams.rows(), teams.warpgroups.columns, teams.count);
        (name, operands.recipe(teams, seconds, context))
    })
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
    fn tiles(&self, teams: Teams) -> [usize; 2] {
        let rows = self.output.row_sizes[0] * self.image_pixels().next_multiple_of(32);
        [rows.div_ceil(teams.rows()), self.output.columns.div_ceil(teams.warpgroups.columns)]
    }

    /// Whether each lane sums four neighbouring pixels, and so stores whole lines without trading values.
    fn has_quads(&self, warpgroups: Warpgroups) -> bool {
        let access = self.output.access(4);
        warpgroups.rows == 2 && access.along_rows && access.vector == 4 && self.image_pixels().is_multiple_of(4)
    }

    fn seconds(&self, teams: Teams, context: Context<'_>) -> f64 {
        let (device, [row_tiles, column_tiles]) = (context.device, self.tiles(teams));
        let (jobs, steps) =
            ((row_tiles * column_tiles * self.output.groups).div_ceil(device.units), self.image.channels.div_ceil(32));
        let storing =
            teams.storing_cycles(&self.output) * if self.has_quads(teams.warpgroups) { QUAD_STORE_SHARE } else { 1.0 };
        let cycles = job_cycles(jobs, teams.count, steps as f64 * teams.step_cycles(128, column_tiles), storing);
        overlapped(
            cycles / device.clock,
            device.memory_seconds(self.image.bytes() + self.filter.bytes + self.output.bytes()),
        )
    }

    fn recipe(&self, teams: Teams, seconds: f64, context: Context<'_>) -> Recipe {
        let warpgroups = teams.warpgroups;
        let ([row_tiles, column_tiles], stage_bytes) = (self.tiles(teams), (teams.rows() + warpgroups.columns) * 128);
        let (tiles, stages) =
            (row_tiles * column_tiles * self.output.groups, stages(stage_bytes, 0, context.device).min(16));
        let launch = warpgroups.launch(
            "wgmma_planar_pointwise",
            include_str!("../../../kernels/sm90/planar_pointwise.cu"),
            &self.output,
        );
        let launch = self
            .filter
            .bind(launch, 128, warpgroups.columns)
            .define("ROW_BYTES", 128)
            .flag("QUADS", self.has_quads(warpgroups))
            .define("TEAMS", teams.count)
            .define("STAGES", stages)
            .tensor_map("source", self.source.tiled(&[32, 32]), self.image.slot)
            .index("chunks", self.image.channels.div_ceil(32))
            .index("tiles", tiles)
            .index("image_pixels", self.image_pixels())
            .divisor("image_panels", self.image_pixels().div_ceil(32))
            .divisor("row_tiles", row_tiles)
            .divisor("column_tiles", column_tiles)
            .dynamic_shared(stages * stage_bytes + BARRIER_BYTES)
            .grid(tiles.min(context.device.units), warpgroups.threads());
        Recipe::single(launch, seconds)
    }
}

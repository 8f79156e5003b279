//! The forward pass and the data gradient at stride 1, with one load of the source serving every tap.

use super::maps::{Filter, Image};
use super::{AXES, LOWERCASE_AXES, row_widths};
use crate::gpu::engines::conv::phase::Gather;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::product::tma::Addressable;
use crate::gpu::engines::product::wgmma::{BARRIER_BYTES, Left, Teams, Warpgroups, job_cycles, loading_cycles, stages};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;

/// The largest side of a box that TMA copies.
pub(super) const MAX_BOX: usize = 256;

/// With the ring of halos, as many as there is room for barriers.
const MAX_TAP_STAGES: usize = 56;

/// For each row of taps, to wait on its barrier and commit its products.
const TAP_ROW_CYCLES: f64 = 10.0;
/// From asking for a halo to having it. The ring's buffers divide it among them.
const HALO_LATENCY_CYCLES: f64 = 2500.0;
/// On multiplying, when the filter streams through only two buffers.
const SHORT_RING_FACTOR: f64 = 1.2;
/// The share of loading that multiplying does not hide.
const EXPOSED_SHARE: f64 = 0.03;
/// Over the bytes in a row, the cycles that each halo costs beyond its bytes, since TMA works row by row.
const HALO_BYTE_CYCLES: f64 = 4000.0;
/// On the memory's time, when a group's channels are less than one burst of 64 bytes.
const SHORT_GROUP_FACTOR: f64 = 1.6;

struct Operands {
    gather: Gather,
    image: Image,
    source: Addressable,
    filter: Filter,
    output: Output,
    /// What a tile of the source has beyond its results, in height and in width.
    halo: [usize; 2],
}

#[derive(Clone, Copy)]
struct Tiling {
    warpgroups: Warpgroups,
    teams: usize,
    row_bytes: usize,
    is_patched: bool,
    height: usize,
    width: usize,
}

/// How shared memory is divided.
#[derive(Clone, Copy)]
struct Buffers {
    halo_bytes: usize,
    halos: usize,
    tap_row_bytes: usize,
    tap_rows: usize,
    is_resident: bool,
    /// Room for the last product to read past the last halo.
    slack: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined("halo", reason),
    };
    let mut candidates = Vec::new();
    for row_bytes in row_widths(operands.gather.depth, problem.dtype, problem.groups > 1) {
        for columns in operands.filter.operand.tile_widths(operands.output.columns) {
            for ([consumers, teams], rows) in
                [[2, 1], [3, 1], [2, 2]].into_iter().flat_map(|layout| (1..=6).map(move |rows| (layout, rows)))
            {
                let warpgroups = Warpgroups { dtype: problem.dtype, left: Left::Shared, consumers, rows, columns };
                let tiles = operands
                    .tiles_of(consumers / teams * rows)
                    .into_iter()
                    .filter(|_| warpgroups.fit_in_registers() && warpgroups.sums() <= 128);
                let tilings = tiles.map(|(is_patched, height, width)| Tiling {
                    warpgroups,
                    teams,
                    row_bytes,
                    is_patched,
                    height,
                    width,
                });
                let estimates = tilings.filter_map(|tiling| {
                    let buffers = operands.buffers(tiling, context)?;
                    Some((operands.seconds(tiling, buffers, context)?, (tiling, buffers)))
                });
                candidates.extend(estimates.min_by(|a, b| a.0.total_cmp(&b.0)));
            }
        }
    }
    quickest("halo", Ok(candidates), |seconds, (tiling, buffers)| {
        (tiling.name(), operands.recipe(tiling, buffers, seconds, context))
    })
}

impl Tiling {
    fn blocks(&self) -> usize {
        self.warpgroups.consumers / self.teams * self.warpgroups.rows
    }

    fn name(&self) -> String {
        let Self { warpgroups: Warpgroups { dtype, consumers, rows, columns, .. }, teams, height, width, .. } = self;
        format!("{height}x{width}x{columns}x{}g{consumers}r{rows}t{teams}", self.row_bytes / dtype.size())
    }
}

impl Operands {
    fn new(problem: &ConvProblem) -> Result<Self, String> {
        let (gather, output) = (Gather::of(problem)?, Output::of(problem, true));
        let (image, filter) = (Image::of(problem, gather.source_slot), Filter::new(problem, &gather, output.columns)?);
        let halo = [1, 2].map(|axis| problem.geometry.extent(axis) - 1);
        Ok(Self { gather, image, source: image.spatial(3)?, filter, output, halo })
    }

    /// Tiles that `blocks` products of 64 rows cover: whether in patches, the height and the width.
    fn tiles_of(&self, blocks: usize) -> Vec<(bool, usize, usize)> {
        let [.., height, width] = self.output.row_sizes;
        let patched = (1..=blocks)
            .filter(|&across| blocks.is_multiple_of(across))
            .map(|across| (true, 8 * blocks / across, 8 * across));
        let least = width.div_ceil((64 * blocks).min(MAX_BOX.saturating_sub(self.halo[1]).max(1)));
        let runs = (least..least + 4).map(|parts| {
            let width = width.div_ceil(parts);
            let most = (64 * blocks + self.halo[1]) / (width + self.halo[1]);
            (false, height.div_ceil(height.div_ceil(most)), width)
        });
        patched
            .chain(runs)
            .filter(|&(_, height, width)| (height + self.halo[0]).max(width + self.halo[1]) <= MAX_BOX)
            .collect()
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        (self.gather.depth * tiling.warpgroups.dtype.size()).div_ceil(tiling.row_bytes)
    }

    fn buffers(&self, tiling: Tiling, context: Context<'_>) -> Option<Buffers> {
        let ([depth, height, width], device) = (self.gather.window, context.device);
        let pitch = tiling.width + self.halo[1];
        let halo_bytes = (pitch * (tiling.height + self.halo[0]) * tiling.row_bytes).next_multiple_of(1024);
        let read = (64 * tiling.blocks() + self.halo[0] * pitch + self.halo[1]) * tiling.row_bytes;
        let tap_row_bytes = width * (tiling.warpgroups.columns * tiling.row_bytes).next_multiple_of(1024);
        let slack = read.saturating_sub(halo_bytes + tap_row_bytes);
        let all_rows = self.chunks(tiling) * depth * height;
        let halos_beside = |tap_rows: usize| stages(halo_bytes, tap_rows * tap_row_bytes + slack, device).min(8);
        let is_resident = all_rows <= MAX_TAP_STAGES && halos_beside(all_rows) >= 2;
        let tap_rows =
            if is_resident { all_rows } else { stages(tap_row_bytes, 2 * halo_bytes + slack, device).min(6) };
        let buffers =
            Buffers { halo_bytes, halos: halos_beside(tap_rows), tap_row_bytes, tap_rows, is_resident, slack };
        (is_resident || tap_rows >= 2).then_some(buffers)
    }

    /// The tiles of each group and column tile, those along the height and the width, and the blocks that share them.
    fn division(&self, tiling: Tiling, context: Context<'_>) -> (usize, [usize; 2], usize) {
        let [batch, depth, height, width] = self.output.row_sizes;
        let across = [height.div_ceil(tiling.height), width.div_ceil(tiling.width)];
        let (tiles, kinds) = (batch * depth * across[0] * across[1], self.output.groups * self.column_tiles(tiling));
        (tiles, across, (context.device.units / kinds).min(tiles))
    }

    /// The output, as a tile's rows reach it. Vectors of pixels need every fourth row to begin one.
    fn stored(&self, tiling: Tiling) -> Output {
        let is_in_fours = [tiling.width, self.output.row_sizes[3], if tiling.is_patched { 0 } else { self.halo[1] }]
            .iter()
            .all(|size| size % 4 == 0);
        Output { aligned: is_in_fours || !self.output.access(1).along_rows, ..self.output }
    }

    fn column_tiles(&self, tiling: Tiling) -> usize {
        self.output.columns.div_ceil(tiling.warpgroups.columns)
    }

    fn seconds(&self, tiling: Tiling, buffers: Buffers, context: Context<'_>) -> Option<f64> {
        let (device, warpgroups, [depth, height, width]) = (context.device, tiling.warpgroups, self.gather.window);
        let (tiles, _, workers @ 1..) = self.division(tiling, context) else { return None };
        let tap_row = (width * tiling.blocks() * tiling.row_bytes / 32) as f64 * warpgroups.cycles() + TAP_ROW_CYCLES;
        let streamed = if buffers.is_resident { 0 } else { height * buffers.tap_row_bytes };
        // Few buffers expose the wait for the next one.
        let waits = HALO_LATENCY_CYCLES / buffers.halos.max(2) as f64;
        let stalls = if !buffers.is_resident && buffers.tap_rows < 3 { SHORT_RING_FACTOR } else { 1.0 };
        let loading = loading_cycles(buffers.halo_bytes, self.column_tiles(tiling), streamed).max(waits);
        let load = (stalls * height as f64 * tap_row).max(loading)
            + EXPOSED_SHARE * loading
            + HALO_BYTE_CYCLES / tiling.row_bytes as f64;
        let storing = Teams { warpgroups, count: tiling.teams }.storing_cycles(&self.stored(tiling));
        let cycles =
            job_cycles(tiles.div_ceil(workers), tiling.teams, (depth * self.chunks(tiling)) as f64 * load, storing);
        let short_rows = if self.output.groups > 1 && tiling.row_bytes * self.chunks(tiling) < 64 {
            SHORT_GROUP_FACTOR
        } else {
            1.0
        };
        let memory = short_rows * device.memory_seconds(self.image.bytes() + self.filter.bytes + self.output.bytes());
        Some(overlapped(cycles / device.clock, memory))
    }

    fn recipe(&self, tiling: Tiling, buffers: Buffers, seconds: f64, context: Context<'_>) -> Recipe {
        let Tiling { warpgroups, row_bytes, .. } = tiling;
        let ((tiles, across, workers), pitch) = (self.division(tiling, context), tiling.width + self.halo[1]);
        let text = include_str!("../../../kernels/sm90/halo.cu");
        let mut launch = warpgroups.launch("wgmma_halo", text, &self.stored(tiling));
        for (i, axis) in self.gather.axes.iter().enumerate() {
            let (phase, (lower, _)) = (&axis.phases[0], axis.reach(&axis.phases[0]));
            launch = launch
                .define(format!("WINDOW_{}", AXES[i]), phase.taps)
                .define(format!("OFFSET_{}", AXES[i]), phase.source - lower)
                .define(format!("SOURCE_STEP_{}", AXES[i]), format!("({})", axis.source_step))
                .signed(format!("lower_{}", LOWERCASE_AXES[i]), lower);
        }
        let source = self.source.tiled(&[row_bytes / warpgroups.dtype.size(), pitch, tiling.height + self.halo[0]]);
        let shared = buffers.halos * buffers.halo_bytes + buffers.tap_rows * buffers.tap_row_bytes + buffers.slack;
        let launch = self
            .filter
            .bind(launch, row_bytes, warpgroups.columns)
            .define("ROW_BYTES", row_bytes)
            .define("TEAMS", tiling.teams)
            .define("TILE_H", tiling.height)
            .define("TILE_W", tiling.width)
            .define("PITCH", pitch)
            .define("HALO_BYTES", buffers.halo_bytes)
            .define("HALO_STAGES", buffers.halos)
            .define("TAP_STAGES", buffers.tap_rows)
            .flag("IS_PATCHED", tiling.is_patched)
            .flag("IS_RESIDENT", buffers.is_resident)
            .tensor_map("source", source, self.image.slot)
            .index("group_channels", self.image.channels)
            .index("chunks", self.chunks(tiling))
            .index("tiles", tiles)
            .index("workers", workers)
            .divisor("tiles_h", across[0])
            .divisor("tiles_w", across[1])
            .divisor("column_tiles", self.column_tiles(tiling))
            .divisor("groups", self.output.groups)
            .dynamic_shared(shared + BARRIER_BYTES)
            .grid(workers * self.output.groups * self.column_tiles(tiling), warpgroups.threads());
        Recipe::single(launch, seconds)
    }
}

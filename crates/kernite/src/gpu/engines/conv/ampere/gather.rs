//! The forward pass and the data gradient.

use std::collections::HashMap;

use super::patch::{Image, LONGEST_SIDE, Patch, Sizes, best_tile, bind_box, inward, parts, volume};
use super::{NAME, Warps, chunk_widths, room};
use crate::DType;
use crate::gpu::engines::conv::phase::Gather;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{BlockCost, Schedule, schedule};
use crate::gpu::engines::shortlist::{declined, quickest};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{NARROW_EXTENT, Recipe};
use crate::op::conv::{ConvProblem, slot};

/// Warps along the pixels and along the channels, and each one's pixels and channels.
const LAYOUTS: [[usize; 4]; 12] = [
    [4, 1, 64, 64],
    [2, 2, 64, 64],
    [4, 2, 64, 64],
    [8, 1, 64, 64],
    [4, 1, 64, 48],
    [4, 1, 64, 32],
    [8, 1, 64, 32],
    [4, 1, 96, 32],
    [4, 1, 32, 64],
    [4, 1, 32, 32],
    [4, 1, 64, 16],
    [4, 1, 96, 16],
];

const STAGES: usize = 3;
/// For each step, to copy the filter and meet at a barrier.
const STEP_CYCLES: f64 = 25.0;
/// For each chunk of the channels after the first, in which the next patch is copied all at once.
const CHUNK_CYCLES: f64 = 1200.0;
/// The least that a step takes.
const LEAST_STEP_CYCLES: f64 = 350.0;
/// For a block to list its sites and its taps, and to wait for its first patch.
const START_CYCLES: f64 = 1500.0;

struct Operands {
    dtype: DType,
    gather: Gather,
    source: Image,
    output: Output,
    is_filter_along_depth: bool,
    halo: Sizes,
}

#[derive(Clone, Copy)]
struct Tiling {
    warps: Warps,
    tile: Sizes,
    patch: Patch,
    /// In a chunk of a pixel's channels.
    vectors: usize,
    /// Of 32 bytes of depth, in a step.
    slices: usize,
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let operands = match Operands::new(problem) {
        Ok(operands) => operands,
        Err(reason) => return declined(NAME, reason),
    };
    let (mut candidates, mut tiles) = (Vec::new(), HashMap::new());
    for [down, across, rows, columns] in LAYOUTS {
        let warps = Warps { across: [down, across], own: [rows, columns] };
        let search = || best_tile(operands.results(), operands.halo, warps.rows(), |_| warps.rows());
        let Some(tile) = *tiles.entry(warps.rows()).or_insert_with(search) else { continue };
        for vectors in chunk_widths(operands.source.vectors) {
            let Some(patch) = operands.source.patch(tile, operands.halo, vectors) else { continue };
            let tilings = [2, 4, 6, 8].map(|slices| Tiling { warps, tile, patch, vectors, slices });
            let timed = tilings.into_iter().filter_map(|tiling| Some((tiling, operands.schedule(tiling, context)?)));
            let best = timed.min_by(|a, b| a.1.seconds.total_cmp(&b.1.seconds));
            candidates.extend(best.map(|best| (best.1.seconds, best)));
        }
    }
    quickest(NAME, Ok(candidates), |seconds, (tiling, schedule)| {
        let Tiling { warps, vectors, slices, .. } = tiling;
        let name = format!("{}x{}w{}v{vectors}s{slices}", warps.rows(), warps.columns(), warps.count());
        let launch = operands.launch(tiling, context).when(schedule.is_long(), KernelLaunch::starts_late);
        (name, Recipe::single(launch, seconds))
    })
}

impl Operands {
    fn new(problem: &ConvProblem) -> Result<Self, String> {
        let (gather, output, dtype) = (Gather::of(problem)?, Output::of(problem, true), problem.dtype);
        let (source, filter, lanes) = (Image::of(problem, gather.source_slot)?, gather.filter, 16 / dtype.size());
        let is_filter_along_depth = filter.channel == 1;
        let is_transposed = filter.outer == 1 && lanes == 8 && output.columns.is_multiple_of(lanes);
        let across = if is_filter_along_depth { filter.outer } else { filter.channel };
        let is_in_vectors = filter.spatial.into_iter().chain([across, filter.group]).all(|it| it.is_multiple_of(lanes));
        require!((is_filter_along_depth || is_transposed) && is_in_vectors, "needs a filter with lines of 16 bytes");
        let taps: usize = (0..3).map(|axis| gather.window[axis] * filter.spatial[axis]).sum();
        require!(taps + gather.depth * filter.channel < NARROW_EXTENT, "counts only to 2^30");
        let halo = inward([0, 1, 2].map(|axis| problem.geometry.extent(axis) - 1), 0);
        require!(halo.iter().all(|&side| side < LONGEST_SIDE), "takes windows of up to {LONGEST_SIDE}");
        Ok(Self { dtype, gather, source, output, is_filter_along_depth, halo })
    }

    fn results(&self) -> Sizes {
        let [batch, spatial @ ..] = self.output.row_sizes;
        inward(spatial, batch)
    }

    fn chunks(&self, tiling: Tiling) -> usize {
        self.source.vectors / tiling.vectors
    }

    fn chunk_steps(&self, tiling: Tiling) -> usize {
        (self.gather.window.iter().product::<usize>() * tiling.vectors).div_ceil(2 * tiling.slices)
    }

    /// The next chunk arrives while one is read.
    fn patches_bytes(&self, tiling: Tiling) -> usize {
        self.chunks(tiling).min(2) * tiling.patch.bytes
    }

    fn shared_bytes(&self, tiling: Tiling) -> usize {
        let (columns, vectors) = (tiling.warps.columns(), 2 * tiling.slices);
        let stage = 16 * if self.is_filter_along_depth { columns * (vectors + 1) } else { vectors * (columns + 8) };
        STAGES * stage + self.patches_bytes(tiling) + 8 * self.chunk_steps(tiling) * vectors + tiling.patch.list_bytes()
    }

    fn resident(&self, tiling: Tiling, context: Context<'_>) -> Option<usize> {
        let most = tiling.warps.most_resident(context.device);
        (1..=most).rfind(|&resident| self.shared_bytes(tiling) <= room(resident, context.device))
    }

    fn blocks(&self, tiling: Tiling) -> usize {
        let column_tiles = self.output.columns.div_ceil(tiling.warps.columns());
        volume(parts(self.results(), tiling.tile)) * column_tiles * self.output.groups
    }

    /// The output, as a tile's rows reach it. Vectors of pixels need every fourth row to begin one.
    fn stored(&self, tiling: Tiling) -> Output {
        let is_in_fours = tiling.tile[0].is_multiple_of(4) && self.results()[0].is_multiple_of(4);
        Output { aligned: is_in_fours || !self.output.access(1).along_rows, ..self.output }
    }

    fn schedule(&self, tiling: Tiling, context: Context<'_>) -> Option<Schedule> {
        let (Tiling { warps, slices, patch, .. }, device) = (tiling, context.device);
        let (chunks, chunk_steps) = (self.chunks(tiling), self.chunk_steps(tiling));
        let resident = self.resident(tiling, context).filter(|_| chunks == 1 || chunk_steps >= STAGES - 1)?;
        let patch_bytes = 16 * patch.pixels * tiling.vectors;
        let copied = 32 * slices * warps.columns() + patch_bytes * (chunks - 1) / (chunks * chunk_steps);
        let step = warps.cycles(slices, copied, self.dtype, device) + STEP_CYCLES;
        let storing = (warps.rows() * warps.columns()) as f64 * self.stored(tiling).cycles_to_store_fragments();
        let cost = BlockCost {
            step,
            step_latency: (warps.latency_factor() * step).max(LEAST_STEP_CYCLES),
            ends: START_CYCLES
                + (chunks - 1) as f64 * CHUNK_CYCLES
                + warps.cycles(0, patch_bytes, self.dtype, device)
                + storing,
            resident,
        };
        let unsplit = Context { workspace_limit: Some(0), ..context };
        Some(schedule(self.blocks(tiling), chunks * chunk_steps, cost, self.source.bytes, &self.output, unsplit))
    }

    fn launch(&self, tiling: Tiling, context: Context<'_>) -> KernelLaunch {
        let (Tiling { warps, tile, patch, .. }, filter) = (tiling, self.gather.filter);
        let text = include_str!("../../../kernels/sm80/halo.cu");
        let mut launch = self.source.bind(warps.launch(NAME, text, self.dtype, &self.stored(tiling)), "source", &patch);
        let mut first_place = 0;
        for (i, axis) in self.gather.axes.iter().rev().enumerate() {
            let ((lower, _), pitch) = (axis.reach(&axis.phases[0]), 16 * patch.pitches[i] as isize);
            first_place += (axis.phases[0].source - lower) * pitch;
            launch = launch
                .signed(format!("lower{i}"), lower)
                .signed(format!("tap_place{i}"), axis.source_step * pitch)
                .index(format!("tap_stride{i}"), filter.spatial[2 - i]);
        }
        [("tile_size", tile), ("tiles", parts(self.results(), tile)), ("window_size", inward(self.gather.window, 1))]
            .into_iter()
            .fold(launch, |launch, (name, sizes)| bind_box(launch, name, sizes))
            .define("CHUNK_VECTORS", tiling.vectors)
            .define("SLICES", tiling.slices)
            .define("STAGES", STAGES)
            .flag("FILTER_ALONG_DEPTH", self.is_filter_along_depth)
            .input("filter", self.dtype, slot::W)
            .index("filter_group", filter.group)
            .index_or_one("filter_channel", filter.channel)
            .index_or_one("filter_column", filter.outer)
            .signed("first_place", first_place)
            .index("chunks", self.chunks(tiling))
            .index("chunk_steps", self.chunk_steps(tiling))
            .index("patches_bytes", self.patches_bytes(tiling))
            .index("second_patch", self.patches_bytes(tiling) - patch.bytes)
            .resident_blocks(self.resident(tiling, context).unwrap_or(1))
            .dynamic_shared(self.shared_bytes(tiling))
            .grid(self.blocks(tiling), warps.threads())
    }
}

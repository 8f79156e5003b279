//! Depthwise layers on channels-last images, whose patches come to shared memory while earlier ones are worked on.

use super::{Layer, reach, sliding, tile_unit};
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::engines::Bid;
use crate::gpu::engines::conv::images::{Images, Target};
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::{declined, quickest_or_refused};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{Pass, slot};

const STAGES: usize = 2;
const MOST_THREADS: usize = 512;
const MOST_REGISTERS: usize = 232;
const MOST_RESIDENT: usize = 4;

/// A thread's instructions: for each patch, for each copy of 16 bytes, and for each vector of results.
const PATCH_INSTRUCTIONS: usize = 90;
const COPY_INSTRUCTIONS: usize = 7;
const STORE_INSTRUCTIONS: usize = 5;
/// Issue slots for each instruction, and what they gain over the warps that a scheduler has.
const ISSUE_SLOTS: [f64; 2] = [1.1, 0.5];
/// The share of a copy's speed that patches reach.
const MEMORY_SHARE: f64 = 0.95;
/// Each run of channels that a block takes from a pixel costs as much as this many more bytes.
const RUN_BYTES: f64 = 6.0;
/// Bytes from the second-level cache that take as long as one from memory.
const CACHE_SPEEDUP: f64 = 5.0;
/// A unit's cycles before the first patch and the taps are there.
const START_CYCLES: f64 = 5000.0;

/// A block's patch is `counts` tiles of `size`, in `channels` channels, of which a thread has `lanes`.
#[derive(Clone, Copy)]
struct Patch {
    size: [usize; 2],
    counts: [usize; 2],
    lanes: usize,
    channels: usize,
}

impl Patch {
    fn pixels(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.size[axis] * self.counts[axis])
    }

    fn threads(&self) -> usize {
        (self.channels / self.lanes * self.counts[0] * self.counts[1]).next_multiple_of(32)
    }
}

pub(super) fn bids(layer: &Layer<'_>) -> Vec<Bid> {
    let (dtype, context) = (layer.problem.dtype, layer.context);
    let piece = 16 / dtype.size();
    if context.device.level < Level::Sm80 || dtype == DType::F64 {
        return Vec::new();
    }
    if !context.aligned || layer.source.channel_lanes(layer.tiled.channel_lanes(piece)) < piece {
        return declined("depthwise-patches", "needs channels that lie in vectors of 16 bytes".into());
    }
    let patches = layer.patches().filter(|&patch| layer.blocks_on_unit(patch) > 0);
    let patches = patches.map(|patch| (layer.patch_seconds(patch), patch));
    quickest_or_refused("depthwise-patches", patches.collect(), |seconds, patch| {
        let ([rows, columns], Patch { size, lanes, channels, .. }) = (patch.pixels(), patch);
        (format!("{rows}x{columns}x{channels}t{}x{}x{lanes}", size[0], size[1]), layer.in_patches(patch, seconds))
    })
}

impl Layer<'_> {
    /// Few shapes, since each is compiled: their sides are 7 or 8 pixels, or twice that.
    fn patches(&self) -> impl Iterator<Item = Patch> {
        let (unit, bytes) = (tile_unit(self.problem), self.problem.dtype.size());
        let shapes = [(7, &[1, 2, 7][..]), (8, &[1, 2, 4])].into_iter().flat_map(move |(side, sides)| {
            let sizes = [2, 4, 7].into_iter().flat_map(move |rows| sides.iter().map(move |&columns| [rows, columns]));
            let shapes =
                sizes.flat_map(move |size| [[1, 1], [1, 2], [2, 2], [1, 4]].map(|it| (size, it.map(|it| it * side))));
            let whole = shapes.filter(|(size, pixels)| (0..2).all(|axis| pixels[axis] % size[axis] == 0));
            whole.map(move |(size, pixels)| {
                ([0, 1].map(|it| size[it] * unit[it]), [0, 1].map(|it| pixels[it] / size[it]))
            })
        });
        let widths = move |lanes| [64, 96, 128, 192].map(|run| (lanes, run / bytes));
        let all = shapes.flat_map(move |(size, counts)| {
            [1, 2, 4].into_iter().flat_map(widths).map(move |(lanes, channels)| Patch { size, counts, lanes, channels })
        });
        all.filter(|patch| (64..=MOST_THREADS).contains(&patch.threads()))
    }

    fn stage_bytes(&self, patch: Patch) -> usize {
        let ([rows, columns], [height, width]) = (reach(self.problem, patch.pixels()), patch.pixels());
        let gradients = if self.problem.pass == Pass::BackwardFilter { height * width } else { 0 };
        (rows * columns + gradients) * patch.channels * self.problem.dtype.size()
    }

    /// The last stage also holds the filter at first.
    fn ring_bytes(&self, patch: Patch) -> usize {
        let filter = patch.channels * (self.problem.geometry.taps() | 1) * size_of::<f32>();
        (STAGES - 1) * self.stage_bytes(patch) + self.stage_bytes(patch).max(filter)
    }

    fn blocks_on_unit(&self, patch: Patch) -> usize {
        let (device, Patch { size, lanes, .. }) = (self.context.device, patch);
        let values = self.problem.geometry.taps() + size[0] * size[1] + reach(self.problem, size)[1];
        let registers = (values * lanes + 40).next_multiple_of(8);
        // Each scheduler has a quarter of the registers, and whole warps.
        let by_registers = device.resident(128, registers) * 128 / patch.threads();
        let by_memory = device.shared / (self.ring_bytes(patch) + 1024);
        if registers > MOST_REGISTERS { 0 } else { by_registers.min(by_memory).min(MOST_RESIDENT) }
    }

    /// The slices of the channels, the patches along each axis of an image, and the blocks that share a slice.
    fn division(&self, patch: Patch) -> (usize, [usize; 2], usize) {
        let Images { count, channels, size, .. } = self.tiled;
        let (slices, patches) =
            (channels.div_ceil(patch.channels), [0, 1].map(|it| size[it].div_ceil(patch.pixels()[it])));
        let (jobs, most) =
            (count * patches[0] * patches[1], self.context.device.units * self.blocks_on_unit(patch) / slices);
        (slices, patches, most.clamp(1, jobs))
    }

    fn patch_seconds(&self, patch: Patch) -> f64 {
        let (problem, device, Patch { size, lanes, channels, .. }) = (self.problem, self.context.device, patch);
        let ((slices, patches, splits), bytes) = (self.division(patch), problem.dtype.size());
        let (pixels, unit, jobs) = (size[0] * size[1], tile_unit(problem), self.tiled.count * patches[0] * patches[1]);
        let load = 1 + if bytes == 2 { lanes } else { 0 };
        let instructions = pixels * lanes * problem.geometry.taps() / (unit[0] * unit[1])
            + reach(problem, size).iter().product::<usize>() * load
            + pixels * if problem.pass == Pass::BackwardFilter { load } else { STORE_INSTRUCTIONS + lanes * 3 / 2 }
            + self.stage_bytes(patch).div_ceil(16 * patch.threads()) * COPY_INSTRUCTIONS
            + PATCH_INSTRUCTIONS;
        let blocks = (slices * splits).div_ceil(device.units);
        let warps = (blocks * patch.threads()).div_ceil(128) as f64;
        let slots = instructions as f64 * (ISSUE_SLOTS[0] + ISSUE_SLOTS[1] / warps) * 128.0 / device.lanes as f64;
        let working = jobs.div_ceil(splits) as f64 * warps * slots / device.clock;

        let staged = (jobs * slices * self.stage_bytes(patch)) as f64;
        let moved = (self.source.bytes() + self.tiled.bytes()) as f64 * (1.0 + RUN_BYTES / (channels * bytes) as f64);
        let reread = (staged - self.source.bytes() as f64).max(0.0) / CACHE_SPEEDUP;
        let uneven = (jobs.next_multiple_of(splits) as f64 / jobs as f64).sqrt();
        overlapped(working, device.memory_seconds(moved + reread) * uneven / MEMORY_SHARE) + START_CYCLES / device.clock
    }

    fn in_patches(&self, patch: Patch, seconds: f64) -> Result<Recipe, String> {
        let (mut recipe, (slices, patches, splits)) = (Recipe::default(), self.division(patch));
        let unpinned = |images| Images { is_pinned: false, ..images };
        let mut target = Target::of(self.problem).depthwise(self.context);
        target.images = unpinned(target.images);
        let launch = sliding(
            "depthwise_patches",
            include_str!("../../../kernels/sm80/depthwise_patches.cu"),
            self.problem,
            patch.size,
        )
        .header(include_str!("../../../kernels/sm80/warp.h"))
        .flag("IS_FILTER_GRADIENT", self.problem.pass == Pass::BackwardFilter)
        .define_pair("TILES", patch.counts)
        .define("LANES", patch.lanes)
        .define("CHANNELS", patch.channels)
        .define("STAGES", STAGES)
        .define("ALL_SHARED_BYTES", self.ring_bytes(patch))
        .divisor("slices", slices)
        .divisor("patch_rows", patches[0])
        .divisor("patch_columns", patches[1])
        .index("jobs", self.tiled.count * patches[0] * patches[1])
        .index("splits", splits)
        .dynamic_shared(self.ring_bytes(patch))
        .resident_blocks(self.blocks_on_unit(patch))
        .grid(slices * splits, patch.threads());
        let launch = unpinned(self.source).bind("in", launch);
        if self.problem.pass == Pass::BackwardFilter {
            let partials = target.partials(splits, &mut recipe);
            recipe.run.push(partials.bind(unpinned(self.tiled).bind("dy", launch), 1, 1), seconds);
            target.sum(&partials, splits, &mut recipe, self.context)?;
        } else {
            let filter = unpinned(Images::of(self.problem, slot::W).depthwise(self.context));
            recipe.run.push(target.bind(filter.bind("filter", launch), patch.lanes, 1).rarely_blends("out"), seconds);
        }
        Ok(recipe)
    }
}

//! Depthwise convolution: one input and one output channel in each group.

mod patches;

use super::images::{Images, Target, kernel, pair, require_two_dimensions};
use crate::DType;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::{declined, quickest_or_refused};
use crate::gpu::engines::walk::Cells;
use crate::gpu::engines::{Bid, Context, best, require};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::Problem;
use crate::op::conv::{ConvProblem, Pass, slot};
use crate::op::map::{self, MapProblem};

const DATA: &str = include_str!("../../../kernels/portable/depthwise.cl");
const FILTER: &str = include_str!("../../../kernels/portable/depthwise_filter.cl");

const THREADS: usize = 128;

/// The most registers that a thread can have.
const THREAD_REGISTERS: usize = 248;

/// A thread's instructions: to find its tile, for each load of the source and of the filter, for each result, and for
/// each turn of a rolling loop.
const START_INSTRUCTIONS: usize = 80;
const LOAD_INSTRUCTIONS: usize = 4;
const FILTER_LOAD_INSTRUCTIONS: usize = 2;
const STORE_INSTRUCTIONS: usize = 6;
const TURN_INSTRUCTIONS: usize = 20;
/// Issue slots for each instruction of straight code: a base, what each instruction adds as the code outgrows the
/// instruction cache, and the least and the most in all.
const STRAIGHT_ISSUE: [f64; 4] = [0.75, 1.0 / 3300.0, 1.2, 1.9];
/// The same in a rolling loop, and in that of the filter gradient.
const ROLLING_ISSUE: [f64; 2] = [1.4, 1.75];
/// Issue slots for each cache line that a warp touches.
const LINE_SLOTS: f64 = 2.8;
/// Bytes from the second-level cache that take as long as one from memory.
const CACHE_SPEEDUP: usize = 5;
/// Shares of the time that are lost: over the bytes in a load, over the resident blocks, and at most to a last wave.
const NARROW_LOAD_LOSS: f64 = 0.3;
const FEW_BLOCKS_LOSS: f64 = 0.4;
const LAST_WAVE_LOSS: f64 = 0.5;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let layer = match Layer::new(problem, context) {
        Ok(layer) => layer,
        Err(reason) => return declined("depthwise", reason),
    };
    let tiles = layer.tiles().map(|tile| (layer.seconds(tile), tile));
    let mut bids = quickest_or_refused("depthwise", tiles.collect(), |_, tile| {
        let Tile { size: [rows, columns], lanes, rolls } = tile;
        (format!("{rows}x{columns}x{lanes}{}", if rolls { "r" } else { "" }), layer.recipe(tile))
    });
    bids.extend(patches::bids(&layer));
    bids
}

/// Whether a kernel can have a line of code for each tap.
pub(super) fn require_small_window(problem: &ConvProblem) -> Result<(), String> {
    require_two_dimensions(problem)?;
    let geometry = &problem.geometry;
    require!(
        geometry.stride.iter().chain(&geometry.dilation).all(|&step| step <= 4),
        "needs strides and dilations up to 4"
    );
    require!(geometry.taps() <= 128, "needs at most 128 taps");
    Ok(())
}

/// What the sides of a tile are multiples of.
pub(super) fn tile_unit(problem: &ConvProblem) -> [usize; 2] {
    if problem.pass == Pass::BackwardData { pair(problem.geometry.stride) } else { [1; 2] }
}

/// The rows and columns of the source that a tile of `size` reads, as `INPUTS` counts them.
pub(super) fn reach(problem: &ConvProblem, size: [usize; 2]) -> [usize; 2] {
    let geometry = &problem.geometry;
    [1, 2].map(|axis| {
        let (size, stride, extent) = (size[axis - 1], geometry.stride[axis], geometry.extent(axis));
        let phase = geometry.pad[axis] % stride;
        match problem.pass {
            Pass::BackwardData => (extent - 1).saturating_sub(phase) / stride + (size - 1 + phase) / stride + 1,
            _ => (size - 1) * stride + extent,
        }
    })
}

/// A kernel that uses `depthwise.h`, with tiles of `size`.
pub(super) fn sliding(name: &'static str, text: &'static str, problem: &ConvProblem, size: [usize; 2]) -> KernelLaunch {
    let (geometry, is_transposed) = (&problem.geometry, problem.pass == Pass::BackwardData);
    let phase = [1, 2].map(|axis| if is_transposed { geometry.pad[axis] % geometry.stride[axis] } else { 0 });
    kernel(name, text, problem.dtype)
        .header(include_str!("../../../kernels/depthwise.h"))
        .flag("TRANSPOSED", is_transposed)
        .define_pair("TILE", size)
        .define_pair("WINDOW", pair(geometry.window))
        .define_pair("STRIDE", pair(geometry.stride))
        .define_pair("DILATION", pair(geometry.dilation))
        .define_pair("PHASE", phase)
        .per_axis("pad", geometry.pad)
}

/// What one thread takes.
#[derive(Clone, Copy, Debug)]
struct Tile {
    size: [usize; 2],
    lanes: usize,
    /// The thread loops down the rows, and holds only as many as the window has.
    rolls: bool,
}

struct Layer<'a> {
    problem: &'a ConvProblem,
    context: Context<'a>,
    /// The images that the window slides over, and those that are cut into tiles.
    source: Images,
    tiled: Images,
}

impl<'a> Layer<'a> {
    fn new(problem: &'a ConvProblem, context: Context<'a>) -> Result<Self, String> {
        require!(problem.channels == 1 && problem.filters == 1, "needs one input and one output channel in each group");
        require_small_window(problem)?;
        let [x, y] = [slot::X, slot::Y].map(|slot| Images::of(problem, slot).depthwise(context));
        let (source, tiled) = if problem.pass == Pass::BackwardData { (y, x) } else { (x, y) };
        Ok(Self { problem, context, source, tiled })
    }

    fn real(&self) -> DType {
        self.problem.dtype.accumulator()
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        let most = if self.context.aligned { 16 / self.problem.dtype.size() } else { 1 };
        let most = self.source.channel_lanes(self.tiled.channel_lanes(most));
        let unit = tile_unit(self.problem);
        // A processor gains nothing from a large tile, and is slow to compile one.
        let sides: &[usize] = if self.context.device.is_processor() { &[2] } else { &[1, 2, 4, 7, 8] };
        let sizes =
            sides.iter().flat_map(move |&rows| sides.iter().map(move |&columns| [rows * unit[0], columns * unit[1]]));
        let geometry = self.problem.geometry;
        let may_roll = geometry.stride[1] == 1 && geometry.dilation[1] == 1 && geometry.taps() > 16;
        let heights =
            [1, 2, 4, 8].into_iter().filter(move |_| may_roll).map(move |parts| self.tiled.size[0].div_ceil(parts));
        let strips = heights.flat_map(move |rows| sides.iter().map(move |&columns| ([rows, columns * unit[1]], true)));
        let shapes = sizes.map(|size| (size, false)).chain(strips);
        let tiles = shapes.flat_map(move |(size, rolls)| {
            (0..=most.ilog2()).map(move |power| Tile { size, lanes: 1 << power, rolls })
        });
        tiles.filter(|&tile| self.registers(tile) <= THREAD_REGISTERS)
    }

    /// The rows and columns of the tile that are in registers at a time.
    fn held(&self, tile: Tile) -> [usize; 2] {
        [if tile.rolls { self.problem.geometry.window[1] } else { tile.size[0] }, tile.size[1]]
    }

    fn registers(&self, tile: Tile) -> usize {
        let [rows, columns] = self.held(tile);
        let values = (rows + usize::from(tile.rolls)) * columns
            + self.problem.geometry.taps()
            + 2 * reach(self.problem, tile.size)[1];
        values * tile.lanes * self.real().size() / 4 + 36
    }

    /// The blocks that one unit holds.
    fn resident(&self, tile: Tile) -> usize {
        self.context.device.resident(THREADS, self.registers(tile).next_multiple_of(8)).min(6)
    }

    fn cells(&self, tile: Tile) -> Cells {
        let Images { count, channels, size, .. } = self.tiled;
        Cells {
            batch: count,
            vectors: channels / tile.lanes,
            lanes: tile.lanes,
            counts: [1, size[0].div_ceil(tile.size[0]), size[1].div_ceil(tile.size[1])],
            channels_are_inner: self.source.channels_are_inner(),
        }
    }

    /// From the instructions that are issued, the cache lines that they touch, and the memory that is moved.
    fn seconds(&self, tile: Tile) -> f64 {
        let (ConvProblem { dtype, geometry, pass, .. }, device) = (self.problem, self.context.device);
        let (cells, inputs, outputs) = (self.cells(tile), reach(self.problem, tile.size), tile.size[0] * tile.size[1]);
        let (loads, filter_loads) =
            (inputs[0] * inputs[1], if *pass == Pass::BackwardFilter { 0 } else { geometry.taps() });
        let skipped = if *pass == Pass::BackwardData { geometry.stride[1] * geometry.stride[2] } else { 1 };
        let penalty = device.penalty(*dtype);
        let conversions = if dtype.size() == 2 { tile.lanes } else { 0 };
        let worked = if tile.rolls { inputs[0].min(self.source.size[0]) * tile.size[1] } else { outputs };
        let instructions = worked * geometry.taps() * tile.lanes * penalty / skipped
            + loads * (LOAD_INSTRUCTIONS + conversions)
            + filter_loads * FILTER_LOAD_INSTRUCTIONS
            + outputs * (STORE_INSTRUCTIONS + tile.lanes + conversions)
            + if tile.rolls {
                inputs[0] * TURN_INSTRUCTIONS + (inputs[0] * tile.size[1] - worked) * geometry.window[1] * tile.lanes
            } else {
                0
            }
            + START_INSTRUCTIONS;

        // The 128-byte lines that a warp touches at once, when neighbouring threads are `step` columns apart.
        let lines = |step: usize| match cells.channels_are_inner {
            true => (tile.lanes * dtype.size()).div_ceil(4),
            false => step * dtype.size() / 4 + 32_usize.div_ceil(cells.counts[2]),
        };
        let source_step = (tile.size[1] * self.source.size[1]).div_ceil(self.tiled.size[1]);
        let is_gathered = *pass == Pass::BackwardFilter || cells.channels_are_inner;
        let stores = outputs / if is_gathered { 1 } else { self.tiled.column_lanes(tile.size[1], self.context) };
        // Stores that each fill a part of a sector cost the second-level cache dearly.
        let store_cost = if is_gathered || stores == tile.size[0] { 2 } else { 4 };
        let touched =
            loads * lines(source_step) + store_cost * stores * lines(tile.size[1]) + filter_loads * tile.lanes;

        let threads = cells.len().max(device.units * 2 * THREADS) as f64;
        let [base, growth, least, most] = STRAIGHT_ISSUE;
        let issue = match (tile.rolls, pass) {
            (false, _) => (base + growth * instructions as f64).clamp(least, most),
            (true, Pass::BackwardFilter) => ROLLING_ISSUE[1],
            (true, _) => ROLLING_ISSUE[0],
        };
        let cycles = overlapped(issue * instructions as f64, LINE_SLOTS * touched as f64) / device.lanes as f64;
        let working = threads * cycles / (device.units as f64 * device.clock);
        // Rows that two tiles share come a second time, from the second-level cache.
        let reread = cells.len() * tile.lanes * inputs[0] * source_step * dtype.size();
        let moving = device.memory_seconds((self.source.bytes() + self.tiled.bytes() + reread / CACHE_SPEEDUP) as f64);
        // Few blocks and narrow loads both leave less in flight.
        let narrow = if cells.channels_are_inner { NARROW_LOAD_LOSS / (tile.lanes * dtype.size()) as f64 } else { 0.0 };
        let uneven = if tile.rolls { (device.units * self.resident(tile) * THREADS) as f64 / threads } else { 0.0 };
        overlapped(working * (1.0 + LAST_WAVE_LOSS * uneven.min(1.0)), moving)
            * (1.0 + FEW_BLOCKS_LOSS / self.resident(tile) as f64 + narrow)
    }

    fn kernel(&self, name: &'static str, text: &'static str, tile: Tile) -> KernelLaunch {
        let launch = sliding(name, text, self.problem, self.held(tile))
            .flag("ROLLS", tile.rolls)
            .index("strip_rows", tile.size[0])
            .resident_blocks(self.resident(tile));
        self.source.bind("in", launch)
    }

    fn recipe(&self, tile: Tile) -> Result<Recipe, String> {
        if self.problem.pass == Pass::BackwardFilter { self.filter_gradient(tile) } else { self.image(tile) }
    }

    fn image(&self, tile: Tile) -> Result<Recipe, String> {
        let (mut recipe, cells) = (Recipe::default(), self.cells(tile));
        let mut filter = Images::of(self.problem, slot::W).depthwise(self.context);
        // Neighbouring threads then want neighbouring channels of each tap.
        if cells.channels_are_inner || tile.lanes > 1 {
            let packed = filter.packed(self.real(), recipe.packed(filter.len() * self.real().size()));
            let copy = MapProblem::copy(&filter.desc(1)?, &packed.desc(1)?);
            let bindings = [Binding::plain(map::slot::A, slot::W), Binding::plain(map::slot::OUT, packed.place)];
            recipe.append_to_pack(best(&Problem::Map(copy), self.context)?, &bindings);
            filter = packed;
        }
        let launch = filter.bind("filter", self.kernel("depthwise", DATA, tile)).cells(cells, THREADS);
        let columns = if tile.lanes == 1 { self.tiled.column_lanes(tile.size[1], self.context) } else { 1 };
        recipe.run.push(
            Target::of(self.problem).depthwise(self.context).bind(launch, tile.lanes, columns),
            self.seconds(tile),
        );
        Ok(recipe)
    }

    fn filter_gradient(&self, tile: Tile) -> Result<Recipe, String> {
        let (mut recipe, cells) = (Recipe::default(), self.cells(tile));
        let (vectors, tile_count) = (cells.vectors, cells.len() / cells.vectors);
        let busy_share =
            |&acrosses: &usize| (THREADS / acrosses * vectors * 1000 / vectors.div_ceil(acrosses), acrosses);
        let line = 128 / (tile.lanes * self.problem.dtype.size());
        let widths = if cells.channels_are_inner { vectors.min(line)..=vectors.min(64) } else { 1..=1 };
        let acrosses = widths.max_by_key(busy_share).unwrap_or(1);
        let (alongs, groups) = (THREADS / acrosses, vectors.div_ceil(acrosses));

        // One wave of blocks if that nearly fills the device, and otherwise enough waves that the last matters little.
        let slots = self.context.device.units * self.resident(tile);
        let waves = (1..4).find(|waves| waves * slots % groups * 10 < waves * slots).unwrap_or(4);
        let target = Target::of(self.problem).depthwise(self.context);
        let room = self.context.workspace_limit.unwrap_or(usize::MAX) / (4 * target.images.len() * self.real().size());
        let splits = (waves * slots / groups).min(tile_count.div_ceil(alongs)).min(room).max(1);

        let partials = target.partials(splits, &mut recipe);
        let launch = (self.tiled.bind("dy", self.kernel("depthwise_filter", FILTER, tile)))
            .define("LANES", tile.lanes)
            .flag("CHANNELS_ARE_INNER", cells.channels_are_inner)
            .divisor("groups", groups)
            .divisor("acrosses", acrosses)
            .divisor("inner_threads", if cells.channels_are_inner { acrosses } else { alongs })
            .divisor("cell_rows", cells.counts[1])
            .divisor("cell_columns", cells.counts[2])
            .index("alongs", alongs)
            .index("splits", splits)
            .index("tile_count", tile_count)
            .grid(groups * splits, THREADS);
        recipe.run.push(partials.bind(launch, 1, 1), self.seconds(tile));
        target.sum(&partials, splits, &mut recipe, self.context)?;
        Ok(recipe)
    }
}

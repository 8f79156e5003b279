//! Convolution in groups too narrow for a tiled product, on images in planes, with the sums of a tile in registers.

use super::depthwise::{reach, require_small_window, sliding, tile_unit};
use super::images::{Images, Target};
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::shortlist::{declined, quickest_or_refused};
use crate::gpu::engines::walk::{Cells, dividing};
use crate::gpu::engines::{Bid, Context, best, require};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::Problem;
use crate::op::conv::{ConvProblem, Pass, slot};
use crate::op::map::{self, MapProblem};

const THREADS: usize = 128;
const WIDEST_GROUP: usize = 32;
const MOST_REGISTERS: usize = 216;

/// In the filter gradient, the threads that share a channel, and the most channels in a block.
const ALONGS: usize = 32;
const MOST_ACROSSES: usize = 8;

/// A thread's instructions: to find its tile, for each load, and for each result.
const START_INSTRUCTIONS: usize = 100;
const LOAD_INSTRUCTIONS: usize = 3;
const STORE_INSTRUCTIONS: usize = 5;
/// Issue slots for each instruction, and for each cache line that a warp touches.
const ISSUE_SLOTS: f64 = 1.25;
const LINE_SLOTS: f64 = 4.0;
/// The share of the time that is lost, over the warps that a scheduler has.
const FEW_WARPS_LOSS: f64 = 0.6;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let layer = match Layer::new(problem, context) {
        Ok(layer) => layer,
        Err(reason) => return declined("grouped", reason),
    };
    let tiles = layer.tiles().map(|tile| (layer.seconds(tile), tile));
    quickest_or_refused("grouped", tiles.collect(), |_, tile| {
        let recipe = if problem.pass == Pass::BackwardFilter { layer.filter_gradient(tile) } else { layer.image(tile) };
        (format!("{}x{}x{}", tile.size[0], tile.size[1], tile.lanes), recipe)
    })
}

/// The pixels that one thread takes, and the channels of the tiled images.
#[derive(Clone, Copy)]
struct Tile {
    size: [usize; 2],
    lanes: usize,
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
        let widest = problem.channels.max(problem.filters);
        require!(problem.groups > 1 && (2..=WIDEST_GROUP).contains(&widest), "needs groups of 2 to {WIDEST_GROUP}");
        require_small_window(problem)?;
        let [x, y] = [slot::X, slot::Y].map(|slot| Images::of(problem, slot));
        require!(x.strides.spatial[2] <= 1 && y.strides.spatial[2] <= 1, "needs images whose rows have no gaps");
        let (source, tiled) = if problem.pass == Pass::BackwardData { (y, x) } else { (x, y) };
        Ok(Self { problem, context, source, tiled })
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        // A processor gains nothing from a large tile, and is slow to compile one.
        let (rows, most): (&[usize], _) =
            if self.context.device.is_processor() { (&[2], 2) } else { (&[1, 2, 4, 7], 8) };
        let (unit, most) = (tile_unit(self.problem), dividing(most, [self.tiled.channels]));
        let sizes = rows.iter().flat_map(move |rows| [1, 2, 4].map(|columns| [rows * unit[0], columns * unit[1]]));
        let tiles = sizes.flat_map(move |size| (0..=most.ilog2()).map(move |power| Tile { size, lanes: 1 << power }));
        tiles.filter(|&tile| self.registers(tile) <= MOST_REGISTERS)
    }

    fn registers(&self, Tile { size, lanes }: Tile) -> usize {
        let (pixels, inputs) = (size[0] * size[1], reach(self.problem, size).iter().product::<usize>());
        let values = match self.problem.pass {
            Pass::BackwardFilter => self.problem.geometry.taps() * lanes + inputs + 2 * pixels,
            _ => pixels * lanes + inputs + 2 * lanes,
        };
        values * self.problem.dtype.accumulator().size() / 4 + 28
    }

    fn threads(&self) -> usize {
        if self.problem.pass == Pass::BackwardFilter { ALONGS * self.acrosses() } else { THREADS }
    }

    fn acrosses(&self) -> usize {
        let (channels, most) =
            (self.source.channels, (self.context.device.max_threads / ALONGS).clamp(1, MOST_ACROSSES));
        channels.div_ceil(channels.div_ceil(most))
    }

    fn resident(&self, tile: Tile) -> usize {
        self.context.device.resident(self.threads(), self.registers(tile).next_multiple_of(8)).clamp(1, 6)
    }

    fn cells(&self, Tile { size, lanes }: Tile) -> Cells {
        let Images { count, groups, channels, size: [rows, columns], .. } = self.tiled;
        let counts = [1, rows.div_ceil(size[0]), columns.div_ceil(size[1])];
        Cells { batch: count, vectors: groups * channels / lanes, lanes, counts, channels_are_inner: false }
    }

    /// From the instructions that are issued, the cache lines that they touch, and the memory that is moved.
    fn seconds(&self, tile: Tile) -> f64 {
        let (ConvProblem { dtype, geometry, pass, .. }, device) = (self.problem, self.context.device);
        let (cells, channels, [rows, columns]) = (self.cells(tile), self.source.channels, tile.size);
        let (inputs, [unit_rows, unit_columns]) =
            (reach(self.problem, tile.size).iter().product::<usize>(), tile_unit(self.problem));
        let products = rows * columns * tile.lanes * geometry.taps() / (unit_rows * unit_columns);
        let vectors = rows * tile.lanes * columns / self.tiled.column_lanes(columns, self.context);
        let (others, results) = match pass {
            Pass::BackwardFilter => (vectors, 0),
            _ => (geometry.taps() * tile.lanes.div_ceil(4), vectors),
        };
        let turn = products * device.penalty(*dtype)
            + inputs * (LOAD_INSTRUCTIONS + usize::from(dtype.size() == 2))
            + if results > 0 { others } else { others * LOAD_INSTRUCTIONS + START_INSTRUCTIONS };
        let instructions = channels * turn + results * STORE_INSTRUCTIONS + START_INSTRUCTIONS;
        let lines = |step: usize| (step * dtype.size()) as f64 / 4.0 + (32.0 / cells.counts[2] as f64).min(16.0);
        let step = (columns * self.source.size[1]).div_ceil(self.tiled.size[1]);
        let touched = (channels * inputs) as f64 * lines(step)
            + (channels * others) as f64 * if results > 0 { 2.0 } else { lines(columns) }
            + 2.0 * results as f64 * lines(columns);
        let slots = overlapped(ISSUE_SLOTS * instructions as f64, LINE_SLOTS * touched) / device.lanes as f64;
        let working = cells.len().max(device.units * 2 * THREADS) as f64 * slots / (device.units as f64 * device.clock);
        let moving = device.memory_seconds((self.source.bytes() + self.tiled.bytes()) as f64);
        overlapped(working, moving) * (1.0 + FEW_WARPS_LOSS * 128.0 / (self.resident(tile) * self.threads()) as f64)
    }

    fn kernel(&self, name: &'static str, text: &'static str, tile: Tile) -> KernelLaunch {
        self.source.bind("in", sliding(name, text, self.problem, tile.size)).resident_blocks(self.resident(tile))
    }

    fn image(&self, tile: Tile) -> Result<Recipe, String> {
        let (mut recipe, real) = (Recipe::default(), self.problem.dtype.accumulator());
        let filter = Images::of(self.problem, slot::W);
        let filter = if self.problem.pass == Pass::Forward { filter.transposed() } else { filter };
        let packed = filter.packed(real, recipe.packed(filter.len() * real.size()));
        let copy = MapProblem::copy(&filter.desc(1)?, &packed.desc(1)?);
        let bindings = [Binding::plain(map::slot::A, slot::W), Binding::plain(map::slot::OUT, packed.place)];
        recipe.append_to_pack(best(&Problem::Map(copy), self.context)?, &bindings);

        let launch = packed
            .bind("filter", self.kernel("grouped", include_str!("../../kernels/portable/grouped.cl"), tile))
            .divisor("group_width", self.tiled.channels)
            .cells(self.cells(tile), THREADS);
        let columns = self.tiled.column_lanes(tile.size[1], self.context);
        recipe.run.push(Target::of(self.problem).bind(launch, 1, columns).rarely_blends("out"), self.seconds(tile));
        Ok(recipe)
    }

    fn filter_gradient(&self, tile: Tile) -> Result<Recipe, String> {
        let (mut recipe, cells, target) = (Recipe::default(), self.cells(tile), Target::of(self.problem));
        let (channel_parts, tile_count) = (self.source.channels.div_ceil(self.acrosses()), cells.len() / cells.vectors);
        let (parts, slots) = (channel_parts * cells.vectors, self.context.device.units * self.resident(tile));
        // One wave of blocks if that nearly fills the device, and otherwise enough waves that the last matters little.
        let waves = (1..4).find(|waves| waves * slots % parts * 10 < waves * slots).unwrap_or(4);
        let room = self.context.workspace_limit.unwrap_or(usize::MAX) / (32 * target.images.len());
        let splits = (waves * slots / parts).min(tile_count.div_ceil(ALONGS)).min(room).max(1);

        let partials = target.partials(splits, &mut recipe);
        let launch = (self.tiled)
            .bind("dy", self.kernel("grouped_filter", include_str!("../../kernels/portable/grouped_filter.cl"), tile))
            .define("LANES", tile.lanes)
            .define("ALONGS", ALONGS)
            .define("DY_COLUMNS", self.tiled.column_lanes(tile.size[1], self.context))
            .flag("IS_EVEN", (0..2).all(|axis| self.tiled.size[axis].is_multiple_of(tile.size[axis])))
            .divisor("channel_parts", channel_parts)
            .divisor("filter_parts", self.tiled.channels / tile.lanes)
            .divisor("groups", self.tiled.groups)
            .divisor("cell_rows", cells.counts[1])
            .divisor("cell_columns", cells.counts[2])
            .index("splits", splits)
            .index("tile_count", tile_count)
            .grid(parts * splits, self.threads());
        recipe.run.push(partials.bind(launch, 1, 1), self.seconds(tile));
        target.sum(&partials, splits, &mut recipe, self.context)?;
        Ok(recipe)
    }
}

//! Products with a few rows or a few columns, whose time is that of reading the other matrix once.

use super::output::{Access, Output, vector_width};
use super::schedule::{BlockCost, Schedule, schedule};
use super::{Operand, Product};
use crate::gpu::capabilities::Level;
use crate::gpu::engines::shortlist::quickest;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;

/// The rows that a block keeps sums for. Twice as many are still worth an offer.
const MOST_ROWS: usize = 8;

/// The fewest threads that a tiled kernel has. On a device that allows fewer, this engine takes every product.
const SMALLEST_TILED_BLOCK: usize = 64;

/// What each thread asks for at once, to keep memory busy, and the most loads that it takes for that.
const BYTES_IN_FLIGHT: usize = 128;
const LOADS_IN_FLIGHT: usize = 16;

/// Cycles from asking a busy memory for a vector to having it.
const LOAD_LATENCY: f64 = 1300.0;
/// The most that one unit draws from memory in each cycle.
const UNIT_BYTES_PER_CYCLE: f64 = 34.0;
/// A thread's instructions to address, guard and issue a load, beside the cycles that its bytes take to arrive.
const LOAD_INSTRUCTIONS: usize = 5;
/// A lane's share of a unit's cycles for each shuffle, and for each sum that passes through shared memory.
const MEETING_INSTRUCTIONS: usize = 5;
/// A thread's instructions to find its place and its lines.
const START_INSTRUCTIONS: usize = 120;

struct Shape<'a> {
    product: &'a Product,
    context: Context<'a>,
    thin: Operand,
    wide: Operand,
    rows: usize,
    along_depth: bool,
    /// The most elements in one load of each operand.
    vector: usize,
    thin_vector: usize,
}

#[derive(Clone, Copy)]
struct Tiling {
    on_tensor_cores: bool,
    threads: usize,
    /// Threads side by side over the wide operand's lines, and the vectors of lines that each takes.
    across: usize,
    lines: usize,
    vector: usize,
    thin_vector: usize,
}

pub(super) fn bids(product: &Product, context: Context<'_>) -> Vec<Bid> {
    let shape = Shape::new(product, context);
    if shape.thin.size > 2 * MOST_ROWS && context.device.max_threads >= SMALLEST_TILED_BLOCK {
        return Vec::new();
    }
    let bids = |name: &str, tilings: Vec<Tiling>| {
        let scheduled = tilings.into_iter().map(|tiling| (tiling, shape.schedule(tiling)));
        quickest(name, Ok(scheduled.map(|it| (it.1.seconds, it)).collect()), |_, (tiling, schedule)| {
            let mut recipe = Recipe::default();
            product.output.produce(&mut recipe, &schedule, |output| shape.launch(tiling, &schedule, output));
            (format!("{}x{}l{}t{}", shape.rows, shape.tile(tiling), tiling.lines, tiling.threads), recipe)
        })
    };
    let mut all = bids("few-rows", shape.plain_tilings());
    all.extend(shape.tensor_core_tilings().into_iter().flat_map(|tilings| bids("few-rows-mma", tilings)));
    all
}

impl<'a> Shape<'a> {
    fn new(product: &'a Product, context: Context<'a>) -> Self {
        let (Product { left, right, .. }, depth) = (*product, product.depth);
        let (thin, wide) = if right.size < left.size { (right, left) } else { (left, right) };
        let along_depth = wide.size == 1 || depth > 1 && wide.depth_step <= wide.step;
        let widest = if context.aligned { 16 / product.dtype.size() } else { 1 };
        let width = |size: usize, step: usize, others: [usize; 2]| {
            vector_width(widest, &[(size, step as isize)], others.map(|stride| stride as isize))
        };
        let [thin_vector, deep] = [thin, wide].map(|it| width(depth, it.depth_step, [it.step, it.batch]));
        let vector = if along_depth { deep } else { width(wide.size, wide.step, [wide.depth_step, wide.batch]) };
        let rows = thin.size.next_power_of_two().min(MOST_ROWS);
        Self { product, context, thin, wide, rows, along_depth, vector, thin_vector }
    }

    fn plain_tilings(&self) -> Vec<Tiling> {
        let (device, vector) = (self.context.device, self.vector);
        let tiling = |threads: usize, across: usize, lines: usize| {
            let tiling = Tiling { on_tensor_cores: false, threads, across, lines, vector, thin_vector: 1 };
            Tiling {
                thin_vector: self.thin_vector.min(if self.along_depth { vector } else { self.rounds(tiling) }),
                ..tiling
            }
        };
        // On a processor a new tile costs more to compile than it ever saves.
        if device.is_processor() {
            return vec![tiling(device.threads(32), device.threads(8), 1)];
        }
        let mut blocks = [128, 256, 512].map(|threads| device.threads(threads)).to_vec();
        blocks.dedup();
        // Across whole vectors of lines, more threads do what more lines would.
        let most_lines = if self.along_depth { 8 } else { 16 / (vector * self.product.dtype.size()) };
        let shapes =
            blocks.into_iter().flat_map(|threads| (0..=threads.ilog2()).map(move |power| (threads, 1 << power)));
        let tilings = shapes
            .flat_map(|(threads, across)| (0..=most_lines.ilog2()).map(move |it| tiling(threads, across, 1 << it)));
        tilings.filter(|&it| self.rows_at_once(it) > 0 && self.resident(it) > 0 && self.registers(it) <= 255).collect()
    }

    fn tensor_core_tilings(&self) -> Option<Vec<Tiling>> {
        let run = if self.along_depth { 8 } else { 4 };
        let suits = self.context.device.level >= Level::Sm80 && self.product.dtype.size() == 2 && self.rows > 1;
        let shapes = if self.along_depth { [(2, 8), (4, 8)] } else { [(1, 4), (1, 8)] };
        let shapes = shapes.into_iter().filter(|&(_, vector)| vector <= self.vector);
        let tilings = shapes.flat_map(|(lines, vector)| {
            [128, 256, 512].map(|threads| Tiling {
                on_tensor_cores: true,
                threads,
                across: 8,
                lines,
                vector,
                thin_vector: run,
            })
        });
        (suits && self.vector.min(self.thin_vector) >= run).then(|| tilings.collect())
    }

    /// What a vector spans along the depth, and across the lines.
    fn spans(&self, tiling: Tiling) -> [usize; 2] {
        if self.along_depth { [tiling.vector, 1] } else { [1, tiling.vector] }
    }

    /// The lines that a block takes.
    fn tile(&self, tiling: Tiling) -> usize {
        tiling.across * tiling.lines * self.spans(tiling)[1]
    }

    /// Along the thin and the wide operand.
    fn tiles(&self, tiling: Tiling) -> [usize; 2] {
        [self.thin.size.div_ceil(self.rows), self.wide.size.div_ceil(self.tile(tiling))]
    }

    /// The vectors along the depth that a thread asks for at once.
    fn rounds(&self, tiling: Tiling) -> usize {
        (BYTES_IN_FLIGHT / (tiling.vector * self.product.dtype.size())).min(LOADS_IN_FLIGHT) / tiling.lines
    }

    /// The depth that a thread takes in each step, and that a block does.
    fn step_depths(&self, tiling: Tiling) -> [usize; 2] {
        let own = self.rounds(tiling) * self.spans(tiling)[0];
        [own, own * tiling.threads / tiling.across]
    }

    /// The rows that a thread loads, and the sums that it keeps.
    fn own(&self, tiling: Tiling) -> [usize; 2] {
        let lines = self.tile(tiling) / tiling.across;
        if tiling.on_tensor_cores { [1, 2 * lines] } else { [self.rows, self.rows * lines] }
    }

    fn registers(&self, tiling: Tiling) -> usize {
        let [rows, sums] = self.own(tiling);
        let reals =
            sums + rows * (1 + tiling.thin_vector.max(self.spans(tiling)[0]) / 2) + tiling.vector * tiling.lines;
        reals * self.product.dtype.accumulator().size() / 4 + BYTES_IN_FLIGHT / 4 + 24
    }

    fn resident(&self, tiling: Tiling) -> usize {
        self.context.device.resident(tiling.threads, self.registers(tiling).next_multiple_of(8))
    }

    /// The threads of a warp whose sums meet in registers.
    fn in_warp(&self, tiling: Tiling) -> usize {
        match self.along_depth && !tiling.on_tensor_cores {
            _ if self.context.device.level == Level::OpenCl => 1,
            true => (tiling.threads / tiling.across).min(32),
            false => (32 / tiling.across).max(1),
        }
    }

    /// The rows whose sums fit in shared memory together, which may be none.
    fn rows_at_once(&self, tiling: Tiling) -> usize {
        let shares = tiling.threads / tiling.across / self.in_warp(tiling);
        let row_bytes = shares * self.tile(tiling) * self.product.dtype.accumulator().size();
        (self.context.device.static_shared / row_bytes).checked_ilog2().map_or(0, |power| self.rows.min(1 << power))
    }

    fn block_cost(&self, tiling: Tiling) -> BlockCost {
        let (dtype, device) = (self.product.dtype, self.context.device);
        let ([depth, _], [rows, sums]) = (self.step_depths(tiling), self.own(tiling));
        let (wide, thin) = (depth * self.tile(tiling) / tiling.across, depth * rows);
        let loads =
            (wide / tiling.vector + thin / tiling.thin_vector) * LOAD_INSTRUCTIONS + (wide + thin) * dtype.size();
        let conversions = if dtype.size() == 2 { wide + thin } else { 0 };
        let (arithmetic, shuffles) = match tiling.on_tensor_cores {
            true => (wide, 0),
            false => (conversions + wide * rows * device.penalty(dtype), self.in_warp(tiling).ilog2() as usize),
        };
        let cycles = |instructions: usize| (tiling.threads * instructions) as f64 / device.lanes as f64;
        let (step, ends) =
            (cycles(loads + arithmetic), START_INSTRUCTIONS + sums * (shuffles + 1) * MEETING_INSTRUCTIONS);
        BlockCost { step, step_latency: LOAD_LATENCY + step / 2.0, ends: cycles(ends), resident: self.resident(tiling) }
    }

    fn schedule(&self, tiling: Tiling) -> Schedule {
        let (Product { dtype, depth, output, .. }, device) = (self.product, self.context.device);
        let (tiles, step_depth) =
            (self.tiles(tiling).iter().product::<usize>() * output.groups, self.step_depths(tiling)[1]);
        let side_by_side = if self.along_depth { tiling.threads / tiling.across } else { tiling.across };
        let bytes =
            self.product.bytes(&self.thin) + self.product.bytes_in_runs(&self.wide, side_by_side * tiling.vector);
        let found = schedule(tiles, depth.div_ceil(step_depth), self.block_cost(tiling), bytes, output, self.context);

        let blocks = (tiles * found.splits).div_ceil(device.units);
        let block_bytes = self.tile(tiling) * (found.split_steps * step_depth).min(*depth) * dtype.size();
        let drawing = (blocks * block_bytes) as f64 / (UNIT_BYTES_PER_CYCLE * device.clock);
        Schedule { seconds: found.seconds + (drawing - device.memory_seconds(bytes)).max(0.0), ..found }
    }

    fn launch(&self, tiling: Tiling, schedule: &Schedule, output: &Output) -> KernelLaunch {
        let (dtype, tiles, rounds) = (self.product.dtype, self.tiles(tiling), self.rounds(tiling));
        let launch = match tiling.on_tensor_cores {
            true => {
                KernelLaunch::new("few_rows_mma", include_str!("../../kernels/sm80/few_rows.cu"), dtype.accumulator())
                    .define("MMA_FORM", super::mma::form(dtype))
                    .define("ROUNDS", rounds * self.spans(tiling)[0] / tiling.thin_vector)
            }
            false => {
                KernelLaunch::new("few_rows", include_str!("../../kernels/portable/few_rows.cl"), dtype.accumulator())
                    .define("ROUNDS", rounds)
                    .define("ROWS_AT_ONCE", self.rows_at_once(tiling))
                    .define("ACROSS", tiling.across)
                    .define("LINES", tiling.lines)
            }
        };
        let launch = [("thin", self.thin), ("wide", self.wide)].into_iter().fold(launch, |launch, (name, operand)| {
            launch
                .input(name, dtype, operand.slot)
                .index(format!("{name}_size"), operand.size)
                .index(format!("{name}_step"), operand.step)
                .index(format!("{name}_batch"), operand.batch)
                .index_or_one(format!("{name}_depth_step"), operand.depth_step)
        });
        output
            .bind(launch.header(include_str!("../../kernels/edges.h")), Access { along_rows: false, vector: 1 })
            .header(include_str!("../../kernels/few_rows.h"))
            .flag("SWAPPED", self.thin.slot == self.product.right.slot)
            .flag("ALONG_DEPTH", self.along_depth)
            .define("ROWS", self.rows)
            .define("TILE", self.tile(tiling))
            .define("VECTOR", tiling.vector)
            .define("THIN_VECTOR", tiling.thin_vector)
            .index("depth", self.product.depth)
            .index("split_depth", schedule.split_steps * self.step_depths(tiling)[1])
            .divisor("splits", schedule.splits)
            .divisor("thin_tiles", tiles[0])
            .divisor("wide_tiles", tiles[1])
            // Left to itself, the compiler saves registers by having one load on its way at a time.
            .resident_blocks(self.resident(tiling).min(512 / tiling.threads))
            // Blocks that start early go wherever there is room, and so crowd some units while others have none.
            .starts_late()
            .grid(tiles[0] * tiles[1] * output.groups * schedule.splits, tiling.threads)
    }
}

//! The data gradient of a stem, whose channels are too few to fill a vector.
//!
//! The columns of the product are all taps of all channels, so each pixel of the target gives a whole window of the
//! source, and the windows are then added up.

use std::array::from_fn;

use super::correlation::{Correlation, Slide};
use super::patch::{Layout, Margins, Patch};
use super::sums::Sums;
use super::transfer::read;
use super::{Costs, Setting, Stage};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Part, Scratch, offsets, row_major, unravel};
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::gemm::Product;
use crate::cpu::simd::{Real, Vector, dispatch, vectorized};
use crate::cpu::threads::parallel_for;
use crate::op::nest::Axis;

/// The most pixels of the target in one product.
const ROWS: usize = 96;

/// The most that the padding around a block may come to.
const MAX_MARGIN: usize = 256;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up a piece's load and its product.
const PIECE: f64 = 2.0 * cost::CALL;
/// Adding one vector of a window to the sums.
const ADDITION: usize = 4;
/// Clearing and storing one element of the sums, in a core's cache.
const NEAR_SUM: f64 = 1.0;
/// The same, where the sums take more than [`NEAR_BYTES`].
const FAR_SUM: f64 = 2.0;
/// The most bytes of sums that stay in a core's cache.
const NEAR_BYTES: usize = 2 * cost::BUFFER_BYTES;
/// Packing one element of the filter.
const PACKED_ELEMENT: f64 = 3.0;

struct Tiling {
    forward: Correlation,
    registers: Registers,
    /// Of the source.
    blocks: Blocks,
    /// The most pixels of the target whose windows meet a block.
    met: [usize; 4],
    /// The sums of a block, with room for those windows all round it.
    strides: [usize; 4],
    sums_len: usize,
    /// A piece of one row of the target.
    patch: Patch,
    rows: usize,
    /// The columns of the product, filled up to whole vectors.
    columns: usize,
    scratch: Scratch,
    parts: [Part; 3],
}

impl Tiling {
    fn new(forward: &Correlation, registers: Registers, pixels: usize) -> Self {
        let Correlation { channels, filters, slides, target, .. } = *forward;
        let blocks = Blocks::at_most(slides.map(|slide| slide.source), pixels);
        let size = blocks.full().size;
        let met: [_; 4] =
            from_fn(|axis| (size[axis] + margin(&slides[axis])).div_ceil(slides[axis].step).min(slides[axis].target));
        let extent: [_; 4] = from_fn(|axis| size[axis] + 2 * margin(&slides[axis]));
        let strides = row_major(extent, channels);
        let rows = met[3].div_ceil(met[3].div_ceil(ROWS));
        let layout = match target.channel {
            1 if forward.is_wide() => Layout::InPlace,
            1 => Layout::Pixels,
            _ => Layout::Planes,
        };
        let patch = Patch::new(forward.target_image(), layout, [1, 1, 1, rows], filters, registers);
        let (sums_len, columns) =
            (strides[0] * extent[0], (forward.taps() * channels).next_multiple_of(registers.lanes));
        let mut scratch = Scratch::default();
        let lens = [patch.len, rows * columns + registers.lanes, sums_len + registers.lanes];
        let parts = lens.map(|len| scratch.reserve(len * registers.lane_bytes));
        Self { forward: *forward, registers, blocks, met, strides, sums_len, patch, rows, columns, scratch, parts }
    }

    fn grid(&self) -> [usize; 2] {
        [self.forward.groups, self.blocks.count()]
    }

    fn tasks(&self) -> usize {
        self.grid().iter().product()
    }

    /// The columns that are neighbours in the sums too.
    fn run(&self) -> usize {
        let Slide { taps, dilation, .. } = self.forward.slides[3];
        self.forward.channels * if dilation == 1 { taps } else { 1 }
    }
}

/// How far a window reaches beyond any one of its positions.
fn margin(slide: &Slide) -> usize {
    slide.reach(1) - 1
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        let Self { forward, registers, rows, columns, .. } = *self;
        let products = self.met[..3].iter().product::<usize>() * self.met[3].div_ceil(rows);
        let additions = forward.taps() * forward.channels / self.run() * self.run().div_ceil(registers.lanes);
        let product = registers.product_cost(rows, forward.filters, columns, registers.panel_width(columns));
        let each = PIECE + self.patch.cost + product + (ADDITION * rows * additions) as f64;
        let is_large = self.sums_len * registers.lane_bytes > NEAR_BYTES;
        let block = self.sums_len as f64 * if is_large { FAR_SUM } else { NEAR_SUM };
        cost::elapsed(self.tasks(), self.tasks() as f64 * (products as f64 * each + block))
    }

    fn bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }
}

/// Takes layers with few channels whose filter stays in the cache.
pub(super) fn plan(setting: &Setting, forward: &Correlation) -> Option<Box<dyn Stage>> {
    let (Correlation { channels, filters, slides, .. }, registers) = (*forward, setting.registers);
    let buffer = cost::BUFFER_BYTES / registers.lane_bytes;
    let window = slides.iter().fold(channels, |len, slide| len.saturating_mul(slide.reach(1)));
    let is_small = forward.taps() * channels <= 2 * buffer / filters && window <= buffer / 8;
    if channels >= 2 * registers.lanes
        || forward.groups > 1
        || forward.taps() == 1
        || !is_small
        || slides.iter().any(|slide| margin(slide) > MAX_MARGIN)
    {
        return None;
    }
    let pixels = slides.iter().map(|slide| slide.source).product::<usize>().min(4 * buffer / channels);
    let tiling =
        Tiling::best(cost::halvings(pixels).map(|pixels| Tiling::new(forward, registers, pixels)), setting.limit)?;
    let mut window = forward.window();
    window[3] /= tiling.run() / channels;
    let (pack, run_task) = dispatch!(setting.isa, forward.dtype, V => (
        Scatter::pack_group::<V> as unsafe fn(&Scatter, &Call, usize),
        Scatter::run_task::<V> as unsafe fn(&Scatter, &Call, usize, Address),
    ));
    Some(Box::new(Scatter {
        pixels: tiling.patch.outputs([1, 1, 1, tiling.rows]),
        depth: offsets([filters], [tiling.patch.channel]),
        windows: offsets([tiling.rows], [tiling.columns]),
        runs: offsets(window, from_fn(|axis| slides[axis].dilation * tiling.strides[axis])),
        tiling,
        pack,
        run_task,
    }))
}

struct Scatter {
    tiling: Tiling,
    pixels: Vec<usize>,
    depth: Vec<usize>,
    windows: Vec<usize>,
    /// Where each run of a window's columns lies in the sums.
    runs: Vec<usize>,
    pack: unsafe fn(&Self, &Call, usize),
    run_task: unsafe fn(&Self, &Call, usize, Address),
}

impl Stage for Scatter {
    fn costs(&self) -> Costs {
        let Tiling { forward, registers, columns, .. } = self.tiling;
        let len = forward.groups * forward.filters * columns;
        Costs {
            run: self.tiling.cost(),
            pack: cost::elapsed(forward.groups, PACKED_ELEMENT * len as f64),
            workspace: self.tiling.bytes(),
            packed: len * registers.lane_bytes,
        }
    }

    unsafe fn pack(&self, call: &Call) {
        // SAFETY: `costs` asked for a matrix for each group, and each task takes one.
        parallel_for(self.tiling.forward.groups, |group, _| unsafe { (self.pack)(self, call, group) });
    }

    unsafe fn run(&self, call: &Call) {
        parallel_for(self.tiling.tasks(), |task, worker| {
            // SAFETY: the tasks cut up the source, and `Tiling::bytes` counts scratch memory for each worker.
            unsafe { (self.run_task)(self, call, task, self.tiling.scratch.of(worker, call.workspace)) }
        });
    }
}

impl Scatter {
    fn matrix<T>(&self, call: &Call, group: usize) -> *mut T {
        call.packed.pointer::<T>().wrapping_add(group * self.tiling.forward.filters * self.tiling.columns)
    }

    /// # Safety
    /// The filter is valid in `call`, and the packed [`matrix`](Self::matrix) of `group` is this thread's alone.
    unsafe fn pack_group<V: Vector>(&self, call: &Call, group: usize) {
        let Tiling { forward, columns, .. } = &self.tiling;
        let (Correlation { dtype, channels, filters, filter, .. }, to) =
            (*forward, self.matrix::<V::Real>(call, group));
        let mut axes = [Axis { size: 1, strides: [0; 2] }; 6];
        axes[0] = Axis { size: channels, strides: [1, filter.channel] };
        axes[1] = Axis { size: filters, strides: [*columns, filter.axes[0]] };
        // SAFETY: the matrix has `filters` rows of `columns`, which is at least the channels of all taps.
        unsafe {
            to.write_bytes(0, filters * columns);
            for tap in 0..forward.taps() {
                let from = filter.index(group, 0, forward.entry(unravel(tap, forward.window())));
                read::<V>(dtype, filter.address(call, dtype, from), to.add(tap * channels), axes, false);
            }
        }
    }

    /// # Safety
    /// The operands and the packed filter are as for [`Stage::run`]. The block of `task` and `scratch`, one worker's
    /// memory, are this thread's alone.
    unsafe fn run_task<V: Vector>(&self, call: &Call, task: usize, scratch: Address) {
        let Tiling { forward, registers, strides, patch, rows, columns, .. } = &self.tiling;
        let ([group, block], slides) = (unravel(task, self.tiling.grid()), forward.slides);
        let (block, of) =
            (self.tiling.blocks.get(block), |len| Channels { groups: group..group + 1, channels: 0..len });
        let met = Block::of(from_fn(|axis| slides[axis].reaching(block.start[axis], block.size[axis])));
        let [staged, windows, sums] = self.tiling.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        let in_sums = |position: [isize; 4]| {
            let along = |axis: usize| position[axis] + margin(&slides[axis]) as isize - block.start[axis] as isize;
            sums.wrapping_add((0..4).map(|axis| along(axis) as usize * strides[axis]).sum())
        };
        let end = met.start[3] + met.size[3];
        let piece = |[image, plane, row]: [usize; 3], first: usize| Block {
            start: [image, plane, row, first],
            size: [1, 1, 1, (end - first).min(*rows)],
        };
        let pieces = met.rows().flat_map(|row| (met.start[3]..end).step_by(*rows).map(move |first| piece(row, first)));
        let (mut pieces, panel_width) = (pieces.peekable(), registers.panel_width(*columns));
        // SAFETY: a piece has at most `rows` pixels, which the patch and the windows are sized for. Its windows all
        // meet the block, so they lie within the margins of the sums. Both parts have a vector to spare.
        unsafe {
            sums.write_bytes(0, self.tiling.sums_len + V::LANES);
            while let Some(piece) = pieces.next() {
                let ahead = |next| forward.target.ahead(call, forward.dtype, next, &of(forward.filters));
                Product {
                    a: patch.load::<V>(call, &piece, &of(forward.filters), staged, &mut Margins::default()),
                    a_rows: &self.pixels[..piece.len()],
                    a_depth: &self.depth,
                    lanewise: false,
                    b: self.matrix(call, group),
                    b_pitch: *columns,
                    panel_width,
                    panel_pitch: panel_width,
                    c: windows,
                    c_rows: &self.windows[..piece.len()],
                    columns: *columns,
                    alpha: Real::ONE,
                    beta: Real::ZERO,
                    ahead: pieces.peek().map_or(Ahead::NOTHING, ahead),
                }
                .run::<V>();
                let corner = in_sums(from_fn(|axis| slides[axis].position(piece.start[axis], 0)));
                self.add_windows::<V>(windows, piece.len(), corner);
            }
            let sums = Sums {
                start: in_sums(block.start.map(|at| at as isize)).cast_const(),
                pixels: *strides,
                channel: 1,
                group: 1,
            };
            let backward = Correlation { target: forward.source, ..*forward };
            backward.finish::<V>(call, &block, &of(forward.channels), &sums, backward.blend(call));
        }
    }

    /// Adds `count` windows to the sums, the first at `corner`.
    ///
    /// # Safety
    /// `windows` has `count` rows of `columns`, and each window lies within this thread's sums. Both are initialised,
    /// and so is one vector past the end of each.
    unsafe fn add_windows<V: Vector>(&self, windows: *const V::Real, count: usize, corner: *mut V::Real) {
        let Tiling { forward, columns, .. } = self.tiling;
        let (run, step) = (self.tiling.run(), forward.slides[3].step.saturating_mul(forward.channels));
        // A load that partly overlaps a recent store waits for it, so each sweep takes windows a vector apart.
        let apart = V::LANES.div_ceil(step).min(count);
        vectorized!(V, {
            for first in 0..apart {
                for lane in (0..run).step_by(V::LANES) {
                    let lanes = V::first(V::LANES.min(run - lane));
                    for (index, &offset) in self.runs.iter().enumerate() {
                        for window in (first..count).step_by(apart) {
                            // SAFETY: the first lane lies in the window, so each vector ends within the spare one at
                            // the latest.
                            unsafe {
                                let part = V::load(windows.add(window * columns + index * run + lane));
                                let to = corner.add(offset + window * step + lane);
                                (V::load(to) + V::select(lanes, part, V::zero())).store(to);
                            }
                        }
                    }
                }
            }
        })
    }
}

//! Pooling, with lanes across channels.
//!
//! The written tensor is cut into tiles that fit the cache. An operand that is not channels-last in the type of the
//! arithmetic is copied, a tile at a time, to scratch that is; for NCHW that is a transposition in registers.

pub(super) mod halving;
pub(super) mod indexed;
pub(super) mod separable;
mod stage;
pub(super) mod whole;
mod windows;

use std::array::from_fn;
use std::ops::Range;

use stage::{Operand, Plane};
use windows::Work;

use super::ahead::Ahead;
use super::simd::{Isa, Vector, dispatch};
use super::{proposal, split, threads};
use crate::DType;
use crate::backend::{Call, Proposal};
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::window::{Geometry, ImageStrides};

/// What the large tensor's part of a tile should fit in.
const TILE_BYTES: usize = 128 << 10;

/// The most vectors of channels in a tile.
const COLUMNS: usize = 32;

// Terms of the cost model, in seconds on one core: time a 9x9 window at stride 1, with 1 channel and with 64.
/// One tap of a vector of channels, read for a sum and for a maximum, and written.
const SUM_SECONDS: f64 = 3e-10;
const SEARCH_SECONDS: f64 = 6e-10;
const WRITE_SECONDS: f64 = 6e-10;
/// How much longer a vector takes that the channels do not fill, since it goes alone and masked.
const PARTIAL_FACTOR: f64 = 5.0;

// The parts that operands play.
/// The large tensor that windows are read from.
const SOURCE: usize = 0;
const SMALL: usize = 1;
const INDICES: usize = 2;
/// The large tensor that windows are written to.
const TARGET: usize = 3;

/// A box of pixels.
type Block = [Range<usize>; 3];

/// The type to compute in, which must also hold a position in the image where those are needed.
fn working_type(problem: &PoolProblem) -> DType {
    let has_positions = matches!(problem.kind, PoolKind::Max { .. }) && problem.direction != Direction::Forward;
    if has_positions && problem.geometry.input_pixels() > 1 << 24 { DType::F64 } else { problem.dtype }
}

pub(super) fn propose(isa: Isa, problem: &PoolProblem) -> Proposal {
    dispatch!(isa, working_type(problem), V => {
        let tiling = Tiling::new::<V>(problem);
        let (tiles, elements) = (tiling.tiles(), problem.batch * problem.channels * problem.geometry.input_pixels());
        let bytes = tiling.scratch.iter().sum::<usize>();
        let seconds = split::seconds(elements).max(split::shared(tiling.tap_seconds::<V>()));
        proposal(seconds, tiles.min(threads::count()) * bytes, move |call| {
            split::for_items(tiles, elements.div_ceil(tiles), &|tiles, worker| {
                // SAFETY: the call matches the problem, tiles write different elements, and scratch is the worker's.
                tiles.for_each(|tile| unsafe { tiling.run::<V>(call, tile, worker * bytes) });
            });
        })
    })
}

/// Where a later tap takes the place of the greatest so far. Of equals the first stays.
#[inline(always)]
fn beats<V: Vector>(new: V, best: V, propagate_nan: bool) -> V::Mask {
    !new.le(best) & !if propagate_nan { best.is_nan() } else { new.is_nan() }
}

/// The gradient of an average at stride 1 whose windows all have one divisor is itself such an average, which stores
/// each result once.
fn gathering(problem: &PoolProblem) -> Option<Geometry> {
    let (PoolKind::Average { count_padding }, Direction::Backward) = (problem.kind, problem.direction) else {
        return None;
    };
    let Geometry { input, output, window, stride, pad, .. } = problem.geometry;
    let is_uniform = |axis: usize| stride[axis] == 1 && output[axis] + window[axis] == input[axis] + 2 * pad[axis] + 1;
    let overlaps = output != [1; 3];
    let pad = from_fn(|axis| (window[axis] - 1).saturating_sub(pad[axis]));
    (count_padding && overlaps && (0..3).all(is_uniform)).then_some(Geometry {
        input: output,
        output: input,
        pad,
        ..problem.geometry
    })
}

struct Tiling {
    geometry: Geometry,
    kind: PoolKind,
    direction: Direction,
    operands: [Option<Operand>; 4],
    batch: usize,
    channels: usize,
    /// The channels of a whole tile.
    width: usize,
    /// The sides of a whole tile, in pixels of the written tensor.
    sides: [usize; 3],
    /// The bytes that each operand's part of a tile may take.
    scratch: [usize; 4],
}

impl Tiling {
    fn new<V: Vector>(problem: &PoolProblem) -> Self {
        let PoolProblem { kind, mut direction, dtype, mut batch, mut channels, mut geometry, x, y, guide } = *problem;
        let operand =
            |slot, dtype, strides, pixels| Some(Operand { slot, dtype, strides, len: batch * channels * pixels });
        let (mut large, mut small) =
            (operand(slot::X, dtype, x, geometry.input_pixels()), operand(slot::Y, dtype, y, geometry.output_pixels()));
        if let Some(reversed) = gathering(problem) {
            (geometry, direction, large, small) = (reversed, Direction::Forward, small, large);
        }
        let guide = |dtype| operand(slot::GUIDE, dtype, guide?, 0);
        let mut operands = match direction {
            Direction::Forward | Direction::ForwardWithIndices | Direction::Select => {
                [large, small, guide(DType::I32), None]
            }
            Direction::Backward => [guide(dtype).filter(|_| matches!(kind, PoolKind::Max { .. })), small, None, large],
            Direction::Unpool => [None, small, guide(DType::I32), large],
        };
        // Where images follow each other as channels do, lanes may run on through the batch.
        let continues = |ImageStrides { batch, channel, .. }| channels == 1 || batch == channels * channel;
        if operands.iter().flatten().all(|operand| continues(operand.strides)) {
            for Operand { strides, .. } in operands.iter_mut().flatten().filter(|_| channels == 1) {
                strides.channel = strides.batch;
            }
            (batch, channels) = (1, batch * channels);
        }
        for axis in (0..3).filter(|&axis| geometry.output[axis] == 1) {
            geometry.stride[axis] = geometry.window[axis];
        }
        let mut tiling =
            Self { geometry, kind, direction, operands, batch, channels, width: 0, sides: [0; 3], scratch: [0; 4] };
        tiling.choose_tile::<V>();
        tiling
    }

    fn is_backward(&self) -> bool {
        self.operands[TARGET].is_some()
    }

    fn written(&self) -> [usize; 3] {
        if self.is_backward() { self.geometry.input } else { self.geometry.output }
    }

    /// The time of the arithmetic on one core. Memory's hides it while windows are small.
    fn tap_seconds<V: Vector>(&self) -> f64 {
        let (Geometry { input, window, .. }, (whole, rest)) =
            (self.geometry, (self.channels / V::LANES, self.channels % V::LANES));
        let tap = match (self.kind, self.direction) {
            (PoolKind::Average { .. }, Direction::Forward) => SUM_SECONDS,
            (PoolKind::Average { .. }, _) | (_, Direction::Unpool) => WRITE_SECONDS,
            (_, Direction::Backward) => SEARCH_SECONDS + WRITE_SECONDS,
            _ => SEARCH_SECONDS,
        };
        let taps: f64 = (0..3).map(|axis| window[axis].min(input[axis]) as f64).product();
        let vectors = whole as f64 + if rest > 0 { PARTIAL_FACTOR } else { 0.0 };
        (self.batch * self.geometry.output_pixels()) as f64 * taps * vectors * tap
    }

    /// The most pixels of a tile that each operand has.
    fn pixels(&self) -> [usize; 4] {
        let Geometry { input, output, window, stride, .. } = self.geometry;
        let windows: [usize; 3] = from_fn(|axis| match self.is_backward() {
            true => (self.sides[axis] + window[axis] - 1).div_ceil(stride[axis]).min(output[axis]),
            false => self.sides[axis],
        });
        let read = (0..3).map(|axis| ((windows[axis] - 1) * stride[axis] + window[axis]).min(input[axis])).product();
        [read, windows.iter().product(), windows.iter().product(), self.sides.iter().product()]
    }

    fn choose_tile<V: Vector>(&mut self) {
        let (size, large) = (size_of::<V::Real>(), if self.is_backward() { TARGET } else { SOURCE });
        let Geometry { window, stride, .. } = self.geometry;
        let elements = self.batch * self.channels * self.geometry.input_pixels();
        let budget = (TILE_BYTES / size).min(elements / split::task_count(elements));
        let is_channels_last = self.operands[large].is_some_and(|operand| operand.strides.channel == 1);
        let small_images = (TILE_BYTES / 8 / size / V::LANES / self.geometry.input_pixels()).clamp(1, COLUMNS);
        let blocks =
            self.channels.div_ceil(V::LANES * if is_channels_last { COLUMNS } else { 1 << small_images.ilog2() });
        (self.width, self.sides) =
            (self.channels.div_ceil(blocks).next_multiple_of(V::LANES).min(self.channels), self.written());
        for axis in 0..3 {
            // Neighbouring tiles share the windows on their border, so tiles stay a few windows thick if those overlap.
            let windows = if stride[axis] < window[axis] { 2 * window[axis].div_ceil(stride[axis]) } else { 1 };
            let unit = if self.is_backward() { stride[axis].min(budget.max(window[axis])) } else { 1 };
            let mut units = self.sides[axis].div_ceil(unit);
            while self.pixels()[large] * self.width > budget && units > windows {
                units = units.div_ceil(2).max(windows);
                self.sides[axis] = self.sides[axis].min(units * unit);
            }
        }
        let widest = if self.tiles() < split::task_count(elements) { budget } else { 4 * TILE_BYTES / size };
        while self.pixels()[large] * self.width > widest && self.width > V::LANES {
            self.width = (self.width / 2).next_multiple_of(V::LANES);
        }
        // An output may come with a blend, and then needs scratch in any layout.
        let written = if self.is_backward() { TARGET } else { SMALL };
        self.scratch = from_fn(|part| match self.operands[part] {
            Some(operand) if part == written || !operand.is_direct::<V>() => {
                (self.pixels()[part] * self.width * size).next_multiple_of(128)
            }
            _ => 0,
        });
    }

    /// The tiles along the batch, the channels and each axis.
    fn counts(&self) -> [usize; 5] {
        let along = |axis: usize| self.written()[axis].div_ceil(self.sides[axis]);
        [self.batch, self.channels.div_ceil(self.width), along(0), along(1), along(2)]
    }

    fn tiles(&self) -> usize {
        self.counts().iter().product()
    }

    /// The image, first channel and channels of a tile, and each operand's block.
    fn locate(&self, mut tile: usize) -> ([usize; 3], [Block; 4]) {
        let Geometry { input, output, window, stride, pad, .. } = self.geometry;
        let mut place = self.counts();
        for count in place.iter_mut().rev() {
            (*count, tile) = (tile % *count, tile / *count);
        }
        let (image, channel) = (place[0], place[1] * self.width);
        let width = self.width.min(self.channels - channel);
        let written: Block = from_fn(|axis| {
            let start = place[axis + 2] * self.sides[axis];
            start..self.written()[axis].min(start + self.sides[axis])
        });
        let windows: Block = from_fn(|axis| match &written[axis] {
            Range { start, end } if self.is_backward() => {
                let first = (start + pad[axis] + 1).saturating_sub(window[axis]).div_ceil(stride[axis]);
                first..(end + pad[axis]).div_ceil(stride[axis]).min(output[axis])
            }
            outputs => outputs.clone(),
        });
        let read: Block = from_fn(|axis| {
            let end = (windows[axis].end * stride[axis] + window[axis]).saturating_sub(stride[axis] + pad[axis]);
            (windows[axis].start * stride[axis]).saturating_sub(pad[axis])..end.min(input[axis])
        });
        ([image, channel, width], [read, windows.clone(), windows, written])
    }

    /// The memory of a tile, but for outputs that bypass the cache.
    fn ahead(&self, call: &Call, tile: usize) -> Ahead {
        let (place, blocks) = self.locate(tile);
        let cached = |part: usize| self.operands[part].filter(|operand| !(self.is_written(part) && operand.streams()));
        let each = (0..4).filter_map(|part| Some(cached(part)?.ahead(call, place, &blocks[part])));
        each.fold(Ahead::NOTHING, Ahead::and)
    }

    fn is_written(&self, part: usize) -> bool {
        [false, !self.is_backward(), self.direction == Direction::ForwardWithIndices, true][part]
    }

    /// # Safety
    /// The call is valid for the problem, and `V` is the type that the tiling was made with. No other thread has
    /// `tile`, or the workspace from `scratch_start` that its scratch takes.
    unsafe fn run<V: Vector>(&self, call: &Call, tile: usize, scratch_start: usize) {
        let Geometry { input, output, window, stride, pad, .. } = self.geometry;
        let (place @ [.., width], blocks) = self.locate(tile);
        let (windows, written) = (&blocks[SMALL], &blocks[TARGET]);
        let has_windows = windows.iter().all(|range| !range.is_empty());
        let (mut scratch, mut planes) = (call.workspace.plus(scratch_start), [Plane::ABSENT; 4]);
        let mut staged = [None, None, None, None];
        for (part, operand) in self.operands.iter().enumerate() {
            let Some(operand) = operand.filter(|_| has_windows || part == TARGET) else { continue };
            let piece = operand.piece::<V>(call, self.is_written(part), place, &blocks[part], scratch);
            if !self.is_written(part) {
                // SAFETY: the block lies within the operand, and fits its scratch.
                unsafe { piece.copy(false) };
            }
            (planes[part], scratch) = (piece.plane, scratch.plus(self.scratch[part]));
            staged[part] = self.is_written(part).then_some(piece);
        }
        let covers =
            |axis: usize| stride[axis] == window[axis] && output[axis] * stride[axis] >= input[axis] + pad[axis];
        let accumulates = !(0..3).all(covers);
        let Self { geometry, kind, direction, .. } = *self;
        // SAFETY: each plane holds its block.
        unsafe {
            if let Some(target) = staged[TARGET].as_ref().filter(|_| accumulates) {
                target.clear();
            }
            if has_windows {
                let ahead = self.ahead(call, (tile + 1) % self.tiles());
                Work::<V> { geometry, kind, direction, accumulates, planes, width }.run(windows, written, &ahead);
            }
            staged.iter().flatten().for_each(|piece| piece.copy(true));
        }
    }
}

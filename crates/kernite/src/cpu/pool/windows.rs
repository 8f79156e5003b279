//! The arithmetic of pooling, on channels-last planes.

use std::array::from_fn;

use super::stage::{Plane, offset};
use super::{Block, INDICES, SMALL, SOURCE, TARGET, beats};
use crate::cpu::ahead::{Ahead, Fetcher};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::op::pool::{Direction, PoolKind};
use crate::op::window::Geometry;

/// The vectors that go through a window together, to hide latency and share the loops' cost.
const GROUP: usize = 4;

/// Its unsafe methods need each plane that the direction uses to hold `width` channels of every pixel that they touch:
/// the outputs that they are given, those windows' taps in the source, and their written taps in the target. No other
/// thread may use what they write.
#[derive(Clone, Copy)]
pub(super) struct Work<V: Vector> {
    pub geometry: Geometry,
    pub kind: PoolKind,
    pub direction: Direction,
    /// Whether windows add to a cleared target. Otherwise each of its pixels is in exactly one.
    pub accumulates: bool,
    pub planes: [Plane<V::Real>; 4],
    pub width: usize,
}

/// The part of a window that is read, and the part that is written, along one axis.
#[derive(Clone, Copy)]
struct Span {
    read_start: usize,
    read: usize,
    write_start: usize,
    write: usize,
    /// What an average is divided by.
    counted: usize,
}

/// Vectors whose windows have one shape: along the channels of a pixel, or along pixels.
#[derive(Clone, Copy)]
struct Batch<T> {
    at: [*mut T; 4],
    steps: [usize; 4],
    count: usize,
    /// The position in the image where the first one's reading starts, and how it moves.
    position: usize,
    position_step: usize,
}

impl<T> Batch<T> {
    #[inline(always)]
    fn at(&self, part: usize, vector: usize) -> *mut T {
        self.at[part].wrapping_add(vector * self.steps[part])
    }

    #[inline(always)]
    fn skip(&self, vectors: usize) -> Self {
        Self {
            at: from_fn(|part| self.at(part, vectors)),
            position: self.position + vectors * self.position_step,
            ..*self
        }
    }
}

/// What the windows of a batch share.
#[derive(Clone, Copy)]
struct Shape<V> {
    read: [usize; 3],
    write: [usize; 3],
    /// The position of the first written tap, from the first one read.
    write_position: V,
    share: V,
}

impl<V: Vector> Work<V> {
    /// Does the windows of the outputs in `windows`. Of the target, only `written` is touched.
    pub unsafe fn run(&self, windows: &Block, written: &Block, ahead: &Ahead) {
        // SAFETY: `rows` touches the same pixels, of the planes that this direction has.
        unsafe {
            match (self.kind, self.direction) {
                (PoolKind::Average { .. }, Direction::Forward) => self.rows::<false, false>(windows, written, ahead),
                (PoolKind::Average { .. }, _) => self.rows::<false, true>(windows, written, ahead),
                (_, Direction::Backward | Direction::Unpool) => self.rows::<true, true>(windows, written, ahead),
                _ => self.rows::<true, false>(windows, written, ahead),
            }
        }
    }

    #[inline(always)]
    fn span<const BACKWARD: bool>(&self, axis: usize, output: usize, written: &Block) -> Span {
        let Geometry { input, window, stride, pad, .. } = &self.geometry;
        let (padded_start, padded_end) = (output * stride[axis], output * stride[axis] + window[axis]);
        let (start, end) = (padded_start.saturating_sub(pad[axis]), (padded_end - pad[axis]).min(input[axis]));
        let (write_start, write_end) =
            if BACKWARD { (start.max(written[axis].start), end.min(written[axis].end)) } else { (start, end) };
        let counted = match self.kind {
            PoolKind::Average { count_padding: true } => padded_end.min(input[axis] + 2 * pad[axis]) - padded_start,
            _ => end - start,
        };
        Span { read_start: start, read: end - start, write_start, write: write_end - write_start, counted }
    }

    unsafe fn rows<const MAX: bool, const BACKWARD: bool>(self, windows: &Block, written: &Block, ahead: &Ahead) {
        let Geometry { input, window, stride, pad, .. } = self.geometry;
        let positions = [input[1] * input[2], input[2], 1];
        // The outputs of a row before this one have windows that end within what may be touched.
        let limit = if BACKWARD { written[2].end } else { input[2] };
        let whole_end = ((limit + pad[2] + stride[2]).saturating_sub(window[2]) / stride[2]).min(windows[2].end);
        let pixel_steps =
            from_fn(|part| self.planes[part].strides[2] * if part == SOURCE || part == TARGET { stride[2] } else { 1 });
        let vectors = windows.iter().map(|range| range.len()).product::<usize>() * self.width.div_ceil(V::LANES);
        let mut fetcher = ahead.over(vectors / GROUP, 32);
        // SAFETY: `span` clips each window to the image and to `written`, and neighbours that go together end within
        // those.
        vectorized!(V, unsafe {
            for depth in windows[0].clone() {
                for row in windows[1].clone() {
                    let (deep, high) =
                        (self.span::<BACKWARD>(0, depth, written), self.span::<BACKWARD>(1, row, written));
                    let mut column = windows[2].start;
                    while column < windows[2].end {
                        let wide = self.span::<BACKWARD>(2, column, written);
                        let pixels = if wide.write == window[2] { whole_end - column } else { 1 };
                        let read_start = [deep.read_start, high.read_start, wide.read_start];
                        let (write_start, output) =
                            ([deep.write_start, high.write_start, wide.write_start], [depth, row, column]);
                        let corners = [read_start, output, output, write_start];
                        let position = offset(read_start, positions);
                        let shape = Shape {
                            read: [deep.read, high.read, wide.read],
                            write: [deep.write, high.write, wide.write],
                            write_position: V::of((offset(write_start, positions) - position) as f64),
                            share: V::of(if MAX {
                                1.0
                            } else {
                                1.0 / (deep.counted as f64 * high.counted as f64 * wide.counted as f64)
                            }),
                        };
                        let at = from_fn(|part| self.planes[part].at(corners[part]));
                        let along_pixels =
                            Batch { at, steps: pixel_steps, count: V::LANES, position, position_step: stride[2] };
                        self.stretch::<MAX, BACKWARD>(shape, along_pixels, pixels, &mut fetcher);
                        column += pixels;
                    }
                }
            }
        });
    }

    /// Does all channels of `pixels` neighbours, a few at a time so that the order stays near to that of memory.
    #[inline(always)]
    unsafe fn stretch<const MAX: bool, const BACKWARD: bool>(
        &self,
        shape: Shape<V>,
        mut along_pixels: Batch<V::Real>,
        mut pixels: usize,
        fetcher: &mut Fetcher<'_>,
    ) {
        let (grouped, columns) = (self.width / (GROUP * V::LANES) * GROUP, self.width.div_ceil(V::LANES));
        let along_channels = |batch: Batch<V::Real>| Batch { steps: [V::LANES; 4], position_step: 0, ..batch };
        while pixels > 0 {
            // Whole groups go along the channels of each pixel, and the other columns along the pixels.
            let few = pixels.min(GROUP);
            for job in if grouped > 0 { 0 } else { few }..few + columns - grouped {
                let (mut batch, mut left) = match job.checked_sub(few) {
                    None => (along_channels(along_pixels.skip(job)), grouped),
                    Some(rest) => {
                        let (at, count) = (
                            along_channels(along_pixels).skip(grouped + rest).at,
                            self.width - (grouped + rest) * V::LANES,
                        );
                        (Batch { at, count: count.min(V::LANES), ..along_pixels }, few)
                    }
                };
                // SAFETY: the batches are columns of the `width` channels of these pixels, and only the last is cut
                // short.
                unsafe {
                    while left >= GROUP && batch.count == V::LANES {
                        fetcher.step();
                        self.windows::<MAX, BACKWARD, GROUP>(shape, &batch, V::LANES);
                        (batch, left) = (batch.skip(GROUP), left - GROUP);
                    }
                    if left > 0 {
                        fetcher.step();
                    }
                    for vector in 0..left {
                        self.windows::<MAX, BACKWARD, 1>(shape, &batch.skip(vector), batch.count);
                    }
                }
            }
            (along_pixels, pixels) = (along_pixels.skip(few), pixels - few);
        }
    }

    /// Calls `body` with each tap's offset in `part`, and its position counted from `first`.
    #[inline(always)]
    fn taps(&self, part: usize, sides: [usize; 3], first: V, mut body: impl FnMut(usize, V, bool)) {
        let (strides, input) = (self.planes[part].strides, self.geometry.input);
        let mut plane = first;
        for depth in 0..sides[0] {
            let mut line = plane;
            for row in 0..sides[1] {
                let mut position = line;
                for column in 0..sides[2] {
                    body(offset([depth, row, column], strides), position, column + 1 == sides[2]);
                    position = position + V::of(1.0);
                }
                line = line + V::of(input[2] as f64);
            }
            plane = plane + V::of((input[1] * input[2]) as f64);
        }
    }

    #[inline(always)]
    unsafe fn windows<const MAX: bool, const BACKWARD: bool, const N: usize>(
        &self,
        shape: Shape<V>,
        batch: &Batch<V::Real>,
        count: usize,
    ) {
        let zero = V::zero();
        let (mut values, mut winners) = ([zero; N], [zero; N]);
        let origin = |vector: usize| (batch.position + vector * batch.position_step) as i64 as f64;
        // SAFETY: each vector has `count` channels, and its taps are those of `shape`, which was clipped for it.
        unsafe {
            macro_rules! load {
                ($part:expr, $vector:expr, $offset:expr) => {
                    <V::Real as Stored>::load_first::<V>(batch.at($part, $vector).add($offset), count)
                };
            }
            if !MAX && !BACKWARD {
                // Summing each row by itself keeps a large window accurate.
                let mut rows = [zero; N];
                macro_rules! sum {
                    ($sides:expr) => {
                        self.taps(
                            SOURCE,
                            $sides,
                            zero,
                            #[inline(always)]
                            |tap, _, ends_row| {
                                for (vector, row) in rows.iter_mut().enumerate() {
                                    *row = *row + load!(SOURCE, vector, tap);
                                }
                                if ends_row {
                                    for vector in 0..N {
                                        (values[vector], rows[vector]) = (values[vector] + rows[vector], zero);
                                    }
                                }
                            },
                        )
                    };
                }
                // The loops of the usual window cost as much as its sums, unless they are unrolled.
                if N > 1 && matches!(shape.read, [1, 3, 3]) { sum!([1, 3, 3]) } else { sum!(shape.read) }
            } else if MAX && matches!(self.direction, Direction::Unpool | Direction::Select) {
                for (vector, winner) in winners.iter_mut().enumerate() {
                    *winner = load!(INDICES, vector, 0) - V::of(origin(vector));
                }
                if !BACKWARD {
                    self.taps(
                        SOURCE,
                        shape.read,
                        zero,
                        #[inline(always)]
                        |tap, position, _| {
                            for vector in 0..N {
                                values[vector] =
                                    V::select(winners[vector].eq(position), load!(SOURCE, vector, tap), values[vector]);
                            }
                        },
                    );
                }
            } else if MAX {
                for (vector, value) in values.iter_mut().enumerate() {
                    *value = load!(SOURCE, vector, 0);
                }
                macro_rules! search {
                    ($propagate_nan:literal) => {
                        self.taps(
                            SOURCE,
                            shape.read,
                            zero,
                            #[inline(always)]
                            |tap, position, _| {
                                for vector in 0..N {
                                    let new = load!(SOURCE, vector, tap);
                                    let wins = beats(new, values[vector], $propagate_nan);
                                    values[vector] = V::select(wins, new, values[vector]);
                                    winners[vector] = V::select(wins, position, winners[vector]);
                                }
                            },
                        )
                    };
                }
                match self.kind {
                    PoolKind::Max { propagate_nan: true } => search!(true),
                    _ => search!(false),
                }
            }
            if !BACKWARD {
                for vector in 0..N {
                    let value = if MAX { values[vector] } else { values[vector] * shape.share };
                    Stored::store_first(value, batch.at(SMALL, vector), count);
                    if MAX && self.direction == Direction::ForwardWithIndices {
                        Stored::store_first(winners[vector] + V::of(origin(vector)), batch.at(INDICES, vector), count);
                    }
                }
                return;
            }
            for (vector, value) in values.iter_mut().enumerate() {
                *value = if MAX { load!(SMALL, vector, 0) } else { load!(SMALL, vector, 0) * shape.share };
            }
            self.taps(
                TARGET,
                shape.write,
                shape.write_position,
                #[inline(always)]
                |tap, position, _| {
                    for vector in 0..N {
                        let part = if MAX {
                            V::select(winners[vector].eq(position), values[vector], zero)
                        } else {
                            values[vector]
                        };
                        let sum = if self.accumulates { part + load!(TARGET, vector, tap) } else { part };
                        Stored::store_first(sum, batch.at(TARGET, vector).add(tap), count);
                    }
                },
            );
        }
    }
}

//! Softmax and reductions over a few elements each, with a lane for each row.
//!
//! A row is the reduced points of one kept point. Lanes along a short one would be mostly idle, and would spend longer
//! combining than computing. So lanes go along a kept loop, and each takes a *record*: its row, or the few rows that
//! lie within one step of that loop. A block of records is transposed into a [`Panel`], worked on, and transposed back.

pub(super) mod reduce;
pub(super) mod softmax;

use std::array::from_fn;

use super::port::{Port, vectors};
use super::simd::{Vector, vectorized};
use super::split::{self, GATHER_SECONDS, IDLE_VECTOR_SECONDS, stepped};
use crate::TensorDesc;
use crate::op::nest::{Axes, Axis, Nest};

/// The most elements of a record, past which a task's panels would not stay near the first-level cache.
const MOST_POINTS: usize = 128;

/// A block is two vectors of records, so that each half of it is whole vectors however long a record is.
const HALVES: usize = 2;

// Terms of the cost model, in seconds on one core: time a softmax over rows of 2, and of 64, to measure them.
/// Starting the loops of a block.
const BLOCK_SECONDS: f64 = 2e-8;
/// Transposing one vector of packed records.
const SHUFFLE_SECONDS: f64 = 2.5e-9;

/// A vector for each point of a record: those of a block's first half, and then those of its second.
type Panel<V> = [V; HALVES * MOST_POINTS];

/// Loops over `N` tensors, of which the first sets the sizes. One that is smaller has a single point for each row.
struct ShortRows<const N: usize> {
    outer: Nest<N>,
    /// From one record to the next.
    along: Axis<N>,
    records: [Record; N],
    /// The points of a row, which are in row-major order.
    len: usize,
}

/// Where one tensor keeps a record.
struct Record {
    /// Of each point, row by row.
    offsets: Vec<usize>,
    pitch: usize,
    /// Whether records have no gaps within or between them.
    is_packed: bool,
}

impl<const N: usize> ShortRows<N> {
    fn new<V: Vector>(tensors: [&TensorDesc; N], axes: Axes) -> Result<Self, String> {
        let (mut outer, reduced) = (Nest::new(tensors, axes.others()), Nest::row_major(tensors, axes));
        let (len, mut rows) = (reduced.len(), Nest { axes: Vec::new() });
        if len > MOST_POINTS {
            return Err(format!("it takes rows of at most {MOST_POINTS} elements"));
        }
        let mut along = outer.axes.pop().expect("a nest has a loop");
        while along.size < HALVES * V::LANES && along.size * rows.len() * len <= MOST_POINTS {
            let Some(next) = outer.axes.pop() else { break };
            rows.axes.insert(0, std::mem::replace(&mut along, next));
        }
        let records = from_fn(|tensor| {
            let len = if tensors[tensor].len() < tensors[0].len() { 1 } else { len };
            let offset = |point: usize| rows.offsets(point / len)[tensor] + reduced.offsets(point % len)[tensor];
            let (offsets, pitch) = (Vec::from_iter((0..rows.len() * len).map(offset)), along.strides[tensor]);
            let is_packed = pitch > 1 && pitch == offsets.len() && (0..pitch).all(|at| offsets.contains(&at));
            Record { offsets, pitch, is_packed }
        });
        Ok(Self { outer, along, records, len })
    }

    fn blocks<V: Vector>(&self) -> usize {
        self.outer.len() * self.along.size.div_ceil(HALVES * V::LANES)
    }

    /// The cost beyond that of whole vectors in order, when only `tensors` are touched.
    fn overhead<V: Vector>(&self, tensors: &[usize]) -> f64 {
        let access = |&tensor: &usize| {
            let Record { ref offsets, pitch, is_packed } = self.records[tensor];
            let gathered = if pitch > 1 { V::LANES as f64 * GATHER_SECONDS } else { 0.0 };
            (HALVES * offsets.len()) as f64 * if is_packed { SHUFFLE_SECONDS } else { gathered }
        };
        let (blocks, records) = (self.blocks::<V>() as f64, (self.outer.len() * self.along.size) as f64);
        let idle = (blocks * HALVES as f64 - records / V::LANES as f64) * self.records[0].offsets.len() as f64;
        split::shared(blocks * (BLOCK_SECONDS + tensors.iter().map(access).sum::<f64>()) + idle * IDLE_VECTOR_SECONDS)
    }

    /// The step that the port of each tensor needs.
    fn steps(&self) -> [usize; N] {
        self.records.each_ref().map(|record| if record.is_packed { 1 } else { record.pitch })
    }

    /// Calls `body` on each block, in parallel, with `K` panels to use.
    fn for_blocks<V: Vector, const K: usize>(&self, body: impl Fn(&mut Block<'_, V, N>, &mut [Panel<V>; K]) + Sync) {
        let width = HALVES * V::LANES;
        split::for_items(self.blocks::<V>(), width * self.records[0].offsets.len(), &|blocks, _| {
            let (per_run, body) = (self.along.size.div_ceil(width), &body);
            vectorized!(V, {
                let blank = [V::zero(); HALVES * MOST_POINTS];
                let (mut spare, mut panels) = ([blank; 2], [blank; K]);
                for run in blocks.start / per_run..blocks.end.div_ceil(per_run) {
                    let (corner, before) = (self.outer.offsets(run), run * per_run);
                    for index in blocks.start.saturating_sub(before)..per_run.min(blocks.end - before) {
                        let start = stepped(corner, self.along.strides, index * width);
                        let count = width.min(self.along.size - index * width);
                        body(&mut Block { records: &self.records, start, count, spare: &mut spare }, &mut panels);
                    }
                }
            });
        });
    }
}

/// Neighbouring records. They lie within the tensors that their [`ShortRows`] was made from, and in no other block.
struct Block<'a, V, const N: usize> {
    records: &'a [Record; N],
    start: [usize; N],
    count: usize,
    spare: &'a mut [Panel<V>; 2],
}

// Interleaving the two halves of `n` elements moves the one at `i` to `2 i mod (n - 1)`. Doing so once for each bit of
// a block's width multiplies by that width, which transposes records of any length.
impl<V: Vector, const N: usize> Block<'_, V, N> {
    const SHUFFLES: u32 = (HALVES * V::LANES).ilog2();

    /// The part of `panel` that stands for this block of `tensor`.
    #[inline(always)]
    fn part<'p>(&self, tensor: usize, panel: &'p mut Panel<V>) -> &'p mut [V] {
        &mut panel[..HALVES * self.records[tensor].offsets.len()]
    }

    /// Fills that part. The lanes past the block's records hold anything.
    ///
    /// # Safety
    /// `port` reads `tensor`, with the step that [`ShortRows::steps`] gives.
    #[inline(always)]
    unsafe fn fetch<'p>(&mut self, tensor: usize, port: &Port<V>, panel: &'p mut Panel<V>) -> &'p mut [V] {
        let (Record { offsets, pitch, is_packed }, start) = (&self.records[tensor], self.start[tensor]);
        let (points, panel) = (offsets.len(), self.part(tensor, panel));
        if !is_packed {
            for (half, (lane, count)) in panel.chunks_exact_mut(points).zip(vectors::<V>(self.count)) {
                for (vector, offset) in half.iter_mut().zip(offsets) {
                    // SAFETY: each lane is that point of one of the block's records.
                    *vector = unsafe { port.load(start + lane * pitch + offset, count) };
                }
            }
            return panel;
        }
        let [mut from, mut to] = self.spare.each_mut().map(|spare| &mut spare[..HALVES * points]);
        for (vector, (at, count)) in from.iter_mut().zip(vectors::<V>(self.count * points)) {
            // SAFETY: the block's records are packed, so they are just these elements.
            *vector = unsafe { port.load(start + at, count) };
        }
        for _ in 0..Self::SHUFFLES {
            let (early, late) = from.split_at(points);
            for ((pair, early), late) in to.as_chunks_mut().0.iter_mut().zip(early).zip(late) {
                *pair = early.interleave(*late).into();
            }
            std::mem::swap(&mut from, &mut to);
        }
        let ((first, second), pairs) = (panel.split_at_mut(points), from.as_chunks().0);
        for ((first, second), &offset) in first.iter_mut().zip(second).zip(offsets) {
            [*first, *second] = pairs[offset];
        }
        panel
    }

    /// Stores the block's [part](Self::part) of a panel.
    ///
    /// # Safety
    /// `port` writes `tensor`, with the step that [`ShortRows::steps`] gives.
    #[inline(always)]
    unsafe fn flush(&mut self, tensor: usize, port: &Port<V>, part: &[V]) {
        let (Record { offsets, pitch, is_packed }, start) = (&self.records[tensor], self.start[tensor]);
        let points = offsets.len();
        if !is_packed {
            for (half, (lane, count)) in part.chunks_exact(points).zip(vectors::<V>(self.count)) {
                for (&vector, offset) in half.iter().zip(offsets) {
                    // SAFETY: each lane is that point of one of the block's records, which no other block has.
                    unsafe { port.store(start + lane * pitch + offset, count, vector) };
                }
            }
            return;
        }
        let [mut from, mut to] = self.spare.each_mut().map(|spare| &mut spare[..HALVES * points]);
        let ((first, second), pairs) = (part.split_at(points), from.as_chunks_mut().0);
        for ((&first, &second), &offset) in first.iter().zip(second).zip(offsets) {
            pairs[offset] = [first, second];
        }
        for _ in 0..Self::SHUFFLES {
            let (early, late) = to.split_at_mut(points);
            for ((&[low, high], early), late) in from.as_chunks().0.iter().zip(early).zip(late) {
                (*early, *late) = V::deinterleave(low, high);
            }
            std::mem::swap(&mut from, &mut to);
        }
        for (&vector, (at, count)) in from.iter().zip(vectors::<V>(self.count * points)) {
            // SAFETY: the block's records are packed, so they are just these elements, which no other block has.
            unsafe { port.store(start + at, count, vector) };
        }
    }
}

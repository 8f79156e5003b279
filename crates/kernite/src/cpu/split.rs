//! Cutting the work of the memory-bound engines into runs and tasks.

use std::ops::Range;

use super::simd::MAX_LANES;
use super::threads::{self, parallel_for, share};
use crate::op::nest::Nest;

/// Fewer elements than this are not worth handing to another thread.
const GRAIN: usize = 8192;

/// Enough that a thread which is held up leaves little undone.
const TASKS_PER_THREAD: usize = 8;

// Terms of the cost model, in seconds on one core.
/// A call, as the time of an operation on one element.
const CALL_SECONDS: f64 = 1e-6;
/// One element, as that of a large copy.
const ELEMENT_SECONDS: f64 = 4e-10;
/// One element that is not beside the last, as that of a copy with a stride of 2.
pub(super) const GATHER_SECONDS: f64 = 1.5e-9;
/// A vector's worth of lanes that have nothing to work on, as that of a softmax across two neighbouring rows.
pub(super) const IDLE_VECTOR_SECONDS: f64 = 5e-9;

/// The cost model of every engine that only moves `elements`.
pub(super) fn seconds(elements: usize) -> f64 {
    CALL_SECONDS + shared(elements as f64 * ELEMENT_SECONDS)
}

/// The time of work that one core does in `seconds`, when all share it.
pub(super) fn shared(seconds: f64) -> f64 {
    seconds / threads::count() as f64
}

/// What lanes along `rows` of `len` elements cost beyond whole vectors in order, when each element is touched once at
/// each of `steps`.
pub(super) fn row_overhead(rows: usize, len: usize, lanes: usize, steps: &[usize]) -> f64 {
    let idle = (len.next_multiple_of(lanes) - len) as f64 / lanes as f64;
    let gathered = (len * steps.iter().filter(|&&step| step > 1).count()) as f64;
    shared(rows as f64 * (idle * IDLE_VECTOR_SECONDS + gathered * GATHER_SECONDS))
}

/// How many tasks to make of so many elements: 1, or a multiple of the threads where there is work for all.
pub(super) fn task_count(elements: usize) -> usize {
    let (grains, threads) = (elements / GRAIN, threads::count());
    if grains < threads { grains.max(1) } else { (grains / threads).min(TASKS_PER_THREAD) * threads }
}

/// Calls `body(range, worker)` on parts of `0..items`, where each item stands for `weight` elements.
pub(super) fn for_items(items: usize, weight: usize, body: &(dyn Fn(Range<usize>, usize) + Sync)) {
    let tasks = task_count(items * weight).min(items);
    parallel_for(tasks, |task, worker| body(share(items, tasks, task), worker));
}

/// Calls `body` on parts of `0..len` that start on whole vectors.
pub(super) fn for_elements(len: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
    for_items(len.div_ceil(MAX_LANES), MAX_LANES, &|part, _| {
        body(part.start * MAX_LANES..len.min(part.end * MAX_LANES))
    });
}

/// The offsets `steps` times `strides` past `start`.
#[inline(always)]
pub(super) fn stepped<const N: usize>(mut start: [usize; N], strides: [usize; N], steps: usize) -> [usize; N] {
    for (offset, stride) in start.iter_mut().zip(strides) {
        *offset += steps * stride;
    }
    start
}

/// The stretches of the innermost loop that make up `points` of `nest`, as their first offsets and their lengths.
#[inline(always)]
pub(super) fn runs<const N: usize>(nest: &Nest<N>, points: Range<usize>) -> Runs<'_, N> {
    Runs { nest, points, row: [0; N], rows_left: 0 }
}

pub(super) struct Runs<'a, const N: usize> {
    nest: &'a Nest<N>,
    points: Range<usize>,
    /// The start of the last run's row.
    row: [usize; N],
    /// The rows that follow it in the second loop, which are found without dividing.
    rows_left: usize,
}

impl<const N: usize> Iterator for Runs<'_, N> {
    type Item = ([usize; N], usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.points.is_empty() {
            return None;
        }
        let (axes, inner) = (&self.nest.axes, self.nest.innermost());
        let mut skipped = self.points.start;
        if let [.., second, _] = &axes[..] {
            if self.rows_left > 0 {
                (self.row, self.rows_left, skipped) = (stepped(self.row, second.strides, 1), self.rows_left - 1, 0);
            } else {
                skipped %= inner.size;
                self.row = self.nest.offsets(self.points.start - skipped);
                self.rows_left = second.size - 1 - self.points.start / inner.size % second.size;
            }
        }
        let len = (inner.size - skipped).min(self.points.len());
        self.points.start += len;
        Some((stepped(self.row, inner.strides, skipped), len))
    }
}

//! The cost model of products and convolutions. Costs count the time of one vector multiplication on one core.
//!
//! `kernite bench --engines` prints each engine's estimate beside its time, which is how to measure a term again.

use std::sync::LazyLock;

use super::simd::Vector;
use super::{machine, threads};
use crate::op::nest::Axis;

/// What one of a task's few large buffers may take, for all to stay in a core's own cache.
pub(super) const BUFFER_BYTES: usize = 256 << 10;

/// What stays in a core's own cache.
pub(super) fn own_cache_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| {
        machine::second_cache_bytes().map_or(4 * BUFFER_BYTES, |it| it.clamp(2 * BUFFER_BYTES, 4 * BUFFER_BYTES)) / 4
            * 3
    });
    *BYTES
}

/// What stays in the last-level cache.
pub(super) const SHARED_CACHE_BYTES: usize = 12 << 20;

/// The most scratch memory that an engine asks for, if it has a choice and the caller names no limit.
pub(super) const DEFAULT_LIMIT: usize = 60 << 20;

/// Setting up one transfer or product.
pub(super) const CALL: f64 = 250.0;

/// Moving a vector through the last-level cache, with nothing to hide it.
pub(super) const MEMORY: f64 = 7.0;

/// The same while arithmetic hides part of the wait: for what a product reads where it lies, and for what is fetched
/// ahead of it.
pub(super) const OVERLAPPED_MEMORY: f64 = 0.4 * MEMORY;
pub(super) const PREFETCHED_MEMORY: f64 = 0.5 * MEMORY;

/// Loading and storing a vector of sums that a product adds to.
pub(super) const SUM_VECTOR: f64 = 3.0;

/// Loading or storing a run that is shorter than a vector.
pub(super) const SHORT_RUN: f64 = 12.0;

/// The wait for the first cache line of a run, in the lines that could have come meanwhile.
const WAIT_LINES: usize = 3;

/// Handing tasks to other threads.
const FORK: f64 = 6000.0;

/// The vector registers, as planning sees them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Registers {
    pub count: usize,
    pub lanes: usize,
    pub lane_bytes: usize,
}

impl Registers {
    pub fn of<V: Vector>() -> Self {
        Self { count: V::REGISTERS, lanes: V::LANES, lane_bytes: size_of::<V::Real>() }
    }
}

/// Moving a rectangle between a tensor and scratch memory, where it is contiguous along `lanes`. Each side is a length
/// and its stride in the tensor.
pub(super) fn transfer(registers: Registers, lanes: (usize, usize), rows: (usize, usize)) -> f64 {
    let vectors = lanes.0.div_ceil(registers.lanes) as f64;
    // A short run with gaps around it still brings a whole cache line, which nothing has fetched ahead.
    let line = 64 / registers.lane_bytes;
    let is_scattered = lanes.1 == 1 && lanes.0 < line && rows.1 >= line;
    // Lines that lie far apart also crowd into few of the cache's sets.
    let lines = if rows.1 >= 16 * line { 2 } else { 1 };
    let elements = if is_scattered { lines * line } else { lanes.0 } as f64 * rows.0 as f64;
    let shuffling = match (lanes.1, rows.1) {
        (1, _) => vectors * rows.0 as f64,
        // Masked loads and stores, and the elements between come through the cache too.
        (2, _) => (10.0 + MEMORY) * vectors * rows.0 as f64,
        (_, 1) => 6.0 * vectors * rows.0.next_multiple_of(registers.lanes) as f64,
        (_, 2) => (11.0 + MEMORY) * vectors * rows.0.next_multiple_of(registers.lanes) as f64,
        _ => 15.0 * vectors * rows.0 as f64 + 2.0 * elements,
    };
    shuffling + MEMORY * elements / registers.lanes as f64
}

/// Moving a block whose axes have `[scratch, tensor]` strides. A tensor that `is_far` lies outside the core's cache.
pub(super) fn block<const N: usize>(registers: Registers, mut axes: [Axis<2>; N], is_far: bool) -> f64 {
    /// Starting a rectangle, one of its rows, and a strip that is transposed.
    const RECTANGLE: f64 = 60.0;
    const ROW: f64 = 8.0;
    const STRIP: f64 = 100.0;
    /// A vector that is copied, one that is transposed, and one of every other element.
    const COPIED: f64 = 2.5;
    const TURNED: f64 = 7.0;
    const ALTERNATE: f64 = 16.0;
    /// One element's way into an array of lanes, or out of it.
    const GATHERED: f64 = 3.0;

    let (width, line) = (registers.lanes, 64 / registers.lane_bytes);
    let elements: f64 = axes.iter().map(|axis| axis.size as f64).product();
    axes.sort_unstable_by_key(|axis| (axis.size == 1, axis.strides[0]));
    let mut merged = [Axis { size: 1, strides: [1, usize::MAX] }; N];
    let mut last = 0;
    for axis in axes.into_iter().take_while(|axis| axis.size > 1) {
        if axis.strides == merged[last].strides.map(|stride| stride.saturating_mul(merged[last].size)) {
            merged[last].size = merged[last].size.saturating_mul(axis.size);
        } else {
            last = (last + usize::from(merged[last].size > 1)).min(N - 1);
            merged[last] = axis;
        }
    }
    let lanes = merged[0];
    let rows = merged[1..].iter().copied().min_by_key(|axis| axis.strides[1]).unwrap_or(lanes);
    let (vectors, count) = (lanes.size.div_ceil(width) as f64, rows.size as f64);
    let rectangle = match (lanes.strides[1], rows.strides[1]) {
        (1, _) => count * (ROW + COPIED * vectors + if lanes.size % width > 0 { SHORT_RUN } else { 0.0 }),
        (_, 1) if rows.size > 2 => vectors * (STRIP + TURNED * rows.size.next_multiple_of(width) as f64),
        (2, _) => count * (ROW + ALTERNATE * vectors),
        _ => count * (ROW + GATHERED * (vectors * width as f64 + lanes.size as f64)),
    };
    let (runs, span) = runs(registers, axes.map(|axis| (axis.size, axis.strides[1])));
    let memory = if is_far { MEMORY * runs * (span + (WAIT_LINES * line) as f64) / width as f64 } else { 0.0 };
    CALL + elements / (lanes.size as f64 * count) * (RECTANGLE + rectangle) + memory
}

/// What a block of a large tensor costs beyond its own elements, if it leaves most of each cache line unused. Each axis
/// is a size and a stride.
pub(super) fn gaps<const N: usize>(registers: Registers, axes: [(usize, usize); N]) -> f64 {
    let ((runs, span), line) = (runs(registers, axes), (64 / registers.lane_bytes) as f64);
    let fetched = runs * if span < line { (1 + WAIT_LINES) as f64 * line } else { span };
    let elements: f64 = axes.iter().map(|&(size, _)| size as f64).product();
    MEMORY * (fetched - 2.0 * elements).max(0.0) / registers.lanes as f64
}

/// How many runs of neighbouring cache lines a block lies in, and the elements that each spans.
fn runs<const N: usize>(registers: Registers, mut axes: [(usize, usize); N]) -> (f64, f64) {
    axes.sort_unstable_by_key(|&(_, stride)| stride);
    let (mut runs, mut span) = (1.0, 1.0);
    for (size, stride) in axes.map(|(size, stride)| (size as f64, stride as f64)) {
        if runs == 1.0 && stride <= span + (64 / registers.lane_bytes) as f64 {
            span += (size - 1.0) * stride;
        } else {
            runs *= size;
        }
    }
    (runs, span)
}

/// Whether so many elements lie outside a core's own cache.
pub(super) fn is_far(registers: Registers, elements: f64) -> bool {
    elements * registers.lane_bytes as f64 > 2.0 * BUFFER_BYTES as f64
}

/// The workers that `tasks` keep busy.
pub(super) fn workers(tasks: usize) -> usize {
    tasks.min(threads::count())
}

/// The elapsed cost of `tasks` that cost `total` together.
pub(super) fn elapsed(tasks: usize, total: f64) -> f64 {
    let each = total / tasks as f64;
    // Cores are never quite equal, so the last task tends to finish alone.
    if workers(tasks) == 1 { total } else { FORK + each * (tasks.div_ceil(workers(tasks)) as f64 + 0.1) }
}

pub(super) fn seconds(registers: Registers, cost: f64) -> f64 {
    let per_second = if registers.lanes * registers.lane_bytes == 64 { 3.5e9 } else { 7e9 };
    cost / per_second
}

/// `most`, and then about half of each before, down to 1.
pub(super) fn halvings(most: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(most.max(1)), |&last| (last > 1).then(|| last.div_ceil(2)))
}

/// A way to cut up the work.
pub(super) trait Estimate: Sized {
    fn cost(&self) -> f64;
    fn bytes(&self) -> usize;

    /// The cheapest that fits the limit, or else the smallest.
    fn best(choices: impl Iterator<Item = Self>, limit: usize) -> Option<Self> {
        let excess = |choice: &Self| choice.bytes().saturating_sub(limit);
        choices.min_by(|a, b| excess(a).cmp(&excess(b)).then(a.cost().total_cmp(&b.cost())))
    }
}

//! The traversal that batch norm, softmax and reductions share: for each kept point, over all reduced points.
//!
//! Lanes run *across* neighbouring kept points where those are closer in memory, as for channels-last statistics, and
//! otherwise *along* the reduced points of one. Kernels see lines of vectors either way.

use std::ops::Range;

use super::port::Port;
use super::simd::{Vector, vectorized};
use super::split::{self, stepped};
use super::threads::{self, parallel_for, share};
use crate::TensorDesc;
use crate::backend::Address;
use crate::op::nest::{Axes, Nest};

/// The most vectors that a tile is wide.
pub(super) const COLUMNS: usize = 128;

/// The columns of a whole tile: a page, since threads that share one fetch each other's lines.
const fn widest<V>() -> usize {
    if size_of::<V>() * COLUMNS > 4096 { 4096 / size_of::<V>() } else { COLUMNS }
}

/// The most vectors in a line, which kernels fold in registers.
const LINE: usize = 16;

/// A term of the cost model: starting and finishing a tile on one core, as the time of a softmax over rows of 8.
const TILE_SECONDS: f64 = 9e-8;

/// Loops over `N` tensors, of which the first sets the sizes and the order.
///
/// Its tiles, and their lines and rows, lie within those tensors. No two tiles have a point in common.
pub(super) struct Sweep<const N: usize> {
    kept: Nest<N>,
    reduced: Nest<N>,
    across: bool,
    /// Whether a tile's kept points at one reduced point run on into those at the next.
    is_flat: bool,
    /// The kept points of a whole tile.
    width: usize,
    /// Into how many tasks each tile's reduced points are cut, where tiles are too few to share out.
    parts: usize,
}

/// Neighbouring kept points that are worked on together.
#[derive(Clone, Copy)]
pub(super) struct Tile<const N: usize> {
    start: [usize; N],
    width: usize,
    /// Its vectors of kept points. Along the reduced points there is one, whose lanes all stand for the same point.
    pub columns: usize,
}

/// Vectors of `count` lanes that all belong to one column.
#[derive(Clone, Copy)]
pub(super) struct Line<const N: usize> {
    pub column: usize,
    pub count: usize,
    pub start: [usize; N],
    pub strides: [usize; N],
    pub len: usize,
    /// As much memory that comes later: a share of the next rows, or this line in the next tile.
    ahead: Option<[usize; N]>,
}

/// Neighbours in memory. Their vectors take the tile's columns in turn.
#[derive(Clone, Copy)]
pub(super) struct Row<const N: usize> {
    pub start: [usize; N],
    pub len: usize,
}

impl<const N: usize> Tile<N> {
    /// Gives `column`, and moves it on to that of a row's next vector.
    #[inline(always)]
    pub fn turn(&self, column: &mut usize) -> usize {
        std::mem::replace(column, if *column + 1 == self.columns { 0 } else { *column + 1 }) % COLUMNS
    }
}

/// Evaluates the body for each vector of a [`Line`], with each named port standing for its place in that tensor.
macro_rules! for_line {
    ($V:ty, [$($port:ident = $tensor:expr),+], $line:ident, $body:expr) => {
        if $line.count == <$V>::LANES $(&& $port.direct().is_some())+ {
            $(let $port = $port.known_direct();)+
            for_line!(@loop [$($port = $tensor),+], $line, <$V>::LANES, $body)
        } else {
            for_line!(@loop [$($port = $tensor),+], $line, $line.count, $body)
        }
    };
    (@loop [$($port:ident = $tensor:expr),+], $line:ident, $count:expr, $body:expr) => {
        for index in 0..$line.len {
            $(let $port = $port.place($line.start[$tensor] + index * $line.strides[$tensor], 0, $count);)+
            $body;
        }
    };
}

pub(super) use for_line;

impl<const N: usize> Line<N> {
    /// Asks for what comes later, where lines jump about too much for the processor to foresee it.
    #[inline(always)]
    pub fn prefetch<V: Vector>(self, port: &Port<V>, tensor: usize) {
        if let Some(ahead) = self.ahead {
            port.prefetch_run(ahead[tensor], self.len * V::LANES);
        }
    }

    /// `value` with `neutral` in the lanes that the line leaves out.
    #[inline(always)]
    pub fn only<V: Vector>(self, value: V, neutral: V) -> V {
        V::select(V::first(self.count), value, neutral)
    }
}

impl<const N: usize> Sweep<N> {
    pub fn new<V: Vector>(tensors: [&TensorDesc; N], axes: Axes) -> Self {
        let (kept, reduced) = (Nest::new(tensors, axes.others()), Nest::new(tensors, axes));
        let (outer, inner) = (kept.innermost(), reduced.innermost());
        let is_nearer = (1..inner.strides[0]).contains(&outer.strides[0]);
        let across = is_nearer || inner.size < 4.min(outer.size);
        let width = if across {
            outer.size.div_ceil(outer.size.div_ceil(widest::<V>() * V::LANES)).next_multiple_of(V::LANES)
        } else {
            1
        };
        let runs_on = |tensor: usize| {
            tensors[tensor].len() < tensors[0].len() || inner.strides[tensor] == width * outer.strides[tensor]
        };
        let is_flat = !across || width == outer.size && (0..N).all(runs_on);
        let mut sweep = Self { kept, reduced, across, is_flat, width, parts: 1 };
        let (tiles, threads) = (sweep.tiles(), threads::count());
        if !tiles.is_multiple_of(threads) && tiles < 4 * threads {
            let tasks = split::task_count(tensors[0].len() / tiles);
            sweep.parts = tasks.min(sweep.len().div_ceil(4 * LINE));
        }
        sweep
    }

    /// The reduced points of each kept one.
    pub fn len(&self) -> usize {
        self.reduced.len()
    }

    /// The cost beyond that of whole vectors in order, when each point is touched once in each of `tensors`.
    pub fn overhead<V: Vector>(&self, tensors: &[usize]) -> f64 {
        let (points, run) =
            (self.kept.len() * self.len(), if self.across { &self.kept } else { &self.reduced }.innermost());
        let steps = Vec::from_iter(tensors.iter().map(|&tensor| run.strides[tensor]));
        split::shared(self.tiles() as f64 * TILE_SECONDS)
            + split::row_overhead(points / run.size, run.size, V::LANES, &steps)
    }

    /// A few reduced points that make whole vectors.
    pub fn sample<V: Vector>(&self) -> Range<usize> {
        0..self.len().min(if self.across { LINE } else { 4 * V::LANES })
    }

    /// The distance between the lanes of each tensor.
    pub fn steps(&self) -> [usize; N] {
        if self.across { &self.kept } else { &self.reduced }.innermost().strides
    }

    /// Whether lanes go along runs that end before the processor has learnt to fetch them.
    pub fn has_short_runs(&self) -> bool {
        !self.across && self.reduced.innermost().size < 1024 && self.reduced.axes.len() > 1
    }

    fn tiles_per_row(&self) -> usize {
        self.kept.innermost().size.div_ceil(self.width)
    }

    fn tiles(&self) -> usize {
        self.kept.len() / self.kept.innermost().size * self.tiles_per_row()
    }

    fn tile<V: Vector>(&self, index: usize) -> Tile<N> {
        if !self.across {
            return Tile { start: self.kept.offsets(index), width: 1, columns: 1 };
        }
        let (row, per_row) = (self.kept.innermost().size, self.tiles_per_row());
        let first = index % per_row * self.width;
        let width = self.width.min(row - first);
        Tile { start: self.kept.offsets(index / per_row * row + first), width, columns: width.div_ceil(V::LANES) }
    }

    /// The offsets and the number of a column's kept points.
    #[inline(always)]
    pub fn column<V: Vector>(&self, tile: &Tile<N>, column: usize) -> ([usize; N], usize) {
        let first = column * V::LANES;
        (stepped(tile.start, self.kept.innermost().strides, first), V::LANES.min(tile.width - first))
    }

    /// The lines that cover `points` of the tile's reduced points, for passes that fold them.
    #[inline(always)]
    pub fn lines<V: Vector>(&self, tile: &Tile<N>, points: Range<usize>) -> impl Iterator<Item = Line<N>> {
        let (across, Tile { start: corner, width, columns }) = (self.across, *tile);
        let (inner, column_strides) = (self.reduced.innermost().strides, self.kept.innermost().strides);
        let strides = stepped([0; N], inner, if across { 1 } else { V::LANES });
        // A wide tile takes few rows at a time, which keeps the order near to that of memory.
        let rows = if columns <= 4 { LINE } else { LINE / 2 };
        let has_short_runs = self.has_short_runs();
        let (mut runs, mut start, mut left, mut column) = (split::runs(&self.reduced, points), corner, 0, 0);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if left == 0 {
                    let (run, len) = runs.next()?;
                    (start, left) = (stepped(corner, run, 1), len);
                }
                let (len, count) = match left / V::LANES {
                    _ if across => (left.min(rows), V::LANES.min(width - column * V::LANES)),
                    0 => (1, left),
                    whole => (whole.min(LINE), V::LANES),
                };
                let ahead = match across {
                    true => Some(stepped(
                        stepped(start, inner, len),
                        column_strides,
                        (widest::<V>() + column * len) * V::LANES,
                    )),
                    false => has_short_runs.then(|| stepped(start, column_strides, 1)),
                };
                let line = Line {
                    column,
                    count,
                    start: stepped(start, column_strides, column * V::LANES),
                    strides,
                    len,
                    ahead,
                };
                column += 1;
                if column == columns {
                    let done = if across { len } else { len * count };
                    (start, left, column) = (stepped(start, inner, done), left - done, 0);
                }
                Some(line)
            },
        )
    }

    /// The same points in the order of memory, which stores need to be fast.
    #[inline(always)]
    pub fn rows(&self, tile: &Tile<N>, points: Range<usize>) -> impl Iterator<Item = Row<N>> {
        let (is_flat, Tile { start: corner, width, .. }, inner) =
            (self.is_flat, *tile, self.reduced.innermost().strides);
        let (mut runs, mut start, mut left) = (split::runs(&self.reduced, points), corner, 0);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if left == 0 {
                    let (run, len) = runs.next()?;
                    (start, left) = (stepped(corner, run, 1), len);
                }
                let points = if is_flat { left } else { 1 };
                let row = Row { start, len: points * width };
                (start, left) = (stepped(start, inner, 1), left - points);
                Some(row)
            },
        )
    }

    /// Gives each lane the whole of its kept point's value, where lanes hold parts of it.
    #[inline(always)]
    pub fn settle<V: Vector>(&self, mut value: V, combine: impl Fn(V, V) -> V) -> V {
        if !self.across {
            for _ in 0..V::LANES.ilog2() {
                let (even, odd) = value.deinterleave(value);
                value = combine(even, odd);
            }
        }
        value
    }

    /// Calls `body` on each tile, in parallel, with scratch that starts as `scratch()` and serves many tiles.
    pub fn for_tiles<V: Vector, S>(&self, scratch: impl Fn() -> S + Sync, body: impl Fn(&Tile<N>, &mut S) + Sync) {
        split::for_items(self.tiles(), self.width * self.len(), &|tiles, _| {
            let mut scratch = scratch();
            tiles.for_each(|index| body(&self.tile::<V>(index), &mut scratch));
        });
    }

    /// The bytes that [`run`](Self::run) needs.
    pub fn workspace<V: Vector, const K: usize>(&self) -> usize {
        if self.parts == 1 {
            0
        } else {
            self.tiles() * self.parts * self.width.div_ceil(V::LANES) * size_of::<[V; K]>()
        }
    }

    /// Finds each tile's totals, and then has `passes` use them while the tile is still in the cache.
    ///
    /// # Safety
    /// `workspace` has the size that [`workspace`](Self::workspace) gives, and the operands of `passes` are the
    /// tensors that this sweep was made from.
    pub unsafe fn run<V: Vector, const K: usize>(&self, workspace: Address, passes: &impl Passes<V, N, K>) {
        if self.parts == 1 {
            // SAFETY: the tile is this sweep's and this task's alone, and the totals are cut to its columns.
            let both = |tile: &Tile<N>, (totals, scratch): &mut ([[V; K]; COLUMNS], _)| unsafe {
                passes.fold(tile, 0..self.len(), &mut totals[..tile.columns], scratch);
                passes.apply(tile, 0..self.len(), &totals[..tile.columns], scratch);
            };
            return self.for_tiles::<V, _>(|| vectorized!(V, ([[V::zero(); K]; COLUMNS], passes.scratch())), both);
        }
        let (parts, pitch) = (self.parts, self.width.div_ceil(V::LANES));
        let totals = |task: usize| workspace.pointer::<[V; K]>().wrapping_add(task * pitch);
        let piece = |task: usize| (self.tile::<V>(task / parts), share(self.len(), parts, task % parts));
        let tasks = self.tiles() * parts;
        // SAFETY: each task has its own place in the workspace, and the last pass only reads it.
        unsafe {
            parallel_for(tasks, |task, _| {
                let (tile, points) = piece(task);
                totals(task).write_bytes(0, pitch);
                let totals = std::slice::from_raw_parts_mut(totals(task), tile.columns);
                passes.fold(&tile, points, totals, &mut passes.scratch());
            });
            vectorized!(
                V,
                for task in (0..tasks).filter(|task| task % parts > 0) {
                    for column in 0..pitch {
                        passes.merge(&mut *totals(task - task % parts).add(column), &*totals(task).add(column));
                    }
                }
            );
            // Each thread goes back through its own tasks, and so starts on what its cache still holds.
            let run = tasks.div_ceil(threads::count());
            parallel_for(tasks, |task, _| {
                let first = task - task % run;
                let task = (first + run).min(tasks) - 1 - (task - first);
                let (tile, points) = piece(task);
                let totals = std::slice::from_raw_parts(totals(task - task % parts), tile.columns);
                passes.apply(&tile, points, totals, &mut passes.scratch());
            });
        }
    }
}

/// An operation that needs `K` totals for each kept point.
///
/// # Safety
/// The unsafe methods take a tile of a sweep that was made from the operands, `points` within its reduced ones, and
/// totals for each of its columns. No other thread writes those points of that tile meanwhile.
pub(super) trait Passes<V: Vector, const N: usize, const K: usize>: Sync {
    type Scratch;

    fn scratch(&self) -> Self::Scratch;

    /// Sets the totals of `points`, for each column.
    unsafe fn fold(&self, tile: &Tile<N>, points: Range<usize>, totals: &mut [[V; K]], scratch: &mut Self::Scratch);

    /// Takes in the totals of later points. It must be inlined.
    fn merge(&self, totals: &mut [V; K], later: &[V; K]);

    /// Writes the results of `points`, and with the first point those of the tile as a whole.
    unsafe fn apply(&self, tile: &Tile<N>, points: Range<usize>, totals: &[[V; K]], scratch: &mut Self::Scratch);
}

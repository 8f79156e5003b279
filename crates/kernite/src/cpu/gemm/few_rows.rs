//! The product of a few rows, which only has to stream `b` once. It packs nothing and needs no workspace.

use std::mem::MaybeUninit;

use super::matrices::{Block, Matrices};
use super::runs::add_lanes;
use crate::backend::{Call, Proposal};
use crate::cpu::blocks::{Cut, unravel};
use crate::cpu::cost::Registers;
use crate::cpu::simd::{Isa, Stored, Vector, dispatch, prefetch_far, vectorized};
use crate::cpu::threads::{self, parallel_for};
use crate::cpu::{cost, proposal};

/// The rows that share one pass over `b`, and those of them that share a load.
const MAX_ROWS: usize = 8;
const TILE_ROWS: usize = 4;

/// The elements of each of a task's two buffers, which are on its stack.
const BUFFER: usize = 4096;

/// The lines of `b` that are read side by side, when one row of `a` meets them and when several do.
const STREAMS: [usize; 2] = [4, 2];

/// Fewer elements of `b` than this are not worth a task.
const GRAIN: usize = 1 << 14;

struct FewRows {
    matrices: Matrices,
    /// Whether the columns of `b` are contiguous, so that each result is a dot product.
    is_dotted: bool,
    rows: Cut,
    columns: Cut,
    depth: Cut,
}

pub(super) fn propose(isa: Isa, matrices: &Matrices) -> Proposal {
    let Matrices { batch, m, n, k, a, b, c, .. } = *matrices;
    let registers = dispatch!(isa, c.dtype, V => Registers::of::<V>());
    let (rows, lanes) = (Cut { len: m, size: m.min(MAX_ROWS) }, registers.lanes);
    let (held, is_dotted) = (padded(rows.size), b.strides.row == 1 && (b.strides.column != 1 || n == 1));
    // Long runs of `b` stream best, so only dot products are cut finer than the threads need.
    let pieces = (threads::count() * if is_dotted { 4 } else { 1 }).div_ceil(batch * rows.count());
    let columns = Cut::at_most(n, n.div_ceil(pieces).max(GRAIN / k).next_multiple_of(16).min(BUFFER / held), 16);
    let engine = FewRows { matrices: *matrices, is_dotted, rows, columns, depth: Cut::at_most(k, BUFFER / held, 16) };

    let (width, tasks) = (n.div_ceil(columns.count()), engine.grid().iter().product());
    let (lines, len) = if is_dotted { (width, k) } else { (k, width) };
    let load = if is_dotted || b.strides.column <= 1 { 2.5 } else { 25.0 + 2.0 * lanes as f64 };
    let vectors = lines as f64 * len.div_ceil(lanes) as f64;
    let sums = if is_dotted { 10.0 * (width * engine.depth.count()) as f64 } else { vectors + 4.0 * k as f64 };
    let arithmetic = vectors * (load * held.div_ceil(TILE_ROWS) as f64 + 0.7 * held as f64) + held as f64 * sums;
    let streaming = 0.7 * cost::MEMORY * vectors * b.dtype.size() as f64 / registers.lane_bytes as f64;
    let moving = [(a, k), (c, width)].map(|(it, len)| cost::block(registers, it.axes([rows.size, len], len), true));
    let each = 2.0 * cost::CALL + arithmetic.max(streaming) + 12.0 * lines as f64 + moving[0] + moving[1];
    let seconds = cost::seconds(registers, cost::elapsed(tasks, tasks as f64 * each));
    let run = dispatch!(isa, c.dtype, V, S => FewRows::run_task::<V, S> as unsafe fn(&FewRows, &Call, usize));
    // SAFETY: a proposal's body runs on valid operands, and each task has a block of `c` of its own.
    proposal(seconds, 0, move |call| parallel_for(tasks, |task, _| unsafe { run(&engine, call, task) }))
}

/// The rows that a task holds: one, or whole tiles.
fn padded(rows: usize) -> usize {
    if rows == 1 { 1 } else { rows.next_multiple_of(TILE_ROWS) }
}

/// A piece of the product: `rows` of `a` and of the sums in scratch memory, and `b` where it lies.
struct Piece<S: Stored> {
    a: *const S::Wide,
    a_pitch: usize,
    b: *const S,
    /// Between the rows of `b` and between its columns.
    strides: [usize; 2],
    sums: *mut S::Wide,
    sums_pitch: usize,
    rows: usize,
    depth: usize,
    columns: usize,
}

impl FewRows {
    fn grid(&self) -> [usize; 3] {
        [self.matrices.batch, self.columns.count(), self.rows.count()]
    }

    /// # Safety
    /// The operands are valid in `call` and hold `S`, and nothing else uses this task's block of `c`.
    unsafe fn run_task<V: Vector, S: Stored<Wide = V::Real>>(&self, call: &Call, task: usize) {
        #[repr(align(64))]
        struct Buffer<T>(MaybeUninit<[T; BUFFER]>);

        let Matrices { a, b, .. } = &self.matrices;
        let [item, columns, rows] = unravel(task, self.grid());
        let result = Block { item, rows: self.rows.get(rows), columns: self.columns.get(columns) };
        let mut buffers = [(); 2].map(|()| Buffer::<V::Real>(MaybeUninit::uninit()));
        let [left, sums] = buffers.each_mut().map(|buffer| buffer.0.as_mut_ptr().cast::<V::Real>());
        let (rows, columns) = (padded(result.rows.len()), result.columns.len());
        let [a_pitch, sums_pitch] = [self.depth.size, columns].map(|len| len.next_multiple_of(V::LANES));
        // SAFETY: both cuts were sized for the buffers, and the blocks lie within their operands.
        unsafe {
            sums.write_bytes(0, rows * sums_pitch);
            left.add(result.rows.len() * a_pitch).write_bytes(0, (rows - result.rows.len()) * a_pitch);
            for depth in self.depth.iter() {
                a.read::<V>(call, &Block { columns: depth.clone(), ..result.clone() }, left, a_pitch);
                let (strides, right) = ([b.strides.row, b.strides.column], Block { rows: depth, ..result.clone() });
                let (b, depth) = (b.address(call, &right).pointer::<S>().cast_const(), right.rows.len());
                let piece = Piece { a: left.cast_const(), a_pitch, b, strides, sums, sums_pitch, rows, depth, columns };
                match (self.is_dotted, rows) {
                    (true, 1) => piece.add_dots::<V, 1, { STREAMS[0] }>(),
                    (true, _) => piece.add_dots::<V, TILE_ROWS, { STREAMS[1] }>(),
                    (false, 1) => piece.add_multiples::<V, 1, { STREAMS[0] }>(),
                    (false, _) => piece.add_multiples::<V, TILE_ROWS, { STREAMS[1] }>(),
                }
            }
            self.matrices.finish::<V>(call, &result, sums, sums_pitch, self.matrices.blend(call));
        }
    }
}

impl<S: Stored> Piece<S> {
    /// The starts of `N` of the `count` lines of `b` that are `stride` apart. The last stands in for those it lacks.
    #[inline(always)]
    fn lines<const N: usize>(&self, first: usize, count: usize, stride: usize) -> [*const S; N] {
        let mut lines = [self.b; N];
        for (index, line) in lines.iter_mut().enumerate() {
            *line = line.wrapping_add((first + index).min(count - 1) * stride);
        }
        lines
    }

    /// Takes `b` column by column.
    ///
    /// # Safety
    /// The fields describe valid memory, the columns of `b` are contiguous, and `rows` is a multiple of `ROWS`.
    unsafe fn add_dots<V: Vector<Real = S::Wide>, const ROWS: usize, const LINES: usize>(&self) {
        let &Self { a_pitch, sums_pitch, rows, depth, columns, strides: [_, stride], .. } = self;
        let ahead = LINES.wrapping_mul(stride * size_of::<S>());
        // SAFETY: no load passes the depth, and only sums of real columns are stored.
        vectorized!(V, unsafe {
            for first in (0..columns).step_by(LINES) {
                let lines = self.lines::<LINES>(first, columns, stride);
                for row in (0..rows).step_by(ROWS) {
                    let (a, mut sums) = (self.a.add(row * a_pitch), [[V::zero(); LINES]; ROWS]);
                    each_vector!(V, depth, |at, count| {
                        let mut right = [V::zero(); LINES];
                        for (right, line) in right.iter_mut().zip(lines) {
                            prefetch_far(line.add(at).addr().wrapping_add(ahead));
                            *right = S::load_first(line.add(at), count);
                        }
                        for (index, sums) in sums.iter_mut().enumerate() {
                            let left: V = Stored::load_first(a.add(index * a_pitch + at), count);
                            for (sum, right) in sums.iter_mut().zip(right) {
                                *sum = left.mul_add(right, *sum);
                            }
                        }
                    });
                    for (index, totals) in add_lanes(sums.as_flattened()).chunks(LINES).take(ROWS).enumerate() {
                        for (&total, column) in totals.iter().zip(first..columns) {
                            *self.sums.add((row + index) * sums_pitch + column) += total;
                        }
                    }
                }
            }
        })
    }

    /// Takes `b` row by row.
    ///
    /// # Safety
    /// The fields describe valid memory, the sums have whole vectors, and `rows` is a multiple of `ROWS`.
    unsafe fn add_multiples<V: Vector<Real = S::Wide>, const ROWS: usize, const LINES: usize>(&self) {
        let whole = self.depth - self.depth % LINES;
        // SAFETY: the two parts make up the depth.
        unsafe {
            self.add_lines::<V, ROWS, LINES>(0, whole);
            self.add_lines::<V, ROWS, 1>(whole, self.depth);
        }
    }

    /// # Safety
    /// As for [`add_multiples`](Self::add_multiples), and `start..end` is a multiple of `LINES` within the depth.
    unsafe fn add_lines<V: Vector<Real = S::Wide>, const ROWS: usize, const LINES: usize>(
        &self,
        start: usize,
        end: usize,
    ) {
        let &Self { a_pitch, sums_pitch, rows, columns, strides: [stride, step], .. } = self;
        let ahead = LINES.wrapping_mul(stride * size_of::<S>());
        // SAFETY: no load of `b` passes its columns.
        vectorized!(V, unsafe {
            for first in (start..end).step_by(LINES) {
                let lines = self.lines::<LINES>(first, end, stride);
                for row in (0..rows).step_by(ROWS) {
                    let (sums, mut factors) = (self.sums.add(row * sums_pitch), [[V::zero(); LINES]; ROWS]);
                    for (index, factors) in factors.iter_mut().enumerate() {
                        for (line, factor) in factors.iter_mut().enumerate() {
                            *factor = V::splat(*self.a.add((row + index) * a_pitch + first + line));
                        }
                    }
                    each_vector!(V, columns, |at, count| {
                        let mut right = [V::zero(); LINES];
                        for (right, line) in right.iter_mut().zip(lines) {
                            *right = if step == 1 {
                                prefetch_far(line.add(at).addr().wrapping_add(ahead));
                                S::load_first(line.add(at), count)
                            } else {
                                V::gather(line.add(at * step), step, count)
                            };
                        }
                        for (index, factors) in factors.iter().enumerate() {
                            let to = sums.add(index * sums_pitch + at);
                            let mut sum = V::load(to);
                            for (factor, right) in factors.iter().zip(right) {
                                sum = factor.mul_add(right, sum);
                            }
                            sum.store(to);
                        }
                    });
                }
            }
        })
    }
}

/// Runs the body for each vector of a run, with a constant count for the whole ones.
macro_rules! each_vector {
    ($V:ty, $len:expr, |$at:ident, $count:ident| $body:block) => {
        let whole = $len - $len % <$V>::LANES;
        for $at in (0..whole).step_by(<$V>::LANES) {
            let $count = <$V>::LANES;
            $body
        }
        if whole < $len {
            let ($at, $count) = (whole, $len - whole);
            $body
        }
    };
}
use each_vector;

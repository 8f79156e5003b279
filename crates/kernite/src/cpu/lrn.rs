//! Local response normalisation.
//!
//! A *row* is a stretch of memory: the channels of one pixel, or some pixels of one channel. Rows go through stages
//! that each lag behind the last, with small rings of scratch between them, so every element is fetched once.

use std::ops::Range;

use super::math::{exp, ln};
use super::port::{Port, for_vectors};
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::{proposal, split, threads};
use crate::backend::{Call, Proposal};
use crate::op::Lrn;
use crate::op::lrn::{LrnProblem, slot};
use crate::op::nest::{Axes, Axis, Nest};

/// What the rows of one ring should fit in, when they are of pixels.
const RING_BYTES: usize = 8 << 10;

/// How far ahead rows of channels are fetched, since the stages take turns at memory.
const AHEAD_BYTES: usize = 2 << 10;

/// cuDNN's default window, which nearly every network keeps along with its `beta` of 0.75. Loops are compiled for both.
const USUAL_REACH: [usize; 2] = [2, 2];

// The tensors of the nests.
const X: usize = 0;
const DY: usize = 1;
const OUT: usize = 2;

pub(super) fn propose(isa: Isa, problem: &LrnProblem) -> Proposal {
    dispatch!(isa, problem.x.dtype(), V => {
        let rows = Rows::new::<V>(*problem);
        let workers = rows.items.min(threads::count());
        proposal(split::seconds(2 * problem.x.len()), workers * rows.scratch_bytes::<V>(), move |call| {
            // SAFETY: the call matches the problem, and each worker has its own scratch.
            split::for_items(rows.items, rows.problem.x.len() / rows.items, &|items, worker| unsafe {
                rows.run::<V>(call, items, call.workspace.plus(worker * rows.scratch_bytes::<V>()).pointer());
            });
        })
    })
}

struct Rows {
    problem: LrnProblem,
    channels: Axis<3>,
    pixels: Nest<3>,
    rows_are_pixels: bool,
    /// How far the window reaches below and above a channel.
    reach: [usize; 2],
    /// The most lanes in a row.
    width: usize,
    /// The pixels if rows are pixels, and otherwise blocks of `width` pixels.
    items: usize,
    /// The rows of a ring, and the elements from one to the next.
    depth: usize,
    pitch: usize,
}

impl Rows {
    fn new<V: Vector>(problem: LrnProblem) -> Self {
        let (tensors, channel) = ([&problem.x, problem.dy.as_ref().unwrap_or(&problem.x), &problem.out], Axes::of([1]));
        let (channels, pixels) = (Nest::new(tensors, channel).innermost(), Nest::new(tensors, channel.others()));
        let (inner, window) = (pixels.innermost(), problem.lrn.window);
        let reach = [(window - 1) / 2, window / 2].map(|reach| reach.min(channels.size - 1));
        let taps = reach[0] + reach[1] + 1;
        let rows_are_pixels = inner.size == 1 || channels.size > 1 && channels.strides[X] < inner.strides[X];
        let (width, items, depth, pitch);
        if rows_are_pixels {
            // Zeros lie between the rows, for the windows of the first and last channels.
            (width, items, depth) = (channels.size, pixels.len(), 3);
            pitch = width.next_multiple_of(V::LANES) + reach[1].next_multiple_of(V::LANES);
        } else {
            let fitting = (RING_BYTES / size_of::<V::Real>() / taps).max(V::LANES);
            width = inner.size.div_ceil(inner.size.div_ceil(fitting)).next_multiple_of(V::LANES);
            (items, depth, pitch) = (pixels.len() / inner.size * inner.size.div_ceil(width), taps, width);
        }
        Self { problem, channels, pixels, rows_are_pixels, reach, width, items, depth, pitch }
    }

    /// Three rings, and a row before them.
    fn scratch_bytes<V: Vector>(&self) -> usize {
        ((3 * self.depth + 1) * self.pitch * size_of::<V::Real>()).next_multiple_of(128)
    }

    /// # Safety
    /// The call is valid for the problem, and `V` is the type that the rows were made with. No other thread has
    /// `items`, or the [`scratch_bytes`](Self::scratch_bytes) at `scratch`.
    unsafe fn run<V: Vector>(&self, call: &Call, items: Range<usize>, scratch: *mut V::Real) {
        let inner = self.pixels.innermost();
        let (lanes, rows) = if self.rows_are_pixels { (self.channels, inner) } else { (inner, self.channels) };
        let dtype = self.problem.x.dtype();
        let input = |slot: usize, tensor: usize| Port::<V>::input(call.args[slot], dtype, lanes.strides[tensor]);
        let ports =
            [input(slot::X, X), input(slot::DY, DY), Port::output(call.args[slot::OUT], dtype, lanes.strides[OUT])];
        let is_usual = self.reach == USUAL_REACH && self.problem.lrn.beta == 0.75;
        let stages = match (is_usual, self.problem.dy.is_some()) {
            (true, false) => Self::strip::<V, true, false>,
            (true, true) => Self::strip::<V, true, true>,
            (false, false) => Self::strip::<V, false, false>,
            (false, true) => Self::strip::<V, false, true>,
        };
        // SAFETY: each strip is part of `items`, and the scratch has just been cleared for its rings.
        let strip = |start, width, count| unsafe {
            scratch.cast::<u8>().write_bytes(0, self.scratch_bytes::<V>());
            stages(self, &ports, start, width, Axis { size: count, ..rows }, scratch.add(self.pitch));
        };
        if self.rows_are_pixels {
            return split::runs(&self.pixels, items).for_each(|(start, count)| strip(start, self.width, count));
        }
        let blocks = inner.size.div_ceil(self.width);
        for item in items {
            let first = item % blocks * self.width;
            strip(
                self.pixels.offsets(item / blocks * inner.size + first),
                self.width.min(inner.size - first),
                rows.size,
            );
        }
    }

    /// Takes `rows` of `width` lanes through the stages. The rings start as zeros.
    ///
    /// # Safety
    /// The ports have those rows from `start`, and `width` is at most `self.width`. `rings` is one row into this
    /// thread's scratch.
    unsafe fn strip<V: Vector, const USUAL: bool, const BACKWARD: bool>(
        &self,
        &[x, dy, out]: &[Port<V>; 3],
        start: [usize; 3],
        width: usize,
        rows: Axis<3>,
        rings: *mut V::Real,
    ) {
        let Self { reach: [below, above], depth, pitch, rows_are_pixels, .. } = *self;
        let Lrn { window, alpha, beta, k } = self.problem.lrn;
        let (weight, taps) = (alpha / window as f64, below + above + 1);
        // A lag of one pixel lets stores finish before loads that straddle them.
        let (second_lag, third_lag) = if rows_are_pixels { (1, 2) } else { (above, above + below) };
        let tap_pitch = if rows_are_pixels { 1 } else { pitch };
        let [squares, pulls, scaled] = [0, 1, 2].map(|ring| rings.wrapping_add(ring * depth * pitch));
        // A ring of channels holds exactly one window, in some order.
        let first_tap = |ring: *mut V::Real, place: usize, reach| {
            if rows_are_pixels { ring.wrapping_add(place).wrapping_sub(reach) } else { ring }
        };
        let quarters = [0.5, 0.75, 1.0].iter().position(|&usual| usual == beta).map_or(0, |index| index + 2);
        let ahead = if rows_are_pixels { [AHEAD_BYTES / size_of::<V::Real>(); 3] } else { rows.strides };
        // Where in its ring each stage's row is.
        let mut places = [0, second_lag, third_lag].map(|lag| (depth - lag) % depth * pitch);

        // SAFETY: rows are within the operands, and each ring's rows have room for whole vectors and their windows.
        vectorized!(V, unsafe {
            let (taps, quarters) = if USUAL { (USUAL_REACH[0] + USUAL_REACH[1] + 1, 3) } else { (taps, quarters) };
            let (pull_factor, weight, k) = (V::of(-2.0 * beta * weight), V::of(weight), V::of(k));
            for step in 0..rows.size + if BACKWARD { third_lag } else { second_lag } {
                for place in &mut places {
                    *place =
                        if *place + pitch >= depth * pitch { *place + pitch - depth * pitch } else { *place + pitch };
                }
                let (row, to) = (split::stepped(start, rows.strides, step), squares.add(places[0]));
                if step < rows.size {
                    for_vectors!(V, [x = row[X]], width, |lane| {
                        if rows_are_pixels {
                            x.prefetch(AHEAD_BYTES / size_of::<V::Real>());
                        }
                        let x = x.only(x.load());
                        (x * x).store(to.add(lane));
                    });
                } else if !rows_are_pixels {
                    to.write_bytes(0, pitch);
                }

                let Some(second) = step.checked_sub(second_lag) else { continue };
                let (row, sums) = (split::stepped(start, rows.strides, second), first_tap(squares, places[1], below));
                let (pulls_row, scaled_row) = (pulls.add(places[1]), scaled.add(places[1]));
                if second < rows.size {
                    for_vectors!(V, [x = row[X], dy = row[DY], out = row[OUT]], width, |lane| {
                        if !rows_are_pixels {
                            x.prefetch((second_lag + 1) * rows.strides[X]);
                        }
                        out.prefetch(ahead[OUT]);
                        let base = window_sum::<V>(sums.add(lane), taps, tap_pitch).mul_add(weight, k);
                        let (factor, inverse) = powers(base, beta, quarters);
                        if BACKWARD {
                            dy.prefetch(ahead[DY]);
                            let direct = dy.load() * factor;
                            direct.store(scaled_row.add(lane));
                            x.only(direct * x.load() * inverse).store(pulls_row.add(lane));
                        } else {
                            out.store(x.load() * factor);
                        }
                    });
                } else if !rows_are_pixels {
                    pulls_row.write_bytes(0, pitch);
                }

                let Some(third) = step.checked_sub(third_lag).filter(|_| BACKWARD) else { continue };
                let (row, sums) = (split::stepped(start, rows.strides, third), first_tap(pulls, places[2], above));
                for_vectors!(V, [x = row[X], out = row[OUT]], width, |lane| {
                    let pull = window_sum::<V>(sums.add(lane), taps, tap_pitch) * x.load();
                    out.store(pull.mul_add(pull_factor, V::load(scaled.add(places[2] + lane))));
                });
            }
        });
    }
}

/// # Safety
/// `taps` whole vectors, `pitch` apart, may be read from `first`. There is at least one.
#[inline(always)]
unsafe fn window_sum<V: Vector>(first: *const V::Real, taps: usize, pitch: usize) -> V {
    // SAFETY: the loops read taps 0 to `taps - 1`, once each.
    unsafe {
        let (mut sum, mut next, mut left) = (V::load(first), first.wrapping_add(pitch), taps - 1);
        while left >= 4 {
            let pairs =
                [V::load(next) + V::load(next.add(pitch)), V::load(next.add(2 * pitch)) + V::load(next.add(3 * pitch))];
            (sum, next, left) = (sum + (pairs[0] + pairs[1]), next.wrapping_add(4 * pitch), left - 4);
        }
        for tap in 0..left {
            sum = sum + V::load(next.add(tap * pitch));
        }
        sum
    }
}

/// `base^-beta` and `1 / base`. The usual `beta` is 2 to 4 `quarters`, which need only the fourth root.
#[inline(always)]
fn powers<V: Vector>(base: V, beta: f64, quarters: usize) -> (V, V) {
    if quarters == 0 {
        return (exp(ln(base) * V::of(-beta)), V::of(1.0) / base);
    }
    // A square that has overflowed should still give next to nothing, and not NaN.
    let base = V::of(if size_of::<V::Real>() == 4 { 1e37 } else { 1e307 }).min(base);
    let half = base.rough_inverse_sqrt();
    let rough = half * half.rough_inverse_sqrt();
    let root = rough * (base * V::of(-0.25)).mul_add((rough * rough) * (rough * rough), V::of(1.25));
    let square = root * root;
    let inverse = square * square;
    (
        if quarters == 3 {
            square * root
        } else if quarters == 2 {
            square
        } else {
            inverse
        },
        inverse,
    )
}

//! The gradient finds the winners of one row of windows, and then gathers two rows of results from that row and the one
//! before. So each result is stored once, and nothing is cleared or transposed.

use std::ops::Range;

use super::Halving;
use crate::cpu::port::{Port, vectors};
use crate::cpu::simd::{Stored, Vector, prefetch, vectorized};
use crate::op::pool::PoolProblem;
use crate::op::window::Geometry;

/// The number of a tap that no window has.
pub(super) const NO_TAP: f64 = -1.0;

/// A row of windows in scratch memory, with a margin on both sides whose windows have [`NO_TAP`].
#[derive(Clone, Copy)]
pub(super) struct Line<T> {
    /// The number of each window's winning tap, which is `4 * row + column`.
    pub winners: *mut T,
    pub gradients: *mut T,
}

impl Halving {
    /// The gradient over some rows of 2x2 windows that cover a plane exactly, and so need no scratch memory.
    pub(super) unsafe fn spread<V: Vector>(
        self,
        source: *const V::Real,
        gradients: *const V::Real,
        rows: Range<usize>,
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { geometry, x, y, .. }, port) = (self.problem, *port);
        // SAFETY: the windows tile the plane, so each has its gradient and its four results there.
        vectorized!(V, unsafe {
            for row in rows {
                let taps = self.taps::<2>(1, row);
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (_, winners) = self.search_along_row::<V, 2>(source, &taps, first);
                    let gradient: V = Stored::load_first(gradients.add(row * y.spatial[1] + first), count);
                    for (phase, number) in [(0, 0.0), (1, 4.0)] {
                        let even = V::select(winners.eq(V::of(number)), gradient, V::zero());
                        let odd = V::select(winners.eq(V::of(number + 1.0)), gradient, V::zero());
                        let at = base + (2 * row + phase) * x.spatial[1] + 2 * first;
                        store_interleaved(&port, at, 2 * count, (even, odd));
                    }
                }
            }
        })
    }

    /// Fills `line` with the windows of `row`, which has some. `gradients` is at the start of that row.
    pub(super) unsafe fn find<V: Vector, const SIDE: usize, const ALONG_ROW: bool>(
        &self,
        source: *const V::Real,
        gradients: *const V::Real,
        row: usize,
        line: Line<V::Real>,
    ) {
        let (layer, rows) = (*self, self.taps::<SIDE>(1, row));
        let PoolProblem { channels, geometry, y, .. } = layer.problem;
        // SAFETY: taps are clamped to the plane, and a line has room for whole vectors of a row's windows.
        vectorized!(V, unsafe {
            if ALONG_ROW {
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (_, winners) = layer.search_along_row::<V, SIDE>(source, &rows, first);
                    V::select(V::first(count), winners, V::of(NO_TAP)).store(line.winners.add(first));
                    <V::Real as Stored>::load_first::<V>(gradients.add(first), count).store(line.gradients.add(first));
                }
                return;
            }
            for column in 0..geometry.output[2] {
                let (taps, mut numbers) = (layer.taps::<SIDE>(2, column), [V::zero(); SIDE]);
                for (number, tap) in numbers.iter_mut().zip(taps) {
                    *number = V::of(tap.1);
                }
                for (first, count) in vectors::<V>(channels) {
                    let (_, winners) = layer.search(
                        &rows,
                        numbers,
                        #[inline(always)]
                        |row| {
                            let mut values = [V::zero(); SIDE];
                            for (value, tap) in values.iter_mut().zip(taps) {
                                *value = Stored::load_first(
                                    source.add(row + tap.0 * layer.source.spatial[2] + first),
                                    count,
                                );
                            }
                            values
                        },
                    );
                    let (at, gradient) = (column * layer.pitch + first, gradients.add(column * y.spatial[2] + first));
                    winners.store(line.winners.add(at));
                    <V::Real as Stored>::load_first::<V>(gradient, count).store(line.gradients.add(at));
                }
            }
        })
    }

    /// Writes the two rows of results where the windows of `row` start. `lines` has the row before, and this one.
    pub(super) unsafe fn gather<V: Vector, const SIDE: usize, const ALONG_ROW: bool>(
        &self,
        source: *const V::Real,
        row: usize,
        lines: [Line<V::Real>; 2],
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { channels, geometry: Geometry { input, output, pad, .. }, x, .. }, port) =
            (self.problem, *port);
        let (pitch, steps) = (self.pitch, self.source.spatial);
        // SAFETY: only rows and columns of the input are stored, and their windows lie in the lines or their margins.
        vectorized!(V, unsafe {
            // Local copies stay in registers, where captured ones are read again after each store.
            let (port, pitch) = (port, if ALONG_ROW { 1 } else { pitch });
            // The numbers of a row of windows that is missing match no winner.
            let number = |exists: bool, number: f64| if exists { number } else { f64::NAN };
            let above = V::of(number((1..=output[1]).contains(&row), 8.0));
            // The results at a padded column, or at every other one from there.
            macro_rules! sum {
                ($phase:literal, $own:ident, $column:expr, $lane:expr) => {{
                    let (at, tap) = ($column / 2 * pitch + $lane, $column % 2);
                    let own = lines[1].share::<V, SIDE>(at, pitch, $own, tap);
                    if SIDE == 3 && $phase == 0 { own + lines[0].share::<V, SIDE>(at, pitch, above, tap) } else { own }
                }};
            }
            macro_rules! phase {
                ($phase:literal) => {
                    if let Some(place) = (2 * row + $phase).checked_sub(pad[1]).filter(|&place| place < input[1]) {
                        let own = V::of(number(row < output[1], f64::from(4 * $phase)));
                        let (start, ahead) =
                            (base + place * x.spatial[1], source.wrapping_add((place + SIDE) * steps[1]));
                        if ALONG_ROW {
                            write_pairs(
                                &port,
                                start,
                                input[2],
                                ahead,
                                #[inline(always)]
                                |first| {
                                    let (even, odd) =
                                        (sum!($phase, own, 0, first + pad[2]), sum!($phase, own, 1, first));
                                    if pad[2] == 0 { (even, odd) } else { (odd, even) }
                                },
                            );
                        } else {
                            for column in 0..input[2] {
                                for (first, count) in vectors::<V>(channels) {
                                    prefetch(ahead.wrapping_add(column * steps[2] + first));
                                    let sum = sum!($phase, own, column + pad[2], first);
                                    port.store(start + column * x.spatial[2] + first, count, sum);
                                }
                            }
                        }
                    }
                };
            }
            phase!(0);
            phase!(1);
        })
    }
}

/// Stores the first `count` results of two vectors, which hold those at even and at odd columns.
///
/// # Safety
/// `port` may be written at `count` neighbours from `at`, which are at most two vectors.
#[inline(always)]
unsafe fn store_interleaved<V: Vector>(port: &Port<V>, at: usize, count: usize, (even, odd): (V, V)) {
    let (low, high) = even.interleave(odd);
    // SAFETY: the two stores cover `count` results from `at`, and no more.
    unsafe {
        port.store(at, count.min(V::LANES), low);
        if count > V::LANES {
            port.store(at + V::LANES, count - V::LANES, high);
        }
    }
}

/// Writes a row of `len` results, which `pairs` gives as those at even and at odd columns, and fetches as many `ahead`.
///
/// # Safety
/// `port` may be written at `len` neighbours from `start`.
#[inline(always)]
unsafe fn write_pairs<V: Vector>(
    port: &Port<V>,
    start: usize,
    len: usize,
    ahead: *const V::Real,
    pairs: impl Fn(usize) -> (V, V),
) {
    macro_rules! write {
        ($port:ident, $at:expr, $count:expr) => {{
            let results = pairs($at / 2);
            (0..2 * size_of::<V>())
                .step_by(64)
                .for_each(|line| prefetch(ahead.wrapping_add($at).wrapping_byte_add(line)));
            // SAFETY: these results lie within the `len` of the row.
            unsafe { store_interleaved($port, start + $at, $count, results) }
        }};
    }
    let (direct, step) = (&port.known_direct(), 2 * V::LANES);
    let whole = if port.direct().is_some() { len / step } else { 0 };
    for index in 0..whole {
        write!(direct, index * step, step);
    }
    for index in whole..len.div_ceil(step) {
        write!(port, index * step, step.min(len - index * step));
    }
}

impl<T> Line<T> {
    /// What the windows at `at`, and those before them, give to their tap in column `tap` of the row numbered `row`.
    ///
    /// # Safety
    /// A whole vector at `at`, and one `pitch` before it, lie within the line and its margins.
    #[inline(always)]
    unsafe fn share<V: Vector<Real = T>, const SIDE: usize>(self, at: usize, pitch: usize, row: V, tap: usize) -> V {
        macro_rules! won {
            ($back:expr, $number:expr) => {{
                let places = [self.winners, self.gradients].map(|part| part.wrapping_add(at).wrapping_sub($back));
                // SAFETY: the line has a margin on both sides.
                let (winners, gradients) = unsafe { (V::load(places[0]), V::load(places[1])) };
                V::select(winners.eq(row + V::of($number)), gradients, V::zero())
            }};
        }
        match tap {
            0 if SIDE == 3 => won!(0, 0.0) + won!(pitch, 2.0),
            0 => won!(0, 0.0),
            _ => won!(0, 1.0),
        }
    }
}

//! Finding the greatest tap of each window, which is all that the forward pass does.

use std::ops::Range;

use super::Halving;
use crate::cpu::pool::beats;
use crate::cpu::port::{Port, vectors};
use crate::cpu::simd::{Mask, Vector, vectorized};
use crate::op::pool::PoolProblem;
use crate::op::window::Geometry;

/// The greatest of some taps, and its number.
type Best<V> = (V, V);

#[inline(always)]
fn chosen<V: Vector>(takes_new: V::Mask, new: Best<V>, old: Best<V>) -> Best<V> {
    (V::select(takes_new, new.0, old.0), V::select(takes_new, new.1, old.1))
}

impl Halving {
    /// The position and the number of each tap of window `index`. One in the padding repeats its neighbour.
    #[inline(always)]
    pub(super) fn taps<const SIDE: usize>(&self, axis: usize, index: usize) -> [(usize, f64); SIDE] {
        let Geometry { input, pad, .. } = &self.problem.geometry;
        let mut taps = [(0, 0.0); SIDE];
        for (tap, place) in taps.iter_mut().enumerate() {
            let position = (2 * index + tap).saturating_sub(pad[axis]).min(input[axis] - 1);
            *place = (position, (position + pad[axis] - 2 * index) as i32 as f64);
        }
        taps
    }

    /// The first greatest tap of a vector of windows, given how to load each of their rows.
    #[inline(always)]
    pub(super) fn search<V: Vector, const SIDE: usize>(
        &self,
        rows: &[(usize, f64); SIDE],
        columns: [V; SIDE],
        load: impl Fn(usize) -> [V; SIDE],
    ) -> Best<V> {
        macro_rules! search {
            (|$new:ident, $best:ident| $wins:expr) => {{
                let (mut window, mut sum) = ((V::zero(), V::zero()), V::zero());
                for (index, &(row, number)) in rows.iter().enumerate() {
                    let values = load(row * self.source.spatial[1]);
                    let (mut line, mut line_sum) = ((values[0], columns[0]), values[0]);
                    for tap in 1..SIDE {
                        let ($new, $best) = (values[tap], line.0);
                        (line, line_sum) = (chosen($wins, ($new, columns[tap]), line), line_sum + $new);
                    }
                    let (line, $new, $best) = ((line.0, line.1 + V::of(4.0 * number)), line.0, window.0);
                    (window, sum) =
                        if index == 0 { (line, line_sum) } else { (chosen($wins, line, window), sum + line_sum) };
                }
                (window, sum)
            }};
        }
        let (window, sum) = search!(|new, best| best.lt(new));
        if sum.is_nan().bits() == 0 {
            return window;
        }
        search!(|new, best| beats(new, best, self.propagate_nan)).0
    }

    /// The windows from column `first`, with a lane for each.
    #[inline(always)]
    pub(super) unsafe fn search_along_row<V: Vector, const SIDE: usize>(
        &self,
        source: *const V::Real,
        rows: &[(usize, f64); SIDE],
        first: usize,
    ) -> Best<V> {
        let Geometry { input, pad, .. } = &self.problem.geometry;
        let (before, end) = (pad[2].saturating_sub(2 * first), input[2] + pad[2] - 2 * first);
        let source = source.wrapping_add(2 * first).wrapping_sub(pad[2]);
        let mut columns = [V::zero(); SIDE];
        for (tap, number) in columns.iter_mut().enumerate() {
            *number = V::of(tap as f64);
        }
        macro_rules! search {
            (|$from:ident, $at:ident| $load:expr, |$values:ident| $mend:expr) => {
                self.search(
                    rows,
                    columns,
                    #[inline(always)]
                    |row| {
                        let mut $values = [V::zero(); SIDE];
                        let mut loaded = [V::zero(); 4];
                        for (part, loaded) in loaded[..2 * SIDE - 2].iter_mut().enumerate() {
                            let $at = part % 2 * V::LANES + part / 2 * 2;
                            let $from = source.wrapping_add(row + $at);
                            // SAFETY: the lanes that are loaded lie within the row.
                            *loaded = unsafe { $load };
                        }
                        $values[SIDE - 1] = loaded[2].deinterleave(loaded[3]).0;
                        ($values[0], $values[1]) = loaded[0].deinterleave(loaded[1]);
                        $mend;
                        $values
                    },
                )
            };
        }
        if before == 0 && end >= 2 * V::LANES + 2 * (SIDE - 2) {
            return search!(|from, at| V::load(from), |values| {});
        }
        let (inside, has_first) = (((1u64 << end.min(63)) - 1) & !(before as u64), V::mask(!(before as u32)));
        columns[0] = V::select(has_first, columns[0], columns[1]);
        search!(|from, at| V::load_masked(from, V::mask((inside >> at) as u32)), |values| {
            values[0] = V::select(has_first, values[0], values[1]);
            for tap in 1..SIDE {
                let lanes = V::first(((end + 1 - tap) / 2).min(V::LANES));
                values[tap] = V::select(lanes, values[tap], values[tap - 1]);
            }
        })
    }

    /// The forward pass over some rows of a plane.
    pub(super) unsafe fn maxima<V: Vector, const SIDE: usize>(
        self,
        source: *const V::Real,
        rows: Range<usize>,
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { geometry, y, .. }, port) = (self.problem, *port);
        // SAFETY: the search stays within the plane, and `count` keeps each store within its row.
        vectorized!(V, unsafe {
            for row in rows {
                let taps = self.taps::<SIDE>(1, row);
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (best, _) = self.search_along_row::<V, SIDE>(source, &taps, first);
                    port.store(base + row * y.spatial[1] + first, count, best);
                }
            }
        })
    }
}

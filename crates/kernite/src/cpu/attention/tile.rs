//! The register tiles of a panel's products.
//!
//! Their depth is often just a head's width, too little to pay for the tables of offsets and the general stores of
//! `gemm`'s tiles. These know that two of their operands are panels.

use crate::cpu::ahead::Fetcher;
use crate::cpu::simd::{Real, Vector, vectorized};

/// The rows of most tiles.
pub(super) const HEIGHT: usize = 6;

/// The queries of a panel, which are as many vectors as a tile has room for.
#[inline(always)]
pub(super) const fn breadth<V: Vector>() -> usize {
    V::REGISTERS / 8 * V::LANES
}

/// `count` rows of `width` elements, `pitch` apart.
#[derive(Clone, Copy)]
pub(super) struct Rows<T> {
    pub start: *const T,
    pub pitch: usize,
    pub count: usize,
    pub width: usize,
}

impl<T: Real> Rows<T> {
    pub fn part(self, first: usize, count: usize) -> Self {
        Self { start: self.start.wrapping_add(first * self.pitch), count, ..self }
    }

    /// Gives panel `to`, or if it `adds` adds to it, the product of these rows and panel `from`.
    ///
    /// `to` has a row for each of these rows, and `from` one for each column. `TRANSPOSED` swaps those.
    ///
    /// # Safety
    /// The rows are valid. The panels are initialised for `queries` in whole vectors, `to` only if it `adds`.
    pub unsafe fn multiply<V: Vector<Real = T>, const TRANSPOSED: bool>(
        self,
        panels: [*mut T; 2],
        queries: usize,
        adds: bool,
        fetcher: &mut Fetcher<'_>,
    ) {
        macro_rules! widths {
            ($($vectors:literal)*) => {$(
                if const { $vectors * V::LANES <= breadth::<V>() } && queries.div_ceil(V::LANES) == $vectors {
                    // SAFETY: the panels have that many vectors.
                    return unsafe { self.sweep::<V, TRANSPOSED, $vectors>(panels, adds, fetcher) };
                }
            )*};
        }
        widths!(1 2 3 4);
        unreachable!("no panel has {queries} queries")
    }

    /// # Safety
    /// As for [`multiply`](Self::multiply).
    unsafe fn sweep<V: Vector<Real = T>, const TRANSPOSED: bool, const VECTORS: usize>(
        self,
        [from, mut to]: [*mut T; 2],
        adds: bool,
        fetcher: &mut Fetcher<'_>,
    ) {
        vectorized!(V, {
            let ([mut left, depth], steps) = if TRANSPOSED {
                ([self.width, self.count], [1, self.pitch])
            } else {
                ([self.count, self.width], [self.pitch, 1])
            };
            let mut start = self.start;
            macro_rules! heights {
                ($($rows:expr),*) => {$(
                    // Two rows would wait for their own sums, so eight go as four and four.
                    while left >= $rows && ($rows, left) != (HEIGHT, 8) {
                        fetcher.step();
                        // SAFETY: that many rows of the result are left.
                        unsafe { tile::<V, { $rows }, VECTORS>((start, steps), [from, to], depth, adds) };
                        (start, to) = (start.wrapping_add($rows * steps[0]), to.wrapping_add($rows * breadth::<V>()));
                        left -= $rows;
                    }
                )*};
            }
            heights!(HEIGHT, 4, 2, 1);
        });
    }
}

/// # Safety
/// `left` has `ROWS` by `depth` elements at those steps, `from` has `depth` rows and `to` has `ROWS`.
#[inline(always)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    (left, [row_step, depth_step]): (*const V::Real, [usize; 2]),
    [from, to]: [*mut V::Real; 2],
    depth: usize,
    adds: bool,
) {
    let (mut sums, at) =
        ([[V::zero(); VECTORS]; ROWS], |row: usize, vector: usize| row * breadth::<V>() + vector * V::LANES);
    // SAFETY: every index is below one of those counts.
    unsafe {
        for step in 0..depth {
            let mut right = [V::zero(); VECTORS];
            for (vector, right) in right.iter_mut().enumerate() {
                *right = V::load(from.add(at(step, vector)));
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = V::splat(*left.add(row * row_step + step * depth_step));
                for (sum, right) in sums.iter_mut().zip(right) {
                    *sum = factor.mul_add(right, *sum);
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (vector, &sum) in sums.iter().enumerate() {
                // The old value comes last, so that a large one does not round each of the products.
                let to = to.add(at(row, vector));
                V::store(if adds { V::load(to) + sum } else { sum }, to);
            }
        }
    }
}

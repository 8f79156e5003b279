//! Register tiles for products that fill a vector along only one of their three indices.
//!
//! Three matrices meet: [`IMAGE`] has a row and a lane index, [`ALONG`] a filter and a lane index, and [`ACROSS`] a
//! filter and a row index. Any one of them is summed from the other two. Every index is a table of offsets, so the rows
//! of the image may overlap, as windows do.

use super::product::LATENCY;
use crate::cpu::simd::{MAX_LANES, Real, Vector, vectorized};

pub(in crate::cpu) const IMAGE: usize = 0;
pub(in crate::cpu) const ALONG: usize = 1;
pub(in crate::cpu) const ACROSS: usize = 2;

/// One value of an index: its offset in each matrix, in elements.
pub(in crate::cpu) type Entry = [u32; 3];

/// The sides of the tiles: entries that take a load for each step of the sum, by those that share it.
const DOTS: [[usize; 2]; 5] = [[3, 4], [3, 3], [4, 2], [8, 1], [1, 8]];
const MULTIPLES: [[usize; 2]; 5] = [[2, 6], [3, 3], [4, 2], [8, 1], [1, 8]];

/// A deeper sum than this outlasts the stores of the tile before.
const SHALLOW: usize = 32;

/// The lane index goes through runs of neighbours, a vector at a time.
pub(in crate::cpu) struct Runs<'a, T> {
    pub matrices: [*mut T; 3],
    pub filters: &'a [Entry],
    pub rows: &'a [Entry],
    /// First `whole` full vectors, and then the ends of the runs, of `rest` lanes each.
    pub vectors: &'a [Entry],
    pub whole: usize,
    pub rest: usize,
}

/// The best tile for adding to `written`, and its cost in vector multiplications.
pub(in crate::cpu) fn tile(written: usize, [filters, rows, vectors]: [f64; 3]) -> (usize, f64) {
    // The loads of a step and the work on each sum at the end.
    let (sides, depth, [first_load, second_load], ending) = match written {
        ACROSS => ([rows, filters], vectors, [1.6, 1.6], 9.0),
        ALONG => ([vectors, filters], rows, [1.6, 1.0], 5.0),
        _ => ([vectors, rows], filters, [1.6, 1.0], 5.0),
    };
    let cost = |[first, second]: [usize; 2]| {
        let (products, [first, second]) = ((first * second).max(LATENCY) as f64, [first as f64, second as f64]);
        let step = (1.1 * products).max(2.0 + first * first_load + second * second_load);
        (sides[0] / first).ceil() * (sides[1] / second).ceil() * (depth * step + 30.0 + ending * products)
    };
    let costs = if written == ACROSS { DOTS } else { MULTIPLES }.map(cost).into_iter().enumerate();
    costs.fold((0, f64::INFINITY), |best, next| if next.1 < best.1 { next } else { best })
}

impl<T: Real> Runs<'_, T> {
    /// Adds the product of the other two matrices to `written`.
    ///
    /// # Safety
    /// No table is empty. Each matrix is initialised at every sum of its two offsets, and for a whole vector from there
    /// if it has the lane index. Nothing else uses `written` meanwhile.
    pub unsafe fn add_to<V: Vector<Real = T>>(&self, written: usize) {
        let sizes = [self.filters.len(), self.rows.len(), self.vectors.len()].map(|len| len as f64);
        macro_rules! each_tile {
            ($($index:literal)*) => {
                match (tile(written, sizes).0, written) {
                    $(
                        ($index, ACROSS) => Self::dots::<V, { DOTS[$index][0] }, { DOTS[$index][1] }>,
                        ($index, ALONG) => Self::multiples::<V, { MULTIPLES[$index][0] }, { MULTIPLES[$index][1] }, ALONG>,
                        ($index, _) => Self::multiples::<V, { MULTIPLES[$index][0] }, { MULTIPLES[$index][1] }, IMAGE>,
                    )*
                    _ => unreachable!("every tile is listed"),
                }
            };
        }
        // SAFETY: both loops have this function's contract.
        unsafe { each_tile!(0 1 2 3 4)(self) }
    }

    /// Where `matrix` has the first `N` entries. A short tile repeats its last entry, and does not store the copies.
    #[inline(always)]
    fn starts<const N: usize>(&self, matrix: usize, entries: &[Entry]) -> [*mut T; N] {
        let mut starts = [self.matrices[matrix]; N];
        for (index, start) in starts.iter_mut().enumerate() {
            *start = start.wrapping_add(entries[index.min(entries.len() - 1)][matrix] as usize);
        }
        starts
    }

    /// Sums over the lanes.
    ///
    /// # Safety
    /// As for [`add_to`](Self::add_to).
    unsafe fn dots<V: Vector<Real = T>, const ROWS: usize, const FILTERS: usize>(&self) {
        let (whole, ends) = self.vectors.split_at(self.whole);
        vectorized!(V, {
            let mask = V::first(self.rest);
            for filters in self.filters.chunks(FILTERS) {
                let right = self.starts::<FILTERS>(ALONG, filters);
                for rows in self.rows.chunks(ROWS) {
                    let (left, mut sums) = (self.starts::<ROWS>(IMAGE, rows), [[V::zero(); ROWS]; FILTERS]);
                    // SAFETY: both matrices hold a whole vector at each entry.
                    unsafe {
                        for at in whole {
                            let at = [at[IMAGE] as usize, at[ALONG] as usize];
                            let load = inlined!(|from| V::load(from));
                            step(&mut sums, left, right, at, load, load);
                        }
                        for at in ends {
                            let at = [at[IMAGE] as usize, at[ALONG] as usize];
                            let load = inlined!(|from| V::select(mask, V::load(from), V::zero()));
                            step(&mut sums, left, right, at, load, load);
                        }
                    }
                    let totals = add_lanes(sums.as_flattened());
                    for (totals, filter) in totals.chunks(ROWS).zip(filters) {
                        for (&total, row) in totals.iter().zip(rows) {
                            // SAFETY: the filter and the row name an element of the written matrix.
                            unsafe { *self.matrices[ACROSS].add((filter[ACROSS] + row[ACROSS]) as usize) += total };
                        }
                    }
                }
            }
        })
    }

    /// Sums multiples of the vectors of the other matrix that has lanes.
    ///
    /// # Safety
    /// As for [`add_to`](Self::add_to).
    unsafe fn multiples<V: Vector<Real = T>, const VECTORS: usize, const SCALARS: usize, const WRITTEN: usize>(&self) {
        let (read, kept, depth) =
            if WRITTEN == ALONG { (IMAGE, self.filters, self.rows) } else { (ALONG, self.rows, self.filters) };
        vectorized!(V, {
            let all = V::splat(bytemuck::pod_read_unaligned(&[u8::MAX; 8][..size_of::<T>()]));
            let some = V::select(V::first(self.rest), all, V::zero());
            // A load that partly overlaps a recent store waits for it, so shallow tiles take rows that lie far apart.
            let tiles = kept.len().div_ceil(SCALARS);
            let (advance, apart) = if WRITTEN == IMAGE && depth.len() < SHALLOW { (1, tiles) } else { (SCALARS, 1) };
            for first in (0..tiles).map(|tile| tile * advance) {
                let (mut scalars, count) = ([kept[first]; SCALARS], (kept.len() - first).div_ceil(apart));
                scalars.iter_mut().zip(kept[first..].iter().step_by(apart)).for_each(|(to, entry)| *to = *entry);
                let (right, starts) =
                    (self.starts::<SCALARS>(ACROSS, &scalars), self.starts::<SCALARS>(WRITTEN, &scalars));
                for (index, vectors) in self.vectors.chunks(VECTORS).enumerate() {
                    let (left, mut sums) = (self.starts::<VECTORS>(read, vectors), [[V::zero(); VECTORS]; SCALARS]);
                    for at in depth {
                        let at = [at[read] as usize, at[ACROSS] as usize];
                        // SAFETY: each entry names a vector of the one matrix and an element of the other.
                        let loads = unsafe { (inlined!(|from| V::load(from)), inlined!(|from| V::splat(*from))) };
                        step(&mut sums, left, right, at, loads.0, loads.1);
                    }
                    let whole = self.whole.saturating_sub(index * VECTORS);
                    #[expect(clippy::needless_range_loop, reason = "constant bounds keep the sums in registers")]
                    for vector in 0..VECTORS {
                        let Some(entry) = vectors.get(vector) else { break };
                        let lanes = if vector < whole { all } else { some };
                        for (scalar, start) in starts.iter().enumerate() {
                            let (to, sum) = (start.wrapping_add(entry[WRITTEN] as usize), sums[scalar][vector]);
                            if scalar < count {
                                // SAFETY: a whole vector lies there, and the lanes past the run keep their values.
                                unsafe { (V::load(to) + sum.and_bits(lanes)).store(to) };
                            }
                        }
                    }
                }
            }
        })
    }
}

/// A closure that is compiled with its caller's instructions.
macro_rules! inlined {
    (|$from:ident| $body:expr) => {
        std::convert::identity(
            #[inline(always)]
            |$from: *const V::Real| $body,
        )
    };
}
use inlined;

/// Adds the product of each left and each right vector to a sum of its own.
#[inline(always)]
fn step<V: Vector, const LEFT: usize, const RIGHT: usize>(
    sums: &mut [[V; LEFT]; RIGHT],
    left: [*mut V::Real; LEFT],
    right: [*mut V::Real; RIGHT],
    at: [usize; 2],
    load_left: impl Fn(*const V::Real) -> V,
    load_right: impl Fn(*const V::Real) -> V,
) {
    let mut lefts = [V::zero(); LEFT];
    for (vector, start) in lefts.iter_mut().zip(left) {
        *vector = load_left(start.wrapping_add(at[0]));
    }
    for (sums, start) in sums.iter_mut().zip(right) {
        let right = load_right(start.wrapping_add(at[1]));
        for (sum, left) in sums.iter_mut().zip(lefts) {
            *sum = left.mul_add(right, *sum);
        }
    }
}

/// The sum of each vector's lanes, for at most [`MAX_LANES`] vectors. They share the shuffles.
#[inline(always)]
pub(super) fn add_lanes<V: Vector>(vectors: &[V]) -> [V::Real; MAX_LANES] {
    let (mut level, mut len) = ([V::zero(); MAX_LANES], vectors.len());
    level[..len].copy_from_slice(vectors);
    for _ in 0..V::LANES.ilog2() {
        for pair in 0..len.div_ceil(2) {
            let (even, odd) = level[2 * pair].deinterleave(level[(2 * pair + 1).min(len - 1)]);
            level[pair] = even + odd;
        }
        len = len.div_ceil(2);
    }
    let mut totals = V::zero().lanes();
    for (totals, vector) in totals.chunks_mut(V::LANES).zip(&level[..len]) {
        totals.copy_from_slice(&vector.lanes()[..V::LANES]);
    }
    totals
}

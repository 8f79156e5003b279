//! The innermost loop: a tile of sums that stays in registers.

use super::Product;
use super::finish::{Finish, add, store_some};
use crate::cpu::ahead::{Fetcher, LINE_BYTES};
use crate::cpu::simd::{Real, Stored, Vector, prefetch, vectorized};

/// The steps along the depth between two bursts of fetching.
pub(super) const STRETCH: usize = 32;

/// The fields of a [`Product`] for some rows of one panel.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a, T> {
    pub a_rows: &'a [usize],
    pub c_rows: &'a [usize],
    pub b: *const T,
    pub c: *mut T,
    /// The first column, and how many there are.
    pub column: usize,
    pub columns: usize,
    /// One that fits a tile. With it `alpha` is 1 and `beta` 0 or 1.
    pub finish: Option<&'a Finish<T>>,
}

/// Adds up the tiles of `ROWS` by `VECTORS` that cover a panel.
///
/// # Safety
/// The product meets the conditions of [`Product::run`], and the panel is some of its rows in one of its panels.
/// `columns` ends within the last of the `VECTORS`.
type Tiles<T> = unsafe fn(&Product<'_, T>, &Panel<'_, T>, &mut Fetcher<'_>);

/// The most rows that a tile of `vectors` can have. It is even.
pub(super) const fn max_rows(registers: usize, vectors: usize, lanewise: bool) -> usize {
    // With an odd number of vectors, the compiler broadcasts every row's element before it uses any.
    let each = if lanewise { vectors } else { vectors.next_multiple_of(2) };
    let fitting = ((registers - 1 - vectors) / each) & !1;
    // Each row takes a general register too.
    if fitting < 8 { fitting } else { 8 }
}

pub(super) const fn max_vectors(registers: usize) -> usize {
    registers / 8
}

/// The loop for an even number of `rows`.
pub(super) fn select<V: Vector, const LANEWISE: bool>(rows: usize, vectors: usize) -> Tiles<V::Real> {
    macro_rules! shapes {
        ($($vectors:literal: $($rows:literal)*;)*) => {$($(
            if const { $vectors <= max_vectors(V::REGISTERS) && $rows <= max_rows(V::REGISTERS, $vectors, LANEWISE) } {
                if (rows, vectors) == ($rows, $vectors) {
                    return tiles::<V, $rows, $vectors, LANEWISE>;
                }
            }
        )*)*};
    }
    shapes!(4: 6 4 2; 3: 8 6 4 2; 2: 8 6 4 2; 1: 8 6 4 2;);
    unreachable!("no tile has {rows} rows of {vectors} vectors")
}

/// # Safety
/// See [`Tiles`].
unsafe fn tiles<V: Vector, const ROWS: usize, const VECTORS: usize, const LANEWISE: bool>(
    product: &Product<'_, V::Real>,
    panel: &Panel<'_, V::Real>,
    fetcher: &mut Fetcher<'_>,
) {
    vectorized!(V, {
        let ((a_tiles, a_rest), (c_tiles, c_rest)) = (panel.a_rows.as_chunks(), panel.c_rows.as_chunks());
        // A short tile repeats its last row.
        let filled = |rest: &[usize]| std::array::from_fn(|row| rest[row.min(rest.len() - 1)]);
        let short = (!a_rest.is_empty()).then(|| [filled(a_rest), filled(c_rest)]);
        let Product { alpha, beta, .. } = *product;
        let adds = (alpha == Real::ONE && (beta == Real::ZERO || beta == Real::ONE)).then_some(beta == Real::ONE);
        for number in 0.. {
            let (a_rows, c_rows, height): (&[usize; ROWS], &[usize; ROWS], _) =
                match (a_tiles.get(number), c_tiles.get(number), &short) {
                    (Some(a_rows), Some(c_rows), _) => (a_rows, c_rows, ROWS),
                    (.., Some([a_rows, c_rows])) if number == a_tiles.len() => (a_rows, c_rows, a_rest.len()),
                    _ => break,
                };
            let mut a = [product.a; ROWS];
            for row in 0..ROWS {
                a[row] = a[row].wrapping_add(a_rows[row]);
                for vector in 0..VECTORS {
                    if (vector * size_of::<V>()).is_multiple_of(LINE_BYTES) {
                        prefetch(panel.c.wrapping_add(c_rows[row] + vector * V::LANES));
                    }
                }
            }
            // SAFETY: `a` and `c_rows` are rows of the panel, whose width takes `VECTORS`.
            unsafe {
                let sums = sum::<V, ROWS, VECTORS, LANEWISE>(product, a, panel.b, fetcher);
                match adds {
                    Some(adds) => store(panel, sums, c_rows, adds),
                    None => blend(product, panel, sums, &c_rows[..height]),
                }
            }
        }
    })
}

/// # Safety
/// Each of `a` has an element, or if `LANEWISE` a vector, at each offset in `a_depth`. `b` has as many rows, `b_pitch`
/// apart, of `VECTORS` whole vectors. All are initialised.
#[inline(always)]
unsafe fn sum<V: Vector, const ROWS: usize, const VECTORS: usize, const LANEWISE: bool>(
    product: &Product<'_, V::Real>,
    a: [*const V::Real; ROWS],
    mut b: *const V::Real,
    fetcher: &mut Fetcher<'_>,
) -> [[V; VECTORS]; ROWS] {
    let (mut sums, mut depth, b_pitch) = ([[V::zero(); VECTORS]; ROWS], product.a_depth, product.b_pitch);
    while !depth.is_empty() {
        let stretch;
        (stretch, depth) = depth.split_at(if fetcher.is_done() { depth.len() } else { STRETCH.min(depth.len()) });
        fetcher.step();
        for &offset in stretch {
            let mut right = [V::zero(); VECTORS];
            for (vector, right) in right.iter_mut().enumerate() {
                // SAFETY: `b` moves on by a row for each offset, and this is one of the row's vectors.
                *right = unsafe { V::load(b.add(vector * V::LANES)) };
            }
            for (sums, a) in sums.iter_mut().zip(&a) {
                // SAFETY: the offset is from `a_depth`.
                let left = unsafe { if LANEWISE { V::load(a.add(offset)) } else { V::splat(*a.add(offset)) } };
                for (sum, right) in sums.iter_mut().zip(&right) {
                    *sum = left.mul_add(*right, *sum);
                }
            }
            b = b.wrapping_add(b_pitch);
        }
    }
    sums
}

/// A row that repeats is stored again, with the same values.
///
/// # Safety
/// At each offset in `rows`, `panel.c` has `columns` elements that no other thread uses. They end within the last
/// vector, and are initialised if it `adds`.
#[inline(always)]
unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
    &Panel { c, column, columns, finish, .. }: &Panel<'_, V::Real>,
    mut sums: [[V; VECTORS]; ROWS],
    rows: &[usize; ROWS],
    adds: bool,
) {
    let last = columns - (VECTORS - 1) * V::LANES;
    // SAFETY: `last` stops at each row's `columns`, in `c` and in what the finish reads.
    unsafe {
        if adds {
            add(&mut sums, c, (rows, usize::MAX), last);
        }
        if let Some(finish) = finish {
            finish.apply(&mut sums, (rows, column), last);
        }
        for (sums, row) in sums.iter().zip(rows) {
            for (vector, sum) in sums.iter().enumerate() {
                store_some(*sum, c.add(row + vector * V::LANES), if vector + 1 < VECTORS { V::LANES } else { last });
            }
        }
    }
}

/// # Safety
/// As for [`store`], where no row repeats, and `c` is initialised unless `beta` is 0.
#[inline(always)]
unsafe fn blend<V: Vector, const ROWS: usize, const VECTORS: usize>(
    &Product { alpha, beta, .. }: &Product<'_, V::Real>,
    &Panel { c, columns, .. }: &Panel<'_, V::Real>,
    sums: [[V; VECTORS]; ROWS],
    c_rows: &[usize],
) {
    let last = columns - (VECTORS - 1) * V::LANES;
    // A copy, so that the loop that indexes it does not keep the sums in memory.
    let sums = std::hint::black_box(sums);
    for (sums, &row) in sums.iter().zip(c_rows) {
        for (vector, &sum) in sums.iter().enumerate() {
            let count = if vector + 1 < VECTORS { V::LANES } else { last };
            // SAFETY: `count` stops at the row's `columns`, which are read only if `beta` is not 0.
            unsafe {
                let (to, mut value) = (c.add(row + vector * V::LANES), sum * V::splat(alpha));
                if beta != V::Real::ZERO {
                    value = V::splat(beta).mul_add(Stored::load_first(to.cast_const(), count), value);
                }
                Stored::store_first(value, to, count);
            }
        }
    }
}

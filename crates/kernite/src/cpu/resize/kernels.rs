//! The vector loops of resizing: weighted sums of evenly spaced lines.

use std::ops::Range;

use super::table::Table;
use crate::cpu::simd::{Real, Stored, Vector, vectorized};
use crate::cpu::transfer::Vectors;

/// How a sum is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Store {
    Plain,
    /// Past the cache. Lines must be whole, aligned vectors.
    Streamed,
    Added,
}

/// # Safety
/// As for [`mix`], with `K` weights.
#[inline(always)]
unsafe fn weigh<V: Vector, const K: usize>(
    from: Vectors<V::Real>,
    (weights, factor): (&[V::Real], V::Real),
    (to, len): (*mut V::Real, usize),
    store: Store,
) {
    let mut splats = [V::zero(); K];
    for (tap, splat) in splats.iter_mut().enumerate() {
        *splat = V::splat(weights[tap] * factor);
    }
    macro_rules! vector {
        ($lane:expr, $count:expr, $store:expr) => {
            // SAFETY: these lanes are within each line.
            unsafe {
                let (from, pitch, to) = (from.start.add($lane), from.pitch, to.add($lane));
                let mut sum = splats[0] * Stored::load_first(from, $count);
                for (tap, splat) in splats[1..].iter().enumerate() {
                    sum = splat.mul_add(Stored::load_first(from.add((tap + 1) * pitch), $count), sum);
                }
                match $store {
                    Store::Plain => Stored::store_first(sum, to, $count),
                    Store::Streamed => sum.stream(to),
                    Store::Added => Stored::store_first(sum + Stored::load_first(to, $count), to, $count),
                }
            }
        };
    }
    let mut lane = 0;
    while lane + 2 * V::LANES <= len {
        vector!(lane, V::LANES, store);
        vector!(lane + V::LANES, V::LANES, store);
        lane += 2 * V::LANES;
    }
    if lane + V::LANES <= len {
        vector!(lane, V::LANES, store);
        lane += V::LANES;
    }
    if lane < len {
        vector!(lane, len - lane, if store == Store::Added { store } else { Store::Plain });
    }
}

/// Stores in `to` the sum of a line of `from` for each of the `weights`, times that and their common factor.
///
/// # Safety
/// `from` has that many lines of `len` elements, and `to` one, apart from them.
#[inline(always)]
unsafe fn mix<V: Vector>(
    mut from: Vectors<V::Real>,
    (mut weights, factor): (&[V::Real], V::Real),
    to: (*mut V::Real, usize),
    mut store: Store,
) {
    // SAFETY: each step takes the next lines.
    unsafe {
        while weights.len() > 4 {
            let first = if store == Store::Added { store } else { Store::Plain };
            weigh::<V, 4>(from, (weights, factor), to, first);
            (from.start, weights, store) = (from.start.add(4 * from.pitch), &weights[4..], Store::Added);
        }
        match weights.len() {
            0 if store == Store::Added => {}
            0 => to.0.write_bytes(0, to.1),
            1 => weigh::<V, 1>(from, (weights, factor), to, store),
            2 => weigh::<V, 2>(from, (weights, factor), to, store),
            3 => weigh::<V, 3>(from, (weights, factor), to, store),
            _ => weigh::<V, 4>(from, (weights, factor), to, store),
        }
    }
}

/// Mixes rows that are each `lines` of `len` elements. `from` has the first row's, `between_rows` before the next.
///
/// # Safety
/// `from` has a row for each weight, and `to` holds one, without gaps.
pub(super) unsafe fn mix_rows<V: Vector>(
    (from, between_rows): (Vectors<V::Real>, usize),
    weights: (&[V::Real], V::Real),
    to: *mut V::Real,
    [lines, len]: [usize; 2],
    store: Store,
) {
    // SAFETY: each line lies in its rows.
    vectorized!(V, unsafe {
        for line in 0..lines {
            let from = Vectors::new::<V>(from.start.wrapping_add(line * from.pitch), between_rows);
            mix::<V>(from, weights, (to.add(line * len), len), store);
        }
    });
}

/// Stores a line of `len` elements for each of `results`. `from` has a line for each pixel from `first_pixel` on.
///
/// # Safety
/// Those are all the pixels that the results read, and `to` has their lines, apart from them.
pub(super) unsafe fn mix_columns<V: Vector>(
    (from, first_pixel): (Vectors<V::Real>, usize),
    table: &Table<V::Real>,
    (to, results): (Vectors<V::Real>, Range<usize>),
    len: usize,
    store: Store,
) {
    // SAFETY: the lines are those of the table's taps. A result with none reads nothing.
    vectorized!(V, unsafe {
        for (line, result) in results.enumerate() {
            let (pixel, weights) = table.taps(result);
            let start = from.start.wrapping_add(pixel.saturating_sub(first_pixel) * from.pitch);
            mix::<V>(Vectors { start, ..from }, (weights, V::Real::ONE), (to.start.add(line * to.pitch), len), store);
        }
    });
}

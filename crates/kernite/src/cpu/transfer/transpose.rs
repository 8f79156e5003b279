//! Turning squares of elements in registers.

use super::element::load_alternate;
use crate::cpu::simd::{MAX_LANES, Stored, Vector, vectorized};

/// Has `store` take the first `columns` columns of the square whose first `rows` rows `load` gives. The rest is 0.
#[inline(always)]
pub(super) fn turn<V: Vector>([rows, columns]: [usize; 2], load: impl Fn(usize) -> V, store: impl Fn(usize, V)) {
    let mut square = [V::zero(); MAX_LANES];
    // Spelled out, which keeps the square in registers.
    macro_rules! unrolled {
        ($($line:literal)*) => {
            $(if $line < V::LANES && $line < rows {
                square[$line] = load($line);
            })*
            V::transpose(&mut square);
            $(if $line < V::LANES && $line < columns {
                store($line, square[$line]);
            })*
        };
    }
    unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
}

/// Turns up to one vector's count of `rows`, each of `len` elements, into `len` rows of `width` elements. Those past
/// `rows` are 0. It reads every `STEP`th element of a row.
///
/// # Safety
/// Each pointer, with the pitch of its rows, is valid for its rectangle. `width` is at most `V::LANES`. `STEP` is 1,
/// or 2 for the vector's own type.
pub(super) unsafe fn transpose_strip<V: Vector, S: Stored<Wide = V::Real>, const STEP: usize>(
    (from, from_pitch): (*const S, usize),
    (to, to_pitch): (*mut V::Real, usize),
    [rows, len, width]: [usize; 3],
) {
    vectorized!(V, {
        for first in (0..len).step_by(V::LANES) {
            // A last square overlaps the one before, which spares it the masks.
            let first = if rows == V::LANES { first.min(len.saturating_sub(V::LANES)) } else { first };
            let (from, to) = (from.wrapping_add(STEP * first), to.wrapping_add(first * to_pitch));
            let count = V::LANES.min(len - first);
            macro_rules! square {
                ($rows:expr, $count:expr, $width:expr) => {
                    turn::<V>(
                        [$rows, $count],
                        // SAFETY: `turn` asks only for the rows that there are.
                        #[inline(always)]
                        |row| unsafe {
                            let from = from.add(row * from_pitch);
                            if STEP == 1 { S::load_first(from, $count) } else { load_alternate(from.cast(), $count) }
                        },
                        // SAFETY: and gives only the `count` columns that were loaded.
                        #[inline(always)]
                        |row, value| unsafe { Stored::store_first(value, to.add(row * to_pitch), $width) },
                    )
                };
            }
            if rows == V::LANES && count == V::LANES {
                square!(V::LANES, V::LANES, V::LANES);
            } else {
                square!(rows, count, width);
            }
        }
    })
}

//! Adding up the parts of a sum that was split among tasks, in a fixed order.

use crate::backend::Address;
use crate::cpu::blocks::Cut;
use crate::cpu::cost;
use crate::cpu::simd::{Vector, vectorized};
use crate::cpu::threads::parallel_for;

/// Adding one vector of a part, which one core stored and another loads, in the units of [`cost`].
pub(super) const ADDING: f64 = 2.0 * cost::MEMORY;

/// Adds the later of `parts` arrays, each of `len` elements and one after another, to the first.
///
/// # Safety
/// `start` has `parts * len` initialised elements that no other thread uses, and `len` is a whole number of vectors.
/// Gaps that no task wrote are added like the rest.
pub(super) unsafe fn add_up<V: Vector>(start: Address, len: usize, parts: usize) {
    let pieces = Cut { len, size: (1 << 16) / parts.next_power_of_two().min(1 << 8) };
    parallel_for(pieces.count(), |piece, _| {
        let (start, piece) = (start.pointer::<V::Real>(), pieces.get(piece));
        vectorized!(V, {
            for part in 1..parts {
                for at in piece.clone().step_by(V::LANES) {
                    // SAFETY: a piece is whole vectors below `len`, and only this task touches it in any part.
                    unsafe { (V::load(start.add(at)) + V::load(start.add(part * len + at))).store(start.add(at)) };
                }
            }
        });
    });
}

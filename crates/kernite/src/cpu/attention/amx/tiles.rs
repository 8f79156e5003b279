//! Products of matrices on AMX's tiles.

use std::arch::asm;

use super::matrix::{Matrix, SIDE, WORDS};
use crate::cpu::ahead::Fetcher;
use crate::cpu::simd::amx::Tiles;

/// Gives `sums`, or if it `adds` adds to it, the product of `left`, whose words pair its columns, and `right`, whose
/// words pair its rows.
///
/// # Safety
/// The sizes are multiples of [`SIDE`], `depth` is not 0, and the matrices have them.
pub(super) unsafe fn multiply(
    _: &Tiles,
    (sums, adds): (Matrix, bool),
    [left, right]: [Matrix; 2],
    [rows, columns, depth]: [usize; 3],
    fetcher: &mut Fetcher<'_>,
) {
    for row in (0..rows).step_by(SIDE) {
        for column in (0..columns).step_by(SIDE) {
            fetcher.step();
            // SAFETY: the four tiles of sums, and the two of each operand in every step, lie within those sizes.
            unsafe {
                asm!(
                    "test {adds}, {adds}",
                    "jz 2f",
                    "tileloadd tmm0, [{upper} + {pitch}]",
                    "tileloadd tmm1, [{upper} + {pitch} + 64]",
                    "tileloadd tmm2, [{lower} + {pitch}]",
                    "tileloadd tmm3, [{lower} + {pitch} + 64]",
                    "jmp 3f",
                    "2:",
                    "tilezero tmm0",
                    "tilezero tmm1",
                    "tilezero tmm2",
                    "tilezero tmm3",
                    "3:",
                    "tileloadd tmm4, [{upper_left} + {left_pitch}]",
                    "tileloadd tmm6, [{right} + {right_pitch}]",
                    "tdpbf16ps tmm0, tmm4, tmm6",
                    "tileloadd tmm7, [{right} + {right_pitch} + 64]",
                    "tdpbf16ps tmm1, tmm4, tmm7",
                    "tileloadd tmm5, [{lower_left} + {left_pitch}]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    "add {upper_left}, 64",
                    "add {lower_left}, 64",
                    "lea {right}, [{right} + 8 * {right_pitch}]",
                    "lea {right}, [{right} + 8 * {right_pitch}]",
                    "dec {steps}",
                    "jnz 3b",
                    "tilestored [{upper} + {pitch}], tmm0",
                    "tilestored [{upper} + {pitch} + 64], tmm1",
                    "tilestored [{lower} + {pitch}], tmm2",
                    "tilestored [{lower} + {pitch} + 64], tmm3",
                    adds = in(reg) usize::from(adds),
                    upper = in(reg) sums.at(row, column),
                    lower = in(reg) sums.at(row + WORDS, column),
                    pitch = in(reg) 4 * sums.pitch,
                    upper_left = inout(reg) left.at(row, 0) => _,
                    lower_left = inout(reg) left.at(row + WORDS, 0) => _,
                    left_pitch = in(reg) 4 * left.pitch,
                    right = inout(reg) right.at(0, column) => _,
                    right_pitch = in(reg) 4 * right.pitch,
                    steps = inout(reg) depth / SIDE => _,
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                    out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                    options(nostack),
                );
            }
        }
    }
}

//! Products of bf16 as the processor takes it: each word holds a **pair** of values that are both summed over.
//!
//! AMX and AVX-512's dot product read the same operands. Both take subnormal numbers as 0.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use crate::cpu::ahead::Fetcher;
use crate::cpu::simd::Isa;
use crate::cpu::simd::amx::{self, Tiles};

/// A row of a tile: 16 pairs. On the left they run along the depth, and on the right along the columns.
pub(in crate::cpu) type Line = __m512i;

/// The lines of a tile.
pub(in crate::cpu) const TILE: usize = 16;

/// The rows and the columns of a block of sums, and the depth of a step.
pub(in crate::cpu) const SIDE: usize = 2 * TILE;

// In the units of `cost`.
/// The product of two tiles.
const TILE_PRODUCT: f64 = 42.0;
/// A dot product of two vectors, which on Intel's processors is slower than two multiplications in f32.
static DOT: LazyLock<f64> = LazyLock::new(|| if __cpuid(0).ebx.to_le_bytes() == *b"Genu" { 2.8 } else { 1.0 });
/// Starting a block of sums and storing it.
const BLOCK: f64 = 250.0;

/// The instruction that multiplies. Only [`Multiplier::present`] gives one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Multiplier {
    has_tiles: bool,
}

/// A thread's use of a multiplier.
pub(in crate::cpu) struct Claim(Option<Tiles>);

/// A block of up to [`SIDE`] rows and columns. Whole blocks are read and may be written.
pub(in crate::cpu) struct Square<'a> {
    pub size: [usize; 2],
    /// Each step takes `SIDE` lines, from its offset on.
    pub left: *const Line,
    pub steps: &'a [usize],
    pub right: *const Line,
    /// In lines: from one step's tile to the next one's, and to the tile of the further columns.
    pub right_step: usize,
    pub right_half: usize,
    pub sums: *mut f32,
    pub pitch: usize,
    pub adds: bool,
}

impl Multiplier {
    pub fn present(isa: Isa) -> impl Iterator<Item = Self> {
        let has_dot = isa == Isa::Avx512 && is_x86_feature_detected!("avx512bf16");
        let kinds = [false, true].into_iter().filter(move |&tiles| has_dot && (!tiles || amx::is_present(isa)));
        kinds.map(|has_tiles| Self { has_tiles })
    }

    pub fn name(self) -> &'static str {
        if self.has_tiles { "bf16-amx" } else { "bf16-dot" }
    }

    /// How often the steps are taken for so many rows, since only some rows' sums are in registers at a time.
    pub fn strips(self, rows: usize) -> usize {
        rows.div_ceil(if self.has_tiles { SIDE } else { DOT_ROWS })
    }

    /// Of all the blocks of so many rows and columns.
    pub fn cost(self, [rows, columns]: [usize; 2], steps: usize) -> f64 {
        let count = |height: usize, width: usize| rows.div_ceil(height) as f64 * columns.div_ceil(width) as f64;
        let step = match self.has_tiles {
            true => TILE_PRODUCT * count(TILE, TILE),
            false => *DOT * (2 * DOT_ROWS * TILE) as f64 * count(DOT_ROWS, SIDE),
        };
        BLOCK * count(SIDE, SIDE) + step * steps as f64
    }

    /// # Safety
    /// This thread holds no other claim on the tiles.
    pub unsafe fn claim(self) -> Claim {
        // SAFETY: `present` found AMX.
        Claim(self.has_tiles.then(|| unsafe { Tiles::claim() }))
    }
}

impl Claim {
    /// Sets the sums, or adds to them. Each of the `fetchers` takes a step with each step of each strip.
    ///
    /// # Safety
    /// All that `square` names is valid and initialised, and its sums are this thread's alone.
    pub unsafe fn multiply(&self, square: &Square<'_>, fetchers: (&mut Fetcher<'_>, &mut Fetcher<'_>)) {
        // SAFETY: the contract is the same, and a claim shows that the processor has these instructions.
        unsafe { if self.0.is_some() { on_tiles(square, fetchers) } else { on_vectors(square, fetchers) } }
    }
}

/// # Safety
/// As for [`Claim::multiply`], with the tiles configured.
unsafe fn on_tiles(square: &Square<'_>, (images, panels): (&mut Fetcher<'_>, &mut Fetcher<'_>)) {
    let Square { left, mut right, right_step, right_half, sums, pitch, .. } = *square;
    let [is_tall, is_wide] = square.size.map(|size| size > TILE);
    // The sums are in tiles 0 to 3, the left operand in 4 and 5, and the right in 6 and 7.
    macro_rules! on_sums {
        ($($instruction:literal),*) => {
            asm!($($instruction),*, in(reg) sums, in(reg) sums.add(TILE * pitch), in(reg) pitch * size_of::<f32>(),
                options(nostack, preserves_flags))
        };
    }
    macro_rules! load {
        ($tile:literal, $from:expr) => {
            asm!(concat!("tileloadd ", $tile, ", [{} + {}]"), in(reg) $from, in(reg) size_of::<Line>(),
                options(nostack, readonly, preserves_flags))
        };
    }
    macro_rules! add {
        ($tiles:literal) => {
            asm!(concat!("tdpbf16ps ", $tiles), options(nostack, nomem, preserves_flags))
        };
    }
    // SAFETY: each load or store is of one tile of a step or of the sums. The compiler keeps the instructions in order,
    // and has no use for the registers itself.
    unsafe {
        if square.adds {
            on_sums!(
                "tileloadd tmm0, [{0} + {2}]",
                "tileloadd tmm1, [{0} + {2} + 64]",
                "tileloadd tmm2, [{1} + {2}]",
                "tileloadd tmm3, [{1} + {2} + 64]"
            );
        } else {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
        }
        for &offset in square.steps {
            load!("tmm4", left.add(offset));
            load!("tmm6", right);
            add!("tmm0, tmm4, tmm6");
            if is_wide {
                load!("tmm7", right.add(right_half));
                add!("tmm1, tmm4, tmm7");
            }
            if is_tall {
                load!("tmm5", left.add(offset + TILE));
                add!("tmm2, tmm5, tmm6");
                if is_wide {
                    add!("tmm3, tmm5, tmm7");
                }
            }
            right = right.wrapping_add(right_step);
            images.step();
            panels.step();
        }
        on_sums!(
            "tilestored [{0} + {2}], tmm0",
            "tilestored [{0} + {2} + 64], tmm1",
            "tilestored [{1} + {2}], tmm2",
            "tilestored [{1} + {2} + 64], tmm3"
        );
    }
}

/// The rows whose sums are in registers at a time.
const DOT_ROWS: usize = 8;

/// # Safety
/// As for [`Claim::multiply`].
#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn on_vectors(square: &Square<'_>, (images, panels): (&mut Fetcher<'_>, &mut Fetcher<'_>)) {
    for first in (0..square.size[0]).step_by(DOT_ROWS) {
        let place = |i: usize| square.sums.wrapping_add((first + i / 2) * square.pitch + i % 2 * TILE);
        let mut sums = [_mm512_setzero_ps(); 2 * DOT_ROWS];
        // SAFETY: every access lies within a step's tiles or the block of sums, and all vector types are plain bits.
        unsafe {
            if square.adds {
                sums = std::array::from_fn(|i| _mm512_loadu_ps(place(i)));
            }
            for (step, &offset) in square.steps.iter().enumerate() {
                let (left, right) = (square.left.add(offset + first), square.right.add(step * square.right_step));
                for pair in 0..TILE {
                    let near = transmute::<Line, __m512bh>(*right.add(pair));
                    let far = transmute::<Line, __m512bh>(*right.add(square.right_half + pair));
                    for row in 0..DOT_ROWS {
                        let own =
                            transmute::<Line, __m512bh>(_mm512_set1_epi32(*left.add(row).cast::<i32>().add(pair)));
                        sums[2 * row] = _mm512_dpbf16_ps(sums[2 * row], own, near);
                        sums[2 * row + 1] = _mm512_dpbf16_ps(sums[2 * row + 1], own, far);
                    }
                }
                images.step();
                panels.step();
            }
            for (i, &sum) in sums.iter().enumerate() {
                _mm512_storeu_ps(place(i), sum);
            }
        }
    }
}

/// The first `count` of a line's 32 values, or all of them.
#[inline(always)]
pub(in crate::cpu) fn first_values(count: usize) -> u32 {
    ((1u64 << count.min(SIDE)) - 1) as u32
}

/// Pairs each value of `a` with that of `b`: the first 16, and the last 16.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
pub(in crate::cpu) fn paired(a: Line, b: Line) -> [Line; 2] {
    let order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
    let (a, b) = (_mm512_permutexvar_epi64(order, a), _mm512_permutexvar_epi64(order, b));
    [_mm512_unpacklo_epi16(a, b), _mm512_unpackhi_epi16(a, b)]
}

/// Rounds up to 32 values to bf16.
///
/// # Safety
/// `from` has 32 values, and `to` has room for those in `mask`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(in crate::cpu) unsafe fn narrow(from: *const f32, to: *mut u16, mask: u32) {
    // SAFETY: the loads are of those 32 values, the store is masked, and all vector types are plain bits.
    unsafe {
        let both = _mm512_cvtne2ps_pbh(_mm512_loadu_ps(from.add(TILE)), _mm512_loadu_ps(from));
        _mm512_mask_storeu_epi16(to.cast(), mask, transmute::<__m512bh, Line>(both));
    }
}

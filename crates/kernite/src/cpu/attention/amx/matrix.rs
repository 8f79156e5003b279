//! Matrices of 32-bit words in scratch memory, and the ways of filling them. A word is a sum, or a pair of bf16.
//!
//! # Safety
//! Every unsafe function here needs AVX-512, and its matrices to have its sizes, padded to whole tiles.

use std::arch::x86_64::*;

use super::padded;
use crate::backend::Address;
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::simd::Vector;
use crate::cpu::simd::avx512::Singles;
use crate::cpu::transfer::{Blend, Strided, Vectors, narrow_rows};

/// In a vector, and in a tile's row.
pub(super) const WORDS: usize = 16;

/// The rows and the columns of the four tiles of sums together, and the depth of one step.
pub(super) const SIDE: usize = 2 * WORDS;

/// Where a matrix is in a worker's scratch.
pub(super) struct Reserved {
    part: Part,
    pitch: usize,
}

impl Reserved {
    /// Rows are an odd number of cache lines apart, so that a tile spreads over the cache's sets.
    pub fn new(scratch: &mut Scratch, [rows, words]: [usize; 2]) -> Self {
        let pitch = (words.div_ceil(WORDS) | 1) * WORDS;
        Self { part: scratch.reserve(rows.saturating_mul(4 * pitch)), pitch }
    }

    pub fn within(&self, scratch: Address) -> Matrix {
        Matrix { start: self.part.reals(scratch), pitch: self.pitch }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *mut f32,
    pub pitch: usize,
}

/// Two rows of 32 bf16 as the 32 words that pair them.
#[inline]
#[target_feature(enable = "avx512bw")]
pub(super) fn pair(even: __m512i, odd: __m512i) -> [__m512i; 2] {
    let (low, high) = (_mm512_unpacklo_epi16(even, odd), _mm512_unpackhi_epi16(even, odd));
    [
        _mm512_permutex2var_epi64(low, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), high),
        _mm512_permutex2var_epi64(low, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), high),
    ]
}

/// The 32 bf16 from `[row, column]` of a tensor of these `sizes`, with zeros past its edges.
#[inline]
#[target_feature(enable = "avx512bw")]
pub(super) unsafe fn load(from: &Strided, [rows, width]: [usize; 2], [row, column]: [usize; 2]) -> __m512i {
    let mask = if row < rows { u32::MAX >> (column + SIDE).saturating_sub(width) } else { 0 };
    // SAFETY: the mask leaves out whatever is not the tensor's.
    unsafe { _mm512_maskz_loadu_epi16(mask, from.start.pointer::<i16>().wrapping_add(row * from.pitch + column)) }
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, row: usize, word: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.pitch + word)
    }

    #[inline(always)]
    pub fn from(self, row: usize, word: usize) -> Self {
        Self { start: self.at(row, word), ..self }
    }

    pub unsafe fn clear(self, rows: usize) {
        // SAFETY: see the module.
        unsafe { self.start.write_bytes(0, rows * self.pitch) };
    }

    /// Copies a tensor's rows, so that each word pairs two columns.
    #[target_feature(enable = "avx512bw")]
    pub unsafe fn pair_columns(self, from: &Strided, sizes @ [rows, width]: [usize; 2]) {
        for row in 0..padded(rows) {
            for column in (0..width).step_by(SIDE) {
                // SAFETY: see the module.
                unsafe { _mm512_storeu_si512(self.at(row, column / 2).cast(), load(from, sizes, [row, column])) };
            }
        }
    }

    /// Copies a tensor's rows, so that each word pairs two of them.
    #[target_feature(enable = "avx512bw")]
    pub unsafe fn pair_rows(self, from: &Strided, sizes @ [rows, width]: [usize; 2]) {
        for row in (0..padded(rows)).step_by(2) {
            for column in (0..width).step_by(SIDE) {
                // SAFETY: see the module.
                unsafe {
                    let words = pair(load(from, sizes, [row, column]), load(from, sizes, [row + 1, column]));
                    self.at(row / 2, column).cast::<[__m512i; 2]>().write_unaligned(words);
                }
            }
        }
    }

    /// Takes the transpose of `rows` by `words` of another matrix, which are multiples of [`WORDS`].
    #[target_feature(enable = "avx512bw")]
    pub unsafe fn transpose(self, from: Self, [rows, words]: [usize; 2]) {
        for row in (0..rows).step_by(WORDS) {
            for word in (0..words).step_by(WORDS) {
                // SAFETY: see the module.
                unsafe {
                    let mut square = [Singles::zero(); WORDS];
                    for (line, vector) in square.iter_mut().enumerate() {
                        *vector = Singles::load(from.at(row + line, word));
                    }
                    Singles::transpose(&mut square);
                    for (line, vector) in square.iter().enumerate() {
                        vector.store(self.at(word + line, row));
                    }
                }
            }
        }
    }

    /// Stores `alpha` times its sums in a tensor's rows, which no other thread has.
    pub unsafe fn store(self, to: &Strided, sizes: [usize; 2], alpha: f64) {
        let from = Vectors::new::<Singles>(self.start, self.pitch);
        // SAFETY: see the module.
        unsafe { narrow_rows::<Singles>(&from, to, sizes, Blend { alpha, beta: 0.0 }, false) };
    }
}

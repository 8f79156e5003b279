//! From a strip's products to its weights.

use std::arch::x86_64::*;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::super::run::{Example, Run, common};
use super::matrix::WORDS;
use super::{KEYS, Matrix};
use crate::cpu::simd::avx512::Singles;
use crate::cpu::transfer::widen_rows;
use crate::op::attention::slot;

/// A bit for each key of a block.
type Kept = [u16; KEYS / WORDS];

/// A strip's queries, by a block of keys.
pub(super) struct Strip<'a> {
    example: &'a Example,
    first_query: usize,
    keys: Range<usize>,
    scale: f32,
    products: Matrix,
    bias: Matrix,
}

/// One query's scores.
pub(super) struct Scores {
    products: *const f32,
    bias: *const f32,
    scale: f32,
    kept: Kept,
}

impl<'a> Strip<'a> {
    /// Brings the strip's bias, if there is one, into `bias`, which otherwise holds zeros.
    ///
    /// # Safety
    /// The queries and the keys are the example's, and both matrices have a strip by a block.
    pub unsafe fn new(
        (run, example, head): (&Run<'_>, &'a Example, usize),
        [queries, keys]: [&Range<usize>; 2],
        [products, mut bias]: [Matrix; 2],
    ) -> Self {
        let from =
            run.problem.bias.map(|it| run.strided(slot::BIAS, it, [example.number, head, queries.start, keys.start]));
        if from.is_none_or(|from| from.pitch == 0) {
            bias.pitch = 0;
        }
        if let Some(from) = from {
            let rows = if from.pitch == 0 { 1 } else { queries.len() };
            // SAFETY: the bias has every query and key.
            unsafe { widen_rows::<Singles>(&from, (bias.start, bias.pitch), [rows, keys.len()], true) };
        }
        Self { example, first_query: queries.start, keys: keys.clone(), scale: run.scale() as f32, products, bias }
    }

    /// A row past the example's last query keeps nothing.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Scores {
        let query = self.first_query + row;
        let seen = common(&self.example.keys_seen(&(query..self.example.queries.count.min(query + 1))), &self.keys);
        let mut kept = [u16::MAX; KEYS / WORDS];
        if seen.len() < KEYS {
            let [start, end] = [seen.start, seen.end].map(|key| key.saturating_sub(self.keys.start) as i32);
            for (vector, bits) in kept.iter_mut().enumerate() {
                let before = |key: i32| ((1u32 << (key - (vector * WORDS) as i32).clamp(0, WORDS as i32)) - 1) as u16;
                *bits = before(end) & !before(start);
            }
        }
        Scores { products: self.products.at(row, 0), bias: self.bias.at(row, 0), scale: self.scale, kept }
    }
}

/// Its unsafe methods need AVX-512, and the strip's products to have been made for those keys of the block.
impl Scores {
    #[inline]
    #[target_feature(enable = "avx512dq")]
    unsafe fn at(&self, key: usize) -> (__m512, u16) {
        // SAFETY: see above.
        unsafe {
            let (products, bias) = (_mm512_loadu_ps(self.products.add(key)), _mm512_loadu_ps(self.bias.add(key)));
            (_mm512_fmadd_ps(products, _mm512_set1_ps(self.scale), bias), *self.kept.get_unchecked(key / WORDS))
        }
    }

    /// The greatest that is kept and is not NaN.
    #[inline]
    #[target_feature(enable = "avx512dq")]
    pub unsafe fn greatest(&self, keys: &Range<usize>) -> f32 {
        let mut greatest = _mm512_set1_ps(f32::NEG_INFINITY);
        for vector in keys.start / WORDS..keys.end / WORDS {
            // SAFETY: see above.
            let (scores, kept) = unsafe { self.at(vector * WORDS) };
            greatest = _mm512_mask_max_ps(greatest, kept, scores, greatest);
        }
        _mm512_reduce_max_ps(greatest)
    }

    /// `exp(score - shift)` for a vector of keys, or 0 where they are hidden.
    #[inline]
    #[target_feature(enable = "avx512dq")]
    pub unsafe fn weights(&self, key: usize, shift: f32) -> __m512 {
        /// Of `2^x` from 0 to 1, after its constant of 1. It is off by 3e-6, since statistics are in f32.
        const SERIES: [f32; 4] = [0.693_044_84, 0.241_280_28, 0.052_242_31, 0.013_426_79];
        /// Denormal results are slow to make, and tiles take them as 0.
        const LEAST_POWER: f32 = -100.0;
        // SAFETY: see above.
        let (scores, kept) = unsafe { self.at(key) };
        let power = _mm512_mul_ps(_mm512_sub_ps(scores, _mm512_set1_ps(shift)), _mm512_set1_ps(LOG2_E));
        let counts = _mm512_mask_cmp_ps_mask::<_CMP_NLT_UQ>(kept, power, _mm512_set1_ps(LEAST_POWER));
        let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(power);
        let step = |sum, term| _mm512_fmadd_ps(sum, fraction, _mm512_set1_ps(term));
        let tail = step(step(_mm512_set1_ps(SERIES[3]), SERIES[2]), SERIES[1]);
        _mm512_maskz_scalef_ps(counts, step(step(tail, SERIES[0]), 1.0), power)
    }
}

/// Two vectors as one of bf16.
#[inline]
#[target_feature(enable = "avx512bf16")]
pub(super) fn narrow([low, high]: [__m512; 2]) -> __m512i {
    // SAFETY: both types are 64 bytes of any bits.
    unsafe { std::mem::transmute(_mm512_cvtne2ps_pbh(high, low)) }
}

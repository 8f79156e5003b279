//! AVX-512, as every processor since Skylake-X and Zen 4 has it.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::wrappers::{intrinsics, register};
use super::x86::{NEAREST, features};
use super::{MAX_LANES, Mask, Vector};

features!("avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c", "bmi2");

register!(Singles(__m512): _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);
register!(Doubles(__m512d): _mm512_add_pd, _mm512_sub_pd, _mm512_mul_pd, _mm512_div_pd);

impl Mask for u16 {
    intrinsics!(fn bits(self) -> u32 = self.into(););
}

impl Mask for u8 {
    intrinsics!(fn bits(self) -> u32 = self.into(););
}

impl Vector for Singles {
    type Real = f32;
    type Mask = u16;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        enabled(body)
    }

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm512_set1_ps(value));
        unsafe fn load(from: *const f32) -> Self = Self(_mm512_loadu_ps(from));
        unsafe fn store(self, to: *mut f32) = _mm512_storeu_ps(to, self.0);
        unsafe fn stream(self, to: *mut f32) = _mm512_stream_ps(to, self.0);
        fn rough_inverse_sqrt(self) -> Self = Self(_mm512_rsqrt14_ps(self.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_ps(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_ps(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_ps(self.0));
        fn and_bits(self, other: Self) -> Self = Self(_mm512_and_ps(self.0, other.0));
        fn or_bits(self, other: Self) -> Self = Self(_mm512_or_ps(self.0, other.0));
        fn xor_bits(self, other: Self) -> Self = Self(_mm512_xor_ps(self.0, other.0));
        fn shift_into_exponent(self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))));
        fn shift_out_of_exponent(self) -> Self =
            Self(_mm512_castsi512_ps(_mm512_srli_epi32::<23>(_mm512_castps_si512(self.0))));
        fn round(self) -> Self = Self(_mm512_roundscale_ps::<NEAREST>(self.0));
        fn mask(bits: u32) -> u16 = bits as u16;
        unsafe fn load_masked(from: *const f32, mask: u16) -> Self = Self(_mm512_maskz_loadu_ps(mask, from));
        unsafe fn store_masked(self, to: *mut f32, mask: u16) = _mm512_mask_storeu_ps(to, mask, self.0);
        fn lt(self, other: Self) -> u16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> u16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(self.0, other.0);
        fn eq(self, other: Self) -> u16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: u16, yes: Self, no: Self) -> Self = Self(_mm512_mask_blend_ps(mask, no.0, yes.0));
        fn interleave(self, other: Self) -> (Self, Self) = {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0)))
        };
        fn deinterleave(self, other: Self) -> (Self, Self) = {
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
            (Self(_mm512_permutex2var_ps(self.0, even, other.0)), Self(_mm512_permutex2var_ps(self.0, odd, other.0)))
        };
        fn exchange(self, bits: usize) -> Self = {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            Self(_mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(bits as i32)), self.0))
        };
        fn permute(self, picks: &[u32; MAX_LANES]) -> Self =
            Self(_mm512_permutexvar_ps(_mm512_loadu_si512(picks.as_ptr().cast()), self.0));
        unsafe fn load_f16(from: *const f16, count: usize) -> Self =
            Self(_mm512_cvtph_ps(_mm256_maskz_loadu_epi16(Self::first(count), from.cast())));
        unsafe fn store_f16(self, to: *mut f16, count: usize) =
            _mm256_mask_storeu_epi16(to.cast(), Self::first(count), _mm512_cvtps_ph::<NEAREST>(self.0));
        unsafe fn load_bf16(from: *const bf16, count: usize) -> Self = {
            let halves = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(Self::first(count), from.cast()));
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(halves)))
        };
        unsafe fn store_bf16(self, to: *mut bf16, count: usize) = {
            let bits = _mm512_castps_si512(self.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(bits, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
            let rounded = _mm512_mask_or_epi32(rounded, self.is_nan(), bits, _mm512_set1_epi32(0x40_0000));
            let halves = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded));
            _mm256_mask_storeu_epi16(to.cast(), Self::first(count), halves)
        };
    }
}

impl Vector for Doubles {
    type Real = f64;
    type Mask = u8;
    const LANES: usize = 8;
    const REGISTERS: usize = 32;

    #[inline(always)]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        enabled(body)
    }

    intrinsics! {
        fn splat(value: f64) -> Self = Self(_mm512_set1_pd(value));
        unsafe fn load(from: *const f64) -> Self = Self(_mm512_loadu_pd(from));
        unsafe fn store(self, to: *mut f64) = _mm512_storeu_pd(to, self.0);
        unsafe fn stream(self, to: *mut f64) = _mm512_stream_pd(to, self.0);
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm512_fmadd_pd(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm512_min_pd(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm512_max_pd(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm512_sqrt_pd(self.0));
        fn and_bits(self, other: Self) -> Self = Self(_mm512_and_pd(self.0, other.0));
        fn or_bits(self, other: Self) -> Self = Self(_mm512_or_pd(self.0, other.0));
        fn xor_bits(self, other: Self) -> Self = Self(_mm512_xor_pd(self.0, other.0));
        fn shift_into_exponent(self) -> Self =
            Self(_mm512_castsi512_pd(_mm512_slli_epi64::<52>(_mm512_castpd_si512(self.0))));
        fn shift_out_of_exponent(self) -> Self =
            Self(_mm512_castsi512_pd(_mm512_srli_epi64::<52>(_mm512_castpd_si512(self.0))));
        fn round(self) -> Self = Self(_mm512_roundscale_pd::<NEAREST>(self.0));
        fn exchange(self, bits: usize) -> Self = {
            let lanes = _mm512_setr_epi64(0, 1, 2, 3, 4, 5, 6, 7);
            Self(_mm512_permutexvar_pd(_mm512_xor_si512(lanes, _mm512_set1_epi64(bits as i64)), self.0))
        };
        fn permute(self, picks: &[u32; MAX_LANES]) -> Self =
            Self(_mm512_permutexvar_pd(_mm512_cvtepu32_epi64(_mm256_loadu_si256(picks.as_ptr().cast())), self.0));
        fn mask(bits: u32) -> u8 = bits as u8;
        unsafe fn load_masked(from: *const f64, mask: u8) -> Self = Self(_mm512_maskz_loadu_pd(mask, from));
        unsafe fn store_masked(self, to: *mut f64, mask: u8) = _mm512_mask_storeu_pd(to, mask, self.0);
        fn lt(self, other: Self) -> u8 = _mm512_cmp_pd_mask::<_CMP_LT_OQ>(self.0, other.0);
        fn le(self, other: Self) -> u8 = _mm512_cmp_pd_mask::<_CMP_LE_OQ>(self.0, other.0);
        fn eq(self, other: Self) -> u8 = _mm512_cmp_pd_mask::<_CMP_EQ_OQ>(self.0, other.0);
        fn select(mask: u8, yes: Self, no: Self) -> Self = Self(_mm512_mask_blend_pd(mask, no.0, yes.0));
        fn interleave(self, other: Self) -> (Self, Self) = {
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            (Self(_mm512_permutex2var_pd(self.0, low, other.0)), Self(_mm512_permutex2var_pd(self.0, high, other.0)))
        };
        fn deinterleave(self, other: Self) -> (Self, Self) = {
            let even = _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14);
            let odd = _mm512_add_epi64(even, _mm512_set1_epi64(1));
            (Self(_mm512_permutex2var_pd(self.0, even, other.0)), Self(_mm512_permutex2var_pd(self.0, odd, other.0)))
        };
    }
}

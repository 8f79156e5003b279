//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::wrappers::{intrinsics, register};
use super::x86::{NEAREST, features};
use super::{MAX_LANES, Mask, Vector};

features!("avx2", "fma", "f16c");

register!(Singles(__m256): _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);
register!(Doubles(__m256d): _mm256_add_pd, _mm256_sub_pd, _mm256_mul_pd, _mm256_div_pd);

/// A mask is a vector whose lanes are all ones or all zeros.
macro_rules! masks {
    ($name:ident: $and:ident, $or:ident, $signs:ident) => {
        register!(@operator $name, BitAnd, bitand, $and);
        register!(@operator $name, BitOr, bitor, $or);

        impl std::ops::Not for $name {
            type Output = Self;
            intrinsics!(fn not(self) -> Self = self.xor_bits(Self::mask(u32::MAX)););
        }

        impl Mask for $name {
            intrinsics!(fn bits(self) -> u32 = $signs(self.0) as u32;);
        }
    };
}

masks!(Singles: _mm256_and_ps, _mm256_or_ps, _mm256_movemask_ps);
masks!(Doubles: _mm256_and_pd, _mm256_or_pd, _mm256_movemask_pd);

impl Vector for Singles {
    type Real = f32;
    type Mask = Self;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        enabled(body)
    }

    intrinsics! {
        fn splat(value: f32) -> Self = Self(_mm256_set1_ps(value));
        unsafe fn load(from: *const f32) -> Self = Self(_mm256_loadu_ps(from));
        unsafe fn store(self, to: *mut f32) = _mm256_storeu_ps(to, self.0);
        unsafe fn stream(self, to: *mut f32) = _mm256_stream_ps(to, self.0);
        fn rough_inverse_sqrt(self) -> Self = Self(_mm256_rsqrt_ps(self.0));
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_ps(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_ps(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_ps(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_ps(self.0));
        fn and_bits(self, other: Self) -> Self = Self(_mm256_and_ps(self.0, other.0));
        fn or_bits(self, other: Self) -> Self = Self(_mm256_or_ps(self.0, other.0));
        fn xor_bits(self, other: Self) -> Self = Self(_mm256_xor_ps(self.0, other.0));
        fn shift_into_exponent(self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))));
        fn shift_out_of_exponent(self) -> Self =
            Self(_mm256_castsi256_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0))));
        fn round(self) -> Self = Self(_mm256_round_ps::<NEAREST>(self.0));
        fn mask(bits: u32) -> Self = {
            let lanes = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
            let set = _mm256_and_si256(_mm256_set1_epi32(bits as i32), lanes);
            Self(_mm256_castsi256_ps(_mm256_cmpeq_epi32(set, lanes)))
        };
        unsafe fn load_masked(from: *const f32, mask: Self) -> Self =
            Self(_mm256_maskload_ps(from, _mm256_castps_si256(mask.0)));
        unsafe fn store_masked(self, to: *mut f32, mask: Self) =
            _mm256_maskstore_ps(to, _mm256_castps_si256(mask.0), self.0);
        unsafe fn load_evens(from: *const f32) -> Self = {
            let pairs = _mm256_shuffle_ps::<0b11_01_10_00>(_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(7)));
            Self(_mm256_castpd_ps(_mm256_permute4x64_pd::<0b11_01_10_00>(_mm256_castps_pd(pairs))))
        };
        // A masked store takes AMD's processors before Zen 4 as long as a dozen plain ones.
        unsafe fn store_first(self, to: *mut f32, count: usize) = {
            let (mut rest, mut to) = (_mm256_castps256_ps128(self.0), to);
            if count >= 4 {
                _mm_storeu_ps(to, rest);
                (rest, to) = (_mm256_extractf128_ps::<1>(self.0), to.add(4));
            }
            if count == 8 {
                _mm_storeu_ps(to, rest);
            }
            if count & 2 != 0 {
                _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
                (rest, to) = (_mm_movehl_ps(rest, rest), to.add(2));
            }
            if count & 1 != 0 {
                _mm_store_ss(to, rest);
            }
        };
        fn lt(self, other: Self) -> Self = Self(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0));
        fn le(self, other: Self) -> Self = Self(_mm256_cmp_ps::<_CMP_LE_OQ>(self.0, other.0));
        fn eq(self, other: Self) -> Self = Self(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0));
        fn select(mask: Self, yes: Self, no: Self) -> Self = Self(_mm256_blendv_ps(no.0, yes.0, mask.0));
        fn interleave(self, other: Self) -> (Self, Self) = {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high)))
        };
        fn deinterleave(self, other: Self) -> (Self, Self) = {
            let low = _mm256_permute2f128_ps::<0x20>(self.0, other.0);
            let high = _mm256_permute2f128_ps::<0x31>(self.0, other.0);
            (Self(_mm256_shuffle_ps::<0x88>(low, high)), Self(_mm256_shuffle_ps::<0xdd>(low, high)))
        };
        fn exchange(self, bits: usize) -> Self = {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            Self(_mm256_permutevar8x32_ps(self.0, _mm256_xor_si256(lanes, _mm256_set1_epi32(bits as i32))))
        };
        fn permute(self, picks: &[u32; MAX_LANES]) -> Self =
            Self(_mm256_permutevar8x32_ps(self.0, _mm256_loadu_si256(picks.as_ptr().cast())));
        unsafe fn load_f16(from: *const f16, count: usize) -> Self = match count {
            8 => Self(_mm256_cvtph_ps(_mm_loadu_si128(from.cast()))),
            _ => Self::gather(from, 1, count),
        };
        unsafe fn store_f16(self, to: *mut f16, count: usize) = match count {
            8 => _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)),
            _ => self.scatter(to, 1, count),
        };
        unsafe fn load_bf16(from: *const bf16, count: usize) -> Self = match count {
            8 => Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))),
            _ => Self::gather(from, 1, count),
        };
        unsafe fn store_bf16(self, to: *mut bf16, count: usize) = if count == 8 {
            let bits = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(0x40_0000));
            let rounded = _mm256_blendv_epi8(rounded, quiet, _mm256_castps_si256(self.is_nan().0));
            let halves = _mm256_srli_epi32::<16>(rounded);
            let (low, high) = (_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storeu_si128(to.cast(), _mm_packus_epi32(low, high))
        } else {
            self.scatter(to, 1, count)
        };
        // Half the shuffles of the general method, since only the last round crosses the halves.
        fn transpose(rows: &mut [Self; MAX_LANES]) = {
            for _ in 0..2 {
                let old = *rows;
                for (row, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    rows[to] = Self(_mm256_unpacklo_ps(old[row].0, old[row + 2].0));
                    rows[to + 1] = Self(_mm256_unpackhi_ps(old[row].0, old[row + 2].0));
                }
            }
            for row in 0..4 {
                let (low, high) = (rows[row].0, rows[row + 4].0);
                rows[row] = Self(_mm256_permute2f128_ps::<0x20>(low, high));
                rows[row + 4] = Self(_mm256_permute2f128_ps::<0x31>(low, high));
            }
        };
    }
}

impl Vector for Doubles {
    type Real = f64;
    type Mask = Self;
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(always)]
    fn enabled<R>(body: impl FnOnce() -> R) -> R {
        enabled(body)
    }

    intrinsics! {
        fn splat(value: f64) -> Self = Self(_mm256_set1_pd(value));
        unsafe fn load(from: *const f64) -> Self = Self(_mm256_loadu_pd(from));
        unsafe fn store(self, to: *mut f64) = _mm256_storeu_pd(to, self.0);
        unsafe fn stream(self, to: *mut f64) = _mm256_stream_pd(to, self.0);
        fn mul_add(self, factor: Self, addend: Self) -> Self = Self(_mm256_fmadd_pd(self.0, factor.0, addend.0));
        fn min(self, other: Self) -> Self = Self(_mm256_min_pd(self.0, other.0));
        fn max(self, other: Self) -> Self = Self(_mm256_max_pd(self.0, other.0));
        fn sqrt(self) -> Self = Self(_mm256_sqrt_pd(self.0));
        fn and_bits(self, other: Self) -> Self = Self(_mm256_and_pd(self.0, other.0));
        fn or_bits(self, other: Self) -> Self = Self(_mm256_or_pd(self.0, other.0));
        fn xor_bits(self, other: Self) -> Self = Self(_mm256_xor_pd(self.0, other.0));
        fn shift_into_exponent(self) -> Self =
            Self(_mm256_castsi256_pd(_mm256_slli_epi64::<52>(_mm256_castpd_si256(self.0))));
        fn shift_out_of_exponent(self) -> Self =
            Self(_mm256_castsi256_pd(_mm256_srli_epi64::<52>(_mm256_castpd_si256(self.0))));
        fn round(self) -> Self = Self(_mm256_round_pd::<NEAREST>(self.0));
        fn exchange(self, bits: usize) -> Self =
            Self(_mm256_castps_pd(Singles(_mm256_castpd_ps(self.0)).exchange(2 * bits).0));
        fn mask(bits: u32) -> Self = {
            let lanes = _mm256_setr_epi64x(1, 2, 4, 8);
            let set = _mm256_and_si256(_mm256_set1_epi32(bits as i32), lanes);
            Self(_mm256_castsi256_pd(_mm256_cmpeq_epi64(set, lanes)))
        };
        unsafe fn load_masked(from: *const f64, mask: Self) -> Self =
            Self(_mm256_maskload_pd(from, _mm256_castpd_si256(mask.0)));
        unsafe fn store_masked(self, to: *mut f64, mask: Self) =
            _mm256_maskstore_pd(to, _mm256_castpd_si256(mask.0), self.0);
        fn lt(self, other: Self) -> Self = Self(_mm256_cmp_pd::<_CMP_LT_OQ>(self.0, other.0));
        fn le(self, other: Self) -> Self = Self(_mm256_cmp_pd::<_CMP_LE_OQ>(self.0, other.0));
        fn eq(self, other: Self) -> Self = Self(_mm256_cmp_pd::<_CMP_EQ_OQ>(self.0, other.0));
        fn select(mask: Self, yes: Self, no: Self) -> Self = Self(_mm256_blendv_pd(no.0, yes.0, mask.0));
        fn interleave(self, other: Self) -> (Self, Self) = {
            let (low, high) = (_mm256_unpacklo_pd(self.0, other.0), _mm256_unpackhi_pd(self.0, other.0));
            (Self(_mm256_permute2f128_pd::<0x20>(low, high)), Self(_mm256_permute2f128_pd::<0x31>(low, high)))
        };
        fn deinterleave(self, other: Self) -> (Self, Self) = {
            let low = _mm256_permute2f128_pd::<0x20>(self.0, other.0);
            let high = _mm256_permute2f128_pd::<0x31>(self.0, other.0);
            (Self(_mm256_unpacklo_pd(low, high)), Self(_mm256_unpackhi_pd(low, high)))
        };
    }
}

//! NEON, which 64-bit Arm targets enable throughout.

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::wrappers::{intrinsics, register};
use super::{Mask, Vector};

register!(Singles(float32x4_t): vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);
register!(Doubles(float64x2_t): vaddq_f64, vsubq_f64, vmulq_f64, vdivq_f64);

/// What both types define alike. A mask is a vector whose lanes are all ones or all zeros.
macro_rules! vector {
    ($name:ident: $real:ident, $whole:ident, $register:ty, $bits:ty, [$($lane:literal),*]; $($methods:tt)*) => {
        impl $name {
            intrinsics! {
                fn raw(self) -> $bits = std::mem::transmute::<$register, $bits>(self.0);
                fn of_raw(bits: $bits) -> Self = Self(std::mem::transmute::<$bits, $register>(bits));
                fn wholes(self) -> [$whole; Self::LANES] = std::mem::transmute::<$register, [$whole; Self::LANES]>(self.0);
                fn of_wholes(lanes: [$whole; Self::LANES]) -> Self =
                    Self(std::mem::transmute::<[$whole; Self::LANES], $register>(lanes));
            }
        }

        impl std::ops::BitAnd for $name {
            type Output = Self;
            intrinsics!(fn bitand(self, other: Self) -> Self = self.and_bits(other););
        }

        impl std::ops::BitOr for $name {
            type Output = Self;
            intrinsics!(fn bitor(self, other: Self) -> Self = self.or_bits(other););
        }

        impl std::ops::Not for $name {
            type Output = Self;
            intrinsics!(fn not(self) -> Self = self.xor_bits(Self::mask(u32::MAX)););
        }

        impl Mask for $name {
            intrinsics!(fn bits(self) -> u32 = 0 $(| u32::from(self.wholes()[$lane] != 0) << $lane)*;);
        }

        impl Vector for $name {
            type Real = $real;
            type Mask = Self;
            const LANES: usize = [$($lane),*].len();
            const REGISTERS: usize = 32;

            #[inline(always)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }

            intrinsics! {
                fn mask(bits: u32) -> Self = Self::of_wholes([$($whole::from(bits >> $lane & 1).wrapping_neg()),*]);
                unsafe fn load_masked(from: *const $real, mask: Self) -> Self =
                    Self::of_wholes([$(if mask.wholes()[$lane] != 0 { (*from.wrapping_add($lane)).to_bits() } else { 0 }),*]);
                unsafe fn store_masked(self, to: *mut $real, mask: Self) = {
                    $(if mask.wholes()[$lane] != 0 {
                        *to.wrapping_add($lane) = $real::from_bits(self.wholes()[$lane]);
                    })*
                };
                // NEON's own would treat NaN differently.
                fn min(self, other: Self) -> Self = Self::select(self.lt(other), self, other);
                fn max(self, other: Self) -> Self = Self::select(other.lt(self), self, other);
                $($methods)*
            }
        }
    };
}

vector! {
    Singles: f32, u32, float32x4_t, uint32x4_t, [0, 1, 2, 3];
    fn splat(value: f32) -> Self = Self(vdupq_n_f32(value));
    unsafe fn load(from: *const f32) -> Self = Self(vld1q_f32(from));
    unsafe fn store(self, to: *mut f32) = vst1q_f32(to, self.0);
    fn mul_add(self, factor: Self, addend: Self) -> Self = Self(vfmaq_f32(addend.0, self.0, factor.0));
    fn sqrt(self) -> Self = Self(vsqrtq_f32(self.0));
    fn rough_inverse_sqrt(self) -> Self = {
        let guess = vrsqrteq_f32(self.0);
        Self(vmulq_f32(guess, vrsqrtsq_f32(vmulq_f32(guess, guess), self.0)))
    };
    fn round(self) -> Self = Self(vrndnq_f32(self.0));
    fn lt(self, other: Self) -> Self = Self::of_raw(vcltq_f32(self.0, other.0));
    fn le(self, other: Self) -> Self = Self::of_raw(vcleq_f32(self.0, other.0));
    fn eq(self, other: Self) -> Self = Self::of_raw(vceqq_f32(self.0, other.0));
    fn select(mask: Self, yes: Self, no: Self) -> Self = Self(vbslq_f32(mask.raw(), yes.0, no.0));
    fn and_bits(self, other: Self) -> Self = Self::of_raw(vandq_u32(self.raw(), other.raw()));
    fn or_bits(self, other: Self) -> Self = Self::of_raw(vorrq_u32(self.raw(), other.raw()));
    fn xor_bits(self, other: Self) -> Self = Self::of_raw(veorq_u32(self.raw(), other.raw()));
    fn shift_into_exponent(self) -> Self = Self::of_raw(vshlq_n_u32::<23>(self.raw()));
    fn shift_out_of_exponent(self) -> Self = Self::of_raw(vshrq_n_u32::<23>(self.raw()));
    fn interleave(self, other: Self) -> (Self, Self) = (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0)));
    fn deinterleave(self, other: Self) -> (Self, Self) = (Self(vuzp1q_f32(self.0, other.0)), Self(vuzp2q_f32(self.0, other.0)));
    unsafe fn load_f16(from: *const f16, count: usize) -> Self = match count {
        4 => Self(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast())))),
        _ => Self::gather(from, 1, count),
    };
    unsafe fn store_f16(self, to: *mut f16, count: usize) = match count {
        4 => vst1_u16(to.cast(), vreinterpret_u16_f16(vcvt_f16_f32(self.0))),
        _ => self.scatter(to, 1, count),
    };
    unsafe fn load_bf16(from: *const bf16, count: usize) -> Self = match count {
        4 => Self::of_raw(vshll_n_u16::<16>(vld1_u16(from.cast()))),
        _ => Self::gather(from, 1, count),
    };
    unsafe fn store_bf16(self, to: *mut bf16, count: usize) = if count == 4 {
        let odd = vandq_u32(vshrq_n_u32::<16>(self.raw()), vdupq_n_u32(1));
        let rounded = vaddq_u32(self.raw(), vaddq_u32(odd, vdupq_n_u32(0x7fff)));
        let quiet = vorrq_u32(self.raw(), vdupq_n_u32(0x40_0000));
        vst1_u16(to.cast(), vshrn_n_u32::<16>(vbslq_u32(self.is_nan().raw(), quiet, rounded)))
    } else {
        self.scatter(to, 1, count)
    };
}

vector! {
    Doubles: f64, u64, float64x2_t, uint64x2_t, [0, 1];
    fn splat(value: f64) -> Self = Self(vdupq_n_f64(value));
    unsafe fn load(from: *const f64) -> Self = Self(vld1q_f64(from));
    unsafe fn store(self, to: *mut f64) = vst1q_f64(to, self.0);
    fn mul_add(self, factor: Self, addend: Self) -> Self = Self(vfmaq_f64(addend.0, self.0, factor.0));
    fn sqrt(self) -> Self = Self(vsqrtq_f64(self.0));
    fn round(self) -> Self = Self(vrndnq_f64(self.0));
    fn lt(self, other: Self) -> Self = Self::of_raw(vcltq_f64(self.0, other.0));
    fn le(self, other: Self) -> Self = Self::of_raw(vcleq_f64(self.0, other.0));
    fn eq(self, other: Self) -> Self = Self::of_raw(vceqq_f64(self.0, other.0));
    fn select(mask: Self, yes: Self, no: Self) -> Self = Self(vbslq_f64(mask.raw(), yes.0, no.0));
    fn and_bits(self, other: Self) -> Self = Self::of_raw(vandq_u64(self.raw(), other.raw()));
    fn or_bits(self, other: Self) -> Self = Self::of_raw(vorrq_u64(self.raw(), other.raw()));
    fn xor_bits(self, other: Self) -> Self = Self::of_raw(veorq_u64(self.raw(), other.raw()));
    fn shift_into_exponent(self) -> Self = Self::of_raw(vshlq_n_u64::<52>(self.raw()));
    fn shift_out_of_exponent(self) -> Self = Self::of_raw(vshrq_n_u64::<52>(self.raw()));
    fn interleave(self, other: Self) -> (Self, Self) = (Self(vzip1q_f64(self.0, other.0)), Self(vzip2q_f64(self.0, other.0)));
    fn deinterleave(self, other: Self) -> (Self, Self) = self.interleave(other);
}

//! The element types, as kernels see them.

use std::ops::{Add, AddAssign, Div, Mul, Neg, Sub};

use half::{bf16, f16};

use super::{MAX_LANES, Vector};
use crate::Element;

/// A float type that tensors hold.
///
/// # Safety
/// Its loads and stores need what those of a [`Vector`] do: `count` valid elements, at most `LANES`.
pub(in crate::cpu) trait Stored: Element {
    /// What arithmetic on it is done in.
    type Wide: Real;

    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;

    /// Loads and widens `count` elements, at most one vector's.
    unsafe fn load_first<V: Vector<Real = Self::Wide>>(from: *const Self, count: usize) -> V;
    /// Rounds and stores the first `count` lanes.
    unsafe fn store_first<V: Vector<Real = Self::Wide>>(vector: V, to: *mut Self, count: usize);
}

/// A float type that arithmetic is done in.
pub(in crate::cpu) trait Real:
    Stored<Wide = Self>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
    + AddAssign
{
    /// The half-precision types where they compute in this one, and otherwise this one itself.
    type F16: Stored<Wide = Self>;
    type BF16: Stored<Wide = Self>;

    const ZERO: Self;
    const ONE: Self;
    const EXPONENT_BIAS: f64;
    /// Adding this to a small natural number leaves that number in the lowest bits.
    const INTEGER_SHIFT: f64;
}

macro_rules! reals {
    ($($type:ident: $f16:ty, $bf16:ty);*) => {$(
        impl Real for $type {
            type F16 = $f16;
            type BF16 = $bf16;

            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const EXPONENT_BIAS: f64 = ($type::MAX_EXP - 1) as f64;
            const INTEGER_SHIFT: f64 = (1u64 << ($type::MANTISSA_DIGITS - 1)) as f64;
        }

        impl Stored for $type {
            type Wide = Self;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            unsafe fn load_first<V: Vector<Real = Self>>(from: *const Self, count: usize) -> V {
                // SAFETY: either load reads just the first `count` elements.
                unsafe { if count == V::LANES { V::load(from) } else { V::load_first(from, count) } }
            }

            #[inline(always)]
            unsafe fn store_first<V: Vector<Real = Self>>(vector: V, to: *mut Self, count: usize) {
                // SAFETY: either store writes just the first `count` elements.
                unsafe { if count == V::LANES { vector.store(to) } else { vector.store_first(to, count) } }
            }
        }
    )*};
}

reals!(f32: f16, bf16; f64: f64, f64);

macro_rules! halves {
    ($($type:ident: $load:ident, $store:ident);*) => {$(
        impl Stored for $type {
            type Wide = f32;

            #[inline]
            fn from_f64(value: f64) -> Self {
                Self::from_f32(value as f32)
            }

            #[inline]
            fn to_f64(self) -> f64 {
                self.to_f32().into()
            }

            #[inline(always)]
            unsafe fn load_first<V: Vector<Real = f32>>(from: *const Self, count: usize) -> V {
                // SAFETY: it reads just the first `count` elements.
                unsafe { V::$load(from, count) }
            }

            #[inline(always)]
            unsafe fn store_first<V: Vector<Real = f32>>(vector: V, to: *mut Self, count: usize) {
                // SAFETY: it writes just the first `count` elements.
                unsafe { vector.$store(to, count) }
            }
        }
    )*};
}

halves!(f16: load_f16, store_f16; bf16: load_bf16, store_bf16);

/// This and [`scatter`] stay out of line, so that slow paths add little to each kernel.
///
/// # Safety
/// `count` elements that are `stride` apart may be read.
#[inline(never)]
pub(super) unsafe fn gather<S: Stored, T: Real>(from: *const S, stride: usize, count: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::ZERO; MAX_LANES];
    for (index, lane) in lanes[..count].iter_mut().enumerate() {
        // SAFETY: `index` is below `count`.
        *lane = T::from_f64(unsafe { *from.add(index * stride) }.to_f64());
    }
    lanes
}

/// # Safety
/// An element for each lane, `stride` apart, may be written.
#[inline(never)]
pub(super) unsafe fn scatter<S: Stored, T: Real>(lanes: &[T], to: *mut S, stride: usize) {
    for (index, lane) in lanes.iter().enumerate() {
        // SAFETY: `index` is that of a lane.
        unsafe { *to.add(index * stride) = S::from_f64(lane.to_f64()) };
    }
}

//! Plain arrays of 16 bytes, which the compiler vectorises as far as the build's target allows.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::{Mask, Real, Vector};

/// Lane 0 is the lowest bit. Bits past the `LANES` are kept clear.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Flags<const LANES: usize>(u32);

impl<const LANES: usize> Flags<LANES> {
    #[inline(always)]
    fn from_fn(test: impl Fn(usize) -> bool) -> Self {
        Self((0..LANES).fold(0, |bits, lane| bits | u32::from(test(lane)) << lane))
    }

    #[inline(always)]
    fn has(self, lane: usize) -> bool {
        self.0 >> lane & 1 == 1
    }
}

/// Methods that are each one expression.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            $body
        }
    )*};
}

impl<const LANES: usize> std::ops::BitAnd for Flags<LANES> {
    type Output = Self;
    methods!(fn bitand(self, other: Self) -> Self = Self(self.0 & other.0););
}

impl<const LANES: usize> std::ops::BitOr for Flags<LANES> {
    type Output = Self;
    methods!(fn bitor(self, other: Self) -> Self = Self(self.0 | other.0););
}

impl<const LANES: usize> std::ops::Not for Flags<LANES> {
    type Output = Self;
    methods!(fn not(self) -> Self = Self(self.0 ^ ((1 << LANES) - 1)););
}

impl<const LANES: usize> Mask for Flags<LANES> {
    methods!(fn bits(self) -> u32 = self.0;);
}

macro_rules! vector {
    ($name:ident: $real:ident, [$($lane:literal),*]) => {
        #[derive(Clone, Copy)]
        pub(in crate::cpu) struct $name([$real; 16 / size_of::<$real>()]);

        impl $name {
            #[inline(always)]
            fn zip(self, other: Self, combine: impl Fn($real, $real) -> $real) -> Self {
                Self([$(combine(self.0[$lane], other.0[$lane])),*])
            }
        }

        vector!(@operators $name: Add add, Sub sub, Mul mul, Div div);

        impl Neg for $name {
            type Output = Self;
            methods!(fn neg(self) -> Self = self.zip(self, |a, _| -a););
        }

        impl Vector for $name {
            type Real = $real;
            type Mask = Flags<{ 16 / size_of::<$real>() }>;
            const LANES: usize = [$($lane),*].len();
            const REGISTERS: usize = 16;

            #[inline(always)]
            fn enabled<R>(body: impl FnOnce() -> R) -> R {
                body()
            }

            #[inline(always)]
            unsafe fn load(from: *const $real) -> Self {
                // SAFETY: every lane is valid, and an array has the alignment of its element.
                Self(unsafe { from.cast::<[$real; Self::LANES]>().read() })
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut $real) {
                // SAFETY: every lane is valid, and an array has the alignment of its element.
                unsafe { to.cast::<[$real; Self::LANES]>().write(self.0) }
            }

            #[inline]
            unsafe fn load_masked(from: *const $real, mask: Self::Mask) -> Self {
                // SAFETY: a lane that the mask names is valid.
                Self([$(if mask.has($lane) { unsafe { *from.wrapping_add($lane) } } else { 0.0 }),*])
            }

            #[inline]
            unsafe fn store_masked(self, to: *mut $real, mask: Self::Mask) {
                $(if mask.has($lane) {
                    // SAFETY: a lane that the mask names is valid.
                    unsafe { *to.wrapping_add($lane) = self.0[$lane] };
                })*
            }

            methods! {
                fn splat(value: $real) -> Self = Self([value; Self::LANES]);
                fn mask(bits: u32) -> Self::Mask = Flags(bits & ((1 << Self::LANES) - 1));
                fn mul_add(self, factor: Self, addend: Self) -> Self = self * factor + addend;
                fn min(self, other: Self) -> Self = self.zip(other, |a, b| if a < b { a } else { b });
                fn max(self, other: Self) -> Self = self.zip(other, |a, b| if a > b { a } else { b });
                fn sqrt(self) -> Self = self.zip(self, |a, _| a.sqrt());
                // `round_ties_even` would be a library call on x86.
                fn round(self) -> Self = {
                    let shift = $real::INTEGER_SHIFT as $real;
                    self.zip(self, |a, _| if a.abs() < shift { (a.abs() + shift - shift).copysign(a) } else { a })
                };
                fn lt(self, other: Self) -> Self::Mask = Flags::from_fn(|lane| self.0[lane] < other.0[lane]);
                fn le(self, other: Self) -> Self::Mask = Flags::from_fn(|lane| self.0[lane] <= other.0[lane]);
                fn eq(self, other: Self) -> Self::Mask = Flags::from_fn(|lane| self.0[lane] == other.0[lane]);
                fn select(mask: Self::Mask, yes: Self, no: Self) -> Self =
                    Self([$(if mask.has($lane) { yes.0[$lane] } else { no.0[$lane] }),*]);
                fn and_bits(self, other: Self) -> Self = self.zip(other, |a, b| $real::from_bits(a.to_bits() & b.to_bits()));
                fn or_bits(self, other: Self) -> Self = self.zip(other, |a, b| $real::from_bits(a.to_bits() | b.to_bits()));
                fn xor_bits(self, other: Self) -> Self = self.zip(other, |a, b| $real::from_bits(a.to_bits() ^ b.to_bits()));
                fn shift_into_exponent(self) -> Self =
                    self.zip(self, |a, _| $real::from_bits(a.to_bits() << ($real::MANTISSA_DIGITS - 1)));
                fn shift_out_of_exponent(self) -> Self =
                    self.zip(self, |a, _| $real::from_bits(a.to_bits() >> ($real::MANTISSA_DIGITS - 1)));
                fn interleave(self, other: Self) -> (Self, Self) = {
                    let half = |start: usize| Self(from_fn(|lane| [self, other][lane % 2].0[start + lane / 2]));
                    (half(0), half(Self::LANES / 2))
                };
                fn deinterleave(self, other: Self) -> (Self, Self) = {
                    let at = |index: usize| [self, other][index / Self::LANES].0[index % Self::LANES];
                    (Self([$(at(2 * $lane)),*]), Self([$(at(2 * $lane + 1)),*]))
                };
            }
        }
    };
    (@operators $name:ident: $($trait:ident $method:ident),*) => {$(
        impl $trait for $name {
            type Output = Self;
            methods!(fn $method(self, other: Self) -> Self = self.zip(other, $trait::$method););
        }
    )*};
}

vector!(Singles: f32, [0, 1, 2, 3]);
vector!(Doubles: f64, [0, 1]);

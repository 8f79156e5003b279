//! Vectors of f32 and f64, with one file for each instruction set.
//!
//! A kernel is generic over a [`Vector`]. [`dispatch!`] picks the type at plan time, and [`vectorized!`] compiles a hot
//! loop with its instructions. Only an [`Isa`], which is detected, leads to a vector type, so arithmetic is safe.
//!
//! Whatever a `vectorized!` body calls with vectors must be `#[inline(always)]`, closures included: a function that is
//! left out of line is compiled without the instructions, and is right but very slow.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(super) mod amx;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;
mod scalar;
#[cfg(test)]
mod tests;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod wrappers;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use half::{bf16, f16};
pub(super) use scalar::{Real, Stored};

/// The most lanes that any vector has, for arrays whose first [`Vector::LANES`] entries count.
pub(super) const MAX_LANES: usize = 16;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// The widest one that `cap` allows.
    pub fn detect(cap: Option<&str>) -> Self {
        match cap {
            #[cfg(target_arch = "x86_64")]
            None if avx512::is_present() => Self::Avx512,
            #[cfg(target_arch = "x86_64")]
            None | Some("avx2") if avx2::is_present() => Self::Avx2,
            #[cfg(target_arch = "aarch64")]
            None if std::arch::is_aarch64_feature_detected!("neon") => Self::Neon,
            _ => Self::Portable,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon => "NEON",
            Self::Portable => "portable vectors",
        }
    }
}

/// Evaluates the body with a name for the vector type of an [`Isa`].
///
/// - `dispatch!(isa, f32, V => body)` or `f64`: that vector.
/// - `dispatch!(isa, dtype, V => body)`: the vector that a `DType` computes in.
/// - `dispatch!(isa, dtype, V, S => body)`: also a float's [`Stored`] type, which doubles the instances of the body.
macro_rules! dispatch {
    (@each $isa:expr, $vector:ident, $V:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512 => {
                type $V = $crate::cpu::simd::avx512::$vector;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2 => {
                type $V = $crate::cpu::simd::avx2::$vector;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Isa::Neon => {
                type $V = $crate::cpu::simd::neon::$vector;
                $body
            }
            $crate::cpu::simd::Isa::Portable => {
                type $V = $crate::cpu::simd::portable::$vector;
                $body
            }
        }
    };
    (@stored $isa:expr, $vector:ident, $type:ty, $V:ident, $S:ident => $body:expr) => {{
        type $S = $type;
        $crate::cpu::simd::dispatch!(@each $isa, $vector, $V => $body)
    }};
    ($isa:expr, f32, $V:ident => $body:expr) => { $crate::cpu::simd::dispatch!(@each $isa, Singles, $V => $body) };
    ($isa:expr, f64, $V:ident => $body:expr) => { $crate::cpu::simd::dispatch!(@each $isa, Doubles, $V => $body) };
    ($isa:expr, $dtype:expr, $V:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F64 => $crate::cpu::simd::dispatch!(@each $isa, Doubles, $V => $body),
            $crate::DType::F32
            | $crate::DType::F16
            | $crate::DType::BF16
            | $crate::DType::U8
            | $crate::DType::I32
            | $crate::DType::I64 => $crate::cpu::simd::dispatch!(@each $isa, Singles, $V => $body),
        }
    };
    ($isa:expr, $dtype:expr, $V:ident, $S:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F64 => $crate::cpu::simd::dispatch!(@stored $isa, Doubles, f64, $V, $S => $body),
            $crate::DType::F16 => $crate::cpu::simd::dispatch!(@stored $isa, Singles, $crate::f16, $V, $S => $body),
            $crate::DType::BF16 => $crate::cpu::simd::dispatch!(@stored $isa, Singles, $crate::bf16, $V, $S => $body),
            $crate::DType::F32 => $crate::cpu::simd::dispatch!(@stored $isa, Singles, f32, $V, $S => $body),
            $crate::DType::U8 | $crate::DType::I32 | $crate::DType::I64 => unreachable!("only floats are `Stored`"),
        }
    };
}

/// Evaluates the body in a function that is compiled with the instructions of vector type `V`.
macro_rules! vectorized {
    ($V:ty, $body:expr) => {
        <$V as $crate::cpu::simd::Vector>::enabled(
            #[inline(always)]
            move || $body,
        )
    };
}

pub(super) use {dispatch, vectorized};

/// One truth value for each lane.
pub(super) trait Mask: Copy + BitAnd<Output = Self> + BitOr<Output = Self> + Not<Output = Self> {
    /// Lane 0 is the lowest bit.
    fn bits(self) -> u32;
}

/// A register of floats.
///
/// Lanes that a load leaves out are 0.
///
/// # Safety
/// A load or store touches only the lanes that it names: all, those of a mask, or the first `count`, which is at most
/// `LANES`. Their elements must be valid to read or to write, and need only the alignment of one.
pub(super) trait Vector:
    Copy
    + Send
    + Sync
    + 'static
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    type Real: Real;
    type Mask: Mask;
    const LANES: usize;
    /// How many the processor holds.
    const REGISTERS: usize;
    /// Whether a masked store is quick on every processor that has it.
    const MASKS_STORES: bool = Self::LANES * size_of::<Self::Real>() == 64;

    /// See [`vectorized!`].
    fn enabled<R>(body: impl FnOnce() -> R) -> R;

    fn splat(value: Self::Real) -> Self;
    /// The mask whose lane 0 is the lowest bit.
    fn mask(bits: u32) -> Self::Mask;

    unsafe fn load(from: *const Self::Real) -> Self;
    unsafe fn store(self, to: *mut Self::Real);
    unsafe fn load_masked(from: *const Self::Real, mask: Self::Mask) -> Self;
    unsafe fn store_masked(self, to: *mut Self::Real, mask: Self::Mask);

    /// `self * factor + addend`, rounded once where the processor can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `if self < other { self } else { other }`, so a NaN on either side gives `other`.
    fn min(self, other: Self) -> Self;
    /// `if self > other { self } else { other }`, so a NaN on either side gives `other`.
    fn max(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    /// To the nearest integer, with ties to even.
    fn round(self) -> Self;

    fn lt(self, other: Self) -> Self::Mask;
    fn le(self, other: Self) -> Self::Mask;
    fn eq(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;

    fn and_bits(self, other: Self) -> Self;
    fn or_bits(self, other: Self) -> Self;
    fn xor_bits(self, other: Self) -> Self;
    /// Shifts each lane's bits left by the width of the fraction.
    fn shift_into_exponent(self) -> Self;
    /// Shifts each lane's bits right by the width of the fraction.
    fn shift_out_of_exponent(self) -> Self;

    /// `a0 b0 a1 b1 ..` across two vectors.
    fn interleave(self, other: Self) -> (Self, Self);
    /// The even and the odd lanes of two vectors.
    fn deinterleave(self, other: Self) -> (Self, Self);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(Self::Real::ZERO)
    }

    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::splat(Self::Real::from_f64(value))
    }

    /// The mask of the first `count` lanes.
    #[inline(always)]
    fn first(count: usize) -> Self::Mask {
        Self::mask((1 << count) - 1)
    }

    #[inline(always)]
    unsafe fn load_first(from: *const Self::Real, count: usize) -> Self {
        // SAFETY: the mask names just the first `count` lanes.
        unsafe { Self::load_masked(from, Self::first(count)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut Self::Real, count: usize) {
        // SAFETY: the mask names just the first `count` lanes.
        unsafe { self.store_masked(to, Self::first(count)) }
    }

    /// Every other element. It reads `2 * LANES - 1`.
    #[inline(always)]
    unsafe fn load_evens(from: *const Self::Real) -> Self {
        // SAFETY: the second load leaves out its last lane.
        unsafe { Self::load(from).deinterleave(Self::load_first(from.add(Self::LANES), Self::LANES - 1)).0 }
    }

    /// Stores a whole vector past the cache, where the processor can.
    ///
    /// # Safety
    /// Also, `to` has the alignment of a vector, and [`order_streams`] follows before the memory is used.
    #[inline(always)]
    unsafe fn stream(self, to: *mut Self::Real) {
        // SAFETY: a plain store writes the same lanes.
        unsafe { self.store(to) }
    }

    /// `1 / sqrt(self)`, to at least 11 bits for f32 and in full for f64.
    #[inline(always)]
    fn rough_inverse_sqrt(self) -> Self {
        Self::of(1.0) / self.sqrt()
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16, count: usize) -> Self {
        // SAFETY: a stride of 1 names the same elements.
        unsafe { Self::gather(from, 1, count) }
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16, count: usize) -> Self {
        // SAFETY: a stride of 1 names the same elements.
        unsafe { Self::gather(from, 1, count) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut f16, count: usize) {
        // SAFETY: a stride of 1 names the same elements.
        unsafe { self.scatter(to, 1, count) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16, count: usize) {
        // SAFETY: a stride of 1 names the same elements.
        unsafe { self.scatter(to, 1, count) }
    }

    /// Loads `count` elements that are `stride` apart, one at a time.
    #[inline(always)]
    unsafe fn gather<S: Stored>(from: *const S, stride: usize, count: usize) -> Self {
        // SAFETY: it reads the `count` elements that these lanes name.
        Self::from_lanes(&unsafe { scalar::gather(from, stride, count) })
    }

    /// Stores `count` elements that are `stride` apart, one at a time.
    #[inline(always)]
    unsafe fn scatter<S: Stored>(self, to: *mut S, stride: usize, count: usize) {
        // SAFETY: it writes one element for each of the `count` lanes.
        unsafe { scalar::scatter(&self.lanes()[..count], to, stride) }
    }

    #[inline(always)]
    fn from_lanes(lanes: &[Self::Real; MAX_LANES]) -> Self {
        // SAFETY: no vector has more lanes.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    #[inline(always)]
    fn lanes(self) -> [Self::Real; MAX_LANES] {
        let mut lanes = [Self::Real::ZERO; MAX_LANES];
        // SAFETY: no vector has more lanes.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn is_nan(self) -> Self::Mask {
        !self.eq(self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.xor_bits(self.and_bits(Self::of(-0.0)))
    }

    /// 2 to the power of an integer whose result is a normal number. One below that range gives 0, one above infinity.
    #[inline(always)]
    fn power_of_two(self) -> Self {
        (self + Self::of(Self::Real::INTEGER_SHIFT + Self::Real::EXPONENT_BIAS)).shift_into_exponent()
    }

    /// A positive normal number as `(m, e)`, where it is `m * 2^e` and `1 <= m < 2`.
    #[inline(always)]
    fn split_exponent(self) -> (Self, Self) {
        let shift = Self::of(Self::Real::INTEGER_SHIFT);
        let exponent = self.shift_out_of_exponent().or_bits(shift) - (shift + Self::of(Self::Real::EXPONENT_BIAS));
        (self.xor_bits(self.and_bits(Self::of(f64::INFINITY))).or_bits(Self::of(1.0)), exponent)
    }

    /// The sum of the lanes, in a fixed order.
    #[inline(always)]
    fn sum(mut self) -> Self::Real {
        for _ in 0..Self::LANES.ilog2() {
            let (even, odd) = self.deinterleave(self);
            self = even + odd;
        }
        self.lanes()[0]
    }

    /// The greatest lane, if none is NaN.
    #[inline(always)]
    fn greatest(mut self) -> Self::Real {
        for _ in 0..Self::LANES.ilog2() {
            let (even, odd) = self.deinterleave(self);
            self = even.max(odd);
        }
        self.lanes()[0]
    }

    /// Lane `l` takes lane `l ^ bits`.
    #[inline(always)]
    fn exchange(self, bits: usize) -> Self {
        let lanes = self.lanes();
        Self::from_lanes(&std::array::from_fn(|lane| lanes[(lane ^ bits) % MAX_LANES]))
    }

    /// Lane `l` takes lane `picks[l]`, which is under `LANES`.
    #[inline(always)]
    fn permute(self, picks: &[u32; MAX_LANES]) -> Self {
        let lanes = self.lanes();
        Self::from_lanes(&picks.map(|pick| lanes[pick as usize % MAX_LANES]))
    }

    /// Transposes the first `LANES` rows.
    #[inline(always)]
    fn transpose(rows: &mut [Self; MAX_LANES]) {
        for _ in 0..Self::LANES.ilog2() {
            let old = *rows;
            for row in 0..Self::LANES / 2 {
                (rows[2 * row], rows[2 * row + 1]) = old[row].interleave(old[row + Self::LANES / 2]);
            }
        }
    }
}

/// Asks for the cache line at any address, valid or not.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The same, without displacing anything from the first-level cache.
#[inline(always)]
pub(super) fn prefetch_far(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(std::ptr::without_provenance(_address));
    }
}

/// Makes this thread's [streamed](Vector::stream) stores precede whatever it does next.
#[inline(always)]
pub(super) fn order_streams() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

//! How each stored type becomes lanes of a vector, and back.

use half::{bf16, f16};

use crate::backend::Address;
use crate::cpu::simd::{MAX_LANES, Stored, Vector};
use crate::{DType, Element};

/// A type that tensors hold. Stores round to the nearest, ties to even; integers saturate, and take NaN as 0.
pub(super) trait Lanes: Element {
    /// The lanes past `count` are finite, or repeat the first.
    ///
    /// # Safety
    /// `count` is from 1 to `V::LANES`, and that many elements, `step` apart from `from`, are valid for reading.
    unsafe fn load<V: Vector>(from: *const Self, step: usize, count: usize) -> V;

    /// # Safety
    /// `count` is from 1 to `V::LANES`, and that many elements, `step` apart from `to`, are valid for writing.
    unsafe fn store<V: Vector>(value: V, to: *mut Self, step: usize, count: usize);
}

macro_rules! reals {
    ($($type:ident),*) => {$(
        impl Lanes for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self, step: usize, count: usize) -> V {
                // SAFETY: each arm reads just the `count` elements, and only the vector's own type is cast to it.
                unsafe {
                    match step {
                        0 => V::of((*from).into()),
                        _ if Self::DTYPE != V::Real::DTYPE => load_each(from, step, count, f64::from),
                        1 => Stored::load_first(from.cast::<V::Real>(), count),
                        2 => load_alternate(from.cast::<V::Real>(), count),
                        _ => V::gather(from, step, count),
                    }
                }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>(value: V, to: *mut Self, step: usize, count: usize) {
                // SAFETY: each arm writes just the `count` elements, and only the vector's own type is cast to it.
                unsafe {
                    match step {
                        _ if Self::DTYPE != V::Real::DTYPE => store_each(value, to, step, count, Self::from_f64),
                        1 => Stored::store_first(value, to.cast::<V::Real>(), count),
                        2 if V::MASKS_STORES => {
                            let (to, masks) = (to.cast::<V::Real>(), alternate_lanes::<V>(count));
                            let (low, high) = value.interleave(value);
                            low.store_masked(to, masks.0);
                            high.store_masked(to.wrapping_add(V::LANES), masks.1);
                        }
                        2 if count == V::LANES => {
                            let (to, lanes) = (to.cast::<V::Real>(), value.lanes());
                            (0..V::LANES).for_each(|lane| *to.add(2 * lane) = lanes[lane]);
                        }
                        _ => value.scatter(to, step, count),
                    }
                }
            }
        }
    )*};
}

reals!(f32, f64);

macro_rules! halves {
    ($($type:ident: $load:ident, $store:ident);*) => {$(
        impl Lanes for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self, step: usize, count: usize) -> V {
                // SAFETY: each arm reads just the `count` elements.
                unsafe {
                    match step {
                        0 => V::of(Stored::to_f64(*from)),
                        1 => V::$load(from, count),
                        _ => V::gather(from, step, count),
                    }
                }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>(value: V, to: *mut Self, step: usize, count: usize) {
                // SAFETY: each arm writes just the `count` elements.
                unsafe { if step == 1 { value.$store(to, count) } else { value.scatter(to, step, count) } }
            }
        }
    )*};
}

halves!(f16: load_f16, store_f16; bf16: load_bf16, store_bf16);

macro_rules! integers {
    ($($type:ident: $narrow:expr;)*) => {$(
        impl Lanes for $type {
            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const Self, step: usize, count: usize) -> V {
                // By way of f64, a large i64 would be rounded twice.
                let widen = |value| if V::Real::DTYPE == DType::F32 { (value as f32).into() } else { value as f64 };
                // SAFETY: the contract is the same.
                unsafe { load_each(from, step, count, widen) }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>(value: V, to: *mut Self, step: usize, count: usize) {
                // SAFETY: the contract is the same.
                unsafe { store_each(V::select(value.is_nan(), V::zero(), value.round()), to, step, count, $narrow) }
            }
        }
    )*};
}

integers! {
    u8: |whole| low_bits(whole, 0.0, 255.0) as u8;
    i32: |whole| low_bits(whole, i32::MIN.into(), i32::MAX.into()) as i32;
    i64: |whole| whole as i64;
}

/// A whole number, kept within bounds, in the lowest bits. Unlike a cast, this takes only vector instructions.
#[inline(always)]
fn low_bits(whole: f64, least: f64, most: f64) -> u64 {
    (whole.clamp(least, most) + (3u64 << 51) as f64).to_bits()
}

/// # Safety
/// `count` is from 1 to `V::LANES`, and that many elements at stride 2 are valid for reading.
#[inline(always)]
pub(super) unsafe fn load_alternate<V: Vector>(from: *const V::Real, count: usize) -> V {
    // SAFETY: `load_evens` stays between the first element and the last, and the masks name just those.
    unsafe {
        if count == V::LANES {
            return V::load_evens(from);
        }
        let (low, high) = alternate_lanes::<V>(count);
        V::load_masked(from, low).deinterleave(V::load_masked(from.wrapping_add(V::LANES), high)).0
    }
}

/// The lanes of two vectors that `count` elements at stride 2 take.
#[inline(always)]
fn alternate_lanes<V: Vector>(count: usize) -> (V::Mask, V::Mask) {
    let bits = 0x5555_5555 & ((1u64 << (2 * count)) - 1);
    (V::mask((bits & ((1 << V::LANES) - 1)) as u32), V::mask((bits >> V::LANES) as u32))
}

/// # Safety
/// As for [`Lanes::load`].
#[inline(always)]
unsafe fn load_each<V: Vector, T: Copy>(from: *const T, step: usize, count: usize, widen: impl Fn(T) -> f64) -> V {
    let mut lanes = [V::Real::default(); MAX_LANES];
    // SAFETY: both loops pass the offsets of the first `count` lanes.
    let read = |offset: usize| V::Real::from_f64(widen(unsafe { *from.add(offset) }));
    if step == 1 && count == V::LANES {
        (0..V::LANES).for_each(|lane| lanes[lane] = read(lane));
    } else {
        (0..count).for_each(|lane| lanes[lane] = read(lane * step));
    }
    V::from_lanes(&lanes)
}

/// # Safety
/// As for [`Lanes::store`].
#[inline(always)]
unsafe fn store_each<V: Vector, T>(value: V, to: *mut T, step: usize, count: usize, narrow: impl Fn(f64) -> T) {
    let lanes = value.lanes();
    // SAFETY: both loops pass the offsets of the first `count` lanes.
    let write = |lane: usize, offset: usize| unsafe { *to.add(offset) = narrow(lanes[lane].to_f64()) };
    if step == 1 && count == V::LANES {
        (0..V::LANES).for_each(|lane| write(lane, lane));
    } else {
        (0..count).for_each(|lane| write(lane, lane * step));
    }
}

/// Evaluates the body with `T` as the type that `dtype` names.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T => $body;
            F32 f32, F64 f64, F16 $crate::f16, BF16 $crate::bf16, U8 u8, I32 i32, I64 i64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// Evaluates the body with `S<V>` as the float type that `dtype` names, where `V` is the vector that it is summed in.
macro_rules! with_stored {
    ($dtype:expr, $S:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F16 => {
                type $S<V> = <<V as Vector>::Real as $crate::cpu::simd::Real>::F16;
                $body
            }
            $crate::DType::BF16 => {
                type $S<V> = <<V as Vector>::Real as $crate::cpu::simd::Real>::BF16;
                $body
            }
            $crate::DType::F32 | $crate::DType::F64 => {
                type $S<V> = <V as Vector>::Real;
                $body
            }
            $crate::DType::U8 | $crate::DType::I32 | $crate::DType::I64 => unreachable!("only floats are summed"),
        }
    };
}

pub(super) use with_element;
pub(in crate::cpu) use with_stored;

/// # Safety
/// `address` is the start of a tensor of `dtype` that has an element at `offset`.
#[inline]
pub(in crate::cpu) unsafe fn load_integer(address: Address, dtype: DType, offset: usize) -> i64 {
    // SAFETY: each arm reads that element as the type that it has.
    unsafe {
        match dtype {
            DType::U8 => (*address.pointer::<u8>().add(offset)).into(),
            DType::I32 => (*address.pointer::<i32>().add(offset)).into(),
            DType::I64 => *address.pointer::<i64>().add(offset),
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => unreachable!("{dtype} is no integer"),
        }
    }
}

/// Stores the nearest value that the integer tensor can hold.
///
/// # Safety
/// As for [`load_integer`], and no other thread uses the element.
#[inline]
pub(in crate::cpu) unsafe fn store_integer(address: Address, dtype: DType, offset: usize, value: i64) {
    // SAFETY: each arm writes that element as the type that it has.
    unsafe {
        match dtype {
            DType::U8 => *address.pointer::<u8>().add(offset) = value.clamp(0, 255) as u8,
            DType::I32 => *address.pointer::<i32>().add(offset) = value.clamp(i32::MIN.into(), i32::MAX.into()) as i32,
            DType::I64 => *address.pointer::<i64>().add(offset) = value,
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => unreachable!("{dtype} is no integer"),
        }
    }
}

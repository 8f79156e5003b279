//! The two types in which the host computes, and the keys by which it compares.

use crate::array::Array;
use crate::element::sealed::Number;
use crate::element::{ElementType, with_scalar};
use crate::error::Result;

/// f64 for every floating-point type, and i128 for every integer, which wraps when it is written.
pub(super) trait Wide: Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    fn read(array: &Array) -> Vec<Self>;
    fn write(element: ElementType, sizes: &[usize], values: &[Self]) -> Result<Array>;
    /// The least and the greatest value of a type.
    fn bounds(element: ElementType) -> [Self; 2];
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn magnitude(self) -> Self;
    /// An integer quotient rounds down, or else toward zero.
    fn over(self, count: usize, rounds_down: bool) -> Self;
    /// NaN wins, here and in `lesser`.
    fn greater(self, other: Self) -> Self;
    fn lesser(self, other: Self) -> Self;
}

impl Wide for f64 {
    const ZERO: Self = 0.0;
    const ONE: Self = 1.0;

    fn read(array: &Array) -> Vec<Self> {
        array.reals()
    }

    fn write(element: ElementType, sizes: &[usize], values: &[Self]) -> Result<Array> {
        Array::from_reals(element, sizes, values.iter().copied())
    }

    fn bounds(_: ElementType) -> [Self; 2] {
        [Self::NEG_INFINITY, Self::INFINITY]
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn magnitude(self) -> Self {
        self.abs()
    }

    fn over(self, count: usize, _: bool) -> Self {
        self / count as f64
    }

    fn greater(self, other: Self) -> Self {
        if self >= other || self.is_nan() { self } else { other }
    }

    fn lesser(self, other: Self) -> Self {
        if self <= other || self.is_nan() { self } else { other }
    }
}

impl Wide for i128 {
    const ZERO: Self = 0;
    const ONE: Self = 1;

    fn read(array: &Array) -> Vec<Self> {
        let is_signed = array.element_type().is_signed_integer();
        let widened = |value: i64| if is_signed { value.into() } else { (value as u64).into() };
        with_scalar!(array.element_type(), T => array.raw::<T>().iter().map(|value| widened(value.integer())).collect())
    }

    fn write(element: ElementType, sizes: &[usize], values: &[Self]) -> Result<Array> {
        let narrowed = |&value: &i128| if element == ElementType::Bool { i64::from(value != 0) } else { value as i64 };
        Array::from_ints(element, sizes, values.iter().map(narrowed))
    }

    fn bounds(element: ElementType) -> [Self; 2] {
        let bits = if element == ElementType::Bool { 1 } else { 8 * element.size() };
        let least = if element.is_signed_integer() { -(1 << (bits - 1)) } else { 0 };
        [least, least + (1 << bits) - 1]
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn magnitude(self) -> Self {
        self.wrapping_abs()
    }

    fn over(self, count: usize, rounds_down: bool) -> Self {
        let count = count.max(1) as i128;
        if rounds_down { self.div_euclid(count) } else { self / count }
    }

    fn greater(self, other: Self) -> Self {
        self.max(other)
    }

    fn lesser(self, other: Self) -> Self {
        self.min(other)
    }
}

/// Calls a function that is generic over [`Wide`] with the one for an element type.
macro_rules! widely {
    ($element:expr, $function:ident($($argument:expr),*)) => {
        if $element.is_float() { $function::<f64>($($argument),*) } else { $function::<i128>($($argument),*) }
    };
}

pub(super) use widely;

/// A key for each element that sorts as the element does. The two zeros are equal, and NaN is the greatest.
pub(super) fn sort_keys(array: &Array) -> Vec<u64> {
    const SIGN: u64 = 1 << 63;
    let of_real = |value: f64| {
        let bits = (value + 0.0).to_bits();
        if value.is_nan() { u64::MAX } else { bits ^ ((bits as i64 >> 63) as u64 | SIGN) }
    };
    let element = array.element_type();
    let flipped = if element.is_signed_integer() { SIGN } else { 0 };
    with_scalar!(element, T => match <T as crate::element::Scalar>::ELEMENT.is_float() {
        true => array.raw::<T>().iter().map(|value| of_real(value.real())).collect(),
        false => array.raw::<T>().iter().map(|value| value.integer() as u64 ^ flipped).collect(),
    })
}

/// Adds a multiple of `row` to `sums`.
#[inline]
pub(super) fn add_scaled(sums: &mut [f64], factor: f64, row: &[f64]) {
    sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    a.iter().zip(b).for_each(|(a, b)| (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]));
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

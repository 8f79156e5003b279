//! The complex Fourier transform of a short sequence, with a separate sequence in each lane.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};
use std::ops::{Add, Sub};

use crate::cpu::simd::{Real, Vector, vectorized};

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Complex<T> {
    pub re: T,
    pub im: T,
}

impl<T: Real> Complex<T> {
    /// The point at `turns` of a circle.
    pub fn on_circle(turns: f64, radius: f64) -> Self {
        let (sin, cos) = (TAU * turns).sin_cos();
        Self { re: T::from_f64(radius * cos), im: T::from_f64(radius * sin) }
    }
}

impl<V: Vector> Complex<V> {
    #[inline(always)]
    pub fn zero() -> Self {
        Self { re: V::zero(), im: V::zero() }
    }

    /// Swapping the parts before and after a transform gives the inverse one, times the length.
    #[inline(always)]
    pub fn swapped(self) -> Self {
        Self { re: self.im, im: self.re }
    }

    #[inline(always)]
    pub fn times(self, factor: Complex<V::Real>) -> Self {
        let (re, im) = (V::splat(factor.re), V::splat(factor.im));
        Self { re: self.re.mul_add(re, -(self.im * im)), im: self.re.mul_add(im, self.im * re) }
    }

    /// `self + factor * other`.
    #[inline(always)]
    fn plus(self, factor: f64, other: Self) -> Self {
        Self { re: other.re.mul_add(V::of(factor), self.re), im: other.im.mul_add(V::of(factor), self.im) }
    }

    /// `self - i * factor * other` and `self + i * factor * other`.
    #[inline(always)]
    fn fork(self, factor: f64, other: Self) -> (Self, Self) {
        let (plus, minus) = (V::of(factor), V::of(-factor));
        (
            Self { re: other.im.mul_add(plus, self.re), im: other.re.mul_add(minus, self.im) },
            Self { re: other.im.mul_add(minus, self.re), im: other.re.mul_add(plus, self.im) },
        )
    }
}

impl<V: Vector> Add for Complex<V> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl<V: Vector> Sub for Complex<V> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self { re: self.re - other.re, im: self.im - other.im }
    }
}

/// The radices whose product is `len`, if it has no prime factor above 5.
pub(super) fn radices(mut len: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        // A 2 left over would take a pass for next to nothing.
        let radix =
            [8, 6, 5, 4, 3, 2].into_iter().find(|&radix| len.is_multiple_of(radix) && len != 2 * radix || len == radix);
        let radix = radix.or(Some(2).filter(|_| len.is_multiple_of(2)))?;
        len /= radix;
        Some(radix)
    })
}

/// Stockham's method: each pass goes from one buffer to the other, and the result is in natural order.
pub(super) struct Transform<V: Vector> {
    pub len: usize,
    passes: Vec<Pass<V>>,
}

struct Pass<V: Vector> {
    kernel: unsafe fn(&Self, *const Complex<V>, *mut Complex<V>),
    /// The length of each sequence that is left after this pass.
    rest: usize,
    /// The sequences that earlier passes have made, which are interleaved.
    sequences: usize,
    twiddles: Vec<Complex<V::Real>>,
}

impl<V: Vector> Transform<V> {
    pub fn new(len: usize) -> Self {
        let mut sequences = 1;
        let pass = |radix: usize| {
            let rest = len / sequences / radix;
            let twiddle =
                |at: usize| Complex::on_circle(-((at / radix * (at % radix)) as f64) / (rest * radix) as f64, 1.0);
            let kernel = match radix {
                2 => Pass::run::<2>,
                3 => Pass::run::<3>,
                4 => Pass::run::<4>,
                5 => Pass::run::<5>,
                6 => Pass::run::<6>,
                _ => Pass::run::<8>,
            };
            sequences *= radix;
            Pass { kernel, rest, sequences: sequences / radix, twiddles: (0..rest * radix).map(twiddle).collect() }
        };
        Self { len, passes: radices(len).map(pass).collect() }
    }

    /// Transforms the `len` elements at `input`, and returns where the result is.
    ///
    /// # Safety
    /// `input` has `len` initialised elements, and `scratch` has room for twice as many that no other thread uses.
    /// `input` is its start, or lies outside it.
    #[inline(always)]
    pub unsafe fn run(&self, mut input: *const Complex<V>, scratch: *mut Complex<V>) -> *const Complex<V> {
        let (mut output, mut other) = (scratch.wrapping_add(self.len), scratch);
        for pass in &self.passes {
            // SAFETY: `new` paired the kernel with its pass, and each pass writes the half that it does not read.
            unsafe { (pass.kernel)(pass, input, output) };
            (input, output, other) = (output, other, output);
        }
        input
    }
}

impl<V: Vector> Pass<V> {
    /// # Safety
    /// `RADIX` is the one that the pass was made for. `input` holds a whole sequence, and `output` has room for one
    /// elsewhere.
    unsafe fn run<const RADIX: usize>(&self, input: *const Complex<V>, output: *mut Complex<V>) {
        let (Self { rest, sequences, .. }, twiddles) = (self, self.twiddles.as_ptr());
        let (rest, sequences) = (*rest, *sequences);
        // SAFETY: both hold `rest * sequences * RADIX` elements, and each point has its twiddles.
        vectorized!(V, unsafe {
            for point in 0..rest {
                for sequence in 0..sequences {
                    let (from, to) =
                        (input.add(point * sequences + sequence), output.add(RADIX * point * sequences + sequence));
                    let mut values = [Complex::zero(); 8];
                    for (index, value) in values[..RADIX].iter_mut().enumerate() {
                        *value = *from.add(index * rest * sequences);
                    }
                    butterfly::<V, RADIX>(&mut values);
                    if point > 0 {
                        for (index, value) in values[..RADIX].iter_mut().enumerate().skip(1) {
                            *value = value.times(*twiddles.add(point * RADIX + index));
                        }
                    }
                    for (index, &value) in values[..RADIX].iter().enumerate() {
                        *to.add(index * sequences) = value;
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn three<V: Vector>(a: Complex<V>, b: Complex<V>, c: Complex<V>) -> [Complex<V>; 3] {
    let (first, second) = a.plus(-0.5, b + c).fork(0.866_025_403_784_438_6, b - c);
    [a + (b + c), first, second]
}

#[inline(always)]
fn four<V: Vector>(a: Complex<V>, b: Complex<V>, c: Complex<V>, d: Complex<V>) -> [Complex<V>; 4] {
    let (first, third) = (a - c).fork(1.0, b - d);
    [(a + c) + (b + d), first, (a + c) - (b + d), third]
}

/// Transforms the first `RADIX` values.
#[inline(always)]
fn butterfly<V: Vector, const RADIX: usize>(values: &mut [Complex<V>; 8]) {
    let [a, b, c, d, e, f, g, h] = *values;
    match RADIX {
        2 => values[..2].copy_from_slice(&[a + b, a - b]),
        3 => values[..3].copy_from_slice(&three(a, b, c)),
        4 => values[..4].copy_from_slice(&four(a, b, c, d)),
        5 => {
            // Of one and of two fifths of a turn.
            const COS: [f64; 2] = [0.309_016_994_374_947_45, -0.809_016_994_374_947_5];
            const SIN: [f64; 2] = [0.951_056_516_295_153_5, 0.587_785_252_292_473_1];
            let (sums, gaps) = ([b + e, c + d], [b - e, c - d]);
            let (first, fourth) =
                a.plus(COS[0], sums[0]).plus(COS[1], sums[1]).fork(SIN[0], gaps[0].plus(SIN[1] / SIN[0], gaps[1]));
            let (second, third) =
                a.plus(COS[1], sums[0]).plus(COS[0], sums[1]).fork(SIN[1], gaps[0].plus(-SIN[0] / SIN[1], gaps[1]));
            values[..5].copy_from_slice(&[a + sums[0] + sums[1], first, second, third, fourth]);
        }
        // As 2 and 3 share no factor, this needs no twiddles.
        6 => {
            let (even, odd) = (three(a + d, c + f, e + b), three(a - d, c - f, e - b));
            values[..6].copy_from_slice(&[even[0], odd[1], even[2], odd[0], even[1], odd[2]]);
        }
        _ => {
            let (even, odd) = (four(a, c, e, g), four(b, d, f, h));
            // An eighth of a turn is `1 - i` over the root of 2, and three eighths are a quarter more.
            let (one, three) = (odd[1].fork(1.0, odd[1]).0, odd[3].fork(1.0, odd[3]).0);
            let ((second, sixth), (third, seventh)) = (even[2].fork(1.0, odd[2]), even[3].fork(FRAC_1_SQRT_2, three));
            let (first, fifth) = (even[1].plus(FRAC_1_SQRT_2, one), even[1].plus(-FRAC_1_SQRT_2, one));
            *values = [even[0] + odd[0], first, second, third, even[0] - odd[0], fifth, sixth, seventh];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::portable::Doubles;

    #[test]
    fn every_length_agrees_with_the_plain_sum() {
        let lengths: Vec<_> = (1..=300).filter(|&len| radices(len).product::<usize>() == len).collect();
        assert_eq!(lengths.len(), 55);
        for len in lengths {
            let wave =
                |at: usize| Complex { re: Doubles::of((at * at) as f64 % 7.0), im: Doubles::of(at as f64 % 5.0) };
            let mut scratch: Vec<_> = (0..2 * len).map(wave).collect();
            let start = scratch.as_mut_ptr();
            // SAFETY: the scratch holds twice the length, and the result is in it.
            let result = unsafe { std::slice::from_raw_parts(Transform::new(len).run(start, start), len) };
            for (frequency, &got) in result.iter().enumerate() {
                let term = |at: usize| wave(at).times(Complex::on_circle(-((at * frequency) as f64) / len as f64, 1.0));
                let error = (0..len).map(term).fold(got, Complex::sub);
                assert!(error.re.lanes()[0].hypot(error.im.lanes()[0]) < 1e-9, "frequency {frequency} of {len}");
            }
        }
    }
}

//! Elementary functions of vectors, right to a few roundings.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::simd::{Real, Vector};

#[inline(always)]
fn is_single<V: Vector>() -> bool {
    size_of::<V::Real>() == 4
}

/// The coefficients start with the highest power's.
#[inline(always)]
fn polynomial<V: Vector>(x: V, coefficients: &[f64]) -> V {
    let mut value = V::of(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, V::of(coefficient));
    }
    value
}

/// `1 / 13!` up to `1 / 1!`.
const EXP_SERIES: [f64; 13] = {
    let (mut series, mut power) = ([1.0; 13], 2);
    while power <= 13 {
        series[13 - power] = series[14 - power] / power as f64;
        power += 1;
    }
    series
};

/// `(s, q)` where `exp(x)` is `s (1 + q)` and `s` is a power of two, 0 or infinity.
#[inline(always)]
fn exp_parts<V: Vector>(x: V) -> (V, V) {
    // The first part of ln 2 has so few bits that its product with the exponent is exact.
    const LN_2_HIGH: f64 = 355.0 / 512.0;
    const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;
    let bias = V::Real::EXPONENT_BIAS;
    let x = V::of((bias + 1.0) * LN_2).min(V::of(-bias * LN_2).max(x));
    let exponent = (x * V::of(LOG2_E)).round();
    let rest = exponent.mul_add(V::of(-LN_2_LOW), exponent.mul_add(V::of(-LN_2_HIGH), x));
    (exponent.power_of_two(), rest * polynomial(rest, &EXP_SERIES[if is_single::<V>() { 6 } else { 0 }..]))
}

#[inline(always)]
pub(super) fn exp<V: Vector>(x: V) -> V {
    let (scale, excess) = exp_parts(x);
    scale * (excess + V::of(1.0))
}

/// The minimax fit of `2^f` from -1/2 to 1/2, for f32.
const POWER_OF_TWO: [f64; 6] = [0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1.0];

/// [`exp`] of a score less the greatest, in fewer instructions. For f32 its error grows by a rounding for each unit
/// below 0, where the result counts for less and less.
#[inline(always)]
pub(super) fn softmax_exp<V: Vector>(x: V) -> V {
    if !is_single::<V>() {
        return exp(x);
    }
    let (bias, factor) = (V::Real::EXPONENT_BIAS, V::of(LOG2_E));
    let (power, shift) = (V::of(-bias).max(x * factor), V::of(V::Real::INTEGER_SHIFT + bias));
    let rounded = power + shift;
    rounded.shift_into_exponent() * polynomial(power - (rounded - shift), &POWER_OF_TWO)
}

/// [`exp`] gives up a little before the greatest number and at the least normal one. This does not.
#[inline(always)]
pub(super) fn full_exp<V: Vector>(x: V) -> V {
    let root = exp(x * V::of(0.5));
    root * root
}

/// `exp(x) - 1`, for `x` that is not positive.
#[inline(always)]
pub(super) fn exp_m1<V: Vector>(x: V) -> V {
    let (scale, excess) = exp_parts(x);
    scale.mul_add(excess, scale - V::of(1.0))
}

#[inline(always)]
pub(super) fn ln<V: Vector>(x: V) -> V {
    /// Of `2 atanh(s) / s`, in `s^2`.
    const SERIES: [f64; 10] = [2. / 19., 2. / 17., 2. / 15., 2. / 13., 2. / 11., 2. / 9., 2. / 7., 0.4, 2. / 3., 2.];
    let (one, (mantissa, exponent)) = (V::of(1.0), x.split_exponent());
    let is_high = V::of(SQRT_2).lt(mantissa);
    let (mantissa, exponent) =
        (V::select(is_high, mantissa * V::of(0.5), mantissa), V::select(is_high, exponent + one, exponent));
    let ratio = (mantissa - one) / (mantissa + one);
    let series = polynomial(ratio * ratio, &SERIES[if is_single::<V>() { 5 } else { 0 }..]);
    let regular = V::select(x.lt(V::of(f64::INFINITY)), exponent.mul_add(V::of(LN_2), ratio * series), x);
    V::select(V::zero().lt(x), regular, V::select(x.eq(V::zero()), V::of(f64::NEG_INFINITY), V::of(f64::NAN)))
}

/// As [`ln`], for subnormal numbers too.
#[inline(always)]
pub(super) fn full_ln<V: Vector>(x: V) -> V {
    const LIFT: f64 = (1u64 << 60) as f64;
    let is_tiny = x.lt(V::of(1.0 / LIFT));
    ln(V::select(is_tiny, x * V::of(LIFT), x)) - V::select(is_tiny, V::of(60.0 * LN_2), V::zero())
}

/// `ln(1 + x)`. The quotient makes up for the rounding of the sum.
#[inline(always)]
pub(super) fn ln_1p<V: Vector>(x: V) -> V {
    let (one, sum) = (V::of(1.0), x + V::of(1.0));
    V::select(sum.eq(one) | x.eq(V::of(f64::INFINITY)), x, ln(sum) * (x / (sum - one)))
}

#[inline(always)]
pub(super) fn floor<V: Vector>(x: V) -> V {
    V::select(x.lt(x.round()), x.round() - V::of(1.0), x.round())
}

#[inline(always)]
pub(super) fn sigmoid<V: Vector>(x: V) -> V {
    V::of(1.0) / (V::of(1.0) + exp(-x))
}

/// `x * sigmoid(steepness * x)`. For f32 it takes a third fewer instructions than that would, and its error grows from
/// two roundings to one for each unit of the sigmoid's argument, as the rounding of that argument makes it anyway.
#[inline(always)]
pub(super) fn gated<V: Vector>(x: V, steepness: V) -> V {
    if !is_single::<V>() {
        return x / (V::of(1.0) + exp(-steepness * x));
    }
    let (bias, power) = (V::Real::EXPONENT_BIAS, x * (steepness * V::of(-LOG2_E)));
    let (power, shift) = (V::of(bias + 1.0).min(V::of(-bias).max(power)), V::of(V::Real::INTEGER_SHIFT + bias));
    let rounded = power + shift;
    x / rounded.shift_into_exponent().mul_add(polynomial(power - (rounded - shift), &POWER_OF_TWO), V::of(1.0))
}

#[inline(always)]
pub(super) fn tanh<V: Vector>(x: V) -> V {
    let drop = exp_m1(x.abs() * V::of(-2.0));
    (drop / (drop + V::of(2.0))).abs().or_bits(x.and_bits(V::of(-0.0)))
}

/// The share of the standard normal distribution below `x`, and `exp(-x^2 / 2)`.
#[inline(always)]
pub(super) fn normal_share<V: Vector>(x: V) -> (V, V) {
    // Chebyshev interpolants of `(a + 4) exp(a^2 / 2)` times the share above `a`, in `(a - 4) / (a + 4)`.
    #[rustfmt::skip]
    const SINGLE: [f64; 10] = [
        -1.62616316e-4, 1.29340123e-4, 1.57575208e-3, -3.47619646e-3, -7.52125553e-3,
        0.0603953134, -0.186524184, 0.387137559, -0.607896596, 0.755285127,
    ];
    #[rustfmt::skip]
    const DOUBLE: [f64; 23] = [
        -1.7749258681167544e-9, -1.2844462498437877e-9, 1.654241481960723e-8, 1.9607533683641952e-8,
        -7.99132306608301e-8, -1.623171355778714e-7, 2.662519229245242e-7, 1.0270919997013983e-6,
        -6.262222143736613e-7, -5.922977348022553e-6, 7.152815805356244e-7, 3.51456432448122e-5,
        -1.907910024403323e-6, -2.310951503337533e-4, 1.333442594066404e-4, 1.6308184877890767e-3,
        -3.4796923629467386e-3, -7.540188969126367e-3, 0.06039657489076542, -0.18652185795956785,
        0.3871374007422165, -0.6078966419718931, 0.7552851304157515,
    ];
    let (one, bell) = (V::of(1.0), softmax_exp(x * x * V::of(-0.5)));
    let inverse = one / (x.abs() + V::of(4.0));
    let fit = polynomial(inverse.mul_add(V::of(-8.0), one), if is_single::<V>() { &SINGLE } else { &DOUBLE });
    let tail = fit * inverse * bell;
    (V::select(x.lt(V::zero()), tail, one - tail), bell)
}

#[inline(always)]
pub(super) fn erf<V: Vector>(x: V) -> V {
    /// Taylor's, of `erf(x) / x` in `x^2`. Near 0 the tail would cancel against 1.
    const SERIES: [f64; 12] = {
        let (mut series, mut term, mut power) = ([0.0; 12], FRAC_2_SQRT_PI, 0);
        while power < 12 {
            series[11 - power] = term / (2 * power + 1) as f64;
            power += 1;
            term /= -(power as f64);
        }
        series
    };
    let near = x * polynomial(x * x, &SERIES[if is_single::<V>() { 6 } else { 0 }..]);
    let far = normal_share(x.abs() * V::of(-SQRT_2)).0.mul_add(V::of(-2.0), V::of(1.0));
    V::select(x.abs().lt(V::of(0.5)), near, far.or_bits(x.and_bits(V::of(-0.0))))
}

/// The greater, or NaN if either is.
#[inline(always)]
pub(super) fn maximum<V: Vector>(a: V, b: V) -> V {
    V::select(a.is_nan(), a, a.max(b))
}

/// The lesser, or NaN if either is.
#[inline(always)]
pub(super) fn minimum<V: Vector>(a: V, b: V) -> V {
    V::select(a.is_nan(), a, a.min(b))
}

/// A sum that keeps its rounding errors, so that its accuracy does not fall with the number of terms.
#[derive(Clone, Copy)]
pub(super) struct Sum<V> {
    pub rounded: V,
    error: V,
}

impl<V: Vector> Sum<V> {
    #[inline(always)]
    pub fn of(start: V) -> Self {
        Self { rounded: start, error: V::zero() }
    }

    #[inline(always)]
    pub fn add(&mut self, term: V) {
        let rounded = self.rounded + term;
        *self = Self { rounded, error: self.error + (self.rounded - rounded + term) };
    }

    /// An infinite term leaves NaN in the error, which is then dropped.
    #[inline(always)]
    pub fn total(self) -> V {
        V::select(self.error.abs().lt(V::of(f64::INFINITY)), self.rounded + self.error, self.rounded)
    }
}

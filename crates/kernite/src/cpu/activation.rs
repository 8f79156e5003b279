//! Activation functions of vectors. Only the piecewise linear ones are inlined, which keeps fused kernels small.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::math::{exp, exp_m1, normal_share, sigmoid, tanh};
use super::simd::{MAX_LANES, Vector, vectorized};
use crate::op::Activation;
use crate::op::activation::ActivationKind::{self, ClippedRelu, Elu, Gelu, LeakyRelu, Relu, Sigmoid, Swish, Tanh};

type Lanes<V> = [<V as Vector>::Real; MAX_LANES];

/// From here on Mish is `x` to the last bit, and not much further its squares would overflow.
const MISH_CEILING: f64 = 20.0;

#[inline(always)]
pub(super) fn activate<V: Vector>(activation: Activation, x: V) -> V {
    let Activation { kind, coefficient, propagate_nan } = activation;
    if matches!(kind, Relu | ClippedRelu) {
        let positive = if propagate_nan { V::zero().max(x) } else { x.max(V::zero()) };
        if kind == Relu { positive } else { V::of(coefficient).min(positive) }
    } else if kind == LeakyRelu {
        V::select(V::zero().lt(x), x, x * V::of(coefficient))
    } else {
        V::from_lanes(&smooth_value::<V>(kind, coefficient, &x.lanes()))
    }
}

/// `dy` times the slope `at` the activation's input or output. A slope of 0 gives 0 whatever `dy` is.
#[inline(always)]
pub(super) fn gradient<V: Vector>(activation: Activation, from_output: bool, at: V, dy: V) -> V {
    let (Activation { kind, coefficient, .. }, zero) = (activation, V::zero());
    if kind == Relu {
        return V::select(zero.lt(at), dy, zero);
    }
    let slope = match kind {
        ClippedRelu => V::select(zero.lt(at) & at.lt(V::of(coefficient)), V::of(1.0), zero),
        LeakyRelu => V::select(zero.lt(at), V::of(1.0), V::of(coefficient)),
        _ => V::from_lanes(&smooth_slope::<V>(kind, coefficient, from_output, &at.lanes())),
    };
    V::select(slope.eq(zero), zero, slope * dy)
}

#[cold]
#[inline(never)]
fn smooth_value<V: Vector>(kind: ActivationKind, coefficient: f64, x: &Lanes<V>) -> Lanes<V> {
    vectorized!(V, {
        let x = V::from_lanes(x);
        let value = match kind {
            Elu => V::select(V::zero().lt(x), x, V::of(coefficient) * exp_m1(x)),
            Sigmoid => sigmoid(x),
            Tanh => tanh(x),
            Gelu => x * normal_share(x).0,
            Swish => x * sigmoid(V::of(coefficient) * x),
            _ => {
                let grown = exp(V::of(MISH_CEILING).min(x));
                let odds = grown * (grown + V::of(2.0));
                x * (odds / (odds + V::of(2.0)))
            }
        };
        value.lanes()
    })
}

#[cold]
#[inline(never)]
fn smooth_slope<V: Vector>(kind: ActivationKind, coefficient: f64, from_output: bool, at: &Lanes<V>) -> Lanes<V> {
    vectorized!(V, {
        let (at, one, factor) = (V::from_lanes(at), V::of(1.0), V::of(coefficient));
        let slope = match kind {
            Elu => V::select(V::zero().lt(at), one, if from_output { at + factor } else { factor * exp(at) }),
            Sigmoid => {
                let y = if from_output { at } else { sigmoid(-at.abs()) };
                y * (one - y)
            }
            Tanh => {
                let y = if from_output { at } else { tanh(at) };
                one - y * y
            }
            Gelu => {
                let (share, bell) = normal_share(at);
                (at * bell).mul_add(V::of(FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0), share)
            }
            Swish => {
                let gate = sigmoid(factor * at);
                gate * (factor * at).mul_add(one - gate, one)
            }
            _ => {
                let x = V::of(MISH_CEILING).min(at);
                let grown = exp(x);
                let odds = grown * (grown + V::of(2.0));
                let inverse = one / (odds + V::of(2.0));
                (x * V::of(4.0) * grown * (grown + one)).mul_add(inverse, odds) * inverse
            }
        };
        slope.lanes()
    })
}

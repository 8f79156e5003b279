//! The activation functions of vectors. Each is one entry of the table, which serves it alone and in every epilogue.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::math::{exp, exp_m1, gated, ln_1p, normal_share, sigmoid, tanh};
use super::simd::{MAX_LANES, Vector, vectorized};
use crate::op::Activation;
use crate::op::activation::ActivationKind;

/// From here on Mish is `x` to the last bit, and not much further its squares would overflow.
const MISH_CEILING: f64 = 20.0;

/// `sqrt(2 / pi)`.
const ROOT_OF_2_BY_PI: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The factor of the cube in GELU's approximation.
const GELU_CUBIC: f64 = 0.044715;

/// The settings of an [`Activation`], as a loop wants them.
#[derive(Clone, Copy)]
pub(super) struct Settings<V> {
    pub coefficient: V,
    pub propagates_nan: bool,
    /// Whether the slope is asked for at the output, and not the input.
    pub from_output: bool,
}

impl<V: Vector> Settings<V> {
    #[inline(always)]
    pub fn of(activation: Activation, from_output: bool) -> Self {
        Self { coefficient: V::of(activation.coefficient), propagates_nan: activation.propagate_nan, from_output }
    }
}

/// One kind of activation.
pub(super) trait Curve {
    fn value<V: Vector>(x: V, settings: Settings<V>) -> V;
    fn slope<V: Vector>(x: V, settings: Settings<V>) -> V;
}

/// `dy` times a slope. A slope of 0 gives 0 whatever `dy` is.
#[inline(always)]
pub(super) fn gradient<V: Vector>(slope: V, dy: V) -> V {
    V::select(slope.eq(V::zero()), V::zero(), slope * dy)
}

#[inline(always)]
pub(super) fn hard_swish<V: Vector>(x: V) -> V {
    HardSwish::value(x, Settings::of(Activation::hard_swish(), false))
}

/// Something that is compiled once for each kind of activation.
pub(super) trait ForCurve {
    type Output;

    fn of<C: Curve>() -> Self::Output;
}

macro_rules! curves {
    ($x:ident, $settings:ident, $k:ident, $one:ident; $($kind:ident { value: $value:expr, slope: $slope:expr, })*) => {
        $(
            struct $kind;

            #[allow(unused_variables)]
            impl Curve for $kind {
                #[inline(always)]
                fn value<V: Vector>($x: V, $settings: Settings<V>) -> V {
                    let ($k, $one) = ($settings.coefficient, V::of(1.0));
                    $value
                }

                #[inline(always)]
                fn slope<V: Vector>($x: V, $settings: Settings<V>) -> V {
                    let ($k, $one) = ($settings.coefficient, V::of(1.0));
                    $slope
                }
            }
        )*

        pub(super) fn for_curve<F: ForCurve>(kind: ActivationKind) -> F::Output {
            match kind {
                $(ActivationKind::$kind => F::of::<$kind>(),)*
            }
        }
    };
}

// `k` is the coefficient.
curves! {
    x, settings, k, one;
    Relu {
        value: if settings.propagates_nan { V::zero().max(x) } else { x.max(V::zero()) },
        slope: V::select(V::zero().lt(x), one, V::zero()),
    }
    ClippedRelu {
        value: k.min(Relu::value(x, settings)),
        slope: V::select(V::zero().lt(x) & x.lt(k), one, V::zero()),
    }
    LeakyRelu {
        value: V::select(V::zero().lt(x), x, k * x),
        slope: V::select(V::zero().lt(x), one, k),
    }
    Elu {
        value: V::select(V::zero().lt(x), x, k * exp_m1(x)),
        slope: V::select(V::zero().lt(x), one, if settings.from_output { x + k } else { k * exp(x) }),
    }
    Sigmoid {
        value: sigmoid(x),
        slope: {
            let y = if settings.from_output { x } else { sigmoid(-x.abs()) };
            y * (one - y)
        },
    }
    Tanh {
        value: tanh(x),
        slope: {
            let y = if settings.from_output { x } else { tanh(x) };
            one - y * y
        },
    }
    Gelu {
        value: x * normal_share(x).0,
        slope: {
            let (share, bell) = normal_share(x);
            (x * bell).mul_add(V::of(ROOT_OF_2_BY_PI / 2.0), share)
        },
    }
    GeluTanh {
        value: gated(x, gelu_steepness(x, 1.0)),
        slope: {
            let gate = sigmoid(x * gelu_steepness(x, 1.0));
            (x * gate * (one - gate)).mul_add(gelu_steepness(x, 3.0), gate)
        },
    }
    Swish {
        value: gated(x, k),
        slope: {
            let gate = sigmoid(k * x);
            gate * (k * x).mul_add(one - gate, one)
        },
    }
    Mish {
        value: {
            let grown = exp(V::of(MISH_CEILING).min(x));
            let odds = grown * (grown + V::of(2.0));
            x * (odds / (odds + V::of(2.0)))
        },
        slope: {
            let x = V::of(MISH_CEILING).min(x);
            let grown = exp(x);
            let odds = grown * (grown + V::of(2.0));
            let inverse = one / (odds + V::of(2.0));
            (x * V::of(4.0) * grown * (grown + one)).mul_add(inverse, odds) * inverse
        },
    }
    Softplus {
        value: V::zero().max(x) + ln_1p(exp(-x.abs())),
        slope: if settings.from_output { -exp_m1(-x) } else { sigmoid(x) },
    }
    HardSigmoid {
        value: one.min(V::zero().max(x.mul_add(k, V::of(0.5)))),
        slope: {
            let y = if settings.from_output { x } else { Self::value(x, settings) };
            V::select(V::zero().lt(y) & y.lt(one), k, V::zero())
        },
    }
    HardSwish {
        value: x * HardSigmoid::value(x, Settings { coefficient: V::of(1.0 / 6.0), ..settings }),
        slope: {
            let rising = V::select(V::of(3.0).le(x), one, x.mul_add(V::of(1.0 / 3.0), V::of(0.5)));
            V::select(x.le(V::of(-3.0)), V::zero(), rising)
        },
    }
}

/// `2 sqrt(2 / pi) * (1 + times * GELU_CUBIC * x^2)`. The approximation is `x * sigmoid(x * this)`.
#[inline(always)]
fn gelu_steepness<V: Vector>(x: V, times: f64) -> V {
    let linear = 2.0 * ROOT_OF_2_BY_PI;
    (x * x).mul_add(V::of(linear * times * GELU_CUBIC), V::of(linear))
}

type Lanes<V> = [<V as Vector>::Real; MAX_LANES];

/// Whether an activation is one of the ReLUs, which cost so little that kernels inline them.
pub(super) fn is_rectifier(activation: Activation) -> bool {
    matches!(activation.kind, ActivationKind::Relu | ActivationKind::ClippedRelu | ActivationKind::LeakyRelu)
}

/// The value of an activation that [`is_rectifier`].
#[inline(always)]
pub(super) fn rectify<V: Vector>(activation: Activation, x: V) -> V {
    let settings = Settings::of(activation, false);
    if activation.kind == ActivationKind::Relu {
        Relu::value(x, settings)
    } else if activation.kind == ActivationKind::ClippedRelu {
        ClippedRelu::value(x, settings)
    } else {
        LeakyRelu::value(x, settings)
    }
}

/// [`gradient`] of a single vector, for any activation. To keep its callers small, only those that usually follow a
/// batch norm are inlined.
#[inline(always)]
pub(super) fn any_gradient<V: Vector>(activation: Activation, from_output: bool, at: V, dy: V) -> V {
    let Activation { kind, coefficient, .. } = activation;
    if kind == ActivationKind::Relu {
        return V::select(V::zero().lt(at), dy, V::zero());
    }
    let slope = match kind {
        ActivationKind::ClippedRelu => ClippedRelu::slope(at, Settings::of(activation, from_output)),
        ActivationKind::LeakyRelu => LeakyRelu::slope(at, Settings::of(activation, from_output)),
        ActivationKind::Swish => Swish::slope(at, Settings::of(activation, from_output)),
        ActivationKind::HardSwish => HardSwish::slope(at, Settings::of(activation, from_output)),
        _ => V::from_lanes(&any_slope::<V>(kind, coefficient, from_output, &at.lanes())),
    };
    gradient(slope, dy)
}

#[cold]
#[inline(never)]
fn any_slope<V: Vector>(kind: ActivationKind, coefficient: f64, from_output: bool, at: &Lanes<V>) -> Lanes<V> {
    struct OneVector<V>(V);

    impl<V: Vector> ForCurve for OneVector<V> {
        type Output = fn(Activation, bool, &Lanes<V>) -> Lanes<V>;

        fn of<C: Curve>() -> Self::Output {
            |activation, from_output, at| {
                vectorized!(V, C::slope(V::from_lanes(at), Settings::of(activation, from_output)).lanes())
            }
        }
    }

    for_curve::<OneVector<V>>(kind)(Activation { kind, coefficient, propagate_nan: true }, from_output, at)
}

//! The passes over reals: one loop for each function.

use crate::cpu::activation::{Curve, ForCurve, Settings, for_curve};
use crate::cpu::math::{erf, floor, full_exp, full_ln, ln_1p, maximum, minimum};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::cpu::transfer::Vectors;
use crate::op::Activation;
use crate::op::pointwise::{RealFn, RealUnaryFn};

/// The operands of one pass, each with its factor.
///
/// Every function here needs the same of it: all four have `rows` of `vectors` valid vectors, `out` is exactly an operand
/// or overlaps none, and `out` is aligned if it `streams`.
pub(super) struct Job<T> {
    pub operands: [(Vectors<T>, T); 3],
    pub out: Vectors<T>,
    pub rows: usize,
    pub vectors: usize,
    pub streams: bool,
}

/// Stores the body for each vector of a job. The short form names the operands times their factors, and the long one
/// each operand and its factor. The compiler drops the loads that the body does not use.
macro_rules! each {
    ($V:ty, $job:expr, |$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {
        each!($V, $job, |[a, b, c], [x, y, z]| {
            let ($a, $b, $c) = (a * x, b * y, c * z);
            $body
        })
    };
    ($V:ty, $job:expr, |$values:pat_param, $factors:pat_param| $body:expr) => {{
        let &Job { operands: [(a, x), (b, y), (c, z)], out, rows, vectors, streams } = $job;
        // SAFETY: the loops stay within the vectors that a `Job` has.
        vectorized!($V, unsafe {
            let $factors = [<$V>::splat(x), <$V>::splat(y), <$V>::splat(z)];
            for row in 0..rows {
                let (mut at_a, mut at_b) = (a.start.add(row * a.pitch), b.start.add(row * b.pitch));
                let (mut at_c, mut to) = (c.start.add(row * c.pitch), out.start.add(row * out.pitch));
                for _ in 0..vectors {
                    let $values = [<$V>::load(at_a), <$V>::load(at_b), <$V>::load(at_c)];
                    let value: $V = $body;
                    if streams {
                        value.stream(to)
                    } else {
                        value.store(to)
                    }
                    (at_a, at_b) = (at_a.wrapping_add(a.stride), at_b.wrapping_add(b.stride));
                    (at_c, to) = (at_c.wrapping_add(c.stride), to.add(<$V>::LANES));
                }
            }
        })
    }};
}

/// # Safety
/// See [`Job`].
pub(super) unsafe fn sum<V: Vector>(job: &Job<V::Real>, activation: Option<Activation>) {
    struct Activated<V>(V);

    impl<V: Vector> ForCurve for Activated<V> {
        type Output = unsafe fn(&Job<V::Real>, Activation);

        fn of<C: Curve>() -> Self::Output {
            |job, activation| {
                each!(V, job, |[a, b, c], [x, y, z]| {
                    C::value(c.mul_add(z, b.mul_add(y, a * x)), Settings::of(activation, false))
                })
            }
        }
    }

    match activation {
        // SAFETY: the contract is the same.
        Some(activation) => unsafe { for_curve::<Activated<V>>(activation.kind)(job, activation) },
        None => each!(V, job, |[a, b, c], [x, y, z]| c.mul_add(z, b.mul_add(y, a * x))),
    }
}

/// # Safety
/// See [`Job`].
pub(super) unsafe fn gradient<V: Vector>(job: &Job<V::Real>, activation: Activation, from_output: bool) {
    struct Gradient<V>(V);

    impl<V: Vector> ForCurve for Gradient<V> {
        type Output = unsafe fn(&Job<V::Real>, Activation, bool);

        fn of<C: Curve>() -> Self::Output {
            |job, activation, from_output| {
                each!(V, job, |at, dy, _| C::gradient(at, dy, Settings::of(activation, from_output)))
            }
        }
    }

    // SAFETY: the contract is the same.
    unsafe { for_curve::<Gradient<V>>(activation.kind)(job, activation, from_output) }
}

/// # Safety
/// See [`Job`].
pub(super) unsafe fn select<V: Vector>(job: &Job<V::Real>) {
    each!(V, job, |condition, yes, no| V::select(condition.eq(V::zero()), no, yes));
}

/// # Safety
/// See [`Job`].
#[inline(never)]
pub(super) unsafe fn unary<V: Vector>(job: &Job<V::Real>, function: RealUnaryFn) {
    let one_by_one: fn(f64, f64) -> f64 = match function {
        RealUnaryFn::Abs => return each!(V, job, |x, _, _| x.abs()),
        RealUnaryFn::Floor => return each!(V, job, |x, _, _| floor(x)),
        RealUnaryFn::Ceil => return each!(V, job, |x, _, _| -floor(-x)),
        RealUnaryFn::Round => return each!(V, job, |x, _, _| x.round()),
        RealUnaryFn::Trunc => return each!(V, job, |x, _, _| floor(x.abs()).or_bits(x.and_bits(V::of(-0.0)))),
        RealUnaryFn::Sqrt => return each!(V, job, |x, _, _| x.sqrt()),
        RealUnaryFn::Exp => return each!(V, job, |x, _, _| full_exp(x)),
        RealUnaryFn::Log => return each!(V, job, |x, _, _| full_ln(x)),
        RealUnaryFn::Log1p => return each!(V, job, |x, _, _| ln_1p(x)),
        RealUnaryFn::Erf => return each!(V, job, |x, _, _| erf(x)),
        RealUnaryFn::Expm1 => |x, _| x.exp_m1(),
        RealUnaryFn::Sin => |x, _| x.sin(),
        RealUnaryFn::Cos => |x, _| x.cos(),
        RealUnaryFn::Tan => |x, _| x.tan(),
        RealUnaryFn::Asin => |x, _| x.asin(),
        RealUnaryFn::Acos => |x, _| x.acos(),
        RealUnaryFn::Atan => |x, _| x.atan(),
        RealUnaryFn::Sinh => |x, _| x.sinh(),
        RealUnaryFn::Cosh => |x, _| x.cosh(),
        RealUnaryFn::Asinh => |x, _| x.asinh(),
        RealUnaryFn::Acosh => |x, _| x.acosh(),
        RealUnaryFn::Atanh => |x, _| x.atanh(),
    };
    // SAFETY: the contract is the same.
    unsafe { by_lanes::<V>(job, one_by_one) }
}

/// # Safety
/// See [`Job`].
#[inline(never)]
pub(super) unsafe fn binary<V: Vector>(job: &Job<V::Real>, function: RealFn) {
    let one_by_one: fn(f64, f64) -> f64 = match function {
        RealFn::Add | RealFn::Subtract => unreachable!("the schedule makes these sums"),
        RealFn::Multiply => return each!(V, job, |a, b, _| a * b),
        RealFn::Divide => return each!(V, job, |a, b, _| a / b),
        RealFn::Minimum => return each!(V, job, |a, b, _| minimum(a, b)),
        RealFn::Maximum => return each!(V, job, |a, b, _| maximum(a, b)),
        RealFn::MinimumNumber => return each!(V, job, |a, b, _| V::select(b.is_nan(), a, a.min(b))),
        RealFn::MaximumNumber => return each!(V, job, |a, b, _| V::select(b.is_nan(), a, a.max(b))),
        RealFn::Less => return each!(V, job, |a, b, _| truth::<V>(a.lt(b))),
        RealFn::LessOrEqual => return each!(V, job, |a, b, _| truth::<V>(a.le(b))),
        RealFn::Equal => return each!(V, job, |a, b, _| truth::<V>(a.eq(b))),
        RealFn::NotEqual => return each!(V, job, |a, b, _| truth::<V>(!a.eq(b))),
        RealFn::Remainder => |a, b| a % b,
        RealFn::Power => f64::powf,
        RealFn::Atan2 => f64::atan2,
    };
    // SAFETY: the contract is the same.
    unsafe { by_lanes::<V>(job, one_by_one) }
}

#[inline(always)]
fn truth<V: Vector>(mask: V::Mask) -> V {
    V::select(mask, V::of(1.0), V::zero())
}

/// Networks seldom have the functions that come here, so they share one loop over the standard library's.
///
/// # Safety
/// See [`Job`].
#[inline(never)]
unsafe fn by_lanes<V: Vector>(job: &Job<V::Real>, function: fn(f64, f64) -> f64) {
    each!(V, job, |a, b, _| {
        let (mut lanes, others) = (a.lanes(), b.lanes());
        for (lane, other) in lanes[..V::LANES].iter_mut().zip(others) {
            *lane = Stored::from_f64(function(lane.to_f64(), other.to_f64()));
        }
        V::from_lanes(&lanes)
    });
}

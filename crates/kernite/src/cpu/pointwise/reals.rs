//! The passes over reals: one loop for each function.

use super::schedule::{OPERANDS, Work};
use crate::cpu::activation::{Curve, ForCurve, Settings, for_curve, gradient};
use crate::cpu::math::{erf, floor, full_exp, full_ln, ln_1p, maximum, minimum};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::cpu::transfer::Vectors;
use crate::op::Activation;
use crate::op::pointwise::{RealFn, RealUnaryFn};

/// Where one pass finds the places of its operands and its output for each block, and the operands' factors.
pub(super) struct Job<T> {
    pub operands: [(*const Vectors<T>, T); OPERANDS],
    pub out: *const Vectors<T>,
    pub work: Work,
    pub activation: Activation,
}

/// `rows` of `len` elements, at least one vector's. A row's last vector ends with it, and may overlap the one before.
pub(super) struct Extent {
    pub rows: usize,
    pub len: usize,
    pub streams: bool,
}

/// # Safety
/// The job's places are set, and each is valid for the extent. The output overlaps no operand, unless it is exactly one
/// and the rows are whole vectors. If it streams, they are whole and aligned.
pub(super) type Kernel<T> = unsafe fn(&Job<T>, &Extent);

/// The [`Kernel`] that stores the body for each vector. The short form names the operands times their factors, and the
/// long one each operand, its factor and the job's activation. The compiler drops what the body does not use.
macro_rules! kernel {
    ($V:ty, |$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {
        kernel!($V, |[a, b, c], [x, y, z], _, _| {
            let ($a, $b, $c) = (a * x, b * y, c * z);
            $body
        })
    };
    ($V:ty, |$values:pat_param, $factors:pat_param, $settings:pat_param, $work:pat_param| $body:expr) => {
        |job, extent| {
            // SAFETY: the loops stay within the extent, for which a kernel's places are valid.
            vectorized!($V, unsafe {
                let ([(a, x), (b, y), (c, z)], &Extent { rows, len, streams }) = (job.operands, extent);
                let (a, b, c, out) = (*a, *b, *c, *job.out);
                let ($factors, $work) = ([<$V>::splat(x), <$V>::splat(y), <$V>::splat(z)], job.work);
                let $settings =
                    Settings::<$V>::of(job.activation, matches!(job.work, Work::Gradient { from_output: true, .. }));
                for row in 0..rows {
                    let (mut at_a, mut at_b) = (a.start.add(row * a.pitch), b.start.add(row * b.pitch));
                    let (mut at_c, mut to) = (c.start.add(row * c.pitch), out.start.add(row * out.pitch));
                    let last = to.add(len - <$V>::LANES);
                    loop {
                        while to <= last {
                            let $values = [<$V>::load(at_a), <$V>::load(at_b), <$V>::load(at_c)];
                            let value: $V = $body;
                            if streams {
                                value.stream(to)
                            } else {
                                value.store(to)
                            }
                            (at_a, at_b) = (at_a.add(a.stride), at_b.add(b.stride));
                            (at_c, to) = (at_c.add(c.stride), to.add(<$V>::LANES));
                        }
                        let back = to.offset_from_unsigned(last);
                        if back == <$V>::LANES {
                            break;
                        }
                        (at_a, at_b) = (at_a.sub(back.min(a.stride)), at_b.sub(back.min(b.stride)));
                        (at_c, to) = (at_c.sub(back.min(c.stride)), last);
                    }
                }
            })
        }
    };
}

/// The kernel for work from reals to reals.
pub(super) fn kernel<V: Vector>(work: Work) -> Option<Kernel<V::Real>> {
    Some(match work {
        Work::Sum(None) => kernel!(V, |[a, b, c], [x, y, z], _, _| c.mul_add(z, b.mul_add(y, a * x))),
        Work::Sum(Some(curve)) => for_curve::<Activated<V>>(curve.kind),
        Work::Gradient { curve, .. } => for_curve::<Gradient<V>>(curve.kind),
        Work::Select => kernel!(V, |condition, yes, no| V::select(condition.eq(V::zero()), no, yes)),
        Work::Leak => kernel!(V, |x, slope, _| V::select(x.lt(V::zero()), slope * x, x)),
        Work::Unary(function) => unary::<V>(function).unwrap_or_else(|_| by_lanes::<V>()),
        Work::Binary(function) => binary::<V>(function).unwrap_or_else(|_| by_lanes::<V>()),
        Work::FetchResult | Work::Fetch(_) | Work::Narrow(_) | Work::ToReal | Work::ToInteger => return None,
        Work::FetchInteger(_) | Work::Integer(_) | Work::IntegerBinary(_) | Work::IntegerSelect => return None,
    })
}

struct Activated<V>(V);

impl<V: Vector> ForCurve for Activated<V> {
    type Output = Kernel<V::Real>;

    fn of<C: Curve>() -> Self::Output {
        kernel!(V, |[a, b, c], [x, y, z], settings, _| C::value(c.mul_add(z, b.mul_add(y, a * x)), settings))
    }
}

struct Gradient<V>(V);

impl<V: Vector> ForCurve for Gradient<V> {
    type Output = Kernel<V::Real>;

    fn of<C: Curve>() -> Self::Output {
        kernel!(V, |[at, dy, _], [x, y, _], settings, _| gradient(C::slope(at * x, settings), dy * y))
    }
}

/// A function that networks seldom have. All such share one loop over the standard library's.
type OfLanes = fn(f64, f64) -> f64;

fn unary<V: Vector>(function: RealUnaryFn) -> Result<Kernel<V::Real>, OfLanes> {
    match function {
        RealUnaryFn::Abs => Ok(kernel!(V, |x, _, _| x.abs())),
        RealUnaryFn::Floor => Ok(kernel!(V, |x, _, _| floor(x))),
        RealUnaryFn::Ceil => Ok(kernel!(V, |x, _, _| -floor(-x))),
        RealUnaryFn::Round => Ok(kernel!(V, |x, _, _| x.round())),
        RealUnaryFn::Trunc => Ok(kernel!(V, |x, _, _| floor(x.abs()).or_bits(x.and_bits(V::of(-0.0))))),
        RealUnaryFn::Sqrt => Ok(kernel!(V, |x, _, _| x.sqrt())),
        RealUnaryFn::Exp => Ok(kernel!(V, |x, _, _| full_exp(x))),
        RealUnaryFn::Log => Ok(kernel!(V, |x, _, _| full_ln(x))),
        RealUnaryFn::Log1p => Ok(kernel!(V, |x, _, _| ln_1p(x))),
        RealUnaryFn::Erf => Ok(kernel!(V, |x, _, _| erf(x))),
        RealUnaryFn::Expm1 => Err(|x, _| x.exp_m1()),
        RealUnaryFn::Sin => Err(|x, _| x.sin()),
        RealUnaryFn::Cos => Err(|x, _| x.cos()),
        RealUnaryFn::Tan => Err(|x, _| x.tan()),
        RealUnaryFn::Asin => Err(|x, _| x.asin()),
        RealUnaryFn::Acos => Err(|x, _| x.acos()),
        RealUnaryFn::Atan => Err(|x, _| x.atan()),
        RealUnaryFn::Sinh => Err(|x, _| x.sinh()),
        RealUnaryFn::Cosh => Err(|x, _| x.cosh()),
        RealUnaryFn::Asinh => Err(|x, _| x.asinh()),
        RealUnaryFn::Acosh => Err(|x, _| x.acosh()),
        RealUnaryFn::Atanh => Err(|x, _| x.atanh()),
    }
}

fn binary<V: Vector>(function: RealFn) -> Result<Kernel<V::Real>, OfLanes> {
    match function {
        RealFn::Add | RealFn::Subtract => unreachable!("the schedule makes these sums"),
        RealFn::Multiply => Ok(kernel!(V, |a, b, _| a * b)),
        RealFn::Divide => Ok(kernel!(V, |a, b, _| a / b)),
        RealFn::Minimum => Ok(kernel!(V, |a, b, _| minimum(a, b))),
        RealFn::Maximum => Ok(kernel!(V, |a, b, _| maximum(a, b))),
        RealFn::MinimumNumber => Ok(kernel!(V, |a, b, _| V::select(b.is_nan(), a, a.min(b)))),
        RealFn::MaximumNumber => Ok(kernel!(V, |a, b, _| V::select(b.is_nan(), a, a.max(b)))),
        RealFn::Less => Ok(kernel!(V, |a, b, _| truth::<V>(a.lt(b)))),
        RealFn::LessOrEqual => Ok(kernel!(V, |a, b, _| truth::<V>(a.le(b)))),
        RealFn::Equal => Ok(kernel!(V, |a, b, _| truth::<V>(a.eq(b)))),
        RealFn::NotEqual => Ok(kernel!(V, |a, b, _| truth::<V>(!a.eq(b)))),
        RealFn::Remainder => Err(|a, b| a % b),
        RealFn::Power => Err(f64::powf),
        RealFn::Atan2 => Err(f64::atan2),
    }
}

#[inline(always)]
fn truth<V: Vector>(mask: V::Mask) -> V {
    V::select(mask, V::of(1.0), V::zero())
}

fn by_lanes<V: Vector>() -> Kernel<V::Real> {
    kernel!(V, |[a, b, _], [x, y, _], _, work| {
        let function = match work {
            Work::Unary(function) => unary::<V>(function).err(),
            Work::Binary(function) => binary::<V>(function).err(),
            _ => None,
        };
        let (function, mut lanes) = (function.expect("other work has a loop of its own"), (a * x).lanes());
        for (lane, other) in lanes[..V::LANES].iter_mut().zip((b * y).lanes()) {
            *lane = Stored::from_f64(function(lane.to_f64(), other.to_f64()));
        }
        V::from_lanes(&lanes)
    })
}

//! Reductions and softmax.

use kernite::DType;
use kernite::op::{Expression, Reduction};

use super::Table;
use super::layout::{listed_axes, without_axes};
use super::norm::wide;
use crate::error::{Result, ensure};
use crate::graph::axis_among;
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("ReduceSum", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Sum, x, axes))),
    ("ReduceMean", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Mean, x, axes))),
    ("ReduceProd", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Product, x, axes))),
    ("ReduceMin", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Minimum, x, axes))),
    ("ReduceMax", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Maximum, x, axes))),
    ("ReduceL1", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Norm1, x, axes))),
    ("ReduceL2", |t, call| reduce(t, call, |t, x, axes| t.reduce(Reduction::Norm2, x, axes))),
    ("ReduceSumSquare", |t, call| reduce(t, call, sum_of_squares)),
    ("ReduceLogSum", |t, call| reduce(t, call, log_of_sum)),
    ("ReduceLogSumExp", |t, call| reduce(t, call, log_of_sum_of_exponentials)),
    ("ArgMin", |t, call| search(t, call, Reduction::ArgMinimum)),
    ("ArgMax", |t, call| search(t, call, Reduction::ArgMaximum)),
    ("Softmax", |t, call| softmax(t, call, false)),
    ("LogSoftmax", |t, call| softmax(t, call, true)),
];

type Reducer = fn(&mut Tracer<'_>, Symbol, &[usize]) -> Result<Symbol>;

fn reduce(t: &mut Tracer<'_>, call: &Call<'_>, reducer: Reducer) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    x.check_float()?;
    let mut axes = listed_axes(t, call.optional(1), x.rank())?.unwrap_or_default();
    if axes.is_empty() && !call.flag("noop_with_empty_axes", false)? {
        axes.extend(0..x.rank());
    }
    let y = reducer(t, x, &axes)?;
    Ok(vec![if call.flag("keepdims", true)? { y } else { without_axes(&y, &axes)? }])
}

fn sum_of_squares(t: &mut Tracer<'_>, x: Symbol, axes: &[usize]) -> Result<Symbol> {
    let x = t.stored_as(x, x.element.stored())?;
    let squares = t.map(x.element, [x], |[x]| x.clone() * x)?;
    t.reduce(Reduction::Sum, squares, axes)
}

fn log_of_sum(t: &mut Tracer<'_>, x: Symbol, axes: &[usize]) -> Result<Symbol> {
    let terms = Symbol { element: wide(&x), ..x };
    let sum = t.reduce(Reduction::Sum, terms, axes)?;
    t.map(x.element, [sum], |[sum]| sum.ln())
}

fn log_of_sum_of_exponentials(t: &mut Tracer<'_>, x: Symbol, axes: &[usize]) -> Result<Symbol> {
    let greatest = t.reduce(Reduction::Maximum, x, axes)?;
    let shift = t.map(x.element, [greatest], |[greatest]| {
        greatest.clone().abs().less(Expression::real(f64::INFINITY)).select(greatest, Expression::real(0.0))
    })?;
    let powers = t.map(wide(&x), [x, shift], |[x, shift]| (x - shift).exp())?;
    let log = log_of_sum(t, powers, axes)?;
    t.map(x.element, [log, shift], |[log, shift]| log + shift)
}

fn search(t: &mut Tracer<'_>, call: &Call<'_>, reduction: Reduction) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    ensure!(Unsupported: !call.flag("select_last_index", false)?, "select_last_index is not supported");
    let axes = [axis_among(call.int("axis")?.unwrap_or(0), x.rank())?];
    let y = t.reduce(reduction, x, &axes)?;
    Ok(vec![if call.flag("keepdims", true)? { y } else { without_axes(&y, &axes)? }])
}

fn softmax(t: &mut Tracer<'_>, call: &Call<'_>, log: bool) -> Result<Vec<Symbol>> {
    // Before opset 13 it was over all the axes from that one on.
    let (x, is_old) = (call.input(0)?, call.opset < 13);
    let axis = axis_among(call.int("axis")?.unwrap_or(if is_old { 1 } else { -1 }), x.rank())?;
    let axes = Vec::from_iter(axis..if is_old { x.rank() } else { axis + 1 });
    let y = t.softmax(x, &axes, log)?;
    Ok(vec![if log && matches!(y.dtype(), DType::F32 | DType::F64) { exact_near_zero(t, y, &axes)? } else { y }])
}

/// Recomputes the logarithm of a probability near 1 from the other probabilities, so that a small loss is not 0.
fn exact_near_zero(t: &mut Tracer<'_>, logs: Symbol, axes: &[usize]) -> Result<Symbol> {
    // No two probabilities are above this together.
    let is_dominant = |log: Expression| Expression::real(-0.5).less(log);
    let others = move |[log]: [Expression; 1]| is_dominant(log.clone()).select(Expression::real(0.0), log.exp());
    let others = t.map(logs.element, [logs], others)?;
    let rest = t.reduce(Reduction::Sum, others, axes)?;
    let top = t.map(logs.element, [rest], |[rest]| (-rest).ln_1p())?;
    t.map(logs.element, [logs, top], move |[log, top]| is_dominant(log.clone()).select(top, log))
}

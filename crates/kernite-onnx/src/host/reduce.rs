//! Reductions and running totals, of any element type.

use super::arguments::{Arguments, Inputs, one};
use super::layout::{around, filled, offsets, strides};
use super::numbers::{Wide, widely};
use crate::array::{Array, Value};
use crate::error::Result;
use crate::graph::{Node, axis_among};

/// Takes a total and the next element to the new total.
type Fold<T> = fn(T, T) -> T;

pub(super) fn reduce(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, axes) = (inputs.array(0)?, inputs.ints(1)?.unwrap_or_default());
    let (own, element) = (data.sizes(), data.element_type());
    let mut is_reduced = vec![axes.is_empty() && !node.flag("noop_with_empty_axes", false)?; own.len()];
    for axis in axes {
        is_reduced[axis_among(axis, own.len())?] = true;
    }
    let kept =
        Vec::from_iter(own.iter().zip(&is_reduced).map(|(&size, &is_reduced)| if is_reduced { 1 } else { size }));
    let steps =
        Vec::from_iter(strides(&kept).iter().zip(&is_reduced).map(|(&step, &gone)| if gone { 0 } else { step }));
    let (targets, keeps_axes) = (offsets(own, &steps, 0)?, node.flag("keepdims", true)?);
    let sizes = Vec::from_iter((0..own.len()).filter(|&axis| keeps_axes || !is_reduced[axis]).map(|axis| kept[axis]));
    let (fold, finish): (Fold<f64>, fn(f64) -> f64) = match &*node.operator {
        "ReduceL2" => (|sum, value| sum + value * value, f64::sqrt),
        "ReduceLogSum" => (f64::plus, f64::ln),
        "ReduceLogSumExp" => (log_add_exp, |total| total),
        operator => return one(widely!(element, exactly(operator, data, &targets, &sizes))),
    };
    let mut totals = filled(&sizes, if node.operator == "ReduceLogSumExp" { f64::NEG_INFINITY } else { 0.0 })?;
    targets.iter().zip(data.reals()).for_each(|(&target, value)| totals[target] = fold(totals[target], value));
    totals.iter_mut().for_each(|total| *total = finish(*total));
    one(f64::write(element, &sizes, &totals))
}

/// The reductions that keep integers exact. Each element of `data` goes to its target.
fn exactly<W: Wide>(operator: &str, data: &Array, targets: &[usize], sizes: &[usize]) -> Result<Array> {
    let [least, greatest] = W::bounds(data.element_type());
    let (start, fold): (W, Fold<W>) = match operator {
        "ReduceMax" => (least, W::greater),
        "ReduceMin" => (greatest, W::lesser),
        "ReduceProd" => (W::ONE, W::times),
        "ReduceL1" => (W::ZERO, |sum, value| sum.plus(value.magnitude())),
        "ReduceSumSquare" => (W::ZERO, |sum, value| sum.plus(value.times(value))),
        _ => (W::ZERO, W::plus),
    };
    let mut totals = filled(sizes, start)?;
    targets.iter().zip(W::read(data)).for_each(|(&target, value)| totals[target] = fold(totals[target], value));
    if operator == "ReduceMean" {
        let count = targets.len() / totals.len().max(1);
        totals.iter_mut().for_each(|total| *total = total.over(count, false));
    }
    W::write(data.element_type(), sizes, &totals)
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    let (greater, lesser) = (a.greater(b), a.lesser(b));
    if greater.is_finite() { greater + (lesser - greater).exp().ln_1p() } else { greater }
}

/// `CumSum` and `CumProd`.
pub(super) fn cumulative(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    fn run<W: Wide>(node: &Node, data: &Array, axis: i64) -> Result<Array> {
        match &*node.operator {
            "CumSum" => running(node, data, axis, W::ZERO, W::plus),
            _ => running(node, data, axis, W::ONE, W::times),
        }
    }
    let (data, axis) = (inputs.array(0)?, inputs.required(1, Arguments::int)?);
    one(widely!(data.element_type(), run(node, data, axis)))
}

pub(super) fn log_cum_sum_exp(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    one(running(node, inputs.floats(0)?, node.int("axis")?.unwrap_or(0), f64::NEG_INFINITY, log_add_exp))
}

fn running<W: Wide>(node: &Node, data: &Array, axis: i64, start: W, fold: impl Fn(W, W) -> W) -> Result<Array> {
    let [_, size, inner] = around(data.sizes(), axis_among(axis, data.sizes().len())?);
    let (is_exclusive, is_reversed) = (node.flag("exclusive", false)?, node.flag("reverse", false)?);
    let mut values = W::read(data);
    let mut totals = vec![start; inner.min(values.len())];
    for block in values.chunks_mut((size * inner).max(1)) {
        totals.fill(start);
        for step in (0..size).map(|step| if is_reversed { size - 1 - step } else { step }) {
            for (value, total) in block[step * inner..].iter_mut().zip(&mut totals) {
                let before = std::mem::replace(total, fold(*total, *value));
                *value = if is_exclusive { before } else { *total };
            }
        }
    }
    W::write(data.element_type(), data.sizes(), &values)
}

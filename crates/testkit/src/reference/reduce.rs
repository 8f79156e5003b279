//! Reductions, and softmax, which is made of them.

use kernite::op::{BinaryFn, Reduction};

use super::binary;
use crate::Array;

/// `x` reduced along the axes where `sizes` has 1.
pub fn reduce(reduction: Reduction, x: &Array, sizes: &[usize]) -> Array {
    let mut reduced = Array::filled(sizes, 0.0);
    let (mut groups, mut values) = (vec![Vec::<f64>::new(); reduced.values.len()], x.values.iter());
    let owners = Array::from_fn(&x.sizes, |index| reduced.position(index) as f64);
    owners.values.iter().for_each(|&owner| groups[owner as usize].extend(values.next()));
    reduced.values = groups.iter().map(|group| reduce_group(reduction, group)).collect();
    reduced
}

fn reduce_group(reduction: Reduction, group: &[f64]) -> f64 {
    let each = |function: fn(f64) -> f64| group.iter().map(move |&value| function(value));
    let greatest = |function| each(function).fold(f64::NEG_INFINITY, |a, b| binary(BinaryFn::Maximum, a, b));
    let position = |function| {
        let wanted = greatest(function);
        each(function).position(|value| value == wanted || value.is_nan()).expect("the greatest is among them") as f64
    };
    match reduction {
        Reduction::Sum => group.iter().sum(),
        Reduction::Mean => group.iter().sum::<f64>() / group.len() as f64,
        Reduction::Product => group.iter().product(),
        Reduction::ProductOfNonZeros => group.iter().filter(|&&value| value != 0.0).product(),
        Reduction::Minimum => -greatest(|value| -value),
        Reduction::Maximum => greatest(|value| value),
        Reduction::MaximumMagnitude => greatest(f64::abs),
        Reduction::Norm1 => each(f64::abs).sum(),
        Reduction::Norm2 => each(|value| value * value).sum::<f64>().sqrt(),
        Reduction::ArgMinimum => position(|value| -value),
        Reduction::ArgMaximum => position(|value| value),
        Reduction::ArgMaximumMagnitude => position(f64::abs),
        _ => unimplemented!("{reduction:?} has no reference"),
    }
}

/// The logarithm of the softmax over the axes where `sizes` has 1.
pub fn log_softmax(x: &Array, sizes: &[usize]) -> Array {
    let shifted = x.zip(&x.fold(sizes, f64::NEG_INFINITY, f64::max), |x, greatest| x - greatest);
    shifted.zip(&shifted.map(f64::exp).sum(sizes), |x, sum| x - sum.ln())
}

/// The gradient of a softmax, or of its logarithm, from its output `y`.
pub fn softmax_backward(y: &Array, dy: &Array, sizes: &[usize], log: bool) -> Array {
    let (shares, of_log) = if log { (y.map(f64::exp), dy.clone()) } else { (y.clone(), dy.zip(y, |dy, y| dy * y)) };
    of_log.zip(&shares.zip(&of_log.sum(sizes), |share, sum| share * sum), |direct, spread| direct - spread)
}

/// Each example's loss, and its gradient in the `[batch, classes]` logits.
pub fn cross_entropy(logits: &Array, labels: &Array) -> (Array, Array) {
    let logs = log_softmax(logits, &[logits.sizes[0], 1]);
    let label =
        |example: usize| Some(labels.values[example]).filter(|label| (0.0..logits.sizes[1] as f64).contains(label));
    let loss = Array::from_fn(&labels.sizes, |at| label(at[0]).map_or(0.0, |label| -logs.at(&[at[0], label as usize])));
    let slope = |at: &[usize]| label(at[0]).map_or(0.0, |label| logs.at(at).exp() - f64::from(at[1] as f64 == label));
    (loss, Array::from_fn(&logits.sizes, slope))
}

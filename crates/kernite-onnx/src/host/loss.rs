//! The losses of a classifier.

use super::arguments::{Arguments, Inputs, choice};
use super::layout::{around, filled};
use super::numbers::Wide;
use crate::array::Value;
use crate::error::{Result, ensure};
use crate::graph::Node;

/// `NegativeLogLikelihoodLoss`, and `SoftmaxCrossEntropyLoss`, which takes the log of a softmax first.
pub(super) fn classification(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (scores, labels) = (inputs.floats(0)?, inputs.array(1)?);
    let (sizes, element) = (scores.sizes(), scores.element_type());
    let fits = sizes.len() >= 2 && labels.sizes() == [&sizes[..1], &sizes[2..]].concat();
    ensure!(fits, "the labels {labels} do not fit the scores {scores}");
    let ([_, classes, inner], mut values) = (around(sizes, 1), scores.reals());
    let (weights, ignored) = (inputs.sized(2, &[classes])?, node.int("ignore_index")?);
    let (mut losses, mut total_weight) = (filled(labels.sizes(), 0.0)?, 0.0);
    for (at, (loss, label)) in losses.iter_mut().zip(labels.ints()?).enumerate() {
        let line = (0..classes).map(|class| (at / inner * classes + class) * inner + at % inner);
        if node.operator == "SoftmaxCrossEntropyLoss" {
            let greatest = line.clone().map(|at| values[at]).fold(f64::NEG_INFINITY, f64::max);
            // The greatest term is 1. Adding it would round a small loss away.
            let top = line.clone().find(|&at| values[at] == greatest);
            let others = line.clone().filter(|&at| Some(at) != top);
            let log_sum = others.map(|at| (values[at] - greatest).exp()).sum::<f64>().ln_1p();
            line.for_each(|at| values[at] = values[at] - greatest - log_sum);
        }
        if Some(label) != ignored {
            ensure!((0..classes as i64).contains(&label), "the label {label} is out of range for {classes} classes");
            let weight = weights.as_ref().map_or(1.0, |weights| weights[label as usize]);
            *loss = -weight * values[(at / inner * classes + label as usize) * inner + at % inner];
            total_weight += weight;
        }
    }
    let loss = match choice(node, "reduction", &["mean", "sum", "none"])? {
        "none" => f64::write(element, labels.sizes(), &losses)?,
        "sum" => f64::write(element, &[], &[losses.iter().sum()])?,
        _ => f64::write(element, &[], &[losses.iter().sum::<f64>() / total_weight])?,
    };
    Ok(vec![loss.into(), f64::write(element, sizes, &values)?.into()])
}

//! Layer and RMS norm, as exporters spell them out. A scale and a bias after them become the norm's epilogue.

use super::patterns::{Edges, Found};
use crate::graph::{Attribute, ValueId};

/// `d / sqrt(mean(d²) + epsilon)`, where `d` is `x` or `x - mean(x)`.
pub(super) fn norm(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let inverted = |value| {
        let one_over = || edges.inputs(value, "Div").filter(|&[one, _]| edges.number(one) == Some(1.0)).map(|it| it[1]);
        edges.inputs(value, "Reciprocal").map(|[it]| it).or_else(one_over)
    };
    let [deviations, spread] =
        edges.inputs(root, "Div").or_else(|| edges.either(root, "Mul", |d, inverse| Some([d, inverted(inverse)?])))?;
    let [sum] = edges.inputs(spread, "Sqrt")?;
    let (variance, epsilon) = edges.either(sum, "Add", |variance, it| Some((variance, edges.number(it)?)))?;
    let (squares, axes) = mean(edges, variance)?;
    // The quotient shows that both have one type, so a cast between them does nothing.
    let is_same = |value| value == deviations || edges.inputs(value, "Cast") == Some([deviations]);
    let (factor, parts) = edges.factors(squares, &is_same);
    if factor != 1.0 || parts.len() != 2 || !parts.into_iter().all(is_same) || !(0.0..1.0).contains(&epsilon) {
        return None;
    }
    let centered =
        edges.inputs(deviations, "Sub").filter(|&[x, center]| mean(edges, center) == Some((x, axes.clone())));
    let attributes = vec![
        ("axes", Attribute::Ints(axes)),
        ("centered", Attribute::Int(centered.is_some().into())),
        ("epsilon", Attribute::Float(epsilon)),
    ];
    Some(Found { operator: "kernite.Normalization", input: centered.map_or(deviations, |[x, _]| x), attributes })
}

/// What `value` is the mean of, and along which axes. It keeps them.
fn mean(edges: &Edges<'_>, value: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let node = edges.node(value, "ReduceMean").filter(|node| node.flag("keepdims", true).unwrap_or(false))?;
    Some((node.input(0)?, edges.ints(node.input(1)?).filter(|axes| !axes.is_empty())?))
}

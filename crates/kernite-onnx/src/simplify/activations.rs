//! The activations that exporters spell out.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::patterns::{Edges, Found};
use crate::graph::{Attribute, ValueId};

const CUBIC: f64 = 0.044_715;

fn found(operator: &'static str, input: ValueId) -> Found {
    Found { operator, input, attributes: Vec::new() }
}

/// `x`, if `root` is `number * x * gate(x)` and `argument` gives the `x` of a gate.
fn gated(
    edges: &Edges<'_>,
    root: ValueId,
    number: f64,
    argument: impl Fn(ValueId) -> Option<ValueId>,
) -> Option<ValueId> {
    edges.node(root, "Mul").or(edges.node(root, "Div"))?;
    let (_, leaves) = edges.factors(root, &|value| argument(value).is_some());
    leaves.into_iter().find_map(|gate| argument(gate).filter(|&x| edges.is_product(root, number, &[x, gate])))
}

/// `x / 2 * (1 + erf(x / √2))`
pub(super) fn gelu(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let x = gated(edges, root, 0.5, |gate| {
        let [scaled] = edges.inputs(edges.less_number(gate, 1.0)?, "Erf")?;
        edges.multiple(scaled).filter(|&(factor, _)| edges.is_near(factor, FRAC_1_SQRT_2)).map(|(_, x)| x)
    })?;
    Some(found("Gelu", x))
}

/// `x / 2 * (1 + tanh(√(2 / π) * (x + 0.044715 x³)))`
pub(super) fn gelu_tanh(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let x = gated(edges, root, 0.5, |gate| {
        let [scaled] = edges.inputs(edges.less_number(gate, 1.0)?, "Tanh")?;
        let (_, sum) = edges.multiple(scaled).filter(|it| edges.is_near(it.0, FRAC_2_SQRT_PI * FRAC_1_SQRT_2))?;
        edges.either(sum, "Add", |x, cube| edges.is_product(cube, CUBIC, &[x; 3]).then_some(x))
    })?;
    Some(Found { attributes: vec![("approximate", Attribute::Text("tanh".into()))], ..found("Gelu", x) })
}

/// `x * sigmoid(alpha * x)`
pub(super) fn swish(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    edges.either(root, "Mul", |x, gate| {
        let [scaled] = edges.inputs(gate, "Sigmoid")?;
        let alpha = if scaled == x { 1.0 } else { edges.multiple(scaled).filter(|it| it.1 == x)?.0 };
        Some(Found { attributes: vec![("alpha", Attribute::Float(alpha))], ..found("Swish", x) })
    })
}

/// `x * hard_sigmoid(x)`, or `x * clip(x + 3, 0, 6) / 6`
pub(super) fn hard_swish(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let by_sigmoid = gated(edges, root, 1.0, |gate| {
        let node = edges.node(gate, "HardSigmoid")?;
        let (alpha, beta) = (node.float("alpha").ok()??, node.float("beta").ok()?.unwrap_or(0.5));
        node.input(0).filter(|_| edges.is_near(alpha, 1.0 / 6.0) && beta == 0.5)
    });
    let by_clip = || {
        gated(edges, root, 1.0 / 6.0, |gate| {
            let [shifted, low, high] = edges.inputs(gate, "Clip")?;
            edges.less_number(shifted, 3.0).filter(|_| [low, high].map(|it| edges.number(it)) == [Some(0.0), Some(6.0)])
        })
    };
    Some(found("HardSwish", by_sigmoid.or_else(by_clip)?))
}

/// `x * tanh(softplus(x))`
pub(super) fn mish(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let x =
        gated(edges, root, 1.0, |gate| Some(edges.inputs::<1>(edges.inputs::<1>(gate, "Tanh")?[0], "Softplus")?[0]))?;
    Some(found("Mish", x))
}

/// `where(is_nan(x), 0, x)`, which PyTorch puts after attention's softmax.
pub(super) fn zero_for_nan(edges: &Edges<'_>, root: ValueId) -> Option<Found> {
    let [test, zero, x] = edges.inputs(root, "Where")?;
    (edges.inputs(test, "IsNaN")? == [x] && edges.number(zero)? == 0.0).then(|| found("kernite.ZeroForNan", x))
}

//! Small operators that are formulas of others.

use kernite::op::{Activation, Expression, Reduction};

use super::Table;
use super::conv::{biased, convolve};
use super::norm::wide;
use crate::error::{Result, ensure, error};
use crate::graph::{Attribute, Node, axis_among};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("CausalConvWithState", causal_conv),
    ("GeGLU", |t, call| match call.text("approximate")?.unwrap_or("none") {
        "none" => gated(t, call, Activation::gelu()),
        "tanh" => gated(t, call, Activation::gelu_tanh()),
        other => Err(error!("approximate is {other:?}; expected none or tanh")),
    }),
    ("LpNormalization", lp_normalization),
    ("MeanVarianceNormalization", mean_variance_normalization),
    ("SwiGLU", |t, call| gated(t, call, Activation::swish(call.float("alpha")?.unwrap_or(1.0)))),
];

fn gated(t: &mut Tracer<'_>, call: &Call<'_>, activation: Activation) -> Result<Vec<Symbol>> {
    let [gate, value] = call.alike()?;
    gate.check_float()?;
    ensure!(gate.sizes() == value.sizes(), "the gate is {gate}, but the value is {value}");
    Ok(vec![t.map(gate.element, [gate, value], move |[gate, value]| gate.activate(activation) * value)?])
}

fn lp_normalization(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, power) = (call.input(0)?, call.int("p")?.unwrap_or(2));
    ensure!(matches!(power, 1 | 2), "p is {power}; expected 1 or 2");
    let axis = axis_among(call.int("axis")?.unwrap_or(-1), x.rank())?;
    let norm = t.reduce(if power == 1 { Reduction::Norm1 } else { Reduction::Norm2 }, x, &[axis])?;
    let zero = || Expression::real(0.0);
    Ok(vec![t.map(x.element, [x, norm], move |[x, norm]| norm.clone().equal(zero()).select(zero(), x / norm))?])
}

fn mean_variance_normalization(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, epsilon) = (call.input(0)?, call.float("epsilon")?.unwrap_or(1e-9));
    x.check_float()?;
    let axes = match call.ints("axes")?.unwrap_or(&[0, 2, 3]) {
        [] => (0..x.rank()).collect(),
        axes => axes.iter().map(|&axis| axis_among(axis, x.rank())).collect::<Result<Vec<_>>>()?,
    };
    let element = wide(&x);
    let widened = Symbol { element, ..t.stored_as(x, element.stored())? };
    let mean = t.reduce(Reduction::Mean, widened, &axes)?;
    let centred = t.map(element, [widened, mean], |[x, mean]| x - mean)?;
    let norm = t.reduce(Reduction::Norm2, centred, &axes)?;
    let share = (norm.len() as f64 / x.len().max(1) as f64).sqrt();
    let formula = move |[x, norm]: [Expression; 2]| x / (norm * Expression::real(share) + Expression::real(epsilon));
    Ok(vec![t.map(x.element, [centred, norm], formula)?])
}

fn causal_conv(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let ([x, weights], dilation) = (call.alike()?, call.int("dilation")?.unwrap_or(1));
    let (&[batch, channels, length], &[filters, 1, taps @ (1..)]) = (x.sizes(), weights.sizes()) else {
        return Err(error!("the input is {x} and the weights are {weights}; expected [B, C, L] and [C, 1, K]"));
    };
    ensure!(filters == channels, "the input is {x}, but the weights are {weights}");
    ensure!((1..=i32::MAX.into()).contains(&dilation), "the dilation is {dilation}; expected 1 to {}", i32::MAX);
    let state_sizes = [batch, channels, (taps - 1).saturating_mul(dilation as usize)];
    let past = call.optional(3).map_or_else(|| t.filled(x.element, 0.0, &state_sizes), Ok)?;
    ensure!(past.sizes() == state_sizes, "the state is {past}; expected sizes {state_sizes:?}");
    let whole = t.concat(&[past, x], 2)?;
    let attributes = [("group", Attribute::Int(channels as i64)), ("dilations", Attribute::Ints(vec![dilation]))];
    let conv = Node { attributes: attributes.map(|(name, value)| (name.into(), value)).into(), ..Node::default() };
    let y = if x.len() == 0 { x } else { convolve(t, &conv, whole, weights)? };
    let y = biased(t, call, y)?[0];
    let y = match call.text("activation")?.unwrap_or("none") {
        "none" => y,
        "silu" | "swish" => t.map(y.element, [y], |[y]| y.activate(Activation::silu()))?,
        other => return Err(error!("the activation is {other:?}; expected none, silu or swish")),
    };
    Ok(vec![y, whole.narrowed(2, length, state_sizes[2])?])
}

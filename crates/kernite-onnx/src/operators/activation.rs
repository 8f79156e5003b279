//! Functions of one real.

use kernite::DType;
use kernite::op::{Activation, Expression};

use super::Table;
use super::cast::wrapped;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::step::Form;
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("Sqrt", |t, call| apply(t, call, Expression::sqrt)),
    ("Reciprocal", |t, call| apply(t, call, |x| real(1.0) / x)),
    ("Exp", |t, call| apply(t, call, Expression::exp)),
    ("Log", |t, call| apply(t, call, Expression::ln)),
    ("Expm1", |t, call| apply(t, call, Expression::exp_m1)),
    ("Log1p", |t, call| apply(t, call, Expression::ln_1p)),
    ("Erf", |t, call| apply(t, call, Expression::erf)),
    ("Sin", |t, call| apply(t, call, Expression::sin)),
    ("Cos", |t, call| apply(t, call, Expression::cos)),
    ("Tan", |t, call| apply(t, call, Expression::tan)),
    ("Asin", |t, call| apply(t, call, Expression::asin)),
    ("Acos", |t, call| apply(t, call, Expression::acos)),
    ("Atan", |t, call| apply(t, call, Expression::atan)),
    ("Sinh", |t, call| apply(t, call, Expression::sinh)),
    ("Cosh", |t, call| apply(t, call, Expression::cosh)),
    ("Asinh", |t, call| apply(t, call, Expression::asinh)),
    ("Acosh", |t, call| apply(t, call, Expression::acosh)),
    ("Atanh", |t, call| apply(t, call, Expression::atanh)),
    ("Softsign", |t, call| apply(t, call, |x| x.clone() / (x.abs() + real(1.0)))),
    ("Tanh", |t, call| activate(t, call, Activation::tanh())),
    ("Sigmoid", |t, call| activate(t, call, Activation::sigmoid())),
    ("Softplus", |t, call| activate(t, call, Activation::softplus())),
    ("Mish", |t, call| activate(t, call, Activation::mish())),
    ("HardSwish", |t, call| activate(t, call, Activation::hard_swish())),
    ("Swish", |t, call| activate(t, call, Activation::swish(call.float("alpha")?.unwrap_or(1.0)))),
    ("Elu", |t, call| activate(t, call, Activation::elu(call.float("alpha")?.unwrap_or(1.0)))),
    ("LeakyRelu", |t, call| activate(t, call, Activation::leaky_relu(call.float("alpha")?.unwrap_or(0.01)))),
    ("Relu", relu),
    ("PRelu", parametric_relu),
    ("ThresholdedRelu", thresholded_relu),
    ("Gelu", gelu),
    ("HardSigmoid", hard_sigmoid),
    ("Selu", selu),
    ("Celu", celu),
    ("Shrink", shrink),
    ("Dropout", dropout),
    ("kernite.ZeroForNan", zero_for_nan),
];

fn real(value: f64) -> Expression {
    Expression::real(value)
}

fn apply(t: &mut Tracer<'_>, call: &Call<'_>, f: impl Fn(Expression) -> Expression + 'static) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let of = x.element;
    let stored = move |y: Expression| if of.is_float() { y } else { wrapped(of, y.trunc().cast(DType::I64)) };
    Ok(vec![t.map(of, [x], move |[x]| stored(f(x)))?])
}

fn activate(t: &mut Tracer<'_>, call: &Call<'_>, activation: Activation) -> Result<Vec<Symbol>> {
    apply(t, call, move |x| x.activate(activation))
}

fn relu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    match call.input(0)?.element.is_float() {
        true => activate(t, call, Activation::relu()),
        false => apply(t, call, |x| x.maximum(Expression::integer(0))),
    }
}

fn parametric_relu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let [x, slope] = call.alike()?;
    let (of, zero) = (x.element, if x.element.is_float() { real(0.0) } else { Expression::integer(0) });
    let leak = move |[x, slope]: [Expression; 2]| x.clone().less(zero.clone()).select(slope * x.clone(), x);
    Ok(vec![t.map(of, [x, slope], move |both| wrapped(of, leak(both)))?])
}

fn thresholded_relu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let alpha = call.float("alpha")?.unwrap_or(1.0);
    apply(t, call, move |x| real(alpha).less(x.clone()).select(x, real(0.0)))
}

fn gelu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    match call.text("approximate")?.unwrap_or("none") {
        "none" => activate(t, call, Activation::gelu()),
        "tanh" => activate(t, call, Activation::gelu_tanh()),
        other => Err(error!("approximate is {other:?}; expected none or tanh")),
    }
}

fn hard_sigmoid(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    match (call.float("alpha")?.unwrap_or(0.2), call.float("beta")?.unwrap_or(0.5)) {
        (alpha, 0.5) => activate(t, call, Activation::hard_sigmoid(alpha)),
        (alpha, beta) => {
            apply(t, call, move |x| (x * real(alpha) + real(beta)).activate(Activation::clipped_relu(1.0)))
        }
    }
}

fn selu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let alpha = call.float("alpha")?.unwrap_or(1.673_263_192_176_818_8);
    let gamma = call.float("gamma")?.unwrap_or(1.050_701_022_148_132_3);
    apply(t, call, move |x| x.activate(Activation::elu(alpha)) * real(gamma))
}

fn celu(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let alpha = call.float("alpha")?.unwrap_or(1.0);
    apply(t, call, move |x| {
        let below = (x.clone() / real(alpha)).exp_m1() * real(alpha);
        x.maximum(real(0.0)) + below.minimum(real(0.0))
    })
}

fn shrink(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (bias, lambda) = (call.float("bias")?.unwrap_or(0.0), call.float("lambd")?.unwrap_or(0.5));
    apply(t, call, move |x| {
        let above = real(lambda).less(x.clone()).select(x.clone() - real(bias), real(0.0));
        x.clone().less(real(-lambda)).select(x + real(bias), above)
    })
}

fn dropout(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let mut setting = |index, default| match call.optional(index) {
        Some(given) => t.reals(given).map(|values| values.first().copied().unwrap_or(default)),
        None => Ok(default),
    };
    ensure!(Unsupported: setting(2, 0.0)? == 0.0 || setting(1, 0.5)? == 0.0, "training_mode is not supported");
    // Before opset 10 the mask had the type of the data.
    Ok(vec![x, t.filled(if call.opset < 10 { x.element } else { ElementType::Bool }, 1.0, x.sizes())?])
}

fn zero_for_nan(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    Ok(vec![t.map_as(Form::ZeroForNan, x.element, [x], |[x]| x.clone().equal(x.clone()).select(x, real(0.0)))?])
}

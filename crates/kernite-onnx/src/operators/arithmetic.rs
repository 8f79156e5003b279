//! Arithmetic, comparisons and logic, element by element.

use kernite::DType;
use kernite::op::Expression;

use super::Table;
use super::cast::wrapped;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;
use crate::step::Form;
use crate::trace::{Call, Symbol, Tracer, same_element};

/// A score at or below this hides whatever is added to it.
const DROWNING: f64 = -1e30;

pub(super) const OPERATORS: Table = &[
    ("Abs", |t, call| unary(t, call, |of, x| if of == ElementType::U64 { x } else { x.abs() })),
    ("Neg", |t, call| unary(t, call, |_, x| -x)),
    ("Sign", |t, call| unary(t, call, |of, x| if of == ElementType::U64 { x.not_equal(int(0)) } else { x.sign() })),
    ("Floor", |t, call| unary(t, call, |_, x| x.floor())),
    ("Ceil", |t, call| unary(t, call, |_, x| x.ceil())),
    ("Round", |t, call| unary(t, call, |_, x| x.round())),
    ("Add", |t, call| binary(t, call, Form::Sum, |_, a, b| a + b)),
    ("Sub", |t, call| binary(t, call, Form::Other, |_, a, b| a - b)),
    ("Mul", multiply),
    ("Div", divide),
    ("Mod", remainder),
    ("Pow", power),
    ("Sum", |t, call| fold(t, call, |_, a, b| a + b)),
    ("Min", |t, call| fold(t, call, |of, a, b| ordered(of, ordered(of, a).minimum(ordered(of, b))))),
    ("Max", |t, call| fold(t, call, |of, a, b| ordered(of, ordered(of, a).maximum(ordered(of, b))))),
    ("Mean", mean),
    ("Clip", clip),
    ("Equal", |t, call| compare(t, call, Expression::equal)),
    ("Less", |t, call| compare(t, call, Expression::less)),
    ("LessOrEqual", |t, call| compare(t, call, Expression::less_or_equal)),
    ("Greater", |t, call| compare(t, call, |a, b| b.less(a))),
    ("GreaterOrEqual", |t, call| compare(t, call, |a, b| b.less_or_equal(a))),
    ("IsNaN", |t, call| Ok(vec![t.map(ElementType::Bool, [call.input(0)?], |[x]| x.clone().not_equal(x))?])),
    ("IsInf", is_infinite),
    ("Not", |t, call| Ok(vec![t.map(ElementType::Bool, [call.input(0)?], |[x]| x.equal(int(0)))?])),
    ("And", |t, call| compare(t, call, Expression::and)),
    ("Or", |t, call| compare(t, call, Expression::or)),
    ("Xor", |t, call| compare(t, call, Expression::xor)),
    ("Where", select),
    ("BitwiseNot", |t, call| unary(t, call, |_, x| x ^ int(-1))),
    ("BitwiseAnd", |t, call| binary(t, call, Form::Other, |_, a, b| a & b)),
    ("BitwiseOr", |t, call| binary(t, call, Form::Other, |_, a, b| a | b)),
    ("BitwiseXor", |t, call| binary(t, call, Form::Other, |_, a, b| a ^ b)),
    ("BitShift", shift),
];

type Binary = fn(ElementType, Expression, Expression) -> Expression;

fn int(value: i64) -> Expression {
    Expression::integer(value)
}

/// Gives u64 the order of i64, and undoes that.
fn ordered(element: ElementType, x: Expression) -> Expression {
    if element == ElementType::U64 { x ^ int(i64::MIN) } else { x }
}

fn unary(t: &mut Tracer<'_>, call: &Call<'_>, f: fn(ElementType, Expression) -> Expression) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let of = x.element;
    Ok(vec![t.map(of, [x], move |[x]| wrapped(of, f(of, x)))?])
}

fn binary(t: &mut Tracer<'_>, call: &Call<'_>, form: Form, f: Binary) -> Result<Vec<Symbol>> {
    let inputs = call.alike()?;
    let of = inputs[0].element;
    Ok(vec![t.map_as(form, of, inputs, move |[a, b]| wrapped(of, f(of, a, b)))?])
}

fn fold(t: &mut Tracer<'_>, call: &Call<'_>, f: Binary) -> Result<Vec<Symbol>> {
    let inputs = call.all()?;
    let of = inputs[0].element;
    let join = |all, &next| t.map(of, [all, next], move |[a, b]| wrapped(of, f(of, a, b)));
    Ok(vec![inputs[1..].iter().try_fold(inputs[0], join)?])
}

fn mean(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let sum = fold(t, call, |_, a, b| a + b)?[0];
    sum.check_float()?;
    Ok(vec![t.scaled(sum, 1.0 / call.given.len() as f64)?])
}

fn compare(t: &mut Tracer<'_>, call: &Call<'_>, f: fn(Expression, Expression) -> Expression) -> Result<Vec<Symbol>> {
    let inputs = call.alike()?;
    let of = inputs[0].element;
    Ok(vec![t.map(ElementType::Bool, inputs, move |[a, b]| f(ordered(of, a), ordered(of, b)))?])
}

/// The value of a floating-point input, if it is known and is just one.
fn number(t: &Tracer<'_>, x: &Symbol) -> Option<f64> {
    t.uniform(x).filter(|_| x.element.is_float()).map(|value| value.reals()[0])
}

fn multiply(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let [a, b] = call.alike()?;
    binary(t, call, number(t, &a).or(number(t, &b)).map_or(Form::Other, Form::Scale), |_, a, b| a * b)
}

fn divide(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let form = number(t, &call.input(1)?).map_or(Form::Other, |divisor| Form::Scale(1.0 / divisor));
    binary(t, call, form, |of, a, b| if of == ElementType::U64 { unsigned_quotient(a, b) } else { a / b })
}

/// Of two u64, from the signed quotient of half the dividend, which is at most 1 short.
fn unsigned_quotient(a: Expression, b: Expression) -> Expression {
    let half = (a.clone() >> int(1)) & int(i64::MAX);
    let near = b.clone().less(int(0)).select(int(0), (half / b.clone()) << int(1));
    let rest = a - near.clone() * b.clone();
    near + ordered(ElementType::U64, b).less_or_equal(ordered(ElementType::U64, rest))
}

fn remainder(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let f: Binary = match call.input(0)?.element {
        ElementType::U64 => |_, a, b| a.clone() - unsigned_quotient(a, b.clone()) * b,
        _ if call.flag("fmod", false)? => |_, a, b| a % b,
        _ => |_, a, b| a.modulo(b),
    };
    binary(t, call, Form::Other, f)
}

fn power(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (base, exponent) = (call.input(0)?, call.input(1)?);
    let (of, known) = (base.element, t.uniform(&exponent).map(|value| value.reals()[0]));
    Ok(vec![t.map(of, [base, exponent], move |[x, y]| match known {
        _ if !of.is_float() => wrapped(of, x.pow(y).trunc().cast(DType::I64)),
        Some(1.0) => x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => Expression::real(1.0) / x.sqrt(),
        Some(-1.0) => Expression::real(1.0) / x,
        Some(known) => x.pow(Expression::real(known)),
        None => x.pow(y),
    })?])
}

fn clip(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let mut x = call.input(0)?;
    let (of, [low, high]) = (x.element, [1, 2].map(|index| call.optional(index)));
    let [floor, ceiling] = [low, high].map(|bound| bound.and_then(|bound| number(t, &bound)));
    if let (Some(0.0), Some(ceiling)) = (floor, ceiling.filter(|ceiling| (0.0..f64::MAX).contains(ceiling))) {
        return Ok(vec![t.map(of, [x], move |[x]| x.activate(kernite::op::Activation::clipped_relu(ceiling)))?]);
    }
    for (bound, limit) in [(low, Expression::maximum as fn(_, _) -> _), (high, Expression::minimum)] {
        // Before opset 11 the bounds were attributes, which have one type whatever the tensor's.
        if let Some(bound) = bound.map(|bound| super::cast::cast(t, bound, of)).transpose()? {
            let bound = if bound.len() == 1 { bound.viewed(&[])? } else { bound };
            x = t.map(of, [x, bound], move |[x, bound]| ordered(of, limit(ordered(of, x), ordered(of, bound))))?;
        }
    }
    Ok(vec![x])
}

fn is_infinite(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let sought = |name, value| call.flag(name, true).map(|is_sought| if is_sought { value } else { f64::NAN });
    let (low, high) = (sought("detect_negative", f64::NEG_INFINITY)?, sought("detect_positive", f64::INFINITY)?);
    let test = move |[x]: [Expression; 1]| x.clone().equal(Expression::real(low)).or(x.equal(Expression::real(high)));
    Ok(vec![t.map(ElementType::Bool, [call.input(0)?], test)?])
}

fn select(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (condition, yes, no) = (call.input(0)?, call.input(1)?, call.input(2)?);
    ensure!(condition.element == ElementType::Bool, "the condition is {condition}; expected bool");
    let drowns = |x| number(t, x).is_some_and(|value| value <= DROWNING);
    let form = if drowns(&yes) != drowns(&no) { Form::Mask } else { Form::Other };
    let element = same_element(&[yes, no])?;
    Ok(vec![t.map_as(form, element, [condition, yes, no], |[condition, yes, no]| condition.select(yes, no))?])
}

fn shift(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let f: Binary = match call.required("direction", Node::text)? {
        "LEFT" => |_, a, b| a << b,
        // The second term clears the bits that the sign of an i64 would fill.
        "RIGHT" if call.input(0)?.element == ElementType::U64 => |_, a, b| {
            b.clone().less(int(64)).select((a >> b.clone()) & ((int(i64::MIN) >> b << int(1)) ^ int(-1)), int(0))
        },
        "RIGHT" => |_, a, b| a >> b,
        other => return Err(error!("the direction is {other:?}; expected LEFT or RIGHT")),
    };
    binary(t, call, Form::Other, f)
}

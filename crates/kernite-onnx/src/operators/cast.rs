//! Changes of type.

use kernite::op::Expression;

use super::Table;
use crate::element::ElementType;
use crate::error::Result;
use crate::graph::Node;
use crate::trace::{Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("Cast", |t, call| Ok(vec![cast(t, call.input(0)?, ElementType::from_code(call.required("to", Node::int)?)?)?])),
    ("CastLike", |t, call| Ok(vec![cast(t, call.input(0)?, call.input(1)?.element)?])),
];

/// What C makes of an integer that it stores in `element`. Other types are left as they are.
pub(super) fn wrapped(element: ElementType, value: Expression) -> Expression {
    let bits = 8 * element.size() as i64;
    match element {
        _ if element.is_float() || bits == 64 || element == ElementType::Bool => value,
        _ if element.is_signed_integer() => value << Expression::integer(64 - bits) >> Expression::integer(64 - bits),
        _ => value & Expression::integer((1 << bits) - 1),
    }
}

pub(super) fn cast(t: &mut Tracer<'_>, x: Symbol, to: ElementType) -> Result<Symbol> {
    let from = x.element;
    if from == to || (from, to) == (ElementType::Bool, ElementType::U8) {
        return Ok(Symbol { element: to, ..x });
    }
    let (wrap, sign) = (2f64.powi(64), 2f64.powi(63));
    t.map(to, [x], move |[x]| match to {
        ElementType::Bool => x.not_equal(Expression::integer(0)),
        _ if to.is_float() && from == ElementType::U64 => {
            let is_high = x.clone().less(Expression::integer(0));
            (x + is_high * Expression::real(wrap)).cast(to.stored())
        }
        _ if to.is_float() => x.cast(to.stored()),
        ElementType::U64 if from.is_float() => {
            let is_high = Expression::real(sign).less_or_equal(x.clone());
            (x.trunc() - is_high * Expression::real(wrap)).cast(kernite::DType::I64)
        }
        _ if from.is_float() => wrapped(to, x.trunc().cast(kernite::DType::I64)),
        // A merged formula may hold `x` as a boolean, or as a whole real.
        _ => wrapped(to, x.cast(kernite::DType::I64)),
    })
}

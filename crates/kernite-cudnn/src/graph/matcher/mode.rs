//! The pointwise modes and the reductions' operators, and the expression that each mode stands for.

use kernite::DType;
use kernite::op::{Activation, Expression};

use crate::graph::attribute::Attribute::*;
use crate::graph::descriptor::Descriptor;
use crate::status::{Result, failure};

pub const ADD: i64 = 0;
pub const MUL: i64 = 1;
const MIN: i64 = 2;
pub const MAX: i64 = 3;
const SQRT: i64 = 4;
const ADD_SQUARE: i64 = 5;
pub const DIV: i64 = 6;
const MOD: i64 = 7;
const POW: i64 = 8;
pub const SUB: i64 = 9;
const ABS: i64 = 10;
const CEIL: i64 = 11;
const COS: i64 = 12;
pub const EXP: i64 = 13;
const FLOOR: i64 = 14;
pub const LOG: i64 = 15;
const NEG: i64 = 16;
const RSQRT: i64 = 17;
const SIN: i64 = 18;
const TAN: i64 = 19;
const ERF: i64 = 20;
pub const IDENTITY: i64 = 21;
const RECIPROCAL: i64 = 22;
const ATAN2: i64 = 23;
const FLOOR_MOD: i64 = 24;
/// The activations, in the order of [`activation`].
const FORWARD: i64 = 100;
const LAST_FORWARD: i64 = 107;
const BACKWARD: i64 = 200;
const LAST_BACKWARD: i64 = 207;
const CMP_EQ: i64 = 300;
const CMP_NEQ: i64 = 301;
pub const CMP_GT: i64 = 302;
pub const CMP_GE: i64 = 303;
pub const CMP_LT: i64 = 304;
pub const CMP_LE: i64 = 305;
pub const LOGICAL_AND: i64 = 400;
const LOGICAL_OR: i64 = 401;
const LOGICAL_NOT: i64 = 402;
pub const GEN_INDEX: i64 = 501;
pub const BINARY_SELECT: i64 = 601;

pub const REDUCE_ADD: i64 = 0;
pub const REDUCE_MAX: i64 = 3;

/// The operands of a pointwise operation, by cuDNN's names.
#[derive(Clone, Copy)]
pub enum Port {
    X,
    B,
    T,
    Dy,
}

/// The expression of `settings`. `operand` is asked only for the ports that the mode has.
pub fn expression(settings: &Descriptor, mut operand: impl FnMut(Port) -> Result<Expression>) -> Result<Expression> {
    let (mode, x) = (settings.number(POINTWISE_MODE).unwrap_or(0), operand(Port::X)?);
    let (one, zero) = (Expression::real(1.0), Expression::integer(0));
    // These modes differ for integers, which a floating-point compute type makes reals.
    let promoted = |x: Expression| match settings.number(POINTWISE_MATH_PREC) {
        Some(0 | 2 | 9) => x.cast(DType::F32),
        Some(1) => x.cast(DType::F64),
        _ => x,
    };
    Ok(match mode {
        ADD => x + operand(Port::B)?,
        SUB => x - operand(Port::B)?,
        MUL => x * operand(Port::B)?,
        DIV => promoted(x) / operand(Port::B)?,
        MOD => promoted(x) % operand(Port::B)?,
        FLOOR_MOD => promoted(x).modulo(operand(Port::B)?),
        POW => promoted(x).pow(operand(Port::B)?),
        MIN => x.minimum(operand(Port::B)?),
        MAX => x.maximum(operand(Port::B)?),
        ATAN2 => x.atan2(operand(Port::B)?),
        ADD_SQUARE => x + operand(Port::B)? * operand(Port::B)?,
        SQRT => x.sqrt(),
        RSQRT => one / x.sqrt(),
        RECIPROCAL => one / x,
        ABS => x.abs(),
        CEIL => x.ceil(),
        FLOOR => x.floor(),
        COS => x.cos(),
        SIN => x.sin(),
        TAN => x.tan(),
        EXP => x.exp(),
        LOG => x.ln(),
        ERF => x.erf(),
        NEG => -x,
        IDENTITY => x,
        FORWARD..=LAST_FORWARD => activation(settings, mode - FORWARD, x, None),
        BACKWARD..=LAST_BACKWARD => activation(settings, mode - BACKWARD, x, Some(operand(Port::Dy)?)),
        CMP_EQ => x.equal(operand(Port::B)?),
        CMP_NEQ => x.not_equal(operand(Port::B)?),
        CMP_GT => operand(Port::B)?.less(x),
        CMP_GE => operand(Port::B)?.less_or_equal(x),
        CMP_LT => x.less(operand(Port::B)?),
        CMP_LE => x.less_or_equal(operand(Port::B)?),
        LOGICAL_AND => x.and(operand(Port::B)?),
        LOGICAL_OR => x.or(operand(Port::B)?),
        LOGICAL_NOT => x.equal(zero),
        BINARY_SELECT => operand(Port::T)?.select(x, operand(Port::B)?),
        _ => return Err(failure!(NOT_SUPPORTED, "there is no pointwise mode {mode}")),
    })
}

/// The activation numbered `which` of `x`, or with `dy` its gradient there.
fn activation(settings: &Descriptor, which: i64, x: Expression, dy: Option<Expression>) -> Expression {
    let setting = |attribute, usual| settings.real(attribute).unwrap_or(usual);
    let function = match which {
        0 => return relu(settings, x, dy),
        1 => Activation::tanh(),
        2 => Activation::sigmoid(),
        3 => Activation::elu(setting(POINTWISE_ELU_ALPHA, 1.0)),
        4 => Activation::gelu(),
        5 if setting(POINTWISE_SOFTPLUS_BETA, 1.0) != 1.0 => {
            let (beta, is_forward) = (Expression::real(setting(POINTWISE_SOFTPLUS_BETA, 1.0)), dy.is_none());
            let value = applied(Activation::softplus(), x * beta.clone(), dy);
            return if is_forward { value / beta } else { value };
        }
        5 => Activation::softplus(),
        6 => Activation::swish(setting(POINTWISE_SWISH_BETA, 1.0)),
        _ => Activation::gelu_tanh(),
    };
    applied(function, x, dy)
}

fn applied(function: Activation, x: Expression, dy: Option<Expression>) -> Expression {
    match dy {
        Some(dy) => x.gradient(function, dy),
        None => x.activate(function),
    }
}

/// `x` between the two clips, the upper clip above it, and a line of the given slope below the lower one.
fn relu(settings: &Descriptor, x: Expression, dy: Option<Expression>) -> Expression {
    let [lower, slope] =
        [POINTWISE_RELU_LOWER_CLIP, POINTWISE_RELU_LOWER_CLIP_SLOPE].map(|one| settings.real(one).unwrap_or(0.0));
    let upper = settings.real(POINTWISE_RELU_UPPER_CLIP).filter(|&upper| upper < f32::MAX.into());
    let keeps_nan = settings.number(POINTWISE_NAN_PROPAGATION) != Some(0);
    let function = match (lower, slope, upper) {
        (0.0, 0.0, None) => Activation::relu(),
        (0.0, 0.0, Some(upper)) => Activation::clipped_relu(upper),
        (0.0, _, None) => Activation::leaky_relu(slope),
        _ => {
            let [lower, upper] = [lower, upper.unwrap_or(f64::INFINITY)].map(Expression::real);
            let (zero, is_below) = (Expression::real(0.0), x.clone().less_or_equal(lower.clone()));
            let sloped = |value| if slope == 0.0 { zero.clone() } else { value * Expression::real(slope) };
            return match dy {
                Some(dy) => is_below.select(sloped(dy.clone()), x.less(upper).select(dy, zero.clone())),
                None => is_below.select(lower.clone() + sloped(x.clone() - lower), x.minimum(upper)),
            };
        }
    };
    applied(function.propagate_nan(keeps_nan), x, dy)
}

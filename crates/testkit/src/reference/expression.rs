//! Pointwise expressions, each together with the value that it must have at every element.

use kernite::DType;
use kernite::op::{BinaryFn, Expression};

use super::activation::normal_share;
use super::{Activation, binary};
use crate::{Array, rounded};

/// One value of an expression. A boolean is the integer 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Number {
    Real(f64),
    Integer(i64),
}

use Number::{Integer, Real};

impl Number {
    /// As a real.
    pub fn real(self) -> f64 {
        match self {
            Real(value) => value,
            Integer(value) => value as f64,
        }
    }

    fn is_true(self) -> bool {
        self.real() != 0.0
    }

    fn integer(self) -> i128 {
        match self {
            Real(value) => unreachable!("{value} is no integer"),
            Integer(value) => value.into(),
        }
    }
}

/// An expression, and its value at each element of the output in row-major order.
#[derive(Clone, Debug)]
pub struct Formula {
    /// In Kernite's terms.
    pub expression: Expression,
    /// By the reference. All are of one kind.
    pub values: Vec<Number>,
}

impl Formula {
    /// An input, a scalar, a constant or a result, which has `values` of `dtype`.
    pub fn leaf(expression: Expression, dtype: DType, values: &Array) -> Self {
        let number = |&value: &f64| if dtype.is_float() { Real(value) } else { Integer(value as i64) };
        Self { expression, values: values.values.iter().map(number).collect() }
    }

    /// Whether its values are reals.
    pub fn is_real(&self) -> bool {
        matches!(self.values[0], Real(_))
    }

    /// Its values, as an array of `sizes`.
    pub fn array(&self, sizes: &[usize]) -> Array {
        Array { sizes: sizes.into(), values: self.values.iter().map(|value| value.real()).collect() }
    }

    /// An activation of it.
    #[must_use]
    pub fn activate(&self, activation: Activation) -> Self {
        let values = self.values.iter().map(|x| Real(activation.value(x.real()))).collect();
        Self { expression: self.expression.clone().activate(activation.operation()), values }
    }

    /// `dy` times the slope of `activation` at it.
    #[must_use]
    pub fn gradient(&self, activation: Activation, dy: &Self) -> Self {
        let through = |(x, dy): (&Number, &Number)| Real(activation.slope(x.real()) * dy.real());
        let expression = self.expression.clone().gradient(activation.operation(), dy.expression.clone());
        Self { expression, values: self.values.iter().zip(&dy.values).map(through).collect() }
    }
}

/// What a [`Function`] takes, and how closely devices must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    /// Anything. A result that the reals can hold is exact.
    Any,
    /// Anything, but it is exact only for integers.
    ExactForIntegers,
    /// Anything, and it is never exact.
    Rounded,
    /// Integers alone.
    Integers,
}

/// A function that expressions have.
#[derive(Clone, Copy)]
pub struct Function {
    /// That of its method or operator.
    pub name: &'static str,
    /// How many arguments it takes.
    pub arity: usize,
    /// What it takes.
    pub domain: Domain,
    build: fn(Vec<Expression>) -> Expression,
    value: fn(&[Number]) -> Number,
}

impl Function {
    /// The one of this name.
    pub fn named(name: &str) -> Self {
        *FUNCTIONS.iter().find(|function| function.name == name).unwrap_or_else(|| panic!("{name} is no function"))
    }

    /// This function of `arguments`.
    pub fn of(&self, arguments: &[&Formula]) -> Formula {
        let mut at = vec![Integer(0); arguments.len()];
        let value = |element: usize| {
            at.iter_mut().zip(arguments).for_each(|(at, argument)| *at = argument.values[element]);
            (self.value)(&at)
        };
        let values = (0..arguments[0].values.len()).map(value).collect();
        Formula { expression: (self.build)(arguments.iter().map(|it| it.expression.clone()).collect()), values }
    }
}

macro_rules! functions {
    ($($name:literal $domain:ident |$($argument:ident),+| $build:expr, $value:expr;)*) => {
        /// Every function but the activations.
        pub const FUNCTIONS: &[Function] = &[$(Function {
            name: $name,
            arity: [$(stringify!($argument)),+].len(),
            domain: Domain::$domain,
            build: |arguments| {
                let [$($argument),+] = arguments.try_into().expect("the arity is right");
                $build
            },
            value: |arguments| {
                let [$($argument),+] = arguments.try_into().expect("the arity is right");
                $value
            },
        }),*];
    };
}

functions! {
    "neg" Any |x| -x, either(x, x, |x, _| -x, |x, _| -x);
    "abs" Any |x| x.abs(), either(x, x, |x, _| x.abs(), |x, _| x.abs());
    "sign" Any |x| x.sign(), either(x, x, |x, _| if x == 0.0 { x } else { x.signum() }, |x, _| x.signum());
    "floor" Any |x| x.floor(), either(x, x, |x, _| x.floor(), |x, _| x);
    "ceil" Any |x| x.ceil(), either(x, x, |x, _| x.ceil(), |x, _| x);
    "round" Any |x| x.round(), either(x, x, |x, _| x.round_ties_even(), |x, _| x);
    "trunc" Any |x| x.trunc(), either(x, x, |x, _| x.trunc(), |x, _| x);
    "sqrt" Rounded |x| x.sqrt(), Real(Number::real(x).sqrt());
    "exp" Rounded |x| x.exp(), Real(Number::real(x).exp());
    "exp_m1" Rounded |x| x.exp_m1(), Real(Number::real(x).exp_m1());
    "ln" Rounded |x| x.ln(), Real(Number::real(x).ln());
    "ln_1p" Rounded |x| x.ln_1p(), Real(Number::real(x).ln_1p());
    "erf" Rounded |x| x.erf(), Real(2.0 * normal_share(Number::real(x) * std::f64::consts::SQRT_2) - 1.0);
    "sin" Rounded |x| x.sin(), Real(Number::real(x).sin());
    "cos" Rounded |x| x.cos(), Real(Number::real(x).cos());
    "tan" Rounded |x| x.tan(), Real(Number::real(x).tan());
    "asin" Rounded |x| x.asin(), Real(Number::real(x).asin());
    "acos" Rounded |x| x.acos(), Real(Number::real(x).acos());
    "atan" Rounded |x| x.atan(), Real(Number::real(x).atan());
    "sinh" Rounded |x| x.sinh(), Real(Number::real(x).sinh());
    "cosh" Rounded |x| x.cosh(), Real(Number::real(x).cosh());
    "asinh" Rounded |x| x.asinh(), Real(Number::real(x).asinh());
    "acosh" Rounded |x| x.acosh(), Real(Number::real(x).acosh());
    "atanh" Rounded |x| x.atanh(), Real(Number::real(x).atanh());
    "cast f32" Any |x| x.cast(DType::F32), cast(x, DType::F32);
    "cast f16" Any |x| x.cast(DType::F16), cast(x, DType::F16);
    "cast bf16" Any |x| x.cast(DType::BF16), cast(x, DType::BF16);
    "cast u8" Any |x| x.cast(DType::U8), cast(x, DType::U8);
    "cast i32" Any |x| x.cast(DType::I32), cast(x, DType::I32);
    "cast i64" Any |x| x.cast(DType::I64), cast(x, DType::I64);
    "+" Any |a, b| a + b, either(a, b, |a, b| a + b, |a, b| a + b);
    "-" Any |a, b| a - b, either(a, b, |a, b| a - b, |a, b| a - b);
    "*" Any |a, b| a * b, either(a, b, |a, b| a * b, |a, b| a * b);
    "/" ExactForIntegers |a, b| a / b, either(a, b, |a, b| a / b, |a, b| a.checked_div(b).unwrap_or(0));
    "%" Any |a, b| a % b, either(a, b, |a, b| a % b, |a, b| a.checked_rem(b).unwrap_or(0));
    "modulo" Any |a, b| a.modulo(b), either(a, b, real_modulo, integer_modulo);
    "pow" ExactForIntegers |a, b| a.pow(b), either(a, b, f64::powf, integer_power);
    "atan2" Rounded |a, b| a.atan2(b), Real(Number::real(a).atan2(Number::real(b)));
    "minimum" Any |a, b| a.minimum(b), either(a, b, |a, b| binary(BinaryFn::Minimum, a, b), i128::min);
    "maximum" Any |a, b| a.maximum(b), either(a, b, |a, b| binary(BinaryFn::Maximum, a, b), i128::max);
    "minimum_number" Any |a, b| a.minimum_number(b), either(a, b, f64::min, i128::min);
    "maximum_number" Any |a, b| a.maximum_number(b), either(a, b, f64::max, i128::max);
    "less" Any |a, b| a.less(b), truth(order(a, b).is_some_and(|order| order.is_lt()));
    "less_or_equal" Any |a, b| a.less_or_equal(b), truth(order(a, b).is_some_and(|order| order.is_le()));
    "equal" Any |a, b| a.equal(b), truth(order(a, b).is_some_and(|order| order.is_eq()));
    "not_equal" Any |a, b| a.not_equal(b), truth(order(a, b).is_none_or(|order| order.is_ne()));
    "and" Any |a, b| a.and(b), truth(Number::is_true(a) && Number::is_true(b));
    "or" Any |a, b| a.or(b), truth(Number::is_true(a) || Number::is_true(b));
    "xor" Any |a, b| a.xor(b), truth(Number::is_true(a) != Number::is_true(b));
    "&" Integers |a, b| a & b, bits(a, b, |a, b| a & b);
    "|" Integers |a, b| a | b, bits(a, b, |a, b| a | b);
    "^" Integers |a, b| a ^ b, bits(a, b, |a, b| a ^ b);
    "<<" Integers |a, b| a << b, bits(a, b, |a, b| a << if b < 0 { 64 } else { b.min(64) });
    ">>" Integers |a, b| a >> b, bits(a, b, |a, b| a >> if b < 0 { 64 } else { b.min(64) });
    "select" Any |condition, yes, no| condition.select(yes, no), select(condition, yes, no);
}

/// `integer` of two integers, wrapped to 64 bits, and otherwise `real`.
fn either(a: Number, b: Number, real: fn(f64, f64) -> f64, integer: fn(i128, i128) -> i128) -> Number {
    if matches!((a, b), (Integer(_), Integer(_))) { bits(a, b, integer) } else { Real(real(a.real(), b.real())) }
}

fn bits(a: Number, b: Number, function: fn(i128, i128) -> i128) -> Number {
    Integer(function(a.integer(), b.integer()) as i64)
}

fn truth(is_true: bool) -> Number {
    Integer(is_true.into())
}

fn order(a: Number, b: Number) -> Option<std::cmp::Ordering> {
    if let (Integer(a), Integer(b)) = (a, b) { Some(a.cmp(&b)) } else { a.real().partial_cmp(&b.real()) }
}

fn select(condition: Number, yes: Number, no: Number) -> Number {
    let (taken, other) = if condition.is_true() { (yes, no) } else { (no, yes) };
    either(taken, other, |taken, _| taken, |taken, _| taken)
}

fn cast(x: Number, dtype: DType) -> Number {
    match x {
        _ if dtype.is_float() => Real(rounded(dtype, x.real())),
        Integer(_) if dtype == DType::I64 => x,
        _ => Integer(rounded(dtype, x.real()) as i64),
    }
}

fn real_modulo(a: f64, b: f64) -> f64 {
    let rest = a % b;
    if rest * b < 0.0 { rest + b } else { rest }
}

fn integer_modulo(a: i128, b: i128) -> i128 {
    (a * b.signum()).checked_rem_euclid(b).unwrap_or(0) * b.signum()
}

fn integer_power(base: i128, exponent: i128) -> i128 {
    match (base, exponent) {
        (_, 0) => 1,
        (-1 | 1, ..0) => integer_power(base, -exponent),
        (_, ..0) => 0,
        _ => {
            let root = integer_power(base, exponent / 2);
            (root.wrapping_mul(root).wrapping_mul(if exponent % 2 == 1 { base } else { 1 }) as i64).into()
        }
    }
}

//! The public form of a pointwise expression, which has no types until it meets its operands.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::program::{IntegerFn, MAX_STEPS, RealFn, RealUnaryFn};
use crate::DType;
use crate::op::Activation;

/// A formula for one element, over broadcast tensors and run-time scalars.
///
/// It runs alone as a [`Pointwise`](crate::op::Pointwise), or as the epilogue of a convolution, a matrix product or a
/// batch norm: see [`ConvForward::then`](crate::op::ConvForward::then). Building never fails; those check it.
///
/// A value is a real, an integer or a boolean. Reals are f32, or f64 if any operand is. Integers are i64, and wrap.
/// A boolean counts as 0 or 1, and any value but 0 counts as true. Where an integer meets a real it becomes one.
/// Equal parts are computed once, so a value that is needed twice is simply cloned.
///
/// The operators `+ - * / % & | ^ << >>` and `-` work as in Rust, but are defined everywhere: an integer quotient or
/// remainder by 0 is 0, and a shift by less than 0 or more than 63 shifts every bit out.
///
/// ```
/// use kernite::op::{Activation, Expression};
///
/// let (x, mask) = (Expression::input(0), Expression::input(1));
/// let gated = mask.select(x * Expression::scalar(0), Expression::real(0.0)).activate(Activation::silu());
/// assert_eq!(gated.clone(), gated);
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
#[must_use]
pub struct Expression {
    /// Each comes after its arguments, and none is repeated. Empty once there are more than [`MAX_STEPS`].
    pub(super) terms: Vec<Term>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Term {
    pub function: Function,
    pub arguments: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Function {
    Result,
    Input(usize),
    Scalar(usize),
    Real(Bitwise<f64>),
    Integer(i64),
    Unary(RealUnaryFn),
    /// What it is for reals and for integers. One that has no form for integers makes them reals.
    Binary(RealFn, Option<IntegerFn>),
    Bits(IntegerFn),
    /// 1 where the argument is not 0.
    Truth,
    /// A function of two booleans that gives a third.
    Logical(RealFn, IntegerFn),
    Select,
    Cast(DType),
    Activate(Bitwise<Activation>),
    Gradient {
        activation: Bitwise<Activation>,
        from_output: bool,
    },
}

/// Compares and hashes floats by their bits, so that an expression equals itself whatever it holds.
#[derive(Clone, Copy)]
pub(super) struct Bitwise<T>(pub T);

macro_rules! bitwise {
    ($($type:ty: |$value:ident| $key:expr;)*) => {$(
        impl PartialEq for Bitwise<$type> {
            fn eq(&self, other: &Self) -> bool {
                let key = |$value: $type| $key;
                key(self.0) == key(other.0)
            }
        }

        impl Eq for Bitwise<$type> {}

        impl Hash for Bitwise<$type> {
            fn hash<H: Hasher>(&self, state: &mut H) {
                let $value = self.0;
                $key.hash(state);
            }
        }
    )*};
}

bitwise! {
    f64: |value| value.to_bits();
    Activation: |value| (value.kind, value.coefficient.to_bits(), value.propagate_nan);
}

impl<T: fmt::Debug> fmt::Debug for Bitwise<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident = $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Self {
            Self::of(Function::Unary(RealUnaryFn::$function), [self])
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident = $real:ident $(or $integer:ident)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(self, other: Self) -> Self {
            Self::of(Function::Binary(RealFn::$real, None$(.or(Some(IntegerFn::$integer)))?), [self, other])
        }
    )*};
}

impl Expression {
    /// The element of the input numbered `index`. A floating-point one may be [`scaled`](crate::View::scaled).
    pub fn input(index: usize) -> Self {
        Self::of(Function::Input(index), [])
    }

    /// The real numbered `index` among those that each run is given.
    pub fn scalar(index: usize) -> Self {
        Self::of(Function::Scalar(index), [])
    }

    /// In an epilogue, the operation's own result, before it is rounded to the output's type.
    pub fn result() -> Self {
        Self::of(Function::Result, [])
    }

    /// A real constant.
    pub fn real(value: f64) -> Self {
        Self::of(Function::Real(Bitwise(value)), [])
    }

    /// An integer constant.
    pub fn integer(value: i64) -> Self {
        Self::of(Function::Integer(value), [])
    }

    unary! {
        /// The magnitude. That of an integer is an integer.
        abs = Abs;
        /// Rounds down. Like the next three, it leaves an integer as it is.
        floor = Floor;
        /// Rounds up.
        ceil = Ceil;
        /// Rounds to the nearest, ties to even.
        round = Round;
        /// Rounds towards 0.
        trunc = Trunc;
        /// The square root.
        sqrt = Sqrt;
        /// `e` to this power.
        exp = Exp;
        /// `exp(x) - 1`, accurate near 0.
        exp_m1 = Expm1;
        /// The natural logarithm.
        ln = Log;
        /// `ln(1 + x)`, accurate near 0.
        ln_1p = Log1p;
        /// The error function.
        erf = Erf;
        /// The sine.
        sin = Sin;
        /// The cosine.
        cos = Cos;
        /// The tangent.
        tan = Tan;
        /// The inverse sine.
        asin = Asin;
        /// The inverse cosine.
        acos = Acos;
        /// The inverse tangent.
        atan = Atan;
        /// The hyperbolic sine.
        sinh = Sinh;
        /// The hyperbolic cosine. The tangent is an [`Activation`].
        cosh = Cosh;
        /// The inverse hyperbolic sine.
        asinh = Asinh;
        /// The inverse hyperbolic cosine.
        acosh = Acosh;
        /// The inverse hyperbolic tangent.
        atanh = Atanh;
    }

    binary! {
        /// The lesser, or NaN if either is.
        minimum = Minimum or Minimum;
        /// The greater, or NaN if either is.
        maximum = Maximum or Maximum;
        /// The lesser, passing over a NaN.
        minimum_number = MinimumNumber or Minimum;
        /// The greater, passing over a NaN.
        maximum_number = MaximumNumber or Maximum;
        /// This to the power of `other`, as C's `pow`. Of two integers it is an integer, rounded towards 0, and 0 to a
        /// negative power is 0.
        pow = Power or Power;
        /// The angle of the point `(other, self)`.
        atan2 = Atan2;
        /// `self < other`. Exchange the two for "greater".
        less = Less or Less;
        /// `self <= other`.
        less_or_equal = LessOrEqual or LessOrEqual;
        /// `self == other`, which NaN never is.
        equal = Equal or Equal;
        /// `self != other`. Of a value with itself, it finds NaN.
        not_equal = NotEqual or NotEqual;
    }

    /// The remainder with the sign of `other`, as in Python. That of `%` has the sign of `self`.
    pub fn modulo(self, other: Self) -> Self {
        let is_negative = |value: &Self| value.clone().less(Self::integer(0));
        let rest = self % other.clone();
        let has_wrong_sign = rest.clone().and(is_negative(&rest).xor(is_negative(&other)));
        has_wrong_sign.select(rest.clone() + other, rest)
    }

    /// -1 below 0, 1 above it, and otherwise the value itself.
    pub fn sign(self) -> Self {
        let not_positive = self.clone().less(Self::integer(0)).select(Self::integer(-1), self.clone());
        Self::integer(0).less(self).select(Self::integer(1), not_positive)
    }

    /// Whether both are true. For "not", compare with 0.
    pub fn and(self, other: Self) -> Self {
        self.logical(RealFn::Multiply, IntegerFn::And, other)
    }

    /// Whether either is true.
    pub fn or(self, other: Self) -> Self {
        self.logical(RealFn::Maximum, IntegerFn::Or, other)
    }

    /// Whether just one is true.
    pub fn xor(self, other: Self) -> Self {
        self.logical(RealFn::NotEqual, IntegerFn::Xor, other)
    }

    /// `yes` where this is true, and otherwise `no`. A NaN in the other one has no effect.
    pub fn select(self, yes: Self, no: Self) -> Self {
        Self::of(Function::Select, [self, yes, no])
    }

    /// The value that a tensor of `dtype` would keep: the nearest, ties to even. Integers saturate, and take NaN as 0.
    pub fn cast(self, dtype: DType) -> Self {
        Self::of(Function::Cast(dtype), [self])
    }

    /// An activation function.
    pub fn activate(self, activation: Activation) -> Self {
        Self::of(Function::Activate(Bitwise(activation)), [self])
    }

    /// `dy` times the slope of `activation` at this input. A slope of 0 gives 0 whatever `dy` is.
    pub fn gradient(self, activation: Activation, dy: Self) -> Self {
        self.gradient_from(activation, false, dy)
    }

    pub(crate) fn gradient_from(self, activation: Activation, from_output: bool, dy: Self) -> Self {
        Self::of(Function::Gradient { activation: Bitwise(activation), from_output }, [self, dy])
    }

    fn logical(self, real: RealFn, integer: IntegerFn, other: Self) -> Self {
        Self::of(Function::Logical(real, integer), [self, other].map(|value| Self::of(Function::Truth, [value])))
    }

    fn of<const N: usize>(function: Function, arguments: [Self; N]) -> Self {
        let mut whole = Self { terms: Vec::new() };
        if arguments.iter().all(|argument| !argument.terms.is_empty()) {
            let arguments = arguments.map(|argument| whole.absorb(argument)).into();
            whole.terms.push(Term { function, arguments });
        }
        if whole.terms.len() > MAX_STEPS {
            whole.terms.clear();
        }
        whole
    }

    /// Adds the terms of `part` that are new, and gives the place of its last.
    fn absorb(&mut self, part: Self) -> usize {
        let mut places = Vec::new();
        for mut term in part.terms {
            term.arguments.iter_mut().for_each(|argument| *argument = places[*argument]);
            places.push(place_in(&mut self.terms, term, Term::eq));
        }
        places[places.len() - 1]
    }
}

/// Where `items` has one that is the `same` as `item`, which is added if there is none.
pub(super) fn place_in<T>(items: &mut Vec<T>, item: T, same: impl Fn(&T, &T) -> bool) -> usize {
    items.iter().position(|other| same(other, &item)).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

macro_rules! operators {
    ($($trait:ident::$method:ident = $function:expr;)*) => {$(
        impl std::ops::$trait for Expression {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self::of($function, [self, other])
            }
        }
    )*};
}

operators! {
    Add::add = Function::Binary(RealFn::Add, Some(IntegerFn::Add));
    Sub::sub = Function::Binary(RealFn::Subtract, Some(IntegerFn::Subtract));
    Mul::mul = Function::Binary(RealFn::Multiply, Some(IntegerFn::Multiply));
    Div::div = Function::Binary(RealFn::Divide, Some(IntegerFn::Divide));
    Rem::rem = Function::Binary(RealFn::Remainder, Some(IntegerFn::Remainder));
    BitAnd::bitand = Function::Bits(IntegerFn::And);
    BitOr::bitor = Function::Bits(IntegerFn::Or);
    BitXor::bitxor = Function::Bits(IntegerFn::Xor);
    Shl::shl = Function::Bits(IntegerFn::ShiftLeft);
    Shr::shr = Function::Bits(IntegerFn::ShiftRight);
}

impl std::ops::Neg for Expression {
    type Output = Self;

    fn neg(self) -> Self {
        self * Self::integer(-1)
    }
}

/// Each term in turn, with the places of its arguments: `[Input(0), Unary(Exp)[0]]`.
impl fmt::Debug for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.terms).finish()
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.function)?;
        if self.arguments.is_empty() { Ok(()) } else { write!(f, "{:?}", self.arguments) }
    }
}

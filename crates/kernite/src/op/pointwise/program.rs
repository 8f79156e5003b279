//! An expression as engines see it: a list of steps, each of which gives a real or an i64.

use std::fmt;

use crate::DType;
use crate::op::Activation;

/// The most steps that a program has, which keeps it small enough to copy with its problem.
pub(crate) const MAX_STEPS: usize = 48;
pub(crate) const MAX_INPUTS: usize = 8;
pub(crate) const MAX_SCALARS: usize = 8;

/// The place of an earlier step.
pub(crate) type Value = usize;

/// The C function of the same name, but `Abs` is `fabs` and `Round` is `rint`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RealUnaryFn {
    Abs,
    Floor,
    Ceil,
    Round,
    Trunc,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Erf,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
}

/// A function of two reals. A comparison gives the real 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RealFn {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// C's `fmod`.
    Remainder,
    /// C's `pow`.
    Power,
    Atan2,
    /// NaN if either is.
    Minimum,
    Maximum,
    /// Passes over a NaN.
    MinimumNumber,
    MaximumNumber,
    Less,
    LessOrEqual,
    Equal,
    NotEqual,
}

/// A function of two i64, which wraps. A comparison gives 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IntegerFn {
    Add,
    Subtract,
    Multiply,
    /// Rounds towards 0. By 0 it is 0, and the least i64 by -1 is itself.
    Divide,
    /// Has the sign of the dividend. By 0 or -1 it is 0.
    Remainder,
    /// A negative power is 0, unless the base is 1 or -1.
    Power,
    Minimum,
    Maximum,
    Less,
    LessOrEqual,
    Equal,
    NotEqual,
    And,
    Or,
    Xor,
    /// A count outside `0..64` gives 0.
    ShiftLeft,
    /// Keeps the sign. A count outside `0..64` acts as 63.
    ShiftRight,
}

/// Arguments have the kind that their step needs: nothing is converted unless a step says so.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// The result of the operation whose epilogue this is.
    Result,
    /// An element of the input at this place in [`Program::inputs`], of any type, times its slot's `alpha`.
    Load(usize),
    /// The `alpha` of the slot of a run-time scalar.
    Scalar(usize),
    Constant(f64),
    Unary(RealUnaryFn, Value),
    Binary(RealFn, Value, Value),
    /// The second where the first is not 0, and otherwise the third.
    Select(Value, Value, Value),
    Activate(Activation, Value),
    /// `dy` times the slope `at` the activation's input or output. A slope of 0 gives 0 whatever `dy` is.
    Gradient {
        activation: Activation,
        from_output: bool,
        at: Value,
        dy: Value,
    },
    /// Rounds to a float type that is narrower than the program's reals, and widens again.
    Narrow(DType, Value),
    /// The real nearest to an integer.
    ToReal(Value),

    /// An element of an input of an integer type, with no factor.
    LoadInteger(usize),
    Integer(i64),
    IntegerBinary(IntegerFn, Value, Value),
    IntegerSelect(Value, Value, Value),
    /// The integer nearest to a real, ties to even. It saturates, and takes NaN as 0.
    ToInteger(Value),
}

impl Step {
    /// Whether it gives an i64, and not a real.
    pub fn is_integer(self) -> bool {
        use Step::{Integer, IntegerBinary, IntegerSelect, LoadInteger, ToInteger};
        matches!(self, LoadInteger(_) | Integer(_) | IntegerBinary(..) | IntegerSelect(..) | ToInteger(_))
    }

    pub fn arguments(mut self) -> Vec<Value> {
        self.arguments_mut().into_iter().map(|value| *value).collect()
    }

    pub(super) fn arguments_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Result | Self::Scalar(_) | Self::Constant(_) | Self::Integer(_) => Vec::new(),
            Self::Load(_) | Self::LoadInteger(_) => Vec::new(),
            Self::Unary(_, a) | Self::Activate(_, a) | Self::Narrow(_, a) | Self::ToReal(a) | Self::ToInteger(a) => {
                vec![a]
            }
            Self::Binary(_, a, b) | Self::IntegerBinary(_, a, b) | Self::Gradient { at: a, dy: b, .. } => vec![a, b],
            Self::Select(a, b, c) | Self::IntegerSelect(a, b, c) => vec![a, b, c],
        }
    }
}

/// A tensor that a program reads, with its strides in the form `L` that its problem gives the output's in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Input<L> {
    pub slot: usize,
    pub dtype: DType,
    /// Over the output's axes, with stride 0 along those that it is broadcast on.
    pub layout: L,
}

/// The steps for one element. Each is used, and so is each input.
///
/// The last step is stored, rounded to the output's type as [`Convert`](crate::op::Convert) does. It is an i64 only
/// where the output holds integers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Program<L> {
    /// The type of its reals, f32 or f64. It is i64 where there are none.
    pub real: DType,
    steps: [Step; MAX_STEPS],
    len: usize,
    inputs: [Option<Input<L>>; MAX_INPUTS],
}

impl<L: Copy> Program<L> {
    /// Both lists are within their limits.
    pub(super) fn new(real: DType, steps: &[Step], inputs: &[Input<L>]) -> Self {
        let inputs = std::array::from_fn(|place| inputs.get(place).copied());
        let mut program = Self { real, steps: [Step::Result; MAX_STEPS], len: steps.len(), inputs };
        program.steps[..steps.len()].copy_from_slice(steps);
        program
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps[..self.len]
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input<L>> + Clone {
        self.inputs.iter().map_while(Option::as_ref)
    }

    pub fn layouts_mut(&mut self) -> impl Iterator<Item = &mut L> {
        self.inputs.iter_mut().flatten().map(|input| &mut input.layout)
    }

    /// The same program with each input's strides rewritten, as an engine rewrites the output's.
    pub fn laid_out<M>(&self, layout: impl Fn(L) -> M) -> Program<M> {
        self.placed(|input| layout(input.layout))
    }

    /// As [`laid_out`](Self::laid_out), from the whole of each input.
    pub fn placed<M>(&self, layout: impl Fn(&Input<L>) -> M) -> Program<M> {
        let place = |input: Input<L>| Input { slot: input.slot, dtype: input.dtype, layout: layout(&input) };
        Program { real: self.real, steps: self.steps, len: self.len, inputs: self.inputs.map(|input| input.map(place)) }
    }

    /// The one input, if the program only converts it.
    pub fn copied(&self) -> Option<&Input<L>> {
        self.inputs().next().filter(|_| matches!(self.steps(), [Step::Load(_) | Step::LoadInteger(_)]))
    }

    /// The activation, if any, of an epilogue that only adds each input to the result in turn and then applies that.
    pub fn sum_and_activation(&self) -> Option<Option<Activation>> {
        let (sum, activation) = match *self.steps() {
            [ref sum @ .., Step::Activate(activation, of)] if of + 1 == sum.len() => (sum, Some(activation)),
            ref sum => (sum, None),
        };
        let added = |input: usize| [Step::Load(input), Step::Binary(RealFn::Add, 2 * input, 2 * input + 1)];
        let expected = std::iter::once(Step::Result).chain((0..self.inputs().count()).flat_map(added));
        expected.eq(sum.iter().copied()).then_some(activation)
    }
}

impl<L: Copy + fmt::Debug> fmt::Debug for Program<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {} of {:?}", self.steps(), self.real, self.inputs().collect::<Vec<_>>())
    }
}

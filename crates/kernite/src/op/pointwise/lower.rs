//! From an expression to a program: every value gets its kind, and every conversion a step.

use super::expression::{Expression, Function, Term, place_in};
use super::program::{Input, IntegerFn, MAX_SCALARS, MAX_STEPS, Program, RealFn, RealUnaryFn, Step, Value};
use crate::DType;
use crate::error::{Result, ensure, error};

/// What an expression is lowered for.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    /// The slot and the type of each input.
    pub inputs: &'a [(usize, DType)],
    pub first_scalar: usize,
    pub output: DType,
    pub is_epilogue: bool,
}

/// A boolean is a step of either kind that gives only 0 and 1, so that comparing reals needs no integers.
#[derive(Clone, Copy)]
struct Typed {
    value: Value,
    is_boolean: bool,
}

struct Lowering<'a> {
    setting: Setting<'a>,
    real: DType,
    /// Loads name the expression's inputs, and some steps may prove to be unused.
    steps: Vec<Step>,
}

impl Expression {
    /// How many run-time scalars it takes: one more than the greatest number that it names.
    pub(super) fn scalars(&self) -> usize {
        let count = |term: &Term| if let Function::Scalar(index) = term.function { index + 1 } else { 0 };
        self.terms.iter().map(count).max().unwrap_or(0)
    }

    pub(super) fn lower(&self, setting: Setting<'_>) -> Result<Program<()>> {
        let too_long = || error!(Unsupported, "the expression has more than the limit of {MAX_STEPS} steps");
        let mut lowering = Lowering { setting, real: self.real_type(setting)?, steps: Vec::new() };
        let mut values: Vec<Typed> = Vec::new();
        for (place, Term { function, arguments }) in self.terms.iter().enumerate() {
            let arguments: Vec<_> = arguments.iter().map(|&argument| values[argument]).collect();
            // The store does just the same, and more quickly.
            let is_left_to_store = place + 1 == self.terms.len()
                && *function == Function::Cast(setting.output)
                && !setting.output.is_float();
            values.push(if is_left_to_store { arguments[0] } else { lowering.term(*function, &arguments)? });
        }
        let last = values.last().ok_or_else(too_long)?.value;
        let last = if setting.output.is_float() { lowering.real(last) } else { last };
        let (steps, inputs) = lowering.needed_for(last);
        if steps.len() > MAX_STEPS {
            return Err(too_long());
        }
        ensure!(
            !setting.is_epilogue || steps.contains(&Step::Result),
            "the epilogue never uses Expression::result(); run it as a Pointwise instead"
        );
        let has_reals = steps.iter().any(|step| !step.is_integer());
        Ok(Program::new(if has_reals { lowering.real } else { DType::I64 }, &steps, &inputs))
    }

    fn real_type(&self, Setting { inputs, output, is_epilogue, .. }: Setting<'_>) -> Result<DType> {
        let has_f64 = inputs.iter().any(|&(_, dtype)| dtype == DType::F64)
            || self.terms.iter().any(|term| term.function == Function::Cast(DType::F64));
        ensure!(
            Unsupported: !(is_epilogue && has_f64) || output == DType::F64,
            "the epilogue of an operation on {output} computes in f32, so it takes no f64"
        );
        Ok(if has_f64 || output == DType::F64 { DType::F64 } else { DType::F32 })
    }
}

impl Lowering<'_> {
    fn term(&mut self, function: Function, arguments: &[Typed]) -> Result<Typed> {
        let argument = |place: usize| arguments[place].value;
        let value = match function {
            Function::Result => {
                ensure!(self.setting.is_epilogue, "the expression uses Expression::result(), but is no epilogue");
                self.push(Step::Result)
            }
            Function::Input(index) => {
                let given = self.setting.inputs.len();
                ensure!(index < given, "the expression reads input {index}, but there are {given} inputs");
                let is_float = self.setting.inputs[index].1.is_float();
                self.push(if is_float { Step::Load(index) } else { Step::LoadInteger(index) })
            }
            Function::Scalar(index) => {
                ensure!(
                    Unsupported: index < MAX_SCALARS,
                    "the expression reads scalar {index}; the limit is {MAX_SCALARS} scalars"
                );
                self.push(Step::Scalar(self.setting.first_scalar + index))
            }
            Function::Real(value) => self.push(Step::Constant(value.0)),
            Function::Integer(value) => self.push(Step::Integer(value)),
            Function::Unary(function) => self.unary(function, arguments[0]),
            Function::Binary(real, integer) => self.binary(real, integer, arguments[0], arguments[1]),
            Function::Bits(function) => {
                ensure!(
                    Unsupported: !arguments.iter().any(|&argument| self.is_real(argument)),
                    "the bitwise {function:?} needs integers, but is given a real; cast it first"
                );
                self.integer_binary(function, argument(0), argument(1))
            }
            Function::Truth => self.truth(arguments[0]),
            Function::Logical(_, function) if arguments.iter().all(|given| self.holds_integer(given.value)) => {
                self.integer_binary(function, argument(0), argument(1))
            }
            Function::Logical(function, _) => self.real_binary(function, argument(0), argument(1)),
            Function::Select => self.select(arguments[0], arguments[1], arguments[2]),
            Function::Cast(dtype) => self.cast(dtype, argument(0)),
            Function::Activate(activation) => {
                activation.0.check()?;
                let x = self.real(argument(0));
                self.push(Step::Activate(activation.0, x))
            }
            Function::Gradient { activation, from_output } => {
                activation.0.check()?;
                let (at, dy) = (self.real(argument(0)), self.real(argument(1)));
                self.push(Step::Gradient { activation: activation.0, from_output, at, dy })
            }
        };
        use RealFn::{Equal, Less, LessOrEqual, NotEqual};
        let compares = matches!(function, Function::Binary(Less | LessOrEqual | Equal | NotEqual, _));
        Ok(Typed { value, is_boolean: compares || matches!(function, Function::Truth | Function::Logical(..)) })
    }

    fn unary(&mut self, function: RealUnaryFn, x: Typed) -> Value {
        use RealUnaryFn::{Abs, Ceil, Floor, Round, Trunc};
        match function {
            Floor | Ceil | Round | Trunc if !self.is_real(x) => self.integer(x.value),
            Abs if !self.is_real(x) => {
                let zero = self.push(Step::Integer(0));
                let negated = self.integer_binary(IntegerFn::Subtract, zero, x.value);
                self.integer_binary(IntegerFn::Maximum, x.value, negated)
            }
            _ => {
                let x = self.real(x.value);
                self.push(Step::Unary(function, x))
            }
        }
    }

    fn binary(&mut self, real: RealFn, integer: Option<IntegerFn>, a: Typed, b: Typed) -> Value {
        match integer.filter(|_| !self.is_real(a) && !self.is_real(b)) {
            Some(function) => self.integer_binary(function, a.value, b.value),
            None => self.real_binary(real, a.value, b.value),
        }
    }

    fn real_binary(&mut self, function: RealFn, a: Value, b: Value) -> Value {
        let (a, b) = (self.real(a), self.real(b));
        match (function, self.steps[b]) {
            // Exporters spell out norms and GELU with these.
            (RealFn::Power, Step::Constant(power @ (2.0 | 3.0))) => {
                let square = self.push(Step::Binary(RealFn::Multiply, a, a));
                if power == 2.0 { square } else { self.push(Step::Binary(RealFn::Multiply, square, a)) }
            }
            _ => self.push(Step::Binary(function, a, b)),
        }
    }

    fn integer_binary(&mut self, function: IntegerFn, a: Value, b: Value) -> Value {
        let (a, b) = (self.integer(a), self.integer(b));
        self.push(Step::IntegerBinary(function, a, b))
    }

    fn truth(&mut self, x: Typed) -> Value {
        if x.is_boolean {
            return x.value;
        }
        let zero = Typed { value: self.push(Step::Integer(0)), is_boolean: false };
        self.binary(RealFn::NotEqual, Some(IntegerFn::NotEqual), x, zero)
    }

    fn select(&mut self, condition: Typed, yes: Typed, no: Typed) -> Value {
        let step = if self.is_real(yes) || self.is_real(no) {
            Step::Select(self.real(condition.value), self.real(yes.value), self.real(no.value))
        } else {
            // Rounding a real would lose the truth of a small one, and of NaN.
            let condition = if self.is_real(condition) { self.truth(condition) } else { condition.value };
            Step::IntegerSelect(self.integer(condition), self.integer(yes.value), self.integer(no.value))
        };
        self.push(step)
    }

    fn cast(&mut self, dtype: DType, x: Value) -> Value {
        let (least, most) = match dtype {
            DType::U8 => (0, u8::MAX.into()),
            DType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DType::I64 => return self.integer(x),
            DType::F32 | DType::F64 | DType::F16 | DType::BF16 => {
                let x = self.real(x);
                return if dtype == self.real { x } else { self.push(Step::Narrow(dtype, x)) };
            }
        };
        let (least, most) = (self.push(Step::Integer(least)), self.push(Step::Integer(most)));
        let raised = self.integer_binary(IntegerFn::Maximum, x, least);
        self.integer_binary(IntegerFn::Minimum, raised, most)
    }

    fn holds_integer(&self, value: Value) -> bool {
        self.steps[value].is_integer()
    }

    fn is_real(&self, x: Typed) -> bool {
        !x.is_boolean && !self.holds_integer(x.value)
    }

    fn real(&mut self, value: Value) -> Value {
        match self.steps[value] {
            Step::LoadInteger(input) => self.push(Step::Load(input)),
            Step::Integer(constant) => self.push(Step::Constant(constant as f64)),
            step if step.is_integer() => self.push(Step::ToReal(value)),
            _ => value,
        }
    }

    fn integer(&mut self, value: Value) -> Value {
        if self.holds_integer(value) { value } else { self.push(Step::ToInteger(value)) }
    }

    fn push(&mut self, step: Step) -> Value {
        // 0 and -0 are equal but not the same.
        place_in(&mut self.steps, step, |a, b| match (a, b) {
            (Step::Constant(a), Step::Constant(b)) => a.to_bits() == b.to_bits(),
            _ => a == b,
        })
    }

    /// The steps and the inputs that `last` depends on, numbered afresh.
    fn needed_for(&self, last: Value) -> (Vec<Step>, Vec<Input<()>>) {
        let mut is_needed = vec![false; last + 1];
        is_needed[last] = true;
        for place in (0..=last).rev() {
            if is_needed[place] {
                self.steps[place].arguments().into_iter().for_each(|argument| is_needed[argument] = true);
            }
        }
        let (mut steps, mut inputs) = (Vec::new(), Vec::new());
        for (mut step, _) in self.steps.iter().copied().zip(&is_needed).filter(|&(_, &is_needed)| is_needed) {
            for argument in step.arguments_mut() {
                *argument = is_needed[..*argument].iter().filter(|&&is_needed| is_needed).count();
            }
            if let Step::Load(input) | Step::LoadInteger(input) = &mut step {
                let (slot, dtype) = self.setting.inputs[*input];
                *input = place_in(&mut inputs, Input { slot, dtype, layout: () }, Input::eq);
            }
            steps.push(step);
        }
        (steps, inputs)
    }
}

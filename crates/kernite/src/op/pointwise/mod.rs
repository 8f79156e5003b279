//! The one pointwise expression, which runs alone or as the epilogue of another operation.

mod expression;
mod lower;
mod program;

pub use expression::Expression;
pub(crate) use program::{
    Input, IntegerFn, MAX_INPUTS, MAX_SCALARS, MAX_STEPS, Program, RealFn, RealUnaryFn, Step, Value,
};

use super::Activation;
use super::spec::{Role, Spec};
use crate::error::{Result, ensure, error};
use crate::{DType, TensorDesc};
use lower::Setting;

/// Operand slots.
pub(crate) mod slot {
    /// The first input of an expression, past the operands of whatever it follows. The scalars follow the inputs.
    pub const INPUTS: usize = 7;
}

/// An expression that has been checked against its operands.
pub(super) struct Bound {
    expression: Expression,
    pub program: Program<()>,
}

impl Bound {
    pub fn new(expression: &Expression, inputs: &[TensorDesc], out: &TensorDesc, is_epilogue: bool) -> Result<Self> {
        let count = inputs.len();
        ensure!(Unsupported: count <= MAX_INPUTS, "the expression is given {count} inputs; the limit is {MAX_INPUTS}");
        for (index, input) in inputs.iter().enumerate() {
            input.broadcast_to(out.sizes()).map_err(|cause| error!(InvalidArgument, "input {index}: {cause}"))?;
        }
        let inputs: Vec<_> = (slot::INPUTS..).zip(inputs.iter().map(TensorDesc::dtype)).collect();
        let setting = Setting { inputs: &inputs, first_scalar: slot::INPUTS + count, output: out.dtype(), is_epilogue };
        Ok(Self { expression: expression.clone(), program: expression.lower(setting)? })
    }
}

impl std::fmt::Debug for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.expression.fmt(f)
    }
}

/// Adds the inputs and the scalars of an expression, and ends the building.
pub(super) fn with_operands(mut spec: Spec, expression: &Expression, inputs: &[TensorDesc]) -> Result<Spec> {
    for (index, input) in inputs.iter().enumerate() {
        let role = if input.dtype().is_float() { Role::ScalableInput } else { Role::Input };
        spec = spec.operand(slot::INPUTS + index, format!("input {index}"), input, role);
    }
    for index in 0..expression.scalars() {
        spec = spec.scalar(slot::INPUTS + inputs.len() + index, format!("scalar {index}"));
    }
    spec.checked()
}

impl Program<()> {
    /// A formula of this crate's own, which is within every limit. `inputs` has the slot and the type of each.
    pub fn of(formula: &Expression, inputs: &[(usize, DType)], output: DType) -> Self {
        Self::trusted(formula, Setting { inputs, first_scalar: 0, output, is_epilogue: false })
    }

    /// The epilogue that adds the operands that `spec` has in `slots` and applies `activation`, if there are any.
    pub fn usual(spec: &Spec, slots: &[usize], activation: Option<Activation>) -> Option<Self> {
        let inputs: Vec<_> = slots.iter().filter_map(|&slot| Some((slot, spec.get(slot)?.dtype()))).collect();
        (!inputs.is_empty() || activation.is_some()).then(|| {
            let sum = (0..inputs.len()).map(Expression::input).fold(Expression::result(), |sum, input| sum + input);
            let output = spec.desc(spec.main_output).dtype();
            let setting = Setting { inputs: &inputs, first_scalar: 0, output, is_epilogue: true };
            Self::trusted(&activation.into_iter().fold(sum, Expression::activate), setting)
        })
    }

    fn trusted(formula: &Expression, setting: Setting<'_>) -> Self {
        formula.lower(setting).expect("the operation has checked its settings")
    }

    /// With each input of `spec` broadcast to the sizes of its main output.
    pub fn broadcast_in(&self, spec: &Spec) -> Program<TensorDesc> {
        let sizes = spec.desc(spec.main_output).sizes();
        self.placed(|input| spec.desc(input.slot).broadcast_to(sizes).expect("the operation has checked its inputs"))
    }
}

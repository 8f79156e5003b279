//! The element-wise operations. Each is an [`Expression`] by itself.

mod activation;
mod arithmetic;
mod expression;

pub use activation::{ActivationBackward, ActivationForward};
pub use arithmetic::{Binary, BinaryFn, Convert, Fill, Unary, UnaryFn};
pub use expression::Pointwise;

use super::pointwise::Program;
use super::spec::{Parameters, Spec};
use super::{Expression, Problem};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    pub const A: usize = 0;
    pub const B: usize = 1;
    pub const OUT: usize = 2;
}

/// An operation that is one expression of the operands in `slot::A` and `slot::B`, which are inputs 0 and 1.
pub(crate) struct Formula {
    /// How tuning files know it.
    name: String,
    expression: Expression,
}

impl Formula {
    pub fn new(name: impl Into<String>, expression: Expression) -> Self {
        Self { name: name.into(), expression }
    }

    pub fn fill(value: f64, dtype: DType) -> Self {
        // A real would lose the last digits of a large integer.
        let whole = Expression::integer(value.round_ties_even() as i64);
        Self::new(format!("Fill({value:?})"), if dtype.is_float() { Expression::real(value) } else { whole })
    }
}

impl std::fmt::Debug for Formula {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Parameters for Formula {
    fn problem(&self, spec: &Spec) -> Problem {
        let inputs: Vec<_> = [slot::A, slot::B].into_iter().filter_map(|slot| spec.get(slot)).collect();
        Problem::Map(MapProblem::of(&self.expression, &inputs, spec.desc(slot::OUT)))
    }
}

/// `out = alpha * program + beta * out`, in `slot::OUT`. The output may be exactly one of the inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MapProblem {
    /// Its inputs have the sizes of `out`.
    pub program: Program<TensorDesc>,
    pub out: TensorDesc,
}

impl MapProblem {
    /// From `slot::A`, which broadcasts to `out`, times that slot's `alpha`.
    pub fn copy(from: &TensorDesc, out: &TensorDesc) -> Self {
        Self::of(&Expression::input(0), &[from], out)
    }

    pub fn zeros(out: &TensorDesc) -> Self {
        Self::of(&Expression::integer(0), &[], out)
    }

    fn of(formula: &Expression, inputs: &[&TensorDesc], out: &TensorDesc) -> Self {
        let types: Vec<_> = (slot::A..).zip(inputs.iter().map(|input| input.dtype())).collect();
        let program = Program::of(formula, &types, out.dtype())
            .placed(|input| inputs[input.slot - slot::A].broadcast_to(out.sizes()).expect("every input broadcasts"));
        Self { program, out: *out }
    }
}

/// i64 for integers alone, f64 if any type is f64, and otherwise f32.
pub(crate) fn compute_type(dtypes: impl IntoIterator<Item = DType>) -> DType {
    dtypes
        .into_iter()
        .filter(|dtype| dtype.is_float())
        .map(DType::accumulator)
        .max_by_key(|dtype| dtype.size())
        .unwrap_or(DType::I64)
}

//! The epilogues that the kernels have by name: a bias, a residual and an activation. Any other is declined.

use crate::op::activation::ActivationKind::{GeluTanh, HardSigmoid, HardSwish, Softplus};
use crate::op::conv::{ConvProblem, ConvStrides, slot};
use crate::op::pointwise::{Program, Step};
use crate::op::{Activation, Problem, batch_norm};

pub(super) fn takes(problem: &Problem) -> bool {
    fn adds<L: Copy>(epilogue: &Option<Program<L>>, slots: &[usize]) -> bool {
        epilogue.as_ref().is_none_or(|program| {
            program.sum_and_activation().is_some_and(is_known) && program.inputs().all(|it| slots.contains(&it.slot))
        })
    }
    match problem {
        Problem::Conv(conv) => adds(&conv.epilogue, &[slot::BIAS, slot::RESIDUAL]),
        Problem::MatMul(product) => product.epilogue.is_none(),
        Problem::BatchNorm(norm) => adds(&norm.epilogue, &[batch_norm::slot::RESIDUAL]) && is_known(norm.activation),
        Problem::Map(map) => {
            map.program.inputs().all(|input| input.slot < 2)
                && super::map::function(&map.program).is_some()
                && map.program.steps().iter().all(|step| match *step {
                    Step::Activate(activation, _) | Step::Gradient { activation, .. } => is_known(Some(activation)),
                    _ => true,
                })
        }
        _ => true,
    }
}

fn is_known(activation: Option<Activation>) -> bool {
    activation.is_none_or(|it| !matches!(it.kind, GeluTanh | Softplus | HardSigmoid | HardSwish))
}

pub(super) fn activation<L: Copy>(epilogue: &Option<Program<L>>) -> Option<Activation> {
    epilogue.as_ref()?.sum_and_activation()?
}

pub(super) fn addend<L: Copy>(epilogue: &Option<Program<L>>, slot: usize) -> Option<L> {
    Some(epilogue.as_ref()?.inputs().find(|input| input.slot == slot)?.layout)
}

/// The stride between the values of the bias, which runs through all groups.
pub(super) fn bias(problem: &ConvProblem) -> Option<usize> {
    let ConvStrides { group, channel, .. } = addend(&problem.epilogue, slot::BIAS)?;
    Some(if problem.filters > 1 { channel } else { group })
}

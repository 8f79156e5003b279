//! The products over all rows at once, by the engines of the matrix product.

use crate::Result;
use crate::backend::{Address, Arg, Call, Proposal, Queue};
use crate::cpu::gemm;
use crate::cpu::simd::Isa;
use crate::op::matmul::MatMulProblem;
use crate::op::matmul::slot::{A, B, C};
use crate::op::rnn::{Pass, RnnProblem};

/// The quickest engine. The weights and their gradient have the problem's type, and rows the accumulator's.
pub(super) fn plan(isa: Isa, problem: &RnnProblem, product: &MatMulProblem, limit: Option<usize>) -> Proposal {
    let (dtype, real, has_weights) =
        (problem.dtype, problem.dtype.accumulator(), problem.pass != Pass::BackwardWeights);
    let dtypes = if has_weights { [real, dtype, real] } else { [real, real, dtype] };
    let offered = gemm::mixed(isa, product, dtypes, limit).into_iter().filter(|it| has_weights || it.packed == 0);
    // Weights that are being trained are packed anew for each run.
    let seconds = |it: &Proposal| it.seconds + if problem.pass == Pass::Inference { 0.0 } else { it.pack_seconds };
    offered.min_by(|a, b| seconds(a).total_cmp(&seconds(b))).expect("one engine takes every product without packing")
}

fn plain(address: Address) -> Arg {
    Arg { address, alpha: 1.0, beta: 0.0 }
}

/// # Safety
/// `b` is the right matrix of the product that `engine` was planned for, and `packed` has the bytes that it asked for.
pub(super) unsafe fn pack(engine: &Proposal, b: Address, packed: Address) -> Result<()> {
    let mut call = Call { packed, ..Call::default() };
    call.args[B] = plain(b);
    // SAFETY: those are all that packing uses.
    unsafe { engine.kernel.pack(Queue::default(), &call) }
}

/// # Safety
/// The operands are those of the product that `engine` was planned for, and the memory is as it asked and packed.
pub(super) unsafe fn run(
    engine: &Proposal,
    [a, b]: [Address; 2],
    c: Arg,
    packed: Address,
    workspace: Address,
) -> Result<()> {
    let mut call = Call { packed, workspace, ..Call::default() };
    (call.args[A], call.args[B], call.args[C]) = (plain(a), plain(b), c);
    // SAFETY: that is the whole call.
    unsafe { engine.kernel.run(Queue::default(), &call) }
}

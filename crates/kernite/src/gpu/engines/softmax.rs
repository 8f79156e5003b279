//! Softmax and cross-entropy.

use super::fold::Fold;
use super::walk::positions;
use super::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::op::nest::Axes;
use crate::op::softmax::{CrossEntropyProblem, SoftmaxProblem, loss_slot, slot};
use crate::{DType, TensorDesc};

fn kernel(name: &'static str, dtype: DType, [backward, log, has_labels]: [bool; 3]) -> KernelLaunch {
    KernelLaunch::new(name, include_str!("../kernels/portable/softmax.cl"), dtype.accumulator())
        .flag("BACKWARD", backward)
        .flag("LOG", log)
        .flag("HAS_LABELS", has_labels)
}

pub(super) fn bids(problem: &SoftmaxProblem, context: Context<'_>) -> Vec<Bid> {
    let SoftmaxProblem { log, axes, at, dy, out } = *problem;
    let dtype = at.dtype();
    let launch = kernel("softmax", dtype, [dy.is_some(), log, false])
        .input("x", dtype, slot::AT)
        .when(dy.is_some(), |launch| launch.input("dy", dtype, slot::DY))
        .blended("out", dtype, slot::OUT);
    let streamed: Vec<_> = [("x", at), ("out", out)].into_iter().chain(dy.map(|dy| ("dy", dy))).collect();
    let applied = streamed.len();
    Fold { launch, streamed, inputs: Vec::new(), others: Vec::new(), reduced: axes, gathered: applied - 1, applied }
        .bids("softmax", context)
}

pub(super) fn cross_entropy_bids(problem: &CrossEntropyProblem, context: Context<'_>) -> Vec<Bid> {
    let CrossEntropyProblem { logits, labels, gradient } = *problem;
    let (dtype, classes) = (logits.dtype(), Axes::of([1]));
    let launch = kernel("cross_entropy", dtype, [false, false, true])
        .input("x", dtype, loss_slot::LOGITS)
        .input("labels", labels.dtype(), loss_slot::LABELS)
        .blended("loss", dtype.accumulator(), loss_slot::LOSS)
        .blended("out", dtype, loss_slot::GRADIENT)
        .index("classes", logits.sizes()[1]);
    let column = TensorDesc::strided(labels.dtype(), logits.sizes(), &[labels.strides()[0], 0]);
    let others = vec![
        ("labels", column.expect("it spans what the labels do")),
        ("loss", positions(&logits, classes.others())),
        ("position", positions(&logits, classes)),
    ];
    let streamed = vec![("x", logits), ("out", gradient)];
    Fold { launch, streamed, inputs: Vec::new(), others, reduced: classes, gathered: 1, applied: 2 }
        .bids("cross-entropy", context)
}

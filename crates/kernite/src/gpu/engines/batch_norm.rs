//! Batch normalisation.

use super::fold::Fold;
use super::{Bid, Context, expression};
use crate::gpu::launch::KernelLaunch;
use crate::op::batch_norm::{BatchNormProblem, Mode, slot};

const FORWARD: &str = include_str!("../kernels/portable/batch_norm_forward.cl");
const BACKWARD: &str = include_str!("../kernels/portable/batch_norm_backward.cl");

pub(super) fn bids(problem: &BatchNormProblem, context: Context<'_>) -> Vec<Bid> {
    let BatchNormProblem { x, out, parameters, residual, dy, y, reduced, .. } = *problem;
    let (dtype, terms) = (x.dtype(), (x.len() / parameters.len()) as f64);
    let (launch, gathered) = match problem.mode {
        Mode::Training => (forward(problem).scalar("unbiased_share", (terms - 1.0).max(1.0).recip()), 1),
        Mode::Inference => (forward(problem), 0),
        Mode::Backward | Mode::BackwardFrozen => (backward(problem), 2 + usize::from(y.is_some())),
    };
    let launch = launch
        .input("x", dtype, slot::X)
        .input("scale", parameters.dtype(), slot::SCALE)
        .blended("out", dtype, slot::OUT)
        .rarely_blends("out")
        .scalar("share", terms.recip())
        .scalar("epsilon", problem.epsilon);
    let named = [("x", Some(x)), ("out", Some(out)), ("residual", residual), ("dy", dy), ("y", y)];
    let streamed: Vec<_> = named.into_iter().filter_map(|(name, desc)| Some((name, desc?))).collect();
    let inputs =
        Vec::from_iter(expression::inputs(problem.epilogue.as_ref()).map(|(name, input)| (name, input.layout)));
    let applied = streamed.len() + inputs.iter().filter(|(_, desc)| desc.span() >= x.len()).count();
    let fold = Fold { launch, streamed, inputs, others: vec![("small", parameters)], reduced, gathered, applied };
    let mut bids = fold.bids("batch-norm", context);
    bids.push(Bid::new("batch-norm-resident", fold.resident(context)));
    bids
}

fn forward(problem: &BatchNormProblem) -> KernelLaunch {
    let (dtype, real) = (problem.x.dtype(), problem.parameters.dtype());
    KernelLaunch::new("batch_norm_forward", FORWARD, real)
        .header(include_str!("../kernels/moments.h"))
        .input("bias", real, slot::BIAS)
        .expression(problem.epilogue.as_ref(), dtype)
        .when(problem.saves || problem.mode == Mode::Inference, |launch| {
            launch.output("mean", real, slot::MEAN).output("spread", real, slot::SPREAD)
        })
        .when(problem.tracks, |launch| {
            let launch = launch.blended("running_mean", real, slot::RUNNING_MEAN);
            launch.blended("running_variance", real, slot::RUNNING_VARIANCE)
        })
        .flag("SAVES", problem.saves)
        .flag("TRACKS", problem.tracks)
}

fn backward(problem: &BatchNormProblem) -> KernelLaunch {
    let (dtype, real) = (problem.x.dtype(), problem.parameters.dtype());
    let has_bias = problem.activation.is_some() && problem.y.is_none();
    KernelLaunch::new("batch_norm_backward", BACKWARD, real)
        .header(include_str!("../kernels/gradient_sums.h"))
        .input("dy", dtype, slot::DY)
        .input("mean", real, slot::MEAN)
        .input("spread", real, slot::SPREAD)
        .blended("dscale", real, slot::DSCALE)
        .blended("dbias", real, slot::DBIAS)
        .when(has_bias, |launch| launch.input("bias", real, slot::BIAS))
        .when(problem.y.is_some(), |launch| launch.input("y", dtype, slot::Y))
        .when(problem.residual.is_some(), |launch| launch.blended("residual", dtype, slot::RESIDUAL))
        .slopes(problem.activation)
        .flag("HAS_RESIDUAL", problem.residual.is_some())
        .flag("HAS_BIAS", has_bias)
        .flag("HAS_OUTPUT", problem.y.is_some())
        .flag("FROZEN", problem.mode == Mode::BackwardFrozen)
}

//! Reductions.

use super::fold::Fold;
use super::walk::positions;
use super::{Bid, Context};
use crate::TensorDesc;
use crate::gpu::launch::KernelLaunch;
use crate::op::Reduction;
use crate::op::reduce::{DotProblem, ReduceProblem, slot};

pub(super) fn bids(problem: &ReduceProblem, context: Context<'_>) -> Vec<Bid> {
    fold(problem, None).bids("reduce", context)
}

pub(super) fn dot_bids(problem: &DotProblem, context: Context<'_>) -> Vec<Bid> {
    fold(&problem.sum, Some(problem.factors)).bids("dot", context)
}

fn fold(problem: &ReduceProblem, factors: Option<TensorDesc>) -> Fold {
    let ReduceProblem { reduction, axes, x, y } = *problem;
    let (term, meet, result) = match reduction {
        Reduction::Sum => ("ITSELF", "SUM", "ITSELF"),
        Reduction::Mean => ("ITSELF", "SUM", "MEAN"),
        Reduction::Product => ("ITSELF", "PRODUCT", "ITSELF"),
        Reduction::ProductOfNonZeros => ("ONE_FOR_ZERO", "PRODUCT", "ITSELF"),
        Reduction::Minimum | Reduction::ArgMinimum => ("NEGATIVE", "GREATEST", "NEGATIVE"),
        Reduction::Maximum | Reduction::ArgMaximum => ("ITSELF", "GREATEST", "ITSELF"),
        Reduction::MaximumMagnitude | Reduction::ArgMaximumMagnitude => ("MAGNITUDE", "GREATEST", "ITSELF"),
        Reduction::Norm1 => ("MAGNITUDE", "SUM", "ITSELF"),
        Reduction::Norm2 => ("SQUARE", "SUM", "ROOT"),
    };
    let real = crate::op::map::compute_type([x.dtype(), y.dtype()]);
    let launch = KernelLaunch::new("reduce", include_str!("../kernels/portable/reduce.cl"), real)
        .input("x", x.dtype(), slot::X)
        .when(factors.is_some(), |launch| launch.input("factors", x.dtype(), slot::FACTORS))
        .flag("HAS_FACTORS", factors.is_some())
        .blended("y", y.dtype(), slot::Y)
        .scalar("terms", (x.len() / y.len()) as f64)
        .define("TERM", term)
        .define("MEET", meet)
        .define("RESULT", result)
        .flag("FINDS_POSITION", reduction.finds_position());
    let mut others = vec![("y", y)];
    others.extend(reduction.finds_position().then(|| ("position", positions(&x, axes))));
    let streamed = Vec::from_iter([("x", x)].into_iter().chain(factors.map(|factors| ("factors", factors))));
    Fold { launch, gathered: streamed.len(), streamed, inputs: Vec::new(), others, reduced: axes, applied: 0 }
}

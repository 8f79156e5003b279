//! The operands and the folds that the engines of the norms share.

use crate::TensorDesc;
use crate::gpu::engines::Context;
use crate::gpu::engines::expression;
use crate::gpu::engines::fold::Fold;
use crate::gpu::engines::walk::THREADS;
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::Recipe;
use crate::op::norm::{NormProblem, slot};

const FORWARD: &str = include_str!("../../kernels/portable/norm_forward.cl");
const BACKWARD: &str = include_str!("../../kernels/portable/norm_backward.cl");
const PARAMETERS: &str = include_str!("../../kernels/portable/norm_parameters.cl");
const PARTIALS: &str = include_str!("../../kernels/portable/norm_partials.cl");
pub(super) const MOMENTS: &str = include_str!("../../kernels/moments.h");
pub(super) const GRADIENT_SUMS: &str = include_str!("../../kernels/gradient_sums.h");
pub(super) const TEAM: &str = include_str!("../../kernels/team.h");

/// The parameters of a block of `norm_partials`, which fill a sector of memory.
const COLUMNS: usize = 8;

type Named = Vec<(&'static str, TensorDesc)>;

/// The tensors of the input's sizes and type, with `x` first.
pub(super) fn streamed(problem: &NormProblem) -> Named {
    let NormProblem { x, out, residual, sum, dy, .. } = *problem;
    let named = [("x", Some(x)), ("residual", residual), ("dy", dy), ("out", Some(out)), ("sum", sum)];
    named.into_iter().filter_map(|(name, desc)| Some((name, desc?))).collect()
}

/// The parameters and the epilogue's inputs, which may repeat along a vector.
pub(super) fn inputs(problem: &NormProblem) -> Named {
    let inputs = expression::inputs(problem.epilogue.as_ref()).map(|(name, input)| (name, input.layout));
    inputs.chain(problem.has_parameters().then_some(("parameters", problem.parameters))).collect()
}

/// How many tensors of the input's size one pass moves.
fn moved(problem: &NormProblem) -> usize {
    streamed(problem).len() + inputs(problem).iter().filter(|(_, desc)| desc.span() >= problem.x.len()).count()
}

/// The bytes of one pass.
pub(super) fn traffic(problem: &NormProblem) -> usize {
    moved(problem) * problem.x.len() * problem.x.dtype().size()
}

/// The kernel with the problem's operands, but for the gradients of the parameters.
pub(super) fn kernel(name: &'static str, text: &'static str, problem: &NormProblem) -> KernelLaunch {
    let (dtype, real) = (problem.x.dtype(), problem.statistics.dtype());
    let mut launch = KernelLaunch::new(name, text, real)
        .header(include_str!("../../kernels/norm.h"))
        .input("x", dtype, slot::X)
        .blended("out", dtype, slot::OUT)
        .when(problem.sum.is_some(), |launch| launch.output("sum", dtype, slot::SUM))
        .when(problem.dy.is_none(), |launch| launch.expression(problem.epilogue.as_ref(), dtype))
        .when(problem.saves || problem.dy.is_some(), with_statistics)
        .flag("IS_CENTERED", problem.is_centered)
        .flag("HAS_SUM", problem.sum.is_some())
        .flag("SAVES", problem.saves)
        .scalar("share", problem.statistics.span() as f64 / problem.x.len() as f64)
        .scalar("epsilon", problem.epsilon);
    let optional = [
        ("residual", problem.residual.map(|_| dtype), slot::RESIDUAL),
        ("dy", problem.dy.map(|_| dtype), slot::DY),
        ("scale", problem.scale, slot::SCALE),
        ("bias", problem.bias, slot::BIAS),
    ];
    for (name, dtype, slot) in optional {
        launch = dtype.into_iter().fold(launch, |launch, dtype| launch.input(name, dtype, slot));
        launch = launch.flag(format!("HAS_{}", name.to_uppercase()), dtype.is_some());
    }
    launch
}

pub(super) fn with_statistics(launch: KernelLaunch) -> KernelLaunch {
    let real = launch.real;
    launch.output("mean", real, slot::MEAN).output("inverse", real, slot::INVERSE)
}

fn with_gradients(mut launch: KernelLaunch, problem: &NormProblem) -> KernelLaunch {
    for (name, dtype, slot) in [("dscale", problem.dscale, slot::DSCALE), ("dbias", problem.dbias, slot::DBIAS)] {
        launch = dtype.into_iter().fold(launch, |launch, dtype| launch.blended(name, dtype, slot));
        launch = launch.flag(format!("HAS_{}", name.to_uppercase()), dtype.is_some());
    }
    launch
}

/// The whole of `y` or `dx`.
pub(super) fn fold(problem: &NormProblem) -> Fold {
    step(problem, 1, false)
}

/// A fold whose statistics are each those of `sharers` of the problem's. If it `fills_cells`, it stops at their sums.
pub(super) fn step(problem: &NormProblem, sharers: usize, fills_cells: bool) -> Fold {
    let launch = match problem.dy {
        Some(_) => kernel("norm_backward", BACKWARD, problem).header(GRADIENT_SUMS),
        None => kernel("norm_forward", FORWARD, problem).header(MOMENTS),
    };
    Fold {
        launch: launch.divisor("sharers", sharers).flag("FILLS_CELLS", fills_cells),
        streamed: streamed(problem),
        inputs: inputs(problem),
        others: vec![("statistics", problem.statistics)],
        reduced: problem.reduced,
        gathered: 1 + usize::from(problem.residual.or(problem.dy).is_some()),
        applied: if fills_cells { 0 } else { moved(problem) },
    }
}

/// The gradients of the scale and the bias, in a pass of their own.
pub(super) fn parameter_fold(problem: &NormProblem) -> Fold {
    Fold {
        launch: with_gradients(kernel("norm_parameters", PARAMETERS, problem), problem).header(GRADIENT_SUMS),
        streamed: streamed(problem)[..2].into(),
        inputs: vec![("statistics", problem.statistics)],
        others: vec![("parameters", problem.parameters)],
        reduced: problem.weighted.others(),
        gathered: 2,
        applied: 0,
    }
}

/// Adds the launch that sums `slabs` of partial gradients for the bias, and as many for the scale.
pub(super) fn sum_partials(
    recipe: &mut Recipe,
    problem: &NormProblem,
    partials: Place,
    slabs: usize,
    context: Context<'_>,
) {
    let (real, count) = (problem.statistics.dtype(), problem.parameters.span());
    let launch = with_gradients(KernelLaunch::new("norm_partials", PARTIALS, real), problem)
        .input("partials", real, partials)
        .index("slabs", slabs)
        .index("parameter_count", count)
        .define("COLUMNS", COLUMNS)
        .grid(count.div_ceil(COLUMNS), context.device.threads(THREADS).max(COLUMNS));
    recipe.run.push(launch, context.device.memory_seconds((2 * slabs * count * real.size()) as f64));
}

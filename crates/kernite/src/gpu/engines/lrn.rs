//! Local response normalisation.

use super::walk::{Fit, THREADS, Walk, dividing};
use super::{Bid, Context, require};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::lrn::{LrnProblem, slot};
use crate::op::nest::Axes;
use crate::{DType, TensorDesc};

const ANY: &str = include_str!("../kernels/portable/lrn_any.cl");
const RUN: &str = include_str!("../kernels/portable/lrn_run.cl");

const LARGEST_HELD_WINDOW: usize = 16;

pub(super) fn bids(problem: &LrnProblem, context: Context<'_>) -> Vec<Bid> {
    vec![Bid::new("lrn", Ok(any(problem, context))), Bid::new("lrn-runs", in_runs(problem, context))]
}

fn tensors(problem: &LrnProblem) -> Vec<(&'static str, TensorDesc)> {
    [("x", problem.x), ("out", problem.out)].into_iter().chain(problem.dy.map(|dy| ("dy", dy))).collect()
}

fn pixels(problem: &LrnProblem) -> Walk {
    Walk::new(&tensors(problem), Axes::of([1]).others())
}

fn bytes(problem: &LrnProblem) -> usize {
    tensors(problem).len() * problem.x.len() * problem.x.dtype().size()
}

/// A thread for each `run` channels of each pixel, in the memory order of the input.
fn kernel(problem: &LrnProblem, text: &'static str, run: usize, fit: Fit) -> KernelLaunch {
    let LrnProblem { lrn, x, dy, .. } = *problem;
    let (dtype, channels, pixels) = (x.dtype(), x.sizes()[1], pixels(problem));
    let inner_axes = pixels.nest.axes.iter().filter(|axis| axis.strides[0] < x.strides()[1]);
    let count = pixels.len() * channels.div_ceil(run);
    let launch = KernelLaunch::new("lrn", text, dtype.accumulator())
        .header(include_str!("../kernels/edges.h"))
        .header(include_str!("../kernels/lrn.h"))
        .input("x", dtype, slot::X)
        .when(dy.is_some(), |launch| launch.input("dy", dtype, slot::DY))
        .blended("out", dtype, slot::OUT)
        .flag("BACKWARD", dy.is_some())
        .flag("IS_THREE_QUARTERS", fit == Fit::Tight && lrn.beta == 0.75)
        .scalar("k", lrn.k)
        .scalar("beta", lrn.beta)
        .scalar("weight", lrn.alpha / lrn.window as f64)
        .index("count", count)
        .index("channels", channels)
        .divisor("inner_pixels", inner_axes.map(|axis| axis.size).product())
        .divisor("runs", channels.div_ceil(run))
        .walk("pixel", &pixels, fit)
        .cover(count, THREADS);
    tensors(problem)
        .into_iter()
        .fold(launch, |launch, (name, desc)| launch.index(format!("{name}_c"), desc.strides()[1]))
}

fn any(problem: &LrnProblem, context: Context<'_>) -> Recipe {
    let (window, real) = (problem.lrn.window, problem.x.dtype().accumulator());
    let launch = kernel(problem, ANY, 1, Fit::Loose).index("below", (window - 1) / 2).index("above", window / 2);
    let seconds = Fit::Loose.seconds(context.device, bytes(problem));
    if problem.dy.is_none() {
        return Recipe::single(launch, seconds);
    }
    let mut recipe = Recipe::default();
    let launch = launch.output("pulls", real, recipe.workspace(problem.x.len() * real.size()));
    for writes_pulls in [true, false] {
        recipe.run.push(launch.clone().flag("WRITES_PULLS", writes_pulls), seconds);
    }
    recipe
}

fn in_runs(problem: &LrnProblem, context: Context<'_>) -> Result<Recipe, String> {
    let (window, dtype, pixels) = (problem.lrn.window, problem.x.dtype(), pixels(problem));
    require!(window <= LARGEST_HELD_WINDOW, "needs a window of at most {LARGEST_HELD_WINDOW}");
    let tensors = tensors(problem);
    let is_packed = tensors.iter().all(|(_, desc)| desc.strides()[1] == 1);
    let strides = (0..tensors.len()).flat_map(|tensor| pixels.strides(tensor)).chain([problem.x.sizes()[1]]);
    let lanes = if is_packed { dividing(Fit::Tight.lanes(context, dtype), strides) } else { 1 };
    // Along packed channels a short run keeps a warp's accesses together; across planes a long one rereads less.
    let run = if is_packed {
        lanes.max(4)
    } else if dtype == DType::F64 {
        8
    } else {
        16
    };
    let launch =
        kernel(problem, RUN, run, Fit::Tight).define("WINDOW", window).define("RUN", run).define("LANES", lanes);
    Ok(Recipe::single(launch, Fit::Tight.seconds(context.device, bytes(problem))))
}

//! The small steps around a network in training: drawing a batch, dropout and the optimiser.

use super::walk::{Fit, THREADS, Walk, dividing, positions};
use super::{Bid, Context};
use crate::DType;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::dropout::{self, DropoutProblem};
use crate::op::gather::{self, GatherProblem};
use crate::op::map::compute_type;
use crate::op::nest::Axes;
use crate::op::optimizer::{self, OptimizerProblem};

pub(super) fn gather_bids(problem: &GatherProblem, context: Context<'_>) -> Vec<Bid> {
    use gather::slot;
    let GatherProblem { table, indices, has_start, out } = *problem;
    let row = Walk::new(&[("out", out), ("table", table)], Axes::of([0]).others());
    let widths = [out, table].into_iter().enumerate().map(|(tensor, desc)| {
        dividing(row.lanes(tensor, Fit::Tight.lanes(context, desc.dtype())), [desc.strides()[0]])
    });
    let lanes = widths.min().unwrap_or(1);
    let row = row.in_vectors(lanes);
    let real = compute_type([table.dtype(), out.dtype()]);
    let launch = KernelLaunch::new("gather", include_str!("../kernels/portable/gather.cl"), real)
        .input("table", table.dtype(), slot::TABLE)
        .input("indices", indices.dtype(), slot::INDICES)
        .when(has_start, |launch| launch.input("start", indices.dtype(), slot::START))
        .blended("out", out.dtype(), slot::OUT)
        .flag("HAS_START", has_start)
        .define("LANES", lanes)
        .index("count", out.len() / lanes)
        .divisor("row_vectors", row.len())
        .index("index_count", indices.len())
        .index("index_step", indices.strides()[0])
        .index("table_rows", table.sizes()[0])
        .index("table_step", table.strides()[0])
        .index("out_step", out.strides()[0])
        .walk("at", &row, Fit::Tight)
        .cover(out.len() / lanes, THREADS);
    let seconds = Fit::Tight.seconds(context.device, out.len() * (table.dtype().size() + out.dtype().size()));
    vec![Bid::new("gather", Ok(Recipe::single(launch, seconds)))]
}

pub(super) fn dropout_bids(problem: &DropoutProblem, context: Context<'_>) -> Vec<Bid> {
    use dropout::slot;
    let DropoutProblem { threshold, kept_scale, x, y, mask } = *problem;
    let walk = Walk::new(&[("y", y), ("x", x), ("mask", mask), ("position", positions(&y, Axes::ALL))], Axes::ALL);
    let lanes = (0..3).fold(Fit::Tight.lanes(context, x.dtype()), |most, tensor| walk.lanes(tensor, most));
    let (position_lane, walk) = (walk.steps()[3], walk.in_vectors(lanes));
    let kernel = |name: &'static str, real, advances| {
        let launch = KernelLaunch::new(name, include_str!("../kernels/portable/dropout.cl"), real)
            .header(include_str!("../kernels/draws.h"));
        launch.output("state", DType::I64, slot::STATE).flag("ADVANCES", advances)
    };
    let launch = kernel("dropout", x.dtype().accumulator(), false)
        .input("x", x.dtype(), slot::X)
        .blended("y", y.dtype(), slot::Y)
        .output("mask", DType::U8, slot::MASK)
        .define("LANES", lanes)
        .bits("threshold", threshold)
        .scalar("kept_scale", kept_scale)
        .index("count", walk.len())
        .index("position_lane", position_lane)
        .walk("at", &walk, Fit::Tight)
        .cover(walk.len(), THREADS);
    let mut recipe = Recipe::single(launch, Fit::Tight.seconds(context.device, x.len() * (2 * x.dtype().size() + 1)));
    recipe.run.push(kernel("dropout_advance", DType::F32, true), 0.0);
    vec![Bid::new("dropout", Ok(recipe))]
}

pub(super) fn optimizer_bids(problem: &OptimizerProblem, context: Context<'_>) -> Vec<Bid> {
    use optimizer::slot;
    let OptimizerProblem { optimizer, len, dtype, gradient, copy } = *problem;
    let (rows, lanes) = (optimizer.rule.state_rows(), dividing(Fit::Tight.lanes(context, dtype), [len]));
    let real = compute_type([dtype, gradient].into_iter().chain(copy));
    let mut launch = KernelLaunch::new("optimizer", include_str!("../kernels/portable/optimizer.cl"), real)
        .input("schedule", dtype, slot::SCHEDULE)
        .input("gradient", gradient, slot::GRADIENT)
        .output("weights", dtype, slot::WEIGHTS)
        .when(rows > 0, |launch| launch.output("state", dtype, slot::STATE))
        .when(copy.is_some(), |launch| launch.output("copy", copy.unwrap_or(dtype), slot::COPY))
        .define("RULE", format!("{:?}", optimizer.rule).to_uppercase())
        .define("STATE_ROWS", rows)
        .define("LANES", lanes)
        .flag("HAS_COPY", copy.is_some())
        .index("len", len)
        .scalar("epsilon", optimizer.epsilon)
        .scalar("weight_decay", optimizer.weight_decay)
        .cover(len / lanes, THREADS);
    for (name, decay) in [("first", optimizer.first_decay), ("second", optimizer.second_decay)] {
        launch = launch
            .scalar(format!("{name}_decay"), decay)
            .scalar(format!("{name}_rest"), 1.0 - decay)
            .scalar(format!("{name}_log"), decay.ln());
    }
    let seconds = Fit::Tight.seconds(context.device, len * dtype.size() * (3 + 2 * rows));
    vec![Bid::new("optimizer", Ok(Recipe::single(launch, seconds)))]
}

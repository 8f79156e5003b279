//! The grid sampler and the affine grid.

use super::copying::zeros;
use super::fold::Fold;
use super::walk::{Cells, Fit, THREADS, channels_are_inner, lanes_of_channels, positions};
use super::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::grid_sample::{AffineGridProblem, GridSampleProblem, slot};
use crate::op::nest::Axes;
use crate::op::window::ImageStrides;
use crate::op::{GridPadding, map};
use crate::{DType, TensorDesc};

const FORWARD: &str = include_str!("../kernels/portable/grid_sample.cl");
const POINTS: &str = include_str!("../kernels/portable/grid_sample_points.cl");
const LISTS: &str = include_str!("../kernels/portable/grid_sample_lists.cl");
const IMAGE: &str = include_str!("../kernels/portable/grid_sample_image.cl");
const AFFINE: &str = include_str!("../kernels/portable/affine_grid.cl");
const AFFINE_BACKWARD: &str = include_str!("../kernels/portable/affine_grid_backward.cl");

pub(super) fn bids(problem: &GridSampleProblem, context: Context<'_>) -> Vec<Bid> {
    let recipe = match problem.dx {
        Some(dx) => backward(problem, dx, context),
        None => Ok(forward(problem, context)),
    };
    vec![Bid::new("grid-sample", recipe)]
}

fn kernel(name: &'static str, text: &'static str, problem: &GridSampleProblem) -> KernelLaunch {
    let GridSampleProblem { settings, dtype, input, output, grid, .. } = *problem;
    KernelLaunch::new(name, text, dtype.accumulator())
        .header(include_str!("../kernels/channels.h"))
        .header(include_str!("../kernels/grid_sample.h"))
        .input("grid", dtype, slot::GRID)
        .image("grid", grid)
        .flag("ALIGNS_CORNERS", settings.align_corners)
        .flag("CLAMPS", settings.padding != GridPadding::Zeros)
        .flag("REFLECTS", settings.padding == GridPadding::Reflection)
        .flag("IS_NEAREST", settings.nearest)
        .index("height", input[0])
        .index("width", input[1])
        .index("point_count", output[0] * output[1])
}

/// A thread for each `lanes` channels of each pixel of an image with these sides and strides.
fn cells(problem: &GridSampleProblem, lanes: usize, [height, width]: [usize; 2], strides: ImageStrides) -> Cells {
    let (batch, vectors) = (problem.batch, problem.channels / lanes);
    Cells { batch, vectors, lanes, counts: [1, height, width], channels_are_inner: channels_are_inner(strides) }
}

/// The time to move an image of the input's size and one of the output's.
fn seconds(problem: &GridSampleProblem, context: Context<'_>) -> f64 {
    let GridSampleProblem { dtype, batch, channels, input, output, .. } = problem;
    Fit::Tight.seconds(context.device, batch * channels * (input[0] * input[1] + output[0] * output[1]) * dtype.size())
}

fn forward(problem: &GridSampleProblem, context: Context<'_>) -> Recipe {
    let GridSampleProblem { dtype, channels, output, x, y, .. } = *problem;
    let (lanes, [x_lanes, y_lanes]) = lanes_of_channels(context, dtype, channels, [x, y]);
    let launch = kernel("grid_sample", FORWARD, problem)
        .input("x", dtype, slot::X)
        .blended("y", dtype, slot::Y)
        .channels("x", x, x_lanes)
        .channels("y", y, y_lanes)
        .cells(cells(problem, lanes, output, y), THREADS);
    Recipe::single(launch, seconds(problem, context))
}

fn backward(problem: &GridSampleProblem, dx: ImageStrides, context: Context<'_>) -> Result<Recipe, String> {
    let GridSampleProblem { dtype, batch, channels, input, output, x, y, .. } = *problem;
    let (mut recipe, real) = (Recipe::default(), dtype.accumulator());
    if let Some(dgrid) = problem.dgrid {
        let (lanes, [x_lanes, y_lanes]) = lanes_of_channels(context, dtype, channels, [x, y]);
        let launch = kernel("grid_sample_points", POINTS, problem)
            .input("x", dtype, slot::X)
            .input("y", dtype, slot::Y)
            .blended("dgrid", dtype, slot::DGRID)
            .channels("x", x, x_lanes)
            .channels("y", y, y_lanes)
            .image("dgrid", dgrid)
            .index("channels", channels)
            .cells(Cells { vectors: 1, ..cells(problem, lanes, output, y) }, THREADS / 2);
        recipe.run.push(launch, seconds(problem, context));
    }

    let (lists, points, link) = (batch * (input[0] + 1) * (input[1] + 1), batch * output[0] * output[1], DType::I32);
    let heads = recipe.workspace(2 * lists * link.size());
    let [links, successors] = [0; 2].map(|_| recipe.workspace(points * link.size()));
    let pasts = recipe.workspace(2 * points * real.size());
    let with_lists = |launch: KernelLaunch| {
        let launch =
            launch.output("firsts", link, heads.plus(lists * link.size())).output("successors", link, successors);
        launch.output("pasts", real, pasts).divisor("columns", output[1])
    };
    recipe.append(zeros(link, 2 * lists, context)?, &[Binding::plain(map::slot::OUT, heads)]);
    for sorts in [false, true] {
        let launch = with_lists(kernel("grid_sample_lists", LISTS, problem))
            .output("heads", link, heads)
            .output("links", link, links)
            .flag("SORTS", sorts)
            .index("batch", batch)
            .divisor("rows", output[0])
            .cover(points, THREADS);
        recipe.run.push(launch, context.device.memory_seconds(64.0 * points as f64));
    }

    let (lanes, [y_lanes, dx_lanes]) = lanes_of_channels(context, dtype, channels, [y, dx]);
    let launch = with_lists(kernel("grid_sample_image", IMAGE, problem))
        .input("y", dtype, slot::Y)
        .blended("dx", dtype, slot::DX)
        .channels("y", y, y_lanes)
        .channels("dx", dx, dx_lanes)
        .cells(cells(problem, lanes, input, dx), THREADS);
    recipe.run.push(launch, seconds(problem, context));
    Ok(recipe)
}

pub(super) fn affine_bids(problem: &AffineGridProblem, context: Context<'_>) -> Vec<Bid> {
    let AffineGridProblem { is_backward, theta, grid, middles, spacings } = *problem;
    let (dtype, sizes, strides) = (grid.dtype(), grid.sizes(), theta.strides());
    let kernel = |name, text| {
        let launch = KernelLaunch::new(name, text, dtype.accumulator()).index("theta_step", strides[2]);
        let launch = launch.scalar("middle_h", middles[0]).scalar("middle_w", middles[1]);
        launch.scalar("spacing_h", spacings[0]).scalar("spacing_w", spacings[1])
    };
    if is_backward {
        let launch = kernel("affine_grid_backward", AFFINE_BACKWARD).input("grid", dtype, slot::GRID);
        let rows =
            TensorDesc::strided(dtype, sizes, &[strides[0], strides[1], 0, 0]).expect("it spans less than theta");
        let [row, column] = [2, 3].map(|axis| positions(&grid, Axes::of([axis])));
        let fold = Fold {
            launch: launch.blended("theta", dtype, slot::X),
            streamed: vec![("grid", grid)],
            inputs: Vec::new(),
            others: vec![("theta", rows), ("row", row), ("column", column)],
            reduced: Axes::of([2, 3]),
            gathered: 1,
            applied: 0,
        };
        return fold.bids("affine-grid", context);
    }
    let (image, counts) = (ImageStrides::of(&grid), [1, sizes[2], sizes[3]]);
    let cells = Cells { batch: sizes[0], vectors: 2, lanes: 1, counts, channels_are_inner: channels_are_inner(image) };
    let launch = kernel("affine_grid", AFFINE)
        .input("theta", dtype, slot::X)
        .blended("grid", dtype, slot::GRID)
        .index("theta_n", strides[0])
        .index("theta_c", strides[1])
        .image("grid", image)
        .cells(cells, THREADS);
    vec![Bid::new("affine-grid", Ok(Recipe::single(launch, Fit::Loose.seconds(context.device, grid.span_bytes()))))]
}

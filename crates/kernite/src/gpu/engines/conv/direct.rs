//! The engine of last resort, which takes any convolution.

use crate::gpu::engines::Context;
use crate::gpu::engines::product::output::{Access, Output};
use crate::gpu::launch::Launch;
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, Pass, slot};

pub(super) fn recipe(problem: &ConvProblem, context: Context<'_>) -> Recipe {
    let (output, geometry, dtype) = (Output::of(problem, context.aligned), &problem.geometry, problem.dtype);
    let (a, b) = match problem.pass {
        Pass::Forward => (slot::X, slot::W),
        Pass::BackwardData => (slot::Y, slot::W),
        Pass::BackwardFilter => (slot::X, slot::Y),
    };
    let mut launch =
        Launch::new("conv_direct", include_str!("../../kernels/portable/conv_direct.cl"), dtype.accumulator())
            .flag("IS_BACKWARD_DATA", problem.pass == Pass::BackwardData)
            .flag("IS_BACKWARD_FILTER", problem.pass == Pass::BackwardFilter)
            .input("a", dtype, a)
            .input("b", dtype, b)
            .index("results", output.len())
            .divisor("column_count", output.columns)
            .divisor("group_count", output.groups)
            .index("batch", problem.batch)
            .index("channels", problem.channels)
            .index("filters", problem.filters)
            .index("flip", problem.flip.into())
            .cover(output.len(), 128);
    let images = [("x", problem.x), ("f", problem.w), ("y", problem.y)];
    for (name, strides) in images {
        let parts = [("outer", strides.outer), ("group", strides.group), ("channel", strides.channel)];
        launch = parts.iter().fold(launch, |launch, (part, stride)| launch.index(format!("{name}_{part}"), *stride));
    }
    let settings = [
        ("input", geometry.input),
        ("output", geometry.output),
        ("window", geometry.window),
        ("stride", geometry.stride),
        ("dilation", geometry.dilation),
        ("pad", geometry.pad),
    ];
    for (name, values) in settings.into_iter().chain(images.map(|(name, strides)| (name, strides.spatial))) {
        launch = ["d", "h", "w"]
            .iter()
            .zip(values)
            .fold(launch, |launch, (axis, value)| launch.index(format!("{name}_{axis}"), value));
    }
    // Positions in the padding are formed before they are tested.
    launch.is_wide = (0..3).any(|i| geometry.output[i] * geometry.stride[i] + geometry.extent(i) > i32::MAX as usize);

    let device = context.device;
    let longest = problem.flops() / output.len() as f64 * 50.0 / device.clock;
    let seconds =
        (40.0 * problem.flops() / device.flops(dtype)).max(longest) + 4.0 * device.memory_seconds(output.bytes());
    Recipe::single(output.bind(launch, Access { along_rows: false, vector: 1 }), seconds)
}

//! Resizing: a small launch that makes each axis's table, and a gather.

use std::array::from_fn;

use super::walk::{Cells, Fit, THREADS, channels_are_inner, lanes_of_channels};
use super::{Bid, Context};
use crate::DType;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::resize::{Filter, ResizeProblem, Sampling, slot};

const TABLES: &str = include_str!("../kernels/portable/resize_tables.cl");
const RESIZE: &str = include_str!("../kernels/portable/resize.cl");

/// The most taps along an axis that are compiled in.
const UNROLLED: usize = 4;

const AXES: [&str; 3] = ["d", "h", "w"];

pub(super) fn bids(problem: &ResizeProblem, context: Context<'_>) -> Vec<Bid> {
    let ResizeProblem { dtype, is_backward, batch, channels, axes, source, out } = *problem;
    let (real, [source_sizes, counts]) = (dtype.accumulator(), problem.sizes());
    let taps = axes.map(|axis| axis.taps().count().min(axis.input));
    let starts = |lens: [usize; 3]| ([0, lens[0], lens[0] + lens[1]], lens.iter().sum::<usize>());
    let (entries, entry_count) = starts(axes.map(|axis| axis.output.max(if is_backward { axis.input } else { 0 })));
    let (weights, weight_count) = starts(from_fn(|axis| axes[axis].output * taps[axis]));

    let mut recipe = Recipe::default();
    let tables =
        [("firsts", DType::I32, entry_count), ("weights", real, weight_count), ("users", DType::I32, 2 * entry_count)];
    let tables = tables.map(|(name, dtype, len)| (name, dtype, recipe.workspace(len * dtype.size())));
    let launch = |name, text| {
        let launch = KernelLaunch::new(name, text, real).flag("IS_BACKWARD", is_backward);
        let launch = tables.iter().fold(launch, |launch, &(name, dtype, place)| launch.output(name, dtype, place));
        launch.per_axis("entries", entries).per_axis("weights", weights)
    };

    let cubic = axes.iter().find_map(|axis| if let Filter::Cubic(a) = axis.filter { Some(a) } else { None });
    let making =
        AXES.iter().zip(&axes).fold(launch("resize_tables", TABLES), |launch, (name, axis)| along(launch, name, axis));
    let making = making
        .flag("IS_CUBIC", cubic.is_some())
        .flag("EXCLUDES_OUTSIDE", axes.iter().any(|axis| axis.excludes_outside))
        .scalar("coefficient", cubic.unwrap_or(0.0))
        .per_axis("taps", taps);
    recipe.run.push(making.cover(entry_count, THREADS / 4), 0.0);

    let (lanes, [source_lanes, out_lanes]) = lanes_of_channels(context, dtype, channels, [source, out]);
    let cells = Cells { batch, vectors: channels / lanes, lanes, counts, channels_are_inner: channels_are_inner(out) };
    let gather = AXES.iter().zip(taps).fold(launch("resize", RESIZE), |launch, (axis, taps)| {
        let name = format!("taps_{axis}");
        if taps <= UNROLLED && !is_backward { launch.define(name, taps) } else { launch.index(name, taps) }
    });
    let gather = gather
        .input("source", dtype, slot::SOURCE)
        .blended("out", dtype, slot::OUT)
        .channels("source", source, source_lanes)
        .channels("out", out, out_lanes)
        .header(include_str!("../kernels/channels.h"))
        .cells(cells, THREADS);
    let pixels: usize = [source_sizes, counts].iter().map(|sizes| sizes.iter().product::<usize>()).sum();
    recipe.run.push(gather, Fit::Tight.seconds(context.device, batch * channels * pixels * dtype.size()));
    vec![Bid::new("resize", Ok(recipe))]
}

/// The arguments of `resize_tables` for the axis `name`.
fn along(launch: KernelLaunch, name: &str, axis: &Sampling) -> KernelLaunch {
    let named = |what: &str| format!("{what}_{name}");
    let launch = launch
        .index(named("pixels"), axis.input)
        .index(named("results"), axis.output)
        .index(named("reach"), *axis.taps().end() as usize)
        .scalar(named("stretch"), axis.stretch);
    if launch.real == DType::F64 {
        return launch.scalar(named("scale"), axis.scale).scalar(named("offset"), axis.offset);
    }
    let [scale, offset] = [axis.scale, axis.offset].map(|value| (value * 2f64.powi(64)) as i128);
    launch
        .bits(named("scale"), (scale >> 32) as u64)
        .bits(named("fine"), (scale as u32).into())
        .bits(named("offset"), (offset >> 32) as u64)
}

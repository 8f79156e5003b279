//! Every pass as an implicit matrix product.

use super::phase::{Gather, Phase, forward_axis};
use crate::gpu::engines::product::contraction::{Contraction, Digit, Fields};
use crate::gpu::engines::product::output::{Output, prefixed};
use crate::gpu::engines::product::{mma, portable};
use crate::gpu::engines::shortlist::declined;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::Place;
use crate::op::conv::{ConvProblem, Pass, slot};

pub(super) fn on_multiply_adds(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    lower(problem, context.aligned).map_or_else(|why| declined("gemm", why), |parts| portable::bids(&parts, context))
}

pub(super) fn on_mma(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    lower(problem, context.aligned).map_or_else(|why| declined("mma", why), |parts| mma::bids(&parts, context))
}

/// One contraction, or one for each phase of a strided data gradient.
fn lower(problem: &ConvProblem, aligned: bool) -> Result<Vec<Contraction>, String> {
    let output = Output::of(problem, aligned);
    if problem.pass == Pass::BackwardFilter {
        return Ok(vec![filter_gradient(problem, output)?]);
    }
    let gather = Gather::of(problem)?;
    gather.phases().map(|phases| gathering(problem, &gather, phases, output)).collect()
}

fn gathering(
    problem: &ConvProblem,
    gather: &Gather,
    phases: [Phase; 3],
    mut output: Output,
) -> Result<Contraction, String> {
    let (source, filter) = (&gather.source, &gather.filter);
    let mut rows = [Digit::new(problem.batch, source.outer as isize, 0, None); 4];
    let mut depth = [Digit::new(gather.depth, source.channel as isize, filter.channel as isize, None); 4];
    let (mut a_start, mut b_start) = (0, 0);
    for (i, (axis, phase)) in gather.axes.iter().zip(phases).enumerate() {
        let (pitch, stride) = (source.spatial[i] as isize, axis.stride as isize);
        rows[i + 1] = Digit::new(phase.results, stride * pitch, 0, Some((i, stride)));
        let tap_stride = (axis.tap_step * filter.spatial[i]) as isize;
        depth[i + 1] = Digit::new(phase.taps, axis.source_step * pitch, tap_stride, Some((i, axis.source_step)));
        a_start += phase.source * pitch;
        b_start += phase.tap * filter.spatial[i];
        output.place = output.place.plus(phase.first * output.strides.rows[i + 1] * problem.dtype.size());
        output.row_sizes[i + 1] = phase.results;
        output.strides.rows[i + 1] *= if phase.results > 1 { axis.spacing } else { 0 };
    }
    output.is_interleaved = gather.axes[2].phases.len() > 1;
    if is_innermost(source.channel, source.spatial) {
        depth.rotate_left(1);
    }
    let sizes = gather.axes.each_ref().map(|axis| axis.source_size);
    let [taps, pixels] =
        [depth.map(|digit| digit.size), rows.map(|digit| digit.size)].map(|sizes| sizes.iter().product::<usize>());
    let read = (problem.batch * gather.depth * sizes.iter().product::<usize>()).min(taps.saturating_mul(pixels));
    Ok(Contraction {
        dtype: problem.dtype,
        output,
        rows,
        depth,
        a: gather.source_slot.into(),
        a_start,
        a_group: source.group,
        b: Place::from(slot::W).plus(b_start * problem.dtype.size()),
        b_column: filter.outer,
        b_group: filter.group,
        aligned: output.aligned,
        fields: Fields::new(phases.map(|phase| phase.source), sizes, &[rows, depth].concat())?,
        input_bytes: ((read + taps * output.columns) * problem.groups * problem.dtype.size()) as f64,
    })
}

fn filter_gradient(problem: &ConvProblem, mut output: Output) -> Result<Contraction, String> {
    let (x, y, geometry) = (&problem.x, &problem.y, &problem.geometry);
    let mut rows = [Digit::new(problem.channels, x.channel as isize, 0, None); 4];
    let mut depth = [Digit::new(problem.batch, x.outer as isize, y.outer as isize, None); 4];
    let mut origin = [0; 3];
    for i in 0..3 {
        let (axis, pitch, stride) = (forward_axis(problem, i), x.spatial[i] as isize, geometry.stride[i] as isize);
        rows[i + 1] = Digit::new(geometry.window[i], axis.source_step * pitch, 0, Some((i, axis.source_step)));
        depth[i + 1] = Digit::new(geometry.output[i], stride * pitch, y.spatial[i] as isize, Some((i, stride)));
        origin[i] = axis.phases[0].source;
    }
    if is_innermost(x.channel, x.spatial) {
        rows.rotate_left(1);
        output.row_sizes.rotate_left(1);
        output.strides.rows.rotate_left(1);
    }
    let pixels: usize = prefixed(problem.batch, geometry.output).iter().product();
    let read = (problem.batch * geometry.input_pixels()).min(pixels.saturating_mul(geometry.taps())) * problem.channels;
    Ok(Contraction {
        dtype: problem.dtype,
        output,
        rows,
        depth,
        a: slot::X.into(),
        a_start: (0..3).map(|i| origin[i] * x.spatial[i] as isize).sum(),
        a_group: x.group,
        b: slot::Y.into(),
        b_column: y.channel,
        b_group: y.group,
        aligned: output.aligned,
        fields: Fields::new(origin, geometry.input, &[rows, depth].concat())?,
        input_bytes: ((read + pixels * problem.filters) * problem.groups * problem.dtype.size()) as f64,
    })
}

fn is_innermost(channel: usize, spatial: [usize; 3]) -> bool {
    spatial.iter().all(|&stride| stride == 0 || stride > channel)
}

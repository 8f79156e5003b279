//! Layers whose window of 1 steps over pixels, which no product should have to read or write.

use super::dense;
use super::staging::{IMAGE_PLANES, Layout, staged};
use crate::gpu::engines::shortlist::{declined, wrapped};
use crate::gpu::engines::{Bid, Context, best};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::Problem;
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::pool::{self, Direction, PoolKind, PoolProblem};
use crate::op::window::{Geometry, ImageStrides};

/// Leaves the skipped pixels out of an `x` that is read, by lengthening its strides.
pub(super) fn without_skipped_pixels(problem: &ConvProblem) -> ConvProblem {
    let mut problem = *problem;
    let geometry = &mut problem.geometry;
    for axis in (0..3).filter(|_| problem.pass != Pass::BackwardData) {
        let (stride, output) = (geometry.stride[axis], geometry.output[axis]);
        if geometry.window[axis] == 1 && geometry.pad[axis] == 0 && (output - 1) * stride < geometry.input[axis] {
            problem.x.spatial[axis] *= if output > 1 { stride } else { 0 };
            (geometry.input[axis], geometry.stride[axis], geometry.dilation[axis]) = (output, 1, 1);
        }
    }
    problem
}

/// For planes, in which skipped pixels share cache sectors with the others: the product works on a compact `x`.
pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let (geometry, x) = (&problem.geometry, &problem.x);
    if geometry.taps() > 1 || geometry.pad != [0; 3] || x.channel <= x.spatial[2] || context.device.is_processor() {
        return Vec::new();
    }
    let is_within = (0..3).all(|axis| (geometry.output[axis] - 1) * geometry.stride[axis] < geometry.input[axis]);
    match problem.pass {
        Pass::BackwardData if geometry.stride[2] > 1 && is_within => spread(problem, context),
        Pass::Forward | Pass::BackwardFilter if x.spatial[2] > 1 => {
            staged("compact", problem, context, dense, vec![(slot::X, IMAGE_PLANES)])
        }
        _ => Vec::new(),
    }
}

/// The gradient of an average over one pixel puts a compact data gradient in its place, with zeros between.
fn spread(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let (dtype, geometry) = (problem.dtype, Geometry { dilation: [1; 3], ..problem.geometry });
    if problem.groups > 1 && problem.x.group != problem.channels * problem.x.channel {
        return Vec::new();
    }
    let mut compact =
        ConvProblem { geometry: Geometry { input: geometry.output, stride: [1; 3], ..geometry }, ..*problem };
    let (layout, elements) = Layout::of(&compact, slot::X).packed(IMAGE_PLANES, 16 / dtype.size());
    compact.x = layout.strides;
    let image = |ConvStrides { outer, channel, spatial, .. }| ImageStrides { batch: outer, channel, spatial };
    let spreading = PoolProblem {
        kind: PoolKind::Average { count_padding: true },
        direction: Direction::Backward,
        dtype,
        batch: problem.batch,
        channels: problem.groups * problem.channels,
        geometry,
        x: image(problem.x),
        y: image(compact.x),
        guide: None,
    };
    let spreading = match best(&Problem::Pool(spreading), context) {
        Ok(spreading) => spreading,
        Err(reason) => return declined("spread", reason),
    };
    wrapped("spread", dense(&compact, context), |product| {
        let mut recipe = Recipe::default();
        let place = recipe.workspace(elements * dtype.size());
        recipe.append(product, &[Binding::plain(slot::X, place)]);
        let slots = [Binding::plain(pool::slot::Y, place), Binding::operand(pool::slot::X, slot::X)];
        recipe.append(spreading.clone(), &slots);
        recipe
    })
}

//! The engine of last resort. It takes any convolution, needs no workspace, and visits only the terms that exist.

use super::staging::Layout;
use super::window_sums::{Factor, WindowSums};
use crate::gpu::engines::copying::Staging;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::Recipe;
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = vec![Bid::new("direct", Ok(recipe(problem, context)))];
    // Threads that run across the channels of a channels-last result want a filter that does so too.
    let (result, order) = match problem.pass {
        _ if context.device.is_processor() => return bids,
        Pass::Forward => (problem.y, [2, 3, 4, 5, 1, 0]),
        Pass::BackwardData => (problem.x, [0, 3, 4, 5, 1, 2]),
        Pass::BackwardFilter => return bids,
    };
    let (given, mut staging) = (Layout::of(problem, slot::W), Staging::default());
    let (packed, elements) = given.packed(order, 1);
    if (result.channel == 1 || result.group == 1) && packed.strides != given.strides {
        let strides = [given, packed].map(|layout| layout.all_strides());
        let copied = staging.add(slot::W, problem.dtype, &given.sizes, [&strides[0], &strides[1]], elements, context);
        let inner = copied.map(|()| recipe(&ConvProblem { w: packed.strides, ..*problem }, context));
        bids.extend(staging.before("packed", vec![Bid::new("direct", inner)]));
    }
    bids
}

fn recipe(problem: &ConvProblem, context: Context<'_>) -> Recipe {
    let ConvProblem { dtype, x, w, y, .. } = *problem;
    let factor = |slot: usize, strides: ConvStrides| Factor::new(dtype, slot.into(), strides.group);
    let image = |slot, s: ConvStrides, outer, depth| Factor { outer, depth, source: s.spatial, ..factor(slot, s) };
    let window = |slot, s: ConvStrides, column, depth| Factor { column, depth, tap: s.spatial, ..factor(slot, s) };
    let (depth, a, b) = match problem.pass {
        Pass::Forward => {
            (problem.channels, image(slot::X, x, x.outer, x.channel), window(slot::W, w, w.outer, w.channel))
        }
        Pass::BackwardData => {
            (problem.filters, image(slot::Y, y, y.outer, y.channel), window(slot::W, w, w.channel, w.outer))
        }
        // The output's gradient is the window that slides over the input.
        Pass::BackwardFilter => {
            (problem.batch, image(slot::X, x, x.channel, x.outer), window(slot::Y, y, y.channel, y.outer))
        }
    };
    let (launch, seconds) = WindowSums::new(problem, depth, Some(a), b, context).launch();
    Recipe::single(launch, seconds)
}

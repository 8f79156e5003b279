//! A filter gradient at stride 1 is the same sum with its two images exchanged. Windows then slide over the output's
//! gradient and the input's channels are the columns, which suits a layer with few filters.

use super::staging::Engines;
use crate::gpu::engines::shortlist::wrapped;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::window::Geometry;

/// With this many filters, the narrowest tile on tensor cores is full.
const ENOUGH_FILTERS: usize = 16;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let (ConvProblem { channels, filters, x, w, y, .. }, geometry) = (*problem, &problem.geometry);
    let applies = problem.pass == Pass::BackwardFilter && geometry.stride == [1; 3] && geometry.taps() > 1;
    if !applies || filters >= channels.min(ENOUGH_FILTERS) || (0..3).any(|i| geometry.pad[i] >= geometry.extent(i)) {
        return Vec::new();
    }
    let pad = [0, 1, 2].map(|i| geometry.extent(i) - 1 - geometry.pad[i]);
    let swapped = ConvProblem {
        channels: filters,
        filters: channels,
        geometry: Geometry { input: geometry.output, output: geometry.input, pad, ..*geometry },
        flip: !problem.flip,
        x: y,
        y: x,
        w: ConvStrides { outer: w.channel, channel: w.outer, ..w },
        ..*problem
    };
    wrapped("swapped", engines(&swapped, context), |product| {
        let mut recipe = Recipe::default();
        recipe.append(product, &[Binding::operand(slot::X, slot::Y), Binding::operand(slot::Y, slot::X)]);
        recipe
    })
}

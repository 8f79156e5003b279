//! Layers whose outer taps meet nothing but padding, as those of a wide dilation on a small image do.

use super::staging::{Engines, FILTER_CHANNELS_LAST, Layout};
use crate::gpu::engines::copying::{Staging, copy, zeros};
use crate::gpu::engines::shortlist::{declined, wrapped};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::Place;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, Pass, slot};
use crate::op::map;

/// The `engines` on the part of the filter that meets the image.
pub(super) fn bids(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let (mut inner, given) = (*problem, &problem.geometry);
    // The first entry of the filter that is kept, along each axis.
    let kept = [0, 1, 2].map(|i| {
        let (taps, dilation, pad) = (given.window[i], given.dilation[i], given.pad[i]);
        let last = ((pad + given.input[i] - 1) / dilation).min(taps - 1);
        let idle = pad.saturating_sub((given.output[i] - 1) * given.stride[i]).div_ceil(dilation);
        let first = idle.min(pad / dilation).min(last);
        (inner.geometry.window[i], inner.geometry.pad[i]) = (last + 1 - first, pad - first * dilation);
        if last == first {
            (inner.geometry.dilation[i], inner.w.spatial[i]) = (1, 0);
        }
        if problem.flip { taps - 1 - last } else { first }
    });
    if inner.geometry.taps() == given.taps() {
        return Vec::new();
    }
    inner.flip &= inner.geometry.taps() > 1;
    let trimmed = if problem.pass == Pass::BackwardFilter { into_zeros } else { from_a_copy };
    trimmed(problem, inner, kept, context, engines).unwrap_or_else(|reason| declined("trimmed", reason))
}

fn start(filter: Place, layout: &Layout, entry: [usize; 3], problem: &ConvProblem) -> Place {
    filter.plus((0..3).map(|i| entry[i] * layout.strides.spatial[i]).sum::<usize>() * problem.dtype.size())
}

fn from_a_copy(
    problem: &ConvProblem,
    inner: ConvProblem,
    kept: [usize; 3],
    context: Context<'_>,
    engines: Engines,
) -> Result<Vec<Bid>, String> {
    let (from, mut staging) = (start(slot::W.into(), &Layout::of(problem, slot::W), kept, problem), Staging::default());
    let filter =
        Layout::of(&inner, slot::W).staged(from, FILTER_CHANNELS_LAST, problem.dtype, &mut staging, context)?;
    Ok(staging.before("trimmed", engines(&ConvProblem { w: filter.strides, ..inner }, context)))
}

/// The gradient of the kept taps is written into a filter of zeros, which is then copied through the blend.
fn into_zeros(
    problem: &ConvProblem,
    mut inner: ConvProblem,
    kept: [usize; 3],
    context: Context<'_>,
    engines: Engines,
) -> Result<Vec<Bid>, String> {
    let (dtype, given) = (problem.dtype, Layout::of(problem, slot::W));
    let (whole, elements) = given.packed(FILTER_CHANNELS_LAST, 16 / dtype.size());
    let zeroing = zeros(dtype, elements, context)?;
    let copying = copy(dtype, &given.sizes, &whole.all_strides(), &given.all_strides(), context)?;
    inner.w = whole.strides;
    inner.w.spatial = [0, 1, 2].map(|i| if inner.geometry.window[i] > 1 { whole.strides.spatial[i] } else { 0 });
    Ok(wrapped("trimmed", engines(&inner, context), |product| {
        let mut recipe = Recipe::default();
        let place = recipe.workspace(elements * dtype.size());
        recipe.append(zeroing.clone(), &[Binding::plain(map::slot::OUT, place)]);
        recipe.append(product, &[Binding::plain(slot::W, start(place, &whole, kept, problem))]);
        recipe
            .append(copying.clone(), &[Binding::plain(map::slot::A, place), Binding::operand(map::slot::OUT, slot::W)]);
        recipe
    }))
}

//! Groups too narrow for a tensor core are merged, with a block-diagonal filter.

use super::staging::{FILTER_CHANNELS_LAST, Layout};
use super::{dense, sliding, uses_tensor_cores};
use crate::gpu::engines::copying::{copy, copy_slots, zeros};
use crate::gpu::engines::shortlist::{declined, wrapped};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::map;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    // Depthwise layers have kernels of their own.
    if problem.channels == 1 || !context.aligned || !uses_tensor_cores(problem, context) {
        return Vec::new();
    }
    let widest = problem.channels.max(problem.filters);
    let counts = [16, 32, 64]
        .map(|width| width / widest)
        .into_iter()
        .filter(|&count| count > 1 && problem.groups.is_multiple_of(count));
    let bids = |count: usize| {
        let name = format!("merged{count}");
        merged(problem, count, &name, context).unwrap_or_else(|reason| declined(&name, reason))
    };
    counts.flat_map(bids).collect()
}

fn merged(problem: &ConvProblem, count: usize, name: &str, context: Context<'_>) -> Result<Vec<Bid>, String> {
    let (dtype, groups) = (problem.dtype, problem.groups / count);
    let image = |strides: ConvStrides, per_group: usize| ConvStrides {
        group: if groups > 1 { count * strides.group } else { 0 },
        channel: strides.group / per_group,
        ..strides
    };
    let mut wide = ConvProblem {
        groups,
        channels: count * problem.channels,
        filters: count * problem.filters,
        x: image(problem.x, problem.channels),
        y: image(problem.y, problem.filters),
        epilogue: problem.epilogue.map(|program| program.laid_out(|input| image(input, problem.filters))),
        ..*problem
    };
    let (filter, elements) = Layout::of(&wide, slot::W).packed(FILTER_CHANNELS_LAST, 16 / dtype.size());
    wide.w = filter.strides;

    let ([d, h, w], block_stride) = (problem.geometry.window, problem.filters * wide.w.outer + problem.channels);
    let sizes = [groups, count, problem.filters, problem.channels, d, h, w];
    let strides =
        |group, block, s: ConvStrides| [group, block, s.outer, s.channel, s.spatial[0], s.spatial[1], s.spatial[2]];
    let (given, diagonal) =
        (strides(count * problem.w.group, problem.w.group, problem.w), strides(wide.w.group, block_stride, wide.w));
    let bytes = elements * dtype.size();

    if problem.pass == Pass::BackwardFilter {
        let extraction = copy(dtype, &sizes, &diagonal, &given, context)?;
        return Ok(wrapped(name, dense(&wide, context), |product| {
            let mut recipe = Recipe::default();
            let place = recipe.workspace(bytes);
            recipe.append(product, &[Binding::plain(slot::W, place)]);
            recipe.append(
                extraction.clone(),
                &[Binding::plain(map::slot::A, place), Binding::operand(map::slot::OUT, slot::W)],
            );
            recipe
        }));
    }
    let zeroing = zeros(dtype, elements, context)?;
    let mut preparation = Recipe::default();
    let place = preparation.packed(bytes);
    preparation.append_to_pack(zeroing, &[Binding::plain(map::slot::OUT, place)]);
    preparation.append_to_pack(copy(dtype, &sizes, &given, &diagonal, context)?, &copy_slots(slot::W, place));
    let mut bids = wrapped(name, dense(&wide, context), |product| {
        let mut recipe = preparation.clone();
        recipe.append(product, &[Binding::plain(slot::W, place)]);
        recipe
    });
    if problem.geometry.stride == [1; 3] {
        // This kernel makes the diagonal itself.
        let sliding = sliding::with_filter_of(&wide, problem, context);
        bids.extend(wrapped(&format!("merging{count}"), sliding, |recipe| recipe));
    }
    Ok(bids)
}

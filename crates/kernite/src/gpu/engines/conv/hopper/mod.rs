//! The engines on `wgmma` and TMA, and what they share beyond `product::wgmma`. Costs are in one unit's cycles.

mod filter_gradient;
mod gather;
mod halo;
mod halo_filter_gradient;
mod maps;
mod planar_filter_gradient;
mod planar_pointwise;
mod planes_filter_gradient;

use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::engines::product::output::Output;
use crate::gpu::engines::product::schedule::{BlockCost, Schedule};
use crate::gpu::engines::product::wgmma::Warpgroups;
use crate::gpu::engines::shortlist::declined;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::{NARROW_EXTENT, Recipe};
use crate::op::conv::{ConvProblem, Pass};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    if context.device.level < Level::Sm90 || problem.dtype == DType::F64 {
        return Vec::new();
    }
    let geometry = &problem.geometry;
    let pixels = problem.batch * geometry.input_pixels().max(geometry.output_pixels());
    let counts = [pixels, problem.groups * problem.channels.max(problem.filters), problem.channels * geometry.taps()];
    let mut bids = match problem.pass {
        _ if !context.aligned => return declined("wgmma", "needs operands aligned to 16 bytes".into()),
        _ if counts.iter().any(|&count| count > NARROW_EXTENT) => {
            return declined("wgmma", "counts only to 2^30".into());
        }
        Pass::BackwardFilter if problem.dtype == DType::F32 && geometry.taps() == 1 => {
            return planar_filter_gradient::bids(problem, context);
        }
        Pass::BackwardFilter if problem.dtype == DType::F32 => {
            let engines = [planar_filter_gradient::bids, planes_filter_gradient::bids];
            return engines.into_iter().flat_map(|bids| bids(problem, context)).collect();
        }
        Pass::BackwardFilter => filter_gradient::bids(problem, context),
        _ => gather::bids(problem, context),
    };
    if geometry.taps() == 1 && problem.dtype == DType::F32 {
        bids.extend(planar_pointwise::bids(problem, context));
    }
    if geometry.taps() > 1 && geometry.stride == [1; 3] {
        let halo = if problem.pass == Pass::BackwardFilter { halo_filter_gradient::bids } else { halo::bids };
        bids.extend(halo(problem, context));
    }
    bids
}

const AXES: [&str; 3] = ["D", "H", "W"];
const LOWERCASE_AXES: [&str; 3] = ["d", "h", "w"];

/// For a block to begin a split, and the partial sums that it then stores in each cycle.
const SPLIT_START_CYCLES: f64 = 300.0;
const PARTIAL_SUMS_PER_CYCLE: f64 = 7.0;

/// A filter gradient's loads run in step across blocks, and take this share of the time that `loading_cycles` gives.
const IN_STEP_SHARE: f64 = 0.9;

/// What one block costs that keeps `warpgroups`' sums over a split of the pixels, and then stores them as partial sums.
fn split_cost(warpgroups: Warpgroups, step: f64) -> BlockCost {
    BlockCost {
        step,
        step_latency: step,
        ends: SPLIT_START_CYCLES + (warpgroups.consumers * 128 * warpgroups.sums()) as f64 / PARTIAL_SUMS_PER_CYCLE,
        resident: 1,
    }
}

/// The widths of a chunk of `channels`, in bytes, that are worth trying. `must_divide` rules out a ragged last chunk.
fn row_widths(channels: usize, dtype: DType, must_divide: bool) -> impl Iterator<Item = usize> {
    let bytes = channels * dtype.size();
    let is_useful = move |width: usize| match must_divide {
        true => bytes.is_multiple_of(width),
        false => width == 32 || bytes > width / 2,
    };
    [128, 64, 32].into_iter().filter(move |&width| is_useful(width))
}

/// A filter gradient's output, with filters as rows and each tap's channels in turn as columns.
fn produce_filter(output: &Output, schedule: &Schedule, product: impl FnOnce(&Output) -> KernelLaunch) -> Recipe {
    let mut recipe = Recipe::default();
    match output.transposed().filter(|_| schedule.splits == 1) {
        Some(transposed) => recipe.run.push(product(&transposed), schedule.seconds),
        None => output.produce_through_partials(&mut recipe, schedule, |partials| {
            product(&partials.transposed().expect("partial sums have no gaps"))
        }),
    }
    recipe
}

/// As `with_fragments` sees a filter gradient, but with vectors that never cross from one tap to the next.
fn within_taps(output: &Output, channels: usize) -> Output {
    Output { aligned: output.aligned && (channels * output.dtype.size()).is_multiple_of(16), ..*output }
}

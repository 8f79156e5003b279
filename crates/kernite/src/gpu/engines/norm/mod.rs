//! Layer, RMS, group and instance norm: as a fold, with rows held in registers, channel by channel, or with groups
//! held in shared memory.

mod channels;
mod held;
mod launches;
mod rows;

use launches::{fold, parameter_fold, traffic};

use super::{Bid, Context, best_of};
use crate::gpu::recipe::Recipe;
use crate::op::norm::NormProblem;

/// The bytes that memory moves beyond each run of neighbours that is asked for.
const WASTED_BYTES: f64 = 48.0;

pub(super) fn bids(problem: &NormProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = fold(problem).bids("norm", context);
    if problem.learns() {
        // These come first, since `dx` may lie over `dy`.
        let parameters = best_of(parameter_fold(problem).bids("", context), context);
        let after = |own: Recipe| {
            let mut both = parameters.clone()?;
            both.append(own, &[]);
            Ok(both)
        };
        bids = bids.into_iter().map(|bid| Bid { outcome: bid.outcome.and_then(after), ..bid }).collect();
    }
    bids.push(Bid::new("norm-rows", rows::recipe(problem, context)));

    // With channels last, these engines read a few channels of each pixel at a time.
    let (sizes, strides) = (problem.x.sizes(), problem.x.strides());
    if problem.is_grouped() && sizes[1] > 1 && strides[2] == 1 && problem.x.len() > sizes[..3].iter().product() {
        let waste = traffic(problem) as f64 * WASTED_BYTES / (sizes[2] * problem.x.dtype().size()) as f64;
        for recipe in bids.iter_mut().filter_map(|bid| bid.outcome.as_mut().ok()) {
            recipe.run.seconds += context.device.memory_seconds(waste);
        }
    }
    bids.extend(channels::bids(problem, context));
    bids.push(Bid::new("norm-held", held::recipe(problem, context)));
    bids
}

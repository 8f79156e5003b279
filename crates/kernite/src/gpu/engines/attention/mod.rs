//! Fused attention.

mod fused;
mod mma;
mod operands;
mod passes;
mod portable;
mod split;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod wgmma;

use super::{Bid, Context};
use crate::op::attention::AttentionProblem;

pub(super) fn bids(problem: &AttentionProblem, context: Context<'_>) -> Vec<Bid> {
    let split = Bid::new("attention-split-keys", split::recipe(problem, context));
    let room = context.workspace_limit.unwrap_or(usize::MAX);
    // A decoder plans every length in turn, and would wait for a compilation wherever the best tile changed.
    if problem.queries.longest == 1 && split.outcome.as_ref().is_ok_and(|recipe| recipe.run.bytes <= room) {
        return vec![split];
    }
    let mut bids = vec![Bid::new("attention", Ok(portable::recipe(problem, context))), split];
    bids.extend(fused::bid(problem, context));
    bids.extend(wgmma::bids(problem, context));
    bids.extend(mma::bids(problem, context));
    bids
}

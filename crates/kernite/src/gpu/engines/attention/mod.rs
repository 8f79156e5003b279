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
    let mut bids = vec![
        Bid::new("attention", Ok(portable::recipe(problem, context))),
        Bid::new("attention-split-keys", split::recipe(problem, context)),
    ];
    bids.extend(fused::bid(problem, context));
    bids.extend(wgmma::bids(problem, context));
    bids.extend(mma::bids(problem, context));
    bids
}

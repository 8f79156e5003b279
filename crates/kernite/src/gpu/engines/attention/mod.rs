//! Fused attention.

mod operands;
mod portable;
mod split;
#[cfg(all(test, feature = "cuda"))]
mod tests;

use super::{Bid, Context};
use crate::op::attention::AttentionProblem;

pub(super) fn bids(problem: &AttentionProblem, context: Context<'_>) -> Vec<Bid> {
    vec![
        Bid::new("attention", Ok(portable::recipe(problem, context))),
        Bid::new("attention-split-keys", split::recipe(problem, context)),
    ]
}

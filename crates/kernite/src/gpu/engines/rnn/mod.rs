//! Recurrent networks.
//!
//! `layers` has the products over all rows. The steps between them are `stepped`, with a product for each,
//! `persistent` in one block for each example, or `spread` over many blocks.

mod layers;
mod persistent;
mod rows;
mod spread;
mod stepped;
#[cfg(all(test, feature = "cuda"))]
mod tests;

use super::{Bid, Context};
use crate::op::rnn::{Pass, RnnProblem};

pub(super) fn bids(problem: &RnnProblem, context: Context<'_>) -> Vec<Bid> {
    let problem = &RnnProblem { tf32: problem.tf32 && context.device.allows_tf32, ..*problem };
    if problem.pass == Pass::BackwardWeights {
        return vec![Bid::new("rnn-weights", layers::weight_gradients(problem, context))];
    }
    let stepped = stepped::Stepped::new(problem, context).and_then(|steps| layers::pass(problem, steps, context));
    let persistent =
        persistent::Persistent::new(problem, context).and_then(|steps| layers::pass(problem, steps, context));
    let spread = |in_cluster| {
        spread::Spread::new(problem, in_cluster, context).and_then(|steps| layers::pass(problem, steps, context))
    };
    vec![
        Bid::new("rnn-stepped", stepped),
        Bid::new("rnn-persistent", persistent),
        Bid::new("rnn-cooperative", spread(false)),
        Bid::new("rnn-cluster", spread(true)),
    ]
}

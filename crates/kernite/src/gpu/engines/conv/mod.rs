//! Convolution, and the matrix product as a case of it.

mod contraction;
mod depthwise;
mod direct;
mod fft;
mod output;
mod phase;
mod picture;
mod portable;
mod schedule;
mod tiling;
mod transformed;
mod winograd;

use super::{Bid, Context};
use crate::Algorithm;
use crate::op::conv::ConvProblem;
use crate::op::matmul::MatMulProblem;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = products(problem, context);
    bids.push(Bid::new("direct", Ok(direct::recipe(problem, context))));
    bids.extend(depthwise::bids(problem, context));
    let plain = bids.into_iter().map(|bid| bid.of_family(Algorithm::ImplicitGemm));
    plain.chain(winograd::bids(problem, context)).chain(fft::bids(problem, context)).collect()
}

pub(super) fn matmul_bids(problem: &MatMulProblem, context: Context<'_>) -> Vec<Bid> {
    products(&problem.as_conv(), context)
}

/// The engines that take a problem as it lies in memory, as an implicit matrix product.
fn products(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    portable::bids(&contraction::lower(problem, context.aligned), context)
}

//! Convolution, and the matrix product as a case of it.

use super::{Bid, Context};
use crate::op::conv::ConvProblem;
use crate::op::matmul::MatMulProblem;

pub(super) fn bids(_problem: &ConvProblem, _context: Context<'_>) -> Vec<Bid> {
    Vec::new()
}

pub(super) fn matmul_bids(_problem: &MatMulProblem, _context: Context<'_>) -> Vec<Bid> {
    Vec::new()
}

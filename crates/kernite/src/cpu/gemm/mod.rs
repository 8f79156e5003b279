//! The matrix product: its engines, and the register tiles that convolution builds on too.

mod blocked;
mod few_rows;
mod matrices;
mod product;
pub(super) mod runs;

use matrices::Matrices;
pub(super) use product::Product;

use super::simd::Isa;
use super::{cost, offer};
use crate::backend::Offer;
use crate::op::matmul::MatMulProblem;

pub(super) fn offers(isa: Isa, problem: &MatMulProblem, limit: Option<usize>) -> Vec<Offer> {
    let (matrices, limit) = (Matrices::new(problem), limit.unwrap_or(cost::DEFAULT_LIMIT));
    let transposed = matrices.transposed();
    let proposals = [
        ("blocked", blocked::propose(isa, &matrices, false, limit)),
        ("blocked-packed", blocked::propose(isa, &matrices, true, limit)),
        ("blocked-transposed", blocked::propose(isa, &transposed, false, limit)),
        ("few-rows", few_rows::propose(isa, &matrices)),
        ("few-columns", few_rows::propose(isa, &transposed)),
    ];
    proposals.into_iter().map(|(engine, proposal)| offer(engine, Ok(proposal))).collect()
}

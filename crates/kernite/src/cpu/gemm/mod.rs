//! The matrix product: its engines, and the register tiles that convolution builds on too.

mod blocked;
mod few_rows;
mod matrices;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(super) mod pairs;
mod product;
pub(super) mod runs;

use matrices::Matrices;
pub(super) use product::{Beside, Finish, Finisher, MOST_FETCHED, Product};

use super::simd::Isa;
use super::{cost, offer};
use crate::DType;
use crate::backend::{Offer, Proposal};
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

/// The engines for a product that is a step of another's, and whose `a`, `b` and `c` have types of their own.
pub(super) fn mixed(isa: Isa, problem: &MatMulProblem, dtypes: [DType; 3], limit: Option<usize>) -> Vec<Proposal> {
    let (mut matrices, limit) = (Matrices::new(problem), limit.unwrap_or(cost::DEFAULT_LIMIT));
    [matrices.a.dtype, matrices.b.dtype, matrices.c.dtype] = dtypes;
    let ways = [(matrices, false), (matrices, true), (matrices.transposed(), false)];
    let blocked = ways.map(|(matrices, is_packed)| blocked::propose(isa, &matrices, is_packed, limit));
    blocked.into_iter().chain((dtypes[1] == dtypes[2]).then(|| few_rows::propose(isa, &matrices))).collect()
}

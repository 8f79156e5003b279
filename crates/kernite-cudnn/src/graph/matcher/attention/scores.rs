//! What happens to the scores between the first product and the softmax.

use std::collections::HashSet;

use super::mask::Mask;
use super::pattern::found;
use crate::graph::attribute::Attribute::*;
use crate::graph::flow::{Flow, Tensor};
use crate::graph::kind::Kind;
use crate::graph::matcher::mode;
use crate::status::{Result, failure, require};

#[derive(Default)]
pub struct Scores<'a> {
    /// The factors of the scale.
    pub scales: Vec<Tensor<'a>>,
    /// What is added after scaling: a bias, or any formula of indices and tensors, such as ALiBi.
    pub addends: Vec<Tensor<'a>>,
    /// What the backward pass subtracts.
    pub statistics: Option<Tensor<'a>>,
    pub mask: Mask<'a>,
    /// What masks put in place of a score.
    pub fills: Vec<Tensor<'a>>,
}

impl<'a> Scores<'a> {
    /// Walks back from `last` to the scores as they start, which a product or no operation writes.
    pub fn read(flow: &Flow<'a>, last: Tensor<'a>, is_backward: bool) -> Result<(Self, Tensor<'a>)> {
        let (mut scores, mut tensor, scored) = (Self::default(), last, scored(flow));
        let split = |x: Tensor<'a>, b: Tensor<'a>| (!scored.contains(&b.id())).then_some((x, b));
        while let Some(node) = flow.producer(tensor).filter(|node| node.kind() != Kind::Matmul) {
            require!(NOT_SUPPORTED: tensor.sizes() == last.sizes(), "the scores change their sizes after {tensor}");
            if let Some((x, scale)) = flow.either(tensor, mode::MUL, split) {
                scores.scales.push(scale);
                tensor = x;
                continue;
            }
            require!(NOT_SUPPORTED: scores.scales.is_empty(), "the scores are scaled only after {tensor}");
            tensor = if let Some((x, addend)) = flow.either(tensor, mode::ADD, split) {
                scores.addends.push(addend);
                x
            } else if let Some([x, b]) =
                flow.binary(tensor, mode::SUB).filter(|_| is_backward && scores.statistics.is_none())
            {
                scores.statistics = Some(b);
                x
            } else if let Some([x, fill]) = flow.binary(tensor, mode::BINARY_SELECT) {
                scores.mask.keep(flow, node.tensor(POINTWISE_TDESC)?)?;
                scores.fills.push(fill);
                x
            } else if node.kind() == Kind::DiagonalBandMask {
                scores.mask.keep_band(flow, node)?;
                scores.fills.push(node.tensor(DIAGONAL_BAND_MASK_BDESC)?);
                node.tensor(DIAGONAL_BAND_MASK_XDESC)?
            } else {
                let refusal = || failure!(NOT_SUPPORTED, "{tensor} is more than scaled, biased and masked scores");
                flow.unary(tensor, mode::IDENTITY).ok_or_else(refusal)?
            };
        }
        require!(NOT_SUPPORTED: tensor.sizes() == last.sizes(), "the scores change their sizes after {tensor}");
        Ok((scores, tensor))
    }

    /// The same in a composite graph. Gives the queries and the transposed keys too.
    pub fn of_product(flow: &Flow<'a>, last: Tensor<'a>, is_backward: bool) -> Result<(Self, [Tensor<'a>; 2])> {
        let (mut scores, first) = Self::read(flow, last, is_backward)?;
        let product = found(flow.producer(first), "the product of queries and keys")?;
        scores
            .mask
            .limit([MATMUL_GEMM_M_OVERRIDE_DESC, MATMUL_GEMM_N_OVERRIDE_DESC].map(|one| product.optional(one)))?;
        Ok((scores, [product.tensor(MATMUL_ADESC)?, product.tensor(MATMUL_BDESC)?]))
    }
}

/// The ids of the tensors whose values depend on the scores. An index takes only their sizes.
fn scored(flow: &Flow<'_>) -> HashSet<i64> {
    let mut scored = HashSet::new();
    for &node in &flow.nodes {
        scored.extend(node.inputs().filter(|&x| x.is_virtual() && flow.producer(x).is_none()).map(Tensor::id));
        let reads = node.mode() != Some(mode::GEN_INDEX) && node.inputs().any(|x| scored.contains(&x.id()));
        if reads || node.kind() == Kind::Matmul {
            scored.extend(node.outputs().map(Tensor::id));
        }
    }
    scored
}

//! Convolution, and the matrix product as a case of it.
//!
//! `lowering` and `hopper` multiply operands as they lie in memory. `staging`, `skipping`, `stem` and
//! `small_groups` first rewrite a problem into one that suits them better.

mod depthwise;
mod direct;
mod fft;
mod hopper;
mod images;
mod lowering;
mod phase;
mod point_products;
mod skipping;
mod small_groups;
mod staging;
mod stem;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod tiling;
mod transformed;
mod winograd;

use super::{Bid, Context, shortlist};
use crate::gpu::capabilities::Level;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::matmul::MatMulProblem;
use crate::{Algorithm, DType};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let problem = &skipping::without_skipped_pixels(problem);
    let mut bids = dense(problem, context);
    bids.extend(skipping::bids(problem, context));
    bids.extend(stem::bids(problem, context, dense));
    bids.extend(small_groups::bids(problem, context));
    bids.push(Bid::new("direct", Ok(direct::recipe(problem, context))));
    bids.extend(depthwise::bids(problem, context));
    let plain = bids.into_iter().map(|bid| bid.of_family(Algorithm::ImplicitGemm));
    let folded = stem::bids(problem, context, winograd::bids_in_passes);
    let folded = folded.into_iter().map(|bid| bid.of_family(Algorithm::WinogradNonFused));
    plain.chain(winograd::bids(problem, context)).chain(folded).chain(fft::bids(problem, context)).collect()
}

pub(super) fn matmul_bids(problem: &MatMulProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = dense(&problem.as_conv(), context);
    if problem.a.row == 1
        && problem.b.column == 1
        && problem.epilogue.is_none()
        && uses_tensor_cores(&problem.as_conv(), context)
    {
        let slots = [
            Binding::operand(slot::Y, slot::X),
            Binding::operand(slot::X, slot::W),
            Binding::operand(slot::W, slot::Y),
        ];
        bids.extend(shortlist::wrapped("transposed", hopper::bids(&as_filter_gradient(problem), context), |inner| {
            let mut recipe = Recipe::default();
            recipe.append(inner, &slots);
            recipe
        }));
    }
    bids
}

/// Every way to take a problem whose shape stays as it is.
fn dense(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = on_tensor_cores(problem, context);
    bids.extend(lowering::on_multiply_adds(problem, context));
    bids.extend(staging::result_channels_last(problem, context, dense));
    if uses_tensor_cores(problem, context) && problem.dtype != DType::F64 {
        bids.extend(staging::channels_last(problem, context, on_tensor_cores));
        match problem.pass {
            _ if problem.dtype != DType::F32 || context.device.level < Level::Sm90 => {}
            Pass::BackwardFilter => bids.extend(staging::gradient_in_planes(problem, context, hopper::bids)),
            Pass::BackwardData if problem.geometry.taps() == 1 => {
                bids.extend(staging::depth_last(problem, context, hopper::bids))
            }
            _ => {}
        }
    } else {
        let products = if uses_tensor_cores(problem, context) { lowering::on_mma } else { lowering::on_multiply_adds };
        bids.extend(staging::filters_last(problem, context, products));
    }
    bids
}

fn on_tensor_cores(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    if !uses_tensor_cores(problem, context) {
        return Vec::new();
    }
    hopper::bids(problem, context).into_iter().chain(lowering::on_mma(problem, context)).collect()
}

fn uses_tensor_cores(problem: &ConvProblem, context: Context<'_>) -> bool {
    context.device.level >= Level::Sm80
        && match problem.dtype {
            DType::F32 => problem.tf32,
            DType::F64 => context.device.f64_penalty <= 2,
            _ => true,
        }
}

/// `c = a b` with the depth as pixels, `a` as the gradient of `m` filters and `b` as an image of `n` channels.
fn as_filter_gradient(problem: &MatMulProblem) -> ConvProblem {
    let (forward, MatMulProblem { a, b, c, .. }) = (MatMulProblem { m: problem.k, ..*problem }.as_conv(), problem);
    ConvProblem {
        pass: Pass::BackwardFilter,
        channels: problem.n,
        filters: problem.m,
        x: ConvStrides { outer: 0, group: b.batch, channel: b.column, spatial: [0, 0, b.row] },
        y: ConvStrides { outer: 0, group: a.batch, channel: a.row, spatial: [0, 0, a.column] },
        w: ConvStrides { outer: c.row, group: c.batch, channel: c.column, spatial: [0; 3] },
        ..forward
    }
}

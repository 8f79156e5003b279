//! Convolution.
//!
//! `lowering`, `hopper`, `ampere` and `pointwise` multiply operands as they lie in memory. `staging`, `skipping`,
//! `trimming`, `swapping`, `stem` and `small_groups` first rewrite a problem into one that suits them better. `col2im`
//! and the transforms put passes of their own around a plain matrix product. `direct` takes anything.

mod ampere;
mod col2im;
mod depthwise;
mod direct;
mod fft;
mod grouped;
mod hopper;
mod images;
mod lowering;
mod phase;
mod point_products;
mod pointwise;
mod skipping;
mod sliding;
mod small_groups;
mod staging;
mod stem;
mod swapping;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod tiling;
mod transformed;
mod trimming;
mod window_sums;
mod winograd;

use super::{Bid, Context, product};
use crate::gpu::capabilities::Level;
use crate::op::conv::{ConvProblem, Pass};
use crate::{Algorithm, DType};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let problem = &skipping::without_skipped_pixels(problem);
    let mut bids = sums_of_products(problem, context);
    bids.extend(trimming::bids(problem, context, sums_of_products));
    bids.extend(direct::bids(problem, context));
    let plain = bids.into_iter().map(|bid| bid.of_family(Algorithm::ImplicitGemm));
    let folded = stem::bids(problem, context, winograd::bids_in_passes);
    let folded = folded.into_iter().map(|bid| bid.of_family(Algorithm::WinogradNonFused));
    plain.chain(winograd::bids(problem, context)).chain(folded).chain(fft::bids(problem, context)).collect()
}

/// The engines that take every tap of the filter, and transform nothing.
fn sums_of_products(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = dense(problem, context);
    bids.extend(skipping::bids(problem, context));
    bids.extend(stem::bids(problem, context, dense));
    bids.extend(stem::in_place(problem, context));
    bids.extend(small_groups::bids(problem, context));
    bids.extend(swapping::bids(problem, context, dense));
    bids.extend(col2im::bids(problem, context));
    bids.extend(depthwise::bids(problem, context));
    bids.extend(grouped::bids(problem, context));
    bids
}

/// Every way to take a problem whose shape stays as it is.
fn dense(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = on_tensor_cores(problem, context);
    bids.extend(lowering::on_multiply_adds(problem, context));
    bids.extend(pointwise::bids(problem, context));
    bids.extend(staging::result_channels_last(problem, context, dense));
    if uses_tensor_cores(problem, context) && problem.dtype != DType::F64 {
        bids.extend(staging::channels_last(problem, context, on_tensor_cores));
        let is_tf32_on_hopper = problem.dtype == DType::F32 && context.device.level >= Level::Sm90;
        match problem.pass {
            Pass::BackwardFilter if is_tf32_on_hopper => {
                bids.extend(staging::gradient_in_planes(problem, context, hopper::bids));
                bids.extend(staging::whole_rows(problem, context, hopper::bids));
            }
            Pass::BackwardFilter => {}
            _ if problem.geometry.taps() > 1 => bids.extend(staging::depth_last(problem, context, sliding::bids)),
            Pass::BackwardData if is_tf32_on_hopper => bids.extend(staging::depth_last(problem, context, hopper::bids)),
            _ => {}
        }
    } else {
        let products = if uses_tensor_cores(problem, context) { lowering::on_mma } else { lowering::on_multiply_adds };
        bids.extend(staging::filters_last(problem, context, products));
        bids.extend(staging::pixels_last(problem, context, products));
    }
    bids
}

fn on_tensor_cores(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    if !uses_tensor_cores(problem, context) {
        return Vec::new();
    }
    [hopper::bids, ampere::bids, sliding::bids, lowering::on_mma]
        .into_iter()
        .flat_map(|bids| bids(problem, context))
        .collect()
}

fn uses_tensor_cores(problem: &ConvProblem, context: Context<'_>) -> bool {
    product::uses_tensor_cores(problem.dtype, problem.tf32, context)
}

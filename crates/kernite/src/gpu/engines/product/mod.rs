//! The matrix product, which convolutions build on.
//!
//! `portable` and `mma` multiply a `contraction`, whose indices may be those of a convolution. `hopper` and `few_rows`
//! take plain matrices, and `packing` first copies those into a layout that suits a kernel better.

pub(super) mod bulk_store;
pub(super) mod contraction;
mod few_rows;
mod hopper;
pub(super) mod mma;
pub(super) mod output;
mod packing;
pub(super) mod portable;
pub(super) mod schedule;
#[cfg(all(test, feature = "cuda"))]
mod tests;
pub(super) mod tma;
pub(super) mod wgmma;

use self::contraction::Contraction;
pub(super) use self::hopper::sum_bids;
use self::output::Output;
use super::shortlist::wrapped;
use super::{Bid, Context, best_of};
use crate::DType;
use crate::gpu::capabilities::Level;
use crate::gpu::recipe::Recipe;
use crate::op::matmul::{MatMulProblem, MatrixStrides, slot};

/// Each contiguous run that a block reads from memory costs as much as this many more bytes.
const RUN_BYTES: f64 = 10.0;

/// One of a product's two matrices, as `size` lines along the depth. Steps are in elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Operand {
    pub slot: usize,
    pub size: usize,
    pub step: usize,
    pub depth_step: usize,
    /// 0 if one matrix serves every group of the output.
    pub batch: usize,
}

/// `output[row, column] = sum over depth of left[row, depth] * right[column, depth]`, for each group of the output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Product {
    /// Of the operands. The output has this type, or the one that it is summed in.
    pub dtype: DType,
    pub tf32: bool,
    pub depth: usize,
    pub left: Operand,
    pub right: Operand,
    pub output: Output,
}

impl Product {
    pub fn of(problem: &MatMulProblem, aligned: bool) -> Self {
        let MatMulProblem { dtype, tf32, batch, m, n, k, a, b, c, .. } = *problem;
        Self {
            tf32,
            output: Output::of(&problem.as_conv(), aligned),
            ..Self::plain(dtype, [batch, m, n, k], [a, b, c])
        }
    }

    /// `batch` products of `[m, k]` by `[k, n]`, into an aligned output with no epilogue.
    pub fn plain(dtype: DType, [batch, m, n, k]: [usize; 4], [a, b, c]: [MatrixStrides; 3]) -> Self {
        let left = Operand { slot: slot::A, size: m, step: a.row, depth_step: a.column, batch: a.batch };
        let right = Operand { slot: slot::B, size: n, step: b.column, depth_step: b.row, batch: b.batch };
        let output = Output::matrices(dtype, [batch, m, n], [c.batch, c.row, c.column]);
        Self { dtype, tf32: false, depth: k, left, right, output }
    }

    /// The same sums with the operands exchanged.
    fn transposed(&self) -> Option<Self> {
        Some(Self { left: self.right, right: self.left, output: self.output.transposed()?, ..*self })
    }

    /// The matrices that `operand` has in memory.
    fn matrices(&self, operand: &Operand) -> usize {
        if operand.batch == 0 { 1 } else { self.output.groups }
    }

    fn bytes(&self, operand: &Operand) -> f64 {
        (self.matrices(operand) * operand.size * self.depth * self.dtype.size()) as f64
    }

    /// The bytes that take as long as reading `operand` in contiguous runs of `run` elements.
    fn bytes_in_runs(&self, operand: &Operand, run: usize) -> f64 {
        self.bytes(operand) * (1.0 + RUN_BYTES / (run * self.dtype.size()) as f64)
    }

    fn input_bytes(&self) -> f64 {
        self.bytes(&self.left) + self.bytes(&self.right)
    }
}

pub(super) fn bids(product: &Product, context: Context<'_>) -> Vec<Bid> {
    let has_tensor_cores = uses_tensor_cores(product.dtype, product.tf32, context);
    let mut bids = if has_tensor_cores { on_tensor_cores(product, context) } else { Vec::new() };
    bids.extend(on_multiply_adds(product, context));
    bids.extend(match has_tensor_cores {
        true if product.dtype != DType::F64 => packing::in_lines(product, context, on_tensor_cores),
        true => packing::columns_last(product, context, on_tensor_cores),
        false => packing::columns_last(product, context, on_multiply_adds),
    });
    // wgmma transposes TF32 only on its left, so a right operand that needs it may do better there.
    if let Some(other) = product.transposed().filter(|_| product.tf32 && product.right.depth_step > 1) {
        let inner = hopper::bids(&other, context).into_iter().chain(packing::in_lines(&other, context, hopper::bids));
        let inner = Vec::from_iter(inner.filter(|bid| bid.outcome.is_ok()));
        bids.extend(if inner.is_empty() { inner } else { wrapped("transposed", inner, |recipe| recipe) });
    }
    bids.extend(few_rows::bids(product, context));
    bids
}

/// The engines that take plain matrices in place and no `Contraction`, for callers that offer those kernels themselves.
pub(super) fn plain_only(product: &Product, context: Context<'_>) -> Vec<Bid> {
    let mut bids = few_rows::bids(product, context);
    if uses_tensor_cores(product.dtype, product.tf32, context) {
        bids.extend(hopper::bids(product, context));
    }
    bids
}

/// The quickest recipe for a product that is a step of another engine's.
pub(super) fn best(product: &Product, context: Context<'_>) -> Result<Recipe, String> {
    best_of(bids(product, context), context)
}

pub(super) fn uses_tensor_cores(dtype: DType, tf32: bool, context: Context<'_>) -> bool {
    context.device.level >= Level::Sm80
        && match dtype {
            DType::F32 => tf32,
            DType::F64 => context.device.f64_penalty <= 2,
            _ => true,
        }
}

fn on_tensor_cores(product: &Product, context: Context<'_>) -> Vec<Bid> {
    let mut bids = hopper::bids(product, context);
    bids.extend(mma::bids(&[Contraction::of(product, context.aligned)], context));
    bids
}

fn on_multiply_adds(product: &Product, context: Context<'_>) -> Vec<Bid> {
    portable::bids(&[Contraction::of(product, context.aligned)], context)
}

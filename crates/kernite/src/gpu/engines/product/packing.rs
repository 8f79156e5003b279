//! Copying a product's operands into scratch memory, in the layout that a kernel is quickest with.

use super::{Operand, Product};
use crate::DType;
use crate::gpu::engines::copying::Staging;
use crate::gpu::engines::shortlist::declined;
use crate::gpu::engines::{Bid, Context};

type Engines = fn(&Product, Context<'_>) -> Vec<Bid>;

/// Which side of a copy is contiguous.
#[derive(Clone, Copy, PartialEq)]
enum Along {
    Depth,
    Lines,
}

/// Gives tensor cores operands whose contiguous runs start on multiples of 16 bytes.
pub(super) fn in_lines(product: &Product, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let wanted = |operand: &Operand, may_transpose: bool| {
        let along = if may_transpose && operand.size > 1 && operand.step == 1 { Along::Lines } else { Along::Depth };
        let (unit, other) = match along {
            Along::Depth => (product.depth == 1 || operand.depth_step == 1, (operand.size, operand.step)),
            Along::Lines => (true, (product.depth, operand.depth_step)),
        };
        let is_lined_up =
            |(size, step): (usize, usize)| size == 1 || step > 0 && step.is_multiple_of(16 / product.dtype.size());
        (!(unit && is_lined_up(other) && is_lined_up((product.matrices(operand), operand.batch)))).then_some(along)
    };
    // TF32 can be transposed only on the left, and there at a price.
    let is_half = product.dtype != DType::F32;
    let both = [wanted(&product.left, is_half), wanted(&product.right, is_half)];
    let mut bids = copied("staged", product, context, engines, both);
    if both[0].is_some() && wanted(&product.left, true).is_none() {
        bids.extend(copied("packed", product, context, engines, [None, both[1]]));
    }
    bids
}

/// Gives the multiply-add and f64 kernels a right operand that is contiguous along the columns.
pub(super) fn columns_last(product: &Product, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let suits = product.right.size == 1 || product.right.step == 1 || context.device.is_processor();
    copied("packed", product, context, engines, [None, (!suits).then_some(Along::Lines)])
}

/// The `engines` on copies of the left and the right operand, where a layout is given.
fn copied(name: &str, product: &Product, context: Context<'_>, engines: Engines, to: [Option<Along>; 2]) -> Vec<Bid> {
    if to == [None; 2] || !context.aligned {
        return Vec::new();
    }
    let (mut inner, mut staging, line) = (*product, Staging::default(), 16 / product.dtype.size());
    for (operand, along) in [&mut inner.left, &mut inner.right].into_iter().zip(to) {
        let sizes @ [matrices, lines, depth] = [product.matrices(operand), operand.size, product.depth];
        let [step, depth_step] = match along {
            Some(Along::Depth) => [depth.next_multiple_of(line), 1],
            Some(Along::Lines) => [1, lines.next_multiple_of(line)],
            None => continue,
        };
        let elements = (lines * step).max(depth * depth_step);
        let copy = Operand { step, depth_step, batch: if matrices > 1 { elements } else { 0 }, ..*operand };
        let [from, to] = [&*operand, &copy].map(|it| [it.batch, it.step, it.depth_step]);
        if let Err(reason) =
            staging.add(operand.slot, product.dtype, &sizes, [&from, &to], matrices * elements, context)
        {
            return declined(name, reason);
        }
        *operand = copy;
    }
    staging.before(name, engines(&inner, context))
}

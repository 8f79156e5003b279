//! A 1x1 layer as a plain matrix product.

use super::staging;
use crate::gpu::engines::product::output::{Output, Strides, flat_stride, prefixed};
use crate::gpu::engines::product::{self, Operand, Product};
use crate::gpu::engines::shortlist::wrapped;
use crate::gpu::engines::{Bid, Context};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let geometry = &problem.geometry;
    let mut bids = match problem.pass {
        _ if geometry.taps() > 1 || geometry.stride != [1; 3] => Vec::new(),
        _ if geometry.pad != [0; 3] || geometry.input != geometry.output => Vec::new(),
        Pass::BackwardFilter if !super::uses_tensor_cores(problem, context) => Vec::new(),
        Pass::BackwardFilter => {
            let flat = staging::pixels_last(problem, context, filter_gradient);
            filter_gradient(problem, context).into_iter().chain(flat).collect()
        }
        _ => product(problem, context).map_or(Vec::new(), |product| product::plain_only(&product, context)),
    };
    bids.retain(|bid| bid.outcome.is_ok());
    if bids.is_empty() { bids } else { wrapped("product", bids, |recipe| recipe) }
}

/// One product over all pixels if they are evenly spaced, and else the sum of one for each image.
fn filter_gradient(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let summing = |images: usize| {
        let sizes = prefixed(images, problem.geometry.output);
        let operand = |slot, size, strides: ConvStrides| {
            let depth_step = flat_stride(sizes.into_iter().zip(prefixed(strides.outer, strides.spatial)))?;
            let batch = if images == problem.batch { strides.group } else { strides.outer };
            Some(Operand { slot, size, step: strides.channel, depth_step, batch })
        };
        let product = Product {
            dtype: problem.dtype,
            tf32: problem.tf32,
            depth: sizes.iter().product(),
            left: operand(slot::Y, problem.filters, problem.y)?,
            right: operand(slot::X, problem.channels, problem.x)?,
            output: Output::of(problem, context.aligned).transposed()?,
        };
        Some(product::sum_bids(&product, problem.batch / images, context))
    };
    summing(problem.batch).or_else(|| summing(1).filter(|_| problem.groups == 1)).unwrap_or_default()
}

fn product(problem: &ConvProblem, context: Context<'_>) -> Option<Product> {
    let ConvProblem { dtype, tf32, w, .. } = *problem;
    let (slot, source, depth, [step, depth_step]) = match problem.pass {
        Pass::Forward => (slot::X, problem.x, problem.channels, [w.outer, w.channel]),
        _ => (slot::Y, problem.y, problem.filters, [w.channel, w.outer]),
    };
    let output = Output::of(problem, context.aligned);
    let filter = Operand { slot: slot::W, size: output.columns, step, depth_step, batch: w.group };
    let pixels = |size, step, batch| Operand { slot, size, step, depth_step: source.channel, batch };
    let source_rows = prefixed(source.outer, source.spatial);
    if !output.access(1).along_rows {
        let step = flat_stride(output.row_sizes.into_iter().zip(source_rows))?;
        return Some(Product {
            dtype,
            tf32,
            depth,
            left: pixels(output.rows(), step, source.group),
            right: filter,
            output,
        });
    }

    // Planes are the rows of a matrix for each image, so that pixels are stored as they lie.
    let [batch, plane @ ..] = output.row_sizes;
    let pixel_step = |rows: [usize; 4]| flat_stride(plane.into_iter().zip([rows[1], rows[2], rows[3]]));
    let by_image = |strides: Strides| {
        Some(Strides { rows: [0, 0, 0, strides.column], column: pixel_step(strides.rows)?, group: strides.rows[0] })
    };
    let (columns, row_sizes) = (plane.iter().product(), [1, 1, 1, output.columns]);
    let output =
        Output { row_sizes, columns, groups: batch, ..output.laid_out(by_image).filter(|_| problem.groups == 1)? };
    Some(Product {
        dtype,
        tf32,
        depth,
        left: filter,
        right: pixels(columns, pixel_step(source_rows)?, source.outer),
        output,
    })
}

//! A 1x1 layer as a plain matrix product.

use crate::gpu::engines::product::output::{Output, Strides, flat_stride, prefixed};
use crate::gpu::engines::product::{self, Operand, Product};
use crate::gpu::engines::shortlist::wrapped;
use crate::gpu::engines::{Bid, Context};
use crate::op::conv::{ConvProblem, Pass, slot};

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let mut bids = product(problem, context).map_or(Vec::new(), |product| product::plain_only(&product, context));
    bids.retain(|bid| bid.outcome.is_ok());
    if bids.is_empty() { bids } else { wrapped("product", bids, |recipe| recipe) }
}

fn product(problem: &ConvProblem, context: Context<'_>) -> Option<Product> {
    let (ConvProblem { dtype, tf32, w, .. }, geometry) = (*problem, &problem.geometry);
    let (slot, source, depth, [step, depth_step]) = match problem.pass {
        _ if geometry.taps() > 1 || geometry.stride != [1; 3] => return None,
        _ if geometry.pad != [0; 3] || geometry.input != geometry.output => return None,
        Pass::Forward => (slot::X, problem.x, problem.channels, [w.outer, w.channel]),
        Pass::BackwardData => (slot::Y, problem.y, problem.filters, [w.channel, w.outer]),
        Pass::BackwardFilter => return None,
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

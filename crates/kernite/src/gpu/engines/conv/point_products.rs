//! What happens at each point of a transform: a matrix product, or for volumes a convolution across their slices.

use super::dense;
use super::tiling::TiledLayer;
use crate::gpu::engines::product::{self, Product};
use crate::gpu::engines::{Context, best_of};
use crate::gpu::launch::Place;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{self, ConvProblem, ConvStrides, Pass};
use crate::op::matmul::{self, MatrixStrides};
use crate::op::window::Geometry;

/// A matrix of tiles by channels for each point and group, without gaps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Domain {
    pub place: Place,
    pub channels_are_inner: bool,
    /// Each complex number is the real 2x2 matrix that stands for it, in two rows.
    pub is_doubled: bool,
}

/// Tiles by channels.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub domain: Domain,
    pub rows: usize,
    pub columns: usize,
}

pub(super) struct Products<'a> {
    pub layer: &'a TiledLayer,
    /// One for each point and group.
    pub matrices: usize,
    /// The source's tiles.
    pub near: Matrix,
    /// Those of the images that tiles cover without overlap.
    pub far: Matrix,
    pub filter: Domain,
}

/// A recipe and its operands, with the result last.
type Bound = (Recipe, [Binding; 3]);

fn stepped(size: usize, stride: usize) -> usize {
    if size > 1 { stride } else { 0 }
}

impl Products<'_> {
    fn strides(&self, Matrix { domain, rows, columns }: Matrix) -> MatrixStrides {
        let (row, column) = if domain.channels_are_inner { (columns, 1) } else { (1, rows) };
        let batch = stepped(self.matrices, rows * columns);
        MatrixStrides { batch, row: stepped(rows, row), column: stepped(columns, column) }
    }

    pub fn plain(&self, tf32: bool, context: Context<'_>) -> Result<Bound, String> {
        let Self { layer, near, far, .. } = *self;
        let filter = |rows, columns| Matrix { domain: self.filter, rows, columns };
        let operands = match layer.is_filter_gradient {
            true => [far, near, filter(far.columns, near.columns)],
            false => [near, filter(near.columns, far.columns), far],
        };
        let [a, b, c] = operands.map(|matrix| self.strides(matrix));
        let a = if layer.is_filter_gradient { MatrixStrides { row: a.column, column: a.row, ..a } } else { a };
        let (m, n, k) = (operands[2].rows, operands[2].columns, operands[1].rows);
        let (dtype, batch) = (layer.problem.dtype.accumulator(), self.matrices);
        let recipe = product::best(&Product { tf32, ..Product::plain(dtype, [batch, m, n, k], [a, b, c]) }, context)?;
        let slots = [matmul::slot::A, matmul::slot::B, matmul::slot::C];
        Ok((recipe, std::array::from_fn(|at| Binding::plain(slots[at], operands[at].domain.place))))
    }

    /// The layer's own pass on images that have a row for each slice, and in it a column for each of `tiles`.
    pub fn across_slices(&self, volumes: usize, tiles: usize, context: Context<'_>) -> Result<Bound, String> {
        let ConvProblem { pass, channels, filters, geometry, .. } = self.layer.problem;
        let (x, y) = if pass == Pass::BackwardData { (self.far, self.near) } else { (self.near, self.far) };
        let image = |matrix: Matrix, slices: usize| {
            let MatrixStrides { batch: group, row, column: channel } = self.strides(matrix);
            let spatial = [0, stepped(slices, tiles * row), stepped(tiles, row)];
            ConvStrides { outer: stepped(volumes, slices * tiles * row), group, channel, spatial }
        };
        let (taps, inner) = (geometry.window[0], if pass == Pass::Forward { filters } else { channels });
        let (outer, channel) = if pass == Pass::Forward { (1, taps * inner) } else { (taps * inner, 1) };
        let turned = |sizes: [usize; 3], others: usize, columns: usize| [others, sizes[0], columns];
        let problem = ConvProblem {
            dtype: self.layer.problem.dtype.accumulator(),
            tf32: false,
            batch: volumes,
            groups: self.matrices,
            geometry: Geometry {
                input: turned(geometry.input, 1, tiles),
                output: turned(geometry.output, 1, tiles),
                window: turned(geometry.window, 1, 1),
                stride: turned(geometry.stride, 1, 1),
                dilation: turned(geometry.dilation, 1, 1),
                pad: turned(geometry.pad, 0, 0),
            },
            x: image(x, geometry.input[0]),
            y: image(y, geometry.output[0]),
            w: ConvStrides {
                outer: stepped(filters, outer),
                group: taps * channels * filters,
                channel: stepped(channels, channel),
                spatial: [0, stepped(taps, inner), 0],
            },
            epilogue: None,
            ..self.layer.problem
        };
        let [x, w, y] = [(conv::slot::X, x.domain), (conv::slot::W, self.filter), (conv::slot::Y, y.domain)]
            .map(|(slot, domain)| Binding::plain(slot, domain.place));
        let operands = match pass {
            Pass::Forward => [x, w, y],
            Pass::BackwardData => [y, w, x],
            Pass::BackwardFilter => [x, y, w],
        };
        Ok((best_of(dense(&problem, context), context)?, operands))
    }
}

//! Convolution as a transform of each tile, a matrix product at each point of the transform, and the way back.

use super::picture::{Picture, Target};
use super::tiling::{Correlation, Tiles};
use crate::DType;
use crate::gpu::engines::{Context, best, require};
use crate::gpu::launch::{Launch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::Problem;
use crate::op::matmul::{self, MatMulProblem, MatrixStrides};

/// The most rounds into which a workspace limit may cut the tiles.
const MOST_ROUNDS: usize = 1024;

/// A matrix of tiles by channels for each point and group, without gaps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Domain {
    pub place: Place,
    pub channels_are_inner: bool,
    /// Each complex number is the real 2x2 matrix that stands for it, in two rows.
    pub is_doubled: bool,
}

/// A launch, and the bytes whose moving takes as long.
pub(super) type Step = (Launch, usize);

pub(super) trait Transform {
    /// 2 for complex points, whose parts are neighbouring channels.
    const PARTS: usize;

    /// Whether a window that runs off the end of a tile goes on at its start.
    const IS_CYCLIC: bool;

    /// The pixels of a tile of the source.
    fn size(&self) -> [usize; 2];

    fn points(&self) -> usize;

    /// The reals of scratch for each channel of a tile of which `rows` rows are read or written.
    fn scratch(&self, rows: usize) -> usize;

    /// Transforms tiles of the source, or if not `is_source`, of the other operand.
    fn analyse(&self, picture: &Picture, tiles: Tiles, is_source: bool, domain: Domain, scratch: Place) -> Vec<Step>;

    fn synthesise(
        &self,
        domain: Domain,
        scratch: Place,
        target: &Target,
        tiles: Tiles,
        context: Context<'_>,
    ) -> Vec<Step>;
}

/// A rough time by which to shortlist transforms, in multiply-adds.
pub(super) fn rough_cost<T: Transform>(layer: &Correlation, transform: &T) -> f64 {
    let (tiles, reals) =
        (layer.tiles(transform.size(), T::IS_CYCLIC).count as f64, (transform.points() * T::PARTS) as f64);
    let (inputs, outputs) = (layer.source.channels as f64, layer.tiled().channels as f64);
    reals * (inputs * outputs * T::PARTS as f64 * (tiles + 60.0) + 60.0 * tiles * (inputs + outputs))
}

/// Takes as many tiles in each round as fit in `budget` bytes, or in the caller's limit.
pub(super) fn recipe<T: Transform>(
    layer: &Correlation,
    transform: &T,
    budget: usize,
    context: Context<'_>,
) -> Result<Recipe, String> {
    let Correlation { source, other, target, window, .. } = layer;
    let (real, size, tiled) = (source.dtype.accumulator(), transform.size(), layer.tiled());
    let (all, matrices) = (layer.tiles(size, T::IS_CYCLIC), transform.points() * source.groups);
    let (inputs, outputs) = (source.channels * T::PARTS, tiled.channels * T::PARTS);
    let filter_bytes = (matrices * real.size()).saturating_mul(inputs * outputs);
    require!(filter_bytes < 1 << 40, "needs over 2^40 bytes of workspace");
    let scratch = |rows, channels: usize| transform.scratch(rows) * source.groups * channels * real.size();
    let filter_scratch = scratch(window[0], source.channels * tiled.channels);
    let tile_scratch = scratch(size[0], source.channels.max(tiled.channels));

    // An eighth is left for the product's own workspace. Runs of four tiles keep its rows aligned.
    let left = context.workspace_limit.map(|limit| (limit / 8 * 7).saturating_sub(filter_bytes + filter_scratch));
    let tile_bytes = matrices * (inputs + outputs) * real.size() + tile_scratch;
    let rounds = all.count.div_ceil((left.map_or(budget, |left| left.min(budget)) / tile_bytes / 4).max(1) * 4);
    require!(rounds <= MOST_ROUNDS, "needs more workspace, or it would take {rounds} rounds");
    let count = all.count.div_ceil(rounds).next_multiple_of(if T::PARTS == 1 { 4 } else { 1 });

    let mut recipe = Recipe::default();
    let [near, far] = [(source, inputs), (tiled, outputs)].map(|(picture, columns)| Domain {
        place: recipe.workspace(matrices * count * columns * real.size()),
        channels_are_inner: T::PARTS > 1 || picture.channels_are_inner(),
        is_doubled: false,
    });
    let tile_scratch = recipe.workspace(count * tile_scratch);
    let [filter_place, filter_scratch] = [filter_bytes, filter_scratch]
        .map(|bytes| if layer.is_filter_gradient { recipe.workspace(bytes) } else { recipe.packed(bytes) });
    let filter = Domain { place: filter_place, channels_are_inner: true, is_doubled: T::PARTS > 1 };

    let matrix = |domain: Domain, rows, columns| Matrix { domain, rows, columns, is_transposed: false };
    let (near_matrix, far_matrix) = (matrix(near, count, inputs), matrix(far, count, outputs));
    let operands = match layer.is_filter_gradient {
        true => [Matrix { is_transposed: true, ..far_matrix }, near_matrix, matrix(filter, outputs, inputs)],
        false => [near_matrix, matrix(filter, inputs, outputs), far_matrix],
    };
    let room = context.workspace_limit.map(|limit| limit / 8 / rounds);
    let tf32 = layer.tf32 && T::PARTS > 1;
    let product = product(operands, matrices, real, tf32, Context { aligned: true, workspace_limit: room, ..context })?;

    let timed = |(launch, bytes): Step| (launch, context.device.memory_seconds(bytes as f64));
    let run = |recipe: &mut Recipe, steps: Vec<Step>| {
        steps.into_iter().map(timed).for_each(|(launch, seconds)| recipe.run.push(launch, seconds));
    };
    if !layer.is_filter_gradient {
        let steps = transform.analyse(other, Tiles::of_filter(other), false, filter, filter_scratch);
        steps.into_iter().map(timed).for_each(|(launch, seconds)| recipe.pack.push(launch, seconds));
    }
    for first in (0..all.count).step_by(count) {
        let tiles = all.run(first, count);
        let [a, b, c] = operands.map(|matrix| matrix.domain.place);
        let beta = f64::from(layer.is_filter_gradient && first > 0).into();
        let sums = Binding { beta, ..Binding::plain(matmul::slot::C, c) };
        run(&mut recipe, transform.analyse(source, tiles.of_source(size, layer.pad), true, near, tile_scratch));
        if layer.is_filter_gradient {
            run(&mut recipe, transform.analyse(other, tiles, false, far, tile_scratch));
        }
        recipe.append(product.clone(), &[Binding::plain(matmul::slot::A, a), Binding::plain(matmul::slot::B, b), sums]);
        if !layer.is_filter_gradient {
            run(&mut recipe, transform.synthesise(far, tile_scratch, target, tiles, context));
        }
    }
    if layer.is_filter_gradient {
        run(
            &mut recipe,
            transform.synthesise(filter, filter_scratch, target, Tiles::of_filter(&target.picture), context),
        );
    }
    Ok(recipe)
}

#[derive(Clone, Copy)]
struct Matrix {
    domain: Domain,
    rows: usize,
    columns: usize,
    is_transposed: bool,
}

fn product(
    operands: [Matrix; 3],
    batch: usize,
    dtype: DType,
    tf32: bool,
    context: Context<'_>,
) -> Result<Recipe, String> {
    let stepped = |size: usize, stride: usize| if size > 1 { stride } else { 0 };
    let [a, b, c] = operands.map(|Matrix { domain, rows, columns, is_transposed }| {
        let (row, column) = if domain.channels_are_inner { (columns, 1) } else { (1, rows) };
        let (batch, row, column) = (stepped(batch, rows * columns), stepped(rows, row), stepped(columns, column));
        if is_transposed {
            MatrixStrides { batch, row: column, column: row }
        } else {
            MatrixStrides { batch, row, column }
        }
    });
    let (m, n, k) = (operands[2].rows, operands[2].columns, operands[1].rows);
    best(&Problem::MatMul(MatMulProblem { dtype, tf32, batch, m, n, k, a, b, c }), context)
}

/// `value` as a kernel's source writes a `real`.
pub(super) fn literal(value: f64, real: DType) -> String {
    if real == DType::F64 { format!("{value:e}") } else { format!("{:e}f", value as f32) }
}

//! Convolution as a transform of each tile, a matrix product at each point of the transform, and the way back.

use super::images::{Images, Target, require_two_dimensions};
use super::point_products::{Domain, Matrix, Products};
use super::tiling::{TiledLayer, Tiles};
use crate::DType;
use crate::gpu::engines::{Context, require};
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};

/// The most rounds into which a workspace limit may cut the tiles.
const MOST_ROUNDS: usize = 1024;

/// The multiply-adds that take as long as writing a real to memory and reading it back.
const MOVING_COST: f64 = 60.0;

/// A launch, and the bytes whose moving takes as long.
pub(super) type Step = (KernelLaunch, f64);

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
    fn analyse(&self, images: &Images, tiles: Tiles, is_source: bool, domain: Domain, scratch: Place) -> Vec<Step>;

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
pub(super) fn rough_cost<T: Transform>(layer: &TiledLayer, transform: &T) -> f64 {
    let (tiles, reals) =
        (layer.tiles(transform.size(), T::IS_CYCLIC).count as f64, (transform.points() * T::PARTS) as f64);
    let (inputs, outputs) = (layer.source.channels as f64, layer.tiled().channels as f64);
    reals * (inputs * outputs * T::PARTS as f64 * (tiles + MOVING_COST) + MOVING_COST * tiles * (inputs + outputs))
}

/// Takes as many tiles in each round as fit in `budget` bytes, or in the caller's limit. Volumes stay whole.
pub(super) fn recipe<T: Transform>(
    layer: &TiledLayer,
    transform: &T,
    budget: usize,
    context: Context<'_>,
) -> Result<Recipe, String> {
    let TiledLayer { problem, source, other, target, window, .. } = layer;
    let (real, size, tiled) = (source.dtype.accumulator(), transform.size(), layer.tiled());
    let (all, matrices) = (layer.tiles(size, T::IS_CYCLIC), transform.points() * source.groups);
    let (inputs, outputs) = (source.channels * T::PARTS, tiled.channels * T::PARTS);
    let filter_bytes = (matrices * real.size()).saturating_mul(inputs * outputs * problem.geometry.window[0]);
    require!(filter_bytes < 1 << 40, "needs over 2^40 bytes of workspace");
    let scratch = |rows, channels: usize| transform.scratch(rows) * source.groups * channels * real.size();
    let filter_scratch = scratch(window[0], source.channels * tiled.channels);
    let tile_scratch = scratch(size[0], source.channels.max(tiled.channels));

    // Rounds share out units: volumes, or else tiles, of which runs of four keep the product's rows aligned.
    let (has_volumes, slice_tiles) = (require_two_dimensions(problem).is_err(), all.counts[0] * all.counts[1]);
    let (units, run, [near_tiles, far_tiles]) = match has_volumes {
        true => (problem.batch, 1, [source, tiled].map(|images| images.slices * slice_tiles)),
        false => (all.count, 4, [1; 2]),
    };
    // An eighth is left for the product's own workspace.
    let left = context.workspace_limit.map(|limit| (limit / 8 * 7).saturating_sub(filter_bytes + filter_scratch));
    let unit_bytes = (matrices * real.size()).saturating_mul(near_tiles * inputs + far_tiles * outputs);
    require!(unit_bytes < 1 << 40, "needs over 2^40 bytes of workspace");
    let fitting = left.map_or(budget, |left| left.min(budget)) / (unit_bytes + tile_scratch);
    let rounds = units.div_ceil((fitting / run).max(1) * run);
    require!(rounds <= MOST_ROUNDS, "needs more workspace, or it would take {rounds} rounds");
    let count = units.div_ceil(rounds).next_multiple_of(if T::PARTS == 1 { run } else { 1 });

    let mut recipe = Recipe::default();
    let [near, far] = [(source, near_tiles, inputs), (tiled, far_tiles, outputs)].map(|(images, tiles, columns)| {
        let place = recipe.workspace(matrices * count * tiles * columns * real.size());
        let channels_are_inner = T::PARTS > 1 || images.channels_are_inner();
        Matrix { domain: Domain { place, channels_are_inner, is_doubled: false }, rows: count * tiles, columns }
    });
    let tile_scratch = recipe.workspace(count * tile_scratch);
    let [filter_place, filter_scratch] = [filter_bytes, filter_scratch]
        .map(|bytes| if layer.is_filter_gradient { recipe.workspace(bytes) } else { recipe.packed(bytes) });
    let filter = Domain { place: filter_place, channels_are_inner: true, is_doubled: T::PARTS > 1 };

    let room = context.workspace_limit.map(|limit| limit / 8 / rounds);
    let (products, inner) =
        (Products { layer, matrices, near, far, filter }, Context { aligned: true, workspace_limit: room, ..context });
    let (product, [a, b, sums]) = match has_volumes {
        true => products.across_slices(count, slice_tiles, inner)?,
        false => products.plain(problem.tf32 && T::PARTS > 1, inner)?,
    };

    let timed = |(launch, bytes): Step| (launch, context.device.memory_seconds(bytes));
    let run = |recipe: &mut Recipe, steps: Vec<Step>| {
        steps.into_iter().map(timed).for_each(|(launch, seconds)| recipe.run.push(launch, seconds));
    };
    if !layer.is_filter_gradient {
        let steps = transform.analyse(other, Tiles::of_filter(other), false, filter, filter_scratch);
        steps.into_iter().map(timed).for_each(|(launch, seconds)| recipe.pack.push(launch, seconds));
    }
    for round in 0..units.div_ceil(count) {
        let [sources, tiles] = [near, far].map(|matrix| all.run(round * matrix.rows, matrix.rows));
        let sources = sources.of_source(size, layer.pad);
        run(&mut recipe, transform.analyse(source, sources, true, near.domain, tile_scratch));
        if layer.is_filter_gradient {
            run(&mut recipe, transform.analyse(other, tiles, false, far.domain, tile_scratch));
        }
        let beta = f64::from(layer.is_filter_gradient && round > 0).into();
        recipe.append(product.clone(), &[a, b, Binding { beta, ..sums }]);
        if !layer.is_filter_gradient {
            run(&mut recipe, transform.synthesise(far.domain, tile_scratch, target, tiles, context));
        }
    }
    if layer.is_filter_gradient {
        run(
            &mut recipe,
            transform.synthesise(filter, filter_scratch, target, Tiles::of_filter(&target.images), context),
        );
    }
    Ok(recipe)
}

/// `value` as a kernel's source writes a `real`.
pub(super) fn literal(value: f64, real: DType) -> String {
    if real == DType::F64 { format!("{value:e}") } else { format!("{:e}f", value as f32) }
}

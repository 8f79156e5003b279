//! Winograd's method: as passes around a batched product, and fused into one kernel.

use super::images::{Images, Target, kernel, require_two_dimensions};
use super::point_products::Domain;
use super::tiling::{TiledLayer, Tiles};
use super::transformed::{self, Step, Transform, rough_cost};
use crate::Algorithm;
use crate::gpu::engines::product::schedule::overlapped;
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::Recipe;
use crate::op::conv::ConvProblem;
use crate::winograd::{MAX_SIZE, Matrix, evaluation, interpolation};

const HEADER: &str = include_str!("../../kernels/winograd.h");
const PASS: &str = include_str!("../../kernels/portable/winograd_pass.cl");
const FUSED: &str = include_str!("../../kernels/portable/winograd_fused.cl");

const MOST_TAPS: usize = 5;
const WORKSPACE_BUDGET: usize = 1 << 30;

/// The time of a pass, over that of copying its bytes: usually, and with the largest transform along both axes.
const PASS_FACTORS: [f64; 2] = [1.125, 1.2];
/// What touching a sector of the output again costs, as a share of writing it.
const REPEATED_STORE_SHARE: f64 = 0.75;
/// The time of the fused kernel's products, with their transforms and barriers, over that of their multiply-adds.
const FUSED_FACTOR: usize = 2;
/// The slices of depth that take as long as the fused kernel's way back.
const FUSED_END_SLICES: usize = 24;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let fused = Bid::new("winograd-fused", layer(problem).and_then(|layer| fused(&layer, context)));
    let passes = bids_in_passes(problem, context).into_iter().map(|bid| bid.of_family(Algorithm::WinogradNonFused));
    std::iter::once(fused.of_family(Algorithm::Winograd)).chain(passes).collect()
}

fn layer(problem: &ConvProblem) -> Result<TiledLayer, String> {
    let layer = TiledLayer::of(problem)?;
    let is_small = layer.window.iter().all(|&taps| taps <= MOST_TAPS) && layer.window != [1; 2];
    require!(is_small, "needs a filter of 2 to {MOST_TAPS} taps on a side");
    Ok(layer)
}

/// The two likeliest sizes of transform.
pub(super) fn bids_in_passes(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let layer = &match layer(problem) {
        Ok(layer) => layer,
        Err(reason) => return vec![Bid::new("winograd-passes", Err(reason))],
    };
    let sizes = [4, 6, 7, MAX_SIZE].into_iter().filter(|&size| layer.window.iter().all(|&taps| size > taps));
    let mut transforms: Vec<_> =
        sizes.map(|size| Winograd(layer.window.map(|taps| if taps > 1 { size } else { 1 }))).collect();
    transforms.sort_by(|a, b| rough_cost(layer, a).total_cmp(&rough_cost(layer, b)));
    let bid = |transform: &Winograd| {
        let [rows, columns] = layer.tiles(transform.0, false).span;
        Bid::new(format!("winograd-{rows}x{columns}"), transformed::recipe(layer, transform, WORKSPACE_BUDGET, context))
    };
    transforms.iter().take(2).map(bid).collect()
}

/// The points along each axis.
struct Winograd([usize; 2]);

impl Winograd {
    /// Compiles in the transform `name` of tiles of `span` pixels.
    fn forth(&self, name: &str, span: [usize; 2], is_source: bool, launch: KernelLaunch) -> KernelLaunch {
        let matrix =
            |axis: usize| if is_source { interpolation(self.0[axis]) } else { evaluation(self.0[axis], span[axis]) };
        with_matrices(launch, name, span, self.0, [0, 1].map(matrix))
    }

    /// Adds all that `SYNTHESISE` needs.
    fn back(&self, target: &Target, tiles: Tiles, context: Context<'_>, launch: KernelLaunch) -> KernelLaunch {
        let matrices = [0, 1].map(|axis| {
            let matrix = evaluation(self.0[axis], tiles.span[axis]);
            std::array::from_fn(|row| std::array::from_fn(|column| matrix[column][row]))
        });

        let launch = launch.index("out_spacing_h", tiles.dilation[0]).index("out_spacing_w", tiles.dilation[1]);
        target.bind(
            with_matrices(launch, "BACK", self.0, tiles.span, matrices),
            1,
            stored_columns(target, tiles, context),
        )
    }

    fn pass(&self, name: &'static str, images: &Images, tiles: Tiles, domain: Domain) -> Step {
        let (real, point_size) = (images.dtype.accumulator(), images.groups * tiles.count * images.channels);
        let (inner, outer) = if domain.channels_are_inner { (images.channels, 1) } else { (1, images.channels) };
        let launch = kernel(name, PASS, real)
            .header(HEADER)
            .output("domain", real, domain.place)
            .index("point_size", point_size)
            .divisor("inner_channels", inner)
            .divisor("outer_channels", outer)
            .cover(point_size, 128);
        let pixel_bytes = tiles.span[0] * tiles.span[1] * images.dtype.size();
        let factor = PASS_FACTORS[usize::from(self.0 == [MAX_SIZE; 2])];
        (tiles.bind(launch), factor * (point_size * (self.points() * real.size() + pixel_bytes)) as f64)
    }
}

/// The columns of a tile that one store writes.
fn stored_columns(target: &Target, tiles: Tiles, context: Context<'_>) -> usize {
    if tiles.dilation[1] == 1 { target.images.column_lanes(tiles.span[1], context) } else { 1 }
}

fn with_matrices(
    launch: KernelLaunch,
    name: &str,
    from: [usize; 2],
    to: [usize; 2],
    matrices: [Matrix; 2],
) -> KernelLaunch {
    let braced = |items: Vec<String>| format!("{{{}}}", items.join(","));
    let real = launch.real;
    let launch = launch.define_pair(&format!("{name}_FROM"), from).define_pair(&format!("{name}_TO"), to);
    ["H", "W"].into_iter().enumerate().fold(launch, |launch, (axis, letter)| {
        let row = |row: &[f64; MAX_SIZE]| {
            braced(row[..from[axis]].iter().map(|&value| transformed::literal(value, real)).collect())
        };
        launch.define(format!("{name}_MATRIX_{letter}"), braced(matrices[axis][..to[axis]].iter().map(row).collect()))
    })
}

impl Transform for Winograd {
    const PARTS: usize = 1;
    const IS_CYCLIC: bool = false;

    fn size(&self) -> [usize; 2] {
        self.0
    }

    fn points(&self) -> usize {
        self.0[0] * self.0[1]
    }

    fn scratch(&self, _rows: usize) -> usize {
        0
    }

    fn analyse(&self, images: &Images, tiles: Tiles, is_source: bool, domain: Domain, _: Place) -> Vec<Step> {
        let (launch, bytes) = self.pass("winograd_forth", images, tiles, domain);
        vec![(images.bind("in", self.forth("FORTH", tiles.span, is_source, launch)).flag("ANALYSES", true), bytes)]
    }

    fn synthesise(&self, domain: Domain, _: Place, target: &Target, tiles: Tiles, context: Context<'_>) -> Vec<Step> {
        let (launch, bytes) = self.pass("winograd_back", &target.images, tiles, domain);
        // When neighbouring threads take neighbouring tiles, each store of a row touches the same sectors again.
        let repeats =
            if domain.channels_are_inner { 0 } else { tiles.span[1] / stored_columns(target, tiles, context) - 1 };
        let pixels = tiles.count * target.images.groups * target.images.channels * tiles.span[0] * tiles.span[1];
        let repeated = REPEATED_STORE_SHARE * (repeats * pixels * target.images.dtype.size()) as f64;
        vec![(self.back(target, tiles, context, launch).flag("ANALYSES", false), bytes + repeated)]
    }
}

fn fused(layer: &TiledLayer, context: Context<'_>) -> Result<Recipe, String> {
    const SIDE: usize = 32;
    require_two_dimensions(&layer.problem)?;
    require!(layer.window == [3; 2], "needs a 3x3 filter");
    let TiledLayer { source, other, target, is_filter_gradient, .. } = *layer;
    let (device, real, transform) = (context.device, source.dtype.accumulator(), Winograd([4; 2]));
    let fits = |step: &usize| 2 * 16 * step * (SIDE + 4) * real.size() <= device.static_shared;
    let step = [8, 4].into_iter().find(fits).ok_or("needs more shared memory")?;
    let (tiles, columns) = (layer.tiles(transform.0, false), layer.tiled().channels);
    let (rows, depth) =
        if is_filter_gradient { (source.channels, tiles.count) } else { (tiles.count, source.channels) };
    let (blocks, resident) = (source.groups * rows.div_ceil(SIDE) * columns.div_ceil(SIDE), 8 / real.size());

    let room = context.workspace_limit.unwrap_or(usize::MAX) / (2 * target.images.len() * real.size());
    let splits =
        if is_filter_gradient { (2 * resident * device.units / blocks).min(room).min(depth / 64).max(1) } else { 1 };
    let split_depth = depth.div_ceil(splits).next_multiple_of(step);
    let splits = depth.div_ceil(split_depth);

    let mut recipe = Recipe::default();
    let launch = kernel("winograd_fused", FUSED, real)
        .header(HEADER)
        .flag("FILTER_GRADIENT", is_filter_gradient)
        .define("DEPTH", step)
        .define("DEPTH_FOR", if device.is_processor() { "ROLLED_FOR" } else { "UNROLLED_FOR" })
        .divisor("column_blocks", columns.div_ceil(SIDE))
        .divisor("row_blocks", rows.div_ceil(SIDE))
        .divisor("groups", source.groups)
        .index("depth", depth)
        .index("split_depth", split_depth)
        .index("left_runs_deep", (source.channels_are_inner() != is_filter_gradient).into())
        .index("right_runs_deep", (is_filter_gradient && !other.channels_are_inner()).into())
        .index("columns_are_inner", (!is_filter_gradient && target.images.channels_are_inner()).into())
        .resident_blocks(resident)
        .grid(blocks * splits, 256);
    let launch = source.bind("in", transform.forth("FORTH", transform.0, true, launch));
    let launch = tiles.of_source(transform.0, layer.pad).bind(launch);

    let block_flops = (FUSED_FACTOR * 2 * 16 * SIDE * SIDE * (split_depth + FUSED_END_SLICES)) as f64;
    let working = (blocks * splits).next_multiple_of(device.units) as f64 * block_flops / device.flops(real);
    let seconds = overlapped(working, device.memory_seconds((source.bytes() + layer.tiled().bytes()) as f64));
    if is_filter_gradient {
        let launch = other.bind("other", transform.forth("OTHER", tiles.span, false, launch));
        let partials = if splits > 1 { target.partials(splits, &mut recipe) } else { target };
        recipe.run.push(transform.back(&partials, Tiles::of_filter(&target.images), context, launch), seconds);
        if splits > 1 {
            target.sum(&partials, splits, &mut recipe, context)?;
        }
    } else {
        let point_size = source.groups * depth * columns;
        let place = recipe.packed(16 * point_size * real.size());
        let domain = Domain { place, channels_are_inner: true, is_doubled: false };
        for (launch, bytes) in transform.analyse(&other, Tiles::of_filter(&other), false, domain, place) {
            recipe.pack.push(launch, device.memory_seconds(bytes));
        }
        let launch = launch.input("other", real, place).index("point_size", point_size);
        recipe.run.push(transform.back(&target, tiles, context, launch), seconds);
    }
    Ok(recipe)
}

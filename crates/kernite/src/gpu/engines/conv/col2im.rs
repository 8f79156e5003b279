//! Every pixel of the source times every tap of the filter, as one matrix product, and then the sum of what lands on
//! each result. For the data gradient this is col2im, and for the forward pass kn2row.
//!
//! The product has the taps as columns, so it suits few result channels. For the data gradient it holds no term that
//! the forward pass does not, however large the stride or the filter.

use super::staging::{IMAGE_CHANNELS_LAST, Layout};
use super::window_sums::{Factor, WindowSums};
use crate::gpu::engines::copying::Staging;
use crate::gpu::engines::product::output::{Output, flat_stride, prefixed};
use crate::gpu::engines::product::{self, Operand, Product};
use crate::gpu::engines::{Bid, Context, require};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, Pass, slot};
use crate::op::matmul;

/// The most that the product may take when the caller sets no limit.
const WORKSPACE_BUDGET: usize = 1 << 30;

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let geometry = &problem.geometry;
    let name = match problem.pass {
        Pass::Forward if geometry.taps() > 1 => "kn2row",
        Pass::BackwardData if geometry.taps() > 1 || geometry.stride != [1; 3] => "col2im",
        _ => return Vec::new(),
    };
    let recipes = [false, true].map(|in_planes| recipe(problem, in_planes, context));
    let seconds = |recipe: &Result<Recipe, String>| recipe.as_ref().map_or(f64::INFINITY, Recipe::seconds);
    recipes
        .into_iter()
        .min_by(|a, b| seconds(a).total_cmp(&seconds(b)))
        .map(|it| Bid::new(name, it))
        .into_iter()
        .collect()
}

/// The products lie with each pixel's together, or `in_planes` with each tap's together.
fn recipe(problem: &ConvProblem, in_planes: bool, context: Context<'_>) -> Result<Recipe, String> {
    let (ConvProblem { dtype, groups, geometry, .. }, line) = (*problem, 16 / problem.dtype.size());
    // The filter's axes for the results' channels and for the source's.
    let (source_slot, result_slot, [column_axis, depth_axis]) =
        if problem.pass == Pass::Forward { (slot::X, slot::Y, [0, 2]) } else { (slot::Y, slot::X, [2, 0]) };
    let [source, result, filter] = [source_slot, result_slot, slot::W].map(|slot| Layout::of(problem, slot));
    let ([batch, _, depth, d, h, w], channels) = (source.sizes, result.sizes[2]);
    let (rows, columns) = (batch * d * h * w, channels * geometry.taps());
    // Only where windows overlap is anything added after the product.
    let overlaps =
        problem.pass == Pass::Forward || (0..3).any(|i| geometry.extent(i) > geometry.stride[i] && [d, h, w][i] > 1);
    let kept = if overlaps { dtype.accumulator() } else { dtype };
    let (pitch, lines) = if in_planes { (rows, columns) } else { (columns, rows) };
    let pitch = if pitch < line { pitch } else { pitch.next_multiple_of(line) };
    let bytes = (pitch * kept.size()).saturating_mul(lines).saturating_mul(groups);
    require!(bytes <= WORKSPACE_BUDGET, "needs over {WORKSPACE_BUDGET} bytes of workspace");

    let mut staging = Staging::default();
    let pixel_step = |layout: &Layout| {
        flat_stride([batch, d, h, w].into_iter().zip(prefixed(layout.strides.outer, layout.strides.spatial)))
    };
    let source = match pixel_step(&source) {
        Some(_) => source,
        None => source.staged(source_slot, IMAGE_CHANNELS_LAST, dtype, &mut staging, context)?,
    };
    // The columns run through channels and taps as the results do, so that neighbours are read together.
    let channels_are_inner = result.strides.channel == 1;
    let column_axes = if channels_are_inner { [3, 4, 5, column_axis] } else { [column_axis, 3, 4, 5] };
    let column_step = |layout: &Layout| {
        flat_stride(column_axes.into_iter().map(|axis| (layout.sizes[axis], layout.all_strides()[axis])))
    };
    let [first, second, third, fourth] = column_axes;
    let filter = match column_step(&filter) {
        Some(_) => filter,
        None => filter.staged(slot::W, [1, first, second, third, fourth, depth_axis], dtype, &mut staging, context)?,
    };

    let (row, column) = if in_planes { (1, pitch) } else { (pitch, 1) };
    let operand = |slot, size, step: Option<usize>, layout: &Layout, depth_axis: usize| {
        let step = step.expect("a copy is evenly spaced");
        Operand { slot, size, step, depth_step: layout.all_strides()[depth_axis], batch: layout.strides.group }
    };
    let product = Product {
        dtype,
        tf32: problem.tf32,
        depth,
        left: operand(matmul::slot::A, rows, pixel_step(&source), &source, 2),
        right: operand(matmul::slot::B, columns, column_step(&filter), &filter, depth_axis),
        output: Output::matrices(kept, [groups, rows, columns], [pitch * lines, row, column]),
    };
    let Staging { mut recipe, bindings } = staging;
    let place = recipe.workspace(bytes);
    let staged = |slot| bindings.iter().find(|binding| binding.slot == slot);
    let left = Binding::plain(matmul::slot::A, staged(source_slot).map_or(source_slot.into(), |copy| copy.place));
    let bindings =
        Vec::from_iter([left, Binding::plain(matmul::slot::C, place)].into_iter().chain(staged(slot::W).copied()));
    let room = context.workspace_limit.map(|limit| limit.saturating_sub(recipe.run.bytes + recipe.pack.bytes));
    recipe.append(product::best(&product, Context { workspace_limit: room, ..context })?, &bindings);

    let (channel, tap) =
        if channels_are_inner { (column, channels * column) } else { (geometry.taps() * column, column) };
    let [_, window_h, window_w] = geometry.window;
    let products = Factor {
        outer: d * h * w * row,
        column: channel,
        source: [h * w * row, w * row, row],
        tap: [window_h * window_w * tap, window_w * tap, tap],
        ..Factor::new(kept, place, pitch * lines)
    };
    let (launch, seconds) = WindowSums::new(problem, 1, None, products, context).launch();
    recipe.run.push(launch, seconds);
    Ok(recipe)
}

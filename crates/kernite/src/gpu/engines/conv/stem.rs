//! Layers with very few input channels, as a network's first has.
//!
//! The stride phases of the image and the filter are folded into channels (space-to-depth), which leaves a stride-1
//! problem with a smaller window and whole vectors in each pixel.

use super::sliding;
use super::staging::{Engines, FILTER_CHANNELS_LAST, IMAGE_CHANNELS_LAST, Layout};
use crate::gpu::engines::shortlist::wrapped;
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, Pass, slot};
use crate::op::window::Geometry;

const MAX_FOLDED_CHANNELS: usize = 48;

/// The time to fold an image, over that of a plain copy.
const FOLDING_FACTOR: f64 = 1.2;

/// The problem at stride 1, and the elements of its image and of its filter.
fn folded(problem: &ConvProblem, context: Context<'_>) -> Option<(ConvProblem, [usize; 2])> {
    let (geometry, line) = (&problem.geometry, 16 / problem.dtype.size());
    let channels = geometry.stride.iter().fold(problem.channels, |channels, &stride| channels.saturating_mul(stride));
    let changes_nothing = channels == problem.channels && channels.is_multiple_of(line);
    let is_plain = problem.groups == 1 && geometry.dilation == [1; 3] && context.aligned;
    if !is_plain || channels > MAX_FOLDED_CHANNELS || changes_nothing || context.device.is_processor() {
        return None;
    }
    let window: [usize; 3] = std::array::from_fn(|axis| geometry.window[axis].div_ceil(geometry.stride[axis]));
    let input = std::array::from_fn(|axis| geometry.output[axis] + window[axis] - 1);
    let mut folded = ConvProblem {
        channels: channels.next_multiple_of(line),
        geometry: Geometry { input, window, stride: [1; 3], pad: [0; 3], ..*geometry },
        flip: false,
        ..*problem
    };
    let (image, image_elements) = Layout::of(&folded, slot::X).packed(IMAGE_CHANNELS_LAST, line);
    let (filter, filter_elements) = Layout::of(&folded, slot::W).packed(FILTER_CHANNELS_LAST, line);
    (folded.x, folded.w) = (image.strides, filter.strides);
    Some((folded, [image_elements, filter_elements]))
}

/// Folds the filter alone, for the kernel that folds an image as it goes.
pub(super) fn in_place(problem: &ConvProblem, context: Context<'_>) -> Vec<Bid> {
    let Some((folded, [_, elements])) = folded(problem, context) else { return Vec::new() };
    let inner = sliding::with_filter_of(problem, &folded, context);
    if inner.is_empty() {
        return inner;
    }
    wrapped("folding", inner, |product| {
        let mut recipe = Recipe::default();
        let filter = recipe.packed(elements * problem.dtype.size());
        recipe.pack.push(launch(problem, &folded, slot::W, filter, false), 0.0);
        recipe.append(product, &[Binding::plain(slot::W, filter)]);
        recipe
    })
}

pub(super) fn bids(problem: &ConvProblem, context: Context<'_>, inner: Engines) -> Vec<Bid> {
    let Some((folded, [image_elements, filter_elements])) = folded(problem, context) else { return Vec::new() };
    let size = problem.dtype.size();
    wrapped("folded", inner(&folded, context), |product| {
        let mut recipe = Recipe::default();
        let image = recipe.workspace(image_elements * size);
        let filter_bytes = filter_elements * size;
        let filter = if problem.pass == Pass::BackwardFilter {
            recipe.workspace(filter_bytes)
        } else {
            recipe.packed(filter_bytes)
        };
        let image_seconds = FOLDING_FACTOR * context.device.memory_seconds((2 * image_elements * size) as f64);
        let moving = |slot, place, unfolds| launch(problem, &folded, slot, place, unfolds);
        if problem.pass != Pass::BackwardFilter {
            recipe.pack.push(moving(slot::W, filter, false), 0.0);
        }
        if problem.pass != Pass::BackwardData {
            recipe.run.push(moving(slot::X, image, false), image_seconds);
        }
        recipe.append(product, &[Binding::plain(slot::X, image), Binding::plain(slot::W, filter)]);
        match problem.pass {
            Pass::Forward => {}
            Pass::BackwardData => recipe.run.push(moving(slot::X, image, true), image_seconds),
            Pass::BackwardFilter => recipe.run.push(moving(slot::W, filter, true), 0.0),
        }
        recipe
    })
}

/// Folds the operand in `slot` to `place`, or unfolds it from there.
fn launch(problem: &ConvProblem, folded: &ConvProblem, slot: usize, place: Place, unfolds: bool) -> KernelLaunch {
    let (dtype, plain, small) = (problem.dtype, Layout::of(problem, slot), Layout::of(folded, slot));
    let pixels = |layout: &Layout| layout.sizes[0] * layout.sizes[3..].iter().product::<usize>();
    let items = pixels(if unfolds { &plain } else { &small });
    let mut launch =
        KernelLaunch::new("fold_strides", include_str!("../../kernels/portable/fold_strides.cl"), dtype.accumulator())
            .flag("UNFOLDS", unfolds)
            .define("CHANNELS", problem.channels)
            .define("FOLDED_CHANNELS", folded.channels)
            .define("VECTOR", 16 / dtype.size())
            .index("items", items)
            .index("plain_outer", plain.strides.outer)
            .index("plain_channel", plain.strides.channel)
            .cover(items, 256);
    let (is_mirrored, mut start) = (slot == slot::W && problem.flip, 0);
    for (axis, name) in ["d", "h", "w"].into_iter().enumerate() {
        let (size, stride) = (plain.sizes[3 + axis], plain.strides.spatial[axis]);
        start += if is_mirrored { (size - 1) * stride } else { 0 };
        launch = launch
            .define(format!("STRIDE_{}", name.to_uppercase()), problem.geometry.stride[axis])
            .signed(format!("plain_{name}"), if is_mirrored { -(stride as isize) } else { stride as isize })
            .index(format!("pad_{name}"), if slot == slot::X { problem.geometry.pad[axis] } else { 0 })
            .divisor(format!("size_{name}"), size)
            .divisor(format!("folded_{name}"), small.sizes[3 + axis]);
    }
    let launch = launch.index("plain_start", start);
    match unfolds {
        true => launch.input("folded", dtype, place).blended("plain", dtype, slot),
        false => launch.input("plain", dtype, slot).output("folded", dtype, place),
    }
}

//! Copying operands into scratch memory, in the layout that a kernel is quickest with.

use crate::DType;
use crate::gpu::engines::copying::{Staging, copy};
use crate::gpu::engines::product::output::{flat_stride, prefixed};
use crate::gpu::engines::shortlist::{declined, wrapped};
use crate::gpu::engines::{Bid, Context};
use crate::gpu::launch::Place;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};
use crate::op::map;

pub(super) type Engines = fn(&ConvProblem, Context<'_>) -> Vec<Bid>;

/// One operand, as `[outer, group, channel, depth, height, width]`.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub sizes: [usize; 6],
    pub strides: ConvStrides,
}

impl Layout {
    pub fn of(problem: &ConvProblem, slot: usize) -> Self {
        let geometry = &problem.geometry;
        let (outer, channels, [d, h, w], strides) = match slot {
            slot::X => (problem.batch, problem.channels, geometry.input, problem.x),
            slot::Y => (problem.batch, problem.filters, geometry.output, problem.y),
            _ => (problem.filters, problem.channels, geometry.window, problem.w),
        };
        Self { sizes: [outer, problem.groups, channels, d, h, w], strides }
    }

    /// The same sizes, with axes in `order` from the outermost, and every line starting on a multiple of `line`.
    pub fn packed(&self, order: [usize; 6], line: usize) -> (Self, usize) {
        let (mut strides, mut elements) = ([0; 6], 1);
        for axis in order.into_iter().rev() {
            strides[axis] = if self.sizes[axis] > 1 { elements } else { 0 };
            elements *= self.sizes[axis];
            // Pixels that come last are one line together.
            if !matches!((order, axis), (PIXELS_LAST, 3..) | (IMAGE_PLANES, 4..)) {
                elements = elements.next_multiple_of(line);
            }
        }
        let [outer, group, channel, d, h, w] = strides;
        (Self { sizes: self.sizes, strides: ConvStrides { outer, group, channel, spatial: [d, h, w] } }, elements)
    }

    /// Has `staging` copy the operand at `from` into `order`, and gives the copy's layout.
    pub fn staged(
        &self,
        from: impl Into<Place>,
        order: [usize; 6],
        dtype: DType,
        staging: &mut Staging,
        context: Context<'_>,
    ) -> Result<Self, String> {
        let (copy, elements) = self.packed(order, 16 / dtype.size());
        staging.add(from, dtype, &self.sizes, [&self.all_strides(), &copy.all_strides()], elements, context)?;
        Ok(copy)
    }

    pub fn all_strides(&self) -> [usize; 6] {
        let ConvStrides { outer, group, channel, spatial: [d, h, w] } = self.strides;
        [outer, group, channel, d, h, w]
    }

    /// Whether `axis` is contiguous and every other stride is a multiple of `line`.
    pub fn has_lines_along(&self, axis: usize, line: usize) -> bool {
        let fits = |(i, stride): (usize, usize)| {
            self.sizes[i] == 1 || if i == axis { stride == 1 } else { stride > 0 && stride % line == 0 }
        };
        self.all_strides().into_iter().enumerate().all(fits)
    }

    fn has_even_pixels(&self, with_outer: bool) -> bool {
        let [outer, _, _, d, h, w] = self.sizes;
        let sizes = [if with_outer { outer } else { 1 }, d, h, w];
        flat_stride(sizes.into_iter().zip(prefixed(self.strides.outer, self.strides.spatial))).is_some()
    }
}

pub(super) const IMAGE_CHANNELS_LAST: [usize; 6] = [0, 3, 4, 5, 1, 2];
pub(super) const FILTER_CHANNELS_LAST: [usize; 6] = [1, 0, 3, 4, 5, 2];
pub(super) const IMAGE_PLANES: [usize; 6] = [0, 1, 2, 3, 4, 5];
const IMAGE_ROWS: [usize; 6] = [0, 3, 4, 1, 2, 5];
const PIXELS_LAST: [usize; 6] = [1, 2, 0, 3, 4, 5];
const FILTERS_LAST: [usize; 6] = [1, 2, 3, 4, 5, 0];
const TAPS_FIRST_FILTERS_LAST: [usize; 6] = [1, 3, 4, 5, 2, 0];

/// Gives tensor cores channels-last images, and a filter whose lines they can take.
pub(super) fn channels_last(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let line = 16 / problem.dtype.size();
    let image = |slot: usize, needs_even_pixels: bool| {
        let layout = Layout::of(problem, slot);
        let suits = layout.has_lines_along(2, line) && (!needs_even_pixels || layout.has_even_pixels(true));
        (!suits).then_some((slot, IMAGE_CHANNELS_LAST))
    };
    let filter = |depth_axis: usize, order: [usize; 6]| {
        let layout = Layout::of(problem, slot::W);
        // Only the 16-bit types can be transposed on the way to the tensor cores.
        let has_lines =
            layout.has_lines_along(depth_axis, line) || (line == 8 && layout.has_lines_along(2 - depth_axis, line));
        (!(has_lines && layout.has_even_pixels(false))).then_some((slot::W, order))
    };
    let moves = match problem.pass {
        Pass::Forward => [image(slot::X, false), filter(2, FILTER_CHANNELS_LAST)],
        Pass::BackwardData => [image(slot::Y, false), filter(0, FILTERS_LAST)],
        Pass::BackwardFilter => [image(slot::X, false), image(slot::Y, true)],
    };
    staged("staged", problem, context, engines, moves.into_iter().flatten().collect())
}

/// Gives the TF32 filter gradient a channels-last source, and a gradient with all its pixels contiguous.
pub(super) fn gradient_in_planes(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let source = (!Layout::of(problem, slot::X).has_lines_along(2, 4)).then_some((slot::X, IMAGE_CHANNELS_LAST));
    staged("turned", problem, context, engines, source.into_iter().chain([(slot::Y, PIXELS_LAST)]).collect())
}

/// Gives a 1x1 layer the images that it reads with all their pixels contiguous, where planes start off 16 bytes.
pub(super) fn pixels_last(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let read: &[usize] = match problem.pass {
        Pass::Forward => &[slot::X],
        Pass::BackwardData => &[slot::Y],
        Pass::BackwardFilter => &[slot::X, slot::Y],
    };
    let is_ragged = |&slot: &usize| {
        let ConvStrides { channel, spatial, .. } = Layout::of(problem, slot).strides;
        channel > spatial[2] && spatial[2] > 0 && !(channel * problem.dtype.size()).is_multiple_of(16)
    };
    let pays = problem.geometry.taps() == 1 && read.iter().any(is_ragged) && !context.device.is_processor();
    staged("flat", problem, context, engines, read.iter().filter(|_| pays).map(|&slot| (slot, PIXELS_LAST)).collect())
}

/// Gives the TF32 filter gradient images whose rows are contiguous, and start on 16 bytes.
pub(super) fn whole_rows(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let unfit = [slot::X, slot::Y].into_iter().filter(|&slot| !Layout::of(problem, slot).has_lines_along(5, 4));
    staged("padded", problem, context, engines, unfit.map(|slot| (slot, IMAGE_ROWS)).collect())
}

/// Gives a pass that reads planes in place a filter that is contiguous along its depth.
pub(super) fn depth_last(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let (source, depth_axis, order) = match problem.pass {
        Pass::Forward => (slot::X, 2, FILTER_CHANNELS_LAST),
        _ => (slot::Y, 0, FILTERS_LAST),
    };
    let line = 16 / problem.dtype.size();
    let suits = Layout::of(problem, slot::W).has_lines_along(depth_axis, line)
        || Layout::of(problem, source).has_lines_along(2, line);
    staged("packed", problem, context, engines, if suits { Vec::new() } else { vec![(slot::W, order)] })
}

/// Has a gradient written channels-last and then copied, where its kernels would scatter their stores: those of a
/// strided data gradient interleave in each line, and those of a filter gradient run along the channels.
pub(super) fn result_channels_last(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let (slot, order) = match problem.pass {
        Pass::BackwardData if problem.geometry.stride[2] > 1 => (slot::X, IMAGE_CHANNELS_LAST),
        Pass::BackwardFilter if problem.geometry.taps() > 1 => (slot::W, FILTER_CHANNELS_LAST),
        _ => return Vec::new(),
    };
    let (given, dtype, mut inner) = (Layout::of(problem, slot), problem.dtype, *problem);
    let is_contiguous = given.sizes[2] == 1 || given.strides.channel == 1;
    if is_contiguous || context.device.is_processor() {
        return Vec::new();
    }
    let (layout, elements) = given.packed(order, 16 / dtype.size());
    *strides_mut(&mut inner, slot) = layout.strides;
    let copying = match copy(dtype, &given.sizes, &layout.all_strides(), &given.all_strides(), context) {
        Ok(copying) => copying,
        Err(reason) => return declined("copied", reason),
    };
    wrapped("copied", engines(&inner, context), |product| {
        let mut recipe = Recipe::default();
        let place = recipe.workspace(elements * dtype.size());
        recipe.append(product, &[Binding::plain(slot, place)]);
        recipe.append(copying.clone(), &[Binding::plain(map::slot::A, place), Binding::operand(map::slot::OUT, slot)]);
        recipe
    })
}

/// Gives the multiply-add and f64 kernels a filter that is contiguous along their columns.
pub(super) fn filters_last(problem: &ConvProblem, context: Context<'_>, engines: Engines) -> Vec<Bid> {
    let (column_axis, order) = match problem.pass {
        _ if context.device.is_processor() => return Vec::new(),
        Pass::Forward => (0, TAPS_FIRST_FILTERS_LAST),
        Pass::BackwardData => (2, FILTER_CHANNELS_LAST),
        Pass::BackwardFilter => return Vec::new(),
    };
    let suits = Layout::of(problem, slot::W).has_lines_along(column_axis, 1);
    staged("packed", problem, context, engines, if suits { Vec::new() } else { vec![(slot::W, order)] })
}

/// The `engines` on copies of the operands in `moves`, each with its axes in the given order.
pub(super) fn staged(
    name: &str,
    problem: &ConvProblem,
    context: Context<'_>,
    engines: Engines,
    moves: Vec<(usize, [usize; 6])>,
) -> Vec<Bid> {
    if moves.is_empty() || !context.aligned {
        return Vec::new();
    }
    let (mut inner, mut staging) = (*problem, Staging::default());
    for (slot, order) in moves {
        match Layout::of(problem, slot).staged(slot, order, problem.dtype, &mut staging, context) {
            Ok(layout) => *strides_mut(&mut inner, slot) = layout.strides,
            Err(reason) => return declined(name, reason),
        }
    }
    staging.before(name, engines(&inner, context))
}

fn strides_mut(problem: &mut ConvProblem, slot: usize) -> &mut ConvStrides {
    match slot {
        slot::X => &mut problem.x,
        slot::Y => &mut problem.y,
        _ => &mut problem.w,
    }
}

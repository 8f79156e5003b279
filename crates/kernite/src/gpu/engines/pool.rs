//! Pooling. The gradient of overlapping maxima takes two launches, so that each window is searched once.

use super::walk::{Cells, Fit, THREADS, channel_lanes, channels_are_inner, image_desc};
use super::{Bid, Context, best, require};
use crate::DType;
use crate::gpu::launch::{KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::map::{self, MapProblem};
use crate::op::nest::Axes;
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::reduce::{self, ReduceProblem};
use crate::op::window::{Geometry, ImageStrides};
use crate::op::{Problem, Reduction};

const ANY: &str = include_str!("../kernels/portable/pool_any.cl");
const STRIP_FORWARD: &str = include_str!("../kernels/portable/pool_strip_forward.cl");
const STRIP_BACKWARD: &str = include_str!("../kernels/portable/pool_strip_backward.cl");

/// The registers that a strip may fill with loads.
const STRIP_REGISTERS: usize = 72;

/// A thread's wait for each tap in the general kernel: the time of one large window, over its taps.
const TAP_SECONDS: f64 = 0.15e-6;

pub(super) fn bids(problem: &PoolProblem, context: Context<'_>) -> Vec<Bid> {
    vec![
        Bid::new("pool", Pooling { problem, context, fit: Fit::Loose }.recipe()),
        Bid::new("pool-strips", Pooling { problem, context, fit: Fit::Tight }.recipe()),
        Bid::new("pool-global", global(problem, context)),
    ]
}

#[derive(Clone, Copy)]
struct Image {
    dtype: DType,
    place: Place,
    strides: ImageStrides,
}

struct Pooling<'a> {
    problem: &'a PoolProblem,
    context: Context<'a>,
    /// A tight fit is the strip kernels.
    fit: Fit,
}

impl Pooling<'_> {
    fn recipe(&self) -> Result<Recipe, String> {
        let PoolProblem { kind, direction, dtype, batch, channels, geometry, .. } = *self.problem;
        let Geometry { window, stride, .. } = geometry;
        if self.fit == Fit::Tight {
            require!(direction != Direction::Select, "does not select");
            require!(window[0] == 1 && stride[0] == 1, "needs a window of one slice");
            require!(window.iter().chain(&stride).all(|&size| size <= 5), "needs windows and strides up to 5");
        }
        let operand = |dtype, slot: usize, strides| Image { dtype, place: slot.into(), strides };
        let guide = |dtype| self.problem.guide.map(|strides| operand(dtype, slot::GUIDE, strides));
        let x = operand(dtype, slot::X, self.problem.x);
        let [large, small] =
            [geometry.input_pixels(), geometry.output_pixels()].map(|pixels| batch * channels * pixels);
        let seconds = |elements: usize| self.fit.seconds(self.context.device, elements * dtype.size());
        let overlaps = (0..3).any(|axis| window[axis] > stride[axis]);
        let launch = match (direction, kind, guide(dtype)) {
            (Direction::Backward, PoolKind::Max { .. }, Some(input)) if overlaps || self.fit == Fit::Loose => {
                let mut recipe = Recipe::default();
                let marks = self.marks(&mut recipe, small)?;
                recipe.run.push(self.gather(input, false, Some(marks)), seconds(large + small / 2));
                recipe.run.push(self.scatter(Some(marks)), seconds(large + small * 3 / 2));
                return Ok(recipe);
            }
            (Direction::Backward, PoolKind::Max { .. }, input) => {
                return Ok(Recipe::single(self.scatter(input), seconds(2 * large + small)));
            }
            (Direction::Backward, ..) => self.scatter(None),
            (Direction::Unpool, ..) => self.scatter(guide(DType::I32)),
            _ => self.gather(x, true, guide(DType::I32)),
        };
        // The general kernel has one load in flight at a time, which tells on large windows.
        let serial = if self.fit == Fit::Loose { small * geometry.taps() / 4 } else { 0 };
        let gathers_by_taps = self.fit == Fit::Loose && direction == Direction::Forward;
        let waits = if gathers_by_taps { geometry.taps() as f64 * TAP_SECONDS } else { 0.0 };
        Ok(Recipe::single(launch, seconds(large + small + serial).max(waits)))
    }

    /// Workspace for the winner of each window, in the order of the pooled tensor.
    fn marks(&self, recipe: &mut Recipe, count: usize) -> Result<Image, String> {
        let PoolProblem { batch, channels, geometry, y, .. } = *self.problem;
        let dtype = match self.fit {
            Fit::Tight => DType::U8,
            Fit::Loose if i32::try_from(geometry.input_pixels()).is_ok() => DType::I32,
            Fit::Loose => DType::I64,
        };
        let [d, h, w] = geometry.output;
        let desc = image_desc(dtype, [batch, channels, d, h, w], y)?;
        let strides = ImageStrides::of(&if channels_are_inner(y) { desc.channels_last() } else { desc.contiguous() });
        Ok(Image { dtype, place: recipe.workspace(count * dtype.size()), strides })
    }

    /// From the large tensor to the small one, to its marks, or to both.
    fn gather(&self, x: Image, writes_values: bool, guide: Option<Image>) -> KernelLaunch {
        let PoolProblem { dtype, direction, geometry, y, .. } = *self.problem;
        let Geometry { window, stride, output, .. } = geometry;
        let loads = |rows: usize| ((rows - 1) * stride[1] + window[1]) * window[2];
        let launch = self.kernel(("pool_forward", STRIP_FORWARD), x.strides, guide, output, 1, loads);
        launch
            .input("x", dtype, x.place)
            .when(writes_values, |launch| launch.blended("y", dtype, slot::Y).image("y", y))
            .flag("SCATTERS", false)
            .flag("SELECTS", direction == Direction::Select)
            .flag("WRITES_VALUES", writes_values)
            .flag("WRITES_MARKS", guide.is_some())
    }

    /// From the small tensor to the large one. A guide of floats is the forward input.
    fn scatter(&self, guide: Option<Image>) -> KernelLaunch {
        let PoolProblem { dtype, geometry, x, y, .. } = *self.problem;
        let Geometry { window, stride, input, pad, .. } = geometry;
        let finds = guide.is_some_and(|guide| guide.dtype.is_float());
        let each = if finds { 1 + geometry.taps() } else { 1 + usize::from(guide.is_some()) };
        let windows = |rows: usize| (rows + window[1] - 1) / stride[1] * window[2].div_ceil(stride[2]);
        let loads = |rows: usize| (windows(rows) * each).max(4 * rows);
        let launch = self.kernel(("pool_backward", STRIP_BACKWARD), x, guide, input, stride[1], loads);
        launch
            .input("y", dtype, slot::Y)
            .image("y", y)
            .blended("x", dtype, slot::X)
            .flag("SCATTERS", true)
            .flag("FINDS", finds)
            .when(self.fit == Fit::Tight, |launch| launch.define("PHASE", pad[1] % stride[1]))
    }

    /// A kernel that writes images of `written` pixels. A strip is a multiple of `unit` rows, and needs `loads`.
    fn kernel(
        &self,
        (name, strip): (&'static str, &'static str),
        x: ImageStrides,
        guide: Option<Image>,
        written: [usize; 3],
        unit: usize,
        loads: impl Fn(usize) -> usize,
    ) -> KernelLaunch {
        let PoolProblem { kind, dtype, batch, channels, geometry, y, .. } = *self.problem;
        let Geometry { input, output, window, stride, pad, .. } = geometry;
        let is_strip = self.fit == Fit::Tight;
        let images: Vec<_> = [x, y].into_iter().chain(guide.map(|guide| guide.strides)).collect();
        let is_large = batch * channels * geometry.input_pixels() >= 1 << 16;
        let mut most = if is_strip || is_large { Fit::Tight.lanes(self.context, dtype) } else { 1 };
        let registers = |lanes: usize, rows: usize| loads(rows) * (lanes * dtype.size()).div_ceil(4);
        while is_strip && most > 1 && registers(most, unit) > STRIP_REGISTERS {
            most /= 2;
        }
        let lanes = channel_lanes(most, channels, &images);
        let cells = |rows: usize| Cells {
            batch,
            vectors: channels / lanes,
            lanes,
            counts: [written[0], written[1].div_ceil(rows), written[2]],
            channels_are_inner: channels_are_inner(x),
        };
        let is_worthwhile = |&rows: &usize| {
            let fills_device = cells(rows).len() >= 1024 * self.context.device.units;
            rows <= written[1].min(8) && registers(lanes, rows) <= STRIP_REGISTERS && fills_device
        };
        let rows =
            if is_strip { [8, 4, 2].map(|n| n * unit).into_iter().find(is_worthwhile).unwrap_or(unit) } else { 1 };

        let mut launch = KernelLaunch::new(name, if is_strip { strip } else { ANY }, dtype.accumulator())
            .header(include_str!("../kernels/pool.h"))
            .flag("IS_MAX", matches!(kind, PoolKind::Max { .. }))
            .flag("KEEPS_NAN", kind != PoolKind::Max { propagate_nan: false })
            .flag("SHORT_MARKS", guide.is_some_and(|guide| !matches!(guide.dtype, DType::I32 | DType::I64)))
            .index("counts_padding", (kind == PoolKind::Average { count_padding: true }).into())
            .image("x", x)
            .per_axis("size", input)
            .per_axis("pooled", output)
            .per_axis("pad", pad)
            .cells(cells(rows), THREADS);
        if let Some(guide) = guide {
            launch = launch.output("guide", guide.dtype, guide.place).image("guide", guide.strides);
        }
        for (axis, name) in ["d", "h", "w"].into_iter().enumerate() {
            let (window_name, stride_name) = (format!("window_{name}"), format!("stride_{name}"));
            launch = if is_strip {
                launch.define(window_name, window[axis]).define(stride_name, stride[axis])
            } else {
                let launch = launch.divisor(format!("by_{stride_name}"), stride[axis]);
                launch.index(window_name, window[axis]).index(stride_name, stride[axis])
            };
        }
        // Sums of a few such settings must fit an index.
        launch.is_wide = window.iter().chain(&stride).any(|&size| size > 1 << 28);
        launch.define("ROWS", rows)
    }
}

/// One window over the whole image is a reduction, and the gradient of its average is a broadcast.
fn global(problem: &PoolProblem, context: Context<'_>) -> Result<Recipe, String> {
    let PoolProblem { kind, direction, dtype, batch, channels, geometry, .. } = *problem;
    let is_whole = geometry.window == geometry.input && geometry.pad == [0; 3] && geometry.output == [1; 3];
    require!(is_whole, "needs one window over the whole image");
    let [d, h, w] = geometry.input;
    let x = image_desc(dtype, [batch, channels, d, h, w], problem.x)?;
    let y = image_desc(dtype, [batch, channels, 1, 1, 1], problem.y)?;
    let reduction = |reduction| {
        let bindings = [Binding::plain(reduce::slot::X, slot::X), Binding::operand(reduce::slot::Y, slot::Y)];
        (Problem::Reduce(ReduceProblem { reduction, axes: Axes::of(2..5), x, y }), bindings)
    };
    let (part, bindings) = match (direction, kind) {
        (Direction::Forward, PoolKind::Average { .. }) => reduction(Reduction::Mean),
        (Direction::Forward, PoolKind::Max { propagate_nan: true }) => reduction(Reduction::Maximum),
        (Direction::Backward, PoolKind::Average { .. }) => {
            let share =
                Binding { alpha: (geometry.taps() as f64).recip().into(), ..Binding::plain(map::slot::A, slot::Y) };
            let spread = MapProblem::copy(&y, &x);
            (Problem::Map(spread), [share, Binding::operand(map::slot::OUT, slot::X)])
        }
        _ => return Err("takes only averages, and maxima going forward that keep NaN".into()),
    };
    let mut recipe = Recipe::default();
    recipe.append(best(&part, context)?, &bindings);
    Ok(recipe)
}

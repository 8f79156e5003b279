//! Resizing, and sampling on a grid.

use kernite::op::{GridPadding, GridSample, Resize, Rounding};

use super::Table;
use super::layout::axes_among;
use crate::array::element_count;
use crate::error::{Result, ensure, error};
use crate::graph::sizes_from;
use crate::step::{Kernel, Role};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[("Resize", resize), ("GridSample", grid_sample)];

/// How one axis changes.
#[derive(Clone, Copy)]
struct Stretch {
    from: usize,
    to: usize,
    scale: f64,
}

impl Stretch {
    /// The factor and the offset that take a result's coordinate to the source's.
    fn coordinates(self, mode: &str) -> Result<(f64, f64)> {
        let (from, to, step) = (self.from as f64, self.to as f64, 1.0 / self.scale);
        Ok(match mode {
            "pytorch_half_pixel" | "align_corners" if self.to <= 1 => (step, 0.0),
            "half_pixel" | "pytorch_half_pixel" => (step, 0.5 * step - 0.5),
            "half_pixel_symmetric" => (step, 0.5 * (from - to * step) + 0.5 * step - 0.5),
            "align_corners" => ((from - 1.0) / (to - 1.0), 0.0),
            "asymmetric" => (step, 0.0),
            "tf_half_pixel_for_nn" => (step, 0.5 * step),
            _ => return Err(error!(Unsupported: "the coordinate_transformation_mode {mode:?} is not supported")),
        })
    }
}

fn stretches(t: &mut Tracer<'_>, call: &Call<'_>, x: &Symbol) -> Result<Vec<Stretch>> {
    let axes = call.ints("axes")?.map_or_else(|| Ok((0..x.rank()).collect()), |axes| axes_among(axes, x.rank()))?;
    let mut all = Vec::from_iter(x.sizes().iter().map(|&size| Stretch { from: size, to: size, scale: 1.0 }));
    let [scales, sizes] = [2, 3].map(|index| call.optional(index).filter(|given| given.len() > 0));
    let given = sizes.or(scales).ok_or_else(|| error!("it has neither scales nor sizes"))?;
    ensure!(given.len() == axes.len(), "the scales or sizes are {given}; expected one for each of {} axes", axes.len());
    let values = t.reals(given)?;
    let scales = match sizes {
        Some(_) => axes.iter().zip(&values).map(|(&axis, size)| size / all[axis].from.max(1) as f64).collect(),
        None => values.clone(),
    };
    ensure!(scales.iter().all(|scale| scale.is_finite() && *scale >= 0.0), "the scales are {scales:?}");
    let common = match call.text("keep_aspect_ratio_policy")?.filter(|_| sizes.is_some()).unwrap_or("stretch") {
        "stretch" => None,
        "not_larger" => scales.iter().copied().reduce(f64::min),
        "not_smaller" => scales.iter().copied().reduce(f64::max),
        other => return Err(error!("keep_aspect_ratio_policy is {other:?}")),
    };
    for (place, axis) in axes.into_iter().enumerate() {
        let (from, scale) = (all[axis].from, common.unwrap_or(scales[place]));
        let to = match (common, sizes) {
            (Some(_), _) => (from as f64 * scale + 0.5) as usize,
            (None, Some(_)) => sizes_from("sizes", &[values[place] as i64])?[0],
            // Scales are f32, and so must the product be, or 0.7 of 10 would be 6.
            (None, None) => (from as f32 * scale as f32) as usize,
        };
        all[axis] = Stretch { from, to, scale };
    }
    Ok(all)
}

fn method(call: &Call<'_>, stretches: &[Stretch]) -> Result<Resize> {
    let method = match call.text("mode")?.unwrap_or("nearest") {
        "nearest" => {
            return Ok(Resize::nearest(match call.text("nearest_mode")?.unwrap_or("round_prefer_floor") {
                "round_prefer_floor" => Rounding::HalfDown,
                "round_prefer_ceil" => Rounding::HalfUp,
                "floor" => Rounding::Down,
                "ceil" => Rounding::Up,
                "by_scale" if stretches.iter().all(|stretch| stretch.scale >= 1.0) => Rounding::Down,
                "by_scale" if stretches.iter().all(|stretch| stretch.scale <= 1.0) => Rounding::Up,
                other => return Err(error!(Unsupported: "nearest_mode is {other:?}")),
            }));
        }
        "linear" | "bilinear" => Resize::linear(),
        "cubic" => Resize::cubic(call.float("cubic_coeff_a")?.unwrap_or(-0.75)),
        other => return Err(error!("the mode is {other:?}; expected nearest, linear or cubic")),
    };
    Ok(method.exclude_outside(call.flag("exclude_outside", false)?).antialias(call.flag("antialias", false)?))
}

fn resize(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    x.check_float()?;
    let (all, mode) = (stretches(t, call, &x)?, call.text("coordinate_transformation_mode")?.unwrap_or("half_pixel"));
    let coordinates: Vec<_> = all.iter().map(|stretch| stretch.coordinates(mode)).collect::<Result<_>>()?;
    let sizes = Vec::from_iter(all.iter().map(|stretch| stretch.to));
    if element_count(&sizes)? == 0 {
        return Ok(vec![t.filled(x.element, 0.0, &sizes)?]);
    }
    // Two axes that stay as they are serve as the batch and the channels, wherever they lie.
    let stays = |&axis: &usize| all[axis].from == all[axis].to && all[axis].scale == 1.0;
    let (kept, moved): (Vec<_>, Vec<_>) = (0..x.rank()).partition(stays);
    if moved.iter().all(|&axis| all[axis].from == 1) {
        return Ok(vec![x.broadcast_to(&sizes)?]);
    }
    // Few channels of an odd count fill no vectors, and are most likely the model's picture, which goes out in planes.
    let is_picture = x.rank() > 2 && !x.sizes()[1].is_multiple_of(8) && element_count(&sizes)? >= 4 * x.len();
    let x = if is_picture { t.contiguous(x)? } else { x };
    let (outer, mut spatial) = (&kept[..kept.len().min(2)], [&kept[kept.len().min(2)..], &moved].concat());
    spatial.sort_unstable();
    ensure!(Unsupported: spatial.len() <= 3, "resizing {x} to {sizes:?} takes more than three spatial axes");
    let y = t.fresh(x.element, x.layout_for(x.dtype(), &sizes)?);
    let as_image = |it: Symbol| it.permuted(&[outer, &spatial].concat())?.raised_to(spatial.len() + 2);
    let resize = method(call, &all)?.coordinates(Vec::from_iter(spatial.iter().map(|&axis| coordinates[axis])));
    let kernel = Kernel::new(Role::Other, move |it| {
        it.plan(resize.forward(&it.inputs[0], &it.outputs[0].sizes()[2..])?.with_output(&it.outputs[0])?)
    });
    t.emit(crate::step::Operation::Kernel(kernel), &[as_image(x)?], &[as_image(y)?]);
    Ok(vec![y])
}

fn grid_sample(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, grid, mode) = (call.input(0)?, call.input(1)?, call.text("mode")?.unwrap_or("linear"));
    x.check_float()?;
    ensure!(Unsupported: x.rank() == 4 && grid.element == x.element, "only 2-D sampling in one type is supported");
    ensure!(Unsupported: matches!(mode, "linear" | "bilinear" | "nearest"), "the mode {mode:?} is not supported");
    let padding = match call.text("padding_mode")?.unwrap_or("zeros") {
        "zeros" => GridPadding::Zeros,
        "border" => GridPadding::Border,
        "reflection" => GridPadding::Reflection,
        other => return Err(error!("padding_mode is {other:?}; expected zeros, border or reflection")),
    };
    let sample = GridSample::new().align_corners(call.flag("align_corners", false)?).padding(padding);
    let sample = sample.nearest(mode == "nearest");
    let (x, grid) = (t.stored_as(x, x.element.stored())?, t.stored_as(grid, x.element.stored())?);
    let desc = x.layout_for(x.dtype(), sample.forward(x.desc(), grid.desc())?.output().sizes())?;
    let kernel = Kernel::new(Role::Other, move |it| {
        it.plan(sample.forward(&it.inputs[0], &it.inputs[1])?.with_output(&it.outputs[0])?)
    });
    Ok(vec![t.launch(kernel, &[x, grid], x.element, desc)])
}

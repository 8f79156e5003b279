//! Operators that read a tensor between its elements.

use super::arguments::{Arguments, Inputs, choice, one, positive};
use super::index::distinct_axes;
use super::layout::{around, filled, select, with_size};
use super::numbers::{Wide, add_scaled, dot};
use super::window::Slide;
use crate::array::{Array, Value, element_count, room_for};
use crate::error::{Result, ensure, error};
use crate::graph::{Node, sizes_from};

/// The most spatial axes that one point is interpolated over.
const MAX_SPATIAL_AXES: usize = 5;

/// Elements, and the weight of each.
type Taps = Vec<(usize, f64)>;

/// The weight of an element at this distance: a tent, or Keys' cubic with the coefficient `a`.
fn kernel(distance: f64, cubic: Option<f64>) -> f64 {
    match (distance.abs(), cubic) {
        (x, None) => (1.0 - x).max(0.0),
        (x @ ..=1.0, Some(a)) => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        (x @ ..2.0, Some(a)) => a * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

/// The positions around a point that have a weight, with the kernel made `stretch` times as wide.
fn neighbours(point: f64, cubic: Option<f64>, stretch: f64) -> impl Iterator<Item = (i64, f64)> {
    let reach = if cubic.is_some() { 2.0 } else { 1.0 } * stretch;
    let positions = (point - reach).ceil() as i64..=(point + reach).floor() as i64;
    positions.map(move |at| (at, kernel((at as f64 - point) / stretch, cubic))).filter(|&(_, weight)| weight != 0.0)
}

/// Extends `taps` by one more axis, of `size` elements.
fn extend(taps: &mut Taps, size: usize, own: impl Iterator<Item = (i64, f64)>) {
    let before = taps.len();
    for (at, weight) in own.filter(|(at, _)| (0..size as i64).contains(at)) {
        (0..before).for_each(|tap| taps.push((taps[tap].0 * size + at as usize, taps[tap].1 * weight)));
    }
    taps.drain(..before);
}

fn weighted(values: &[f64], taps: &Taps) -> f64 {
    taps.iter().map(|&(at, weight)| weight * values[at]).sum()
}

/// The new size and the scale of each of these sizes.
fn resized(node: &Node, inputs: &Inputs, old: &[usize]) -> Result<Vec<(usize, f64)>> {
    let given = |index: usize| Result::<_>::Ok(inputs.optional(index)?.filter(|array| array.len() > 0));
    let (scales, sizes) = match (given(2)?, given(3)?) {
        (Some(scales), None) if scales.len() == old.len() => (scales.reals(), None),
        (None, Some(sizes)) if sizes.len() == old.len() => {
            let sizes = sizes_from("sizes", &sizes.ints()?)?;
            (sizes.iter().zip(old).map(|(&new, &old)| new as f64 / old as f64).collect(), Some(sizes))
        }
        _ => return Err(error!("expected either {0} scales or {0} sizes", old.len())),
    };
    let policy = choice(node, "keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])?;
    let Some(sizes) = sizes else {
        ensure!(scales.iter().all(|&scale| scale > 0.0), "the scales are {scales:?}; expected all above 0");
        return Ok(old.iter().zip(scales).map(|(&old, scale)| ((old as f32 * scale as f32) as usize, scale)).collect());
    };
    if policy == "stretch" {
        return Ok(sizes.into_iter().zip(scales).collect());
    }
    let scale = scales.into_iter().reduce(if policy == "not_larger" { f64::min } else { f64::max }).unwrap_or(1.0);
    Ok(old.iter().map(|&old| ((old as f64 * scale).round() as usize, scale)).collect())
}

pub(super) fn resize(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (mut data, element) = (inputs.array(0)?.clone(), inputs.array(0)?.element_type());
    let rank = data.sizes().len();
    let axes = node.ints("axes")?.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(axes, rank))?;
    let targets = resized(node, inputs, &Vec::from_iter(axes.iter().map(|&axis| data.sizes()[axis])))?;
    let mut sizes = data.sizes().to_vec();
    axes.iter().zip(&targets).for_each(|(&axis, target)| sizes[axis] = target.0);
    if element_count(&sizes)? == 0 {
        return one(f64::write(element, &sizes, &[]));
    }
    ensure!(data.len() > 0, "{data} has no elements to resize to {sizes:?}");
    let mode = choice(node, "mode", &["nearest", "linear", "cubic"])?;
    let rounding =
        choice(node, "nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "by_scale"])?;
    let mapping = choice(node, "coordinate_transformation_mode", &MAPPINGS)?;
    let crops = mapping == "tf_crop_and_resize";
    let region = if crops { inputs.sized(1, &[2 * axes.len()])? } else { None };
    let cubic = (mode == "cubic").then_some(node.float("cubic_coeff_a")?.unwrap_or(-0.75));
    let (smooths, excludes) = (node.flag("antialias", false)?, node.flag("exclude_outside", false)?);
    let outside = node.float("extrapolation_value")?.unwrap_or(0.0);
    for (index, (&axis, (new, scale))) in axes.iter().zip(targets).enumerate() {
        let [_, old, inner] = around(data.sizes(), axis);
        let span = region.as_ref().map_or([0.0, 1.0], |region| [region[index], region[axes.len() + index]]);
        if (new, scale, span) == (old, 1.0, [0.0, 1.0]) {
            continue;
        }
        let (last, sizes) = ((old - 1) as f64, with_size(data.sizes(), axis, new));
        let point = |at: usize| source_point(mapping, at as f64, [old as f64, new as f64], scale, span);
        let nearest = |at: usize| {
            match rounding {
                "by_scale" if scale < 1.0 => point(at).ceil(),
                "floor" | "by_scale" => point(at).floor(),
                "ceil" => point(at).ceil(),
                "round_prefer_ceil" => (point(at) + 0.5).floor(),
                _ => (point(at) - 0.5).ceil(),
            }
            .clamp(0.0, last) as usize
        };
        if mode == "nearest" && !crops {
            let mut places = room_for(&[new])?;
            places.extend((0..new).map(nearest));
            data = select(&data, axis, &places)?;
            continue;
        }
        let (values, mut sums, mut taps) = (data.reals(), filled(&sizes, 0.0)?, Taps::new());
        let stretch = if smooths { scale.recip().max(1.0) } else { 1.0 };
        for at in 0..new {
            let is_outside = crops && !(0.0..=last).contains(&point(at));
            taps.clear();
            if mode == "nearest" {
                taps.push((nearest(at), 1.0));
            } else if !is_outside {
                let own =
                    neighbours(point(at), cubic, stretch).filter(|(at, _)| !excludes || (0..old as i64).contains(at));
                taps.extend(own.map(|(at, weight)| (at.clamp(0, old as i64 - 1) as usize, weight)));
            }
            let total: f64 = taps.iter().map(|tap| tap.1).sum();
            for (values, sums) in values.chunks(old * inner).zip(sums.chunks_mut(new * inner)) {
                let sums = &mut sums[at * inner..][..inner];
                match is_outside {
                    true => sums.fill(outside),
                    false => {
                        taps.iter().for_each(|&(at, weight)| add_scaled(sums, weight / total, &values[at * inner..]))
                    }
                }
            }
        }
        data = Array::from_vec(&sizes, sums)?;
    }
    if data.element_type() != element && !element.is_float() {
        data = Array::from_vec(&sizes, Vec::from_iter(data.reals().into_iter().map(f64::round_ties_even)))?;
    }
    one(data.converted(element))
}

const MAPPINGS: [&str; 7] = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

/// Where a position of the result lies in the source.
fn source_point(mapping: &str, at: f64, [old, new]: [f64; 2], scale: f64, [start, end]: [f64; 2]) -> f64 {
    let point = match mapping {
        "align_corners" | "pytorch_half_pixel" if new == 1.0 => 0.0,
        "tf_crop_and_resize" if new == 1.0 => (start + end) / 2.0 * (old - 1.0),
        "tf_crop_and_resize" | "align_corners" => start * (old - 1.0) + at * (end - start) * (old - 1.0) / (new - 1.0),
        "half_pixel_symmetric" => (old - new / scale) / 2.0 + (at + 0.5) / scale - 0.5,
        "asymmetric" => at / scale,
        "tf_half_pixel_for_nn" => (at + 0.5) / scale,
        _ => (at + 0.5) / scale - 0.5,
    };
    // A point that is on an element or between two must not fall to one side through a scale's rounding.
    let snapped = (2.0 * point).round() / 2.0;
    if (point - snapped).abs() < 1e-9 { snapped } else { point }
}

/// The batch, the channels and the spatial sizes of an image.
fn image_sizes(data: &Array) -> Result<(usize, usize, &[usize])> {
    match data.sizes() {
        [batch, channels, spatial @ ..] if (1..=MAX_SPATIAL_AXES).contains(&spatial.len()) && !spatial.contains(&0) => {
            Ok((*batch, *channels, spatial))
        }
        _ => Err(error!("the input is {data}; expected an image with 1 to {MAX_SPATIAL_AXES} spatial axes")),
    }
}

pub(super) fn grid_sample(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, grid) = (inputs.array(0)?, inputs.floats(1)?);
    let (batch, channels, spatial) = image_sizes(data)?;
    let (rank, plane) = (spatial.len(), spatial.iter().product::<usize>());
    let fits = grid.sizes().len() == rank + 2 && [grid.sizes()[0], grid.sizes()[rank + 1]] == [batch, rank];
    ensure!(fits, "the grid {grid} does not fit the input {data}");
    let mode = choice(node, "mode", &["linear", "nearest", "cubic"])?;
    let padding = choice(node, "padding_mode", &["zeros", "border", "reflection"])?;
    let margin = if node.flag("align_corners", false)? { 0.0 } else { 0.5 };
    let sizes = [&[batch, channels], &grid.sizes()[1..=rank]].concat();
    let (points, values, mut sums) = (sizes[2..].iter().product::<usize>(), data.reals(), filled(&sizes, 0.0)?);
    let mut taps = Taps::new();
    for (at, coordinates) in grid.reals().chunks(rank).enumerate() {
        taps.splice(.., [(0, 1.0)]);
        for (&size, coordinate) in spatial.iter().zip(coordinates.iter().rev()) {
            let (last, span) = ((size - 1) as f64, (size - 1) as f64 + 2.0 * margin);
            let padded = |point: f64| match padding {
                "zeros" => point.clamp(-4.0, last + 4.0),
                "reflection" if span > 0.0 => {
                    (span - ((point + margin).rem_euclid(2.0 * span) - span).abs() - margin).clamp(0.0, last)
                }
                _ => point.clamp(0.0, last),
            };
            let point = ((coordinate + 1.0) / 2.0 * span - margin).clamp(-1e12, 1e12);
            match mode {
                "nearest" => extend(&mut taps, size, [(padded(point).round_ties_even() as i64, 1.0)].into_iter()),
                "linear" => extend(&mut taps, size, neighbours(padded(point), None, 1.0)),
                _ => {
                    let own = neighbours(point, Some(-0.75), 1.0);
                    extend(&mut taps, size, own.map(|(at, weight)| (padded(at as f64) as i64, weight)));
                }
            }
        }
        for image in at / points * channels..(at / points + 1) * channels {
            sums[image * points + at % points] = weighted(&values[image * plane..], &taps);
        }
    }
    one(f64::write(data.element_type(), &sizes, &sums))
}

pub(super) fn affine_grid(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (theta, size) = (inputs.floats(0)?, sizes_from("the size", &inputs.required(1, Arguments::ints)?)?);
    let rank = size.len().saturating_sub(2);
    ensure!(rank > 0 && theta.sizes() == [size[0], rank, rank + 1], "theta {theta} does not fit the size {size:?}");
    let (sizes, is_aligned) = ([&size[..1], &size[2..], &[rank]].concat(), node.flag("align_corners", false)?);
    let (matrices, mut grid, mut point) = (theta.reals(), filled(&sizes, 0.0)?, vec![1.0; rank + 1]);
    for (mut at, results) in grid.chunks_mut(rank).enumerate() {
        for (coordinate, &size) in point.iter_mut().zip(size[2..].iter().rev()) {
            let (index, length) = ((at % size) as f64, size as f64);
            *coordinate =
                if is_aligned { 2.0 * index / (length - 1.0).max(1.0) } else { (2.0 * index + 1.0) / length } - 1.0;
            at /= size;
        }
        let rows = matrices[at * rank * (rank + 1)..].chunks(rank + 1);
        results.iter_mut().zip(rows).for_each(|(result, row)| *result = dot(row, &point));
    }
    one(f64::write(theta.element_type(), &sizes, &grid))
}

pub(super) fn deform_conv(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, weights) = (inputs.floats(0)?, inputs.floats(1)?);
    let ((batch, channels, spatial), (filters, depth, kernel)) = (image_sizes(data)?, image_sizes(weights)?);
    let count = |name: &str| positive(name, node.int(name)?.unwrap_or(1));
    let (groups, offset_groups) = (count("group")?, count("offset_group")?);
    let fits =
        channels > 0 && depth.checked_mul(groups) == Some(channels) && filters % groups + channels % offset_groups == 0;
    ensure!(fits, "{data} and the weights {weights} do not fit {groups} groups and {offset_groups} of offsets");
    let slides = Slide::all(node, &Vec::from_iter(kernel.iter().map(|&size| size as i64)), spatial)?;
    let outputs = Vec::from_iter(slides.iter().map(|slide| slide.output));
    let (rank, plane, points, area) =
        (spatial.len(), element_count(spatial)?, element_count(&outputs)?, element_count(kernel)?);
    let maps = |count: usize| [&[batch, count], &*outputs].concat();
    let shifts = inputs
        .sized(2, &maps((offset_groups * area).saturating_mul(rank)))?
        .ok_or_else(|| error!("the offsets are missing"))?;
    let (bias, mask) = (inputs.sized(3, &[filters])?, inputs.sized(4, &maps(offset_groups * area))?);
    let (values, weights, mut sums) = (data.reals(), weights.reals(), filled(&maps(filters), 0.0)?);
    let (mut column, mut taps, shared) = (filled(&[channels, area], 0.0)?, Taps::new(), channels / offset_groups);
    for (sample, point) in (0..batch * points).map(|at| (at / points, at % points)) {
        for (group, tap) in (0..offset_groups * area).map(|at| (at / area, at % area)) {
            let map = (sample * offset_groups + group) * area + tap;
            taps.splice(.., [(0, mask.as_ref().map_or(1.0, |mask| mask[map * points + point]))]);
            let (mut windows_after, mut taps_after) = (points, area);
            for (axis, slide) in slides.iter().enumerate() {
                (windows_after, taps_after) = (windows_after / slide.output, taps_after / kernel[axis]);
                let usual =
                    slide.position(point / windows_after % slide.output, (tap / taps_after % kernel[axis]) as i64);
                let shifted = (usual as f64 + shifts[(map * rank + axis) * points + point]).clamp(-2.0, 1e12);
                extend(&mut taps, spatial[axis], neighbours(shifted, None, 1.0));
            }
            for channel in group * shared..(group + 1) * shared {
                column[channel * area + tap] = weighted(&values[(sample * channels + channel) * plane..], &taps);
            }
        }
        for (filter, weights) in weights.chunks(depth * area).enumerate() {
            let sum = dot(weights, &column[filter / (filters / groups) * depth * area..][..depth * area]);
            sums[(sample * filters + filter) * points + point] = sum + bias.as_ref().map_or(0.0, |bias| bias[filter]);
        }
    }
    one(f64::write(data.element_type(), &maps(filters), &sums))
}

//! Operators that move elements, or only see them another way.

use super::Table;
use crate::array::{Array, element_count};
use crate::error::{Result, ensure, error};
use crate::graph::{Node, axis_among, broadcast, sizes_from};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[
    ("Identity", |_, call| Ok(vec![call.input(0)?])),
    ("Shape", shape),
    ("Size", |t, call| Ok(vec![t.known(Array::scalar(call.input(0)?.len() as i64))?])),
    ("ConstantOfShape", constant_of_shape),
    ("Reshape", reshape),
    ("Flatten", flatten),
    ("Squeeze", squeeze),
    ("Unsqueeze", unsqueeze),
    ("Transpose", transpose),
    ("Expand", expand),
    ("Tile", tile),
    ("Slice", slice),
    ("Split", split),
    ("Concat", concat),
    ("Gather", gather),
    ("DepthToSpace", depth_to_space),
    ("SpaceToDepth", space_to_depth),
    ("kernite.Raise", |_, call| {
        Ok(vec![call.input(0)?.raised_to(call.required("rank", Node::int)?.clamp(0, 64) as usize)?])
    }),
];

/// The distinct axes that `given` names among `rank`.
pub(super) fn axes_among(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<_> = given.iter().map(|&axis| axis_among(axis, rank)).collect::<Result<_>>()?;
    let is_distinct = axes.len() <= rank && (0..axes.len()).all(|place| !axes[..place].contains(&axes[place]));
    ensure!(is_distinct, "the axes {given:?} name one twice");
    Ok(axes)
}

/// The axes that an input lists, if it is there.
pub(super) fn listed_axes(t: &mut Tracer<'_>, given: Option<Symbol>, rank: usize) -> Result<Option<Vec<usize>>> {
    given.map(|given| axes_among(&t.ints(given)?, rank)).transpose()
}

fn shape(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let rank = x.rank() as i64;
    let place = |given: i64| (if given < 0 { given + rank } else { given }).clamp(0, rank) as usize;
    let (start, end) = (place(call.int("start")?.unwrap_or(0)), place(call.int("end")?.unwrap_or(rank)));
    Ok(vec![t.known(Array::list(x.sizes()[start..end.max(start)].iter().map(|&size| size as i64)))?])
}

fn constant_of_shape(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let sizes = sizes_from("the shape", &t.ints(call.input(0)?)?)?;
    let value = call.array("value")?.map_or(Ok(Array::scalar(0.0f32)), |value| value.reshaped(&[]))?;
    Ok(vec![t.known(value)?.broadcast_to(&sizes)?])
}

fn reshape(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, shape) = (call.input(0)?, t.ints(call.input(1)?)?);
    let (allows_zero, misfit) = (call.flag("allowzero", false)?, || error!("cannot reshape {x} to {shape:?}"));
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allows_zero => x.sizes().get(axis).copied(),
        -1 => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let mut sizes: Vec<_> = shape.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(misfit)?;
    match Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] == -1))[..] {
        [] => {}
        // Of an empty tensor, the free axis has what the axes that are not empty leave.
        [free] if x.len() == 0 && sizes.contains(&0) => {
            let filled = |sizes: &[usize]| element_count(&Vec::from_iter(sizes.iter().map(|&size| size.max(1))));
            sizes[free] = filled(x.sizes())? / filled(&sizes)?;
        }
        [free] => sizes[free] = x.len().checked_div(element_count(&sizes)?).ok_or_else(misfit)?,
        _ => return Err(misfit()),
    }
    ensure!(element_count(&sizes)? == x.len(), "{}", misfit());
    Ok(vec![t.reshape(x, &sizes)?])
}

fn flatten(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, axis) = (call.input(0)?, call.int("axis")?.unwrap_or(1));
    let (outer, inner) = x.sizes().split_at(axis_among(axis, x.rank() + usize::from(axis >= 0))?);
    Ok(vec![t.reshape(x, &[outer.iter().product(), inner.iter().product()])?])
}

fn squeeze(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let all_ones = || Vec::from_iter((0..x.rank()).filter(|&axis| x.sizes()[axis] == 1));
    let axes = listed_axes(t, call.optional(1), x.rank())?.filter(|axes| !axes.is_empty()).unwrap_or_else(all_ones);
    ensure!(axes.iter().all(|&axis| x.sizes()[axis] == 1), "not all of the axes {axes:?} of {x} have size 1");
    Ok(vec![without_axes(&x, &axes)?])
}

/// `x` without `axes`, which have size 1.
pub(super) fn without_axes(x: &Symbol, axes: &[usize]) -> Result<Symbol> {
    x.viewed(&Vec::from_iter((0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.sizes()[axis])))
}

fn unsqueeze(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, given) = (call.input(0)?, call.input(1)?);
    ensure!(given.len() <= 64, "the axes are {given}, which is past the limit on a tensor's axes");
    let (mut axes, mut sizes) = (axes_among(&t.ints(given)?, x.rank() + given.len())?, x.sizes().to_vec());
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| sizes.insert(axis, 1));
    Ok(vec![x.viewed(&sizes)?])
}

fn transpose(_: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    let order =
        call.ints("perm")?.map_or_else(|| Ok((0..x.rank()).rev().collect()), |perm| axes_among(perm, x.rank()))?;
    Ok(vec![x.permuted(&order)?])
}

fn expand(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, shape) = (call.input(0)?, sizes_from("the shape", &t.ints(call.input(1)?)?)?);
    Ok(vec![x.broadcast_to(&broadcast(x.sizes(), &shape)?)?])
}

fn tile(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (mut x, repeats) = (call.input(0)?, sizes_from("repeats", &t.ints(call.input(1)?)?)?);
    ensure!(repeats.len() == x.rank(), "repeats is {repeats:?}; expected one for each axis of {x}");
    for (axis, repeat) in repeats.into_iter().enumerate().rev().filter(|&(_, repeat)| repeat != 1) {
        let (before, after) = x.sizes().split_at(axis);
        let repeated = x.viewed(&[before, &[1], after].concat())?.broadcast_to(&[before, &[repeat], after].concat())?;
        x = t.reshape(repeated, &[before, &[repeat * after[0]], &after[1..]].concat())?;
    }
    Ok(vec![x])
}

fn slice(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (mut x, starts, ends) = (call.input(0)?, t.ints(call.input(1)?)?, t.ints(call.input(2)?)?);
    let axes = listed_axes(t, call.optional(3), x.rank())?.unwrap_or_else(|| (0..starts.len().min(x.rank())).collect());
    let steps = call.optional(4).map_or_else(|| Ok(vec![1; axes.len()]), |steps| t.ints(steps))?;
    ensure!(
        [starts.len(), ends.len(), steps.len()] == [axes.len(); 3],
        "starts, ends, axes and steps differ in length"
    );
    let mut reversed = Vec::new();
    for (place, axis) in axes.into_iter().enumerate() {
        let (size, step) = (x.sizes()[axis] as i64, steps[place]);
        let [start, end] = [starts[place], ends[place]].map(|given| if given < 0 { given + size } else { given });
        let stride = usize::try_from(step.unsigned_abs()).unwrap_or(usize::MAX);
        ensure!(step != 0, "a step is 0");
        if step > 0 || size == 0 {
            let [start, end] = [start, end].map(|place| place.clamp(0, size) as usize);
            x = x.sliced(axis, start, stride, end.saturating_sub(start).div_ceil(stride))?;
        } else {
            let (start, end) = (start.clamp(0, size - 1), end.clamp(-1, size - 1));
            let len = ((start - end).max(0) as usize).div_ceil(stride);
            x = x.sliced(axis, start as usize - len.saturating_sub(1) * stride, stride, len)?;
            reversed.push(axis);
        }
    }
    let reverse = |x: Symbol, axis: usize| t.pick(x, axis, &Vec::from_iter((0..x.sizes()[axis]).rev()));
    Ok(vec![reversed.into_iter().try_fold(x, reverse)?])
}

fn split(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, count) = (call.input(0)?, call.outputs.len());
    let axis = axis_among(call.int("axis")?.unwrap_or(0), x.rank())?;
    let size = x.sizes()[axis];
    let lens = match call.optional(1).filter(|given| given.len() > 0) {
        Some(given) => sizes_from("split", &t.ints(given)?)?,
        None => {
            (0..count).map(|part| size.div_ceil(count).min(size.saturating_sub(part * size.div_ceil(count)))).collect()
        }
    };
    let total = lens.iter().fold(0, |total: usize, &len| total.saturating_add(len));
    ensure!(total == size && lens.len() == count, "cannot split axis {axis} of {x} into {count} parts of {lens:?}");
    let starts = lens.iter().scan(0, |start, len| Some(std::mem::replace(start, *start + len)));
    starts.zip(&lens).map(|(start, &len)| x.narrowed(axis, start, len)).collect()
}

fn concat(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let parts = call.all()?;
    let rank = parts.iter().map(Symbol::rank).max().unwrap_or(0);
    Ok(vec![t.concat(&parts, axis_among(call.required("axis", Node::int)?, rank)?)?])
}

fn gather(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let x = call.input(0)?;
    Ok(vec![t.gather(x, axis_among(call.int("axis")?.unwrap_or(0), x.rank())?, call.input(1)?)?])
}

/// The sizes of a batch of pictures, the side of a block, and whether channels vary slowest within the depth.
fn blocks(call: &Call<'_>) -> Result<([usize; 4], usize, bool)> {
    let (x, block) = (call.input(0)?, call.required("blocksize", Node::int)?);
    ensure!((1..1 << 16).contains(&block), "blocksize is {block}; expected 1 to 65535");
    let mode = call.text("mode")?.unwrap_or("DCR");
    ensure!(matches!(mode, "DCR" | "CRD"), "the mode is {mode:?}; expected DCR or CRD");
    Ok((x.sizes().try_into().map_err(|_| error!("the input is {x}; expected 4 axes"))?, block as usize, mode == "CRD"))
}

fn depth_to_space(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, ([batch, depth, height, width], block, channels_first)) = (call.input(0)?, blocks(call)?);
    let channels = depth / (block * block);
    let spread = match channels_first {
        true => t.reshape(x, &[batch, channels, block, block, height, width])?.permuted(&[0, 1, 4, 2, 5, 3])?,
        false => t.reshape(x, &[batch, block, block, channels, height, width])?.permuted(&[0, 3, 4, 1, 5, 2])?,
    };
    // A few channels are most likely the model's picture, which goes out in planes.
    let sizes = [batch, channels, height * block, width * block];
    if channels <= 4 {
        return Ok(vec![t.reshape(spread, &sizes)?]);
    }
    let y = t.fresh(x.element, x.layout_for(x.dtype(), &sizes)?);
    t.copy(spread, y.viewed(spread.sizes())?);
    Ok(vec![y])
}

fn space_to_depth(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (x, ([batch, channels, height, width], block, channels_first)) = (call.input(0)?, blocks(call)?);
    let (rows, columns) = (height / block, width / block);
    let order = if channels_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let gathered = t.reshape(x, &[batch, channels, rows, block, columns, block])?.permuted(&order)?;
    let y = t.fresh(x.element, x.layout_for(x.dtype(), &[batch, channels * block * block, rows, columns])?);
    t.copy(gathered, y.viewed(gathered.sizes())?);
    Ok(vec![y])
}

//! Operators that choose, join and reorder elements.

use super::arguments::{Arguments, Inputs, one};
use super::layout::{around, join, offsets, permuted, room_like, select, strides, take, view, with_size};
use crate::array::{Array, Value, element_count, room_for};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, axis_among, place, sizes_from};

pub(super) fn gather(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, indices) = (inputs.array(0)?, inputs.array(1)?);
    let (sizes, axis) = (data.sizes(), axis_among(node.int("axis")?.unwrap_or(0), data.sizes().len())?);
    let places: Vec<_> = indices.ints()?.into_iter().map(|index| place(index, sizes[axis])).collect::<Result<_>>()?;
    one(select(data, axis, &places)?.reshaped(&[&sizes[..axis], indices.sizes(), &sizes[axis + 1..]].concat()))
}

/// The element of `data` that each of `indices` names, when it stands for one axis and its own position for the rest.
pub(super) fn element_starts(node: &Node, data: &Array, indices: &Array) -> Result<Vec<usize>> {
    let (sizes, axis) = (data.sizes(), axis_among(node.int("axis")?.unwrap_or(0), data.sizes().len())?);
    let fits = indices.sizes().len() == sizes.len()
        && (0..sizes.len()).all(|at| at == axis || indices.sizes()[at] <= sizes[at]);
    ensure!(fits, "the indices {indices} do not fit the data {data}");
    let mut steps = strides(sizes);
    let step = std::mem::take(&mut steps[axis]) as usize;
    let mut starts = offsets(indices.sizes(), &steps, 0)?;
    for (start, index) in starts.iter_mut().zip(indices.ints()?) {
        *start += place(index, sizes[axis])? * step;
    }
    Ok(starts)
}

pub(super) fn gather_elements(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, indices) = (inputs.array(0)?, inputs.array(1)?);
    one(take(data, indices.sizes(), &element_starts(node, data, indices)?))
}

/// The start of the block of `data` that each row of `indices` names, and the sizes of all those blocks together.
pub(super) fn block_starts(data: &Array, indices: &Array, batch_axes: i64) -> Result<(Vec<usize>, Vec<usize>)> {
    let misfit = || error!("the indices {indices} do not fit the data {data} with {batch_axes} batch axes");
    let (&depth, rows) = indices.sizes().split_last().ok_or_else(misfit)?;
    let batch = usize::try_from(batch_axes).ok().and_then(|count| rows.get(..count)).ok_or_else(misfit)?;
    let own = data.sizes().strip_prefix(batch).filter(|own| own.len() >= depth).ok_or_else(misfit)?;
    let (steps, values) = (strides(own), indices.ints()?);
    let per_sample: usize = rows[batch.len()..].iter().product();
    let sample_size: usize = own.iter().product();
    let mut starts = room_for(rows)?;
    for row in 0..element_count(rows)? {
        let mut start = if batch.is_empty() { 0 } else { row / per_sample * sample_size };
        for axis in 0..depth {
            start += place(values[row * depth + axis], own[axis])? * steps[axis] as usize;
        }
        starts.push(start);
    }
    Ok((starts, [rows, &own[depth..]].concat()))
}

pub(super) fn gather_nd(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let (starts, sizes) = block_starts(data, inputs.array(1)?, node.int("batch_dims")?.unwrap_or(0))?;
    one(take(data, &sizes, &starts))
}

pub(super) fn slice(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let (starts, ends) = (inputs.required(1, Arguments::ints)?, inputs.required(2, Arguments::ints)?);
    let axes = inputs.ints(3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = inputs.ints(4)?.unwrap_or_else(|| vec![1; starts.len()]);
    let agree = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(agree, "starts, ends, axes and steps have different lengths");
    let (mut sizes, mut strides, mut start) = (data.sizes().to_vec(), strides(data.sizes()), 0);
    for (index, axis) in distinct_axes(&axes, sizes.len())?.into_iter().enumerate() {
        let (size, step) = (sizes[axis] as i64, steps[index]);
        ensure!(step != 0, "a step is 0");
        let counted = |bound: i64| if bound < 0 { bound + size } else { bound };
        let (first, end) = (counted(starts[index]), counted(ends[index]));
        let (first, span) = if step > 0 {
            (first.clamp(0, size), end.clamp(0, size) - first.clamp(0, size))
        } else {
            let first = first.max(0).min(size - 1);
            (first, first - end.max(-1).min(size - 1))
        };
        sizes[axis] = (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        start += first.max(0) as usize * strides[axis] as usize;
        strides[axis] *= if sizes[axis] > 1 { step as isize } else { 1 };
    }
    one(view(data, &sizes, &strides, start))
}

/// Axes among `rank`, none of which may be named twice.
pub(super) fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut found = Vec::new();
    for &axis in axes {
        let axis = axis_among(axis, rank)?;
        ensure!(!found.contains(&axis), "axis {axis} is named twice");
        found.push(axis);
    }
    Ok(found)
}

pub(super) fn concat(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let parts: Vec<_> = (0..inputs.len()).map(|index| inputs.array(index)).collect::<Result<_>>()?;
    one(join(&parts, node.required("axis", Node::int)?))
}

pub(super) fn transpose(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, rank) = (inputs.array(0)?, inputs.array(0)?.sizes().len());
    let order = node.ints("perm")?.map_or_else(|| Ok((0..rank).rev().collect()), |axes| distinct_axes(axes, rank))?;
    ensure!(order.len() == rank, "perm is {order:?}, but the data is {data}");
    one(permuted(data, &order))
}

pub(super) fn compress(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, condition) = (inputs.array(0)?, inputs.required(1, Arguments::ints)?);
    let (data, axis) = match node.int("axis")? {
        Some(axis) => (data.clone(), axis_among(axis, data.sizes().len())?),
        None => (data.reshaped(&[data.len()])?, 0),
    };
    let places = Vec::from_iter((0..condition.len().min(data.sizes()[axis])).filter(|&at| condition[at] != 0));
    one(select(&data, axis, &places))
}

pub(super) fn non_zero(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let found: Vec<_> = match data.element_type().size() {
        1 => data.as_bytes().iter().enumerate().filter(|(_, byte)| **byte != 0).map(|(at, _)| at).collect(),
        _ => data.reals().iter().enumerate().filter(|(_, value)| **value != 0.0).map(|(at, _)| at).collect(),
    };
    let axes = data.sizes().iter().zip(strides(data.sizes()));
    let coordinates = axes.flat_map(|(size, step)| found.iter().map(move |at| (at / step as usize % size) as i64));
    one(Array::collect(ElementType::I64, &[data.sizes().len(), found.len()], coordinates))
}

pub(super) fn reverse_sequence(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, lengths) = (inputs.array(0)?, sizes_from("sequence_lens", &inputs.required(1, Arguments::ints)?)?);
    let axes = (node.int("batch_axis")?.unwrap_or(1), node.int("time_axis")?.unwrap_or(0));
    ensure!(matches!(axes, (0, 1) | (1, 0)), "batch_axis and time_axis are {axes:?}; expected 0 and 1 in any order");
    ensure!(data.sizes().len() >= 2, "the data is {data}; expected two axes or more");
    let (sizes, steps, batch, time) = (data.sizes(), strides(data.sizes()), axes.0 as usize, axes.1 as usize);
    let fits = lengths.len() == sizes[batch] && lengths.iter().all(|&length| length <= sizes[time]);
    ensure!(fits, "the lengths {lengths:?} do not fit the data {data}");
    let mut starts = room_for(&sizes[..2])?;
    for at in 0..data.len().min(sizes[0] * sizes[1]) {
        let position = [at / sizes[1], at % sizes[1]];
        let (sample, step) = (position[batch], position[time]);
        let step = if step < lengths[sample] { lengths[sample] - 1 - step } else { step };
        starts.push(sample * steps[batch] as usize + step * steps[time] as usize);
    }
    one(take(data, sizes, &starts))
}

pub(super) fn trilu(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, diagonal, is_upper) = (inputs.array(0)?, inputs.int(1)?.unwrap_or(0), node.flag("upper", true)?);
    let &[.., rows, columns] = data.sizes() else {
        return Err(error!("the data is {data}; expected two axes or more"));
    };
    let (mut bytes, width) = (data.as_bytes().to_vec(), data.element_type().size());
    for (row, values) in bytes.chunks_mut((columns * width).max(1)).enumerate() {
        let edge = diagonal.saturating_add((row % rows) as i64 + i64::from(!is_upper)).clamp(0, columns as i64);
        let (left, right) = values.split_at_mut(edge as usize * width);
        if is_upper { left } else { right }.fill(0);
    }
    one(Array::new(data.element_type(), data.sizes(), bytes.into()))
}

pub(super) fn center_crop_pad(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let mut data = inputs.array(0)?.clone();
    let (wanted, rank) = (sizes_from("the shape", &inputs.required(1, Arguments::ints)?)?, data.sizes().len());
    let axes = node.ints("axes")?.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(axes, rank))?;
    ensure!(axes.len() == wanted.len(), "the shape {wanted:?} does not fit the axes {axes:?}");
    for (axis, new) in axes.into_iter().zip(wanted) {
        let ([outer, old, inner], sizes) = (around(data.sizes(), axis), with_size(data.sizes(), axis, new));
        let (mut bytes, run) = (room_like(&data, &sizes)?, inner * data.element_type().size());
        bytes.resize(outer * new * run, 0);
        let (from, to, kept) = (old.saturating_sub(new) / 2, new.saturating_sub(old) / 2, old.min(new) * run);
        for row in 0..outer.min(data.len()) {
            bytes[(row * new + to) * run..][..kept]
                .copy_from_slice(&data.as_bytes()[(row * old + from) * run..][..kept]);
        }
        data = Array::new(data.element_type(), &sizes, bytes.into())?;
    }
    one(Ok(data))
}

//! Sequences of tensors, and optionals.

use std::sync::Arc;

use super::arguments::{Arguments, Inputs, one, positive};
use super::layout::{entry, join, stack, strides, view, with_size};
use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, axis_among, place, sizes_from};

/// The most tensors that one is split into.
const MAX_PARTS: usize = 1 << 20;

fn sequence(arrays: Result<Vec<Array>>) -> Result<Vec<Value>> {
    Ok(vec![Value::Sequence(Arc::new(arrays?))])
}

/// Also `Optional`, since an optional that has an element is that element.
pub(super) fn identity(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    Ok(vec![inputs.value(0).cloned().unwrap_or(Value::Nothing)])
}

fn element(inputs: &Inputs) -> Option<&Value> {
    inputs.value(0).filter(|value| !matches!(value, Value::Nothing))
}

pub(super) fn has_element(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    one(Array::scalar(u8::from(element(inputs).is_some())).converted(ElementType::Bool))
}

pub(super) fn get_element(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    Ok(vec![element(inputs).ok_or_else(|| error!("the optional is empty"))?.clone()])
}

pub(super) fn construct(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    sequence((0..inputs.len()).map(|index| inputs.array(index).cloned()).collect())
}

pub(super) fn length(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    one(Ok(Array::scalar(inputs.sequence(0)?.len() as i64)))
}

pub(super) fn at(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let arrays = inputs.sequence(0)?;
    one(Ok(arrays[place(inputs.required(1, Arguments::int)?, arrays.len())?].clone()))
}

pub(super) fn insert(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let mut arrays = inputs.sequence(0)?.to_vec();
    let end = arrays.len();
    let at = inputs.int(2)?.filter(|&index| index != end as i64).map_or(Ok(end), |index| place(index, end))?;
    arrays.insert(at, inputs.array(1)?.clone());
    sequence(Ok(arrays))
}

pub(super) fn erase(_: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let mut arrays = inputs.sequence(0)?.to_vec();
    arrays.remove(place(inputs.int(1)?.unwrap_or(-1), arrays.len())?);
    sequence(Ok(arrays))
}

pub(super) fn concat(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (arrays, axis) = (inputs.sequence(0)?, node.required("axis", Node::int)?);
    one(if node.flag("new_axis", false)? { stack(arrays, axis) } else { join(&Vec::from_iter(arrays.iter()), axis) })
}

pub(super) fn split(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, split) = (inputs.array(0)?, inputs.optional(1)?);
    let axis = axis_among(node.int("axis")?.unwrap_or(0), data.sizes().len())?;
    let (size, steps) = (data.sizes()[axis], strides(data.sizes()));
    let lengths = if let Some(listed) = split.filter(|split| !split.sizes().is_empty()) {
        sizes_from("split", &listed.ints()?)?
    } else {
        let each = positive("split", inputs.int(1)?.unwrap_or(1))?;
        ensure!(size / each <= MAX_PARTS, "{data} would be split past the limit of {MAX_PARTS} parts");
        (0..size).step_by(each).map(|start| each.min(size - start)).collect()
    };
    let total = lengths.iter().fold(0, |total: usize, &length| total.saturating_add(length));
    ensure!(total == size, "the lengths {lengths:?} do not add up to axis {axis} of {data}");
    if split.is_none() && !node.flag("keepdims", true)? {
        return sequence((0..size).map(|place| entry(data, axis, place)).collect());
    }
    let mut end = 0;
    let part = |length: usize| {
        end += length;
        view(data, &with_size(data.sizes(), axis, length), &steps, (end - length) * steps[axis] as usize)
    };
    sequence(lengths.into_iter().map(part).collect())
}

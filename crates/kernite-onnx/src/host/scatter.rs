//! Operators that write updates into a copy of their data.

use super::arguments::{Arguments, Inputs, choice, one};
use super::index::{block_starts, element_starts};
use super::layout::{around, filled, room_like, with_size};
use super::numbers::{Wide, widely};
use super::window::Slide;
use crate::array::{Array, Value, element_count, room_for};
use crate::error::{Result, ensure};
use crate::graph::{Node, axis_among, place, sizes_from};

pub(super) fn elements(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, indices, updates) = (inputs.array(0)?, inputs.array(1)?, inputs.array(2)?);
    ensure!(indices.sizes() == updates.sizes(), "the updates {updates} do not fit the indices {indices}");
    one(scatter(node, data, &element_starts(node, data, indices)?, updates))
}

pub(super) fn nd(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, updates) = (inputs.array(0)?, inputs.array(2)?);
    let (starts, sizes) = block_starts(data, inputs.array(1)?, 0)?;
    ensure!(updates.sizes() == sizes, "the updates are {updates}; expected sizes {sizes:?}");
    one(scatter(node, data, &starts, updates))
}

/// Puts equal runs of `updates` at these elements of `data`, by the node's reduction.
fn scatter(node: &Node, data: &Array, starts: &[usize], updates: &Array) -> Result<Array> {
    ensure!(data.element_type() == updates.element_type(), "the data is {data}, but the updates are {updates}");
    let reduction = choice(node, "reduction", &["none", "add", "mul", "max", "min", "mean"])?;
    if updates.len() == 0 {
        Ok(data.clone())
    } else if reduction == "none" {
        let mut bytes = room_like(data, data.sizes())?;
        bytes.extend_from_slice(data.as_bytes());
        replace(&mut bytes, starts, updates);
        Array::new(data.element_type(), data.sizes(), bytes.into())
    } else {
        widely!(data.element_type(), combine(reduction, data, starts, updates))
    }
}

fn replace(bytes: &mut [u8], starts: &[usize], updates: &Array) {
    let (width, length) = (updates.element_type().size(), (updates.as_bytes().len() / starts.len().max(1)).max(1));
    for (start, run) in starts.iter().zip(updates.as_bytes().chunks_exact(length)) {
        match <[u8; 4]>::try_from(run) {
            Ok(word) => bytes[start * width..][..4].copy_from_slice(&word),
            Err(_) => bytes[start * width..][..length].copy_from_slice(run),
        }
    }
}

fn combine<W: Wide>(reduction: &str, data: &Array, starts: &[usize], updates: &Array) -> Result<Array> {
    let (mut values, updates) = (W::read(data), W::read(updates));
    let length = updates.len() / starts.len();
    let combined = match reduction {
        "mul" => W::times,
        "max" => W::greater,
        "min" => W::lesser,
        _ => W::plus,
    };
    for (&start, run) in starts.iter().zip(updates.chunks(length)) {
        values[start..].iter_mut().zip(run).for_each(|(value, &update)| *value = combined(*value, update));
    }
    if reduction == "mean" {
        let mut counts = filled(&[values.len() / length], 1)?;
        starts.iter().for_each(|start| counts[start / length] += 1);
        values.iter_mut().enumerate().for_each(|(at, value)| *value = value.over(counts[at / length], true));
    }
    W::write(data.element_type(), data.sizes(), &values)
}

/// `TensorScatter`, which adds steps to a cache of keys or values.
pub(super) fn cache(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (past, update) = (inputs.array(0)?, inputs.array(1)?);
    let axis = axis_among(node.int("axis")?.unwrap_or(-2), past.sizes().len())?;
    let is_circular = choice(node, "mode", &["linear", "circular"])? == "circular";
    let ([outer, size, inner], batch) = (around(past.sizes(), axis), past.sizes()[0]);
    let added = update.sizes().get(axis).copied().unwrap_or(0);
    let fits = axis > 0 && added <= size && update.sizes() == with_size(past.sizes(), axis, added);
    ensure!(fits, "the update {update} does not fit the cache {past} on axis {axis}");
    if update.len() == 0 {
        return one(Ok(past.clone()));
    }
    let firsts = sizes_from("write_indices", &inputs.ints(2)?.unwrap_or_else(|| vec![0; batch]))?;
    let fits = firsts.len() == batch && firsts.iter().all(|first| is_circular || first + added <= size);
    ensure!(fits, "{added} steps at {firsts:?} do not fit the cache {past}");
    let mut starts = room_for(&[outer, added])?;
    for row in 0..outer {
        starts.extend((0..added).map(|step| (row * size + (firsts[row / (outer / batch)] + step) % size) * inner));
    }
    one(scatter(node, past, &starts, update))
}

pub(super) fn max_unpool(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, indices) = (inputs.array(0)?, inputs.array(1)?);
    ensure!(data.sizes() == indices.sizes(), "the indices {indices} do not fit the data {data}");
    let kernel = node.required("kernel_shape", Node::ints)?;
    ensure!(data.sizes().len() == 2 + kernel.len(), "kernel_shape is {kernel:?}, but the data is {data}");
    let sizes = if let Some(shape) = inputs.ints(2)? {
        sizes_from("output_shape", &shape)?
    } else {
        let slides = Slide::unplaced(node, kernel)?;
        let spatial = slides.iter().zip(&data.sizes()[2..]).map(|(slide, &size)| slide.input_for(size));
        data.sizes()[..2].iter().copied().chain(spatial).collect()
    };
    let count = element_count(&sizes)?;
    let starts: Vec<_> = indices.ints()?.into_iter().map(|index| place(index, count)).collect::<Result<_>>()?;
    let mut bytes = room_like(data, &sizes)?;
    bytes.resize(count * data.element_type().size(), 0);
    replace(&mut bytes, &starts, data);
    one(Array::new(data.element_type(), &sizes, bytes.into()))
}

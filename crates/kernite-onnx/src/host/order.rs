//! Operators that compare elements with each other.

use super::arguments::{Arguments, Inputs, one};
use super::layout::{around, filled, permuted, select, take, with_size};
use super::numbers::{Wide, sort_keys};
use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::graph::{Node, axis_among};

fn as_indices(sizes: &[usize], places: &[usize]) -> Result<Value> {
    Ok(Array::collect(ElementType::I64, sizes, places.iter().map(|&place| place as i64))?.into())
}

pub(super) fn top_k(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let (data, count) = (inputs.array(0)?, inputs.required(1, Arguments::int)?);
    let axis = axis_among(node.int("axis")?.unwrap_or(-1), data.sizes().len())?;
    let [outer, size, inner] = around(data.sizes(), axis);
    ensure!((0..=size as i64).contains(&count), "k is {count}, but the axis has {size} elements");
    let (count, flipped) = (count as usize, if node.flag("largest", true)? { u64::MAX } else { 0 });
    let (sizes, keys) = (with_size(data.sizes(), axis, count), sort_keys(data));
    let (mut places, mut starts) = (filled(&sizes, 0)?, filled(&sizes, 0)?);
    let mut kept = Vec::new();
    for line in 0..(outer * inner).min(places.len()) {
        let (row, column) = (line / inner, line % inner);
        let first = row * size * inner + column;
        // Once `count` keys are known to lie within a bound, most of the others cost one comparison.
        let mut bound = None;
        kept.clear();
        for (place, key) in keys[first..].iter().step_by(inner).take(size).map(|key| key ^ flipped).enumerate() {
            if bound.is_none_or(|bound| key < bound) {
                kept.push((key, place));
                if kept.len() == 2 * count + 16 {
                    bound = Some(kept.select_nth_unstable(count - 1).1.0);
                    kept.truncate(count);
                }
            }
        }
        kept.sort_unstable();
        for (rank, &(_, place)) in kept[..count].iter().enumerate() {
            let at = (row * count + rank) * inner + column;
            (places[at], starts[at]) = (place, first + place * inner);
        }
    }
    Ok(vec![take(data, &sizes, &starts)?.into(), as_indices(&sizes, &places)?])
}

/// The place of the greatest or least element along the middle of three axes. NaN beats both.
fn extremes(data: &Array, [outer, size, inner]: [usize; 3], is_least: bool, takes_last: bool) -> Result<Vec<usize>> {
    ensure!(size > 0, "the data is {data}, so its axis has no elements to choose from");
    let (mut keys, mut places) = (sort_keys(data), filled(&[outer, inner], 0)?);
    let is_float = data.element_type().is_float();
    keys.iter_mut().filter(|key| is_least && !(is_float && **key == u64::MAX)).for_each(|key| *key = !*key);
    for (keys, places) in keys.chunks_mut((size * inner).max(1)).zip(places.chunks_mut(inner.max(1))) {
        let (best, rest) = keys.split_at_mut(inner);
        for (step, keys) in rest.chunks(inner).enumerate() {
            for ((best, place), &key) in best.iter_mut().zip(&mut *places).zip(keys) {
                if key > *best || (takes_last && key == *best) {
                    (*best, *place) = (key, step + 1);
                }
            }
        }
    }
    Ok(places)
}

pub(super) fn arg_extreme(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let axis = axis_among(node.int("axis")?.unwrap_or(0), data.sizes().len())?;
    let takes_last = node.flag("select_last_index", false)?;
    let places = extremes(data, around(data.sizes(), axis), node.operator == "ArgMin", takes_last)?;
    let mut sizes = with_size(data.sizes(), axis, 1);
    if !node.flag("keepdims", true)? {
        sizes.remove(axis);
    }
    Ok(vec![as_indices(&sizes, &places)?])
}

pub(super) fn hardmax(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    // Before opset 13 the axis stood for all those after it too.
    let (data, is_old) = (inputs.floats(0)?, node.opset < 13);
    let axis = axis_among(node.int("axis")?.unwrap_or(if is_old { 1 } else { -1 }), data.sizes().len())?;
    let [outer, size, inner] = around(data.sizes(), axis);
    let [size, inner] = if is_old { [size * inner, 1] } else { [size, inner] };
    let mut values = filled(data.sizes(), 0.0)?;
    if !values.is_empty() {
        for (line, place) in extremes(data, [outer, size, inner], false, false)?.into_iter().enumerate() {
            values[(line / inner * size + place) * inner + line % inner] = 1.0;
        }
    }
    one(f64::write(data.element_type(), data.sizes(), &values))
}

pub(super) fn unique(node: &Node, inputs: &Inputs) -> Result<Vec<Value>> {
    let data = inputs.array(0)?;
    let (data, axis) = match node.int("axis")? {
        Some(axis) => (data.clone(), axis_among(axis, data.sizes().len())?),
        None => (data.reshaped(&[data.len()])?, 0),
    };
    let [outer, size, inner] = around(data.sizes(), axis);
    let keys = sort_keys(&permuted(&data.reshaped(&[outer, size, inner])?, &[1, 0, 2])?);
    let key = |place: usize| &keys[place * outer * inner..][..outer * inner];
    let mut inverse = filled(&[size], 0)?;
    let mut order = Vec::from_iter(0..size);
    order.sort_by(|&a, &b| key(a).cmp(key(b)));
    let mut groups = Vec::from_iter(order.chunk_by(|&a, &b| key(a) == key(b)));
    if !node.flag("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&place| inverse[place] = index);
    }
    let (firsts, counts): (Vec<_>, Vec<_>) = groups.iter().map(|group| (group[0], group.len())).unzip();
    let list = |places: &[usize]| as_indices(&[places.len()], places);
    Ok(vec![select(&data, axis, &firsts)?.into(), list(&firsts)?, list(&inverse)?, list(&counts)?])
}

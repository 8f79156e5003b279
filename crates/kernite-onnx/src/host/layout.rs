//! Moving elements, whatever their type. A source may lie at any alignment, and only what is taken is touched.

use crate::array::{Array, element_count, room_for};
use crate::error::{Result, ensure, error};
use crate::graph::axis_among;

/// A vector for an array of `sizes`, full of `value`.
pub(super) fn filled<T: Clone>(sizes: &[usize], value: T) -> Result<Vec<T>> {
    let mut values = room_for(sizes)?;
    values.resize(sizes.iter().product(), value);
    Ok(values)
}

/// An empty vector with room for the bytes of an array of `sizes`, of the type of `like`.
pub(super) fn room_like(like: &Array, sizes: &[usize]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(element_count(sizes)?.saturating_mul(like.element_type().size()))
        .map_err(|_| error!(OutOfMemory: "the host has no room for a tensor of sizes {sizes:?}"))?;
    Ok(bytes)
}

/// The elements before, along and after an axis.
pub(super) fn around(sizes: &[usize], axis: usize) -> [usize; 3] {
    [sizes[..axis].iter().product(), sizes[axis], sizes[axis + 1..].iter().product()]
}

pub(super) fn with_size(sizes: &[usize], axis: usize, size: usize) -> Vec<usize> {
    let mut sizes = sizes.to_vec();
    sizes[axis] = size;
    sizes
}

/// The strides of a row-major array.
pub(super) fn strides(sizes: &[usize]) -> Vec<isize> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// The offset of each element of a view, in row-major order.
pub(super) fn offsets(sizes: &[usize], strides: &[isize], start: usize) -> Result<Vec<usize>> {
    let mut all = room_for(sizes)?;
    if sizes.contains(&0) {
        return Ok(all);
    }
    all.push(start);
    for (&size, &stride) in sizes.iter().zip(strides).rev() {
        let inner = all.len();
        for step in 1..size {
            all.extend_from_within(..inner);
            all[step * inner..]
                .iter_mut()
                .for_each(|offset| *offset = offset.wrapping_add_signed(step as isize * stride));
        }
    }
    Ok(all)
}

/// An array of `sizes` made of equal runs of `data`, which start at these elements.
pub(super) fn take(data: &Array, sizes: &[usize], starts: &[usize]) -> Result<Array> {
    fn runs<const N: usize>(bytes: &mut Vec<u8>, source: &[u8], starts: &[usize], width: usize) {
        bytes.resize(starts.len() * N, 0);
        for (run, start) in bytes.as_chunks_mut::<N>().0.iter_mut().zip(starts) {
            run.copy_from_slice(&source[start * width..][..N]);
        }
    }
    let (mut bytes, source, width) = (room_like(data, sizes)?, data.as_bytes(), data.element_type().size());
    match sizes.iter().product::<usize>() / starts.len().max(1) * width {
        0 => {}
        1 => runs::<1>(&mut bytes, source, starts, width),
        4 => runs::<4>(&mut bytes, source, starts, width),
        8 => runs::<8>(&mut bytes, source, starts, width),
        run => starts.iter().for_each(|start| bytes.extend_from_slice(&source[start * width..][..run])),
    }
    Array::new(data.element_type(), sizes, bytes.into())
}

/// A copy of a view of `data`.
pub(super) fn view(data: &Array, sizes: &[usize], steps: &[isize], start: usize) -> Result<Array> {
    if sizes.contains(&0) {
        return take(data, sizes, &[]);
    }
    let dense = strides(sizes);
    let apart = (0..sizes.len()).rposition(|axis| sizes[axis] != 1 && steps[axis] != dense[axis]);
    let outer = apart.map_or(0, |axis| axis + 1);
    take(data, sizes, &offsets(&sizes[..outer], steps, start)?)
}

/// The entries of `data` at these places of an axis.
pub(super) fn select(data: &Array, axis: usize, places: &[usize]) -> Result<Array> {
    let ([outer, size, inner], sizes) = (around(data.sizes(), axis), with_size(data.sizes(), axis, places.len()));
    if element_count(&sizes)? == 0 {
        return take(data, &sizes, &[]);
    }
    let mut starts = room_for(&[outer, places.len()])?;
    (0..outer).for_each(|row| starts.extend(places.iter().map(|place| (row * size + place) * inner)));
    take(data, &sizes, &starts)
}

/// The entry at one place of an axis, without that axis.
pub(crate) fn entry(data: &Array, axis: usize, place: usize) -> Result<Array> {
    select(data, axis, &[place])?.reshaped(&[&data.sizes()[..axis], &data.sizes()[axis + 1..]].concat())
}

pub(super) fn permuted(data: &Array, order: &[usize]) -> Result<Array> {
    let own = strides(data.sizes());
    let (sizes, steps): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (data.sizes()[axis], own[axis])).unzip();
    view(data, &sizes, &steps, 0)
}

/// The arrays side by side along an axis.
pub(super) fn join(parts: &[&Array], axis: i64) -> Result<Array> {
    // Exporters write an empty list for an empty tensor of any shape.
    let first = parts.iter().find(|part| part.len() > 0).or(parts.first());
    let first = *first.ok_or_else(|| error!("there is nothing to join"))?;
    let axis = axis_among(axis, first.sizes().len())?;
    let mut sizes = with_size(first.sizes(), axis, 0);
    for part in parts.iter().filter(|part| part.sizes() != [0]) {
        let fits =
            part.sizes().len() == sizes.len() && (0..sizes.len()).all(|at| at == axis || part.sizes()[at] == sizes[at]);
        ensure!(fits && part.element_type() == first.element_type(), "{first} and {part} do not join on axis {axis}");
        sizes[axis] = sizes[axis].saturating_add(part.sizes()[axis]);
    }
    let mut bytes = room_like(first, &sizes)?;
    let rows = if sizes.contains(&0) { 0 } else { around(&sizes, axis)[0] };
    for row in 0..rows {
        for part in parts {
            let run = part.as_bytes().len() / rows;
            bytes.extend_from_slice(&part.as_bytes()[row * run..][..run]);
        }
    }
    Array::new(first.element_type(), &sizes, bytes.into())
}

/// The arrays side by side along a new axis.
pub(crate) fn stack(parts: &[Array], axis: i64) -> Result<Array> {
    let raised = |part: &Array| {
        let mut sizes = part.sizes().to_vec();
        sizes.insert(axis_among(axis, sizes.len() + 1)?, 1);
        part.reshaped(&sizes)
    };
    join(&Vec::from_iter(&parts.iter().map(raised).collect::<Result<Vec<_>>>()?), axis)
}

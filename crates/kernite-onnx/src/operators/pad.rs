//! Padding, as a join of the tensor with its borders.

use super::Table;
use super::cast::cast;
use super::layout::listed_axes;
use crate::array::element_count;
use crate::error::{Result, ensure, error};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table = &[("Pad", pad)];

fn pad(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let (mut x, pads) = (call.input(0)?, t.ints(call.input(1)?)?);
    let axes = listed_axes(t, call.optional(3), x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    ensure!(pads.len() == 2 * axes.len(), "pads is {pads:?}; expected two for each of {} axes", axes.len());
    let value = match call.optional(2).filter(|value| value.len() > 0) {
        Some(value) => cast(t, value.viewed(&[])?, x.element)?,
        None => t.filled(x.element, 0.0, &[])?,
    };
    let mode = call.text("mode")?.unwrap_or("constant");
    for (place, &axis) in axes.iter().enumerate().rev() {
        let mut amounts = [pads[place], pads[place + axes.len()]];
        // A cut past the data goes on into a constant border on the other side.
        for side in (0..2).filter(|_| mode == "constant") {
            let excess = amounts[side].saturating_add(x.sizes()[axis] as i64).min(0);
            (amounts[side], amounts[1 - side]) = (amounts[side] - excess, amounts[1 - side].saturating_add(excess));
        }
        let [first, last] = amounts.map(|amount| amount.min(0).unsigned_abs() as usize);
        let size = x.sizes()[axis].checked_sub(first.saturating_add(last));
        x = x.narrowed(axis, first, size.ok_or_else(|| error!("pads is {pads:?}, which cuts more than {x} has"))?)?;
        let amounts = amounts.map(|amount| amount.max(0) as usize);
        x = match mode {
            "constant" => with_borders(t, x, axis, amounts, value)?,
            "edge" => with_repeats(t, x, axis, amounts, |place, size| place.clamp(0, size - 1))?,
            "wrap" => with_repeats(t, x, axis, amounts, i64::rem_euclid)?,
            "reflect" => with_repeats(t, x, axis, amounts, |place, size| {
                let folded = place.rem_euclid((2 * size - 2).max(1));
                folded.min(2 * size - 2 - folded)
            })?,
            other => return Err(error!("the mode is {other:?}; expected constant, reflect, edge or wrap")),
        };
    }
    Ok(vec![x])
}

/// `x` with so many entries of `value` before and after `axis`.
pub(super) fn with_borders(
    t: &mut Tracer<'_>,
    x: Symbol,
    axis: usize,
    [before, after]: [usize; 2],
    value: Symbol,
) -> Result<Symbol> {
    if (before, after) == (0, 0) {
        return Ok(x);
    }
    let (mut sizes, size) = (x.sizes().to_vec(), x.sizes()[axis]);
    sizes[axis] = size.saturating_add(before).saturating_add(after);
    let y = t.fresh(x.element, x.layout_for(x.dtype(), &sizes)?);
    t.copy(x, y.narrowed(axis, before, size)?);
    for border in [y.narrowed(axis, 0, before)?, y.narrowed(axis, before + size, after)?] {
        t.copy(value.broadcast_to(border.sizes())?, border);
    }
    Ok(y)
}

/// `x` with borders of its own entries. `source` gives the one for a place outside an axis of some size.
fn with_repeats(
    t: &mut Tracer<'_>,
    x: Symbol,
    axis: usize,
    [before, after]: [usize; 2],
    source: fn(i64, i64) -> i64,
) -> Result<Symbol> {
    if (before, after) == (0, 0) {
        return Ok(x);
    }
    let size = x.sizes()[axis] as i64;
    ensure!(size > 0, "axis {axis} of {x} has nothing to pad with");
    element_count(&[x.len() / size as usize, before.saturating_add(after), 16])?;
    let mut border = |places: std::ops::Range<i64>| {
        t.pick(x, axis, &Vec::from_iter(places.map(|place| source(place, size) as usize)))
    };
    let parts = [border(-(before as i64)..0)?, x, border(size..size + after as i64)?];
    t.concat(&parts, axis)
}

//! Scores with the queries across the lanes.
//!
//! A **panel** is a few vectors of queries, with a row for each key or for each column of `q`. So a softmax never
//! crosses lanes, and keys and values, which the register tiles broadcast, need no transposing.

use std::ops::Range;

use super::run::{Example, Run, common};
use super::tile::{HEIGHT, Rows, breadth};
use crate::Element;
use crate::backend::Arg;
use crate::cpu::ahead::{Ahead, Fetcher};
use crate::cpu::simd::{MAX_LANES, Real, Stored, Vector, vectorized};
use crate::cpu::transfer::{AXES, Strided, read, widen_rows, write};
use crate::op::attention::dropout::Draws;
use crate::op::attention::slot;
use crate::op::nest::Axis;

/// The most queries in a panel.
pub(super) const MAX_PANEL: usize = 4 * MAX_LANES;

/// What a score takes beyond its products, in multiplications.
pub(super) const SCORE_COST: usize = 14;

/// Fills panel `scores` for `queries`, which are `turned` and scaled, and the keys from `first_key`.
///
/// # Safety
/// The queries and keys are the example's, and the panels are as [`Rows::multiply`] needs them.
pub(super) unsafe fn make_scores<V: Vector>(
    (run, example, head): (&Run<'_>, &Example, usize),
    queries: &Range<usize>,
    (first_key, keys): (usize, Rows<V::Real>),
    [turned, scores]: [*mut V::Real; 2],
    fetcher: &mut Fetcher<'_>,
) {
    // SAFETY: the bias has every query and key, and `scores` a row for each key.
    unsafe {
        if let Some(bias) = run.problem.bias {
            let bias = run.strided(slot::BIAS, bias, [example.number, head, queries.start, first_key]);
            turn_in::<V>(&bias, [queries.len(), keys.count], scores);
        }
        keys.multiply::<V, false>([turned, scores], queries.len(), run.problem.bias.is_some(), fetcher);
        hide::<V>(example, queries, &(first_key..first_key + keys.count), scores);
    }
}

/// Spreads the fetching of `ahead` over the tiles that take `queries` past a block of keys.
pub(super) fn fetch_over<'a, V: Vector>(ahead: &'a Ahead, queries: usize, keys: &Rows<V::Real>) -> Fetcher<'a> {
    ahead.over(queries.div_ceil(breadth::<V>()) * keys.count / HEIGHT, 16)
}

fn axes(queries: usize, columns: usize, tensor: &Strided, breadth: usize) -> [Axis<2>; AXES] {
    let mut axes = [Axis { size: 1, strides: [0; 2] }; AXES];
    axes[0] = Axis { size: queries, strides: [1, tensor.pitch] };
    axes[1] = Axis { size: columns, strides: [breadth, tensor.step] };
    axes
}

/// Makes a panel of the rows of some queries.
///
/// # Safety
/// `from` has that many rows and columns, and `panel` a row for each column.
pub(super) unsafe fn turn_in<V: Vector>(from: &Strided, [queries, columns]: [usize; 2], panel: *mut V::Real) {
    // SAFETY: both ways move just that rectangle, and fill the panel's rows up to whole vectors.
    unsafe {
        if from.dtype.accumulator() == V::Real::DTYPE && from.step == 1 && from.pitch > 1 {
            read::<V>(from.dtype, from.start, panel, axes(queries, columns, from, breadth::<V>()), true);
        } else {
            let turned = Strided { pitch: from.step, step: from.pitch, ..*from };
            widen_rows::<V>(&turned, (panel, breadth::<V>()), [columns, queries], true);
        }
    }
}

/// The other way round, times `alpha`.
///
/// # Safety
/// As for [`turn_in`], and no other thread has those rows.
pub(super) unsafe fn turn_out<V: Vector>(
    panel: *const V::Real,
    [queries, columns]: [usize; 2],
    to: &Strided,
    alpha: f64,
) {
    let target = Arg { address: to.start, alpha, beta: 0.0 };
    // SAFETY: the axes describe that rectangle.
    unsafe { write::<V>(panel, to.dtype, target, axes(queries, columns, to, breadth::<V>())) }
}

/// Replaces one vector in each of a panel's first `rows`.
///
/// # Safety
/// `at` is a vector of the panel's first row, and the others are initialised too.
#[inline(always)]
pub(super) unsafe fn update<V: Vector>(at: *mut V::Real, rows: usize, mut change: impl FnMut(V) -> V) {
    for row in 0..rows {
        // SAFETY: it is the same vector of a later row.
        unsafe {
            let at = at.add(row * breadth::<V>());
            change(V::load(at)).store(at);
        }
    }
}

/// Makes a panel of queries, times the scale.
///
/// # Safety
/// As for [`turn_in`].
pub(super) unsafe fn turn_scaled<V: Vector>(
    from: &Strided,
    [queries, width]: [usize; 2],
    scale: f64,
    panel: *mut V::Real,
) {
    // SAFETY: the panel's rows are filled up to whole vectors before they are scaled.
    unsafe {
        turn_in::<V>(from, [queries, width], panel);
        vectorized!(V, {
            for lane in (0..queries).step_by(V::LANES) {
                update::<V>(
                    panel.add(lane),
                    width,
                    #[inline(always)]
                    |value| value * V::of(scale),
                );
            }
        });
    }
}

/// Makes minus infinity of the scores that the mask hides.
///
/// # Safety
/// `scores` is their panel.
unsafe fn hide<V: Vector>(example: &Example, queries: &Range<usize>, keys: &Range<usize>, scores: *mut V::Real) {
    let kept_by_all =
        (queries.end - 1).saturating_add_signed(example.low)..(queries.start + 1).saturating_add_signed(example.high);
    let Range { start, end } = common(&kept_by_all, keys);
    vectorized!(V, {
        for key in (keys.start..start).chain(end.max(keys.start)..keys.end) {
            for lane in (0..queries.len()).step_by(V::LANES) {
                // The lanes whose query lies before `key - distance`.
                let before = |distance: isize| {
                    (1 << (key as isize - distance - (queries.start + lane) as isize).clamp(0, V::LANES as isize)) - 1
                };
                let kept = V::mask(before(example.low - 1) & !before(example.high));
                // SAFETY: it is one of the panel's vectors.
                unsafe {
                    let at = scores.add((key - keys.start) * breadth::<V>() + lane);
                    V::select(kept, V::load(at), V::of(f64::NEG_INFINITY)).store(at);
                }
            }
        }
    });
}

/// Applies dropout to a panel with a row for each of `keys`.
///
/// # Safety
/// The panel is initialised in whole vectors.
pub(super) unsafe fn drop_out<V: Vector>(
    (draws, kept_scale): (Draws, f64),
    [queries, keys]: [&Range<usize>; 2],
    panel: *mut V::Real,
) {
    vectorized!(V, {
        let (len, factor) = (queries.len().next_multiple_of(V::LANES), V::Real::from_f64(kept_scale));
        let rows: [u32; MAX_PANEL] = std::array::from_fn(|lane| draws.row(queries.start + lane));
        for (index, key) in keys.clone().enumerate() {
            // SAFETY: these are the whole vectors of one of its rows.
            let values = unsafe { std::slice::from_raw_parts_mut(panel.add(index * breadth::<V>()), len) };
            let column = draws.column(key);
            for (values, rows) in values.chunks_exact_mut(V::LANES).zip(rows.chunks_exact(V::LANES)) {
                for (value, &row) in values.iter_mut().zip(rows) {
                    *value = if draws.keeps(row, column) { *value * factor } else { V::Real::ZERO };
                }
            }
        }
    });
}

/// What to take from scores whose greatest is given. With nothing kept it is 0, so that no NaN arises.
#[inline(always)]
pub(super) fn shift_for<V: Vector>(greatest: V) -> V {
    V::select(greatest.eq(V::of(f64::NEG_INFINITY)), V::zero(), greatest)
}

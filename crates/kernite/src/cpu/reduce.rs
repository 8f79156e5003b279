//! Reductions along any axes.

use std::ops::Range;

use super::math::{Sum, maximum, minimum};
use super::port::{Port, store_integer, vectors};
use super::simd::{Isa, Mask, Stored, Vector, dispatch, vectorized};
use super::sweep::{COLUMNS, Passes, Sweep, Tile, for_line};
use super::{proposal, split};
use crate::backend::Proposal;
use crate::op::Reduction::{
    self, ArgMaximumMagnitude, ArgMinimum, Maximum, MaximumMagnitude, Mean, Minimum, Norm1, Norm2, Product,
    ProductOfNonZeros,
};
use crate::op::nest::Nest;
use crate::op::reduce::{ReduceProblem, slot};

/// A term of the cost model: what finding one position takes on one core, as the time of an argmax over rows of 8.
const SEARCH_SECONDS: f64 = 4e-8;

pub(super) fn propose(isa: Isa, problem: &ReduceProblem) -> Proposal {
    dispatch!(isa, problem.x.dtype(), V => match problem.reduction.finds_position() {
        true => plan_positions::<V>(*problem),
        false => plan_values::<V>(*problem),
    })
}

/// The cost of whole vectors in order.
pub(super) fn usual_seconds(ReduceProblem { reduction, x, .. }: &ReduceProblem) -> f64 {
    split::seconds(if reduction.finds_position() { x.len() } else { x.len() / 2 })
}

fn plan_values<V: Vector>(problem @ ReduceProblem { reduction, axes, x, y }: ReduceProblem) -> Proposal {
    let sweep = Sweep::new::<V>([&x, &y], axes);
    proposal(usual_seconds(&problem) + sweep.overhead::<V>(&[0]), sweep.workspace::<V, 1>(), move |call| {
        let x = Port::<V>::input(call.args[slot::X], x.dtype(), sweep.steps()[0]);
        let y = Port::output(call.args[slot::Y], y.dtype(), sweep.steps()[1]);
        // SAFETY: the call matches the problem, which the sweep was made from.
        unsafe { sweep.run(call.workspace, &Values { reduction, sweep: &sweep, x, y }) };
    })
}

struct Values<'a, V: Vector> {
    reduction: Reduction,
    sweep: &'a Sweep<2>,
    x: Port<V>,
    y: Port<V>,
}

#[inline(always)]
pub(super) fn term<V: Vector>(reduction: Reduction, x: V) -> V {
    match reduction {
        Norm1 | MaximumMagnitude | ArgMaximumMagnitude => x.abs(),
        Norm2 => x * x,
        ProductOfNonZeros => V::select(x.eq(V::zero()), V::of(1.0), x),
        ArgMinimum => -x,
        _ => x,
    }
}

#[inline(always)]
pub(super) fn combine<V: Vector>(reduction: Reduction, a: V, b: V) -> V {
    match reduction {
        Product | ProductOfNonZeros => a * b,
        Minimum => minimum(a, b),
        Maximum | MaximumMagnitude => maximum(a, b),
        _ => a + b,
    }
}

/// The result, from `count` terms combined.
#[inline(always)]
pub(super) fn finish<V: Vector>(reduction: Reduction, total: V, count: usize) -> V {
    match reduction {
        Mean => total / V::of(count as f64),
        Norm2 => total.sqrt(),
        _ => total,
    }
}

impl<V: Vector> Passes<V, 2, 1> for Values<'_, V> {
    type Scratch = [Sum<V>; COLUMNS];

    fn scratch(&self) -> Self::Scratch {
        vectorized!(V, [Sum::of(V::zero()); COLUMNS])
    }

    unsafe fn fold(&self, tile: &Tile<2>, points: Range<usize>, totals: &mut [[V; 1]], folded: &mut Self::Scratch) {
        let Self { reduction, sweep, x, .. } = *self;
        let neutral = match reduction {
            Product | ProductOfNonZeros => 1.0,
            Minimum => f64::INFINITY,
            Maximum | MaximumMagnitude => f64::NEG_INFINITY,
            _ => 0.0,
        };
        // SAFETY: only the tile's lines are read, which lie within `x`.
        vectorized!(V, unsafe {
            folded[..tile.columns].fill(Sum::of(V::of(neutral)));
            for line in sweep.lines::<V>(tile, points) {
                line.prefetch(&x, 0);
                let mut value = V::of(neutral);
                for_line!(V, [x = 0], line, {
                    let x = x.load();
                    let is_plain_sum = matches!(reduction, Reduction::Sum | Mean);
                    value = if is_plain_sum { value + x } else { combine(reduction, value, term(reduction, x)) };
                });
                let (value, folded) = (line.only(value, V::of(neutral)), &mut folded[line.column]);
                if neutral == 0.0 {
                    folded.add(value)
                } else {
                    folded.rounded = combine(reduction, folded.rounded, value)
                }
            }
            for (total, folded) in totals.iter_mut().zip(folded) {
                *total = [sweep.settle(
                    folded.total(),
                    #[inline(always)]
                    |a, b| combine(reduction, a, b),
                )];
            }
        });
    }

    #[inline(always)]
    fn merge(&self, [total]: &mut [V; 1], [later]: &[V; 1]) {
        *total = combine(self.reduction, *total, *later);
    }

    unsafe fn apply(&self, tile: &Tile<2>, points: Range<usize>, totals: &[[V; 1]], _: &mut Self::Scratch) {
        if points.start > 0 {
            return;
        }
        vectorized!(
            V,
            for (column, &[total]) in totals.iter().enumerate() {
                let (at, count) = self.sweep.column::<V>(tile, column);
                let result = finish(self.reduction, total, self.sweep.len());
                // SAFETY: the column's kept points lie within `y`, and only the task with the tile's first point writes
                // them.
                unsafe { self.y.store(at[1], count, result) };
            }
        );
    }
}

fn plan_positions<V: Vector>(problem @ ReduceProblem { reduction, axes, x, y }: ReduceProblem) -> Proposal {
    let (kept, reduced) = (Nest::new([&x, &y], axes.others()), Nest::row_major([&x], axes));
    let run = reduced.innermost();
    let overhead = split::shared(kept.len() as f64 * SEARCH_SECONDS)
        + split::row_overhead(x.len() / run.size, run.size, V::LANES, &run.strides);
    proposal(usual_seconds(&problem) + overhead, 0, move |call| {
        let port = Port::<V>::input(call.args[slot::X], x.dtype(), reduced.innermost().strides[0]);
        split::for_items(kept.len(), reduced.len(), &|points, _| {
            for [from, to] in points.map(|point| kept.offsets(point)) {
                // SAFETY: the offsets come from the operands' own nests.
                unsafe {
                    let position = position(reduction, &port, from, &reduced);
                    store_integer(call.args[slot::Y].address, y.dtype(), to, position as i64);
                }
            }
        });
    })
}

/// Where the first NaN is, or else the first of the greatest terms.
///
/// # Safety
/// `x` may be read at every offset of `reduced` from `start`, and has the step of its innermost loop.
unsafe fn position<V: Vector>(reduction: Reduction, x: &Port<V>, start: usize, reduced: &Nest<1>) -> usize {
    let ([step], mut best, mut done) = (reduced.innermost().strides, (V::Real::from_f64(f64::NEG_INFINITY), 0), 0);
    vectorized!(V, {
        for ([run], len) in split::runs(reduced, 0..reduced.len()) {
            for (lane, count) in vectors::<V>(len) {
                // SAFETY: these lanes are part of one run of `reduced`.
                let terms = term(reduction, unsafe { x.load(start + run + lane * step, count) });
                if (!terms.le(V::splat(best.0)) & V::first(count)).bits() == 0 {
                    continue;
                }
                for (position, &term) in (done + lane..).zip(&terms.lanes()[..count]) {
                    match term.partial_cmp(&best.0) {
                        None => return position,
                        Some(order) if order.is_gt() => best = (term, position),
                        Some(_) => {}
                    }
                }
            }
            done += len;
        }
        best.1
    })
}

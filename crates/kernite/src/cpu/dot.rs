//! Sums of products along any axes.

use std::ops::Range;

use super::math::Sum;
use super::port::Port;
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::sweep::{COLUMNS, Passes, Sweep, Tile, for_line};
use super::{proposal, split};
use crate::backend::Proposal;
use crate::op::reduce::{DotProblem, ReduceProblem, slot};

pub(super) fn propose(isa: Isa, problem: &DotProblem) -> Proposal {
    dispatch!(isa, problem.factors.dtype(), V => plan::<V>(*problem))
}

fn plan<V: Vector>(DotProblem { sum: ReduceProblem { axes, x, y, .. }, factors }: DotProblem) -> Proposal {
    let sweep = Sweep::new::<V>([&x, &y, &factors], axes);
    proposal(split::seconds(x.len()), sweep.workspace::<V, 1>(), move |call| {
        let input = |slot: usize| Port::<V>::input(call.args[slot], x.dtype(), sweep.steps()[slot]);
        let y = Port::output(call.args[slot::Y], y.dtype(), sweep.steps()[slot::Y]);
        let products = Products { sweep: &sweep, x: input(slot::X), factors: input(slot::FACTORS), y };
        // SAFETY: the call matches the problem, which the sweep was made from.
        unsafe { sweep.run(call.workspace, &products) };
    })
}

/// The sweep has its tensors in the order of their slots.
struct Products<'a, V: Vector> {
    sweep: &'a Sweep<3>,
    x: Port<V>,
    factors: Port<V>,
    y: Port<V>,
}

impl<V: Vector> Passes<V, 3, 1> for Products<'_, V> {
    type Scratch = [Sum<V>; COLUMNS];

    fn scratch(&self) -> Self::Scratch {
        vectorized!(V, [Sum::of(V::zero()); COLUMNS])
    }

    unsafe fn fold(&self, tile: &Tile<3>, points: Range<usize>, totals: &mut [[V; 1]], sums: &mut Self::Scratch) {
        let Self { sweep, x, factors, .. } = *self;
        // SAFETY: only the tile's lines are read, which lie within both inputs.
        vectorized!(V, unsafe {
            sums[..tile.columns].fill(Sum::of(V::zero()));
            for line in sweep.lines::<V>(tile, points) {
                line.prefetch(&x, slot::X);
                line.prefetch(&factors, slot::FACTORS);
                let mut sum = V::zero();
                for_line!(V, [x = slot::X, factors = slot::FACTORS], line, sum = x.load().mul_add(factors.load(), sum));
                sums[line.column].add(line.only(sum, V::zero()));
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total = [sweep.settle(sum.total(), V::add)];
            }
        });
    }

    #[inline(always)]
    fn merge(&self, [total]: &mut [V; 1], [later]: &[V; 1]) {
        *total = *total + *later;
    }

    unsafe fn apply(&self, tile: &Tile<3>, points: Range<usize>, totals: &[[V; 1]], _: &mut Self::Scratch) {
        vectorized!(
            V,
            for (column, &[total]) in totals.iter().enumerate().filter(|_| points.start == 0) {
                let (at, count) = self.sweep.column::<V>(tile, column);
                // SAFETY: the column's kept points lie within `y`, and only the task with the first point writes them.
                unsafe { self.y.store(at[slot::Y], count, total) };
            }
        );
    }
}

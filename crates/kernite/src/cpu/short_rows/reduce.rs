//! Reductions of short rows.

use super::ShortRows;
use crate::backend::Proposal;
use crate::cpu::port::Port;
use crate::cpu::proposal;
use crate::cpu::reduce::{combine, finish, term, usual_seconds};
use crate::cpu::simd::{Isa, Vector, dispatch};
use crate::op::Reduction;
use crate::op::reduce::{ReduceProblem, slot};

const X: usize = 0;
const Y: usize = 1;

pub(in crate::cpu) fn propose(isa: Isa, problem: &ReduceProblem) -> Result<Proposal, String> {
    dispatch!(isa, problem.x.dtype(), V => plan::<V>(*problem))
}

fn plan<V: Vector>(problem @ ReduceProblem { reduction, axes, x, y }: ReduceProblem) -> Result<Proposal, String> {
    let rows = ShortRows::new::<V>([&x, &y], axes)?;
    let (steps, len) = (rows.steps(), rows.len);
    Ok(proposal(usual_seconds(&problem) + rows.overhead::<V>(&[X, Y]), 0, move |call| {
        let x = Port::<V>::input(call.args[slot::X], x.dtype(), steps[X]);
        let y = Port::output(call.args[slot::Y], y.dtype(), steps[Y]);
        rows.for_blocks(
            #[inline(always)]
            // SAFETY: the ports are those of the tensors that the rows were made from.
            |block, [values, results]| unsafe {
                let (values, results) = (block.fetch(X, &x, values), block.part(Y, results));
                for (row, result) in values.chunks_exact(len).zip(&mut *results) {
                    *result = if reduction.finds_position() { position(reduction, row) } else { value(reduction, row) };
                }
                block.flush(Y, &y, results);
            },
        );
    }))
}

#[inline(always)]
fn value<V: Vector>(reduction: Reduction, row: &[V]) -> V {
    let mut total = term(reduction, row[0]);
    for &x in &row[1..] {
        total = combine(reduction, total, term(reduction, x));
    }
    finish(reduction, total, row.len())
}

/// Where the first NaN is, or else the first of the greatest terms.
#[inline(always)]
fn position<V: Vector>(reduction: Reduction, row: &[V]) -> V {
    let (mut best, mut winner, mut position) = (term(reduction, row[0]), V::zero(), V::zero());
    for &x in &row[1..] {
        let new = term(reduction, x);
        let wins = !new.le(best) & !best.is_nan();
        position = position + V::of(1.0);
        (best, winner) = (V::select(wins, new, best), V::select(wins, position, winner));
    }
    winner
}

//! Picking rows by index. Each row is a map.

use super::map::Map;
use super::port::load_integer;
use super::simd::Isa;
use super::{proposal, split};
use crate::TensorDesc;
use crate::backend::{Arg, Proposal};
use crate::op::gather::{GatherProblem, slot};
use crate::op::map::{self, MapProblem};
use crate::slots::Slots;

pub(super) fn propose(isa: Isa, problem: &GatherProblem) -> Proposal {
    let GatherProblem { table, indices, has_start, out } = *problem;
    let row = |desc: &TensorDesc| desc.narrow(0, 0, 1).expect("no operand is empty").0;
    let copy = Map::new(isa, &MapProblem::copy(&row(&table), &row(&out)));
    let clear = Map::new(isa, &MapProblem::zeros(&row(&out)));
    let within = |index: i64, desc: &TensorDesc| usize::try_from(index).ok().filter(|&index| index < desc.sizes()[0]);
    let row_of = |arg: Arg, desc: &TensorDesc, index: usize| Arg {
        address: arg.address.plus(index * desc.strides()[0] * desc.dtype().size()),
        ..arg
    };
    let rows = out.sizes()[0];
    proposal(split::seconds(out.len()), 0, move |call| {
        // SAFETY: the call matches the problem, and only offsets within an operand are read.
        let index = |slot: usize, offset| unsafe { load_integer(call.args[slot].address, indices.dtype(), offset) };
        let start = if has_start { index(slot::START, 0) } else { 0 };
        split::for_items(rows, out.len() / rows, &|rows, _| {
            let mut args = Slots::default();
            for row in rows {
                let position = start.checked_add(row as i64).and_then(|position| within(position, &indices));
                let picked = position.and_then(|at| within(index(slot::INDICES, at * indices.strides()[0]), &table));
                args[map::slot::A] = row_of(call.args[slot::TABLE], &table, picked.unwrap_or(0));
                args[map::slot::OUT] = row_of(call.args[slot::OUT], &out, row);
                let map = if picked.is_some() { &copy } else { &clear };
                // SAFETY: both rows exist, and each row of the output has one task.
                unsafe { map.run(&args, 0..map.items()) };
            }
        });
    })
}

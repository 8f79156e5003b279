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
    let (rows, size) = (out.sizes()[0], out.dtype().size());
    // Starting a map takes as long as moving hundreds of elements.
    let is_lookup = out.len() == rows && table.dtype() == out.dtype();
    proposal(split::seconds(out.len()), 0, move |call| {
        // SAFETY: the call matches the problem, and only offsets within an operand are read.
        let index = |slot: usize, offset| unsafe { load_integer(call.args[slot].address, indices.dtype(), offset) };
        let start = if has_start { index(slot::START, 0) } else { 0 };
        let (from, to) = (call.args[slot::TABLE], call.args[slot::OUT]);
        let moves_bits = is_lookup && [from.alpha, to.alpha, to.beta] == [1.0, 1.0, 0.0];
        split::for_items(rows, out.len() / rows, &|rows, _| {
            let mut args = Slots::default();
            for row in rows {
                let position = start.checked_add(row as i64).and_then(|position| within(position, &indices));
                let picked = position.and_then(|at| within(index(slot::INDICES, at * indices.strides()[0]), &table));
                let (from, to) = (row_of(from, &table, picked.unwrap_or(0)), row_of(to, &out, row));
                if moves_bits && picked.is_some() {
                    // SAFETY: both rows exist and are one element of this size, and each of the output has one task.
                    unsafe { to.address.pointer::<u8>().copy_from(from.address.pointer(), size) };
                    continue;
                }
                (args[map::slot::A], args[map::slot::OUT]) = (from, to);
                let map = if picked.is_some() { &copy } else { &clear };
                // SAFETY: both rows exist, and each row of the output has one task.
                unsafe { map.run(&args, 0..map.items()) };
            }
        });
    })
}

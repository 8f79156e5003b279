//! Layer, RMS, group and instance norm. Each tile is summed and then normalised while it is in the cache.

mod kernels;
mod operands;
mod task;
mod tiling;

use std::array::from_fn;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use kernels::Table;
use operands::Operands;
use task::{Room, Shared, Task};
use tiling::{PARAMETERS, Tiling};

use super::blocks::{Part, Scratch};
use super::pointwise::Schedule;
use super::simd::{Isa, Real, Stored, Vector, dispatch};
use super::threads::{self, parallel_for, share};
use super::transfer::{Blend, Strided, Vectors, narrow_rows, widen_rows};
use super::{proposal, split};
use crate::Element;
use crate::backend::{Address, Arg, Call, Proposal};
use crate::op::nest::{Axis, Nest};
use crate::op::norm::{NormProblem, slot};

/// The parameters whose gradients are added up at a time.
const RUN: usize = 256;

/// The fewest rows that are worth a task with sums of its own for the parameters' gradients.
const LEAST_ROWS: usize = 64;

pub(super) fn propose(isa: Isa, problem: &NormProblem) -> Proposal {
    dispatch!(isa, problem.x.dtype(), V => {
        let (engine, workspace) = Engine::new::<V>(problem);
        // SAFETY: the call matches the problem, and has that workspace.
        proposal(split::seconds(2 * problem.x.len()), workspace, move |call| unsafe { engine.run::<V>(call) })
    })
}

/// Its unsafe methods need a call that is valid for the problem, and the vector type that it was made for.
struct Engine {
    problem: NormProblem,
    tiling: Tiling,
    schedule: Option<Schedule>,
    /// Whether each point has parameters.
    weighs: bool,
    tasks: usize,
    /// The operands' parameters, in the order of the tables.
    parameters: Nest<1>,
    tables: [Part; 2],
    /// Pairs of tables that add up to the gradients of the bias and the scale: one for each example of a group norm,
    /// and for a layer norm one for each task, or each tile that is cut into parts.
    slabs: usize,
    learnt: Part,
    /// The totals of each part of each tile.
    totals: Part<f64>,
    room: Room,
    rooms: Part<u8>,
}

impl Engine {
    fn new<V: Vector>(problem: &NormProblem) -> (Self, usize) {
        let (tiling, threads) = (Tiling::new(problem), threads::count());
        let (weighs, learns) = (problem.has_parameters() && !problem.is_grouped(), problem.learns());
        let axes = match weighs {
            true => Vec::from_iter(tiling.points.axes.iter().map(|axis| (axis.size, axis.strides[PARAMETERS]))),
            false => vec![(if problem.is_grouped() { tiling.cells.size } else { 1 }, 1)],
        };
        let parameters = Nest { axes: axes.into_iter().map(|(size, step)| Axis { size, strides: [step] }).collect() };
        let mut tasks = split::task_count(problem.x.len()).min(tiling.tiles());
        if weighs && learns {
            tasks = tasks.min((problem.x.len() / parameters.len() / LEAST_ROWS / threads).max(1) * threads);
        }
        let (tasks, totals) = match tiling.parts {
            1 => (tasks, 0),
            parts => (tiling.tiles() * parts, tiling.tiles() * parts * 2 * tiling.width.size),
        };
        let slabs = usize::from(learns) * if weighs { tasks / tiling.parts } else { tiling.outer.len() };

        let (mut scratch, room) = (Scratch::default(), Room::new::<V>(&tiling));
        let table_bytes = parameters.len() * size_of::<V::Real>();
        let engine = Self {
            problem: *problem,
            schedule: problem.epilogue.as_ref().map(Schedule::new),
            tables: from_fn(|_| scratch.reserve(table_bytes)),
            learnt: scratch.reserve(slabs.saturating_mul(2 * table_bytes)),
            totals: scratch.reserve(totals * size_of::<f64>()),
            rooms: scratch.reserve(tasks.min(threads).saturating_mul(room.scratch.bytes)),
            tiling,
            weighs,
            tasks,
            parameters,
            slabs,
            room,
        };
        (engine, scratch.bytes)
    }

    unsafe fn run<V: Vector>(&self, call: &Call) {
        let Self { problem, tiling, .. } = self;
        // SAFETY: see `Engine`.
        unsafe {
            let parameters = [self.table::<V>(call, 0), self.table::<V>(call, 1)];
            let operands = Operands::new(problem, tiling, self.schedule.as_ref(), call);
            let shared = Shared { problem, tiling, call, operands, parameters };
            match (tiling.across, self.weighs) {
                (false, false) => self.share_out::<V, false, false>(&shared),
                (false, true) => self.share_out::<V, false, true>(&shared),
                (true, false) => self.share_out::<V, true, false>(&shared),
                (true, true) => self.share_out::<V, true, true>(&shared),
            }
            if problem.learns() {
                split::for_items(self.parameters.len(), self.slabs, &|range, _| self.store_gradients::<V>(call, range));
            }
        }
    }

    /// The table of the scale, for `parameter` 0, or of the bias. It is the operand itself where that will do.
    unsafe fn table<V: Vector>(&self, call: &Call, parameter: usize) -> Address {
        let choices = [(slot::SCALE, self.problem.scale, V::Real::ONE), (slot::BIAS, self.problem.bias, V::Real::ZERO)];
        let ((slot, dtype, neutral), [step]) = (choices[parameter], self.parameters.innermost().strides);
        let (table, address) = (self.tables[parameter].reals::<V::Real>(call.workspace), call.args[slot].address);
        // SAFETY: the table has an entry for each parameter, and each run lies within the operand.
        unsafe {
            match dtype {
                None => from_raw_parts_mut(table, self.parameters.len()).fill(neutral),
                Some(dtype) if dtype == V::Real::DTYPE && self.parameters.axes.len() == 1 => return address,
                Some(dtype) => {
                    split::runs(&self.parameters, 0..self.parameters.len()).fold(table, |to, ([offset], len)| {
                        let from = Strided { dtype, start: address.plus(offset * dtype.size()), pitch: 0, step };
                        widen_rows::<V>(&from, (to, 0), [1, len], false);
                        to.add(len)
                    });
                }
            }
        }
        Address::of(table)
    }

    fn slab<V: Vector>(&self, call: &Call, index: usize) -> Table<V, 2> {
        let learnt = self.learnt.reals::<V::Real>(call.workspace);
        from_fn(|table| learnt.wrapping_add((2 * index + table) * self.parameters.len()))
    }

    unsafe fn share_out<V: Vector, const ACROSS: bool, const WEIGHS: bool>(&self, shared: &Shared<'_>) {
        let (Self { tiling, room, .. }, call, parts) = (self, shared.call, self.tiling.parts);
        let rooms = Address::of(self.rooms.within(call.workspace));
        let slab = |task: usize, tile: usize| {
            let index = if WEIGHS { task / parts } else { tile / tiling.width.count() };
            self.problem.learns().then(|| self.slab::<V>(call, index))
        };
        let width = tiling.width.size;
        let totals = |task: usize, place| self.totals.within(call.workspace).wrapping_add((2 * task + place) * width);
        // SAFETY: each worker has a room of its own, and each task its own points of its tiles, with their entries in
        // the slabs and the totals. Every part is gathered before any is merged.
        unsafe {
            let start =
                |tile, worker| Task::<V, ACROSS, WEIGHS>::new(shared, room, room.scratch.of(worker, rooms), tile);
            let clear = |task: usize, points: Range<usize>| {
                for table in slab(task, 0).filter(|_| WEIGHS).into_iter().flatten() {
                    table.add(points.start).write_bytes(0, points.len());
                }
            };
            if parts == 1 {
                return parallel_for(self.tasks, |index, worker| {
                    clear(index, tiling.part(0));
                    for tile in share(tiling.tiles(), self.tasks, index) {
                        let (mut task, learnt) = (start(tile, worker), slab(index, tile));
                        task.gather(0..tiling.points.len(), learnt);
                        task.apply(0..tiling.points.len(), learnt);
                    }
                    shared.operands.finish();
                });
            }
            parallel_for(self.tasks, |index, worker| {
                let (mut task, points) = (start(index / parts, worker), tiling.part(index % parts));
                clear(index, points.clone());
                task.gather(points, slab(index, index / parts));
                for (place, own) in task.totals.iter().enumerate() {
                    totals(index, place).copy_from_nonoverlapping(own.as_ptr(), own.len());
                }
            });
            parallel_for(self.tasks, |index, worker| {
                let (mut task, first) = (start(index / parts, worker), index - index % parts);
                task.merge(|part| from_fn(|place| from_raw_parts(totals(first + part, place), width)));
                task.apply(tiling.part(index % parts), slab(index, index / parts));
                shared.operands.finish();
            });
        }
    }

    /// Adds up the slabs for `range` of the parameters, in a fixed order.
    unsafe fn store_gradients<V: Vector>(&self, call: &Call, range: Range<usize>) {
        let gradients = [(slot::DBIAS, self.problem.dbias), (slot::DSCALE, self.problem.dscale)];
        let [step] = self.parameters.innermost().strides;
        for (table, (slot, dtype)) in gradients.into_iter().enumerate() {
            let (Some(dtype), Arg { address, alpha, beta }) = (dtype, call.args[slot]) else { continue };
            let mut done = range.start;
            for ([offset], len) in split::runs(&self.parameters, range.clone()) {
                for first in (0..len).step_by(RUN) {
                    let (count, mut totals) = (RUN.min(len - first), [0.0; RUN]);
                    let start = address.plus((offset + first * step) * dtype.size());
                    // SAFETY: the tasks have filled every slab, and this part of the run lies within the operand.
                    unsafe {
                        for slab in 0..self.slabs {
                            let sums = from_raw_parts(self.slab::<V>(call, slab)[table].add(done + first), count);
                            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum.to_f64());
                        }
                        let mut totals = totals.map(V::Real::from_f64);
                        let (from, to) =
                            (Vectors::new::<V>(totals.as_mut_ptr(), 0), Strided { dtype, start, pitch: 0, step });
                        narrow_rows::<V>(&from, &to, [1, count], Blend { alpha, beta }, false);
                    }
                }
                done += len;
            }
        }
    }
}

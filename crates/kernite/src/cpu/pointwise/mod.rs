//! Running a pointwise program over a rectangle of elements, a block at a time, alone or as an epilogue.
//!
//! A block's values stay in the first-level cache, so each pass is a short vector loop and memory is crossed once.

mod blocks;
mod chain;
mod integers;
mod reals;
mod schedule;

pub(super) use chain::Chain;
pub(super) use schedule::Schedule;

use super::simd::Vector;
use super::transfer::{AXES, Blend, Rectangles, SCRATCH, TENSOR};
use crate::DType;
use crate::backend::{Address, Arg, Call};
use crate::op::nest::Axis;
use crate::op::pointwise::MAX_INPUTS;
use crate::slots::Slots;

/// The tensors of a rectangle: the result of the operation that an epilogue follows, the output, and the inputs.
pub(super) const RESULT: usize = SCRATCH;
pub(super) const OUT: usize = TENSOR;
pub(super) const INPUTS: usize = 2;
pub(super) const TENSORS: usize = INPUTS + MAX_INPUTS;

/// A schedule with the operands of one run.
pub(super) struct Evaluator<'a> {
    pub schedule: &'a Schedule,
    pub args: &'a Slots<Arg>,
    /// The type that the output is written in, and its start.
    pub out: (DType, Address),
    /// What makes the program's result of the operation's own and the old output.
    pub blend_before: Blend,
    pub blend_after: Blend,
    /// Whether the output passes the cache.
    pub streams: bool,
}

impl<'a> Evaluator<'a> {
    /// As the epilogue of a product, whose output has this type and slot and is blended first.
    pub fn after(schedule: &'a Schedule, call: &'a Call, (dtype, slot): (DType, usize), blend: Blend) -> Self {
        let out = (dtype, call.args[slot].address);
        Self { schedule, args: &call.args, out, blend_before: blend, blend_after: Blend::NONE, streams: false }
    }
}

/// Stores an epilogue of a block of sums. `start` and `axes` have the offsets and the strides of each of its tensors.
///
/// # Safety
/// The block meets the conditions of [`Blocks::run`](blocks::Blocks::run), with `sums` as the result.
pub(super) unsafe fn write_through<V: Vector>(
    sums: *const V::Real,
    epilogue: &Evaluator<'_>,
    start: [usize; TENSORS],
    axes: [Axis<TENSORS>; AXES],
) {
    // A rectangle has a fixed cost of some dozens of vectors.
    let rectangles = Rectangles::new::<V>(axes, 4);
    // SAFETY: `sums` holds the block, and each rectangle is part of it.
    epilogue.with::<V>(&rectangles.sides, &mut |blocks| unsafe {
        rectangles.for_each::<V>(sums, start, &mut |sums, start, rows, len| blocks.run(sums, start, rows, len));
    });
}

//! Bringing a norm's rectangles into the arithmetic's type, and storing its results.

use std::array::from_fn;

use super::kernels::{self, Target, Upcoming};
use super::tiling::{N, OTHER, OUT, Rectangle, SUM, Tiling, X};
use crate::Element;
use crate::backend::{Arg, Call};
use crate::cpu::pointwise::{self, Evaluator, Schedule};
use crate::cpu::port::STREAMED_BYTES;
use crate::cpu::simd::{Vector, order_streams};
use crate::cpu::transfer::{self, AXES, Blend, SCRATCH, Vectors};
use crate::op::nest::Axis;
use crate::op::norm::{NormProblem, slot};

/// The large tensors of one run.
///
/// Its unsafe methods need the call to be valid for the problem, a rectangle of the tiling that is this thread's alone,
/// and buffers that each hold a rectangle.
pub(super) struct Operands<'a> {
    problem: &'a NormProblem,
    tiling: &'a Tiling,
    call: &'a Call,
    epilogue: Option<Evaluator<'a>>,
    sides: [[usize; N]; 2],
    to_upcoming: [usize; N],
    /// Whether results would not stay in the cache anyway.
    streams: bool,
}

impl<'a> Operands<'a> {
    pub fn new(problem: &'a NormProblem, tiling: &'a Tiling, schedule: Option<&'a Schedule>, call: &'a Call) -> Self {
        let (dtype, Arg { address, alpha, beta }) = (problem.x.dtype(), call.args[slot::OUT]);
        let is_read = |output: usize| {
            let inputs = problem.epilogue.iter().flat_map(|program| program.inputs()).map(|input| input.slot);
            let mut slots = inputs.chain([slot::X, slot::RESIDUAL, slot::DY]);
            slots.any(|slot| call.args[slot].address == call.args[output].address)
        };
        let is_in_place = is_read(slot::OUT) || problem.sum.is_some() && is_read(slot::SUM);
        let streams = problem.x.len() * dtype.size() >= STREAMED_BYTES && !is_in_place;
        let epilogue = schedule.map(|schedule| Evaluator {
            schedule,
            args: &call.args,
            out: (dtype, address),
            blend_before: Blend::NONE,
            blend_after: Blend { alpha, beta },
            streams,
        });
        Self { problem, tiling, call, epilogue, sides: tiling.sides(), to_upcoming: tiling.to_upcoming(), streams }
    }

    fn slot(&self, tensor: usize) -> usize {
        match tensor {
            OUT => slot::OUT,
            SUM => slot::SUM,
            OTHER if self.problem.dy.is_some() => slot::DY,
            OTHER if self.problem.residual.is_some() => slot::RESIDUAL,
            _ => slot::X,
        }
    }

    /// The operand from the corner of the rectangle.
    fn corner(&self, tensor: usize, rectangle: &Rectangle) -> Arg {
        let arg = self.call.args[self.slot(tensor)];
        Arg { address: arg.address.plus(rectangle.start[tensor] * self.problem.x.dtype().size()), ..arg }
    }

    /// The rectangle where it lies, if the loops can use it there.
    fn direct<V: Vector>(&self, tensor: usize, rectangle: &Rectangle) -> Option<Vectors<V::Real>> {
        let (Arg { address, alpha, beta }, [pitches, steps]) = (self.corner(tensor, rectangle), &self.sides);
        let is_direct = self.problem.x.dtype() == V::Real::DTYPE && steps[tensor] == 1 && (alpha, beta) == (1.0, 0.0);
        is_direct.then(|| Vectors::new::<V>(address.pointer(), pitches[tensor]))
    }

    fn direct_target<V: Vector>(&self, tensor: usize, rectangle: &Rectangle) -> Option<Target<V::Real>> {
        let rows = self.direct::<V>(tensor, rectangle)?;
        // Streaming a part of a cache line is slow.
        let (bytes, len) = (size_of::<V::Real>(), self.tiling.shape(rectangle)[1]);
        let has_whole_lines = [rows.start.addr(), rows.pitch * bytes, len * bytes].iter().all(|bytes| bytes % 64 == 0);
        Some(Target { rows, streams: self.streams && has_whole_lines })
    }

    fn buffered<V: Vector>(&self, buffer: *mut V::Real, rectangle: &Rectangle) -> Vectors<V::Real> {
        Vectors::new::<V>(buffer, self.tiling.shape(rectangle)[1].next_multiple_of(V::LANES))
    }

    /// The axes of a rectangle in a buffer with this `pitch`, and in the `tensor` of each later place.
    fn axes<const K: usize>(
        &self,
        rectangle: &Rectangle,
        pitch: usize,
        tensor: impl Fn(usize) -> usize,
    ) -> [Axis<K>; AXES] {
        let (mut axes, shape) = ([Axis { size: 1, strides: [0; K] }; AXES], self.tiling.shape(rectangle));
        for (side, in_buffer) in [pitch, 1].into_iter().enumerate() {
            let strides = from_fn(|place| if place == SCRATCH { in_buffer } else { self.sides[side][tensor(place)] });
            axes[side] = Axis { size: shape[side], strides };
        }
        axes
    }

    unsafe fn fetch<V: Vector>(&self, tensor: usize, rectangle: &Rectangle, buffer: *mut V::Real) -> Vectors<V::Real> {
        self.direct::<V>(tensor, rectangle).unwrap_or_else(|| {
            let (from, to) = (self.corner(tensor, rectangle).address, self.buffered::<V>(buffer, rectangle));
            let axes = self.axes(rectangle, to.pitch, |_| tensor);
            // SAFETY: the operand and the buffer both hold the rectangle.
            unsafe { transfer::read::<V>(self.problem.x.dtype(), from, buffer, axes, false) };
            to
        })
    }

    unsafe fn put<V: Vector>(&self, tensor: usize, rectangle: &Rectangle, from: Vectors<V::Real>) {
        let axes = self.axes(rectangle, from.pitch, |_| tensor);
        // SAFETY: the operand and the buffer both hold the rectangle.
        unsafe { transfer::write::<V>(from.start, self.problem.x.dtype(), self.corner(tensor, rectangle), axes) };
    }

    /// What is normalised, and going backward `dy`. The sum is written when this `is_last` to read the rectangle.
    pub unsafe fn read<V: Vector>(
        &self,
        rectangle: &Rectangle,
        buffers: [*mut V::Real; 2],
        is_last: bool,
    ) -> [Vectors<V::Real>; 2] {
        // SAFETY: see `Operands`. Each tensor is used only if the problem has it.
        unsafe {
            let x = self.fetch::<V>(X, rectangle, buffers[0]);
            if self.problem.dy.is_none() && self.problem.residual.is_none() {
                return [x, x];
            }
            let other = self.fetch::<V>(OTHER, rectangle, buffers[1]);
            if self.problem.dy.is_some() {
                return [x, other];
            }
            let (sum, writes) = (self.buffered::<V>(buffers[0], rectangle), is_last && self.problem.sum.is_some());
            let copy = writes.then(|| self.direct_target::<V>(SUM, rectangle)).flatten();
            kernels::add::<V>(self.tiling.shape(rectangle), [x, other], sum, copy);
            if writes && copy.is_none() {
                self.put::<V>(SUM, rectangle, sum);
            }
            [sum, sum]
        }
    }

    /// What to fetch during a rectangle's sums, or else during its results.
    pub fn upcoming(&self, rectangle: &Rectangle, is_summing: bool) -> Upcoming {
        let (bytes, is_cached) = (self.problem.x.dtype().size(), self.tiling.has_cached_tiles());
        // The sums of a backward pass are long enough to hide the fetching of one input.
        let (tensors, is_ahead) = match self.problem.dy {
            Some(_) if is_cached => ([if is_summing { X } else { OTHER }; 2], true),
            _ => ([X, OTHER], !(is_cached && is_summing)),
        };
        let ahead = |tensor: usize| usize::from(is_ahead) * self.to_upcoming[tensor] * bytes;
        Upcoming {
            starts: tensors.map(|tensor| self.corner(tensor, rectangle).address.offset + ahead(tensor)),
            pitches: tensors.map(|tensor| self.sides[0][tensor] * bytes),
            step: self.sides[1][X] * bytes,
        }
    }

    /// Has `compute` store the rectangle's results, in the output or on the way there in `buffer`.
    pub unsafe fn write<V: Vector>(
        &self,
        rectangle: &Rectangle,
        buffer: *mut V::Real,
        compute: impl FnOnce(Target<V::Real>, Upcoming),
    ) {
        let upcoming = self.upcoming(rectangle, false);
        if let Some(target) = self.direct_target::<V>(OUT, rectangle).filter(|_| self.epilogue.is_none()) {
            return compute(target, upcoming);
        }
        let rows = self.buffered::<V>(buffer, rectangle);
        compute(Target { rows, streams: false }, upcoming);
        // SAFETY: see `Operands`. The tiling has the epilogue's tensors in its order.
        unsafe {
            let Some(epilogue) = &self.epilogue else { return self.put::<V>(OUT, rectangle, rows) };
            let start = from_fn(|tensor| if tensor == SCRATCH { 0 } else { rectangle.start[tensor] });
            pointwise::write_through::<V>(buffer, epilogue, start, self.axes(rectangle, rows.pitch, |tensor| tensor));
        }
    }

    /// Ends a task.
    pub fn finish(&self) {
        if self.streams {
            order_streams();
        }
    }
}

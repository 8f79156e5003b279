//! A pointwise program by itself, and changes of layout.

use std::ops::Range;

use super::pointwise::{Evaluator, INPUTS, OUT, Schedule, TENSORS};
use super::port::{Port, STREAMED_BYTES, transpose};
use super::simd::{Isa, MAX_LANES, Vector, dispatch};
use super::transfer::{Blend, Sides};
use super::{proposal, split};
use crate::DType;
use crate::backend::{Arg, Proposal};
use crate::op::map::{MapProblem, slot};
use crate::op::nest::{Axes, Axis, Nest};
use crate::slots::Slots;

/// The side of the squares that a change of layout is cut into, so that both sides use whole cache lines.
const SQUARE: usize = 64;

/// The lengths in bytes that two overlapping words of 8 cover, as a pixel shuffle has.
const SHORT_RUNS: std::ops::RangeInclusive<usize> = 8..=16;

pub(super) fn propose(isa: Isa, problem: &MapProblem) -> Proposal {
    let map = Map::new(isa, problem);
    proposal(split::seconds(problem.out.len()), 0, move |call| {
        // SAFETY: the call matches the problem, and the parts write different elements.
        let part = |items| unsafe { map.run(&call.args, items) };
        match &map.crossed {
            Some(axes) => {
                let area = axes.iter().map(|axis| axis.size.min(SQUARE)).product();
                split::for_items(map.items(), area, &|items, _| part(items));
            }
            None => split::for_elements(map.items(), &part),
        }
    })
}

type Routine = unsafe fn(&Map, &Slots<Arg>, Range<usize>);

/// A planned map. Its loops have the strides of an [`Evaluator`]'s tensors, with the output's in place of a result's.
pub(super) struct Map {
    schedule: Schedule,
    written: DType,
    nest: Nest<TENSORS>,
    /// For a change of layout, the innermost loops of the output and of the input, which `nest` then lacks.
    crossed: Option<[Axis<TENSORS>; 2]>,
    kernel: Routine,
}

impl Map {
    pub fn new(isa: Isa, MapProblem { program, out }: &MapProblem) -> Self {
        let mut tensors = [out; TENSORS];
        tensors[INPUTS..].iter_mut().zip(program.inputs()).for_each(|(tensor, input)| *tensor = &input.layout);
        let mut nest = Nest::new(tensors, Axes::ALL);
        let (inner, copied) = (nest.innermost(), program.copied());
        let crosses = copied.is_some() && program.real.is_float() && inner.strides[INPUTS] > 1;
        let dense = nest.axes.iter().position(|axis| axis.strides[INPUTS] == 1).filter(|_| crosses);
        let crossed = dense.map(|dense| [inner, nest.axes.remove(dense)]);
        let are_runs = inner.strides[OUT] == 1 && inner.strides[INPUTS] == 1;
        let is_verbatim = are_runs && copied.is_some_and(|input| input.dtype == out.dtype());
        let kernel: Routine = if crossed.is_some() {
            nest.axes.pop();
            dispatch!(isa, program.real, V => Self::squares::<V>)
        } else if is_verbatim && !out.dtype().is_float() {
            Self::bytes
        } else if is_verbatim && SHORT_RUNS.contains(&(inner.size * out.dtype().size())) {
            dispatch!(isa, program.real, V => Self::short_runs::<V>)
        } else {
            lengthen(&mut nest.axes);
            dispatch!(isa, program.real, V => Self::rectangles::<V>)
        };
        Self { schedule: Schedule::new(program), written: out.dtype(), nest, crossed, kernel }
    }

    /// The elements, or the squares of a change of layout.
    pub fn items(&self) -> usize {
        self.nest.len() * self.crossed.iter().flatten().map(|axis| axis.size.div_ceil(SQUARE)).product::<usize>()
    }

    /// The kernels below have the same contract.
    ///
    /// # Safety
    /// `args` are valid for the problem, `items` ends by [`items`](Self::items), and no other thread has any of them.
    pub unsafe fn run(&self, args: &Slots<Arg>, items: Range<usize>) {
        // SAFETY: `new` chose the kernel for this problem and for an instruction set that the processor has.
        unsafe { (self.kernel)(self, args, items) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn rectangles<V: Vector>(&self, args: &Slots<Arg>, mut elements: Range<usize>) {
        let Arg { address, alpha, beta } = args[slot::OUT];
        let is_in_place = self.schedule.inputs().any(|(slot, _)| args[slot].address == address);
        let evaluator = Evaluator {
            schedule: &self.schedule,
            args,
            out: (self.written, address),
            blend_before: Blend::NONE,
            blend_after: Blend { alpha, beta },
            streams: self.nest.len() * self.written.size() >= STREAMED_BYTES && !is_in_place,
        };
        let columns = self.nest.innermost();
        let rows = self.nest.axes.iter().rev().nth(1).copied().unwrap_or(Axis { size: 1, strides: [0; TENSORS] });
        evaluator.with::<V>(&Sides { rows: rows.strides, columns: columns.strides }, &mut |blocks| {
            while !elements.is_empty() {
                let (row, column) = (elements.start / columns.size % rows.size, elements.start % columns.size);
                let len = elements.len().min(columns.size - column);
                let count = if len == columns.size { (elements.len() / len).min(rows.size - row) } else { 1 };
                // SAFETY: the offsets come from the operands' own nest, and a lone program has no result.
                unsafe { blocks.run(std::ptr::null(), &self.nest.offsets(elements.start), count, len) };
                elements.start += count * len;
            }
        });
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn squares<V: Vector>(&self, args: &Slots<Arg>, squares: Range<usize>) {
        let (Some([down, across]), Some((slot, dtype))) = (&self.crossed, self.schedule.inputs().next()) else {
            return;
        };
        let scaled = Arg { alpha: args[slot::OUT].alpha * args[slot].alpha, ..args[slot::OUT] };
        let out = Port::<V>::output(scaled, self.written, down.strides[OUT]);
        let input = Port::input(args[slot], dtype, across.strides[INPUTS]);
        let (rows, columns) = (down.size.div_ceil(SQUARE), across.size.div_ceil(SQUARE));
        for square in squares {
            let (row, column) = (square % rows * SQUARE, square / rows % columns * SQUARE);
            let corner = split::stepped(self.nest.offsets(square / rows / columns), down.strides, row);
            let at = split::stepped(corner, across.strides, column);
            let sides = [SQUARE.min(down.size - row), SQUARE.min(across.size - column)];
            // SAFETY: the square lies within both operands.
            unsafe {
                transpose((&input, at[INPUTS], down.strides[INPUTS]), (&out, at[OUT], across.strides[OUT]), sides)
            };
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn short_runs<V: Vector>(&self, args: &Slots<Arg>, elements: Range<usize>) {
        let (Some((input, _)), size) = (self.schedule.inputs().next(), self.written.size()) else { return };
        let (from, to, len) = (args[input], args[slot::OUT], self.nest.innermost().size);
        let ([.., rows, _], (1.0, 1.0, 0.0)) = (&self.nest.axes[..], (from.alpha, to.alpha, to.beta)) else {
            // SAFETY: the contract is the same.
            return unsafe { self.rectangles::<V>(args, elements) };
        };
        // A run belongs to the part that has its first element.
        let (mut run, end, last) = (elements.start.div_ceil(len), elements.end.div_ceil(len), len * size - 8);
        while run < end {
            let (start, count) = (self.nest.offsets(run * len), (rows.size - run % rows.size).min(end - run));
            for row in 0..count {
                let at =
                    |arg: Arg, tensor: usize| arg.address.plus((start[tensor] + row * rows.strides[tensor]) * size);
                // SAFETY: both words lie within this run of each operand.
                unsafe {
                    let words = [0, last].map(|byte| at(from, INPUTS).plus(byte).pointer::<u64>().read_unaligned());
                    at(to, OUT).pointer::<u64>().write_unaligned(words[0]);
                    at(to, OUT).plus(last).pointer::<u64>().write_unaligned(words[1]);
                }
            }
            run += count;
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn bytes(&self, args: &Slots<Arg>, elements: Range<usize>) {
        let (Some((input, _)), size) = (self.schedule.inputs().next(), self.written.size()) else { return };
        for (start, len) in split::runs(&self.nest, elements) {
            let at = |slot: usize, tensor: usize| args[slot].address.plus(start[tensor] * size).pointer::<u8>();
            // SAFETY: the run is contiguous in both operands, and lies within them.
            unsafe { at(slot::OUT, OUT).copy_from(at(input, INPUTS), len * size) };
        }
    }
}

/// Moves a loop of just two, as upsampling has, out of the rectangles, so that these are worth their fixed cost.
fn lengthen(axes: &mut [Axis<TENSORS>]) {
    match axes {
        [.., outer, inner] if inner.size == 2 && outer.size >= MAX_LANES => std::mem::swap(outer, inner),
        [.., outer, inner, _] if inner.size == 2 && outer.size > 2 => std::mem::swap(outer, inner),
        _ => {}
    }
}

//! The examples of one run: their lengths, their rows, and moving them between tensors and scratch memory.

use std::array::from_fn;

use crate::backend::{Address, Arg, Call};
use crate::cpu::simd::{Stored, Vector};
use crate::cpu::split::for_items;
use crate::cpu::transfer::{AXES, load_integer, read, write};
use crate::error::{Result, ensure};
use crate::op::dropout::draw;
use crate::op::nest::Axis;
use crate::op::rnn::{RnnProblem, Rows, slot};

/// Rows in the type of the arithmetic.
#[derive(Clone, Copy, Default)]
pub(super) struct Matrix {
    pub start: Address,
    pub pitch: usize,
}

impl Matrix {
    /// One direction's matrix of `rows`, which count from `base`.
    pub fn of<T>(base: Address, rows: Rows, direction: usize) -> Self {
        Self { start: base.plus((rows.start + direction * rows.direction) * size_of::<T>()), pitch: rows.pitch }
    }

    #[inline(always)]
    pub fn at<T>(self, row: usize, column: usize) -> *mut T {
        self.start.pointer::<T>().wrapping_add(row * self.pitch + column)
    }

    /// The part that starts at an element.
    pub fn beyond<T>(self, row: usize, column: usize) -> Self {
        Self { start: Address::of(self.at::<T>(row, column)), ..self }
    }
}

/// The axes of a transfer, from sizes with their strides in scratch memory and in a tensor.
pub(super) fn axes<const N: usize>(sizes: [usize; N], scratch: [usize; N], tensor: [usize; N]) -> [Axis<2>; AXES] {
    from_fn(|axis| match sizes.get(axis) {
        Some(&size) => Axis { size, strides: [scratch[axis], tensor[axis]] },
        None => Axis { size: 1, strides: [0; 2] },
    })
}

pub(super) struct Batch<'a> {
    problem: &'a RnnProblem,
    pub lengths: &'a [u32],
    /// The row of example 0 at each time.
    starts: &'a [u32],
    pub longest: usize,
}

impl<'a> Batch<'a> {
    pub fn table_bytes(problem: &RnnProblem) -> usize {
        (problem.batch + problem.steps) * size_of::<u32>()
    }

    /// Reads and checks the lengths.
    ///
    /// # Safety
    /// `call` is valid for the problem, and `table` has [`table_bytes`](Self::table_bytes) that nothing else uses.
    pub unsafe fn new(problem: &'a RnnProblem, call: &Call, table: *mut u32) -> Result<Self> {
        let RnnProblem { steps, batch, rows, is_packed, .. } = *problem;
        // SAFETY: that is the table's size, and scratch memory is initialised.
        let (lengths, starts) = unsafe { std::slice::from_raw_parts_mut(table, batch + steps) }.split_at_mut(batch);
        for (example, checked) in lengths.iter_mut().enumerate() {
            // SAFETY: there is a length for each example.
            let length = problem.lengths.map_or(steps as i64, |desc| unsafe {
                load_integer(call.args[slot::LENGTHS].address, desc.dtype(), example * desc.strides()[0])
            });
            ensure!((0..=steps as i64).contains(&length), "lengths[{example}] is {length}; expected 0 to {steps}");
            *checked = length as u32;
        }
        if is_packed {
            for (example, pair) in (1..).zip(lengths.windows(2)) {
                let [before, length] = [pair[0], pair[1]];
                ensure!(
                    length <= before,
                    "lengths[{example}] is {length} after {before}, but packed ones must not rise"
                );
            }
            let total: usize = lengths.iter().map(|&length| length as usize).sum();
            ensure!(total == rows, "the lengths add up to {total}, but there are {rows} packed rows");
        }
        let mut row = 0;
        for (time, start) in (0..).zip(starts.iter_mut()) {
            *start = row as u32;
            row += if is_packed { lengths.partition_point(|&length| length > time) } else { batch };
        }
        Ok(Self { problem, longest: lengths.iter().copied().max().unwrap_or(0) as usize, lengths, starts })
    }

    #[inline(always)]
    pub fn length(&self, example: usize) -> usize {
        self.lengths[example] as usize
    }

    /// The row of a step that the example has.
    #[inline(always)]
    pub fn row(&self, example: usize, step: usize, is_reversed: bool) -> usize {
        self.starts[if is_reversed { self.length(example) - 1 - step } else { step }] as usize + example
    }

    /// Sets the first `width` elements of each row of padding.
    ///
    /// # Safety
    /// `matrix` has the problem's rows, of `T` and at least that wide, and nothing else uses it.
    pub unsafe fn pad<T: Stored>(&self, matrix: Matrix, width: usize, value: f64) {
        for example in (0..self.lengths.len()).filter(|_| self.problem.has_padding()) {
            for time in self.length(example)..self.problem.steps {
                let row = matrix.at::<T>(self.row(example, time, false), 0);
                // SAFETY: padded sequences have a row for every time.
                unsafe { std::slice::from_raw_parts_mut(row, width) }.fill(T::from_f64(value));
            }
        }
    }

    /// Copies `x` or `y`, which has `strides` and `features` in each of its directions, into rows or out of them.
    ///
    /// # Safety
    /// `tensor` is valid for that, and is summed in `V`. `matrix` has the problem's rows, and nothing else uses it.
    pub unsafe fn transfer<V: Vector>(
        &self,
        tensor: Arg,
        strides: [usize; 4],
        [directions, features]: [usize; 2],
        matrix: Matrix,
        is_output: bool,
    ) {
        let (dtype, [times, examples]) = (self.problem.dtype, self.problem.grid());
        let (sizes, pitches) =
            ([times, examples, directions, features], [examples * matrix.pitch, matrix.pitch, features, 1]);
        let longer = usize::from(examples > times);
        for_items(sizes[longer], sizes[1 - longer] * directions * features, &|part, _| {
            let block = axes(from_fn(|axis| if axis == longer { part.len() } else { sizes[axis] }), pitches, strides);
            let address = tensor.address.plus(part.start * strides[longer] * dtype.size());
            let rows = matrix.at(0, part.start * pitches[longer]);
            // SAFETY: the block is this task's own part of both.
            unsafe {
                match is_output {
                    true => write::<V>(rows, dtype, Arg { address, ..tensor }, block),
                    false => read::<V>(dtype, address, rows, block, false),
                }
            }
        });
    }

    /// Applies dropout to the outputs of `layer`, or to their gradients.
    ///
    /// # Safety
    /// `matrix` has the problem's rows, of `T` and as wide as those outputs, and nothing else uses it.
    pub unsafe fn drop_out<T: Stored>(&self, matrix: Matrix, layer: usize, key: u64) {
        let RnnProblem { dropout: Some((threshold, scale)), network, steps, batch, .. } = *self.problem else { return };
        let width = network.inputs_of(1);
        for_items(batch, steps * width, &|examples, _| {
            for (example, time) in examples.flat_map(|example| (0..self.length(example)).map(move |it| (example, it))) {
                // SAFETY: the example has this row, and is this task's alone.
                let row =
                    unsafe { std::slice::from_raw_parts_mut(matrix.at::<T>(self.row(example, time, false), 0), width) };
                for (index, value) in (((layer * steps + time) * batch + example) * width..).zip(row) {
                    let is_kept = draw(key, index as u64) >= threshold;
                    *value = T::from_f64(if is_kept { value.to_f64() * scale } else { 0.0 });
                }
            }
        });
    }
}

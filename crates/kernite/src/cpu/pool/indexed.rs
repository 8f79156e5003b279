//! Unpooling and its gradient by following each index, in time that does not depend on the window.

use std::ops::Range;

use super::stage::offset;
use crate::backend::{Address, Arg, Call, Proposal};
use crate::cpu::simd::{Isa, Stored, dispatch};
use crate::cpu::{proposal, split, threads};
use crate::op::pool::{Direction, PoolProblem, slot};
use crate::op::window::{Geometry, ImageStrides};

/// The most channels-last channels of a task: a cache line of them.
const CHANNELS: usize = 16;

// Terms of the cost model, in seconds on one core: time `unpool` at strides 1 and 4 to measure them.
/// Finding the pixel that an index names, and whether its window has it.
const CHECK_SECONDS: f64 = 1.5e-9;
/// Moving one value to or from that pixel.
const FOLLOW_SECONDS: f64 = 2e-9;
/// Clearing and writing one element of the large tensor.
const WRITE_SECONDS: f64 = 1e-9;

pub(in crate::cpu) fn propose(isa: Isa, problem: &PoolProblem) -> Result<Proposal, String> {
    let (Direction::Unpool | Direction::Select, Some(indices)) = (problem.direction, problem.guide) else {
        return Err("it takes only unpooling and its gradient".into());
    };
    let (indexed, batch) = (Indexed::new(isa, problem, indices), problem.batch);
    Ok(proposal(indexed.seconds(), indexed.workspace(batch), move |call| {
        // SAFETY: the call matches the problem, whose guide is the indices, and has the workspace that was asked for.
        unsafe { indexed.run(call, 0..batch, call.args[slot::GUIDE].address, call.workspace) }
    }))
}

/// Moves values between the small tensor and the pixels that i32 indices name. A task is a few channels of one image.
pub(super) struct Indexed {
    problem: PoolProblem,
    indices: ImageStrides,
    /// The channels of a whole task.
    width: usize,
    task: unsafe fn(&Self, Task),
}

/// The addresses are those of the task's first channel in its image.
#[derive(Clone, Copy)]
struct Task {
    large: Arg,
    small: Arg,
    indices: Address,
    width: usize,
    /// A sum for each of its elements in the large tensor.
    sums: Address,
}

impl Indexed {
    /// In the direction `Backward`, the indices are the engine's own, and each lies in its window.
    pub fn new(isa: Isa, problem: &PoolProblem, indices: ImageStrides) -> Self {
        let width = if problem.x.channel == 1 { problem.channels.min(CHANNELS) } else { 1 };
        let task = dispatch!(isa, problem.dtype, _V, S => match problem.direction {
            Direction::Select => Self::select::<S> as unsafe fn(&Self, Task),
            _ => Self::unpool::<S>,
        });
        Self { problem: *problem, indices, width, task }
    }

    pub fn seconds(&self) -> f64 {
        let PoolProblem { batch, channels, geometry, direction, .. } = self.problem;
        let follow = FOLLOW_SECONDS + if direction == Direction::Backward { 0.0 } else { CHECK_SECONDS };
        let plane = geometry.output_pixels() as f64 * follow + self.written_pixels() as f64 * WRITE_SECONDS;
        split::seconds(0) + split::shared((batch * channels) as f64 * plane)
    }

    /// The bytes that [`run`](Self::run) needs for so many images.
    pub fn workspace(&self, images: usize) -> usize {
        (images * self.problem.channels.div_ceil(self.width)).min(threads::count()) * self.scratch_bytes()
    }

    fn written_pixels(&self) -> usize {
        if self.problem.direction == Direction::Select { 0 } else { self.problem.geometry.input_pixels() }
    }

    fn scratch_bytes(&self) -> usize {
        (self.written_pixels() * self.width * self.problem.dtype.accumulator().size()).next_multiple_of(128)
    }

    /// # Safety
    /// The call is valid for the problem, and has `images`. `indices` holds theirs from the first of them on, and
    /// `workspace` is aligned and has the bytes that [`workspace`](Self::workspace) gives.
    pub unsafe fn run(&self, call: &Call, images: Range<usize>, indices: Address, workspace: Address) {
        let PoolProblem { dtype, channels, geometry, x, y, .. } = self.problem;
        let groups = channels.div_ceil(self.width);
        split::for_items(images.len() * groups, self.width * geometry.input_pixels(), &|items, worker| {
            for (image, channel) in items.map(|item| (item / groups, item % groups * self.width)) {
                let part = |slot: usize, strides: ImageStrides| {
                    let start = (images.start + image) * strides.batch + channel * strides.channel;
                    Arg { address: call.args[slot].address.plus(start * dtype.size()), ..call.args[slot] }
                };
                let task = Task {
                    large: part(slot::X, x),
                    small: part(slot::Y, y),
                    indices: indices
                        .plus((image * self.indices.batch + channel * self.indices.channel) * size_of::<i32>()),
                    width: self.width.min(channels - channel),
                    sums: workspace.plus(worker * self.scratch_bytes()),
                };
                // SAFETY: the image and the channels exist, no other item has them, and the sums are this worker's.
                unsafe { (self.task)(self, task) };
            }
        });
    }

    /// The pixel with this index, if the window of the output `at` has it.
    #[inline(always)]
    fn within(&self, at: [usize; 3], index: i32) -> Option<[usize; 3]> {
        let Geometry { input, window, stride, pad, .. } = self.problem.geometry;
        let (index, [_, height, width]) = (u32::try_from(index).ok()?, input.map(|size| size as u32));
        let pixel = [index / width / height, index / width % height, index % width].map(|place| place as usize);
        let has = |axis: usize| (pixel[axis] + pad[axis]).wrapping_sub(at[axis] * stride[axis]) < window[axis];
        (pixel[0] < input[0] && has(0) && has(1) && has(2)).then_some(pixel)
    }

    /// Calls `body` with each of the task's outputs: its pixel, its channel, its offset and its index.
    ///
    /// # Safety
    /// The task's indices may be read.
    #[inline(always)]
    unsafe fn for_outputs(&self, task: Task, mut body: impl FnMut([usize; 3], usize, usize, i32)) {
        let (PoolProblem { geometry, y, .. }, indices) = (self.problem, self.indices);
        for_elements(
            geometry.output,
            task.width,
            #[inline(always)]
            |pixel, channel| {
                let place = |strides: ImageStrides| offset(pixel, strides.spatial) + channel * strides.channel;
                // SAFETY: the indices have the sizes of the output.
                body(pixel, channel, place(y), unsafe { *task.indices.pointer::<i32>().add(place(indices)) });
            },
        );
    }

    /// # Safety
    /// The task's addresses are valid for its channels, as type `S`, and no other thread has its large part or sums.
    unsafe fn unpool<S: Stored>(&self, task: Task) {
        let PoolProblem { geometry, x, direction, .. } = self.problem;
        let ([_, height, width], len) = (geometry.input, geometry.input_pixels() * task.width);
        // SAFETY: the scratch has a sum for each element, and zero bits are 0. Offsets come from the tensors' strides.
        unsafe {
            task.sums.pointer::<S::Wide>().write_bytes(0, len);
            let sums = std::slice::from_raw_parts_mut(task.sums.pointer::<S::Wide>(), len);
            self.for_outputs(task, |pixel, channel, at, index| {
                if direction == Direction::Backward || self.within(pixel, index).is_some() {
                    let value = (*task.small.address.pointer::<S>().add(at)).to_f64();
                    sums[index as usize * task.width + channel] += Stored::from_f64(value);
                }
            });
            for_elements(geometry.input, task.width, |pixel, channel| {
                let sum = sums[offset(pixel, [height * width, width, 1]) * task.width + channel];
                store::<S>(task.large, offset(pixel, x.spatial) + channel * x.channel, sum.to_f64());
            });
        }
    }

    /// # Safety
    /// The task's addresses are valid for its channels, as type `S`, and no other thread has its small part.
    unsafe fn select<S: Stored>(&self, task: Task) {
        let (x, large) = (self.problem.x, task.large.address.pointer::<S>());
        // SAFETY: offsets come from the tensors' strides, and `within` gives only pixels of the image.
        unsafe {
            self.for_outputs(task, |pixel, channel, at, index| {
                let read = |pixel| (*large.add(offset(pixel, x.spatial) + channel * x.channel)).to_f64();
                store::<S>(task.small, at, self.within(pixel, index).map_or(0.0, read));
            });
        }
    }
}

#[inline(always)]
fn for_elements(sides: [usize; 3], channels: usize, mut body: impl FnMut([usize; 3], usize)) {
    for (depth, row) in (0..sides[0]).flat_map(|depth| (0..sides[1]).map(move |row| (depth, row))) {
        if channels == 1 {
            (0..sides[2]).for_each(|column| body([depth, row, column], 0));
        } else {
            (0..sides[2]).for_each(|column| (0..channels).for_each(|channel| body([depth, row, column], channel)));
        }
    }
}

/// Stores through the output's blend.
///
/// # Safety
/// The output has an element of type `S` at `offset`, which no other thread uses.
#[inline(always)]
unsafe fn store<S: Stored>(Arg { address, alpha, beta }: Arg, offset: usize, result: f64) {
    // SAFETY: only that element is touched, and it is read only for a blend, which needs it to hold a value.
    unsafe {
        let place = address.pointer::<S>().add(offset);
        *place = S::from_f64(if beta == 0.0 { alpha * result } else { alpha * result + beta * (*place).to_f64() });
    }
}

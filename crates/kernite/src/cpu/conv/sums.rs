//! Storing a block of sums in the target.

use std::array::from_fn;

use super::correlation::{Correlation, Operand};
use super::transfer::{AXES, Blend, write};
use crate::backend::{Arg, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels};
use crate::cpu::gemm::{Beside, Finish, Finisher};
use crate::cpu::pointwise::{Evaluator, INPUTS, OUT, RESULT, write_through};
use crate::cpu::simd::Vector;
use crate::op::nest::Axis;

/// A block of sums in memory, and its strides.
pub(super) struct Sums<T> {
    pub start: *const T,
    pub pixels: [usize; 4],
    pub channel: usize,
    pub group: usize,
}

impl Correlation {
    /// `target = epilogue(alpha * sums + beta * target)` over a block.
    ///
    /// # Safety
    /// The operands are valid in `call`, the block lies in the target and is this thread's alone, and `sums` covers it.
    pub unsafe fn finish<V: Vector>(
        &self,
        call: &Call,
        block: &Block,
        Channels { groups, channels }: &Channels,
        sums: &Sums<V::Real>,
        (alpha, beta): (f64, f64),
    ) {
        let start = |operand: &Operand| operand.index(groups.start, channels.start, block.start);
        let sizes = (block.size, channels.len(), groups.len());
        let scratch = Operand { group: sums.group, channel: sums.channel, axes: sums.pixels, ..Operand::default() };
        let Some(epilogue) = &self.epilogue else {
            let target = Arg { address: self.target.address(call, self.dtype, start(&self.target)), alpha, beta };
            // SAFETY: the axes are the block's, with the strides of the sums and of the target.
            return unsafe { write::<V>(sums.start, self.dtype, target, axes(sizes, [&scratch, &self.target])) };
        };
        let tensors = from_fn(|tensor| match tensor {
            RESULT => &scratch,
            OUT => &self.target,
            _ => &epilogue.inputs[tensor - INPUTS],
        });
        let evaluator =
            Evaluator::after(&epilogue.schedule, call, (self.dtype, self.target.slot), Blend { alpha, beta });
        let mut corner = tensors.map(start);
        corner[RESULT] = 0;
        // SAFETY: as above, and each input is broadcast to the target, so it has the block too.
        unsafe { write_through::<V>(sums.start, &evaluator, corner, axes(sizes, tensors)) }
    }

    /// The epilogue, if it can be done on sums in the target itself. A row of them runs `along` a stride.
    pub fn finisher(&self, along: fn(&Operand) -> usize) -> Option<Finisher> {
        let is_single = self.groups * self.filters == 1;
        if !self.is_wide() || (along(&self.target) != 1 && !is_single) {
            return None;
        }
        let Some(epilogue) = &self.epilogue else { return Some(Finisher::default()) };
        Finisher::new(&epilogue.schedule, self.dtype, |place| match &epilogue.inputs[place] {
            input if along(input) != 1 && !is_single => None,
            input if input.axes == [0; 4] => Some(Beside::Columns),
            input => (input.axes == self.target.axes).then_some(Beside::Elements),
        })
    }

    /// A [`finisher`](Self::finisher) from one element of the target on, unless the run blends or scales.
    #[inline]
    pub fn finish_in_target<T>(
        &self,
        finisher: Option<&Finisher>,
        call: &Call,
        [group, channel]: [usize; 2],
        position: [usize; 4],
    ) -> Option<Finish<T>> {
        let corner =
            |place: usize| self.epilogue.as_ref().map_or(0, |it| it.inputs[place].index(group, channel, position));
        finisher.filter(|_| self.blend(call) == (1.0, 0.0))?.at(call, corner)
    }

    /// The memory that the epilogue reads for a block, less what is the same at all pixels and so stays in the cache.
    pub fn epilogue_ahead(&self, call: &Call, block: &Block, channels: &Channels) -> Ahead {
        let inputs = self.epilogue.iter().flat_map(|epilogue| epilogue.inputs.iter().zip(epilogue.schedule.inputs()));
        let images = inputs.filter(|(input, _)| input.axes != [0; 4]);
        images.fold(Ahead::NOTHING, |ahead, (input, (_, dtype))| ahead.and(input.ahead(call, dtype, block, channels)))
    }

    /// The caller's `(alpha, beta)` for the target.
    pub fn blend(&self, call: &Call) -> (f64, f64) {
        (call.args[self.target.slot].alpha, call.args[self.target.slot].beta)
    }
}

#[inline(always)]
fn axes<const N: usize>(
    (pixels, channels, groups): ([usize; 4], usize, usize),
    tensors: [&Operand; N],
) -> [Axis<N>; AXES] {
    from_fn(|axis| match axis {
        4 => Axis { size: channels, strides: tensors.map(|tensor| tensor.channel) },
        5 => Axis { size: groups, strides: tensors.map(|tensor| tensor.group) },
        _ => Axis { size: pixels[axis], strides: tensors.map(|tensor| tensor.axes[axis]) },
    })
}

//! Storing a block of sums in the target.

use super::blocks::{Block, Channels};
use super::correlation::{Correlation, Operand};
use super::transfer::{Finish, write};
use crate::backend::Call;
use crate::cpu::simd::Vector;
use crate::op::nest::Axis;

/// A block of sums in memory. Where there are several groups, they are neighbours.
pub(super) struct Sums<T> {
    pub start: *const T,
    pub pixels: [usize; 4],
    pub channel: usize,
}

impl Correlation {
    /// `target = activation(alpha * sums + beta * target + bias + residual)` over a block.
    ///
    /// # Safety
    /// The operands are valid in `call`, and `sums` covers the block.
    pub unsafe fn finish<V: Vector>(
        &self,
        call: &Call,
        block: &Block,
        Channels { groups, channels }: &Channels,
        sums: &Sums<V::Real>,
        (alpha, beta): (f64, f64),
    ) {
        let start = |operand: Operand| {
            operand.address(call, self.dtype, operand.index(groups.start, channels.start, block.start))
        };
        let finish = Finish {
            dtype: self.dtype,
            target: start(self.target),
            alpha,
            beta,
            bias: self.bias.map(start),
            residual: self.residual.map(|residual| (start(residual), call.args[residual.slot].alpha)),
            activation: self.activation,
        };
        let (target, bias, residual) = (self.target, self.bias.unwrap_or_default(), self.residual.unwrap_or_default());
        let axes = std::array::from_fn(|axis| match axis {
            4 => Axis { size: channels.len(), strides: [sums.channel, target.channel, bias.channel, residual.channel] },
            5 => Axis { size: groups.len(), strides: [1, target.group, bias.group, residual.group] },
            _ => Axis {
                size: block.size[axis],
                strides: [sums.pixels[axis], target.axes[axis], bias.axes[axis], residual.axes[axis]],
            },
        });
        // SAFETY: the caller's promise.
        unsafe { write::<V>(sums.start, &finish, axes) }
    }

    /// The caller's `(alpha, beta)` for the target.
    pub fn blend(&self, call: &Call) -> (f64, f64) {
        (call.args[self.target.slot].alpha, call.args[self.target.slot].beta)
    }
}

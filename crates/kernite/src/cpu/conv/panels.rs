//! The filter as a matrix, with a row for each channel and tap and a column for each of the target's channels.

use std::ops::Range;

use super::correlation::Correlation;
use super::patch::Patch;
use super::transfer::{read, write};
use crate::backend::{Address, Arg, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, offsets, row_major};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::Vector;
use crate::op::nest::Axis;

/// Rows follow the filter's order in memory, so that moving it is a plain copy or transposition.
#[derive(Clone, Copy, Debug)]
pub(super) struct FilterMatrix {
    correlation: Correlation,
    channels_outermost: bool,
    /// The elements that a column takes: 1, or a lane for each group.
    unit: usize,
}

impl FilterMatrix {
    pub fn new(correlation: &Correlation, unit: usize) -> Self {
        let filter = correlation.filter;
        let finest_tap = filter.axes[1..].iter().copied().filter(|&stride| stride > 0).min();
        let is_transposed = if unit > 1 { filter.group != 1 } else { filter.axes[0] != 1 };
        let channels_outermost = is_transposed && finest_tap.is_some_and(|stride| stride < filter.channel);
        Self { correlation: *correlation, channels_outermost, unit }
    }

    /// All that decides its contents, which the sizes of the images do not.
    pub fn form(&self) -> impl std::fmt::Debug {
        let Correlation { groups, channels, filters, filter, reversed, .. } = self.correlation;
        (groups, channels, filters, filter, self.correlation.window(), reversed, self.unit)
    }

    /// The rows between neighbours along the channels and along each axis of the window, in a block of `channels`.
    pub fn row_strides(&self, channels: usize) -> (usize, [usize; 4]) {
        let window = self.correlation.window();
        if self.channels_outermost {
            (self.correlation.taps(), row_major(window, 1))
        } else {
            (1, row_major(window, channels))
        }
    }

    /// Where each row of a block of `channels` finds its source, from the start of a window in `patch`.
    pub fn offsets(&self, patch: &Patch, channels: usize) -> Vec<usize> {
        let mut taps = offsets(self.correlation.window(), patch.taps);
        if self.correlation.reversed {
            taps.reverse();
        }
        let channels = offsets([channels], [patch.channel]);
        let (outer, inner) = if self.channels_outermost { (channels, taps) } else { (taps, channels) };
        outer.iter().flat_map(|outer| inner.iter().map(move |inner| outer + inner)).collect()
    }

    /// The cost of moving a block.
    pub fn cost(&self, registers: Registers, channels: usize, filters: usize) -> f64 {
        let Correlation { filter, slides, .. } = self.correlation;
        let rows = channels * self.correlation.taps();
        let mut axes = [(channels, filter.channel); 4];
        (1..4).for_each(|axis| axes[axis] = (slides[axis].taps, filter.axes[axis]));
        let mut run = 1;
        while let Some((size, _)) = axes.iter().find(|&&(size, stride)| size > 1 && stride == run) {
            run *= size;
        }
        let (run, stride) = if run > 2 { (run, 1) } else { (rows, 0) };
        let (lanes, times) = match self.unit {
            1 => ((filters, filter.axes[0]), 1),
            lanes => ((lanes, filter.group), filters),
        };
        let block = [axes[0], axes[1], axes[2], axes[3], (filters, filter.axes[0]), (self.unit, filter.group)];
        let Correlation { groups, channels: all_channels, filters: all_filters, .. } = self.correlation;
        let is_far = cost::is_far(registers, filter.span([all_filters, 1, 1, 1], (all_channels, groups)));
        let moving = cost::CALL + (times * (rows / run)) as f64 * cost::transfer(registers, lanes, (run, stride));
        // Each panel is a transfer of its own.
        let panels = (filters * self.unit).div_ceil(registers.panel_width(filters * self.unit));
        moving.max(4.0 * cost::CALL * panels as f64) + if is_far { cost::gaps(registers, block) } else { 0.0 }
    }

    /// Copies a block into rows that are `pitch` apart, and fills each up to whole vectors.
    ///
    /// # Safety
    /// The filter is valid in `call`, and `to` has room.
    pub unsafe fn read<V: Vector>(
        &self,
        call: &Call,
        block: &Channels,
        filters: Range<usize>,
        to: *mut V::Real,
        pitch: usize,
    ) {
        let (from, axes) = self.block(call, block, filters, pitch);
        // SAFETY: the axes are the block's, and `to` has room for its rows as whole vectors.
        unsafe { read::<V>(self.correlation.dtype, from, to, axes, true) }
    }

    /// Blends a block of sums, in rows that are `pitch` apart, into the filter.
    ///
    /// # Safety
    /// The filter is valid for writing in `call`, and `from` holds the block.
    pub unsafe fn write<V: Vector>(
        &self,
        call: &Call,
        block: &Channels,
        filters: Range<usize>,
        from: *const V::Real,
        pitch: usize,
    ) {
        let (target, axes) = self.block(call, block, filters, pitch);
        let (dtype, arg) = (self.correlation.dtype, call.args[self.correlation.filter.slot]);
        // SAFETY: the axes are the block's, in `from` and in the filter.
        unsafe { write::<V>(from, dtype, Arg { address: target, ..arg }, axes) }
    }

    /// The memory of a block.
    pub fn ahead(&self, call: &Call, block: &Channels, filters: Range<usize>) -> Ahead {
        let [_, depth, height, width] = self.correlation.window();
        let taps = Block::of([filters, 0..depth, 0..height, 0..width]);
        self.correlation.filter.ahead(call, self.correlation.dtype, &taps, block)
    }

    fn block(&self, call: &Call, block: &Channels, filters: Range<usize>, pitch: usize) -> (Address, [Axis<2>; 6]) {
        let (Correlation { dtype, filter, slides, .. }, Channels { groups, channels }) = (self.correlation, block);
        let (channel, taps) = self.row_strides(channels.len());
        let axes = std::array::from_fn(|axis| match axis {
            0 => Axis { size: filters.len(), strides: [self.unit, filter.axes[0]] },
            4 => Axis { size: channels.len(), strides: [channel * pitch, filter.channel] },
            5 => Axis { size: groups.len(), strides: [1, filter.group] },
            _ => Axis { size: slides[axis].taps, strides: [taps[axis] * pitch, filter.axes[axis]] },
        });
        (filter.address(call, dtype, filter.index(groups.start, channels.start, [filters.start, 0, 0, 0])), axes)
    }
}

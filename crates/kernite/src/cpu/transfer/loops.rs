//! The order in which a block is moved.

use crate::cpu::split::stepped;
use crate::op::nest::Axis;

/// A block has four axes of pixels, or three of taps and one of filters, and then channels and groups.
pub(in crate::cpu) const AXES: usize = 6;

/// Which of an axis's strides is whose. A write through an epilogue has its inputs after these.
pub(in crate::cpu) const SCRATCH: usize = 0;
pub(in crate::cpu) const TENSOR: usize = 1;

/// Shorter runs than this are not worth a transposition.
const LEAST_RUN: usize = 3;

/// The loops of a transfer.
pub(super) struct Loops<const N: usize> {
    /// The axis that is contiguous in scratch memory.
    pub lanes: Axis<N>,
    /// The axis that is finest in the tensor, besides `lanes`.
    pub rows: Axis<N>,
    /// The others, from the finest in the tensor. Unused ones have size 1.
    outer: [Axis<N>; AXES],
}

impl<const N: usize> Loops<N> {
    const UNIT: Axis<N> = Axis { size: 1, strides: [0; N] };

    pub fn new(mut axes: [Axis<N>; AXES]) -> Self {
        axes.sort_unstable_by_key(|axis| axis.strides[SCRATCH]);
        let (mut merged, mut last) = ([Self::UNIT; AXES + 2], 0);
        for axis in axes.into_iter().filter(|axis| axis.size > 1) {
            let inner = &mut merged[last];
            if axis.strides[SCRATCH] == 1 {
                merged[0] = axis;
            } else if axis.strides == inner.strides.map(|stride| stride * inner.size) {
                inner.size *= axis.size;
            } else {
                last += 1;
                merged[last] = axis;
            }
        }
        merged[1..=last].sort_unstable_by_key(|axis| axis.strides[TENSOR]);
        let [lanes, rows, outer @ ..] = merged;
        Self { lanes, rows, outer }
    }

    /// Whether to move `rows` as vectors on the tensor's side, given the widest stride that it can do that with.
    pub fn transposes(&self, widest: usize) -> bool {
        let (lanes, rows) = (self.lanes.strides[TENSOR], self.rows.strides[TENSOR]);
        (1..=widest).contains(&rows) && self.rows.size >= LEAST_RUN && (lanes > rows || self.lanes.size == 1)
    }

    /// Calls `visit` with the offsets of each point of the outer axes.
    pub fn for_each(&self, visit: &mut dyn FnMut([usize; N])) {
        walk(&self.outer, [0; N], visit);
    }

    /// The same, for each strip of at most `width` lanes. The last axis to change is the coarsest in the tensor.
    pub fn for_each_strip(&self, width: usize, visit: &mut dyn FnMut([usize; N], usize)) {
        let finer = |axis: &Axis<N>| axis.size > 1 && axis.strides[TENSOR] < self.lanes.strides[TENSOR];
        let (inner, outer) = self.outer.split_at(self.outer.partition_point(finer));
        walk(outer, [0; N], &mut |offsets| {
            for first in (0..self.lanes.size).step_by(width) {
                let count = width.min(self.lanes.size - first);
                walk(inner, stepped(offsets, self.lanes.strides, first), &mut |offsets| visit(offsets, count));
            }
        });
    }
}

fn walk<const N: usize>(axes: &[Axis<N>], offsets: [usize; N], visit: &mut dyn FnMut([usize; N])) {
    match &axes[..axes.partition_point(|axis| axis.size > 1)] {
        [] => visit(offsets),
        [axis] => (0..axis.size).for_each(|index| visit(stepped(offsets, axis.strides, index))),
        [inner @ .., axis] => {
            (0..axis.size).for_each(|index| walk(inner, stepped(offsets, axis.strides, index), visit))
        }
    }
}

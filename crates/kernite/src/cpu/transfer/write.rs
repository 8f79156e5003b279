//! From scratch memory to a tensor, through the blend and perhaps an epilogue.

use std::mem::MaybeUninit;

use super::loops::{AXES, Loops, SCRATCH, TENSOR};
use super::transpose::transpose_strip;
use super::{Blend, Strided, Vectors, narrow_rows};
use crate::DType;
use crate::backend::Arg;
use crate::cpu::pointwise::{Evaluator, Rectangle, TENSORS};
use crate::cpu::simd::Vector;
use crate::cpu::split::stepped;
use crate::op::nest::Axis;

/// The run of each row that is transposed at a time.
const RUN: usize = 128;

/// Stores a block of sums, whose axes have `[scratch, target]` strides, through the blend of `target`.
///
/// # Safety
/// `sums` is valid for reading the block, and `target`, of `dtype`, for writing it. The two may be the same.
pub(in crate::cpu) unsafe fn write<V: Vector>(sums: *const V::Real, dtype: DType, target: Arg, axes: [Axis<2>; AXES]) {
    let blend = Blend { alpha: target.alpha, beta: target.beta };
    let store = |sums: *const V::Real, &Rectangle { start, rows, columns }: &Rectangle<2>| {
        let from = Vectors::new::<V>(sums.wrapping_add(start[SCRATCH]).cast_mut(), rows.strides[SCRATCH]);
        let start = target.address.plus(start[TENSOR] * dtype.size());
        let to = Strided { dtype, start, pitch: rows.strides[TENSOR], step: columns.strides[TENSOR] };
        // SAFETY: the rectangle is part of the block.
        unsafe { narrow_rows::<V>(from, to, [rows.size, columns.size], blend, false) }
    };
    // SAFETY: `sums` holds the block.
    unsafe { in_rectangles::<V, 2>(sums, [0; 2], axes, &store) }
}

/// Stores an epilogue of a block of sums. `start` and `axes` have the offsets and the strides of each of its tensors.
///
/// # Safety
/// The block meets the conditions of [`Evaluator::run`], with `sums` as the result.
pub(in crate::cpu) unsafe fn write_through<V: Vector>(
    sums: *const V::Real,
    epilogue: &Evaluator<'_>,
    start: [usize; TENSORS],
    axes: [Axis<TENSORS>; AXES],
) {
    // SAFETY: `sums` holds the block, and each rectangle is part of it.
    unsafe { in_rectangles::<V, TENSORS>(sums, start, axes, &|sums, rectangle| epilogue.run::<V>(sums, rectangle)) }
}

/// Cuts a block into rectangles whose rows are contiguous in the sums that come with them, and where it can, in the
/// target too.
///
/// # Safety
/// `sums` is valid for reading the block.
unsafe fn in_rectangles<V: Vector, const N: usize>(
    sums: *const V::Real,
    corner: [usize; N],
    axes: [Axis<N>; AXES],
    visit: &dyn Fn(*const V::Real, &Rectangle<N>),
) {
    let loops = Loops::new(axes);
    let Loops { mut lanes, rows, .. } = loops;
    lanes.strides[SCRATCH] = 1;
    let mut turned = MaybeUninit::<[V; RUN]>::uninit();
    let (turned, pitch) = (turned.as_mut_ptr().cast::<V::Real>(), rows.strides[SCRATCH]);
    // A few rows that alternate in every tensor, as two or three channels do, are interleaved and leave as one run.
    let alternate = (TENSOR..N).all(|tensor| lanes.strides[tensor] == rows.size * rows.strides[tensor]);
    if alternate && (2..V::LANES).contains(&rows.size) {
        return loops.for_each(&mut |at| {
            for first in (0..lanes.size).step_by(RUN) {
                let (mut start, len) =
                    (stepped(stepped(corner, at, 1), lanes.strides, first), RUN.min(lanes.size - first));
                let from = (sums.wrapping_add(start[SCRATCH]), pitch);
                // SAFETY: the rows lie within the block, and `turned` holds a vector for each position of a run.
                unsafe { transpose_strip::<V, V::Real>(from, (turned, rows.size), [rows.size, len, V::LANES]) };
                let mut columns = Axis { size: len * rows.size, ..rows };
                (start[SCRATCH], columns.strides[SCRATCH]) = (0, 1);
                visit(turned, &Rectangle { start, rows: Axis { size: 1, strides: [0; N] }, columns });
            }
        });
    }
    if !loops.transposes(2) {
        return loops
            .for_each(&mut |at| visit(sums, &Rectangle { start: stepped(corner, at, 1), rows, columns: lanes }));
    }
    loops.for_each_strip(V::LANES, &mut |strip, count| {
        for first in (0..rows.size).step_by(RUN) {
            let (mut start, len) =
                (stepped(stepped(corner, strip, 1), rows.strides, first), RUN.min(rows.size - first));
            for row in (0..len).step_by(V::LANES) {
                let sizes = [V::LANES.min(len - row), count, V::LANES];
                // SAFETY: the strip lies within the block, and `turned` holds a run for each lane.
                unsafe {
                    transpose_strip::<V, V::Real>(
                        (sums.add(start[SCRATCH] + row * pitch), pitch),
                        (turned.add(row), RUN),
                        sizes,
                    );
                }
            }
            let (mut across, mut along) = (Axis { size: count, ..lanes }, Axis { size: len, ..rows });
            (start[SCRATCH], across.strides[SCRATCH], along.strides[SCRATCH]) = (0, RUN, 1);
            visit(turned, &Rectangle { start, rows: across, columns: along });
        }
    });
}

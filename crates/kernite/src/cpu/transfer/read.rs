//! From a tensor to scratch memory.

use super::loops::{AXES, Loops, SCRATCH, TENSOR};
use super::transpose::transpose_strip;
use super::{Strided, widen_rows, with_stored};
use crate::backend::Address;
use crate::cpu::simd::Vector;
use crate::op::nest::Axis;
use crate::{DType, Element};

/// Copies a block whose axes have `[scratch, tensor]` strides. With `whole_vectors`, each contiguous run in scratch
/// memory is filled up to a whole number of vectors, with finite values.
///
/// # Safety
/// `from` is valid for reading the block and `to` for writing it, and `V` is the vector that `dtype` is summed in.
pub(in crate::cpu) unsafe fn read<V: Vector>(
    dtype: DType,
    from: Address,
    to: *mut V::Real,
    axes: [Axis<2>; AXES],
    whole_vectors: bool,
) {
    let loops = Loops::new(axes);
    let Loops { lanes, rows, .. } = loops;
    if loops.transposes(if dtype == V::Real::DTYPE { 2 } else { 1 }) {
        with_stored!(dtype, S => loops.for_each_strip(V::LANES, &mut |[scratch, tensor], count| {
            let sizes = [count, rows.size, if whole_vectors { V::LANES } else { count }];
            // SAFETY: the strip lies within the block.
            unsafe {
                let (from, to) = (from.pointer::<S<V>>().add(tensor), to.add(scratch));
                let (pitch, to) = (lanes.strides[TENSOR], (to, rows.strides[SCRATCH]));
                match rows.strides[TENSOR] {
                    1 => transpose_strip::<V, S<V>, 1>((from, pitch), to, sizes),
                    _ => transpose_strip::<V, V::Real, 2>((from.cast(), pitch), to, sizes),
                }
            }
        }));
    } else {
        loops.for_each(&mut |[scratch, tensor]| {
            let start = from.plus(tensor * dtype.size());
            let from = Strided { dtype, start, pitch: rows.strides[TENSOR], step: lanes.strides[TENSOR] };
            // SAFETY: the rows lie within the block.
            unsafe {
                widen_rows::<V>(&from, (to.add(scratch), rows.strides[SCRATCH]), [rows.size, lanes.size], whole_vectors)
            };
        });
    }
}

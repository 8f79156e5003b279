//! From a tensor to scratch memory.

use super::{AXES, Loops, SCRATCH, TENSOR, load_strided, transpose, with_stored};
use crate::DType;
use crate::backend::Address;
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::op::nest::Axis;

/// Copies a block whose axes have `[scratch, tensor]` strides. With `whole_vectors`, each contiguous run in scratch
/// memory is filled up to a whole number of vectors, with finite values.
///
/// # Safety
/// Both sides are valid, and `V` is the vector that `dtype` computes in.
pub(in crate::cpu::conv) unsafe fn read<V: Vector>(
    dtype: DType,
    from: Address,
    to: *mut V::Real,
    axes: [Axis<2>; AXES],
    whole_vectors: bool,
) {
    // SAFETY: the caller's promise.
    unsafe { with_stored!(dtype, S => read_as::<V, S<V>>(from.pointer(), to, &Loops::new(axes), whole_vectors)) }
}

unsafe fn read_as<V: Vector, S: Stored<Wide = V::Real>>(
    from: *const S,
    to: *mut V::Real,
    loops: &Loops<2>,
    whole_vectors: bool,
) {
    let Loops { lanes, rows, .. } = loops;
    if loops.transposes(1) {
        loops.for_each_strip(V::LANES, &mut |[scratch, tensor], count| {
            let sizes = [count, rows.size, if whole_vectors { V::LANES } else { count }];
            // SAFETY: the strip lies within the block.
            unsafe {
                let (from, to) = (from.add(tensor), to.add(scratch));
                transpose::<V, S>((from, lanes.strides[TENSOR]), (to, rows.strides[SCRATCH]), sizes);
            }
        });
    } else {
        loops.for_each(&mut |[scratch, tensor]| {
            // SAFETY: the rows lie within the block.
            unsafe { copy_rows::<V, S>(from.add(tensor), to.add(scratch), *rows, *lanes, whole_vectors) };
        });
    }
}

unsafe fn copy_rows<V: Vector, S: Stored<Wide = V::Real>>(
    from: *const S,
    to: *mut V::Real,
    rows: Axis<2>,
    lanes: Axis<2>,
    whole_vectors: bool,
) {
    let (stride, rest) = (lanes.strides[TENSOR], lanes.size % V::LANES);
    let whole = lanes.size - rest;
    vectorized!(V, {
        for row in 0..rows.size {
            // SAFETY: the caller's promise.
            unsafe {
                let (from, to) = (from.add(row * rows.strides[TENSOR]), to.add(row * rows.strides[SCRATCH]));
                for first in (0..whole).step_by(V::LANES) {
                    load_strided::<V, S>(from.add(first * stride), stride, V::LANES).store(to.add(first));
                }
                if rest > 0 {
                    let value = load_strided::<V, S>(from.add(whole * stride), stride, rest);
                    Stored::store_first(value, to.add(whole), if whole_vectors { V::LANES } else { rest });
                }
            }
        }
    })
}

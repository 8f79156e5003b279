//! Moving blocks between tensors, of any float type and strides, and scratch memory in the type of the arithmetic.

mod finish;
mod read;

pub(super) use finish::{Finish, write};
pub(super) use read::read;

use crate::cpu::simd::{MAX_LANES, Stored, Vector, vectorized};
use crate::op::nest::Axis;

/// A block has four axes of pixels, or three of taps and one of filters, and then channels and groups.
const AXES: usize = 6;

/// Which of an axis's strides is whose. A write has the bias and the residual after these.
const SCRATCH: usize = 0;
const TENSOR: usize = 1;

/// Shorter runs than this are not worth a transposition.
const LEAST_RUN: usize = 3;

/// The loops of a transfer.
struct Loops<const N: usize> {
    /// The axis that is contiguous in scratch memory.
    lanes: Axis<N>,
    /// The axis that is finest in the tensor, besides `lanes`.
    rows: Axis<N>,
    /// The others, from the finest in the tensor. Unused ones have size 1.
    outer: [Axis<N>; AXES],
}

impl<const N: usize> Loops<N> {
    const UNIT: Axis<N> = Axis { size: 1, strides: [0; N] };

    fn new(mut axes: [Axis<N>; AXES]) -> Self {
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
    fn transposes(&self, widest: usize) -> bool {
        let (lanes, rows) = (self.lanes.strides[TENSOR], self.rows.strides[TENSOR]);
        (1..=widest).contains(&rows) && self.rows.size >= LEAST_RUN && (lanes > rows || self.lanes.size == 1)
    }

    /// Calls `visit` with the offsets of each point of the outer axes.
    fn for_each(&self, visit: &mut dyn FnMut([usize; N])) {
        walk(&self.outer, [0; N], visit);
    }

    /// The same, for each strip of at most `width` lanes. The last axis to change is the coarsest in the tensor.
    fn for_each_strip(&self, width: usize, visit: &mut dyn FnMut([usize; N], usize)) {
        let finer = |axis: &Axis<N>| axis.size > 1 && axis.strides[TENSOR] < self.lanes.strides[TENSOR];
        let (inner, outer) = self.outer.split_at(self.outer.partition_point(finer));
        walk(outer, [0; N], &mut |offsets| {
            for first in (0..self.lanes.size).step_by(width) {
                let count = width.min(self.lanes.size - first);
                walk(inner, stepped(offsets, &self.lanes, first), &mut |offsets| visit(offsets, count));
            }
        });
    }
}

#[inline(always)]
fn stepped<const N: usize>(offsets: [usize; N], axis: &Axis<N>, steps: usize) -> [usize; N] {
    std::array::from_fn(|operand| offsets[operand] + steps * axis.strides[operand])
}

fn walk<const N: usize>(axes: &[Axis<N>], offsets: [usize; N], visit: &mut dyn FnMut([usize; N])) {
    match &axes[..axes.partition_point(|axis| axis.size > 1)] {
        [] => visit(offsets),
        [axis] => (0..axis.size).for_each(|index| visit(stepped(offsets, axis, index))),
        [inner @ .., axis] => (0..axis.size).for_each(|index| walk(inner, stepped(offsets, axis, index), visit)),
    }
}

/// The lanes of two vectors that `count` elements at stride 2 take.
#[inline(always)]
fn alternate_lanes<V: Vector>(count: usize) -> (V::Mask, V::Mask) {
    let bits = 0x5555_5555 & ((1u64 << (2 * count)) - 1);
    (V::mask((bits & ((1 << V::LANES) - 1)) as u32), V::mask((bits >> V::LANES) as u32))
}

/// Loads `count` elements that are `stride` apart.
#[inline(always)]
unsafe fn load_strided<V: Vector, S: Stored<Wide = V::Real>>(from: *const S, stride: usize, count: usize) -> V {
    // SAFETY: the caller's promise. Only the type of the arithmetic has its size.
    unsafe {
        if stride == 1 {
            S::load_first(from, count)
        } else if stride == 0 {
            V::of((*from).to_f64())
        } else if stride == 2 && size_of::<S>() == size_of::<V::Real>() {
            let (from, (low, high)) = (from.cast::<V::Real>(), alternate_lanes::<V>(count));
            V::load_masked(from, low).deinterleave(V::load_masked(from.wrapping_add(V::LANES), high)).0
        } else {
            V::gather(from, stride, count)
        }
    }
}

/// Stores `count` elements that are `stride` apart.
#[inline(always)]
unsafe fn store_strided<V: Vector, S: Stored<Wide = V::Real>>(value: V, to: *mut S, stride: usize, count: usize) {
    // SAFETY: the caller's promise. Only the type of the arithmetic has its size.
    unsafe {
        if stride == 1 {
            S::store_first(value, to, count);
        } else if stride == 2 && size_of::<S>() == size_of::<V::Real>() {
            let (to, masks, (low, high)) = (to.cast::<V::Real>(), alternate_lanes::<V>(count), value.interleave(value));
            low.store_masked(to, masks.0);
            high.store_masked(to.wrapping_add(V::LANES), masks.1);
        } else {
            value.scatter(to, stride, count);
        }
    }
}

/// Turns up to one vector's count of `rows`, each of `len` elements, into `len` rows of `width` elements. Those past
/// `rows` are 0.
unsafe fn transpose<V: Vector, S: Stored<Wide = V::Real>>(
    (from, from_pitch): (*const S, usize),
    (to, to_pitch): (*mut V::Real, usize),
    [rows, len, width]: [usize; 3],
) {
    vectorized!(V, {
        for first in (0..len).step_by(V::LANES) {
            let (from, to) = (from.wrapping_add(first), to.wrapping_add(first * to_pitch));
            let count = V::LANES.min(len - first);
            // SAFETY: the caller's promise.
            unsafe {
                if rows == V::LANES && count == V::LANES {
                    transpose_square::<V, S>((from, from_pitch), (to, to_pitch), [V::LANES; 3]);
                } else {
                    transpose_square::<V, S>((from, from_pitch), (to, to_pitch), [rows, count, width]);
                }
            }
        }
    })
}

#[inline(always)]
unsafe fn transpose_square<V: Vector, S: Stored<Wide = V::Real>>(
    (from, from_pitch): (*const S, usize),
    (to, to_pitch): (*mut V::Real, usize),
    [rows, len, width]: [usize; 3],
) {
    let mut square = [V::zero(); MAX_LANES];
    macro_rules! unrolled {
        ($($row:literal)*) => {
            // SAFETY: the caller's promise.
            unsafe {
                $(if $row < V::LANES && $row < rows {
                    square[$row] = S::load_first(from.add($row * from_pitch), len);
                })*
                V::transpose(&mut square);
                $(if $row < V::LANES && $row < len {
                    Stored::store_first(square[$row], to.add($row * to_pitch), width);
                })*
            }
        };
    }
    unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
}

/// Evaluates the body with `S<V>` as the type that `dtype` names, where `V` is the vector that it computes in.
macro_rules! with_stored {
    ($dtype:expr, $S:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F16 => {
                type $S<V> = <<V as Vector>::Real as $crate::cpu::simd::Real>::F16;
                $body
            }
            $crate::DType::BF16 => {
                type $S<V> = <<V as Vector>::Real as $crate::cpu::simd::Real>::BF16;
                $body
            }
            _ => {
                type $S<V> = <V as Vector>::Real;
                $body
            }
        }
    };
}

pub(super) use with_stored;

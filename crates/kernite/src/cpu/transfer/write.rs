//! From scratch memory to a tensor, through the blend and perhaps an epilogue.

use std::mem::MaybeUninit;

use super::loops::{AXES, Loops, SCRATCH, TENSOR};
use super::transpose::transpose_strip;
use super::{Blend, Sides, Strided, Vectors, narrow_rows};
use crate::DType;
use crate::backend::Arg;
use crate::cpu::simd::Vector;
use crate::cpu::split::stepped;
use crate::op::nest::Axis;

/// The vectors that are transposed at a time, and so the longest run of a row.
const RUN: usize = 128;

/// Stores a block of sums, whose axes have `[scratch, target]` strides, through the blend of `target`.
///
/// # Safety
/// `sums` is valid for reading the block, and `target`, of `dtype`, for writing it. The two may be the same.
pub(in crate::cpu) unsafe fn write<V: Vector>(sums: *const V::Real, dtype: DType, target: Arg, axes: [Axis<2>; AXES]) {
    let (rectangles, blend) = (Rectangles::new::<V>(axes, 1), Blend { alpha: target.alpha, beta: target.beta });
    let Sides { rows, columns } = rectangles.sides;
    let mut store = |sums: *const V::Real, start: &[usize; 2], height, len| {
        let from = Vectors::new::<V>(sums.wrapping_add(start[SCRATCH]).cast_mut(), rows[SCRATCH]);
        let start = target.address.plus(start[TENSOR] * dtype.size());
        let to = Strided { dtype, start, pitch: rows[TENSOR], step: columns[TENSOR] };
        // SAFETY: the rectangle is part of the block.
        unsafe { narrow_rows::<V>(&from, &to, [height, len], blend, false) }
    };
    // SAFETY: `sums` holds the block.
    unsafe { rectangles.for_each::<V>(sums, [0; 2], &mut store) }
}

/// A block as rectangles whose rows are contiguous in the sums that come with them, and if possible in the target.
pub(in crate::cpu) struct Rectangles<const N: usize> {
    loops: Loops<N>,
    pub sides: Sides<N>,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    AsTheyLie,
    /// In strips of at most this many lanes, which become rows.
    Transposed(usize),
    /// A few rows that alternate in every tensor, as two or three channels do, leave as one.
    Interleaved,
}

/// Takes the sums, each tensor's offset at a corner, the rows and their length.
type Visit<'a, T, const N: usize> = &'a mut dyn FnMut(*const T, &[usize; N], usize, usize);

impl<const N: usize> Rectangles<N> {
    /// Where rows are short, a transposed rectangle has up to `most` vectors' count of them.
    #[inline(always)]
    pub fn new<V: Vector>(axes: [Axis<N>; AXES], most: usize) -> Self {
        let loops = Loops::new(axes);
        let Loops { lanes, rows, .. } = &loops;
        let alternate = (TENSOR..N).all(|tensor| lanes.strides[tensor] == rows.size * rows.strides[tensor]);
        let (way, mut sides) = if alternate && (2..V::LANES).contains(&rows.size) {
            (Way::Interleaved, Sides { rows: [0; N], columns: rows.strides })
        } else if loops.transposes(2) {
            let (run, mut across) = (RUN.min(rows.size.next_multiple_of(V::LANES)), lanes.strides);
            across[SCRATCH] = run;
            (Way::Transposed(most.min(RUN / run) * V::LANES), Sides { rows: across, columns: rows.strides })
        } else {
            (Way::AsTheyLie, Sides { rows: rows.strides, columns: lanes.strides })
        };
        sides.columns[SCRATCH] = 1;
        Self { loops, sides, way }
    }

    /// # Safety
    /// `sums` is valid for reading the block, and `V` is the vector that this was made for.
    pub unsafe fn for_each<V: Vector>(&self, sums: *const V::Real, corner: [usize; N], visit: Visit<'_, V::Real, N>) {
        let Loops { lanes, rows, .. } = &self.loops;
        let mut turned = MaybeUninit::<[V; RUN]>::uninit();
        let (turned, pitch) = (turned.as_mut_ptr().cast::<V::Real>(), rows.strides[SCRATCH]);
        // A run of `axis`: where it is in the sums, the offsets once it is in `turned`, and its length.
        let run = |at: [usize; N], axis: &Axis<N>, first: usize| {
            let mut start = stepped(stepped(corner, at, 1), axis.strides, first);
            (sums.wrapping_add(std::mem::take(&mut start[SCRATCH])), start, RUN.min(axis.size - first))
        };
        match self.way {
            Way::AsTheyLie => {
                self.loops.for_each(&mut |at| visit(sums, &stepped(corner, at, 1), rows.size, lanes.size))
            }
            Way::Transposed(strip) => self.loops.for_each_strip(strip, &mut |at, count| {
                for (from, start, len) in (0..rows.size).step_by(RUN).map(|first| run(at, rows, first)) {
                    for row in (0..len).step_by(V::LANES) {
                        // SAFETY: the strip lies within the block, and `turned` holds whole vectors for each lane.
                        unsafe {
                            let (from, to) =
                                ((from.add(row * pitch), pitch), (turned.add(row), self.sides.rows[SCRATCH]));
                            transpose_strip::<V, V::Real, 1>(from, to, [V::LANES.min(len - row), count, V::LANES]);
                        }
                    }
                    visit(turned, &start, count, len);
                }
            }),
            Way::Interleaved => self.loops.for_each(&mut |at| {
                for (from, start, len) in (0..lanes.size).step_by(RUN).map(|first| run(at, lanes, first)) {
                    // SAFETY: the rows lie within the block, and `turned` holds a vector for each position of a run.
                    unsafe {
                        transpose_strip::<V, V::Real, 1>((from, pitch), (turned, rows.size), [rows.size, len, V::LANES])
                    };
                    visit(turned, &start, 1, len * rows.size);
                }
            }),
        }
    }
}

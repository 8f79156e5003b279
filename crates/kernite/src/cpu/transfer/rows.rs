//! Rectangles of elements, between a tensor and scratch memory.

use super::element::{Lanes, with_element};
use crate::backend::{Address, Arg};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::{DType, Element};

/// The strides of `N` tensors from row to row of a rectangle, and from column to column.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Sides<const N: usize> {
    pub rows: [usize; N],
    pub columns: [usize; N],
}

/// Rows of a tensor. `pitch` counts the elements between rows, and `step` those between neighbours in a row.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Strided {
    pub dtype: DType,
    pub start: Address,
    pub pitch: usize,
    pub step: usize,
}

impl Strided {
    /// The rows as they lie, if they are neighbours of the vector's own type.
    #[inline(always)]
    pub fn direct<V: Vector>(&self) -> Option<Vectors<V::Real>> {
        (self.dtype == V::Real::DTYPE && self.step == 1).then(|| Vectors::new::<V>(self.start.pointer(), self.pitch))
    }
}

/// Rows of vectors. `pitch` and `stride` count the elements between rows and between vectors, and either may be 0.
/// Any other stride is a vector's length.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Vectors<T> {
    pub start: *mut T,
    pub pitch: usize,
    pub stride: usize,
}

impl<T> Vectors<T> {
    #[inline(always)]
    pub fn new<V: Vector>(start: *mut T, pitch: usize) -> Self {
        Self { start, pitch, stride: V::LANES }
    }

    /// Whether every vector starts on a multiple of its size, as a streamed store needs.
    #[inline(always)]
    pub fn are_aligned<V: Vector>(self) -> bool {
        self.start.cast::<V>().is_aligned() && self.pitch.is_multiple_of(V::LANES)
    }
}

/// A store leaves `alpha * value + beta * old`, and with `beta` 0 does not read.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cpu) struct Blend {
    pub alpha: f64,
    pub beta: f64,
}

impl Blend {
    pub const NONE: Self = Self { alpha: 1.0, beta: 0.0 };

    pub fn of(output: Arg) -> Self {
        Self { alpha: output.alpha, beta: output.beta }
    }

    /// Stores one element.
    ///
    /// # Safety
    /// `to` is valid for reading and writing it.
    #[inline(always)]
    pub unsafe fn store<S: Stored>(self, to: *mut S, value: S::Wide) {
        let mut value = S::Wide::from_f64(self.alpha) * value;
        // SAFETY: the contract says so.
        unsafe {
            if self.beta != 0.0 {
                value += S::Wide::from_f64(self.beta) * S::Wide::from_f64((*to).to_f64());
            }
            *to = S::from_f64(value.to_f64());
        }
    }
}

/// Copies `rows` of `len` elements to scratch memory. With `whole_vectors`, each row is filled up to a whole vector.
///
/// # Safety
/// `from` is valid for reading those elements, and `to` for writing them in rows that are `pitch` apart.
#[inline(never)]
pub(in crate::cpu) unsafe fn widen_rows<V: Vector>(
    from: &Strided,
    (to, pitch): (*mut V::Real, usize),
    [rows, len]: [usize; 2],
    whole_vectors: bool,
) {
    let (step, rest) = (from.step, len % V::LANES);
    let whole = len - rest;
    // The rows of a product's panels are too short for a loop.
    macro_rules! short {
        ($from:ident, $vectors:literal) => {
            // SAFETY: the rows are just so many whole vectors.
            return vectorized!(V, unsafe {
                for row in 0..rows {
                    let vectors = $from.start.add(row * $from.pitch).cast::<[V; $vectors]>().read_unaligned();
                    to.add(row * pitch).cast::<[V; $vectors]>().write_unaligned(vectors);
                }
            })
        };
    }
    match from.direct::<V>() {
        Some(from) if len == 2 * V::LANES => short!(from, 2),
        Some(from) if len == 4 * V::LANES => short!(from, 4),
        _ => {}
    }
    // SAFETY: every vector lies in one of the rows, and the last of a row has only the elements that are left.
    with_element!(from.dtype, T => vectorized!(V, unsafe {
        let from = *from;
        for row in 0..rows {
            let (from, to) = (from.start.pointer::<T>().add(row * from.pitch), to.add(row * pitch));
            for first in (0..whole).step_by(V::LANES) {
                T::load::<V>(from.add(first * step), step, V::LANES).store(to.add(first));
            }
            if rest > 0 {
                let value = T::load::<V>(from.add(whole * step), step, rest);
                Stored::store_first(value, to.add(whole), if whole_vectors { V::LANES } else { rest });
            }
        }
    }))
}

/// Stores `rows` of `len` elements through a blend. With `streams` they may pass the cache, as for [`Vector::stream`].
///
/// # Safety
/// `from` is valid for reading those elements, and `to` for writing them. The two are the same or do not overlap.
#[inline(never)]
pub(in crate::cpu) unsafe fn narrow_rows<V: Vector>(
    from: &Vectors<V::Real>,
    to: &Strided,
    [rows, len]: [usize; 2],
    Blend { alpha, beta }: Blend,
    streams: bool,
) {
    // Whole vectors of the arithmetic's own type get loops with nothing to convert or decide.
    let is_direct = to.direct::<V>().is_some() && len >= V::LANES;
    // A masked store is slow, so a last vector overlaps the one before where storing twice does no harm.
    let overlaps = beta == 0.0 && from.start != to.start.pointer();
    let done = if !is_direct {
        0
    } else if overlaps {
        len.div_ceil(V::LANES)
    } else {
        len / V::LANES
    };
    macro_rules! each {
        (|$value:ident, $at:ident| $store:expr) => {
            // SAFETY: these vectors lie wholly in the rows, and are aligned if they are streamed.
            vectorized!(V, unsafe {
                let (from, start, pitch) = (*from, to.start.pointer::<V::Real>(), to.pitch);
                let (whole, last) = (len / V::LANES, len - V::LANES);
                for row in 0..rows {
                    let (source, target) = (from.start.add(row * from.pitch), start.add(row * pitch));
                    for vector in 0..whole {
                        let $value = V::of(alpha) * V::load(source.add(vector * from.stride));
                        let $at = target.add(vector * V::LANES);
                        $store;
                    }
                    if done > whole {
                        let $value = V::of(alpha) * V::load(source.add(if from.stride == 0 { 0 } else { last }));
                        let $at = target.add(last);
                        $store;
                    }
                }
            })
        };
    }
    match to.direct::<V>().filter(|_| is_direct) {
        None => {}
        Some(_) if beta != 0.0 => each!(|value, at| V::of(beta).mul_add(V::load(at), value).store(at)),
        Some(direct) if streams && len.is_multiple_of(V::LANES) && direct.are_aligned::<V>() => {
            each!(|value, at| value.stream(at))
        }
        Some(_) => each!(|value, at| value.store(at)),
    }
    if done * V::LANES >= len {
        return;
    }
    // SAFETY: every vector lies in one of the rows, and has only the elements that are left of it.
    with_element!(to.dtype, T => vectorized!(V, unsafe {
        let (from, to) = (*from, *to);
        for row in 0..rows {
            for vector in done..len.div_ceil(V::LANES) {
                let (first, from) = (vector * V::LANES, from.start.add(row * from.pitch + vector * from.stride));
                let at = to.start.pointer::<T>().add(row * to.pitch + first * to.step);
                let count = V::LANES.min(len - first);
                let mut value = V::of(alpha) * Stored::load_first(from, count);
                if beta != 0.0 {
                    value = V::of(beta).mul_add(T::load(at, to.step, count), value);
                }
                T::store(value, at, to.step, count);
            }
        }
    }))
}

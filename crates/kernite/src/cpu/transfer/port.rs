//! Vector access to an operand of any type and stride, so that one kernel serves them all.
//!
//! Only the usual case is inlined. The rest is a call for each vector, which still comes near to memory speed.

use super::element::{Lanes, with_element};
use super::transpose::turn;
pub(in crate::cpu) use super::{load_integer, store_integer};
use crate::backend::{Address, Arg};
use crate::cpu::simd::{MAX_LANES, Stored, Vector, order_streams, prefetch, vectorized};
use crate::{DType, Element};

/// With an input of its size, an output this large overflows a usual last-level cache.
pub(in crate::cpu) const STREAMED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    /// Neighbours in the vector's own type.
    Direct,
    /// As `Direct`, for an output too large to stay in the cache.
    Streamed,
    /// One element of the vector's own type, for every lane.
    Repeated,
    /// Another type or step, or a blend.
    Converted,
}

/// An operand as lanes that are `step` elements apart. Offsets count elements.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Port<V: Vector> {
    address: Address,
    dtype: DType,
    access: Access,
    step: usize,
    alpha: V::Real,
    beta: V::Real,
}

impl<V: Vector> Port<V> {
    /// Leaves the input's factor to the kernel. An absent operand gets a port that is never used.
    #[inline(always)]
    pub fn input(arg: Arg, dtype: DType, step: usize) -> Self {
        let access = match step {
            0 if dtype == V::Real::DTYPE => Access::Repeated,
            1 if dtype == V::Real::DTYPE => Access::Direct,
            _ => Access::Converted,
        };
        let (alpha, beta) = (V::Real::from_f64(arg.alpha), V::Real::from_f64(arg.beta));
        Self { address: arg.address, dtype, access, step, alpha, beta }
    }

    /// Stores go through the blend.
    #[inline(always)]
    pub fn output(arg: Arg, dtype: DType, step: usize) -> Self {
        let port = Self::input(arg, dtype, step.max(1));
        if (arg.alpha, arg.beta) == (1.0, 0.0) { port } else { Self { access: Access::Converted, ..port } }
    }

    /// Has an output of `len` elements bypass the cache if it would not stay there, which saves reading it first.
    ///
    /// Each task then ends with [`finish`](Self::finish).
    #[inline(always)]
    pub fn streaming(self, len: usize, inputs: &[Arg]) -> Self {
        let is_in_place = inputs.iter().any(|input| input.address == self.address);
        let streams = self.access == Access::Direct && len * size_of::<V::Real>() >= STREAMED_BYTES && !is_in_place;
        if streams { Self { access: Access::Streamed, ..self } } else { self }
    }

    pub fn streams(&self) -> bool {
        self.access == Access::Streamed
    }

    /// What an input is to be multiplied by.
    #[inline(always)]
    pub fn factor(&self) -> V {
        V::splat(self.alpha)
    }

    /// Puts streamed stores in order with what the thread does next.
    pub fn finish(&self) {
        if self.streams() {
            order_streams();
        }
    }

    /// Scratch memory, to load or store.
    #[inline(always)]
    pub fn plain(memory: *mut V::Real) -> Self {
        Self::input(Arg { address: Address::of(memory), alpha: 1.0, beta: 0.0 }, V::Real::DTYPE, 1)
    }

    /// The first element, if lanes are plain neighbours of the vector's own type.
    #[inline(always)]
    pub fn direct(&self) -> Option<*mut V::Real> {
        matches!(self.access, Access::Direct | Access::Streamed).then(|| self.address.pointer())
    }

    /// This port with what [`direct`](Self::direct) has shown made plain to the compiler, which then drops the rest.
    #[inline(always)]
    pub fn known_direct(&self) -> Self {
        let access = if self.access == Access::Streamed { Access::Streamed } else { Access::Direct };
        Self { access, step: 1, dtype: V::Real::DTYPE, ..*self }
    }

    /// `count` lanes, from `lane` lanes past the offset `start`.
    #[inline(always)]
    pub fn place(&self, start: usize, lane: usize, count: usize) -> Place<'_, V> {
        Place { port: self, offset: start + lane * self.step, count }
    }

    #[inline(always)]
    pub fn prefetch(&self, offset: usize) {
        if self.access != Access::Streamed {
            prefetch(self.address.pointer::<u8>().wrapping_add(offset * self.dtype.size()));
        }
    }

    /// Asks for each cache line of `len` neighbours once.
    #[inline(always)]
    pub fn prefetch_run(&self, offset: usize, len: usize) {
        if self.access != Access::Streamed {
            let start = self.address.pointer::<u8>().wrapping_add(offset * self.dtype.size());
            (0..(len * self.dtype.size()).div_ceil(64)).for_each(|line| prefetch(start.wrapping_add(64 * line)));
        }
    }

    /// The lanes past `count` hold anything.
    ///
    /// # Safety
    /// `count` is from 1 to `V::LANES`, and the operand has that many lanes from `offset`.
    #[inline(always)]
    pub unsafe fn load(&self, offset: usize, count: usize) -> V {
        let own = self.address.pointer::<V::Real>().wrapping_add(offset);
        // SAFETY: `access` is other than `Converted` only for the vector's own type, with the step that it names.
        unsafe {
            if matches!(self.access, Access::Direct | Access::Streamed) {
                Stored::load_first(own, count)
            } else if self.access == Access::Repeated {
                V::splat(*own)
            } else {
                V::from_lanes(&self.load_converted(offset, count))
            }
        }
    }

    /// # Safety
    /// As for [`load`](Self::load). The operand is an output, and no other thread uses those lanes.
    #[inline(always)]
    pub unsafe fn store(&self, offset: usize, count: usize, result: V) {
        let own = self.address.pointer::<V::Real>().wrapping_add(offset);
        // SAFETY: `access` is `Direct` or `Streamed` only for neighbours of the vector's own type.
        unsafe {
            if self.access == Access::Direct {
                Stored::store_first(result, own, count);
            } else if self.access == Access::Streamed {
                store_streamed(result, own, count);
            } else {
                self.store_converted(offset, count, &result.lanes());
            }
        }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    #[cold]
    #[inline(never)]
    unsafe fn load_converted(&self, offset: usize, count: usize) -> [V::Real; MAX_LANES] {
        // SAFETY: `T` is the operand's type, and these are the lanes that are asked for.
        vectorized!(V, unsafe {
            with_element!(self.dtype, T => T::load::<V>(self.address.pointer::<T>().add(offset), self.step, count))
                .lanes()
        })
    }

    /// # Safety
    /// As for [`store`](Self::store).
    #[cold]
    #[inline(never)]
    unsafe fn store_converted(&self, offset: usize, count: usize, result: &[V::Real; MAX_LANES]) {
        // SAFETY: `T` is the operand's type, and the blend reads only the lanes that are written.
        vectorized!(V, unsafe {
            let mut value = V::from_lanes(result) * V::splat(self.alpha);
            if self.beta != V::Real::default() {
                value = V::from_lanes(&self.load_converted(offset, count)).mul_add(V::splat(self.beta), value);
            }
            with_element!(self.dtype, T => T::store(value, self.address.pointer::<T>().add(offset), self.step, count));
        })
    }
}

/// One vector of an operand.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Place<'a, V: Vector> {
    port: &'a Port<V>,
    offset: usize,
    count: usize,
}

impl<V: Vector> Place<'_, V> {
    /// # Safety
    /// As for [`Port::load`], at this place.
    #[inline(always)]
    pub unsafe fn load(self) -> V {
        // SAFETY: the contract is the same.
        unsafe { self.port.load(self.offset, self.count) }
    }

    /// # Safety
    /// As for [`Port::store`], at this place.
    #[inline(always)]
    pub unsafe fn store(self, result: V) {
        // SAFETY: the contract is the same.
        unsafe { self.port.store(self.offset, self.count, result) }
    }

    /// Asks for what lies `distance` elements on.
    #[inline(always)]
    pub fn prefetch(self, distance: usize) {
        self.port.prefetch(self.offset + distance);
    }

    /// `value` with 0 in the lanes that are not part of the operand.
    #[inline(always)]
    pub fn only(self, value: V) -> V {
        if self.count == V::LANES { value } else { V::select(V::first(self.count), value, V::zero()) }
    }
}

/// Evaluates the body for each vector of `len` lanes, with each named port standing for its [`Place`] there.
///
/// The ports come with their first offsets. Whole vectors of direct ports get a loop of their own, with no tests.
macro_rules! for_vectors {
    ($V:ty, [$($port:ident = $start:expr),+], $len:expr, |$lane:pat_param| $body:expr) => {{
        let (len, mut done) = ($len, 0);
        if $($port.direct().is_some())&&+ {
            $(let $port = $port.known_direct();)+
            while done + <$V>::LANES <= len {
                let ($lane, $($port),+) = (done, $($port.place($start, done, <$V>::LANES)),+);
                $body;
                done += <$V>::LANES;
            }
        }
        while done < len {
            let ($lane, $($port),+) = (done, $($port.place($start, done, <$V>::LANES.min(len - done))),+);
            $body;
            done += <$V>::LANES;
        }
    }};
}

pub(in crate::cpu) use for_vectors;

/// # Safety
/// `to` is valid for writing `count` elements, at most one vector's.
#[inline(always)]
unsafe fn store_streamed<V: Vector>(value: V, to: *mut V::Real, count: usize) {
    // SAFETY: only a whole and aligned vector is streamed.
    unsafe {
        if count == V::LANES && to.cast::<V>().is_aligned() { value.stream(to) } else { value.store_first(to, count) }
    }
}

/// Copies `rows` by `columns` elements. `from` has its lanes along a row, and `to` along a column.
///
/// Each port comes with its first offset and the distance between its lines, which are rows for `from`.
///
/// # Safety
/// Those elements are valid for reading in `from` and for writing in `to`, and the two do not overlap.
#[inline(never)]
pub(in crate::cpu) unsafe fn transpose<V: Vector>(
    (from, from_start, from_pitch): (&Port<V>, usize, usize),
    (to, to_start, to_pitch): (&Port<V>, usize, usize),
    [rows, columns]: [usize; 2],
) {
    vectorized!(V, {
        // Streaming a part of a cache line is slow.
        let (direct, streams) = (from.direct().zip(to.direct()), to.streams() && size_of::<V>() == 64);
        for (row, height) in vectors::<V>(rows) {
            for (column, width) in vectors::<V>(columns) {
                let read = from_start + row * from_pitch + column * from.step;
                let write = to_start + column * to_pitch + row * to.step;
                let Some((source, target)) = direct else {
                    turn::<V>(
                        [height, width],
                        // SAFETY: the square is within the rectangle, and `turn` asks only for its rows.
                        #[inline(always)]
                        |line| unsafe { from.load(read + line * from_pitch, width) },
                        // SAFETY: and gives only its columns.
                        #[inline(always)]
                        |line, value| unsafe { to.store(write + line * to_pitch, height, value) },
                    );
                    continue;
                };
                // Rows past the last repeat it, so that the loads need no branch.
                turn::<V>(
                    [V::LANES, width],
                    #[inline(always)]
                    |line| {
                        let at = source.wrapping_add(read + line.min(height - 1) * from_pitch);
                        prefetch(at.wrapping_add(4 * V::LANES));
                        // SAFETY: this is a row of the square.
                        unsafe { Stored::load_first(at, width) }
                    },
                    #[inline(always)]
                    |line, value| {
                        let at = target.wrapping_add(write + line * to_pitch);
                        // SAFETY: this is a column of the square.
                        unsafe {
                            if streams {
                                store_streamed(value, at, height)
                            } else {
                                Stored::store_first(value, at, height)
                            }
                        }
                    },
                );
            }
        }
    })
}

/// The start and the lanes of each vector of `len` elements.
#[inline(always)]
pub(in crate::cpu) fn vectors<V: Vector>(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.div_ceil(V::LANES)).map(move |index| (index * V::LANES, (len - index * V::LANES).min(V::LANES)))
}

//! Vector access to an operand of any type and stride, so that one kernel serves them all.
//!
//! Only the usual case is inlined. The rest is a call for each vector, which still comes near to memory speed.

use half::{bf16, f16};

use super::simd::{MAX_LANES, Stored, Vector, order_streams, prefetch, vectorized};
use crate::backend::{Address, Arg};
use crate::{DType, Element};

/// With an input of its size, an output this large overflows a usual last-level cache.
pub(super) const STREAMED_BYTES: usize = 16 << 20;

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

/// An operand as lanes that are `step` elements apart. Offsets count elements, and `count` lanes must be valid.
#[derive(Clone, Copy)]
pub(super) struct Port<V: Vector> {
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

    /// Puts streamed stores in order with what the thread does next.
    pub fn finish(&self) {
        if self.access == Access::Streamed {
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
    #[inline(always)]
    pub unsafe fn load(&self, offset: usize, count: usize) -> V {
        let own = self.address.pointer::<V::Real>().wrapping_add(offset);
        // SAFETY: the caller's promise.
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

    #[inline(always)]
    pub unsafe fn store(&self, offset: usize, count: usize, result: V) {
        let own = self.address.pointer::<V::Real>().wrapping_add(offset);
        // SAFETY: the caller's promise.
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

    #[cold]
    #[inline(never)]
    unsafe fn load_converted(&self, offset: usize, count: usize) -> [V::Real; MAX_LANES] {
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe { self.widen(offset, count) }.lanes())
    }

    #[cold]
    #[inline(never)]
    unsafe fn store_converted(&self, offset: usize, count: usize, result: &[V::Real; MAX_LANES]) {
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            let mut value = V::from_lanes(result) * V::splat(self.alpha);
            if self.beta != V::Real::default() {
                value = self.widen(offset, count).mul_add(V::splat(self.beta), value);
            }
            self.narrow(offset, count, value);
        })
    }

    #[inline(always)]
    unsafe fn widen(&self, offset: usize, count: usize) -> V {
        let (at, step) = (self.address.plus(offset * self.dtype.size()), self.step);
        // SAFETY: the caller's promise.
        unsafe {
            match (self.dtype, step) {
                (dtype, 1) if dtype == V::Real::DTYPE => V::load_first(at.pointer(), count),
                (DType::F16, 1) => V::load_f16(at.pointer(), count),
                (DType::BF16, 1) => V::load_bf16(at.pointer(), count),
                (DType::F16, _) => V::gather::<f16>(at.pointer(), step, count),
                (DType::BF16, _) => V::gather::<bf16>(at.pointer(), step, count),
                (DType::F32, _) => read_each::<V, f32>(at, step, count, f64::from),
                (DType::F64, _) => read_each::<V, f64>(at, step, count, f64::from),
                (DType::U8, _) => read_each::<V, u8>(at, step, count, f64::from),
                (DType::I32, _) => read_each::<V, i32>(at, step, count, f64::from),
                (DType::I64, _) => read_each::<V, i64>(at, step, count, |value| value as f64),
            }
        }
    }

    #[inline(always)]
    unsafe fn narrow(&self, offset: usize, count: usize, value: V) {
        let (at, step) = (self.address.plus(offset * self.dtype.size()), self.step);
        // Adding this leaves a small whole number in the lowest bits, which unlike a cast is a vector instruction.
        const SHIFT: f64 = (3u64 << 51) as f64;
        let low_bits = |value: f64, least: f64, most: f64| (value.clamp(least, most) + SHIFT).to_bits();
        let whole = V::select(value.is_nan(), V::zero(), value.round());
        // SAFETY: the caller's promise.
        unsafe {
            match (self.dtype, step) {
                (dtype, 1) if dtype == V::Real::DTYPE => value.store_first(at.pointer(), count),
                (DType::F16, 1) => value.store_f16(at.pointer(), count),
                (DType::BF16, 1) => value.store_bf16(at.pointer(), count),
                (DType::F16, _) => value.scatter::<f16>(at.pointer(), step, count),
                (DType::BF16, _) => value.scatter::<bf16>(at.pointer(), step, count),
                (DType::F32, _) => write_each(value, at, step, count, |value| value as f32),
                (DType::F64, _) => write_each(value, at, step, count, |value| value),
                (DType::U8, _) => write_each(whole, at, step, count, |value| low_bits(value, 0.0, 255.0) as u8),
                (DType::I32, _) => {
                    write_each(whole, at, step, count, |value| low_bits(value, i32::MIN.into(), i32::MAX.into()) as i32)
                }
                (DType::I64, _) => write_each(whole, at, step, count, |value| value as i64),
            }
        }
    }
}

/// One vector of an operand.
#[derive(Clone, Copy)]
pub(super) struct Place<'a, V: Vector> {
    port: &'a Port<V>,
    offset: usize,
    count: usize,
}

impl<V: Vector> Place<'_, V> {
    #[inline(always)]
    pub unsafe fn load(self) -> V {
        // SAFETY: the caller's promise.
        unsafe { self.port.load(self.offset, self.count) }
    }

    #[inline(always)]
    pub unsafe fn store(self, result: V) {
        // SAFETY: the caller's promise.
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

pub(super) use for_vectors;

#[inline(always)]
unsafe fn store_streamed<V: Vector>(value: V, to: *mut V::Real, count: usize) {
    // SAFETY: the caller's promise, and the test of alignment.
    unsafe {
        if count == V::LANES && to.cast::<V>().is_aligned() { value.stream(to) } else { value.store_first(to, count) }
    }
}

#[inline(always)]
unsafe fn read_each<V: Vector, T: Element>(at: Address, step: usize, count: usize, widen: impl Fn(T) -> f64) -> V {
    let mut lanes = [V::Real::default(); MAX_LANES];
    // SAFETY: the caller's promise.
    let read = |offset: usize| V::Real::from_f64(widen(unsafe { *at.pointer::<T>().add(offset) }));
    if step == 1 && count == V::LANES {
        (0..V::LANES).for_each(|lane| lanes[lane] = read(lane));
    } else {
        (0..count).for_each(|lane| lanes[lane] = read(lane * step));
    }
    V::from_lanes(&lanes)
}

#[inline(always)]
unsafe fn write_each<V: Vector, T>(value: V, at: Address, step: usize, count: usize, narrow: impl Fn(f64) -> T) {
    let lanes = value.lanes();
    // SAFETY: the caller's promise.
    let write = |lane: usize, offset: usize| unsafe { *at.pointer::<T>().add(offset) = narrow(lanes[lane].to_f64()) };
    if step == 1 && count == V::LANES {
        (0..V::LANES).for_each(|lane| write(lane, lane));
    } else {
        (0..count).for_each(|lane| write(lane, lane * step));
    }
}

/// The element at `offset` of an integer tensor.
#[inline]
pub(super) unsafe fn load_integer(address: Address, dtype: DType, offset: usize) -> i64 {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::U8 => (*address.pointer::<u8>().add(offset)).into(),
            DType::I32 => (*address.pointer::<i32>().add(offset)).into(),
            _ => *address.pointer::<i64>().add(offset),
        }
    }
}

/// Stores the nearest value that the integer tensor can hold.
#[inline]
pub(super) unsafe fn store_integer(address: Address, dtype: DType, offset: usize, value: i64) {
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            DType::U8 => *address.pointer::<u8>().add(offset) = value.clamp(0, 255) as u8,
            DType::I32 => *address.pointer::<i32>().add(offset) = value.clamp(i32::MIN.into(), i32::MAX.into()) as i32,
            _ => *address.pointer::<i64>().add(offset) = value,
        }
    }
}

/// Copies `rows` by `columns` elements. `from` has its lanes along a row, and `to` along a column.
///
/// Each port comes with its first offset and the distance between its lines, which are rows for `from`.
#[inline(never)]
pub(super) unsafe fn transpose<V: Vector>(
    (from, from_start, from_pitch): (&Port<V>, usize, usize),
    (to, to_start, to_pitch): (&Port<V>, usize, usize),
    [rows, columns]: [usize; 2],
) {
    // SAFETY: the caller's promise.
    vectorized!(V, unsafe {
        let (source, target, streams) =
            (from.direct(), to.direct(), to.access == Access::Streamed && V::LANES * size_of::<V::Real>() == 64);
        for (row, height) in vectors::<V>(rows) {
            for (column, width) in vectors::<V>(columns) {
                let read = from_start + row * from_pitch + column * from.step;
                let write = to_start + column * to_pitch + row * to.step;
                let mut block = [V::zero(); MAX_LANES];
                if let (Some(source), Some(target)) = (source, target) {
                    // Loops of a fixed length keep the block in registers.
                    let (across, down) = (V::first(width), V::first(height));
                    for (line, vector) in block[..V::LANES].iter_mut().enumerate() {
                        let at = source.add(read + line.min(height - 1) * from_pitch);
                        prefetch(at.wrapping_add(4 * V::LANES));
                        *vector = if width == V::LANES { V::load(at) } else { V::load_masked(at, across) };
                    }
                    V::transpose(&mut block);
                    for (line, vector) in block[..V::LANES].iter().enumerate() {
                        let at = target.wrapping_add(write + line * to_pitch);
                        match line < width {
                            true if streams => store_streamed(*vector, at, height),
                            true if height == V::LANES => vector.store(at),
                            true => vector.store_masked(at, down),
                            false => {}
                        }
                    }
                } else {
                    let mut lines = block;
                    for (line, vector) in lines[..height].iter_mut().enumerate() {
                        *vector = from.load(read + line * from_pitch, width);
                    }
                    V::transpose(&mut lines);
                    for (line, &vector) in lines[..width].iter().enumerate() {
                        to.store(write + line * to_pitch, height, vector);
                    }
                }
            }
        }
    })
}

/// The start and the lanes of each vector of `len` elements.
#[inline(always)]
pub(super) fn vectors<V: Vector>(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.div_ceil(V::LANES)).map(move |index| (index * V::LANES, (len - index * V::LANES).min(V::LANES)))
}

//! An operand's part of a tile: where it lies, or a channels-last copy of it in scratch.

use super::Block;
use crate::backend::{Address, Arg, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::port::{Port, STREAMED_BYTES, transpose, vectors};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::op::window::ImageStrides;
use crate::{DType, Element};

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub slot: usize,
    pub dtype: DType,
    pub strides: ImageStrides,
    /// Its elements, if it is worth streaming once they are many.
    pub len: usize,
}

/// Pixels whose channels are neighbours. `origin` is where the image's first pixel would be, even outside the block.
#[derive(Clone, Copy)]
pub(super) struct Plane<T> {
    origin: *mut T,
    pub strides: [usize; 3],
}

impl<T> Plane<T> {
    pub const ABSENT: Self = Self { origin: std::ptr::null_mut(), strides: [0; 3] };

    #[inline(always)]
    pub fn at(&self, pixel: [usize; 3]) -> *mut T {
        self.origin.wrapping_add(offset(pixel, self.strides))
    }
}

#[inline(always)]
pub(super) fn offset(pixel: [usize; 3], strides: [usize; 3]) -> usize {
    pixel[0] * strides[0] + pixel[1] * strides[1] + pixel[2] * strides[2]
}

/// Its unsafe methods need the block to lie within the operand and to fit the scratch, which is this thread's. Those
/// that write also need that no other thread uses the block.
pub(super) struct Piece<'a, V: Vector> {
    pub plane: Plane<V::Real>,
    is_staged: bool,
    operand: Operand,
    /// At the tile's image and first channel.
    arg: Arg,
    width: usize,
    block: &'a Block,
}

impl Operand {
    pub fn is_direct<V: Vector>(&self) -> bool {
        self.dtype == V::Real::DTYPE && self.strides.channel == 1
    }

    pub fn streams(&self) -> bool {
        self.len * self.dtype.size() >= STREAMED_BYTES
    }

    pub fn ahead(&self, call: &Call, [image, channel, width]: [usize; 3], block: &Block) -> Ahead {
        let ImageStrides { batch, channel: step, spatial } = self.strides;
        let start = image * batch + channel * step + offset(block.each_ref().map(|range| range.start), spatial);
        let [depth, height, row] = std::array::from_fn(|axis| (block[axis].len(), spatial[axis]));
        let (start, bytes) = (call.args[self.slot].address.plus(start * self.dtype.size()), self.dtype.size());
        Ahead::block(start.offset, bytes, [(width, step), depth, height, row])
    }

    pub fn piece<'a, V: Vector>(
        self,
        call: &Call,
        is_written: bool,
        [image, channel, width]: [usize; 3],
        block: &'a Block,
        scratch: Address,
    ) -> Piece<'a, V> {
        let (arg, start) = (call.args[self.slot], image * self.strides.batch + channel * self.strides.channel);
        let arg = Arg { address: arg.address.plus(start * self.dtype.size()), ..arg };
        let is_staged = !self.is_direct::<V>() || is_written && (self.streams() || (arg.alpha, arg.beta) != (1.0, 0.0));
        let plane = if is_staged {
            let strides = [block[1].len() * block[2].len() * width, block[2].len() * width, width];
            let corner = offset(block.each_ref().map(|range| range.start), strides);
            Plane { origin: scratch.pointer::<V::Real>().wrapping_sub(corner), strides }
        } else {
            Plane { origin: arg.address.pointer(), strides: self.strides.spatial }
        };
        Piece { plane, is_staged, operand: self, arg, width, block }
    }
}

impl<V: Vector> Piece<'_, V> {
    /// Calls `body` with the first pixel and the length of each longest stretch of evenly spaced pixels.
    fn stretches(&self, mut body: impl FnMut([usize; 3], usize)) {
        let (strides, mut block, mut len) = (self.operand.strides.spatial, self.block.clone(), self.block[2].len());
        for axis in [1, 0] {
            if block[axis].len() > 1 && strides[axis] != len * strides[2] {
                break;
            }
            len *= block[axis].len();
            block[axis].end = block[axis].start + 1;
        }
        for depth in block[0].clone() {
            block[1].clone().for_each(|row| body([depth, row, block[2].start], len));
        }
    }

    /// Fills the plane with zeros.
    pub unsafe fn clear(&self) {
        let (width, pitch) = (self.width, self.plane.strides[2]);
        // SAFETY: the plane holds the block.
        self.stretches(|pixel, len| unsafe {
            let first = self.plane.at(pixel);
            if pitch == width {
                return first.write_bytes(0, len * width);
            }
            vectorized!(
                V,
                for pixel in 0..len {
                    for (lane, count) in vectors::<V>(width) {
                        Stored::store_first(V::zero(), first.add(pixel * pitch + lane), count);
                    }
                }
            );
        });
    }

    /// Fills the scratch from the operand, or `outwards` the reverse. A piece that is used where it lies needs neither.
    pub unsafe fn copy(&self, outwards: bool) {
        if !self.is_staged {
            return;
        }
        let (Operand { dtype, strides: ImageStrides { channel, spatial, .. }, .. }, width) = (self.operand, self.width);
        let transposes = channel != 1 && spatial[2] == 1;
        let step = if transposes { 1 } else { channel };
        let port = match outwards {
            true => Port::<V>::output(self.arg, dtype, step).streaming(self.operand.len, &[]),
            false => Port::input(self.arg, dtype, step),
        };
        let is_blended = outwards && (self.arg.alpha, self.arg.beta) != (1.0, 0.0);
        let are_plain_indices = dtype == DType::I32 && channel == 1 && spatial[2] == width && !is_blended;
        // SAFETY: the block lies within the operand and within the scratch.
        self.stretches(|pixel, len| unsafe {
            let (start, copy) = (offset(pixel, spatial), self.plane.at(pixel));
            match (transposes, outwards) {
                _ if are_plain_indices => {
                    convert_indices::<V>(self.arg.address.pointer::<i32>().add(start), copy, len * width, outwards)
                }
                (true, false) => transpose((&port, start, channel), (&Port::plain(copy), 0, width), [width, len]),
                (true, true) => transpose((&Port::plain(copy), 0, width), (&port, start, channel), [len, width]),
                (false, _) => vectorized!(
                    V,
                    for pixel in 0..len {
                        for (lane, count) in vectors::<V>(width) {
                            let (at, copy) =
                                (start + pixel * spatial[2] + lane * channel, copy.add(pixel * width + lane));
                            match outwards {
                                true => port.store(at, count, Stored::load_first(copy, count)),
                                false => Stored::store_first(port.load(at, count), copy, count),
                            }
                        }
                    }
                ),
            }
        });
        port.finish();
    }
}

/// Between `len` indices and the floats that hold them, in loops that the compiler turns into vectors.
///
/// # Safety
/// Both pointers are valid for `len` elements. Floats that go `outwards` are whole numbers that an i32 holds.
unsafe fn convert_indices<V: Vector>(indices: *mut i32, floats: *mut V::Real, len: usize, outwards: bool) {
    // SAFETY: both have `len` elements, and a position converts without overflow.
    vectorized!(V, unsafe {
        if outwards {
            (0..len).for_each(|at| *indices.add(at) = (*floats.add(at)).to_f64().to_int_unchecked());
        } else {
            (0..len).for_each(|at| *floats.add(at) = Stored::from_f64((*indices.add(at)).into()));
        }
    })
}

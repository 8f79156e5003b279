//! Cutting pixels and channels into blocks, and laying out scratch memory.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::Address;

/// `0..len` in pieces of `size`, the last of which may be short.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub len: usize,
    pub size: usize,
}

impl Cut {
    /// The fewest pieces of at most `limit`, as even as multiples of `unit` allow. A piece has at least one unit.
    pub fn at_most(len: usize, limit: usize, unit: usize) -> Self {
        let units = len.div_ceil(unit);
        Self { len, size: (units.div_ceil(units.div_ceil((limit / unit).max(1))) * unit).min(len) }
    }

    pub fn count(self) -> usize {
        self.len.div_ceil(self.size)
    }

    pub fn get(self, index: usize) -> Range<usize> {
        index * self.size..self.len.min((index + 1) * self.size)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count()).map(move |index| self.get(index))
    }
}

/// A box of pixels.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub start: [usize; 4],
    pub size: [usize; 4],
}

impl Block {
    pub fn of(ranges: [Range<usize>; 4]) -> Self {
        Self { start: from_fn(|axis| ranges[axis].start), size: ranges.map(|range| range.len()) }
    }

    /// The place of each row along the outer axes.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let (Self { start, size }, mut next) = (*self, [0; 3]);
        (0..size[0] * size[1] * size[2]).map(move |_| {
            let row = from_fn(|axis| start[axis] + next[axis]);
            next = match next {
                [image, plane, row] if row + 1 < size[2] => [image, plane, row + 1],
                [image, plane, _] if plane + 1 < size[1] => [image, plane + 1, 0],
                [image, ..] => [image + 1, 0, 0],
            };
            row
        })
    }

    pub fn len(&self) -> usize {
        self.size.iter().product()
    }
}

/// Pixels in boxes. Only one axis is cut unevenly, so the pixels of a short box are the first ones of a full box.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocks([Cut; 4]);

impl Blocks {
    pub fn at_most(sizes: [usize; 4], mut limit: usize) -> Self {
        let mut cuts = sizes.map(|len| Cut { len, size: 1 });
        for cut in cuts.iter_mut().rev() {
            *cut = Cut::at_most(cut.len, limit, 1);
            limit /= cut.len;
        }
        Self(cuts)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|cut| cut.count()).product()
    }

    pub fn full(&self) -> Block {
        self.get(0)
    }

    pub fn get(&self, index: usize) -> Block {
        let index = unravel(index, self.0.map(Cut::count));
        Block::of(from_fn(|axis| self.0[axis].get(index[axis])))
    }
}

/// Some channels of some groups.
#[derive(Clone, Debug)]
pub(super) struct Channels {
    pub groups: Range<usize>,
    pub channels: Range<usize>,
}

/// The point with the row-major number `index`.
pub(super) fn unravel<const N: usize>(mut index: usize, sizes: [usize; N]) -> [usize; N] {
    let mut point = [0; N];
    for axis in (0..N).rev().filter(|&axis| sizes[axis] > 1) {
        (point[axis], index) = (index % sizes[axis], index / sizes[axis]);
    }
    point
}

/// Row-major strides, where the innermost is `pitch`.
pub(super) fn row_major<const N: usize>(sizes: [usize; N], pitch: usize) -> [usize; N] {
    from_fn(|axis| sizes[axis + 1..].iter().fold(pitch, |stride, &size| stride.saturating_mul(size)))
}

/// The offset of each point, in row-major order.
pub(super) fn offsets<const N: usize>(sizes: [usize; N], strides: [usize; N]) -> Vec<usize> {
    let repeated = |outer: Vec<usize>, (size, stride): (usize, usize)| {
        outer.into_iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    };
    sizes.into_iter().zip(strides).fold(vec![0], repeated)
}

/// A pitch of at least `len` elements that keeps rows from crowding into a few sets of the cache.
pub(super) fn staggered(len: usize, element_bytes: usize) -> usize {
    if (len * element_bytes).is_multiple_of(512) { len + 64 / element_bytes } else { len }
}

/// A part of some scratch memory.
#[derive(Debug)]
pub(super) struct Part<T = ()> {
    offset: usize,
    holds: PhantomData<fn() -> T>,
}

impl<T> Part<T> {
    pub fn within(&self, scratch: Address) -> *mut T {
        scratch.plus(self.offset).pointer()
    }
}

impl Part {
    pub fn reals<T>(&self, scratch: Address) -> *mut T {
        self.within(scratch).cast()
    }
}

/// Hands out parts of scratch memory, none sharing a pair of cache lines with another.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scratch {
    pub bytes: usize,
}

impl Scratch {
    pub fn one<T>(&mut self) -> Part<T> {
        self.reserve(size_of::<T>())
    }

    pub fn reserve<T>(&mut self, bytes: usize) -> Part<T> {
        let offset = self.bytes;
        self.bytes = offset.saturating_add(bytes.checked_next_multiple_of(128).unwrap_or(usize::MAX));
        Part { offset, holds: PhantomData }
    }

    /// The copy of this layout that belongs to `worker`.
    pub fn of(self, worker: usize, workspace: Address) -> Address {
        workspace.plus(worker * self.bytes)
    }
}

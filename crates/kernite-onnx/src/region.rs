//! Strided parts of a trace's buffers.

use std::cmp::Reverse;

use kernite::{DType, TensorDesc};

use crate::array::element_count;
use crate::error::Result;

/// Some elements of the buffer with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub buffer: usize,
    /// In elements.
    pub offset: usize,
    pub desc: TensorDesc,
}

impl Region {
    pub fn sizes(&self) -> &[usize] {
        self.desc.sizes()
    }

    pub fn len(&self) -> usize {
        self.desc.len()
    }

    /// Each axis that is stepped along, as `(size, stride)`.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.sizes().iter().copied().zip(self.desc.strides().iter().copied()).filter(|&(size, _)| size > 1)
    }

    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(_, stride)| stride == 0)
    }

    /// Whether it names each of a buffer's `len` elements just once.
    pub fn covers(&self, len: usize) -> bool {
        self.len() == len && self.desc.span() == len && !self.is_broadcast()
    }

    /// The axis whose elements are neighbours in memory.
    pub fn innermost(&self) -> Option<usize> {
        self.desc.strides().iter().position(|&stride| stride == 1)
    }

    /// The elements of `to` that stand where this one's stand in `from`, if strides can name them.
    ///
    /// `from` is in this region's buffer, and has the sizes of `to`.
    pub fn relocated(&self, from: &Self, to: &Self) -> Option<Self> {
        if self == from {
            return Some(*to);
        }
        let strides = from.desc.strides().iter().zip(to.desc.strides());
        let mut axes = Vec::from_iter(from.sizes().iter().zip(strides).map(|(&size, (&old, &new))| (size, old, new)));
        axes.retain(|&(size, ..)| size > 1);
        axes.sort_unstable_by_key(|&(_, old, _)| old);
        axes.dedup_by(|outer, inner| {
            let continues = (outer.1, outer.2) == (inner.1 * inner.0, inner.2 * inner.0);
            inner.0 *= if continues { outer.0 } else { 1 };
            continues
        });
        // Strides carry over as long as no index runs off the end of its axis.
        let mut room = Vec::from_iter(axes.iter().map(|&(size, ..)| size - 1));
        let mut moved = |mut distance: usize, times: usize| {
            let mut new_distance = 0;
            for (&(_, old, new), room) in axes.iter().zip(&mut room).rev() {
                let steps = distance.checked_div(old)?;
                *room = room.checked_sub(steps * times)?;
                (distance, new_distance) = (distance % old, new_distance + steps * new);
            }
            (distance == 0).then_some(new_distance)
        };
        let offset = to.offset + moved(self.offset.checked_sub(from.offset)?, 1)?;
        let own = self.sizes().iter().zip(self.desc.strides());
        let strides: Vec<_> =
            own.map(|(&size, &stride)| moved(stride, size.saturating_sub(1))).collect::<Option<_>>()?;
        let desc = TensorDesc::strided(to.desc.dtype(), self.sizes(), &strides).ok()?;
        Some(Self { buffer: to.buffer, offset, desc })
    }
}

/// A row-major tensor within the limit on elements.
pub(crate) fn row_major(dtype: DType, sizes: &[usize]) -> Result<TensorDesc> {
    element_count(sizes)?;
    Ok(TensorDesc::new(dtype, sizes)?)
}

/// A gapless tensor of `sizes` whose axes lie in memory in the order of those of `like`, which has as many.
pub(crate) fn laid_out_like(like: &TensorDesc, dtype: DType, sizes: &[usize]) -> Result<TensorDesc> {
    element_count(sizes)?;
    // An axis that is not stepped along stays with the one before it.
    let keys = like.strides().iter().scan(usize::MAX, |before, &stride| {
        *before = if stride == 0 { *before } else { stride };
        Some(*before)
    });
    let mut order = Vec::from_iter(keys.enumerate());
    order.sort_by_key(|&(_, key)| Reverse(key));
    let (mut strides, mut stride) = (vec![0; sizes.len()], 1);
    for (axis, _) in order.into_iter().rev() {
        strides[axis] = stride;
        stride *= sizes[axis].max(1);
    }
    Ok(TensorDesc::strided(dtype, sizes, &strides)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(buffer: usize, offset: usize, sizes: &[usize], strides: &[usize]) -> Region {
        Region { buffer, offset, desc: TensorDesc::strided(DType::F32, sizes, strides).unwrap() }
    }

    #[test]
    fn a_view_follows_its_buffer_into_a_wider_one() {
        let (from, to) = (region(0, 0, &[6, 4], &[4, 1]), region(1, 3, &[6, 4], &[10, 1]));
        let moved =
            |offset, sizes: &[usize], strides: &[usize]| region(0, offset, sizes, strides).relocated(&from, &to);
        assert_eq!(moved(2, &[2, 2, 3], &[1, 12, 4]), Some(region(1, 5, &[2, 2, 3], &[1, 30, 10])));
        assert_eq!(moved(5, &[3, 7], &[5, 0]), Some(region(1, 14, &[3, 7], &[11, 0])));
        assert_eq!(moved(0, &[24], &[1]), None, "the rows are no longer one run");
        assert_eq!(moved(3, &[2], &[1]), None, "it steps from one row into the next");
    }
}

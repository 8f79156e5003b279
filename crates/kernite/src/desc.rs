//! The shape and layout of a tensor.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::DType;
use crate::error::{Result, ensure, error};

pub(crate) const MAX_RANK: usize = 8;

/// Far beyond any memory, and small enough that engines can multiply by tile sizes without overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize >> (usize::BITS / 8 + 2);

/// An element type, up to eight sizes, and a stride in elements for each.
///
/// Images are always indexed `[batch, channel, spatial..]`. NHWC is a choice of strides:
///
/// ```
/// use kernite::{DType, TensorDesc};
///
/// let nhwc = TensorDesc::new(DType::F32, &[8, 3, 32, 32])?.channels_last();
/// assert_eq!(nhwc.sizes(), [8, 3, 32, 32]);
/// assert_eq!(nhwc.strides(), [3072, 1, 96, 3]);
/// # Ok::<(), kernite::Error>(())
/// ```
///
/// An axis of size 1 is never stepped along, so its stride is always reported as 0.
#[derive(Clone, Copy, Eq)]
pub struct TensorDesc {
    dtype: DType,
    rank: usize,
    sizes: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

// Every call compares and hashes its descriptors, so these two leave out the unused axes.
impl PartialEq for TensorDesc {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let is_same = |axis: usize| self.sizes[axis] == other.sizes[axis] && self.strides[axis] == other.strides[axis];
        self.dtype == other.dtype && self.rank == other.rank && (0..self.rank.min(MAX_RANK)).all(is_same)
    }
}

impl Hash for TensorDesc {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.dtype.hash(state);
        for (size, stride) in self.sizes.iter().zip(&self.strides).take(self.rank) {
            state.write_usize(size ^ stride.rotate_left(usize::BITS / 2));
        }
    }
}

impl TensorDesc {
    /// A row-major tensor without gaps.
    pub fn new(dtype: DType, sizes: &[usize]) -> Result<Self> {
        Ok(Self::strided(dtype, sizes, &vec![0; sizes.len()])?.contiguous())
    }

    /// A tensor with any strides. A stride of 0 repeats an input along that axis.
    pub fn strided(dtype: DType, sizes: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = sizes.len();
        ensure!(rank <= MAX_RANK, "sizes has {rank} axes; the limit is {MAX_RANK}");
        ensure!(strides.len() == rank, "strides has {} axes, but sizes has {rank}", strides.len());
        let elements = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
        let last = sizes
            .iter()
            .zip(strides)
            .try_fold(0usize, |sum, (&size, &stride)| sum.checked_add(size.saturating_sub(1).checked_mul(stride)?));
        ensure!(
            elements.zip(last).is_some_and(|(elements, last)| elements.max(last) <= MAX_ELEMENTS),
            "sizes {sizes:?} reach past the limit of {MAX_ELEMENTS} elements"
        );
        let mut desc = Self { dtype, rank, sizes: [1; MAX_RANK], strides: [0; MAX_RANK] };
        for axis in 0..rank {
            desc.sizes[axis] = sizes[axis];
            desc.strides[axis] = if sizes[axis] > 1 { strides[axis] } else { 0 };
        }
        Ok(desc)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }

    /// The distance in elements between neighbours along each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// The elements from the first to the last in memory, gaps included.
    pub fn span(&self) -> usize {
        if self.is_empty() { 0 } else { 1 + self.axes().map(|(size, stride)| (size - 1) * stride).sum::<usize>() }
    }

    /// [`span`](Self::span) in bytes.
    pub fn span_bytes(&self) -> usize {
        self.span() * self.dtype.size()
    }

    /// The same sizes, row-major and without gaps.
    pub fn contiguous(&self) -> Self {
        self.packed(0..self.rank)
    }

    /// The same sizes without gaps, with axis 1 innermost: NHWC for images, KRSC for filters.
    pub fn channels_last(&self) -> Self {
        if self.rank < 3 { self.contiguous() } else { self.packed([0].into_iter().chain(2..self.rank).chain([1])) }
    }

    /// Whether the tensor is row-major and has no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.is_empty() || *self == self.contiguous()
    }

    /// The same sizes and strides with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..*self }
    }

    /// The same memory with its axes in another order: axis `i` of the result is axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        ensure!(
            order.len() == self.rank && (0..self.rank).all(|axis| order.contains(&axis)),
            "order {order:?} does not name each of the {} axes once",
            self.rank
        );
        let mut desc = *self;
        for (to, &from) in order.iter().enumerate() {
            (desc.sizes[to], desc.strides[to]) = (self.sizes[from], self.strides[from]);
        }
        Ok(desc)
    }

    /// The same elements in the same row-major order under other sizes, if strides can express that.
    pub fn reshape(&self, sizes: &[usize]) -> Result<Self> {
        let mut desc = Self::new(self.dtype, sizes)?;
        ensure!(desc.len() == self.len(), "cannot reshape {self} to {sizes:?}: the element counts differ");
        if self.is_empty() {
            return Ok(desc);
        }
        let mut source = self.axes().rev().filter(|&(size, _)| size > 1);
        let (mut left, mut stride) = (1, 0);
        for axis in (0..desc.rank).rev().filter(|&axis| sizes[axis] > 1) {
            while left % sizes[axis] != 0 {
                let (size, next) = source
                    .next()
                    .filter(|&(_, next)| left == 1 || next == left * stride)
                    .ok_or_else(|| error!(InvalidArgument, "cannot reshape {self} to {sizes:?} without a copy"))?;
                (left, stride) = (left * size, if left == 1 { next } else { stride });
            }
            desc.strides[axis] = stride;
            (left, stride) = (left / sizes[axis], stride * sizes[axis]);
        }
        Ok(desc)
    }

    /// This tensor repeated to fill `sizes`, by NumPy's rule: axes align at the end and those of size 1 stretch.
    pub fn broadcast_to(&self, sizes: &[usize]) -> Result<Self> {
        let extra = sizes.len().checked_sub(self.rank);
        let fits =
            |&extra: &usize| self.sizes().iter().zip(&sizes[extra..]).all(|(&from, &to)| from == to || from == 1);
        let extra =
            extra.filter(fits).ok_or_else(|| error!(InvalidArgument, "cannot broadcast {self} to {sizes:?}"))?;
        Self::strided(self.dtype, sizes, &[&vec![0; extra], self.strides()].concat())
    }

    /// `len` entries of `axis`, and the offset in elements of the one at `start`.
    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<(Self, usize)> {
        ensure!(axis < self.rank, "axis is {axis}, but {self} has {} axes", self.rank);
        ensure!(
            start.checked_add(len).is_some_and(|end| end <= self.sizes[axis]),
            "{len} entries from {start} reach past axis {axis} of {self}"
        );
        let mut desc = *self;
        desc.sizes[axis] = len;
        desc.strides[axis] *= usize::from(len > 1);
        Ok((desc, if desc.is_empty() { 0 } else { start * self.strides[axis] }))
    }

    /// Each axis as `(size, stride)`.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.sizes().iter().copied().zip(self.strides().iter().copied())
    }

    /// Whether neighbouring channels are closer than neighbouring pixels.
    pub(crate) fn has_channels_innermost(&self) -> bool {
        let channel = self.strides[1];
        let mut pixels = self.axes().skip(2).filter(|&(size, _)| size > 1).peekable();
        channel > 0 && pixels.peek().is_some() && pixels.all(|(_, stride)| stride > channel)
    }

    /// A gapless tensor of `sizes` in the layout, NCHW or NHWC, that this one is nearer to.
    pub(crate) fn resized(&self, sizes: &[usize]) -> Result<Self> {
        let desc = Self::new(self.dtype, sizes)?;
        Ok(if self.has_channels_innermost() { desc.channels_last() } else { desc })
    }

    /// Whether strides alone cannot prove that every element has a place of its own.
    pub(crate) fn may_overlap(&self) -> bool {
        let mut axes: [_; MAX_RANK] = std::array::from_fn(|axis| (self.strides[axis], self.sizes[axis]));
        axes.sort_unstable();
        let clear = axes
            .into_iter()
            .filter(|&(_, size)| size > 1)
            .try_fold(1, |span, (stride, size)| (stride >= span).then_some(span + (size - 1) * stride));
        !self.is_empty() && clear.is_none()
    }

    /// Whether both name the same elements in the same order, axes of size 1 aside.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let stepped = |&(size, _): &(usize, usize)| size != 1;
        let both_empty = self.is_empty() && other.sizes() == self.sizes();
        self.dtype == other.dtype && (both_empty || self.axes().filter(stepped).eq(other.axes().filter(stepped)))
    }

    fn packed(&self, outermost_first: impl DoubleEndedIterator<Item = usize>) -> Self {
        let (mut desc, mut stride) = (*self, 1);
        for axis in outermost_first.rev().filter(|&axis| self.sizes[axis] > 1) {
            desc.strides[axis] = stride;
            stride *= self.sizes[axis];
        }
        desc
    }
}

impl fmt::Display for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.sizes())?;
        match self {
            _ if self.is_contiguous() => Ok(()),
            _ if *self == self.channels_last() => f.write_str(" channels-last"),
            _ => write!(f, " with strides {:?}", self.strides()),
        }
    }
}

impl fmt::Debug for TensorDesc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

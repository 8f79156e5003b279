//! A tensor during tracing, and the views of it that cost nothing.

use std::fmt;

use kernite::{DType, TensorDesc};

use crate::array::element_count;
use crate::element::ElementType;
use crate::error::{Result, ensure};
use crate::region::{Region, laid_out_like};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Symbol {
    /// Its type in the model. The region's may be narrower, at the session's precision, or wider.
    pub element: ElementType,
    pub region: Region,
}

impl Symbol {
    pub fn desc(&self) -> &TensorDesc {
        &self.region.desc
    }

    pub fn dtype(&self) -> DType {
        self.desc().dtype()
    }

    pub fn sizes(&self) -> &[usize] {
        self.region.sizes()
    }

    pub fn rank(&self) -> usize {
        self.desc().rank()
    }

    pub fn len(&self) -> usize {
        self.region.len()
    }

    pub fn check_float(&self) -> Result<()> {
        ensure!(Unsupported: self.element.is_float(), "an input is {self}; expected a floating-point type");
        Ok(())
    }

    /// A gapless layout for `sizes`, with its axes in this one's order.
    pub fn layout_for(&self, dtype: DType, sizes: &[usize]) -> Result<TensorDesc> {
        laid_out_like(self.desc(), dtype, sizes)
    }

    fn seen_as(&self, desc: TensorDesc) -> Self {
        Self { region: Region { desc, ..self.region }, ..*self }
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn permuted(&self, order: &[usize]) -> Result<Self> {
        Ok(self.seen_as(self.desc().permute(order)?))
    }

    /// With two axes exchanged.
    pub fn transposed(&self, a: usize, b: usize) -> Result<Self> {
        let swapped = |axis| if axis == a || axis == b { a + b - axis } else { axis };
        self.permuted(&Vec::from_iter((0..self.rank()).map(swapped)))
    }

    /// Under other sizes, if strides can express that. [`Tracer::reshape`](super::Tracer::reshape) copies otherwise.
    pub fn viewed(&self, sizes: &[usize]) -> Result<Self> {
        Ok(self.seen_as(self.desc().reshape(sizes)?))
    }

    /// With axes of size 1 in front, up to `rank`.
    pub fn raised_to(&self, rank: usize) -> Result<Self> {
        self.viewed(&[&vec![1; rank.saturating_sub(self.rank())], self.sizes()].concat())
    }

    /// A list of one value for each entry of `axis`, ready to broadcast among `rank` axes.
    pub fn along(&self, axis: usize, rank: usize) -> Result<Self> {
        self.viewed(&Vec::from_iter((axis..rank).map(|own| if own == axis { self.len() } else { 1 })))
    }

    pub fn broadcast_to(&self, sizes: &[usize]) -> Result<Self> {
        element_count(sizes)?;
        Ok(self.seen_as(self.desc().broadcast_to(sizes)?))
    }

    /// `len` entries of `axis`, from `start`.
    pub fn narrowed(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.sliced(axis, start, 1, len)
    }

    /// `len` entries of `axis`, `step` apart from `start`.
    pub fn sliced(&self, axis: usize, start: usize, step: usize, len: usize) -> Result<Self> {
        let last = len.saturating_sub(1).saturating_mul(step).saturating_add(start);
        ensure!(
            self.sizes().get(axis).is_some_and(|&size| len == 0 || last < size),
            "{len} entries from {start} reach past axis {axis} of {self}"
        );
        let (mut sizes, mut strides) = (self.sizes().to_vec(), self.desc().strides().to_vec());
        let offset = self.region.offset + if len == 0 { 0 } else { start * strides[axis] };
        (sizes[axis], strides[axis]) = (len, if len > 1 { step * strides[axis] } else { 0 });
        let desc = TensorDesc::strided(self.dtype(), &sizes, &strides)?;
        Ok(Self { region: Region { offset: if desc.is_empty() { 0 } else { offset }, desc, ..self.region }, ..*self })
    }

    /// This and `next` as one view, if that continues it along `axis` in the same buffer.
    pub fn continued_by(&self, next: &Self, axis: usize) -> Option<Self> {
        let (size, strides) = (self.sizes()[axis], self.desc().strides());
        let follows = next.region.offset == self.region.offset + size * strides[axis] && strides[axis] > 0;
        let mut sizes = self.sizes().to_vec();
        sizes[axis] += next.sizes()[axis];
        let desc = TensorDesc::strided(self.dtype(), &sizes, strides).ok()?;
        (follows && self.region.buffer == next.region.buffer && strides == next.desc().strides())
            .then(|| self.seen_as(desc))
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.sizes())
    }
}

//! Borrowed tensors: the inputs and outputs of a run.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use crate::backend::PlannedKernel;
use crate::error::{Result, ensure};
use crate::memory::{Allocation, Region};
use crate::{Device, Element, Stream, TensorDesc};

/// A tensor, or a part of one, to read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) scale: f64,
    pub(crate) packing: Option<&'a Packing>,
}

/// The form of a constant operand that one plan's engine computes with.
pub(crate) struct Packing {
    pub kernel: Arc<dyn PlannedKernel>,
    pub allocation: Arc<Allocation>,
    /// The operand that the tensor was packed as.
    pub slot: usize,
}

/// A tensor, or a part of one, to write. No other view shares the memory that it spans.
pub struct ViewMut<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
}

impl<'a> View<'a> {
    pub(crate) fn of(region: Region<'a>) -> Self {
        Self { region, scale: 1.0, packing: None }
    }

    /// Borrows a slice, laid out as `desc` says, for a run on the CPU.
    pub fn from_slice<T: Element>(desc: &TensorDesc, data: &'a [T]) -> Result<Self> {
        Region::of_slice(desc, data.as_ptr(), data.len()).map(Self::of)
    }

    /// Wraps memory that someone else owns: a host pointer for the CPU, a device pointer for CUDA.
    ///
    /// # Safety
    /// The span of `desc` from `pointer` lies in one allocation. Its elements stay valid and unchanged until every run
    /// that reads them has finished on the device. [`ViewMut::from_raw`] says when an output may share them. A custom
    /// kernel's CPU body needs the same of the gaps between them.
    pub unsafe fn from_raw(device: &'a Device, desc: &TensorDesc, pointer: *const u8) -> Result<Self> {
        Region::of_pointer(device, desc, pointer).map(Self::of)
    }

    /// The shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.region.desc
    }

    /// The device that holds it, unless it borrows a slice.
    pub fn device(&self) -> Option<&'a Device> {
        self.region.device()
    }

    /// Has the operation read `factor` times each element. Operations name the inputs that allow it.
    #[must_use]
    pub fn scaled(self, factor: f64) -> Self {
        Self { scale: self.scale * factor, ..self }
    }

    /// `len` entries of `axis`, from `start`.
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self { region: self.region.narrow(axis, start, len)?, packing: None, ..self })
    }

    /// See [`TensorDesc::permute`].
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        self.part(&self.desc().permute(order)?, 0)
    }

    /// See [`TensorDesc::reshape`].
    pub fn reshape(self, sizes: &[usize]) -> Result<Self> {
        self.part(&self.desc().reshape(sizes)?, 0)
    }

    /// Any tensor that lies within this one's span, starting `offset` elements into it.
    pub fn part(self, desc: &TensorDesc, offset: usize) -> Result<Self> {
        Ok(Self { region: self.region.part(desc, offset)?, packing: None, ..self })
    }

    /// The elements in row-major order. Waits for the device's default stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.region.to_vec(None)
    }

    /// Copies the span as it lies in memory, after the work on `stream`.
    pub fn read_bytes(&self, stream: &Stream, target: &mut [u8]) -> Result<()> {
        self.region.read_bytes(Some(stream), target)
    }
}

impl<'a> ViewMut<'a> {
    pub(crate) fn of(region: Region<'a>) -> Self {
        Self { region, alpha: 1.0, beta: 0.0 }
    }

    /// Borrows a slice, laid out as `desc` says, for a run on the CPU.
    pub fn from_slice<T: Element>(desc: &TensorDesc, data: &'a mut [T]) -> Result<Self> {
        Region::of_slice(desc, data.as_mut_ptr(), data.len()).map(Self::of)
    }

    /// Wraps memory that someone else owns: a host pointer for the CPU, a device pointer for CUDA.
    ///
    /// # Safety
    /// The span of `desc` from `pointer` lies in one allocation. Its elements stay valid, and nothing else uses them,
    /// until every run that writes them has finished on the device. [`write`](Self::write),
    /// [`write_bytes`](Self::write_bytes), [`part`](Self::part) and a custom kernel's CPU body need the same of the
    /// gaps between them.
    ///
    /// One exception: the main output of an element-wise operation, dropout, softmax or batch norm may be exactly one
    /// of its inputs, with the same pointer and descriptor.
    ///
    /// ```
    /// use kernite::{DType, Device, TensorDesc, View, ViewMut, op::Activation};
    ///
    /// let (device, desc) = (Device::open("cpu")?, TensorDesc::new(DType::F32, &[2])?);
    /// let mut data = [-1.0f32, 2.0];
    /// let pointer = data.as_mut_ptr().cast::<u8>();
    /// // SAFETY: `data` outlives the run, and an activation may write over its input.
    /// let (x, y) = unsafe { (View::from_raw(&device, &desc, pointer)?, ViewMut::from_raw(&device, &desc, pointer)?) };
    /// device.plan(&Activation::relu().forward(&desc)?)?.run(x, y)?;
    /// assert_eq!(data, [0.0, 2.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    pub unsafe fn from_raw(device: &'a Device, desc: &TensorDesc, pointer: *mut u8) -> Result<Self> {
        Region::of_pointer(device, desc, pointer).map(Self::of)
    }

    /// The shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.region.desc
    }

    /// Has the operation store `alpha * result + beta * old`. With `beta` 0 the old contents are never read.
    #[must_use]
    pub fn blend(self, alpha: f64, beta: f64) -> Self {
        Self { alpha, beta, ..self }
    }

    /// The same elements, to read.
    pub fn view(&self) -> View<'_> {
        View::of(self.region)
    }

    /// A shorter borrow, which leaves this view usable afterwards.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut { ..*self }
    }

    /// `len` entries of `axis`, from `start`.
    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self { region: self.region.narrow(axis, start, len)?, ..self })
    }

    /// The entries of `axis` before `index` and the rest, which must not interleave in memory.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let head = self.region.narrow(axis, 0, index)?;
        let tail = self.region.narrow(axis, index, self.desc().sizes()[axis] - index)?;
        ensure!(
            tail.desc.is_empty() || head.address.offset + head.desc.span_bytes() <= tail.address.offset,
            "the parts of {} along axis {axis} interleave in memory",
            self.desc()
        );
        Ok((Self { region: head, ..self }, Self { region: tail, ..self }))
    }

    /// See [`TensorDesc::permute`].
    pub fn permute(self, order: &[usize]) -> Result<Self> {
        let desc = self.desc().permute(order)?;
        self.part(&desc, 0)
    }

    /// See [`TensorDesc::reshape`].
    pub fn reshape(self, sizes: &[usize]) -> Result<Self> {
        let desc = self.desc().reshape(sizes)?;
        self.part(&desc, 0)
    }

    /// Any tensor that lies within this one's span, starting `offset` elements into it.
    pub fn part(self, desc: &TensorDesc, offset: usize) -> Result<Self> {
        Ok(Self { region: self.region.part(desc, offset)?, ..self })
    }

    /// Stores `values`, which are in row-major order, after the work on the device's default stream.
    pub fn write<T: Element>(&mut self, values: &[T]) -> Result<()> {
        // SAFETY: `self` is the unique borrow.
        unsafe { self.region.write(None, values) }
    }

    /// Replaces the span as it lies in memory, after the work on `stream`.
    pub fn write_bytes(&mut self, stream: &Stream, source: &[u8]) -> Result<()> {
        // SAFETY: `self` is the unique borrow.
        unsafe { self.region.write_bytes(Some(stream), source) }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({})", self.desc())
    }
}

impl fmt::Debug for ViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ViewMut({})", self.desc())
    }
}

impl fmt::Debug for Packing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.allocation.bytes)
    }
}

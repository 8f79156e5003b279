//! Owned device memory, and the unchecked window onto it that views share.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::access::Access;
use crate::backend::{Address, Backend};
use crate::error::{Result, ensure, error};
use crate::{Device, DeviceKind, Element, Stream, TensorDesc};

/// Device memory that is freed on drop.
pub(crate) struct Allocation {
    backend: Arc<dyn Backend>,
    pub address: Address,
    pub bytes: usize,
    pub access: Access,
    /// The stream in whose order it was allocated, where an earlier owner's work may still be queued.
    home: Option<Stream>,
    has_left_home: AtomicBool,
    is_recycled: AtomicBool,
}

impl Allocation {
    pub fn zeroed(backend: &Arc<dyn Backend>, bytes: usize) -> Result<Arc<Self>> {
        Ok(Self::own(backend, backend.driver().allocate(bytes.max(1))?, bytes, None))
    }

    /// Scratch or packed constants, with any contents. Other streams may use it only once `stream` has been waited for.
    pub fn lasting(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        let address = stream.backend().driver().allocate_lasting(stream.queue(), bytes.max(1))?;
        Self::in_order(stream, address, bytes, None)
    }

    /// Memory with any contents, which `stream` can use without a wait.
    pub fn unfilled(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        let may_be_in_use = stream.backend().driver().info().kind == DeviceKind::Cuda && !stream.is_foreign();
        let address = stream.backend().driver().allocate_on(stream.queue(), bytes.max(1))?;
        Self::in_order(stream, address, bytes, may_be_in_use.then(|| stream.clone()))
    }

    fn in_order(stream: &Stream, address: Address, bytes: usize, home: Option<Stream>) -> Result<Arc<Self>> {
        let allocation = Self::own(stream.backend(), address, bytes, home);
        allocation.lend_to(stream).map(|()| allocation)
    }

    fn own(backend: &Arc<dyn Backend>, address: Address, bytes: usize, home: Option<Stream>) -> Arc<Self> {
        let (has_left_home, is_recycled) = (false.into(), true.into());
        Arc::new(Self {
            backend: backend.clone(),
            address,
            bytes,
            access: Access::default(),
            home,
            has_left_home,
            is_recycled,
        })
    }

    /// Has the drop wait for the device and give the memory back to the driver.
    pub fn never_recycle(&self) {
        self.is_recycled.store(false, Ordering::Relaxed);
    }

    /// Must precede each use on `stream`.
    pub fn lend_to(&self, stream: &Stream) -> Result<()> {
        // Its owner may destroy or capture a foreign stream at any time, so nothing can be ordered after it on drop.
        if stream.is_foreign() {
            self.never_recycle();
        }
        let elsewhere = |home: &&Stream| home.queue() != stream.queue() && !self.has_left_home.load(Ordering::Acquire);
        if let Some(home) = self.home.as_ref().filter(elsewhere) {
            self.backend.driver().synchronize(home.queue())?;
            self.has_left_home.store(true, Ordering::Release);
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (driver, bytes) = (self.backend.driver(), self.bytes.max(1));
        // SAFETY: the driver allocated these bytes, and views and recordings keep `self` alive while they use it.
        // `lend_to` has seen every foreign stream that did.
        unsafe {
            if *self.is_recycled.get_mut() {
                driver.recycle(self.address, bytes)
            } else {
                driver.free(self.address, bytes)
            }
        }
    }
}

/// Who keeps a region's memory alive.
#[derive(Clone, Copy)]
pub(crate) enum Owner<'a> {
    Tensor(&'a Device, &'a Arc<Allocation>),
    /// A caller's pointer into a device's memory.
    Foreign(&'a Device),
    /// A caller's slice.
    Host,
}

impl Owner<'_> {
    /// Must precede each use of the memory on `stream`.
    pub fn lend_to(self, stream: &Stream) -> Result<()> {
        match self {
            Self::Tensor(_, allocation) => allocation.lend_to(stream),
            Self::Foreign(_) | Self::Host => Ok(()),
        }
    }
}

/// Memory that is valid for `desc.span()` elements from `address` for as long as `'a`.
#[derive(Clone, Copy)]
pub(crate) struct Region<'a> {
    pub desc: TensorDesc,
    pub address: Address,
    pub owner: Owner<'a>,
}

impl<'a> Region<'a> {
    pub fn of_slice<T: Element>(desc: &TensorDesc, data: *const T, len: usize) -> Result<Self> {
        check_element::<T>(desc)?;
        ensure!(len >= desc.span(), "the slice has {len} elements, but {desc} spans {}", desc.span());
        Ok(Self { desc: *desc, address: Address::of(data), owner: Owner::Host })
    }

    pub fn of_pointer(device: &'a Device, desc: &TensorDesc, pointer: *const u8) -> Result<Self> {
        ensure!(Unsupported: device.kind() != DeviceKind::OpenCl, "OpenCL memory has no pointers");
        ensure!(!pointer.is_null() || desc.is_empty(), "the pointer to {desc} is null");
        ensure!(
            pointer.addr().is_multiple_of(desc.dtype().size()),
            "the pointer {pointer:p} is not aligned to one {}",
            desc.dtype()
        );
        Ok(Self { desc: *desc, address: Address::of(pointer), owner: Owner::Foreign(device) })
    }

    /// The part that `desc` describes, from `offset` elements in.
    pub fn part(self, desc: &TensorDesc, offset: usize) -> Result<Self> {
        ensure!(desc.dtype() == self.desc.dtype(), "cannot view {} as {desc}: the element types differ", self.desc);
        ensure!(
            offset.checked_add(desc.span()).is_some_and(|end| end <= self.desc.span()),
            "{desc} at offset {offset} reaches past the end of {}",
            self.desc
        );
        Ok(Self { desc: *desc, address: self.address.plus(offset * desc.dtype().size()), ..self })
    }

    pub fn narrow(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        let (desc, offset) = self.desc.narrow(axis, start, len)?;
        self.part(&desc, offset)
    }

    pub fn device(&self) -> Option<&'a Device> {
        match self.owner {
            Owner::Tensor(device, _) | Owner::Foreign(device) => Some(device),
            Owner::Host => None,
        }
    }

    pub fn read_bytes(&self, stream: Option<&Stream>, target: &mut [u8]) -> Result<()> {
        self.check_bytes(target.len())?;
        match self.stream(stream)? {
            _ if target.is_empty() => Ok(()),
            Some(stream) => {
                // SAFETY: the region is valid for its span, which is the length of `target`.
                stream.transfer(self.owner.read(), |driver, queue| unsafe { driver.read(queue, self.address, target) })
            }
            None => {
                // SAFETY: as above, and `target` is a unique borrow, so the two do not overlap.
                unsafe { target.as_mut_ptr().copy_from_nonoverlapping(self.address.pointer(), target.len()) };
                Ok(())
            }
        }
    }

    /// # Safety
    /// The region is uniquely borrowed.
    pub unsafe fn write_bytes(&self, stream: Option<&Stream>, source: &[u8]) -> Result<()> {
        self.check_bytes(source.len())?;
        match self.stream(stream)? {
            _ if source.is_empty() => Ok(()),
            // SAFETY: the region is valid for its span, which is the length of `source`.
            Some(stream) => stream
                .transfer(self.owner.written(), |driver, queue| unsafe { driver.write(queue, self.address, source) }),
            None => {
                // SAFETY: as above, and the region is a unique borrow, so the two do not overlap.
                unsafe { source.as_ptr().copy_to_nonoverlapping(self.address.pointer(), source.len()) };
                Ok(())
            }
        }
    }

    pub fn to_vec<T: Element>(self, stream: Option<&Stream>) -> Result<Vec<T>> {
        check_element::<T>(&self.desc)?;
        let mut stored = host_vec(self.desc.span())?;
        self.read_bytes(stream, bytemuck::cast_slice_mut(&mut stored))?;
        if self.desc.is_contiguous() {
            return Ok(stored);
        }
        let mut values = host_vec(self.desc.len())?;
        for_each_offset(&self.desc, |index, offset| values[index] = stored[offset]);
        Ok(values)
    }

    /// # Safety
    /// The region is uniquely borrowed.
    pub unsafe fn write<T: Element>(&self, stream: Option<&Stream>, values: &[T]) -> Result<()> {
        let desc = &self.desc;
        check_element::<T>(desc)?;
        ensure!(values.len() == desc.len(), "the slice has {} elements, but {desc} has {}", values.len(), desc.len());
        ensure!(!desc.may_overlap(), "cannot write to {desc}: it overlaps itself");
        let mut stored;
        let in_memory_order = if desc.is_contiguous() {
            values
        } else {
            stored = host_vec(desc.span())?;
            if desc.span() > desc.len() {
                self.read_bytes(stream, bytemuck::cast_slice_mut(&mut stored))?;
            }
            for_each_offset(desc, |index, offset| stored[offset] = values[index]);
            &stored
        };
        // SAFETY: the region is uniquely borrowed, as this function requires.
        unsafe { self.write_bytes(stream, bytemuck::cast_slice(in_memory_order)) }
    }

    fn check_bytes(&self, bytes: usize) -> Result<()> {
        let span = self.desc.span_bytes();
        ensure!(bytes == span, "the slice has {bytes} bytes, but {} spans {span}", self.desc);
        Ok(())
    }

    /// The stream that a transfer goes through; a host slice needs none.
    fn stream<'s>(&'s self, chosen: Option<&'s Stream>) -> Result<Option<&'s Stream>> {
        let Some(device) = self.device() else { return Ok(None) };
        let stream = chosen.unwrap_or(device.stream());
        ensure!(stream.belongs_to(device), "the tensor is on {}, but the stream is not", device.name());
        self.owner.lend_to(stream)?;
        Ok(Some(stream))
    }
}

fn check_element<T: Element>(desc: &TensorDesc) -> Result<()> {
    ensure!(T::DTYPE == desc.dtype(), "the slice holds {}, but the tensor is {desc}", T::DTYPE);
    Ok(())
}

fn host_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| error!(OutOfMemory, "the host has no room for {len} {}", T::DTYPE))?;
    values.resize(len, T::default());
    Ok(values)
}

/// Calls `visit(row-major index, offset in memory)` for each element of a tensor that is not empty.
fn for_each_offset(desc: &TensorDesc, mut visit: impl FnMut(usize, usize)) {
    let (width, step) = desc.axes().next_back().unwrap_or((1, 0));
    for row in 0..desc.len() / width {
        let (_, start) = desc
            .axes()
            .rev()
            .skip(1)
            .fold((row, 0), |(rest, offset), (size, stride)| (rest / size, offset + rest % size * stride));
        (0..width).for_each(|column| visit(row * width + column, start + column * step));
    }
}

//! Tensors that own their memory.

use std::fmt;
use std::sync::Arc;

use crate::error::ensure;
use crate::memory::{Allocation, Owner, Region};
use crate::{Device, Element, Result, Stream, TensorDesc, View, ViewMut};

/// A block of memory on one device, with a shape and a layout.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc};
///
/// let device = Device::open("cpu")?;
/// let t = Tensor::from_slice(&device, &TensorDesc::new(DType::I32, &[2, 2])?, &[1, 2, 3, 4])?;
/// assert_eq!(t.view().permute(&[1, 0])?.to_vec::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), kernite::Error>(())
/// ```
pub struct Tensor {
    desc: TensorDesc,
    allocation: Arc<Allocation>,
    /// In bytes. Only an alias starts past its allocation's start.
    offset: usize,
    device: Device,
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(device: &Device, desc: &TensorDesc) -> Result<Self> {
        let allocation = Allocation::zeroed(device.backend(), desc.span_bytes())?;
        Ok(Self { desc: *desc, allocation, offset: 0, device: device.clone() })
    }

    /// A tensor to be overwritten on the device's default stream, or on `stream`. Its first contents are unspecified.
    ///
    /// On CUDA it is not zeroed, and may take a dropped tensor's memory in the stream's order, with no wait. The first
    /// use on any other stream then waits for that one.
    pub fn unfilled(device: &Device, desc: &TensorDesc, stream: Option<&Stream>) -> Result<Self> {
        let stream = stream.unwrap_or(device.stream());
        ensure!(stream.belongs_to(device), "the tensor is for {}, but the stream is not", device.name());
        Ok(Self {
            desc: *desc,
            allocation: Allocation::unfilled(stream, desc.span_bytes())?,
            offset: 0,
            device: device.clone(),
        })
    }

    /// A tensor that holds `values`, which are in row-major order whatever the strides of `desc`.
    pub fn from_slice<T: Element>(device: &Device, desc: &TensorDesc, values: &[T]) -> Result<Self> {
        let has_gaps = desc.span() > desc.len();
        let mut tensor = if has_gaps { Self::zeros(device, desc) } else { Self::unfilled(device, desc, None) }?;
        tensor.view_mut().write(values)?;
        Ok(tensor)
    }

    /// A tensor of any type in this one's memory, from `offset` bytes into it, such as a block of an
    /// [arena](crate::arena). The memory lives as long as either.
    ///
    /// # Safety
    /// Borrows no longer keep the two apart. While a run or a transfer writes some bytes through one tensor, neither it
    /// nor any other thread uses them through another.
    #[allow(unsafe_code)]
    pub unsafe fn alias(&self, desc: &TensorDesc, offset: usize) -> Result<Self> {
        let fits = offset.checked_add(desc.span_bytes()).is_some_and(|end| end <= self.desc.span_bytes());
        ensure!(fits, "{desc} at byte {offset} reaches past the end of {}", self.desc);
        let offset = self.offset + offset;
        ensure!(offset.is_multiple_of(desc.dtype().size()), "byte {offset} is not aligned to one {}", desc.dtype());
        Ok(Self { desc: *desc, allocation: self.allocation.clone(), offset, device: self.device.clone() })
    }

    /// The shape and layout.
    pub fn desc(&self) -> &TensorDesc {
        &self.desc
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The whole tensor, as an input.
    pub fn view(&self) -> View<'_> {
        View::of(self.region())
    }

    /// The whole tensor, as an output.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut::of(self.region())
    }

    /// The elements in row-major order. Waits for the device's default stream.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.view().to_vec()
    }

    /// The address of its first element on the CPU or CUDA, for another library. It is valid until the tensor is dropped.
    ///
    /// Kernite cannot know that library's streams, so the drop then waits for the whole device.
    pub fn as_mut_ptr(&mut self) -> Result<*mut u8> {
        ensure!(Unsupported: self.device.kind() != crate::DeviceKind::OpenCl, "OpenCL memory has no pointers");
        self.allocation.never_recycle();
        Ok(self.region().address.pointer())
    }

    fn region(&self) -> Region<'_> {
        let owner = Owner::Tensor(&self.device, &self.allocation);
        Region { desc: self.desc, address: self.allocation.address.plus(self.offset), owner }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({} on {})", self.desc, self.device.name())
    }
}

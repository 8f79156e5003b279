//! Moving arrays between the host's memory and the core's tensors.

use bytes::Bytes;
use kernite::op::Convert;
use kernite::{DType, Device, Launch, PlanCache, Stream, Tensor, TensorDesc, View, ViewMut};

use crate::array::{Array, room_for};
use crate::element::ElementType;
use crate::error::Result;

/// No element needs more.
const ALIGNMENT: usize = 8;

/// Host memory that kernels fill, and that then becomes an array.
pub(crate) struct HostBlock {
    bytes: Vec<u8>,
    /// Where the aligned part starts. Common allocators make it 0.
    start: usize,
    len: usize,
}

impl HostBlock {
    pub fn new(len: usize) -> Result<Self> {
        // Asking first makes a refusal an error. Fresh pages then come zeroed, and are not touched.
        drop(room_for::<u64>(&[len.div_ceil(ALIGNMENT)])?);
        let bytes = vec![0; len + ALIGNMENT];
        Ok(Self { start: bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT, bytes, len })
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.len]
    }

    pub fn into_array(self, dtype: DType, sizes: &[usize]) -> Result<Array> {
        Array::new(ElementType::of(dtype), sizes, Bytes::from(self.bytes).slice(self.start..self.start + self.len))
    }
}

/// `array` as kernels read it: of `dtype`, and aligned.
pub(crate) fn stored(array: &Array, dtype: DType) -> Result<Array> {
    let array = array.converted(ElementType::of(dtype))?;
    if array.as_bytes().as_ptr().addr().is_multiple_of(dtype.size()) {
        return Ok(array);
    }
    let mut block = HostBlock::new(array.as_bytes().len())?;
    block.as_mut_slice().copy_from_slice(array.as_bytes());
    block.into_array(dtype, array.sizes())
}

/// Writes `array` to a gapless tensor of its size.
pub(crate) fn write(array: &Array, mut target: ViewMut<'_>, stream: &Stream) -> Result<()> {
    let array = array.converted(ElementType::of(target.desc().dtype()))?;
    Ok(target.write_bytes(stream, array.as_bytes())?)
}

pub(crate) fn upload(array: &Array, dtype: DType, device: &Device, stream: &Stream) -> Result<Tensor> {
    let mut tensor = Tensor::unfilled(device, &TensorDesc::new(dtype, array.sizes())?, Some(stream))?;
    write(array, tensor.view_mut(), stream)?;
    Ok(tensor)
}

/// Reads a row-major tensor.
pub(crate) fn download(source: View<'_>, element: ElementType, stream: &Stream) -> Result<Array> {
    let mut block = HostBlock::new(source.desc().span_bytes())?;
    source.read_bytes(stream, block.as_mut_slice())?;
    block.into_array(source.desc().dtype(), source.desc().sizes())?.converted(element)
}

/// Copies between tensors of one device.
pub(crate) fn copy(
    from: View<'_>,
    to: ViewMut<'_>,
    (device, plans): (&Device, &PlanCache),
    stream: &Stream,
) -> Result<()> {
    Ok(plans.plan(device, &Convert::new(from.desc(), to.desc())?)?.run_with(Launch::on(stream), from, to)?)
}

/// A row-major copy, on the same device.
pub(crate) fn duplicate(from: View<'_>, on: (&Device, &PlanCache), stream: &Stream) -> Result<Tensor> {
    let mut tensor = Tensor::unfilled(on.0, &from.desc().contiguous(), Some(stream))?;
    copy(from, tensor.view_mut(), on, stream)?;
    Ok(tensor)
}

//! Moving arrays between the host's memory and the core's tensors.

use std::ops::Range;

use bytes::Bytes;
use kernite::op::Convert;
use kernite::{DType, Device, Launch, PlanCache, Stream, Tensor, TensorDesc, View, ViewMut};

use crate::array::{Array, room_for};
use crate::element::ElementType;
use crate::error::Result;
use crate::lease::Lease;
use crate::runtime::Runtime;

/// No element needs more.
const ALIGNMENT: usize = 8;

/// Host memory that kernels fill, and that then becomes an array.
pub(crate) enum HostBlock {
    /// With its aligned part. Common allocators make that start at 0.
    Own(Vec<u8>, Range<usize>),
    Lent(Lease),
}

impl HostBlock {
    pub fn new(len: usize) -> Result<Self> {
        // Asking first makes a refusal an error. Fresh pages then come zeroed, and are not touched.
        drop(room_for::<u64>(&[len.div_ceil(ALIGNMENT)])?);
        let bytes = vec![0; len + ALIGNMENT];
        let start = bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self::Own(bytes, start..start + len))
    }

    /// For what a run gives, and the next run will too. It may hold anything.
    pub fn for_result(runtime: &Runtime, len: usize) -> Result<Self> {
        runtime.results.lend(&runtime.device, len).map_or_else(|| Self::new(len), |lease| Ok(Self::Lent(lease)))
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        match self {
            Self::Own(bytes, aligned) => &mut bytes[aligned.clone()],
            Self::Lent(lease) => lease.as_mut(),
        }
    }

    pub fn into_array(self, dtype: DType, sizes: &[usize]) -> Result<Array> {
        match self {
            Self::Own(bytes, aligned) => Array::new(ElementType::of(dtype), sizes, Bytes::from(bytes).slice(aligned)),
            Self::Lent(lease) => Array::lent(ElementType::of(dtype), sizes, lease),
        }
    }

    /// Reads a row-major tensor of its size.
    pub fn filled_from(mut self, source: View<'_>, element: ElementType, stream: &Stream) -> Result<Array> {
        source.read_bytes(stream, self.as_mut_slice())?;
        self.into_array(source.desc().dtype(), source.desc().sizes())?.converted(element)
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
    HostBlock::new(source.desc().span_bytes())?.filled_from(source, element, stream)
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

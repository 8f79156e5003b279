//! Candle's memory as Kernite's views.

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Layout, Shape, Storage, Tensor};
use kernite::{DType, Element, TensorDesc, View, ViewMut, bf16, f16};

use crate::Result;

const FLOATS: &str = "expected f32, f64, f16 or bf16 tensors";

pub fn view<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<View<'a>> {
    fn of<'a, T: Element>(values: &'a [T], layout: &Layout) -> Result<View<'a>> {
        let desc = TensorDesc::strided(T::DTYPE, layout.dims(), layout.stride())?;
        // An empty tensor may start past the end.
        Ok(View::from_slice(&desc, values.get(layout.start_offset()..).unwrap_or_default())?)
    }
    match storage {
        CpuStorage::F32(values) => of(values, layout),
        CpuStorage::F64(values) => of(values, layout),
        CpuStorage::F16(values) => of(values, layout),
        CpuStorage::BF16(values) => of(values, layout),
        _ => Err(FLOATS.into()),
    }
}

/// Lends `action` a view of each tensor.
pub fn with_views<T>(tensors: &[&Tensor], action: impl FnOnce(&[View<'_>]) -> Result<T>) -> Result<T> {
    let locked: Vec<_> = tensors.iter().map(|tensor| tensor.storage_and_layout()).collect();
    let views = locked.iter().map(|(storage, layout)| match &**storage {
        Storage::Cpu(storage) => view(storage, layout),
        _ => Err("expected tensors on the CPU".into()),
    });
    action(&views.collect::<Result<Vec<_>>>()?)
}

/// A contiguous result, in memory that candle will own.
pub struct Output {
    storage: CpuStorage,
    pub desc: TensorDesc,
}

impl Output {
    /// Zeros of this type and these sizes.
    pub fn like(desc: &TensorDesc) -> Result<Self> {
        let storage = match desc.dtype() {
            DType::F32 => CpuStorage::F32(vec![0.0; desc.len()]),
            DType::F64 => CpuStorage::F64(vec![0.0; desc.len()]),
            DType::F16 => CpuStorage::F16(vec![f16::ZERO; desc.len()]),
            DType::BF16 => CpuStorage::BF16(vec![bf16::ZERO; desc.len()]),
            _ => return Err(FLOATS.into()),
        };
        Ok(Self { storage, desc: desc.contiguous() })
    }

    pub fn view(&self) -> Result<View<'_>> {
        view(&self.storage, &Layout::contiguous(self.desc.sizes()))
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        Ok(match &mut self.storage {
            CpuStorage::F32(values) => ViewMut::from_slice(&self.desc, values)?,
            CpuStorage::F64(values) => ViewMut::from_slice(&self.desc, values)?,
            CpuStorage::F16(values) => ViewMut::from_slice(&self.desc, values)?,
            CpuStorage::BF16(values) => ViewMut::from_slice(&self.desc, values)?,
            _ => return Err(FLOATS.into()),
        })
    }

    pub fn into_parts(self) -> (CpuStorage, Shape) {
        (self.storage, self.desc.sizes().into())
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_storage(Storage::Cpu(self.storage), self.desc.sizes(), BackpropOp::none(), false)
    }
}

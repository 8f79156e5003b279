//! The bytes of a strided tensor, with NaN all around it and in every gap.

use kernite::{Device, Result, Tensor, TensorDesc};

use crate::Array;
use crate::array::{decode, encode};

/// NaN in every floating-point type, and -1 as an index.
const POISON: u8 = 0xff;

/// A multiple of every alignment that an engine can ask for.
const FENCE_BYTES: usize = 256;

pub(crate) struct Fenced {
    pub desc: TensorDesc,
    /// In elements.
    pub start: usize,
    pub bytes: Vec<u8>,
    /// Of each element, in bytes.
    places: Vec<usize>,
}

impl Fenced {
    /// Poison throughout, with the tensor `shift` elements past an aligned address.
    pub fn new(desc: &TensorDesc, shift: usize) -> Self {
        let size = desc.dtype().size();
        let start = FENCE_BYTES / size + shift;
        let places = desc.sizes().iter().zip(desc.strides()).fold(vec![start * size], |outer, (&count, &stride)| {
            outer.iter().flat_map(|&place| (0..count).map(move |at| place + at * stride * size)).collect()
        });
        Self { desc: *desc, start, bytes: vec![POISON; (start + desc.span()) * size + FENCE_BYTES], places }
    }

    pub fn store(&mut self, array: &Array) {
        let dtype = self.desc.dtype();
        for (&place, &value) in self.places.iter().zip(&array.values) {
            encode(dtype, value, &mut self.bytes[place..][..dtype.size()]);
        }
    }

    /// The tensor that `bytes`, a copy of this memory, holds.
    pub fn load(&self, bytes: &[u8]) -> Array {
        let dtype = self.desc.dtype();
        let values = self.places.iter().map(|&place| decode(dtype, &bytes[place..][..dtype.size()])).collect();
        Array { sizes: self.desc.sizes().into(), values }
    }

    /// The first element outside the tensor that `bytes` has changed, counted from the tensor's start.
    pub fn stray_write(&self, bytes: &[u8]) -> Option<isize> {
        let (size, mut outside) = (self.desc.dtype().size(), bytes.to_vec());
        if self.desc.span() == self.desc.len() {
            outside[self.start * size..][..self.desc.span_bytes()].fill(POISON);
        } else {
            self.places.iter().for_each(|&place| outside[place..][..size].fill(POISON));
        }
        outside.iter().position(|&byte| byte != POISON).map(|place| (place / size) as isize - self.start as isize)
    }

    /// `bytes` of poison for a workspace, which has no elements to speak of.
    pub fn workspace(bytes: usize, shift: usize) -> Result<Self> {
        let (desc, start) = (TensorDesc::new(kernite::DType::U8, &[bytes])?, FENCE_BYTES + shift);
        Ok(Self { desc, start, bytes: vec![POISON; start + bytes + FENCE_BYTES], places: Vec::new() })
    }

    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        let dtype = self.desc.dtype();
        let mut tensor = Tensor::zeros(device, &TensorDesc::new(dtype, &[self.bytes.len() / dtype.size()])?)?;
        tensor.view_mut().write_bytes(device.stream(), &self.bytes)?;
        Ok(tensor)
    }
}

pub(crate) fn download(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; tensor.desc().span_bytes()];
    tensor.view().read_bytes(tensor.device().stream(), &mut bytes)?;
    Ok(bytes)
}

//! Named arrays on the host, in PyTorch's layouts, and their safetensors files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use kernite::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

use crate::error::{Result, ensure, error};
use crate::format::Format;
use crate::{files, room};

/// PyTorch's one integer among a batch norm's state.
pub(crate) const BATCH_COUNT: &str = "num_batches_tracked";

/// A row-major array of f32.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub(crate) sizes: Vec<usize>,
    pub(crate) values: Vec<f32>,
}

impl Array {
    /// `values` must fill `sizes`.
    pub fn new(sizes: &[usize], values: Vec<f32>) -> Result<Self> {
        let len = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        ensure!(Model: len == Some(values.len()), "{} values do not fill sizes {sizes:?}", values.len());
        Ok(Self { sizes: sizes.into(), values })
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The elements.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The elements, to change.
    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }
}

/// A model's parameters and statistics, under the names and in the layouts of PyTorch's `state_dict`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights(pub(crate) BTreeMap<String, Array>);

impl Weights {
    /// Reads a safetensors file of f32, f64, f16 or bf16.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path).map_err(|error| error.in_file(path.display()))
    }

    /// Writes a safetensors file of f32, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        files::replace(path.as_ref(), &self.to_bytes()?)
    }

    /// The array of this name.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.0.get(name)
    }

    /// The array of this name, to change.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut Array> {
        self.0.get_mut(name)
    }

    /// Adds or replaces an array.
    pub fn insert(&mut self, name: &str, array: Array) {
        self.0.insert(name.into(), array);
    }

    /// Every array, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.0.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The values of an array that must be there with these sizes.
    pub(crate) fn values(&self, name: &str, sizes: &[usize]) -> Result<&[f32]> {
        let array = self.get(name).ok_or_else(|| error!(Model, "the weights have no {name}"))?;
        ensure!(Model: array.sizes == sizes, "{name} has sizes {:?}, but the model needs {sizes:?}", array.sizes);
        Ok(&array.values)
    }

    /// The size of all the values.
    pub(crate) fn bytes(&self) -> usize {
        self.0.values().map(|array| size_of_val(array.values())).sum()
    }

    pub(crate) fn try_clone(&self) -> Result<Self> {
        room::require(self.bytes(), "a copy of the weights").map(|()| self.clone())
    }

    /// As [`load`](Self::load), without naming the file in an error of its contents.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        ensure!(Model: !path.is_dir(), "it is a folder; give it to --model, or name the safetensors file in it");
        Format::Safetensors.expect(path)?;
        Self::from_bytes(&files::read(path)?)
    }

    /// The bytes that [`save`](Self::save) writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        encode(self.iter().map(|(name, array)| (name.to_owned(), array)).collect(), ("format", "pt"))
    }

    /// As [`load`](Self::load), from the bytes of such a file.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes).map_err(|cause| error!(Model, "not whole safetensors: {cause}"))?;
        let count: usize = file.iter().map(|(_, tensor)| tensor.data().len() * 8 / tensor.dtype().bitsize()).sum();
        room::require(count * size_of::<f32>(), "the weights")?;
        let mut weights = Self::default();
        for (name, tensor) in file.iter() {
            let values = match tensor.dtype() {
                Dtype::F32 => decode(tensor.data(), f32::from_le_bytes),
                Dtype::F64 => decode(tensor.data(), |bytes| f64::from_le_bytes(bytes) as f32),
                Dtype::F16 => decode(tensor.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
                Dtype::BF16 => decode(tensor.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
                Dtype::I64 => decode(tensor.data(), |bytes| i64::from_le_bytes(bytes) as f32),
                other => return Err(error!(Model, "{name} holds {other:?}; expected F32, F64, F16 or BF16")),
            };
            weights.insert(name, Array::new(tensor.shape(), values)?);
        }
        Ok(weights)
    }
}

fn decode<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| value(bytes)).collect()
}

/// A safetensors file. It has one entry of metadata, since the order of several would vary from run to run.
pub(crate) fn encode(arrays: Vec<(String, &Array)>, (key, note): (&str, &str)) -> Result<Vec<u8>> {
    require_room_to_encode(arrays.iter().map(|(_, array)| *array))?;
    let stored = arrays.iter().map(|(name, array)| (name, Stored { array, is_count: name.ends_with(BATCH_COUNT) }));
    safetensors::serialize(stored, Some([(key.into(), note.into())].into()))
        .map_err(|cause| error!(Io, "cannot encode the weights: {cause}"))
}

/// For the file, and the bytes of one array beside it.
pub(crate) fn require_room_to_encode<'a>(arrays: impl Iterator<Item = &'a Array>) -> Result<()> {
    let sizes: Vec<_> = arrays.map(|array| size_of_val(array.values())).collect();
    room::require(sizes.iter().sum::<usize>() + sizes.iter().max().unwrap_or(&0), "saving the weights")
}

struct Stored<'a> {
    array: &'a Array,
    is_count: bool,
}

impl safetensors::View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        if self.is_count { Dtype::I64 } else { Dtype::F32 }
    }

    fn shape(&self) -> &[usize] {
        &self.array.sizes
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let values = self.array.values.iter();
        Cow::Owned(match self.is_count {
            true => values.flat_map(|&count| (count as i64).to_le_bytes()).collect(),
            false => values.flat_map(|value| value.to_le_bytes()).collect(),
        })
    }

    fn data_len(&self) -> usize {
        self.array.values.len() * self.dtype().bitsize() / 8
    }
}

/// Transposes each `rows` by `columns` matrix in `values`: channels by pixels gives channels-last, and back.
pub(crate) fn transposed<T: Copy>(values: &[T], rows: usize, columns: usize) -> Cow<'_, [T]> {
    if rows == 1 || columns == 1 {
        return values.into();
    }
    let mut result = Vec::with_capacity(values.len());
    for matrix in values.chunks(rows * columns) {
        (0..columns).for_each(|column| result.extend(matrix[column..].iter().step_by(columns)));
    }
    result.into()
}

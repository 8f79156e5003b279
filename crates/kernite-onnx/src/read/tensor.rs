//! Turns the tensors of a file into arrays, wherever and however their values are stored.

use bytes::Bytes;

use super::files::{COPIED_BYTES, Files};
use super::survey::{LFS_POINTER, LFS_SIGNATURE};
use crate::array::{Array, element_count, room_for};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::sizes_from;
use crate::proto::{SparseTensorProto, TensorProto};

/// The memory that sparse tensors and expanded functions may add to that of the file's own values.
const MAX_ADDED_BYTES: usize = 1 << 30;
const EXTERNAL: i32 = 1;

pub(super) struct Tensors<'a> {
    files: &'a mut Files,
    /// The bytes that may yet be copied.
    allowance: usize,
}

impl<'a> Tensors<'a> {
    pub fn new(files: &'a mut Files, file_bytes: usize) -> Self {
        // One byte of a varint becomes at most eight.
        Self { files, allowance: file_bytes.saturating_mul(8).saturating_add(MAX_ADDED_BYTES) }
    }

    /// Accounts for a copy before it is made.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        ensure!(bytes <= self.allowance, "the model expands past the limit of 1 GiB of sparse or repeated data");
        self.allowance -= bytes;
        Ok(())
    }

    pub fn dense(&mut self, tensor: &TensorProto) -> Result<Array> {
        self.read(tensor).map_err(|error| error.within(format_args!("the tensor {:?}", tensor.name)))
    }

    fn read(&mut self, tensor: &TensorProto) -> Result<Array> {
        let element = ElementType::from_code(tensor.data_type.into())?;
        let sizes = sizes_from("its shape", &tensor.dims)?;
        let needed = element_count(&sizes)?.saturating_mul(element.size());
        let array = if tensor.data_location == EXTERNAL {
            Array::new(element, &sizes, self.external(tensor, needed)?)?
        } else if !tensor.raw_data.is_empty() {
            Array::new(element, &sizes, tensor.raw_data.clone())?
        } else {
            return self.listed(tensor, element, &sizes);
        };
        if element == ElementType::Bool {
            self.spend(needed)?;
            Array::collect(element, &sizes, array.as_bytes().iter().map(|&byte| byte.min(1)))
        } else if needed < COPIED_BYTES {
            self.spend(needed)?;
            Array::new(element, &sizes, Bytes::copy_from_slice(array.as_bytes()))
        } else {
            Ok(array)
        }
    }

    /// Values that are stored one by one, in the field for their type.
    fn listed(&mut self, tensor: &TensorProto, element: ElementType, sizes: &[usize]) -> Result<Array> {
        use ElementType::*;
        let held = match element {
            F32 => tensor.float_data.len(),
            F64 => tensor.double_data.len(),
            I64 => tensor.int64_data.len(),
            U32 | U64 => tensor.uint64_data.len(),
            F16 | BF16 | I8 | I16 | I32 | U8 | U16 | Bool => tensor.int32_data.len(),
        };
        let count = element_count(sizes)?;
        ensure!(held == count, "{element}{sizes:?} takes {count} values, but its data has {held}");
        self.spend(count * element.size())?;
        let narrow = tensor.int32_data.iter().copied();
        match element {
            F32 => Array::from_vec(sizes, tensor.float_data.clone()),
            F64 => Array::from_vec(sizes, tensor.double_data.clone()),
            I64 => Array::from_vec(sizes, tensor.int64_data.clone()),
            U32 | U64 => Array::from_ints(element, sizes, tensor.uint64_data.iter().map(|&value| value as i64)),
            F16 | BF16 => Array::collect(element, sizes, narrow.map(|bits| bits as u16)),
            Bool => Array::collect(element, sizes, narrow.map(|value| u8::from(value != 0))),
            I8 | I16 | I32 | U8 | U16 => Array::from_ints(element, sizes, narrow.map(i64::from)),
        }
    }

    fn external(&mut self, tensor: &TensorProto, needed: usize) -> Result<Bytes> {
        let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key: &str| {
            let parse = |text: &String| text.trim().parse().map_err(|_| error!("its data's {key} is {text:?}"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or_else(|| error!("its data is external, but has no location"))?;
        let offset: usize = number("offset")?.unwrap_or(0);
        let length = number("length")?.filter(|&length| length != 0).unwrap_or(needed);
        let file = self.files.external(location)?;
        ensure!(!file.starts_with(LFS_SIGNATURE), "{location} is {LFS_POINTER}");
        let end = offset.saturating_add(length);
        ensure!(end <= file.len(), "its data ends at byte {end} of {location}, which has only {}", file.len());
        Ok(file.slice(offset..end))
    }

    pub fn sparse(&mut self, tensor: &SparseTensorProto) -> Result<Array> {
        let (Some(values), Some(indices)) = (&tensor.values, &tensor.indices) else {
            return Err(error!("a sparse tensor lacks its values or its indices"));
        };
        let (values, indices) = (self.dense(values)?, self.dense(indices)?);
        let sizes = sizes_from("a sparse tensor's shape", &tensor.dims)?;
        let (count, width) = (element_count(&sizes)?, values.element_type().size());
        let flat = [count];
        let axes: &[usize] = match *indices.sizes() {
            [held] if held == values.len() => &flat,
            [held, rank] if held == values.len() && rank == sizes.len() && rank > 0 => &sizes,
            _ => return Err(error!("a sparse tensor of sizes {sizes:?} has values {values} and indices {indices}")),
        };
        self.spend(count.saturating_mul(width))?;
        let mut bytes = room_for(&[count * width])?;
        bytes.resize(count * width, 0);
        for (index, value) in indices.ints()?.chunks(axes.len()).zip(values.as_bytes().chunks(width)) {
            let is_inside = index.iter().zip(axes).all(|(&index, &size)| (0..size as i64).contains(&index));
            ensure!(is_inside, "a sparse tensor of sizes {sizes:?} has a value at {index:?}");
            let at = index.iter().zip(axes).fold(0, |at, (&index, size)| at * size + index as usize);
            bytes[at * width..][..width].copy_from_slice(value);
        }
        Array::new(values.element_type(), &sizes, bytes.into())
    }
}

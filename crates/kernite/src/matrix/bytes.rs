//! Matrices as bytes.

use super::Matrix;
use crate::error::{Result, error};
use crate::{DType, Device, Tensor, TensorDesc};

/// The order of a matrix's values in a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Column after column.
    #[default]
    ColumnMajor,
    /// Row after row.
    RowMajor,
}

impl Order {
    fn layout(self, dtype: DType, rows: usize, columns: usize) -> Result<TensorDesc> {
        TensorDesc::strided(dtype, &[rows, columns], &if self == Self::RowMajor { [columns, 1] } else { [1, rows] })
    }
}

impl Matrix {
    /// Reads a little-endian i32 row count, an i32 column count, and then the f32 values, column after column.
    ///
    /// The payload must have exactly the length that the counts imply, which is checked before any allocation.
    pub fn from_bytes(device: &Device, bytes: &[u8]) -> Result<Self> {
        Self::from_bytes_in(device, bytes, Order::default())
    }

    /// As [`from_bytes`](Self::from_bytes), in the order given, which the format does not record.
    pub fn from_bytes_in(device: &Device, bytes: &[u8], order: Order) -> Result<Self> {
        let ([rows, columns, ..], _) = bytes.as_chunks() else {
            return Err(error!(InvalidArgument, "{} bytes cannot hold the row and column counts", bytes.len()));
        };
        let count = |name: &str, count: i32| {
            usize::try_from(count)
                .map_err(|_| error!(InvalidArgument, "the {name} count is {count}; expected 0 or more"))
        };
        let (rows, columns) =
            (count("row", i32::from_le_bytes(*rows))?, count("column", i32::from_le_bytes(*columns))?);
        let desc = order.layout(DType::F32, rows, columns)?;
        Tensor::from_payload(device, &desc, &bytes[8..], cfg!(target_endian = "big")).map(Self)
    }

    /// What [`from_bytes`](Self::from_bytes) reads. An f64 matrix is rounded to f32.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.to_bytes_in(Order::default())
    }

    /// As [`to_bytes`](Self::to_bytes), in the order given.
    pub fn to_bytes_in(&self, order: Order) -> Result<Vec<u8>> {
        let count = |count: usize| {
            i32::try_from(count)
                .map_err(|_| error!(Unsupported, "the byte format cannot count {count} rows or columns"))
        };
        let counts = [count(self.rows())?, count(self.columns())?].map(i32::to_le_bytes);
        let view = self.oriented(order == Order::ColumnMajor)?;
        let values = match self.desc().dtype() {
            DType::F64 => view.to_vec::<f64>()?.into_iter().map(|value| value as f32).collect(),
            _ => view.to_vec()?,
        };
        Ok(counts.into_iter().chain(values.into_iter().map(f32::to_le_bytes)).flatten().collect())
    }

    /// Reads a `.npy` file of two axes, in f32 or f64 and in either order: see [`Tensor::from_npy`].
    pub fn from_npy(device: &Device, file: &[u8]) -> Result<Self> {
        Self::from_tensor(Tensor::from_npy(device, file)?)
    }

    /// The bytes of a `.npy` file, which records the order.
    pub fn to_npy(&self, order: Order) -> Result<Vec<u8>> {
        let desc = order.layout(self.desc().dtype(), self.rows(), self.columns())?;
        let mut ordered = Self(Tensor::zeros(self.device(), &desc)?);
        self.copy_into(&mut ordered)?;
        ordered.view().to_npy()
    }
}

//! A matrix type over tensors and the tuned product.

mod arithmetic;
mod bytes;
mod product;

pub use bytes::Order;
pub use product::Product;

use crate::error::{Result, ensure};
use crate::{DType, Device, Element, PlanCache, Tensor, TensorDesc, View, ViewMut};

static PLANS: PlanCache = PlanCache::new();

/// An f32 or f64 matrix on any device.
///
/// Each operation gives a new matrix, and has an `_into` form that replaces the contents of a given one. Every call
/// looks its plan up, and runs on the device's default stream.
///
/// ```
/// use kernite::{Device, Matrix};
///
/// let device = Device::open("auto")?;
/// let a = Matrix::from_rows(&device, &[[1.0f32, 2.0], [3.0, 4.0]])?;
/// let b = a.product(&a)?.subtract(&a.scale(5.0)?)?;
/// assert_eq!(b.to_vec::<f32>()?, [2.0, 0.0, 0.0, 2.0]);
/// assert_eq!((a.sum()?, a.argmax()?), (10.0, (1, 1)));
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Debug)]
pub struct Matrix(Tensor);

impl Matrix {
    /// A row-major matrix of zeros.
    pub fn zeros(device: &Device, dtype: DType, rows: usize, columns: usize) -> Result<Self> {
        Tensor::zeros(device, &checked(TensorDesc::new(dtype, &[rows, columns])?)?).map(Self)
    }

    /// The matrix that holds `values`, row after row.
    pub fn from_slice<T: Element>(device: &Device, rows: usize, columns: usize, values: &[T]) -> Result<Self> {
        let desc = checked(TensorDesc::new(T::DTYPE, &[rows, columns])?)?;
        ensure!(values.len() == desc.len(), "{} values cannot fill {rows} rows of {columns}", values.len());
        Tensor::from_slice(device, &desc, values).map(Self)
    }

    /// The matrix with these rows, which must be of one length.
    pub fn from_rows<T: Element>(device: &Device, rows: &[impl AsRef<[T]>]) -> Result<Self> {
        let (columns, mut values) = (rows.first().map_or(0, |row| row.as_ref().len()), Vec::new());
        for (index, row) in rows.iter().map(AsRef::as_ref).enumerate() {
            ensure!(row.len() == columns, "row {index} has {} values, but row 0 has {columns}", row.len());
            values.extend_from_slice(row);
        }
        Self::from_slice(device, rows.len(), columns, &values)
    }

    /// Takes a tensor of two axes, in any layout.
    pub fn from_tensor(tensor: Tensor) -> Result<Self> {
        checked(*tensor.desc()).map(|_| Self(tensor))
    }

    /// The tensor that holds the values.
    pub fn into_tensor(self) -> Tensor {
        self.0
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.desc().sizes()[0]
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.desc().sizes()[1]
    }

    /// The type, the sizes and the layout.
    pub fn desc(&self) -> &TensorDesc {
        self.0.desc()
    }

    /// The device that holds the values.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The matrix as the input of any plan.
    pub fn view(&self) -> View<'_> {
        self.0.view()
    }

    /// The matrix as the output of any plan.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        self.0.view_mut()
    }

    /// The values, row after row.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.0.to_vec()
    }

    /// The matrix, or its transpose, as an input.
    fn oriented(&self, is_transposed: bool) -> Result<View<'_>> {
        self.view().permute(if is_transposed { &[1, 0] } else { &[0, 1] })
    }

    /// A new matrix of this type and device, as `fill` leaves it.
    fn made(&self, sizes: &[usize], fill: impl FnOnce(&mut Self) -> Result<()>) -> Result<Self> {
        let mut result = Self::zeros(self.device(), self.desc().dtype(), sizes[0], sizes[1])?;
        fill(&mut result).map(|()| result)
    }

    /// Checks that this can be the operand `name` beside `first`.
    fn fits(&self, name: &str, sizes: &[usize], first: &Self) -> Result<()> {
        let ([rows, columns], dtype) = ([self.rows(), self.columns()], self.desc().dtype());
        ensure!(self.desc().sizes() == sizes, "{name} is {rows} x {columns}; expected {} x {}", sizes[0], sizes[1]);
        ensure!(Unsupported: dtype == first.desc().dtype(), "{name} is {dtype}; expected {}", first.desc().dtype());
        let (here, there) = (self.device(), first.device());
        ensure!(here == there, "{name} is on {}; expected it on {}", here.name(), there.name());
        Ok(())
    }
}

fn checked(desc: TensorDesc) -> Result<TensorDesc> {
    ensure!(desc.rank() == 2, "a matrix has 2 axes, but this is {desc}");
    ensure!(Unsupported: matches!(desc.dtype(), DType::F32 | DType::F64), "a matrix is f32 or f64, but this is {desc}");
    Ok(desc)
}

//! The matrix product.

use super::{Matrix, PLANS};
use crate::op::MatMul;
use crate::{Result, View};

/// `alpha * a b + beta * c`, where `a` and `b` may each be transposed. f32 is strict: it never uses TF32.
///
/// ```
/// use kernite::{Device, Matrix, Product};
///
/// let device = Device::open("auto")?;
/// let (a, mut c) = (Matrix::from_rows(&device, &[[3.0, 4.0]])?, Matrix::from_rows(&device, &[[100.0]])?);
/// Product::new(&a, &a).transpose_b(true).alpha(2.0).beta(1.0).compute_into(&mut c)?;
/// assert_eq!(c.to_vec::<f64>()?, [150.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Product<'a> {
    a: &'a Matrix,
    b: &'a Matrix,
    transpose_a: bool,
    transpose_b: bool,
    alpha: f64,
    beta: f64,
}

impl<'a> Product<'a> {
    /// `a b`.
    pub fn new(a: &'a Matrix, b: &'a Matrix) -> Self {
        Self { a, b, transpose_a: false, transpose_b: false, alpha: 1.0, beta: 0.0 }
    }

    /// Takes the transpose of `a`.
    pub fn transpose_a(self, transpose_a: bool) -> Self {
        Self { transpose_a, ..self }
    }

    /// Takes the transpose of `b`.
    pub fn transpose_b(self, transpose_b: bool) -> Self {
        Self { transpose_b, ..self }
    }

    /// The factor of the product, 1 by default.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The factor of what the result held before. At 0, the default, that is never read.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The product as a new matrix.
    pub fn compute(self) -> Result<Matrix> {
        self.a.made(self.operation()?.0.output().sizes(), |result| self.beta(0.0).compute_into(result))
    }

    /// Blends the product into `result`.
    pub fn compute_into(self, result: &mut Matrix) -> Result<()> {
        let (product, a, b) = self.operation()?;
        result.fits("the result", product.output().sizes(), self.a)?;
        let plan = PLANS.plan(self.a.device(), &product.with_output(result.desc())?)?;
        plan.run(a, b, result.view_mut().blend(self.alpha, self.beta))
    }

    fn operation(self) -> Result<(MatMul, View<'a>, View<'a>)> {
        let (a, b) = (self.a.oriented(self.transpose_a)?, self.b.oriented(self.transpose_b)?);
        Ok((MatMul::new(a.desc(), b.desc())?, a, b))
    }
}

impl Matrix {
    /// The matrix product. [`Product`] adds transposes, alpha and beta.
    pub fn product(&self, other: &Self) -> Result<Self> {
        Product::new(self, other).compute()
    }

    /// As [`product`](Self::product), into `result`.
    pub fn product_into(&self, other: &Self, result: &mut Self) -> Result<()> {
        Product::new(self, other).compute_into(result)
    }
}

//! Element-wise operations and reductions.

use super::{Matrix, PLANS};
use crate::error::{Result, ensure};
use crate::op::{Binary, BinaryFn, Convert, Fill, Reduce, Reduction};
use crate::{DType, Tensor, TensorDesc, View};

/// Defines an operation that keeps the shape, both as a new value and into a given result.
macro_rules! both_forms {
    ($($(#[$doc:meta])* $new:ident, $into:ident($($name:ident: $type:ty),*) = |$this:ident, $out:ident| $body:expr;)*) => {$(
        $(#[$doc])*
        pub fn $new(&self, $($name: $type),*) -> Result<Self> {
            self.made(self.desc().sizes(), |result| self.$into($($name,)* result))
        }

        #[doc = concat!("As [`", stringify!($new), "`](Self::", stringify!($new), "), into `result`.")]
        pub fn $into(&self, $($name: $type,)* result: &mut Self) -> Result<()> {
            result.fits("the result", self.desc().sizes(), self)?;
            let ($this, $out) = (self, result);
            $body
        }
    )*};
}

impl Matrix {
    both_forms! {
        /// The same values.
        copy, copy_into() = |a, out| out.assign(a.view(), 1.0);
        /// Each value times `factor`.
        scale, scale_into(factor: f64) = |a, out| out.assign(a.view(), factor);
        /// Each value plus `term`.
        add_scalar, add_scalar_into(term: f64) = |a, out| a.copy_into(out).and_then(|()| out.fill(term, 1.0));
        /// The sum of each pair of values.
        add, add_into(other: &Self) = |a, out| out.combine(BinaryFn::Add, a, a.partner(other)?);
        /// The difference of each pair of values.
        subtract, subtract_into(other: &Self) = |a, out| out.combine(BinaryFn::Subtract, a, a.partner(other)?);
        /// The product of each pair of values. For the matrix product, see [`product`](Self::product).
        multiply, multiply_into(other: &Self) = |a, out| out.combine(BinaryFn::Multiply, a, a.partner(other)?);
        /// Row `i` times `factors[i]`. `factors` is one row or one column.
        scale_rows, scale_rows_into(factors: &Self) =
            |a, out| out.combine(BinaryFn::Multiply, a, a.vector(factors, [a.rows(), 1])?);
        /// Column `j` times `factors[j]`. `factors` is one row or one column.
        scale_columns, scale_columns_into(factors: &Self) =
            |a, out| out.combine(BinaryFn::Multiply, a, a.vector(factors, [1, a.columns()])?);
    }

    /// The rows as columns. A [`Product`](super::Product) transposes with no copy.
    pub fn transpose(&self) -> Result<Self> {
        self.made(&[self.columns(), self.rows()], |result| self.transpose_into(result))
    }

    /// As [`transpose`](Self::transpose), into `result`.
    pub fn transpose_into(&self, result: &mut Self) -> Result<()> {
        result.fits("the result", &[self.columns(), self.rows()], self)?;
        result.assign(self.oriented(true)?, 1.0)
    }

    /// Sets every value to 0.
    pub fn clear(&mut self) -> Result<()> {
        self.fill(0.0, 0.0)
    }

    /// The sum of the values, signs included.
    pub fn sum(&self) -> Result<f64> {
        let sum = self.reduce(Reduction::Sum, self.desc().dtype())?;
        Ok(if sum.desc().dtype() == DType::F64 { sum.to_vec::<f64>()?[0] } else { sum.to_vec::<f32>()?[0].into() })
    }

    /// The row and column of the greatest value, signs included. The first NaN wins, and else the first of equals,
    /// counted row after row.
    pub fn argmax(&self) -> Result<(usize, usize)> {
        self.position(Reduction::ArgMaximum)
    }

    /// As [`argmax`](Self::argmax), for the least value.
    pub fn argmin(&self) -> Result<(usize, usize)> {
        self.position(Reduction::ArgMinimum)
    }

    fn assign(&mut self, source: View<'_>, factor: f64) -> Result<()> {
        let plan = PLANS.plan(self.device(), &Convert::new(source.desc(), self.desc())?)?;
        plan.run(source, self.view_mut().blend(factor, 0.0))
    }

    /// `value + kept * old`.
    fn fill(&mut self, value: f64, kept: f64) -> Result<()> {
        PLANS.plan(self.device(), &Fill::new(self.desc(), 1.0)?)?.run(self.view_mut().blend(value, kept))
    }

    fn combine(&mut self, function: BinaryFn, a: &Self, b: View<'_>) -> Result<()> {
        PLANS.plan(self.device(), &Binary::new(function, a.desc(), b.desc(), self.desc())?)?.run(
            a.view(),
            b,
            self.view_mut(),
        )
    }

    fn partner<'a>(&self, other: &'a Self) -> Result<View<'a>> {
        other.fits("the other matrix", self.desc().sizes(), self).map(|()| other.view())
    }

    /// `factors` as a matrix of `sizes`, whether it is a row or a column.
    fn vector<'a>(&self, factors: &'a Self, sizes: [usize; 2]) -> Result<View<'a>> {
        let is_transposed = factors.desc().sizes() == [sizes[1], sizes[0]];
        factors.fits("factors", if is_transposed { factors.desc().sizes() } else { &sizes }, self)?;
        factors.oriented(is_transposed)
    }

    fn reduce(&self, reduction: Reduction, dtype: DType) -> Result<Tensor> {
        let mut result = Tensor::zeros(self.device(), &TensorDesc::new(dtype, &[1, 1])?)?;
        PLANS
            .plan(self.device(), &Reduce::new(reduction, self.desc(), result.desc())?)?
            .run(self.view(), result.view_mut())?;
        Ok(result)
    }

    fn position(&self, search: Reduction) -> Result<(usize, usize)> {
        ensure!(
            !self.desc().is_empty(),
            "a {} x {} matrix has no greatest or least value",
            self.rows(),
            self.columns()
        );
        let index = self.reduce(search, DType::I64)?.to_vec::<i64>()?[0] as usize;
        Ok((index / self.columns(), index % self.columns()))
    }
}

//! How near to the reference a result must be.

use kernite::{Algorithm, DType};

use super::Operand;
use crate::{Array, indices, rounded};

/// The error that a result may have, in roundings of some magnitude.
#[derive(Clone, Copy, Debug)]
pub struct Accuracy {
    /// The type whose accumulator the work is done in, or `None` for no error at all.
    computed_as: Option<DType>,
    terms: f64,
    each_alone: bool,
    tf32: bool,
}

impl Accuracy {
    /// The reference, rounded to the output's type. Only a blend may add an error.
    pub const EXACT: Self = Self { computed_as: None, terms: 0.0, each_alone: true, tf32: false };

    /// Errors are measured against the largest result, or against `terms` if that is larger.
    pub fn of_largest(input: DType, terms: f64) -> Self {
        Self { computed_as: Some(input), terms, each_alone: false, tf32: false }
    }

    /// Errors are measured against each result itself, or against `terms` if that is larger.
    pub fn of_each(input: DType, terms: f64) -> Self {
        Self { each_alone: true, ..Self::of_largest(input, terms) }
    }

    /// Measures errors against `terms` at the least.
    #[must_use]
    pub fn at_least(self, terms: f64) -> Self {
        Self { terms: self.terms.max(terms), ..self }
    }

    /// For sums of `count` products of values from -1 to 1.
    pub fn of_products(input: DType, count: usize, tf32: bool) -> Self {
        Self { tf32: tf32 && input == DType::F32, ..Self::of_largest(input, (count as f64).sqrt() / 2.0) }
    }
}

pub(super) struct Expectation {
    stored: Array,
    dtype: DType,
    accuracy: Accuracy,
    /// The least magnitude that errors are measured against.
    floor: f64,
}

impl Expectation {
    pub fn new(output: &Operand, stored: Array, accuracy: Accuracy) -> Self {
        let dtype = output.desc.dtype();
        let blends = (output.alpha, output.beta) != (1.0, 0.0);
        let computed_as = accuracy.computed_as.or(blends.then_some(dtype));
        let largest = if accuracy.each_alone { 0.0 } else { stored.magnitude() };
        let floor = largest.max(accuracy.terms * output.alpha.abs()).max(output.beta.abs() * output.values.magnitude());
        Self { stored, dtype, accuracy: Accuracy { computed_as, ..accuracy }, floor }
    }

    fn tolerance(&self, algorithm: Option<Algorithm>) -> f64 {
        let Some(computed_as) = self.accuracy.computed_as.filter(|_| self.dtype.is_float()) else { return 0.0 };
        let arithmetic: f64 = match computed_as {
            _ if self.accuracy.tf32 => 3e-3,
            DType::F64 => 1e-12,
            _ => 2e-5,
        };
        // Two units of rounding: one is the store's, and the other leaves room for the arithmetic.
        let storage = match self.dtype {
            DType::F16 => 1e-3,
            DType::BF16 => 8e-3,
            DType::F32 => 2e-7,
            _ => 0.0,
        };
        // Winograd and FFT transform in the accumulator's type and round to the stored one once, at the end. So they
        // magnify the arithmetic's error alone. For bf16 that makes 2^-8 + 10 x 2e-5, which is within the storage's
        // bound.
        let magnified = if algorithm.is_none_or(|family| family == Algorithm::ImplicitGemm) { 1.0 } else { 10.0 };
        (arithmetic * magnified).max(storage)
    }

    /// Says which elements are wrong, if any are.
    pub fn mismatch(&self, got: &Array, algorithm: Option<Algorithm>) -> Option<String> {
        // Below this, f16 has only subnormal numbers.
        let floor = self.floor.max(if self.dtype == DType::F16 { 1e-4 } else { 1e-30 });
        let tolerance = self.tolerance(algorithm);
        let is_wrong = |(&got, &want): (&f64, &f64)| {
            let is_near = want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(floor);
            !(is_near || got == rounded(self.dtype, want) || got.is_nan() && want.is_nan())
        };
        let pairs = || got.values.iter().zip(&self.stored.values);
        let count = Some(pairs().filter(|&pair| is_wrong(pair)).count()).filter(|&count| count > 0)?;
        let wrong = indices(&got.sizes).zip(pairs()).filter(|&(_, pair)| is_wrong(pair));
        let shown: Vec<_> = wrong
            .enumerate()
            .filter(|&(rank, _)| rank < 3 || rank == count - 1)
            .map(|(_, (index, (got, want)))| format!("{index:?} is {got:.6e}, not {want:.6e}"))
            .collect();
        let (total, allowed) = (got.values.len(), tolerance * floor);
        Some(format!("has {count} of {total} wrong (allowed {allowed:.1e}): {}", shown.join("; ")))
    }
}

//! Batch normalisation.

use crate::Array;

/// What a batch is normalised by. Both have size 1 on the reduced axes.
#[derive(Clone, Debug)]
pub struct Statistics {
    /// The mean.
    pub mean: Array,
    /// `1 / sqrt(variance + epsilon)`.
    pub inverse_deviation: Array,
}

/// The gradients of a batch norm.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each is that of the operand it names")]
pub struct BatchNormGradients {
    pub x: Array,
    pub scale: Array,
    pub bias: Array,
}

pub(super) fn mean(x: &Array, sizes: &[usize]) -> Array {
    let sums = x.sum(sizes);
    sums.map(|sum| sum / (x.values.len() / sums.values.len()) as f64)
}

impl Statistics {
    /// The mean and the biased variance of `x`, over the axes where `sizes` has 1.
    pub fn moments(x: &Array, sizes: &[usize]) -> (Array, Array) {
        let centre = mean(x, sizes);
        let variance = mean(&x.zip(&centre, |x, centre| (x - centre).powi(2)), sizes);
        (centre, variance)
    }

    /// From a mean and a variance.
    pub fn new(mean: &Array, variance: &Array, epsilon: f64) -> Self {
        Self { mean: mean.clone(), inverse_deviation: variance.map(|variance| 1.0 / (variance + epsilon).sqrt()) }
    }

    pub(super) fn standardised(&self, x: &Array) -> Array {
        x.zip(&self.mean, |x, mean| x - mean).zip(&self.inverse_deviation, |x, inverse| x * inverse)
    }

    /// The normalised, scaled and shifted `x`.
    pub fn forward(&self, x: &Array, scale: &Array, bias: &Array) -> Array {
        self.standardised(x).zip(scale, |x, scale| x * scale).zip(bias, |x, bias| x + bias)
    }

    /// The gradients, with the statistics taken as constants if `frozen` and otherwise as those of `x`.
    pub fn backward(&self, x: &Array, dy: &Array, scale: &Array, frozen: bool) -> BatchNormGradients {
        let standard = self.standardised(x);
        let weighted = dy.zip(&standard, |dy, x| dy * x);
        let through_statistics = standard
            .zip(&mean(&weighted, &scale.sizes), |x, slope| x * slope)
            .zip(&mean(dy, &scale.sizes), |part, offset| part + offset);
        let inner = if frozen { dy.clone() } else { dy.zip(&through_statistics, |dy, part| dy - part) };
        let x = inner.zip(&scale.zip(&self.inverse_deviation, |scale, inverse| scale * inverse), |dy, gain| dy * gain);
        BatchNormGradients { x, scale: weighted.sum(&scale.sizes), bias: dy.sum(&scale.sizes) }
    }
}

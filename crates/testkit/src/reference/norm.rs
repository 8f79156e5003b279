//! Layer and RMS norm. A group norm is a layer norm once its channels are two axes.

use super::batch_norm::mean;
use super::{BatchNormGradients, Statistics};
use crate::Array;

/// A norm over the axes where `sizes` has 1.
#[derive(Clone, Debug)]
pub struct Norm {
    /// The sizes of the statistics.
    pub sizes: Vec<usize>,
    /// Whether the mean is taken out.
    pub is_centered: bool,
    /// What is added to the variance.
    pub epsilon: f64,
}

impl Norm {
    /// What `x` is normalised by.
    pub fn statistics(&self, x: &Array) -> Statistics {
        let (centre, variance) = match self.is_centered {
            true => Statistics::moments(x, &self.sizes),
            false => (Array::filled(&self.sizes, 0.0), mean(&x.map(|x| x * x), &self.sizes)),
        };
        Statistics::new(&centre, &variance, self.epsilon)
    }

    /// The gradients, given the `statistics` of `x`. The scale has size 1 on the axes that it does not vary along.
    pub fn backward(&self, statistics: &Statistics, x: &Array, dy: &Array, scale: &Array) -> BatchNormGradients {
        let (standard, inner) = (statistics.standardised(x), dy.zip(scale, |dy, scale| dy * scale));
        let slope = mean(&inner.zip(&standard, |dy, x| dy * x), &self.sizes);
        let offset = mean(&inner, &self.sizes).map(|offset| if self.is_centered { offset } else { 0.0 });
        let through_statistics = standard.zip(&slope, |x, slope| x * slope).zip(&offset, |part, offset| part + offset);
        BatchNormGradients {
            x: inner
                .zip(&through_statistics, |dy, part| dy - part)
                .zip(&statistics.inverse_deviation, |dx, by| dx * by),
            scale: dy.zip(&standard, |dy, x| dy * x).sum(&scale.sizes),
            bias: dy.sum(&scale.sizes),
        }
    }
}

//! The layers that a [`Model`](crate::Model) is made of.

mod custom;
mod kind;
mod options;

use std::sync::Arc;

use serde::Serialize;

pub(crate) use custom::Role;
pub use custom::{Custom, Init, Parameter};
pub(crate) use kind::{DEFAULT_EPSILON, Kind};
pub use options::{BatchNorm, Conv, Linear, Lrn, Pair, Pool};

use crate::{Optimizer, Shape};

/// One layer, with its name and how it is trained. [`Conv`], [`Linear`], [`BatchNorm`] and [`Lrn`] convert into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Layer {
    pub(crate) kind: Kind,
    pub(crate) name: Option<String>,
    pub(crate) tuning: Tuning,
}

/// How a layer is trained. What it leaves open comes from the block around it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Tuning {
    pub optimizer: Option<Optimizer>,
    pub rate_factor: Option<f64>,
    pub frozen: Option<bool>,
}

impl Tuning {
    pub fn within(self, outer: Self) -> Self {
        Self {
            optimizer: self.optimizer.or(outer.optimizer),
            rate_factor: self.rate_factor.or(outer.rate_factor),
            frozen: self.frozen.or(outer.frozen),
        }
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen == Some(true)
    }
}

impl Layer {
    pub(crate) fn of(kind: Kind) -> Self {
        Self { kind, name: None, tuning: Tuning::default() }
    }

    /// The maximum of each window. The first of equal maxima takes the gradient.
    pub fn max_pool(pool: Pool) -> Self {
        Self::of(Kind::MaxPool(pool))
    }

    /// The mean of each window, padding included.
    pub fn average_pool(pool: Pool) -> Self {
        Self::of(Kind::AveragePool(pool))
    }

    /// The maximum of each channel.
    pub fn global_max_pool() -> Self {
        Self::of(Kind::GlobalMaxPool {})
    }

    /// The mean of each channel.
    pub fn global_average_pool() -> Self {
        Self::of(Kind::GlobalAveragePool {})
    }

    /// Undoes the latest max pool that is not yet undone: each value goes to where that maximum was.
    pub fn unpool() -> Self {
        Self::of(Kind::Unpool {})
    }

    /// Repeats each pixel `factor` times along each axis.
    pub fn upsample(factor: impl Into<Pair>) -> Self {
        Self::of(Kind::Upsample { factor: factor.into() })
    }

    /// Enlarges each side `factor` times, as PyTorch's `bilinear` does without `align_corners`.
    pub fn upsample_bilinear(factor: impl Into<Pair>) -> Self {
        Self::of(Kind::UpsampleBilinear { factor: factor.into() })
    }

    /// Resizes bilinearly to the height and width of what an earlier layer gave: see [`output_of`](Self::output_of).
    pub fn resize_like(layer: &str) -> Self {
        Self::of(Kind::Resize { like: layer.into() })
    }

    /// Normalises the channels at each position, and scales and shifts each channel.
    pub fn layer_norm(epsilon: f64) -> Self {
        Self::of(Kind::LayerNorm { epsilon: Some(epsilon) })
    }

    /// Normalises each of `groups` runs of channels within each example, and scales and shifts each channel.
    pub fn group_norm(groups: usize, epsilon: f64) -> Self {
        Self::of(Kind::GroupNorm { groups, epsilon: Some(epsilon) })
    }

    /// Self-attention among all positions, between the linear layers `NAME.qkv` and `NAME.proj`.
    pub fn attention(heads: usize) -> Self {
        Self::of(Kind::Attention { heads, qkv_bias: None })
    }

    /// Lays the positions out in one row, after `count` learned ones, such as a class token.
    pub fn tokens(count: usize) -> Self {
        Self::of(Kind::Tokens { count: Some(count) })
    }

    /// Adds a learned vector to each position.
    pub fn position_embedding() -> Self {
        Self::of(Kind::PositionEmbedding {})
    }

    /// Keeps `count` positions from `start` on, or all from there, as one row.
    pub fn select(start: usize, count: Option<usize>) -> Self {
        Self::of(Kind::Select { start, count })
    }

    /// Multiplies each channel by a learned factor, which starts as `initial`.
    pub fn scale(initial: f64) -> Self {
        Self::of(Kind::Scale { initial: Some(initial) })
    }

    /// Zeroes each whole example with `probability` in training, and scales up the others. It ends a residual branch.
    pub fn stochastic_depth(probability: f64) -> Self {
        Self::of(Kind::StochasticDepth { probability })
    }

    /// Zeroes each value with `probability` in training, and scales up the others.
    pub fn dropout(probability: f64) -> Self {
        Self::of(Kind::Dropout { probability })
    }

    /// Makes a vector of the values, in PyTorch's order. [`Linear`] does so by itself.
    pub fn flatten() -> Self {
        Self::of(Kind::Flatten {})
    }

    /// Gives the values another shape, in PyTorch's order.
    pub fn reshape(shape: Shape) -> Self {
        Self::of(Kind::Reshape { shape: shape.into() })
    }

    /// The softmax across channels. Cross-entropy includes one already.
    pub fn softmax() -> Self {
        Self::of(Kind::Softmax {})
    }

    /// `max(x, 0)`.
    pub fn relu() -> Self {
        Self::of(Kind::Relu {})
    }

    /// `min(max(x, 0), ceiling)`.
    pub fn clipped_relu(ceiling: f64) -> Self {
        Self::of(Kind::ClippedRelu { ceiling: Some(ceiling) })
    }

    /// `x` above 0, else `slope * x`.
    pub fn leaky_relu(slope: f64) -> Self {
        Self::of(Kind::LeakyRelu { slope: Some(slope) })
    }

    /// `x` above 0, else `alpha * (exp(x) - 1)`.
    pub fn elu(alpha: f64) -> Self {
        Self::of(Kind::Elu { alpha: Some(alpha) })
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid() -> Self {
        Self::of(Kind::Sigmoid {})
    }

    /// The hyperbolic tangent.
    pub fn tanh() -> Self {
        Self::of(Kind::Tanh {})
    }

    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    pub fn gelu() -> Self {
        Self::of(Kind::Gelu {})
    }

    /// `x * sigmoid(x)`.
    pub fn silu() -> Self {
        Self::of(Kind::Silu {})
    }

    /// `x * tanh(ln(1 + exp(x)))`.
    pub fn mish() -> Self {
        Self::of(Kind::Mish {})
    }

    /// `x * min(max(x / 6 + 1 / 2, 0), 1)`.
    pub fn hard_swish() -> Self {
        Self::of(Kind::HardSwish {})
    }

    /// `min(max(slope * x + 1 / 2, 0), 1)`. PyTorch's slope is 1/6.
    pub fn hard_sigmoid(slope: f64) -> Self {
        Self::of(Kind::HardSigmoid { slope: Some(slope) })
    }

    /// `body(x) + shortcut(x)`. An empty shortcut is `x` itself.
    pub fn residual(body: impl IntoIterator<Item = Self>, shortcut: impl IntoIterator<Item = Self>) -> Self {
        Self::of(Kind::Residual { body: body.into_iter().collect(), shortcut: shortcut.into_iter().collect() })
    }

    /// Gives its input to each branch, and joins their channels in order. An empty branch is the input itself.
    ///
    /// The names in a join start with its own, if it has one.
    pub fn concat(branches: impl IntoIterator<Item = Vec<Self>>) -> Self {
        Self::of(Kind::Concat { branches: branches.into_iter().collect() })
    }

    /// As [`concat`](Self::concat), but adds the branches. An axis of size 1 broadcasts.
    pub fn sum(branches: impl IntoIterator<Item = Vec<Self>>) -> Self {
        Self::of(Kind::Sum { branches: branches.into_iter().collect(), factor: None })
    }

    /// As [`sum`](Self::sum), but multiplies them.
    pub fn product(branches: impl IntoIterator<Item = Vec<Self>>) -> Self {
        Self::of(Kind::Product { branches: branches.into_iter().collect() })
    }

    /// In place of its input, what the earlier layer or block of this full name gave. `input` is the model's input.
    pub fn output_of(layer: &str) -> Self {
        Self::of(Kind::OutputOf { layer: layer.into() })
    }

    /// A layer of your own.
    pub fn custom(layer: impl Custom + 'static) -> Self {
        Self::of(Kind::Custom(Arc::new(layer)))
    }

    /// The prefix of its weights' names, after that of the block around it. The default is its position from 0.
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Trains it with its own optimiser.
    pub fn optimizer(mut self, optimizer: Optimizer) -> Self {
        self.tuning.optimizer = Some(optimizer);
        self
    }

    /// Multiplies its learning rate.
    pub fn rate_factor(mut self, factor: f64) -> Self {
        self.tuning.rate_factor = Some(factor);
        self
    }

    /// Keeps its weights as they are. A frozen batch norm uses its running statistics, and keeps them too.
    pub fn frozen(mut self, frozen: bool) -> Self {
        self.tuning.frozen = Some(frozen);
        self
    }
}

impl Conv {
    /// The transposed convolution, whose output grows by `output_padding` at its far sides. That is less than the
    /// stride or the dilation.
    pub fn transposed(mut self, output_padding: impl Into<Pair>) -> Layer {
        self.output_padding = Some(output_padding.into());
        Layer::of(Kind::ConvTranspose(self))
    }
}

macro_rules! layers {
    ($($name:ident),*) => {$(
        impl From<$name> for Layer {
            fn from(options: $name) -> Self {
                Self::of(Kind::$name(options))
            }
        }

        impl $name {
            /// The layer, under this name: see [`Layer::named`].
            pub fn named(self, name: &str) -> Layer {
                Layer::from(self).named(name)
            }
        }
    )*};
}

layers!(Conv, Linear, BatchNorm, Lrn);

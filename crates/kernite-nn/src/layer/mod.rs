//! The layers that a [`Model`](crate::Model) is made of.

mod custom;
mod options;

use std::sync::Arc;

use kernite::op::Activation;
use serde::{Deserialize, Serialize};

pub(crate) use custom::Role;
pub use custom::{Custom, Init, Parameter};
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

/// The names and fields are those of a model file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum Kind {
    Conv(Conv),
    ConvTranspose(Conv),
    Linear(Linear),
    BatchNorm(BatchNorm),
    Lrn(Lrn),
    MaxPool(Pool),
    AveragePool(Pool),
    GlobalMaxPool {},
    GlobalAveragePool {},
    Unpool {},
    Upsample {
        factor: Pair,
    },
    Dropout {
        probability: f64,
    },
    Flatten {},
    Reshape {
        shape: Vec<usize>,
    },
    Softmax {},
    Relu {},
    ClippedRelu {
        ceiling: Option<f64>,
    },
    LeakyRelu {
        slope: Option<f64>,
    },
    Elu {
        alpha: Option<f64>,
    },
    Sigmoid {},
    Tanh {},
    Gelu {},
    Silu {},
    Mish {},
    HardSwish {},
    HardSigmoid {
        slope: Option<f64>,
    },
    /// As a node of a model it is the sum alone, and holds no layers.
    Residual {
        #[serde(skip)]
        body: Vec<Layer>,
        #[serde(skip)]
        shortcut: Vec<Layer>,
    },
    #[serde(skip)]
    Custom(Arc<dyn Custom>),
}

impl Kind {
    pub fn activation(&self) -> Option<Activation> {
        Some(match *self {
            Self::Relu {} => Activation::relu(),
            Self::ClippedRelu { ceiling } => Activation::clipped_relu(ceiling.unwrap_or(6.0)),
            Self::LeakyRelu { slope } => Activation::leaky_relu(slope.unwrap_or(0.01)),
            Self::Elu { alpha } => Activation::elu(alpha.unwrap_or(1.0)),
            Self::Sigmoid {} => Activation::sigmoid(),
            Self::Tanh {} => Activation::tanh(),
            Self::Gelu {} => Activation::gelu(),
            Self::Silu {} => Activation::silu(),
            Self::Mish {} => Activation::mish(),
            Self::HardSwish {} => Activation::hard_swish(),
            Self::HardSigmoid { slope } => Activation::hard_sigmoid(slope.unwrap_or(1.0 / 6.0)),
            _ => return None,
        })
    }

    /// Its `type` and its fields in a model file, which cannot hold a custom layer.
    pub fn fields(&self) -> Option<(String, toml::Table)> {
        let (name, fields) = toml::Value::try_from(self).ok()?.as_table()?.clone().into_iter().next()?;
        Some((name, fields.try_into().ok()?))
    }

    pub fn type_name(&self) -> String {
        self.fields().map_or("custom".into(), |(name, _)| name)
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

//! What a layer computes, apart from its name and its training.

use std::sync::Arc;

use kernite::op::{self, Activation};
use serde::{Deserialize, Serialize};

use super::{BatchNorm, Conv, Custom, Layer, Linear, Lrn, Pair, Pool};

/// Of a layer norm or a group norm.
pub(crate) const DEFAULT_EPSILON: f64 = 1e-5;

/// The names and fields are those of a model file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub(crate) enum Kind {
    Conv(Conv),
    ConvTranspose(Conv),
    Linear(Linear),
    BatchNorm(BatchNorm),
    LayerNorm {
        epsilon: Option<f64>,
    },
    GroupNorm {
        groups: usize,
        epsilon: Option<f64>,
    },
    Lrn(Lrn),
    MaxPool(Pool),
    AveragePool(Pool),
    GlobalMaxPool {},
    GlobalAveragePool {},
    Unpool {},
    Upsample {
        factor: Pair,
    },
    UpsampleBilinear {
        factor: Pair,
    },
    Resize {
        like: String,
    },
    StochasticDepth {
        probability: f64,
    },
    Dropout {
        probability: f64,
    },
    Flatten {},
    Reshape {
        shape: Vec<usize>,
    },
    /// As a node of a model it lies between its two projections, and takes the queries, keys and values side by side.
    Attention {
        heads: usize,
        qkv_bias: Option<bool>,
    },
    Tokens {
        count: Option<usize>,
    },
    PositionEmbedding {},
    Select {
        start: usize,
        count: Option<usize>,
    },
    Scale {
        initial: Option<f64>,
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
    /// As nodes, sums and products have two inputs, and joins hold no layers.
    Sum {
        #[serde(skip)]
        branches: Vec<Vec<Layer>>,
        factor: Option<f64>,
    },
    Product {
        #[serde(skip)]
        branches: Vec<Vec<Layer>>,
    },
    Concat {
        #[serde(skip)]
        branches: Vec<Vec<Layer>>,
    },
    /// It makes no node.
    OutputOf {
        layer: String,
    },
    #[serde(skip)]
    Custom(Arc<dyn Custom>),
}

impl Kind {
    pub fn pool(&self) -> Option<op::Pool> {
        Some(match self {
            Self::MaxPool(pool) => pool.operation(op::Pool::max),
            Self::AveragePool(pool) => pool.operation(op::Pool::average),
            Self::GlobalMaxPool {} => op::Pool::global_max(),
            Self::GlobalAveragePool {} => op::Pool::global_average(),
            _ => return None,
        })
    }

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

    /// A layer norm or a group norm, without its parameters.
    pub fn norm(&self) -> Option<op::Norm> {
        let (norm, epsilon) = match *self {
            Self::LayerNorm { epsilon } => (op::Norm::layer([1]), epsilon),
            Self::GroupNorm { groups, epsilon } => (op::Norm::group(groups), epsilon),
            _ => return None,
        };
        Some(norm.epsilon(epsilon.unwrap_or(DEFAULT_EPSILON)))
    }

    pub fn branches(&mut self) -> Option<&mut Vec<Vec<Layer>>> {
        match self {
            Self::Sum { branches, .. } | Self::Product { branches } | Self::Concat { branches } => Some(branches),
            _ => None,
        }
    }

    pub fn may_have_weights(&self) -> bool {
        use Kind::*;
        matches!(self, Conv(_) | ConvTranspose(_) | Linear(_) | BatchNorm(_) | LayerNorm { .. } | GroupNorm { .. })
            || matches!(self, Attention { .. } | Tokens { .. } | PositionEmbedding {} | Scale { .. } | Custom(_))
            || matches!(self, Residual { .. } | Sum { .. } | Product { .. } | Concat { .. })
    }

    /// Whether it draws random numbers in training.
    pub fn is_random(&self) -> bool {
        matches!(self, Self::Dropout { .. } | Self::StochasticDepth { .. })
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

//! The settings of the layers that have several.

use kernite::op;
use serde::{Deserialize, Serialize};

use super::{Kind, Layer};

/// A setting for the height and the width. One number serves both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Written", into = "Written")]
pub struct Pair(pub(crate) [usize; 2]);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a whole number that is 0 or more, or two as [height, width]")]
enum Written {
    Both(usize),
    Each([usize; 2]),
}

impl From<usize> for Pair {
    fn from(both: usize) -> Self {
        Self([both; 2])
    }
}

impl From<[usize; 2]> for Pair {
    fn from(each: [usize; 2]) -> Self {
        Self(each)
    }
}

impl From<Written> for Pair {
    fn from(written: Written) -> Self {
        match written {
            Written::Both(both) => both.into(),
            Written::Each(each) => each.into(),
        }
    }
}

impl From<Pair> for Written {
    fn from(Pair([height, width]): Pair) -> Self {
        if height == width { Self::Both(height) } else { Self::Each([height, width]) }
    }
}

/// A convolution, or with [`transposed`](Self::transposed) its transpose.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Conv {
    pub(crate) channels: usize,
    pub(crate) kernel: Pair,
    stride: Option<Pair>,
    padding: Option<Pair>,
    dilation: Option<Pair>,
    pub(crate) groups: Option<usize>,
    pub(crate) bias: Option<bool>,
    pub(crate) output_padding: Option<Pair>,
}

impl Conv {
    /// So many output channels, with stride 1, no padding, and a bias.
    pub fn new(channels: usize, kernel: impl Into<Pair>) -> Self {
        let kernel = kernel.into();
        Self {
            channels,
            kernel,
            stride: None,
            padding: None,
            dilation: None,
            groups: None,
            bias: None,
            output_padding: None,
        }
    }

    /// The step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The zeros on both sides.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { padding: Some(padding.into()), ..self }
    }

    /// The step between the taps of a window.
    pub fn dilation(self, dilation: impl Into<Pair>) -> Self {
        Self { dilation: Some(dilation.into()), ..self }
    }

    /// Splits the input and output channels into this many separate convolutions.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Whether it adds a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The transposed convolution, whose output grows by `output_padding` at its far sides. That is less than the
    /// stride or the dilation.
    pub fn transposed(self, output_padding: impl Into<Pair>) -> Layer {
        Layer::of(Kind::ConvTranspose(Self { output_padding: Some(output_padding.into()), ..self }))
    }

    pub(crate) fn operation(&self) -> op::Conv {
        let [stride, dilation] = [self.stride, self.dilation].map(|pair| pair.map_or([1; 2], |pair| pair.0));
        let padding = self.padding.unwrap_or_default().0;
        op::Conv::new().stride(stride).dilation(dilation).padding(padding).groups(self.groups.unwrap_or(1))
    }

    /// The convolution that gives its transpose's gradients, and the last rows and columns that it must not see.
    ///
    /// An output padding of a whole stride would make room for a window that the transpose's input lacks.
    pub(crate) fn adjoint(&self) -> (op::Conv, [usize; 2]) {
        let [padding, extra] = [self.padding, self.output_padding].map(|pair| pair.unwrap_or_default().0);
        let stride = self.stride.map_or([1; 2], |pair| pair.0);
        let excess = [0, 1].map(|axis| (extra[axis] + 1).saturating_sub(stride[axis]));
        let after = [0, 1].map(|axis| padding[axis].saturating_sub(excess[axis]));
        let unseen = [0, 1].map(|axis| excess[axis].saturating_sub(padding[axis]));
        (self.operation().uneven_padding(padding, after), unseen)
    }
}

/// A fully connected layer. It takes an input of any shape, flattened in PyTorch's order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Linear {
    /// A model file may leave the last layer's to the data.
    pub(crate) features: Option<usize>,
    pub(crate) bias: Option<bool>,
}

impl Linear {
    /// So many outputs, with a bias.
    pub fn new(features: usize) -> Self {
        Self { features: Some(features), bias: None }
    }

    /// Whether it adds a bias.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

/// Batch normalisation of each channel.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct BatchNorm {
    pub(crate) epsilon: f64,
    pub(crate) momentum: f64,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchNorm {
    /// With `epsilon` 1e-5 and `momentum` 0.1.
    pub fn new() -> Self {
        Self { epsilon: 1e-5, momentum: 0.1 }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The share of each batch in the running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }
}

/// Local response normalisation across channels: see [`kernite::op::Lrn`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Lrn {
    window: usize,
    alpha: f64,
    beta: f64,
    k: f64,
}

impl Default for Lrn {
    fn default() -> Self {
        Self::new(5, 1e-4, 0.75, 1.0)
    }
}

impl Lrn {
    /// `x * (k + alpha / window * sum of x^2)^-beta`. The default is `(5, 1e-4, 0.75, 1.0)`.
    pub fn new(window: usize, alpha: f64, beta: f64, k: f64) -> Self {
        Self { window, alpha, beta, k }
    }

    pub(crate) fn operation(&self) -> op::Lrn {
        op::Lrn::new(self.window).alpha(self.alpha).beta(self.beta).k(self.k)
    }
}

/// The window of [`Layer::max_pool`] or [`Layer::average_pool`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Pool {
    kernel: Pair,
    stride: Option<Pair>,
    padding: Option<Pair>,
    ceil_mode: Option<bool>,
}

impl Pool {
    /// Windows side by side, with no padding.
    pub fn new(kernel: impl Into<Pair>) -> Self {
        Self { kernel: kernel.into(), stride: None, padding: None, ceil_mode: None }
    }

    /// The step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The padding on both sides.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { padding: Some(padding.into()), ..self }
    }

    /// Keeps a last window that hangs over the end.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode: Some(ceil_mode), ..self }
    }

    fn operation(&self, of_window: fn([usize; 2]) -> op::Pool) -> op::Pool {
        let pool = of_window(self.kernel.0).stride(self.stride.unwrap_or(self.kernel).0);
        pool.padding(self.padding.unwrap_or_default().0).ceil_mode(self.ceil_mode == Some(true))
    }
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

//! The settings of the layers that have several.

use kernite::op;
use serde::{Deserialize, Serialize};

use crate::error::{Result, ensure};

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
    /// A model file may leave those of a last 1x1 layer to the data.
    pub(crate) channels: Option<usize>,
    pub(crate) kernel: Pair,
    stride: Option<Pair>,
    padding: Option<Pair>,
    same_padding: Option<bool>,
    /// What `same_padding` comes to at the far sides, once the input is known.
    #[serde(skip)]
    far_padding: Option<Pair>,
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
            channels: Some(channels),
            kernel,
            stride: None,
            padding: None,
            same_padding: None,
            far_padding: None,
            dilation: None,
            groups: None,
            bias: None,
            output_padding: None,
        }
    }

    /// A segmenter's last layer, with a channel for each of the data's classes.
    pub(crate) fn head() -> Self {
        Self { channels: None, ..Self::new(1, 1) }
    }

    /// The step between windows.
    pub fn stride(self, stride: impl Into<Pair>) -> Self {
        Self { stride: Some(stride.into()), ..self }
    }

    /// The zeros on both sides.
    pub fn padding(self, padding: impl Into<Pair>) -> Self {
        Self { padding: Some(padding.into()), ..self }
    }

    /// In place of `padding`, pads as TensorFlow's `SAME` does: each side becomes `ceil(side / stride)`.
    pub fn same_padding(self) -> Self {
        Self { same_padding: Some(true), ..self }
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

    /// The stride, the dilation, and the padding at the near and at the far sides.
    pub(crate) fn settings(&self) -> [[usize; 2]; 4] {
        let [stride, dilation] = [self.stride, self.dilation].map(|pair| pair.map_or([1; 2], |pair| pair.0));
        let near = self.padding.unwrap_or_default();
        [stride, dilation, near.0, self.far_padding.unwrap_or(near).0]
    }

    pub(crate) fn operation(&self) -> op::Conv {
        let [stride, dilation, near, far] = self.settings();
        op::Conv::new().stride(stride).dilation(dilation).uneven_padding(near, far).groups(self.groups.unwrap_or(1))
    }

    /// Works out what `same_padding` comes to on an image of these sides.
    pub(crate) fn settle_padding(&mut self, sides: [usize; 2], is_transposed: bool) -> Result<()> {
        if self.same_padding != Some(true) {
            return Ok(());
        }
        ensure!(Model: !is_transposed && self.padding.is_none(), "same_padding is for a conv that has no padding");
        let [stride, dilation, ..] = self.settings();
        let total = [0, 1].map(|axis| {
            let last_start = (sides[axis] - 1) / stride[axis].max(1) * stride[axis];
            let reach = self.kernel.0[axis].saturating_sub(1).saturating_mul(dilation[axis]);
            reach.saturating_add(last_start + 1).saturating_sub(sides[axis])
        });
        self.padding = Some(total.map(|total| total / 2).into());
        self.far_padding = Some(total.map(|total| total.div_ceil(2)).into());
        Ok(())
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
    per_position: Option<bool>,
}

impl Linear {
    /// So many outputs, with a bias.
    pub fn new(features: usize) -> Self {
        Self { features: Some(features), ..Self::head() }
    }

    /// A classifier's last layer, as wide as the data has classes.
    pub(crate) fn head() -> Self {
        Self { features: None, bias: None, per_position: None }
    }

    /// Maps the channels at each position by themselves, as in a transformer, in place of flattening.
    pub fn per_position(self) -> Self {
        Self { per_position: Some(true), ..self }
    }

    pub(crate) fn flattens(&self) -> bool {
        self.per_position != Some(true)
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
    pub(crate) window: usize,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) k: f64,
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

/// The window of [`max_pool`](super::Layer::max_pool) or [`average_pool`](super::Layer::average_pool).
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

    /// The kernel, the stride and the padding.
    pub(crate) fn settings(&self) -> ([usize; 2], [usize; 2], [usize; 2]) {
        (self.kernel.0, self.stride.unwrap_or(self.kernel).0, self.padding.unwrap_or_default().0)
    }

    pub(super) fn operation(&self, of_window: fn([usize; 2]) -> op::Pool) -> op::Pool {
        let (kernel, stride, padding) = self.settings();
        of_window(kernel).stride(stride).padding(padding).ceil_mode(self.ceil_mode == Some(true))
    }
}

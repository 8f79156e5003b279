//! Activation functions.

use crate::error::{Result, ensure};

/// An activation function, to run by itself or to make part of an epilogue.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::Activation};
///
/// let device = Device::open("auto")?;
/// let mut x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2])?, &[-4.0f32, 3.0])?;
/// device.plan(&Activation::leaky_relu(0.25).forward(x.desc())?)?.run_in_place(x.view_mut())?;
/// assert_eq!(x.to_vec::<f32>()?, [-1.0, 3.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Activation {
    pub(crate) kind: ActivationKind,
    /// The ceiling, slope or factor of the kinds that have one.
    pub(crate) coefficient: f64,
    /// If not, the plain and clipped ReLU turn NaN into 0.
    pub(crate) propagate_nan: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ActivationKind {
    Relu,
    ClippedRelu,
    LeakyRelu,
    Elu,
    Sigmoid,
    Tanh,
    Gelu,
    Swish,
    Mish,
    GeluTanh,
    Softplus,
    HardSigmoid,
    HardSwish,
}

impl Activation {
    const fn of(kind: ActivationKind, coefficient: f64) -> Self {
        Self { kind, coefficient, propagate_nan: true }
    }

    /// `max(x, 0)`. The slope at 0 is 0.
    pub const fn relu() -> Self {
        Self::of(ActivationKind::Relu, 0.0)
    }

    /// `min(max(x, 0), ceiling)`. The slope at both corners is 0.
    pub const fn clipped_relu(ceiling: f64) -> Self {
        Self::of(ActivationKind::ClippedRelu, ceiling)
    }

    /// `x` above 0, else `slope * x`.
    pub const fn leaky_relu(slope: f64) -> Self {
        Self::of(ActivationKind::LeakyRelu, slope)
    }

    /// `x` above 0, else `alpha * (exp(x) - 1)`.
    pub const fn elu(alpha: f64) -> Self {
        Self::of(ActivationKind::Elu, alpha)
    }

    /// `1 / (1 + exp(-x))`.
    pub const fn sigmoid() -> Self {
        Self::of(ActivationKind::Sigmoid, 0.0)
    }

    /// The hyperbolic tangent.
    pub const fn tanh() -> Self {
        Self::of(ActivationKind::Tanh, 0.0)
    }

    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    pub const fn gelu() -> Self {
        Self::of(ActivationKind::Gelu, 0.0)
    }

    /// GELU's approximation, `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2`.
    pub const fn gelu_tanh() -> Self {
        Self::of(ActivationKind::GeluTanh, 0.0)
    }

    /// `x * sigmoid(x)`.
    pub const fn silu() -> Self {
        Self::swish(1.0)
    }

    /// `x * sigmoid(beta * x)`.
    pub const fn swish(beta: f64) -> Self {
        Self::of(ActivationKind::Swish, beta)
    }

    /// `x * tanh(ln(1 + exp(x)))`.
    pub const fn mish() -> Self {
        Self::of(ActivationKind::Mish, 0.0)
    }

    /// `ln(1 + exp(x))`.
    pub const fn softplus() -> Self {
        Self::of(ActivationKind::Softplus, 0.0)
    }

    /// `slope * x + 1/2`, kept from 0 to 1. PyTorch's slope is 1/6, and ONNX's 0.2. The slope at both corners is 0.
    pub const fn hard_sigmoid(slope: f64) -> Self {
        Self::of(ActivationKind::HardSigmoid, slope)
    }

    /// `x` times the hard sigmoid of slope 1/6. The slope is 0 at -3, and 1 at 3.
    pub const fn hard_swish() -> Self {
        Self::of(ActivationKind::HardSwish, 0.0)
    }

    /// Whether the plain and clipped ReLU pass NaN on, as by default, or turn it into 0. The others always pass it on.
    pub const fn propagate_nan(self, propagate_nan: bool) -> Self {
        Self { propagate_nan, ..self }
    }

    pub(crate) fn output_gives_slope(&self) -> bool {
        use ActivationKind::{Gelu, GeluTanh, HardSwish, Mish, Swish};
        !matches!(self.kind, Gelu | GeluTanh | Swish | HardSwish | Mish) && self.coefficient >= 0.0
    }

    pub(crate) fn check(&self) -> Result<()> {
        let coefficient = self.coefficient;
        match self.kind {
            ActivationKind::ClippedRelu => ensure!(coefficient >= 0.0, "ceiling is {coefficient}; expected 0 or more"),
            kind => ensure!(coefficient.is_finite(), "the coefficient of {kind:?} is {coefficient}; expected a number"),
        }
        Ok(())
    }
}

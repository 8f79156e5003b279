//! Local response normalisation across channels.

use super::Problem;
use super::spec::{Parameters, Spec, is_float, operation, same_shape};
use crate::TensorDesc;
use crate::error::{Result, ensure};

/// Operand slots.
pub(crate) mod slot {
    pub const X: usize = 0;
    pub const DY: usize = 1;
    pub const OUT: usize = 2;
}

/// The settings of `y = x * (k + alpha / window * sum of x^2)^-beta`.
///
/// The sum for channel `c` runs from `c - (window - 1) / 2` to `c + window / 2`, so an even window reaches further up.
///
/// ```
/// use kernite::{DType, TensorDesc, op::Lrn};
///
/// let x = TensorDesc::new(DType::F32, &[8, 96, 55, 55])?;
/// assert_eq!(*Lrn::new(5).k(2.0).forward(&x)?.output(), x);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Lrn {
    pub(crate) window: usize,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) k: f64,
}

impl Lrn {
    /// A window of so many channels, with `alpha` 1e-4, `beta` 0.75 and `k` 1.
    pub fn new(window: usize) -> Self {
        Self { window, alpha: 1e-4, beta: 0.75, k: 1.0 }
    }

    /// The weight of the squares.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The exponent.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// The constant, which must be positive.
    pub fn k(self, k: f64) -> Self {
        Self { k, ..self }
    }

    /// The normalised `x`, whose axis 1 holds the channels.
    pub fn forward(&self, x: &TensorDesc) -> Result<LrnForward> {
        Ok(LrnForward(self.spec("lrn forward", x)?.output(slot::OUT, "y", &x.resized(x.sizes())?)))
    }

    /// The gradient of `x` from the gradient `dy` of the output.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<LrnBackward> {
        same_shape("dy", dy, x)?;
        let spec = self.spec("lrn backward", x)?.input(slot::DY, "dy", dy);
        Ok(LrnBackward(spec.output(slot::OUT, "dx", &x.resized(x.sizes())?)))
    }

    fn spec(&self, name: &'static str, x: &TensorDesc) -> Result<Spec> {
        let Self { window, alpha, beta, k } = *self;
        ensure!((1..=1 << 30).contains(&window), "window is {window}; expected 1 to 2^30");
        ensure!(k > 0.0 && k.is_finite(), "k is {k}; expected a positive number");
        ensure!(alpha.is_finite() && beta.is_finite(), "alpha is {alpha} and beta is {beta}; expected numbers");
        ensure!(x.rank() >= 2, "x has {} axes; expected at least batch and channels", x.rank());
        is_float("x", x)?;
        Ok(Spec::new(name, *self).input(slot::X, "x", x))
    }
}

operation! {
    /// The forward pass: see [`Lrn::forward`].
    LrnForward
}

operation! {
    /// The gradient: see [`Lrn::backward`].
    LrnBackward
}

/// The backward pass if it has `dy`, and otherwise the forward pass.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LrnProblem {
    pub lrn: Lrn,
    pub x: TensorDesc,
    pub dy: Option<TensorDesc>,
    pub out: TensorDesc,
}

impl Parameters for Lrn {
    fn problem(&self, spec: &Spec) -> Problem {
        let (x, dy, out) = (*spec.desc(slot::X), spec.get(slot::DY).copied(), *spec.desc(slot::OUT));
        Problem::Lrn(LrnProblem { lrn: *self, x, dy, out })
    }
}

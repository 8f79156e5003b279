//! Batch normalisation, with an optional residual and activation fused in.

use super::nest::Axes;
use super::pointwise::Program;
use super::spec::{Parameters, Role, Spec, is_float, operation, same_shape};
use super::{Activation, Problem};
use crate::TensorDesc;
use crate::error::{Result, ensure};

/// Operand slots. All but `X`, `OUT`, `RESIDUAL`, `DY` and `Y` are contiguous, in the accumulator type.
pub(crate) mod slot {
    pub const X: usize = 0;
    /// `y` going forward, and `dx` going backward.
    pub const OUT: usize = 1;
    pub const SCALE: usize = 2;
    pub const BIAS: usize = 3;
    /// Written by training, and otherwise read.
    pub const MEAN: usize = 4;
    /// `1 / sqrt(variance + epsilon)` for training and its backward pass; the variance for inference and frozen ones.
    pub const SPREAD: usize = 5;
    /// Read going forward. Going backward, its gradient is written here.
    pub const RESIDUAL: usize = 6;
    pub const RUNNING_MEAN: usize = 7;
    pub const RUNNING_VARIANCE: usize = 8;
    pub const DY: usize = 7;
    /// The forward output, which a backward pass has only with both a residual and an activation.
    pub const Y: usize = 8;
    pub const DSCALE: usize = 9;
    pub const DBIAS: usize = 10;
}

/// The settings of `y = activation((x - mean) / sqrt(variance + epsilon) * scale + bias + residual)`.
///
/// Parameters and statistics are contiguous and in f32, or f64 for f64 data: see [`parameters`](Self::parameters).
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::BatchNorm};
///
/// let device = Device::open("auto")?;
/// let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2, 1])?, &[1.0f32, 5.0])?;
/// let norm = BatchNorm::new().epsilon(0.0);
/// let small = norm.parameters(x.desc())?;
/// let filled = |value: f32| Tensor::from_slice(&device, &small, &[value]);
/// let (scale, bias, mut mean, mut inverse) = (filled(3.0)?, filled(0.0)?, filled(0.0)?, filled(0.0)?);
/// let mut y = Tensor::zeros(&device, x.desc())?;
///
/// let plan = device.plan(&norm.training(x.desc())?)?;
/// plan.run(x.view(), scale.view(), bias.view(), None, y.view_mut(), Some((mean.view_mut(), inverse.view_mut())), None)?;
/// assert_eq!((y.to_vec::<f32>()?, mean.to_vec::<f32>()?), (vec![-3.0, 3.0], vec![3.0]));
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BatchNorm {
    epsilon: f64,
    per_activation: bool,
    residual: Option<TensorDesc>,
    activation: Option<Activation>,
}

impl Default for BatchNorm {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchNorm {
    /// Statistics for each channel (axis 1), with `epsilon` 1e-5.
    pub fn new() -> Self {
        Self { epsilon: 1e-5, per_activation: false, residual: None, activation: None }
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Takes statistics over the batch alone, for each channel and position.
    pub fn per_activation(self, per_activation: bool) -> Self {
        Self { per_activation, ..self }
    }

    /// Adds a tensor of the input's shape before the activation. Its gradient has the same layout.
    pub fn residual(self, residual: &TensorDesc) -> Self {
        Self { residual: Some(*residual), ..self }
    }

    /// Applies an activation, last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// The shape of the scale, the bias, each statistic and their gradients. A flat `[channels]` is accepted too.
    pub fn parameters(&self, x: &TensorDesc) -> Result<TensorDesc> {
        ensure!(x.rank() >= 2, "x has {} axes; expected at least batch and channels", x.rank());
        is_float("x", x)?;
        let kept = |(axis, &size): (usize, &usize)| if self.reduced().contains(axis) { 1 } else { size };
        TensorDesc::new(x.dtype().accumulator(), &x.sizes().iter().enumerate().map(kept).collect::<Vec<_>>())
    }

    /// Normalises by the batch's own statistics, and saves them for the backward pass.
    pub fn training(&self, x: &TensorDesc) -> Result<BatchNormTraining> {
        let small = self.parameters(x)?;
        let spec = self.forward_spec("batch norm training", Mode::Training, x)?;
        let spec = spec.operand(slot::MEAN, "the saved mean", &small, Role::PlainOutput);
        Ok(BatchNormTraining(spec.operand(slot::SPREAD, "the saved inverse deviation", &small, Role::PlainOutput)))
    }

    /// Normalises by given statistics.
    pub fn inference(&self, x: &TensorDesc) -> Result<BatchNormInference> {
        let small = self.parameters(x)?;
        let spec = self.forward_spec("batch norm inference", Mode::Inference, x)?;
        Ok(BatchNormInference(spec.input(slot::MEAN, "mean", &small).input(slot::SPREAD, "variance", &small)))
    }

    /// The gradients of [`training`](Self::training), whose saved mean and inverse deviation it takes.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<BatchNormBackward> {
        self.backward_spec("batch norm backward", Mode::Backward, "the inverse deviation", x, dy)
    }

    /// The gradients of [`inference`](Self::inference), whose mean and variance it takes as constants.
    pub fn backward_frozen(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<BatchNormBackward> {
        self.backward_spec("batch norm backward frozen", Mode::BackwardFrozen, "variance", x, dy)
    }

    fn reduced(&self) -> Axes {
        if self.per_activation { Axes::of([0]) } else { Axes::of([1]).others() }
    }

    fn spec(&self, name: &'static str, mode: Mode, x: &TensorDesc) -> Result<Spec> {
        let Self { epsilon, activation, .. } = *self;
        ensure!(epsilon >= 0.0 && epsilon.is_finite(), "epsilon is {epsilon}; expected a number that is 0 or more");
        activation.as_ref().map(Activation::check).transpose()?;
        self.residual.map(|residual| same_shape("residual", &residual, x)).transpose()?;
        let spec = Spec::new(name, Resolved { mode, epsilon, activation, reduced: self.reduced() });
        Ok(spec.input(slot::X, "x", x).input(slot::SCALE, "scale", &self.parameters(x)?))
    }

    fn forward_spec(&self, name: &'static str, mode: Mode, x: &TensorDesc) -> Result<Spec> {
        let spec = self.spec(name, mode, x)?.input(slot::BIAS, "bias", &self.parameters(x)?);
        let spec = self.residual.iter().fold(spec, |spec, residual| spec.input(slot::RESIDUAL, "residual", residual));
        Ok(spec.output(slot::OUT, "y", &x.resized(x.sizes())?))
    }

    fn backward_spec(
        &self,
        name: &'static str,
        mode: Mode,
        spread: &'static str,
        x: &TensorDesc,
        dy: &TensorDesc,
    ) -> Result<BatchNormBackward> {
        let (small, like_x) = (self.parameters(x)?, x.resized(x.sizes())?);
        same_shape("dy", dy, x)?;
        let mut spec = self
            .spec(name, mode, x)?
            .input(slot::DY, "dy", dy)
            .input(slot::MEAN, "mean", &small)
            .input(slot::SPREAD, spread, &small)
            .operand(slot::DSCALE, "dscale", &small, Role::Output)
            .operand(slot::DBIAS, "dbias", &small, Role::Output);
        if let Some(residual) = &self.residual {
            spec = spec.operand(slot::RESIDUAL, "dresidual", residual, Role::Output);
        }
        match (self.activation, self.residual) {
            (Some(activation), Some(_)) => {
                ensure!(
                    Unsupported: activation.output_gives_slope(),
                    "after a residual the slope comes from the output, which does not determine that of {activation:?}"
                );
                spec = spec.input(slot::Y, "y", &like_x);
            }
            (Some(_), None) => spec = spec.input(slot::BIAS, "bias", &small),
            (None, _) => {}
        }
        spec.output(slot::OUT, "dx", &like_x).checked().map(BatchNormBackward)
    }
}

operation! {
    /// The forward pass of training: see [`BatchNorm::training`].
    ///
    /// `saved` receives the mean and `1 / sqrt(variance + epsilon)`. `running` receives the mean and the unbiased
    /// variance, so blend both by `(momentum, 1 - momentum)`. An empty batch leaves all four as they were.
    BatchNormTraining
}

impl BatchNormTraining {
    /// Has runs take `running` too.
    #[must_use]
    pub fn with_running_statistics(self) -> Self {
        let small = *self.0.desc(slot::SCALE);
        let spec = self.0.operand(slot::RUNNING_MEAN, "the running mean", &small, Role::Output);
        Self(spec.operand(slot::RUNNING_VARIANCE, "the running variance", &small, Role::Output))
    }

    /// Has runs take no `saved`, for when no backward pass follows.
    #[must_use]
    pub fn without_saved_statistics(self) -> Self {
        Self(self.0.without(slot::MEAN).without(slot::SPREAD))
    }
}

operation! {
    /// The forward pass with given `statistics`, the mean and the variance: see [`BatchNorm::inference`].
    BatchNormInference
}

operation! {
    /// The gradients: see [`BatchNorm::backward`]. `dparameters` receives those of the scale and the bias.
    ///
    /// A fused activation needs `bias` to find its slope again, or `y` instead if there is a residual too.
    BatchNormBackward
}

impl BatchNormBackward {
    /// Whether runs take `bias`.
    pub fn takes_bias(&self) -> bool {
        self.0.get(slot::BIAS).is_some()
    }

    /// Whether runs take the forward output `y`.
    pub fn takes_forward_output(&self) -> bool {
        self.0.get(slot::Y).is_some()
    }

    /// Gives the forward output `y`, if runs take it, other strides than those that the forward pass picks.
    pub fn with_forward_output(self, y: &TensorDesc) -> Result<Self> {
        self.0.with_layout(slot::Y, y).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Training,
    Inference,
    Backward,
    BackwardFrozen,
}

#[derive(Debug)]
struct Resolved {
    mode: Mode,
    epsilon: f64,
    activation: Option<Activation>,
    reduced: Axes,
}

/// Any pass of a batch norm. `out` may be exactly `x`, `dy` or an input of the epilogue.
///
/// The blend of `out` comes after the epilogue. The unbiased variance of one element is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BatchNormProblem {
    pub mode: Mode,
    pub epsilon: f64,
    /// What a forward pass does to each normalised value. Its inputs have the sizes of `x`.
    pub epilogue: Option<Program<TensorDesc>>,
    /// What a backward pass goes back through.
    pub activation: Option<Activation>,
    /// The axes that statistics are taken over.
    pub reduced: Axes,
    pub x: TensorDesc,
    pub out: TensorDesc,
    /// Of the rank of `x`, with size 1 on the reduced axes.
    pub parameters: TensorDesc,
    /// The gradient of the residual, which a backward pass writes.
    pub residual: Option<TensorDesc>,
    pub dy: Option<TensorDesc>,
    pub y: Option<TensorDesc>,
    /// Whether training writes `MEAN` and `SPREAD`.
    pub saves: bool,
    /// Whether training writes `RUNNING_MEAN` and `RUNNING_VARIANCE`.
    pub tracks: bool,
}

impl Parameters for Resolved {
    fn problem(&self, spec: &Spec) -> Problem {
        let Self { mode, epsilon, activation, reduced } = *self;
        let is_backward = matches!(mode, Mode::Backward | Mode::BackwardFrozen);
        let backward_only = |slot| spec.get(slot).copied().filter(|_| is_backward);
        let written = |slot| mode == Mode::Training && spec.get(slot).is_some();
        let epilogue = if is_backward { None } else { Program::usual(spec, &[slot::RESIDUAL], activation) };
        Problem::BatchNorm(BatchNormProblem {
            mode,
            epsilon,
            epilogue: epilogue.map(|program| program.broadcast_in(spec)),
            activation: activation.filter(|_| is_backward),
            reduced,
            x: *spec.desc(slot::X),
            out: *spec.desc(slot::OUT),
            parameters: *spec.desc(slot::SCALE),
            residual: backward_only(slot::RESIDUAL),
            dy: backward_only(slot::DY),
            y: backward_only(slot::Y),
            saves: written(slot::MEAN),
            tracks: written(slot::RUNNING_MEAN),
        })
    }

    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        (self.mode != Mode::Training).then_some(0.0)
    }
}

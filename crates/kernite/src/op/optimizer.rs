//! Optimiser steps, by the same formulas as PyTorch's.

use super::Problem;
use super::spec::{Parameters, Role, Spec, is_float, operation, same_sizes};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots. All operands are contiguous.
pub(crate) mod slot {
    /// Three values of the weights' type: the rate, the step's number from 1, and a factor on the gradient.
    pub const SCHEDULE: usize = 0;
    pub const GRADIENT: usize = 1;
    pub const WEIGHTS: usize = 2;
    /// `[rule.state_rows(), len]`, and absent if that is empty.
    pub const STATE: usize = 3;
    pub const COPY: usize = 4;
}

/// A rule that moves weights along their gradient.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::Optimizer};
///
/// let device = Device::open("auto")?;
/// let desc = TensorDesc::new(DType::F32, &[1])?;
/// let (mut weights, gradient) = (Tensor::zeros(&device, &desc)?, Tensor::from_slice(&device, &desc, &[4.0f32])?);
/// let step = Optimizer::sgd(0.0).step(&desc, &desc)?;
/// let schedule = Tensor::from_slice(&device, step.schedule(), &[0.5f32, 1.0, 1.0])?;
/// device.plan(&step)?.run(schedule.view(), gradient.view(), weights.view_mut(), None, None)?;
/// assert_eq!(weights.to_vec::<f32>()?, [-2.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Optimizer {
    pub(crate) rule: Rule,
    /// SGD's momentum, Adam's `beta1`, or AdaDelta's `rho`.
    pub(crate) first_decay: f64,
    /// Adam's `beta2`.
    pub(crate) second_decay: f64,
    pub(crate) epsilon: f64,
    pub(crate) weight_decay: f64,
}

/// With `g` the scaled gradient, plus `weight_decay * w` for all rules but AdamW.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    /// `w -= rate g`.
    Plain,
    /// `m = momentum m + g; w -= rate m`.
    Momentum,
    /// State `m, v`; `w -= rate / (1 - beta1^t) m / (sqrt(v / (1 - beta2^t)) + epsilon)`.
    Adam,
    /// Adam after `w *= 1 - rate weight_decay`.
    AdamW,
    /// Adam with the greatest `v` so far, kept in a third row, in place of `v`.
    AmsGrad,
    /// `v = rho v + (1 - rho) g^2; d = g sqrt(u + epsilon) / sqrt(v + epsilon); u = rho u + (1 - rho) d^2; w -= rate d`.
    AdaDelta,
}

impl Rule {
    pub(crate) fn state_rows(self) -> usize {
        match self {
            Self::Plain => 0,
            Self::Momentum => 1,
            Self::Adam | Self::AdamW | Self::AdaDelta => 2,
            Self::AmsGrad => 3,
        }
    }
}

impl Optimizer {
    /// Stochastic gradient descent. With a `momentum` of 0 it has no state.
    pub fn sgd(momentum: f64) -> Self {
        Self { rule: if momentum == 0.0 { Rule::Plain } else { Rule::Momentum }, first_decay: momentum, ..Self::adam() }
    }

    /// Adam, with betas of 0.9 and 0.999 and `epsilon` 1e-8.
    pub fn adam() -> Self {
        Self { rule: Rule::Adam, first_decay: 0.9, second_decay: 0.999, epsilon: 1e-8, weight_decay: 0.0 }
    }

    /// Adam whose weight decay, 0.01 by default, shrinks the weights and stays out of the gradient.
    pub fn adamw() -> Self {
        Self { rule: Rule::AdamW, weight_decay: 0.01, ..Self::adam() }
    }

    /// Adam that divides by the greatest second moment so far.
    pub fn amsgrad() -> Self {
        Self { rule: Rule::AmsGrad, ..Self::adam() }
    }

    /// AdaDelta with the decay `rho`, usually 0.9, and `epsilon` 1e-6.
    pub fn adadelta(rho: f64) -> Self {
        Self { rule: Rule::AdaDelta, first_decay: rho, epsilon: 1e-6, ..Self::adam() }
    }

    /// The decays of Adam's two moments. For SGD and AdaDelta, `first` is the momentum or `rho`.
    pub fn betas(self, first: f64, second: f64) -> Self {
        let rule = if matches!(self.rule, Rule::Plain | Rule::Momentum) { Self::sgd(first).rule } else { self.rule };
        Self { rule, first_decay: first, second_decay: second, ..self }
    }

    /// What keeps the divisor from 0.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// The pull of each weight towards 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// One step for contiguous f32 or f64 `weights`, from a contiguous `gradient` of any floating-point type.
    pub fn step(&self, weights: &TensorDesc, gradient: &TensorDesc) -> Result<OptimizerStep> {
        for (name, value) in [("the first decay", self.first_decay), ("the second decay", self.second_decay)] {
            ensure!((0.0..1.0).contains(&value), "{name} is {value}; expected at least 0 and less than 1");
        }
        for (name, value) in [("epsilon", self.epsilon), ("weight_decay", self.weight_decay)] {
            ensure!(value >= 0.0 && value.is_finite(), "{name} is {value}; expected a number that is 0 or more");
        }
        let dtype = weights.dtype();
        ensure!(Unsupported: matches!(dtype, DType::F32 | DType::F64), "weights is {dtype}; expected f32 or f64");
        check_companion("gradient", gradient, weights)?;
        let state = TensorDesc::new(dtype, &[self.rule.state_rows(), weights.len()])?;
        let spec = Spec::new("optimizer step", *self)
            .input(slot::SCHEDULE, "schedule", &TensorDesc::new(dtype, &[3])?)
            .input(slot::GRADIENT, "gradient", gradient)
            .when(self.rule != Rule::Plain, |spec| spec.operand(slot::STATE, "state", &state, Role::PlainOutput))
            .operand(slot::WEIGHTS, "weights", weights, Role::PlainOutput);
        spec.with_main_output(slot::WEIGHTS).checked().map(OptimizerStep)
    }
}

fn check_companion(name: &str, desc: &TensorDesc, weights: &TensorDesc) -> Result<()> {
    same_sizes(name, desc, weights.sizes())?;
    is_float(name, desc)?;
    ensure!(Unsupported: desc.is_contiguous(), "{name} is {desc}; expected it contiguous");
    Ok(())
}

operation! {
    /// One step, in place and without blending: see [`Optimizer::step`].
    ///
    /// `schedule` holds what changes from step to step, so that a recording can be replayed: the rate, the step's
    /// number from 1, and a factor on the gradient. `state` starts as zeros.
    OptimizerStep
}

impl OptimizerStep {
    /// The shape of `schedule`: three values of the weights' type.
    pub fn schedule(&self) -> &TensorDesc {
        self.0.desc(slot::SCHEDULE)
    }

    /// The shape of `state`, a row for each moment, if the rule keeps any.
    pub fn state(&self) -> Option<&TensorDesc> {
        self.0.get(slot::STATE)
    }

    /// Has runs also write the new weights to `copy`, in its own floating-point type, for mixed precision.
    pub fn with_copy(self, copy: &TensorDesc) -> Result<Self> {
        check_companion("copy", copy, self.output())?;
        Ok(Self(self.0.operand(slot::COPY, "copy", copy, Role::PlainOutput)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct OptimizerProblem {
    pub optimizer: Optimizer,
    pub len: usize,
    /// The type of the weights, the state and the schedule.
    pub dtype: DType,
    pub gradient: DType,
    pub copy: Option<DType>,
}

impl Parameters for Optimizer {
    fn check_layouts(&self, spec: &Spec) -> Result<()> {
        let weights = spec.desc(slot::WEIGHTS);
        ensure!(Unsupported: weights.is_contiguous(), "weights is {weights}; expected it contiguous");
        Ok(())
    }

    fn problem(&self, spec: &Spec) -> Problem {
        let weights = spec.desc(slot::WEIGHTS);
        Problem::Optimizer(OptimizerProblem {
            optimizer: *self,
            len: weights.len(),
            dtype: weights.dtype(),
            gradient: spec.desc(slot::GRADIENT).dtype(),
            copy: spec.get(slot::COPY).map(TensorDesc::dtype),
        })
    }
}

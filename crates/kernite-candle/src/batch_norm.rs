//! Batch norm, with an activation fused in.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, ModuleT, Tensor, Var, bail};
use candle_nn::{BatchNormConfig, VarBuilder};
use kernite::View;
use kernite::op::{self, Activation};

use crate::Result;
use crate::function::{Custom, Function, Gradients, launch};
use crate::storage::{Output, with_views};

/// Batch norm over axis 1, and optionally an activation, as one operation each way.
///
/// Parameters and statistics are `[channels]`, in any float type. The arithmetic is in f64 for f64 inputs, and
/// otherwise in f32. Training normalises by the batch's statistics and moves the running ones towards them, as
/// [`candle_nn::BatchNorm`] does.
///
/// ```
/// use candle_core::{DType, Device, ModuleT, Tensor, Var};
/// use kernite_candle::{Activation, BatchNorm};
///
/// let (ones, zeros) = (|| Var::ones(1, DType::F32, &Device::Cpu), || Var::zeros(1, DType::F32, &Device::Cpu));
/// let (weight, bias, mean, variance) = (ones()?, zeros()?, zeros()?, ones()?);
/// let layer = BatchNorm::new(&weight, &bias, &mean, &variance).epsilon(0.0).activation(Activation::relu());
/// let y = layer.forward_t(&Tensor::new(&[[8f32], [12.]], &Device::Cpu)?, true)?;
/// assert_eq!((y.to_vec2::<f32>()?, mean.to_vec1::<f32>()?), (vec![vec![0.], vec![1.]], vec![1.]));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BatchNorm {
    weight: Tensor,
    bias: Tensor,
    /// The mean and the variance.
    running: [Var; 2],
    /// Otherwise the weight and the bias are constants that change nothing.
    is_affine: bool,
    epsilon: f64,
    momentum: f64,
    activation: Option<Activation>,
}

/// As [`candle_nn::batch_norm()`], with its parameters' names and first values. `remove_mean` must be left on.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> candle_core::Result<BatchNorm> {
    let config = config.into();
    if !config.remove_mean {
        bail!("{}: remove_mean is false, but it always removes the mean", Training::NAME);
    }
    let made = candle_nn::batch_norm(num_features, config, vb)?;
    let (mean, variance) = (made.running_mean(), made.running_var());
    let layer = match made.weight_and_bias() {
        Some((weight, bias)) => BatchNorm::from_tensors(weight, bias, mean, variance)?,
        None => BatchNorm::from_tensors(&mean.ones_like()?, &mean.zeros_like()?, mean, variance)?,
    };
    Ok(BatchNorm { is_affine: config.affine, ..layer }.epsilon(config.eps).momentum(config.momentum))
}

impl BatchNorm {
    /// A layer that shares these tensors, with `epsilon` 1e-5, `momentum` 0.1 and no activation.
    pub fn new(weight: &Tensor, bias: &Tensor, running_mean: &Var, running_variance: &Var) -> Self {
        let (weight, bias, running) = (weight.clone(), bias.clone(), [running_mean.clone(), running_variance.clone()]);
        Self { weight, bias, running, is_affine: true, epsilon: 1e-5, momentum: 0.1, activation: None }
    }

    /// As [`new`](Self::new), from tensors such as a `VarBuilder` gives. Statistics that are not variables are copied.
    pub fn from_tensors(
        weight: &Tensor,
        bias: &Tensor,
        running_mean: &Tensor,
        running_variance: &Tensor,
    ) -> candle_core::Result<Self> {
        Ok(Self::new(weight, bias, &Var::from_tensor(running_mean)?, &Var::from_tensor(running_variance)?))
    }

    /// What is added to the variance.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// A batch's share in the new running statistics, from 0 to 1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Applies an activation to the result.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// The running mean.
    pub fn running_mean(&self) -> &Tensor {
        &self.running[0]
    }

    /// The running variance.
    pub fn running_var(&self) -> &Tensor {
        &self.running[1]
    }

    /// What [`epsilon`](Self::epsilon) has set.
    pub fn eps(&self) -> f64 {
        self.epsilon
    }

    /// The parameters, unless the layer was made without any.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.is_affine.then_some((&self.weight, &self.bias))
    }

    /// `forward_t` in training.
    pub fn forward_train(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.forward_t(x, true)
    }

    pub(crate) fn to_candle(&self) -> candle_core::Result<candle_nn::BatchNorm> {
        if self.activation.is_some() {
            bail!("{}: it has an activation, which no convolution can absorb", Training::NAME);
        }
        let [mean, variance, weight, bias] =
            [self.running_mean(), self.running_var(), &self.weight, &self.bias].map(Tensor::clone);
        candle_nn::BatchNorm::new(weight.elem_count(), mean, variance, weight, bias, self.epsilon)
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> candle_core::Result<Tensor> {
        let (wide, momentum) = (if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 }, self.momentum);
        let (weight, bias) = (self.weight.to_dtype(wide)?.contiguous()?, self.bias.to_dtype(wide)?.contiguous()?);
        let widened = |running: &Var| running.as_detached_tensor().to_dtype(wide);
        let settings =
            self.activation.into_iter().fold(op::BatchNorm::new().epsilon(self.epsilon), op::BatchNorm::activation);
        if !train {
            // Copies, since training may move the running statistics before the backward pass.
            let [mean, variance] = self.running.each_ref().map(|running| widened(running)?.copy());
            return x.apply_op3(&weight, &bias, Custom(Frozen { settings, statistics: [mean?, variance?] }));
        } else if !(0.0..=1.0).contains(&momentum) {
            bail!("{}: momentum is {momentum}; expected 0 to 1", Training::NAME);
        }
        let found = Arc::new(OnceLock::new());
        let y = x.apply_op3(&weight, &bias, Custom(Training { settings, found: found.clone() }))?;
        let moments = found.get().filter(|_| x.elem_count() > 0).into_iter().flat_map(|found| &found.moments);
        for (running, batch) in self.running.iter().zip(moments) {
            let moved = ((widened(running)? * (1.0 - momentum))? + (batch * momentum)?)?;
            running.set(&moved.to_dtype(running.dtype())?)?;
        }
        Ok(y)
    }
}

struct Training {
    settings: op::BatchNorm,
    found: Arc<OnceLock<Found>>,
}

/// A batch's statistics.
struct Found {
    /// The mean and the inverse deviation.
    saved: [Tensor; 2],
    /// The mean and the unbiased variance.
    moments: [Tensor; 2],
}

impl Function for Training {
    const NAME: &'static str = "kernite batch norm";

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output> {
        let (x, weight, bias) = (inputs[0], inputs[1], inputs[2]);
        let small = self.settings.parameters(x.desc())?.reshape(&x.desc().sizes()[1..2])?;
        let pair = || -> Result<_> { Ok([Output::like(&small)?, Output::like(&small)?]) };
        let (mut y, mut saved, mut moments) = (Output::like(x.desc())?, pair()?, pair()?);
        let operation = self.settings.training(x.desc())?.with_output(&y.desc)?.with_running_statistics();
        let (out, outs) = (y.view_mut()?, (both(&mut saved)?, both(&mut moments)?));
        launch(&operation, |plan, on| plan.run_with(on, x, weight, bias, None, out, Some(outs.0), Some(outs.1)))?;
        let [saved, moments] = [saved, moments].map(|pair| pair.map(Output::into_tensor));
        self.found.get_or_init(|| Found { saved, moments });
        Ok(y)
    }

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, _: [bool; 3]) -> Result<Gradients> {
        let found = self.found.get().ok_or("the forward pass has not run")?;
        gradients(self.settings.backward(inputs[0].desc(), dy.desc())?, inputs, dy, &found.saved)
    }
}

struct Frozen {
    settings: op::BatchNorm,
    /// The mean and the variance.
    statistics: [Tensor; 2],
}

impl Function for Frozen {
    const NAME: &'static str = Training::NAME;

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output> {
        let (x, mut y) = (inputs[0], Output::like(inputs[0].desc())?);
        let (operation, out) = (self.settings.inference(x.desc())?.with_output(&y.desc)?, y.view_mut()?);
        with_views(&self.statistics.each_ref(), |given| {
            launch(&operation, |plan, on| plan.run_with(on, x, inputs[1], inputs[2], (given[0], given[1]), None, out))
        })?;
        Ok(y)
    }

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, _: [bool; 3]) -> Result<Gradients> {
        gradients(self.settings.backward_frozen(inputs[0].desc(), dy.desc())?, inputs, dy, &self.statistics)
    }
}

fn gradients(
    operation: op::BatchNormBackward,
    inputs: &[View<'_>],
    dy: View<'_>,
    statistics: &[Tensor; 2],
) -> Result<Gradients> {
    let (x, weight, bias) = (inputs[0], inputs[1], inputs[2]);
    let (mut dx, mut small) = (Output::like(x.desc())?, [Output::like(weight.desc())?, Output::like(bias.desc())?]);
    let (operation, out, outs) = (operation.with_output(&dx.desc)?, dx.view_mut()?, both(&mut small)?);
    let bias = operation.takes_bias().then_some(bias);
    with_views(&statistics.each_ref(), |given| {
        launch(&operation, |plan, on| {
            plan.run_with(on, (x, dy), weight, (given[0], given[1]), bias, None, out, outs, None)
        })
    })?;
    let [dweight, dbias] = small;
    Ok([dx, dweight, dbias].map(Some))
}

fn both([first, second]: &mut [Output; 2]) -> Result<(kernite::ViewMut<'_>, kernite::ViewMut<'_>)> {
    Ok((first.view_mut()?, second.view_mut()?))
}

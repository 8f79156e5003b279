//! Convolution and its transpose. Each one's forward pass is the other's data gradient.

use candle_core::Tensor;
use kernite::op::{Binary, BinaryFn, Conv, Convert, Epilogue, Reduce, Reduction};
use kernite::{TensorDesc, View};

use crate::Result;
use crate::function::{Custom, Function, Gradients, launch};
use crate::storage::Output;

/// Convolves `x` with `w`, which is `[output channels, input channels / groups, window..]`, and adds any `bias`.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use kernite_candle::{Conv, conv};
///
/// let x = Tensor::new(&[[[1f32, 2., 4., 8.]]], &Device::Cpu)?;
/// let w = Tensor::new(&[[[-1f32, 1.]]], &Device::Cpu)?;
/// assert_eq!(conv(&x, &w, None, &Conv::new().stride([2]))?.to_vec3::<f32>()?, [[[1., 4.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv(x: &Tensor, w: &Tensor, bias: Option<&Tensor>, settings: &Conv) -> candle_core::Result<Tensor> {
    apply(Direct(settings.clone()), x, w, bias)
}

/// The transposed convolution of `x` with `w`, which is `[input channels, output channels / groups, window..]`.
///
/// `output_padding` adds positions at the end of each spatial axis: fewer than the stride or than the dilation.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use kernite_candle::{Conv, conv_transpose};
///
/// let x = Tensor::new(&[[[1f32, 4.]]], &Device::Cpu)?;
/// let w = Tensor::new(&[[[-1f32, 1.]]], &Device::Cpu)?;
/// let y = conv_transpose(&x, &w, None, &Conv::new().stride([2]), [0])?;
/// assert_eq!(y.to_vec3::<f32>()?, [[[-1., 1., -4., 4.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn conv_transpose(
    x: &Tensor,
    w: &Tensor,
    bias: Option<&Tensor>,
    settings: &Conv,
    output_padding: impl AsRef<[usize]>,
) -> candle_core::Result<Tensor> {
    apply(Transposed { conv: settings.clone(), output_padding: output_padding.as_ref().into() }, x, w, bias)
}

fn apply(function: impl Function, x: &Tensor, w: &Tensor, bias: Option<&Tensor>) -> candle_core::Result<Tensor> {
    match bias {
        Some(bias) => x.apply_op3(w, &bias.flatten_all()?, Custom(function)),
        None => x.apply_op2(w, Custom(function)),
    }
}

struct Direct(Conv);

impl Function for Direct {
    const NAME: &'static str = "kernite conv";

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output> {
        convolve(&self.0, inputs[0], inputs[1], inputs.get(2).copied())
    }

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, wanted: [bool; 3]) -> Result<Gradients> {
        let (x, w) = (inputs[0], inputs[1]);
        Ok([
            wanted[0].then(|| data_gradient(&self.0, dy, w, x.desc())).transpose()?,
            wanted[1].then(|| filter_gradient(&self.0, x, dy, w.desc())).transpose()?,
            wanted[2].then(|| bias_gradient(dy)).transpose()?,
        ])
    }
}

struct Transposed {
    conv: Conv,
    output_padding: Vec<usize>,
}

impl Function for Transposed {
    const NAME: &'static str = "kernite conv_transpose";

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output> {
        let (x, w) = (inputs[0], inputs[1]);
        let operation = self.conv.transposed(x.desc(), w.desc(), &self.output_padding)?;
        let mut y = Output::like(operation.output())?;
        let (desc, out) = (y.desc, y.view_mut()?);
        launch(&operation.with_output(&desc)?, |plan, on| plan.run_with(on, x, w, out))?;
        if let Some(bias) = inputs.get(2) {
            let (channels, values) = (desc.sizes()[1], bias.desc().len());
            if values != channels {
                return Err(format!("bias has {values} values; expected one for each of {channels} channels").into());
            }
            let (bias, out) = (bias.reshape(&per_channel(&desc))?, y.view_mut()?);
            let sum = Binary::new(BinaryFn::Add, &desc, bias.desc(), &desc)?;
            launch(&sum, |plan, on| plan.run_in_place_with(on, out, bias))?;
        }
        Ok(y)
    }

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, wanted: [bool; 3]) -> Result<Gradients> {
        let (x, w) = (inputs[0], inputs[1]);
        // A whole stride of output padding makes room for windows that `x` lacks, which count as zeros.
        let windows = *self.conv.forward(dy.desc(), w.desc())?.output();
        let has_more = windows.sizes() != x.desc().sizes();
        let dx = || {
            let dx = convolve(&self.conv, dy, w, None)?;
            if has_more { resized(dx.view()?, x.desc()) } else { Ok(dx) }
        };
        let dw = || {
            let padded = has_more.then(|| resized(x, &windows)).transpose()?;
            filter_gradient(&self.conv, dy, padded.as_ref().map_or(Ok(x), Output::view)?, w.desc())
        };
        let dbias = wanted[2].then(|| bias_gradient(dy)).transpose()?;
        Ok([wanted[0].then(dx).transpose()?, wanted[1].then(dw).transpose()?, dbias])
    }
}

fn convolve(conv: &Conv, x: View<'_>, w: View<'_>, bias: Option<View<'_>>) -> Result<Output> {
    let epilogue = bias.iter().fold(Epilogue::new(), |epilogue, bias| epilogue.bias(bias.desc()));
    let operation = conv.fused(x.desc(), w.desc(), &epilogue)?;
    let mut y = Output::like(operation.output())?;
    let (operation, out) = (operation.with_output(&y.desc)?, y.view_mut()?);
    launch(&operation, |plan, on| plan.run_with(on, x, w, bias, None, out))?;
    Ok(y)
}

fn data_gradient(conv: &Conv, dy: View<'_>, w: View<'_>, x: &TensorDesc) -> Result<Output> {
    let mut dx = Output::like(x)?;
    let (operation, out) = (conv.backward_data(dy.desc(), w.desc(), &dx.desc)?, dx.view_mut()?);
    launch(&operation, |plan, on| plan.run_with(on, dy, w, out))?;
    Ok(dx)
}

fn filter_gradient(conv: &Conv, x: View<'_>, dy: View<'_>, w: &TensorDesc) -> Result<Output> {
    let mut dw = Output::like(w)?;
    let (operation, out) = (conv.backward_filter(x.desc(), dy.desc(), &dw.desc)?, dw.view_mut()?);
    launch(&operation, |plan, on| plan.run_with(on, x, dy, out))?;
    Ok(dw)
}

/// `from` cut to the sizes of `to`, or padded to them with zeros.
fn resized(mut from: View<'_>, to: &TensorDesc) -> Result<Output> {
    let mut result = Output::like(to)?;
    let mut out = result.view_mut()?;
    for (axis, &size) in to.sizes().iter().enumerate() {
        let size = size.min(from.desc().sizes()[axis]);
        (from, out) = (from.narrow(axis, 0, size)?, out.narrow(axis, 0, size)?);
    }
    launch(&Convert::new(from.desc(), out.desc())?, |plan, on| plan.run_with(on, from, out))?;
    Ok(result)
}

fn bias_gradient(dy: View<'_>) -> Result<Output> {
    let mut dbias = Output::like(&TensorDesc::new(dy.desc().dtype(), &dy.desc().sizes()[1..2])?)?;
    let out = dbias.view_mut()?.reshape(&per_channel(dy.desc()))?;
    launch(&Reduce::new(Reduction::Sum, dy.desc(), out.desc())?, |plan, on| plan.run_with(on, dy, out))?;
    Ok(dbias)
}

/// The image's sizes, with 1 for all but the channels.
fn per_channel(image: &TensorDesc) -> Vec<usize> {
    image.sizes().iter().enumerate().map(|(axis, &size)| if axis == 1 { size } else { 1 }).collect()
}

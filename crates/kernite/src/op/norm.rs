//! Layer, RMS, group and instance norm, which take their statistics within each example.

use super::Problem;
use super::nest::Axes;
use super::pointwise::Program;
use super::spec::{Parameters, Role, Spec, is_float, operation, same_shape};
use crate::desc::MAX_RANK;
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    use crate::op::pointwise::{MAX_INPUTS, MAX_SCALARS, slot::INPUTS};

    pub const X: usize = 0;
    /// `y` going forward, and `dx` going backward.
    pub const OUT: usize = 1;
    pub const SCALE: usize = 2;
    pub const BIAS: usize = 3;
    pub const MEAN: usize = 4;
    /// `1 / sqrt(variance + epsilon)`.
    pub const INVERSE: usize = 5;
    pub const RESIDUAL: usize = 6;
    /// Past the operands of any epilogue.
    pub const SUM: usize = INPUTS + MAX_INPUTS + MAX_SCALARS;
    pub const DY: usize = 7;
    pub const DSCALE: usize = 8;
    pub const DBIAS: usize = 9;
}

#[derive(Clone, Debug, PartialEq)]
enum Over {
    Axes(Box<[usize]>),
    Groups(usize),
    Instances,
}

/// The settings of `y = (s - mean) / sqrt(variance + epsilon) * scale + bias`, where `s` is `x + residual`.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::Norm};
///
/// let device = Device::open("auto")?;
/// let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2, 2])?, &[1.0f32, 5.0, 8.0, 6.0])?;
/// let scale = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2])?, &[3.0f32, 4.0])?;
/// let norm = Norm::layer([1]).epsilon(0.0).scale(DType::F32).forward(x.desc())?;
/// let mut y = Tensor::zeros(&device, norm.output())?;
/// device.plan(&norm)?.run(x.view(), None, (Some(scale.view()), None), y.view_mut(), None, None)?;
/// assert_eq!(y.to_vec::<f32>()?, [-3.0, 4.0, 3.0, -4.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Norm {
    over: Over,
    is_centered: bool,
    epsilon: f64,
    scale: Option<DType>,
    bias: Option<DType>,
    residual: Option<TensorDesc>,
}

impl Norm {
    /// Statistics over any set of axes, with parameters for each point of those axes.
    pub fn layer(axes: impl AsRef<[usize]>) -> Self {
        Self::over(Over::Axes(axes.as_ref().into()))
    }

    /// As [`layer`](Self::layer) with the mean taken as 0, so that the variance is the mean square.
    pub fn rms(axes: impl AsRef<[usize]>) -> Self {
        Self { is_centered: false, ..Self::layer(axes) }
    }

    /// Statistics over each example's pixels in each of `groups` runs of channels, with parameters for each channel.
    pub fn group(groups: usize) -> Self {
        Self::over(Over::Groups(groups))
    }

    /// As [`group`](Self::group), with a group for each channel.
    pub fn instance() -> Self {
        Self::over(Over::Instances)
    }

    fn over(over: Over) -> Self {
        Self { over, is_centered: true, epsilon: 1e-5, scale: None, bias: None, residual: None }
    }

    /// What is added to the variance: 1e-5 by default.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Has runs take a scale, in f32 or the type of `x`. For f64 data it is f64.
    pub fn scale(self, dtype: DType) -> Self {
        Self { scale: Some(dtype), ..self }
    }

    /// Has runs take a bias, of a type as for [`scale`](Self::scale).
    pub fn bias(self, dtype: DType) -> Self {
        Self { bias: Some(dtype), ..self }
    }

    /// Adds a tensor of the shape of `x` to it first.
    pub fn residual(self, residual: &TensorDesc) -> Self {
        Self { residual: Some(*residual), ..self }
    }

    /// The shape of the saved mean and inverse deviation: contiguous, and f32, or f64 for f64 data.
    ///
    /// It is that of `x` with size 1 on the normalised axes, or `[batch, groups]`.
    pub fn statistics(&self, x: &TensorDesc) -> Result<TensorDesc> {
        let resolved = self.resolve(x)?;
        let sizes = resolved.sizes_on(x, resolved.reduced.others());
        TensorDesc::new(x.dtype().accumulator(), if resolved.groups.is_some() { &sizes[..2] } else { &sizes })
    }

    /// The norm. The scale and the bias are contiguous, with the sizes of the normalised axes, or `[channels]`.
    pub fn forward(&self, x: &TensorDesc) -> Result<NormForward> {
        let mut spec = Spec::new("norm", self.resolve(x)?).input(slot::X, "x", x);
        if let Some(residual) = &self.residual {
            same_shape("residual", residual, x)?;
            spec = spec.input(slot::RESIDUAL, "residual", residual);
        }
        for (slot, name, dtype) in [(slot::SCALE, "scale", self.scale), (slot::BIAS, "bias", self.bias)] {
            if let Some(dtype) = dtype {
                spec = spec.input(slot, name, &self.parameter(name, dtype, x)?);
            }
        }
        Ok(NormForward(spec.output(slot::OUT, "y", &x.resized(x.sizes())?)))
    }

    /// As [`forward`](Self::forward), and saves the [`statistics`](Self::statistics) for the backward pass.
    pub fn training(&self, x: &TensorDesc) -> Result<NormForward> {
        let (spec, saved) = (self.forward(x)?.0, self.statistics(x)?);
        let spec = spec.operand(slot::MEAN, "the saved mean", &saved, Role::PlainOutput);
        Ok(NormForward(spec.operand(slot::INVERSE, "the saved inverse deviation", &saved, Role::PlainOutput)))
    }

    /// The gradients of [`training`](Self::training). After a residual, `x` is the sum, and `dx` serves both terms.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<NormBackward> {
        let saved = self.statistics(x)?;
        same_shape("dy", dy, x)?;
        let mut spec = Spec::new("norm backward", self.resolve(x)?)
            .input(slot::X, "x", x)
            .input(slot::DY, "dy", dy)
            .input(slot::MEAN, "mean", &saved)
            .input(slot::INVERSE, "the inverse deviation", &saved);
        if let Some(dtype) = self.scale {
            let scale = self.parameter("scale", dtype, x)?;
            spec = spec.input(slot::SCALE, "scale", &scale).operand(slot::DSCALE, "dscale", &scale, Role::Output);
        }
        if let Some(dtype) = self.bias {
            spec = spec.operand(slot::DBIAS, "dbias", &self.parameter("bias", dtype, x)?, Role::Output);
        }
        Ok(NormBackward(spec.output(slot::OUT, "dx", &x.resized(x.sizes())?)))
    }

    fn parameter(&self, name: &str, dtype: DType, x: &TensorDesc) -> Result<TensorDesc> {
        let (data, wide) = (x.dtype(), x.dtype().accumulator());
        let or_wide = if data == wide { String::new() } else { format!(" or {wide}") };
        ensure!(Unsupported: dtype == data || dtype == wide, "{name} is {dtype}; expected {data}{or_wide}");
        let axes = match &self.over {
            Over::Axes(axes) => &**axes,
            Over::Groups(_) | Over::Instances => &[1],
        };
        let sizes = (0..x.rank()).filter(|axis| axes.contains(axis)).map(|axis| x.sizes()[axis]);
        TensorDesc::new(dtype, &sizes.collect::<Vec<_>>())
    }

    fn resolve(&self, x: &TensorDesc) -> Result<Resolved> {
        let (&Self { is_centered, epsilon, .. }, rank) = (self, x.rank());
        is_float("x", x)?;
        ensure!(epsilon >= 0.0 && epsilon.is_finite(), "epsilon is {epsilon}; expected a number that is 0 or more");
        if let Over::Axes(axes) = &self.over {
            ensure!(!axes.is_empty(), "axes is empty; expected at least one axis to normalise over");
            for (place, axis) in axes.iter().enumerate() {
                ensure!(*axis < rank, "axes names axis {axis}, but x has {rank} axes");
                ensure!(!axes[..place].contains(axis), "axes names axis {axis} twice");
            }
            return Ok(Resolved { is_centered, epsilon, groups: None, reduced: Axes::of(axes.iter().copied()) });
        }
        let most = MAX_RANK - 1;
        ensure!((2..=most).contains(&rank), "x has {rank} axes; expected batch and channels, and {most} at most");
        let channels = x.sizes()[1];
        let groups = if let Over::Groups(groups) = self.over { groups } else { channels.max(1) };
        ensure!(groups > 0 && channels.is_multiple_of(groups), "{groups} groups do not divide {channels} channels");
        Ok(Resolved { is_centered, epsilon, groups: Some(groups), reduced: Axes::of([0, 1]).others() })
    }
}

operation! {
    /// A norm: see [`Norm::forward`]. `parameters` are the scale and the bias.
    ///
    /// `saved` receives the mean, which is 0 for an RMS norm, and `1 / sqrt(variance + epsilon)`.
    NormForward
}

impl NormForward {
    /// Has runs also write `x + residual` to a tensor of this layout. It takes no blend.
    pub fn with_sum(self, sum: &TensorDesc) -> Result<Self> {
        ensure!(self.0.get(slot::RESIDUAL).is_some(), "the sum is asked for, but the norm has no residual");
        same_shape("sum", sum, self.output())?;
        self.0.operand(slot::SUM, "sum", sum, Role::PlainOutput).checked().map(Self)
    }
}

operation! {
    /// The gradients: see [`Norm::backward`]. `dparameters` receives those of the scale and the bias, if it has them.
    NormBackward
}

impl NormBackward {
    /// Has runs give `dx` alone, for parameters that are frozen.
    #[must_use]
    pub fn without_parameter_gradients(self) -> Self {
        Self(self.0.without(slot::DSCALE).without(slot::DBIAS))
    }
}

#[derive(Clone, Copy, Debug)]
struct Resolved {
    is_centered: bool,
    epsilon: f64,
    /// What the channel axis is split into, ahead of the channels of each.
    groups: Option<usize>,
    /// Among the axes after that split.
    reduced: Axes,
}

impl Resolved {
    fn split_sizes(&self, x: &TensorDesc) -> Vec<usize> {
        let sizes = x.sizes();
        self.groups.map_or(sizes.to_vec(), |groups| [&[sizes[0], groups, sizes[1] / groups], &sizes[2..]].concat())
    }

    /// The sizes after the split, with 1 on all but `axes`.
    fn sizes_on(&self, x: &TensorDesc, axes: Axes) -> Vec<usize> {
        let sizes = self.split_sizes(x).into_iter().enumerate();
        sizes.map(|(axis, size)| if axes.contains(axis) { size } else { 1 }).collect()
    }
}

/// Either pass of a norm. Every descriptor has the same sizes, in which the channels of a group norm are two axes.
///
/// An output may lie exactly over an input of its sizes. The blend of `out` comes after the epilogue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NormProblem {
    /// Whether the mean is taken out. If not, it is saved as 0.
    pub is_centered: bool,
    pub epsilon: f64,
    /// The axes that statistics are taken over.
    pub reduced: Axes,
    /// The axes that parameters vary along.
    pub weighted: Axes,
    pub x: TensorDesc,
    pub out: TensorDesc,
    /// Where each element's mean and inverse deviation are, in the accumulator type.
    pub statistics: TensorDesc,
    /// Where each element's scale, bias and their gradients are. Each has a type of its own.
    pub parameters: TensorDesc,
    pub scale: Option<DType>,
    pub bias: Option<DType>,
    pub residual: Option<TensorDesc>,
    pub sum: Option<TensorDesc>,
    /// Whether a forward pass writes the statistics.
    pub saves: bool,
    pub epilogue: Option<Program<TensorDesc>>,
    /// Makes it a backward pass.
    pub dy: Option<TensorDesc>,
    pub dscale: Option<DType>,
    pub dbias: Option<DType>,
}

impl NormProblem {
    /// Whether it is a group or instance norm, whose axes are the batch, the groups, their channels and the pixels.
    pub fn is_grouped(&self) -> bool {
        self.weighted != self.reduced
    }

    /// Whether it gives the gradient of the scale or the bias.
    pub fn learns(&self) -> bool {
        self.dscale.or(self.dbias).is_some()
    }

    pub fn has_parameters(&self) -> bool {
        self.scale.or(self.bias).is_some() || self.learns()
    }

    /// The inputs of `epilogue` have the sizes that the caller gave `x`.
    pub(super) fn set_epilogue(&mut self, epilogue: &Program<TensorDesc>) {
        self.epilogue = Some(epilogue.laid_out(|input| split(&input, self.x.sizes())));
    }
}

fn split(desc: &TensorDesc, sizes: &[usize]) -> TensorDesc {
    desc.reshape(sizes).expect("splitting an axis needs no copy")
}

impl Parameters for Resolved {
    fn problem(&self, spec: &Spec) -> Problem {
        let (Self { is_centered, epsilon, groups, reduced }, x) = (*self, spec.desc(slot::X));
        let (sizes, weighted) = (self.split_sizes(x), if groups.is_some() { Axes::of([1, 2]) } else { reduced });
        let along = |axes| {
            let small = TensorDesc::new(x.dtype().accumulator(), &self.sizes_on(x, axes));
            small.and_then(|small| small.broadcast_to(&sizes)).expect("it is no larger than x")
        };
        let whole = |slot| spec.get(slot).map(|desc| split(desc, &sizes));
        // `DY` does not tell, since an epilogue's operands take the slots from there on.
        let is_backward = spec.at(slot::MEAN).is_some_and(|mean| mean.is_input());
        let dtype = |slot| spec.get(slot).map(TensorDesc::dtype);
        Problem::Norm(NormProblem {
            is_centered,
            epsilon,
            reduced,
            weighted,
            x: split(x, &sizes),
            out: split(spec.desc(slot::OUT), &sizes),
            statistics: along(reduced.others()),
            parameters: along(weighted),
            scale: dtype(slot::SCALE),
            bias: dtype(slot::BIAS),
            residual: whole(slot::RESIDUAL),
            sum: whole(slot::SUM),
            saves: !is_backward && spec.get(slot::MEAN).is_some(),
            epilogue: None,
            dy: is_backward.then(|| split(spec.desc(slot::DY), &sizes)),
            dscale: dtype(slot::DSCALE).filter(|_| is_backward),
            dbias: dtype(slot::DBIAS).filter(|_| is_backward),
        })
    }
}

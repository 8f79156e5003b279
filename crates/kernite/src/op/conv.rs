//! Convolution in one to three dimensions.

use super::pointwise::Program;
use super::spec::{Operand, Parameters, Role, Spec, is_float, operation, same_shape, same_sizes, same_type};
use super::window::{Geometry, ImageStrides, PerAxis, image_sizes, setting, spatial_rank, three};
use super::{Activation, Problem};
use crate::error::{Result, ensure, error};
use crate::{DType, TensorDesc};

/// Operand slots. The gradient of a tensor takes that tensor's slot.
pub(crate) mod slot {
    pub const X: usize = 0;
    pub const W: usize = 1;
    pub const Y: usize = 2;
    pub const BIAS: usize = 3;
    pub const RESIDUAL: usize = 4;
}

/// Engines keep a table with an entry for each tap.
const MAX_TAPS: usize = 1 << 20;

/// The settings of a convolution. Its filter is `[output channels, input channels / groups, window..]`.
///
/// `y[n, k, o] = sum over c and t of x[n, c, o * stride + t * dilation - padding] * w[k, c, t]`, with `x` zero outside.
///
/// ```
/// use kernite::{DType, TensorDesc, op::Conv};
///
/// let x = TensorDesc::new(DType::F32, &[8, 3, 224, 224])?.channels_last();
/// let w = TensorDesc::new(DType::F32, &[64, 3, 7, 7])?;
/// let stem = Conv::new().stride([2, 2]).padding([3, 3]).forward(&x, &w)?;
/// assert_eq!(*stem.output(), TensorDesc::new(DType::F32, &[8, 64, 112, 112])?.channels_last());
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Conv {
    stride: PerAxis,
    dilation: PerAxis,
    pad_before: PerAxis,
    pad_after: PerAxis,
    groups: usize,
    flip: bool,
    tf32: bool,
}

impl Default for Conv {
    fn default() -> Self {
        Self::new()
    }
}

impl Conv {
    /// Stride 1, no padding, no dilation, one group, and the filter as it is (cross-correlation).
    pub fn new() -> Self {
        Self { stride: None, dilation: None, pad_before: None, pad_after: None, groups: 1, flip: false, tf32: false }
    }

    /// The step between windows along each spatial axis.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: Some(stride.as_ref().into()), ..self }
    }

    /// The step between the taps of a window.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self { dilation: Some(dilation.as_ref().into()), ..self }
    }

    /// The zeros on both sides of each spatial axis.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        self.uneven_padding(&padding, &padding)
    }

    /// The zeros before and after each spatial axis.
    pub fn uneven_padding(self, before: impl AsRef<[usize]>, after: impl AsRef<[usize]>) -> Self {
        Self { pad_before: Some(before.as_ref().into()), pad_after: Some(after.as_ref().into()), ..self }
    }

    /// Splits the input and output channels into this many separate convolutions.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Mirrors the filter along every spatial axis, as the mathematical convolution does.
    pub fn flip_filter(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Lets tensor cores cut f32 operands to TF32's 10 bits of fraction.
    pub fn allow_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// The output from the input `x` and the filter `w`.
    pub fn forward(&self, x: &TensorDesc, w: &TensorDesc) -> Result<ConvForward> {
        self.forward_spec(x, w, None).map(ConvForward)
    }

    /// The forward pass with a bias, a residual and an activation applied before the result is stored.
    pub fn fused(&self, x: &TensorDesc, w: &TensorDesc, epilogue: &Epilogue) -> Result<ConvFused> {
        let mut spec = self.forward_spec(x, w, epilogue.activation)?;
        let y = *spec.desc(slot::Y);
        if let Some(bias) = &epilogue.bias {
            let channels = y.sizes()[1];
            same_type("bias", bias, y.dtype())?;
            ensure!(
                bias.len() == channels && (channels == 1 || bias.sizes().contains(&channels)),
                "bias has sizes {:?}; expected one value for each of {channels} output channels",
                bias.sizes()
            );
            spec = spec.input(slot::BIAS, "bias", bias);
        }
        if let Some(residual) = &epilogue.residual {
            same_shape("residual", residual, &y)?;
            spec = spec.operand(slot::RESIDUAL, "residual", residual, Role::ScalableInput);
        }
        spec.checked().map(ConvFused)
    }

    /// The gradient `dx` of the input, from the gradient `dy` of the output.
    pub fn backward_data(&self, dy: &TensorDesc, w: &TensorDesc, dx: &TensorDesc) -> Result<ConvBackwardData> {
        let spec = self.backward_spec("conv backward-data", Pass::BackwardData, ("dx", dx), ("w", w), dy)?;
        spec.constant(slot::W, "w", w).output(slot::X, "dx", dx).checked().map(ConvBackwardData)
    }

    /// The gradient `dw` of the filter, summed over the batch.
    pub fn backward_filter(&self, x: &TensorDesc, dy: &TensorDesc, dw: &TensorDesc) -> Result<ConvBackwardFilter> {
        let spec = self.backward_spec("conv backward-filter", Pass::BackwardFilter, ("x", x), ("dw", dw), dy)?;
        spec.input(slot::X, "x", x).output(slot::W, "dw", dw).checked().map(ConvBackwardFilter)
    }

    /// The transposed convolution of `x`, which is the data gradient with its size worked out.
    ///
    /// `w` is `[input channels, output channels / groups, window..]`. `extra` adds positions at the end of each
    /// axis: fewer than the stride or than the dilation, whichever is greater.
    ///
    /// Its own gradients are `forward` and `backward_filter`. Where `extra` is a stride or more, give those that much
    /// less padding after the axis, and leave out the positions for which there is no padding to give up.
    pub fn transposed(&self, x: &TensorDesc, w: &TensorDesc, extra: impl AsRef<[usize]>) -> Result<ConvBackwardData> {
        let rank = spatial_rank("x", x)?;
        let (geometry, after) = self.window(("w", w), rank)?;
        let extra = setting("extra", &Some(extra.as_ref().into()), rank, 0)?;
        let mut sizes = three(&x.sizes()[2..], 1);
        for axis in 0..3 {
            let (stride, extra) = (geometry.stride[axis], extra[axis]);
            let most = stride.max(geometry.dilation[axis]);
            ensure!(extra < most, "extra is {extra}; expected less than the stride or the dilation, {most}");
            let padded = (sizes[axis] - 1).saturating_mul(stride).saturating_add(geometry.extent(axis) + extra);
            let padding = geometry.pad[axis] + after[axis];
            ensure!(padded > padding, "a padding of {padding} in all leaves nothing of {padded} positions");
            sizes[axis] = padded - padding;
        }
        let channels = w.sizes()[1].saturating_mul(self.groups);
        let dx = x.resized(&image_sizes(x.sizes()[0], channels, sizes, rank))?;
        let (mut parameters, sizes) = self.resolve(Pass::BackwardData, ("dx", &dx), ("w", w))?;
        same_sizes("dy", x, &[&sizes[..2], &x.sizes()[2..]].concat())?;
        // A whole stride of extra positions would make room for a window that `x` lacks.
        parameters.geometry.output = three(&x.sizes()[2..], 1);
        let spec = Spec::new("conv backward-data", parameters).input(slot::Y, "dy", x);
        spec.constant(slot::W, "w", w).output(slot::X, "dx", &dx).checked().map(ConvBackwardData)
    }

    fn forward_spec(&self, x: &TensorDesc, w: &TensorDesc, activation: Option<Activation>) -> Result<Spec> {
        activation.as_ref().map(Activation::check).transpose()?;
        let (parameters, sizes) = self.resolve(Pass::Forward, ("x", x), ("w", w))?;
        let y = x.resized(&sizes)?;
        // One input channel says nothing of the layout, so the filter decides.
        let y = if x.sizes()[1] == 1 && w.has_channels_innermost() { y.channels_last() } else { y };
        let spec = Spec::new("conv forward", Resolved { activation, ..parameters });
        spec.input(slot::X, "x", x).constant(slot::W, "w", w).output(slot::Y, "y", &y).checked()
    }

    fn backward_spec(&self, name: &'static str, pass: Pass, x: Named, w: Named, dy: &TensorDesc) -> Result<Spec> {
        let (parameters, sizes) = self.resolve(pass, x, w)?;
        same_sizes("dy", dy, &sizes)?;
        same_type("dy", dy, x.1.dtype())?;
        Ok(Spec::new(name, parameters).input(slot::Y, "dy", dy))
    }

    /// The window's geometry, with no sizes yet, and the padding after each axis.
    fn window(&self, (name, w): Named, rank: usize) -> Result<(Geometry, [usize; 3])> {
        ensure!(w.rank() == rank + 2, "{name} has {} axes, but the input has {}", w.rank(), rank + 2);
        ensure!(!w.is_empty(), "{name} has sizes {:?}; none may be 0", w.sizes());
        ensure!(self.groups > 0, "groups is 0; expected at least 1");
        let geometry = Geometry {
            input: [1; 3],
            output: [1; 3],
            window: setting("the window", &Some(w.sizes()[2..].into()), rank, 1)?,
            stride: setting("stride", &self.stride, rank, 1)?,
            dilation: setting("dilation", &self.dilation, rank, 1)?,
            pad: setting("padding", &self.pad_before, rank, 0)?,
        };
        let taps = geometry.taps();
        ensure!(taps <= MAX_TAPS, "{name} has a window of {taps} taps; the limit is {MAX_TAPS}");
        Ok((geometry, setting("padding", &self.pad_after, rank, 0)?))
    }

    /// Checks the settings against the operands, and gives the sizes of the output too.
    fn resolve(&self, pass: Pass, (x_name, x): Named, (w_name, w): Named) -> Result<(Resolved, Vec<usize>)> {
        let rank = spatial_rank(x_name, x)?;
        let (mut geometry, after) = self.window((w_name, w), rank)?;
        let (groups, channels, filters) = (self.groups, x.sizes()[1], w.sizes()[0]);
        ensure!(
            w.sizes()[1].checked_mul(groups) == Some(channels),
            "{x_name} has {channels} channels, but {w_name} takes {} in each of {groups} groups",
            w.sizes()[1]
        );
        ensure!(filters.is_multiple_of(groups), "{w_name} has {filters} filters, which {groups} groups cannot share");
        is_float(x_name, x)?;
        same_type(w_name, w, x.dtype())?;
        geometry.input = three(&x.sizes()[2..], 1);
        for (axis, after) in after.into_iter().enumerate() {
            let (padded, extent) = (geometry.input[axis] + geometry.pad[axis] + after, geometry.extent(axis));
            let slack = padded.checked_sub(extent).ok_or_else(|| {
                error!(InvalidArgument, "the filter spans {extent} positions, but the padded input has only {padded}")
            })?;
            geometry.output[axis] = slack / geometry.stride[axis] + 1;
        }
        let tf32 = self.tf32 && x.dtype() == DType::F32;
        let parameters = Resolved { pass, geometry, groups, flip: self.flip, tf32, activation: None };
        Ok((parameters, image_sizes(x.sizes()[0], filters, geometry.output, rank)))
    }
}

type Named<'a> = (&'a str, &'a TensorDesc);

/// What a fused convolution does to each result before storing it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Epilogue {
    bias: Option<TensorDesc>,
    residual: Option<TensorDesc>,
    activation: Option<Activation>,
}

impl Epilogue {
    /// Nothing, until its methods add to it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one value for each output channel.
    pub fn bias(self, bias: &TensorDesc) -> Self {
        Self { bias: Some(*bias), ..self }
    }

    /// Adds a tensor of the output's shape, which may be [`scaled`](crate::View::scaled).
    pub fn residual(self, residual: &TensorDesc) -> Self {
        Self { residual: Some(*residual), ..self }
    }

    /// Applies an activation, last.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }
}

operation! {
    /// The forward pass: see [`Conv::forward`].
    ConvForward
}

operation! {
    /// `y = activation(alpha * conv(x, w) + beta * y + bias + residual)`: see [`Conv::fused`].
    ///
    /// The blend comes before the activation, so `beta` adds a residual that is already in `y`.
    ConvFused
}

operation! {
    /// The gradient of the input, and the transposed convolution: see [`Conv::backward_data`].
    ConvBackwardData
}

operation! {
    /// The gradient of the filter: see [`Conv::backward_filter`].
    ConvBackwardFilter
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    /// Writes `y`.
    Forward,
    /// Writes `x`.
    BackwardData,
    /// Writes `w`.
    BackwardFilter,
}

#[derive(Clone, Copy, Debug)]
struct Resolved {
    pass: Pass,
    geometry: Geometry,
    groups: usize,
    flip: bool,
    tf32: bool,
    activation: Option<Activation>,
}

/// Strides in elements, 0 along an axis of size 1.
///
/// For an image, `outer` steps through the batch; for a filter, through the output channels of a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ConvStrides {
    pub outer: usize,
    pub group: usize,
    pub channel: usize,
    pub spatial: [usize; 3],
}

/// Any pass of a convolution. The output becomes `alpha * sum + beta * old`, or the epilogue of that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ConvProblem {
    pub pass: Pass,
    pub dtype: DType,
    /// Set only for f32.
    pub tf32: bool,
    pub batch: usize,
    pub groups: usize,
    /// Input channels in each group.
    pub channels: usize,
    /// Output channels in each group.
    pub filters: usize,
    pub geometry: Geometry,
    /// Tap `t` uses the filter's entry `window - 1 - t`.
    pub flip: bool,
    pub x: ConvStrides,
    pub w: ConvStrides,
    pub y: ConvStrides,
    /// Only the forward pass has one. Its inputs are strided as `y` is.
    pub epilogue: Option<Program<ConvStrides>>,
}

impl ConvStrides {
    fn of_image(desc: &TensorDesc, groups: usize) -> Self {
        let (ImageStrides { batch, channel, spatial }, per_group) = (ImageStrides::of(desc), desc.sizes()[1] / groups);
        Self {
            outer: batch,
            group: stepped(groups, per_group * channel),
            channel: stepped(per_group, channel),
            spatial,
        }
    }
}

fn stepped(size: usize, stride: usize) -> usize {
    if size > 1 { stride } else { 0 }
}

impl ConvProblem {
    /// The inputs of `epilogue` have the sizes of `y`.
    pub(super) fn set_epilogue(&mut self, epilogue: &Program<TensorDesc>) {
        self.epilogue = Some(epilogue.laid_out(|input| ConvStrides::of_image(&input, self.groups)));
    }

    /// The multiplications and additions of the direct method.
    pub fn flops(&self) -> f64 {
        let (pixels, taps) = (self.geometry.output_pixels(), self.geometry.taps());
        [2, self.batch, self.groups, self.channels, self.filters, pixels, taps].map(|n| n as f64).iter().product()
    }
}

impl Parameters for Resolved {
    /// Engines work out offsets into the padding and between windows, which must fit as those of real elements do.
    fn check_layouts(&self, spec: &Spec) -> Result<()> {
        let images = [slot::X, slot::W, slot::Y, slot::RESIDUAL];
        for (_, Operand { name, desc, .. }) in spec.present().filter(|(slot, _)| images.contains(slot)) {
            let reach = std::array::from_fn(|axis| self.geometry.reach(axis));
            let sizes = image_sizes(desc.sizes()[0], desc.sizes()[1], reach, desc.rank() - 2);
            ensure!(
                TensorDesc::strided(desc.dtype(), &sizes, desc.strides()).is_ok(),
                "the padding, stride and dilation reach across {:?} positions, which is too far for {name}, {desc}",
                &sizes[2..]
            );
        }
        Ok(())
    }

    fn problem(&self, spec: &Spec) -> Problem {
        let Self { pass, geometry, groups, flip, tf32, activation } = *self;
        let (x, w) = (spec.desc(slot::X), spec.desc(slot::W));
        let (channels, filters) = (w.sizes()[1], w.sizes()[0] / groups);
        let addend = |slot: usize| match spec.desc(slot) {
            // Any one of its axes may hold the channels.
            bias if slot == slot::BIAS => {
                let step = bias.strides().iter().sum();
                let (group, channel) = (stepped(groups, filters * step), stepped(filters, step));
                ConvStrides { group, channel, ..ConvStrides::default() }
            }
            residual => ConvStrides::of_image(residual, groups),
        };
        let epilogue = Program::usual(spec, &[slot::BIAS, slot::RESIDUAL], activation);
        let ImageStrides { batch: filter, channel, spatial } = ImageStrides::of(w);
        Problem::Conv(ConvProblem {
            pass,
            dtype: x.dtype(),
            tf32,
            batch: x.sizes()[0],
            groups,
            channels,
            filters,
            geometry,
            flip: flip && geometry.taps() > 1,
            x: ConvStrides::of_image(x, groups),
            w: ConvStrides {
                outer: stepped(filters, filter),
                group: stepped(groups, filters * filter),
                channel,
                spatial,
            },
            y: ConvStrides::of_image(spec.desc(slot::Y), groups),
            epilogue: epilogue.map(|program| program.placed(|input| addend(input.slot))),
        })
    }
}

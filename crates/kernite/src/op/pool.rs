//! Max and average pooling in one to three dimensions.

use super::Problem;
use super::spec::{Parameters, Role, Spec, is_float, operation, same_sizes, same_type};
use super::window::{Geometry, ImageStrides, PerAxis, image_sizes, setting, spatial_rank, three};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    /// The large tensor: the input of a forward pass, and the output of a backward one.
    pub const X: usize = 0;
    /// The small tensor: the output of a forward pass, and the input of a backward one.
    pub const Y: usize = 1;
    /// What says where each maximum was: the forward input, or i32 indices in the shape of the small tensor.
    pub const GUIDE: usize = 2;
}

/// The settings of a pooling layer.
///
/// Padding never wins a maximum, and the first of equal maxima takes the index and the gradient.
///
/// ```
/// use kernite::{DType, TensorDesc, op::Pool};
///
/// let x = TensorDesc::new(DType::F32, &[8, 64, 112, 112])?;
/// let pool = Pool::max([3, 3]).stride([2, 2]).padding([1, 1]).forward(&x)?;
/// assert_eq!(pool.output().sizes(), [8, 64, 56, 56]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Pool {
    is_max: bool,
    /// `None` is the whole image.
    window: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    output: PerAxis,
    ceil: bool,
    count_padding: bool,
    propagate_nan: bool,
}

impl Pool {
    /// The maximum of each window. The stride is the window until it is set.
    pub fn max(window: impl AsRef<[usize]>) -> Self {
        Self { window: Some(window.as_ref().into()), ..Self::global_max() }
    }

    /// The mean of each window. The stride is the window until it is set.
    pub fn average(window: impl AsRef<[usize]>) -> Self {
        Self { is_max: false, ..Self::max(window) }
    }

    /// The maximum of each whole image.
    pub fn global_max() -> Self {
        let (window, stride, padding, output) = (None, None, None, None);
        Self { is_max: true, window, stride, padding, output, ceil: false, count_padding: true, propagate_nan: true }
    }

    /// The mean of each whole image.
    pub fn global_average() -> Self {
        Self { is_max: false, ..Self::global_max() }
    }

    /// The step between windows along each spatial axis.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: Some(stride.as_ref().into()), ..self }
    }

    /// The padding on both sides of each spatial axis, which must be less than the window.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding: Some(padding.as_ref().into()), ..self }
    }

    /// Keeps a last window that hangs over the end, unless it would start past the input. The overhang never counts.
    pub fn ceil_mode(self, ceil: bool) -> Self {
        Self { ceil, ..self }
    }

    /// Sets the number of windows along each spatial axis, which may be anything up to that of ceil mode.
    pub fn output_size(self, size: impl AsRef<[usize]>) -> Self {
        Self { output: Some(size.as_ref().into()), ..self }
    }

    /// Whether padding counts in an average's divisor. It does by default.
    pub fn count_padding(self, count_padding: bool) -> Self {
        Self { count_padding, ..self }
    }

    /// Whether the first NaN wins a maximum, as by default, or loses to every number. An average always takes it.
    pub fn propagate_nan(self, propagate_nan: bool) -> Self {
        Self { propagate_nan, ..self }
    }

    /// The pooled `x`.
    pub fn forward(&self, x: &TensorDesc) -> Result<PoolForward> {
        let (spec, y) = self.spec("pool forward", Direction::Forward, "x", x)?;
        Ok(PoolForward(spec.input(slot::X, "x", x).output(slot::Y, "y", &y)))
    }

    /// The gradient of `x` from the gradient `dy` of the output.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<PoolBackward> {
        let (spec, y) = self.spec("pool backward", Direction::Backward, "x", x)?;
        same_sizes("dy", dy, y.sizes())?;
        same_type("dy", dy, x.dtype())?;
        let spec = spec.input(slot::GUIDE, "x", x).input(slot::Y, "dy", dy);
        Ok(PoolBackward(spec.output(slot::X, "dx", &x.resized(x.sizes())?)))
    }

    /// Max pooling that also says where each maximum was.
    pub fn with_indices(&self, x: &TensorDesc) -> Result<PoolWithIndices> {
        let (spec, y) = self.indexed_spec("pool with indices", Direction::ForwardWithIndices, "x", x)?;
        let spec = spec.input(slot::X, "x", x).output(slot::Y, "y", &y);
        Ok(PoolWithIndices(spec.operand(slot::GUIDE, "indices", &y.with_dtype(DType::I32), Role::PlainOutput)))
    }

    /// Puts each element of `y` back where `indices` says, in an `x` of zeros.
    pub fn unpool(&self, y: &TensorDesc, indices: &TensorDesc, x: &TensorDesc) -> Result<Unpool> {
        let (spec, pooled) = self.indexed_spec("unpool", Direction::Unpool, "x", x)?;
        same_sizes("y", y, pooled.sizes())?;
        same_type("y", y, x.dtype())?;
        with_indices(spec, indices, y)?.input(slot::Y, "y", y).output(slot::X, "x", x).checked().map(Unpool)
    }

    /// Takes from `x` the elements that `indices` names. This is the gradient of unpooling.
    pub fn select(&self, x: &TensorDesc, indices: &TensorDesc) -> Result<PoolSelect> {
        let (spec, y) = self.indexed_spec("pool select", Direction::Select, "x", x)?;
        Ok(PoolSelect(with_indices(spec, indices, &y)?.input(slot::X, "x", x).output(slot::Y, "y", &y)))
    }

    fn indexed_spec(&self, op: &'static str, way: Direction, name: &str, x: &TensorDesc) -> Result<(Spec, TensorDesc)> {
        ensure!(self.is_max, "only max pooling has indices");
        let checked = self.spec(op, way, name, x)?;
        let pixels: usize = x.sizes()[2..].iter().product();
        ensure!(Unsupported: i32::try_from(pixels).is_ok(), "{name} has {pixels} pixels, too many for i32 indices");
        Ok(checked)
    }

    /// An operation with no operands yet, and the pooled tensor.
    fn spec(&self, op: &'static str, direction: Direction, name: &str, x: &TensorDesc) -> Result<(Spec, TensorDesc)> {
        let rank = spatial_rank(name, x)?;
        is_float(name, x)?;
        let input = three(&x.sizes()[2..], 1);
        let window = if self.window.is_some() { setting("window", &self.window, rank, 1)? } else { input };
        let stride = if self.stride.is_some() { setting("stride", &self.stride, rank, 1)? } else { window };
        let pad = setting("padding", &self.padding, rank, 0)?;
        let mut output = setting("the output size", &self.output, rank, 1)?;
        for axis in 0..3 {
            let (window, stride, pad, padded) = (window[axis], stride[axis], pad[axis], input[axis] + 2 * pad[axis]);
            ensure!(pad < window, "padding is {pad}; expected less than the window, {window}");
            let rounds_up = self.ceil || self.output.is_some();
            let reach = if rounds_up { padded + stride - 1 } else { padded };
            ensure!(window <= reach, "the window is {window}, but the padded input has only {padded} positions");
            let most = ((reach - window) / stride + 1).min((input[axis] + pad).div_ceil(stride));
            match self.output {
                Some(_) => ensure!(output[axis] <= most, "the output size is {}; at most {most} fit", output[axis]),
                None => output[axis] = most,
            }
        }
        let kind = match *self {
            Self { is_max: true, propagate_nan, .. } => PoolKind::Max { propagate_nan },
            Self { count_padding, .. } => PoolKind::Average { count_padding },
        };
        let geometry = Geometry { input, output, window, stride, dilation: [1; 3], pad };
        let y = x.resized(&image_sizes(x.sizes()[0], x.sizes()[1], output, rank))?;
        Ok((Spec::new(op, Resolved { kind, direction, geometry }), y))
    }
}

fn with_indices(spec: Spec, indices: &TensorDesc, y: &TensorDesc) -> Result<Spec> {
    same_sizes("indices", indices, y.sizes())?;
    same_type("indices", indices, DType::I32)?;
    Ok(spec.input(slot::GUIDE, "indices", indices))
}

operation! {
    /// The forward pass: see [`Pool::forward`].
    PoolForward
}

operation! {
    /// The gradient: see [`Pool::backward`]. Maxima are found again in `x`, which an average does not read.
    PoolBackward
}

operation! {
    /// Max pooling with the row-major position of each maximum in its image: see [`Pool::with_indices`].
    PoolWithIndices
}

impl PoolWithIndices {
    /// The shape and layout of the i32 indices.
    pub fn indices(&self) -> &TensorDesc {
        self.0.desc(slot::GUIDE)
    }
}

operation! {
    /// Unpooling, which is also the gradient of max pooling: see [`Pool::unpool`].
    ///
    /// Values that meet at one place add up. An index outside its own window is skipped.
    Unpool
}

operation! {
    /// The gradient of unpooling: see [`Pool::select`]. An index outside its own window gives 0.
    PoolSelect
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolKind {
    /// Without propagation, a window of NaNs alone gives NaN and its first element wins.
    Max { propagate_nan: bool },
    /// With padding counted, the divisor is the part of the window within `-pad..input + pad`.
    Average { count_padding: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    ForwardWithIndices,
    Backward,
    Unpool,
    Select,
}

#[derive(Debug)]
struct Resolved {
    kind: PoolKind,
    direction: Direction,
    geometry: Geometry,
}

/// Any direction of a pooling layer. Every window holds at least one input element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolProblem {
    pub kind: PoolKind,
    pub direction: Direction,
    pub dtype: DType,
    pub batch: usize,
    pub channels: usize,
    pub geometry: Geometry,
    pub x: ImageStrides,
    pub y: ImageStrides,
    /// An average has none, even where its caller passes the forward input.
    pub guide: Option<ImageStrides>,
}

impl Parameters for Resolved {
    fn problem(&self, spec: &Spec) -> Problem {
        let x = spec.desc(slot::X);
        Problem::Pool(PoolProblem {
            kind: self.kind,
            direction: self.direction,
            dtype: x.dtype(),
            batch: x.sizes()[0],
            channels: x.sizes()[1],
            geometry: self.geometry,
            x: ImageStrides::of(x),
            y: ImageStrides::of(spec.desc(slot::Y)),
            guide: spec.get(slot::GUIDE).filter(|_| matches!(self.kind, PoolKind::Max { .. })).map(ImageStrides::of),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_engine_gets_the_input_of_an_average_as_a_guide() -> Result<()> {
        let (pool, x) = (Pool::average([2, 2]).stride([1, 1]), TensorDesc::new(DType::F16, &[1, 1, 3, 3])?);
        let backward = pool.backward(&x, pool.forward(&x)?.output())?;
        assert!(matches!(backward.0.problem(), Problem::Pool(PoolProblem { guide: None, .. })));
        Ok(())
    }
}

//! Softmax, and the cross-entropy loss built on it.

use super::Problem;
use super::nest::Axes;
use super::spec::{Parameters, Role, Spec, is_float, is_index, operation, same_shape, same_sizes};
use crate::TensorDesc;
use crate::error::{Result, ensure};

/// Operand slots of softmax.
pub(crate) mod slot {
    /// The input of the forward pass, or its output for the backward pass.
    pub const AT: usize = 0;
    pub const DY: usize = 1;
    pub const OUT: usize = 2;
}

/// Operand slots of cross-entropy.
pub(crate) mod loss_slot {
    pub const LOGITS: usize = 0;
    pub const LABELS: usize = 1;
    pub const LOSS: usize = 2;
    pub const GRADIENT: usize = 3;
}

/// The settings of a softmax.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::Softmax};
///
/// let device = Device::open("auto")?;
/// let mut x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[1, 2])?, &[7.0f32, 7.0])?;
/// device.plan(&Softmax::over([1]).forward(x.desc())?)?.run_in_place(x.view_mut())?;
/// assert_eq!(x.to_vec::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Softmax {
    axes: Vec<usize>,
    log: bool,
}

impl Softmax {
    /// A softmax whose results sum to 1 over all of `axes` together.
    pub fn over(axes: impl AsRef<[usize]>) -> Self {
        Self { axes: axes.as_ref().into(), log: false }
    }

    /// Gives the logarithm of the softmax.
    pub fn log(self, log: bool) -> Self {
        Self { log, ..self }
    }

    /// The softmax of `x`.
    pub fn forward(&self, x: &TensorDesc) -> Result<SoftmaxForward> {
        let spec = self.spec("softmax forward", "x", x)?;
        Ok(SoftmaxForward(spec.output(slot::OUT, "y", &x.resized(x.sizes())?)))
    }

    /// The gradient of the input, from the output `y` and its gradient `dy`.
    pub fn backward(&self, y: &TensorDesc, dy: &TensorDesc) -> Result<SoftmaxBackward> {
        same_shape("dy", dy, y)?;
        let spec = self.spec("softmax backward", "y", y)?.input(slot::DY, "dy", dy);
        Ok(SoftmaxBackward(spec.output(slot::OUT, "dx", &y.resized(y.sizes())?)))
    }

    fn spec(&self, op: &'static str, name: &'static str, at: &TensorDesc) -> Result<Spec> {
        let (axes, rank) = (&self.axes, at.rank());
        ensure!(axes.iter().all(|&axis| axis < rank), "axes is {axes:?}, but {name} has {rank} axes");
        is_float(name, at)?;
        Ok(Spec::new(op, self.clone()).input(slot::AT, name, at))
    }
}

operation! {
    /// The forward pass: see [`Softmax::forward`].
    SoftmaxForward
}

operation! {
    /// The gradient: see [`Softmax::backward`].
    SoftmaxBackward
}

/// The backward pass if it has `dy`, and otherwise the forward pass. The output may be exactly one of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SoftmaxProblem {
    pub log: bool,
    pub axes: Axes,
    pub at: TensorDesc,
    pub dy: Option<TensorDesc>,
    pub out: TensorDesc,
}

impl Parameters for Softmax {
    fn problem(&self, spec: &Spec) -> Problem {
        let (at, dy, out) = (*spec.desc(slot::AT), spec.get(slot::DY).copied(), *spec.desc(slot::OUT));
        Problem::Softmax(SoftmaxProblem { log: self.log, axes: Axes::of(self.axes.iter().copied()), at, dy, out })
    }
}

operation! {
    /// Each example's softmax cross-entropy, and the gradient of that loss in its logits.
    ///
    /// Blend the gradient by `1 / batch` for a mean. A label outside `0..classes` gives no loss and no gradient.
    CrossEntropy
}

impl CrossEntropy {
    /// `logits` is `[batch, classes]` and `labels` is `[batch]`, in i32 or i64. The gradient is the main output.
    pub fn new(logits: &TensorDesc, labels: &TensorDesc) -> Result<Self> {
        let sizes = logits.sizes();
        ensure!(
            sizes.len() == 2 && sizes[1] > 0,
            "logits has sizes {sizes:?}; expected a batch and at least one class"
        );
        same_sizes("labels", labels, &sizes[..1])?;
        is_float("logits", logits)?;
        is_index("labels", labels)?;
        let loss = TensorDesc::new(logits.dtype().accumulator(), &sizes[..1])?;
        let spec = Spec::new("cross-entropy", Loss)
            .input(loss_slot::LOGITS, "logits", logits)
            .input(loss_slot::LABELS, "labels", labels)
            .operand(loss_slot::LOSS, "loss", &loss, Role::Output);
        Ok(Self(spec.output(loss_slot::GRADIENT, "gradient", &logits.contiguous())))
    }

    /// The shape of the losses: `[batch]`, in f32, or f64 for f64 logits.
    pub fn loss(&self) -> &TensorDesc {
        self.0.desc(loss_slot::LOSS)
    }
}

#[derive(Debug)]
struct Loss;

/// The losses are contiguous, in the accumulator type of the logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CrossEntropyProblem {
    pub logits: TensorDesc,
    pub labels: TensorDesc,
    pub gradient: TensorDesc,
}

impl Parameters for Loss {
    fn problem(&self, spec: &Spec) -> Problem {
        let [logits, labels, gradient] =
            [loss_slot::LOGITS, loss_slot::LABELS, loss_slot::GRADIENT].map(|slot| *spec.desc(slot));
        Problem::CrossEntropy(CrossEntropyProblem { logits, labels, gradient })
    }
}

//! The loss of connectionist temporal classification.

use super::Problem;
use super::spec::{Parameters, Role, Spec, is_float, is_index, operation, same_shape, same_sizes};
use crate::TensorDesc;
use crate::error::{Result, ensure, error};

/// Operand slots.
pub(crate) mod slot {
    pub const LOGITS: usize = 0;
    pub const LENGTHS: usize = 1;
    pub const LABELS: usize = 2;
    pub const LABEL_LENGTHS: usize = 3;
    pub const LOSS: usize = 4;
    pub const GRADIENT: usize = 5;
}

/// So that each fits an i32.
const MAX_SIZE: usize = 1 << 28;

/// The most steps times examples times labels, which the workspace is a multiple of.
const MAX_LATTICE: u128 = 1 << 44;

/// The settings of a [`CtcLoss`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Ctc {
    blank: usize,
    concatenated: Option<usize>,
    zero_infinity: bool,
}

operation! {
    /// For each example, minus the logarithm of the chance that the softmax of `logits` spells its labels, once repeats
    /// are merged and blanks dropped. Logarithms of probabilities serve as logits too.
    ///
    /// An example that no path spells has an infinite loss and a gradient of 0. The CPU refuses a run with an
    /// impossible length or label. A GPU would have to wait to do so, and gives that example NaN instead.
    ///
    /// ```
    /// use kernite::{DType, Device, TensorDesc, View, ViewMut, op::Ctc};
    ///
    /// // Of the four paths of two steps, three spell "1".
    /// let (logits, one) = (TensorDesc::new(DType::F32, &[2, 1, 2])?, TensorDesc::new(DType::I32, &[1])?);
    /// let (labels, mut loss) = (one.reshape(&[1, 1])?, [0.0f32]);
    /// let ctc = Ctc::new().loss(&logits, &one, &labels, &one)?;
    /// Device::open("cpu")?.plan(&ctc)?.run(
    ///     (View::from_slice(&logits, &[0.0f32; 4])?, View::from_slice(&one, &[2])?),
    ///     (View::from_slice(&labels, &[1])?, View::from_slice(&one, &[1])?),
    ///     ViewMut::from_slice(ctc.output(), &mut loss)?,
    ///     None,
    /// )?;
    /// assert!((loss[0] + 0.75f32.ln()).abs() < 1e-6);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    CtcLoss
}

impl Ctc {
    /// Class 0 is the blank, and each example has a row of labels.
    pub fn new() -> Self {
        Self::default()
    }

    /// The class that spells nothing.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// The labels have one axis, where each example's follow those of the one before. None has more than `longest`.
    pub fn concatenated(self, longest: usize) -> Self {
        Self { concatenated: Some(longest), ..self }
    }

    /// Gives a loss of 0 to an example that no path spells.
    pub fn zero_infinity(self, zero_infinity: bool) -> Self {
        Self { zero_infinity, ..self }
    }

    /// `logits` is `[steps, batch, classes]` and `labels` is `[batch, longest]`. Each example uses as many steps and
    /// labels as `lengths` and `label_lengths` say, which are `[batch]`. Those three are i32 or i64.
    ///
    /// The loss is `[batch]`, in the type that `logits` is summed in.
    pub fn loss(
        &self,
        logits: &TensorDesc,
        lengths: &TensorDesc,
        labels: &TensorDesc,
        label_lengths: &TensorDesc,
    ) -> Result<CtcLoss> {
        is_float("logits", logits)?;
        let [steps, batch, classes] = logits.sizes().try_into().map_err(|_| {
            error!(InvalidArgument, "logits has sizes {:?}; expected [steps, batch, classes]", logits.sizes())
        })?;
        ensure!(self.blank < classes, "blank is {}, but logits has {classes} classes", self.blank);
        ensure!(steps > 0, "logits has 0 steps; expected at least 1");
        for (name, desc) in [("lengths", lengths), ("label_lengths", label_lengths)] {
            is_index(name, desc)?;
            same_sizes(name, desc, &[batch])?;
        }
        is_index("labels", labels)?;
        let longest = match (self.concatenated, labels.sizes()) {
            (None, &[examples, longest]) if examples == batch => longest,
            (Some(longest), &[all]) => longest.min(all),
            (None, sizes) => {
                return Err(error!(InvalidArgument, "labels has sizes {sizes:?}; expected [{batch}, longest]"));
            }
            (Some(_), sizes) => return Err(error!(InvalidArgument, "labels has sizes {sizes:?}; expected one axis")),
        };
        ensure!(batch == 0 || !labels.is_empty(), "labels is empty; give one, which label_lengths may leave out");
        for (name, size) in [("steps", steps), ("examples", batch), ("classes", classes), ("labels", longest)] {
            ensure!(size <= MAX_SIZE, "there are {size} {name}; the limit is {MAX_SIZE}");
        }
        ensure!(
            (steps * batch) as u128 * longest as u128 <= MAX_LATTICE,
            "{steps} steps of {batch} examples with {longest} labels pass the limit of {MAX_LATTICE} in all"
        );
        let spec =
            Spec::new("ctc loss", *self).input(slot::LOGITS, "logits", logits).input(slot::LENGTHS, "lengths", lengths);
        let spec =
            spec.input(slot::LABELS, "labels", labels).input(slot::LABEL_LENGTHS, "label_lengths", label_lengths);
        Ok(CtcLoss(spec.output(slot::LOSS, "loss", &TensorDesc::new(logits.dtype().accumulator(), &[batch])?)))
    }
}

impl CtcLoss {
    /// Has runs also give the gradient of each example's loss, with the shape of the logits. It is 0 past its length.
    pub fn with_gradient(self, gradient: &TensorDesc) -> Result<Self> {
        same_shape("gradient", gradient, self.0.desc(slot::LOGITS))?;
        self.0.operand(slot::GRADIENT, "gradient", gradient, Role::Output).checked().map(Self)
    }
}

/// The states of an example with `n` labels are `2 n + 1`: a blank, and then each label with a blank after it.
///
/// Chances are far too small for a float, and their logarithms lose digits as they grow. So engines keep a mantissa and
/// an exponent of 2, each in a float of its own, and [`NEVER`] is the exponent of no chance at all.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CtcProblem {
    pub blank: usize,
    pub longest: usize,
    /// The loss of an example that no path spells.
    pub unspelled: f64,
    pub logits: TensorDesc,
    pub lengths: TensorDesc,
    /// With one axis, they are concatenated.
    pub labels: TensorDesc,
    pub label_lengths: TensorDesc,
    pub loss: TensorDesc,
    pub gradient: Option<TensorDesc>,
}

pub(crate) const NEVER: f64 = -1e30;

impl Parameters for Ctc {
    fn problem(&self, spec: &Spec) -> Problem {
        let [logits, lengths, labels, label_lengths, loss] =
            [slot::LOGITS, slot::LENGTHS, slot::LABELS, slot::LABEL_LENGTHS, slot::LOSS].map(|slot| *spec.desc(slot));
        let longest = labels.sizes()[labels.rank() - 1].min(self.concatenated.unwrap_or(usize::MAX));
        let (unspelled, gradient) =
            (if self.zero_infinity { 0.0 } else { f64::INFINITY }, spec.get(slot::GRADIENT).copied());
        Problem::Ctc(CtcProblem {
            blank: self.blank,
            longest,
            unspelled,
            logits,
            lengths,
            labels,
            label_lengths,
            loss,
            gradient,
        })
    }
}

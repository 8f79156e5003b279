//! Operations that an expression follows.

use super::pointwise::{Bound, Expression, with_operands};
use super::spec::sealed::HasSpec;
use super::spec::{Parameters, Repeat, Spec, operation};
use super::{BatchNormInference, ConvForward, MatMul, NormForward, Problem};
use crate::TensorDesc;
use crate::error::{Result, ensure};

operation! {
    /// A convolution and an expression of its result: see [`ConvForward::then`].
    ConvThen
}

impl ConvForward {
    /// Stores `epilogue` in place of the result, in the same pass and with no rounding between the two.
    ///
    /// [`Expression::result`] is `alpha * conv(x, w) + beta * y`: the blend comes first. `inputs` broadcast to the
    /// output, so a bias has sizes `[channels, 1, 1]`. The limits are those of [`Pointwise`](super::Pointwise::new).
    ///
    /// ```
    /// use kernite::op::{Activation, Conv, Expression};
    /// use kernite::{DType, Device, Tensor, TensorDesc};
    ///
    /// let device = Device::open("auto")?;
    /// let tensor = |sizes: &[usize], values: [f32; 2]| {
    ///     Tensor::from_slice(&device, &TensorDesc::new(DType::F32, sizes)?, &values)
    /// };
    /// let (x, w) = (tensor(&[1, 1, 2], [1.0, -2.0])?, tensor(&[2, 1, 1], [1.0, 2.0])?);
    /// let gain = tensor(&[2, 1], [3.0, 5.0])?;
    ///
    /// let epilogue = Expression::result().activate(Activation::relu()) * Expression::input(0);
    /// let conv = Conv::new().forward(x.desc(), w.desc())?.then(&epilogue, &[*gain.desc()])?;
    /// let mut y = Tensor::zeros(&device, conv.output())?;
    /// device.plan(&conv)?.run(x.view(), w.view(), &[gain.view()], &[], y.view_mut())?;
    /// assert_eq!(y.to_vec::<f32>()?, [3.0, 0.0, 10.0, 0.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    pub fn then(self, epilogue: &Expression, inputs: &[TensorDesc]) -> Result<ConvThen> {
        followed(self.spec(), epilogue, inputs).map(ConvThen)
    }
}

operation! {
    /// A matrix product and an expression of its result: see [`MatMul::then`].
    MatMulThen
}

impl MatMul {
    /// As [`ConvForward::then`], so [`Expression::result`] is `alpha * a b + beta * c`. `k` must not be 0.
    pub fn then(self, epilogue: &Expression, inputs: &[TensorDesc]) -> Result<MatMulThen> {
        let has_terms = self.spec().present().all(|(_, operand)| !operand.desc.is_empty());
        ensure!(Unsupported: has_terms || self.output().is_empty(), "k is 0, but an epilogue needs at least 1");
        followed(self.spec(), epilogue, inputs).map(MatMulThen)
    }
}

operation! {
    /// A batch norm and an expression of its result: see [`BatchNormInference::then`].
    BatchNormThen
}

impl BatchNormInference {
    /// As [`ConvForward::then`], but the blend comes last. The norm may have no residual or activation of its own.
    pub fn then(self, epilogue: &Expression, inputs: &[TensorDesc]) -> Result<BatchNormThen> {
        ensure!(
            matches!(self.spec().problem(), Problem::BatchNorm(norm) if norm.epilogue.is_none()),
            "the batch norm has a residual or an activation already; make those part of the expression"
        );
        followed(self.spec(), epilogue, inputs).map(BatchNormThen)
    }
}

operation! {
    /// A norm and an expression of its result: see [`NormForward::then`].
    NormThen
}

impl NormForward {
    /// As [`ConvForward::then`], but the blend comes last.
    pub fn then(self, epilogue: &Expression, inputs: &[TensorDesc]) -> Result<NormThen> {
        followed(self.spec(), epilogue, inputs).map(NormThen)
    }
}

fn followed(first: &Spec, epilogue: &Expression, inputs: &[TensorDesc]) -> Result<Spec> {
    let then = Bound::new(epilogue, inputs, first.desc(first.main_output), true)?;
    with_operands(first.clone().with_parameters(Followed { first: first.clone(), then }), epilogue, inputs)
}

struct Followed {
    /// Only its parameters count, since the output may yet get other strides.
    first: Spec,
    then: Bound,
}

impl std::fmt::Debug for Followed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} then {:?}", self.first.parameters(), self.then)
    }
}

impl Parameters for Followed {
    fn problem(&self, spec: &Spec) -> Problem {
        let (mut problem, program) = (self.first.parameters().problem(spec), self.then.program.broadcast_in(spec));
        match &mut problem {
            Problem::BatchNorm(norm) => norm.epilogue = Some(program),
            Problem::Conv(conv) => conv.set_epilogue(&program),
            Problem::MatMul(product) => product.set_epilogue(&program, spec),
            Problem::Norm(norm) => norm.set_epilogue(&program),
            _ => unreachable!("{} takes no epilogue", spec.name),
        }
        problem
    }

    fn repeats(&self, spec: &Spec) -> Vec<Repeat> {
        self.first.parameters().repeats(spec)
    }

    fn check_layouts(&self, spec: &Spec) -> Result<()> {
        self.first.parameters().check_layouts(spec)
    }
}

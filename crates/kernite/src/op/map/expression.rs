//! Any expression by itself.

use super::{MapProblem, slot};
use crate::TensorDesc;
use crate::error::Result;
use crate::op::pointwise::{Bound, with_operands};
use crate::op::spec::{Parameters, Spec, operation};
use crate::op::{Expression, Problem};

operation! {
    /// An [`Expression`] of each element, in one pass over memory.
    ///
    /// ```
    /// use kernite::op::{Expression, Pointwise};
    /// use kernite::{DType, Device, Tensor, TensorDesc};
    ///
    /// let device = Device::open("auto")?;
    /// let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2, 2])?, &[1.0f32, 4.0, 9.0, 16.0])?;
    /// let keep = Tensor::from_slice(&device, &TensorDesc::new(DType::U8, &[2])?, &[1u8, 0])?;
    /// let mut y = Tensor::zeros(&device, x.desc())?;
    ///
    /// let root = Expression::input(0).sqrt() * Expression::scalar(0);
    /// let masked = Expression::input(1).select(root, Expression::real(-1.0));
    /// let plan = device.plan(&Pointwise::new(&masked, &[*x.desc(), *keep.desc()], y.desc())?)?;
    /// plan.run(&[x.view(), keep.view()], &[10.0], y.view_mut())?;
    /// assert_eq!(y.to_vec::<f32>()?, [10.0, -1.0, 30.0, -1.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    Pointwise
}

impl Pointwise {
    /// Each of `inputs` [broadcasts](TensorDesc::broadcast_to) to `out`, and all may differ in type.
    ///
    /// The limits are 8 inputs, 8 scalars and 48 steps. A step is a distinct input, constant, function or conversion
    /// between integers and reals. Past a limit, the error is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn new(expression: &Expression, inputs: &[TensorDesc], out: &TensorDesc) -> Result<Self> {
        let bound = Bound::new(expression, inputs, out, false)?;
        let spec = Spec::new("pointwise", bound).output(slot::OUT, "out", out);
        with_operands(spec, expression, inputs).map(Self)
    }
}

impl Parameters for Bound {
    fn problem(&self, spec: &Spec) -> Problem {
        Problem::Map(MapProblem { program: self.program.broadcast_in(spec), out: *spec.desc(slot::OUT) })
    }
}

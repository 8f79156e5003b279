//! An activation by itself, and its gradient.

use super::{Formula, slot};
use crate::TensorDesc;
use crate::error::{Result, ensure};
use crate::op::spec::{Spec, is_float, operation, same_shape};
use crate::op::{Activation, Expression};

impl Activation {
    /// The function of each element of `x`.
    pub fn forward(&self, x: &TensorDesc) -> Result<ActivationForward> {
        self.check()?;
        is_float("x", x)?;
        let formula = Formula::new(format!("Activate({self:?})"), Expression::input(0).activate(*self));
        let spec = Spec::new("activation forward", formula).input(slot::A, "x", x);
        Ok(ActivationForward(spec.output(slot::OUT, "y", &x.resized(x.sizes())?)))
    }

    /// The gradient, from the input `x` of the forward pass and the gradient `dy` of its output.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<ActivationBackward> {
        self.gradient("x", x, dy, false)
    }

    /// The gradient, from the output `y`, which is all that a forward pass in place leaves.
    ///
    /// The GELUs, the swishes, Mish and negative coefficients are refused, since `y` does not determine their slope.
    pub fn backward_from_output(&self, y: &TensorDesc, dy: &TensorDesc) -> Result<ActivationBackward> {
        ensure!(Unsupported: self.output_gives_slope(), "the output of {self:?} does not determine its slope");
        self.gradient("y", y, dy, true)
    }

    fn gradient(
        &self,
        name: &'static str,
        at: &TensorDesc,
        dy: &TensorDesc,
        from_output: bool,
    ) -> Result<ActivationBackward> {
        self.check()?;
        is_float(name, at)?;
        same_shape("dy", dy, at)?;
        let gradient = Expression::input(1).gradient_from(*self, from_output, Expression::input(0));
        let formula =
            Formula::new(format!("Gradient {{ activation: {self:?}, from_output: {from_output} }}"), gradient);
        let spec = Spec::new("activation backward", formula);
        let spec = spec.input(slot::A, "dy", dy).input(slot::B, name, at);
        Ok(ActivationBackward(spec.output(slot::OUT, "dx", &dy.resized(dy.sizes())?)))
    }
}

operation! {
    /// The forward pass: see [`Activation::forward`].
    ActivationForward
}

operation! {
    /// The gradient: see [`Activation::backward`]. `at` is the forward pass's input, or its output if so planned.
    ActivationBackward
}

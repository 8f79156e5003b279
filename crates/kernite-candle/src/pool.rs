//! Pooling.

use candle_core::Tensor;
use kernite::View;
use kernite::op::Pool;

use crate::Result;
use crate::function::{Custom, Function, Gradients, launch};
use crate::storage::Output;

/// The maximum or the mean of each window of `x`. The first of equal maxima takes the gradient.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use kernite_candle::{Pool, pool};
///
/// let x = Tensor::new(&[[[1f32, 3., 8., 4.]]], &Device::Cpu)?;
/// assert_eq!(pool(&x, &Pool::average([2]))?.to_vec3::<f32>()?, [[[2., 6.]]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn pool(x: &Tensor, settings: &Pool) -> candle_core::Result<Tensor> {
    x.apply_op1(Custom(settings.clone()))
}

impl Function for Pool {
    const NAME: &'static str = "kernite pool";

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output> {
        let operation = self.forward(inputs[0].desc())?;
        let mut y = Output::like(operation.output())?;
        let (operation, out) = (operation.with_output(&y.desc)?, y.view_mut()?);
        launch(&operation, |plan, on| plan.run_with(on, inputs[0], out))?;
        Ok(y)
    }

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, _: [bool; 3]) -> Result<Gradients> {
        let mut dx = Output::like(inputs[0].desc())?;
        let (operation, out) = (self.backward(inputs[0].desc(), dy.desc())?.with_output(&dx.desc)?, dx.view_mut()?);
        launch(&operation, |plan, on| plan.run_with(on, inputs[0], dy, out))?;
        Ok([Some(dx), None, None])
    }
}

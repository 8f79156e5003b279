//! The losses, which start the backward pass.

use kernite::TensorDesc;
use kernite::op::{Binary, BinaryFn, CrossEntropy, Reduce, Reduction};

use super::plans::CachedPlans;
use super::{Pass, Slot};
use crate::{Loss, Result};

impl Pass<'_> {
    /// Adds each example's loss to its place in `losses`, and leaves the gradient of their mean at the output.
    pub fn loss(&mut self, loss: Loss, targets: &Slot, losses: &Slot) -> Result<()> {
        let (batch, output) = (self.batch, self.output().rows(self.batch)?);
        let gradient = self.target(self.graph.last().output)?.0.rows(batch)?;
        let losses = losses.part(0, &[batch])?;
        match loss {
            Loss::CrossEntropy => self.device.cached_plan(&CrossEntropy::new(&output.desc, &targets.desc)?)?.run(
                output.read().view(),
                targets.read().view(),
                losses.write().view().blend(1.0, 1.0),
                gradient.write().view().blend(1.0 / batch as f64, 0.0),
            )?,
            Loss::SquaredError => {
                let (targets, slope) = (targets.rows(batch)?, 2.0 / output.desc.len() as f64);
                let plan = self.device.cached_plan(&Binary::new(
                    BinaryFn::Subtract,
                    &output.desc,
                    &targets.desc,
                    &gradient.desc,
                )?)?;
                plan.run(output.read().view(), targets.read().view(), gradient.write().view().blend(slope, 0.0))?;
                self.add_mean_squares(&gradient, slope.powi(-2), &losses)?;
            }
        }
        Ok(())
    }

    /// Splits `x` into as many rows as `sums` has elements, and adds `factor` times each row's mean square to its sum.
    pub fn add_mean_squares(&mut self, x: &Slot, factor: f64, sums: &Slot) -> Result<()> {
        let rows = sums.desc.len();
        let (x, sums) = (x.rows(rows)?, sums.rows(rows)?);
        let norms = self.pool.take(&TensorDesc::new(sums.desc.dtype(), &[rows, 1])?)?;
        self.device
            .cached_plan(&Reduce::new(Reduction::Norm2, &x.desc, &norms.desc)?)?
            .run(x.read().view(), norms.write().view())?;
        let plan = self.device.cached_plan(&Binary::new(BinaryFn::Multiply, &norms.desc, &norms.desc, &sums.desc)?)?;
        let factor = factor / x.desc.sizes()[1] as f64;
        Ok(plan.run(norms.read().view(), norms.read().view(), sums.write().view().blend(factor, 1.0))?)
    }
}

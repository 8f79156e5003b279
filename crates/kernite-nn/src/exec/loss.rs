//! The losses, which start the backward pass.

use kernite::op::{Activation, Binary, BinaryFn, CrossEntropy, Expression, Pointwise, Reduce, Reduction, Softmax};
use kernite::{DType, TensorDesc};

use super::plans::CachedPlans;
use super::{Pass, Pool, Slot};
use crate::{Loss, Result};

/// Added above and below Dice's quotient, so that a class that is rightly absent scores 1.
pub(crate) const DICE_SMOOTHING: f64 = 1.0;
/// The least that an example's weights count as, so that one with every pixel ignored has no loss.
pub(crate) const LEAST_WEIGHT: f64 = 1e-6;

/// What a batch's outputs are compared with.
pub(crate) enum Answers {
    /// The index of each example's class.
    Labels(Slot),
    /// The output to aim for.
    Values(Slot),
    /// `weights` is `[example, pixel, 1]`, and `shares`, `[example, pixel, class]`, divides each among the classes.
    /// `margins`, `[1, 1, class]`, are taken off the logits.
    Shares { shares: Slot, weights: Slot, margins: Box<Slot> },
}

impl Pass<'_> {
    /// Adds each example's loss to its place in `losses`, and leaves the gradient of their mean at the output.
    pub fn loss(&mut self, loss: Loss, answers: &Answers, losses: &Slot) -> Result<()> {
        let (batch, output) = (self.batch, self.output().rows(self.batch)?);
        let gradient = self.target(self.graph.last().output)?.0.rows(batch)?;
        let losses = losses.part(0, &[batch])?;
        match answers {
            Answers::Labels(labels) => self.device.cached_plan(&CrossEntropy::new(&output.desc, &labels.desc)?)?.run(
                output.read().view(),
                labels.read().view(),
                losses.write().view().blend(1.0, 1.0),
                gradient.write().view().blend(1.0 / batch as f64, 0.0),
            )?,
            Answers::Values(targets) => {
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
            Answers::Shares { shares, weights, margins } => {
                let mut math = Math { device: self.device, pool: self.pool, dtype: shares.desc.dtype() };
                let logits =
                    math.map(&[&output.part(0, shares.desc.sizes())?, margins], |[logit, margin]| logit - margin)?;
                let (terms, slopes) = match loss {
                    Loss::Dice => math.dice(&logits, shares, weights)?,
                    Loss::BinaryCrossEntropy => math.binary_cross_entropy(&logits, shares, weights)?,
                    _ => math.cross_entropy(&logits, shares, weights)?,
                };
                losses.add(&math.sum(&terms, [batch, 1, 1])?.part(0, &[batch])?)?;
                gradient.blend(&slopes.rows(batch)?, 1.0 / batch as f64, 0.0)?;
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

/// Queues arithmetic on row-major slots of three axes. Each result is a new slot of `dtype`.
pub(crate) struct Math<'a> {
    pub device: &'a kernite::Device,
    pub pool: &'a mut Pool,
    pub dtype: DType,
}

/// Terms that add up to each example's loss, and that loss's gradient by the logits.
type Terms = (Slot, Slot);

impl Math<'_> {
    /// A formula of the inputs, which broadcast.
    pub fn map<const N: usize>(
        &mut self,
        inputs: &[&Slot; N],
        formula: impl FnOnce([Expression; N]) -> Expression,
    ) -> Result<Slot> {
        let descs = inputs.map(|input| input.desc);
        let out = self.take([0, 1, 2].map(|axis| descs.iter().map(|desc| desc.sizes()[axis]).fold(1, usize::max)))?;
        let operation = Pointwise::new(&formula(std::array::from_fn(Expression::input)), &descs, &out.desc)?;
        let held = inputs.map(Slot::read);
        self.device.cached_plan(&operation)?.run(
            &held.each_ref().map(|input| input.view()),
            &[],
            out.write().view(),
        )?;
        Ok(out)
    }

    pub fn take(&mut self, sizes: [usize; 3]) -> Result<Slot> {
        self.pool.take(&TensorDesc::new(self.dtype, &sizes)?)
    }

    fn sum(&mut self, x: &Slot, sizes: [usize; 3]) -> Result<Slot> {
        let sums = self.take(sizes)?;
        let plan = self.device.cached_plan(&Reduce::new(Reduction::Sum, &x.desc, &sums.desc)?)?;
        plan.run(x.read().view(), sums.write().view())?;
        Ok(sums)
    }

    fn softmax(&mut self, softmax: Softmax, logits: &Slot) -> Result<Slot> {
        let result = self.pool.take(&logits.desc)?;
        self.device.cached_plan(&softmax.forward(&logits.desc)?)?.run(logits.read().view(), result.write().view())?;
        Ok(result)
    }

    /// One over `count` times the sum of each example's weights.
    fn norm(&mut self, weights: &Slot, count: usize) -> Result<Slot> {
        let total = self.sum(weights, [weights.desc.sizes()[0], 1, 1])?;
        self.map(&[&total], |[total]| real(1.0 / count as f64) / total.maximum(real(LEAST_WEIGHT)))
    }

    fn cross_entropy(&mut self, logits: &Slot, shares: &Slot, weights: &Slot) -> Result<Terms> {
        let (logs, norm) = (self.softmax(Softmax::over([2]).log(true), logits)?, self.norm(weights, 1)?);
        Ok((
            self.map(&[&logs, shares, &norm], |[log, share, norm]| -(log * share * norm))?,
            self.map(&[&logs, shares, weights, &norm], |[log, share, weight, norm]| {
                (weight * log.exp() - share) * norm
            })?,
        ))
    }

    fn binary_cross_entropy(&mut self, logits: &Slot, shares: &Slot, weights: &Slot) -> Result<Terms> {
        let inputs = [logits, shares, weights, &self.norm(weights, logits.desc.sizes()[2])?];
        Ok((
            self.map(&inputs, |[logit, share, weight, norm]| {
                (weight * logit.clone().activate(Activation::softplus()) - share * logit) * norm
            })?,
            self.map(&inputs, |[logit, share, weight, norm]| {
                (weight * logit.activate(Activation::sigmoid()) - share) * norm
            })?,
        ))
    }

    fn dice(&mut self, logits: &Slot, shares: &Slot, weights: &Slot) -> Result<Terms> {
        let (each_class, softmax) = ([logits.desc.sizes()[0], 1, logits.desc.sizes()[2]], Softmax::over([2]));
        let (chances, mean) = (self.softmax(Softmax::over([2]), logits)?, || real(1.0 / each_class[2] as f64));
        let common = self.map(&[&chances, shares], |[chance, share]| chance * share)?;
        let both = self.map(&[&chances, shares, weights], |[chance, share, weight]| chance * weight + share)?;
        let (common, both) = (self.sum(&common, each_class)?, self.sum(&both, each_class)?);
        let inverse = self.map(&[&both], |[both]| real(1.0) / (both + real(DICE_SMOOTHING)))?;
        let scores =
            self.map(&[&common, &inverse], |[common, inverse]| (real(2.0) * common + real(DICE_SMOOTHING)) * inverse)?;
        let by_chance = self.map(&[shares, weights, &scores, &inverse], |[share, weight, score, inverse]| {
            (weight * score - real(2.0) * share) * inverse * mean()
        })?;
        let slopes = self.pool.take(&logits.desc)?;
        let plan = self.device.cached_plan(&softmax.backward(&chances.desc, &by_chance.desc)?)?;
        plan.run(chances.read().view(), by_chance.read().view(), slopes.write().view())?;
        Ok((self.map(&[&scores], |[score]| (real(1.0) - score) * mean())?, slopes))
    }
}

fn real(value: f64) -> Expression {
    Expression::real(value)
}

//! Joins, and the factors at the end of a residual branch, which take in its sum.

use kernite::op::{self, Expression};

use super::pass::{Mode, Pass, Step};
use super::plans::CachedPlans;
use super::{Slot, Stage};
use crate::Result;
use crate::model::image_desc;

impl<'a> Pass<'a> {
    /// A sum that no layer before it could take in.
    pub(super) fn sum(&mut self, stage: Stage<'a>, factor: f64, terms: &[Slot]) -> Step<'a> {
        let (y, sum) = (self.fresh(stage.node.to)?, Expression::input(0) + Expression::input(1));
        y.evaluate(&if factor == 1.0 { sum } else { sum * Expression::real(factor) }, terms, 0.0)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            pass.share(stage.node.others[0], &dy, factor)?;
            match factor == 1.0 && stage.node.from == stage.node.to {
                true => pass.hand_on(stage.input, dy),
                false => pass.share(stage.input, &dy, factor),
            }
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn product(&mut self, stage: Stage<'a>, factors: Vec<Slot>) -> Step<'a> {
        let (y, product) = (self.fresh(stage.node.to)?, Expression::input(0) * Expression::input(1));
        y.evaluate(&product, &factors, 0.0)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            let values = [stage.input, stage.node.others[0]];
            // The larger factor comes last, so that its gradient can be made in place.
            let large = usize::from(factors[0].desc.len() < factors[1].desc.len());
            let small = 1 - large;
            let fills = |index: usize| factors[index].desc.sizes() == dy.desc.sizes();
            if pass.wants(values[small]) && fills(large) && !fills(small) {
                let (target, beta) = pass.target(values[small])?;
                target.dot(&dy, &factors[large], beta)?;
            } else if pass.wants(values[small]) {
                let terms = pass.fresh(stage.node.to)?;
                terms.evaluate(&product, &[dy.clone(), factors[large].clone()], 0.0)?;
                pass.give(values[small], terms)?;
            }
            if pass.wants(values[large]) && fills(large) {
                pass.hand_on_product(values[large], dy, factors[small].clone())?;
            } else if pass.wants(values[large]) {
                dy.multiply(&factors[small])?;
                pass.share(values[large], &dy, 1.0)?;
            }
            Ok(())
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn concat(&mut self, stage: Stage<'a>, parts: &[Slot]) -> Step<'a> {
        let (y, graph) = (self.fresh(stage.node.to)?, self.graph);
        let channels_of = move |whole: &Slot| {
            let mut end = 0;
            let part = |value| {
                let channels = graph.shape(value)[0];
                end += channels;
                whole.narrow(1, end - channels, channels)
            };
            stage.node.reads().map(part).collect::<Result<Vec<_>>>()
        };
        channels_of(&y)?.iter().zip(parts).try_for_each(|(place, part)| place.blend(part, 1.0, 0.0))?;
        let backward = move |pass: &mut Self, dy: Slot| {
            stage.node.reads().zip(channels_of(&dy)?).try_for_each(|(value, part)| pass.share(value, &part, 1.0))
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn scale(&mut self, stage: Stage<'a>, x: Slot, addend: Option<Slot>) -> Step<'a> {
        let (parameter, each) = (&stage.node.parameters[0], [1, stage.node.to[0], 1, 1]);
        let scale = self.parameters.value(parameter)?.part(0, &each)?;
        let y = self.scaled(stage, &x, &scale, addend)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            if let Some(dscale) = pass.parameters.gradient(parameter)? {
                dscale.part(0, &each)?.dot(&dy, &x, 0.0)?;
            }
            pass.through_factor(stage, dy, scale)
        };
        Ok((y, Box::new(backward)))
    }

    /// The backward step of [`scaled`](Self::scaled).
    fn through_factor(&mut self, stage: Stage<'a>, dy: Slot, factor: Slot) -> Result<()> {
        if self.wants(stage.input) {
            let (dx, beta) = self.target(stage.input)?;
            dx.evaluate(&(Expression::input(0) * Expression::input(1)), &[dy.clone(), factor], beta)?;
        }
        stage.addend.map_or(Ok(()), |addend| self.hand_on(addend, dy))
    }

    pub(super) fn stochastic_depth(
        &mut self,
        stage: Stage<'a>,
        probability: f64,
        x: Slot,
        addend: Option<Slot>,
    ) -> Step<'a> {
        let each = image_desc(x.desc.dtype().accumulator(), self.batch, [1; 3])?;
        let mut factors = self.pool.take(&each)?;
        factors.fill(1.0)?;
        if let Mode::Training(states) = self.mode {
            let dropout = op::Dropout::new(&each, probability)?.with_output(&each)?;
            let (ones, mask) = (factors, self.pool.take(dropout.mask())?);
            factors = self.pool.take(&each)?;
            self.device.cached_plan(&dropout)?.run(
                ones.read().view(),
                states[&stage.node.output].write().view(),
                factors.write().view(),
                mask.write().view(),
            )?;
        }
        let y = self.scaled(stage, &x, &factors, addend)?;
        Ok((y, Box::new(move |pass, dy| pass.through_factor(stage, dy, factors))))
    }

    /// `x * factor + addend`.
    fn scaled(&mut self, stage: Stage<'a>, x: &Slot, factor: &Slot, addend: Option<Slot>) -> Result<Slot> {
        let (y, product) = (self.fresh(stage.node.to)?, Expression::input(0) * Expression::input(1));
        let formula = if addend.is_some() { product + Expression::input(2) } else { product };
        y.evaluate(&formula, &Vec::from_iter([x.clone(), factor.clone()].into_iter().chain(addend)), 0.0)?;
        Ok(y)
    }

    /// Adds `factor * gradient` to that of `value`, summed over the axes along which `value` was broadcast.
    pub(super) fn share(&mut self, value: usize, gradient: &Slot, factor: f64) -> Result<()> {
        if !self.wants(value) {
            return Ok(());
        }
        let (target, beta) = self.target(value)?;
        target.blend_sum(gradient, factor, beta)
    }

    /// As [`share`](Self::share), for a gradient that nothing else needs.
    fn give(&mut self, value: usize, gradient: Slot) -> Result<()> {
        match gradient.desc.sizes()[1..] == self.graph.shape(value) {
            true => self.hand_on(value, gradient),
            false => self.share(value, &gradient, 1.0),
        }
    }
}

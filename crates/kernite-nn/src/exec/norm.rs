//! Batch norm, with its residual and activation, and the norms within one example.

use kernite::op;

use super::pass::{Backward, Pass, Step};
use super::plans::CachedPlans;
use super::{Slot, Stage};
use crate::Result;
use crate::layer::BatchNorm;

impl<'a> Pass<'a> {
    /// A layer norm or a group norm.
    pub(super) fn norm(&mut self, stage: Stage<'a>, norm: op::Norm, x: Slot) -> Step<'a> {
        let [scale, bias] = [0, 1].map(|index| self.parameters.value(&stage.node.parameters[index]));
        let (scale, bias, y) = (scale?, bias?, self.fresh(stage.node.to)?);
        let norm = norm.scale(scale.desc.dtype()).bias(bias.desc.dtype());
        let statistics = norm.statistics(&x.desc)?;
        let (mean, inverse) = (self.pool.take(&statistics)?, self.pool.take(&statistics)?);
        self.device.cached_plan(&norm.training(&x.desc)?.with_output(&y.desc)?)?.run(
            x.read().view(),
            None,
            (Some(scale.read().view()), Some(bias.read().view())),
            y.write().view(),
            None,
            Some((mean.write().view(), inverse.write().view())),
        )?;
        let backward = move |pass: &mut Self, dy: Slot| {
            let plan = pass.device.cached_plan(&norm.backward(&x.desc, &dy.desc)?.with_output(&x.desc)?)?;
            let gradients = pass.parameter_gradients(&stage.node.parameters)?;
            let ((dx, beta), mut first) = (pass.target(stage.input)?, gradients[0].write());
            let (dscale, dbias) = first.and(&gradients[1]);
            Ok(plan.run(
                (x.read().view(), dy.read().view()),
                Some(scale.read().view()),
                (mean.read().view(), inverse.read().view()),
                dx.write().view().blend(1.0, beta),
                (Some(dscale), Some(dbias)),
            )?)
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn batch_norm(
        &mut self,
        stage: Stage<'a>,
        options: &BatchNorm,
        x: Slot,
        addend: Option<Slot>,
    ) -> Result<(Slot, Backward<'a>)> {
        let norm =
            stage.activation.into_iter().fold(op::BatchNorm::new().epsilon(options.epsilon), op::BatchNorm::activation);
        let norm = addend.iter().fold(norm, |norm, addend| norm.residual(&addend.desc));
        let [scale, bias, mean, variance] =
            [0, 1, 2, 3].map(|index| self.parameters.value(&stage.node.parameters[index]));
        let (scale, bias, mean, variance, y) = (scale?, bias?, mean?, variance?, self.fresh(stage.node.to)?);

        let statistics = {
            let addend = addend.as_ref().map(Slot::read);
            let (x, scale, bias, addend) =
                (x.read(), scale.read(), bias.read(), addend.as_ref().map(|addend| addend.view()));
            let (x, scale, bias) = (x.view(), scale.view(), bias.view());
            if stage.node.learns() {
                let saved = (self.pool.take(&mean.desc)?, self.pool.take(&mean.desc)?);
                let plan = self
                    .device
                    .cached_plan(&norm.training(x.desc())?.with_output(&y.desc)?.with_running_statistics())?;
                let (mut running, share) = (mean.write(), options.momentum);
                let (mean, variance) = running.and(&variance);
                let running = (mean.blend(share, 1.0 - share), variance.blend(share, 1.0 - share));
                plan.run(
                    x,
                    scale,
                    bias,
                    addend,
                    y.write().view(),
                    Some((saved.0.write().view(), saved.1.write().view())),
                    Some(running),
                )?;
                saved
            } else {
                let plan = self.device.cached_plan(&norm.inference(x.desc())?.with_output(&y.desc)?)?;
                plan.run(x, scale, bias, (mean.read().view(), variance.read().view()), addend, y.write().view())?;
                (mean, variance)
            }
        };

        // The activation's slope comes from the output if there is a residual, and otherwise from the bias.
        let (output, bias) = match (stage.activation, stage.addend) {
            (Some(_), Some(_)) => (Some(y.clone()), None),
            (activation, _) => (None, activation.map(|_| bias)),
        };
        let backward = move |pass: &mut Self, dy: Slot| {
            let operation = if stage.node.learns() {
                norm.backward(&x.desc, &dy.desc)?
            } else {
                norm.backward_frozen(&x.desc, &dy.desc)?
            };
            let plan = pass.device.cached_plan(&operation.with_output(&x.desc)?.with_forward_output(&x.desc)?)?;
            let [dscale, dbias] = <[Slot; 2]>::try_from(pass.parameter_gradients(&stage.node.parameters[..2])?)
                .ok()
                .expect("one for each");
            let (dx, beta) = pass.target(stage.input)?;
            // A block of this layer alone adds its own input, whose gradient cannot be written twice at once.
            let adds_input = stage.addend == Some(stage.input);
            let daddend = match stage.addend {
                Some(_) if adds_input => Some((pass.fresh(stage.node.to)?, 0.0)),
                addend => addend.map(|addend| pass.target(addend)).transpose()?,
            };
            {
                let (bias, output) = (bias.as_ref().map(Slot::read), output.as_ref().map(Slot::read));
                let mut daddend = daddend.as_ref().map(|(slot, beta)| (slot.write(), *beta));
                plan.run(
                    (x.read().view(), dy.read().view()),
                    scale.read().view(),
                    (statistics.0.read().view(), statistics.1.read().view()),
                    bias.as_ref().map(|bias| bias.view()),
                    output.as_ref().map(|output| output.view()),
                    dx.write().view().blend(1.0, beta),
                    dscale.write().and(&dbias),
                    daddend.as_mut().map(|(slot, beta)| slot.view().blend(1.0, *beta)),
                )?;
            }
            daddend.filter(|_| adds_input).map_or(Ok(()), |(daddend, _)| dx.add(&daddend))
        };
        Ok((y, Box::new(backward)))
    }
}

//! The layers that are one operation each way.

use kernite::op::{self, Binary, BinaryFn};
use kernite::{TensorDesc, View, ViewMut};

use super::pass::{Backward, Mode, Pass, Step};
use super::plans::CachedPlans;
use super::slot::with_views;
use super::{Slot, Stage};
use crate::layer::{Custom, Kind, Parameter};
use crate::model::image_desc;
use crate::{Result, Shape};

/// The backward step of a layer with one input and no parameters, from `run(device, dy, dx)`.
fn through<'a>(
    stage: Stage<'a>,
    run: impl FnOnce(&kernite::Device, View<'_>, ViewMut<'_>) -> kernite::Result<()> + 'a,
) -> Backward<'a> {
    Box::new(move |pass, dy| {
        let (dx, beta) = pass.target(stage.input)?;
        Ok(run(pass.device, dy.read().view(), dx.write().view().blend(1.0, beta))?)
    })
}

impl<'a> Pass<'a> {
    pub(super) fn activation(&mut self, stage: Stage<'a>, activation: op::Activation, x: Slot) -> Step<'a> {
        let y = self.fresh(stage.node.to)?;
        self.device
            .cached_plan(&activation.forward(&x.desc)?.with_output(&y.desc)?)?
            .run(x.read().view(), y.write().view())?;
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&activation.backward(&x.desc, dy.desc())?.with_output(dx.desc())?)?.run(
                x.read().view(),
                dy,
                dx,
            )
        });
        Ok((y, backward))
    }

    pub(super) fn lrn(&mut self, stage: Stage<'a>, lrn: op::Lrn, x: Slot) -> Step<'a> {
        let y = self.fresh(stage.node.to)?;
        self.device
            .cached_plan(&lrn.forward(&x.desc)?.with_output(&y.desc)?)?
            .run(x.read().view(), y.write().view())?;
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&lrn.backward(&x.desc, dy.desc())?.with_output(dx.desc())?)?.run(x.read().view(), dy, dx)
        });
        Ok((y, backward))
    }

    pub(super) fn softmax(&mut self, stage: Stage<'a>, x: Slot) -> Step<'a> {
        let (softmax, y) = (op::Softmax::over([1]), self.fresh(stage.node.to)?);
        self.device
            .cached_plan(&softmax.forward(&x.desc)?.with_output(&y.desc)?)?
            .run(x.read().view(), y.write().view())?;
        let output = y.clone();
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&softmax.backward(&y.desc, dy.desc())?.with_output(dx.desc())?)?.run(
                y.read().view(),
                dy,
                dx,
            )
        });
        Ok((output, backward))
    }

    pub(super) fn pooling(&mut self, stage: Stage<'a>, pool: op::Pool, x: Slot) -> Step<'a> {
        let y = self.fresh(stage.node.to)?;
        let is_undone = self.graph.nodes.iter().any(|node| node.undoes == Some(stage.output));
        // Indices spare the backward pass from reading the input and searching it again.
        if is_undone || (matches!(stage.node.kind, Kind::MaxPool(_)) && self.wants(stage.input)) {
            let forward = pool.with_indices(&x.desc)?.with_output(&y.desc)?;
            let indices = self.pool.take(forward.indices())?;
            self.device.cached_plan(&forward)?.run(x.read().view(), y.write().view(), indices.write().view())?;
            self.indices.insert(stage.output, indices.clone());
            let backward = through(stage, move |device, dy, dx| {
                device.cached_plan(&pool.unpool(dy.desc(), &indices.desc, dx.desc())?)?.run(
                    dy,
                    indices.read().view(),
                    dx,
                )
            });
            return Ok((y, backward));
        }
        self.device
            .cached_plan(&pool.forward(&x.desc)?.with_output(&y.desc)?)?
            .run(x.read().view(), y.write().view())?;
        if let Kind::GlobalAveragePool {} = stage.node.kind {
            // Its gradient is one broadcast, for which the input need not be kept.
            let share = y.desc.len() as f64 / x.desc.len() as f64;
            return Ok((y, Box::new(move |pass, dy| pass.spread(stage.input, dy, share))));
        }
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&pool.backward(&x.desc, dy.desc())?.with_output(dx.desc())?)?.run(
                x.read().view(),
                dy,
                dx,
            )
        });
        Ok((y, backward))
    }

    pub(super) fn unpool(&mut self, stage: Stage<'a>, x: Slot) -> Step<'a> {
        let pooled = stage.node.undoes.expect("an unpool is paired when the model is made");
        let (pool, indices) =
            (self.graph.maker(pooled).kind.pool().expect("with a pool"), self.indices[&pooled].clone());
        let y = self.fresh(stage.node.to)?;
        let plan = self.device.cached_plan(&pool.unpool(&x.desc, &indices.desc, &y.desc)?)?;
        plan.run(x.read().view(), indices.read().view(), y.write().view())?;
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&pool.select(dy.desc(), &indices.desc)?.with_output(dx.desc())?)?.run(
                dy,
                indices.read().view(),
                dx,
            )
        });
        Ok((y, backward))
    }

    pub(super) fn upsample(&mut self, stage: Stage<'a>, factors: [usize; 2], x: Slot) -> Step<'a> {
        let y = self.fresh(stage.node.to)?;
        let plan = self.device.cached_plan(&op::Upsample::new(&x.desc, factors)?.with_output(&y.desc)?)?;
        plan.run(x.read().view(), y.write().view())?;
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&op::UpsampleBackward::new(dy.desc(), factors)?.with_output(dx.desc())?)?.run(dy, dx)
        });
        Ok((y, backward))
    }

    pub(super) fn resize(&mut self, stage: Stage<'a>, x: Slot) -> Step<'a> {
        let (resize, y) = (op::Resize::linear(), self.fresh(stage.node.to)?);
        let plan = self.device.cached_plan(&resize.forward(&x.desc, &stage.node.to[1..])?.with_output(&y.desc)?)?;
        plan.run(x.read().view(), y.write().view())?;
        let backward = through(stage, move |device, dy, dx| {
            device.cached_plan(&resize.backward(dx.desc(), dy.desc())?.with_output(dx.desc())?)?.run(dy, dx)
        });
        Ok((y, backward))
    }

    pub(super) fn dropout(&mut self, stage: Stage<'a>, probability: f64, x: Slot) -> Step<'a> {
        let Mode::Training(states) = self.mode else {
            return Ok((x, Box::new(move |pass, dy| pass.hand_on(stage.input, dy))));
        };
        let y = self.fresh(stage.node.to)?;
        let dropout = op::Dropout::new(&x.desc, probability)?.with_output(&y.desc)?;
        let (mask, state) = (self.pool.take(dropout.mask())?, &states[&stage.output]);
        self.device.cached_plan(&dropout)?.run(
            x.read().view(),
            state.write().view(),
            y.write().view(),
            mask.write().view(),
        )?;
        let backward = through(stage, move |device, dy, dx| {
            let plan = device.cached_plan(&Binary::new(BinaryFn::Multiply, dy.desc(), &mask.desc, dx.desc())?)?;
            plan.run(dy.scaled(op::Dropout::kept_scale(probability)), mask.read().view(), dx)
        });
        Ok((y, backward))
    }

    pub(super) fn reshape(&mut self, stage: Stage<'a>, x: Slot) -> Step<'a> {
        let backward = move |pass: &mut Self, dy| {
            let dx = pass.reshaped(dy, stage.node.from)?;
            pass.hand_on(stage.input, dx)
        };
        Ok((self.reshaped(x, stage.node.to)?, Box::new(backward)))
    }

    /// The values of `x` in PyTorch's order under another shape, with a copy for each side where that is not channels-last.
    fn reshaped(&mut self, x: Slot, shape: Shape) -> Result<Slot> {
        let (ordered, y) = (x.desc.contiguous(), image_desc(x.desc.dtype(), self.batch, shape)?);
        let ordered = self.laid_out(x, ordered)?.seen_as(y.contiguous());
        self.laid_out(ordered, y)
    }

    fn laid_out(&mut self, x: Slot, desc: TensorDesc) -> Result<Slot> {
        if x.desc == desc {
            return Ok(x);
        }
        let y = self.pool.take(&desc)?;
        y.blend(&x, 1.0, 0.0)?;
        Ok(y)
    }

    pub(super) fn custom(&mut self, stage: Stage<'a>, custom: &'a dyn Custom, x: Slot) -> Step<'a> {
        let values = stage.node.parameters.iter().map(|parameter| self.parameters.value(parameter));
        let (values, y) = (values.collect::<Result<Vec<_>>>()?, self.fresh(stage.node.to)?);
        // A user's code sees no slot that has no memory of its own.
        if !self.pool.is_measuring() {
            with_views(&values, |values| custom.forward(self.device, x.read().view(), values, y.write().view()))?;
        }
        let backward = move |pass: &mut Self, dy: Slot| {
            let (dx, gradients) = (pass.fresh(stage.node.from)?, pass.parameter_gradients(&stage.node.parameters)?);
            if pass.pool.is_measuring() {
                return pass.hand_on(stage.input, dx);
            }
            with_views(&values, |values| {
                let mut first = gradients.first().map(Slot::write);
                let gradients = first.as_mut().map(|first| first.with(&gradients[1..])).unwrap_or_default();
                custom.backward(pass.device, x.read().view(), values, dy.read().view(), dx.write().view(), gradients)
            })?;
            pass.hand_on(stage.input, dx)
        };
        Ok((y, Box::new(backward)))
    }

    /// Where an operation writes these gradients, in one buffer. Those of frozen parameters go to scratch.
    pub(super) fn parameter_gradients(&mut self, parameters: &[Parameter]) -> Result<Vec<Slot>> {
        let kept = parameters.iter().map(|parameter| self.parameters.gradient(parameter));
        if let Some(kept) = kept.collect::<Result<Option<Vec<_>>>>()? {
            return Ok(kept);
        }
        let room = parameters.iter().map(|parameter| parameter.len().next_multiple_of(64)).max().unwrap_or(0);
        let dtype = self.parameters.value(&parameters[0])?.desc.dtype();
        let scratch = self.pool.take(&TensorDesc::new(dtype, &[parameters.len(), room])?)?;
        parameters.iter().enumerate().map(|(index, parameter)| scratch.part(index * room, &parameter.sizes)).collect()
    }
}

//! A transformer's layers. A channels-last image already lies as `[batch, positions, channels]`.

use kernite::op::{self, Expression};
use kernite::{AttentionInputs, TensorDesc};

use super::pass::{Pass, Step};
use super::plans::CachedPlans;
use super::slot::with_views;
use super::{Slot, Stage};
use crate::Result;

/// An image as `[batch, heads, positions, width]`.
fn by_heads(image: &Slot, width: usize) -> Result<Slot> {
    let &[batch, channels, rows, columns] = image.desc.sizes() else { unreachable!("an image has four axes") };
    let desc = TensorDesc::new(image.desc.dtype(), &[batch, rows * columns, channels / width, width])?;
    Ok(image.seen_as(desc.permute(&[0, 2, 1, 3])?))
}

impl<'a> Pass<'a> {
    /// `x` has the queries, the keys and the values side by side.
    pub(super) fn attention(&mut self, stage: Stage<'a>, heads: usize, x: Slot) -> Step<'a> {
        let (width, y) = (stage.node.to[0] / heads, self.fresh(stage.node.to)?);
        let (x, out, scale) = (by_heads(&x, width)?, by_heads(&y, width)?, (width as f64).sqrt().recip());
        let qkv = (0..3).map(|index| x.narrow(1, index * heads, heads)).collect::<Result<Vec<_>>>()?;
        let (attention, part) = (op::Attention::new(), qkv[0].desc);
        let statistics = self.pool.take(&TensorDesc::new(part.dtype().accumulator(), &part.sizes()[..3])?)?;
        let forward = attention.forward(&part, &part, &part)?.with_output(&out.desc)?;
        let plan = self.device.cached_plan(&forward.with_statistics(&statistics.desc)?)?;
        with_views(&qkv, |qkv| {
            let inputs = AttentionInputs::new(qkv[0], qkv[1], qkv[2], scale);
            plan.run(&inputs, out.write().view(), Some(statistics.write().view()))
        })?;
        let backward = move |pass: &mut Self, dy: Slot| {
            let (dout, dx) = (by_heads(&dy, width)?, pass.fresh(stage.node.from)?);
            let operation = attention.backward(&part, &part, &part, &out.desc, &dout.desc, &statistics.desc)?;
            let plan = pass.device.cached_plan(&operation.with_gradients(&part, &part, &part)?)?;
            by_heads(&dx, width)?.write_parts(1, |[dq, dk, dv]| {
                with_views(&qkv, |qkv| {
                    let inputs = AttentionInputs::new(qkv[0], qkv[1], qkv[2], scale);
                    plan.run(&inputs, out.read().view(), dout.read().view(), statistics.read().view(), dq, dk, dv, None)
                })
            })?;
            pass.hand_on(stage.input, dx)
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn tokens(&mut self, stage: Stage<'a>, x: &Slot) -> Step<'a> {
        let (parameter, batch, y) = (&stage.node.parameters[0], self.batch, self.fresh(stage.node.to)?);
        let (learned, given) = (parameter.len(), x.desc.len() / batch);
        y.rows(batch)?.narrow(1, 0, learned)?.blend(&self.parameters.value(parameter)?.rows(1)?, 1.0, 0.0)?;
        y.rows(batch)?.narrow(1, learned, given)?.blend(&x.rows(batch)?, 1.0, 0.0)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            let dy = dy.rows(batch)?;
            if let Some(gradient) = pass.parameters.gradient(parameter)? {
                gradient.rows(1)?.blend_sum(&dy.narrow(1, 0, learned)?, 1.0, 0.0)?;
            }
            if pass.wants(stage.input) {
                let (dx, beta) = pass.target(stage.input)?;
                dx.rows(batch)?.blend(&dy.narrow(1, learned, given)?, 1.0, beta)?;
            }
            Ok(())
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn position_embedding(&mut self, stage: Stage<'a>, x: Slot) -> Step<'a> {
        let (parameter, batch, y) = (&stage.node.parameters[0], self.batch, self.fresh(stage.node.to)?);
        let terms = [x.rows(batch)?, self.parameters.value(parameter)?.rows(1)?];
        y.rows(batch)?.evaluate(&(Expression::input(0) + Expression::input(1)), &terms, 0.0)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            if let Some(gradient) = pass.parameters.gradient(parameter)? {
                gradient.rows(1)?.blend_sum(&dy.rows(batch)?, 1.0, 0.0)?;
            }
            pass.hand_on(stage.input, dy)
        };
        Ok((y, Box::new(backward)))
    }

    pub(super) fn select(&mut self, stage: Stage<'a>, start: usize, x: &Slot) -> Step<'a> {
        let (batch, [channels, _, count], y) = (self.batch, stage.node.to, self.fresh(stage.node.to)?);
        let kept = move |all: &Slot| all.rows(batch)?.narrow(1, start * channels, count * channels);
        y.rows(batch)?.blend(&kept(x)?, 1.0, 0.0)?;
        let backward = move |pass: &mut Self, dy: Slot| {
            let (dx, beta) = pass.target(stage.input)?;
            if beta == 0.0 {
                dx.clear()?;
            }
            kept(&dx)?.add(&dy.rows(batch)?)
        };
        Ok((y, Box::new(backward)))
    }
}

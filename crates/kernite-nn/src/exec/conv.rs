//! Convolutions, and linear layers as 1x1 convolutions over one row of examples or positions.

use kernite::op::{self, Epilogue};

use super::pass::{Backward, Pass};
use super::plans::CachedPlans;
use super::{Slot, Stage};
use crate::layer::Conv;
use crate::model::image_desc;
use crate::{Precision, Result};

/// The weight, or its gradient, as a channels-last filter.
fn as_filter(weight: Slot) -> Result<Slot> {
    let size = |axis| weight.desc.sizes().get(axis).copied().unwrap_or(1);
    Ok(weight.seen_as(image_desc(weight.desc.dtype(), size(0), [1, 2, 3].map(size))?))
}

impl<'a> Pass<'a> {
    /// A convolution with its bias, residual and activation. Without `options` it is a linear layer.
    pub(super) fn conv(
        &mut self,
        stage: Stage<'a>,
        options: Option<&Conv>,
        x: Slot,
        addend: Option<Slot>,
    ) -> Result<(Slot, Backward<'a>)> {
        let (rows, is_linear) = (self.batch * stage.node.to[1] * stage.node.to[2], options.is_none());
        let operand = move |slot: &Slot| match is_linear {
            true => image_desc(slot.desc.dtype(), 1, [slot.desc.len() / rows, 1, rows]).map(|row| slot.seen_as(row)),
            false => Ok(slot.clone()),
        };
        let conv = options.map_or_else(op::Conv::new, Conv::operation).allow_tf32(self.precision == Precision::Tf32);
        let output = self.fresh(stage.node.to)?;
        let (x, y, addend) = (operand(&x)?, operand(&output)?, addend.as_ref().map(operand).transpose()?);
        let (w, bias) = self.filter_and_bias(stage)?;

        let mut epilogue = stage.activation.into_iter().fold(Epilogue::new(), Epilogue::activation);
        epilogue = bias.iter().fold(epilogue, |epilogue, bias| epilogue.bias(&bias.desc));
        epilogue = addend.iter().fold(epilogue, |epilogue, addend| epilogue.residual(&addend.desc));
        let fused = conv.fused(&x.desc, &w.desc, &epilogue)?.with_output(&y.desc)?;
        {
            let (bias, addend) = (bias.as_ref().map(Slot::read), addend.as_ref().map(Slot::read));
            let (bias, addend) = (bias.as_ref().map(|bias| bias.view()), addend.as_ref().map(|addend| addend.view()));
            self.device.cached_plan(&fused)?.run(x.read().view(), w.read().view(), bias, addend, y.write().view())?;
        }

        let activated = stage.activation.map(|activation| (activation, y));
        let backward = move |pass: &mut Self, gradient: Slot| {
            let dy = operand(&gradient)?;
            if let Some((activation, y)) = activated {
                let slope = activation.backward_from_output(&y.desc, &dy.desc)?.with_output(&dy.desc)?;
                pass.device.cached_plan(&slope)?.run_in_place(y.read().view(), dy.write().view())?;
            }
            pass.bias_gradient(stage, &dy)?;
            pass.filter_gradient(stage, &conv, &x, &dy)?;
            drop(x);
            if pass.wants(stage.input) {
                let (dx, beta) = pass.target(stage.input)?;
                let dx = operand(&dx)?;
                let plan = pass.device.cached_plan(&conv.backward_data(&dy.desc, &w.desc, &dx.desc)?)?;
                plan.run(dy.read().view(), w.read().view(), dx.write().view().blend(1.0, beta))?;
            }
            stage.addend.map_or(Ok(()), |addend| pass.hand_on(addend, gradient))
        };
        Ok((output, Box::new(backward)))
    }

    pub(super) fn transposed_conv(
        &mut self,
        stage: Stage<'a>,
        options: &Conv,
        x: Slot,
    ) -> Result<(Slot, Backward<'a>)> {
        let (tf32, extra) = (self.precision == Precision::Tf32, options.output_padding.unwrap_or_default().0);
        let (y, (w, bias)) = (self.fresh(stage.node.to)?, self.filter_and_bias(stage)?);
        let forward = options.operation().allow_tf32(tf32).transposed(&x.desc, &w.desc, extra)?.with_output(&y.desc)?;
        self.device.cached_plan(&forward)?.run(x.read().view(), w.read().view(), y.write().view())?;
        let (conv, [rows, columns]) = options.adjoint();
        let ([_, height, width], conv) = (stage.node.to, conv.allow_tf32(tf32));
        if let Some(bias) = bias {
            y.rows(y.desc.len() / bias.desc.len())?.add(&bias)?;
        }
        let backward = move |pass: &mut Self, dy: Slot| {
            pass.bias_gradient(stage, &dy)?;
            let dy = dy.narrow(2, 0, height - rows)?.narrow(3, 0, width - columns)?;
            pass.filter_gradient(stage, &conv, &dy, &x)?;
            if pass.wants(stage.input) {
                let (dx, beta) = pass.target(stage.input)?;
                let plan = pass.device.cached_plan(&conv.forward(&dy.desc, &w.desc)?.with_output(&dx.desc)?)?;
                plan.run(dy.read().view(), w.read().view(), dx.write().view().blend(1.0, beta))?;
            }
            Ok(())
        };
        Ok((y, Box::new(backward)))
    }

    fn filter_and_bias(&self, stage: Stage<'a>) -> Result<(Slot, Option<Slot>)> {
        let mut values = stage.node.parameters.iter().map(|parameter| self.parameters.value(parameter));
        Ok((as_filter(values.next().expect("a convolution has a filter")?)?, values.next().transpose()?))
    }

    fn filter_gradient(&self, stage: Stage<'a>, conv: &op::Conv, x: &Slot, dy: &Slot) -> Result<()> {
        if let Some(dw) = self.parameters.gradient(&stage.node.parameters[0])?.map(as_filter).transpose()? {
            let plan = self.device.cached_plan(&conv.backward_filter(&x.desc, &dy.desc, &dw.desc)?)?;
            plan.run(x.read().view(), dy.read().view(), dw.write().view())?;
        }
        Ok(())
    }

    fn bias_gradient(&self, stage: Stage<'a>, dy: &Slot) -> Result<()> {
        // The gradient of a centred output's bias stays at the zeros that it starts as.
        if let Some(bias) = stage.node.parameters.get(1).filter(|_| !stage.is_centred)
            && let Some(dbias) = self.parameters.gradient(bias)?
        {
            dbias.rows(1)?.blend_sum(&dy.rows(dy.desc.len() / bias.len())?, 1.0, 0.0)?;
        }
        Ok(())
    }
}

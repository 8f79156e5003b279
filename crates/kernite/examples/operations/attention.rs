//! Attention: the backward pass if there is a `dout`, and otherwise the forward pass.

use kernite::op::{Attention, Diagonal};
use kernite::{AnyPlan, Device, TensorDesc};

use crate::request::{Outcome, Request};

pub fn plan(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let (q, k, v) = (request.tensor("q")?, request.tensor("k")?, request.tensor("v")?);
    let (bias, statistics) = (request.optional("bias")?, TensorDesc::new(q.dtype().accumulator(), &q.sizes()[..3])?);
    let mut attention = bias.iter().fold(Attention::new(), Attention::bias);
    if request.setting("causal")? {
        attention = attention.causal(Diagonal::TopLeft);
    }
    let Some(dout) = request.optional("dout")? else {
        let forward = attention.forward(&q, &k, &v)?;
        return request
            .plan(device, &if request.setting("training")? { forward.with_statistics(&statistics)? } else { forward });
    };
    let backward = attention.backward(&q, &k, &v, &request.tensor("out")?, &dout, &statistics)?;
    match bias.filter(|_| request.setting("dbias").unwrap_or(false)) {
        Some(bias) => request.plan(device, &backward.with_bias_gradient(&bias.contiguous())?),
        None => request.plan(device, &backward),
    }
}

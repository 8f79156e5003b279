//! Layer, RMS and group norm: the backward pass if there is a `dy`, and otherwise the forward pass.

use kernite::op::{Activation, Expression, Norm};
use kernite::{AnyPlan, Device};

use crate::request::{Outcome, Request};

pub fn plan(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let (x, residual) = (request.tensor("x")?, request.optional("residual")?);
    let norm = match request.setting::<String>("kind")?.as_str() {
        "layer" => Norm::layer(request.setting::<Vec<usize>>("over")?),
        "rms" => Norm::rms(request.setting::<Vec<usize>>("over")?),
        "group" => Norm::group(request.setting("over")?),
        other => return Err(format!("there is no norm named {other}").into()),
    };
    let norm = request.optional("scale")?.iter().fold(norm, |norm, scale| norm.scale(scale.dtype()));
    let norm = request.optional("bias")?.iter().fold(norm, |norm, bias| norm.bias(bias.dtype()));
    if let Some(dy) = request.optional("dy")? {
        return request.plan(device, &norm.backward(&x, &dy)?);
    }
    let forward = residual.iter().fold(norm, Norm::residual).training(&x)?;
    let sum = *forward.output();
    let forward = if residual.is_some() { forward.with_sum(&sum)? } else { forward };
    match request.setting("silu")? {
        true => request.plan(device, &forward.then(&Expression::result().activate(Activation::silu()), &[])?),
        false => request.plan(device, &forward),
    }
}

//! One `step` of a recurrent network, whose last states are like its initial ones, and the CTC loss with its gradient.

use kernite::op::{Ctc, Rnn, RnnCell, RnnDirection};
use kernite::{AnyPlan, Device};

use crate::request::{Outcome, Request};

pub fn plan(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let cell = match request.setting::<String>("cell")?.as_str() {
        "relu" => RnnCell::Relu,
        "tanh" => RnnCell::Tanh,
        "gru" => RnnCell::Gru,
        "lstm" => RnnCell::Lstm,
        other => return Err(format!("there is no cell named {other}").into()),
    };
    let (x, h, c) = (request.tensor("x")?, request.optional("h0")?, request.optional("c0")?);
    let mut rnn = Rnn::new(cell, x.sizes().last().copied().unwrap_or(0), request.setting("hidden")?)
        .layers(request.setting("layers")?)
        .direction(if request.setting("both_ways")? { RnnDirection::Both } else { RnnDirection::Forward })
        .initial(h.as_ref(), c.as_ref())
        .last(h.as_ref(), c.as_ref())
        .allow_tf32(true);
    if let outputs @ 1.. = request.setting::<usize>("projection")? {
        rnn = rnn.projection(outputs);
    }
    if let Some(lengths) = request.optional("lengths")? {
        rnn = rnn.packed(&lengths, request.setting("steps")?);
    }
    match request.setting::<String>("step")?.as_str() {
        "inference" => request.plan(device, &rnn.inference(&x)?),
        "training" => request.plan(device, &rnn.training(&x)?),
        "data" => request.plan(device, &rnn.backward_data(&x, &request.tensor("dy")?)?),
        "weights" => request.plan(device, &rnn.backward_weights(&x)?),
        other => Err(format!("there is no step named {other}").into()),
    }
}

pub fn plan_ctc(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    let [logits, lengths, labels, counts] =
        ["logits", "lengths", "labels", "label_lengths"].map(|name| request.tensor(name));
    let (ctc, logits) = (Ctc::new().concatenated(request.setting("longest")?).zero_infinity(true), logits?);
    request.plan(device, &ctc.loss(&logits, &lengths?, &labels?, &counts?)?.with_gradient(&logits)?)
}

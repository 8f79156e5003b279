//! LSTM, GRU and plain recurrent layers.

use kernite::op::{Expression, Rnn, RnnCell, RnnDirection};

use super::Table;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::region::row_major;
use crate::step::{Kernel, Operation, Role};
use crate::trace::{Call, IndexCheck, Symbol, Tracer, same_element};

pub(super) const OPERATORS: Table = &[("LSTM", recurrent), ("GRU", recurrent), ("RNN", recurrent)];

/// The core's cell, and where each of its gates is among ONNX's.
fn cell(call: &Call<'_>) -> Result<(RnnCell, &'static [usize])> {
    let named = Vec::from_iter(call.texts("activations")?.unwrap_or_default().iter().map(|name| name.to_lowercase()));
    let are = |usual: &[&str]| named.chunks(usual.len()).all(|direction| direction == usual);
    let is_plain = call.attribute("clip").is_none() && !call.flag("input_forget", false)? && call.optional(7).is_none();
    ensure!(Unsupported: is_plain, "peepholes, clip and input_forget are not supported");
    Ok(match call.operator.as_str() {
        "LSTM" if are(&["sigmoid", "tanh", "tanh"]) => (RnnCell::Lstm, &[0, 2, 3, 1]),
        "GRU" if are(&["sigmoid", "tanh"]) && call.flag("linear_before_reset", false)? => (RnnCell::Gru, &[1, 0, 2]),
        "GRU" if are(&["sigmoid", "tanh"]) => (RnnCell::GruResetFirst, &[1, 0, 2]),
        "RNN" if are(&["tanh"]) => (RnnCell::Tanh, &[0]),
        "RNN" if are(&["relu"]) => (RnnCell::Relu, &[0]),
        _ => return Err(error!(Unsupported: "the activations {named:?} are not supported")),
    })
}

/// All the weights along one axis: each direction's two matrices, and then each one's two biases.
fn flat_weights(t: &mut Tracer<'_>, parts: &[Symbol], gates: &[usize]) -> Result<Symbol> {
    let mut pieces = Vec::new();
    for kind in parts.chunks(2) {
        for (direction, part) in (0..parts[0].sizes()[0]).flat_map(|it| kind.iter().map(move |part| (it, part))) {
            let rows = part.sizes()[1] / gates.len();
            for gate in gates {
                let piece = part.narrowed(0, direction, 1)?.narrowed(1, gate * rows, rows)?;
                pieces.push(t.reshape(piece, &[piece.len()])?);
            }
        }
    }
    let flat = t.concat(&pieces, 0)?;
    t.contiguous(flat)
}

fn recurrent(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let ([x, w, r], (cell, gates)) = (call.alike()?, cell(call)?);
    let (direction, directions) = match call.text("direction")?.unwrap_or("forward") {
        "forward" => (RnnDirection::Forward, 1),
        "reverse" => (RnnDirection::Reverse, 1),
        "bidirectional" => (RnnDirection::Both, 2),
        other => return Err(error!("the direction is {other:?}; expected forward, reverse or bidirectional")),
    };
    ensure!(x.rank() == 3 && r.rank() == 3, "X is {x} and R is {r}; expected three axes in each");
    ensure!(Unsupported: x.len() > 0, "X is empty");
    let is_batch_first = call.flag("layout", false)?;
    let by_layout = |it: Symbol| if is_batch_first { it.transposed(0, 1) } else { Ok(it) };
    let (x, hidden) = (t.multiplicand(by_layout(x)?)?, r.sizes()[2]);
    let (steps, batch, features, rows) = (x.sizes()[0], x.sizes()[1], x.sizes()[2], gates.len() * hidden);
    let sized = |name: &str, it: Symbol, sizes: &[usize]| {
        ensure!(it.sizes() == sizes, "{name} is {it}; expected sizes {sizes:?}");
        same_element(&[x, it]).map(|_| it)
    };

    let mut parts = vec![sized("W", w, &[directions, rows, features])?, sized("R", r, &[directions, rows, hidden])?];
    if let Some(b) = call.optional(3).map(|b| sized("B", b, &[directions, 2 * rows])).transpose()? {
        parts.extend([b.narrowed(1, 0, rows)?, b.narrowed(1, rows, rows)?]);
    }
    let weights = t.once(&format!("gates {gates:?}"), &parts, |t| flat_weights(t, &parts, gates))?;
    let mut inputs = vec![x, t.multiplicand(weights)?];
    let lengths = call.optional(4);
    if let Some(lengths) = lengths {
        ensure!(lengths.element == ElementType::I32, "sequence_lens is {lengths}; expected int32");
        // A negative length is no index from the end.
        let indices = t.map(ElementType::I64, [lengths], |[it]| {
            it.clone().less(Expression::integer(0)).select(Expression::integer(i64::MIN), it)
        })?;
        t.checks.push(IndexCheck { indices, bound: steps + 1, label: t.label.clone() });
        inputs.push(lengths);
    }
    let states = if cell == RnnCell::Lstm { 2 } else { 1 };
    let initial = [0, 1].map(|state| call.optional(5 + state).filter(|_| state < states));
    for state in initial.into_iter().flatten() {
        inputs.push(t.multiplicand(sized("an initial state", by_layout(state)?, &[directions, batch, hidden])?)?);
    }
    let last = [0, 1].map(|state| state < states && call.has_output(1 + state));
    let mut fresh = |sizes: &[usize]| row_major(x.dtype(), sizes).map(|desc| t.fresh(x.element, desc));
    let (y, state_sizes) = (fresh(&[steps, batch, directions, hidden])?, [directions, batch, hidden]);
    let mut finals = [fresh(&state_sizes)?, fresh(&state_sizes)?];
    let outputs = Vec::from_iter([y].into_iter().chain((0..2).filter(|&state| last[state]).map(|state| finals[state])));

    let rnn = Rnn::new(cell, features, hidden).direction(direction).biases(parts.len() > 2, parts.len() > 2);
    let rnn = rnn.allow_tf32(t.allows_tf32());
    let kernel = Kernel::new(Role::Other, move |it| {
        let (mut inputs, mut outputs) = (it.inputs[2..].iter(), it.outputs[1..].iter());
        let rnn = lengths.and_then(|_| inputs.next()).map_or(rnn, |lengths| rnn.lengths(lengths));
        let [h, c] = initial.map(|state| state.and_then(|_| inputs.next()));
        let [last_h, last_c] = last.map(|is_wanted| if is_wanted { outputs.next() } else { None });
        it.plan(rnn.initial(h, c).last(last_h, last_c).inference(&it.inputs[0])?.with_output(&it.outputs[0])?)
    });
    t.emit(Operation::Kernel(kernel), &inputs, &outputs);
    // An empty sequence ends in zeros, as in ONNX Runtime, and not in its initial state.
    for state in (0..2).filter(|&state| last[state] && initial[state].is_some()) {
        if let Some(lengths) = lengths {
            let inputs = [lengths.along(1, 3)?, finals[state]];
            finals[state] = t.map(x.element, inputs, |[length, last]| length.select(last, Expression::real(0.0)))?;
        }
    }
    let y = if is_batch_first { y.transposed(0, 1)? } else { y.transposed(1, 2)? };
    Ok(vec![y, by_layout(finals[0])?, by_layout(finals[1])?])
}

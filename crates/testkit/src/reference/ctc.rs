//! The CTC loss, by the recursion on logarithms.

use super::tape::Tape;
use crate::Array;

/// Each example's loss, and its gradient. `logits` is `[steps, batch, classes]`.
pub fn ctc(logits: &Array, lengths: &[usize], labels: &[Vec<usize>], blank: usize) -> (Array, Array) {
    let (mut tape, batch, classes) = (Tape::default(), lengths.len(), logits.sizes[2]);
    let nodes = tape.variables(&logits.values);
    let totals = Vec::from_iter(labels.iter().enumerate().map(|(example, labels)| {
        let states = Vec::from_iter(labels.iter().flat_map(|&label| [blank, label]).chain([blank]));
        // Paths that are in the first state before any step may go on to the first two.
        let mut reached = tape.variables(&Vec::from_iter((0..states.len()).map(|state| f64::from(state == 0).ln())));
        for step in 0..lengths[example] {
            let row = &nodes[(step * batch + example) * classes..][..classes];
            let normaliser = tape.log_sum(row);
            reached = Vec::from_iter((0..states.len()).map(|state| {
                let may_skip = state > 1 && states[state] != states[state - 2];
                let arriving = tape.log_sum(&reached[state.saturating_sub(1 + usize::from(may_skip))..=state]);
                tape.sum(&[(arriving, 1.0), (row[states[state]], 1.0), (normaliser, -1.0)])
            }));
        }
        tape.log_sum(&reached[states.len().saturating_sub(2)..])
    }));
    let gradient = tape.gradient(totals.iter().map(|&total| (total, -1.0)));
    let losses = Array { sizes: vec![batch], values: totals.iter().map(|total| -total.value).collect() };
    (losses, Array { sizes: logits.sizes.clone(), values: nodes.iter().map(gradient).collect() })
}

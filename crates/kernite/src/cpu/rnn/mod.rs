//! Recurrent networks.

mod batch;
mod cells;
mod layers;
mod panels;
mod products;
mod steps;
mod weights;

use steps::Sharing;

use super::simd::Isa;
use super::{offer, only};
use crate::backend::Offer;
use crate::op::rnn::{Pass, RnnProblem};

pub(super) fn offers(isa: Isa, problem: &RnnProblem, limit: Option<usize>) -> Vec<Offer> {
    if problem.pass == Pass::BackwardWeights {
        return only("rnn-weights", weights::propose(isa, problem, limit));
    }
    let engines = [("rnn-by-examples", Sharing::Examples), ("rnn-by-units", Sharing::Units)];
    engines.map(|(engine, sharing)| offer(engine, Ok(layers::propose(isa, problem, sharing, limit)))).into()
}

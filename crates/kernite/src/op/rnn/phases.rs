//! The phases of a step: each is a product, and work on its sums unit by unit.

use super::network::RnnCell;
use super::network::RnnParameter::{self, Projection, StateMatrix};
use super::problem::{Pass, RnnProblem};

/// The work that ends a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Cell(RnnCell),
    /// The gates `r` and `z` of a GRU that resets first.
    Reset,
    /// The product is the projection, or backward the gradient of its result.
    Output,
}

/// The right matrix of its product has `depth` rows, and `gates` groups of `units` columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Phase {
    pub stage: Stage,
    pub depth: usize,
    pub gates: usize,
    pub units: usize,
    pub parameter: RnnParameter,
    /// The element of the parameter where the matrix starts.
    pub start: usize,
    /// Between its rows and between its columns.
    pub strides: [usize; 2],
}

impl RnnProblem {
    /// One, or two where a second product needs all the results of the first.
    pub fn phases(&self) -> Vec<Phase> {
        let network = &self.network;
        let (hidden, outputs, gates, cell) =
            (network.hidden, network.outputs(), network.gates(), Stage::Cell(network.cell));
        let forward = |stage, parameter, depth, gates, units| Phase {
            stage,
            depth,
            gates,
            units,
            parameter,
            start: 0,
            strides: [1, depth],
        };
        let backward = |stage, parameter, depth, units| Phase {
            strides: [units, 1],
            ..forward(stage, parameter, depth, 1, units)
        };
        match (self.pass == Pass::BackwardData, network.projection) {
            _ if network.cell == RnnCell::GruResetFirst => vec![
                forward(Stage::Reset, StateMatrix, hidden, 2, hidden),
                Phase { start: 2 * hidden * hidden, ..forward(cell, StateMatrix, hidden, 1, hidden) },
            ],
            (false, None) => vec![forward(cell, StateMatrix, hidden, gates, hidden)],
            (false, Some(_)) => {
                vec![
                    forward(cell, StateMatrix, outputs, gates, hidden),
                    forward(Stage::Output, Projection, hidden, 1, outputs),
                ]
            }
            (true, None) => vec![backward(cell, StateMatrix, gates * hidden, hidden)],
            (true, Some(_)) => {
                vec![
                    backward(Stage::Output, StateMatrix, gates * hidden, outputs),
                    backward(cell, Projection, outputs, hidden),
                ]
            }
        }
    }
}

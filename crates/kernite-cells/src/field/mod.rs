//! The Field model: cells in a ball that hear their neighbours, fire in four phases, and learn.
//!
//! With `I` the weighted sum of its inputs' signals, a cell's potential `v` and energy `e` step as [`Phase`] says. Its
//! signal is 1 while `v` is high, and its activity follows the signal slowly. A resting cell moves its weights
//! towards its most active inputs.

mod grid;
mod settings;
mod wiring;

pub use settings::{Cluster, Dynamics, Probe, Settings, Signal};

use crate::diagonals::arrange;
use crate::error::{Result, require};
use crate::network::{Network, check_probes};

/// Where a cell is in its cycle. The names in the formulas are those of [`Dynamics`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// `v = integration * (v + I)`. With `v` and `e` high enough it spikes and ignites; otherwise it rests and learns.
    Stable,
    /// `v = ignition_gain * v`, until `v > peak`.
    Ignition,
    /// `v = overshoot_gain * (v - overshoot_drop)`, until `v < trough`.
    Overshoot,
    /// `v = cooling_gain * (v + cooling_lift)`, until `v > recovered`.
    Cooling,
}

impl Phase {
    /// By the code that the kernels keep.
    pub(crate) const ALL: [Self; 4] = [Self::Stable, Self::Ignition, Self::Overshoot, Self::Cooling];
}

/// A network of Field cells, ready to [simulate](crate::Simulation::field). Receptors are numbered after the cells.
#[derive(Clone, Debug)]
pub struct Field {
    pub(crate) network: Network,
    pub(crate) dynamics: Dynamics,
    pub(crate) receptors: Vec<Signal>,
    pub(crate) probes: Vec<Vec<u32>>,
    pub(crate) positions: Vec<[f32; 3]>,
    /// Every cell and receptor, in the order to store them in, which is [arranged](arrange) and keeps neighbours near.
    pub(crate) order: Vec<u32>,
    /// The seed of noisy receptors.
    pub(crate) seed: u64,
}

impl Field {
    /// Cells over your own network, whose last `receptors.len()` cells are receptors. `seed` fixes their noise.
    ///
    /// Weights must not be negative. Learning rescales a cell's inputs to sum to 1, so they should start so.
    pub fn new(network: Network, dynamics: Dynamics, receptors: Vec<Signal>, seed: u64) -> Result<Self> {
        let (total, count) = (network.cells(), receptors.len());
        require!(count < total, "{count} receptors leave no other cell in a network of {total}");
        for (source, target, weight) in network.edges() {
            require!((target as usize) < total - count, "cell {target} is a receptor, but takes input from {source}");
            require!(weight >= 0.0, "the weight from {source} to {target} is {weight}; expected 0 or more");
        }
        receptors.iter().try_for_each(Signal::check).and(dynamics.check())?;
        let (probes, positions, mut order) = (Vec::new(), Vec::new(), Vec::from_iter(0..total as u32));
        arrange(&network, &mut order[..total - count]);
        Ok(Self { network, dynamics, receptors, probes, positions, order, seed })
    }

    /// Records the mean potential of each of these sets of cells.
    pub fn with_probes(self, probes: Vec<Vec<u32>>) -> Result<Self> {
        check_probes(&probes, self.cells()).map(|()| Self { probes, ..self })
    }

    /// The number of cells, receptors aside.
    pub fn cells(&self) -> usize {
        self.network.cells() - self.receptors.len()
    }

    /// The synapses, with their first weights.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Where each cell and receptor lies, if the field was [grown](Self::grow).
    pub fn positions(&self) -> &[[f32; 3]] {
        &self.positions
    }

    /// Where each cell and receptor is stored.
    pub(crate) fn places(&self) -> Vec<u32> {
        let mut places = vec![0; self.order.len()];
        self.order.iter().zip(0..).for_each(|(&cell, place)| places[cell as usize] = place);
        places
    }
}

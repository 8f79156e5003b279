//! Every constant of the Field model.

use kernite::Device;

use crate::error::{Result, require, within};
use crate::network::check_room_to_build;
use crate::parameters::{ANY, constants, settings};

const USUAL_CELLS: usize = 2500;
const USUAL_REACH: f64 = 0.15;
const USUAL_RECEPTORS: f64 = 50.0;

constants! {
    /// What every cell does: see [`Phase`](super::Phase).
    Dynamics {
        /// What a stable cell keeps of its potential and its input.
        integration = 0.5, ANY;
        /// A stable cell spikes only above this potential.
        spike_potential = 0.5, ANY;
        /// A stable cell spikes only above this energy.
        spike_energy = 1.0, ANY;
        /// The energy that a spike takes.
        spike_cost = 1.0, ANY;
        /// The energy that a step of rest gives.
        rest_energy = 1.0, ANY;
        /// The growth of the potential in ignition.
        ignition_gain = 1.75, ANY;
        /// The potential that ends ignition.
        peak = 1.0, ANY;
        /// The factor on the potential in overshoot.
        overshoot_gain = 0.5, ANY;
        /// What overshoot takes from the potential first.
        overshoot_drop = 0.5, ANY;
        /// The potential that ends overshoot.
        trough = -0.25, ANY;
        /// The factor on the potential in cooling.
        cooling_gain = 0.75, ANY;
        /// What cooling adds to the potential first.
        cooling_lift = 0.1, ANY;
        /// The potential that ends cooling.
        recovered = 0.0, ANY;
        /// The energy that a step of cooling gives.
        cooling_energy = 1.0, ANY;
        /// The signal is 1 above this potential.
        signal_potential = 0.5, ANY;
        /// What a step with a signal adds to the activity, which stays within 0 and 1.
        activity_rise = 0.1, 0.0..=1.0;
        /// What a step without one takes from it.
        activity_fall = 0.1, 0.0..=1.0;
        /// The most that one step of learning adds to a weight.
        learning_rate = 0.1, 0.0..=1e6;
    }
}

settings! {
    /// What a receptor emits: `level` on the first `on` steps of each `period`, with `probability`, and otherwise 0.
    ///
    /// The default is a constant 1.
    Signal {
        /// From 0 to 1.
        level: f64 = 1.0,
        /// In steps.
        period: u32 = 1,
        /// In steps.
        on: u32 = 1,
        /// Drawn anew for each receptor and step.
        probability: f64 = 1.0,
    }
}

impl Signal {
    /// Always `level`.
    pub fn constant(level: f64) -> Self {
        Self { level, ..Self::default() }
    }

    /// 1 on the first `on` steps of each `period`.
    pub fn pulsed(period: u32, on: u32) -> Self {
        Self { period, on, ..Self::default() }
    }

    /// 1 with this probability.
    pub fn noisy(probability: f64) -> Self {
        Self { probability, ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result {
        within("a signal's level", self.level, 0.0..=1.0)?;
        within("a signal's period", self.period.into(), 1.0..=1e9)?;
        within("a signal's on", self.on.into(), 0.0..=self.period.into())?;
        within("a signal's probability", self.probability, 0.0..=1.0)
    }
}

settings! {
    /// Receptors that lie uniformly in a ball.
    Cluster {
        /// The middle of the ball.
        centre: [f64; 3] = [0.0; 3],
        /// Its radius.
        radius: f64 = 0.15,
        /// By default, 50 for each 2,500 cells.
        count: Option<usize> = None,
        /// What each emits.
        signal: Signal = Signal::default(),
    }
}

settings! {
    /// A ball whose cells' mean potential is recorded. With no cell in it, that is NaN.
    Probe {
        /// The middle of the ball.
        centre: [f64; 3] = [0.0; 3],
        /// Its radius.
        radius: f64 = 0.15,
    }
}

settings! {
    /// How a field is [grown](super::Field::grow).
    Settings {
        /// The number of cells, which lie uniformly in the unit ball.
        cells: usize = USUAL_CELLS,
        /// How far a cell hears. By default 0.15 for 2,500 cells, and otherwise what keeps their number of inputs.
        reach: Option<f64> = None,
        /// The share by which each cell's reach varies, uniformly and either way.
        reach_spread: f64 = 0.1,
        /// A cell with fewer others in reach is placed again.
        least_neighbours: usize = 3,
        /// What every cell does.
        dynamics: Dynamics = Dynamics::default(),
        /// By default, two constant ones at (0.8, 0, 0) and (0, 0.8, 0).
        receptors: Vec<Cluster> =
            [[0.8, 0.0, 0.0], [0.0, 0.8, 0.0]].map(|centre| Cluster { centre, ..Cluster::default() }).into(),
        /// By default, three at (-0.95, 0, 0), (0, -0.95, 0) and (0, 0, 0.95).
        probes: Vec<Probe> = [[-0.95, 0.0, 0.0], [0.0, -0.95, 0.0], [0.0, 0.0, 0.95]]
            .map(|centre| Probe { centre, ..Probe::default() })
            .into(),
    }
}

impl Settings {
    pub(crate) fn mean_reach(&self) -> f64 {
        self.reach.unwrap_or(USUAL_REACH * (USUAL_CELLS as f64 / self.cells.max(1) as f64).cbrt())
    }

    pub(crate) fn count(&self, cluster: &Cluster) -> usize {
        cluster.count.unwrap_or((USUAL_RECEPTORS * self.cells as f64 / USUAL_CELLS as f64).ceil() as usize)
    }

    pub(crate) fn check(&self) -> Result {
        within("reach", self.mean_reach(), 1e-9..=1e6)?;
        within("reach_spread", self.reach_spread, 0.0..=1.0)?;
        let receptors = self.receptors.iter().map(|cluster| (cluster.centre, cluster.radius));
        for (centre, radius) in receptors.chain(self.probes.iter().map(|probe| (probe.centre, probe.radius))) {
            centre.iter().try_for_each(|&coordinate| within("a centre's coordinate", coordinate, ANY))?;
            within("a radius", radius, 0.0..=1e6)?;
        }
        self.receptors.iter().try_for_each(|cluster| cluster.signal.check()).and(self.dynamics.check())
    }

    pub(crate) fn check_size(&self, device: &Device) -> Result {
        self.check()?;
        let (cells, least) = (self.cells, self.least_neighbours);
        require!(cells > least, "cells is {cells}, but each needs {least} others in reach");
        let total = self.receptors.iter().fold(cells, |total, cluster| total.saturating_add(self.count(cluster)));
        // The share of the ball within the reach of a point. Of two cells that reach each other only one listens.
        let share = (self.mean_reach().powi(3) * (1.0 + self.reach_spread.powi(2))).min(1.0);
        let listeners = cells as f64 * share * (0.5 + self.reach_spread.min(0.5));
        let probed = self.probes.iter().map(|probe| probe.radius.powi(3).min(1.0) * cells as f64).sum::<f64>();
        let synapses = listeners * cells as f64 + (total - cells) as f64 * cells as f64 * share + probed;
        check_room_to_build(device, total, synapses)
    }
}

//! Leaky integrate-and-fire cells with current-based synapses, and the CUBA benchmark (Brette et al. 2007).
//!
//! `dv/dt = (ge + gi - (v - rest)) / membrane`, where `ge` and `gi` decay exponentially. Each step solves this exactly.
//! A spike adds each of its cell's positive weights to the target's `ge`, and each negative one to its `gi`.
//! A [`Drive`] adds a current to the sum, and spikes from outside the network.

use kernite::Device;

use crate::error::{Result, require, within};
use crate::network::{Network, check_probes, check_room_to_build};
use crate::parameters::{ANY, POSITIVE, constants, settings};
use crate::random::{Random, draw};

constants! {
    /// What every cell does.
    Dynamics {
        /// The length of a step.
        step_ms = 0.1, POSITIVE;
        /// The time constant of the potential.
        membrane_ms = 20.0, POSITIVE;
        /// The time constant of `ge`.
        excitation_ms = 5.0, POSITIVE;
        /// The time constant of `gi`.
        inhibition_ms = 10.0, POSITIVE;
        /// How long the potential is held after a spike, to the nearest step.
        refractory_ms = 5.0, 0.0..=1e6;
        /// Where the potential tends without input.
        rest_mv = -49.0, ANY;
        /// A potential above this is a spike.
        threshold_mv = -50.0, ANY;
        /// The potential after a spike.
        reset_mv = -60.0, ANY;
    }
}

constants! {
    /// What every cell gets from outside the network. The default is nothing.
    Drive {
        /// A constant current, as the potential by which it moves a cell's rest.
        current_mv = 0.0, ANY;
        /// The rate of the Poisson spikes that reach a cell, from all its outside sources together.
        poisson_hz = 0.0, 0.0..=1e9;
        /// The weight of those spikes.
        poisson_mv = 1.62, ANY;
    }
}

impl Drive {
    /// It bounds the table that a step's spikes are drawn from.
    const MOST_SPIKES_PER_STEP: f64 = 1e4;

    pub(crate) fn spikes_per_step(&self, dynamics: &Dynamics) -> f64 {
        self.poisson_hz * dynamics.step_ms / 1e3
    }

    pub(crate) fn check_with(&self, dynamics: &Dynamics) -> Result {
        let (spikes, most) = (self.spikes_per_step(dynamics), Self::MOST_SPIKES_PER_STEP);
        self.check()?;
        require!(spikes <= most, "poisson_hz is {}, or {spikes} spikes a step; the limit is {most}", self.poisson_hz);
        Ok(())
    }
}

settings! {
    /// A randomly connected network.
    Cuba {
        /// The number of cells.
        cells: usize = 4000,
        /// The share of cells, from cell 0 on, that excite.
        excitatory_share: f64 = 0.8,
        /// The chance of a synapse from one cell to another. By default it gives each cell 80 inputs on average.
        probability: Option<f64> = None,
        /// The weight of an excitatory cell's synapses.
        excitatory_mv: f64 = 1.62,
        /// The weight of the others'.
        inhibitory_mv: f64 = -9.0,
        /// The ends of the uniform range that potentials start in.
        start_mv: [f64; 2] = [-60.0, -50.0],
        /// The cells whose potentials are recorded. By default, the first three.
        probes: Option<Vec<u32>> = None,
        /// What every cell does.
        dynamics: Dynamics = Dynamics::default(),
    }
}

impl Cuba {
    const USUAL_INPUTS: f64 = 80.0;

    fn chance(&self) -> f64 {
        self.probability.unwrap_or((Self::USUAL_INPUTS / self.cells as f64).min(1.0))
    }

    pub(crate) fn check(&self) -> Result {
        within("excitatory_share", self.excitatory_share, 0.0..=1.0)?;
        within("probability", self.chance(), 0.0..=1.0)?;
        within("excitatory_mv", self.excitatory_mv, 0.0..=*ANY.end())?;
        within("inhibitory_mv", self.inhibitory_mv, *ANY.start()..=0.0)?;
        self.start_mv.iter().try_for_each(|&end| within("start_mv", end, ANY))?;
        self.dynamics.check()
    }

    pub(crate) fn check_size(&self, device: &Device) -> Result {
        self.check()?;
        check_room_to_build(device, self.cells, (self.cells as f64).powi(2) * self.chance())
    }
}

/// A network of leaky integrate-and-fire cells, ready to [simulate](crate::Simulation::lif).
#[derive(Clone, Debug)]
pub struct Lif {
    pub(crate) network: Network,
    pub(crate) dynamics: Dynamics,
    pub(crate) potentials: Vec<f32>,
    pub(crate) probes: Vec<Vec<u32>>,
    pub(crate) drive: Drive,
    /// The seed of the drive's spikes.
    pub(crate) seed: u64,
}

impl Lif {
    /// Cells over your own network, with its weights and their first potentials in mV.
    pub fn new(network: Network, dynamics: Dynamics, potentials: Vec<f32>) -> Result<Self> {
        let (cells, given) = (network.cells(), potentials.len());
        require!(cells == given, "the network has {cells} cells, but there are {given} potentials");
        potentials.iter().try_for_each(|&potential| within("a potential", potential.into(), ANY))?;
        dynamics.check()?;
        Ok(Self { network, dynamics, potentials, probes: Vec::new(), drive: Drive::default(), seed: 0 })
    }

    /// Drives every cell from outside. `seed` fixes the Poisson spikes, which are the same on every device.
    pub fn with_drive(self, drive: Drive, seed: u64) -> Result<Self> {
        // A network that the same seed names has drawn from position 0.
        drive.check_with(&self.dynamics).map(|()| Self { drive, seed: draw(seed, 1), ..self })
    }

    /// Records the mean potential of each of these sets of cells.
    pub fn with_probes(self, probes: Vec<Vec<u32>>) -> Result<Self> {
        check_probes(&probes, self.network.cells()).map(|()| Self { probes, ..self })
    }

    /// The random network that `seed` names. The time is linear in its synapses.
    pub fn cuba(settings: &Cuba, seed: u64) -> Result<Self> {
        settings.check_size(&Device::open("cpu")?)?;
        let (cells, chance, mut random) = (settings.cells, settings.chance(), Random::new(seed));
        let (excitatory, log_miss) = ((settings.excitatory_share * cells as f64).round() as usize, (-chance).ln_1p());
        let mut network = Network { offsets: vec![0], targets: Vec::new(), weights: Vec::new() };
        for source in 0..cells {
            // The gaps between a cell's targets are geometric.
            let mut target = -1.0;
            loop {
                target += 1.0 + ((1.0 - random.unit()).ln() / log_miss).floor();
                if chance == 0.0 || target >= cells as f64 {
                    break;
                }
                network.targets.push(target as u32);
            }
            let weight = if source < excitatory { settings.excitatory_mv } else { settings.inhibitory_mv };
            network.weights.resize(network.targets.len(), weight as f32);
            network.offsets.push(network.targets.len() as u32);
        }
        let [low, high] = settings.start_mv;
        let potentials = (0..cells).map(|_| random.between(low, high) as f32).collect();
        let probes = settings.probes.clone().unwrap_or_else(|| (0..cells.min(3) as u32).collect());
        Self::new(network, settings.dynamics.clone(), potentials)?
            .with_probes(probes.chunks(1).map(Vec::from).collect())
    }

    /// The synapses.
    pub fn network(&self) -> &Network {
        &self.network
    }
}

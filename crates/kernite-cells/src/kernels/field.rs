//! Field cells on a device, stored in the field's own order with their inputs as [diagonals](crate::diagonals).

use kernite::custom::Custom;
use kernite::{DType, Device, Plan, Result, Tensor, View, ViewMut};

use super::emission::{FULL, SIGNAL, emission, receptor, whole};
use super::{field_cpu, stepping, threads, turn, upload, zeros};
use crate::diagonals::{Diagonals, Synapses};
use crate::field::Field;
use crate::network::Network;

pub(crate) struct State {
    pub(super) plan: Plan<Custom>,
    firsts: Tensor,
    starts: Tensor,
    sources: Tensor,
    /// What [`receptor`] gives for each.
    receptors: Tensor,
    weights: Tensor,
    pub potentials: Tensor,
    energies: Tensor,
    pub phases: Tensor,
    emissions: [Tensor; 2],
}

impl State {
    /// `places` says where each cell is stored.
    pub fn new(device: &Device, field: &Field, places: &[u32]) -> Result<Self> {
        let (cells, total, seed, dynamics) = (field.cells(), field.network.cells(), field.seed, field.dynamics.clone());
        let synapses = Synapses::new(&field.network, places, cells, threads(device));
        let receptors = Vec::from_iter(field.receptors.iter().map(receptor));
        let mut first = vec![0; cells];
        first.extend(receptors.iter().enumerate().map(|(index, receptor)| emission(receptor, seed, index, 0)));

        let (firsts, starts) = (upload(device, synapses.firsts.as_flattened())?, upload(device, &synapses.starts)?);
        let (sources, weights) = (upload(device, &synapses.sources)?, upload(device, &synapses.weights)?);
        let receptors = upload(device, receptors.as_flattened())?;
        let (potentials, energies) = (zeros(device, DType::F32, cells)?, zeros(device, DType::F32, cells)?);
        let phases = zeros(device, DType::U8, cells)?;
        let emissions = [upload(device, &first)?, zeros(device, DType::I32, total)?];
        let kernel = stepping(device, "field", include_str!("field.cl"), cells, total)?
            .input("firsts", firsts.desc())
            .input("starts", starts.desc())
            .input("sources", sources.desc())
            .input("receptors", receptors.desc())
            .input("heard", emissions[0].desc())
            .output("weights", weights.desc())
            .output("potentials", potentials.desc())
            .output("energies", energies.desc())
            .output("phases", phases.desc())
            .output("emitted", emissions[1].desc())
            .define("FULL", FULL)
            .define("SIGNAL", SIGNAL)
            .index("receptor_count", total - cells)
            .index("rise", whole(dynamics.activity_rise) as usize)
            .index("fall", whole(dynamics.activity_fall) as usize)
            .bits("seed", seed);
        let kernel = with_scalars!(kernel, dynamics: integration spike_potential spike_energy spike_cost rest_energy
            ignition_gain peak overshoot_gain overshoot_drop trough cooling_gain cooling_lift recovered cooling_energy
            signal_potential learning_rate);
        // SAFETY: the synapses come from a valid network, and a thread writes only its own cell and its inputs.
        let plan = device.plan(&unsafe { kernel.build(move |host| field_cpu::step(host, &dynamics, seed))? })?;
        Ok(Self { plan, firsts, starts, sources, receptors, weights, potentials, energies, phases, emissions })
    }

    pub fn step(&mut self, step: usize, now: View<'_>, spikes: ViewMut<'_>) -> Result<()> {
        let (heard, emitted) = turn(&mut self.emissions, step);
        let [weights, potentials, energies, phases, emitted] =
            [&mut self.weights, &mut self.potentials, &mut self.energies, &mut self.phases, emitted]
                .map(Tensor::view_mut);
        let inputs =
            [now, self.firsts.view(), self.starts.view(), self.sources.view(), self.receptors.view(), heard.view()];
        self.plan.run(&inputs, &mut [spikes, weights, potentials, energies, phases, emitted])
    }

    /// The synapses as they are now. `order` has the cell at each place.
    pub fn learned(&self, order: &[u32]) -> Result<Network> {
        let (firsts, starts) = (self.firsts.to_vec()?, self.starts.to_vec()?);
        let (sources, weights) = (self.sources.to_vec::<i32>()?, self.weights.to_vec()?);
        let diagonals = Diagonals { firsts: firsts.as_chunks().0, starts: &starts };
        let listeners = || diagonals.listeners(threads(self.firsts.device()));
        let reversed = || listeners().map(|(place, at)| (order[place], order[sources[at] as usize], weights[at]));
        // Sorting twice puts each source's targets in order.
        let reversed = Network::sorted(order.len(), reversed);
        Ok(Network::sorted(order.len(), || reversed.edges().map(|(target, source, weight)| (source, target, weight))))
    }
}

//! Field cells on a device, stored in the field's own order with one row of inputs each.

use kernite::custom::{Custom, Host};
use kernite::{DType, Device, Plan, Result, Tensor, View, ViewMut};

use super::{WORD, stepping, turn, upload, upload_indices, zeros};
use crate::field::{Dynamics, Field, Phase, Signal};
use crate::network::Network;
use crate::random::draw;

/// An activity of 1. Activities are whole numbers, so that equal ones never differ by rounding and start learning.
const FULL: i32 = 1_000_000_000;
/// Set beside the activity while the signal is 1. A receptor's weaker signal equals its activity.
const SIGNAL: i32 = 1 << 30;

const CELLS_PER_TASK: usize = 1 << 11;

pub(crate) const PHASES: [Phase; 4] = [Phase::Stable, Phase::Ignition, Phase::Overshoot, Phase::Cooling];

pub(crate) struct State {
    pub(super) plan: Plan<Custom>,
    offsets: Tensor,
    sources: Tensor,
    /// A [`Receptor`] for each.
    receptors: Tensor,
    weights: Tensor,
    pub potentials: Tensor,
    energies: Tensor,
    pub phases: Tensor,
    emissions: [Tensor; 2],
}

/// The emission, the period, the steps on, and the probability out of 2^30.
type Receptor = [i32; 4];

fn receptor(signal: &Signal) -> Receptor {
    let emission = if whole(signal.level) == FULL { FULL | SIGNAL } else { whole(signal.level) };
    [emission, signal.period as i32, signal.on as i32, (signal.probability * f64::from(1 << 30)).round() as i32]
}

fn whole(activity: f64) -> i32 {
    (activity * f64::from(FULL)).round() as i32
}

/// What step `step` hears from the receptor with this number.
fn emission(&[emission, period, on, chance]: &Receptor, seed: u64, index: usize, step: i32) -> i32 {
    let is_on = step % period < on && ((draw(draw(seed, step as u64), index as u64) >> 34) as i32) < chance;
    if is_on { emission } else { 0 }
}

impl State {
    /// `places` says where each cell is stored.
    pub fn new(device: &Device, field: &Field, places: &[u32]) -> Result<Self> {
        let (cells, total, seed, dynamics) = (field.cells(), field.network.cells(), field.seed, field.dynamics.clone());
        let by_listener = |(source, target, weight)| (places[target as usize], places[source as usize], weight);
        let edges = Vec::from_iter(field.network.edges().map(|edge: (u32, u32, f32)| by_listener(edge)));
        let rows = Network::sorted(cells, || edges.iter().copied());
        drop(edges);
        let receptors = Vec::from_iter(field.receptors.iter().map(receptor));
        let mut first = vec![0; cells];
        first.extend(receptors.iter().enumerate().map(|(index, receptor)| emission(receptor, seed, index, 0)));

        let (offsets, sources) = (upload_indices(device, &rows.offsets)?, upload_indices(device, &rows.targets)?);
        let (receptors, weights) = (upload(device, receptors.as_flattened())?, upload(device, &rows.weights)?);
        let (potentials, energies) = (zeros(device, DType::F32, cells)?, zeros(device, DType::F32, cells)?);
        let phases = zeros(device, DType::U8, cells)?;
        let emissions = [upload(device, &first)?, zeros(device, DType::I32, total)?];
        let kernel = stepping("field", include_str!("field.cl"), cells, total)?
            .input("offsets", offsets.desc())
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
        // SAFETY: offsets and sources come from a valid network, and a thread writes only its own cell and its row.
        let plan = device.plan(&unsafe { kernel.build(move |host| on_cpu(host, &dynamics, seed))? })?;
        Ok(Self { plan, offsets, sources, receptors, weights, potentials, energies, phases, emissions })
    }

    pub fn step(&mut self, step: usize, now: View<'_>, spikes: ViewMut<'_>) -> Result<()> {
        let (heard, emitted) = turn(&mut self.emissions, step);
        let [weights, potentials, energies, phases, emitted] =
            [&mut self.weights, &mut self.potentials, &mut self.energies, &mut self.phases, emitted]
                .map(Tensor::view_mut);
        let inputs = [now, self.offsets.view(), self.sources.view(), self.receptors.view(), heard.view()];
        self.plan.run(&inputs, &mut [spikes, weights, potentials, energies, phases, emitted])
    }

    /// The synapses as they are now, with a row for each listener, in stored order.
    pub fn rows(&self) -> Result<Network> {
        let indices = |tensor: &Tensor| Ok(tensor.to_vec::<i32>()?.into_iter().map(i32::cast_unsigned).collect());
        let (offsets, targets): (Result<_>, Result<_>) = (indices(&self.offsets), indices(&self.sources));
        Ok(Network { offsets: offsets?, targets: targets?, weights: self.weights.to_vec()? })
    }
}

fn on_cpu(host: &Host<'_>, dynamics: &Dynamics, seed: u64) -> Result<()> {
    let (offsets, sources, heard) =
        (host.input::<i32>("offsets")?, host.input::<i32>("sources")?, host.input("heard")?);
    let (potentials, energies) = (host.output::<f32>("potentials")?, host.output::<f32>("energies")?);
    let (cells, mut weights) = (potentials.len(), host.output::<f32>("weights")?);
    let (emitted, by_receptors) = host.output::<i32>("emitted")?.split_at_mut(cells);
    let (step, receptors) = (host.input::<i32>("now")?[0] + 1, host.input::<i32>("receptors")?.as_chunks().0);
    for (index, (emitted, receptor)) in by_receptors.iter_mut().zip(receptors).enumerate() {
        *emitted = emission(receptor, seed, index, step);
    }

    let rows = (0..cells).step_by(CELLS_PER_TASK).map(|first| {
        let offsets = &offsets[first..=(first + CELLS_PER_TASK).min(cells)];
        let count = (offsets[offsets.len() - 1] - offsets[0]) as usize;
        (first, offsets, weights.split_off_mut(..count).unwrap_or_default())
    });
    let reals = potentials.chunks_mut(CELLS_PER_TASK).zip(energies.chunks_mut(CELLS_PER_TASK));
    let wholes = host.output::<u8>("phases")?.chunks_mut(CELLS_PER_TASK).zip(emitted.chunks_mut(CELLS_PER_TASK));
    let tasks = rows.zip(reals.zip(wholes)).zip(host.output::<i32>("spikes")?.chunks_mut(CELLS_PER_TASK / WORD));
    let rule =
        Rule { dynamics, heard, cells, rise: whole(dynamics.activity_rise), fall: whole(dynamics.activity_fall) };
    host.parallel(tasks, |(((first, offsets, weights), ((v, e), (phases, emitted))), spikes)| {
        spikes.fill(0);
        for (at, row) in offsets.windows(2).enumerate() {
            let (start, end, base) = (row[0] as usize, row[1] as usize, offsets[0] as usize);
            if start < end {
                let (activity, weights) = (activity(heard[first + at]), &mut weights[start - base..end - base]);
                let cell = Cell { v: &mut v[at], e: &mut e[at], phase: &mut phases[at], activity };
                let has_spiked;
                (emitted[at], has_spiked) = rule.step(cell, &sources[start..end], weights);
                spikes[at / WORD] |= i32::from(has_spiked) << (at % WORD);
            }
        }
    });
    Ok(())
}

fn activity(emission: i32) -> i32 {
    emission & (SIGNAL - 1)
}

struct Rule<'a> {
    dynamics: &'a Dynamics,
    heard: &'a [i32],
    cells: usize,
    rise: i32,
    fall: i32,
}

struct Cell<'a> {
    v: &'a mut f32,
    e: &'a mut f32,
    phase: &'a mut u8,
    activity: i32,
}

impl Rule<'_> {
    const UNIT: f32 = 1.0 / FULL as f32;

    /// What a cell with inputs emits, and whether it spikes.
    fn step(&self, mut cell: Cell<'_>, sources: &[i32], weights: &mut [f32]) -> (i32, bool) {
        let (d, phase) = (self.dynamics, PHASES[usize::from(*cell.phase % 4)]);
        let moves_on = match phase {
            Phase::Stable => self.listen(&mut cell, sources, weights),
            Phase::Ignition => {
                *cell.v *= d.ignition_gain as f32;
                *cell.v > d.peak as f32
            }
            Phase::Overshoot => {
                *cell.v = d.overshoot_gain as f32 * (*cell.v - d.overshoot_drop as f32);
                *cell.v < d.trough as f32
            }
            Phase::Cooling => {
                *cell.v = d.cooling_gain as f32 * (*cell.v + d.cooling_lift as f32);
                let has_recovered = *cell.v > d.recovered as f32;
                *cell.e += if has_recovered { 0.0 } else { d.cooling_energy as f32 };
                has_recovered
            }
        };
        *cell.phase = (*cell.phase + u8::from(moves_on)) % 4;
        let emission = match *cell.v > d.signal_potential as f32 {
            true => (cell.activity + self.rise).min(FULL) | SIGNAL,
            false => (cell.activity - self.fall).max(0),
        };
        (emission, moves_on && phase == Phase::Stable)
    }

    /// Steps a stable cell, and says whether it spikes.
    fn listen(&self, cell: &mut Cell<'_>, sources: &[i32], weights: &mut [f32]) -> bool {
        let (d, mut input, mut least, mut greatest) = (self.dynamics, 0.0, FULL, 0);
        // Most of a large field is silent, and then needs no weight.
        let is_silent = sources.iter().all(|&source| self.heard[source as usize] == 0);
        for (&source, weight) in sources.iter().zip(&*weights).take_while(|_| !is_silent) {
            let emission = self.heard[source as usize];
            let is_graded = source as usize >= self.cells && emission < SIGNAL;
            input += weight * if is_graded { emission as f32 * Self::UNIT } else { (emission / SIGNAL) as f32 };
            (least, greatest) = (least.min(activity(emission)), greatest.max(activity(emission)));
        }
        *cell.v = d.integration as f32 * (*cell.v + input);
        let has_spiked = *cell.v > d.spike_potential as f32 && *cell.e > d.spike_energy as f32;
        *cell.e += if has_spiked { -d.spike_cost } else { d.rest_energy } as f32;
        if !has_spiked && least < greatest {
            let gain =
                d.learning_rate as f32 * ((FULL - cell.activity) as f32 * Self::UNIT) / (greatest - least) as f32;
            for (&source, weight) in sources.iter().zip(&mut *weights) {
                *weight += gain * (activity(self.heard[source as usize]) - least) as f32;
            }
            let total = Some(weights.iter().sum::<f32>()).filter(|&total| total > 0.0).unwrap_or(1.0);
            // A weight that has all but vanished would slow a processor as a subnormal number.
            weights.iter_mut().for_each(|weight| *weight = if *weight < 1e-30 { 0.0 } else { *weight / total });
        }
        has_spiked
    }
}

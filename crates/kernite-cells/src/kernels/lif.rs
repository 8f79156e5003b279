//! Leaky integrate-and-fire cells on a device. Only the synapses of cells that spike are touched.

use kernite::custom::{Custom, Host};
use kernite::{DType, Device, Plan, Result, Tensor, View, ViewMut};

use super::{MOST_STEPS, WORD, for_each_spike, poisson, stepping, turn, upload, upload_indices, zeros};
use crate::lif::{Dynamics, Lif};
use crate::random::draw;

/// A conductance below this is 0, before it would slow a processor as a subnormal number.
const TINY: f32 = 1e-20;

/// The cells of one task on the CPU. Fewer fit one core's cache, and moving them between cores would cost more.
const CELLS_PER_TASK: usize = 1 << 16;

pub(crate) struct State {
    pub(super) plan: Plan<Custom>,
    offsets: Tensor,
    /// Indices into `conductances`.
    targets: Tensor,
    /// In multiples of a quantum.
    weights: Tensor,
    /// The [bounds](poisson::bounds) of the spikes from outside in one step.
    bounds: Tensor,
    pub potentials: Tensor,
    /// Every ge, and then every gi.
    conductances: Tensor,
    /// The first step on which each cell is no longer held.
    free_from: Tensor,
    /// On a GPU, what the last step sent to each conductance, and what this one sends.
    inboxes: [Tensor; 2],
}

#[derive(Clone, Copy)]
struct Constants {
    potential_kept: f32,
    excitation_kept: f32,
    inhibition_kept: f32,
    excitation_gain: f32,
    inhibition_gain: f32,
    rest: f32,
    threshold: f32,
    reset: f32,
    quantum: f32,
    hold: i32,
    outside_weight: f32,
    bound_count: usize,
    seed: u64,
}

impl Constants {
    fn new(Lif { dynamics, drive, seed, .. }: &Lif, quantum: f64, bound_count: usize) -> Self {
        let Dynamics { step_ms, membrane_ms, excitation_ms, inhibition_ms, .. } = *dynamics;
        let kept = |time: f64| (-step_ms / time).exp();
        // What a unit of conductance adds to the potential in a step, in a form that holds for equal times too.
        let gain = |time: f64| {
            let gap = (step_ms / membrane_ms - step_ms / time).abs();
            step_ms / membrane_ms * kept(time.max(membrane_ms)) * if gap == 0.0 { 1.0 } else { -(-gap).exp_m1() / gap }
        };
        Self {
            potential_kept: kept(membrane_ms) as f32,
            excitation_kept: kept(excitation_ms) as f32,
            inhibition_kept: kept(inhibition_ms) as f32,
            excitation_gain: gain(excitation_ms) as f32,
            inhibition_gain: gain(inhibition_ms) as f32,
            rest: (dynamics.rest_mv + drive.current_mv) as f32,
            threshold: dynamics.threshold_mv as f32,
            reset: dynamics.reset_mv as f32,
            quantum: quantum as f32,
            hold: (dynamics.refractory_ms / step_ms).round().min(MOST_STEPS as f64) as i32,
            outside_weight: drive.poisson_mv as f32,
            bound_count,
            seed: *seed,
        }
    }
}

impl State {
    pub fn new(device: &Device, lif: &Lif) -> Result<Self> {
        let Lif { network, dynamics, potentials, drive, .. } = lif;
        let (cells, mut sums) = (network.cells(), vec![0.0; 2 * network.cells()]);
        let synapses = || network.targets.iter().zip(&network.weights);
        let targets =
            Vec::from_iter(synapses().map(|(&target, &weight)| target + u32::from(weight < 0.0) * cells as u32));
        targets.iter().zip(&network.weights).for_each(|(&at, &weight)| sums[at as usize] += f64::from(weight.abs()));
        // The power of two at which even all of a cell's inputs at once fit an i32.
        let quantum = sums.into_iter().fold(f64::from(TINY), f64::max).log2().ceil().exp2() / f64::from(1 << 30);
        let weights =
            Vec::from_iter(network.weights.iter().map(|&weight| (f64::from(weight) / quantum).round() as i32));

        let (offsets, targets) = (upload_indices(device, &network.offsets)?, upload_indices(device, &targets)?);
        let (weights, potentials) = (upload(device, &weights)?, upload(device, potentials)?);
        let (conductances, free_from) = (zeros(device, DType::F32, 2 * cells)?, zeros(device, DType::I32, cells)?);
        let inboxes = [zeros(device, DType::I32, 2 * cells)?, zeros(device, DType::I32, 2 * cells)?];
        let bounds = poisson::bounds(drive.spikes_per_step(dynamics));
        let (constants, bounds) = (Constants::new(lif, quantum, bounds.len()), upload(device, &bounds)?);
        let kernel = stepping(device, "lif", include_str!("lif.cl"), cells, cells)?
            .input("offsets", offsets.desc())
            .input("targets", targets.desc())
            .input("weights", weights.desc())
            .input("bounds", bounds.desc())
            .output("potentials", potentials.desc())
            .output("conductances", conductances.desc())
            .output("free_from", free_from.desc())
            .output("arrived", inboxes[0].desc())
            .output("sent", inboxes[1].desc())
            .define("tiny_conductance", format!("{TINY:e}f"))
            .define("DRAWN_BITS", poisson::BITS)
            .index("bound_count", constants.bound_count)
            .bits("seed", constants.seed)
            .index("hold", constants.hold as usize);
        let kernel = with_scalars!(kernel, constants: potential_kept excitation_kept inhibition_kept excitation_gain
            inhibition_gain rest threshold reset quantum outside_weight);
        // SAFETY: offsets and targets come from a valid network, and `bounds` has `bound_count` elements. A thread
        // writes its own cell, and `sent` atomically.
        let plan = device.plan(&unsafe { kernel.build(move |host| constants.on_cpu(host))? })?;
        Ok(Self { plan, offsets, targets, weights, bounds, potentials, conductances, free_from, inboxes })
    }

    pub fn step(&mut self, step: usize, now: View<'_>, spikes: ViewMut<'_>) -> Result<()> {
        let (arrived, sent) = turn(&mut self.inboxes, step);
        let [potentials, conductances, free_from, arrived, sent] =
            [&mut self.potentials, &mut self.conductances, &mut self.free_from, arrived, sent].map(Tensor::view_mut);
        let inputs = [now, self.offsets.view(), self.targets.view(), self.weights.view(), self.bounds.view()];
        self.plan.run(&inputs, &mut [spikes, potentials, conductances, free_from, arrived, sent])
    }
}

impl Constants {
    /// Spikes are delivered in the order of their cells, straight to the conductances.
    fn on_cpu(self, host: &Host<'_>) -> Result<()> {
        let (now, spikes) = (host.input::<i32>("now")?[0], host.output::<i32>("spikes")?);
        let (potentials, free_from) = (host.output::<f32>("potentials")?, host.output::<i32>("free_from")?);
        let conductances = host.output::<f32>("conductances")?;
        let bounds = &host.input::<i64>("bounds")?[..self.bound_count];

        let (ge, gi) = conductances.split_at_mut(potentials.len());
        let state = potentials.chunks_mut(CELLS_PER_TASK).zip(free_from.chunks(CELLS_PER_TASK));
        let inputs = ge.chunks_mut(CELLS_PER_TASK).zip(gi.chunks_mut(CELLS_PER_TASK));
        host.parallel(
            state.zip(inputs).zip(spikes.chunks_mut(CELLS_PER_TASK / WORD)).enumerate(),
            #[inline(always)]
            |(task, (((v, free_from), (ge, gi)), spikes))| {
                if !bounds.is_empty() {
                    let (driven, seed) =
                        (if self.outside_weight < 0.0 { &mut *gi } else { &mut *ge }, draw(self.seed, now as u64));
                    for (conductance, cell) in driven.iter_mut().zip((task * CELLS_PER_TASK) as u64..) {
                        *conductance += self.outside_weight * poisson::count(bounds, seed, cell) as f32;
                    }
                }
                self.integrate(now, v, free_from, ge, gi, spikes);
            },
        );

        let (offsets, targets) = (host.input::<i32>("offsets")?, host.input::<i32>("targets")?);
        let weights = host.input::<i32>("weights")?;
        for_each_spike(spikes, |cell| {
            (potentials[cell], free_from[cell]) = (self.reset, now + 1 + self.hold);
            let row = offsets[cell] as usize..offsets[cell + 1] as usize;
            for (&target, &weight) in targets[row.clone()].iter().zip(&weights[row]) {
                conductances[target as usize] += self.quantum * weight as f32;
            }
        });
        Ok(())
    }

    /// Steps a run of cells without a branch, so that it becomes vector code, and then marks the few that spike.
    #[inline(always)]
    fn integrate(self, now: i32, v: &mut [f32], free_from: &[i32], ge: &mut [f32], gi: &mut [f32], spikes: &mut [i32]) {
        let flushed = |value: f32| if value.abs() < TINY { 0.0 } else { value };
        for (((v, &free_from), ge), gi) in v.iter_mut().zip(free_from).zip(ge).zip(gi) {
            let drive = *ge * self.excitation_gain + *gi * self.inhibition_gain;
            let next = self.rest + (*v - self.rest) * self.potential_kept + drive;
            *v = if now >= free_from { next } else { *v };
            (*ge, *gi) = (flushed(*ge * self.excitation_kept), flushed(*gi * self.inhibition_kept));
        }
        let ((words, rest), (frees, rest_free)) = (v.as_chunks::<WORD>(), free_from.as_chunks::<WORD>());
        let bits = |v: &[f32], free_from: &[i32]| {
            let spiked = v.iter().zip(free_from).map(|(&v, &free_from)| v > self.threshold && now >= free_from);
            spiked.enumerate().fold(0, |word, (bit, spiked)| word | i32::from(spiked) << bit)
        };
        for ((word, v), free_from) in spikes.iter_mut().zip(words).zip(frees) {
            *word = if v.iter().fold(false, |any, &v| any | (v > self.threshold)) { bits(v, free_from) } else { 0 };
        }
        if let Some(last) = spikes.get_mut(words.len()) {
            *last = bits(rest, rest_free);
        }
    }
}

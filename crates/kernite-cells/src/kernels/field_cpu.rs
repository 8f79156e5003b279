//! A step of Field cells on the CPU: what `field.cl` does on a GPU.

use std::array::from_fn;

use kernite::Result;
use kernite::custom::Host;

use super::WORD;
use super::emission::{FULL, SIGNAL, emission, whole};
use crate::diagonals::{Diagonals, TILE};
use crate::field::{Dynamics, Phase};

const TILES_PER_TASK: usize = 8;

pub(super) fn step(host: &Host<'_>, dynamics: &Dynamics, seed: u64) -> Result<()> {
    let diagonals = Diagonals { firsts: host.input("firsts")?.as_chunks().0, starts: host.input("starts")? };
    let (sources, heard) = (host.input::<i32>("sources")?, host.input::<i32>("heard")?);
    let (potentials, energies) = (host.output::<f32>("potentials")?, host.output::<f32>("energies")?);
    let (cells, mut weights) = (potentials.len(), host.output::<f32>("weights")?);
    let (emitted, by_receptors) = host.output::<i32>("emitted")?.split_at_mut(cells);
    let (step, receptors) = (host.input::<i32>("now")?[0] + 1, host.input::<i32>("receptors")?.as_chunks().0);
    for (index, (emitted, receptor)) in by_receptors.iter_mut().zip(receptors).enumerate() {
        *emitted = emission(receptor, seed, index, step);
    }

    let tiles = (0..cells.div_ceil(TILE))
        .map(|tile| (tile, weights.split_off_mut(..diagonals.span(tile).len()).unwrap_or_default()));
    let reals = potentials.chunks_mut(TILE).zip(energies.chunks_mut(TILE));
    let wholes = host.output::<u8>("phases")?.chunks_mut(TILE).zip(emitted.chunks_mut(TILE));
    let mut tiles = tiles.zip(reals.zip(wholes)).zip(host.output::<i32>("spikes")?.chunks_mut(TILE / WORD));
    let rule =
        Rule { dynamics, heard, cells, rise: whole(dynamics.activity_rise), fall: whole(dynamics.activity_fall) };
    let tasks =
        (0..cells.div_ceil(TILE * TILES_PER_TASK)).map(move |_| from_fn::<_, TILES_PER_TASK, _>(|_| tiles.next()));
    host.parallel(tasks, |tiles| {
        for (((tile, weights), ((v, e), (phases, emitted))), spikes) in tiles.into_iter().flatten() {
            spikes.fill(0);
            // Most of a large field is silent, and then needs no weight.
            let mut noise = [0; TILE];
            for run in diagonals.of(tile) {
                noise.iter_mut().zip(&sources[run]).for_each(|(noise, &source)| *noise |= heard[source as usize]);
            }
            let (span, listeners) = (diagonals.span(tile), diagonals.of(tile).next().map_or(0, |run| run.len()));
            let (first, sources) = (span.start, &sources[span]);
            for at in 0..listeners {
                let runs = diagonals.of(tile).take_while(|run| noise[at] != 0 && at < run.len());
                let inputs = Inputs { places: runs.map(|run| run.start - first + at), sources, weights };
                let activity = activity(heard[tile * TILE + at]);
                let (emission, has_spiked) =
                    rule.step(Cell { v: &mut v[at], e: &mut e[at], phase: &mut phases[at], activity }, inputs);
                emitted[at] = emission;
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

/// A cell's synapses, among those of its tile.
struct Inputs<'a, P> {
    places: P,
    sources: &'a [i32],
    weights: &'a mut [f32],
}

impl Rule<'_> {
    const UNIT: f32 = 1.0 / FULL as f32;

    /// What a cell with inputs emits, and whether it spikes.
    fn step(&self, mut cell: Cell<'_>, inputs: Inputs<'_, impl Iterator<Item = usize> + Clone>) -> (i32, bool) {
        let (d, phase) = (self.dynamics, Phase::ALL[usize::from(*cell.phase % 4)]);
        let moves_on = match phase {
            Phase::Stable => self.listen(&mut cell, inputs),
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
    fn listen(&self, cell: &mut Cell<'_>, inputs: Inputs<'_, impl Iterator<Item = usize> + Clone>) -> bool {
        let Inputs { places, sources, weights } = inputs;
        let (d, mut input, mut least, mut greatest) = (self.dynamics, 0.0, FULL, 0);
        for (source, weight) in places.clone().map(|at| (sources[at], weights[at])) {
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
            let mut total = 0.0;
            for at in places.clone() {
                weights[at] += gain * (activity(self.heard[sources[at] as usize]) - least) as f32;
                total += weights[at];
            }
            let total = if total > 0.0 { total } else { 1.0 };
            // A weight that has all but vanished would slow a processor as a subnormal number.
            places.for_each(|at| weights[at] = if weights[at] < 1e-30 { 0.0 } else { weights[at] / total });
        }
        has_spiked
    }
}

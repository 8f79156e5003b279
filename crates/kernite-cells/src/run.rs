//! One run of a model from its settings to its files, as `kernite simulate` does it.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use kernite::room::has_room;
use kernite::{Device, Element, TensorDesc, View};

use crate::config::{Config, check_steps};
use crate::error::{Result, failure};
use crate::field::Field;
use crate::folder::{self, CONFIG, POSITIONS, PROBES, REPORT, SPIKES, SUMMARY};
use crate::lif::Lif;
use crate::model::Model;
use crate::report;
use crate::simulation::{Film, Simulation};
use crate::summary::Summary;

const SUMMARY_VERSION: u32 = 1;

/// The most that a report's replay shows.
const FILMED_CELLS: usize = 4000;
const FILMED_STEPS: usize = 1000;

/// A simulation of a set length that can write its results and a report.
pub struct Run {
    simulation: Simulation,
    config: Config,
    positions: Vec<[f32; 3]>,
    probe_names: Vec<String>,
    /// What is known before the first step.
    start: Summary,
    run_time: Duration,
}

impl Run {
    /// The files that [`save`](Self::save) writes, in that order. Only a field has positions.
    pub const FILES: &[&str] = &folder::FILES;

    /// Builds the network that `seed` names, for `steps` steps. One too large for memory is refused first.
    pub fn new(device: &Device, model: Model, config: &Config, steps: usize, seed: u64) -> Result<Self> {
        check_steps(steps)?;
        let began = Instant::now();
        let (simulation, cells, synapses, positions, probe_names): (_, _, _, _, Vec<_>) = match model {
            Model::Field => {
                config.field.check_size(device)?;
                let field = Field::grow(&config.field, seed)?;
                let (cells, interval) =
                    (field.cells().min(FILMED_CELLS), steps.div_ceil(FILMED_STEPS).next_power_of_two());
                let simulation = Simulation::filmed(device, &field, Film { cells, interval, frames: Vec::new() })?;
                let names = config.field.probes.iter().map(|probe| format!("near {:?}", probe.centre)).collect();
                (simulation, field.cells(), field.network.synapses(), field.positions, names)
            }
            Model::Cuba => {
                config.cuba.check_size(device)?;
                let lif = Lif::cuba(&config.cuba, seed)?.with_drive(config.drive().clone(), seed)?;
                let names = lif.probes.iter().flatten().map(|cell| format!("cell {cell}")).collect();
                (Simulation::lif(device, &lif)?, lif.network.cells(), lif.network.synapses(), Vec::new(), names)
            }
        };
        let start = Summary {
            version: SUMMARY_VERSION,
            model,
            device: device.name().into(),
            seed,
            steps,
            cells,
            synapses,
            spikes: 0,
            cells_fired: 0,
            most_spikes: 0,
            mean_rate_hz: None,
            build_seconds: began.elapsed().as_secs_f64(),
            run_seconds: 0.0,
            device_seconds: 0.0,
        };
        Ok(Self { simulation, config: config.clone(), positions, probe_names, start, run_time: Duration::ZERO })
    }

    /// Runs up to `steps` of the steps that remain, and gives how many that was. Potentials that overflow are an error.
    pub fn advance(&mut self, steps: usize) -> Result<usize> {
        let (began, steps) = (Instant::now(), steps.min(self.start.steps - self.simulation.steps()));
        self.simulation.advance(steps)?;
        self.run_time += began.elapsed();
        if self.simulation.steps() == self.start.steps {
            self.simulation.check_finite()?;
        }
        Ok(steps)
    }

    /// The figures of the steps so far.
    pub fn summary(&self) -> Summary {
        let (simulation, mut counts) = (&self.simulation, vec![0u32; self.start.cells]);
        simulation.spikes().iter().for_each(|&[_, cell]| counts[cell as usize] += 1);
        let (steps, spikes) = (simulation.steps(), simulation.spikes().len());
        let cell_seconds = (counts.len() as f64) * steps.max(1) as f64 * self.config.cuba.dynamics.step_ms / 1e3;
        Summary {
            steps,
            spikes,
            cells_fired: counts.iter().filter(|&&count| count > 0).count(),
            most_spikes: counts.iter().copied().max().unwrap_or(0),
            mean_rate_hz: (self.start.model == Model::Cuba).then(|| spikes as f64 / cell_seconds),
            run_seconds: self.run_time.as_secs_f64(),
            device_seconds: simulation.device_time.as_secs_f64(),
            ..self.start.clone()
        }
    }

    /// Writes the [`FILES`](Self::FILES) into a folder that exists, in place of any that it holds.
    ///
    /// If that fails, the earlier files stay. A [`Folder`](crate::Folder) also keeps other processes out.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result {
        let Self { simulation, config, positions, probe_names, start, .. } = self;
        simulation.check_finite()?;
        if !has_room(report::most_bytes(simulation) + start.cells * size_of::<u32>(), simulation.record_bytes()) {
            return Err(failure!(TooLarge, "the host has no room to write the report"));
        }
        let (summary, settings) = (self.summary(), config.to_toml(start.model, start.seed, simulation.steps())?);
        let page = report::page(simulation, &summary, config, positions, probe_names);
        folder::replace(folder.as_ref(), |draft| {
            draft.write(CONFIG, |file| file.write_all(settings.as_bytes()))?;
            let spikes: &[i32] = bytemuck::cast_slice(simulation.spikes());
            draft.write(SPIKES, |file| npy(file, spikes, [summary.spikes, 2]))?;
            draft.write(PROBES, |file| npy(file, simulation.probes(), [summary.steps, probe_names.len()]))?;
            if !positions.is_empty() {
                draft.write(POSITIONS, |file| npy(file, positions.as_flattened(), [positions.len(), 3]))?;
            }
            draft.write(REPORT, |file| file.write_all(page.as_bytes()))?;
            draft.write(SUMMARY, |file| file.write_all(format!("{:#}\n", serde_json::json!(summary)).as_bytes()))
        })
    }
}

fn npy<T: Element>(file: &mut File, values: &[T], sizes: [usize; 2]) -> io::Result<()> {
    let view = TensorDesc::new(T::DTYPE, &sizes).and_then(|desc| View::from_slice(&desc, values));
    view.and_then(|view| view.write_npy(file)).map_err(io::Error::other)
}

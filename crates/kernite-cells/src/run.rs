//! One run of a model from its settings to its files, as `kernite simulate` does it.

use std::path::Path;
use std::time::{Duration, Instant};

use kernite::{Device, Element, TensorDesc, View};
use serde::Serialize;

use crate::error::{Result, failure, require};
use crate::field::Field;
use crate::lif::Lif;
use crate::simulation::{Film, MOST_STEPS};
use crate::{Config, Simulation, report};

const CONFIG: &str = "config.toml";
const SPIKES: &str = "spikes.npy";
const PROBES: &str = "probes.npy";
const POSITIONS: &str = "positions.npy";
const REPORT: &str = "report.html";
const SUMMARY: &str = "summary.json";
const SUMMARY_VERSION: u32 = 1;

/// The most that a report's replay shows.
const FILMED_CELLS: usize = 4000;
const FILMED_STEPS: usize = 1000;

/// A model with a table in the [`Config`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// A [grown](Field::grow) field.
    Field,
    /// The [CUBA](Lif::cuba) network.
    Cuba,
}

impl Model {
    /// The length of a run unless the user gives one.
    pub fn usual_steps(self) -> usize {
        if self == Self::Field { 1_000 } else { 10_000 }
    }
}

impl std::str::FromStr for Model {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "field" => Ok(Self::Field),
            "cuba" => Ok(Self::Cuba),
            _ => Err(failure!(Settings, "unknown model {text:?}; expected field or cuba")),
        }
    }
}

/// What `summary.json` holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    version: u32,
    /// Which model ran.
    pub model: Model,
    /// The name of the device.
    pub device: String,
    /// What fixed the network.
    pub seed: u64,
    /// The steps that were run.
    pub steps: usize,
    /// The cells, receptors aside.
    pub cells: usize,
    /// The synapses, those from receptors included.
    pub synapses: usize,
    /// The spikes of all cells.
    pub spikes: usize,
    /// The cells that spiked at least once.
    pub cells_fired: usize,
    /// The spikes of the cell with the most.
    pub most_spikes: u32,
    /// Spikes for each cell and simulated second, where steps have a length.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_rate_hz: Option<f64>,
    /// The time to make the network and put it on the device.
    pub build_seconds: f64,
    /// The time of all steps, with compiling and with collecting spikes.
    pub run_seconds: f64,
    /// The part of that in which the device worked.
    pub device_seconds: f64,
}

/// A simulation of a set length that can write its results and a report.
pub struct Run {
    pub(crate) simulation: Simulation,
    pub(crate) config: Config,
    pub(crate) positions: Vec<[f32; 3]>,
    pub(crate) probe_names: Vec<String>,
    /// What is known before the first step.
    start: Summary,
    run_time: Duration,
}

impl Run {
    /// The files that [`save`](Self::save) writes, in that order. Only a field has positions.
    pub const FILES: &[&str] = &[CONFIG, SPIKES, PROBES, POSITIONS, REPORT, SUMMARY];

    /// Builds the network that `seed` names, for `steps` steps. One too large for memory is refused first.
    pub fn new(device: &Device, model: Model, config: &Config, steps: usize, seed: u64) -> Result<Self> {
        require!((1..=MOST_STEPS).contains(&steps), "steps is {steps}; expected 1 to {MOST_STEPS}");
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
                let lif = Lif::cuba(&config.cuba, seed)?;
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

    /// Runs up to `steps` of the steps that remain, and gives how many that was.
    pub fn advance(&mut self, steps: usize) -> Result<usize> {
        let (began, steps) = (Instant::now(), steps.min(self.start.steps - self.simulation.steps()));
        self.simulation.advance(steps)?;
        self.run_time += began.elapsed();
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

    /// Writes the [`FILES`](Self::FILES) into a folder that exists.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result {
        let write = |name: &str, bytes: &[u8]| {
            let path = folder.as_ref().join(name);
            std::fs::write(&path, bytes).map_err(|cause| failure!(Io, "cannot write {}: {cause}", path.display()))
        };
        let (simulation, summary) = (&self.simulation, self.summary());
        write(CONFIG, self.config.to_toml()?.as_bytes())?;
        let spikes = Vec::from_iter(simulation.spikes().as_flattened().iter().map(|&number| number as i32));
        write(SPIKES, &npy(&spikes, [summary.spikes, 2])?)?;
        write(PROBES, &npy(simulation.probes(), [summary.steps, self.probe_names.len()])?)?;
        if !self.positions.is_empty() {
            write(POSITIONS, &npy(self.positions.as_flattened(), [self.positions.len(), 3])?)?;
        }
        write(REPORT, report::page(self, &summary).as_bytes())?;
        write(SUMMARY, format!("{:#}\n", serde_json::json!(summary)).as_bytes())
    }
}

fn npy<T: Element>(values: &[T], sizes: [usize; 2]) -> kernite::Result<Vec<u8>> {
    View::from_slice(&TensorDesc::new(T::DTYPE, &sizes)?, values)?.to_npy()
}

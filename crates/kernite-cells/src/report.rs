//! A run as one HTML page that needs nothing else. Its size is bounded whatever the run's is.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::config::Config;
use crate::model::Model;
use crate::simulation::Simulation;
use crate::summary::Summary;

const RASTER_CELLS: usize = 4000;
const RASTER_SPIKES: usize = 200_000;
const SHOWN_PROBES: usize = 8;
const SHOWN_RECEPTORS: usize = 400;
/// Longer traces are cut into this many stretches, of which each keeps its least and its greatest value.
const TRACE_STRETCHES: usize = 2000;
/// The population rate is counted in at most this many bins, each of at least [`RATE_BIN_MS`].
const RATE_BINS: usize = 500;
const RATE_BIN_MS: f64 = 1.0;

/// What making the page may take: each copy of its data is a third larger as text, and may have doubled as it grew.
pub(crate) fn most_bytes(simulation: &Simulation) -> usize {
    const COPIES: usize = 12;
    let spikes = &simulation.spikes()[..simulation.spikes().len().min(2 * RASTER_SPIKES)];
    COPIES * (size_of_val(spikes) + simulation.film.frames.len())
}

pub(crate) fn page(
    simulation: &Simulation,
    summary: &Summary,
    config: &Config,
    positions: &[[f32; 3]],
    probe_names: &[String],
) -> String {
    let (cells, step_ms) = (summary.cells, (summary.model == Model::Cuba).then_some(config.cuba.dynamics.step_ms));
    // Every `stride`th cell has a row.
    let stride = summary.cells_fired.div_ceil(RASTER_CELLS).max(summary.spikes.div_ceil(RASTER_SPIKES)).max(1);
    let spikes = simulation.spikes().iter().filter(|[_, cell]| (*cell as usize).is_multiple_of(stride));
    let spikes = spikes.take(2 * RASTER_SPIKES).flat_map(|&[step, cell]| [step, cell / stride as u32]);

    let (probes, stretch) = (probe_names.len(), summary.steps.div_ceil(TRACE_STRETCHES).max(1));
    let traces = probe_names.iter().take(SHOWN_PROBES).enumerate().map(|(probe, name)| {
        let bounds = simulation.probes().chunks(probes * stretch).flat_map(|rows| {
            let values = || rows[probe..].iter().step_by(probes).copied();
            [values().fold(f32::NAN, f32::min), values().fold(f32::NAN, f32::max)]
        });
        json!({"name": name, "bounds": words(bounds.map(f32::to_bits))})
    });

    let film = &simulation.film;
    let replay = (summary.model == Model::Field).then(|| {
        let receptors = &positions[cells..];
        let receptors = receptors.iter().step_by(receptors.len().div_ceil(SHOWN_RECEPTORS).max(1));
        let positions = positions[..film.cells].iter().chain(receptors).flatten().map(|at| at.to_bits());
        let probes = Vec::from_iter(config.field.probes.iter().take(SHOWN_PROBES));
        let frames = STANDARD.encode(&film.frames);
        json!({"cells": film.cells, "interval": film.interval, "positions": words(positions), "frames": frames, "probes": probes})
    });

    let data = json!({
        "summary": summary,
        "stepMs": step_ms,
        "rate": step_ms.map(|step_ms| population_rate(simulation.spikes(), summary, step_ms)),
        "raster": {"stride": stride, "spikes": words(spikes)},
        "stretch": stretch,
        "traces": Vec::from_iter(traces),
        "replay": replay,
    });
    // No text in the data may end its script element.
    let data = data.to_string().replace('<', "\\u003c");
    include_str!("report.html").replace("/*SCRIPT*/", include_str!("report.js")).replace("/*DATA*/", &data)
}

/// The spikes for each cell and second, in bins of so many steps.
fn population_rate(spikes: &[[u32; 2]], &Summary { steps, cells, .. }: &Summary, step_ms: f64) -> Value {
    let bin = steps.div_ceil(RATE_BINS).max((RATE_BIN_MS / step_ms).round() as usize).max(1);
    let before = |end: usize| spikes.partition_point(|&[step, _]| (step as usize) < end);
    let hz = (0..steps).step_by(bin).map(|start| {
        let end = steps.min(start + bin);
        ((before(end) - before(start)) as f64 / (cells as f64 * (end - start) as f64 * step_ms / 1e3)) as f32
    });
    json!({"bin": bin, "hz": Vec::from_iter(hz)})
}

fn words(words: impl Iterator<Item = u32>) -> String {
    STANDARD.encode(Vec::from_iter(words.flat_map(u32::to_le_bytes)))
}

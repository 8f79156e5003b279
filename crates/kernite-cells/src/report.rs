//! A run as one HTML page that needs nothing else. Its size is bounded whatever the run's is.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::{Model, Run, Summary};

const RASTER_CELLS: usize = 4000;
const RASTER_SPIKES: usize = 200_000;
const SHOWN_PROBES: usize = 8;
const SHOWN_RECEPTORS: usize = 400;
/// Longer traces are cut into this many stretches, of which each keeps its least and its greatest value.
const TRACE_STRETCHES: usize = 2000;

pub(crate) fn page(run: &Run, summary: &Summary) -> String {
    let (simulation, cells) = (&run.simulation, summary.cells);
    // Every `stride`th cell has a row.
    let stride = summary.cells_fired.div_ceil(RASTER_CELLS).max(summary.spikes.div_ceil(RASTER_SPIKES)).max(1);
    let spikes = simulation.spikes().iter().filter(|[_, cell]| (*cell as usize).is_multiple_of(stride));
    let spikes = spikes.take(2 * RASTER_SPIKES).flat_map(|&[step, cell]| [step, cell / stride as u32]);

    let (probes, stretch) = (run.probe_names.len(), summary.steps.div_ceil(TRACE_STRETCHES).max(1));
    let traces = run.probe_names.iter().take(SHOWN_PROBES).enumerate().map(|(probe, name)| {
        let bounds = simulation.probes().chunks(probes * stretch).flat_map(|rows| {
            let values = || rows[probe..].iter().step_by(probes).copied();
            [values().fold(f32::NAN, f32::min), values().fold(f32::NAN, f32::max)]
        });
        json!({"name": name, "bounds": words(bounds.map(f32::to_bits))})
    });

    let film = &simulation.film;
    let replay = (summary.model == Model::Field).then(|| {
        let receptors = &run.positions[cells..];
        let receptors = receptors.iter().step_by(receptors.len().div_ceil(SHOWN_RECEPTORS).max(1));
        let positions = run.positions[..film.cells].iter().chain(receptors).flatten().map(|at| at.to_bits());
        let probes = Vec::from_iter(run.config.field.probes.iter().take(SHOWN_PROBES));
        let frames = STANDARD.encode(&film.frames);
        json!({"cells": film.cells, "interval": film.interval, "positions": words(positions), "frames": frames, "probes": probes})
    });

    let data = json!({
        "summary": summary,
        "stepMs": (summary.model == Model::Cuba).then_some(run.config.cuba.dynamics.step_ms),
        "raster": {"stride": stride, "spikes": words(spikes)},
        "stretch": stretch,
        "traces": Vec::from_iter(traces),
        "replay": replay,
    });
    // No text in the data may end its script element.
    let data = data.to_string().replace('<', "\\u003c");
    include_str!("report.html").replace("/*SCRIPT*/", include_str!("report.js")).replace("/*DATA*/", &data)
}

fn words(words: impl Iterator<Item = u32>) -> String {
    STANDARD.encode(Vec::from_iter(words.flat_map(u32::to_le_bytes)))
}

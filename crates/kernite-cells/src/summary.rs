//! The figures of a run.

use serde::Serialize;

use crate::model::Model;

/// What `summary.json` holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    pub(crate) version: u32,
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

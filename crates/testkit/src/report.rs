//! What the cases of a property have come to.

use std::collections::BTreeMap;

use kernite::Device;

/// What a run is counted under when every engine declined it, as all do where an operand is empty.
pub(crate) const NO_ENGINE: &str = "no engine";

#[derive(Default)]
pub(crate) struct Report {
    pub failures: Vec<String>,
    /// By device and engine.
    pub runs: BTreeMap<(String, String), usize>,
}

impl Report {
    pub fn has_run(&self, device: &Device) -> bool {
        self.runs.keys().any(|(name, engine)| name == device.name() && engine != NO_ENGINE)
    }
}

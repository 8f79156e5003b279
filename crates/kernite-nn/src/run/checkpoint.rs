//! A checkpoint as one safetensors file, so that replacing it is atomic.

use safetensors::SafeTensors;
use serde::{Deserialize, Serialize};

use super::{Metrics, from_json, to_json};
use crate::error::{Result, ensure, error};
use crate::train::Position;
use crate::weights::encode;
use crate::{State, Weights};

const VERSION: u64 = 1;
const NOTE_KEY: &str = "kernite";
/// Those of the weights, and of each row of the optimisers' state.
const PREFIXES: [&str; 4] = ["model.", "optimizer.0.", "optimizer.1.", "optimizer.2."];

pub(super) struct Checkpoint {
    pub state: State,
    pub history: Vec<Metrics>,
    /// The epoch, from 1, whose weights are kept as the best. The first release kept none.
    pub best: Option<usize>,
    /// Of the data.
    pub fingerprint: String,
}

#[derive(Serialize, Deserialize)]
struct Note {
    version: u64,
    position: Position,
    history: Vec<Metrics>,
    best: Option<usize>,
    data: String,
}

impl Checkpoint {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let State { weights, moments, position } = &self.state;
        let note = Note {
            version: VERSION,
            position: *position,
            history: self.history.clone(),
            best: self.best,
            data: self.fingerprint.clone(),
        };
        let parts = PREFIXES.into_iter().zip([weights].into_iter().chain(moments));
        let arrays =
            parts.flat_map(|(prefix, part)| part.iter().map(move |(name, array)| (format!("{prefix}{name}"), array)));
        encode(arrays.collect(), (NOTE_KEY, &to_json(&note)?))
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut arrays = Weights::from_bytes(bytes)?.0;
        let note = SafeTensors::read_metadata(bytes)
            .ok()
            .and_then(|(_, header)| header.metadata().as_ref()?.get(NOTE_KEY).cloned());
        let Note { position, history, best, data, .. } =
            from_json(note.ok_or_else(|| error!(Settings, "it is not a checkpoint"))?.as_bytes(), VERSION)?;
        let (epoch, finished) = (position.epoch, history.len());
        ensure!(Settings: epoch == finished, "the file is damaged: it is after {epoch} epochs, but has the metrics of {finished}");
        ensure!(Settings: best.is_none_or(|best| (1..=finished).contains(&best)), "the file is damaged: its best epoch is not among its {finished}");
        let [weights, moments @ ..] = PREFIXES.map(|prefix| {
            let part = arrays.extract_if(.., |name, _| name.starts_with(prefix));
            Weights(part.map(|(name, array)| (name[prefix.len()..].into(), array)).collect())
        });
        Ok(Self { state: State { weights, moments, position }, history, best, fingerprint: data })
    }
}

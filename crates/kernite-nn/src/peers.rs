//! Data-parallel training.

use std::fmt;

use crate::{Result, room};

/// The processes that train one model together, each on its share of every batch.
///
/// All make the same calls in the same order, with the same model, weights, examples and settings.
pub trait Peers: fmt::Debug + Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many there are.
    fn count(&self) -> usize;

    /// Replaces each value with its sum over all processes, with the same bits on each.
    fn sum(&self, values: &mut [f32]) -> Result<()>;

    /// Replaces the bytes with those of rank 0.
    fn broadcast(&self, bytes: &mut [u8]) -> Result<()>;
}

/// What `read` gives on rank 0, which alone calls it.
pub(crate) fn share(peers: Option<&dyn Peers>, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(peers) = peers else { return read() };
    let mut bytes = if peers.rank() == 0 { read()? } else { Vec::new() };
    let mut len = (bytes.len() as u64).to_le_bytes();
    peers.broadcast(&mut len)?;
    let len = u64::from_le_bytes(len) as usize;
    room::require(len - bytes.len(), "a file from rank 0")?;
    bytes.resize(len, 0);
    peers.broadcast(&mut bytes)?;
    Ok(bytes)
}

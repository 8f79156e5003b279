//! Preparing batches in parallel, a bounded number ahead of the device.

use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};

use rayon::prelude::*;

use crate::error::{Result, error};
use crate::room;

/// Finished batches that may wait for the device, beside the one being made.
const AHEAD: usize = 2;

/// Not rayon's global pool, where a slow decode would hold up the caller's own work.
static WORKERS: LazyLock<Option<rayon::ThreadPool>> = LazyLock::new(|| rayon::ThreadPoolBuilder::new().build().ok());

pub(super) fn workers() -> usize {
    WORKERS.as_ref().map_or(1, rayon::ThreadPool::current_num_threads)
}

pub(crate) fn in_parallel<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> U + Sync) -> Vec<U> {
    match &*WORKERS {
        Some(workers) => workers.install(|| items.par_iter().map(&work).collect()),
        None => items.iter().map(work).collect(),
    }
}

/// Its thread ends when it is dropped.
pub(crate) struct Loader<T>(Receiver<Result<Vec<T>>>);

impl<T: Clone + Send + 'static> Loader<T> {
    /// Makes each batch by joining what `load` gives for its indices.
    pub fn start(
        batches: Vec<Vec<usize>>,
        example_len: usize,
        load: impl Fn(usize) -> Result<Vec<T>> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::require_room(batches.iter().map(Vec::len).max().unwrap_or(0) * example_len)?;
        let (sender, receiver) = mpsc::sync_channel(AHEAD);
        let thread = std::thread::Builder::new().spawn(move || {
            batches.iter().try_for_each(|batch| {
                let examples: Result<Vec<_>> = in_parallel(batch, |&index| load(index)).into_iter().collect();
                sender.send(examples.map(|examples| examples.concat())).map_err(drop)
            })
        });
        thread.map_err(|cause| error!(Device, "the host has no room for a thread to decode pictures: {cause}"))?;
        Ok(Self(receiver))
    }

    /// For the batches that wait, the one in use, and the one being made and joined.
    pub fn require_room(batch_len: usize) -> Result<()> {
        // The workers' stacks come first.
        LazyLock::force(&WORKERS);
        room::require((AHEAD + 3) * batch_len * size_of::<T>(), "the batches that are prepared ahead")
    }

    pub fn next(&self) -> Result<Vec<T>> {
        self.0.recv().map_err(|_| error!(Data, "the thread that decodes pictures has stopped"))?
    }
}

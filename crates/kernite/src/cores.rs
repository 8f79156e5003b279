//! Long, independent jobs such as compilations, on threads that last no longer than they do.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// What `work` gives for each of `jobs`, in order.
pub(crate) fn map_on_all_cores<T: Sync, R: Send + Sync>(jobs: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    if jobs.len() < 2 {
        return jobs.iter().map(work).collect();
    }
    let (next, results) = (AtomicUsize::new(0), Vec::from_iter(jobs.iter().map(|_| OnceLock::new())));
    let take_jobs = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers.take_while(|&number| number < jobs.len()).for_each(|it| drop(results[it].set(work(&jobs[it]))));
    };
    thread::scope(|scope| {
        let helpers = 1..thread::available_parallelism().map_or(1, usize::from).min(jobs.len());
        // Without a helper this thread does it all.
        helpers.for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, take_jobs)));
        take_jobs();
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

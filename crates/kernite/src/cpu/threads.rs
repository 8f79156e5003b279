//! The process's one pool of threads.
//!
//! A training step is dozens of calls that each take less than it takes to wake a thread, so workers spin for a while
//! before they sleep, the caller works too, and it never waits for a worker that has not begun.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

const SPIN_TIME: Duration = Duration::from_micros(500);
const MAX_THREADS: usize = 1024;

/// How many threads share work, the caller included: `RAYON_NUM_THREADS`, or else one for each processor.
pub(crate) fn count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.trim().parse().ok());
        asked.or_else(|| thread::available_parallelism().ok()).map_or(1, |count| count.get().min(MAX_THREADS))
    });
    *COUNT
}

/// Calls `body(task, worker)` once for each task, and allocates nothing.
///
/// `worker` is below both `tasks` and [`count`], and no two running calls share one, so it can pick scratch memory.
/// Which worker gets a task varies, so results must not depend on it. Each starts on a run of consecutive tasks of its
/// own, and then helps the others. While the pool serves another call, the caller does every task itself.
pub(super) fn parallel_for(tasks: usize, body: impl Fn(usize, usize) + Sync) {
    run(tasks, &body);
}

/// Part `index` of `0..len` cut into `parts` that differ by at most 1.
pub(super) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

type Body<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Job<'a> {
    body: Body<'a>,
    tasks: usize,
    workers: usize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// On a cache line of its own, with its prefetched neighbour.
#[repr(align(128))]
struct Counter(AtomicUsize);

struct Pool {
    busy: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// The number of jobs so far, which idle workers watch.
    posted: Counter,
    /// The workers that may be holding `job`.
    active: Counter,
    /// The next task of each worker's run.
    next: Vec<Counter>,
    helpers: Vec<Thread>,
}

static POOL: LazyLock<Pool> = LazyLock::new(|| {
    let counter = || Counter(AtomicUsize::new(0));
    // The share of a thread that cannot be started falls to the others.
    let spawn = |worker| thread::Builder::new().name(format!("kernite-{worker}")).spawn(move || POOL.serve(worker));
    Pool {
        busy: AtomicBool::new(false),
        job: AtomicPtr::default(),
        posted: counter(),
        active: counter(),
        next: (0..count()).map(|_| counter()).collect(),
        helpers: (1..count()).map_while(|worker| Some(spawn(worker).ok()?.thread().clone())).collect(),
    }
});

fn run(tasks: usize, body: Body<'_>) {
    let workers = tasks.min(count());
    if workers <= 1 || POOL.busy.swap(true, Acquire) {
        return (0..tasks).for_each(|task| body(task, 0));
    }
    let (pool, job) = (&*POOL, Job { body, tasks, workers, panic: Mutex::new(None) });
    for (worker, next) in pool.next[..workers].iter().enumerate() {
        next.0.store(share(tasks, workers, worker).start, Relaxed);
    }
    pool.job.store((&raw const job).cast_mut().cast(), SeqCst);
    pool.posted.0.fetch_add(1, Release);
    pool.helpers.iter().take(workers - 1).for_each(Thread::unpark);
    pool.work(&job, 0);
    pool.job.store(std::ptr::null_mut(), SeqCst);
    while !spin_until(|| pool.active.0.load(SeqCst) == 0) {}
    pool.busy.store(false, Release);
    if let Some(panic) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(panic);
    }
}

/// Whether `ready` came true within a few microseconds. If not, other threads have had their turn.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..256 {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

impl Pool {
    fn serve(&self, worker: usize) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        loop {
            if !spin_until(|| self.posted.0.load(Relaxed) != seen) {
                if idle_since.elapsed() > SPIN_TIME {
                    thread::park();
                    idle_since = Instant::now();
                }
                continue;
            }
            seen = self.posted.0.load(Acquire);
            self.active.0.fetch_add(1, SeqCst);
            // SAFETY: a job's owner takes it down and then waits until no worker is active.
            let job = unsafe { self.job.load(SeqCst).as_ref() };
            if let Some(job) = job.filter(|job| worker < job.workers) {
                self.work(job, worker);
            }
            self.active.0.fetch_sub(1, SeqCst);
            idle_since = Instant::now();
        }
    }

    fn work(&self, job: &Job<'_>, worker: usize) {
        let drain = || {
            for owner in (worker..job.workers).chain(0..worker) {
                let (next, end) = (&self.next[owner].0, share(job.tasks, job.workers, owner).end);
                while let Ok(task) = next.fetch_update(Relaxed, Relaxed, |task| (task < end).then_some(task + 1)) {
                    (job.body)(task, worker);
                }
            }
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(drain)) {
            *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_callers_each_get_every_task_once_on_workers_of_their_own() {
        let caller = || {
            for tasks in 0..200 {
                let done: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let scratch: Vec<_> = (0..count().min(tasks)).map(|_| Mutex::new(())).collect();
                parallel_for(tasks, |task, worker| {
                    let _own = scratch[worker].try_lock().unwrap();
                    parallel_for(3, |_, _| _ = done[task].fetch_add(1, Relaxed));
                });
                assert!(done.iter().all(|times| times.load(Relaxed) == 3));
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
        assert!(catch_unwind(|| parallel_for(64, |task, _| assert_ne!(task, 63))).is_err());
        let sum = AtomicUsize::new(0);
        parallel_for(64, |task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 63 * 32);
    }
}

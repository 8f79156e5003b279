//! The process's one pool of threads.
//!
//! A training step is dozens of calls that each take less than it takes to wake a thread, so helpers spin for a while
//! before they sleep, the caller works too, and it never waits for a helper that has not begun.
//!
//! Callers that come at once divide the helpers evenly. For each caller after the first, one helper rests, so that
//! no more threads work than there are processors.

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::float_mode::FloatMode;

const SPIN_TIME: Duration = Duration::from_micros(500);
/// A resting helper looks again after this long. Waking it after each short job would only disturb the callers.
const REST_TIME: Duration = Duration::from_micros(500);
const MAX_THREADS: usize = 1024;
/// Callers beyond this many work alone.
const MAX_JOBS: usize = u64::BITS as usize;

/// How many threads share work, the caller included: those of [`with_threads`], or `RAYON_NUM_THREADS`, or else one for
/// each processor.
pub(crate) fn count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.trim().parse().ok());
        asked.or_else(|| thread::available_parallelism().ok()).map_or(1, |count| count.get().min(MAX_THREADS))
    });
    LENT.get().map_or_else(|| *COUNT, |lent| lent.count)
}

/// Runs a body on each thread of someone else's pool, giving it the thread's number.
type Broadcast = fn(&(dyn Fn(usize) + Sync));

#[derive(Clone, Copy)]
struct Lent {
    count: usize,
    broadcast: Broadcast,
}

thread_local!(static LENT: Cell<Option<Lent>> = const { Cell::new(None) });

/// Has the CPU plan for `count` threads during `work`, and run on those of another pool, such as OpenMP's.
///
/// A program that alternates between two pools has each one's idle threads spinning on the processors that the other
/// needs. This leaves it with one. Only the calling thread is affected.
///
/// # Safety
/// - `broadcast` calls its argument on one or more threads, with numbers from 0 up that all differ, and returns when
///   those calls have.
/// - Scratch memory is sized by the number of threads. So a CPU plan that runs within `work` was made within a call
///   with the same `count`, and a plan that is made within `work` runs nowhere else.
pub unsafe fn with_threads<T>(count: usize, broadcast: fn(&(dyn Fn(usize) + Sync)), work: impl FnOnce() -> T) -> T {
    Lent { count: count.clamp(1, MAX_THREADS), broadcast }.during(work)
}

impl Lent {
    fn during<T>(self, work: impl FnOnce() -> T) -> T {
        let before = LENT.replace(Some(self));
        let outcome = catch_unwind(AssertUnwindSafe(work));
        LENT.set(before);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn run(self, tasks: usize, workers: usize, body: Body<'_>) {
        let job = Job { body, tasks, workers, mode: FloatMode::current(), panic: Mutex::new(None) };
        let seat = |worker| Padded(Seat { next: share(tasks, workers, worker).start.into(), ..Seat::default() });
        let seating = Seating { active: Padded::default(), seats: (0..workers).map(seat).collect() };
        (self.broadcast)(&|worker| {
            if worker < workers {
                let own_mode = FloatMode::current();
                job.mode.adopt();
                self.during(|| seating.work(&job, worker, || true));
                own_mode.adopt();
            }
        });
        job.finish();
    }
}

/// Calls `body(task, worker)` once for each task, and allocates nothing.
///
/// `worker` is below both `tasks` and [`count`], and no two running calls share one, so it can pick scratch memory.
/// Which worker gets a task varies, so results must not depend on it. Each starts on a run of consecutive tasks of its
/// own, and then helps the others. Every task runs in the caller's floating-point mode. A call from within a task
/// stays on that task's thread.
pub(super) fn parallel_for(tasks: usize, body: impl Fn(usize, usize) + Sync) {
    run(tasks, &body);
}

fn run(tasks: usize, body: Body<'_>) {
    static POOL: LazyLock<&Pool> = LazyLock::new(|| Pool::start(count()));
    let workers = tasks.min(count());
    let is_shared = workers > 1 && !IS_WORKING.get();
    match LENT.get() {
        Some(lent) if is_shared => lent.run(tasks, workers, body),
        None if is_shared && POOL.run(tasks, workers, body) => {}
        _ => (0..tasks).for_each(|task| body(task, 0)),
    }
}

/// Part `index` of `0..len` cut into `parts` that differ by at most 1.
pub(super) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

type Body<'a> = &'a (dyn Fn(usize, usize) + Sync);

thread_local!(static IS_WORKING: Cell<bool> = const { Cell::new(false) });

struct Job<'a> {
    body: Body<'a>,
    tasks: usize,
    workers: usize,
    mode: FloatMode,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// Passes a task's panic on to the caller.
    fn finish(self) {
        if let Some(panic) = self.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
    }
}

/// On a cache line of its own, with its prefetched neighbour.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// One worker's place in a job.
#[derive(Default)]
struct Seat {
    /// The next task of its run.
    next: AtomicUsize,
    is_taken: AtomicBool,
}

/// Where the threads of one job sit.
struct Seating {
    /// The helpers that may be holding the job.
    active: Padded<AtomicUsize>,
    /// The caller has the first.
    seats: Vec<Padded<Seat>>,
}

/// `taken` shares a cache line with the first jobs, so a lone caller hands over one line.
#[repr(C, align(128))]
struct Board {
    /// A bit for each seating in use.
    taken: AtomicU64,
    /// By seating.
    jobs: [AtomicPtr<Job<'static>>; MAX_JOBS],
}

struct Pool {
    board: Board,
    /// Counts the times that helpers should look at the board again. Idle ones watch it.
    changes: Padded<AtomicUsize>,
    seatings: Vec<Seating>,
    threads: usize,
    helpers: OnceLock<Vec<Thread>>,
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

/// The positions of the bits that are set.
fn ones(bits: u64) -> impl Iterator<Item = usize> + Clone {
    let rests = std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

impl Pool {
    fn start(threads: usize) -> &'static Self {
        let seating =
            |_| Seating { active: Padded::default(), seats: (0..threads).map(|_| Padded::default()).collect() };
        let pool: &Self = Box::leak(Box::new(Self {
            board: Board { taken: AtomicU64::new(0), jobs: [const { AtomicPtr::new(std::ptr::null_mut()) }; MAX_JOBS] },
            changes: Padded::default(),
            seatings: (0..threads.min(MAX_JOBS)).map(seating).collect(),
            threads,
            helpers: OnceLock::new(),
        }));
        // The share of a thread that cannot be started falls to the others.
        let spawn = |helper| thread::Builder::new().name(format!("kernite-{helper}")).spawn(move || pool.serve(helper));
        pool.helpers
            .get_or_init(|| (1..threads).map_while(|helper| Some(spawn(helper).ok()?.thread().clone())).collect());
        pool
    }

    /// Does every task, unless all seatings are taken.
    fn run(&self, tasks: usize, workers: usize, body: Body<'_>) -> bool {
        let first_free = |taken: u64| taken.trailing_ones() as usize;
        let take = |taken| (first_free(taken) < self.seatings.len()).then(|| taken | 1 << first_free(taken));
        let Ok(others) = self.board.taken.fetch_update(Acquire, Relaxed, take) else { return false };
        let index = first_free(others);
        let (seating, posted) = (&self.seatings[index], &self.board.jobs[index]);
        let job = Job { body, tasks, workers, mode: FloatMode::current(), panic: Mutex::new(None) };
        for (worker, seat) in seating.seats[..workers].iter().enumerate() {
            seat.0.next.store(share(tasks, workers, worker).start, Relaxed);
            seat.0.is_taken.store(false, Relaxed);
        }
        posted.store((&raw const job).cast_mut().cast(), SeqCst);
        self.changes.0.fetch_add(1, Release);
        let wanted = if others == 0 { workers - 1 } else { self.threads };
        self.helpers.get().into_iter().flatten().take(wanted).for_each(Thread::unpark);

        seating.work(&job, 0, || true);
        posted.store(std::ptr::null_mut(), SeqCst);
        while !spin_until(|| seating.active.0.load(SeqCst) == 0) {}
        if self.board.taken.fetch_and(!(1 << index), Release) != 1 << index {
            self.changes.0.fetch_add(1, Release);
        }
        job.finish();
        true
    }

    /// The life of a helper. They count from 1.
    fn serve(&self, helper: usize) {
        let (mut seen, mut idle_since) = (0, Instant::now());
        loop {
            if !spin_until(|| self.changes.0.load(Relaxed) != seen) {
                if idle_since.elapsed() > SPIN_TIME {
                    thread::park();
                    idle_since = Instant::now();
                }
                continue;
            }
            let changes = self.changes.0.load(Acquire);
            let taken = self.board.taken.load(Relaxed);
            let callers = taken.count_ones() as usize;
            if helper + callers > self.threads {
                thread::sleep(REST_TIME);
                continue;
            }
            seen = changes;
            // Its own job comes first, and it goes on to the others only when that has no task left.
            let is_current = || self.changes.0.load(Relaxed) == seen;
            for index in ones(taken).cycle().skip((helper - 1) % callers.max(1)).take(callers) {
                self.help(index, helper, callers == 1, is_current);
                if !is_current() {
                    break;
                }
            }
            idle_since = Instant::now();
        }
    }

    fn help(&self, index: usize, helper: usize, is_only_job: bool, stays: impl Fn() -> bool) {
        let seating = &self.seatings[index];
        seating.active.0.fetch_add(1, SeqCst);
        // SAFETY: a job's owner takes it down and then waits until no helper is active at its seating.
        let job = unsafe { self.board.jobs[index].load(SeqCst).as_ref() };
        if let Some(job) = job.filter(|job| helper < job.workers || !is_only_job) {
            // A helper that keeps its seat from job to job finds its part of the data still in its cache.
            let mut seats = (helper..job.workers).chain(1..helper.min(job.workers));
            if let Some(worker) = seats.find(|&worker| !seating.seats[worker].0.is_taken.swap(true, Acquire)) {
                job.mode.adopt();
                seating.work(job, worker, &stays);
                // At the end of a job nobody wants the seat, and the caller would wait for this store.
                if !stays() {
                    seating.seats[worker].0.is_taken.store(false, Release);
                }
            }
        }
        seating.active.0.fetch_sub(1, SeqCst);
    }
}

impl Seating {
    /// Does tasks until none is left, or until `stays` is false after one.
    fn work(&self, job: &Job<'_>, worker: usize, stays: impl Fn() -> bool) {
        let drain = || {
            for owner in (worker..job.workers).chain(0..worker) {
                let (next, end) = (&self.seats[owner].0.next, share(job.tasks, job.workers, owner).end);
                while let Ok(task) = next.fetch_update(Relaxed, Relaxed, |task| (task < end).then_some(task + 1)) {
                    (job.body)(task, worker);
                    if !stays() {
                        return;
                    }
                }
            }
        };
        IS_WORKING.set(true);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(drain)) {
            *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
        }
        IS_WORKING.set(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for `ready`, and fails rather than hang.
    fn wait_for(ready: impl Fn() -> bool) {
        let start = Instant::now();
        while !ready() {
            assert!(start.elapsed() < Duration::from_secs(60), "the other threads never came");
            thread::sleep(Duration::from_micros(100));
        }
    }

    #[test]
    fn concurrent_callers_each_get_every_task_once_on_workers_of_their_own() {
        let pool = Pool::start(6);
        let caller = || {
            for tasks in 2..200 {
                let done: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let scratch: Vec<_> = (0..tasks.min(6)).map(|_| Mutex::new(())).collect();
                assert!(pool.run(tasks, scratch.len(), &|task, worker| {
                    let _own = scratch[worker].try_lock().unwrap();
                    parallel_for(3, |_, _| _ = done[task].fetch_add(1, Relaxed));
                    thread::yield_now();
                }));
                assert!(done.iter().all(|times| times.load(Relaxed) == 3));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(caller)));
    }

    #[test]
    fn a_second_caller_gets_half_of_a_busy_pool() {
        let (pool, is_done) = (Pool::start(6), AtomicBool::new(false));
        let (first, second) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let endless = |_, _| {
            if !is_done.load(Relaxed) {
                first.fetch_add(1, Relaxed);
                thread::sleep(Duration::from_millis(20));
                first.fetch_sub(1, Relaxed);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| pool.run(20_000, 6, &endless));
            wait_for(|| first.load(Relaxed) == 6);
            pool.run(6, 6, &|_, _| {
                second.fetch_add(1, Relaxed);
                wait_for(|| is_done.load(Relaxed) || [&first, &second].map(|count| count.load(Relaxed)) == [3, 3]);
                is_done.store(true, Relaxed);
            });
        });
    }

    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn helpers_follow_the_callers_floating_point_mode() {
        let (pool, standard) = (Pool::start(3), FloatMode::current());
        for mode in [standard, FloatMode::FLUSH_TO_ZERO, standard] {
            mode.adopt();
            let arrived = AtomicUsize::new(0);
            pool.run(3, 3, &|_, _| {
                arrived.fetch_add(1, Relaxed);
                wait_for(|| arrived.load(Relaxed) == 3);
                let half = std::hint::black_box(1e-39f32) * 0.5;
                assert_eq!(half.to_bits() == 0, mode != standard);
            });
        }
    }

    #[test]
    fn lent_threads_do_every_task_once_however_many_come() {
        let three: Broadcast = |body| thread::scope(|scope| (0..3).for_each(|n| _ = scope.spawn(move || body(n))));
        let (caller, usual) = (thread::current().id(), count());
        for lent in [2, 3, 7] {
            let done = [const { AtomicUsize::new(0) }; 50];
            let task = |task: usize, worker| {
                assert!(worker < lent && count() == lent && thread::current().id() != caller);
                done[task].fetch_add(1, Relaxed);
            };
            // SAFETY: the threads are numbered and joined, and no plan is involved.
            unsafe { with_threads(lent, three, || parallel_for(done.len(), task)) };
            assert!(done.iter().all(|times| times.load(Relaxed) == 1) && count() == usual);
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_working() {
        assert!(catch_unwind(|| parallel_for(64, |task, _| assert_ne!(task, 63))).is_err());
        let sum = AtomicUsize::new(0);
        parallel_for(64, |task, _| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 63 * 32);
    }
}

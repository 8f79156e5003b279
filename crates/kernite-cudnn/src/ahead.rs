//! Compiling kernels on other cores before the client asks for them.
//!
//! A job only fills the device's table of kernels. So a wrong guess costs time on a spare core, and changes no result.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Condvar, LazyLock, Mutex};
use std::{process, thread};

use kernite::{Device, DeviceKind};

use crate::status::{Result, lock};

/// A program that never trains leaves its gradients waiting for good.
const MOST_WAITING: usize = 1024;

/// Gradients keep about three busy.
const MANY_CORES: usize = 5;

/// A compiler recurses as deep as a main thread would let it.
const STACK_BYTES: usize = 8 << 20;

type Job = Box<dyn FnOnce() -> Result + Send>;

struct Queue {
    /// For a backward pass that may never come.
    gradients: VecDeque<Job>,
    /// The last is taken first, which is the order of a backward pass.
    due: Vec<Job>,
    /// Layers that may come next. They wait for all that is due.
    guesses: Vec<Job>,
    workers: usize,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { gradients: VecDeque::new(), due: Vec::new(), guesses: Vec::new(), workers: 0 });
static WORKER_ENDED: Condvar = Condvar::new();
static SPARE_CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(0, |it| it.get() - 1));

/// The process that has the workers. One that is forked from it has none to wait for.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn is_worthwhile(device: &Device) -> bool {
    cfg!(unix) && device.kind() == DeviceKind::Cuda && *SPARE_CORES > 0
}

/// Runs `job` as soon as a core is free. Its failure is left for the client's own call to meet.
pub fn now(device: &Device, job: impl FnOnce() -> Result + Send + 'static) {
    if is_worthwhile(device) {
        let mut queue = lock(&QUEUE);
        queue.due.push(Box::new(job));
        queue.hire();
    }
}

/// As [`now`], for jobs that are more often wasted than not, and so must take no core from the others.
/// They replace the earlier guesses, which would otherwise still be compiling during the client's next steps.
pub fn guess<J: FnOnce() -> Result + Send + 'static>(device: &Device, jobs: impl Iterator<Item = J>) {
    if is_worthwhile(device) && *SPARE_CORES >= MANY_CORES {
        let mut queue = lock(&QUEUE);
        queue.guesses = jobs.map(|job| Box::new(job) as Job).collect();
        queue.hire();
    }
}

pub fn stop_guessing() {
    lock(&QUEUE).guesses.clear();
}

/// As [`now`], but only after the next [`sign_of_training`].
pub fn if_training(device: &Device, job: impl FnOnce() -> Result + Send + 'static) {
    if is_worthwhile(device) {
        let mut queue = lock(&QUEUE);
        if queue.gradients.len() == MOST_WAITING {
            queue.gradients.pop_front();
        }
        queue.gradients.push_back(Box::new(job));
    }
}

pub fn sign_of_training() {
    let queue = &mut *lock(&QUEUE);
    if !queue.gradients.is_empty() {
        queue.due.extend(queue.gradients.drain(..));
        queue.hire();
    }
}

impl Queue {
    fn hire(&mut self) {
        if self.workers == 0 {
            OWNER.store(process::id(), Ordering::Relaxed);
            // Handlers run last to first, so a new one comes before the destructors that NVRTC has added meanwhile.
            #[cfg(unix)]
            // SAFETY: the handler belongs to this library, so the C library also calls it before any unloading.
            unsafe {
                libc::atexit(dismiss);
            }
        }
        for _ in 0..(self.due.len() + self.guesses.len()).min(*SPARE_CORES - self.workers) {
            let worker = thread::Builder::new().name("kernite-ahead".into()).stack_size(STACK_BYTES);
            self.workers += usize::from(worker.spawn(work).is_ok());
        }
    }
}

fn work() {
    let mut queue = lock(&QUEUE);
    while let Some(job) = queue.due.pop().or_else(|| queue.guesses.pop()) {
        drop(queue);
        _ = catch_unwind(AssertUnwindSafe(job));
        queue = lock(&QUEUE);
    }
    queue.workers -= 1;
    WORKER_ENDED.notify_all();
}

/// Waits for the jobs that have started, since NVRTC cannot be taken apart while it compiles.
#[cfg(unix)]
extern "C" fn dismiss() {
    if OWNER.load(Ordering::Relaxed) == process::id() {
        let mut queue = lock(&QUEUE);
        queue.due.clear();
        queue.guesses.clear();
        drop(WORKER_ENDED.wait_while(queue, |queue| queue.workers > 0));
    }
}

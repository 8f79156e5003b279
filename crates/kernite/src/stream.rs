//! In-order queues, their scratch memory, and recordings of them.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::thread::{self, ThreadId};

use crate::backend::{Address, Backend, Call, Driver, Graph, Kernel, Queue};
use crate::error::{Result, ensure};
use crate::memory::{Allocation, Owner};
use crate::{Device, DeviceKind};

/// A replay touches tensors without borrowing them, so on the CPU it excludes every other access.
static HOST_ACCESS: RwLock<()> = RwLock::new(());

/// An in-order queue of work on one device, with scratch memory of its own.
///
/// On a GPU a run returns once it is queued. Streams do not wait for each other: call
/// [`synchronize`](Self::synchronize) before another stream uses this one's results. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<Shared>);

struct Shared {
    backend: Arc<dyn Backend>,
    queue: Queue,
    is_foreign: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    scratch: Option<Arc<Allocation>>,
    /// Outgrown scratch that a graph captured by the owner of a foreign stream may still use.
    retired: Vec<Arc<Allocation>>,
    /// Only the thread that records is recorded, so others may share the stream meanwhile.
    tapes: Vec<(ThreadId, Tape)>,
}

#[derive(Default)]
struct Tape {
    steps: Vec<Step>,
    kept: Vec<Arc<Allocation>>,
}

/// Which of a kernel's two halves to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phases {
    Pack,
    Run,
    Both,
}

pub(crate) struct Step {
    pub kernel: Arc<dyn Kernel>,
    pub call: Call,
    pub phases: Phases,
}

impl Step {
    /// # Safety
    /// As for [`Kernel::run`].
    unsafe fn issue(&self, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.phases != Phases::Run {
                self.kernel.pack(queue, &self.call)?;
            }
            if self.phases != Phases::Pack {
                self.kernel.run(queue, &self.call)?;
            }
        }
        Ok(())
    }
}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(device.backend())
    }

    /// Wraps a `CUstream` that someone else owns. Null is CUDA's legacy default stream.
    ///
    /// # Safety
    /// `stream` belongs to the device's primary context and is live whenever the result is used.
    pub unsafe fn from_cuda(device: &Device, stream: *mut std::ffi::c_void) -> Result<Self> {
        ensure!(device.kind() == DeviceKind::Cuda, "{} is not a CUDA device", device.name());
        Ok(Self::wrap(device.backend(), Queue(stream.expose_provenance()), true))
    }

    pub(crate) fn create(backend: &Arc<dyn Backend>) -> Result<Self> {
        Ok(Self::wrap(backend, backend.driver().create_queue()?, false))
    }

    fn wrap(backend: &Arc<dyn Backend>, queue: Queue, is_foreign: bool) -> Self {
        Self(Arc::new(Shared { backend: backend.clone(), queue, is_foreign, state: Mutex::default() }))
    }

    /// Waits until all queued work is done.
    pub fn synchronize(&self) -> Result<()> {
        self.transfer(|driver, queue| driver.synchronize(queue))
    }

    /// Collects, without running them, the runs that `work` puts on this stream from this thread.
    ///
    /// The recording keeps the tensors that it uses alive, and each replay sees their contents at that time. So
    /// whatever changes between replays must live in a tensor. Borrowed slices cannot be recorded, and raw pointers
    /// must stay valid for every replay.
    ///
    /// ```
    /// use kernite::{DType, Device, Tensor, TensorDesc, op::Fill};
    ///
    /// let device = Device::open("auto")?;
    /// let mut count = Tensor::zeros(&device, &TensorDesc::new(DType::F32, &[1])?)?;
    /// let one = device.plan(&Fill::new(count.desc(), 1.0)?)?;
    /// let increment = device.stream().record(|| one.run(count.view_mut().blend(1.0, 1.0)))?;
    /// increment.replay()?;
    /// increment.replay()?;
    /// assert_eq!(count.to_vec::<f32>()?, [2.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    pub fn record<E: From<crate::Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Recording, E> {
        let recorder = Recorder::begin(self)?;
        work()?;
        let tape = recorder.take_tape();
        // SAFETY: capturing runs nothing.
        let launches = |queue| tape.steps.iter().try_for_each(|step| unsafe { step.issue(queue) });
        let graph = self.driver().capture(&launches)?;
        Ok(Recording { graph, tape, stream: self.clone() })
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.0.backend
    }

    pub(crate) fn queue(&self) -> Queue {
        self.0.queue
    }

    pub(crate) fn is_foreign(&self) -> bool {
        self.0.is_foreign
    }

    pub(crate) fn belongs_to(&self, device: &Device) -> bool {
        Arc::ptr_eq(&self.0.backend, device.backend())
    }

    /// Runs a host transfer or a wait, which a recording cannot hold.
    pub(crate) fn transfer(&self, action: impl FnOnce(&dyn Driver, Queue) -> Result<()>) -> Result<()> {
        ensure!(self.state().tape().is_none(), "cannot wait for a stream or copy to or from the host while recording");
        let _shared = self.is_host().then(|| HOST_ACCESS.read().unwrap_or_else(PoisonError::into_inner));
        action(self.driver(), self.0.queue)
    }

    /// Runs or records the step that `make` builds around `scratch_bytes` of this stream's scratch.
    ///
    /// # Safety
    /// The step is valid as for [`Kernel::run`], and `owners` own all its memory but the scratch.
    pub(crate) unsafe fn submit<'a>(
        &self,
        scratch_bytes: usize,
        owners: impl Iterator<Item = Owner<'a>> + Clone,
        make: impl FnOnce(Address) -> Step,
    ) -> Result<()> {
        owners.clone().try_for_each(|owner| owner.lend_to(self))?;
        let mut state = self.state();
        let scratch = (scratch_bytes > 0).then(|| self.scratch(&mut state, scratch_bytes)).transpose()?;
        let step = make(scratch.as_ref().map_or_else(Address::default, |scratch| scratch.address));
        if let Some(tape) = state.tape() {
            for owner in owners {
                match owner {
                    Owner::Tensor(_, allocation) => tape.kept.push(allocation.clone()),
                    Owner::Foreign(_) => {}
                    Owner::Host => ensure!(false, "a borrowed slice cannot be recorded; use a Tensor"),
                }
            }
            tape.kept.extend(scratch);
            tape.steps.push(step);
            return Ok(());
        }
        if !self.is_host() {
            // SAFETY: the caller's promise; the lock keeps other threads' launches out of the scratch meanwhile.
            return unsafe { step.issue(self.0.queue) };
        }
        // The CPU works during the call, so the scratch is taken out and other threads need not wait.
        let borrowed = scratch.and_then(|_| state.scratch.take());
        drop(state);
        let shared = HOST_ACCESS.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise; nobody else can reach the borrowed scratch.
        let result = unsafe { step.issue(self.0.queue) };
        drop(shared);
        if let Some(borrowed) = borrowed {
            let mut state = self.state();
            state.scratch = state.scratch.take().filter(|other| other.bytes > borrowed.bytes).or(Some(borrowed));
        }
        result
    }

    fn scratch(&self, state: &mut State, bytes: usize) -> Result<Arc<Allocation>> {
        if let Some(scratch) = state.scratch.as_ref().filter(|scratch| scratch.bytes >= bytes) {
            return Ok(scratch.clone());
        }
        let mut bytes = bytes;
        if let Some(outgrown) = state.scratch.take().filter(|_| self.0.is_foreign) {
            // Growing by half at least bounds all that is ever retired.
            bytes = bytes.max(outgrown.bytes + outgrown.bytes / 2);
            state.retired.push(outgrown);
        }
        Ok(state.scratch.insert(Allocation::scratch(self, bytes)?).clone())
    }

    fn is_host(&self) -> bool {
        self.driver().info().kind == DeviceKind::Cpu
    }

    fn driver(&self) -> &dyn Driver {
        self.0.backend.driver()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn tape(&mut self) -> Option<&mut Tape> {
        self.tapes.iter_mut().find(|(owner, _)| *owner == thread::current().id()).map(|(_, tape)| tape)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if !self.is_foreign {
            // SAFETY: the queue came from `create_queue`, and this was the last handle to it.
            unsafe { self.backend.driver().destroy_queue(self.queue) }
        }
    }
}

/// This thread's recording on a stream. It ends on drop, so an error or a panic leaves the stream usable.
struct Recorder<'a>(&'a Stream);

impl<'a> Recorder<'a> {
    fn begin(stream: &'a Stream) -> Result<Self> {
        let mut state = stream.state();
        ensure!(state.tape().is_none(), "the stream is already recording");
        state.tapes.push((thread::current().id(), Tape::default()));
        Ok(Self(stream))
    }

    fn take_tape(self) -> Tape {
        self.0.state().tape().map(std::mem::take).unwrap_or_default()
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        self.0.state().tapes.retain(|(owner, _)| *owner != thread::current().id());
    }
}

/// A sequence of runs that can be replayed with one call: a CUDA graph there, a list elsewhere.
pub struct Recording {
    graph: Option<Box<dyn Graph>>,
    tape: Tape,
    stream: Stream,
}

impl Recording {
    /// Queues the runs again on the stream that recorded them. The results have the same bits as direct runs.
    pub fn replay(&self) -> Result<()> {
        let (stream, queue) = (&self.stream, self.stream.0.queue);
        let mut state = stream.state();
        ensure!(state.tape().is_none(), "cannot replay on a stream that is recording");
        let _exclusive = stream.is_host().then(|| HOST_ACCESS.write().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the steps were valid when recorded, and the tape keeps their memory alive.
        unsafe {
            match &self.graph {
                Some(graph) => graph.launch(queue),
                None => self.tape.steps.iter().try_for_each(|step| step.issue(queue)),
            }
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", self.driver().info().name)
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({} runs)", self.tape.steps.len())
    }
}

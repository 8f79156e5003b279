//! In-order queues, their scratch memory, and recordings of them.

#![allow(unsafe_code)]

mod step;
mod tape;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

pub(crate) use step::{Phases, Scratch, Step, Use};

use self::tape::Tape;
use crate::access::{Access, Mode, holding};
use crate::backend::{Address, Backend, Call, Driver, Graph, Queue};
use crate::error::{Result, ensure};
use crate::memory::{Allocation, Owner};
use crate::{Device, DeviceKind};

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
    is_host: bool,
    /// Stands for all the host memory that raw pointers bring to this stream.
    raw_memory: Access,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// On a GPU.
    scratch: Option<Arc<Allocation>>,
    /// On the CPU: the blocks of scratch that no caller has, smallest first.
    idle: Vec<Arc<Allocation>>,
    /// Outgrown scratch that a graph captured by the owner of a foreign stream may still use.
    retired: Vec<Arc<Allocation>>,
    /// Only the thread that records is recorded, so others may share the stream meanwhile.
    tapes: Vec<(ThreadId, Tape)>,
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

    /// Its `CUstream`, if it is on CUDA, for another library to order its own work with. It is live as long as this is.
    pub fn as_cuda(&self) -> Option<*mut std::ffi::c_void> {
        (self.driver().info().kind == DeviceKind::Cuda).then(|| std::ptr::with_exposed_provenance_mut(self.0.queue.0))
    }

    pub(crate) fn create(backend: &Arc<dyn Backend>) -> Result<Self> {
        Ok(Self::wrap(backend, backend.driver().create_queue()?, false))
    }

    fn wrap(backend: &Arc<dyn Backend>, queue: Queue, is_foreign: bool) -> Self {
        Self(Arc::new(Shared {
            backend: backend.clone(),
            queue,
            is_foreign,
            is_host: backend.driver().info().kind == DeviceKind::Cpu,
            raw_memory: Access::default(),
            state: Mutex::default(),
        }))
    }

    /// Waits until all queued work is done.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_while_recording()?;
        self.driver().synchronize(self.0.queue)
    }

    /// Collects, without running them, the runs that `work` puts on this stream from this thread.
    ///
    /// The recording keeps the tensors that it uses alive, and each replay sees their contents at that time. So
    /// whatever changes between replays must live in a tensor. Borrowed slices cannot be recorded, and raw pointers
    /// must stay valid for every replay. A GPU's kernels are compiled together when `work` ends, on all cores.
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
        tape.prepare()?;
        if tape.has_raw_pointers() {
            self.0.raw_memory.mark_recorded();
        }
        if self.is_host() {
            // Sizing the scratch now keeps replays from allocating.
            self.with_host_scratch(tape.scratch_bytes, |_| Ok(()))?;
        }
        // SAFETY: only a GPU's driver captures, where each step's scratch is placed, and capturing runs nothing.
        let graph = self.driver().capture(&|queue| unsafe { tape.issue(queue, None) })?;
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

    /// Runs a copy to or from the host, which a recording cannot hold.
    pub(crate) fn transfer(&self, memory: Use<'_>, copy: impl FnOnce(&dyn Driver, Queue) -> Result<()>) -> Result<()> {
        self.refuse_while_recording()?;
        self.clear_of_replays(self.is_host().then_some(memory).into_iter(), || copy(self.driver(), self.0.queue))
    }

    /// Runs or records `step`, placing its scratch in `call`.
    ///
    /// # Safety
    /// But for its scratch, `call` is valid as for [`Step::issue`], and `uses` lists all its memory, with each owner
    /// borrowed as its use needs.
    pub(crate) unsafe fn submit<'a>(
        &self,
        step: Step<'_>,
        call: &mut Call,
        uses: impl Iterator<Item = Use<'a>> + Clone,
    ) -> Result<()> {
        let bytes = step.scratch.bytes();
        if !self.is_host() {
            // A recording compiles all its kernels at its end. Otherwise the stream must not be locked meanwhile.
            if !step.kernel.is_prepared(call) && self.state().tape().is_none() {
                step.kernel.prepare(call)?;
            }
            uses.clone().try_for_each(|one| one.owner.lend_to(self))?;
            let mut state = self.state();
            let scratch = (bytes > 0).then(|| self.scratch(&mut state, bytes)).transpose()?;
            scratch.iter().for_each(|scratch| step.scratch.place(call, scratch.address));
            return match state.tape() {
                Some(tape) => {
                    scratch.iter().for_each(|scratch| tape.keep(scratch, true));
                    tape.push(step, call, uses)
                }
                // SAFETY: the scratch is placed, and the lock keeps other threads' launches out of it meanwhile.
                None => unsafe { step.issue(self.0.queue, call) },
            };
        }
        if let Some(tape) = self.state().tape() {
            return tape.push(step, call, uses);
        }
        self.clear_of_replays(uses, || {
            self.with_host_scratch(bytes, |scratch| {
                scratch.into_iter().for_each(|start| step.scratch.place(call, start));
                // SAFETY: the scratch is placed and is this call's alone, and the claims keep replays out.
                unsafe { step.issue(self.0.queue, call) }
            })
        })
    }

    /// Runs `work` on the CPU, clear of the replays that use its memory. A borrowed slice is in no recording.
    fn clear_of_replays<'a>(
        &self,
        uses: impl Iterator<Item = Use<'a>> + Clone,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let claims = uses.filter_map(|Use { owner, is_written }| {
            let mode = if is_written { Mode::Write } else { Mode::Read };
            match owner {
                Owner::Tensor(_, allocation) => Some((&allocation.access, mode)),
                Owner::Foreign(_) => Some((&self.0.raw_memory, mode)),
                Owner::Host => None,
            }
        });
        if claims.clone().any(|(access, _)| access.is_recorded()) { holding(claims, work) } else { work() }
    }

    /// Lends `work` scratch, if it wants any. The CPU works during a call, so each caller has a block to itself and
    /// the stream is not locked meanwhile.
    #[inline]
    fn with_host_scratch(&self, bytes: usize, work: impl FnOnce(Option<Address>) -> Result<()>) -> Result<()> {
        if bytes == 0 {
            return work(None);
        }
        let mut state = self.state();
        let fitting = state.idle.partition_point(|block| block.bytes < bytes);
        let found = if fitting < state.idle.len() { Some(state.idle.remove(fitting)) } else { state.idle.pop() };
        drop(state);
        let block = match found.filter(|block| block.bytes >= bytes) {
            Some(block) => block,
            None => Allocation::lasting(self, bytes)?,
        };
        let result = work(Some(block.address));
        let idle = &mut self.state().idle;
        idle.insert(idle.partition_point(|other| other.bytes < block.bytes), block);
        result
    }

    fn refuse_while_recording(&self) -> Result<()> {
        ensure!(self.state().tape().is_none(), "cannot wait for a stream or copy to or from the host while recording");
        Ok(())
    }

    /// A GPU stream's one block of scratch, grown to `bytes`.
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
        Ok(state.scratch.insert(Allocation::lasting(self, bytes)?).clone())
    }

    fn is_host(&self) -> bool {
        self.0.is_host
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
        let mut state = self.0.state();
        let own = state.tapes.extract_if(.., |(owner, _)| *owner == thread::current().id()).next();
        // The tape may hold the last of a custom body, whose destructor may use the stream.
        drop((state, own));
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
    ///
    /// On the CPU it takes turns with other threads' work on its tensors, where either of the two writes them.
    pub fn replay(&self) -> Result<()> {
        let (stream, tape, queue) = (&self.stream, &self.tape, self.stream.0.queue);
        let mut state = stream.state();
        ensure!(state.tape().is_none(), "cannot replay on a stream that is recording");
        if stream.is_host() {
            drop(state);
            return holding(tape.claims(&stream.0.raw_memory), || {
                // SAFETY: the claims keep others from the tensors, `from_raw` asks that pointers outlive every
                // replay, and the scratch is this call's alone.
                stream.with_host_scratch(tape.scratch_bytes, |scratch| unsafe { tape.issue(queue, scratch) })
            });
        }
        // SAFETY: the tape keeps the tensors and the placed scratch alive, `from_raw` asks the same of pointers, and
        // the lock keeps other threads' launches out of the scratch meanwhile.
        unsafe {
            match &self.graph {
                Some(graph) => graph.launch(queue),
                None => tape.issue(queue, None),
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
        write!(f, "Recording({} runs)", self.tape.len())
    }
}

//! The contract between the public API and a back end.

#![allow(unsafe_code)]

use std::sync::Arc;

use crate::op::Problem;
use crate::slots::Slots;
use crate::{Algorithm, Result};

/// Operands that start on a multiple of this may take the engines that move whole vectors.
pub(crate) const OPERAND_ALIGNMENT: usize = 16;

/// Engines get scratch memory that starts on a multiple of this.
pub(crate) const SCRATCH_ALIGNMENT: usize = 256;

/// A place in device memory. Where memory is flat (CPU, CUDA), `buffer` is 0 and `offset` is the pointer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Address {
    pub buffer: usize,
    pub offset: usize,
}

impl Address {
    pub fn of<T>(pointer: *const T) -> Self {
        Self { buffer: 0, offset: pointer.expose_provenance() }
    }

    pub fn pointer<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.offset)
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    pub fn aligned_up(self, alignment: usize) -> Self {
        Self { offset: self.offset.next_multiple_of(alignment), ..self }
    }
}

/// One operand of a run. An output becomes `alpha * result + beta * output`; an input is read times `alpha`.
/// A run-time scalar has no address, and its value is `alpha`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arg {
    pub address: Address,
    pub alpha: f64,
    pub beta: f64,
}

/// Everything about a run that its problem does not fix.
#[derive(Clone, Debug, Default)]
pub(crate) struct Call {
    /// Indexed by the slot constants of the problem. Absent operands are zeroed.
    pub args: Slots<Arg>,
    /// [`Proposal::packed`] bytes that depend on the constant operands alone.
    pub packed: Address,
    /// [`Proposal::workspace`] bytes with any contents. They are initialised, and an engine leaves them so.
    pub workspace: Address,
}

/// A driver's in-order queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Queue(pub usize);

/// One problem, solved by one engine.
pub(crate) trait PlannedKernel: Send + Sync {
    /// Compiles and loads whatever `pack` and `run` need for the factors of `call`. Cheap after the first time.
    fn prepare(&self, _call: &Call) -> Result<()> {
        Ok(())
    }

    /// Whether [`prepare`](Self::prepare) has nothing left to do.
    fn is_prepared(&self, _call: &Call) -> bool {
        true
    }

    /// Describes what `pack` makes, if other problems' kernels may make the same of equal constants.
    ///
    /// On the CPU it is also a promise that `run` reads the constants only through `call.packed`.
    fn packed_form(&self) -> Option<String> {
        None
    }

    /// Fills `call.packed` from the constant operands, using no other operand and no workspace.
    ///
    /// # Safety
    /// The constant operands and `call.packed` are valid as for [`run`](Self::run).
    unsafe fn pack(&self, _queue: Queue, _call: &Call) -> Result<()> {
        Ok(())
    }

    /// # Safety
    /// Every address in `call` is valid for what the problem and the proposal describe until the queue has done the
    /// work, `call.packed` was filled by `pack`, and no output overlaps another operand unless the problem allows it.
    unsafe fn run(&self, queue: Queue, call: &Call) -> Result<()>;
}

/// What an engine would do with a problem.
pub(crate) struct Proposal {
    /// The cost model's estimate for `run`.
    pub seconds: f64,
    /// The cost model's estimate for `pack`.
    pub pack_seconds: f64,
    pub workspace: usize,
    pub packed: usize,
    pub kernel: Arc<dyn PlannedKernel>,
}

/// An engine's answer to a problem: a proposal, or why it declines.
pub(crate) struct Offer {
    /// Unique among the offers for one problem.
    pub engine: String,
    /// The family, for convolutions.
    pub algorithm: Option<Algorithm>,
    pub outcome: Result<Proposal, String>,
}

/// What an engine may know beyond the problem and the device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conditions {
    /// Every operand starts on a multiple of [`OPERAND_ALIGNMENT`]; otherwise only on an element.
    pub aligned: bool,
    /// The most scratch memory that the caller allows, for engines that can trade it for speed.
    pub workspace_limit: Option<usize>,
    /// The most elements that any operand has or spans.
    pub extent: usize,
    /// The caller keeps the constants for many runs, as a network does, and packs them once if the engine will.
    pub keeps_constants: bool,
}

/// The back end behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    Cpu,
    /// An NVIDIA card, through its CUDA driver.
    Cuda,
    /// Any OpenCL 1.2 device.
    OpenCl,
}

/// What `kernite devices` shows.
#[derive(Clone, Debug)]
pub(crate) struct DeviceInfo {
    pub kind: DeviceKind,
    /// The name that opens it again.
    pub name: String,
    pub model: String,
    pub memory: Option<usize>,
    pub capabilities: Vec<String>,
}

/// A sequence of launches that the driver replays by itself.
pub(crate) trait Graph: Send + Sync {
    /// # Safety
    /// All memory that the launches use is still valid.
    unsafe fn launch(&self, queue: Queue) -> Result<()>;
}

/// Memory, queues and transfers. Every queue passed in is a live one of this device.
pub(crate) trait Driver: Send + Sync {
    fn info(&self) -> &DeviceInfo;

    /// Whether the device was reset, which ends all that was made on it.
    fn is_lost(&self) -> bool {
        false
    }

    /// At least one byte, zeroed and aligned to [`SCRATCH_ALIGNMENT`].
    fn allocate(&self, bytes: usize) -> Result<Address>;

    /// As `allocate`, but the contents may be stale, and work that is already on `queue` may still be using the
    /// block. Memory that the host reads directly is never uninitialised.
    fn allocate_on(&self, _queue: Queue, bytes: usize) -> Result<Address> {
        self.allocate(bytes)
    }

    /// As `allocate_on`, for a block that every run will stream through, and that is seldom freed.
    fn allocate_lasting(&self, queue: Queue, bytes: usize) -> Result<Address> {
        self.allocate_on(queue, bytes)
    }

    /// Frees once the work already queued is done.
    ///
    /// # Safety
    /// `address` was allocated with `bytes`, and nothing new will use it.
    unsafe fn free(&self, address: Address, bytes: usize);

    /// As `free`, but the driver may keep the block for reuse rather than wait.
    ///
    /// # Safety
    /// As for `free`, and only queues from `create_queue` have used the block.
    unsafe fn recycle(&self, address: Address, bytes: usize) {
        // SAFETY: this function's contract includes that of `free`.
        unsafe { self.free(address, bytes) }
    }

    fn create_queue(&self) -> Result<Queue>;

    /// # Safety
    /// `create_queue` returned `queue`, and nothing will use it again.
    unsafe fn destroy_queue(&self, queue: Queue);

    /// Copies in queue order, and returns once `source` may be reused.
    ///
    /// # Safety
    /// `target` is valid for writing `source.len()` bytes.
    unsafe fn write(&self, queue: Queue, target: Address, source: &[u8]) -> Result<()>;

    /// Copies in queue order, and returns once `target` is filled.
    ///
    /// # Safety
    /// `source` is valid for reading `target.len()` bytes.
    unsafe fn read(&self, queue: Queue, source: Address, target: &mut [u8]) -> Result<()>;

    /// Whether it has made whole pages of host memory quicker to [`read`](Self::read) into.
    ///
    /// # Safety
    /// If it has, they stay allocated until [`unpin`](Self::unpin).
    unsafe fn pin(&self, _pages: &mut [u8]) -> bool {
        false
    }

    /// # Safety
    /// `pages` start where those of a `pin` did, and no copy is using them.
    unsafe fn unpin(&self, _pages: &mut [u8]) {}

    fn synchronize(&self, queue: Queue) -> Result<()>;

    /// Turns what `launches` puts on the queue it is given into a graph, if the driver has graphs.
    fn capture(&self, _launches: &dyn Fn(Queue) -> Result<()>) -> Result<Option<Box<dyn Graph>>> {
        Ok(None)
    }
}

/// A driver and its engines.
pub(crate) trait Backend: Send + Sync {
    fn driver(&self) -> &dyn Driver;

    /// The most threads in a block of a custom kernel.
    fn max_block_threads(&self) -> usize {
        1024
    }

    /// The bytes of one allocation, where that is less than the device's memory.
    fn largest_allocation(&self) -> Option<usize> {
        None
    }

    /// Every engine's answer. Compiles and allocates nothing. No operand of `problem` is empty.
    fn offers(&self, problem: &Problem, conditions: Conditions) -> Vec<Offer>;
}

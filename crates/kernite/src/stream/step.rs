//! One kernel's share of a stream's work.

use std::sync::Arc;

use crate::Result;
use crate::backend::{Address, Call, PlannedKernel, Queue};
use crate::memory::Owner;

/// Which of a kernel's two halves to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phases {
    Pack,
    Run,
    Both,
}

/// The bytes of scratch that a step takes: first for its packed constants, then for its workspace.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scratch {
    /// A multiple of [`SCRATCH_ALIGNMENT`](crate::backend::SCRATCH_ALIGNMENT).
    pub packed: usize,
    pub workspace: usize,
}

impl Scratch {
    pub fn bytes(self) -> usize {
        self.packed + self.workspace
    }

    /// Points `call` into the aligned memory at `start`. Constants that were packed ahead stay where they are.
    pub fn place(self, call: &mut Call, start: Address) {
        if call.packed == Address::default() {
            call.packed = start;
        }
        call.workspace = start.plus(self.packed);
    }
}

/// Memory that a step reads or writes.
#[derive(Clone, Copy)]
pub(crate) struct Use<'a> {
    pub owner: Owner<'a>,
    pub is_written: bool,
}

impl<'a> Owner<'a> {
    pub fn read(self) -> Use<'a> {
        Use { owner: self, is_written: false }
    }

    pub fn written(self) -> Use<'a> {
        Use { owner: self, is_written: true }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub kernel: &'a Arc<dyn PlannedKernel>,
    pub phases: Phases,
    /// What it needs from the stream.
    pub scratch: Scratch,
}

impl Step<'_> {
    /// # Safety
    /// `call`, with its scratch placed, is valid as for [`PlannedKernel::run`], except that `call.packed` need not
    /// be filled if this step packs. A step that only packs needs only what [`PlannedKernel::pack`] does.
    pub(super) unsafe fn issue(self, queue: Queue, call: &Call) -> Result<()> {
        if self.phases != Phases::Run {
            // SAFETY: the constants and `call.packed` are valid in every phase.
            unsafe { self.kernel.pack(queue, call)? };
        }
        if self.phases != Phases::Pack {
            // SAFETY: all of the call is valid, and `call.packed` was filled just now or ahead.
            unsafe { self.kernel.run(queue, call)? };
        }
        Ok(())
    }
}

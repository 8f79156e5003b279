//! The steps of a recording, and the memory that they keep alive.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::step::{Phases, Scratch, Step, Use};
use crate::access::{Access, Mode};
use crate::backend::{Address, Call, PlannedKernel, Queue};
use crate::cores::map_on_all_cores;
use crate::error::{Result, ensure};
use crate::memory::{Allocation, Owner};

#[derive(Default)]
pub(super) struct Tape {
    steps: Vec<Recorded>,
    /// Each allocation once, by its place in the heap, and whether any step writes it.
    kept: BTreeMap<usize, (Arc<Allocation>, bool)>,
    /// Whether any step writes through a raw pointer, if any step has one.
    foreign: Option<bool>,
    /// The most that any step takes.
    pub scratch_bytes: usize,
}

struct Recorded {
    kernel: Arc<dyn PlannedKernel>,
    phases: Phases,
    scratch: Scratch,
    call: Call,
}

impl Tape {
    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn push<'a>(&mut self, step: Step<'_>, call: &Call, uses: impl Iterator<Item = Use<'a>>) -> Result<()> {
        for Use { owner, is_written } in uses {
            match owner {
                Owner::Tensor(_, allocation) => self.keep(allocation, is_written),
                Owner::Foreign(_) => *self.foreign.get_or_insert(false) |= is_written,
                Owner::Host => ensure!(false, "a borrowed slice cannot be recorded; use a Tensor"),
            }
        }
        let Step { kernel, phases, scratch } = step;
        self.scratch_bytes = self.scratch_bytes.max(scratch.bytes());
        self.steps.push(Recorded { kernel: kernel.clone(), phases, scratch, call: call.clone() });
        Ok(())
    }

    pub fn keep(&mut self, allocation: &Arc<Allocation>, is_written: bool) {
        allocation.access.mark_recorded();
        self.kept.entry(Arc::as_ptr(allocation).addr()).or_insert_with(|| (allocation.clone(), false)).1 |= is_written;
    }

    /// Compiles the kernels on all cores.
    pub fn prepare(&self) -> Result<()> {
        let waiting = Vec::from_iter(self.steps.iter().filter(|step| !step.kernel.is_prepared(&step.call)));
        map_on_all_cores(&waiting, |step| step.kernel.prepare(&step.call)).into_iter().collect()
    }

    pub fn has_raw_pointers(&self) -> bool {
        self.foreign.is_some()
    }

    /// What a replay on the CPU must hold. `foreign` stands for all raw pointers.
    pub fn claims<'a>(&'a self, foreign: &'a Access) -> impl Iterator<Item = (&'a Access, Mode)> + Clone {
        let owned = self.kept.values().map(|(allocation, is_written)| (&allocation.access, *is_written));
        let all = owned.chain(self.foreign.map(|is_written| (foreign, is_written)));
        all.map(|(access, is_written)| (access, if is_written { Mode::ReplayWrite } else { Mode::ReplayRead }))
    }

    /// Issues every step, with the scratch that it was recorded with or else that at `scratch`.
    ///
    /// # Safety
    /// Each step was valid when it was pushed, its raw pointers still are, and until the queue has done the work
    /// nothing else writes what it reads or uses what it writes. `scratch` has `scratch_bytes`, and is given unless
    /// the calls were placed before they were pushed.
    pub unsafe fn issue(&self, queue: Queue, scratch: Option<Address>) -> Result<()> {
        self.steps.iter().try_for_each(|recorded| {
            let step = Step { kernel: &recorded.kernel, phases: recorded.phases, scratch: recorded.scratch };
            let mut placed;
            let call = match scratch.filter(|_| step.scratch.bytes() > 0) {
                Some(start) => {
                    placed = recorded.call.clone();
                    step.scratch.place(&mut placed, start);
                    &placed
                }
                None => &recorded.call,
            };
            // SAFETY: `kept` has held the step's tensors alive since it was valid, and its scratch is now placed.
            unsafe { step.issue(queue, call) }
        })
    }
}

//! Running the Rust body of a custom operation.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use super::simd::{Isa, dispatch, vectorized};
use super::threads::parallel_for;
use crate::Element;
use crate::access::in_body;
use crate::backend::{Call, PlannedKernel, Proposal, Queue};
use crate::error::{Result, ensure, error};
use crate::op::custom::{CustomProblem, Parameter};
use crate::slots::Slots;

/// What the CPU body of a custom operation is given: its tensors as slices, and the device's threads and vectors.
///
/// A body may run plans, replay recordings and copy tensors. Where that would have to wait for a replay, the one that
/// runs the body included, it is an error.
pub struct Host<'a> {
    operands: &'a [Parameter],
    call: &'a Call,
    isa: Isa,
    is_taken: RefCell<Slots<bool>>,
}

impl Host<'_> {
    /// The span of the input `name`, as it lies in memory.
    pub fn input<T: Element>(&self, name: &str) -> Result<&[T]> {
        let (slot, len) = self.find::<T>(name, false)?;
        // SAFETY: the run checked the view, whose span is borrowed or claimed for as long as `self` lives, and `output`
        // hands out nothing that overlaps it.
        Ok(unsafe { std::slice::from_raw_parts(self.call.args[slot].address.pointer(), len) })
    }

    /// The span of the output `name`. A run can take each output once.
    #[expect(clippy::mut_from_ref, reason = "each output is handed out once")]
    pub fn output<T: Element>(&self, name: &str) -> Result<&mut [T]> {
        let (slot, len) = self.find::<T>(name, true)?;
        ensure!(!std::mem::replace(&mut self.is_taken.borrow_mut()[slot], true), "the output {name} is taken twice");
        // Raw views can be one another, or lie in one another's gaps.
        let own = self.bytes(slot);
        let overlaps = |other: Range<usize>| own.start.max(other.start) < own.end.min(other.end);
        if let Some(other) = (0..self.operands.len()).find(|&other| other != slot && overlaps(self.bytes(other))) {
            ensure!(false, "the output {name} spans memory that {} spans too", self.operands[other].name);
        }
        // SAFETY: the run checked the view, whose span is uniquely borrowed or claimed for as long as `self` lives.
        // It is handed out once, and no other operand's slice overlaps it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.call.args[slot].address.pointer(), len) })
    }

    /// Calls `body` on each of `parts`, spread over the device's threads. It allocates nothing.
    ///
    /// Mark `body`, and what it calls, `#[inline(always)]`, and it is compiled for the processor's widest vectors.
    pub fn parallel<I: ExactSizeIterator + Send>(&self, parts: I, body: impl Fn(I::Item) + Sync) {
        let (isa, body, count, parts) = (self.isa, &body, parts.len(), Mutex::new(parts));
        parallel_for(count, |_, _| {
            in_body(|| {
                let Some(part) = parts.lock().unwrap_or_else(PoisonError::into_inner).next() else { return };
                dispatch!(isa, f32, V => vectorized!(V, body(part)))
            });
        });
    }

    fn bytes(&self, slot: usize) -> Range<usize> {
        let start = self.call.args[slot].address.offset;
        start..start + self.operands[slot].desc.span_bytes()
    }

    fn find<T: Element>(&self, name: &str, is_output: bool) -> Result<(usize, usize)> {
        let slot = self.operands.iter().position(|operand| operand.name == name && operand.is_output == is_output);
        let kind = if is_output { "output" } else { "input" };
        let slot = slot.ok_or_else(|| error!(InvalidArgument, "the kernel has no {kind} named {name}"))?;
        let desc = &self.operands[slot].desc;
        ensure!(desc.dtype() == T::DTYPE, "{name} is {desc}, but the CPU body takes it as {}", T::DTYPE);
        Ok((slot, desc.span()))
    }
}

type Function = dyn Fn(&Host<'_>) -> Result<()> + Send + Sync;

/// What [`CustomProblem::on_cpu`] holds.
pub(crate) struct Body(pub Box<Function>);

struct Runner(Isa, Arc<CustomProblem>);

impl PlannedKernel for Runner {
    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        let Self(isa, problem) = self;
        let Body(body) = problem.on_cpu.downcast_ref().expect("`Kernel::build` stores a `Body`");
        in_body(|| body(&Host { operands: &problem.kernel.operands, call, isa: *isa, is_taken: RefCell::default() }))
    }
}

/// The only engine needs no estimate.
pub(super) fn propose(isa: Isa, problem: &Arc<CustomProblem>) -> Proposal {
    Proposal {
        seconds: 0.0,
        pack_seconds: 0.0,
        workspace: 0,
        packed: 0,
        kernel: Arc::new(Runner(isa, problem.clone())),
    }
}

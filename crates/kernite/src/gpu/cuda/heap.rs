//! Device memory, with freed blocks kept for reuse, since giving one back to the driver waits for the whole card.
//!
//! The driver's own pools are not used: some cards have none, and an allocation from one during a caller's capture
//! would belong to that graph.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::api::call;
use super::context::Context;
use super::event::Event;
use crate::backend::Queue;
use crate::{ErrorKind, Result};

/// Other libraries in the process cannot have what is kept, so it is at most this share of the card.
const SPARE_SHARE: usize = 32;
const MAX_SPARE_BLOCKS: usize = 1024;

pub(super) struct Heap {
    context: Context,
    max_spare_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The live queues that Kernite made.
    queues: Vec<Queue>,
    /// Oldest first.
    spare: VecDeque<Block>,
    /// The true size of each reused block that is in use.
    sizes: HashMap<usize, usize>,
}

struct Block {
    pointer: usize,
    bytes: usize,
    /// Where each queue stood when the block was freed.
    fences: Vec<(Queue, Event)>,
}

impl Heap {
    pub fn new(context: Context, memory: usize) -> Self {
        Self { context, max_spare_bytes: memory / SPARE_SHARE, state: Mutex::default() }
    }

    /// Has later frees wait for `queue`.
    pub fn watch(&self, queue: Queue) {
        self.state().queues.push(queue);
    }

    /// Undoes `watch`, for a queue that is idle.
    pub fn unwatch(&self, queue: Queue) {
        self.state().queues.retain(|&known| known != queue);
    }

    /// A block with any contents, which only work already on `queue` may still be using.
    ///
    /// Without a queue it is idle, and has the exact size, so that a sanitizer sees an access past its end.
    pub fn take(&self, bytes: usize, queue: Option<Queue>) -> Result<usize> {
        let sizes = bytes..=bytes.saturating_add(queue.map_or(0, |_| bytes / 4));
        let is_free = |(fenced, event): &(Queue, Event)| Some(*fenced) == queue || event.has_passed();
        let mut state = self.state();
        let fit = state.spare.iter().position(|block| sizes.contains(&block.bytes) && block.fences.iter().all(is_free));
        if let Some(block) = fit.and_then(|index| state.spare.remove(index)) {
            state.sizes.insert(block.pointer, block.bytes);
            return Ok(block.pointer);
        }
        drop(state);
        match self.fresh(bytes) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                self.trim(0);
                self.fresh(bytes)
            }
            outcome => outcome,
        }
    }

    /// Keeps a block for reuse once the watched queues have done what is on them now.
    ///
    /// # Safety
    /// `take(bytes, _)` gave `pointer`, nothing new will use it, and only watched queues may still be using it.
    pub unsafe fn keep(&self, pointer: usize, bytes: usize) {
        let mut state = self.state();
        let bytes = state.sizes.remove(&pointer).unwrap_or(bytes);
        let fences = state.queues.iter().map(|&queue| Ok((queue, Event::after(self.context, queue)?)));
        match (bytes <= self.max_spare_bytes).then(|| fences.collect::<Result<_>>()) {
            Some(Ok(fences)) => {
                state.spare.push_back(Block { pointer, bytes, fences });
                drop(state);
                self.trim(self.max_spare_bytes);
            }
            _ => {
                drop(state);
                // SAFETY: this function's contract includes that of `release`.
                unsafe { self.release(pointer) }
            }
        }
    }

    /// Waits for all work on the card, and gives a block back to the driver.
    ///
    /// # Safety
    /// `take` gave `pointer`, and nothing new will use it.
    pub unsafe fn release(&self, pointer: usize) {
        self.state().sizes.remove(&pointer);
        // SAFETY: the block came from `cuMemAlloc`, and the driver waits for the work that is under way.
        let _ = self.context.enter_relaxed(|api| unsafe { call!(api, cuMemFree_v2(pointer)) });
    }

    fn fresh(&self, bytes: usize) -> Result<usize> {
        let mut pointer = 0;
        // SAFETY: the pointer is to a local.
        self.context.enter_relaxed(|api| unsafe { call!(api, cuMemAlloc_v2(&mut pointer, bytes)) })?;
        Ok(pointer)
    }

    /// Releases the oldest spare blocks until at most `most_bytes` are left.
    fn trim(&self, most_bytes: usize) {
        let excess = || {
            let spare = &mut self.state().spare;
            let bytes: usize = spare.iter().map(|block| block.bytes).sum();
            if bytes > most_bytes || spare.len() > MAX_SPARE_BLOCKS { spare.pop_front() } else { None }
        };
        while let Some(block) = excess() {
            // SAFETY: a spare block has no owner, and this one has left the list.
            unsafe { self.release(block.pointer) };
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

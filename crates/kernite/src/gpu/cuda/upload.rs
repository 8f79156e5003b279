//! Copies from the host that return before the stream reaches them.
//!
//! The driver may read a source long after the call, as it does if the caller has pinned it. So the bytes pass through
//! pinned buffers of Kernite's, and an event says when each may be filled again.

use std::collections::VecDeque;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::api::call;
use super::context::{Context, handle};
use super::event::Event;
use crate::backend::Queue;
use crate::error::{Result, ensure};

const BUFFER_BYTES: usize = 1 << 20;

/// With this many copies in flight, the next waits for the oldest.
const MAX_BUFFERS: usize = 16;

pub(super) struct Uploader {
    context: Context,
    /// Each buffer with the end of its last copy, oldest first. They last as long as the context.
    buffers: Mutex<VecDeque<(usize, Event)>>,
}

impl Uploader {
    pub fn new(context: Context) -> Self {
        Self { context, buffers: Mutex::default() }
    }

    /// # Safety
    /// `queue` is live, and `target` is valid for writing `source.len()` bytes until the queue has done the copy.
    pub unsafe fn write(&self, queue: Queue, target: usize, source: &[u8]) -> Result<()> {
        self.context.enter_relaxed(|api| {
            let mut capture = 0;
            // SAFETY: the queue is live, and the pointer is to a local.
            unsafe { call!(api, cuStreamIsCapturing(handle(queue.0), &mut capture))? };
            ensure!(capture == 0, "cannot copy from the host while a graph is being captured from the stream");
            for (start, part) in (target..).step_by(BUFFER_BYTES).zip(source.chunks(BUFFER_BYTES)) {
                let buffer = self.idle_buffer()?;
                let staged = with_exposed_provenance_mut::<u8>(buffer);
                // SAFETY: the buffer holds a whole part, has left the list, and its last copy is over. The part's
                // place is within the target.
                unsafe {
                    staged.copy_from_nonoverlapping(part.as_ptr(), part.len());
                    call!(api, cuMemcpyHtoDAsync_v2(start, staged, part.len(), handle(queue.0)))?;
                }
                let copied = Event::after(self.context, queue)?;
                self.buffers().push_back((buffer, copied));
            }
            Ok(())
        })
    }

    fn idle_buffer(&self) -> Result<usize> {
        let mut buffers = self.buffers();
        let idle = buffers.iter().position(|(_, copied)| copied.has_passed());
        let reused = idle.or((buffers.len() >= MAX_BUFFERS).then_some(0)).and_then(|index| buffers.remove(index));
        drop(buffers);
        if let Some((buffer, copied)) = reused {
            return copied.wait().map(|()| buffer);
        }
        let mut buffer = null_mut();
        // SAFETY: the pointer is to a local.
        self.context.enter_relaxed(|api| unsafe { call!(api, cuMemHostAlloc(&mut buffer, BUFFER_BYTES, 0)) })?;
        Ok(buffer.expose_provenance())
    }

    fn buffers(&self) -> MutexGuard<'_, VecDeque<(usize, Event)>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

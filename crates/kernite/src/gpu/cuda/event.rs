//! A mark in a stream's work.

use std::ffi::c_uint;
use std::ptr::null_mut;

use super::api::call;
use super::context::{Context, handle};
use crate::Result;
use crate::backend::Queue;

pub(super) struct Event {
    context: Context,
    handle: usize,
}

impl Event {
    /// Marks the end of what is on `queue` now. The queue is live, and no graph is being captured from it.
    pub fn after(context: Context, queue: Queue) -> Result<Self> {
        const WITHOUT_TIMING: c_uint = 2;
        context.enter_relaxed(|api| {
            let mut created = null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(api, cuEventCreate(&mut created, WITHOUT_TIMING))? };
            let event = Self { context, handle: created.expose_provenance() };
            // SAFETY: the event and the queue are live, and of this context.
            unsafe { call!(api, cuEventRecord(created, handle(queue.0)))? };
            Ok(event)
        })
    }

    pub fn has_passed(&self) -> bool {
        // SAFETY: the event lives until `self` is dropped.
        self.context.enter_relaxed(|api| Ok(unsafe { (api.cuEventQuery)(handle(self.handle)) } == 0)).unwrap_or(false)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event lives until `self` is dropped.
        self.context.enter_relaxed(|api| unsafe { call!(api, cuEventSynchronize(handle(self.handle))) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and the driver keeps an event that is still pending until it passes.
        let _ = self.context.enter_relaxed(|api| unsafe { call!(api, cuEventDestroy_v2(handle(self.handle))) });
    }
}

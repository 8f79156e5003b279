//! Host memory behind the driver interface. Work is done by the time a call returns, so queues are nothing.

use std::alloc::{Layout, alloc_zeroed, dealloc};

use super::machine;
use crate::DeviceKind;
use crate::backend::{Address, DeviceInfo, Driver, Queue, SCRATCH_ALIGNMENT};
use crate::error::{Result, error};

pub(super) struct HostMemory {
    info: DeviceInfo,
}

impl HostMemory {
    pub fn new(cap: Option<&str>, capabilities: Vec<String>) -> Self {
        let name = cap.map_or("cpu".into(), |cap| format!("cpu@{cap}"));
        let (model, memory) = (machine::model().unwrap_or_else(|| std::env::consts::ARCH.into()), machine::memory());
        Self { info: DeviceInfo { kind: DeviceKind::Cpu, name, model, memory, capabilities } }
    }
}

/// Blocks are aligned by hand, with the true start stored just before them: asked for a wide alignment, the
/// allocator would zero every page itself rather than take zeroed pages as they are touched.
fn padded(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.checked_add(SCRATCH_ALIGNMENT)?, size_of::<usize>()).ok()
}

impl Driver for HostMemory {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let no_room = || error!(OutOfMemory, "the host has no room for {bytes} bytes");
        let layout =
            padded(bytes).filter(|_| self.info.memory.is_none_or(|memory| bytes < memory)).ok_or_else(no_room)?;
        // SAFETY: the layout is not empty.
        let start = std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(no_room)?.as_ptr();
        let address = Address::of(start).plus(1).aligned_up(SCRATCH_ALIGNMENT);
        // SAFETY: the start is aligned to a pointer, so at least one fits between it and the block.
        unsafe { address.pointer::<*mut u8>().sub(1).write(start) };
        Ok(address)
    }

    unsafe fn free(&self, address: Address, bytes: usize) {
        if let Some(layout) = padded(bytes) {
            // SAFETY: `allocate` stored the start of this layout just before the block.
            unsafe { dealloc(address.pointer::<*mut u8>().sub(1).read(), layout) }
        }
    }

    fn create_queue(&self) -> Result<Queue> {
        Ok(Queue::default())
    }

    unsafe fn destroy_queue(&self, _queue: Queue) {}

    unsafe fn write(&self, _queue: Queue, target: Address, source: &[u8]) -> Result<()> {
        // SAFETY: `target` is host memory that is valid for writing this many bytes, as `Driver::write` requires.
        unsafe { source.as_ptr().copy_to(target.pointer(), source.len()) };
        Ok(())
    }

    unsafe fn read(&self, _queue: Queue, source: Address, target: &mut [u8]) -> Result<()> {
        // SAFETY: `source` is host memory that is valid for reading this many bytes, as `Driver::read` requires.
        unsafe { target.as_mut_ptr().copy_from(source.pointer(), target.len()) };
        Ok(())
    }

    fn synchronize(&self, _queue: Queue) -> Result<()> {
        Ok(())
    }
}

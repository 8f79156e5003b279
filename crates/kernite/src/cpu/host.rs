//! Host memory behind the driver interface. Work is done by the time a call returns, so queues are nothing.

use super::{machine, pages};
use crate::DeviceKind;
use crate::backend::{Address, DeviceInfo, Driver, Queue};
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

    fn checked(&self, bytes: usize, allocate: fn(usize) -> Option<Address>) -> Result<Address> {
        let fits = self.info.memory.is_none_or(|memory| bytes < memory);
        fits.then(|| allocate(bytes))
            .flatten()
            .ok_or_else(|| error!(OutOfMemory, "the host has no room for {bytes} bytes"))
    }
}

impl Driver for HostMemory {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.checked(bytes, pages::allocate)
    }

    fn allocate_lasting(&self, _queue: Queue, bytes: usize) -> Result<Address> {
        self.checked(bytes, pages::allocate_from_slab)
    }

    unsafe fn free(&self, address: Address, _bytes: usize) {
        // SAFETY: `pages` gave this address, and nothing will use it again.
        unsafe { pages::free(address) }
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

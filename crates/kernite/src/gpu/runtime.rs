//! What CUDA and OpenCL each provide.

#![allow(unsafe_code)]

use super::capabilities::Capabilities;
use super::launch::KernelLaunch;
use super::tensor_map::TensorMap;
use crate::Result;
use crate::backend::{Address, Driver, Queue};

/// One parameter of a kernel, as the driver takes it.
pub(super) enum Value<'a> {
    Pointer(Address),
    Bits32(u32),
    Bits64(u64),
    TensorMap(&'a TensorMap, Address),
}

pub(super) trait Runtime: Driver {
    fn capabilities(&self) -> &Capabilities;

    /// Compiles `source`, or takes it from the disk cache, and loads its kernel `name` for good.
    fn load(&self, name: &str, source: &str) -> Result<Box<dyn Function>>;
}

pub(super) trait Function: Send + Sync {
    /// The most threads in a block of this kernel, where its compiler can leave it with fewer than it asked for.
    fn max_threads(&self) -> usize {
        usize::MAX
    }

    /// # Safety
    /// `values` match the kernel's parameters, and the memory that they name is valid for what the kernel does.
    unsafe fn launch(
        &self,
        queue: Queue,
        launch: &KernelLaunch,
        values: &mut dyn Iterator<Item = Value<'_>>,
    ) -> Result<()>;
}

//! The OpenCL runtime, through whichever loader is installed.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, PoisonError};

use opencl3::command_queue::{self as queues, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, cl_event};

use super::Gpu;
use super::capabilities::{Capabilities, Level};
use super::launch::Launch;
use super::runtime::{Function, Runtime, Value};
use crate::DeviceKind;
use crate::backend::{Address, Backend, DeviceInfo, Driver, Queue};
use crate::cache::Cache;
use crate::error::{Error, Result, ensure, error};

const BUILD_OPTIONS: &str = "-cl-std=CL1.2 -w";

struct OpenCl {
    context: Context,
    info: DeviceInfo,
    capabilities: Capabilities,
    largest_buffer: usize,
    /// Only for GPUs: drivers for processors keep caches of their own, and compile twice to export a binary.
    cache: Option<Cache>,
    service: CommandQueue,
    buffers: Mutex<HashMap<usize, Buffer<u8>>>,
    queues: Mutex<HashMap<usize, CommandQueue>>,
}

fn failure(cause: impl Into<ClError>) -> Error {
    match cause.into() {
        cause @ ClError(codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY) => {
            error!(OutOfMemory, "OpenCL is out of memory: {cause}")
        }
        cause => error!(Driver, "OpenCL failed: {cause}"),
    }
}

/// Opens the device of this number, with GPUs numbered first.
pub(crate) fn open(index: usize) -> Result<Arc<dyn Backend>> {
    let platforms = opencl3::platform::get_platforms().unwrap_or_default();
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<_> = ids.map(Device::new).collect();
    devices.sort_by_key(|device| !is_gpu(device));
    ensure!(
        DeviceUnavailable: !devices.is_empty(),
        "opencl: no loader or no driver was found; install a loader (ocl-icd-libopencl1) and your GPU's driver, or \
         PoCL (pocl-opencl-icd) for the processor"
    );
    let missing =
        || error!(DeviceUnavailable, "there is no opencl:{index}; the loader lists {} devices", devices.len());
    describe(devices.get(index).ok_or_else(missing)?, index).map(Gpu::over).map_err(failure)
}

fn is_gpu(device: &Device) -> bool {
    device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0)
}

fn describe(device: &Device, index: usize) -> Result<OpenCl, ClError> {
    let (is_gpu, units, shared) =
        (is_gpu(device), device.max_compute_units()? as usize, device.local_mem_size()? as usize);
    let has_f64 = device.extensions()?.contains("cl_khr_fp64");
    let clock = 1e6 * f64::from(device.max_clock_frequency()?.max(100));
    let lanes = if is_gpu { 128 } else { 8 };
    let capabilities = Capabilities {
        level: Level::OpenCl,
        units,
        max_threads: device.max_work_group_size()?.min(1024),
        static_shared: shared.min(48 << 10),
        shared: shared.min(48 << 10),
        has_f64,
        l2_bytes: device.global_mem_cache_size()? as usize,
        clock,
        // OpenCL does not tell; a byte for every twenty operations is usual.
        bandwidth: (units * lanes) as f64 * clock / 10.0,
        lanes,
        f64_penalty: 2,
        tensor_lanes: 0,
    };
    let mut facts = vec![device.version()?.trim().into(), format!("driver {}", device.driver_version()?)];
    facts.push(format!("{units} compute units"));
    facts.extend(has_f64.then(|| "f64".into()));
    let info = DeviceInfo {
        kind: DeviceKind::OpenCl,
        name: format!("opencl:{index}"),
        model: device.name()?,
        memory: Some(device.global_mem_size()? as usize),
        capabilities: facts,
        is_gpu,
    };
    let context = Context::from_device(device)?;
    Ok(OpenCl {
        service: CommandQueue::create_default(&context, 0)?,
        context,
        info,
        capabilities,
        largest_buffer: device.max_mem_alloc_size()? as usize,
        cache: is_gpu.then(|| Cache::open("opencl-v1")),
        buffers: Mutex::default(),
        queues: Mutex::default(),
    })
}

fn handle<T>(address: usize) -> *mut T {
    with_exposed_provenance_mut(address)
}

/// Lets go of the event that every enqueued command returns.
fn forget(event: Result<cl_event, i32>) -> Result<()> {
    event.map(|event| drop(opencl3::event::Event::new(event))).map_err(failure)
}

/// NVIDIA's compiler ignores `#line`, so its messages count from the start of the whole source.
fn renumbered(log: &str, source: &str) -> String {
    const FILE: &str = "<kernel>:";
    let before = source.rfind("#line 1\n").map_or(0, |at| source[..at].lines().count() + 1);
    let own = |message: &str| {
        let (line, rest) = message.split_once(':')?;
        Some(format!("{}:{rest}", line.parse::<usize>().ok().filter(|&line| line > before)? - before))
    };
    Vec::from_iter(log.split(FILE).map(|message| own(message).unwrap_or_else(|| message.into()))).join(FILE)
}

impl Runtime for OpenCl {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn load(&self, name: &str, source: &str) -> Result<Box<dyn Function>> {
        let key = format!("{} {:?} {BUILD_OPTIONS}\n{source}", self.info.model, self.info.capabilities);
        let binary = self.cache.as_ref().and_then(|cache| cache.load(&key));
        let from_binary =
            |binary: Vec<u8>| Program::create_and_build_from_binary(&self.context, &[&binary], BUILD_OPTIONS).ok();
        let program = match binary.and_then(from_binary) {
            Some(program) => program,
            None => {
                let program = Program::create_and_build_from_source(&self.context, source, BUILD_OPTIONS)
                    .map_err(|log| renumbered(&log, source))
                    .map_err(|log| error!(Compilation, "{name} did not compile for {}:\n{log}", self.info.model))?;
                if let Some(cache) = &self.cache {
                    program.get_binaries().iter().flatten().take(1).for_each(|binary| cache.store(&key, binary));
                }
                program
            }
        };
        Ok(Box::new(OpenClFunction(Mutex::new(Kernel::create(&program, name).map_err(failure)?))))
    }
}

/// Arguments are set on the kernel object, so launches take turns.
struct OpenClFunction(Mutex<Kernel>);

impl Function for OpenClFunction {
    unsafe fn launch(&self, queue: Queue, launch: &Launch, values: &mut dyn Iterator<Item = Value<'_>>) -> Result<()> {
        let kernel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut indices = 0..;
        let mut index = || indices.next().unwrap_or_default();
        let (global, local) = (launch.blocks * launch.threads, launch.threads);
        // SAFETY: the caller's promise; a pointer is declared as a buffer and a byte offset.
        unsafe {
            for value in values {
                match value {
                    Value::Pointer(Address { buffer, offset }) => {
                        kernel.set_arg(index(), &buffer).and_then(|()| kernel.set_arg(index(), &(offset as u64)))
                    }
                    Value::Bits32(bits) => kernel.set_arg(index(), &bits),
                    Value::Bits64(bits) => kernel.set_arg(index(), &bits),
                    Value::TensorMap(..) => return Err(error!(Unsupported, "OpenCL has no tensor maps")),
                }
                .map_err(failure)?;
            }
            forget(queues::enqueue_nd_range_kernel(
                handle(queue.0),
                kernel.get(),
                1,
                null(),
                &global,
                &local,
                0,
                null(),
            ))
        }
    }
}

impl Driver for OpenCl {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (name, limit) = (&self.info.name, self.largest_buffer);
        ensure!(OutOfMemory: bytes <= limit, "{name} has no room for {bytes} bytes; its largest buffer is {limit}");
        // SAFETY: the buffer has no host pointer, and the fill covers exactly its bytes. Drivers allocate on first
        // use, so the fill is also what finds out whether there is room.
        let buffer = unsafe {
            let mut buffer =
                Buffer::<u8>::create(&self.context, CL_MEM_READ_WRITE, bytes, null_mut()).map_err(failure)?;
            self.service
                .enqueue_fill_buffer(&mut buffer, &[0], 0, bytes, &[])
                .and_then(|fill| fill.wait())
                .map_err(failure)?;
            buffer
        };
        let address = Address { buffer: buffer.get().expose_provenance(), offset: 0 };
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner).insert(address.buffer, buffer);
        Ok(address)
    }

    unsafe fn free(&self, address: Address, _bytes: usize) {
        // Queued commands hold references of their own.
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner).remove(&address.buffer);
    }

    fn create_queue(&self) -> Result<Queue> {
        let queue = CommandQueue::create_default(&self.context, 0).map_err(failure)?;
        let address = queue.get().expose_provenance();
        self.queues.lock().unwrap_or_else(PoisonError::into_inner).insert(address, queue);
        Ok(Queue(address))
    }

    unsafe fn destroy_queue(&self, queue: Queue) {
        let _ = self.synchronize(queue);
        self.queues.lock().unwrap_or_else(PoisonError::into_inner).remove(&queue.0);
    }

    unsafe fn write(&self, queue: Queue, target: Address, source: &[u8]) -> Result<()> {
        let (queue, buffer, data) = (handle(queue.0), handle(target.buffer), source.as_ptr().cast());
        // SAFETY: the caller's promise; the call blocks.
        forget(unsafe {
            queues::enqueue_write_buffer(queue, buffer, CL_BLOCKING, target.offset, source.len(), data, 0, null())
        })
    }

    unsafe fn read(&self, queue: Queue, source: Address, target: &mut [u8]) -> Result<()> {
        let (queue, buffer, data) = (handle(queue.0), handle(source.buffer), target.as_mut_ptr().cast());
        // SAFETY: the caller's promise; the call blocks.
        forget(unsafe {
            queues::enqueue_read_buffer(queue, buffer, CL_BLOCKING, source.offset, target.len(), data, 0, null())
        })
    }

    fn synchronize(&self, queue: Queue) -> Result<()> {
        queues::finish(handle(queue.0)).map_err(failure)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn messages_count_the_lines_of_the_kernels_own_file() {
        let log = super::renumbered("log: <kernel>:5:14: error\n<kernel>:2:1: note", "a\nb\n#line 1\nc\nd");
        assert_eq!(log, "log: <kernel>:2:14: error\n<kernel>:2:1: note");
    }
}

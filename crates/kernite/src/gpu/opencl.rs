//! The OpenCL runtime, through whichever loader is installed.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex, PoisonError};

use opencl3::command_queue::{self as queues, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{
    CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, Device,
};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, cl_event};

use super::Gpu;
use super::capabilities::{Capabilities, Level};
use super::launch::KernelLaunch;
use super::runtime::{Function, Runtime, Value};
use crate::DeviceKind;
use crate::backend::{Address, Backend, DeviceInfo, Driver, Queue};
use crate::cache::Cache;
use crate::error::{Error, Result, ensure, error};

const BUILD_OPTIONS: &str = "-cl-std=CL1.2 -w";
/// Without it a quotient may be off by 2.5 units in the last place, which changes how a quantiser rounds.
const EXACT_DIVISION: &str = " -cl-fp32-correctly-rounded-divide-sqrt";

struct OpenCl {
    context: Context,
    info: DeviceInfo,
    capabilities: Capabilities,
    device: Device,
    build_options: String,
    /// Only for processors, whose builds take turns: Oclgrind crashes otherwise, and PoCL gains nothing.
    build_turn: Option<Mutex<()>>,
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

/// Every device of every platform, GPUs first.
fn devices() -> Vec<Device> {
    let platforms = opencl3::platform::get_platforms().unwrap_or_default();
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let mut devices: Vec<_> = ids.map(Device::new).collect();
    devices.sort_by_key(|device| !is_gpu(device));
    devices
}

pub(crate) fn count() -> usize {
    devices().len()
}

pub(crate) fn open(index: usize) -> Result<Arc<dyn Backend>> {
    let devices = devices();
    ensure!(
        DeviceUnavailable: !devices.is_empty(),
        "opencl: no loader or no driver was found; install a loader (ocl-icd-libopencl1) and your GPU's driver, or \
         PoCL (pocl-opencl-icd) for the processor"
    );
    let missing =
        || error!(DeviceUnavailable, "there is no opencl:{index}; the loader lists {} devices", devices.len());
    describe(devices.get(index).ok_or_else(missing)?, index).map(Gpu::over).map_err(failure)
}

/// The number of the fastest GPU, unless a processor with `cpu_threads` is faster still. Nothing is opened.
pub(crate) fn fastest_gpu(cpu_threads: usize) -> Option<usize> {
    let rating = |device: &Device| {
        Ok::<_, ClError>(peak_flops(device.vendor_id()?, device.max_compute_units()?, device.max_clock_frequency()?))
    };
    fastest(devices().iter().take_while(|device| is_gpu(device)).map(|gpu| rating(gpu).unwrap_or(0.0)), cpu_threads)
}

fn fastest(gpu_flops: impl Iterator<Item = f64>, cpu_threads: usize) -> Option<usize> {
    /// Eight multiply-adds in each cycle at 3 GHz. Most cores do twice that, and have two threads.
    const THREAD_FLOPS: f64 = 48e9;
    let faster = gpu_flops.enumerate().filter(|&(_, flops)| flops > cpu_threads as f64 * THREAD_FLOPS);
    faster.min_by(|a, b| b.1.total_cmp(&a.1)).map(|(index, _)| index)
}

/// A GPU's operations each second in f32. OpenCL does not tell how wide a compute unit is, but its maker does.
fn peak_flops(vendor: u32, units: u32, megahertz: u32) -> f64 {
    const AMD: u32 = 0x1002;
    const APPLE: u32 = 0x102_7f00;
    const INTEL: u32 = 0x8086;
    const NVIDIA: u32 = 0x10de;
    let lanes = match vendor {
        INTEL => 8.0,
        AMD => 64.0,
        NVIDIA | APPLE => 128.0,
        _ => 32.0,
    };
    2e6 * lanes * f64::from(units) * f64::from(megahertz)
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
        max_threads: device
            .max_work_item_sizes()?
            .into_iter()
            .take(1)
            .fold(device.max_work_group_size()?.min(1024), usize::min),
        unit_threads: 2048,
        static_shared: shared.min(48 << 10),
        shared: shared.min(48 << 10),
        largest_allocation: Some(device.max_mem_alloc_size()? as usize),
        has_f64,
        allows_tf32: false,
        l2_bytes: device.global_mem_cache_size()? as usize,
        clock,
        // OpenCL does not tell; a byte for every twenty operations is usual.
        bandwidth: (units * lanes) as f64 * clock / 10.0,
        lanes,
        f64_penalty: 2,
        tensor_lanes: 0,
        l2_bytes_per_cycle: 0,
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
    };
    let divides_exactly = device.single_fp_config()? & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
    let context = Context::from_device(device)?;
    Ok(OpenCl {
        service: CommandQueue::create_default(&context, 0)?,
        context,
        info,
        capabilities,
        device: *device,
        build_options: [BUILD_OPTIONS, if divides_exactly { EXACT_DIVISION } else { "" }].concat(),
        build_turn: (device.dev_type()? & CL_DEVICE_TYPE_CPU != 0).then(Mutex::default),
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
        let _turn = self.build_turn.as_ref().map(|turn| turn.lock().unwrap_or_else(PoisonError::into_inner));
        let options = &self.build_options;
        let key = format!("{} {:?} {options}\n{source}", self.info.model, self.info.capabilities);
        let binary = self.cache.as_ref().and_then(|cache| cache.load(&key));
        let from_binary =
            |binary: Vec<u8>| Program::create_and_build_from_binary(&self.context, &[&binary], options).ok();
        let program = match binary.and_then(from_binary) {
            Some(program) => program,
            None => {
                let program = Program::create_and_build_from_source(&self.context, source, options)
                    .map_err(|log| renumbered(&log, source))
                    .map_err(|log| error!(Compilation, "{name} did not compile for {}:\n{log}", self.info.model))?;
                if let Some(cache) = &self.cache {
                    program.get_binaries().iter().flatten().take(1).for_each(|binary| cache.store(&key, binary));
                }
                program
            }
        };
        let kernel = Kernel::create(&program, name).map_err(failure)?;
        let max_threads = kernel.get_work_group_size(self.device.id()).map_err(failure)?.max(1);
        Ok(Box::new(OpenClFunction { kernel: Mutex::new(kernel), max_threads }))
    }
}

struct OpenClFunction {
    /// Arguments are set on the kernel object, so launches take turns.
    kernel: Mutex<Kernel>,
    max_threads: usize,
}

impl Function for OpenClFunction {
    fn max_threads(&self) -> usize {
        self.max_threads
    }

    unsafe fn launch(
        &self,
        queue: Queue,
        launch: &KernelLaunch,
        values: &mut dyn Iterator<Item = Value<'_>>,
    ) -> Result<()> {
        let kernel = self.kernel.lock().unwrap_or_else(PoisonError::into_inner);
        let mut indices = 0..;
        let mut index = || indices.next().unwrap_or_default();
        let (global, local) = (launch.blocks * launch.threads, launch.threads);
        // SAFETY: `values` match the kernel's parameters, of which a pointer is a buffer and a byte offset. The lock
        // keeps them set until the launch has copied them.
        let queued = unsafe {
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
        };
        queued.map_err(|cause| match self.max_threads {
            limit if local > limit => {
                error!(Unsupported, "{} has {local} threads in a block, but this device allows it {limit}", launch.name)
            }
            _ => cause,
        })
    }
}

impl Driver for OpenCl {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (name, limit) = (&self.info.name, self.capabilities.largest_allocation.unwrap_or(usize::MAX));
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
        // SAFETY: the target is writable for the length of `source`, and the call blocks until that has been read.
        forget(unsafe {
            queues::enqueue_write_buffer(queue, buffer, CL_BLOCKING, target.offset, source.len(), data, 0, null())
        })
    }

    unsafe fn read(&self, queue: Queue, source: Address, target: &mut [u8]) -> Result<()> {
        let (queue, buffer, data) = (handle(queue.0), handle(source.buffer), target.as_mut_ptr().cast());
        // SAFETY: the source is readable for the length of `target`, and the call blocks until that is filled.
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
    use super::{fastest, peak_flops};

    #[test]
    fn auto_takes_the_fastest_gpu_unless_the_processor_beats_it() {
        let (uhd_630, radeon_6600) = (peak_flops(0x8086, 24, 1150), peak_flops(0x1002, 28, 2490));
        let desktop_graphics = peak_flops(0x1002, 2, 2200);
        assert_eq!(fastest([uhd_630].into_iter(), 12), None);
        assert_eq!(fastest([uhd_630].into_iter(), 2), Some(0));
        assert_eq!(fastest([desktop_graphics].into_iter(), 32), None);
        assert_eq!(fastest([uhd_630, radeon_6600, radeon_6600].into_iter(), 4), Some(1));
    }

    #[test]
    fn messages_count_the_lines_of_the_kernels_own_file() {
        let log = super::renumbered("log: <kernel>:5:14: error\n<kernel>:2:1: note", "a\nb\n#line 1\nc\nd");
        assert_eq!(log, "log: <kernel>:2:14: error\n<kernel>:2:1: note");
    }
}

//! The CUDA runtime: the driver and NVRTC, both loaded when a device is first opened.

#![allow(unsafe_code)]

mod api;
mod context;
mod event;
mod function;
mod heap;
pub(super) mod nvrtc;
mod upload;

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Instant;

use self::api::{Api, CAPTURE_RELAXED, Lack, STREAM_NON_BLOCKING, api, call};
use self::context::{Context, handle};
use self::function::CudaFunction;
use self::heap::Heap;
use self::nvrtc::Nvrtc;
use self::upload::Uploader;
use super::Gpu;
use super::capabilities::{Capabilities, Level, card_rates};
use super::runtime::{Function, Runtime};
use crate::backend::{Address, Backend, DeviceInfo, Driver, Graph, Queue};
use crate::cache::Cache;
use crate::error::{Result, ensure, error};
use crate::log::log;
use crate::{DeviceKind, ErrorKind};

struct Cuda {
    context: Context,
    info: DeviceInfo,
    capabilities: Capabilities,
    nvrtc: Nvrtc,
    architecture: String,
    starts_early: bool,
    cache: Cache,
    /// Zeroes new memory, apart from every stream that may be busy or capturing.
    service: Queue,
    heap: Heap,
    uploader: Uploader,
}

/// The card of the calling thread's context, or the first if it has none.
pub(crate) fn current_index() -> Result<usize> {
    context::current_card(api()?).map(|card| card as usize)
}

/// The number of cards. A driver that is installed but cannot be used is an error.
pub(crate) fn count() -> Result<usize> {
    let mut count = 0;
    match api() {
        // SAFETY: the pointer is to a local.
        Ok(api) => unsafe { call!(api, cuDeviceGetCount(&mut count)) }.map(|()| count as usize),
        Err(Lack::NoCard(_)) => Ok(0),
        Err(Lack::Unusable(error)) => Err(error),
    }
}

pub(crate) fn open(index: usize, cap: Option<&str>) -> Result<Arc<dyn Backend>> {
    let (api, count) = (api()?, count()?);
    ensure!(DeviceUnavailable: index < count, "there is no cuda:{index}; the driver lists {count} cards");
    let (mut device, mut version, mut memory, mut model) = (0, 0, 0, [0u8; 256]);
    // SAFETY: every pointer is to a local, and the name's buffer has the stated length.
    unsafe {
        call!(api, cuDeviceGet(&mut device, index as c_int))?;
        call!(api, cuDriverGetVersion(&mut version))?;
        call!(api, cuDeviceTotalMem_v2(&mut memory, device))?;
        call!(api, cuDeviceGetName(model.as_mut_ptr().cast(), model.len() as c_int, device))?;
    }
    let model = CStr::from_bytes_until_nul(&model).unwrap_or_default().to_string_lossy().into_owned();
    let (compute, capabilities) = describe(api, device, &model, cap)?;
    let nvrtc = Nvrtc::find(version as usize / 1000, compute)?;
    let architecture = format!("sm_{}{}", nvrtc.target, if capabilities.level == Level::Sm90 { "a" } else { "" });
    let (major, minor) = nvrtc.version;
    let cores = match capabilities.level {
        Level::Sm90 => "tensor cores (wgmma, TMA, mma.sync)",
        Level::Sm80 => "tensor cores (mma.sync)",
        _ => "portable kernels",
    };
    let mut facts = vec![
        architecture.clone(),
        format!("{} multiprocessors", capabilities.units),
        cores.into(),
        format!("NVRTC {major}.{minor}"),
    ];
    facts.extend((!capabilities.allows_tf32).then(|| "no TF32 (NVIDIA_TF32_OVERRIDE=0)".into()));
    let info = DeviceInfo {
        kind: DeviceKind::Cuda,
        name: cap.map_or(format!("cuda:{index}"), |cap| format!("cuda:{index}@{cap}")),
        model,
        memory: Some(memory),
        capabilities: facts,
    };
    // Graphs can hold such launches from CUDA 12.3 on.
    let starts_early = capabilities.level == Level::Sm90 && version >= 12_030;
    let context = Context::retain(api, device)?;
    let (service, cache) = (new_stream(context)?, Cache::open("cuda-v1"));
    let (heap, uploader) = (Heap::new(context, memory), Uploader::new(context));
    Ok(Gpu::over(Cuda {
        context,
        info,
        capabilities,
        nvrtc,
        architecture,
        starts_early,
        cache,
        service,
        heap,
        uploader,
    }))
}

/// The compute capability, such as 90, and what engines may use.
fn describe(api: &Api, device: c_int, model: &str, cap: Option<&str>) -> Result<(usize, Capabilities)> {
    const MAX_THREADS: c_int = 1;
    const STATIC_SHARED: c_int = 8;
    const CLOCK_KHZ: c_int = 13;
    const MULTIPROCESSORS: c_int = 16;
    const MEMORY_CLOCK_KHZ: c_int = 36;
    const BUS_BITS: c_int = 37;
    const L2_BYTES: c_int = 38;
    const UNIT_THREADS: c_int = 39;
    const MAJOR: c_int = 75;
    const MINOR: c_int = 76;
    const F64_PENALTY: c_int = 87;
    const OPT_IN_SHARED: c_int = 97;
    // The share of the rated clock and bandwidth that lasts under load.
    const SUSTAINED: f64 = 0.89;

    let attribute = |id| {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api, cuDeviceGetAttribute(&mut value, id, device)) }.map(|()| value as usize)
    };
    let compute = 10 * attribute(MAJOR)? + attribute(MINOR)?;
    let level = match (compute, cap) {
        (..80, _) | (_, Some("portable")) => Level::Cuda,
        (90, None) => Level::Sm90,
        _ => Level::Sm80,
    };
    let transfers = 2e3 * attribute(MEMORY_CLOCK_KHZ)? as f64;
    let [lanes, tensor_lanes, l2_bytes_per_cycle] = card_rates(compute, model);
    let capabilities = Capabilities {
        level,
        units: attribute(MULTIPROCESSORS)?,
        max_threads: attribute(MAX_THREADS)?,
        unit_threads: attribute(UNIT_THREADS)?,
        static_shared: attribute(STATIC_SHARED)?,
        shared: attribute(OPT_IN_SHARED)?,
        largest_allocation: None,
        has_f64: true,
        allows_tf32: std::env::var("NVIDIA_TF32_OVERRIDE").ok().is_none_or(|value| value.trim() != "0"),
        l2_bytes: attribute(L2_BYTES)?,
        clock: SUSTAINED * 1e3 * attribute(CLOCK_KHZ)? as f64,
        bandwidth: (SUSTAINED * transfers * attribute(BUS_BITS)? as f64 / 8.0).max(1e10),
        lanes,
        f64_penalty: attribute(F64_PENALTY)?.max(1),
        tensor_lanes,
        l2_bytes_per_cycle,
    };
    Ok((compute, capabilities))
}

fn new_stream(context: Context) -> Result<Queue> {
    let mut stream = null_mut();
    // SAFETY: the pointer is to a local.
    context.enter_relaxed(|api| unsafe { call!(api, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)) })?;
    Ok(Queue(stream.expose_provenance()))
}

/// # Safety
/// `new_stream` returned `queue`, and nothing will use it again.
unsafe fn destroy_stream(context: Context, queue: Queue) {
    // SAFETY: the stream is live, and the driver lets its work finish.
    let _ = context.enter_relaxed(|api| unsafe { call!(api, cuStreamDestroy_v2(handle(queue.0))) });
}

impl Cuda {
    fn take(&self, bytes: usize, queue: Option<Queue>) -> Result<Address> {
        match self.heap.take(bytes, queue) {
            Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                Err(error!(OutOfMemory, "{} has no room for {bytes} bytes", self.info.name))
            }
            taken => taken.map(|pointer| Address { buffer: 0, offset: pointer }),
        }
    }
}

impl Runtime for Cuda {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn load(&self, name: &str, source: &str) -> Result<Box<dyn Function>> {
        let key = format!("{:?} {}\n{source}", self.nvrtc.version, self.architecture);
        let cubin = match self.cache.load(&key) {
            Some(cubin) => cubin,
            None => {
                let start = Instant::now();
                let cubin = self.nvrtc.compile(name, source, &self.architecture)?.cubin;
                log(format_args!("{name} took {:.0?} to compile", start.elapsed()));
                self.cache.store(&key, &cubin);
                cubin
            }
        };
        Ok(Box::new(CudaFunction::load(self.context, name, &cubin, self.capabilities.shared, self.starts_early)?))
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn is_lost(&self) -> bool {
        self.context.was_reset()
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        let (address, service) = (self.take(bytes, None)?, handle(self.service.0));
        // SAFETY: only the new block is written, and it is released if that fails.
        unsafe {
            let zeroed = self.context.enter_relaxed(|api| {
                call!(api, cuMemsetD8Async(address.offset, 0, bytes, service))?;
                call!(api, cuStreamSynchronize(service))
            });
            zeroed.map(|()| address).inspect_err(|_| self.heap.release(address.offset))
        }
    }

    fn allocate_on(&self, queue: Queue, bytes: usize) -> Result<Address> {
        self.take(bytes, Some(queue))
    }

    unsafe fn free(&self, address: Address, _bytes: usize) {
        // SAFETY: both ways to allocate take from the heap, and `Driver::free` rules out new uses.
        unsafe { self.heap.release(address.offset) }
    }

    unsafe fn recycle(&self, address: Address, bytes: usize) {
        // SAFETY: as in `free`, and the heap watches every queue from `create_queue` until it is idle.
        unsafe { self.heap.keep(address.offset, bytes) }
    }

    fn create_queue(&self) -> Result<Queue> {
        new_stream(self.context).inspect(|&queue| self.heap.watch(queue))
    }

    unsafe fn destroy_queue(&self, queue: Queue) {
        let _ = self.synchronize(queue);
        self.heap.unwatch(queue);
        // SAFETY: `create_queue` had it from `new_stream`, and the heap no longer records events on it.
        unsafe { destroy_stream(self.context, queue) }
    }

    unsafe fn write(&self, queue: Queue, target: Address, source: &[u8]) -> Result<()> {
        // SAFETY: the target is writable now, and freeing it waits for the queue.
        unsafe { self.uploader.write(queue, target.offset, source) }
    }

    unsafe fn read(&self, queue: Queue, source: Address, target: &mut [u8]) -> Result<()> {
        // SAFETY: `source` is readable for the length of `target`, and the wait below ends the copy within the borrow.
        self.context.enter_relaxed(|api| unsafe {
            call!(api, cuMemcpyDtoHAsync_v2(target.as_mut_ptr(), source.offset, target.len(), handle(queue.0)))
        })?;
        self.synchronize(queue)
    }

    unsafe fn pin(&self, pages: &mut [u8]) -> bool {
        // SAFETY: the pages stay allocated for as long as they are registered.
        let pin = |api: &Api| unsafe { call!(api, cuMemHostRegister_v2(pages.as_mut_ptr(), pages.len(), 0)) };
        self.context.enter_relaxed(pin).is_ok()
    }

    unsafe fn unpin(&self, pages: &mut [u8]) {
        // SAFETY: they are registered and idle. After a reset they no longer are, and nothing is called.
        let _ = self.context.enter_relaxed(|api| unsafe { call!(api, cuMemHostUnregister(pages.as_mut_ptr())) });
    }

    fn synchronize(&self, queue: Queue) -> Result<()> {
        // SAFETY: the queue is live.
        self.context.enter_relaxed(|api| unsafe { call!(api, cuStreamSynchronize(handle(queue.0))) })
    }

    fn capture(&self, launches: &dyn Fn(Queue) -> Result<()>) -> Result<Option<Box<dyn Graph>>> {
        let queue = new_stream(self.context)?;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is this call's own, its capture always ends, and the graph is destroyed once.
        let captured = self.context.enter_relaxed(|api| unsafe {
            call!(api, cuStreamBeginCapture_v2(handle(queue.0), CAPTURE_RELAXED))?;
            let launched = launches(queue);
            let ended = call!(api, cuStreamEndCapture(handle(queue.0), &mut graph));
            let made =
                launched.and(ended).and_then(|()| call!(api, cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            (api.cuGraphDestroy)(graph);
            made
        });
        // SAFETY: nothing else has seen the stream.
        unsafe { destroy_stream(self.context, queue) };
        captured?;
        Ok(Some(Box::new(CudaGraph { context: self.context, executable: executable.expose_provenance() })))
    }
}

struct CudaGraph {
    context: Context,
    executable: usize,
}

impl Graph for CudaGraph {
    unsafe fn launch(&self, queue: Queue) -> Result<()> {
        // SAFETY: the graph lives as long as `self`, and `Graph::launch` requires its memory to be valid.
        self.context.enter(|api| unsafe { call!(api, cuGraphLaunch(handle(self.executable), handle(queue.0))) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and the driver lets launches under way finish.
        let _ = self.context.enter_relaxed(|api| unsafe { call!(api, cuGraphExecDestroy(handle(self.executable))) });
    }
}

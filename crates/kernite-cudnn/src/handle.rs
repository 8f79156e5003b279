//! Handles: a device, the caller's streams, and the plans made so far.

use std::ffi::{c_int, c_void};
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use kernite::op::Operation;
use kernite::{AnyPlan, DType, Device, DeviceKind, Plan, PlanCache, Stream, TensorDesc, log};

use crate::ffi::{In, Out, Owned, store, variant};
use crate::operands::{Lane, Operand, Operands, Workspace};
use crate::status::{Result, SUCCESS, Status, guard, lock};
use crate::{ahead, version};

/// Streams whose scratch a handle keeps, since a graph captured on one may still use it.
const KEPT_STREAMS: usize = 256;

pub struct Handle {
    pub device: Device,
    plans: PlanCache,
    /// The current one is last.
    lanes: Mutex<Vec<(usize, Arc<Lane>)>>,
}

/// What a handle looks plans up by.
pub trait Key: Hash + Eq + Clone + Send + 'static {}

impl<K: Hash + Eq + Clone + Send + 'static> Key for K {}

impl In<Handle> {
    pub fn open(&self) -> Result<&Handle> {
        self.get("the handle")
    }
}

impl Handle {
    fn new() -> Result<Self> {
        version::reported()?;
        let device = open_device(&std::env::var("KERNITE_DEVICE").unwrap_or_default())?;
        log(format_args!("a new handle on {} ({})", device.name(), device.model()));
        let handle = Self { device, plans: PlanCache::new(), lanes: Mutex::default() };
        handle.set_stream(std::ptr::null_mut())?;
        Ok(handle)
    }

    fn set_stream(&self, stream: *mut c_void) -> Result {
        let (mut lanes, address) = (lock(&self.lanes), stream.expose_provenance());
        let lane = match (lanes.iter().rposition(|&(known, _)| known == address), self.device.kind()) {
            (Some(index), _) => lanes.remove(index).1,
            // SAFETY: cuDNN's callers keep a stream alive while a handle works on it.
            (None, DeviceKind::Cuda) => Lane::new(unsafe { Stream::from_cuda(&self.device, stream)? }),
            // Elsewhere a call is done when it returns, so one stream serves under every name.
            (None, _) => match lanes.pop() {
                Some((_, lane)) => lane,
                None => Lane::new(Stream::new(&self.device)?),
            },
        };
        if lanes.len() == KEPT_STREAMS {
            lanes.remove(0);
        }
        lanes.push((address, lane));
        Ok(())
    }

    fn current(&self) -> (usize, Arc<Lane>) {
        lock(&self.lanes).last().cloned().expect("a handle starts with a stream")
    }

    pub fn lane(&self) -> Arc<Lane> {
        self.current().1
    }

    /// `make(self, key)`, computed once. `make` captures nothing, so its type and the key decide the result.
    pub fn cached<K: Key, V: Clone + Send + 'static, F>(&self, key: &K, make: F) -> Result<V>
    where
        F: FnOnce(&Self, &K) -> Result<V> + 'static,
    {
        let made = || make(self, key).map(|value| (PhantomData::<fn() -> F>, value));
        self.plans.get_or_make(key, made).map(|(_, value)| value)
    }

    /// The cost model's plan for the operation that `build` makes of `key`.
    pub fn plan<K: Key, O: Operation + 'static>(
        &self,
        key: &K,
        build: impl FnOnce(&K) -> Result<O> + 'static,
    ) -> Result<Plan<O>> {
        self.cached(key, |handle, key| Ok(handle.device.plan(&build(key)?)?))
    }

    /// As [`plan`](Self::plan), for a backward pass whose size is asked for before it runs.
    pub fn gradient<O: Operation + Key>(&self, operation: &O) -> Result<Plan<O>>
    where
        Plan<O>: Into<AnyPlan>,
    {
        self.cached(operation, |handle, operation| {
            let plan = handle.device.plan(operation)?;
            let erased: AnyPlan = plan.clone().into();
            ahead::if_training(&handle.device, move || Ok(erased.prepare()?));
            Ok(plan)
        })
    }

    /// Copies numbers from the host to the start of `workspace`, which is left with the rest.
    pub fn upload(&self, workspace: &mut Workspace, name: &'static str, values: &[c_int]) -> Result<Operand> {
        let operand = workspace.take(name, &TensorDesc::new(DType::I32, &[values.len()])?)?;
        let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_ne_bytes()));
        self.run(|io| Ok(io.output(&operand, (1.0, 0.0))?.write_bytes(&io.lane.stream, &bytes)?))?;
        Ok(operand)
    }

    /// Lends `work` the caller's memory as views on the current stream.
    pub fn run(&self, work: impl FnOnce(&Operands<'_>) -> Result) -> Result {
        let lane = self.lane();
        let mut operands = Operands::new(&self.device, &lane);
        work(&operands)?;
        operands.finish()
    }
}

/// Unlike Kernite's own, this `auto` never takes OpenCL, and a bare `cuda` is the calling thread's device.
fn open_device(name: &str) -> kernite::Result<Device> {
    let name = name.trim().to_ascii_lowercase();
    match name.split_at(name.find('@').unwrap_or(name.len())) {
        ("" | "auto", "") => Device::open("cuda:current").or_else(|error| {
            log(format_args!("CUDA is not available: {error}"));
            // With a card that is there but fails, the caller's pointers may be the card's, and must not go to the CPU.
            if Device::count(DeviceKind::Cuda)? == 0 { Device::open("cpu") } else { Err(error) }
        }),
        ("cuda", cap) => Device::open(&format!("cuda:current{cap}")),
        _ => Device::open(&name),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnCreate(place: Out<Owned<Handle>>) -> Status {
    guard(|| Owned::create(place, Handle::new))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDestroy(handle: Owned<Handle>) -> Status {
    guard(|| handle.destroy())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetStream(handle: In<Handle>, stream: *mut c_void) -> Status {
    guard(|| handle.open()?.set_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetStream(handle: In<Handle>, stream: Out<*mut c_void>) -> Status {
    guard(|| store!(stream = std::ptr::with_exposed_provenance_mut(handle.open()?.current().0)))
}

/// The error that this asks about is an overflow in NVIDIA's persistent batch norm, which ours cannot have.
#[unsafe(no_mangle)]
extern "C" fn cudnnQueryRuntimeError(handle: In<Handle>, status: Out<Status>, mode: c_int, _: *mut c_void) -> Status {
    const BLOCKING: c_int = 2;
    guard(|| {
        let handle = handle.open()?;
        if variant("mode", mode, 3)? == BLOCKING {
            handle.lane().stream.synchronize()?;
        }
        store!(status = SUCCESS)
    })
}

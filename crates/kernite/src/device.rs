//! Finding and opening devices.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use crate::backend::{Backend, DeviceInfo, DeviceKind};
use crate::error::{Result, error};
use crate::{Stream, cpu, gpu};

/// A processor that holds tensors and runs plans. Clones, and devices opened by the same name, are the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backend: Arc<dyn Backend>,
    stream: Stream,
}

/// Devices stay open for the life of the process, since a caller's CUDA graph may hold their kernels.
static OPEN: Mutex<Vec<(String, Device)>> = Mutex::new(Vec::new());

impl Device {
    /// Opens `"cpu"`, `"cuda:N"`, `"opencl:N"` or `"auto"`. The number may be left out, and is then 0.
    ///
    /// `auto` takes CUDA, else an OpenCL GPU that is faster than the CPU, else the CPU. `cuda:current` is the card of
    /// the calling thread's context. After `cudaDeviceReset` a card opens as a new device, and the old one only fails.
    ///
    /// A suffix caps the instructions that kernels use, which is how the slower paths are tested: `@avx2` or
    /// `@portable` for the CPU, `@sm80` or `@portable` for CUDA. `KERNITE_CAP` sets one for names that have none.
    pub fn open(name: &str) -> Result<Self> {
        let lowercase = name.trim().to_ascii_lowercase();
        if lowercase == "auto" {
            let opencl_gpu = || Self::open(&format!("opencl:{}", gpu::fastest_opencl_gpu(cpu::thread_count())?)).ok();
            return Self::open("cuda").ok().or_else(opencl_gpu).map_or_else(|| Self::open("cpu"), Ok);
        }
        let unknown = || error!(InvalidArgument, "unknown device {name:?}; expected auto, cpu, cuda[:N] or opencl[:N]");
        let (place, cap) = lowercase.split_once('@').map_or((&*lowercase, None), |(place, cap)| (place, Some(cap)));
        let (kind, index) = place.split_once(':').unwrap_or((place, "0"));
        let index = match (kind, index) {
            ("cuda", "current") => gpu::current_cuda_index()?,
            _ => index.parse().map_err(|_| unknown())?,
        };
        let caps: &[&str] = match kind {
            "cpu" if index == 0 => &["avx2", "portable"],
            "cuda" => &["sm80", "portable"],
            "opencl" => &["portable"],
            _ => return Err(unknown()),
        };
        let inherited = std::env::var("KERNITE_CAP").ok().filter(|cap| caps.contains(&cap.as_str()));
        let cap = cap.or(inherited.as_deref());
        if let Some(cap) = cap.filter(|cap| !caps.contains(cap)) {
            return Err(error!(InvalidArgument, "unknown cap {cap:?} for {kind}; expected {}", caps.join(" or ")));
        }

        let key = format!("{kind}:{index}@{cap:?}");
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|(known, device)| *known != key || !device.backend().driver().is_lost());
        if let Some((_, device)) = open.iter().find(|(known, _)| *known == key) {
            return Ok(device.clone());
        }
        let backend = match kind {
            "cpu" => cpu::open(cap)?,
            "cuda" => gpu::open_cuda(index, cap)?,
            _ => gpu::open_opencl(index)?,
        };
        let device = Self(Arc::new(Shared { stream: Stream::create(&backend)?, backend }));
        open.push((key, device.clone()));
        Ok(device)
    }

    /// Opens every device of every back end. A back end with none gives one error, which says why and what to do.
    pub fn list() -> Vec<Result<Self>> {
        let of_kind = |(kind, name)| {
            (0..Self::count(kind).unwrap_or(0).max(1)).map(move |index| Self::open(&format!("{name}:{index}")))
        };
        let kinds = [(DeviceKind::Cpu, "cpu"), (DeviceKind::Cuda, "cuda"), (DeviceKind::OpenCl, "opencl")];
        kinds.into_iter().flat_map(of_kind).collect()
    }

    /// The number of devices of one back end, none of which is opened.
    ///
    /// It is 0 without a driver. A driver that is there but cannot be used, such as one that is too old, is an error.
    pub fn count(kind: DeviceKind) -> Result<usize> {
        match kind {
            DeviceKind::Cpu => Ok(1),
            DeviceKind::Cuda => gpu::count_cuda(),
            DeviceKind::OpenCl => Ok(gpu::count_opencl()),
        }
    }

    /// The back end.
    pub fn kind(&self) -> DeviceKind {
        self.info().kind
    }

    /// The name that opens this device, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// The maker's name for it.
    pub fn model(&self) -> &str {
        &self.info().model
    }

    /// Its memory in bytes, where that is known. The CPU's is what this process may use, within any limit set on it.
    pub fn memory(&self) -> Option<usize> {
        self.info().memory
    }

    /// The most bytes in one tensor. An OpenCL driver may allow as little as a quarter of [`memory`](Self::memory).
    pub fn largest_allocation(&self) -> Option<usize> {
        self.0.backend.largest_allocation().or(self.memory())
    }

    /// The most threads that a block of a [custom kernel](crate::custom) may have.
    pub fn max_block_threads(&self) -> usize {
        self.0.backend.max_block_threads()
    }

    /// What kernels can use on it, in words for people.
    pub fn capabilities(&self) -> &[String] {
        &self.info().capabilities
    }

    /// The stream that `run` and host transfers use unless told otherwise.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.0.backend
    }

    fn info(&self) -> &DeviceInfo {
        self.0.backend.driver().info()
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name())
    }
}

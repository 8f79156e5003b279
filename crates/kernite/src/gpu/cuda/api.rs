//! The few functions of the CUDA driver that Kernite calls, looked up at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use crate::error::{Error, Result, error};

pub(super) type Handle = *mut c_void;

/// Declares a table of C functions that return a status, and its loader.
macro_rules! function_table {
    ($table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        #[expect(non_snake_case, reason = "the C names")]
        pub(in crate::gpu) struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> std::ffi::c_int,)*
            _library: libloading::Library,
        }

        impl $table {
            fn load(path: &std::ffi::OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: NVIDIA's libraries are safe to load, and these are their functions' declared types.
                unsafe {
                    let library = libloading::Library::new(path)?;
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* _library: library })
                }
            }
        }
    };
}

pub(super) use function_table;

// What every driver has, however old.
function_table!(Probe {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
});

function_table!(Api {
    cuDriverGetVersion(*mut c_int);
    cuGetErrorString(c_int, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxGetId(Handle, *mut u64);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuMemHostAlloc(*mut Handle, usize, c_uint);
    cuMemHostRegister_v2(*mut u8, usize, c_uint);
    cuMemHostUnregister(*mut u8);
    cuMemsetD8Async(usize, u8, usize, Handle);
    cuMemcpyHtoDAsync_v2(usize, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuEventCreate(*mut Handle, c_uint);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuEventDestroy_v2(Handle);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamBeginCapture_v2(Handle, c_int);
    cuStreamEndCapture(Handle, *mut Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphDestroy(Handle);
    cuGraphExecDestroy(Handle);
    cuModuleLoadData(*mut Handle, *const u8);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_int, Handle);
    cuFuncSetAttribute(Handle, c_int, c_int);
    cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *mut c_void, *mut *mut c_void);
    cuTensorMapEncodeTiled(
        *mut EncodedMap, c_int, u32, usize, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int
    );
    cuTensorMapEncodeIm2col(
        *mut EncodedMap, c_int, u32, usize, *const u64, *const u64, *const c_int, *const c_int, u32, u32, *const u32,
        c_int, c_int, c_int, c_int
    );
});

#[repr(C)]
pub(in crate::gpu) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

#[repr(C, align(8))]
pub(in crate::gpu) struct LaunchAttribute {
    pub id: [c_int; 2],
    pub value: [c_int; 16],
}

#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub(in crate::gpu) struct EncodedMap(pub [u8; 128]);

pub(super) const OUT_OF_MEMORY: c_int = 2;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CAPTURE_RELAXED: c_int = 2;

/// Why there is no driver to call.
#[derive(Clone)]
pub(super) enum Lack {
    /// No driver is installed, or it sees no card. Then nothing in the process can hold device memory.
    NoCard(Error),
    Unusable(Error),
}

impl From<Lack> for Error {
    fn from((Lack::NoCard(error) | Lack::Unusable(error)): Lack) -> Self {
        error
    }
}

/// The driver, loaded and initialised once.
pub(super) fn api() -> Result<&'static Api, Lack> {
    static API: OnceLock<Result<Api, Lack>> = OnceLock::new();
    API.get_or_init(load).as_ref().map_err(Lack::clone)
}

fn load() -> Result<Api, Lack> {
    const STUB_LIBRARY: c_int = 34;
    const NO_DEVICE: c_int = 100;
    const OLDEST_VERSION: c_int = 12_000;
    const REMEDY: &str = "install NVIDIA's driver, 525 or later";
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let no_card = |cause: String| Lack::NoCard(error!(DeviceUnavailable, "cuda: {cause}"));
    let unusable = |cause: String| Lack::Unusable(error!(DeviceUnavailable, "cuda: {cause}"));

    let probe = Probe::load(name.as_ref()).map_err(|_| no_card(format!("{name} is missing; {REMEDY}")))?;
    // A driver that has started threads must not be unloaded.
    let (probe, mut version) = (ManuallyDrop::new(probe), 0);
    // SAFETY: the only pointer is to a local.
    let (_, status) = unsafe { ((probe.cuDriverGetVersion)(&mut version), (probe.cuInit)(0)) };
    let advice = "check that `nvidia-smi` lists a card, and CUDA_VISIBLE_DEVICES";
    match status {
        STUB_LIBRARY => return Err(no_card(format!("{name} is the toolkit's stub; {REMEDY}"))),
        NO_DEVICE => return Err(no_card(format!("the driver finds no card; {advice}"))),
        _ => {}
    }
    let driver = format!("the driver for CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST_VERSION {
        return Err(unusable(format!("{driver} is too old, since Kernite needs CUDA 12.0; {REMEDY}")));
    }
    let api = Api::load(name.as_ref()).map_err(|cause| unusable(format!("{driver} is incomplete: {cause}")))?;
    api.check("cuInit", status).map_err(|cause| unusable(format!("{cause}, with {driver}; {advice}")))?;
    Ok(api)
}

impl Api {
    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver sets `text` to a static string, or to null.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }.to_string_lossy()
        };
        Err(match status {
            OUT_OF_MEMORY => error!(OutOfMemory, "{function} failed: {text}"),
            _ => error!(Driver, "{function} failed: {text} ({status})"),
        })
    }
}

/// Calls a driver function and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($function), ($api.$function)($($argument),*))
    };
}

pub(super) use call;

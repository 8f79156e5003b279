//! The few functions of the CUDA driver that Kernite calls, looked up at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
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

function_table!(Api {
    cuInit(c_uint);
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
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemAlloc_v2(*mut usize, usize);
    cuMemFree_v2(usize);
    cuMemsetD8Async(usize, u8, usize, Handle);
    cuMemcpyHtoDAsync_v2(usize, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, usize, usize, Handle);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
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
    cuTensorMapEncodeTiled(*mut EncodedMap, c_int, u32, usize, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int);
    cuTensorMapEncodeIm2col(*mut EncodedMap, c_int, u32, usize, *const u64, *const u64, *const c_int, *const c_int, u32, u32, *const u32, c_int, c_int, c_int, c_int);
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

/// The driver, loaded and initialised once.
pub(super) fn api() -> Result<&'static Api> {
    static API: OnceLock<Result<Api>> = OnceLock::new();
    let load = || {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        let api = Api::load(name.as_ref()).map_err(|_| {
            error!(DeviceUnavailable, "cuda: {name} is missing or too old; install NVIDIA's driver, 525 or later")
        })?;
        // SAFETY: the call takes no pointer.
        api.check("cuInit", unsafe { (api.cuInit)(0) }).map_err(|cause| {
            error!(DeviceUnavailable, "cuda: {cause}; check that `nvidia-smi` lists a card, and CUDA_VISIBLE_DEVICES")
        })?;
        Ok(api)
    };
    API.get_or_init(load).as_ref().map_err(Error::clone)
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

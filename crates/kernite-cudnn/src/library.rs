//! Versions, error messages and the callback.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::callback::{self, Callback, Listener};
use crate::ffi::{Out, store, variant};
use crate::status::{SUCCESS, Status, guard, take_last_error};
use crate::version;

/// This call cannot fail, so a bad setting is left for `cudnnGetProperty` and `cudnnCreate` to report.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetVersion() -> usize {
    let [major, minor, patch] = version::reported().unwrap_or(version::OWN);
    (major * 10_000 + minor * 100 + patch) as usize
}

/// No CUDA runtime is linked. Clients compare this with their own, so it is that of cuDNN's own build.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetCudartVersion() -> usize {
    13_000
}

/// Compute capability 12.1, the newest that cuDNN 9.29 knows.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetMaxDeviceVersion() -> usize {
    1210
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetProperty(property: c_int, value: Out<c_int>) -> Status {
    guard(|| store!(value = version::reported()?[variant("the property", property, 3)? as usize]))
}

/// There are no sub-libraries that could disagree.
macro_rules! version_checks {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            SUCCESS
        }
    )*};
}

version_checks! {
    cudnnGraphVersionCheck cudnnOpsVersionCheck cudnnCnnVersionCheck cudnnAdvVersionCheck
    cudnnSubquadraticOpsVersionCheck
}

/// A status that this library never returns goes by the name of its category.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetErrorString(status: Status) -> *const c_char {
    let name: &CStr = match status {
        0 => c"CUDNN_STATUS_SUCCESS",
        1001 => c"CUDNN_STATUS_NOT_INITIALIZED",
        2000..3000 => c"CUDNN_STATUS_BAD_PARAM",
        3000..4000 => c"CUDNN_STATUS_NOT_SUPPORTED",
        4003 => c"CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        4004 => c"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        4000..5000 => c"CUDNN_STATUS_INTERNAL_ERROR",
        5000..6000 => c"CUDNN_STATUS_EXECUTION_FAILED",
        _ => c"CUDNN_UNKNOWN_STATUS",
    };
    name.as_ptr()
}

/// Gives this thread's last error, cut to fit, and forgets it.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetLastErrorString(message: Out<u8>, size: usize) {
    if size > 0 && message.check("message").is_ok() {
        message.write(take_last_error().bytes().take(size - 1).chain([0]));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetCallback(mask: c_uint, data: *mut c_void, function: Option<Callback>) -> Status {
    callback::set(Listener { mask, data: data.expose_provenance(), function });
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCallback(mask: Out<c_uint>, data: Out<*mut c_void>, function: Out<Option<Callback>>) -> Status {
    let set = callback::get();
    guard(|| store!(mask = set.mask, data = std::ptr::with_exposed_provenance_mut(set.data), function = set.function))
}

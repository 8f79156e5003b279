//! Versions and error messages.

use std::ffi::{CStr, c_char, c_int};

use crate::ffi::{Out, store, variant};
use crate::status::{SUCCESS, Status, guard, take_last_error};

/// The release of cuDNN whose API this is: major, minor and patch.
const VERSION: [c_int; 3] = [9, 19, 1];

#[unsafe(no_mangle)]
extern "C" fn cudnnGetVersion() -> usize {
    (VERSION[0] * 10_000 + VERSION[1] * 100 + VERSION[2]) as usize
}

/// No CUDA runtime is linked. Clients compare this with their own, so it is that of the release above.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetCudartVersion() -> usize {
    13_000
}

/// Compute capability 12.1, the newest that the release above knows.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetMaxDeviceVersion() -> usize {
    1210
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetProperty(property: c_int, value: Out<c_int>) -> Status {
    guard(|| store!(value = VERSION[variant("the property", property, 3)? as usize]))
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

version_checks!(cudnnGraphVersionCheck cudnnOpsVersionCheck cudnnCnnVersionCheck cudnnAdvVersionCheck);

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

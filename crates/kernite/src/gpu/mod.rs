//! The CUDA and OpenCL back ends.

use std::sync::Arc;

use crate::backend::Backend;
use crate::error::{Result, error};

pub(crate) fn open_cuda(_index: usize, _cap: Option<&str>) -> Result<Arc<dyn Backend>> {
    Err(error!(DeviceUnavailable, "this build has no CUDA back end"))
}

pub(crate) fn open_opencl(_index: usize) -> Result<Arc<dyn Backend>> {
    Err(error!(DeviceUnavailable, "this build has no OpenCL back end"))
}

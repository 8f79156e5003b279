//! What Kernite's tests share: a naive f64 reference for every operation, and a harness that holds every engine of
//! every device to it. `docs/operations.md` lists the settings.

mod array;
#[cfg(target_os = "linux")]
mod disk;
mod fenced;
mod fuzz;
mod property;
mod random;
pub mod reference;
mod report;
mod settings;
mod trial;

pub use array::{Array, indices, rounded};
#[cfg(target_os = "linux")]
pub use disk::{Failure, fail_at_each_write};
pub use fuzz::fuzz;
pub use property::{check, devices};
pub use random::Random;
pub use trial::{Accuracy, Layout, Operand, Trial, Views};

use kernite::DType;

/// The floating-point element types.
pub const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Every element type.
pub const DTYPES: [DType; 7] = [DType::F32, DType::F64, DType::F16, DType::BF16, DType::U8, DType::I32, DType::I64];

/// Checks what `check_cuda` gave: no error and no warning. NVRTC may be missing unless `KERNITE_TEST_NVRTC` is set.
#[track_caller]
pub fn assert_compiles_as_cuda(outcome: kernite::Result<String>) {
    let is_missing = outcome.as_ref().is_err_and(|error| error.kind() == kernite::ErrorKind::DeviceUnavailable);
    if !is_missing || std::env::var_os("KERNITE_TEST_NVRTC").is_some() {
        assert_eq!(outcome.unwrap(), "");
    }
}

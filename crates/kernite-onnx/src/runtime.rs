//! What all of a session's programs share.

use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kernite::{DType, Device, DeviceKind, PlanCache};
use rustc_hash::FxHashMap;

use crate::array::Array;
use crate::error::{Error, Result, error};
use crate::lease::Lender;
use crate::read::Files;

/// How a model's f32 convolutions, products and attention are computed. Norms, softmax and sums stay in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// As the model says.
    #[default]
    F32,
    /// Tensor cores may cut their operands to 10 bits of fraction.
    Tf32,
    /// Their operands and results are stored in f16, and so is whatever is computed element by element from those.
    F16,
    /// The same in bf16.
    Bf16,
}

impl Precision {
    /// What f32 operands of products are stored as.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 | Self::Tf32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.trim().to_ascii_lowercase().as_str() {
            "f32" => Ok(Self::F32),
            "tf32" => Ok(Self::Tf32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err(error!("unknown precision {name:?}; expected f32, tf32, f16 or bf16")),
        }
    }
}

pub(crate) struct Runtime {
    pub device: Device,
    /// Computes whatever is known before a run.
    pub cpu: Device,
    pub precision: Precision,
    pub plans: PlanCache,
    pub files: Files,
    pub results: Lender,
    /// Weights that operators work out from the model's, by a text that says how.
    pub derived: Mutex<FxHashMap<String, Array>>,
}

impl Runtime {
    pub fn new(device: &Device, precision: Precision, files: Files) -> Result<Self> {
        let cpu = if device.kind() == DeviceKind::Cpu { device.clone() } else { Device::open("cpu")? };
        let (plans, results, derived) = Default::default();
        Ok(Self { device: device.clone(), cpu, precision, plans, files, results, derived })
    }

    pub fn is_on_host(&self) -> bool {
        self.device.kind() == DeviceKind::Cpu
    }
}

/// No update of this crate's shared state can be left half done, so a panic elsewhere does not spoil it.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

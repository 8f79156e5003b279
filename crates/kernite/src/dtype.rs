//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, error};

/// The element type of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// IEEE half precision. Sums are kept in f32.
    F16,
    /// The upper half of an f32. Sums are kept in f32.
    BF16,
    /// Bytes, for pixels and masks.
    U8,
    /// 32-bit integers, for labels and indices.
    I32,
    /// 64-bit integers, for labels, indices and counters.
    I64,
}

impl DType {
    const ALL: [Self; 7] = [Self::F32, Self::F64, Self::F16, Self::BF16, Self::U8, Self::I32, Self::I64];

    /// The bytes that one element takes.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Whether this is one of the floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// The type that arithmetic on this one is done in, and that statistics and optimiser state are kept in.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => Self::F32,
            Self::F64 => Self::F64,
            Self::U8 | Self::I32 | Self::I64 => Self::I64,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            error!(InvalidArgument, "unknown element type {text:?}; expected {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Copy + Default + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// Its run-time name.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, u8 => U8, i32 => I32, i64 => I64);

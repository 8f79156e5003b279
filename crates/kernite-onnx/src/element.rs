//! The types of a model's tensors, and how each is stored on a device.

use std::fmt;

use kernite::{DType, bf16, f16};

use crate::error::{Result, error};

/// The type of an array's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    /// One byte, 0 or 1.
    Bool,
}

/// Each type with its number in `TensorProto.DataType` and its name in NumPy.
const TYPES: [(ElementType, i64, &str); 13] = [
    (ElementType::F16, 10, "float16"),
    (ElementType::BF16, 16, "bfloat16"),
    (ElementType::F32, 1, "float32"),
    (ElementType::F64, 11, "float64"),
    (ElementType::I8, 3, "int8"),
    (ElementType::I16, 5, "int16"),
    (ElementType::I32, 6, "int32"),
    (ElementType::I64, 7, "int64"),
    (ElementType::U8, 2, "uint8"),
    (ElementType::U16, 4, "uint16"),
    (ElementType::U32, 12, "uint32"),
    (ElementType::U64, 13, "uint64"),
    (ElementType::Bool, 9, "bool"),
];

impl ElementType {
    /// The bytes of one element.
    pub fn size(self) -> usize {
        with_scalar!(self, T => size_of::<T>())
    }

    /// Its name in NumPy, such as `float32`.
    pub fn name(self) -> &'static str {
        TYPES[self as usize].2
    }

    /// The type of that name in NumPy.
    pub fn from_name(name: &str) -> Option<Self> {
        TYPES.iter().find(|entry| entry.2 == name).map(|entry| entry.0)
    }

    /// The type of a device's tensor that holds such elements. u64 keeps its bits in an i64.
    pub fn stored(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::U8 | Self::Bool => DType::U8,
            Self::I8 | Self::I16 | Self::U16 | Self::I32 => DType::I32,
            Self::U32 | Self::I64 | Self::U64 => DType::I64,
        }
    }

    /// The type that is stored as it is in a tensor of `dtype`.
    pub(crate) fn of(dtype: DType) -> Self {
        let plain = [Self::F16, Self::BF16, Self::F32, Self::F64, Self::U8, Self::I32];
        plain.into_iter().find(|element| element.stored() == dtype).unwrap_or(Self::I64)
    }

    /// Its number in a file.
    pub(crate) fn code(self) -> i64 {
        TYPES[self as usize].1
    }

    /// The type with this number in a file.
    pub(crate) fn from_code(code: i64) -> Result<Self> {
        let found = TYPES.iter().find(|entry| entry.1 == code).map(|entry| entry.0);
        found.ok_or_else(|| {
            let name = match code {
                8 => "string",
                14 | 15 => "complex",
                17..=20 | 24 => "an 8-bit float",
                21..=23 | 25 | 26 => "narrower than a byte",
                _ => "unknown",
            };
            error!(Unsupported: "element type {code} ({name}) is not supported")
        })
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    pub(crate) fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that an [`Array`](crate::Array) can hold. Booleans are read as `u8`.
pub trait Scalar: bytemuck::Pod + PartialOrd + Send + Sync + sealed::Number {
    /// Its element type.
    const ELEMENT: ElementType;
}

pub(crate) mod sealed {
    /// Conversions as `as` makes them.
    pub trait Number {
        fn real(self) -> f64;
        fn integer(self) -> i64;
        fn from_real(value: f64) -> Self;
        fn from_integer(value: i64) -> Self;
    }
}

macro_rules! scalars {
    ($($type:ty = $element:ident),*; $($half:ty = $half_element:ident),*) => {
        $(scalars!(@one $type, $element, |own| own, |other| other as $type);)*
        $(scalars!(@one $half, $half_element, |own| own.to_f64(), |other| <$half>::from_f64(other as f64));)*
    };
    (@one $type:ty, $element:ident, |$own:ident| $primitive:expr, |$other:ident| $converted:expr) => {
        impl Scalar for $type {
            const ELEMENT: ElementType = ElementType::$element;
        }

        impl sealed::Number for $type {
            fn real(self) -> f64 {
                let $own = self;
                $primitive as f64
            }

            fn integer(self) -> i64 {
                let $own = self;
                $primitive as i64
            }

            fn from_real($other: f64) -> Self {
                $converted
            }

            fn from_integer($other: i64) -> Self {
                $converted
            }
        }
    };
}

scalars! {
    f32 = F32, f64 = F64, i8 = I8, i16 = I16, i32 = I32, i64 = I64, u8 = U8, u16 = U16, u32 = U32, u64 = U64;
    f16 = F16, bf16 = BF16
}

/// Evaluates the body with a name for the [`Scalar`] of an element type.
macro_rules! with_scalar {
    ($element:expr, $T:ident => $body:expr) => {
        $crate::element::with_scalar!(@each $element, $T, $body, F16 = kernite::f16, BF16 = kernite::bf16, F32 = f32,
            F64 = f64, I8 = i8, I16 = i16, I32 = i32, I64 = i64, U8 = u8, U16 = u16, U32 = u32, U64 = u64, Bool = u8)
    };
    (@each $element:expr, $T:ident, $body:expr, $($name:ident = $type:ty),*) => {
        match $element {
            $($crate::element::ElementType::$name => {
                type $T = $type;
                $body
            })*
        }
    };
}

pub(crate) use with_scalar;

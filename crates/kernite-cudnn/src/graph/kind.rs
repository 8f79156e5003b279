//! The kinds of descriptor, by cuDNN's numbers.

use std::ffi::c_int;

use crate::ffi::variant;
use crate::status::{Result, failure};

macro_rules! kinds {
    ($($name:ident = $code:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($name,)*
            /// An operation that Kernite lacks, or its settings. It keeps no attributes, and its graph has no engine.
            Foreign(c_int),
        }

        impl Kind {
            fn known(code: c_int) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Foreign(code),
                }
            }

            pub fn code(self) -> c_int {
                match self {
                    $(Self::$name => $code,)*
                    Self::Foreign(code) => code,
                }
            }
        }
    };
}

kinds! {
    PointwiseSettings = 0,
    ConvolutionSettings = 1,
    Engine = 2,
    EngineConfig = 3,
    Heuristics = 4,
    Plan = 5,
    IntermediateInfo = 6,
    KnobChoice = 7,
    KnobInfo = 8,
    LayoutInfo = 9,
    ConvolutionForward = 10,
    ConvolutionBackwardFilter = 11,
    ConvolutionBackwardData = 12,
    Pointwise = 13,
    Graph = 15,
    VariantPack = 16,
    Tensor = 17,
    MatmulSettings = 18,
    Matmul = 19,
    ReductionSettings = 21,
    Reduction = 22,
    Reshape = 31,
    RngSettings = 32,
    Rng = 33,
    KernelCache = 34,
    PagedCacheLoad = 35,
    SdpaForward = 41,
    DiagonalBandMask = 44,
    Softmax = 45,
}

impl Kind {
    pub fn new(code: c_int) -> Result<Self> {
        match variant("the descriptor type", code, 51)? {
            38 => Err(failure!(NOT_SUPPORTED, "Kernite has no device properties descriptor; give a handle")),
            _ => Ok(Self::known(code)),
        }
    }
}

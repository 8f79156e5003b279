//! The one table of the descriptors' attributes.
//!
//! Names are cuDNN's, without `CUDNN_ATTR_` and `OPERATION_`.

use std::ffi::c_int;
use std::fmt;

use super::kind::Kind;
use crate::status::{Result, failure};

/// The values of `cudnnBackendAttributeType_t`.
pub mod types {
    use std::ffi::c_int;

    pub const HANDLE: c_int = 0;
    pub const DATA_TYPE: c_int = 1;
    pub const BOOLEAN: c_int = 2;
    pub const INT64: c_int = 3;
    pub const FLOAT: c_int = 4;
    pub const DOUBLE: c_int = 5;
    pub const VOID_PTR: c_int = 6;
    pub const DESCRIPTOR: c_int = 15;
    pub const INT32: c_int = 23;
    pub const CHAR: c_int = 24;
}

/// What the elements of an attribute are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Int64,
    Int32,
    Boolean,
    /// A C enum: its type's number, and how many values it has.
    Enum(c_int, i64),
    /// A float or a double.
    Real,
    Text,
    Handle,
    /// An address. For a tensor it is that of one number, whose bits are kept.
    Pointer,
    Link(Kind),
    Operation,
    /// A tensor that the operation reads.
    Input,
    /// The same, or an int64.
    Seed,
    /// A tensor that the operation writes.
    Output,
}

/// How many elements the caller gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    One,
    Optional,
    /// From one to so many.
    Several(usize),
    /// From none to so many.
    UpTo(usize),
    /// None: the library fills it in.
    Answer,
}

pub const MOST_AXES: usize = 8;
pub const MOST_OPERATIONS: usize = 250;
/// Far more than the text of the largest graph.
const LONGEST_TEXT: usize = 1 << 24;

const DATA_TYPE: Holds = Holds::Enum(types::DATA_TYPE, 24);
/// The modes have gaps, which the matcher finds.
const MODE: Holds = Holds::Enum(14, 602);

macro_rules! attributes {
    ($($kind:ident { $($name:ident = $code:literal: $holds:expr, $count:expr;)* })*) => {
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Attribute {
            $($($name = $code,)*)*
        }

        impl Attribute {
            pub const ALL: &[Self] = &[$($(Self::$name,)*)*];

            pub fn from_code(code: c_int) -> Option<Self> {
                match code {
                    $($($code => Some(Self::$name),)*)*
                    _ => None,
                }
            }

            pub fn entry(self) -> (Kind, Holds, Count) {
                use {Count::*, Holds::*};
                match self {
                    $($(Self::$name => (Kind::$kind, $holds, $count),)*)*
                }
            }
        }
    };
}

attributes! {
    Tensor {
        TENSOR_BYTE_ALIGNMENT = 900: Int64, Optional;
        TENSOR_DATA_TYPE = 901: DATA_TYPE, One;
        TENSOR_DIMENSIONS = 902: Int64, Several(MOST_AXES);
        TENSOR_STRIDES = 903: Int64, Several(MOST_AXES);
        TENSOR_VECTOR_COUNT = 904: Int64, Optional;
        TENSOR_VECTORIZED_DIMENSION = 905: Int64, Optional;
        TENSOR_UNIQUE_ID = 906: Int64, One;
        TENSOR_IS_VIRTUAL = 907: Boolean, Optional;
        TENSOR_IS_BY_VALUE = 908: Boolean, Optional;
        TENSOR_REORDERING_MODE = 909: Enum(20, 4), Optional;
        TENSOR_CONSTANT_VALUE = 910: Pointer, Optional;
        TENSOR_RAGGED_OFFSET_DESC = 913: Link(Kind::Tensor), Optional;
        TENSOR_RAGGED_OFFSET_MULTIPLIER = 914: Int64, Optional;
    }
    ConvolutionSettings {
        CONVOLUTION_COMP_TYPE = 100: DATA_TYPE, One;
        CONVOLUTION_CONV_MODE = 101: Enum(7, 2), One;
        CONVOLUTION_DILATIONS = 102: Int64, Several(MOST_AXES);
        CONVOLUTION_FILTER_STRIDES = 103: Int64, Several(MOST_AXES);
        CONVOLUTION_POST_PADDINGS = 104: Int64, Several(MOST_AXES);
        CONVOLUTION_PRE_PADDINGS = 105: Int64, Several(MOST_AXES);
        CONVOLUTION_SPATIAL_DIMS = 106: Int64, One;
    }
    ConvolutionForward {
        CONVOLUTION_FORWARD_ALPHA = 700: Real, Optional;
        CONVOLUTION_FORWARD_BETA = 701: Real, Optional;
        CONVOLUTION_FORWARD_CONV_DESC = 702: Link(Kind::ConvolutionSettings), One;
        CONVOLUTION_FORWARD_W = 703: Input, One;
        CONVOLUTION_FORWARD_X = 704: Input, One;
        CONVOLUTION_FORWARD_Y = 705: Output, One;
    }
    ConvolutionBackwardData {
        CONVOLUTION_BWD_DATA_ALPHA = 706: Real, Optional;
        CONVOLUTION_BWD_DATA_BETA = 707: Real, Optional;
        CONVOLUTION_BWD_DATA_CONV_DESC = 708: Link(Kind::ConvolutionSettings), One;
        CONVOLUTION_BWD_DATA_W = 709: Input, One;
        CONVOLUTION_BWD_DATA_DX = 710: Output, One;
        CONVOLUTION_BWD_DATA_DY = 711: Input, One;
    }
    ConvolutionBackwardFilter {
        CONVOLUTION_BWD_FILTER_ALPHA = 712: Real, Optional;
        CONVOLUTION_BWD_FILTER_BETA = 713: Real, Optional;
        CONVOLUTION_BWD_FILTER_CONV_DESC = 714: Link(Kind::ConvolutionSettings), One;
        CONVOLUTION_BWD_FILTER_DW = 715: Output, One;
        CONVOLUTION_BWD_FILTER_X = 716: Input, One;
        CONVOLUTION_BWD_FILTER_DY = 717: Input, One;
    }
    PointwiseSettings {
        POINTWISE_MODE = 0: MODE, One;
        POINTWISE_MATH_PREC = 1: DATA_TYPE, One;
        POINTWISE_NAN_PROPAGATION = 2: Enum(10, 2), Optional;
        POINTWISE_RELU_LOWER_CLIP = 3: Real, Optional;
        POINTWISE_RELU_UPPER_CLIP = 4: Real, Optional;
        POINTWISE_RELU_LOWER_CLIP_SLOPE = 5: Real, Optional;
        POINTWISE_ELU_ALPHA = 6: Real, Optional;
        POINTWISE_SOFTPLUS_BETA = 7: Real, Optional;
        POINTWISE_SWISH_BETA = 8: Real, Optional;
        POINTWISE_AXIS = 9: Int64, Optional;
    }
    Pointwise {
        POINTWISE_PW_DESCRIPTOR = 750: Link(Kind::PointwiseSettings), One;
        POINTWISE_XDESC = 751: Input, One;
        POINTWISE_BDESC = 752: Input, Optional;
        POINTWISE_YDESC = 753: Output, Optional;
        POINTWISE_ALPHA1 = 754: Real, Optional;
        POINTWISE_ALPHA2 = 755: Real, Optional;
        POINTWISE_DXDESC = 756: Output, Optional;
        POINTWISE_DYDESC = 757: Input, Optional;
        POINTWISE_TDESC = 758: Input, Optional;
    }
    MatmulSettings {
        MATMUL_COMP_TYPE = 1500: DATA_TYPE, One;
        MATMUL_PADDING_VALUE = 1503: Real, Optional;
    }
    Matmul {
        MATMUL_ADESC = 1520: Input, One;
        MATMUL_BDESC = 1521: Input, One;
        MATMUL_CDESC = 1522: Output, One;
        MATMUL_DESC = 1523: Link(Kind::MatmulSettings), One;
        MATMUL_GEMM_M_OVERRIDE_DESC = 1525: Input, Optional;
        MATMUL_GEMM_N_OVERRIDE_DESC = 1526: Input, Optional;
        MATMUL_GEMM_K_OVERRIDE_DESC = 1527: Input, Optional;
    }
    ReductionSettings {
        REDUCTION_OPERATOR = 1600: Enum(18, 9), One;
        REDUCTION_COMP_TYPE = 1601: DATA_TYPE, One;
        REDUCTION_IS_DETERMINISTIC = 1602: Boolean, Optional;
    }
    Reduction {
        REDUCTION_XDESC = 1610: Input, One;
        REDUCTION_YDESC = 1611: Output, One;
        REDUCTION_DESC = 1612: Link(Kind::ReductionSettings), One;
    }
    Reshape {
        RESHAPE_XDESC = 2200: Input, One;
        RESHAPE_YDESC = 2201: Output, One;
        RESHAPE_MODE = 2202: Enum(31, 2), Optional;
    }
    RngSettings {
        RNG_DISTRIBUTION = 2300: Enum(29, 3), One;
        RNG_NORMAL_DIST_MEAN = 2301: Real, Optional;
        RNG_NORMAL_DIST_STANDARD_DEVIATION = 2302: Real, Optional;
        RNG_UNIFORM_DIST_MAXIMUM = 2303: Real, Optional;
        RNG_UNIFORM_DIST_MINIMUM = 2304: Real, Optional;
        RNG_BERNOULLI_DIST_PROBABILITY = 2305: Real, Optional;
    }
    Rng {
        RNG_YDESC = 2310: Output, One;
        RNG_SEED = 2311: Seed, One;
        RNG_DESC = 2312: Link(Kind::RngSettings), One;
        RNG_OFFSET_DESC = 2313: Input, Optional;
    }
    PagedCacheLoad {
        PAGED_CACHE_LOAD_CONTAINER_DESC = 1950: Input, One;
        PAGED_CACHE_LOAD_YDESC = 1951: Output, One;
        PAGED_CACHE_LOAD_SEQUENCE_DESC = 1952: Input, One;
        PAGED_CACHE_LOAD_PAGE_TABLE_DESC = 1953: Input, One;
    }
    DiagonalBandMask {
        DIAGONAL_BAND_MASK_XDESC = 3000: Input, One;
        DIAGONAL_BAND_MASK_SEQ_LEN_KVDESC = 3001: Input, Optional;
        DIAGONAL_BAND_MASK_SEQ_LEN_QDESC = 3002: Input, Optional;
        DIAGONAL_BAND_MASK_LEFT_BOUND_DESC = 3003: Input, Optional;
        DIAGONAL_BAND_MASK_SHIFT_RIGHT_BOUND_DESC = 3004: Input, Optional;
        DIAGONAL_BAND_MASK_BDESC = 3005: Input, One;
        DIAGONAL_BAND_MASK_YDESC = 3006: Output, One;
        DIAGONAL_BAND_MASK_COMPARISON_MODE = 3007: MODE, One;
        DIAGONAL_BAND_MASK_CU_SEQ_LEN_KVDESC = 3008: Input, Optional;
        DIAGONAL_BAND_MASK_CU_SEQ_LEN_QDESC = 3009: Input, Optional;
    }
    Softmax {
        SOFTMAX_XDESC = 3100: Input, One;
        SOFTMAX_YDESC = 3101: Output, One;
        SOFTMAX_STATS_DESC = 3102: Output, Optional;
        SOFTMAX_MAX_DESC = 3103: Output, Optional;
        SOFTMAX_SUM_EXP_DESC = 3104: Output, Optional;
        SOFTMAX_SINK_DESC = 3105: Input, Optional;
        SOFTMAX_STATS_LOG2 = 3106: Boolean, Optional;
    }
    SdpaForward {
        SDPA_FWD_QDESC = 2800: Input, One;
        SDPA_FWD_KDESC = 2801: Input, One;
        SDPA_FWD_VDESC = 2802: Input, One;
        SDPA_FWD_ODESC = 2803: Output, One;
        SDPA_FWD_STATSDESC = 2804: Output, Optional;
        SDPA_FWD_SCALEDESC = 2805: Input, Optional;
        SDPA_FWD_BLOCK_MASK_DESC = 2806: Input, Optional;
        SDPA_FWD_PAGE_TABLE_KDESC = 2807: Input, Optional;
        SDPA_FWD_PAGE_TABLE_VDESC = 2808: Input, Optional;
        SDPA_FWD_SEQ_LEN_QDESC = 2809: Input, Optional;
        SDPA_FWD_SEQ_LEN_KVDESC = 2810: Input, Optional;
        SDPA_FWD_SUBGRAPH = 2811: Link(Kind::Graph), Optional;
        SDPA_FWD_SUBGRAPH_INPUT_UID = 2812: Int64, Optional;
        SDPA_FWD_SUBGRAPH_OUTPUT_UID = 2813: Int64, Optional;
        SDPA_FWD_SOFTMAX_DESC = 2814: Link(Kind::Softmax), Optional;
        SDPA_FWD_DROPOUT_SEED_DESC = 2815: Input, Optional;
        SDPA_FWD_DROPOUT_OFFSET_DESC = 2816: Input, Optional;
        SDPA_FWD_DROPOUT_RNG_DUMP_DESC = 2817: Output, Optional;
        SDPA_FWD_DROPOUT_PROBABILITY = 2818: Real, Optional;
        SDPA_FWD_UNFUSE_FMA = 2819: Boolean, Optional;
        SDPA_FWD_CU_SEQ_LEN_QDESC = 2820: Input, Optional;
        SDPA_FWD_CU_SEQ_LEN_KVDESC = 2821: Input, Optional;
        SDPA_FWD_DESCALE_QDESC = 2822: Input, Optional;
        SDPA_FWD_DESCALE_KDESC = 2823: Input, Optional;
        SDPA_FWD_DESCALE_VDESC = 2824: Input, Optional;
        SDPA_FWD_DESCALE_SDESC = 2825: Input, Optional;
        SDPA_FWD_SCALE_SDESC = 2826: Input, Optional;
        SDPA_FWD_SCALE_ODESC = 2827: Input, Optional;
        SDPA_FWD_AMAX_SDESC = 2828: Output, Optional;
        SDPA_FWD_AMAX_ODESC = 2829: Output, Optional;
        SDPA_FWD_COMP_TYPE = 2830: DATA_TYPE, Optional;
    }
    Graph {
        OPERATIONGRAPH_HANDLE = 800: Handle, Optional;
        OPERATIONGRAPH_OPS = 801: Operation, Several(MOST_OPERATIONS);
        OPERATIONGRAPH_ENGINE_GLOBAL_COUNT = 802: Int64, Answer;
        OPERATIONGRAPH_IS_DYNAMIC_SHAPE_ENABLED = 803: Boolean, Optional;
        OPERATIONGRAPH_IS_SAME_TOPOLOGY = 804: Boolean, Optional;
        OPERATIONGRAPH_IS_OVERRIDE_SHAPE_ENABLED = 805: Boolean, Optional;
    }
    Heuristics {
        ENGINEHEUR_MODE = 200: Enum(8, 4), One;
        ENGINEHEUR_OPERATION_GRAPH = 201: Link(Kind::Graph), One;
        ENGINEHEUR_RESULTS = 202: Link(Kind::EngineConfig), Answer;
        ENGINEHEUR_SM_COUNT_TARGET = 203: Int32, Optional;
    }
    Engine {
        ENGINE_OPERATION_GRAPH = 1300: Link(Kind::Graph), One;
        ENGINE_GLOBAL_INDEX = 1301: Int64, One;
        ENGINE_KNOB_INFO = 1302: Link(Kind::KnobInfo), Answer;
        ENGINE_NUMERICAL_NOTE = 1303: Enum(11, 11), Answer;
        ENGINE_LAYOUT_INFO = 1304: Link(Kind::LayoutInfo), Answer;
        ENGINE_BEHAVIOR_NOTE = 1305: Enum(19, 5), Answer;
        ENGINE_SM_COUNT_TARGET = 1306: Int32, Optional;
        ENGINE_DISABLE_CLUSTER_COOPERATIVE = 1308: Boolean, Optional;
    }
    KnobChoice {
        KNOB_CHOICE_KNOB_TYPE = 600: Enum(9, 47), One;
        KNOB_CHOICE_KNOB_VALUE = 601: Int64, One;
    }
    EngineConfig {
        ENGINECFG_ENGINE = 300: Link(Kind::Engine), One;
        ENGINECFG_INTERMEDIATE_INFO = 301: Link(Kind::IntermediateInfo), Answer;
        ENGINECFG_KNOB_CHOICES = 302: Link(Kind::KnobChoice), UpTo(64);
        ENGINECFG_WORKSPACE_SIZE = 303: Int64, Answer;
    }
    // Recent frontends make one for every graph. It holds nothing, since all plans share their kernels already.
    KernelCache {
        KERNEL_CACHE_OPERATION_GRAPH = 2400: Link(Kind::Graph), Optional;
    }
    Plan {
        EXECUTION_PLAN_HANDLE = 400: Handle, Optional;
        EXECUTION_PLAN_ENGINE_CONFIG = 401: Link(Kind::EngineConfig), Optional;
        EXECUTION_PLAN_WORKSPACE_SIZE = 402: Int64, Answer;
        EXECUTION_PLAN_COMPUTED_INTERMEDIATE_UIDS = 403: Int64, Answer;
        EXECUTION_PLAN_RUN_ONLY_INTERMEDIATE_UIDS = 404: Int64, Answer;
        EXECUTION_PLAN_JSON_REPRESENTATION = 405: Text, UpTo(LONGEST_TEXT);
        EXECUTION_PLAN_KERNEL_CACHE = 406: Link(Kind::KernelCache), Optional;
        EXECUTION_PLAN_CUDA_GRAPH_RETENTION = 408: Enum(33, 2), Optional;
    }
    VariantPack {
        VARIANT_PACK_UNIQUE_IDS = 1000: Int64, UpTo(MOST_OPERATIONS * 16);
        VARIANT_PACK_DATA_POINTERS = 1001: Pointer, UpTo(MOST_OPERATIONS * 16);
        VARIANT_PACK_WORKSPACE = 1003: Pointer, Optional;
    }
}

impl Attribute {
    /// The attribute numbered `code`, which must be one of a descriptor of `kind`.
    #[inline]
    pub fn of(kind: Kind, code: c_int) -> Result<Self> {
        match Self::from_code(code) {
            Some(attribute) if attribute.entry().0 == kind => Ok(attribute),
            Some(attribute) => Err(failure!(BAD_PARAM, "{attribute} is no attribute of a {kind:?} descriptor")),
            None => Err(failure!(NOT_SUPPORTED, "Kernite's {kind:?} descriptor has no attribute {code}")),
        }
    }

    pub fn holds(self) -> Holds {
        self.entry().1
    }

    fn writes(self, kind: Kind) -> bool {
        matches!(self.entry(), (own, Holds::Output, _) if own == kind)
    }

    /// Checks the number of elements that a caller gives.
    #[inline]
    pub fn counted(self, count: i64) -> Result<usize> {
        let (least, most) = match self.entry().2 {
            Count::One | Count::Optional => (1, 1),
            Count::Several(most) => (1, most),
            Count::UpTo(most) => (0, most),
            Count::Answer => return Err(failure!(BAD_PARAM, "{self} can only be read")),
        };
        let checked = usize::try_from(count).ok().filter(|count| (least..=most).contains(count));
        checked.ok_or_else(|| failure!(BAD_PARAM, "{self} is given {count} elements; expected {least} to {most}"))
    }

    /// Checks the type that a caller names for the elements.
    #[inline]
    pub fn check_type(self, given: c_int) -> Result {
        let allowed = match self.holds() {
            Holds::Int64 => [types::INT64; 2],
            Holds::Int32 => [types::INT32; 2],
            Holds::Boolean => [types::BOOLEAN; 2],
            Holds::Enum(code, _) => [code; 2],
            Holds::Real => [types::DOUBLE, types::FLOAT],
            Holds::Text => [types::CHAR; 2],
            Holds::Handle => [types::HANDLE; 2],
            Holds::Pointer => [types::VOID_PTR; 2],
            Holds::Seed => [types::DESCRIPTOR, types::INT64],
            Holds::Link(_) | Holds::Operation | Holds::Input | Holds::Output => [types::DESCRIPTOR; 2],
        };
        match allowed.contains(&given) {
            true => Ok(()),
            false => Err(failure!(BAD_PARAM, "the type of {self} is given as {given}; expected {}", allowed[0])),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Kind {
    pub fn is_operation(self) -> bool {
        matches!(self, Self::Foreign(_)) || Attribute::ALL.iter().any(|one| one.writes(self))
    }
}

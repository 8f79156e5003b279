//! Operators on arrays in the host's memory: the rare ones, those whose output's size depends on values, and the forms
//! of the others that the core has no operation for. They also fold the arithmetic of shapes.

mod arguments;
mod detection;
mod generate;
mod index;
mod layout;
mod linear;
mod loss;
mod numbers;
mod order;
mod pack;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod sample;
mod scatter;
mod sequence;
mod spectral;
mod window;

pub(crate) use self::arguments::{Arguments, Inputs};
pub(crate) use self::layout::{entry, stack};
use crate::array::Value;
use crate::error::Result;
use crate::graph::Node;

/// Gives an operator's outputs in order. There may be more than the node has.
pub(crate) type Operator = fn(&Node, &Inputs) -> Result<Vec<Value>>;

pub(crate) fn find(operator: &str) -> Option<Operator> {
    Some(match operator {
        "AffineGrid" => sample::affine_grid,
        "ArgMax" | "ArgMin" => order::arg_extreme,
        "AveragePool" | "LpPool" => pool::sum_pool,
        "Bernoulli" => random::bernoulli,
        "BitCast" => pack::bit_cast,
        "BlackmanWindow" | "HammingWindow" | "HannWindow" => generate::window,
        "CenterCropPad" => index::center_crop_pad,
        "Col2Im" => pool::col2im,
        "Compress" => index::compress,
        "Concat" => index::concat,
        "ConcatFromSequence" => sequence::concat,
        "CumProd" | "CumSum" => reduce::cumulative,
        "DFT" => spectral::dft,
        "DeformConv" => sample::deform_conv,
        "Det" => linear::det,
        "Dropout" => random::dropout,
        "EyeLike" => generate::eye_like,
        "GRU" | "LSTM" | "RNN" => recurrent::network,
        "Gather" => index::gather,
        "GatherElements" => index::gather_elements,
        "GatherND" => index::gather_nd,
        "GridSample" => sample::grid_sample,
        "GroupedMatMul" => linear::grouped_matmul,
        "Hardmax" => order::hardmax,
        "Identity" | "Optional" => sequence::identity,
        "LinearAttention" => linear::linear_attention,
        "LogCumSumExp" => reduce::log_cum_sum_exp,
        "MatMul" => linear::matmul,
        "MaxPool" => pool::max_pool,
        "MaxUnpool" => scatter::max_unpool,
        "MelWeightMatrix" => generate::mel_weight_matrix,
        "Multinomial" => random::multinomial,
        "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss" => loss::classification,
        "NonMaxSuppression" => detection::non_max_suppression,
        "NonZero" => index::non_zero,
        "OneHot" => generate::one_hot,
        "OptionalGetElement" => sequence::get_element,
        "OptionalHasElement" => sequence::has_element,
        "Pack" => pack::pack,
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" => random::draw,
        "Range" => generate::range,
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax" | "ReduceMean" | "ReduceMin"
        | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => reduce::reduce,
        "Resize" => sample::resize,
        "ReverseSequence" => index::reverse_sequence,
        "RoiAlign" => detection::roi_align,
        "STFT" => spectral::stft,
        "ScatterElements" => scatter::elements,
        "ScatterND" => scatter::nd,
        "SequenceAt" => sequence::at,
        "SequenceConstruct" | "SequenceEmpty" => sequence::construct,
        "SequenceErase" => sequence::erase,
        "SequenceInsert" => sequence::insert,
        "SequenceLength" => sequence::length,
        "Slice" => index::slice,
        "SplitToSequence" => sequence::split,
        "TensorScatter" => scatter::cache,
        "TopK" => order::top_k,
        "Transpose" => index::transpose,
        "Trilu" => index::trilu,
        "Unique" => order::unique,
        "Unpack" => pack::unpack,
        _ => return None,
    })
}

/// Whether the same inputs may give other outputs, so that the node cannot be folded or merged with its like.
pub(crate) fn is_random(node: &Node) -> bool {
    match &*node.operator {
        "Bernoulli" | "Multinomial" => true,
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" => true,
        "Dropout" => node.input(2).is_some(),
        _ => node.graphs().any(|graph| graph.nodes.iter().any(is_random)),
    }
}

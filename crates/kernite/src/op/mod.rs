//! The operations. Each is checked when it is made, knows its output, and holds no device code.
//!
//! Images are indexed `[batch, channel, spatial..]` with one to three spatial axes, and may have any strides. An
//! output is gapless and follows the layout of the input unless `with_output` says otherwise. Every floating-point
//! output takes [`ViewMut::blend`](crate::ViewMut::blend) unless its operation says that it does not.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod batch_norm;
pub(crate) mod conv;
pub(crate) mod ctc;
pub(crate) mod custom;
pub(crate) mod dropout;
mod epilogue;
pub(crate) mod gather;
pub(crate) mod grid_sample;
pub(crate) mod lrn;
pub(crate) mod map;
pub(crate) mod matmul;
pub(crate) mod nest;
pub(crate) mod norm;
pub(crate) mod optimizer;
pub(crate) mod pointwise;
pub(crate) mod pool;
pub(crate) mod reduce;
pub(crate) mod resize;
pub(crate) mod rnn;
pub(crate) mod softmax;
pub(crate) mod spec;
pub(crate) mod upsample;
pub(crate) mod window;

pub use activation::Activation;
pub use attention::{Attention, AttentionBackward, AttentionForward, Diagonal};
pub use batch_norm::{BatchNorm, BatchNormBackward, BatchNormInference, BatchNormTraining};
pub use conv::{Conv, ConvBackwardData, ConvBackwardFilter, ConvForward, ConvFused, Epilogue};
pub use ctc::{Ctc, CtcLoss};
pub use dropout::Dropout;
pub use epilogue::{BatchNormThen, ConvThen, MatMulThen, NormThen};
pub use gather::Gather;
pub use grid_sample::{AffineGrid, AffineGridBackward, GridPadding, GridSample, GridSampleBackward, GridSampleForward};
pub use lrn::{Lrn, LrnBackward, LrnForward};
pub use map::{ActivationBackward, ActivationForward, Binary, BinaryFn, Convert, Fill, Pointwise, Unary, UnaryFn};
pub use matmul::MatMul;
pub use norm::{Norm, NormBackward, NormForward};
pub use optimizer::{Optimizer, OptimizerStep};
pub use pointwise::Expression;
pub use pool::{Pool, PoolBackward, PoolForward, PoolSelect, PoolWithIndices, Unpool};
pub use reduce::{Dot, Reduce, Reduction};
pub use resize::{Resize, ResizeBackward, ResizeForward, Rounding};
pub use rnn::{
    Rnn, RnnBackwardData, RnnBackwardWeights, RnnCell, RnnDirection, RnnInference, RnnParameter, RnnTraining,
};
pub use softmax::{CrossEntropy, Softmax, SoftmaxBackward, SoftmaxForward};
pub use spec::Operation;
pub use upsample::{Upsample, UpsampleBackward};

/// An operation as engines see it: every size and stride spelled out, with the public variety folded away.
#[derive(Clone, Debug)]
pub(crate) enum Problem {
    Attention(attention::AttentionProblem),
    BatchNorm(batch_norm::BatchNormProblem),
    Conv(conv::ConvProblem),
    CrossEntropy(softmax::CrossEntropyProblem),
    Ctc(ctc::CtcProblem),
    Custom(std::sync::Arc<custom::CustomProblem>),
    Dot(reduce::DotProblem),
    Dropout(dropout::DropoutProblem),
    Gather(gather::GatherProblem),
    AffineGrid(grid_sample::AffineGridProblem),
    GridSample(grid_sample::GridSampleProblem),
    Lrn(lrn::LrnProblem),
    Map(map::MapProblem),
    MatMul(matmul::MatMulProblem),
    Norm(norm::NormProblem),
    Optimizer(optimizer::OptimizerProblem),
    Pool(pool::PoolProblem),
    Reduce(reduce::ReduceProblem),
    Rnn(rnn::RnnProblem),
    Resize(resize::ResizeProblem),
    Softmax(softmax::SoftmaxProblem),
}

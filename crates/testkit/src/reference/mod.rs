//! Each operation straight from its formula, in f64.

mod activation;
mod attention;
mod batch_norm;
mod conv;
mod ctc;
mod elementwise;
mod expression;
mod grid_sample;
mod lrn;
mod norm;
mod optimizer;
mod pool;
mod reduce;
mod resize;
mod rnn;
mod tape;

pub use activation::Activation;
pub use attention::{Attended, Attention};
pub use batch_norm::{BatchNormGradients, Statistics};
pub use conv::{Conv, matmul};
pub use ctc::ctc;
pub use elementwise::{binary, dropout_mask, gather, upsample, upsample_backward};
pub use expression::{Domain, FUNCTIONS, Formula, Function, Number};
pub use grid_sample::{GridSample, affine_grid, affine_grid_backward};
pub use lrn::Lrn;
pub use norm::Norm;
pub use optimizer::{Optimizer, Rule};
pub use pool::Pool;
pub use reduce::{cross_entropy, log_softmax, reduce, softmax_backward};
pub use resize::{Interpolation, Resize};
pub use rnn::{Rnn, Sequences, Unrolled};

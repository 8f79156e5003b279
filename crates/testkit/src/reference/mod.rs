//! Each operation straight from its formula, in f64.

mod activation;
mod conv;

pub use activation::Activation;
pub use conv::{Conv, matmul};

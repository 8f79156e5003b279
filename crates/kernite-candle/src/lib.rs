//! Kernite's convolution, pooling and batch norm as [candle](candle_core) operations with gradients, on the CPU.
//!
//! Inputs are read where they lie, whatever their strides, and results are contiguous. Tensors are f32, f64, f16 or
//! bf16, indexed `[batch, channel, spatial..]` with one to three spatial axes.
//!
//! ```
//! use candle_core::{DType, Device, Tensor, Var};
//! use kernite_candle::{Conv, Pool, conv, pool};
//!
//! let x = Tensor::ones((8, 3, 32, 32), DType::F32, &Device::Cpu)?;
//! let w = Var::ones((16, 3, 3, 3), DType::F32, &Device::Cpu)?;
//! let y = pool(&conv(&x, &w, None, &Conv::new().padding([1, 1]))?, &Pool::max([2, 2]))?;
//! assert_eq!(y.dims(), [8, 16, 16, 16]);
//! assert_eq!(y.sum_all()?.backward()?.get(&w).unwrap().dims(), w.dims());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! [`conv2d`], [`batch_norm()`] and their kin have the signatures of [`candle_nn`]'s, so a model moves over by its
//! `use`.

mod batch_norm;
mod conv;
mod function;
mod layers;
mod pool;
mod storage;

pub use batch_norm::{BatchNorm, batch_norm};
#[doc(no_inline)]
pub use candle_nn::{BatchNormConfig, Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};
pub use conv::{conv, conv_transpose};
pub use kernite::op::{Activation, Conv, Pool};
pub use layers::*;
pub use pool::pool;

/// A failure of either library. Public functions turn it into candle's.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

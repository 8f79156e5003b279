//! Convolution, pooling, normalisation and matrix products on the CPU, CUDA and OpenCL.
//!
//! A call goes from an operation, which is checked once, to a plan for one device, which runs many times.
//!
//! ```
//! use kernite::{DType, Device, Tensor, TensorDesc, op::Conv};
//!
//! let device = Device::open("auto")?;
//! let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[1, 1, 4, 4])?, &[1.0f32; 16])?;
//! let w = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[1, 1, 3, 3])?, &[1.0f32; 9])?;
//!
//! let conv = Conv::new().padding([1, 1]).forward(x.desc(), w.desc())?;
//! let plan = device.plan(&conv)?;
//! let mut y = Tensor::zeros(&device, conv.output())?;
//! plan.run(x.view(), w.view(), y.view_mut())?;
//! assert_eq!(y.to_vec::<f32>()?[..4], [4.0, 6.0, 6.0, 4.0]);
//! # Ok::<(), kernite::Error>(())
//! ```

// A test shares a file with an example, which names the crate.
#[cfg(test)]
extern crate self as kernite;

mod access;
mod algorithm;
pub mod arena;
mod backend;
mod cache;
mod cores;
mod cpu;
pub mod custom;
mod desc;
mod device;
mod dtype;
mod error;
mod gpu;
mod host_buffer;
mod log;
mod matrix;
mod memory;
#[doc(hidden)]
pub mod npy;
pub mod op;
mod plan;
#[doc(hidden)]
pub mod room;
mod slots;
mod stream;
mod tensor;
mod view;
mod winograd;

pub use algorithm::Algorithm;
pub use backend::DeviceKind;
pub use cpu::{with_threads, without_subnormals};
pub use desc::TensorDesc;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use gpu::compilations;
pub use half::{bf16, f16};
pub use host_buffer::HostBuffer;
pub use log::log;
pub use matrix::{Matrix, Order, Product};
pub use plan::{
    AnyPlan, AttentionInputs, Candidate, Launch, PackedConstants, PackedFilter, Plan, PlanCache, PlanOptions,
};
pub use stream::{Recording, Stream};
pub use tensor::Tensor;
pub use view::{View, ViewMut};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/guide.md")]
#[doc = include_str!("../../../docs/attention.md")]
struct ExamplesInTheManual;

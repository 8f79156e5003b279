//! Runs ONNX models on Kernite's kernels, on the CPU, CUDA and OpenCL.
//!
//! ```no_run
//! use kernite_onnx::{Array, Device, Session};
//!
//! let session = Session::open(&Device::open("auto")?, "resnet50.onnx")?;
//! let pixels = Array::from_vec(&[1, 3, 224, 224], vec![0.5f32; 3 * 224 * 224])?;
//! let outputs = session.run([("x", pixels)])?;
//! println!("{:?}", &outputs[0].elements::<f32>()?[..5]);
//! # Ok::<(), kernite_onnx::Error>(())
//! ```

mod array;
mod control;
mod element;
mod error;
mod fuse;
mod graph;
mod host;
mod info;
mod interpret;
mod lease;
mod memory;
mod npy;
mod operators;
mod program;
#[doc(hidden)]
pub mod proto;
mod read;
mod region;
mod runtime;
mod session;
mod simplify;
mod specialise;
mod step;
mod trace;
mod uses;

pub use array::Array;
pub use element::{ElementType, Scalar};
pub use error::{Error, Result};
pub use info::{Dimension, Metadata, ValueInfo};
pub use kernite::{Device, ErrorKind};
pub use runtime::Precision;
pub use session::{Input, ModelFile, Session, StepTime};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/onnx.md")]
struct ExamplesInTheManual;

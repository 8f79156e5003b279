//! cuDNN 9's C API, translated onto Kernite's public API. It has no Rust interface; see `docs/cudnn.md`.
//!
//! No exported function calls another, since the loader could bind that call to NVIDIA's copy.

#![allow(unsafe_code, non_snake_case)]
#![allow(clippy::too_many_arguments, reason = "cuDNN fixes the signatures")]

mod activation;
mod ahead;
mod arithmetic;
mod batch_norm;
mod callback;
mod conv;
mod ctc;
mod dropout;
mod ffi;
mod graph;
mod handle;
mod library;
mod lrn;
mod operands;
mod pooling;
mod reduce;
mod rnn;
mod shape;
mod softmax;
mod spatial;
mod status;
mod unimplemented;
mod version;

//! Calls the built `libcudnn.so` as a C program would, on the devices whose pointers are host memory.

#![allow(unsafe_code)]

#[macro_use]
mod client;
mod backend;
mod batch_norm;
mod conv;
mod descriptors;
#[cfg(target_os = "linux")]
mod driver;
mod fuzz;
mod graph;
mod layers;
mod library;
mod load;
mod rnn;
mod tensors;

//! What stands on top of the primitives: matrices, `.npy` files and custom kernels.

#![allow(unsafe_code)]

mod arena;
mod custom;
mod files;
mod matrix;
#[path = "../../examples/moving_average/operation.rs"]
mod moving_average;
mod nesting;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: kernite::Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "no {words:?} in {message:?}");
}

//! Running a model's graph on a device.
//!
//! A pass is ordinary code that plans and runs one operation after another. It is called once, inside a recording, so
//! its planning and its choice of buffers cost nothing at each step.

mod conv;
mod layers;
mod loss;
mod memory;
mod norm;
mod parameters;
mod pass;
mod stage;

pub(crate) use memory::{Pool, Slot};
pub(crate) use parameters::{Group, Parameters};
pub(crate) use pass::{Mode, Packed, Pass, Tape};
pub(crate) use stage::{Stage, stages};

//! Running a model's graph on a device.
//!
//! A pass is ordinary code that plans and runs one operation after another. It is called inside a recording, so
//! its planning and its choice of buffers cost nothing at each step.

mod conv;
mod join;
mod layers;
mod loss;
mod norm;
mod parameters;
mod pass;
mod plans;
mod pool;
mod slot;
mod stage;
mod tokens;

pub(crate) use loss::{Answers, DICE_SMOOTHING, LEAST_WEIGHT, Math};
pub(crate) use parameters::{Group, Parameters};
pub(crate) use pass::{Mode, Pass, Tape};
pub(crate) use plans::CachedPlans;
pub(crate) use pool::{Layout, Pool};
pub(crate) use slot::Slot;
pub(crate) use stage::{Stage, stages};

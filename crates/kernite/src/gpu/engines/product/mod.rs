//! The matrix product, which convolutions build on.

pub(super) mod contraction;
pub(super) mod mma;
pub(super) mod output;
pub(super) mod portable;
pub(super) mod schedule;
pub(super) mod wgmma;

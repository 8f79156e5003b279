//! Refusing what the host has no memory for.

use std::fmt::Display;

use kernite::room::SLACK;
use kernite::{Device, DeviceKind, Tensor, TensorDesc};

use crate::error::{Result, ensure};

/// Whether so many more bytes can be had now.
pub(crate) fn has_room(bytes: u64) -> bool {
    usize::try_from(bytes).is_ok_and(|bytes| kernite::room::has_room(bytes, 0))
}

/// Comes before each step that allocates in proportion to a model or a batch.
pub(crate) fn require(bytes: usize, purpose: impl Display) -> Result<()> {
    ensure!(Device: has_room(bytes as u64), "the host has no room for {purpose} ({bytes} bytes)");
    Ok(())
}

/// Holds a second slack back, so that what fits meanwhile will fit again once threads and small blocks have been added.
pub(crate) fn margin() -> Result<Vec<u8>> {
    require(SLACK, "training").map(|()| std::hint::black_box(Vec::with_capacity(SLACK)))
}

/// A tensor that leaves the host its slack.
pub(crate) fn zeros(device: &Device, desc: &TensorDesc) -> Result<Tensor> {
    if device.kind() == DeviceKind::Cpu {
        require(desc.span_bytes(), "a tensor")?;
    }
    Ok(Tensor::zeros(device, desc)?)
}

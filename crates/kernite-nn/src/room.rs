//! Asking whether the host has memory, since a `Vec` that finds none aborts the process.

use std::fmt::Display;
use std::sync::LazyLock;

use kernite::{Device, DeviceKind, Tensor, TensorDesc};

use crate::error::{Result, ensure};

/// What is left over for the small allocations that nobody asks about.
const SLACK: u64 = 16 << 20;

/// Asking costs more than copying so few bytes.
const SMALL: u64 = 256 << 10;

/// A container's limit refuses no allocation: it kills the process once the pages are touched.
static MEMORY: LazyLock<Option<usize>> = LazyLock::new(|| Device::open("cpu").ok()?.memory());

/// Whether so many more bytes can be had now.
pub(crate) fn has_room(bytes: u64) -> bool {
    if bytes < SMALL {
        return true;
    }
    let is_granted = |bytes| std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok();
    let is_free = |bytes| MEMORY.is_none_or(|memory| bytes <= memory.saturating_sub(resident().unwrap_or(0)));
    usize::try_from(bytes.saturating_add(SLACK)).is_ok_and(|bytes| is_free(bytes) && is_granted(bytes))
}

/// Comes before each step that allocates in proportion to a model or a batch.
pub(crate) fn require(bytes: usize, purpose: impl Display) -> Result<()> {
    ensure!(Device: has_room(bytes as u64), "the host has no room for {purpose} ({bytes} bytes)");
    Ok(())
}

/// Holds a second slack back, so that what fits meanwhile will fit again once threads and small blocks have been added.
pub(crate) fn margin() -> Result<Vec<u8>> {
    require(SLACK as usize, "training").map(|()| std::hint::black_box(Vec::with_capacity(SLACK as usize)))
}

/// A tensor that leaves the host its slack.
pub(crate) fn zeros(device: &Device, desc: &TensorDesc) -> Result<Tensor> {
    if device.kind() == DeviceKind::Cpu {
        require(desc.span_bytes(), "a tensor")?;
    }
    Ok(Tensor::zeros(device, desc)?)
}

/// The bytes that this process has touched, and that no file backs.
fn resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: usize = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

//! Host memory that a device's copies reach directly.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use crate::Device;
use crate::error::{Result, error};

/// A driver pins whole pages, which must not be shared with another buffer. Few systems have larger ones.
const PAGE_BYTES: usize = 64 << 10;

/// Bytes on the host, for [`View::read_bytes`](crate::View::read_bytes) to fill again and again.
///
/// On CUDA they are pinned, which makes a large copy several times as fast, but takes far longer than one copy. They
/// are the process's own memory, so they outlive a reset of the card.
pub struct HostBuffer {
    memory: Vec<u8>,
    used: Range<usize>,
    /// The device that has pinned it.
    pinned: Option<Device>,
}

impl HostBuffer {
    /// `len` zeros, from the start of a page.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let room = len.saturating_add(2 * PAGE_BYTES);
        // Asking first makes a refusal an error. Fresh pages then come zeroed, and are not touched.
        let refusal = |_| error!(OutOfMemory, "the host has no room for {len} bytes");
        Vec::<u8>::new().try_reserve_exact(room).map_err(refusal)?;
        let mut memory = vec![0; room];
        let start = memory.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        let pages = &mut memory[start..][..len.next_multiple_of(PAGE_BYTES)];
        // SAFETY: the pages stay where they are until the drop, which unpins them.
        let is_pinned = len > 0 && unsafe { device.backend().driver().pin(pages) };
        Ok(Self { memory, used: start..start + len, pinned: is_pinned.then(|| device.clone()) })
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.memory[self.used.clone()]
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.used.clone()]
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(device) = self.pinned.take() {
            // SAFETY: this device pinned the pages from here, and no copy outlives its borrow of them.
            unsafe { device.backend().driver().unpin(self.as_mut()) }
        }
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} bytes)", self.used.len())
    }
}

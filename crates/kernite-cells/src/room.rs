//! Asking for memory first, since a `Vec` that finds none aborts the process.

use kernite::Device;

/// For buffers and messages.
const SPARE_BYTES: usize = 8 << 20;

/// Whether the host can give `bytes` more to a process that holds at least `held`.
pub(crate) fn has_room(bytes: usize, held: usize) -> bool {
    let bytes = bytes.saturating_add(SPARE_BYTES);
    // A container's limit refuses no allocation: it kills the process once the pages are touched.
    let limit = Device::open("cpu").ok().and_then(|cpu| cpu.memory()).unwrap_or(usize::MAX);
    bytes.saturating_add(held) <= limit && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok()
}

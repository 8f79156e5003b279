//! Asking whether the host has memory, since a `Vec` that finds none aborts the process.

use std::sync::LazyLock;

use kernite::Device;

/// A container's limit refuses no allocation: it kills the process once the pages are touched.
static MEMORY: LazyLock<usize> =
    LazyLock::new(|| Device::open("cpu").ok().and_then(|cpu| cpu.memory()).unwrap_or(usize::MAX));

pub(crate) fn has_room(bytes: u64) -> bool {
    let is_granted = |bytes| std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok();
    usize::try_from(bytes).is_ok_and(|bytes| bytes <= *MEMORY && is_granted(bytes))
}

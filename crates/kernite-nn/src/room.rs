//! Asking whether the host has memory, since a `Vec` that finds none aborts the process.

use kernite::Device;

pub(crate) fn has_room(bytes: u64) -> bool {
    // A container's limit refuses no allocation: it kills the process once the pages are touched.
    let memory = Device::open("cpu").ok().and_then(|cpu| cpu.memory()).unwrap_or(usize::MAX);
    let is_granted = |bytes| std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok();
    usize::try_from(bytes).is_ok_and(|bytes| bytes <= memory && is_granted(bytes))
}

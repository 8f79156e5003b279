//! Asking whether the host has memory, since a `Vec` that finds none aborts the process.

use std::sync::LazyLock;

use crate::Device;

/// What is left over for the small allocations that nobody asks about.
pub const SLACK: usize = 16 << 20;

/// Asking costs more than copying so few bytes.
const SMALL: usize = 256 << 10;

/// A container's limit refuses no allocation: it kills the process once the pages are touched.
static MEMORY: LazyLock<Option<usize>> = LazyLock::new(|| Device::open("cpu").ok()?.memory());

/// Whether `bytes` more can be had now, by a process that holds at least `held`, touched or not.
pub fn has_room(bytes: usize, held: usize) -> bool {
    if bytes.max(held) < SMALL {
        return true;
    }
    let bytes = bytes.saturating_add(SLACK);
    MEMORY.is_none_or(|memory| bytes <= memory.saturating_sub(held.max(resident().unwrap_or(0))))
        && std::hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(bytes).is_ok()
}

/// The bytes that this process has touched, and that no file backs.
fn resident() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: usize = status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

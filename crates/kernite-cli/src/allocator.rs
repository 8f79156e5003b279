//! Making glibc's allocator take only what it needs of a limited address space, as under `ulimit -v`.

#![allow(unsafe_code)]

/// Larger blocks go straight back to the system, so that what fitted once fits again.
const LARGE_BLOCK: libc::c_int = 256 << 10;

/// Call this before any thread starts. Each would otherwise reserve 64 MiB, whenever it first finds them free.
pub fn fit_to_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid to write, and the settings change only where later blocks come from.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_AS, &mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY {
            libc::mallopt(libc::M_ARENA_MAX, 1);
            libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BLOCK);
        }
    }
}

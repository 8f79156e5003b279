//! Blocks of zeroed host memory, on huge pages where they are large or last long.
//!
//! A huge page saves the walks through the page tables, which are long in a virtual machine. It is also contiguous in
//! physical memory, so a buffer that is sized for a cache does not crowd into some of its sets.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::backend::{Address, SCRATCH_ALIGNMENT};

const HUGE_PAGE: usize = 2 << 20;

/// What blocks that share huge pages are cut from. It is freed with the last of them.
const SLAB_BYTES: usize = 8 * HUGE_PAGE;

/// Smaller blocks take few pages of any size, and should not keep a slab alive.
const LEAST_IN_SLAB: usize = 16 << 10;

/// Large blocks start at one of so many steps past a huge page, or their elements would meet in each set of the cache.
const COLOURS: (usize, usize) = (16, 17 * SCRATCH_ALIGNMENT);

/// It lies just before its block.
#[expect(dead_code, reason = "it only keeps the memory alive")]
enum Header {
    Own(Allocated),
    InSlab(Arc<Allocated>),
}

/// Memory from the allocator. Blocks are aligned within it by hand: asked for a wide alignment, the allocator would
/// zero every page itself rather than take zeroed pages as they are touched.
struct Allocated {
    start: Address,
    layout: Layout,
}

impl Allocated {
    fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, align_of::<Header>()).ok()?;
        // SAFETY: every caller adds room for a header, so the layout is not empty.
        Some(Self { start: Address::of(std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) })?.as_ptr()), layout })
    }

    /// With `bytes` from the start of a huge page, which it gives too.
    fn on_huge_pages(bytes: usize) -> Option<(Self, Address)> {
        let allocated = Self::new(bytes.checked_add(HUGE_PAGE)?)?;
        let first = allocated.start.aligned_up(HUGE_PAGE);
        #[cfg(target_os = "linux")]
        // SAFETY: the range lies in the allocation, and advice changes no contents. If it is refused, pages stay small.
        unsafe {
            libc::madvise(first.pointer(), bytes / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
        Some((allocated, first))
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: `new` allocated this layout here.
        unsafe { dealloc(self.start.pointer(), self.layout) }
    }
}

/// The first aligned place after `free` that leaves room for `header`, which is written there.
///
/// # Safety
/// The [`SCRATCH_ALIGNMENT`] bytes after the header's size from `free` are this block's alone.
unsafe fn block_after(free: Address, header: Header) -> Address {
    let block = free.plus(size_of::<Header>()).aligned_up(SCRATCH_ALIGNMENT);
    // SAFETY: the header fits between `free` and the block, whose alignment is more than its own.
    unsafe { block.pointer::<Header>().sub(1).write(header) };
    block
}

pub(super) fn allocate(bytes: usize) -> Option<Address> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let padded = bytes.checked_add(size_of::<Header>() + SCRATCH_ALIGNMENT)?;
    let (allocated, free) = if bytes < HUGE_PAGE {
        let allocated = Allocated::new(padded)?;
        let start = allocated.start;
        (allocated, start)
    } else {
        let colour = COUNT.fetch_add(1, Ordering::Relaxed) % COLOURS.0 * COLOURS.1;
        Allocated::on_huge_pages(padded.checked_add(colour)?).map(|(it, first)| (it, first.plus(colour)))?
    };
    // SAFETY: `padded` bytes follow `free`.
    Some(unsafe { block_after(free, Header::Own(allocated)) })
}

/// As `allocate`, but blocks of a middling size share huge pages. No part of a slab is handed out twice.
pub(super) fn allocate_from_slab(bytes: usize) -> Option<Address> {
    /// The slab that is being cut, and what is left of it.
    static OPEN: Mutex<(Weak<Allocated>, Address, usize)> =
        Mutex::new((Weak::new(), Address { buffer: 0, offset: 0 }, 0));
    if !(LEAST_IN_SLAB..SLAB_BYTES / 4).contains(&bytes) {
        return allocate(bytes);
    }
    let taken = bytes.next_multiple_of(SCRATCH_ALIGNMENT) + SCRATCH_ALIGNMENT;
    let (open, free, left) = &mut *OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let slab = match open.upgrade().filter(|_| taken <= *left) {
        Some(slab) => slab,
        None => {
            // Under a tight limit on address space, the block alone may still fit.
            let Some((slab, first)) = Allocated::on_huge_pages(SLAB_BYTES) else { return allocate(bytes) };
            let slab = Arc::new(slab);
            (*open, *free, *left) = (Arc::downgrade(&slab), first, SLAB_BYTES);
            slab
        }
    };
    // SAFETY: `free` is aligned, and the lock makes the `taken` bytes from there this block's.
    let block = unsafe { block_after(*free, Header::InSlab(slab)) };
    (*free, *left) = (free.plus(taken), *left - taken);
    Some(block)
}

/// # Safety
/// This module gave `block`, which has not been freed and will not be used again.
pub(super) unsafe fn free(block: Address) {
    // SAFETY: `block_after` wrote the header. It is moved out before its memory goes.
    drop(unsafe { block.pointer::<Header>().sub(1).read() });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_zeroed_and_apart() {
        let sizes = [1, LEAST_IN_SLAB, 300_001, HUGE_PAGE - 1, HUGE_PAGE, 3 * HUGE_PAGE + 5].repeat(3);
        let each = sizes.iter().flat_map(|&bytes| [allocate(bytes), allocate_from_slab(bytes)].map(|it| (it, bytes)));
        let blocks = Vec::from_iter(each.map(|(block, bytes)| (block.unwrap(), bytes)));
        for &(block, bytes) in &blocks {
            // SAFETY: the block has that many bytes.
            let contents = unsafe { std::slice::from_raw_parts_mut(block.pointer::<u8>(), bytes) };
            assert!(block.offset.is_multiple_of(SCRATCH_ALIGNMENT) && contents.iter().all(|&byte| byte == 0));
            contents.fill(0xff);
        }
        // SAFETY: each is freed once. A header that a neighbour had overwritten would crash here.
        blocks.into_iter().for_each(|(block, _)| unsafe { free(block) });
    }
}

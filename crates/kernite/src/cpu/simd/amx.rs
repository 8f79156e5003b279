//! AMX: eight registers that each hold a matrix, and products of bf16 between them.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::Isa;

/// Whether `isa` is not capped, the processor multiplies tiles of bf16, and Linux lets this process use them.
pub(in crate::cpu) fn is_present(isa: Isa) -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    static PRESENT: OnceLock<bool> = OnceLock::new();
    let has_tiles = || __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES;
    // SAFETY: the request takes no pointer, and only lets the kernel save more registers for this process.
    let is_permitted = || unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0;
    isa == Isa::Avx512
        && *PRESENT.get_or_init(|| is_x86_feature_detected!("avx512bf16") && has_tiles() && is_permitted())
}

/// A thread's hold on the registers, as eight tiles of 16 rows by 64 bytes.
pub(in crate::cpu) struct Tiles(PhantomData<*const ()>);

impl Tiles {
    /// # Safety
    /// AMX [`is_present`], and this thread holds no others.
    pub unsafe fn claim() -> Self {
        // The palette, then each tile's bytes in a row, as 16 bits, and then its rows.
        static CONFIGURATION: [u64; 8] = {
            let widths = 0x0040_0040_0040_0040;
            [1, 0, widths, widths, 0, 0, 0x1010_1010_1010_1010, 0]
        };
        // SAFETY: it reads those 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &CONFIGURATION, options(nostack, readonly, preserves_flags)) };
        Self(PhantomData)
    }
}

impl Drop for Tiles {
    fn drop(&mut self) {
        // SAFETY: nothing is kept in the tiles between products.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

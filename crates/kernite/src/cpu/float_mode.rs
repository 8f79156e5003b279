//! A thread's floating-point mode: whether denormals are flushed to zero, and which way results round.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// The bits of the control register that change a result. Exception flags and traps stay each thread's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FloatMode(Register);

/// Has the CPU take subnormal numbers as 0 during `work`, on this thread and in the runs that it makes.
///
/// Some trained networks are full of them, and a product with one takes Intel's processors a hundred times as long.
pub fn without_subnormals<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(FloatMode);

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.adopt();
        }
    }

    let before = Restore(FloatMode::current());
    FloatMode(before.0.0 | FloatMode::FLUSH_TO_ZERO.0).adopt();
    work()
}

impl FloatMode {
    pub const FLUSH_TO_ZERO: Self = Self(if cfg!(target_arch = "x86_64") { 0x8040 } else { 1 << 24 });

    pub fn current() -> Self {
        Self(read() & MODE_BITS)
    }

    /// Makes it the calling thread's.
    pub fn adopt(self) {
        let register = read();
        if register & MODE_BITS != self.0 {
            write(register & !MODE_BITS | self.0);
        }
    }
}

#[cfg(target_arch = "x86_64")]
type Register = u32;

/// MXCSR's FTZ, rounding control and DAZ.
#[cfg(target_arch = "x86_64")]
const MODE_BITS: Register = 0xe040;

#[cfg(target_arch = "x86_64")]
fn read() -> Register {
    let mut register = 0;
    // SAFETY: it stores four bytes in a local.
    unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut register, options(nostack, preserves_flags)) };
    register
}

#[cfg(target_arch = "x86_64")]
fn write(register: Register) {
    // SAFETY: every bit is one of the mode's or was read from this register, so none is reserved.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const register, options(nostack)) };
}

#[cfg(not(target_arch = "x86_64"))]
type Register = u64;

/// FPCR's AHP, DN, FZ, rounding mode, FZ16, NEP, AH and FIZ.
#[cfg(not(target_arch = "x86_64"))]
const MODE_BITS: Register = 0x07c8_0007;

#[cfg(target_arch = "aarch64")]
fn read() -> Register {
    let register;
    // SAFETY: user code may read FPCR.
    unsafe { asm!("mrs {}, fpcr", out(reg) register, options(nostack, preserves_flags)) };
    register
}

#[cfg(target_arch = "aarch64")]
fn write(register: Register) {
    // SAFETY: every bit is one of the mode's or was read from this register, so none is reserved.
    unsafe { asm!("msr fpcr, {}", in(reg) register, options(nostack, preserves_flags)) };
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn read() -> Register {
    0
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn write(_register: Register) {}

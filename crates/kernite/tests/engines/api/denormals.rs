//! The pool's threads follow the caller's flush-to-zero mode.

#![allow(unsafe_code)]

use kernite::op::Conv;
use kernite::{Algorithm, PlanOptions, Result};

use super::{cpu, filled, values};

fn set_mxcsr(value: u32) {
    // SAFETY: the test's values set no reserved bit, and mask every exception.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const value) };
}

#[test]
fn a_mode_that_is_set_after_the_first_call_holds_for_every_output() -> Result<()> {
    const STANDARD: u32 = 0x1f80;
    const FLUSHING: u32 = STANDARD | 0x8040;
    let cpu = cpu();
    let (x, w) = (filled(&cpu, &[8, 4, 48, 48], 1e-39), filled(&cpu, &[8, 4, 3, 3], 1.0));
    let conv = Conv::new().forward(x.desc(), w.desc())?;
    let plan = cpu.plan_with(&conv, &PlanOptions::new().algorithm(Algorithm::ImplicitGemm))?;
    let mut y = filled(&cpu, conv.output().sizes(), 1.0);
    for mode in [STANDARD, FLUSHING, FLUSHING, STANDARD] {
        set_mxcsr(mode);
        plan.run(x.view(), w.view(), y.view_mut())?;
        assert!(values(&y).iter().all(|value| (value.to_bits() == 0) == (mode == FLUSHING)), "under {mode:#x}");
    }
    Ok(())
}

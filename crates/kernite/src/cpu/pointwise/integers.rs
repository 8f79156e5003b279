//! The passes over integers. They are plain loops, which the compiler vectorises where it can.

use crate::cpu::transfer::{Strided, load_integer, store_integer};
use crate::op::pointwise::IntegerFn;

/// Sets the first `len` elements of each row of `to`, which are `width` apart, from the tensor.
///
/// # Safety
/// `from` holds integers, and is valid for reading as many rows of `len`.
pub(super) unsafe fn fetch(from: &Strided, len: usize, to: &mut [i64], width: usize) {
    for (row, to) in to.chunks_mut(width).enumerate() {
        for (column, to) in to[..len].iter_mut().enumerate() {
            // SAFETY: the element is in one of the rows.
            *to = unsafe { load_integer(from.start, from.dtype, row * from.pitch + column * from.step) };
        }
    }
}

/// The other way round.
///
/// # Safety
/// `to` holds integers, and is valid for writing as many rows of `len`.
pub(super) unsafe fn store(from: &[i64], width: usize, to: &Strided, len: usize) {
    for (row, from) in from.chunks(width).enumerate() {
        for (column, &value) in from[..len].iter().enumerate() {
            // SAFETY: the element is in one of the rows.
            unsafe { store_integer(to.start, to.dtype, row * to.pitch + column * to.step, value) };
        }
    }
}

pub(super) fn select(conditions: &[i64], yes: &[i64], no: &[i64], out: &mut [i64]) {
    for ((out, &condition), (&yes, &no)) in out.iter_mut().zip(conditions).zip(yes.iter().zip(no)) {
        *out = if condition == 0 { no } else { yes };
    }
}

pub(super) fn binary(function: IntegerFn, a: &[i64], b: &[i64], out: &mut [i64]) {
    macro_rules! each {
        (|$a:ident, $b:ident| $body:expr) => {
            out.iter_mut().zip(a.iter().zip(b)).for_each(|(out, (&$a, &$b))| *out = $body)
        };
    }
    match function {
        IntegerFn::Add => each!(|a, b| a.wrapping_add(b)),
        IntegerFn::Subtract => each!(|a, b| a.wrapping_sub(b)),
        IntegerFn::Multiply => each!(|a, b| a.wrapping_mul(b)),
        IntegerFn::Divide => each!(|a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
        IntegerFn::Remainder => each!(|a, b| a.checked_rem(b).unwrap_or(0)),
        IntegerFn::Power => each!(|a, b| power(a, b)),
        IntegerFn::Minimum => each!(|a, b| a.min(b)),
        IntegerFn::Maximum => each!(|a, b| a.max(b)),
        IntegerFn::Less => each!(|a, b| (a < b).into()),
        IntegerFn::LessOrEqual => each!(|a, b| (a <= b).into()),
        IntegerFn::Equal => each!(|a, b| (a == b).into()),
        IntegerFn::NotEqual => each!(|a, b| (a != b).into()),
        IntegerFn::And => each!(|a, b| a & b),
        IntegerFn::Or => each!(|a, b| a | b),
        IntegerFn::Xor => each!(|a, b| a ^ b),
        IntegerFn::ShiftLeft => each!(|a, b| if (0..64).contains(&b) { a << b } else { 0 }),
        IntegerFn::ShiftRight => each!(|a, b| a >> (b as u64).min(63)),
    }
}

fn power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    let (mut result, mut bits) = (1i64, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}

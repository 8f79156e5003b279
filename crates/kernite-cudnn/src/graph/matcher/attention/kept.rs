//! Dropout's mask as an output, which tests ask for. No kernel stores it, so pointwise steps follow the formula in
//! `docs/attention.md`.

use kernite::op::Expression;
use kernite::{DType, TensorDesc};

use crate::graph::program::{Binding, Program, Step};
use crate::status::Result;

/// Adds the steps that write 1 to `mask` where a score is kept, and 0 elsewhere. Its sizes are those of the scores.
pub fn write(program: &mut Program, [seed, offset]: [Binding; 2], keep: f32, mask: Binding) -> Result {
    let (sizes, [a, b]) = (mask.desc.sizes(), [0, 1].map(Expression::input));
    let first = integers(program, &[1; 4], mix(a.clone(), bits(1)), &[seed])?;
    let key = integers(program, &[1; 4], mix(a.clone(), b.clone()), &[first, offset])?;
    let heads = numbered(program, &[sizes[0], sizes[1], 1, 1])?;
    let mut of_axis = |side: u64, [rows, columns]: [usize; 2]| {
        let draw = shifted(mix(a.clone(), b.clone() * bits(2) + bits(side)), 32);
        let inputs =
            [integers(program, heads.desc.sizes(), draw, &[key, heads])?, numbered(program, &[rows, columns])?];
        integers(program, &[sizes[0], sizes[1], rows, columns], scramble(low_half(a.clone() + b.clone())), &inputs)
    };
    let inputs = [of_axis(0, [sizes[2], 1])?, of_axis(1, [1, sizes[3]])?];
    let is_kept = (scramble(a ^ b) >> bits(8)).less(bits((keep * 16_777_216.0) as u64));
    program.steps.push(Step::pointwise(&is_kept, &inputs, mask)?);
    Ok(())
}

fn integers(program: &mut Program, sizes: &[usize], formula: Expression, inputs: &[Binding]) -> Result<Binding> {
    let result = program.temporary(TensorDesc::new(DType::I64, sizes)?)?;
    program.steps.push(Step::pointwise(&formula, inputs, result)?);
    Ok(result)
}

fn numbered(program: &mut Program, sizes: &[usize]) -> Result<Binding> {
    let desc = TensorDesc::new(DType::I32, sizes)?;
    Ok(program.indices(desc.len())?.seen_as(desc))
}

fn bits(value: u64) -> Expression {
    Expression::integer(value as i64)
}

/// To the right, with no sign.
fn shifted(x: Expression, count: u64) -> Expression {
    (x >> bits(count)) & bits(u64::MAX >> count)
}

fn low_half(x: Expression) -> Expression {
    x & bits(u32::MAX.into())
}

/// SplitMix64, so many `steps` from `state`.
fn mix(state: Expression, steps: Expression) -> Expression {
    let fold = |x: Expression, count| x.clone() ^ shifted(x, count);
    let x = fold(state + steps * bits(0x9e37_79b9_7f4a_7c15), 30) * bits(0xbf58_476d_1ce4_e5b9);
    fold(fold(x, 27) * bits(0x94d0_49bb_1331_11eb), 31)
}

/// The 32-bit finaliser of MurmurHash3.
fn scramble(x: Expression) -> Expression {
    let fold = |x: Expression, count| x.clone() ^ (x >> bits(count));
    let x = low_half(fold(x, 16) * bits(0x85eb_ca6b));
    fold(low_half(fold(x, 13) * bits(0xc2b2_ae35)), 16)
}

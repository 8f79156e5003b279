//! Arithmetic on pairs, and the operations that only move elements.

use kernite::op::BinaryFn;

use crate::{Array, indices};

/// `function` of two numbers.
pub fn binary(function: BinaryFn, a: f64, b: f64) -> f64 {
    match function {
        BinaryFn::Add => a + b,
        BinaryFn::Subtract => a - b,
        BinaryFn::Multiply => a * b,
        BinaryFn::Divide => a / b,
        BinaryFn::Minimum | BinaryFn::Maximum if a.is_nan() || b.is_nan() => f64::NAN,
        BinaryFn::Minimum | BinaryFn::MinimumNumber => a.min(b),
        BinaryFn::Maximum | BinaryFn::MaximumNumber => a.max(b),
        _ => unimplemented!("{function:?} has no reference"),
    }
}

/// The rows of `table` that `picks` names, with zeros for those that it lacks.
pub fn gather(table: &Array, picks: &[Option<f64>]) -> Array {
    Array::from_fn(&[&[picks.len()], &table.sizes[1..]].concat(), |index| {
        let row = picks[index[0]].filter(|row| (0.0..table.sizes[0] as f64).contains(row));
        row.map_or(0.0, |row| table.at(&[&[row as usize], &index[1..]].concat()))
    })
}

/// 1 for each element that is kept. Its chance is the top half of SplitMix64's output for its row-major index.
pub fn dropout_mask(sizes: &[usize], probability: f64, seed: u64, count: u64) -> Array {
    let (key, threshold) = (split_mix(split_mix(seed, 1), count), (probability * 2f64.powi(32)).round());
    let kept =
        (0..sizes.iter().product::<usize>()).map(|index| (split_mix(key, index as u64) >> 32) as f64 >= threshold);
    Array { sizes: sizes.into(), values: kept.map(f64::from).collect() }
}

/// The output of SplitMix64 so many `steps` from `state`.
pub(super) fn split_mix(state: u64, steps: u64) -> u64 {
    let mut bits = state.wrapping_add(steps.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)] {
        bits = (bits ^ (bits >> shift)).wrapping_mul(factor);
    }
    bits
}

fn per_axis(image: &[usize], factors: &[usize], combine: fn(usize, usize) -> usize) -> Vec<usize> {
    image.iter().zip([1, 1].iter().chain(factors)).map(|(&size, &factor)| combine(size, factor)).collect()
}

/// Each pixel of `x`, repeated.
pub fn upsample(x: &Array, factors: &[usize]) -> Array {
    let sizes = per_axis(&x.sizes, factors, |size, factor| size * factor);
    Array::from_fn(&sizes, |index| x.at(&per_axis(index, factors, |at, factor| at / factor)))
}

/// The gradient of [`upsample`].
pub fn upsample_backward(dy: &Array, factors: &[usize]) -> Array {
    let shrunk = |index: &[usize]| per_axis(index, factors, |at, factor| at / factor);
    let mut dx = Array::filled(&shrunk(&dy.sizes), 0.0);
    indices(&dy.sizes).for_each(|index| *dx.at_mut(&shrunk(&index)) += dy.at(&index));
    dx
}

use std::array::from_fn;

use super::*;
use crate::DType;

fn vector<V: Vector>(value: impl Fn(usize) -> f64) -> V {
    V::from_lanes(&from_fn(|lane| V::Real::from_f64(value(lane))))
}

#[track_caller]
fn expect<V: Vector>(got: V, right: impl Fn(usize) -> f64) {
    assert_eq!(got.lanes(), vector::<V>(right).lanes());
}

fn check_arithmetic<V: Vector>() {
    let (a, b) = (|lane| lane as f64 * 1.5 - 2.0, |lane| 1.0 - lane as f64 * 1.5);
    let (x, y) = (vector::<V>(a), vector::<V>(b));
    expect(x.mul_add(y, -x) - y / V::of(2.0), |lane| a(lane) * b(lane) - a(lane) - b(lane) / 2.0);
    expect((x * x).sqrt() + y.abs(), |lane| a(lane).abs() + b(lane).abs());
    expect(x.round(), |lane| a(lane).round_ties_even());
    expect(V::of(f64::NAN).max(x).min(y), |lane| a(lane).min(b(lane)));
    expect(V::select(x.lt(y), x, y), |lane| a(lane).min(b(lane)));
    assert_eq!([x.lt(y), x.le(y), x.eq(y) | x.is_nan(), !x.lt(y) & V::first(2)].map(Mask::bits), [1, 3, 2, 2]);
    expect(x.round().power_of_two(), |lane| a(lane).round_ties_even().exp2());
    let (mantissa, exponent) = (x.round().power_of_two() * V::of(1.25)).split_exponent();
    expect(mantissa, |_| 1.25);
    expect(exponent, |lane| a(lane).round_ties_even());
    assert_eq!([x.sum(), x.greatest()].map(Stored::to_f64), [(0..V::LANES).map(a).sum(), a(V::LANES - 1)]);
}

fn check_shuffles<V: Vector>() {
    let mut rows: [V; MAX_LANES] = from_fn(|row| vector(|lane| (row * V::LANES + lane) as f64));
    let (even, odd) = rows[0].deinterleave(rows[1]);
    expect(odd, |lane| (2 * lane + 1) as f64);
    let (low, high) = even.interleave(odd);
    assert_eq!([low, high].map(V::lanes), [rows[0], rows[1]].map(V::lanes));
    (0..V::LANES).for_each(|bits| expect(rows[0].exchange(bits), |lane| (lane ^ bits) as f64));
    expect(rows[0].permute(&from_fn(|lane| (lane / 2 * 3 % V::LANES) as u32)), |lane| (lane / 2 * 3 % V::LANES) as f64);
    V::transpose(&mut rows);
    (0..V::LANES).for_each(|row| expect(rows[row], |lane| (lane * V::LANES + row) as f64));
}

fn check_memory<V: Vector<Real = S::Wide>, S: Stored>() {
    // The second and third lie halfway between two bf16 numbers.
    let values = [0.1, 1.003_906_25, 1.011_718_75, -7e4, f64::INFINITY, 1e-6, -3.3, 0.0];
    for count in 0..=V::LANES {
        let right = |lane: usize, outside| S::from_f64(if lane < count { values[lane % 8] } else { outside });
        let mut memory = [S::from_f64(9.0); MAX_LANES];
        // SAFETY: the array holds a whole vector.
        let loaded: V = unsafe {
            S::store_first(vector::<V>(|lane| values[lane % 8]), memory.as_mut_ptr(), count);
            S::load_first(memory.as_ptr(), count)
        };
        assert_eq!(memory, from_fn(|lane| right(lane, 9.0)));
        expect(loaded, |lane| right(lane, 0.0).to_f64());
    }
}

#[test]
fn every_instruction_set_agrees_with_scalars() {
    for isa in [None, Some("avx2"), Some("portable")].map(Isa::detect) {
        for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
            dispatch!(isa, dtype, V => check_arithmetic::<V>());
            dispatch!(isa, dtype, V => vectorized!(V, check_shuffles::<V>()));
            dispatch!(isa, dtype, V, S => check_memory::<V, S>());
        }
    }
}

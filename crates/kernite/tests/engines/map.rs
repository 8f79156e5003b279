//! Filling, conversion, arithmetic and upsampling.

use kernite::op::{Binary, BinaryFn, Convert, Fill, Unary, UnaryFn, Upsample, UpsampleBackward};
use kernite::{DType, Result};
use testkit::{Accuracy, Array, DTYPES, Layout, Operand, Random, Trial, check, reference, rounded};

use crate::shapes;

/// An input that broadcasts to `sizes`.
pub fn broadcast(
    trial: &mut Trial,
    name: &'static str,
    dtype: DType,
    sizes: &[usize],
    value: impl FnMut(&mut Random) -> f64,
) -> Result<Operand> {
    let mut sizes =
        if trial.random.chance(0.35) { shapes::collapsed(&mut trial.random, sizes) } else { sizes.to_vec() };
    if sizes.first() == Some(&1) && trial.layout != Layout::ChannelsLast {
        sizes.remove(0);
    }
    trial.input_from(name, dtype, &sizes, value)
}

/// Mostly `usual`, and otherwise any of `others`.
fn often(trial: &mut Trial, usual: DType, others: &[DType]) -> DType {
    if trial.random.chance(0.6) { usual } else { trial.random.pick(others) }
}

#[test]
fn fill() {
    check("fill", 40, |trial| {
        let (dtype, sizes) = (trial.random.pick(&DTYPES), shapes::any(&mut trial.random, 0..=8));
        let value = trial.random.pick(&[0.0, 2.5, -3.5, 0.1, 300.0, if dtype.is_float() { 7.0 } else { 3e9 }]);
        let out = trial.output("out", dtype, &sizes)?;
        trial.expect(&out, &Array::filled(&sizes, value), Accuracy::EXACT);
        trial.run(&Fill::new(&out.desc, value)?, |plan, on| plan.run_with(on.launch(), on.write(&out)));
        Ok(())
    });
}

#[test]
fn convert() {
    check("convert", 160, |trial| {
        let (from, sizes) = (often(trial, DType::F32, &DTYPES), shapes::any(&mut trial.random, 0..=8));
        let to = if trial.random.chance(0.4) { from } else { trial.random.pick(&DTYPES) };
        let range = trial.random.pick(&[2.0, 400.0]);
        let value = shapes::awkward(&mut trial.random, range);
        // Exact in f32, so that rounding by way of it changes nothing.
        let value = |random: &mut Random| rounded(DType::F32, value(random).clamp(-1e4, 1e4));
        let x = broadcast(trial, "x", from, &sizes, value)?;
        trial.layout = trial.random.pick(&[trial.layout, Layout::Contiguous, Layout::ChannelsLast]);
        let y = trial.output("y", to, &sizes)?;
        trial.expect(&y, &x.values.broadcast(&sizes), Accuracy::EXACT);
        trial.run(&Convert::new(&x.desc, &y.desc)?, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
        Ok(())
    });
}

#[test]
fn unary() {
    check("unary", 30, |trial| {
        let function = trial.random.pick(&[UnaryFn::Sqrt, UnaryFn::Complement]);
        let (from, sizes) = (trial.random.float_type(), shapes::any(&mut trial.random, 0..=5));
        let to = often(trial, from, &DTYPES[..4]);
        let x = broadcast(trial, "x", from, &sizes, |random| random.real(-1.0, 4.0))?;
        let (x, y) = (trial.scale(x), trial.output("y", to, &sizes)?);
        let result = x.scaled().broadcast(&sizes).map(|x| if function == UnaryFn::Sqrt { x.sqrt() } else { 1.0 - x });
        trial.expect(&y, &result, Accuracy::of_each(to, 1.0));
        let operation = Unary::new(function, &x.desc, &y.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
        Ok(())
    });
}

#[test]
fn binary() {
    use BinaryFn::{Add, Divide, Maximum, MaximumNumber, Minimum, MinimumNumber, Multiply, Subtract};
    check("binary", 120, |trial| {
        let function =
            trial.random.pick(&[Add, Add, Subtract, Multiply, Divide, Minimum, Maximum, MinimumNumber, MaximumNumber]);
        let is_float = function == Divide || trial.random.chance(0.8);
        let dtype = if is_float { trial.random.float_type() } else { trial.random.pick(&DTYPES[4..]) };
        let sizes = shapes::any(&mut trial.random, 0..=6);
        let mut operand = |name| {
            let dtype = often(trial, dtype, &DTYPES[if is_float { 0 } else { 4 }..]);
            let value = shapes::awkward(&mut trial.random, 2.0);
            // A divisor keeps away from 0, whose sign the reference need not share.
            let value = |random: &mut Random| match value(random) {
                _ if !dtype.is_float() => random.real(1.0, 40.0),
                small if function == Divide && small.abs() < 0.1 => 1.0,
                value => value,
            };
            broadcast(trial, name, dtype, &sizes, value)
                .map(|operand| if is_float { trial.scale(operand) } else { operand })
        };
        let (a, b) = (operand("a")?, operand("b")?);
        let is_whole = a.desc.sizes() == sizes && a.desc.dtype() == dtype && a.desc.span() >= a.desc.len();
        let in_place = is_whole && trial.layout != Layout::Arbitrary && a.alpha == 1.0 && trial.random.chance(0.4);
        let out = if in_place { a.clone() } else { trial.output("out", dtype, &sizes)? };
        let result = a.scaled().broadcast(&sizes).zip(&b.scaled(), |a, b| reference::binary(function, a, b));
        trial.expect(&out, &result, Accuracy::of_each(dtype, 1.0));
        trial.run(&Binary::new(function, &a.desc, &b.desc, &out.desc)?, |plan, on| match in_place {
            true => plan.run_in_place_with(on.launch(), on.write(&out), on.read(&b)),
            false => plan.run_with(on.launch(), on.read(&a), on.read(&b), on.write(&out)),
        });
        Ok(())
    });
}

#[test]
fn upsample() {
    check("upsample", 40, |trial| {
        let (dtype, rank) = (trial.random.float_type(), trial.random.size(1..=3));
        let (factors, channels) = (trial.random.sizes(rank, 1..=4), trial.random.pick(&[1, 3, 16, 40]));
        let sizes =
            [vec![trial.random.size(1..=3), channels], trial.random.sizes(rank, 1..=[60, 12, 5][rank - 1])].concat();
        let large = reference::upsample(&Array::filled(&sizes, 0.0), &factors).sizes;
        if trial.random.chance(0.5) {
            let (x, y) = (trial.input("x", dtype, &sizes)?, trial.output("y", dtype, &large)?);
            trial.expect(&y, &reference::upsample(&x.values, &factors), Accuracy::EXACT);
            let operation = Upsample::new(&x.desc, &factors)?.with_output(&y.desc)?;
            trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
        } else {
            let (dy, dx) = (trial.input("dy", dtype, &large)?, trial.output("dx", dtype, &sizes)?);
            trial.expect(&dx, &reference::upsample_backward(&dy.values, &factors), Accuracy::of_largest(dtype, 1.0));
            let operation = UpsampleBackward::new(&dy.desc, &factors)?.with_output(&dx.desc)?;
            trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&dy), on.write(&dx)));
        }
        Ok(())
    });
}

//! Reductions.

use kernite::DType;
use kernite::op::{Dot, Reduce, Reduction};
use testkit::{Accuracy, FLOATS, Random, Trial, check, reference};

use crate::shapes;

/// `value` gives the source of the elements, from how many are reduced at once.
fn reduce<F: FnMut(&mut Random) -> f64>(
    trial: &mut Trial,
    reductions: &[Reduction],
    outputs: &[DType],
    value: impl FnOnce(&mut Random, f64) -> F,
) -> kernite::Result<()> {
    let (reduction, dtype) = (trial.random.pick(reductions), trial.random.float_type());
    let sizes = shapes::any(&mut trial.random, 1..=6);
    let kept = shapes::collapsed(&mut trial.random, &sizes);
    let count = (sizes.iter().product::<usize>() / kept.iter().product::<usize>()) as f64;
    let to = if outputs.contains(&dtype) && trial.random.chance(0.6) { dtype } else { trial.random.pick(outputs) };
    let value = value(&mut trial.random, count);
    let (x, y) = (trial.input_from("x", dtype, &sizes, value)?, trial.output("y", to, &kept)?);
    let accuracy = match reduction {
        Reduction::Sum => Accuracy::of_each(dtype, count.sqrt()),
        Reduction::Mean => Accuracy::of_each(dtype, 1.0 / count.sqrt()),
        _ => Accuracy::of_each(dtype, 0.0),
    };
    trial.expect(&y, &reference::reduce(reduction, &x.values, &kept), accuracy);
    trial.run(&Reduce::new(reduction, &x.desc, &y.desc)?, |plan, on| {
        plan.run_with(on.launch(), on.read(&x), on.write(&y))
    });
    Ok(())
}

#[test]
fn values() {
    use Reduction::{Maximum, MaximumMagnitude, Mean, Minimum, Norm1, Norm2, Sum};
    let reductions = [Sum, Sum, Sum, Mean, Minimum, Maximum, MaximumMagnitude, Norm1, Norm2];
    check("reduce values", 120, |trial| reduce(trial, &reductions, &FLOATS, |random, _| shapes::awkward(random, 0.5)));
}

#[test]
fn products() {
    // All but a few factors are 1 or -1, so that no product leaves the range of f16.
    let factors = |_: &mut Random, count: f64| {
        move |random: &mut Random| match random.pick(&[1.0, -1.0]) {
            _ if random.chance(0.3 / count) => 0.0,
            sign if random.chance(8.0 / count) => sign * random.real(0.7, 1.4),
            sign => sign,
        }
    };
    check("reduce products", 30, |trial| {
        reduce(trial, &[Reduction::Product, Reduction::ProductOfNonZeros], &FLOATS, factors)
    });
}

#[test]
fn sums_of_products() {
    check("dot", 40, |trial| {
        let (dtype, sizes) = (trial.random.float_type(), shapes::any(&mut trial.random, 1..=6));
        let kept = shapes::collapsed(&mut trial.random, &sizes);
        let count = (sizes.iter().product::<usize>() / kept.iter().product::<usize>()) as f64;
        let to = if trial.random.chance(0.6) { dtype } else { trial.random.pick(&FLOATS) };
        let (x, factors) = (trial.input("x", dtype, &sizes)?, trial.input("factors", dtype, &sizes)?);
        let (y, products) = (trial.output("y", to, &kept)?, x.values.zip(&factors.values, |x, factor| x * factor));
        trial.expect(&y, &reference::reduce(Reduction::Sum, &products, &kept), Accuracy::of_each(dtype, count.sqrt()));
        trial.run(&Dot::new(&x.desc, &factors.desc, &y.desc)?, |plan, on| {
            plan.run_with(on.launch(), on.read(&x), on.read(&factors), on.write(&y))
        });
        Ok(())
    });
}

#[test]
fn positions() {
    let reductions = [Reduction::ArgMinimum, Reduction::ArgMaximum, Reduction::ArgMaximumMagnitude];
    check("reduce positions", 60, |trial| {
        reduce(trial, &reductions, &[DType::I32, DType::I64], |random, _| shapes::awkward(random, 1.0))
    });
}

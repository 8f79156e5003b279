//! Activations and their gradients.

use testkit::reference::Activation::{self, ClippedRelu, Relu};
use testkit::{Accuracy, Random, check};

use crate::shapes;

/// Near zero, in the bend, and far into both tails.
fn spread(random: &mut Random) -> f64 {
    random.real(-1.0, 1.0) * random.pick(&[0.0, 1e-3, 1.0, 1.0, 4.0, 4.0, 15.0, 200.0])
}

#[test]
fn forward() {
    check("activation forward", 80, |trial| {
        let (activation, propagates) = (trial.random.pick(&Activation::ALL), trial.random.chance(0.5));
        let (dtype, sizes) = (trial.random.float_type(), shapes::any(&mut trial.random, 0..=5));
        let value = |random: &mut Random| if random.chance(0.02) { f64::NAN } else { spread(random) };
        let (in_place, desc) = (trial.random.chance(0.2), trial.desc(dtype, &sizes)?);
        let x = trial.generated("x", &desc, value);
        let y = if in_place { x.clone() } else { trial.output("y", dtype, &sizes)? };
        let clears = !propagates && matches!(activation, Relu | ClippedRelu(_));
        let result = x.values.map(|x| if x.is_nan() && clears { 0.0 } else { activation.value(x) });
        trial.expect(&y, &result, Accuracy::of_each(dtype, 0.1));
        let operation = activation.operation().propagate_nan(propagates).forward(&x.desc)?.with_output(&y.desc)?;
        trial.run(&operation, |plan, on| match in_place {
            true => plan.run_in_place_with(on.launch(), on.write(&y)),
            false => plan.run_with(on.launch(), on.read(&x), on.write(&y)),
        });
        Ok(())
    });
}

#[test]
fn backward() {
    check("activation backward", 80, |trial| {
        let activation = trial.random.pick(&Activation::ALL);
        let from_output = activation.slope_at_output(0.5).is_some() && trial.random.chance(0.5);
        let (dtype, sizes) = (trial.random.float_type(), shapes::any(&mut trial.random, 0..=5));
        let point = |random: &mut Random| if from_output { activation.value(spread(random)) } else { spread(random) };
        let at = trial.input_from("at", dtype, &sizes, point)?;
        let slopes = at
            .values
            .map(|at| activation.slope_at_output(at).filter(|_| from_output).unwrap_or_else(|| activation.slope(at)));
        let (in_place, desc) = (trial.random.chance(0.2), trial.desc(dtype, &sizes)?);
        // A ReLU that is off stops even a NaN.
        let spoilt = if matches!(activation, Relu | ClippedRelu(_)) { 0.02 } else { 0.0 };
        let dy = trial.generated(
            "dy",
            &desc,
            |random| if random.chance(spoilt) { f64::NAN } else { random.real(-1.0, 1.0) },
        );
        let dx = if in_place { dy.clone() } else { trial.output("dx", dtype, &sizes)? };
        let result = dy.values.zip(&slopes, |dy, slope| if slope == 0.0 { 0.0 } else { dy * slope });
        trial.expect(&dx, &result, Accuracy::of_each(dtype, 0.5));
        let operation = match from_output {
            true => activation.operation().backward_from_output(&at.desc, &dy.desc)?,
            false => activation.operation().backward(&at.desc, &dy.desc)?,
        };
        trial.run(&operation.with_output(&dx.desc)?, |plan, on| match in_place {
            true => plan.run_in_place_with(on.launch(), on.read(&at), on.write(&dx)),
            false => plan.run_with(on.launch(), on.read(&at), on.read(&dy), on.write(&dx)),
        });
        Ok(())
    });
}

//! Local response normalisation.

use testkit::reference::Lrn;
use testkit::{Accuracy, Trial, check};

use crate::shapes;

fn settings(trial: &mut Trial) -> (Lrn, Vec<usize>) {
    let random = &mut trial.random;
    let window = random.pick(&[1, 2, 3, 4, 5, 5, 5, 5, 7, 9, 16, 41]);
    let (alpha, beta) = (random.pick(&[1e-4, 0.5, 3.0]), random.pick(&[0.75, 0.75, 0.75, 0.5, 1.0, 0.3, 1.7]));
    (Lrn { window, alpha, beta, k: random.pick(&[1.0, 2.0, 0.3]) }, shapes::any(random, 2..=5))
}

#[test]
fn forward() {
    check("lrn forward", 80, |trial| {
        let ((lrn, sizes), dtype) = (settings(trial), trial.random.float_type());
        // A running sum over the channels would carry these far past their windows.
        let (rare, outlier) = (trial.random.pick(&[0.0, 0.0, 0.01]), trial.random.pick(&[f64::NAN, 3e4]));
        let x =
            trial.input_from(
                "x",
                dtype,
                &sizes,
                |random| if random.chance(rare) { outlier } else { random.real(-3.0, 3.0) },
            )?;
        let y = trial.output("y", dtype, &sizes)?;
        trial.expect(&y, &lrn.forward(&x.values), Accuracy::of_each(dtype, 0.1));
        let operation = lrn.operation().forward(&x.desc)?.with_output(&y.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
        Ok(())
    });
}

#[test]
fn backward() {
    check("lrn backward", 80, |trial| {
        let ((lrn, sizes), dtype) = (settings(trial), trial.random.float_type());
        let x = trial.input_from("x", dtype, &sizes, |random| random.real(-3.0, 3.0))?;
        let (dy, dx) = (trial.input("dy", dtype, &sizes)?, trial.output("dx", dtype, &sizes)?);
        trial.expect(&dx, &lrn.backward(&x.values, &dy.values), Accuracy::of_largest(dtype, 0.5));
        let operation = lrn.operation().backward(&x.desc, &dy.desc)?.with_output(&dx.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.read(&dy), on.write(&dx)));
        Ok(())
    });
}

//! Softmax and cross-entropy.

use kernite::op::{CrossEntropy, Reduce, Reduction, Softmax};
use kernite::{DType, Device, Result, TensorDesc};
use testkit::{Accuracy, Array, Random, Trial, check, reference};

use crate::shapes;

/// The settings, whether they take the logarithm, the sizes, and those with 1 on the chosen axes.
fn settings(trial: &mut Trial) -> (Softmax, bool, Vec<usize>, Vec<usize>) {
    let (sizes, log) = (shapes::any(&mut trial.random, 1..=5), trial.random.chance(0.4));
    let kept = shapes::collapsed(&mut trial.random, &sizes);
    let axes: Vec<_> = (0..sizes.len()).filter(|&axis| kept[axis] == 1).collect();
    (Softmax::over(axes).log(log), log, sizes, kept)
}

/// In some cases so far from 0 that `exp` alone would overflow or vanish.
fn logits(random: &mut Random) -> impl Fn(&mut Random) -> f64 + use<> {
    let centre = random.pick(&[0.0, 0.0, 900.0, -900.0]);
    move |random| centre + random.real(-6.0, 6.0)
}

#[test]
fn forward() {
    check("softmax forward", 80, |trial| {
        let ((softmax, log, sizes, kept), dtype) = (settings(trial), trial.random.float_type());
        let (in_place, desc, logit) = (trial.random.chance(0.2), trial.desc(dtype, &sizes)?, logits(&mut trial.random));
        let masked = trial.random.pick(&[0.0, 0.0, 0.2]);
        let x =
            trial.generated("x", &desc, |random| if random.chance(masked) { f64::NEG_INFINITY } else { logit(random) });
        let y = if in_place { x.clone() } else { trial.output("y", dtype, &sizes)? };
        let result = reference::log_softmax(&x.values, &kept).map(|value| if log { value } else { value.exp() });
        trial.expect(&y, &result, Accuracy::of_each(dtype, if log { 1.0 } else { 0.0 }));
        trial.run(&softmax.forward(&x.desc)?.with_output(&y.desc)?, |plan, on| match in_place {
            true => plan.run_in_place_with(on.launch(), on.write(&y)),
            false => plan.run_with(on.launch(), on.read(&x), on.write(&y)),
        });
        Ok(())
    });
}

#[test]
fn backward() {
    check("softmax backward", 60, |trial| {
        let ((softmax, log, sizes, kept), dtype) = (settings(trial), trial.random.float_type());
        let logs = reference::log_softmax(&Array::filled(&sizes, 0.0).map(|_| trial.random.real(-3.0, 3.0)), &kept);
        let desc = trial.desc(dtype, &sizes)?;
        let y = trial.given("y", &desc, &logs.map(|value| if log { value } else { value.exp() }));
        let (dy, dx) = (trial.input("dy", dtype, &sizes)?, trial.output("dx", dtype, &sizes)?);
        let accuracy = Accuracy::of_largest(dtype, if log { 1.0 } else { y.values.magnitude() });
        trial.expect(&dx, &reference::softmax_backward(&y.values, &dy.values, &kept, log), accuracy);
        let operation = softmax.backward(&y.desc, &dy.desc)?.with_output(&dx.desc)?;
        trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&y), on.read(&dy), on.write(&dx)));
        Ok(())
    });
}

#[test]
fn cross_entropy() {
    check("cross-entropy", 40, |trial| {
        let (dtype, label_type) = (trial.random.float_type(), trial.random.pick(&[DType::I32, DType::I64]));
        let classes = trial.random.pick(&[1, 2, 3, 10, 16, 37, 64, 100, 1000, 5003]);
        let (sizes, logit) = ([trial.random.size(1..=(60_000 / classes).min(300)), classes], logits(&mut trial.random));
        let logits = trial.input_from("logits", dtype, &sizes, logit)?;
        let label = |random: &mut Random| match random.chance(0.1) {
            true => random.pick(&[-1.0, -100.0, classes as f64, 1e12]),
            false => random.size(0..=classes - 1) as f64,
        };
        let labels = trial.input_from("labels", label_type, &sizes[..1], label)?;
        let gradient = trial.output("gradient", dtype, &sizes)?;
        let operation = CrossEntropy::new(&logits.desc, &labels.desc)?.with_output(&gradient.desc)?;
        let loss = trial.blended("loss", operation.loss());
        let (losses, slopes) = reference::cross_entropy(&logits.values, &labels.values);
        trial.expect(&loss, &losses, Accuracy::of_each(dtype, 1.0));
        trial.expect(&gradient, &slopes, Accuracy::of_each(dtype, 0.1));
        trial.run(&operation, |plan, on| {
            plan.run_with(on.launch(), on.read(&logits), on.read(&labels), on.write(&loss), on.write(&gradient))
        });
        Ok(())
    });
}

#[test]
fn short_rows_get_a_lane_each_on_the_cpu() -> Result<()> {
    let cpu = Device::open("cpu")?;
    for len in [2, 3, 5, 21] {
        let (x, each) = (TensorDesc::new(DType::F32, &[100_000, len])?, TensorDesc::new(DType::I32, &[100_000, 1])?);
        assert_eq!(cpu.plan(&Softmax::over([1]).forward(&x)?)?.engine(), "softmax-short");
        assert_eq!(cpu.plan(&Softmax::over([1]).backward(&x, &x)?)?.engine(), "softmax-short");
        assert_eq!(cpu.plan(&CrossEntropy::new(&x, &each.reshape(&[100_000])?)?)?.engine(), "cross-entropy-short");
        assert_eq!(cpu.plan(&Reduce::new(Reduction::ArgMaximum, &x, &each)?)?.engine(), "reduce-short");
    }
    Ok(())
}

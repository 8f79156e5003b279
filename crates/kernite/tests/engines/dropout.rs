//! Dropout, whose mask is the same on every device and in every layout.

use kernite::op::Dropout;
use kernite::{DType, TensorDesc};
use testkit::{Accuracy, Array, check, reference};

use crate::shapes;

#[test]
fn forward() {
    check("dropout", 40, |trial| {
        let (dtype, sizes) = (trial.random.float_type(), shapes::any(&mut trial.random, 0..=5));
        let probability = trial.random.pick(&[0.0, 0.1, 0.25, 0.5, 0.5, 0.9, 1.0]);
        let (seed, count) = (trial.random.bits() as i64 >> 12, trial.random.size(0..=5000));
        let pair = |count: usize| Array { sizes: vec![2], values: vec![seed as f64, count as f64] };
        let state = trial.given("state", &TensorDesc::new(DType::I64, &[2])?, &pair(count));
        let (x, y) = (trial.input("x", dtype, &sizes)?, trial.output("y", dtype, &sizes)?);
        let mask = trial.output("mask", DType::U8, &sizes)?;
        let kept = reference::dropout_mask(&sizes, probability, seed as u64, count as u64);
        let share = kept.values.iter().sum::<f64>() / kept.values.len() as f64;
        assert!((share + probability - 1.0).abs() <= 2.5 / (kept.values.len() as f64).sqrt(), "{share} were kept");
        let result = x.values.zip(&kept, |x, kept| if kept == 1.0 { x / (1.0 - probability) } else { 0.0 });
        trial.expect(&y, &result, Accuracy::of_each(dtype, 0.0));
        trial.expect(&mask, &kept, Accuracy::EXACT);
        trial.expect(&state, &pair(count + 1), Accuracy::EXACT);
        trial.run(&Dropout::new(&x.desc, probability)?.with_output(&y.desc)?.with_mask(&mask.desc)?, |plan, on| {
            plan.run_with(on.launch(), on.read(&x), on.write(&state), on.write(&y), on.write(&mask))
        });
        Ok(())
    });
}

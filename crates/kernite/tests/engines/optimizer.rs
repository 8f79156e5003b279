//! Optimiser steps.

use kernite::{DType, TensorDesc};
use testkit::reference::{Optimizer, Rule};
use testkit::{Accuracy, Array, check};

#[test]
fn step() {
    check("optimizer step", 60, |trial| {
        let random = &mut trial.random;
        let rule = random.pick(&[Rule::Sgd, Rule::Sgd, Rule::Adam, Rule::AdamW, Rule::AmsGrad, Rule::AdaDelta]);
        let betas = [random.pick(&[0.0, 0.9, 0.9]), random.pick(&[0.999, 0.95])];
        let optimizer =
            Optimizer { rule, betas, epsilon: random.pick(&[1e-8, 1e-3]), weight_decay: random.pick(&[0.0, 0.1]) };
        let (rate, number, factor) =
            (random.pick(&[0.5, 0.125]), random.pick(&[1.0, 2.0, 70.0, 1e5]), random.pick(&[1.0, 0.25]));
        let most = random.pick(&[40, 700, 40_000]);
        let (len, dtype) = (random.size(1..=most), random.pick(&[DType::F32, DType::F32, DType::F64]));
        let (gradient_type, copy_type) = (random.float_type(), random.chance(0.3).then(|| random.float_type()));

        let desc = TensorDesc::new(dtype, &[len])?;
        let weights = trial.generated("weights", &desc, |random| random.real(-1.0, 1.0));
        let gradient = trial.generated("gradient", &desc.with_dtype(gradient_type), |random| random.real(-1.0, 1.0));
        let copy = copy_type.map(|dtype| trial.blank("copy", &desc.with_dtype(dtype)));
        let mut operation = optimizer.operation().step(&desc, &gradient.desc)?;
        let schedule = trial.given(
            "schedule",
            operation.schedule(),
            &Array { sizes: vec![3], values: vec![rate, number, factor] },
        );
        let state = operation.state().map(|desc| trial.generated("state", desc, |random| random.real(0.01, 0.5)));

        let mut rows = state.as_ref().map_or(Array::filled(&[0, len], 0.0), |state| state.values.clone());
        let stepped = Array::from_fn(&[len], |at| {
            let mut moments = [0, 1, 2].map(|row| rows.values.get(row * len + at[0]).copied().unwrap_or(0.0));
            let weight =
                optimizer.step(rate, number, weights.values.at(at), factor * gradient.values.at(at), &mut moments);
            (0..rows.sizes[0]).for_each(|row| rows.values[row * len + at[0]] = moments[row]);
            weight
        });
        trial.expect(&weights, &stepped, Accuracy::of_each(dtype, 1.0));
        if let Some(state) = &state {
            trial.expect(state, &rows, Accuracy::of_each(dtype, 0.5));
        }
        if let Some(copy) = &copy {
            trial.expect(copy, &stepped, Accuracy::of_each(dtype, 1.0));
            operation = operation.with_copy(&copy.desc)?;
        }
        trial.run(&operation, |plan, on| {
            let [state, copy] = [&state, &copy].map(|extra| extra.as_ref().map(|extra| on.write(extra)));
            plan.run_with(on.launch(), on.read(&schedule), on.read(&gradient), on.write(&weights), state, copy)
        });
        Ok(())
    });
}

//! The CTC loss.

use kernite::op::Ctc;
use kernite::{DType, DeviceKind, Result, Tensor, TensorDesc};
use testkit::{Accuracy, Array, Operand, Trial, check, devices, reference};

fn integers(trial: &mut Trial, name: &'static str, sizes: &[usize], values: &[usize]) -> Result<Operand> {
    let dtype = trial.random.pick(&[DType::I32, DType::I64]);
    let desc = trial.desc(dtype, sizes)?;
    Ok(trial.given(name, &desc, &Array { sizes: sizes.into(), values: values.iter().map(|&it| it as f64).collect() }))
}

#[test]
fn loss_and_gradient() {
    check("ctc", 120, |trial| {
        let random = &mut trial.random;
        let [steps, longest, classes] = match random.size(0..=7) {
            0 => [random.size(300..=500), random.size(20..=300), random.size(2..=30)],
            1 => [random.size(1..=9), random.size(1..=5), random.size(200..=1500)],
            _ => [random.size(1..=40), random.size(1..=14), random.size(2..=19)],
        };
        let (batch, dtype, blank) = (random.size(1..=5), random.float_type(), random.size(0..=classes - 1));
        let (lengths, counts) =
            (random.sizes(batch, if steps > 40 { steps / 2 } else { 0 }..=steps), random.sizes(batch, 0..=longest));
        let others =
            |count: &usize| random.sizes(*count, 1..=classes - 1).iter().map(|it| (blank + it) % classes).collect();
        let labels: Vec<Vec<usize>> = counts.iter().map(others).collect();
        let (is_concatenated, zero_infinity, range) =
            (random.chance(0.5), random.chance(0.5), random.pick(&[1.0, 4.0, 20.0]));
        let masked = random.pick(&[0.0, 0.0, 0.1]);
        let values = Array::from_fn(&[steps, batch, classes], |at| match at[0] < lengths[at[1]] {
            true if at[2] > 0 && random.chance(masked) => f64::NEG_INFINITY,
            true => random.real(-range, range),
            false => f64::NAN,
        });
        let desc = trial.desc(dtype, &values.sizes)?;
        let logits = trial.given("logits", &desc, &values);

        // What no example uses is no class at all.
        let row = |labels: &Vec<usize>| {
            Vec::from_iter((0..longest).map(|index| labels.get(index).copied().unwrap_or(classes)))
        };
        let all = if is_concatenated {
            [labels.concat(), vec![classes]].concat()
        } else {
            labels.iter().flat_map(row).collect()
        };
        let given =
            integers(trial, "labels", &if is_concatenated { vec![all.len()] } else { vec![batch, longest] }, &all)?;
        let (steps, counts) =
            (integers(trial, "lengths", &[batch], &lengths)?, integers(trial, "label_lengths", &[batch], &counts)?);

        let (losses, gradients) = reference::ctc(&logits.values, &lengths, &labels, blank);
        let loss = trial.output("loss", dtype.accumulator(), &[batch])?;
        let losses = losses.map(|loss| if zero_infinity && loss == f64::INFINITY { 0.0 } else { loss });
        trial.expect(&loss, &losses, Accuracy::of_each(dtype, 1.0));
        let ctc = Ctc::new().blank(blank).zero_infinity(zero_infinity);
        let ctc = if is_concatenated { ctc.concatenated(longest) } else { ctc };
        let mut operation = ctc.loss(&desc, &steps.desc, &given.desc, &counts.desc)?.with_output(&loss.desc)?;
        let gradient = trial.random.chance(0.8).then(|| trial.output("gradient", dtype, desc.sizes())).transpose()?;
        if let Some(gradient) = &gradient {
            // Each step's logarithm is rounded in proportion to its size, and a path has them all.
            let terms = (range * (desc.sizes()[0] as f64).sqrt() / 50.0).max(1.0);
            trial.expect(
                gradient,
                &gradients,
                Accuracy::of_largest(dtype, if dtype.size() == 2 { 1.0 } else { terms }),
            );
            operation = operation.with_gradient(&gradient.desc)?;
        }
        trial.run(&operation, |plan, on| {
            let (logits, labels) = ((on.read(&logits), on.read(&steps)), (on.read(&given), on.read(&counts)));
            plan.run_with(on.launch(), logits, labels, on.write(&loss), gradient.as_ref().map(|it| on.write(it)))
        });
        Ok(())
    });
}

#[test]
fn impossible_sizes_are_named() -> Result<()> {
    let [two, three, labels, none] =
        [&[2][..], &[3], &[2, 4], &[2, 0]].map(|it| TensorDesc::new(DType::I32, it).unwrap());
    let logits = TensorDesc::new(DType::F32, &[6, 2, 5])?;
    for (outcome, message) in [
        (Ctc::new().loss(&logits.reshape(&[12, 5])?, &two, &labels, &two), "expected [steps, batch, classes]"),
        (Ctc::new().blank(5).loss(&logits, &two, &labels, &two), "blank is 5, but logits has 5 classes"),
        (Ctc::new().loss(&logits, &three, &labels, &two), "lengths has sizes [3]; expected [2]"),
        (Ctc::new().loss(&logits, &two, &three, &two), "labels has sizes [3]; expected [2, longest]"),
        (Ctc::new().concatenated(4).loss(&logits, &two, &labels, &two), "expected one axis"),
        (Ctc::new().loss(&logits, &two, &none, &two), "labels is empty"),
    ] {
        assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(message)), "{outcome:?}");
    }
    Ok(())
}

#[test]
fn impossible_values_are_named_or_give_nan() -> Result<()> {
    let ([two, three], logits) =
        ([2, 3].map(|len| TensorDesc::new(DType::I32, &[len]).unwrap()), TensorDesc::new(DType::F32, &[4, 2, 5])?);
    let operation = Ctc::new().concatenated(2).loss(&logits, &two, &three, &two)?.with_gradient(&logits)?;
    for (lengths, labels, counts, message) in [
        ([4, 5], [1, 2, 3], [2, 1], "lengths[1] is 5; expected 0 to 4"),
        ([4, 4], [1, 2, 3], [0, 3], "label_lengths[1] is 3; expected 0 to 2"),
        ([4, 4], [1, 2, 3], [2, 2], "label_lengths reach 4 at example 1, but there are 3 labels"),
        ([4, 4], [1, 2, 5], [2, 1], "label 0 of example 1 is 5"),
        ([4, 4], [1, 2, 0], [1, 2], "label 1 of example 1 is 0"),
    ] {
        for device in devices() {
            let [x, mut loss, mut gradient] =
                [logits, *operation.output(), logits].map(|it| Tensor::zeros(device, &it).unwrap());
            let [lengths, counts] = [lengths, counts].map(|it| Tensor::from_slice::<i32>(device, &two, &it).unwrap());
            let (plan, labels) = (device.plan(&operation)?, Tensor::from_slice::<i32>(device, &three, &labels)?);
            let (inputs, labels) = ((x.view(), lengths.view()), (labels.view(), counts.view()));
            let outcome = plan.run(inputs, labels, loss.view_mut(), Some(gradient.view_mut()));
            if device.kind() == DeviceKind::Cpu {
                assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(message)), "{outcome:?}");
            } else {
                let (loss, gradient) = (outcome.and(loss.to_vec::<f32>())?, gradient.to_vec::<f32>()?);
                assert_eq!([loss[0], loss[1], gradient[0], gradient[5]].map(f32::is_nan), [false, true, false, true]);
            }
        }
    }
    Ok(())
}

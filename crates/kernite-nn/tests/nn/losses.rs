//! Masks, smoothed labels and mixtures: the device's losses against the host's, and their gradients against slopes.

use kernite::Device;
use kernite_nn::layer::{Conv, Layer, Linear};
use kernite_nn::{Examples, Loss, Model, Optimizer, Precision, Predictor, Result, Settings, Shape, Trainer, Weights};

use crate::{assert_close, assert_fails, assert_same_weights, cpu, devices, examples, noise};

const INPUT: Shape = [2, 4, 6];

fn segmenter(outputs: usize, loss: Loss) -> Model {
    Model::new(INPUT, [Conv::new(outputs, 3).padding(1).into()]).unwrap().with_loss(loss)
}

fn classifier() -> Model {
    Model::new(INPUT, [Layer::from(Linear::new(3))]).unwrap()
}

/// Three examples. Some pixels of each are ignored, and all of the last.
fn masked(classes: usize) -> Examples {
    let class = |pixel: usize| if pixel % 7 == 3 || pixel >= 48 { 255 } else { (pixel * pixel / 9 % classes) as u8 };
    examples(INPUT, 3).with_masks([4, 6], &Vec::from_iter((0..72).map(class))).unwrap()
}

/// The loss of one batch, and its gradients.
fn step(device: &Device, model: &Model, weights: &Weights, examples: &Examples, settings: &Settings) -> (f64, Weights) {
    let mut trainer =
        Trainer::new(device, model, weights, examples, &settings.clone().precision(Precision::F64)).unwrap();
    (trainer.epoch().unwrap().loss, trainer.gradients().unwrap())
}

#[test]
fn each_loss_is_the_same_in_training_and_in_testing() -> Result<()> {
    let cases =
        [(3, Loss::CrossEntropy), (3, Loss::BinaryCrossEntropy), (1, Loss::BinaryCrossEntropy), (3, Loss::Dice)];
    let cases = cases.map(|(outputs, loss)| (segmenter(outputs, loss), masked(outputs.max(2))));
    for (model, examples) in
        cases.into_iter().chain([(classifier().with_loss(Loss::BinaryCrossEntropy), examples(INPUT, 3))])
    {
        let weights = model.initial_weights(1);
        let tested = Predictor::new(&cpu(), &model, &weights, 2, Precision::F32)?.evaluate(&examples)?.loss;
        for device in if model.loss() == Loss::Dice { devices() } else { vec![cpu()] } {
            let (trained, _) = step(&device, &model, &weights, &examples, &Settings::new());
            assert_close(&model.loss().to_string(), &[trained as f32], &[tested as f32], 1e-5);
        }
    }
    Ok(())
}

#[test]
fn gradients_are_the_slopes_of_the_losses() {
    let settings = Settings::new().label_smoothing(0.2).mixup(1.0).balance(true);
    let cases = [Loss::CrossEntropy, Loss::BinaryCrossEntropy, Loss::Dice].map(|loss| (segmenter(3, loss), masked(3)));
    for (model, examples) in cases.into_iter().chain([(classifier(), examples(INPUT, 5))]) {
        let weights = model.initial_weights(2);
        let (_, gradients) = step(&cpu(), &model, &weights, &examples, &settings);
        for (name, place) in [("0.weight", 5), ("0.weight", 40), ("0.bias", 2)] {
            let [(above, high), (below, low)] = [1e-4, -1e-4].map(|change| {
                let mut moved = weights.clone();
                let value = &mut moved.get_mut(name).unwrap().values_mut()[place];
                *value += change;
                let value = f64::from(*value);
                (step(&cpu(), &model, &moved, &examples, &settings).0, value)
            });
            let slope = ((above - below) / (high - low)) as f32;
            assert_close(
                &model.loss().to_string(),
                &gradients.get(name).unwrap().values()[place..][..1],
                &[slope],
                1e-6,
            );
        }
    }
}

/// A model whose logits are its inputs.
fn identity(shape: Shape) -> (Model, Weights) {
    let model = Model::new(shape, [Conv::new(2, 1).into()]).unwrap();
    let mut weights = model.initial_weights(0);
    weights.get_mut("0.weight").unwrap().values_mut().copy_from_slice(&[1.0, 0.0, 0.0, 1.0]);
    weights.get_mut("0.bias").unwrap().values_mut().fill(0.0);
    (model, weights)
}

#[test]
fn scores_and_losses_have_their_worked_values() -> Result<()> {
    // Class 1 has the chances 3/4, 3/4, 1/4 and 1/4.
    let ((model, weights), odds) = (identity([2, 1, 4]), 3f32.ln());
    let pixels = Examples::from_values([2, 1, 4], &[0.0, 0.0, odds, odds, odds, odds, 0.0, 0.0])?;
    let pixels = pixels.with_masks([1, 4], &[1, 0, 0, 255])?;
    let scores =
        |loss| Predictor::new(&cpu(), &model.clone().with_loss(loss), &weights, 1, Precision::F32)?.evaluate(&pixels);
    let (plain, dice, [right, wrong]) =
        (scores(Loss::CrossEntropy)?, scores(Loss::Dice)?, [0.75f64, 0.25].map(|p| -p.ln()));
    assert_eq!((plain.accuracy, plain.mean_iou, plain.mean_recall), (Some(2.0 / 3.0), Some(0.5), Some(0.75)));
    let smoothed = step(&cpu(), &model, &weights, &pixels, &Settings::new().label_smoothing(0.2)).0;
    let expected =
        [(2.0 * right + wrong) / 3.0, 1.0 - (3.0 / 4.25 + 2.5 / 3.75) / 2.0, (1.9 * right + 1.1 * wrong) / 3.0];
    assert_close(
        "losses",
        &[plain.loss, dice.loss, smoothed].map(|loss| loss as f32),
        &expected.map(|loss| loss as f32),
        1e-6,
    );
    Ok(())
}

#[test]
fn balancing_takes_a_margin_off_a_rare_class() -> Result<()> {
    let (model, shape) = (Model::new([1, 1, 1], [Layer::from(Linear::new(2))])?, [1, 1, 1]);
    let mut weights = model.initial_weights(0);
    weights.get_mut("0.bias").unwrap().values_mut().fill(0.0);
    let labels = [[0; 121].as_slice(), &[1; 25]].concat();
    let examples = Examples::from_values(shape, &[0.0; 146])?.with_labels(&labels)?;
    // Both logits are 0, and half of the draws are of each class. The margin is 22 / 5 - 22 / 11.
    let expected = (2.4f32.exp().ln_1p() + (-2.4f32).exp().ln_1p()) / 2.0;
    for device in devices() {
        let (loss, _) = step(&device, &model, &weights, &examples, &Settings::new().batch_size(146).balance(true));
        assert_close("the loss", &[loss as f32], &[expected], 1e-6);
    }
    Ok(())
}

#[test]
fn mixup_mixes_inputs_and_answers_alike() -> Result<()> {
    let ((model, weights), values) = (identity([2, 1, 1]), noise(3, 14));
    let model = model.with_loss(Loss::SquaredError);
    let examples =
        Examples::from_values([2, 1, 1], &values)?.with_targets(values.iter().map(|value| value + 1.0).collect());
    let [(plain, plain_gradients), (mixed, gradients)] =
        [0.0, 1.0].map(|alpha| step(&cpu(), &model, &weights, &examples, &Settings::new().mixup(alpha)));
    assert_close("the losses", &[plain as f32, mixed as f32], &[1.0; 2], 1e-6);
    assert_ne!(gradients.get("0.weight"), plain_gradients.get("0.weight"));
    Ok(())
}

#[test]
fn a_loop_of_ones_own_takes_the_steps_that_an_epoch_would() -> Result<()> {
    let (model, settings) = (classifier(), Settings::new().optimizer(Optimizer::Sgd).momentum(0.0));
    let mut weights = model.initial_weights(0);
    let mut own = Trainer::new(&cpu(), &model, &weights, &examples(INPUT, 6), &settings)?;
    for (count, rate) in [(6, 0.1), (2, 0.3), (6, 0.0), (5, 0.2)] {
        let batch = examples(INPUT, count);
        let mut whole = Trainer::new(&cpu(), &model, &weights, &batch, &settings.clone().rate(rate))?;
        own.set_rate(rate)?;
        assert_close("the loss", &[own.step_on(&batch)? as f32], &[whole.epoch()?.loss as f32], 1e-5);
        weights = whole.weights()?;
        assert_same_weights(&own.weights()?, &weights, 1e-5);
    }
    let state = own.state()?;
    own.restore(&state)?;
    let tested = Predictor::new(&cpu(), &model, &weights, 6, Precision::F32)?.evaluate(&examples(INPUT, 6))?.loss;
    assert_close("its own examples' loss", &[own.epoch()?.loss as f32], &[tested as f32], 1e-5);

    assert_fails(own.step_on(&examples(INPUT, 7)), &["7 examples", "6"]);
    assert_fails(own.step_on(&Examples::from_pixels(INPUT, &[0; 48])?.with_labels(&[0])?), &["kind"]);
    assert_fails(own.set_rate(f64::NAN), &["rate"]);
    Ok(())
}

//! The trainer's promises: same bits, exact updates, and right scaling.

use std::ops::ControlFlow;
use std::sync::{Arc, Barrier, Mutex};

use kernite::Device;
use kernite_nn::layer::{BatchNorm, Conv, Layer, Linear, Pool};
use kernite_nn::{
    Array, ErrorKind, Examples, Loss, Model, Optimizer, Peers, Precision, Predictor, Preprocess, Result, Schedule,
    Settings, Shape, Trainer, Weights,
};

use crate::{assert_close, assert_fails, assert_same_weights, cpu, devices, examples, noise, quick_devices};

const INPUT: Shape = [3, 6, 6];

fn model(middle: &[Layer]) -> Model {
    let end = [Layer::relu(), Layer::max_pool(Pool::new(2)), Linear::new(3).named("fc")];
    Model::new(INPUT, [&[Conv::new(4, 3).padding(1).named("conv")], middle, &end].concat()).unwrap()
}

fn random_model() -> Model {
    let block = Layer::sum([vec![], vec![Layer::tanh(), Layer::stochastic_depth(0.5)]]);
    model(&[BatchNorm::new().named("bn"), block, Layer::dropout(0.25)])
}

fn trainer(device: &Device, model: &Model, count: usize, settings: &Settings) -> Trainer {
    Trainer::new(device, model, &model.initial_weights(0), &examples(INPUT, count), settings).unwrap()
}

fn trained(mut trainer: Trainer, epochs: usize) -> Weights {
    (0..epochs).for_each(|_| assert!(trainer.epoch().unwrap().loss > 0.0));
    trainer.weights().unwrap()
}

#[test]
fn the_seed_alone_decides_the_bits_whether_replayed_profiled_or_stepped() {
    for device in devices() {
        let settings = Settings::new().batch_size(4).schedule(Schedule::Cosine, 2);
        let run = |settings: Settings| trained(trainer(&device, &random_model(), 10, &settings), 2);
        let replayed = run(settings.clone());
        assert_eq!(replayed, run(settings.clone()), "{device:?}");
        assert_eq!(replayed, run(settings.clone().replay(false)), "{device:?}");
        assert_eq!(replayed, run(settings.clone().profile(true)), "{device:?}");
        assert_ne!(replayed, run(settings.seed(1)), "{device:?}");
    }
}

#[test]
fn a_state_from_mid_epoch_goes_on_to_the_same_bits() {
    for (device, precision) in
        quick_devices().iter().flat_map(|device| [(device, Precision::F32), (device, Precision::Bf16)])
    {
        let settings =
            Settings::new().batch_size(2).accumulate(2).precision(precision).optimizer(Optimizer::AmsGrad).warmup(1.5);
        let new = || trainer(device, &random_model(), 11, &settings);
        let mut first = new();
        first.epoch().unwrap();
        assert_eq!(first.epoch_with(&mut |_| ControlFlow::Break(())).unwrap(), None);
        let mut second = new();
        second.restore(&first.state().unwrap()).unwrap();
        assert_eq!(trained(second, 2), trained(new(), 3), "{device:?} {precision}");
    }
}

#[test]
fn optimisers_follow_their_formulas_and_count_steps() {
    // One weight w with the loss (w - 3)^2, and more steps than one table of rates holds.
    const STEPS: i32 = 1100;
    let model = Model::new([1, 1, 1], [Linear::new(1).bias(false).named("fc")]).unwrap().with_loss(Loss::SquaredError);
    let examples = Examples::from_values([1, 1, 1], &[1.0; 550]).unwrap().with_targets(vec![3.0; 550]);
    let start = model.initial_weights(0);
    for optimizer in [Optimizer::Sgd, Optimizer::Adam, Optimizer::AdamW, Optimizer::AmsGrad, Optimizer::AdaDelta] {
        let (peak, decay) = (if optimizer == Optimizer::Sgd { 1e-4 } else { optimizer.usual_rate() }, 0.1);
        let (mut w, mut m, mut v, mut greatest) =
            (f64::from(start.get("fc.weight").unwrap().values()[0]), 0.0, 0.0, 0.0f64);
        for t in 1..=STEPS {
            let rate = peak * (1.0 - f64::from(t - 1) / f64::from(2 * STEPS));
            let g = 2.0 * (w - 3.0) + if optimizer == Optimizer::AdamW { 0.0 } else { decay * w };
            w -= rate
                * match optimizer {
                    Optimizer::Sgd => {
                        m = 0.9 * m + g;
                        m
                    }
                    Optimizer::AdaDelta => {
                        v = 0.9 * v + 0.1 * g * g;
                        let delta = g * ((m + 1e-6) / (v + 1e-6)).sqrt();
                        m = 0.9 * m + 0.1 * delta * delta;
                        delta
                    }
                    _ => {
                        (m, v) = (0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g);
                        greatest = if optimizer == Optimizer::AmsGrad { greatest.max(v) } else { v };
                        let pull = if optimizer == Optimizer::AdamW { decay * w } else { 0.0 };
                        pull + m / (1.0 - 0.9f64.powi(t)) / ((greatest / (1.0 - 0.999f64.powi(t))).sqrt() + 1e-8)
                    }
                };
        }
        let settings = Settings::new()
            .batch_size(1)
            .optimizer(optimizer)
            .rate(peak)
            .weight_decay(decay)
            .schedule(Schedule::Linear, 4);
        let weights =
            trained(Trainer::new(&cpu(), &model, &start, &examples, &settings.precision(Precision::F64)).unwrap(), 2);
        assert_close(&optimizer.to_string(), weights.get("fc.weight").unwrap().values(), &[w as f32], 1e-6);
    }
}

#[test]
fn each_layer_has_its_own_optimiser_rate_and_freezing() {
    let layers = [
        Conv::new(4, 3).named("frozen").frozen(true),
        BatchNorm::new().named("bn").frozen(true),
        Conv::new(4, 3).named("sgd").optimizer(Optimizer::Sgd).rate_factor(3.0),
        Linear::new(3).named("adam"),
    ];
    let model = Model::new(INPUT, layers).unwrap();
    let mut trainer = trainer(&cpu(), &model, 6, &Settings::new().rate(0.01));
    trainer.epoch().unwrap();
    let (gradients, weights) = (trainer.gradients().unwrap(), trainer.weights().unwrap());
    for (name, before) in model.initial_weights(0).iter() {
        let step = |index: usize| match name.split('.').next() {
            Some("sgd") => 0.03 * gradients.get(name).unwrap().values()[index],
            Some("adam") => 0.01 * gradients.get(name).unwrap().values()[index].signum(),
            _ => 0.0,
        };
        let expected: Vec<_> = before.values().iter().enumerate().map(|(index, value)| value - step(index)).collect();
        assert_close(name, weights.get(name).unwrap().values(), &expected, 1e-5);
    }
}

#[test]
fn accumulated_batches_equal_one_large_one_with_the_rest_scaled_right() {
    let run = |settings: Settings| {
        trained(trainer(&cpu(), &model(&[]), 17, &settings.optimizer(Optimizer::Sgd).rate(0.1)), 2)
    };
    assert_same_weights(&run(Settings::new().batch_size(2).accumulate(3)), &run(Settings::new().batch_size(6)), 1e-6);
}

#[test]
fn a_forced_flush_updates_by_the_mean_of_what_waits() {
    let (model, settings) = (model(&[]), Settings::new().optimizer(Optimizer::Sgd).rate(0.1));
    let mut waiting = trainer(&cpu(), &model, 20, &settings.clone().batch_size(2).accumulate(5));
    (0..3).for_each(|_| waiting.step().unwrap());
    assert_eq!(waiting.weights().unwrap(), model.initial_weights(0));
    (0..2).for_each(|_| waiting.flush().unwrap());
    let mut whole = trainer(&cpu(), &model, 20, &settings.batch_size(6));
    whole.step().unwrap();
    assert_same_weights(&waiting.weights().unwrap(), &whole.weights().unwrap(), 1e-6);
}

#[derive(Debug)]
struct Threads(usize, Arc<(Barrier, Mutex<[Vec<f32>; 2]>)>);

impl Peers for Threads {
    fn rank(&self) -> usize {
        self.0
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, values: &mut [f32]) -> Result<()> {
        let (barrier, parts) = &*self.1;
        parts.lock().unwrap()[self.0] = values.into();
        barrier.wait();
        let [first, second] = parts.lock().unwrap().clone();
        values.iter_mut().enumerate().for_each(|(index, value)| *value = first[index] + second[index]);
        barrier.wait();
        Ok(())
    }

    fn broadcast(&self, _bytes: &mut [u8]) -> Result<()> {
        unreachable!("only a run broadcasts")
    }
}

#[test]
fn two_peers_equal_one_at_twice_the_batch_even_when_one_has_no_share() {
    let run = |settings: Settings| {
        trained(trainer(&cpu(), &model(&[]), 13, &settings.optimizer(Optimizer::Sgd).rate(0.1)), 2)
    };
    let shared = Arc::new((Barrier::new(2), Mutex::default()));
    let [first, second] = std::thread::scope(|scope| {
        let settings = [0, 1].map(|rank| Settings::new().batch_size(3).peers(Arc::new(Threads(rank, shared.clone()))));
        settings.map(|settings| scope.spawn(move || run(settings))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(first, second);
    assert_same_weights(&first, &run(Settings::new().batch_size(6)), 1e-6);
}

#[test]
fn the_predictor_has_the_loss_that_training_sees() {
    let block = Layer::residual([Conv::new(4, 1).into(), BatchNorm::new().into()], []).named("block");
    let preprocess = Preprocess::new().normalise(&[0.1, 0.5, 0.7], &[0.2, 0.3, 0.4]);
    let mut model = model(&[BatchNorm::new().named("bn"), Layer::gelu(), block]).with_preprocess(preprocess).unwrap();
    let pixels: Vec<_> = noise(5, 7 * 108).into_iter().map(|value| (value * 127.0 + 128.0) as u8).collect();
    let examples = Examples::from_pixels(INPUT, &pixels).unwrap().with_labels(&[0, 1, 2, 2, 1, 0, 0]).unwrap();
    let settings = Settings::new().batch_size(4).rate(0.05);
    let weights = trained(Trainer::new(&cpu(), &model, &model.initial_weights(0), &examples, &settings).unwrap(), 2);
    ["bn", "block"].into_iter().for_each(|name| model.freeze(name).unwrap());
    let seen = Trainer::new(&cpu(), &model, &weights, &examples, &settings.rate(0.0)).unwrap().epoch().unwrap().loss;
    for device in devices() {
        let loss =
            Predictor::new(&device, &model, &weights, 4, Precision::F32).unwrap().evaluate(&examples).unwrap().loss;
        assert!((loss - seen).abs() < 1e-5, "{device:?}: {loss} against {seen}");
    }
}

#[test]
fn running_statistics_follow_the_batch() {
    let model =
        Model::new([1, 1, 1], [BatchNorm::new().momentum(0.5).named("bn")]).unwrap().with_loss(Loss::SquaredError);
    let examples = Examples::from_values([1, 1, 1], &[1.0, 3.0, 8.0]).unwrap();
    let weights =
        trained(Trainer::new(&cpu(), &model, &model.initial_weights(0), &examples, &Settings::new()).unwrap(), 1);
    let found = ["running_mean", "running_var", "num_batches_tracked"]
        .map(|name| weights.get(&format!("bn.{name}")).unwrap().values()[0]);
    assert_close("statistics", &found, &[2.0, 7.0, 1.0], 1e-5);
}

#[test]
fn only_the_first_of_tied_maxima_gets_the_gradient() {
    let model =
        Model::new([2, 1, 2], [Conv::new(1, 1).bias(false).named("conv"), Layer::max_pool(Pool::new([1, 2]))]).unwrap();
    let mut weights = Weights::default();
    weights.insert("conv.weight", Array::new(&[1, 2, 1, 1], vec![1.0, 1.0]).unwrap());
    let examples = Examples::from_values([2, 1, 2], &[1.0, 0.0, 0.0, 1.0]).unwrap().with_targets(vec![0.0]);
    let mut trainer =
        Trainer::new(&cpu(), &model.with_loss(Loss::SquaredError), &weights, &examples, &Settings::new()).unwrap();
    assert_eq!(trainer.epoch().unwrap().loss, 1.0);
    assert_eq!(trainer.gradients().unwrap().get("conv.weight").unwrap().values(), [2.0, 0.0]);
}

#[test]
fn lower_precisions_stay_near_f32() {
    for device in quick_devices() {
        let settings = Settings::new().batch_size(8).optimizer(Optimizer::Sgd);
        let run = |precision| trained(trainer(&device, &random_model(), 20, &settings.clone().precision(precision)), 2);
        assert_same_weights(&run(Precision::Tf32), &run(Precision::F32), 0.01);
        assert_same_weights(&run(Precision::Bf16), &run(Precision::F32), 0.02);
        assert_ne!(run(Precision::Bf16), run(Precision::F32));
    }
}

#[test]
fn the_profile_has_each_layers_gradient_and_change() {
    let model = Model::new([1, 1, 1], [Linear::new(1).bias(false).named("fc")]).unwrap().with_loss(Loss::SquaredError);
    let (start, examples) = (model.initial_weights(0), Examples::from_values([1, 1, 1], &[1.0]).unwrap());
    let mut trainer =
        Trainer::new(&cpu(), &model, &start, &examples, &Settings::new().rate(0.25).profile(true)).unwrap();
    trainer.epoch().unwrap();
    let profile = trainer.take_profile().unwrap();
    assert_eq!(profile.iter().map(|line| &*line.name).collect::<Vec<_>>(), ["input", "fc", "loss", "update"]);
    let slope = 2.0 * (start.get("fc.weight").unwrap().values()[0] - 1.0);
    let found = [profile[1].gradient, profile[1].weight_change].map(|value| value.unwrap() as f32);
    assert_close("fc", &found, &[slope * slope, 0.25], 1e-5);
}

#[test]
fn divergence_and_unfit_input_are_errors() {
    let (model, settings) = (model(&[]), Settings::new().batch_size(2));
    let error =
        trainer(&cpu(), &model, 20, &settings.clone().optimizer(Optimizer::Sgd).rate(1e30)).epoch().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Diverged);
    let new =
        |examples: Examples, settings| Trainer::new(&cpu(), &model, &model.initial_weights(0), &examples, &settings);
    assert_fails(new(examples(INPUT, 2).with_labels(&[0, 3]).unwrap(), settings.clone()), &["layer fc", "4 classes"]);
    assert_fails(new(examples([3, 6, 5], 2), settings.clone()), &["[3, 6, 5]", "[3, 6, 6]"]);
    assert_fails(new(examples(INPUT, 2), settings.clone().batch_size(0)), &["batch size is 0"]);
    assert_fails(new(examples(INPUT, 2), settings.rate(f64::NAN)), &["rate is NaN"]);
}

//! Every layer's gradient against finite differences in f64.
//!
//! A layer's input gradient is checked through the weights of a layer before it.

use kernite::op::{Binary, BinaryFn, Reduce, Reduction};
use kernite::{Device, Tensor, View, ViewMut};
use kernite_nn::layer::{BatchNorm, Conv, Custom, Init, Layer, Linear, Lrn, Parameter, Pool};
use kernite_nn::{Loss, Model, Precision, Result, Settings, Shape, Trainer};

use crate::{devices, examples, noise};

const INPUT: Shape = [2, 6, 7];
const BATCH: usize = 3;
const STEP: f32 = 1e-6;

fn check(loss: Loss, layers: impl IntoIterator<Item = Layer>) {
    let model = Model::new(INPUT, layers).unwrap().with_loss(loss);
    let examples = examples(INPUT, BATCH).with_targets(noise(2, BATCH * model.output().iter().product::<usize>()));
    let mut weights = model.initial_weights(3);
    for (seed, name) in (10..).zip(weights.iter().map(|(name, _)| name.to_owned()).collect::<Vec<_>>()) {
        // Ones and zeros would hide a missing factor or term.
        let values = weights.get_mut(&name).unwrap().values_mut();
        noise(seed, values.len()).into_iter().zip(values).for_each(|(noise, value)| *value += 0.2 * noise);
    }
    let settings = Settings::new().precision(Precision::F64).batch_size(BATCH);
    for device in devices() {
        let mut trainer = Trainer::new(&device, &model, &weights, &examples, &settings).unwrap();
        let start = trainer.state().unwrap();
        trainer.epoch().unwrap();
        let gradients = trainer.gradients().unwrap();
        assert!(gradients.iter().count() > 0);
        for (name, gradient) in gradients.iter() {
            let direction = noise(4, gradient.values().len());
            // The loss, and its change to first order by the step as f32 has rounded it.
            let [(above, rise), (below, fall)] = [STEP, -STEP].map(|step| {
                let (mut moved, mut change) = (weights.clone(), 0.0);
                for ((value, along), slope) in
                    moved.get_mut(name).unwrap().values_mut().iter_mut().zip(&direction).zip(gradient.values())
                {
                    let old = std::mem::replace(value, *value + step * along);
                    change += (f64::from(*value) - f64::from(old)) * f64::from(*slope);
                }
                trainer.restore(&start).unwrap();
                trainer.set_weights(&moved).unwrap();
                (trainer.epoch().unwrap().loss, change)
            });
            let [measured, claimed] = [above - below, rise - fall].map(|change| change / f64::from(2.0 * STEP));
            assert!(
                (measured - claimed).abs() <= 1e-5 * measured.abs() + 1e-8,
                "{name} on {device:?}: the slope is {measured}, not {claimed}"
            );
        }
    }
}

fn conv(channels: usize) -> Layer {
    Conv::new(channels, 3).padding(1).into()
}

fn norm() -> Layer {
    BatchNorm::new().into()
}

#[test]
fn convolutions() {
    let odd = Conv::new(6, [2, 3]).stride([2, 1]).padding([1, 2]).dilation([1, 2]).groups(2);
    let transposed = Conv::new(2, 3).stride(2).padding(1).groups(2).transposed([1, 0]);
    check(Loss::SquaredError, [conv(4), odd.into(), Layer::relu(), transposed]);
}

#[test]
fn transposed_convolutions_with_a_whole_stride_of_output_padding() {
    let within_padding = Conv::new(2, 3).dilation(2).padding(1).transposed(1);
    let past_padding = Conv::new(2, 2).stride([2, 1]).dilation([4, 3]).padding([1, 0]).transposed([3, 2]);
    check(Loss::SquaredError, [conv(2), within_padding, past_padding]);
}

#[test]
fn linear_layers_and_reshaping() {
    let linear = |features| Layer::from(Linear::new(features));
    let [image, other] = [[2, 2, 3], [3, 2, 2]].map(Layer::reshape);
    let layers =
        [conv(4), Layer::flatten(), linear(12), image, other, Layer::flatten(), Layer::dropout(0.4), linear(3)];
    check(Loss::CrossEntropy, layers);
}

#[test]
fn activations() {
    let alone = [Layer::gelu(), Layer::mish(), Layer::silu(), Layer::elu(0.7), Layer::leaky_relu(0.3), Layer::tanh()];
    let rest =
        [Layer::hard_swish(), Layer::hard_sigmoid(0.3), Layer::sigmoid(), Layer::clipped_relu(0.6), Layer::softmax()];
    check(Loss::SquaredError, [conv(4)].into_iter().chain(alone).chain(rest));
}

#[test]
fn pooling_and_upsampling() {
    let overlapping = Layer::max_pool(Pool::new(3).stride(2).padding(1));
    let average = Layer::average_pool(Pool::new(2).padding([0, 1]).ceil_mode(true));
    let layers = [
        conv(4),
        Lrn::new(3, 0.9, 0.75, 1.5).into(),
        overlapping,
        Layer::tanh(),
        Layer::unpool(),
        average,
        Layer::upsample([2, 1]),
    ];
    let both = Layer::residual([Layer::global_max_pool()], [Layer::global_average_pool()]);
    check(Loss::CrossEntropy, layers.into_iter().chain([both]));
}

#[test]
fn batch_norms() {
    check(
        Loss::SquaredError,
        [conv(4), norm(), Layer::mish(), conv(4), norm().frozen(true), Layer::relu(), conv(4).frozen(true), norm()],
    );
}

#[test]
fn residual_blocks() {
    let projected = Layer::residual([conv(4), norm(), Layer::relu(), conv(4), norm()], [conv(4), norm()]);
    let nested = Layer::residual([Layer::residual([norm()], [])], []);
    let doubled = Layer::residual([], []);
    check(
        Loss::SquaredError,
        [conv(4), projected, Layer::relu(), Layer::residual([conv(4)], []), Layer::relu(), nested, doubled],
    );
}

#[test]
fn joins_of_branches() {
    let gate = vec![Layer::global_average_pool(), Conv::new(4, 1).into(), Layer::sigmoid()];
    let [rows, columns] = [[1, 7], [6, 1]].map(|kernel| vec![Layer::from(Conv::new(4, kernel))]);
    let layers = [
        conv(4).named("first"),
        Layer::product([vec![], gate.clone()]),
        Layer::concat([vec![conv(2)], vec![], vec![Layer::output_of("input")], vec![]]),
        Layer::sum([vec![conv(4)], vec![Layer::output_of("first")], gate]),
        Layer::product([vec![], vec![], vec![Layer::sum([rows.clone(), columns.clone()])]]),
        Layer::product([rows, columns]),
    ];
    check(Loss::SquaredError, layers);
}

#[test]
fn gates_that_do_not_pool_their_own_input() {
    let gate = || vec![Layer::output_of("first"), Layer::global_average_pool(), Layer::sigmoid()];
    let gated = || Layer::product([vec![], gate()]);
    let layers = [conv(4).named("first"), conv(4), gated(), Layer::sum([vec![gated()], vec![gated()]])];
    check(Loss::SquaredError, layers);
}

#[test]
fn norms_within_an_example_and_bilinear_resizing() {
    let (halving, frozen) = (Conv::new(4, 3).stride(2).same_padding().into(), Layer::layer_norm(0.1).frozen(true));
    let layers = [conv(4).named("first"), Layer::group_norm(2, 1e-3), halving, Layer::layer_norm(1e-3), frozen];
    check(
        Loss::SquaredError,
        layers.into_iter().chain([Layer::upsample_bilinear([2, 3]), Layer::resize_like("first")]),
    );
}

#[test]
fn transformer_blocks() {
    let residual = |body: &[Layer]| Layer::sum([vec![], body.to_vec()]);
    let (scale, dropped) = (Layer::scale(0.7), Layer::stochastic_depth(0.4));
    let layers = [
        Conv::new(6, 2).stride(2).into(),
        Layer::tokens(2),
        Layer::position_embedding(),
        residual(&[Layer::attention(2), scale.clone(), dropped.clone()]),
        residual(&[Linear::new(6).per_position().into(), scale.clone()]),
        residual(&[scale.frozen(true)]),
        dropped,
        Layer::sum([vec![Layer::select(0, Some(1))], vec![Layer::select(2, None)]]),
    ];
    check(Loss::SquaredError, layers);
}

/// `x * scale + shift`, for each channel.
#[derive(Debug)]
struct Affine;

fn binary(device: &Device, function: BinaryFn, a: View, b: View, out: ViewMut) -> Result<()> {
    Ok(device.plan(&Binary::new(function, a.desc(), b.desc(), out.desc())?)?.run(a, b, out)?)
}

impl Custom for Affine {
    fn parameters(&self, [channels, ..]: Shape) -> Vec<Parameter> {
        [("scale", Init::Uniform(1.0)), ("shift", Init::Constant(0.5))]
            .map(|(name, init)| Parameter::new(name, &[1, channels, 1, 1], init))
            .into()
    }

    fn forward(&self, device: &Device, x: View, parameters: &[View], y: ViewMut) -> Result<()> {
        let mut scaled = Tensor::zeros(device, x.desc())?;
        binary(device, BinaryFn::Multiply, x, parameters[0], scaled.view_mut())?;
        binary(device, BinaryFn::Add, scaled.view(), parameters[1], y)
    }

    fn backward(
        &self,
        device: &Device,
        x: View,
        parameters: &[View],
        dy: View,
        dx: ViewMut,
        dparameters: Vec<ViewMut>,
    ) -> Result<()> {
        let mut product = Tensor::zeros(device, x.desc())?;
        binary(device, BinaryFn::Multiply, x, dy, product.view_mut())?;
        for (terms, sum) in [product.view(), dy].into_iter().zip(dparameters) {
            device.plan(&Reduce::new(Reduction::Sum, terms.desc(), sum.desc())?)?.run(terms, sum)?;
        }
        binary(device, BinaryFn::Multiply, dy, parameters[0], dx)
    }
}

#[test]
fn custom_layers() {
    check(Loss::SquaredError, [conv(4), Layer::custom(Affine), Layer::custom(Affine).frozen(true)]);
}

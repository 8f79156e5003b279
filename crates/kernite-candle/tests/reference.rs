//! Outputs and gradients, through candle's own backward pass, against the naive f64 reference.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{BatchNormConfig, VarBuilder, VarMap};
use kernite_candle::{Activation, BatchNorm, Conv, Pool, conv, conv_transpose, pool};
use testkit::reference::{self, Statistics};
use testkit::{Array, Random};

struct Case {
    seed: u64,
    random: Random,
    dtype: DType,
}

/// A variable, a view of it with the same values, and those values.
struct Input {
    variable: Var,
    tensor: Tensor,
    values: Array,
}

fn cases(check: impl Fn(&mut Case) -> Result<()>) {
    for seed in 0..100 {
        let dtype = [DType::F32, DType::F64, DType::F32, DType::F16, DType::BF16][seed as usize % 5];
        check(&mut Case { seed, random: Random::new(seed), dtype }).unwrap_or_else(|error| panic!("{seed}: {error}"));
    }
}

fn array(tensor: &Tensor) -> Result<Array> {
    Ok(Array { sizes: tensor.dims().into(), values: tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()? })
}

impl Case {
    /// Contiguous, or channels-last from an offset into a larger tensor.
    fn input_of(&mut self, dtype: DType, sizes: &[usize]) -> Result<Input> {
        let values = Array::from_fn(sizes, |_| self.random.real(-1.0, 1.0)).values;
        let variable = Var::from_tensor(&Tensor::from_vec(values, sizes, &Device::Cpu)?.to_dtype(dtype)?)?;
        let (mut tensor, last) = (variable.as_tensor().clone(), sizes.len() - 1);
        if self.random.chance(0.4) {
            let padded = tensor.transpose(last.min(1), last)?.pad_with_zeros(0, 1, 0)?.contiguous()?;
            tensor = padded.narrow(0, 1, sizes[0])?.transpose(last.min(1), last)?;
        }
        Ok(Input { values: array(&variable)?, variable, tensor })
    }

    fn input(&mut self, sizes: &[usize]) -> Result<Input> {
        self.input_of(self.dtype, sizes)
    }

    /// Checks `y`, and the gradient of each input against what `gradients` makes of a random one of `y`.
    fn check(
        &mut self,
        (y, expected): (&Tensor, &Array),
        inputs: &[&Input],
        gradients: impl FnOnce(&Array) -> Vec<Array>,
    ) -> Result<()> {
        self.assert_close("the output", y, expected)?;
        let dy = self.input(y.dims())?;
        let found = (y * dy.tensor.detach())?.sum_all()?.backward()?;
        for (index, (input, expected)) in inputs.iter().zip(gradients(&dy.values)).enumerate() {
            self.assert_close(&format!("gradient {index}"), found.get(&input.variable).unwrap(), &expected)?;
        }
        Ok(())
    }

    fn assert_close(&self, name: &str, found: &Tensor, expected: &Array) -> Result<()> {
        let tolerance = match self.dtype {
            DType::F64 => 1e-11,
            DType::F32 => 2e-4,
            DType::F16 => 2e-3,
            _ => 1.6e-2,
        };
        assert_eq!(found.dims(), expected.sizes, "{name} of case {}", self.seed);
        let limit = tolerance * expected.magnitude().max(1.0);
        for (found, expected) in array(found)?.values.iter().zip(&expected.values) {
            assert!((found - expected).abs() <= limit, "{name} of case {} has {found} for {expected}", self.seed);
        }
        Ok(())
    }

    /// The settings, and the sizes of an image and a filter.
    fn layer(&mut self) -> (reference::Conv, Vec<usize>, Vec<usize>) {
        let random = &mut self.random;
        let (rank, groups) = (random.pick(&[1, 2, 2, 3]), random.pick(&[1, 1, 2]));
        let [stride, dilation] = [(); 2].map(|()| random.sizes(rank, 1..=2));
        let settings =
            reference::Conv { stride, dilation, groups, ..reference::Conv::uniform(rank, 1, random.size(0..=1)) };
        let [channels, filters] = [(); 2].map(|()| random.pick(&[1, 3, 18]));
        let x = [vec![random.size(1..=3), groups * channels], random.sizes(rank, 5..=8)].concat();
        (settings, x, [vec![groups * filters, channels], random.sizes(rank, 1..=3)].concat())
    }
}

fn per_channel(image: &[usize]) -> Vec<usize> {
    [&[1, image[1]], &vec![1; image.len() - 2][..]].concat()
}

fn plus_bias(y: Array, bias: Option<&Input>) -> Array {
    bias.iter().fold(y, |y, bias| y.zip(&bias.values.reshaped(&per_channel(&y.sizes)), |y, bias| y + bias))
}

fn channel_sums(dy: &Array) -> Array {
    dy.sum(&per_channel(&dy.sizes)).reshaped(&dy.sizes[1..2])
}

#[test]
fn convolution() {
    cases(|case| {
        let (settings, x, w) = case.layer();
        let (bias, x, w) = (case.input(&w[..1])?, case.input(&x)?, case.input(&w)?);
        let bias = case.random.chance(0.6).then_some(&bias);
        let y = conv(&x.tensor, &w.tensor, bias.map(|bias| &bias.tensor), &settings.operation())?;
        let expected = plus_bias(settings.forward(&x.values, &w.values), bias);
        case.check((&y, &expected), &[&[&x, &w], bias.as_slice()].concat(), |dy| {
            let (x, w) = (&x.values, &w.values);
            vec![settings.backward_data(dy, w, &x.sizes), settings.backward_filter(x, dy, &w.sizes), channel_sums(dy)]
        })
    });
}

#[test]
fn transposed_convolution() {
    cases(|case| {
        let (settings, large, w) = case.layer();
        let left_over = |axis: usize| {
            let reach = (w[axis + 2] - 1) * settings.dilation[axis] + 1;
            (large[axis + 2] + 2 * settings.pad_before[axis] - reach) % settings.stride[axis]
        };
        let extra: Vec<_> = (0..large.len() - 2).map(left_over).collect();
        let (bias, x, w) =
            (case.input(&large[1..2])?, case.input(&settings.output_sizes(&large, &w))?, case.input(&w)?);
        let bias = case.random.chance(0.6).then_some(&bias);
        let y = conv_transpose(&x.tensor, &w.tensor, bias.map(|bias| &bias.tensor), &settings.operation(), extra)?;
        let expected = plus_bias(settings.backward_data(&x.values, &w.values, &large), bias);
        case.check((&y, &expected), &[&[&x, &w], bias.as_slice()].concat(), |dy| {
            let (x, w) = (&x.values, &w.values);
            vec![settings.forward(dy, w), settings.backward_filter(dy, x, &w.sizes), channel_sums(dy)]
        })
    });
}

#[test]
fn output_padding_may_pass_the_stride_where_the_dilation_does() -> Result<()> {
    let (x, w) = (Var::new(&[[[1f32, 2.0]]], &Device::Cpu)?, Var::new(&[[[3f32, 5.0]]], &Device::Cpu)?);
    // Without padding the output is 3, 6, 5, 10, and then zeros.
    for (padding, output, dx, dw) in [
        (1, &[6.0, 5.0, 10.0][..], [10.0, 18.0], [2.0, 8.0]),
        (0, &[3.0, 6.0, 5.0, 10.0, 0.0], [18.0, 26.0], [5.0, 11.0]),
    ] {
        let y = conv_transpose(&x, &w, None, &Conv::new().dilation([2]).padding([padding]), [1])?;
        assert_eq!(array(&y)?.values, output);
        let gradients =
            y.broadcast_mul(&Tensor::arange(1f32, 1.0 + output.len() as f32, &Device::Cpu)?)?.sum_all()?.backward()?;
        assert_eq!([array(gradients.get(&x).unwrap())?.values, array(gradients.get(&w).unwrap())?.values], [dx, dw]);
    }
    Ok(())
}

#[test]
fn pooling() {
    cases(|case| {
        let (_, x, _) = case.layer();
        let (x, rank, random) = (case.input(&x)?, x.len() - 2, &mut case.random);
        let settings = reference::Pool {
            is_max: random.chance(0.5),
            window: random.sizes(rank, 2..=3),
            stride: random.sizes(rank, 1..=3),
            padding: random.sizes(rank, 0..=1),
            ceil: random.chance(0.3),
            count_padding: random.chance(0.5),
            propagate_nan: true,
        };
        let y = pool(&x.tensor, &settings.operation())?;
        case.check((&y, &settings.forward(&x.values)), &[&x], |dy| vec![settings.backward(&x.values, dy)])
    });
}

#[test]
fn batch_norm() {
    cases(|case| {
        let ((_, sizes, _), wide) = (case.layer(), if case.dtype == DType::F64 { DType::F64 } else { DType::F32 });
        let stored = case.random.pick(&[wide, case.dtype]);
        let (x, small) = (case.input(&sizes)?, per_channel(&sizes));
        let [weight, bias, mean] = [(); 3].map(|()| case.input_of(stored, &sizes[1..2]).unwrap());
        let variance = Var::ones(sizes[1], stored, &Device::Cpu)?;
        let (trains, has_relu) = (case.random.chance(0.7), case.random.chance(0.7));
        let layer =
            BatchNorm::new(&weight.tensor, &bias.tensor, &mean.variable, &variance).epsilon(0.01).momentum(0.25);
        let y = if has_relu { layer.activation(Activation::relu()) } else { layer }.forward_t(&x.tensor, trains)?;

        let [scale, shift, old_mean] = [&weight, &bias, &mean].map(|input| input.values.reshaped(&small));
        let (old, count) = ((old_mean, Array::filled(&small, 1.0)), (x.values.values.len() / sizes[1]) as f64);
        let used = if trains { Statistics::moments(&x.values, &small) } else { old.clone() };
        let unbiased = used.1.map(|variance| if trains { variance * count / (count - 1.0) } else { variance });
        for (running, old, new) in [(&mean.variable, &old.0, &used.0), (&variance, &old.1, &unbiased)] {
            let expected = old.zip(new, |old, new| 0.75 * old + 0.25 * new).reshaped(&sizes[1..2]);
            case.assert_close("a running statistic", running, &expected)?;
        }
        let statistics = Statistics::new(&used.0, &used.1, 0.01);
        let normal = statistics.forward(&x.values, &scale, &shift);
        let passed = |values: &Array| values.zip(&normal, |value, y| if has_relu && y <= 0.0 { 0.0 } else { value });
        case.check((&y, &passed(&normal)), &[&x, &weight, &bias], |dy| {
            let gradients = statistics.backward(&x.values, &passed(dy), &scale, !trains);
            vec![gradients.x, gradients.scale.reshaped(&sizes[1..2]), gradients.bias.reshaped(&sizes[1..2])]
        })
    });
}

/// One model's source over either library: its output in training, and then outside it.
macro_rules! model {
    ($name:ident, $library:ident) => {
        fn $name(x: &Tensor, vb: VarBuilder) -> Result<[Tensor; 2]> {
            use $library::{BatchNorm, BatchNormConfig, Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose1dConfig};
            use $library::{
                ConvTranspose2dConfig, batch_norm, conv_transpose1d, conv_transpose2d, conv1d_no_bias, conv2d,
            };

            let config = Conv2dConfig { padding: 2, dilation: 2, groups: 2, ..Default::default() };
            let (first, norm): (Conv2d, BatchNorm) =
                (conv2d(4, 6, 3, config, vb.pp("a"))?, batch_norm(6, 1e-3, vb.pp("b"))?);
            let config = ConvTranspose2dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 1 };
            let wider = conv_transpose2d(6, 3, 3, config, vb.pp("c"))?;
            let plain =
                batch_norm(3, BatchNormConfig { affine: false, momentum: 0.5, ..Default::default() }, vb.pp("d"))?;
            let line = conv1d_no_bias(3, 2, 2, Conv1dConfig { stride: 2, ..Default::default() }, vb.pp("e"))?;
            let trained = plain.forward_train(&x.apply(&first)?.apply_t(&norm, true)?.tanh()?.apply(&wider)?)?;
            let last = conv_transpose1d(
                3,
                2,
                3,
                ConvTranspose1dConfig { stride: 2, padding: 1, ..Default::default() },
                vb.pp("f"),
            )?;
            let frozen = first.absorb_bn(&norm)?.forward(x)?.apply(&wider)?.apply_t(&plain, false)?;
            assert!(plain.weight_and_bias().is_none() && norm.eps() == 1e-3);
            Ok([trained.flatten_from(2)?.apply(&line)?, frozen.flatten_from(2)?.apply(&last)?])
        }
    };
}

model!(with_candle, candle_nn);
model!(with_kernite, kernite_candle);

#[test]
fn a_model_moves_over_by_its_use_alone() -> Result<()> {
    let mut case = Case { seed: 0, random: Random::new(0), dtype: DType::F64 };
    let (x, maps) = (case.input(&[2, 4, 5, 5])?.variable.as_detached_tensor(), [VarMap::new(), VarMap::new()]);
    let [theirs, ours] = maps.each_ref().map(|map| VarBuilder::from_varmap(map, DType::F64, &Device::Cpu));
    with_candle(&x, theirs.clone()).and(with_kernite(&x, ours.clone()))?;
    let [expected, found] = maps.each_ref().map(|map| map.data().lock().unwrap().clone());
    assert_eq!(found.len(), expected.len());
    for (name, variable) in &expected {
        let values = case.input(variable.dims())?.variable.abs()?.detach();
        variable.set(&values).and(found[name].set(&values))?;
    }
    let outputs = [with_candle(&x, theirs.clone())?, with_kernite(&x, ours)?];
    for (theirs, ours) in outputs[0].iter().zip(&outputs[1]) {
        case.assert_close("an output", ours, &array(theirs)?)?;
    }
    expected.iter().try_for_each(|(name, variable)| case.assert_close(name, &found[name], &array(variable)?))?;

    // Against differences, since candle's own gradient of `conv1d` is wrong for a batch.
    const STEP: f64 = 1e-6;
    let gradients = outputs[1][0].sqr()?.mean_all()?.backward()?;
    for name in ["a.weight", "b.weight", "b.bias", "c.weight", "e.weight"] {
        let start = expected[name].as_detached_tensor().copy()?;
        let direction = case.input(start.dims())?.variable.as_detached_tensor();
        let loss = |step: f64| {
            expected[name].set(&(&start + (&direction * step)?)?)?;
            with_candle(&x, theirs.clone())?[0].sqr()?.mean_all()?.to_scalar::<f64>()
        };
        let slope = (loss(STEP)? - loss(-STEP)?) / (2.0 * STEP);
        expected[name].set(&start)?;
        let ours = (gradients.get(&found[name]).unwrap() * direction)?.sum_all()?.to_scalar::<f64>()?;
        assert!((ours - slope).abs() < 1e-7 && slope.abs() > 1e-5, "{name} has the slope {ours}, not {slope}");
    }
    Ok(())
}

#[test]
fn batch_norm_takes_plain_half_precision_tensors() -> Result<()> {
    let half = |values: &[f32]| Tensor::new(values, &Device::Cpu)?.to_dtype(DType::F16);
    let (mean, x) = (half(&[1.0])?, half(&[8.0, 12.0])?.reshape((2, 1))?);
    let layer =
        BatchNorm::from_tensors(&half(&[3.0])?, &half(&[0.5])?, &mean, &half(&[4.0])?)?.epsilon(0.0).momentum(0.5);
    assert_eq!(array(&layer.forward_t(&x, false)?)?.values, [11.0, 17.0]);
    assert_eq!(array(&layer.forward_t(&x, true)?)?.values, [-2.5, 3.5]);
    assert_eq!([array(layer.running_mean())?.values, array(&mean)?.values], [[5.5], [1.0]]);
    Ok(())
}

#[test]
fn the_first_maximum_takes_the_whole_gradient() -> Result<()> {
    let x = Var::new(&[[[[1f32, 4.0], [3.0, 2.0]]]], &Device::Cpu)?;
    let gradient = |y: Tensor| array(y.sum_all()?.backward()?.get(&x).unwrap()).map(|gradient| gradient.values);
    assert_eq!(gradient(pool(&x, &Pool::max([2, 2]))?)?, [0.0, 1.0, 0.0, 0.0]);
    // What the manual says of candle's own.
    assert_eq!(gradient(x.max_pool2d(2)?)?, [0.0, 0.25, 0.0, 0.0]);
    Ok(())
}

#[test]
fn an_input_that_nothing_learns_from_gets_no_gradient() -> Result<()> {
    let (x, w) = (Tensor::ones((2, 1, 4), DType::F32, &Device::Cpu)?, Var::ones((1, 1, 3), DType::F32, &Device::Cpu)?);
    let gradients = conv(&x, &w, None, &Conv::new())?.sum_all()?.backward()?;
    assert!(gradients.get(&x).is_none());
    assert_eq!(gradients.get(&w).unwrap().to_vec3::<f32>()?, [[[4.0; 3]]]);
    Ok(())
}

#[test]
fn broadcast_and_empty_inputs_are_taken() -> Result<()> {
    let w = Tensor::new(2f32, &Device::Cpu)?.broadcast_as((1, 2, 3))?;
    let x = Tensor::new(&[1f32, 2.0, 3.0, 4.0], &Device::Cpu)?.broadcast_as((2, 2, 4))?;
    assert_eq!(conv(&x, &w, None, &Conv::new())?.to_vec3::<f32>()?, [[[24.0, 36.0]]; 2]);
    assert_eq!(conv(&x.contiguous()?.narrow(0, 2, 0)?, &w, None, &Conv::new())?.dims(), [0, 1, 2]);
    Ok(())
}

#[test]
fn each_mistake_is_named() -> Result<()> {
    let ones = |sizes: &[usize]| Var::ones(sizes, DType::F32, &Device::Cpu).unwrap();
    let (x, w, two, three) = (ones(&[1, 2, 4]), ones(&[2, 2, 3]), ones(&[2]), ones(&[3]));
    let uncentred = BatchNormConfig { remove_mean: false, ..Default::default() };
    let uncentred = kernite_candle::batch_norm(2, uncentred, VarBuilder::zeros(DType::F32, &Device::Cpu));
    let mistakes = [
        (uncentred.and_then(|layer| layer.forward_t(&x, true)), "remove_mean is false"),
        (conv(&x, &ones(&[2, 3, 3]), None, &Conv::new()), "kernite conv: x has 2 channels"),
        (conv(&x, &w, Some(&three), &Conv::new()), "bias has sizes [3]"),
        (conv(&x, &w.to_dtype(DType::F64)?, None, &Conv::new()), "w is f64; expected f32"),
        (conv_transpose(&x, &w, Some(&three), &Conv::new(), [0]), "bias has 3 values"),
        (pool(&x.to_dtype(DType::U32)?, &Pool::max([2])), "expected f32, f64, f16 or bf16"),
        (pool(&x, &Pool::max([5])), "the window is 5"),
        (BatchNorm::new(&three, &two, &two, &two).forward_t(&x, true), "scale is"),
        (BatchNorm::new(&two, &two, &three, &two).forward_t(&x, false), "mean is"),
        (BatchNorm::new(&two, &two, &two, &two).momentum(2.0).forward_t(&x, true), "momentum is 2"),
    ];
    for (outcome, words) in mistakes {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    Ok(())
}

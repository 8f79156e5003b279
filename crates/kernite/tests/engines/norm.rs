//! Layer, RMS, group and instance norm.

use kernite::op::Norm;
use kernite::{AnyPlan, DType, PlanOptions, Result, Tensor, TensorDesc};
use testkit::reference::{self, Statistics};
use testkit::{Accuracy, Array, Layout, Operand, Random, Trial, check, devices};

use crate::formulas::Operands;
use crate::shapes;

struct Layer {
    norm: Norm,
    reference: reference::Norm,
    dtype: DType,
    x: Operand,
    /// The sizes of `x` with a group norm's channels as two axes, and those of the parameters among them.
    split: Vec<usize>,
    weighted: Vec<usize>,
}

impl Layer {
    /// The input's values are within 1 of `centre`.
    fn new(trial: &mut Trial, dtype: DType, centre: f64) -> Result<Self> {
        let random = &mut trial.random;
        let (kind, epsilon) = (random.size(0..=5), random.pick(&[1e-2, 1e-3]));
        let sizes = match kind {
            0 => vec![random.size(1..=3), random.size(1..=40), random.pick(&[8, 96, 200, 768, 1000])],
            1 if random.chance(0.3) => vec![random.size(1..=3), random.size(4000..=30_000)],
            _ => shapes::any(random, if kind < 3 { 1..=5 } else { 2..=5 }),
        };
        if kind > 3 {
            return Self::grouped(trial, dtype, &sizes, centre, epsilon);
        }
        let last = sizes.len() - 1;
        let axes = match kind {
            0 | 1 => vec![last],
            2 => random.permutation(sizes.len())[..random.size(1..=sizes.len())].into(),
            _ => vec![1],
        };
        let is_centered = random.chance(0.7);
        let norm = if is_centered { Norm::layer(&axes) } else { Norm::rms(&axes) };
        let mut layer = Self::of(trial, norm, dtype, &sizes, centre, epsilon)?;
        layer.reference.is_centered = is_centered;
        Ok(layer.over(sizes, |axis| axes.contains(&axis), |axis| axes.contains(&axis)))
    }

    fn grouped(trial: &mut Trial, dtype: DType, sizes: &[usize], centre: f64, epsilon: f64) -> Result<Self> {
        let divisors = Vec::from_iter((1..=sizes[1]).filter(|&groups| sizes[1].is_multiple_of(groups)));
        let groups = trial.random.pick(&divisors);
        let norm = if groups == sizes[1] { Norm::instance() } else { Norm::group(groups) };
        let split = [&[sizes[0], groups, sizes[1] / groups], &sizes[2..]].concat();
        let layer = Self::of(trial, norm, dtype, sizes, centre, epsilon)?;
        Ok(layer.over(split, |axis| axis >= 2, |axis| axis == 1 || axis == 2))
    }

    /// A group norm as networks have it, in whole vectors. Some have more examples than a GPU has blocks.
    fn in_vectors(trial: &mut Trial) -> Result<Self> {
        (trial.layout, trial.aligned) = (trial.random.pick(&[Layout::Contiguous, Layout::ChannelsLast]), true);
        let random = &mut trial.random;
        let sizes = match random.size(0..=5) {
            0 => [random.size(550..=700), 8, random.size(1..=2), 8],
            _ => [random.size(1..=3), 8 * random.size(1..=6), random.size(1..=45), 8 * random.size(1..=3)],
        };
        let dtype = random.pick(&[DType::F32, DType::F16, DType::BF16]);
        Self::grouped(trial, dtype, &sizes, if dtype == DType::F32 { 100.0 } else { 1.5 }, 1e-3)
    }

    fn of(trial: &mut Trial, norm: Norm, dtype: DType, sizes: &[usize], centre: f64, epsilon: f64) -> Result<Self> {
        let x = trial.input_from("x", dtype, sizes, |random| centre + random.real(-1.0, 1.0))?;
        let reference = reference::Norm { sizes: Vec::new(), is_centered: true, epsilon };
        Ok(Self { norm: norm.epsilon(epsilon), reference, dtype, x, split: Vec::new(), weighted: Vec::new() })
    }

    fn over(
        mut self,
        split: Vec<usize>,
        is_reduced: impl Fn(usize) -> bool,
        is_weighted: impl Fn(usize) -> bool,
    ) -> Self {
        let on = |is_on: &dyn Fn(usize) -> bool| {
            (0..split.len()).map(|axis| if is_on(axis) { split[axis] } else { 1 }).collect()
        };
        (self.reference.sizes, self.weighted) = (on(&|axis| !is_reduced(axis)), on(&is_weighted));
        Self { split, ..self }
    }

    fn any(trial: &mut Trial) -> Result<Self> {
        let (dtype, centre) = (trial.random.float_type(), trial.random.pick(&[0.0, 1.5]));
        Self::new(trial, dtype, centre)
    }

    /// Most often adds a parameter to the norm by `add`, and gives its shape.
    fn parameter(&mut self, trial: &mut Trial, add: fn(Norm, DType) -> Norm) -> Result<Option<TensorDesc>> {
        if trial.random.chance(0.25) {
            return Ok(None);
        }
        let (dtype, is_grouped) = (trial.random.pick(&[self.dtype, self.dtype.accumulator()]), self.is_grouped());
        self.norm = add(self.norm.clone(), dtype);
        TensorDesc::new(dtype, if is_grouped { &self.x.desc.sizes()[1..2] } else { &self.weighted }).map(Some)
    }

    fn is_grouped(&self) -> bool {
        self.split.len() > self.x.desc.rank()
    }

    fn values_or(&self, parameter: &Option<Operand>, neutral: f64) -> Array {
        parameter.as_ref().map_or(Array::filled(&self.weighted, neutral), |it| it.values.reshaped(&self.weighted))
    }

    fn forward(mut self, trial: &mut Trial, may_fuse: bool) -> Result<()> {
        let (dtype, sizes) = (self.dtype, self.x.values.sizes.clone());
        let [scale, bias] =
            [("scale", self.parameter(trial, Norm::scale)?), ("bias", self.parameter(trial, Norm::bias)?)]
                .map(|(name, desc)| desc.map(|desc| trial.generated(name, &desc, |random| random.real(-1.5, 1.5))));
        let (mut summed, mut residual, mut sum) = (self.x.values.clone(), None, None);
        if may_fuse && trial.random.chance(0.4) {
            let residual = residual.insert(trial.input("residual", dtype, &sizes)?);
            (self.norm, summed) =
                (self.norm.clone().residual(&residual.desc), summed.zip(&residual.values, |x, more| x + more));
            if trial.random.chance(0.6) {
                let desc = trial.desc(dtype, &sizes)?;
                let sum = sum.insert(trial.blank("sum", &desc));
                trial.expect(sum, &summed, Accuracy::of_each(dtype, 0.0));
            }
        }
        let summed = summed.reshaped(&self.split);
        let statistics = self.reference.statistics(&summed);
        let result =
            statistics.forward(&summed, &self.values_or(&scale, 1.0), &self.values_or(&bias, 0.0)).reshaped(&sizes);
        // The mean is held to a few roundings, which the output magnifies.
        let (centre, small) = (statistics.mean.magnitude(), self.norm.statistics(&self.x.desc)?);
        let terms = (0.02 * centre * statistics.inverse_deviation.magnitude()).max(1.0);

        let saved =
            trial.random.chance(0.5).then(|| ["mean", "inverse deviation"].map(|name| trial.blank(name, &small)));
        if let Some([mean, inverse]) = &saved {
            trial.expect(mean, &statistics.mean, Accuracy::of_largest(dtype, centre.max(0.5)));
            trial.expect(inverse, &statistics.inverse_deviation, Accuracy::of_each(dtype, 0.0));
        }
        let (x, y) = (&self.x, trial.output("y", dtype, &sizes)?);
        let operation = if saved.is_some() { self.norm.training(&x.desc)? } else { self.norm.forward(&x.desc)? };
        let operation = sum.iter().try_fold(operation.with_output(&y.desc)?, |it, sum| it.with_sum(&sum.desc))?;
        if may_fuse && trial.random.chance(0.35) {
            let mut operands = Operands::new(&sizes);
            let (epilogue, largest) = operands.epilogue(trial, dtype, &result)?;
            trial.expect(&y, &epilogue.array(&sizes), Accuracy::of_largest(dtype, largest.max(terms)));
            trial.run(&operation.then(&epilogue.expression, &operands.descs())?, |plan, on| {
                let [residual, scale, bias] = [&residual, &scale, &bias].map(|it| it.as_ref().map(|it| on.read(it)));
                let (sum, saved) =
                    (sum.as_ref().map(|it| on.write(it)), saved.as_ref().map(|[a, b]| (on.write(a), on.write(b))));
                let (x, inputs, scalars) = (on.read(x), operands.views(on), &operands.scalars);
                plan.run_with(on.launch(), x, residual, (scale, bias), &inputs, scalars, on.write(&y), sum, saved)
            });
            return Ok(());
        }
        trial.expect(&y, &result, Accuracy::of_largest(dtype, terms));
        trial.run(&operation, |plan, on| {
            let [residual, scale, bias] = [&residual, &scale, &bias].map(|it| it.as_ref().map(|it| on.read(it)));
            let (sum, saved) =
                (sum.as_ref().map(|it| on.write(it)), saved.as_ref().map(|[a, b]| (on.write(a), on.write(b))));
            plan.run_with(on.launch(), on.read(x), residual, (scale, bias), on.write(&y), sum, saved)
        });
        Ok(())
    }

    fn backward(mut self, trial: &mut Trial) -> Result<()> {
        let (of_scale, of_bias) = (self.parameter(trial, Norm::scale)?, self.parameter(trial, Norm::bias)?);
        let scale = of_scale.map(|desc| trial.generated("scale", &desc, |random| random.real(-1.5, 1.5)));
        let (Self { norm, reference, dtype, x, split, weighted }, sizes) = (&self, self.x.desc.sizes());
        let (values, small) = (x.values.reshaped(split), norm.statistics(&x.desc)?);
        let exact = reference.statistics(&values);
        let [mean, inverse] = [("mean", exact.mean), ("inverse deviation", exact.inverse_deviation)]
            .map(|(name, values)| trial.given(name, &small, &values.reshaped(small.sizes())));
        let [stored_mean, inverse_deviation] = [&mean, &inverse].map(|it| it.values.reshaped(&reference.sizes));
        let statistics = Statistics { mean: stored_mean, inverse_deviation };
        let (dy, dx) = (trial.input("dy", *dtype, sizes)?, trial.output("dx", *dtype, sizes)?);
        let gradients =
            reference.backward(&statistics, &values, &dy.values.reshaped(split), &self.values_or(&scale, 1.0));
        let terms = statistics.inverse_deviation.magnitude() / 2.0;
        trial.expect(&dx, &gradients.x.reshaped(sizes), Accuracy::of_largest(*dtype, terms));

        let (learns, count) = (trial.random.chance(0.8), x.desc.len() / weighted.iter().product::<usize>());
        let wanted = [("dscale", of_scale, &gradients.scale), ("dbias", of_bias, &gradients.bias)];
        let dparameters = wanted.map(|(name, desc, gradient)| {
            let output = trial.blended(name, &desc.filter(|_| learns)?);
            trial.expect(&output, gradient, Accuracy::of_largest(*dtype, (count as f64).sqrt()));
            Some(output)
        });
        let operation = norm.backward(&x.desc, &dy.desc)?.with_output(&dx.desc)?;
        trial.run(&if learns { operation } else { operation.without_parameter_gradients() }, |plan, on| {
            let [x, dy, mean, inverse] = [x, &dy, &mean, &inverse].map(|input| on.read(input));
            let [dscale, dbias] = dparameters.each_ref().map(|it| it.as_ref().map(|it| on.write(it)));
            let scale = scale.as_ref().map(|it| on.read(it));
            plan.run_with(on.launch(), (x, dy), scale, (mean, inverse), on.write(&dx), (dscale, dbias))
        });
        Ok(())
    }
}

#[test]
fn forward() {
    check("norm forward", 160, |trial| Layer::any(trial)?.forward(trial, true));
}

#[test]
fn forward_far_from_zero() {
    check("norm far from zero", 40, |trial| Layer::new(trial, DType::F32, 1e4)?.forward(trial, false));
}

#[test]
fn backward() {
    check("norm backward", 120, |trial| Layer::any(trial)?.backward(trial));
}

#[test]
fn groups_in_whole_vectors() {
    check("group norm", 24, |trial| {
        let layer = Layer::in_vectors(trial)?;
        if trial.random.chance(0.5) { layer.forward(trial, true) } else { layer.backward(trial) }
    });
}

#[test]
fn channels_of_planar_images() {
    check("layer norm of channels", 24, |trial| {
        (trial.layout, trial.aligned) = (Layout::Contiguous, true);
        let (random, over_channels) = (&mut trial.random, |axis| axis == 1);
        let sizes = [random.size(1..=3), random.pick(&[3, 40, 96, 200]), random.size(1..=9), 4 * random.size(1..=9)];
        let dtype = random.float_type();
        let layer = Layer::of(trial, Norm::layer([1]), dtype, &sizes, 1.5, 1e-3)?;
        let layer = layer.over(sizes.into(), over_channels, over_channels);
        if trial.random.chance(0.5) { layer.forward(trial, true) } else { layer.backward(trial) }
    });
}

/// Large enough that the CPU's stores pass the cache.
#[test]
fn a_large_output() {
    check("large norm", 1, |trial| {
        (trial.layout, trial.aligned) = (Layout::Contiguous, true);
        let (desc, row) =
            (TensorDesc::new(DType::F64, &[2050, 1024])?, Array::from_fn(&[1024], |at| (at[0] % 2) as f64));
        let (x, y) = (trial.given("x", &desc, &row.broadcast(desc.sizes())), trial.blank("y", &desc));
        trial.expect(&y, &x.values.map(|x| 2.0 * x - 1.0), Accuracy::of_each(DType::F64, 1.0));
        trial.run(&Norm::layer([1]).epsilon(0.0).forward(&desc)?, |plan, on| {
            plan.run_with(on.launch(), on.read(&x), None, (None, None), on.write(&y), None, None)
        });
        Ok(())
    });
}

/// Runs `plan` on random inputs, and again with each pair of an output and an input in the same memory.
#[allow(unsafe_code)]
fn assert_same_in_place(plan: &AnyPlan, pairs: &[(usize, usize)]) -> Result<()> {
    let results = |pairs: &[(usize, usize)]| {
        let (device, mut random) = (plan.device(), Random::new(0));
        let mut filled = |(_, desc): (&str, &TensorDesc)| {
            Tensor::from_slice(device, desc, &Vec::from_iter((0..desc.len()).map(|_| random.real(0.5, 1.5) as f32)))
        };
        let inputs = plan.inputs().map(&mut filled).collect::<Result<Vec<_>>>()?;
        let mut outputs = plan.outputs().map(filled).collect::<Result<Vec<_>>>()?;
        for &(output, input) in pairs {
            // SAFETY: a norm may write exactly over its inputs, and nothing else uses them.
            outputs[output] = unsafe { inputs[input].alias(inputs[input].desc(), 0)? };
        }
        let inputs = Vec::from_iter(inputs.iter().map(Tensor::view));
        plan.run(&inputs, &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)), &[])?;
        outputs.iter().map(Tensor::to_vec::<f32>).collect::<Result<Vec<_>>>()
    };
    assert!(results(&[])? == results(pairs)?, "{plan:?} differs in place");
    Ok(())
}

#[test]
fn results_may_replace_inputs() -> Result<()> {
    let rows = (Norm::layer([1]), TensorDesc::new(DType::F32, &[70, 200])?);
    let image = (Norm::group(2), TensorDesc::new(DType::F32, &[1, 8, 60, 60])?.channels_last());
    for (device, (norm, x)) in devices().iter().flat_map(|device| [(device, &rows), (device, &image)]) {
        let (norm, any) = (norm.clone().scale(DType::F32).residual(x), PlanOptions::new());
        let (forward, backward) = (norm.forward(x)?.with_sum(x)?, norm.backward(x, x)?);
        let willing = |all: Vec<kernite::Candidate>| {
            let willing = all.into_iter().filter(|candidate| candidate.refusal().is_none());
            willing.map(|candidate| PlanOptions::new().engine(candidate.engine()))
        };
        for options in willing(device.candidates(&forward, &any)) {
            assert_same_in_place(&device.plan_with(&forward, &options)?.into(), &[(0, 0), (1, 1)])?;
        }
        for options in willing(device.candidates(&backward, &any)) {
            assert_same_in_place(&device.plan_with(&backward, &options)?.into(), &[(0, 1)])?;
        }
    }
    Ok(())
}

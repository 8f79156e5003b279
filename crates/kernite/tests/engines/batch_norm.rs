//! Batch normalisation, with and without a fused residual and activation.

use kernite::op::BatchNorm;
use kernite::{DType, Result, TensorDesc};
use testkit::reference::{Activation, Statistics};
use testkit::{Accuracy, Array, Operand, Trial, check};

use crate::formulas::Operands;
use crate::shapes;

struct Layer {
    norm: BatchNorm,
    epsilon: f64,
    activation: Option<Activation>,
    dtype: DType,
    sizes: Vec<usize>,
    small: TensorDesc,
    x: Operand,
    scale: Operand,
}

impl Layer {
    /// The input's values are within 1 of `centre`.
    fn new(trial: &mut Trial, dtype: DType, centre: f64, activation: Option<Activation>) -> Result<Self> {
        let (sizes, epsilon) = (shapes::any(&mut trial.random, 2..=5), trial.random.pick(&[1e-2, 1e-3]));
        let norm = BatchNorm::new().epsilon(epsilon).per_activation(trial.random.chance(0.2));
        let norm = activation.map_or(norm, |activation| norm.activation(activation.operation()));
        let x = trial.input_from("x", dtype, &sizes, |random| centre + random.real(-1.0, 1.0))?;
        let small = norm.parameters(&x.desc)?;
        let scale = trial.generated("scale", &small, |random| random.real(-1.5, 1.5));
        Ok(Self { norm, epsilon, activation, dtype, sizes, small, x, scale })
    }

    fn any(trial: &mut Trial) -> Result<Self> {
        let (dtype, centre) = (trial.random.float_type(), trial.random.pick(&[0.0, 1.5]));
        let activation = Activation::fused(&mut trial.random);
        Self::new(trial, dtype, centre, activation)
    }

    fn parameter(&self, trial: &mut Trial, name: &'static str, least: f64) -> Operand {
        trial.generated(name, &self.small, |random| random.real(least, 1.0))
    }

    /// The reduced elements of each statistic.
    fn count(&self) -> f64 {
        (self.x.desc.len() / self.small.len()) as f64
    }

    /// Sets up the bias, perhaps a residual, and the output, with errors measured against `terms`.
    fn forward(
        &mut self,
        trial: &mut Trial,
        statistics: &Statistics,
        terms: f64,
    ) -> Result<(Operand, Option<Operand>, Operand)> {
        let bias = self.parameter(trial, "bias", -1.0);
        let mut result = statistics.forward(&self.x.values, &self.scale.values, &bias.values);
        let residual =
            trial.random.chance(0.3).then(|| trial.input("residual", self.dtype, &self.sizes)).transpose()?;
        if let Some(residual) = &residual {
            (self.norm, result) =
                (self.norm.residual(&residual.desc), result.zip(&residual.values, |y, more| y + more));
        }
        let (y, terms) = (trial.output("y", self.dtype, &self.sizes)?, terms.max(result.magnitude()));
        let result = result.map(|y| self.activation.map_or(y, |activation| activation.value(y)));
        trial.expect(&y, &result, Accuracy::of_largest(self.dtype, terms));
        Ok((bias, residual, y))
    }

    fn train(mut self, trial: &mut Trial) -> Result<()> {
        let (mean, variance) = Statistics::moments(&self.x.values, self.small.sizes());
        let statistics = Statistics::new(&mean, &variance, self.epsilon);
        // The mean is held to a few roundings, which the output magnifies.
        let (centre, roundings) = (mean.magnitude(), 0.02);
        let (bias, residual, y) =
            self.forward(trial, &statistics, roundings * centre * statistics.inverse_deviation.magnitude())?;
        let mut operation = self.norm.training(&self.x.desc)?.with_output(&y.desc)?;
        let [of_mean, of_spread] = [centre.max(0.5), 0.0].map(|terms| Accuracy::of_largest(self.dtype, terms));
        let saved =
            trial.random.chance(0.8).then(|| ["mean", "inverse deviation"].map(|name| trial.blank(name, &self.small)));
        if let Some([saved_mean, inverse]) = &saved {
            trial.expect(saved_mean, &mean, of_mean);
            trial.expect(inverse, &statistics.inverse_deviation, of_spread);
        } else {
            operation = operation.without_saved_statistics();
        }
        let running = trial
            .random
            .chance(0.6)
            .then(|| ["running mean", "running variance"].map(|name| trial.blended(name, &self.small)));
        if let Some([running_mean, running_variance]) = &running {
            let unbiased = variance.map(|variance| variance * self.count() / (self.count() - 1.0).max(1.0));
            trial.expect(running_mean, &mean, of_mean);
            trial.expect(running_variance, &unbiased, of_spread.at_least(0.1));
            operation = operation.with_running_statistics();
        }
        trial.run(&operation, |plan, on| {
            let [saved, running] =
                [&saved, &running].map(|pair| pair.as_ref().map(|[a, b]| (on.write(a), on.write(b))));
            let (x, scale, residual) =
                (on.read(&self.x), on.read(&self.scale), residual.as_ref().map(|it| on.read(it)));
            plan.run_with(on.launch(), x, scale, on.read(&bias), residual, on.write(&y), saved, running)
        });
        Ok(())
    }
}

#[test]
fn inference_then_an_expression() {
    check("batch norm epilogue", 80, |trial| {
        let dtype = trial.random.float_type();
        let layer = Layer::new(trial, dtype, 0.0, None)?;
        let [mean, variance, bias] = [("mean", -1.0), ("variance", 0.25), ("bias", -1.0)]
            .map(|(name, least)| layer.parameter(trial, name, least));
        let statistics = Statistics::new(&mean.values, &variance.values, layer.epsilon);
        let result = statistics.forward(&layer.x.values, &layer.scale.values, &bias.values);
        let (mut operands, y) = (Operands::new(&layer.sizes), trial.output("y", dtype, &layer.sizes)?);
        let (epilogue, largest) = operands.epilogue(trial, dtype, &result)?;
        trial.expect(&y, &epilogue.array(&layer.sizes), Accuracy::of_largest(dtype, largest));
        let operation = layer.norm.inference(&layer.x.desc)?.then(&epilogue.expression, &operands.descs())?;
        trial.run(&operation.with_output(&y.desc)?, |plan, on| {
            let [x, scale, bias, mean, variance] =
                [&layer.x, &layer.scale, &bias, &mean, &variance].map(|it| on.read(it));
            let (inputs, scalars) = (operands.views(on), &operands.scalars);
            plan.run_with(on.launch(), x, scale, bias, (mean, variance), &inputs, scalars, on.write(&y))
        });
        Ok(())
    });
}

#[test]
fn training() {
    check("batch norm training", 100, |trial| Layer::any(trial)?.train(trial));
}

#[test]
fn training_far_from_zero() {
    check("batch norm far from zero", 20, |trial| Layer::new(trial, DType::F32, 1e4, None)?.train(trial));
}

#[test]
fn inference() {
    check("batch norm inference", 40, |trial| {
        let mut layer = Layer::any(trial)?;
        let (mean, variance) = (layer.parameter(trial, "mean", -1.0), layer.parameter(trial, "variance", 0.1));
        let statistics = Statistics::new(&mean.values, &variance.values, layer.epsilon);
        let (bias, residual, y) = layer.forward(trial, &statistics, 1.0)?;
        trial.run(&layer.norm.inference(&layer.x.desc)?.with_output(&y.desc)?, |plan, on| {
            let [x, scale, bias, mean, variance] =
                [&layer.x, &layer.scale, &bias, &mean, &variance].map(|it| on.read(it));
            plan.run_with(
                on.launch(),
                x,
                scale,
                bias,
                (mean, variance),
                residual.as_ref().map(|it| on.read(it)),
                on.write(&y),
            )
        });
        Ok(())
    });
}

#[test]
fn backward() {
    check("batch norm backward", 100, |trial| {
        let layer = Layer::any(trial)?;
        let Layer { mut norm, epsilon, activation, dtype, ref sizes, small, ref x, ref scale } = layer;
        let (frozen, (mean, variance)) = (trial.random.chance(0.3), Statistics::moments(&x.values, small.sizes()));
        let spread =
            if frozen { variance.clone() } else { Statistics::new(&mean, &variance, epsilon).inverse_deviation };
        let (mean, spread) = (trial.given("mean", &small, &mean), trial.given("spread", &small, &spread));
        let statistics = match frozen {
            true => Statistics::new(&mean.values, &spread.values, epsilon),
            false => Statistics { mean: mean.values.clone(), inverse_deviation: spread.values.clone() },
        };

        let takes_residual = activation.is_none_or(|activation| activation.slope_at_output(0.5).is_some());
        let dresidual = (takes_residual && trial.random.chance(0.35))
            .then(|| trial.output("dresidual", dtype, sizes))
            .transpose()?;
        norm = dresidual.as_ref().map_or(norm, |residual| norm.residual(&residual.desc));
        let (mut bias, mut y, mut slopes) = (None, None, Array::filled(sizes, 1.0));
        let mut upstream = Array::filled(sizes, 0.0).map(|_| trial.random.real(-1.0, 1.0));
        if let Some(activation) = activation.filter(|_| dresidual.is_some()) {
            let y = y.insert(trial.input_from("y", dtype, sizes, |random| activation.value(random.real(-2.0, 2.0)))?);
            slopes = y.values.map(|y| activation.slope_at_output(y).unwrap_or(f64::NAN));
        } else if let Some(activation) = activation {
            let before =
                statistics.forward(&x.values, &scale.values, &bias.insert(layer.parameter(trial, "bias", -1.0)).values);
            slopes = before.map(|before| activation.slope(before));
            // Within a rounding of a corner, either slope is right.
            let is_clear =
                |before: f64| (activation.slope(before + 1e-4) - activation.slope(before - 1e-4)).abs() < 0.1;
            upstream = upstream.zip(&before, |dy, before| if is_clear(before) { dy } else { 0.0 });
        }
        let desc = trial.desc(dtype, sizes)?;
        let (dy, dx) = (trial.given("dy", &desc, &upstream), trial.output("dx", dtype, sizes)?);
        let [dscale, dbias] = ["dscale", "dbias"].map(|name| trial.blended(name, &small));

        let inner = dy.values.zip(&slopes, |dy, slope| dy * slope);
        let gradients = statistics.backward(&x.values, &inner, &scale.values, frozen);
        trial.expect(&dx, &gradients.x, Accuracy::of_largest(dtype, statistics.inverse_deviation.magnitude() / 2.0));
        trial.expect(&dscale, &gradients.scale, Accuracy::of_largest(dtype, layer.count().sqrt()));
        trial.expect(&dbias, &gradients.bias, Accuracy::of_largest(dtype, layer.count().sqrt()));
        if let Some(dresidual) = &dresidual {
            trial.expect(dresidual, &inner, Accuracy::of_each(dtype, 0.5));
        }
        let operation =
            if frozen { norm.backward_frozen(&x.desc, &dy.desc)? } else { norm.backward(&x.desc, &dy.desc)? };
        let operation =
            operation.with_forward_output(y.as_ref().map_or(&x.desc, |y| &y.desc))?.with_output(&dx.desc)?;
        trial.run(&operation, |plan, on| {
            let [x, dy, scale, mean, spread] = [x, &dy, scale, &mean, &spread].map(|input| on.read(input));
            let [bias, y] = [&bias, &y].map(|extra| extra.as_ref().map(|extra| on.read(extra)));
            let (dparameters, dresidual) =
                ((on.write(&dscale), on.write(&dbias)), dresidual.as_ref().map(|it| on.write(it)));
            plan.run_with(on.launch(), (x, dy), scale, (mean, spread), bias, y, on.write(&dx), dparameters, dresidual)
        });
        Ok(())
    });
}

//! Checks and times every tiling that attention offers on tensor cores, in bf16:
//! `cargo run --release --example attention [DEVICE] [BATCH,HEADS,KEY_HEADS,LENGTH,WIDTH[,causal][,bias]].. [--check]`.
//!
//! Each line gives the pass, microseconds, TFLOP/s, the worst difference from the portable engine as a share of the
//! largest value, and the engine. Lines come in the cost model's order. `--check` times nothing.

mod timing;

use kernite::op::{Attention, Diagonal, Operation};
use kernite::{AnyPlan, DType, Device, Plan, PlanOptions, Result, Tensor, TensorDesc};
use timing::{filled, recorded, seconds};

const SHAPES: [&str; 7] = [
    "4,16,16,4096,128",
    "4,16,16,4096,128,causal",
    "8,32,8,2048,128,causal",
    "16,12,12,1024,64,causal",
    "128,12,12,197,64",
    "32,12,12,512,64,bias",
    "4,8,8,4096,40",
];

/// A few roundings to bf16.
const MOST_DIFFERENCE: f32 = 0.03;

struct Race<'a> {
    device: &'a Device,
    is_timed: bool,
    scale: f64,
    flops: f64,
    failures: usize,
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    match tensor.desc().dtype() {
        DType::BF16 => Ok(tensor.to_vec::<half::bf16>()?.into_iter().map(f32::from).collect()),
        _ => tensor.to_vec(),
    }
}

/// NaN if either holds one.
fn difference(ours: &[f32], expected: &[f32]) -> f32 {
    let largest = |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0);
    largest(&mut ours.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

impl Race<'_> {
    /// Gives the portable engine's outputs.
    fn run<O: Operation>(&mut self, pass: &str, operation: &O, inputs: &[(&str, &Tensor)]) -> Result<Vec<Tensor>>
    where
        AnyPlan: From<Plan<O>>,
    {
        let device = self.device;
        let run = |engine: &str, is_timed: bool| {
            let plan = AnyPlan::from(device.plan_with(operation, &PlanOptions::new().engine(engine))?);
            let named = |(name, _)| inputs.iter().find(|input| input.0 == name).map(|input| input.1.view());
            let views = Vec::from_iter(plan.inputs().filter_map(named));
            let mut outputs =
                plan.outputs().map(|(_, desc)| Tensor::zeros(device, desc)).collect::<Result<Vec<_>>>()?;
            let mut work =
                || plan.run(&views, &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)), &[self.scale]);
            let [time] =
                if is_timed { seconds(device, [&recorded(device, work)?])? } else { work().map(|()| [f64::NAN])? };
            Result::<_>::Ok((outputs.iter().map(values).collect::<Result<Vec<_>>>()?, outputs, time))
        };
        let (expected, outputs, _) = run("attention", false)?;
        for candidate in device.candidates(operation, &PlanOptions::new()) {
            let engine = candidate.engine();
            if candidate.refusal().is_none() && engine.contains("mma") {
                let (ours, _, time) = run(engine, self.is_timed)?;
                let each = ours.iter().zip(&expected).map(|(ours, expected)| difference(ours, expected).abs());
                let worst = each.max_by(f32::total_cmp).unwrap_or(0.0);
                self.failures += usize::from(worst.is_nan() || worst > MOST_DIFFERENCE);
                println!("{pass:8} {:8.1} {:4.0} {worst:.1e} {engine}", time * 1e6, self.flops / time / 1e12);
            }
        }
        Ok(outputs)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--check");
    let mut arguments = arguments.into_iter();
    let device = &Device::open(&arguments.next().unwrap_or("auto".into()))?;
    let shapes = Some(Vec::from_iter(arguments)).filter(|shapes| !shapes.is_empty());
    let mut failures = 0;
    for shape in shapes.unwrap_or(SHAPES.map(String::from).into()) {
        let (words, sizes): (Vec<_>, Vec<_>) = shape.split(',').partition(|word| ["causal", "bias"].contains(word));
        let sizes = sizes.into_iter().map(str::parse).collect::<Result<Vec<usize>, _>>()?;
        let [batch, heads, key_heads, length, width] = sizes.try_into().map_err(|_| "expected five sizes")?;
        println!("{shape} on {}", device.model());

        let rows = |heads, range| {
            let desc = TensorDesc::new(DType::BF16, &[batch, length, heads, width])?;
            filled(device, &desc.permute(&[0, 2, 1, 3])?, range)
        };
        let [q, k, v, dout] = [rows(heads, 2.0)?, rows(key_heads, 1.5)?, rows(key_heads, 1.0)?, rows(heads, 1.0)?];
        let (mut settings, mut flops) = (Attention::new(), 4.0 * (q.desc().len() * length) as f64);
        if words.contains(&"causal") {
            (settings, flops) = (settings.causal(Diagonal::TopLeft), flops / 2.0);
        }
        let bias = words.contains(&"bias").then(|| TensorDesc::new(DType::BF16, &[batch, 1, length, length]));
        let bias = bias.map(|desc| filled(device, &desc?, 2.0)).transpose()?;
        settings = bias.iter().fold(settings, |settings, bias| settings.bias(bias.desc()));
        let mut inputs = vec![("q", &q), ("k", &k), ("v", &v), ("dout", &dout)];
        inputs.extend(bias.as_ref().map(|bias| ("bias", bias)));

        let statistics = TensorDesc::new(DType::F32, &[batch, heads, length])?;
        let forward = settings.forward(q.desc(), k.desc(), v.desc())?.with_statistics(&statistics)?;
        let backward = settings.backward(q.desc(), k.desc(), v.desc(), forward.output(), dout.desc(), &statistics)?;
        let mut race = Race { device, is_timed: flags.is_empty(), scale: (width as f64).powf(-0.5), flops, failures };
        let saved = race.run("forward", &forward, &inputs)?;
        inputs.extend(["out", "statistics"].into_iter().zip(&saved));
        race.flops *= 2.5;
        race.run("backward", &backward, &inputs)?;
        failures = race.failures;
    }
    if failures > 0 { Err(format!("{failures} runs differ from the portable engine").into()) } else { Ok(()) }
}

//! Runs and times operations for the scripts in `bench/`, which drive it through `bench/operations.py`.
//!
//! The arguments are a device and a folder. Each line of input is a [`Request`] in JSON, whose inputs are files of
//! that folder, by their names in the plan. The outputs are left there likewise, and a line of JSON describes them.
//! Each empty line that follows is answered with the seconds of a run.

mod attention;
mod norm;
mod recurrent;
mod request;
mod resampling;
#[expect(dead_code, reason = "the inputs come from files")]
#[path = "../timing/mod.rs"]
mod timing;

use std::path::Path;
use std::time::Instant;

use kernite::op::MatMul;
use kernite::{AnyPlan, Device, Recording, Tensor, TensorDesc};
use request::{Described, Outcome, Request};
use serde_json::json;

fn plan(device: &Device, request: &Request) -> Outcome<AnyPlan> {
    match request.operation.as_str() {
        "attention" => attention::plan(device, request),
        "ctc" => recurrent::plan_ctc(device, request),
        "rnn" => recurrent::plan(device, request),
        "norm" => norm::plan(device, request),
        "product" => {
            let product = MatMul::new(&request.tensor("a")?, &request.tensor("b")?)?;
            request.plan(device, &product.allow_tf32(request.setting("tf32")?))
        }
        "resize" => resampling::resize(device, request),
        "grid sample" => resampling::grid_sample(device, request),
        "affine grid" => resampling::affine_grid(device, request),
        other => Err(format!("there is no operation named {other}").into()),
    }
}

/// Runs the request once, and gives its answer and a recording of it.
fn serve(device: &Device, folder: &Path, request: &Request) -> Outcome<(serde_json::Value, Recording)> {
    let (plan, packs) = (plan(device, request)?, request.setting::<Option<bool>>("pack")? == Some(true));
    let load = |(name, desc): (&str, &TensorDesc)| -> Outcome<Tensor> {
        let mut tensor = Tensor::zeros(device, desc)?;
        let bytes = std::fs::read(folder.join(name)).map_err(|error| format!("input {name}: {error}"))?;
        tensor.view_mut().write_bytes(device.stream(), &bytes)?;
        Ok(tensor)
    };
    let inputs = plan.inputs().map(load).collect::<Outcome<Vec<_>>>()?;
    let constants = plan.constants().filter_map(|position| plan.inputs().nth(position)).map(load);
    let packed = if packs { plan.pack(constants.collect::<Outcome<_>>()?)? } else { Vec::new() };
    // An output that the request has too starts with those values.
    let start = |(name, desc)| match request.optional(name)? {
        Some(_) => load((name, desc)),
        None => Ok(Tensor::zeros(device, desc)?),
    };
    let mut outputs = plan.outputs().map(start).collect::<Outcome<Vec<_>>>()?;
    let scalars = plan.scalars().map(|name| request.setting(name)).collect::<Outcome<Vec<f64>>>()?;
    let mut inputs = Vec::from_iter(inputs.iter().map(Tensor::view));
    plan.constants().zip(&packed).for_each(|(position, constant)| inputs[position] = constant.view());
    let recording = timing::recorded(device, || {
        plan.run(&inputs, &mut Vec::from_iter(outputs.iter_mut().map(Tensor::view_mut)), &scalars)
    })?;
    let mut described = serde_json::Map::new();
    for ((name, desc), tensor) in plan.outputs().zip(&outputs) {
        let mut bytes = vec![0; desc.span_bytes()];
        tensor.view().read_bytes(device.stream(), &mut bytes)?;
        std::fs::write(folder.join(name), bytes)?;
        described.insert(name.into(), json!(Described::of(desc)));
    }
    Ok((json!({"engine": plan.engine(), "workspace": plan.workspace_size(), "outputs": described}), recording))
}

/// The best of three runs if they are long, and otherwise of many bursts.
fn seconds(device: &Device, recording: &Recording) -> Outcome<f64> {
    const LONG_SECONDS: f64 = 0.02;
    let mut best = f64::INFINITY;
    for _ in 0..3 {
        let start = Instant::now();
        recording.replay().and_then(|()| device.stream().synchronize())?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    Ok(if best > LONG_SECONDS { best } else { timing::seconds(device, [recording])?[0] })
}

fn main() -> Outcome<()> {
    let [device, folder] = [1, 2].map(|index| std::env::args().nth(index).ok_or("expected a device and a folder"));
    let (device, folder, mut current) = (Device::open(&device?)?, folder?, None);
    for line in std::io::stdin().lines() {
        let line = line?;
        if line.is_empty() {
            println!("{}", seconds(&device, current.as_ref().ok_or("there is nothing to time")?)?);
        } else {
            drop(current.take());
            let (answer, recording) = serve(&device, folder.as_ref(), &serde_json::from_str(&line)?)?;
            current = Some(recording);
            println!("{answer}");
        }
    }
    Ok(())
}

//! Smooths a square wave with a custom kernel: `cargo run --release --example moving_average [DEVICE]`.

#![allow(unsafe_code)]

mod operation;

use kernite::{DType, Device, Result, Tensor, TensorDesc};

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("auto".into()))?;
    let wave = Vec::from_iter((0..1_000_000).map(|i| (i / 50_000 % 2) as f32));
    let row = TensorDesc::new(DType::F32, &[wave.len()])?;
    let (x, mut y) = (Tensor::from_slice(&device, &row, &wave)?, Tensor::zeros(&device, &row)?);

    let plan = device.plan(&operation::moving_average(wave.len(), 10_000)?)?;
    plan.run(&[x.view()], &mut [y.view_mut()])?;

    let smooth = y.to_vec::<f32>()?;
    for i in (35_000..=65_000).step_by(5_000) {
        println!("x[{i}] = {}, y[{i}] = {:.3}", wave[i], smooth[i]);
    }
    println!("{:.1?} on {}", plan.measure()?, device.name());
    Ok(())
}

//! Times the product of two square matrices: `cargo run --release --example product [DEVICE] [SIDE]`.

use std::time::{Duration, Instant};

use kernite::{Device, Element, Matrix};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn time<T: Element + From<f32>>(device: &Device, side: usize) -> Result {
    const BURST: u32 = 4;
    let values = Vec::from_iter((0..side * side).map(|i| T::from((i as f64).sin() as f32)));
    let a = Matrix::from_slice(device, side, side, &values)?;
    let b = a.copy()?;
    let (mut c, mut best) = (a.product(&b)?, Duration::MAX);
    for _ in 0..5 {
        device.stream().synchronize()?;
        let start = Instant::now();
        (0..BURST).try_for_each(|_| a.product_into(&b, &mut c))?;
        device.stream().synchronize()?;
        best = best.min(start.elapsed() / BURST);
    }
    println!("{} {:.1} GFLOP/s", T::DTYPE, 2e-9 * (side as f64).powi(3) / best.as_secs_f64());
    Ok(())
}

fn main() -> Result {
    let mut arguments = std::env::args().skip(1);
    let device = Device::open(&arguments.next().unwrap_or("auto".into()))?;
    let side = arguments.next().map_or(Ok(2048), |side| side.parse())?;
    time::<f32>(&device, side)?;
    time::<f64>(&device, side)
}

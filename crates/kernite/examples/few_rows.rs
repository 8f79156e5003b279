//! Times products of a few rows by a large matrix, as a share of the speed at which the device copies memory:
//! `cargo run --release --example few_rows [DEVICE] [ROWS,ROWS,..] [DEPTH] [COLUMNS] [--engines]`.
//!
//! Each product has a matrix of its own, so that no cache serves it. Each line gives the type, the rows, whether the
//! matrix is stored `[depth, columns]` (kn) or transposed (nk), microseconds, that share, and the engine.

mod timing;

use kernite::op::{Convert, MatMul};
use kernite::{DType, Device, PlanOptions, Result, Tensor, TensorDesc};
use timing::{filled, recorded, seconds};

/// The matrices of one burst together, which is several times the largest cache.
const BURST_BYTES: usize = 1 << 30;

fn time(device: &Device, work: impl FnMut() -> Result<()>) -> Result<f64> {
    seconds(device, [&recorded(device, work)?]).map(|[seconds]| seconds)
}

/// Bytes each second that a large copy reads and writes.
fn copying_speed(device: &Device) -> Result<f64> {
    let desc = TensorDesc::new(DType::F32, &[BURST_BYTES / 8])?;
    let (from, mut to) = (filled(device, &desc, 1.0)?, Tensor::zeros(device, &desc)?);
    let copy = device.plan(&Convert::new(&desc, &desc)?)?;
    Ok(BURST_BYTES as f64 / time(device, || copy.run(from.view(), to.view_mut()))?)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (flags, arguments): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word == "--engines");
    let argument = |index: usize, default: &'static str| arguments.get(index).map_or(default, String::as_str);
    let device = &Device::open(argument(0, "auto"))?;
    let row_counts = argument(1, "1,8").split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?;
    let (depth, columns) = (argument(2, "4096").parse()?, argument(3, "4096").parse()?);
    let speed = copying_speed(device)?;
    println!("a copy moves {:.0} GB/s on {}", speed / 1e9, device.model());

    for (dtype, order) in [DType::F32, DType::F16, DType::BF16].into_iter().flat_map(|it| [(it, "kn"), (it, "nk")]) {
        let b = match order {
            "kn" => TensorDesc::new(dtype, &[depth, columns])?,
            _ => TensorDesc::new(dtype, &[columns, depth])?.permute(&[1, 0])?,
        };
        let count = (BURST_BYTES / b.span_bytes().max(1)).clamp(1, 256);
        let matrices = (0..count).map(|_| filled(device, &b, 1.0)).collect::<Result<Vec<_>>>()?;
        for &rows in &row_counts {
            let a = filled(device, &TensorDesc::new(dtype, &[rows, depth])?, 1.0)?;
            let product = MatMul::new(a.desc(), &b)?;
            let (mut c, candidates) =
                (Tensor::zeros(device, product.output())?, device.candidates(&product, &PlanOptions::new()));
            let willing = candidates.iter().filter(|candidate| candidate.refusal().is_none());
            for engine in willing.take(if flags.is_empty() { 1 } else { 6 }).map(|candidate| candidate.engine()) {
                let plan = device.plan_with(&product, &PlanOptions::new().engine(engine))?;
                let burst = || matrices.iter().try_for_each(|b| plan.run(a.view(), b.view(), c.view_mut()));
                let each = time(device, burst)? / matrices.len() as f64;
                let share =
                    100.0 * (a.desc().span_bytes() + b.span_bytes() + c.desc().span_bytes()) as f64 / each / speed;
                println!("{dtype} {rows} {order} {:.2} {share:.0}% {engine}", each * 1e6);
            }
        }
    }
    Ok(())
}

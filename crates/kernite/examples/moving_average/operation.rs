//! A centred moving average as a custom operation.

use kernite::custom::{Custom, Kernel};
use kernite::{DType, Result, TensorDesc};

const THREADS: usize = 128;

/// `y[i]` is the mean of `x[i - radius..=i + radius]`, cut off at both ends.
///
/// Each chunk sums one window and then slides it. A chunk is no shorter than a window, so the cost is O(n).
pub fn moving_average(n: usize, radius: usize) -> Result<Custom> {
    let (row, radius) = (TensorDesc::new(DType::F32, &[n])?, radius.min(n));
    let run = (2 * radius + 1).div_ceil(THREADS).max(16);
    let chunk = THREADS * run;
    let kernel = Kernel::new("moving_average", include_str!("moving_average.cl"))
        .input("x", &row)
        .output("y", &row)
        .index("n", n)
        .index("radius", radius)
        .index("run", run)
        .grid(n.div_ceil(chunk), THREADS);
    // SAFETY: `AT` checks each read, each thread writes its own run below `n`, and all threads reach the barrier.
    unsafe {
        kernel.build(move |host| {
            let (x, y) = (host.input::<f32>("x")?, host.output::<f32>("y")?);
            host.parallel(y.chunks_mut(chunk).enumerate(), |(index, y)| slide(x, radius, index * chunk, y));
            Ok(())
        })
    }
}

fn slide(x: &[f32], radius: usize, start: usize, y: &mut [f32]) {
    let at = |i: usize| x.get(i).map_or(0.0, |&value| f64::from(value));
    let mut sum: f64 = (start.saturating_sub(radius)..start + radius).map(at).sum();
    for (i, y) in (start..).zip(y) {
        sum += at(i + radius);
        *y = (sum / ((i + radius).min(x.len() - 1) - i.saturating_sub(radius) + 1) as f64) as f32;
        sum -= i.checked_sub(radius).map_or(0.0, at);
    }
}

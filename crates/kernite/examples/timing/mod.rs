//! What the examples that time things share.

use std::time::{Duration, Instant};

use kernite::op::Convert;
use kernite::{DType, Device, Recording, Result, Tensor, TensorDesc};

/// `work` as a recording, after one run that compiles what it needs.
pub fn recorded(device: &Device, mut work: impl FnMut() -> Result<()>) -> Result<Recording> {
    work()?;
    device.stream().record(work)
}

/// The seconds of each recording: the best of several bursts, taken in turns so that all meet the same machine.
pub fn seconds<const N: usize>(device: &Device, recordings: [&Recording; N]) -> Result<[f64; N]> {
    const BURST: Duration = Duration::from_millis(4);
    let burst = |recording: &Recording, replays: u32| {
        device.stream().synchronize()?;
        let start = Instant::now();
        (0..replays).try_for_each(|_| recording.replay())?;
        device.stream().synchronize().map(|()| start.elapsed() / replays)
    };
    let mut best = [Duration::MAX; N];
    for _ in 0..12 {
        for (best, recording) in best.iter_mut().zip(recordings) {
            *best = burst(recording, 1 + BURST.div_duration_f64(*best) as u32)?.min(*best);
        }
    }
    Ok(best.map(|best| best.as_secs_f64()))
}

/// A gapless tensor of values up to `range` that are not zero, since zeros can move faster.
pub fn filled(device: &Device, desc: &TensorDesc, range: f64) -> Result<Tensor> {
    let source = TensorDesc::new(DType::F32, desc.sizes())?;
    let values = Vec::from_iter((0..source.len()).map(|index| (index * 7919 % 2003) as f32 / 1001.5 - 1.0));
    let (values, mut tensor) = (Tensor::from_slice(device, &source, &values)?, Tensor::zeros(device, desc)?);
    device.plan(&Convert::new(&source, desc)?)?.run(values.view(), tensor.view_mut().blend(range, 0.0))?;
    Ok(tensor)
}

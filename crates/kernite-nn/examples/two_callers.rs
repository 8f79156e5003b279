//! Times a small model on the CPU, alone and while another thread runs ResNet-50 without a pause.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use kernite::Device;
use kernite_nn::layer::{Conv, Layer, Linear, Pool};
use kernite_nn::{Blueprint, Dataset, Examples, Model, Precision, Predictor, Result};

const REQUESTS: usize = 1000;
const BETWEEN_REQUESTS: Duration = Duration::from_millis(2);

/// Calls that each run `model` on one picture, and give the time that they took.
fn timer(model: &Model) -> Result<impl FnMut() -> Result<Duration> + use<>> {
    let predictor = Predictor::new(&Device::open("cpu")?, model, &model.initial_weights(0), 1, Precision::F32)?;
    let picture = vec![0.5; model.input().iter().product()];
    Ok(move || {
        let start = Instant::now();
        predictor.run(&picture).map(|_| start.elapsed())
    })
}

fn report(case: &str, mut times: Vec<Duration>) {
    times.sort();
    let [median, slow] = [50, 99].map(|percent| times[times.len() * percent / 100]);
    println!("{case}: median {median:.2?}, 99th percentile {slow:.2?}, of {} runs", times.len());
}

fn main() -> Result<()> {
    let conv = |channels| Layer::from(Conv::new(channels, 3).padding(1));
    let (pool, head) = (Layer::max_pool(Pool::new(2)), Linear::new(10).into());
    let layers = [conv(32), Layer::relu(), pool, conv(64), Layer::relu(), Layer::global_average_pool(), head];
    let mut small = timer(&Model::new([3, 32, 32], layers)?)?;
    let blank = || Examples::from_pixels([3, 224, 224], &[0; 3 * 224 * 224]);
    let data = Dataset::new(blank()?, blank()?, (0..1000).map(|class| class.to_string()).collect());
    let mut large = timer(&Blueprint::find("resnet50")?.fit(&data, None, 0)?.0)?;
    let mut requests =
        || -> Result<Vec<_>> { (0..REQUESTS).map(|_| small().inspect(|_| thread::sleep(BETWEEN_REQUESTS))).collect() };

    report("The small model alone", requests()?);
    report("ResNet-50 alone", (0..30).map(|_| large()).collect::<Result<_>>()?);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let load = scope.spawn(|| (0..).take_while(|_| !is_done.load(Relaxed)).map(|_| large()).collect::<Result<_>>());
        let times = requests();
        is_done.store(true, Relaxed);
        report("The small model beside ResNet-50", times?);
        report("ResNet-50 beside the small model", load.join().expect("the other thread panicked")?);
        Ok(())
    })
}

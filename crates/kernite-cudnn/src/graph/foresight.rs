//! What a client that builds a plan is likely to build next. Other cores compile that meanwhile.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use kernite::op::BatchNorm;
use kernite::{AnyPlan, Device};

use super::engines::{Engine, prepare_best};
use super::execute::Executable;
use super::layer::{Layer, Network, Pass};
use crate::ahead;
use crate::status::{Result, lock};

/// A plan that takes longer than this has compiled a kernel, and not just read one from the disk.
const COMPILATION: Duration = Duration::from_millis(50);

/// Guessing stops when so many layers in a row have not had to wait.
const PATIENCE: usize = 16;

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static HAS_SEARCHED: AtomicBool = AtomicBool::new(false);
static NETWORK: Mutex<Network> = Mutex::new(Network::new());
static LAYERS_WITHOUT_WAIT: AtomicUsize = AtomicUsize::new(PATIENCE);

/// Builds `engine`, which is one of a graph's `engines`.
pub fn build(engine: &Engine, engines: &[Engine]) -> Result<Executable> {
    let is_first = !engines.iter().any(|engine| engine.is_built.load(Relaxed));
    let is_new = !engine.is_built.swap(true, Relaxed);
    if is_first {
        engine.program.layer.iter().for_each(|(layer, pass)| follow(layer, *pass, &engine.device));
    }
    // Only a search builds a second engine. It goes on to build them all, and those of every later convolution.
    let is_search = is_new && !is_first;
    let has_searched = HAS_SEARCHED.fetch_or(is_search, Relaxed);
    if is_search || has_searched && engine.program.product_type.is_some() {
        for other in engines.iter().filter(|other| !other.is_built.swap(true, Relaxed)) {
            let other = other.clone();
            ahead::now(&engine.device, move || other.build().map(drop));
        }
    }
    let start = Instant::now();
    let built = engine.build();
    if start.elapsed() > COMPILATION {
        LAYERS_WITHOUT_WAIT.store(0, Relaxed);
    }
    built
}

fn follow(layer: &Layer, pass: Pass, device: &Device) {
    let others: &[Pass] = match pass {
        Pass::Forward => &[Pass::BackwardFilter, Pass::BackwardData],
        // It may be the forward pass of a transposed layer.
        Pass::BackwardData => &[Pass::Forward, Pass::BackwardFilter],
        Pass::BackwardFilter => &[],
    };
    others.iter().for_each(|&other| ahead::if_training(device, job(layer.clone(), other, device.clone())));
    if pass != Pass::Forward {
        ahead::stop_guessing();
        return ahead::sign_of_training();
    }
    let (guesses, is_waiting) = (lock(&NETWORK).extend(layer), LAYERS_WITHOUT_WAIT.fetch_add(1, Relaxed) < PATIENCE);
    // A batch norm follows most layers.
    if (is_waiting || !HAS_BEGUN.swap(true, Relaxed)) && !layer.is_on_one_pixel() {
        let (y, own) = (layer.y, device.clone());
        ahead::now(device, move || {
            let norm = BatchNorm::new().training(&y)?.with_running_statistics();
            Ok(AnyPlan::from(own.plan(&norm)?).prepare()?)
        });
    }
    if is_waiting && !guesses.is_empty() {
        ahead::guess(device, guesses.into_iter().map(|guess| job(guess, pass, device.clone())));
    }
}

fn job(Layer { conv, x, w, y }: Layer, pass: Pass, device: Device) -> impl FnOnce() -> Result + Send {
    move || match pass {
        Pass::Forward => prepare_best(&conv.forward(&x, &w)?.with_output(&y)?, &device, x.dtype()),
        Pass::BackwardData => prepare_best(&conv.backward_data(&y, &w, &x)?, &device, x.dtype()),
        Pass::BackwardFilter => prepare_best(&conv.backward_filter(&x, &y, &w)?, &device, x.dtype()),
    }
}

//! The calls that rank algorithms: by the cost model, or by the clock.

use std::collections::HashMap;
use std::ffi::c_int;
use std::time::Duration;

use kernite::{ErrorKind, log};

use super::algorithms::{Engine, Entry, Problem};
use super::pass::Pass;
use crate::ahead;
use crate::ffi::{Out, at_least, store, variant};
use crate::handle::Handle;
use crate::status::{Failure, Result, SUCCESS, Status, failure};

/// Engines that the cost model puts further behind its first choice than this are not worth compiling and timing.
const PLAUSIBLE_RATIO: u32 = 4;

/// cuDNN's `cudnnConvolution*AlgoPerf_t`.
#[repr(C)]
pub struct Performance {
    algorithm: c_int,
    status: Status,
    milliseconds: f32,
    workspace: usize,
    determinism: c_int,
    math: c_int,
    reserved: [c_int; 3],
}

/// Where a ranking goes.
pub struct Results {
    pub requested: c_int,
    pub count: Out<c_int>,
    pub results: Out<Performance>,
}

impl Results {
    /// Stores the first entries of what `rank` gives.
    pub fn store(self, problem: &Problem, rank: impl FnOnce() -> Result<Vec<Entry>>) -> Result {
        let (Self { count, results, .. }, requested) = (&self, at_least("the requested count", self.requested, 1)?);
        count.check("count").and(results.check("results"))?;
        let entries = rank()?;
        let performance = |(algorithm, engine): &Entry| Performance {
            algorithm: *algorithm,
            status: engine.as_ref().map_or_else(|failure| failure.status, |_| SUCCESS),
            milliseconds: engine.as_ref().map_or(-1.0, |engine| engine.estimate.as_secs_f32() * 1e3),
            workspace: engine.as_ref().map_or(0, |engine| engine.workspace),
            determinism: 1,
            math: problem.conv.math,
            reserved: [0; 3],
        };
        let given = requested.min(entries.len());
        store!(count = given as c_int; [results] = entries[..given].iter().map(performance))
    }
}

/// The algorithms that fit in `limit` bytes of workspace, fastest first, and then the others.
pub fn measured<P: Pass>(handle: &Handle, problem: &Problem, limit: usize) -> Result<Vec<Entry>> {
    let (mut entries, operation) = (problem.ranking::<P>(handle)?.to_vec(), problem.operation::<P>()?);
    // Other cores compile the later engines while the first is timed.
    let mut usable = entries.iter().flat_map(|(_, engine)| engine).filter(|engine| engine.workspace <= limit);
    let best = usable.next().map_or(Duration::ZERO, |engine| engine.estimate);
    for engine in usable.filter(|engine| engine.estimate / PLAUSIBLE_RATIO <= best) {
        let plan = handle.device.plan_with(&operation, &engine.options()).map(P::ERASED);
        ahead::now(&handle.device, move || Ok(plan?.prepare()?));
    }
    handle.lane().stream.synchronize()?;
    // The estimate and the time of the first engine that ran, which scale the estimates of those that are not timed.
    let mut yardstick: Option<(Duration, Duration)> = None;
    let mut time = |engine: &Engine| -> Result<Duration> {
        let guess = yardstick.map_or(engine.estimate, |(estimate, time)| {
            let seconds = engine.estimate.as_secs_f64() * time.div_duration_f64(estimate);
            Duration::try_from_secs_f64(seconds).unwrap_or(engine.estimate)
        });
        if yardstick.is_some_and(|(estimate, _)| engine.estimate / PLAUSIBLE_RATIO > estimate) {
            return Ok(guess);
        }
        match handle.device.plan_with(&operation, &engine.options())?.measure() {
            Ok(time) => {
                log(format_args!("{operation}: {} takes {time:.1?}", engine.name.as_deref().unwrap_or("nothing")));
                yardstick.get_or_insert((engine.estimate, time));
                Ok(time)
            }
            // The caller may hold nearly all memory, and still have room to run the engine on its own operands.
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(guess),
            Err(error) => {
                log(format_args!("{operation}: {error}"));
                Err(Failure::from(error))
            }
        }
    };
    let mut times = HashMap::new();
    for (_, entry) in &mut entries {
        *entry = match entry.clone() {
            Ok(Engine { workspace, .. }) if workspace > limit => {
                Err(failure!(NOT_SUPPORTED, "needs {workspace} bytes"))
            }
            Ok(engine) => {
                let taken = times.entry(engine.name.clone()).or_insert_with(|| time(&engine)).clone();
                taken.map(|estimate| Engine { estimate, ..engine })
            }
            refusal => refusal,
        };
    }
    entries.sort_by_key(|(_, engine)| engine.as_ref().map_or(Duration::MAX, |engine| engine.estimate));
    Ok(entries)
}

/// cuDNN 7's choice: the best within the preference, or else the one that needs the least workspace.
pub fn preferred<P: Pass>(handle: &Handle, problem: &Problem, preference: c_int, limit: usize) -> Result<c_int> {
    let limit = [0, usize::MAX, limit][variant("the preference", preference, 3)? as usize];
    let ranking = problem.ranking::<P>(handle)?;
    let usable = ranking.iter().filter_map(|(number, engine)| Some((*number, engine.as_ref().ok()?.workspace)));
    let best = usable.min_by_key(|&(_, workspace)| workspace.max(limit)).map(|(number, _)| number);
    best.ok_or_else(|| failure!(NOT_SUPPORTED, "no algorithm fits this problem"))
}

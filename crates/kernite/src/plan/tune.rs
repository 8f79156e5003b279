//! Timing engines, and remembering the winners on disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Choice, PlanOptions, choose};
use crate::backend::{Arg, Call, Proposal};
use crate::cache::Cache;
use crate::log::log;
use crate::memory::{Allocation, Owner};
use crate::op::spec::Spec;
use crate::stream::{Phases, Scratch, Step};
use crate::{Device, ErrorKind, Result, Stream};

const FORMAT_VERSION: u32 = 1;

/// Engines that the cost model puts further behind its first choice than this are not worth timing.
const PLAUSIBLE_RATIO: f64 = 3.0;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    device: String,
    problem: String,
    engine: String,
}

impl Record {
    fn key(device: &str, problem: &str) -> String {
        format!("{device}\n{problem}")
    }

    fn load(cache: &Cache, device: &str, problem: &str) -> Option<Self> {
        serde_json::from_slice(&cache.load(&Self::key(device, problem))?).ok()
    }

    fn store(&self, cache: &Cache) {
        if let Ok(bytes) = serde_json::to_vec(self) {
            cache.store(&Self::key(&self.device, &self.problem), &bytes);
        }
    }
}

/// The cost model's choice, or with tuning on, the measured one.
pub(super) fn choose(device: &Device, spec: &Spec, options: &PlanOptions) -> Result<Choice> {
    let mut choices = choose::willing(device, spec, options, true)?;
    if !options.tune || choices.len() == 1 {
        return Ok(choices.swap_remove(0));
    }
    let identity = format!("{} {}", device.model(), device.capabilities().join(" "));
    let problem = format!("{spec}; {options:?}");
    let cache = Cache::open(&format!("tuning-v{FORMAT_VERSION}"));
    let remembered = Record::load(&cache, &identity, &problem);
    if let Some(index) = remembered.and_then(|record| choices.iter().position(|choice| choice.engine == record.engine))
    {
        return Ok(choices.swap_remove(index));
    }

    let bench = Bench::new(device, spec)?;
    let cutoff = PLAUSIBLE_RATIO * options.seconds(&choices[0].proposal);
    let mut best = (Duration::MAX, 0);
    for (index, choice) in choices.iter().enumerate().filter(|(_, c)| options.seconds(&c.proposal) <= cutoff) {
        match bench.time(&choice.proposal, options) {
            Ok(time) => {
                log(format_args!("{spec}: {} takes {time:.1?}", choice.engine));
                best = best.min((time, index));
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
            Err(error) => return Err(error),
        }
    }
    let winner = choices.swap_remove(best.1);
    Record { version: FORMAT_VERSION, device: identity, problem, engine: winner.engine.clone() }.store(&cache);
    Ok(winner)
}

/// Operands to time an operation's engines on.
pub(super) struct Bench<'a> {
    device: &'a Device,
    stream: Stream,
    call: Call,
    operands: Vec<Arc<Allocation>>,
}

impl<'a> Bench<'a> {
    pub fn new(device: &'a Device, spec: &Spec) -> Result<Self> {
        let mut bench = Self { device, stream: Stream::new(device)?, call: Call::default(), operands: Vec::new() };
        for (slot, operand) in spec.present() {
            let allocation = Allocation::zeroed(device.backend(), operand.desc.span_bytes())?;
            // A caller that asks for a timing expects its memory back.
            allocation.never_recycle();
            if device.kind() == crate::DeviceKind::Cpu {
                // Untouched pages all map to one page of zeros, which would never leave the cache.
                // SAFETY: the allocation is host memory of this size, and nothing else uses it yet.
                unsafe { allocation.address.pointer::<u8>().write_bytes(0, allocation.bytes) };
            }
            bench.call.args[slot] = Arg { address: allocation.address, alpha: 1.0, beta: 0.0 };
            bench.operands.push(allocation);
        }
        Ok(bench)
    }

    pub fn time(&self, proposal: &Proposal, options: &PlanOptions) -> Result<Duration> {
        const BURST: Duration = Duration::from_micros(400);
        const BUDGET: Duration = Duration::from_millis(20);

        proposal.kernel.prepare(&self.call)?;
        let packed = Allocation::zeroed(self.device.backend(), proposal.packed)?;
        let issue = |phases| {
            let uses = self.operands.iter().chain([&packed]).map(|memory| Owner::Tensor(self.device, memory).written());
            let scratch = Scratch { packed: 0, workspace: proposal.workspace };
            let mut call = Call { packed: packed.address, ..self.call.clone() };
            // SAFETY: the operands were allocated for this problem, and the rest as the proposal asks. The first
            // step packs.
            unsafe { self.stream.submit(Step { kernel: &proposal.kernel, phases, scratch }, &mut call, uses) }
        };
        let timed = |work: &dyn Fn() -> Result<()>| {
            let start = Instant::now();
            work().and_then(|()| self.stream.synchronize()).map(|()| start.elapsed())
        };
        let everything = if proposal.packed > 0 { Phases::Both } else { Phases::Run };
        let phases = if options.packed_filter { Phases::Run } else { everything };
        timed(&|| issue(everything))?;

        // A short run is repeated in one recording, so that the time to launch and wait does not drown it.
        let once = timed(&|| issue(phases))?;
        let repeats = (BURST.div_duration_f64(once) as u32).clamp(1, 32);
        let burst = self.stream.record(|| (0..repeats).try_for_each(|_| issue(phases)))?;
        let (start, mut best) = (Instant::now(), once);
        for _ in 0..8 {
            best = best.min(timed(&|| burst.replay())? / repeats);
            if start.elapsed() > BUDGET {
                break;
            }
        }
        Ok(best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_file_of_version_1_is_read() {
        let cache = Cache::at(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/tuning-v1").as_ref());
        let record = Record::load(&cache, "A processor AVX2 2 threads", "conv forward; x f32[2, 16, 12, 12]").unwrap();
        assert_eq!((record.version, &*record.engine), (1, "direct-packed"));
    }
}

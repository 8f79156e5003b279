//! The engines that a graph lists: a few of Kernite's for its main operation, each with an index and notes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use kernite::{Algorithm, AnyPlan, Candidate, DType, Device, DeviceKind, PlanOptions};

use super::execute::Executable;
use super::flow::Flow;
use super::matcher;
use super::program::{Plannable, Program};
use crate::status::{Result, failure, require};

/// The indices of strict engines, and of those on TF32. They leave out 5 and the others that clients ban.
const INDICES: [[i64; 5]; 2] = [[0, 1, 2, 3, 4], [6, 7, 8, 9, 10]];

/// Searches compile and time every engine that is listed, so the list has only a few that could win.
const CONTENDERS: usize = 3;
const SLOWEST_CONTENDER: f64 = 2.0;

/// A workspace beyond this share of the device's memory is a last resort, since searches allocate the largest.
const LARGEST_MEMORY_SHARE: usize = 4;

const NOTE_TENSOR_CORE: i64 = 0;
const NOTE_FFT: i64 = 3;
const NOTE_WINOGRAD: i64 = 5;

#[derive(Clone)]
pub struct Engine {
    pub index: i64,
    /// The bytes that the caller brings.
    pub workspace: usize,
    /// Whether it is listed only because it needs the least workspace.
    is_last_resort: bool,
    is_tf32: bool,
    /// None if an operand is empty.
    offer: Option<Offer>,
    pub program: Arc<Program>,
    pub device: Device,
    /// Or is being built ahead.
    pub is_built: Arc<AtomicBool>,
}

#[derive(Clone, PartialEq)]
struct Offer {
    name: String,
    family: Algorithm,
    estimate: Duration,
    workspace: usize,
}

/// The engines of a graph, best first. There is at least one, and for f32 at least one that is strict.
pub fn of(flow: &Flow<'_>, device: &Device) -> Result<Vec<Engine>> {
    let mut engines = listed(matcher::program(flow, false)?, device, false)?;
    if engines[0].program.product_type == Some(DType::F32) && device.kind() == DeviceKind::Cuda {
        let mut quick = listed(matcher::program(flow, true)?, device, true)?;
        // One that gains nothing from TF32 does not use it.
        quick.retain(|engine| engines.iter().all(|strict| strict.offer != engine.offer));
        engines.append(&mut quick);
    }
    engines.sort_by_key(|engine| engine.offer.as_ref().map(|offer| offer.estimate));
    Ok(engines)
}

/// The engines that the heuristics give. The fall-back mode has the best of each precision, and the last resorts.
pub fn recommended(engines: &[Engine], is_fallback: bool) -> impl Iterator<Item = &Engine> {
    let is_best = |engine: &Engine| engine.index == INDICES[usize::from(engine.is_tf32)][0];
    engines.iter().filter(move |it| if is_fallback { it.is_last_resort || is_best(it) } else { !it.is_last_resort })
}

fn listed(program: Program, device: &Device, is_tf32: bool) -> Result<Vec<Engine>> {
    let needs_extent = program.is_ragged && device.kind() == DeviceKind::OpenCl;
    require!(NOT_SUPPORTED: !needs_extent, "OpenCL copies each tensor, and the extent of a ragged one is not known");
    let mut others = 0;
    for (_, step) in program.steps.iter().enumerate().filter(|&(index, _)| index != program.main) {
        others = others.max(step.operation.plan(device, &PlanOptions::new())?.workspace_size());
    }
    let candidates = program.steps[program.main].operation.candidates(device);
    let mut offers = vec![(None, false)];
    if !candidates.is_empty() {
        let (contenders, last_resort) = shortlist(&candidates, device, program.product_type)?;
        offers = contenders.into_iter().map(|offer| (Some(offer), false)).collect();
        offers.extend(last_resort.map(|offer| (Some(offer), true)));
    }
    let program = Arc::new(program);
    let engine = |((offer, is_last_resort), index): ((Option<Offer>, bool), i64)| {
        let steps = others.max(offer.as_ref().map_or(0, |offer| offer.workspace));
        let workspace = program.reserved().saturating_add(steps).min(i64::MAX as usize);
        let (program, device, is_built) = (program.clone(), device.clone(), Arc::default());
        Engine { index, workspace, is_last_resort, is_tf32, offer, program, device, is_built }
    };
    Ok(offers.into_iter().zip(INDICES[usize::from(is_tf32)]).map(engine).collect())
}

/// Compiles the engine that would head the list of a graph of `operation` alone.
pub fn prepare_best(operation: &dyn Plannable, device: &Device, dtype: DType) -> Result {
    let (contenders, _) = shortlist(&operation.candidates(device), device, Some(dtype))?;
    Ok(operation.plan(device, &PlanOptions::new().engine(&contenders[0].name))?.prepare()?)
}

/// The contenders, among which is a plain one, and any other that needs less workspace than they all do.
fn shortlist(candidates: &[Candidate], device: &Device, dtype: Option<DType>) -> Result<(Vec<Offer>, Option<Offer>)> {
    let offer = |candidate: &Candidate| {
        let (estimate, workspace) = candidate.estimate().zip(candidate.workspace_size())?;
        let family = candidate.algorithm().unwrap_or(Algorithm::ImplicitGemm);
        Some(Offer { name: candidate.engine().into(), family, estimate, workspace })
    };
    let is_plain = |offer: &&Offer| offer.family == Algorithm::ImplicitGemm;
    // Transforms lose several of bf16's eight bits, and clients do not ask before they take the first engine.
    let offers = Vec::from_iter(
        candidates.iter().filter_map(offer).filter(|offer| dtype != Some(DType::BF16) || is_plain(&offer)),
    );
    let frugal = offers.iter().filter(is_plain).min_by_key(|offer| offer.workspace).ok_or_else(|| {
        let reasons = candidates.iter().filter_map(|one| Some(format!("; {} {}", one.engine(), one.refusal()?)));
        failure!(NOT_SUPPORTED, "{} has no engine for it{}", device.name(), reasons.collect::<String>())
    })?;
    let limit = device.memory().map_or(usize::MAX, |memory| memory / LARGEST_MEMORY_SHARE).max(frugal.workspace);
    let modest = || offers.iter().filter(|offer| offer.workspace <= limit);
    let slowest = modest().next().unwrap_or(frugal).estimate.as_secs_f64() * SLOWEST_CONTENDER;
    let mut chosen = Vec::from_iter(modest().filter(|offer| offer.estimate.as_secs_f64() <= slowest).take(CONTENDERS));
    if !chosen.iter().any(is_plain) {
        chosen.extend(modest().find(is_plain));
    }
    let saves_memory = chosen.iter().all(|offer| offer.workspace > frugal.workspace);
    Ok((chosen.into_iter().cloned().collect(), saves_memory.then(|| frugal.clone())))
}

impl Engine {
    /// `TENSOR_CORE` marks TF32 alone, since clients that want strict f32 drop it whatever the type.
    pub fn notes(&self) -> Vec<i64> {
        let family = self.offer.as_ref().and_then(|offer| match offer.family {
            Algorithm::Fft | Algorithm::FftTiled => Some(NOTE_FFT),
            Algorithm::Winograd | Algorithm::WinogradNonFused => Some(NOTE_WINOGRAD),
            _ => None,
        });
        self.is_tf32.then_some(NOTE_TENSOR_CORE).into_iter().chain(family).collect()
    }

    /// Plans every step and compiles its kernels.
    pub fn build(&self) -> Result<Executable> {
        let main = self.offer.iter().fold(PlanOptions::new(), |options, offer| options.engine(&offer.name));
        let plans = self.program.steps.iter().enumerate().map(|(index, step)| {
            let options = if index == self.program.main { main.clone() } else { PlanOptions::new() };
            let plan: AnyPlan = step.operation.plan(&self.device, &options)?;
            plan.prepare().map(|()| plan)
        });
        let plans = plans.collect::<kernite::Result<_>>()?;
        Ok(Executable { program: self.program.clone(), plans, workspace: self.workspace })
    }
}

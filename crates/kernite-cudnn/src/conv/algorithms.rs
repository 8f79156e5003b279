//! Which engine each of cuDNN's algorithm numbers stands for on one problem.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use kernite::Algorithm::{ImplicitGemm, Winograd, WinogradNonFused};
use kernite::{Algorithm, Candidate, Device, Plan, PlanOptions, TensorDesc};

use super::descriptor::Convolution;
use super::pass::Pass;
use crate::ffi::In;
use crate::handle::Handle;
use crate::shape::Shape;
use crate::status::{Result, failure};

/// A workspace beyond this share of the device's memory is not offered, since clients allocate the largest they see.
const LARGEST_MEMORY_SHARE: usize = 4;

/// For algorithm 0 the library takes no more than this share of the device's memory as its own scratch.
const SCRATCH_MEMORY_SHARE: usize = 16;

/// Algorithm 0 may take this many times the best estimate, if that saves memory.
const NEARLY_AS_QUICK: f64 = 1.15;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Problem {
    pub conv: Convolution,
    pub operands: [TensorDesc; 3],
}

#[derive(Clone, Default)]
pub struct Engine {
    /// None if an operand is empty.
    pub name: Option<String>,
    pub family: Option<Algorithm>,
    pub estimate: Duration,
    /// What the caller must bring.
    pub workspace: usize,
}

/// An algorithm number, and its engine or why it has none.
pub type Entry = (c_int, Result<Engine>);

impl Engine {
    fn of(candidate: &Candidate) -> Option<Self> {
        let (estimate, workspace) = candidate.estimate().zip(candidate.workspace_size())?;
        Some(Self { name: Some(candidate.engine().into()), family: candidate.algorithm(), estimate, workspace })
    }

    pub fn options(&self) -> PlanOptions {
        self.name.iter().fold(PlanOptions::new(), |options, name| options.engine(name))
    }
}

impl Problem {
    pub fn new<P: Pass>(conv: &In<Convolution>, [a, b, out]: [&In<Shape>; 3]) -> Result<Self> {
        let operands = [*a.desc(P::OPERANDS[0])?, *b.desc(P::OPERANDS[1])?, *out.desc(P::OPERANDS[2])?];
        Ok(Self { conv: conv.settings()?, operands })
    }

    pub fn operation<P: Pass>(&self) -> Result<P> {
        Ok(P::new(&self.conv.operation(), &self.operands)?)
    }

    /// Every algorithm number: the usable ones by their estimates, and then the others.
    pub fn ranking<P: Pass>(&self, handle: &Handle) -> Result<Arc<[Entry]>> {
        handle.cached(self, |handle, problem| {
            let candidates = handle.device.candidates(&problem.operation::<P>()?, &PlanOptions::new());
            let mut entries = assign::<P>(&handle.device, &candidates, problem.conv.is_strided());
            entries.sort_by_key(|(_, engine)| engine.as_ref().map_or(Duration::MAX, |engine| engine.estimate));
            Ok(entries.into())
        })
    }

    pub fn engine<P: Pass>(&self, handle: &Handle, algorithm: c_int) -> Result<Engine> {
        let last = P::algorithm_count() - 1;
        let found = self.ranking::<P>(handle)?.iter().find(|&&(number, _)| number == algorithm).cloned();
        found.ok_or_else(|| failure!(NOT_SUPPORTED, "the algorithm is {algorithm}; expected 0 to {last}"))?.1
    }

    /// The plan of an algorithm number, and the workspace that the caller must bring for it.
    pub fn planned<P: Pass>(&self, handle: &Handle, algorithm: c_int) -> Result<(Plan<P>, usize)> {
        handle.cached(&(*self, algorithm), |handle, (problem, algorithm)| {
            let (operation, engine) = (problem.operation::<P>()?, problem.engine::<P>(handle, *algorithm)?);
            Ok((handle.device.plan_with(&operation, &engine.options())?, engine.workspace))
        })
    }

    /// The plan for algorithm 0 on a device that has no room left for scratch.
    pub fn planned_without_scratch<P: Pass>(&self, handle: &Handle) -> Result<Plan<P>> {
        handle.cached(self, |handle, problem| {
            let options = PlanOptions::new().algorithm(ImplicitGemm).workspace_limit(0);
            Ok(handle.device.plan_with(&problem.operation::<P>()?, &options)?)
        })
    }
}

fn assign<P: Pass>(device: &Device, candidates: &[Candidate], is_strided: bool) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    for (number, family) in P::PLAIN.iter().map(|&number| (number, ImplicitGemm)).chain(P::TRANSFORMS) {
        let taken = Vec::from_iter(entries.iter().filter_map(|(_, engine)| engine.as_ref().ok()?.name.as_deref()));
        let engine = match (number, family) {
            _ if candidates.is_empty() => Ok(Engine::default()),
            (0, _) => without_workspace(device, candidates),
            // Programs expect this number to refuse a stride, as cuDNN's does, so its engines go to the other.
            (_, Winograd) if is_strided => Err(failure!(NOT_SUPPORTED, "the algorithm {family} needs stride 1")),
            (_, WinogradNonFused) if is_strided => best(device, candidates, &[family, Winograd], &taken),
            _ => best(device, candidates, &[family], &taken),
        };
        entries.push((number, engine));
    }
    entries
}

/// Programs written for cuDNN run algorithm 0 with no workspace, so what its engine needs is the stream's scratch.
fn without_workspace(device: &Device, candidates: &[Candidate]) -> Result<Engine> {
    let plain = candidates.iter().filter(|one| family_of(one) == ImplicitGemm).filter_map(Engine::of);
    let limit = device.memory().map_or(usize::MAX, |memory| memory / SCRATCH_MEMORY_SHARE);
    let engine = frugal(plain.collect(), limit).map_or_else(|| best(device, candidates, &[ImplicitGemm], &[]), Ok)?;
    Ok(Engine { workspace: 0, ..engine })
}

/// Of the `ranked` engines within `limit` bytes that are nearly the quickest, the one that needs the least.
fn frugal(mut ranked: Vec<Engine>, limit: usize) -> Option<Engine> {
    ranked.retain(|engine| engine.workspace <= limit);
    let slowest = ranked.first()?.estimate.as_secs_f64() * NEARLY_AS_QUICK;
    // The first is algorithm 1 already, so a tie gives searches another engine to time.
    ranked.rotate_left(1);
    ranked.into_iter().filter(|engine| engine.estimate.as_secs_f64() <= slowest).min_by_key(|engine| engine.workspace)
}

fn family_of(candidate: &Candidate) -> Algorithm {
    candidate.algorithm().unwrap_or(ImplicitGemm)
}

/// The best engine of `families` that is not `taken`, or the best if all are. The first family names a refusal.
fn best(device: &Device, candidates: &[Candidate], families: &[Algorithm], taken: &[&str]) -> Result<Engine> {
    let (family, members) = (families[0], || candidates.iter().filter(|one| families.contains(&family_of(one))));
    let limit = device.memory().map_or(usize::MAX, |memory| memory / LARGEST_MEMORY_SHARE);
    let (modest, greedy): (Vec<_>, Vec<_>) = members().filter_map(Engine::of).partition(|one| one.workspace <= limit);
    let usable = if modest.is_empty() && family == ImplicitGemm { greedy } else { modest };
    let is_taken = |engine: &Engine| engine.name.as_deref().is_some_and(|name| taken.contains(&name));
    if let Some(engine) = usable.into_iter().min_by_key(is_taken) {
        return Ok(engine);
    }
    let too_much = format!("needs more than {limit} bytes of workspace");
    let reasons = members().map(|one| format!("; {} {}", one.engine(), one.refusal().unwrap_or(&too_much)));
    Err(failure!(NOT_SUPPORTED, "the algorithm {family} does not fit this problem{}", reasons.collect::<String>()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_share_an_engine_only_when_none_is_left() -> kernite::Result<()> {
        let (device, desc) = (Device::open("cpu")?, |sizes: [usize; 4]| TensorDesc::new(kernite::DType::F32, &sizes));
        let conv = kernite::op::Conv::new().forward(&desc([8, 64, 28, 28])?, &desc([64, 64, 3, 3])?)?;
        let candidates = device.candidates(&conv, &PlanOptions::new());
        let plain = candidates.iter().filter(|one| family_of(one) == ImplicitGemm).filter_map(Engine::of).count();
        let entries = assign::<kernite::op::ConvForward>(&device, &candidates, false).into_iter().take(4);
        let names = std::collections::HashSet::<_>::from_iter(entries.map(|(_, engine)| engine.ok()?.name));
        assert!(plain > 1 && names.len() >= plain.min(3), "{names:?} of {plain}");
        Ok(())
    }

    #[test]
    fn algorithm_0_saves_memory_only_where_that_costs_little_time() {
        let chosen = |engines: &[(u64, usize)], limit| {
            let engine = |&(micros, workspace)| Engine {
                estimate: Duration::from_micros(micros),
                workspace,
                ..Engine::default()
            };
            frugal(engines.iter().map(engine).collect(), limit).map(|engine| engine.estimate.as_micros())
        };
        assert_eq!(chosen(&[(100, 64), (110, 0), (900, 0)], 1000), Some(110));
        assert_eq!(chosen(&[(100, 64), (300, 8), (900, 0)], 1000), Some(100));
        assert_eq!(chosen(&[(100, 64), (300, 8), (900, 0)], 10), Some(300));
        assert_eq!(chosen(&[(100, 0), (105, 0)], 0), Some(105));
    }
}

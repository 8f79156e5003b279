//! Convolution.

mod clear;
mod correlation;
mod depthwise;
mod direct;
mod fft;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod pairs;
mod panels;
mod partials;
mod patch;
mod plain;
mod planes;
mod regions;
mod rolling;
mod runs;
mod scatter;
mod stages;
mod sums;
mod winograd;

use correlation::Correlation;
use direct::Lanes;
use stages::{Costs, Stage, Stages};

use super::cost::{self, Registers};
use super::simd::{Isa, dispatch};
use super::transfer;
use crate::Algorithm;
use crate::backend::{Conditions, Offer, Proposal};
use crate::op::conv::{ConvProblem, Pass};

/// Beyond this, the plain engine is only of use where no other fits the workspace.
const PLAIN_FLOPS: f64 = 1e5;

/// Where an engine comes this near to what the arithmetic and the memory allow, slower ones to plan are not asked.
const NEAR_BOUND: f64 = 1.25;

/// What planning knows besides the problem.
struct Setting {
    isa: Isa,
    registers: Registers,
    /// The scratch memory to stay within, where there is a choice.
    limit: usize,
    /// Packing is then free, but between two runs a network's other layers push the filter out of every cache.
    keeps_filter: bool,
}

/// When an engine puts the filter into its own form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packing {
    /// Piece by piece as tasks need it, so that it never leaves the cache.
    InTasks,
    /// All at once, which a caller can have done once for many runs.
    Ahead,
}

impl Packing {
    const ALL: [Self; 2] = [Self::InTasks, Self::Ahead];

    fn name(self, engine: &str) -> String {
        if self == Self::Ahead { format!("{engine}-packed") } else { engine.into() }
    }
}

pub(super) fn offers(isa: Isa, problem: &ConvProblem, conditions: Conditions) -> Vec<Offer> {
    let setting = Setting::new(isa, problem, conditions);
    let offer = |algorithm, (engine, outcome)| Offer { engine, algorithm: Some(algorithm), outcome };
    let mut offers: Vec<_> =
        implicit_gemm(&setting, problem).into_iter().map(|engine| offer(Algorithm::ImplicitGemm, engine)).collect();
    offers.extend(on_pairs(isa, problem, conditions));
    offers.extend(winograd::offers(&setting, problem));
    offers.extend(fft::offers(&setting, problem));
    offers
}

/// The engines for bf16, which serve matrix products too.
#[cfg_attr(not(all(target_arch = "x86_64", target_os = "linux")), expect(unused_variables))]
pub(super) fn on_pairs(isa: Isa, problem: &ConvProblem, conditions: Conditions) -> Vec<Offer> {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    if problem.dtype == crate::DType::BF16 {
        return pairs::offers(&Setting::new(isa, problem, conditions), problem);
    }
    Vec::new()
}

fn implicit_gemm(setting: &Setting, problem: &ConvProblem) -> Vec<(String, Result<Proposal, String>)> {
    let forward = Correlation::forward(problem);
    let mut engines = Vec::new();
    let mut offer = |name: String, stages: Stages| engines.push((name, Ok(stages.proposal(setting))));
    if let Some(stage) = depthwise::plan(setting, &forward, problem.pass) {
        offer(if problem.channels == 1 { "depthwise" } else { "small-groups" }.into(), Stages::of(stage));
    }
    if let Some(stage) = (problem.pass == Pass::Forward).then(|| rolling::plan(setting, &forward)).flatten() {
        offer("rolling".into(), Stages::of(stage));
    }
    if let Some(stage) = planes::plan(setting, &forward, problem.pass) {
        offer("planes".into(), Stages::of(stage));
    }
    if let Some(stage) = (problem.pass == Pass::BackwardData).then(|| scatter::plan(setting, &forward)).flatten() {
        offer("scatter".into(), Stages::of(stage));
    }
    let has_small_groups = problem.groups > 1 && problem.channels.min(problem.filters) < 4 * setting.registers.lanes;
    for (name, lanes) in [("direct", Lanes::Filters), ("groups", Lanes::Groups)] {
        if lanes == Lanes::Groups && !has_small_groups {
            continue;
        }
        if problem.pass == Pass::BackwardFilter {
            offer(name.into(), Stages::of(direct::filter_gradient::plan(setting, &forward.flattened(), lanes)));
            continue;
        }
        for packing in Packing::ALL {
            let plan =
                |part: &Correlation| Some(direct::forward::plan(setting, &part.trimmed().flattened(), lanes, packing));
            Stages::each(setting, &forward, problem.pass, plan)
                .into_iter()
                .for_each(|stages| offer(packing.name(name), stages));
            if problem.pass == Pass::Forward && lanes == Lanes::Filters {
                Stages::by_regions(&forward, plan).into_iter().for_each(|it| offer(packing.name("regions"), it));
            }
        }
    }
    if problem.pass != Pass::BackwardFilter {
        let plan = |part: &Correlation| {
            Some(direct::forward::plan(
                setting,
                &part.trimmed().flattened().transposed()?,
                Lanes::Filters,
                Packing::InTasks,
            ))
        };
        Stages::each(setting, &forward, problem.pass, plan)
            .into_iter()
            .for_each(|stages| offer("transposed".into(), stages));
    }
    let fits = |proposal: &Proposal| proposal.workspace.saturating_add(proposal.packed) <= setting.limit;
    let seconds =
        engines.iter().flat_map(|(_, outcome)| outcome).filter(|it| fits(it)).map(|it| it.seconds + it.pack_seconds);
    let is_near_bound = seconds.fold(f64::INFINITY, f64::min) < NEAR_BOUND * runs::bound(setting, &forward);
    for (name, side) in [("along-taps", runs::Side::Taps), ("along-pixels", runs::Side::Pixels)] {
        let stage = (!is_near_bound).then(|| runs::plan(setting, &forward, problem.pass, side)).flatten();
        engines.extend(stage.map(|stage| (name.into(), Ok(Stages::of(stage).proposal(setting)))));
    }
    if problem.flops() < PLAIN_FLOPS || !engines.iter().flat_map(|(_, outcome)| outcome).any(fits) {
        engines.push(("plain".into(), Ok(Stages::of(plain::plan(&forward, problem.pass)).proposal(setting))));
    }
    engines
}

impl Setting {
    fn new(isa: Isa, problem: &ConvProblem, conditions: Conditions) -> Self {
        let registers = dispatch!(isa, problem.dtype, V => Registers::of::<V>());
        let limit = conditions.workspace_limit.unwrap_or(cost::DEFAULT_LIMIT);
        Self { isa, registers, limit, keeps_filter: conditions.keeps_constants }
    }
}

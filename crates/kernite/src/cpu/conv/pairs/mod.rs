//! bf16 multiplied as it is stored, in [pairs](crate::cpu::gemm::pairs), on AMX or AVX-512's dot product.

mod filter_gradient;
mod gather;
mod grid;

use super::correlation::Correlation;
use super::{Setting, Stages};
use crate::Algorithm;
use crate::backend::Offer;
use crate::cpu::gemm::pairs::Multiplier;
use crate::op::conv::{ConvProblem, Pass};

/// What a task's buffers may take, with what it fetches ahead. Cores with these instructions have 1 or 2 MB each.
const CACHED_BYTES: usize = 1 << 20;
/// On a task whose buffers take more.
const UNCACHED_FACTOR: f64 = 1.5;

pub(super) fn offers(setting: &Setting, problem: &ConvProblem) -> Vec<Offer> {
    let offer = |multiplier: Multiplier| {
        let forward = Correlation::forward(problem);
        let stages = match problem.pass {
            Pass::BackwardFilter => Stages::of(filter_gradient::plan(setting, &forward.flattened(), multiplier)?),
            pass => {
                let plan = |part: &Correlation| gather::plan(setting, &part.trimmed().flattened(), multiplier);
                Stages::each(setting, &forward, pass, plan)?
            }
        };
        let (engine, outcome) = (multiplier.name().into(), Ok(stages.proposal(setting)));
        Some(Offer { engine, algorithm: Some(Algorithm::ImplicitGemm), outcome })
    };
    // Depthwise layers would fill one value of a line.
    let suits = problem.channels * problem.filters > 1;
    Multiplier::present(setting.isa).filter(|_| suits).filter_map(offer).collect()
}

fn caching_factor(bytes: usize) -> f64 {
    if bytes > CACHED_BYTES { UNCACHED_FACTOR } else { 1.0 }
}

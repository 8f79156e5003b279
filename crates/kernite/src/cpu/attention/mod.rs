//! Fused attention.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
mod backward;
mod few_queries;
mod forward;
mod panel;
mod run;
mod store;
mod tile;

use std::sync::Arc;

use run::Run;

use super::offer;
use super::simd::{Isa, dispatch};
use crate::Result;
use crate::backend::{Call, Offer, PlannedKernel, Proposal, Queue};
use crate::op::attention::AttentionProblem;

pub(super) fn offers(isa: Isa, problem: &AttentionProblem) -> Vec<Offer> {
    let offers = dispatch!(isa, problem.dtype, V => match problem.gradients {
        None => vec![
            offer("attention", Ok(propose(problem, forward::Forward::<V>::new(problem)))),
            offer("attention-few-queries", few_queries::FewQueries::<V>::new(problem).map(|it| propose(problem, it))),
        ],
        Some(_) => vec![
            offer("attention", Ok(propose(problem, backward::Backward::<V>::by_blocks(problem)))),
            offer("attention-by-heads", backward::Backward::<V>::by_heads(problem).map(|it| propose(problem, it))),
        ],
    });
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    let offers = offers.into_iter().chain(amx::offers(isa, problem)).collect();
    offers
}

trait Engine: Send + Sync + 'static {
    fn seconds(&self) -> f64;
    fn workspace(&self) -> usize;

    /// # Safety
    /// `run` is of the problem that this was made for, with as much workspace as it asks.
    unsafe fn run(&self, run: Run<'_>);
}

fn propose(problem: &AttentionProblem, engine: impl Engine) -> Proposal {
    let (seconds, workspace) = (engine.seconds(), engine.workspace());
    Proposal { seconds, pack_seconds: 0.0, workspace, packed: 0, kernel: Arc::new((*problem, engine)) }
}

impl<E: Engine> PlannedKernel for (AttentionProblem, E) {
    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        // SAFETY: the call matches the problem and the proposal.
        unsafe { self.1.run(Run::checked(&self.0, call)?) };
        Ok(())
    }
}

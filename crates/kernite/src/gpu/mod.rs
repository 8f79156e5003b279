//! The CUDA and OpenCL back ends.
//!
//! An engine is a pure function from a problem and a device's capabilities to a recipe, which is a list of launches.
//! A runtime compiles and launches them.

// With no back end built in, nothing here is reached.
#![cfg_attr(not(all(feature = "cuda", feature = "opencl")), allow(dead_code))]

mod capabilities;
#[cfg(feature = "cuda")]
mod cuda;
mod engines;
mod launch;
#[cfg(feature = "opencl")]
mod opencl;
mod program;
mod recipe;
mod runtime;
mod source;
mod tensor_map;
#[cfg(all(test, feature = "cuda"))]
mod tests;

use std::sync::Arc;

#[cfg(feature = "cuda")]
pub(crate) use cuda::{count as count_cuda, current_index as current_cuda_index, open as open_cuda};
#[cfg(feature = "cuda")]
pub(crate) use engines::custom::check_cuda;
#[cfg(feature = "opencl")]
pub(crate) use opencl::{count as count_opencl, fastest_gpu as fastest_opencl_gpu, open as open_opencl};
pub use program::compilations;

use self::capabilities::Capabilities;
use self::engines::{Bid, Context};
use self::program::{Compiler, Program};
use self::recipe::Recipe;
use self::runtime::Runtime;
use crate::Algorithm;
use crate::backend::{Backend, Conditions, Driver, Offer, Proposal, SCRATCH_ALIGNMENT};
use crate::op::Problem;

struct Gpu {
    compiler: Arc<Compiler>,
}

impl Gpu {
    fn over(runtime: impl Runtime + 'static) -> Arc<dyn Backend> {
        Arc::new(Self { compiler: Arc::new(Compiler::new(Box::new(runtime))) })
    }
}

impl Backend for Gpu {
    fn driver(&self) -> &dyn Driver {
        self.compiler.runtime()
    }

    fn max_block_threads(&self) -> usize {
        self.compiler.runtime().capabilities().max_threads
    }

    fn largest_allocation(&self) -> Option<usize> {
        self.compiler.runtime().capabilities().largest_allocation
    }

    fn offers(&self, problem: &Problem, conditions: Conditions) -> Vec<Offer> {
        let request = Arc::new(Request::new(problem, self.compiler.runtime().capabilities(), conditions));
        let offer = |Bid { engine, algorithm, outcome }| {
            let outcome = outcome.map(|recipe| {
                let (seconds, pack_seconds) = (recipe.run.seconds, recipe.pack.seconds);
                let (request, workspace, packed) = (request.clone(), recipe.run.bytes, recipe.pack.bytes);
                let replan = Box::new(move |threads| request.substitute(threads, algorithm, workspace, packed));
                Proposal {
                    seconds,
                    pack_seconds,
                    workspace,
                    packed,
                    kernel: Program::new(&self.compiler, recipe, replan),
                }
            });
            Offer { engine, algorithm, outcome }
        };
        request.bids(request.device.max_threads).map(offer).collect()
    }
}

/// A problem as one device may solve it.
struct Request {
    problem: Problem,
    device: Capabilities,
    conditions: Conditions,
}

impl Request {
    fn new(problem: &Problem, device: &Capabilities, conditions: Conditions) -> Self {
        let mut problem = problem.clone();
        match &mut problem {
            Problem::Conv(conv) => conv.tf32 &= device.allows_tf32,
            Problem::MatMul(product) => product.tf32 &= device.allows_tf32,
            _ => {}
        }
        let room = device.largest_allocation.map(|bytes| bytes.saturating_sub(2 * SCRATCH_ALIGNMENT));
        let workspace_limit = conditions.workspace_limit.into_iter().chain(room).min();
        Self { problem, device: device.clone(), conditions: Conditions { workspace_limit, ..conditions } }
    }

    /// Every engine's answer, with at most `max_threads` in a block.
    fn bids(&self, max_threads: usize) -> impl Iterator<Item = Bid> {
        let device = Capabilities { max_threads, ..self.device.clone() };
        let Conditions { aligned, workspace_limit, extent, .. } = self.conditions;
        let bids = engines::bids(&self.problem, Context { device: &device, aligned, workspace_limit });
        bids.into_iter().map(move |bid| Bid { outcome: bid.outcome.and_then(|it| it.fitted(&device, extent)), ..bid })
    }

    /// The quickest recipe within these limits, of the same family if there is one, and else of the plain family.
    fn substitute(&self, threads: usize, family: Option<Algorithm>, workspace: usize, packed: usize) -> Option<Recipe> {
        let allowed = self.bids(threads).filter(|bid| [family, Some(Algorithm::ImplicitGemm)].contains(&bid.algorithm));
        let recipes = allowed.filter_map(|bid| Some((bid.algorithm != family, bid.outcome.ok()?)));
        let fitting = recipes.filter(|(_, recipe)| recipe.run.bytes <= workspace && recipe.pack.bytes <= packed);
        fitting.min_by(|a, b| a.0.cmp(&b.0).then(a.1.seconds().total_cmp(&b.1.seconds()))).map(|(_, recipe)| recipe)
    }
}

#[cfg(not(all(feature = "cuda", feature = "opencl")))]
fn left_out<T>(feature: &str) -> crate::Result<T> {
    Err(crate::error::error!(
        DeviceUnavailable,
        "this build has no {feature} back end; turn on the `{feature}` feature"
    ))
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn open_cuda(_index: usize, _cap: Option<&str>) -> crate::Result<Arc<dyn Backend>> {
    left_out("cuda")
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn current_cuda_index() -> crate::Result<usize> {
    left_out("cuda")
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn count_cuda() -> crate::Result<usize> {
    Ok(0)
}

#[cfg(not(feature = "opencl"))]
pub(crate) fn count_opencl() -> usize {
    0
}

#[cfg(not(feature = "opencl"))]
pub(crate) fn fastest_opencl_gpu(_cpu_threads: usize) -> Option<usize> {
    None
}

#[cfg(not(feature = "opencl"))]
pub(crate) fn open_opencl(_index: usize) -> crate::Result<Arc<dyn Backend>> {
    left_out("opencl")
}

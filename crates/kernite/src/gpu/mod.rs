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

use std::sync::Arc;

#[cfg(feature = "cuda")]
pub(crate) use cuda::{current_index as current_cuda_index, open as open_cuda};
#[cfg(feature = "cuda")]
pub(crate) use engines::custom::check_cuda;
#[cfg(feature = "opencl")]
pub(crate) use opencl::open as open_opencl;

use self::engines::{Bid, Context};
use self::program::{Compiler, Program};
use self::recipe::Recipe;
use self::runtime::Runtime;
use crate::backend::{Backend, Conditions, Driver, Offer, Proposal};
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

    fn offers(&self, problem: &Problem, conditions: Conditions) -> Vec<Offer> {
        let device = self.compiler.runtime().capabilities();
        let context = Context { device, aligned: conditions.aligned, workspace_limit: conditions.workspace_limit };
        let proposal = |recipe: Recipe| {
            let recipe = recipe.fitted(device, conditions.extent)?;
            let (seconds, pack_seconds) = (recipe.run.seconds, recipe.pack.seconds);
            let (workspace, packed) = (recipe.run.bytes, recipe.pack.bytes);
            Ok(Proposal { seconds, pack_seconds, workspace, packed, kernel: Program::new(&self.compiler, recipe) })
        };
        let offer =
            |Bid { engine, algorithm, outcome }| Offer { engine, algorithm, outcome: outcome.and_then(proposal) };
        engines::bids(problem, context).into_iter().map(offer).collect()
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

#[cfg(not(feature = "opencl"))]
pub(crate) fn open_opencl(_index: usize) -> crate::Result<Arc<dyn Backend>> {
    left_out("opencl")
}

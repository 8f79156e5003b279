//! The CPU back end.

#![allow(unsafe_code)]

mod activation;
mod affine_grid;
mod ahead;
mod attention;
mod batch_norm;
mod blocks;
mod conv;
mod cost;
mod ctc;
pub(crate) mod custom;
mod dot;
mod dropout;
mod float_mode;
mod gather;
mod gemm;
mod grid_sample;
mod host;
mod lrn;
mod machine;
mod map;
mod math;
mod norm;
mod optimizer;
mod pages;
mod pointwise;
mod pool;
mod reduce;
mod resize;
mod rnn;
mod short_rows;
mod simd;
mod softmax;
mod split;
mod sweep;
mod threads;
mod transfer;

use std::sync::Arc;

pub use float_mode::without_subnormals;
use simd::Isa;
pub(crate) use threads::count as thread_count;
pub use threads::with_threads;
use transfer::port;

use crate::Result;
use crate::backend::{Backend, Call, Conditions, Driver, Offer, PlannedKernel, Proposal, Queue};
use crate::op::Problem;

struct Cpu {
    host: host::HostMemory,
    isa: Isa,
}

pub(crate) fn open(cap: Option<&str>) -> Result<Arc<dyn Backend>> {
    let isa = Isa::detect(cap);
    let threads = match threads::count() {
        1 => "1 thread".into(),
        count => format!("{count} threads"),
    };
    Ok(Arc::new(Cpu { host: host::HostMemory::new(cap, vec![isa.name().into(), threads]), isa }))
}

impl Backend for Cpu {
    fn driver(&self) -> &dyn Driver {
        &self.host
    }

    fn offers(&self, problem: &Problem, conditions: Conditions) -> Vec<Offer> {
        let (isa, limit) = (self.isa, conditions.workspace_limit);
        match problem {
            Problem::Conv(problem) => conv::offers(isa, problem, conditions),
            Problem::MatMul(problem) => {
                let on_pairs = conv::on_pairs(isa, &problem.as_conv(), conditions).into_iter();
                let on_pairs = on_pairs.map(|it| Offer { algorithm: None, ..it });
                gemm::offers(isa, problem, limit).into_iter().chain(on_pairs).collect()
            }
            Problem::Attention(problem) => attention::offers(isa, problem),
            Problem::BatchNorm(problem) => only("batch-norm", batch_norm::propose(isa, problem)),
            Problem::CrossEntropy(problem) => vec![
                offer("cross-entropy", Ok(softmax::propose_loss(isa, problem))),
                offer("cross-entropy-short", short_rows::softmax::propose_loss(isa, problem)),
            ],
            Problem::Ctc(problem) => only("ctc", ctc::propose(isa, problem)),
            Problem::Custom(problem) => only("custom", custom::propose(isa, problem)),
            Problem::Dot(problem) => only("dot", dot::propose(isa, problem)),
            Problem::Dropout(problem) => only("dropout", dropout::propose(isa, problem)),
            Problem::Gather(problem) => only("gather", gather::propose(isa, problem)),
            Problem::AffineGrid(problem) => only("affine-grid", affine_grid::propose(problem)),
            Problem::GridSample(problem) => only("grid-sample", grid_sample::propose(isa, problem)),
            Problem::Lrn(problem) => only("lrn", lrn::propose(isa, problem)),
            Problem::Map(problem) => only("map", map::propose(isa, problem)),
            Problem::Norm(problem) => only("norm", norm::propose(isa, problem)),
            Problem::Optimizer(problem) => only("optimizer", optimizer::propose(isa, problem)),
            Problem::Pool(problem) => vec![
                offer("pool", Ok(pool::propose(isa, problem))),
                offer("pool-halving", pool::halving::propose(isa, problem)),
                offer("pool-indexed", pool::indexed::propose(isa, problem)),
                offer("pool-separable", pool::separable::propose(isa, problem)),
                offer("pool-whole", pool::whole::propose(isa, problem)),
            ],
            Problem::Reduce(problem) => vec![
                offer("reduce", Ok(reduce::propose(isa, problem))),
                offer("reduce-short", short_rows::reduce::propose(isa, problem)),
            ],
            Problem::Rnn(problem) => rnn::offers(isa, problem, limit),
            Problem::Resize(problem) => only("resize", resize::propose(isa, problem)),
            Problem::Softmax(problem) => vec![
                offer("softmax", Ok(softmax::propose(isa, problem))),
                offer("softmax-short", short_rows::softmax::propose(isa, problem)),
            ],
        }
    }
}

/// The answer of an engine that is not a convolution's.
fn offer(engine: &str, outcome: Result<Proposal, String>) -> Offer {
    Offer { engine: engine.into(), algorithm: None, outcome }
}

/// The answer of an operation's one engine, which takes every problem.
fn only(engine: &str, proposal: Proposal) -> Vec<Offer> {
    vec![offer(engine, Ok(proposal))]
}

/// A proposal that packs nothing. `run` is only called under the conditions of [`PlannedKernel::run`].
fn proposal(seconds: f64, workspace: usize, run: impl Fn(&Call) + Send + Sync + 'static) -> Proposal {
    Proposal { seconds, pack_seconds: 0.0, workspace, packed: 0, kernel: Arc::new(Closure(run)) }
}

struct Closure<F>(F);

impl<F: Fn(&Call) + Send + Sync> PlannedKernel for Closure<F> {
    unsafe fn run(&self, _queue: Queue, call: &Call) -> Result<()> {
        (self.0)(call);
        Ok(())
    }
}

//! The GPU engines. Each is a pure function from a problem to a recipe, or to the reason that it declines.

mod attention;
mod batch_norm;
#[cfg(all(test, feature = "cuda"))]
mod card_tests;
#[cfg(all(test, feature = "cuda"))]
mod compile_tests;
mod conv;
mod copying;
mod ctc;
pub(super) mod custom;
mod expression;
mod fold;
mod grid_sample;
mod lrn;
mod map;
mod norm;
mod pool;
mod product;
mod reduce;
mod resize;
mod rnn;
#[cfg(all(test, feature = "cuda"))]
mod sample_tests;
mod shortlist;
mod softmax;
#[cfg(all(test, feature = "cuda"))]
mod tests;
mod training;
mod walk;

use super::capabilities::Capabilities;
use super::recipe::Recipe;
use crate::Algorithm;
use crate::op::Problem;

/// What an engine knows beyond the problem.
#[derive(Clone, Copy, Debug)]
pub(super) struct Context<'a> {
    pub device: &'a Capabilities,
    /// Every operand starts on a multiple of 16 bytes; otherwise only on an element.
    pub aligned: bool,
    pub workspace_limit: Option<usize>,
}

/// One engine's answer. A refusal reads on from the engine's name: "needs stride 1".
pub(super) struct Bid {
    pub engine: String,
    pub algorithm: Option<Algorithm>,
    pub outcome: Result<Recipe, String>,
}

impl Bid {
    pub fn new(engine: impl Into<String>, outcome: Result<Recipe, String>) -> Self {
        Self { engine: engine.into(), algorithm: None, outcome }
    }

    pub fn of_family(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }
}

pub(super) fn bids(problem: &Problem, context: Context<'_>) -> Vec<Bid> {
    match problem {
        Problem::Conv(problem) => conv::bids(problem, context),
        Problem::MatMul(problem) => product::bids(&product::Product::of(problem, context.aligned), context),
        Problem::Attention(problem) => attention::bids(problem, context),
        Problem::BatchNorm(problem) => batch_norm::bids(problem, context),
        Problem::CrossEntropy(problem) => softmax::cross_entropy_bids(problem, context),
        Problem::Ctc(problem) => ctc::bids(problem, context),
        Problem::Custom(problem) => custom::bids(&problem.kernel),
        Problem::Dot(problem) => reduce::dot_bids(problem, context),
        Problem::Dropout(problem) => training::dropout_bids(problem, context),
        Problem::Gather(problem) => training::gather_bids(problem, context),
        Problem::AffineGrid(problem) => grid_sample::affine_bids(problem, context),
        Problem::GridSample(problem) => grid_sample::bids(problem, context),
        Problem::Lrn(problem) => lrn::bids(problem, context),
        Problem::Map(problem) => map::bids(problem, context),
        Problem::Norm(problem) => norm::bids(problem, context),
        Problem::Optimizer(problem) => training::optimizer_bids(problem, context),
        Problem::Pool(problem) => pool::bids(problem, context),
        Problem::Reduce(problem) => reduce::bids(problem, context),
        Problem::Rnn(problem) => rnn::bids(problem, context),
        Problem::Resize(problem) => resize::bids(problem, context),
        Problem::Softmax(problem) => softmax::bids(problem, context),
    }
}

/// The quickest recipe for a problem that is a step of another engine's. `context.aligned` is about its own operands.
pub(super) fn best(problem: &Problem, context: Context<'_>) -> Result<Recipe, String> {
    best_of(bids(problem, context), context)
}

fn best_of(bids: Vec<Bid>, context: Context<'_>) -> Result<Recipe, String> {
    let recipes = bids.into_iter().filter_map(|bid| bid.outcome.ok()?.fitted(context.device, 0).ok());
    recipes.min_by(|a, b| a.seconds().total_cmp(&b.seconds())).ok_or_else(|| "has a step that no engine takes".into())
}

/// Declines, with a reason from a format string, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($reason)+)),
        }
    };
}

pub(super) use require;

//! Attention in bf16 on Intel's matrix unit, AMX.
//!
//! A task packs a block of queries, and takes it past the keys a block at a time, in **strips** of [`SIDE`] queries.
//! Keys lie across the lanes, so the weights come out as the next product takes them.

mod backward;
mod forward;
mod matrix;
mod scores;
mod tiles;

use std::ops::Range;

use matrix::{Matrix, SIDE};

use super::propose;
use super::run::{Example, Run, common};
use crate::DType;
use crate::backend::Offer;
use crate::cpu::ahead::Ahead;
use crate::cpu::cost::{self, Registers};
use crate::cpu::offer;
use crate::cpu::simd::avx512::Singles;
use crate::cpu::simd::{Isa, amx};
use crate::op::attention::{AttentionProblem, slot};

/// The keys of a block. A strip's scores and weights should stay in the first-level cache.
const KEYS: usize = 128;

/// In vector multiplications: a multiply-add on tiles, a score's way to its weight, and an element's into a matrix.
const PRODUCT_COST: f64 = 0.008;
const SCORE_COST: f64 = 1.2;
const PACKING_COST: f64 = 0.9;

pub(super) fn offers(isa: Isa, problem: &AttentionProblem) -> Option<Offer> {
    let is_present = problem.dtype == DType::BF16 && amx::is_present(isa);
    let proposal = || match problem.gradients {
        None => propose(problem, forward::Forward::new(problem)),
        Some(_) => propose(problem, backward::Backward::new(problem)),
    };
    is_present.then(|| offer("attention-amx", check(problem).map(|()| proposal())))
}

fn check(problem: &AttentionProblem) -> Result<(), String> {
    let inputs = [slot::Q, slot::K, slot::V, slot::OUT, slot::DOUT];
    let inputs = &inputs[..if problem.gradients.is_some() { 5 } else { 3 }];
    let refusals = [
        (inputs.iter().any(|&slot| problem.strides(slot).column != 1), "needs contiguous rows"),
        (problem.key_pages.is_some() || problem.value_pages.is_some(), "takes no pages"),
        (problem.dropout.is_some(), "takes no dropout"),
        (problem.gradients.is_some_and(|gradients| gradients.dbias.is_some()), "gives no gradient of the bias"),
        (
            problem.gradients.is_some() && problem.key_heads != problem.value_heads,
            "needs as many heads of values as of keys",
        ),
    ];
    refusals.into_iter().find(|refusal| refusal.0).map_or(Ok(()), |(_, reason)| Err(reason.into()))
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(SIDE)
}

/// The time of `tasks` that between them pack so many elements, and give each score products over `depth` in all.
fn seconds(problem: &AttentionProblem, tasks: usize, depth: usize, packed: f64) -> f64 {
    let padding = |len: usize| padded(len) as f64 / len as f64;
    let each =
        padding(problem.keys.longest) * (padding(problem.queries.longest) * depth as f64 * PRODUCT_COST + SCORE_COST);
    let cost = problem.scores() * each + packed * PACKING_COST + 16.0 * cost::CALL * tasks as f64;
    cost::seconds(Registers::of::<Singles>(), cost::elapsed(tasks, cost))
}

/// The keys of `block` that a strip keeps, counted from the block's first and widened to whole tiles.
fn span(example: &Example, strip: &Range<usize>, block: &Range<usize>) -> Option<Range<usize>> {
    let seen = common(block, &example.keys_seen(strip));
    (!seen.is_empty()).then(|| (seen.start - block.start) / SIDE * SIDE..padded(seen.end - block.start))
}

/// The keys and values that query head `head` reads in the block after `block`, up to `end`.
fn next_block((run, example, head): (&Run<'_>, &Example, usize), block: &Range<usize>, end: usize) -> Ahead {
    let count = KEYS.min(end - block.end);
    [slot::K, slot::V].into_iter().zip(run.problem.heads_read_by(head)).fold(Ahead::NOTHING, |ahead, (slot, head)| {
        let (from, width) = (run.rows(slot, example, head, block.end), run.problem.width_of(slot));
        ahead.and(Ahead::block(from.start.offset, from.dtype.size(), [(count, from.pitch), (width, 1)]))
    })
}

//! The forward pass. A task takes a block of one head's queries.

use std::arch::x86_64::*;
use std::ops::Range;

use super::super::Engine;
use super::super::run::{Example, Run, common, pieces};
use super::matrix::{Matrix, Reserved, SIDE, WORDS};
use super::scores::{Scores, Strip, narrow};
use super::tiles::multiply;
use super::{KEYS, next_block, padded, seconds, span};
use crate::backend::Address;
use crate::cpu::blocks::{Cut, Scratch, unravel};
use crate::cpu::simd::amx::Tiles;
use crate::cpu::simd::avx512::Singles;
use crate::cpu::{cost, threads};
use crate::op::attention::{AttentionProblem, slot};

/// A task's queries and sums. The more there are, the fewer times each key is packed.
const QUERY_BYTES: usize = 768 << 10;

/// Tasks are cut smaller than that, down to `LEAST_QUERIES`, until each thread has this many.
const TASKS_EACH: usize = 3;
const LEAST_QUERIES: usize = 128;

/// A query's shift is the greatest score of the first block in which it keeps any. It is raised only when the weights in
/// one lane pass this, so most blocks need no search.
const MOST_WEIGHT: f32 = 65_536.0;

pub(super) struct Forward {
    queries: Cut,
    tasks: usize,
    seconds: f64,
    scratch: Scratch,
    matrices: [Reserved; 9],
}

/// What a query has so far.
#[repr(C)]
struct State {
    /// Each lane's share of the sum of the weights.
    totals: __m512,
    shift: f32,
}

impl Forward {
    pub fn new(problem: &AttentionProblem) -> Self {
        let (width, value_width) = (padded(problem.width), padded(problem.value_width));
        let (heads, length) = (problem.batch * problem.heads, problem.queries.longest);
        let even_share = length.div_ceil((TASKS_EACH * threads::count()).div_ceil(heads)).max(LEAST_QUERIES);
        let queries = Cut::at_most(length, padded(even_share).min(QUERY_BYTES / (2 * width + 4 * value_width)), SIDE);
        let (mut scratch, rows) = (Scratch::default(), padded(queries.size));
        let matrices = [
            [rows, width / 2],
            [rows, value_width],
            [rows, size_of::<State>() / 4],
            [KEYS, width / 2],
            [width / 2, KEYS],
            [KEYS / 2, value_width],
            [SIDE, KEYS],
            [SIDE, KEYS],
            [SIDE, KEYS / 2],
        ]
        .map(|sizes| Reserved::new(&mut scratch, sizes));
        let (tasks, widths) = (heads * queries.count(), width + value_width);
        let packed = heads as f64 * (length as f64 + queries.count() as f64 * problem.keys.longest as f64);
        Self { queries, tasks, seconds: seconds(problem, tasks, widths, packed * widths as f64), scratch, matrices }
    }

    /// # Safety
    /// Tiles are present, and no other thread has this block of this head, or `scratch`.
    #[target_feature(enable = "avx512dq,avx512bf16")]
    unsafe fn attend(&self, place: (&Run<'_>, &Example, usize), block: Range<usize>, scratch: Address) {
        let ((run, example, head), problem) = (place, place.0.problem);
        let [q, sums, states, k, turned_k, v, products, bias, weights] =
            self.matrices.each_ref().map(|matrix| matrix.within(scratch));
        let (own, [key_head, value_head]) = (common(&block, &(0..example.queries.count)), problem.heads_read_by(head));
        let (width, value_width) = (padded(problem.width), padded(problem.value_width));
        let (all_seen, state) = (example.keys_seen(&own), |row: usize| states.at(row, 0).cast::<State>());
        // SAFETY: queries and keys are cut to the example's, the matrices hold a block of each, and their rows start on
        // cache lines.
        unsafe {
            let tiles = &Tiles::claim();
            run.clear_padding::<Singles>((slot::OUT, example, head), &block);
            q.pair_columns(&run.rows(slot::Q, example, head, own.start), [own.len(), problem.width]);
            sums.clear(padded(own.len()));
            bias.clear(1);
            (0..own.len())
                .for_each(|row| state(row).write(State { totals: _mm512_setzero_ps(), shift: f32::NEG_INFINITY }));
            for keys in pieces(all_seen.clone(), KEYS) {
                k.pair_columns(&run.rows(slot::K, example, key_head, keys.start), [keys.len(), problem.width]);
                turned_k.transpose(k, [padded(keys.len()), width / 2]);
                v.pair_rows(&run.rows(slot::V, example, value_head, keys.start), [keys.len(), problem.value_width]);
                let ahead = next_block(place, &keys, all_seen.end);
                let fetcher = &mut ahead.over(own.len() / SIDE * (KEYS + value_width) / SIDE / 2, 32);
                for queries in pieces(own.clone(), SIDE) {
                    let (Some(span), first) = (span(example, &queries, &keys), queries.start - own.start) else {
                        continue;
                    };
                    let factors = [q.from(first, 0), turned_k.from(0, span.start)];
                    multiply(tiles, (products.from(0, span.start), false), factors, [SIDE, span.len(), width], fetcher);
                    let strip = Strip::new(place, [&queries, &keys], [products, bias]);
                    for row in 0..queries.len() {
                        let (weights, sums) = (weights.from(row, 0), sums.at(first + row, 0));
                        (*state(first + row)).absorb(&strip.row(row), &span, weights, (sums, value_width));
                    }
                    let factors = [weights.from(0, span.start / 2), v.from(span.start / 2, 0)];
                    multiply(tiles, (sums.from(first, 0), true), factors, [SIDE, value_width, span.len()], fetcher);
                }
            }
            for (row, query) in own.clone().enumerate() {
                let State { totals, shift } = state(row).read();
                let total = _mm512_reduce_add_ps(totals);
                match total == 0.0 {
                    true => sums.from(row, 0).clear(1),
                    false => scale((sums.at(row, 0), value_width), total.recip()),
                }
                if let Some(statistic) = run.statistic(example, head, query) {
                    *statistic = shift + total.ln();
                }
            }
            sums.store(&run.rows(slot::OUT, example, head, own.start), [own.len(), problem.value_width], 1.0);
        }
    }
}

/// # Safety
/// `sums` has `len`, which is whole vectors.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn scale((sums, len): (*mut f32, usize), factor: f32) {
    for at in (0..len / WORDS).map(|vector| sums.wrapping_add(vector * WORDS)) {
        // SAFETY: it is one of those.
        unsafe { _mm512_storeu_ps(at, _mm512_mul_ps(_mm512_loadu_ps(at), _mm512_set1_ps(factor))) };
    }
}

impl State {
    /// Stores the weights of the scores of `keys`, and brings the query's `sums` so far to the same scale.
    ///
    /// # Safety
    /// The scores have been made for those keys, which are whole tiles, and `weights` starts a row of a block.
    #[inline]
    #[target_feature(enable = "avx512dq,avx512bf16")]
    unsafe fn absorb(&mut self, scores: &Scores, keys: &Range<usize>, weights: Matrix, sums: (*mut f32, usize)) {
        // SAFETY: the contract says so.
        unsafe {
            let mut is_searched = self.shift == f32::NEG_INFINITY;
            if is_searched {
                self.shift = scores.greatest(keys);
            }
            loop {
                let (shift, mut totals) = (self.shift.max(f32::MIN), _mm512_setzero_ps());
                for key in (keys.start / SIDE..keys.end / SIDE).map(|tile| tile * SIDE) {
                    let both = [scores.weights(key, shift), scores.weights(key + WORDS, shift)];
                    totals = _mm512_add_ps(totals, _mm512_add_ps(both[0], both[1]));
                    _mm512_storeu_si512(weights.at(0, key / 2).cast(), narrow(both));
                }
                if is_searched || _mm512_cmp_ps_mask::<_CMP_GT_OQ>(totals, _mm512_set1_ps(MOST_WEIGHT)) == 0 {
                    self.totals = _mm512_add_ps(self.totals, totals);
                    return;
                }
                (self.shift, is_searched) = (scores.greatest(keys), true);
                let fading = (shift - self.shift).exp();
                self.totals = _mm512_mul_ps(self.totals, _mm512_set1_ps(fading));
                scale(sums, fading);
            }
        }
    }
}

impl Engine for Forward {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        cost::workers(self.tasks) * self.scratch.bytes
    }

    unsafe fn run(&self, run: Run<'_>) {
        let (problem, blocks) = (run.problem, self.queries.count());
        threads::parallel_for(self.tasks, |task, worker| {
            let [example, head, block] = unravel(task, [problem.batch, problem.heads, blocks]);
            // Under a causal mask the last queries have the most work, and should not come last.
            let (block, scratch) = (self.queries.get(blocks - 1 - block), self.scratch.of(worker, run.workspace()));
            // SAFETY: it is offered only with tiles. Each task has a block of its own, and each worker its scratch.
            unsafe { self.attend((&run, &run.example(example), head), block, scratch) };
        });
    }
}

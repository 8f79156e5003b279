//! The forward pass for a few queries, as in decoding. The lanes run along a key, which is read where it lies if it
//! can be. A task takes all the queries of some heads that share their keys and values.

use std::marker::PhantomData;
use std::ops::Range;

use super::Engine;
use super::panel::{SCORE_COST, shift_for};
use super::run::{Example, Run, common, pieces};
use super::tile::Rows;
use crate::backend::Address;
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::cost::{self, Registers};
use crate::cpu::math::softmax_exp;
use crate::cpu::simd::{MAX_LANES, Real, Stored, Vector, vectorized};
use crate::cpu::threads;
use crate::cpu::transfer::{Blend, Vectors, narrow_rows, widen_rows};
use crate::op::attention::{AttentionProblem, slot};

const MOST_QUERIES: usize = 16;

/// Few enough to stay in the first-level cache for all of a task's rows.
const KEY_BLOCK: usize = 32;

/// Less work than this is not worth another thread.
const LEAST_SHARED_COST: f64 = 20_000.0;

pub(super) struct FewQueries<V> {
    /// Of a task.
    heads: usize,
    /// Of a key and of a value, in whole vectors.
    pitches: [usize; 2],
    /// How many tasks go to a thread together.
    bundle: usize,
    bundles: usize,
    seconds: f64,
    scratch: Scratch,
    /// For each row: its query, its sums, and a vector each of the greatest score and the totals.
    states: Part,
    staged: [Part; 2],
    vector: PhantomData<V>,
}

impl<V: Vector> FewQueries<V> {
    pub fn new(problem: &AttentionProblem) -> Result<Self, String> {
        let (queries, all_heads, sharing) = (problem.queries.longest, problem.batch * problem.heads, problem.sharing());
        if queries > MOST_QUERIES {
            return Err(format!("takes at most {MOST_QUERIES} queries"));
        }
        let suits = |&heads: &usize| sharing.is_multiple_of(heads) && all_heads / heads >= threads::count();
        let heads = (1..=sharing.min(MOST_QUERIES)).rev().find(suits).unwrap_or(1);
        let pitches = [problem.width, problem.value_width].map(|width| width.next_multiple_of(V::LANES));
        let (bytes, mut scratch) = (size_of::<V::Real>(), Scratch::default());
        let states = scratch.reserve(heads * queries * (pitches[0] + pitches[1] + 2 * V::LANES) * bytes);
        let staged = pitches.map(|pitch| scratch.reserve(KEY_BLOCK * pitch * bytes));

        let (tasks, vectors) = (all_heads / heads, ((pitches[0] + pitches[1]) / V::LANES) as f64);
        let each = vectors * (1.5 + cost::MEMORY / (heads * queries) as f64) + SCORE_COST as f64;
        let cost = problem.scores() * each + 2.0 * cost::CALL * (all_heads * queries) as f64;
        let bundle = if cost < LEAST_SHARED_COST { tasks } else { 1 };
        let seconds = cost::seconds(Registers::of::<V>(), cost::elapsed(tasks / bundle, cost));
        Ok(Self {
            heads,
            pitches,
            bundle,
            bundles: tasks / bundle,
            seconds,
            scratch,
            states,
            staged,
            vector: PhantomData,
        })
    }

    /// # Safety
    /// No other thread has the heads from `first_head`, or `scratch`.
    unsafe fn attend(&self, run: &Run<'_>, example: &Example, first_head: usize, scratch: Address) {
        let (problem, [key_pitch, value_pitch]) = (run.problem, self.pitches);
        let (queries, state_len) = (example.queries.count, key_pitch + value_pitch + 2 * V::LANES);
        let each_row = (0..self.heads * queries).map(|row| {
            let state = self.states.reals::<V::Real>(scratch).wrapping_add(row * state_len);
            let parts = [0, key_pitch, key_pitch + value_pitch, state_len - V::LANES].map(|at| state.wrapping_add(at));
            (first_head + row / queries, row % queries, parts)
        });
        // SAFETY: queries and keys are cut to the example's, and the scratch has a state for each row.
        vectorized!(V, unsafe {
            for head in first_head..first_head + self.heads {
                run.clear_padding::<V>((slot::OUT, example, head), &(0..problem.queries.longest));
            }
            for (head, query, [factors, _, greatest, _]) in each_row.clone() {
                std::slice::from_raw_parts_mut(factors, state_len).fill(V::Real::ZERO);
                widen_rows::<V>(&run.rows(slot::Q, example, head, query), (factors, 0), [1, problem.width], false);
                V::of(f64::NEG_INFINITY).store(greatest);
            }
            let ([key_head, value_head], scale) = (problem.heads_read_by(first_head), V::of(run.scale()));
            for block in pieces(example.keys_seen(&(0..queries)), KEY_BLOCK) {
                let keys = self.rows(run, (slot::K, example, key_head), &block, scratch);
                let values = self.rows(run, (slot::V, example, value_head), &block, scratch);
                for (head, query, [factors, sums, greatest, totals]) in each_row.clone() {
                    let seen = common(&block, &example.keys_seen(&(query..query + 1)));
                    if seen.is_empty() {
                        continue;
                    }
                    let (mut scores, skipped) = ([V::Real::ZERO; KEY_BLOCK], seen.start - block.start);
                    let (at, old) = (scores.as_mut_ptr(), V::load(greatest));
                    if let Some(bias) = problem.bias {
                        let bias = run.strided(slot::BIAS, bias, [example.number, head, query, seen.start]);
                        widen_rows::<V>(&bias, (at, 0), [1, seen.len()], true);
                    }
                    let mut raised = old;
                    for first in (0..seen.len()).step_by(V::LANES) {
                        let count = V::LANES.min(seen.len() - first);
                        let score =
                            keys.dots::<V>(skipped + first, count, factors).mul_add(scale, V::load(at.add(first)));
                        let score = V::select(V::first(count), score, V::of(f64::NEG_INFINITY));
                        score.store(at.add(first));
                        raised = score.max(raised);
                    }
                    let raised = V::splat(raised.greatest());
                    let (shift, fading) = (shift_for(raised), softmax_exp(old - shift_for(raised)));
                    let mut total = V::load(totals) * fading;
                    for first in (0..seen.len()).step_by(V::LANES) {
                        let exponential = softmax_exp(V::load(at.add(first)) - shift);
                        exponential.store(at.add(first));
                        total = total + exponential;
                    }
                    raised.store(greatest);
                    total.store(totals);
                    if let Some((draws, kept_scale)) = run.draws(example, head) {
                        for (weight, key) in scores.iter_mut().zip(seen.clone()) {
                            let is_kept = draws.keeps(draws.row(query), draws.column(key));
                            *weight = if is_kept { *weight * Stored::from_f64(kept_scale) } else { V::Real::ZERO };
                        }
                    }
                    values.add_weighted::<V>(skipped, &scores[..seen.len()], fading, sums);
                }
            }
            for (head, query, [_, sums, greatest, totals]) in each_row {
                let (total, to) = (V::load(totals).sum().to_f64(), run.rows(slot::OUT, example, head, query));
                if total == 0.0 {
                    std::slice::from_raw_parts_mut(sums, value_pitch).fill(V::Real::ZERO);
                }
                let blend = Blend { alpha: if total == 0.0 { 1.0 } else { 1.0 / total }, beta: 0.0 };
                narrow_rows::<V>(&Vectors::new::<V>(sums, 0), &to, [1, problem.value_width], blend, false);
                if let Some(statistic) = run.statistic::<V::Real>(example, head, query) {
                    *statistic = Stored::from_f64((*greatest).to_f64() + total.ln());
                }
            }
        });
    }

    /// A block of keys or of values.
    ///
    /// # Safety
    /// It is the example's, and no other thread has `scratch`.
    unsafe fn rows(
        &self,
        run: &Run<'_>,
        (slot, example, head): (usize, &Example, usize),
        block: &Range<usize>,
        scratch: Address,
    ) -> Rows<V::Real> {
        let side = usize::from(slot == slot::V);
        let (len, staged) = (self.pitches[side], self.staged[side].reals::<V::Real>(scratch));
        let is_in_one_page =
            run.pages(slot).is_none_or(|pages| block.start / pages.rows == (block.end - 1) / pages.rows);
        match run.rows(slot, example, head, block.start).direct::<V>() {
            Some(rows) if is_in_one_page && len == run.problem.width_of(slot) => {
                Rows { start: rows.start, pitch: rows.pitch, count: block.len(), width: len }
            }
            _ => {
                // SAFETY: the scratch holds a block.
                unsafe { run.stage::<V>((slot, example, head), block.clone(), (staged, len)) };
                Rows { start: staged, pitch: len, count: block.len(), width: len }
            }
        }
    }
}

/// These need a width of whole vectors.
impl<T: Real> Rows<T> {
    /// The products of `factors` with `count` rows from `first`, one in each lane.
    ///
    /// # Safety
    /// Those rows exist, `count` is at least 1, and `factors` is as long as a row.
    #[inline(always)]
    unsafe fn dots<V: Vector<Real = T>>(self, first: usize, count: usize, factors: *const T) -> V {
        let mut sums = [V::zero(); MAX_LANES];
        for column in (0..self.width).step_by(V::LANES) {
            for (row, sum) in sums[..V::LANES].iter_mut().enumerate() {
                // SAFETY: the lanes past `count` take the last row again.
                unsafe {
                    let key = V::load(self.start.add((first + row.min(count - 1)) * self.pitch + column));
                    *sum = key.mul_add(V::load(factors.add(column)), *sum);
                }
            }
        }
        for level in 1..=V::LANES.ilog2() {
            for pair in 0..V::LANES >> level {
                let (even, odd) = sums[2 * pair].deinterleave(sums[2 * pair + 1]);
                sums[pair] = even + odd;
            }
        }
        sums[0]
    }

    /// Multiplies `sums` by `fading`, and adds the rows from `first`, each times its weight.
    ///
    /// # Safety
    /// Those rows exist, and `sums` is as long as one.
    #[inline(always)]
    unsafe fn add_weighted<V: Vector<Real = T>>(self, first: usize, weights: &[T], fading: V, sums: *mut T) {
        let mut column = 0;
        macro_rules! in_runs_of {
            ($($vectors:literal)*) => {$(
                while self.width - column >= $vectors * V::LANES {
                    // SAFETY: that many vectors are left of each row, and of the sums.
                    unsafe {
                        let mut held = [V::zero(); $vectors];
                        for (row, &weight) in weights.iter().enumerate() {
                            let row = self.start.add((first + row) * self.pitch + column);
                            for (vector, sum) in held.iter_mut().enumerate() {
                                *sum = V::splat(weight).mul_add(V::load(row.add(vector * V::LANES)), *sum);
                            }
                        }
                        for sum in held {
                            V::load(sums.add(column)).mul_add(fading, sum).store(sums.add(column));
                            column += V::LANES;
                        }
                    }
                }
            )*};
        }
        in_runs_of!(8 4 2 1);
    }
}

impl<V: Vector> Engine for FewQueries<V> {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        cost::workers(self.bundles) * self.scratch.bytes
    }

    unsafe fn run(&self, run: Run<'_>) {
        threads::parallel_for(self.bundles, |bundle, worker| {
            for first in (bundle * self.bundle..(bundle + 1) * self.bundle).map(|task| task * self.heads) {
                let (example, head) = (run.example(first / run.problem.heads), first % run.problem.heads);
                // SAFETY: each task has heads of its own, and each worker its scratch.
                unsafe { self.attend(&run, &example, head, self.scratch.of(worker, run.workspace())) };
            }
        });
    }
}

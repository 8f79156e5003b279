//! The forward pass in tiles. A task takes a block of one head's queries past all the keys, a block at a time, and
//! keeps each query's greatest score and sum of exponentials so far.

use std::marker::PhantomData;
use std::ops::Range;

use super::Engine;
use super::panel::{SCORE_COST, drop_out, fetch_over, make_scores, shift_for, turn_out, turn_scaled, update};
use super::run::{Example, Run, common, pieces};
use super::store::Store;
use super::tile::{HEIGHT, breadth};
use crate::backend::Address;
use crate::cpu::blocks::{Cut, Part, Scratch, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::math::{ln, softmax_exp};
use crate::cpu::simd::{Real, Stored, Vector, vectorized};
use crate::cpu::threads;
use crate::op::attention::{AttentionProblem, slot};

/// A panel of scores should stay in the first-level cache, beside one of queries.
const SCORE_BYTES: usize = 12 << 10;

/// A task's queries and sums. The more there are, the fewer times each key is staged.
const QUERY_BYTES: usize = 192 << 10;

/// Tasks are cut smaller than that, down to `LEAST_QUERIES`, until each thread has this many.
const TASKS_EACH: usize = 3;
const LEAST_QUERIES: usize = 48;

pub(super) struct Forward<V> {
    store: Store,
    queries: Cut,
    key_block: usize,
    tasks: usize,
    seconds: f64,
    scratch: Scratch,
    /// For each panel of queries: their turned rows, their sums, and a row each of the greatest scores and the totals.
    states: Part,
    scores: Part,
    vector: PhantomData<V>,
}

/// The rows of one panel's state.
struct State<T> {
    turned: *mut T,
    sums: *mut T,
    greatest: *mut T,
    totals: *mut T,
}

impl<V: Vector> Forward<V> {
    pub fn new(problem: &AttentionProblem) -> Self {
        let (breadth, bytes, widths) = (breadth::<V>(), size_of::<V::Real>(), problem.width + problem.value_width);
        let (heads, length) = (problem.batch * problem.heads, problem.queries.longest);
        let even_share = length.div_ceil((TASKS_EACH * threads::count()).div_ceil(heads)).next_multiple_of(breadth);
        let queries = Cut::at_most(length, even_share.max(LEAST_QUERIES).min(QUERY_BYTES / bytes / widths), breadth);
        let most_keys = (SCORE_BYTES / bytes / breadth).min(QUERY_BYTES / 2 / bytes / widths).max(96);
        let key_block = Cut::at_most(problem.keys.longest, most_keys, HEIGHT).size;
        let mut scratch = Scratch::default();
        let store = Store::new::<V>(problem, key_block, queries.count() * problem.sharing() > 1, &mut scratch);
        let states = scratch.reserve(queries.size.next_multiple_of(breadth) * (widths + 2) * bytes);
        let scores = scratch.reserve(key_block * breadth * bytes);

        let tasks = heads * queries.count();
        // A lone vector of queries leaves the register tiles waiting for their own sums.
        let vectors = (length.div_ceil(V::LANES) as f64).max(1.5) / length as f64;
        let staging = (queries.count() * widths) as f64 / (length * V::LANES) as f64 * cost::MEMORY;
        let cost =
            problem.scores() * (vectors * (widths + SCORE_COST) as f64 + staging) + 8.0 * cost::CALL * tasks as f64;
        let seconds = cost::seconds(Registers::of::<V>(), cost::elapsed(tasks, cost));
        Self { store, queries, key_block, tasks, seconds, scratch, states, scores, vector: PhantomData }
    }

    /// # Safety
    /// No other thread has this block of this head, or `scratch`, whose store this run has cleared.
    unsafe fn attend(&self, run: &Run<'_>, (example, head): (&Example, usize), block: Range<usize>, scratch: Address) {
        let (problem, place, breadth) = (run.problem, (run, example, head), breadth::<V>());
        let (width, value_width, own) =
            (problem.width, problem.value_width, common(&block, &(0..example.queries.count)));
        let [states, scores] = [&self.states, &self.scores].map(|part| part.reals::<V::Real>(scratch));
        let each_panel = pieces(own.clone(), breadth).map(|queries| {
            let first = states.wrapping_add((queries.start - own.start) * (width + value_width + 2));
            let [turned, sums, greatest, totals] =
                [0, width, width + value_width + 1, width + value_width].map(|row| first.wrapping_add(row * breadth));
            (queries, State { turned, sums, greatest, totals })
        });
        let draws = run.draws(example, head);
        // SAFETY: queries and keys are cut to the example's, and the scratch has a state for each panel of a block.
        unsafe {
            run.clear_padding::<V>((slot::OUT, example, head), &block);
            for (queries, state) in each_panel.clone() {
                let rows = run.rows(slot::Q, example, head, queries.start);
                turn_scaled::<V>(&rows, [queries.len(), width], run.scale(), state.turned);
                // The totals follow the sums.
                std::slice::from_raw_parts_mut(state.sums, (value_width + 1) * breadth).fill(V::Real::ZERO);
                std::slice::from_raw_parts_mut(state.greatest, breadth).fill(Stored::from_f64(f64::NEG_INFINITY));
            }
            let all_seen = example.keys_seen(&own);
            for staged in pieces(all_seen.clone(), self.key_block) {
                let (rows, ahead) = self.store.get::<V>(place, (&staged, all_seen.end), scratch);
                let fetcher = &mut fetch_over::<V>(&ahead, own.len(), &rows[0]);
                for (queries, state) in each_panel.clone() {
                    let seen = common(&staged, &example.keys_seen(&queries));
                    if seen.is_empty() {
                        continue;
                    }
                    let [keys, values] = rows.map(|rows| rows.part(seen.start - staged.start, seen.len()));
                    make_scores::<V>(place, &queries, (seen.start, keys), [state.turned, scores], fetcher);
                    state.absorb::<V>(scores, [queries.len(), seen.len(), value_width]);
                    if let Some(draws) = draws {
                        drop_out::<V>(draws, [&queries, &seen], scores);
                    }
                    values.multiply::<V, true>([scores, state.sums], queries.len(), true, fetcher);
                }
            }
            for (queries, state) in each_panel {
                state.finish::<V>(queries.len(), value_width);
                let rows = run.rows(slot::OUT, example, head, queries.start);
                turn_out::<V>(state.sums, [queries.len(), value_width], &rows, 1.0);
                for (lane, query) in queries.enumerate() {
                    let Some(statistic) = run.statistic(example, head, query) else { break };
                    *statistic = *state.greatest.add(lane);
                }
            }
        }
    }
}

impl<T: Real> State<T> {
    /// Turns scores into exponentials, and brings the sums so far to the same scale.
    ///
    /// # Safety
    /// The state and the scores are initialised for those sizes, in whole vectors.
    unsafe fn absorb<V: Vector<Real = T>>(&self, scores: *mut T, [queries, keys, value_width]: [usize; 3]) {
        // SAFETY: every vector is in one of those rows.
        vectorized!(V, unsafe {
            for lane in (0..queries).step_by(V::LANES) {
                let (scores, old) = (scores.add(lane), V::load(self.greatest.add(lane)));
                // Four at a time, since each maximum waits for the one before it.
                let mut greatest = [old; 4];
                for first in (0..keys).step_by(4) {
                    let first = first.min(keys.saturating_sub(4));
                    for (next, greatest) in greatest.iter_mut().enumerate() {
                        *greatest = V::load(scores.add((first + next.min(keys - 1)) * breadth::<V>())).max(*greatest);
                    }
                }
                let greatest = greatest[0].max(greatest[1]).max(greatest[2].max(greatest[3]));
                let (shift, mut total) = (shift_for(greatest), V::zero());
                update::<V>(
                    scores,
                    keys,
                    #[inline(always)]
                    |score| {
                        let exponential = softmax_exp(score - shift);
                        total = total + exponential;
                        exponential
                    },
                );
                let fading = softmax_exp(old - shift);
                update::<V>(
                    self.sums.add(lane),
                    value_width,
                    #[inline(always)]
                    |sum| sum * fading,
                );
                V::load(self.totals.add(lane)).mul_add(fading, total).store(self.totals.add(lane));
                greatest.store(self.greatest.add(lane));
            }
        });
    }

    /// Divides the sums by the totals, and leaves the statistics in place of the greatest scores.
    ///
    /// # Safety
    /// As for [`absorb`](Self::absorb).
    unsafe fn finish<V: Vector<Real = T>>(&self, queries: usize, value_width: usize) {
        // SAFETY: every vector is in one of those rows.
        vectorized!(V, unsafe {
            for lane in (0..queries).step_by(V::LANES) {
                let total = V::load(self.totals.add(lane));
                let (is_empty, inverse) = (total.eq(V::zero()), V::of(1.0) / total);
                update::<V>(
                    self.sums.add(lane),
                    value_width,
                    #[inline(always)]
                    |sum| V::select(is_empty, V::zero(), sum * inverse),
                );
                (shift_for(V::load(self.greatest.add(lane))) + ln(total)).store(self.greatest.add(lane));
            }
        });
    }
}

impl<V: Vector> Engine for Forward<V> {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        cost::workers(self.tasks) * self.scratch.bytes
    }

    unsafe fn run(&self, run: Run<'_>) {
        let (problem, blocks) = (run.problem, self.queries.count());
        for worker in 0..cost::workers(self.tasks) {
            // SAFETY: no task has started.
            unsafe { self.store.clear(self.scratch.of(worker, run.workspace())) };
        }
        threads::parallel_for(self.tasks, |task, worker| {
            let [example, head, block] = unravel(task, [problem.batch, problem.heads, blocks]);
            // Under a causal mask the last queries have the most work, and should not come last.
            let (block, scratch) = (self.queries.get(blocks - 1 - block), self.scratch.of(worker, run.workspace()));
            // SAFETY: each task has a block of its own, and each worker its scratch.
            unsafe { self.attend(&run, (&run.example(example), head), block, scratch) };
        });
    }
}

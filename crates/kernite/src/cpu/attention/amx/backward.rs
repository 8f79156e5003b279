//! The backward pass. A task makes all three gradients of one head of keys, and sums `dk` and `dv` transposed.

use std::arch::x86_64::*;
use std::ops::Range;

use super::super::Engine;
use super::super::run::{Example, Run, pieces};
use super::matrix::{Matrix, Reserved, SIDE, WORDS, load, pair};
use super::scores::{Strip, narrow};
use super::tiles::multiply;
use super::{KEYS, next_block, padded, seconds, span};
use crate::backend::Address;
use crate::cpu::blocks::{Cut, Scratch, unravel};
use crate::cpu::simd::amx::Tiles;
use crate::cpu::simd::avx512::Singles;
use crate::cpu::transfer::Strided;
use crate::cpu::{cost, threads};
use crate::op::attention::{AttentionProblem, slot};

/// A block's `q`, the output's gradient, both transposed, and the sums of `dq`.
const QUERY_BYTES: usize = 512 << 10;

/// The queries whose weights are added to `dk` and `dv` at a time.
const GROUP: usize = 4 * SIDE;

pub(super) struct Backward {
    query_block: usize,
    tasks: usize,
    seconds: f64,
    scratch: Scratch,
    /// The fields of `Buffers`, in order.
    matrices: [Reserved; 18],
}

/// A worker's scratch. Each pair is of the first and the second product: `q` and `dout`, `k` and `v`, `dk` and `dv`.
struct Buffers {
    /// For a block of queries. `summaries` has a row of shifts, and one of the products of the output and its gradient.
    queries: [Matrix; 2],
    turned_queries: [Matrix; 2],
    dq: Matrix,
    summaries: Matrix,
    /// For a block of keys.
    turned_keys: [Matrix; 2],
    k: Matrix,
    /// For a strip by a block of keys. `slopes` are the gradients of the scores.
    products: [Matrix; 2],
    bias: Matrix,
    slopes: Matrix,
    /// For a group by a block of keys: the slopes and the probabilities, by which `dk` and `dv` sum the queries' rows.
    weights: [Matrix; 2],
    /// For each block of keys, a row for each column.
    sums: [Matrix; 2],
    /// What is on its way to be transposed.
    passing: Matrix,
}

fn widths(problem: &AttentionProblem) -> [usize; 2] {
    [problem.width, problem.value_width]
}

impl Backward {
    pub fn new(problem: &AttentionProblem) -> Self {
        let ([width, value_width], length) = (widths(problem).map(padded), problem.queries.longest);
        let query_block = padded(Cut::at_most(length, QUERY_BYTES / (8 * width + 4 * value_width), GROUP).size);
        let (mut scratch, key_blocks) = (Scratch::default(), problem.keys.longest.div_ceil(KEYS));
        let matrices = [
            [query_block, width / 2],
            [query_block, value_width / 2],
            [width, query_block / 2],
            [value_width, query_block / 2],
            [query_block, width],
            [2, query_block],
            [width / 2, KEYS],
            [value_width / 2, KEYS],
            [KEYS / 2, width],
            [SIDE, KEYS],
            [SIDE, KEYS],
            [SIDE, KEYS],
            [SIDE, KEYS / 2],
            [GROUP / 2, KEYS],
            [GROUP / 2, KEYS],
            [key_blocks * width, KEYS],
            [key_blocks * value_width, KEYS],
            [KEYS, width.max(value_width)],
        ]
        .map(|sizes| Reserved::new(&mut scratch, sizes));
        let rows = 2.0 * length as f64 + (1 + length.div_ceil(query_block)) as f64 * problem.keys.longest as f64;
        let packed = (problem.batch * problem.heads) as f64 * rows * (width + value_width) as f64;
        let tasks = problem.batch * problem.key_heads;
        let seconds = seconds(problem, tasks, 3 * width + 2 * value_width, packed);
        Self { query_block, tasks, seconds, scratch, matrices }
    }

    fn buffers(&self, scratch: Address) -> Buffers {
        let mut matrices = self.matrices.iter();
        let mut next = || matrices.next().expect("each field has a matrix").within(scratch);
        Buffers {
            queries: [next(), next()],
            turned_queries: [next(), next()],
            dq: next(),
            summaries: next(),
            turned_keys: [next(), next()],
            k: next(),
            products: [next(), next()],
            bias: next(),
            slopes: next(),
            weights: [next(), next()],
            sums: [next(), next()],
            passing: next(),
        }
    }

    /// # Safety
    /// Tiles are present, and no other thread has this head of keys, or `scratch`.
    unsafe fn task(&self, run: &Run<'_>, example: &Example, key_head: usize, scratch: Address) {
        let (problem, buffers, all_keys) = (run.problem, self.buffers(scratch), 0..example.keys.count);
        // SAFETY: the buffers have sums for every key, and a block of the example's queries.
        unsafe {
            let tiles = Tiles::claim();
            buffers.bias.clear(1);
            for (sums, width) in buffers.sums.iter().zip(widths(problem)) {
                sums.clear(all_keys.end.div_ceil(KEYS) * padded(width));
            }
            for head in key_head * problem.sharing()..(key_head + 1) * problem.sharing() {
                for own in pieces(0..example.queries.count, self.query_block) {
                    buffers.visit((run, example, head), &own, &tiles);
                }
                run.clear_padding::<Singles>((slot::DQ, example, head), &(0..problem.queries.longest));
            }
            for (side, (slot, alpha)) in [(slot::DK, run.scale()), (slot::DV, 1.0)].into_iter().enumerate() {
                let width = widths(problem)[side];
                for keys in pieces(all_keys.clone(), KEYS) {
                    let sums = buffers.sums[side].from(keys.start / KEYS * padded(width), 0);
                    buffers.passing.transpose(sums, [padded(width), padded(keys.len())]);
                    buffers.passing.store(&run.rows(slot, example, key_head, keys.start), [keys.len(), width], alpha);
                }
                run.clear_padding::<Singles>((slot, example, key_head), &(0..problem.keys.longest));
            }
        }
    }
}

/// Its unsafe methods need tiles to be present, and their queries to be the example's, and at most a block.
impl Buffers {
    /// Takes a block of a head's queries past the keys.
    unsafe fn visit(
        &self,
        place @ (run, example, head): (&Run<'_>, &Example, usize),
        own: &Range<usize>,
        tiles: &Tiles,
    ) {
        let (sizes, [key_head, _]) = (widths(run.problem), run.problem.heads_read_by(head));
        let (seen, widths) = (example.keys_seen(own), sizes.map(padded));
        // SAFETY: see above. Keys are cut to the example's, in the blocks of the sums.
        unsafe {
            self.prepare(place, own);
            for keys in pieces(seen.start / KEYS * KEYS..seen.end, KEYS) {
                let from = [slot::K, slot::V].map(|slot| run.rows(slot, example, key_head, keys.start));
                for side in 0..2 {
                    self.passing.pair_columns(&from[side], [keys.len(), sizes[side]]);
                    self.turned_keys[side].transpose(self.passing, [padded(keys.len()), widths[side] / 2]);
                }
                self.k.pair_rows(&from[0], [keys.len(), sizes[0]]);
                let ahead = next_block(place, &keys, seen.end);
                let fetcher = &mut ahead.over(own.len() / SIDE * KEYS / SIDE, 32);
                for group in pieces(own.clone(), GROUP) {
                    let Some(span) = span(example, &group, &keys) else { continue };
                    for queries in pieces(group.clone(), SIDE) {
                        let first = queries.start - own.start;
                        for (side, width) in widths.into_iter().enumerate() {
                            let factors =
                                [self.queries[side].from(first, 0), self.turned_keys[side].from(0, span.start)];
                            let products = self.products[side].from(0, span.start);
                            multiply(tiles, (products, false), factors, [SIDE, span.len(), width], fetcher);
                        }
                        let strip = Strip::new(place, [&queries, &keys], [self.products[0], self.bias]);
                        self.differentiate(&strip, [first, queries.start - group.start], &span);
                        let factors = [self.slopes.from(0, span.start / 2), self.k.from(span.start / 2, 0)];
                        multiply(
                            tiles,
                            (self.dq.from(first, 0), true),
                            factors,
                            [SIDE, widths[0], span.len()],
                            fetcher,
                        );
                    }
                    for (side, width) in widths.into_iter().enumerate() {
                        let sums = self.sums[side].from(keys.start / KEYS * width, span.start);
                        let turned = self.turned_queries[side].from(0, (group.start - own.start) / 2);
                        let factors = [turned, self.weights[side].from(0, span.start)];
                        multiply(tiles, (sums, true), factors, [width, span.len(), padded(group.len())], fetcher);
                    }
                }
            }
            self.dq.store(&run.rows(slot::DQ, example, head, own.start), [own.len(), sizes[0]], run.scale());
        }
    }

    /// Fills the buffers that belong to a block of queries.
    #[target_feature(enable = "avx512bw,avx512bf16")]
    unsafe fn prepare(&self, (run, example, head): (&Run<'_>, &Example, usize), own: &Range<usize>) {
        let rows = |slot: usize, first: usize| -> Strided { run.rows(slot, example, head, own.start + first) };
        let ([out, dout], sizes) =
            ([slot::OUT, slot::DOUT].map(|slot| rows(slot, 0)), [own.len(), run.problem.value_width]);
        // SAFETY: see above.
        unsafe {
            for (side, (slot, width)) in [slot::Q, slot::DOUT].into_iter().zip(widths(run.problem)).enumerate() {
                for part in pieces(0..own.len(), GROUP) {
                    self.queries[side].from(part.start, 0).pair_columns(&rows(slot, part.start), [part.len(), width]);
                    self.passing.pair_rows(&rows(slot, part.start), [part.len(), width]);
                    let turned = self.turned_queries[side].from(0, part.start / 2);
                    turned.transpose(self.passing, [padded(part.len()) / 2, padded(width)]);
                }
            }
            self.dq.clear(padded(own.len()));
            self.summaries.clear(2);
            for (row, query) in own.clone().enumerate() {
                let mut delta = _mm512_setzero_ps();
                for column in (0..sizes[1]).step_by(SIDE) {
                    let both = [load(&out, sizes, [row, column]), load(&dout, sizes, [row, column])];
                    let [out, dout] = std::mem::transmute::<[__m512i; 2], [__m512bh; 2]>(both);
                    delta = _mm512_dpbf16_ps(delta, out, dout);
                }
                let shift: f32 = *run.statistic(example, head, query).expect("the backward pass has statistics");
                // An infinite shift makes every probability 0.
                *self.summaries.at(0, row) = if shift == f32::NEG_INFINITY { -shift } else { shift };
                *self.summaries.at(1, row) = _mm512_reduce_add_ps(delta);
            }
        }
    }

    /// Turns the products of a strip, which starts at these rows of its block and of its group, into its weights.
    #[target_feature(enable = "avx512bw,avx512dq,avx512bf16")]
    unsafe fn differentiate(&self, strip: &Strip<'_>, [in_block, in_group]: [usize; 2], keys: &Range<usize>) {
        let Self { summaries, products: [_, gradients], slopes, weights, .. } = *self;
        // SAFETY: see above. Both products have been made for those keys, which are whole tiles.
        unsafe {
            for even in (0..SIDE).step_by(2) {
                let both = [strip.row(even), strip.row(even + 1)];
                for key in (keys.start / SIDE..keys.end / SIDE).map(|tile| tile * SIDE) {
                    let mut narrowed = [[_mm512_setzero_si512(); 2]; 2];
                    for (odd, scores) in both.iter().enumerate() {
                        let (row, shift) = (even + odd, *summaries.at(0, in_block + even + odd));
                        let delta = _mm512_set1_ps(*summaries.at(1, in_block + row));
                        let probabilities = [scores.weights(key, shift), scores.weights(key + WORDS, shift)];
                        let slope = |half: usize| {
                            let gradient = _mm512_loadu_ps(gradients.at(row, key + half * WORDS));
                            _mm512_mul_ps(probabilities[half], _mm512_sub_ps(gradient, delta))
                        };
                        (narrowed[0][odd], narrowed[1][odd]) = (narrow([slope(0), slope(1)]), narrow(probabilities));
                        _mm512_storeu_si512(slopes.at(row, key / 2).cast(), narrowed[0][odd]);
                    }
                    for (weights, [upper, lower]) in weights.iter().zip(narrowed) {
                        weights
                            .at((in_group + even) / 2, key)
                            .cast::<[__m512i; 2]>()
                            .write_unaligned(pair(upper, lower));
                    }
                }
            }
        }
    }
}

impl Engine for Backward {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        cost::workers(self.tasks).saturating_mul(self.scratch.bytes)
    }

    unsafe fn run(&self, run: Run<'_>) {
        threads::parallel_for(self.tasks, |task, worker| {
            let [example, key_head] = unravel(task, [run.problem.batch, run.problem.key_heads]);
            // SAFETY: it is offered only with tiles. Each task has a head of its own, and each worker its scratch.
            unsafe { self.task(&run, &run.example(example), key_head, self.scratch.of(worker, run.workspace())) };
        });
    }
}

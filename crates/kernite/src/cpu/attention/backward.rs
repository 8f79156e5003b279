//! The backward pass in tiles. Every sum has one task, which adds to it in a fixed order.
//!
//! By heads, a task has all that reads one head of keys, and makes each score once. By blocks there are many more
//! tasks, but those of the queries and those of the keys each make the scores for themselves.

use std::ops::Range;

use super::Engine;
use super::panel::{MAX_PANEL, Panels, Rows, SCORE_COST, breadth, drop_out, turn_in, turn_out, turn_scaled};
use super::run::{Example, Run, common, pieces};
use crate::backend::Address;
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Cut, Part, Scratch, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::gemm::Product;
use crate::cpu::math::softmax_exp;
use crate::cpu::simd::{Real, Stored, Vector, vectorized};
use crate::cpu::threads;
use crate::cpu::transfer::{Blend, Vectors, narrow_rows};
use crate::op::attention::{AttentionProblem, Bias, slot};

const KEY_BLOCK: usize = 96;

/// A block of `q` and of the output's gradient. Both are held twice over, and all should stay in a core's own cache.
const QUERY_BYTES: usize = 96 << 10;

/// The keys of a task by blocks, which turns all the queries again.
const KEY_SLAB: usize = 3 * KEY_BLOCK;

/// The gradients that a task makes.
#[derive(Clone, Copy, Default)]
struct Wants {
    dq: bool,
    dk: bool,
    dv: bool,
    dbias: bool,
}

/// Tasks of one kind. Each has a part of the examples, the heads, the queries and the keys.
struct Stage {
    wants: Wants,
    cuts: [Cut; 4],
}

impl Stage {
    fn tasks(&self) -> usize {
        self.cuts.iter().map(|cut| cut.count()).product()
    }
}

pub(super) struct Backward<V> {
    panels: Panels<V>,
    stages: Vec<Stage>,
    query_block: usize,
    key_block: usize,
    /// Of each query of a block, among the panels of scores.
    query_offsets: Vec<usize>,
    seconds: f64,
    scratch: Scratch,
    parts: [Part; 13],
}

/// A worker's scratch.
struct Buffers<T> {
    /// Panels of a block of queries: scaled `q`, the output's gradient, and the sums of `dq`.
    turned_q: *mut T,
    turned_dout: *mut T,
    dq: *mut T,
    /// For each query, what turns its scores into probabilities, and the product of its output and that one's gradient.
    shifts: *mut T,
    deltas: *mut T,
    /// Staged rows.
    q: *mut T,
    dout: *mut T,
    k: *mut T,
    v: *mut T,
    /// Panels of a block of queries by a block of keys.
    probabilities: *mut T,
    slopes: *mut T,
    /// For each of a task's keys, the sums of `dk` and then of `dv`.
    dkv: *mut T,
    /// Panels of a block of queries by all keys, and then one row.
    dbias: *mut T,
}

fn parts(len: usize, size: usize) -> Cut {
    Cut { len, size: size.min(len) }
}

impl<V: Vector> Backward<V> {
    pub fn by_heads(problem: &AttentionProblem) -> Result<Self, String> {
        if problem.key_heads != problem.value_heads {
            return Err("needs as many heads of values as of keys".into());
        }
        let wants = Wants { dq: true, dk: true, dv: true, dbias: false };
        Ok(Self::new(problem, &[(wants, [1, problem.sharing(), usize::MAX, usize::MAX])]))
    }

    pub fn by_blocks(problem: &AttentionProblem) -> Self {
        let (none, is_joint) = (Wants::default(), problem.key_heads == problem.value_heads);
        let of_keys = |heads: usize| [1, problem.heads / heads, usize::MAX, KEY_SLAB];
        let stages = [
            (Wants { dq: true, ..none }, [1, 1, Self::query_block(problem), usize::MAX]),
            (Wants { dk: true, dv: is_joint, ..none }, of_keys(problem.key_heads)),
            (Wants { dv: true, ..none }, of_keys(problem.value_heads)),
        ];
        Self::new(problem, &stages[..if is_joint { 2 } else { 3 }])
    }

    fn query_block(problem: &AttentionProblem) -> usize {
        let most = (QUERY_BYTES / size_of::<V::Real>() / (problem.width + problem.value_width)).min(192);
        Cut::at_most(problem.queries.longest, most, breadth::<V>()).size
    }

    fn new(problem: &AttentionProblem, stages: &[(Wants, [usize; 4])]) -> Self {
        let (breadth, query_block, keys) = (breadth::<V>(), Self::query_block(problem), problem.keys.longest);
        let key_block = Cut::at_most(keys, KEY_BLOCK, 6).size;
        let dbias = problem.gradients.and_then(|gradients| gradients.dbias).map(|Bias { strides, .. }| {
            let sizes = [(strides.batch, 1), (strides.head, 1), (strides.row, query_block), (0, 0)];
            let sizes = sizes.map(|(stride, size)| if stride == 0 { usize::MAX } else { size });
            (Wants { dbias: true, ..Wants::default() }, sizes)
        });
        let lens = [problem.batch, problem.heads, problem.queries.longest, keys];
        let stage = |&(wants, sizes): &(Wants, [usize; 4])| Stage {
            wants,
            cuts: std::array::from_fn(|axis| parts(lens[axis], sizes[axis])),
        };
        let stages = Vec::from_iter(stages.iter().chain(&dbias).map(stage));

        let (panels, padded) = (Panels::<V>::new(problem, key_block), query_block.next_multiple_of(breadth));
        let (width, value_width, pitches) =
            (problem.width, problem.value_width, [panels.keys.pitch, panels.values.pitch]);
        let summed_keys = stages.iter().filter(|stage| stage.wants.dk).map(|stage| stage.cuts[3].size).max();
        let mut scratch = Scratch::default();
        let parts = [
            padded * width,
            padded * value_width,
            // The output passes through here.
            padded * width.max(value_width),
            padded,
            padded,
            query_block * pitches[0],
            query_block * pitches[1],
            key_block * pitches[0],
            key_block * pitches[1],
            padded * key_block,
            padded * key_block,
            summed_keys.unwrap_or(0) * (pitches[0] + pitches[1]),
            dbias.map_or(0, |_| (padded + 1) * keys),
        ]
        .map(|len| scratch.reserve(len * size_of::<V::Real>()));

        let cost = |stage: &Stage| {
            let Wants { dq, dk, dv, dbias } = stage.wants;
            let count = |products: [bool; 2]| products.into_iter().filter(|&is_made| is_made).count();
            let products = width * (1 + count([dq, dk])) + value_width * count([dv, dq || dk || dbias]);
            cost::elapsed(stage.tasks(), problem.scores() * (products + SCORE_COST) as f64 / V::LANES as f64)
        };
        let seconds = cost::seconds(Registers::of::<V>(), stages.iter().map(cost).sum());
        let query_offsets =
            (0..query_block).map(|query| query / breadth * breadth * key_block + query % breadth).collect();
        Self { panels, stages, query_block, key_block, query_offsets, seconds, scratch, parts }
    }

    /// # Safety
    /// No other thread makes the wanted gradients of these ranges, or has `scratch`.
    unsafe fn task(&self, run: &Run<'_>, wants: Wants, ranges: [Range<usize>; 4], scratch: Address) {
        let [turned_q, turned_dout, dq, shifts, deltas, q, dout, k, v, probabilities, slopes, dkv, dbias] =
            self.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        let buffers =
            Buffers { turned_q, turned_dout, dq, shifts, deltas, q, dout, k, v, probabilities, slopes, dkv, dbias };
        let ([examples, heads, queries, keys], problem) = (ranges, run.problem);
        let (key_pitch, value_pitch) = (self.panels.keys.pitch, self.panels.values.pitch);
        // SAFETY: the scratch has sums for each key of a task that wants them, and the ranges are the problem's.
        unsafe {
            if wants.dk || wants.dv {
                std::slice::from_raw_parts_mut(dkv, keys.len() * (key_pitch + value_pitch)).fill(V::Real::ZERO);
            }
            if wants.dbias {
                let len = self.query_block.next_multiple_of(breadth::<V>()) * keys.len();
                std::slice::from_raw_parts_mut(dbias, len).fill(V::Real::ZERO);
            }
            for example in examples.clone().map(|number| run.example(number)) {
                for head in heads.clone() {
                    for block in pieces(queries.clone(), self.query_block) {
                        self.visit((run, &example, head), wants, [&block, &keys], &buffers);
                    }
                }
            }
            let (example, [key_head, value_head]) = (&run.example(examples.start), problem.heads_read_by(heads.start));
            let results = [
                (wants.dk, slot::DK, key_head, Vectors::new::<V>(dkv, key_pitch), run.scale()),
                (
                    wants.dv,
                    slot::DV,
                    value_head,
                    Vectors::new::<V>(dkv.wrapping_add(keys.len() * key_pitch), value_pitch),
                    1.0,
                ),
            ];
            for (_, slot, head, sums, alpha) in results.into_iter().filter(|result| result.0) {
                let sizes = [common(&keys, &(0..example.keys.count)).len(), problem.width_of(slot)];
                narrow_rows::<V>(
                    &sums,
                    &run.rows(slot, example, head, keys.start),
                    sizes,
                    Blend { alpha, beta: 0.0 },
                    false,
                );
                run.clear_padding::<V>((slot, example, head), &keys);
            }
            if let Some(gradient) = problem.gradients.and_then(|gradients| gradients.dbias).filter(|_| wants.dbias) {
                self.store_bias_gradient(run, gradient, [examples.start, heads.start], queries, dbias);
            }
        }
    }

    /// Takes one block of a head's queries past the task's keys.
    ///
    /// # Safety
    /// As for [`task`](Self::task), which has zeroed the sums.
    unsafe fn visit(
        &self,
        place @ (run, example, head): (&Run<'_>, &Example, usize),
        wants: Wants,
        [block, task_keys]: [&Range<usize>; 2],
        buffers: &Buffers<V::Real>,
    ) {
        let (problem, panels, breadth) = (run.problem, &self.panels, breadth::<V>());
        let own = common(block, &(0..example.queries.count));
        let keys = common(task_keys, &example.keys_seen(&own));
        if keys.is_empty() && !wants.dq {
            return;
        }
        let (width, [key_head, value_head]) = (problem.width, problem.heads_read_by(head));
        // SAFETY: queries and keys are cut to the example's, and the buffers hold a block of each.
        unsafe {
            self.prepare(place, wants, &own, buffers);
            for staged in pieces(keys, self.key_block) {
                run.stage::<V>((slot::K, example, key_head), staged.clone(), (buffers.k, panels.keys.pitch));
                run.stage::<V>((slot::V, example, value_head), staged.clone(), (buffers.v, panels.values.pitch));
                // The panels that keep any of these keys are neighbours.
                let mut active: Option<Range<usize>> = None;
                for queries in pieces(own.clone(), breadth) {
                    if !common(&staged, &example.keys_seen(&queries)).is_empty() {
                        let first = queries.start - own.start;
                        self.panel(place, wants, first, [&queries, &staged], buffers);
                        active = Some(active.map_or(first, |active| active.start)..first + queries.len());
                    }
                }
                let (Some(active), first) = (active, staged.start - task_keys.start) else { continue };
                if wants.dk {
                    let sums = buffers.dkv.add(first * panels.keys.pitch);
                    self.spread(&panels.keys, [buffers.slopes, buffers.q, sums], active.clone(), staged.len());
                }
                if wants.dv {
                    let sums = buffers.dkv.add(task_keys.len() * panels.keys.pitch + first * panels.values.pitch);
                    self.spread(&panels.values, [buffers.probabilities, buffers.dout, sums], active, staged.len());
                }
            }
            if wants.dq {
                for queries in pieces(own.clone(), breadth) {
                    let (sums, to) = (
                        buffers.dq.add((queries.start - own.start) * width),
                        run.rows(slot::DQ, example, head, queries.start),
                    );
                    turn_out::<V>(sums, [queries.len(), width], &to, run.scale());
                }
                run.clear_padding::<V>((slot::DQ, example, head), block);
            }
        }
    }

    /// Fills the buffers that belong to a block of queries.
    ///
    /// # Safety
    /// The queries are the example's, and at most a block.
    unsafe fn prepare(
        &self,
        (run, example, head): (&Run<'_>, &Example, usize),
        wants: Wants,
        own: &Range<usize>,
        buffers: &Buffers<V::Real>,
    ) {
        let (width, value_width, breadth) = (run.problem.width, run.problem.value_width, breadth::<V>());
        // SAFETY: the buffers hold a block, in whole panels.
        vectorized!(V, unsafe {
            for queries in pieces(own.clone(), breadth) {
                let (first, count) = (queries.start - own.start, queries.len());
                let [q, out, dout] =
                    [slot::Q, slot::OUT, slot::DOUT].map(|slot| run.rows(slot, example, head, queries.start));
                let (turned_out, turned_dout) = (buffers.dq, buffers.turned_dout.add(first * value_width));
                turn_scaled::<V>(&q, [count, width], run.scale(), buffers.turned_q.add(first * width));
                turn_in::<V>(&dout, [count, value_width], turned_dout);
                turn_in::<V>(&out, [count, value_width], turned_out);
                // An infinite shift makes every probability 0.
                let mut shifts = [V::Real::from_f64(f64::NEG_INFINITY); MAX_PANEL];
                for (shift, query) in shifts.iter_mut().zip(queries) {
                    *shift = *run.statistic(example, head, query).expect("the backward pass has statistics");
                }
                for lane in (0..count).step_by(V::LANES) {
                    let (shift, mut delta) = (V::load(shifts.as_ptr().add(lane)), V::zero());
                    for at in (0..value_width).map(|column| column * breadth + lane) {
                        delta = V::load(turned_out.add(at)).mul_add(V::load(turned_dout.add(at)), delta);
                    }
                    V::select(shift.eq(V::of(f64::NEG_INFINITY)), -shift, shift)
                        .store(buffers.shifts.add(first + lane));
                    delta.store(buffers.deltas.add(first + lane));
                }
            }
            std::slice::from_raw_parts_mut(buffers.dq, own.len().next_multiple_of(breadth) * width).fill(V::Real::ZERO);
            if wants.dk {
                run.stage::<V>((slot::Q, example, head), own.clone(), (buffers.q, self.panels.keys.pitch));
            }
            if wants.dv {
                run.stage::<V>((slot::DOUT, example, head), own.clone(), (buffers.dout, self.panels.values.pitch));
            }
        });
    }

    /// Makes one panel's probabilities, after dropout, and the gradients of its scores, and adds to `dq` and `dbias`.
    ///
    /// # Safety
    /// The queries are those from `first` in the prepared block, and keep some of the `staged` keys.
    unsafe fn panel(
        &self,
        place @ (run, example, head): (&Run<'_>, &Example, usize),
        wants: Wants,
        first: usize,
        [queries, staged]: [&Range<usize>; 2],
        buffers: &Buffers<V::Real>,
    ) {
        let (problem, panels, breadth) = (run.problem, &self.panels, breadth::<V>());
        let (seen, count) = (common(staged, &example.keys_seen(queries)), queries.len());
        let (skipped, draws) = (seen.start - staged.start, run.draws(example, head));
        let has_slopes = wants.dq || wants.dk || wants.dbias;
        // SAFETY: each buffer has this panel, with a row for each staged key.
        vectorized!(V, unsafe {
            let [probabilities, slopes] = [buffers.probabilities, buffers.slopes].map(|all| {
                let panel = std::slice::from_raw_parts_mut(all.add(first * self.key_block), staged.len() * breadth);
                panel[..skipped * breadth].fill(V::Real::ZERO);
                panel[(skipped + seen.len()) * breadth..].fill(V::Real::ZERO);
                panel[skipped * breadth..].as_mut_ptr()
            });
            let (k, v) = (buffers.k.add(skipped * panels.keys.pitch), buffers.v.add(skipped * panels.values.pitch));
            panels.scores(place, [queries, &seen], [k, buffers.turned_q.add(first * problem.width), probabilities]);
            if has_slopes {
                let turned = buffers.turned_dout.add(first * problem.value_width);
                panels.dot((&panels.values, v, seen.len()), [turned, slopes], count, false);
                if let Some(draws) = draws {
                    drop_out::<V>(draws, [queries, &seen], slopes);
                }
            }
            for lane in (0..count).step_by(V::LANES) {
                let (shift, delta) =
                    (V::load(buffers.shifts.add(first + lane)), V::load(buffers.deltas.add(first + lane)));
                for at in (0..seen.len()).map(|key| key * breadth + lane) {
                    let probability = softmax_exp(V::load(probabilities.add(at)) - shift);
                    probability.store(probabilities.add(at));
                    (probability * (V::load(slopes.add(at)) - delta)).store(slopes.add(at));
                }
            }
            if let Some(draws) = draws.filter(|_| wants.dv) {
                drop_out::<V>(draws, [queries, &seen], probabilities);
            }
            if wants.dq {
                panels.gather((&panels.keys, k, seen.len()), [slopes, buffers.dq.add(first * problem.width)], count);
            }
            for key in (0..seen.len()).filter(|_| wants.dbias) {
                let sums = buffers.dbias.add(first * problem.keys.longest + (seen.start + key) * breadth);
                (0..count).for_each(|lane| *sums.add(lane) += *slopes.add(key * breadth + lane));
            }
        });
    }

    /// Adds to each key's row of `sums` the `staged` rows of some of a block's queries, times their `weights`.
    ///
    /// # Safety
    /// The weights of those queries are made for that many keys, and both kinds of row are laid out as `rows`.
    unsafe fn spread(
        &self,
        rows: &Rows,
        [weights, staged, sums]: [*mut V::Real; 3],
        queries: Range<usize>,
        keys: usize,
    ) {
        let columns = rows.width.next_multiple_of(V::LANES);
        let panel_width = Registers::of::<V>().panel_width(columns);
        let product = Product {
            a: weights,
            a_rows: &self.panels.offsets[..keys],
            b: staged.wrapping_add(queries.start * rows.pitch),
            a_depth: &self.query_offsets[queries],
            lanewise: false,
            b_pitch: rows.pitch,
            panel_width,
            panel_pitch: panel_width,
            c: sums,
            c_rows: &rows.offsets[..keys],
            columns,
            alpha: V::Real::ONE,
            beta: V::Real::ONE,
            ahead: Ahead::NOTHING,
        };
        // SAFETY: a pitch has room for whole vectors, to which staged rows are filled.
        unsafe { product.run::<V>() }
    }

    /// # Safety
    /// `sums` is the buffer of that name, for the task that has these `queries` of this example and head.
    unsafe fn store_bias_gradient(
        &self,
        run: &Run<'_>,
        gradient: Bias,
        [example, head]: [usize; 2],
        queries: Range<usize>,
        sums: *mut V::Real,
    ) {
        let (keys, breadth, strides) = (run.problem.keys.longest, breadth::<V>(), gradient.strides);
        let (held, columns) = (queries.len().min(self.query_block), if strides.column == 0 { 1 } else { keys });
        // SAFETY: the buffer has whole panels, and a row after them.
        let (panels, row) = unsafe {
            let len = self.query_block.next_multiple_of(breadth) * keys;
            std::slice::from_raw_parts_mut(sums, len + columns).split_at_mut(len)
        };
        for summed in pieces(0..held, if strides.row == 0 { held } else { 1 }) {
            row.fill(V::Real::ZERO);
            for query in summed.clone() {
                let each_key = panels[query / breadth * breadth * keys + query % breadth..].iter().step_by(breadth);
                each_key.take(keys).enumerate().for_each(|(key, &sum)| row[key.min(columns - 1)] += sum);
            }
            let to = run.strided(slot::DBIAS, gradient, [example, head, queries.start + summed.start, 0]);
            // SAFETY: this row of the gradient is the task's own.
            unsafe { narrow_rows::<V>(&Vectors::new::<V>(row.as_mut_ptr(), 0), &to, [1, columns], Blend::NONE, false) };
        }
    }
}

impl<V: Vector> Engine for Backward<V> {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        cost::workers(self.stages.iter().map(Stage::tasks).sum()).saturating_mul(self.scratch.bytes)
    }

    unsafe fn run(&self, run: Run<'_>) {
        for stage @ Stage { wants, cuts } in &self.stages {
            threads::parallel_for(stage.tasks(), |task, worker| {
                let index = unravel(task, cuts.map(Cut::count));
                let ranges = std::array::from_fn(|axis| cuts[axis].get(index[axis]));
                // SAFETY: a stage's tasks divide the gradients that it wants, and each worker has its scratch.
                unsafe { self.task(&run, *wants, ranges, self.scratch.of(worker, run.workspace())) };
            });
        }
    }
}

//! One task of the backward pass.

use std::ops::Range;

use super::super::panel::{MAX_PANEL, drop_out, fetch_over, make_scores, turn_in, turn_out, turn_scaled};
use super::super::run::{Example, Run, common, pieces};
use super::super::tile::{Rows, breadth};
use super::{Backward, Wants};
use crate::backend::Address;
use crate::cpu::ahead::{Ahead, Fetcher};
use crate::cpu::cost::Registers;
use crate::cpu::gemm::Product;
use crate::cpu::math::softmax_exp;
use crate::cpu::simd::{Real, Stored, Vector, vectorized};
use crate::cpu::transfer::{Blend, Vectors, narrow_rows};
use crate::op::attention::{Bias, slot};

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
    /// Panels of a block of queries by a block of keys.
    probabilities: *mut T,
    slopes: *mut T,
    /// For each of a task's keys, the sums of `dk` and then of `dv`.
    dkv: *mut T,
    /// Panels of a block of queries by all keys, and then one row.
    dbias: *mut T,
    /// All of it, for the store.
    scratch: Address,
}

impl<V: Vector> Backward<V> {
    /// # Safety
    /// No other thread makes the wanted gradients of these ranges, or has `scratch`, whose store this run has cleared.
    pub(super) unsafe fn task(&self, run: &Run<'_>, wants: Wants, ranges: [Range<usize>; 4], scratch: Address) {
        let [turned_q, turned_dout, dq, shifts, deltas, q, dout, probabilities, slopes, dkv, dbias] =
            self.parts.each_ref().map(|part| part.reals::<V::Real>(scratch));
        let buffers =
            Buffers { turned_q, turned_dout, dq, shifts, deltas, q, dout, probabilities, slopes, dkv, dbias, scratch };
        let ([examples, heads, queries, keys], problem) = (ranges, run.problem);
        let [key_pitch, value_pitch] = self.store.pitches;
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
                (wants.dk, slot::DK, key_head, 0, key_pitch, run.scale()),
                (wants.dv, slot::DV, value_head, keys.len() * key_pitch, value_pitch, 1.0),
            ];
            for (_, slot, head, start, pitch, alpha) in results.into_iter().filter(|result| result.0) {
                let sizes = [common(&keys, &(0..example.keys.count)).len(), problem.width_of(slot)];
                let (sums, to) = (Vectors::new::<V>(dkv.add(start), pitch), run.rows(slot, example, head, keys.start));
                narrow_rows::<V>(&sums, &to, sizes, Blend { alpha, beta: 0.0 }, false);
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
        let (width, pitches, breadth) = (run.problem.width, self.store.pitches, breadth::<V>());
        let own = common(block, &(0..example.queries.count));
        let keys = common(task_keys, &example.keys_seen(&own));
        if keys.is_empty() && !wants.dq {
            return;
        }
        // SAFETY: queries and keys are cut to the example's, and the buffers hold a block of each.
        unsafe {
            self.prepare(place, wants, &own, buffers);
            for staged in pieces(keys.clone(), self.key_block) {
                let (rows, ahead) = self.store.get::<V>(place, (&staged, keys.end), buffers.scratch);
                let fetcher = &mut fetch_over::<V>(&ahead, own.len(), &rows[0]);
                // The panels that keep any of these keys are neighbours.
                let mut active: Option<Range<usize>> = None;
                for queries in pieces(own.clone(), breadth) {
                    if !common(&staged, &example.keys_seen(&queries)).is_empty() {
                        let first = queries.start - own.start;
                        self.panel(place, wants, (first, &queries), (&staged, rows), buffers, fetcher);
                        active = Some(active.map_or(first, |active| active.start)..first + queries.len());
                    }
                }
                let (Some(active), first) = (active, staged.start - task_keys.start) else { continue };
                if wants.dk {
                    let sums = buffers.dkv.add(first * pitches[0]);
                    self.spread(0, &rows[0], [buffers.slopes, buffers.q, sums], active.clone());
                }
                if wants.dv {
                    let sums = buffers.dkv.add(task_keys.len() * pitches[0] + first * pitches[1]);
                    self.spread(1, &rows[1], [buffers.probabilities, buffers.dout, sums], active);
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
                run.stage::<V>((slot::Q, example, head), own.clone(), (buffers.q, self.store.pitches[0]));
            }
            if wants.dv {
                run.stage::<V>((slot::DOUT, example, head), own.clone(), (buffers.dout, self.store.pitches[1]));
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
        (first, queries): (usize, &Range<usize>),
        (staged, rows): (&Range<usize>, [Rows<V::Real>; 2]),
        buffers: &Buffers<V::Real>,
        fetcher: &mut Fetcher<'_>,
    ) {
        let (problem, breadth) = (run.problem, breadth::<V>());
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
            let [k, v] = rows.map(|rows| rows.part(skipped, seen.len()));
            let turned = buffers.turned_q.add(first * problem.width);
            make_scores::<V>(place, queries, (seen.start, k), [turned, probabilities], fetcher);
            if has_slopes {
                let turned = buffers.turned_dout.add(first * problem.value_width);
                v.multiply::<V, false>([turned, slopes], count, false, fetcher);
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
                k.multiply::<V, true>([slopes, buffers.dq.add(first * problem.width)], count, true, fetcher);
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
    /// `rows` are the keys if `side` is 0, and the values if it is 1. The weights of those queries are made for them,
    /// and the staged rows and the sums have their width and pitch.
    unsafe fn spread(
        &self,
        side: usize,
        rows: &Rows<V::Real>,
        [weights, staged, sums]: [*mut V::Real; 3],
        queries: Range<usize>,
    ) {
        let columns = rows.width.next_multiple_of(V::LANES);
        let panel_width = Registers::of::<V>().panel_width(columns);
        let product = Product {
            a: weights,
            a_rows: &self.key_offsets[0][..rows.count],
            b: staged.wrapping_add(queries.start * rows.pitch),
            a_depth: &self.query_offsets[queries],
            lanewise: false,
            b_pitch: rows.pitch,
            panel_width,
            panel_pitch: panel_width,
            c: sums,
            c_rows: &self.key_offsets[1 + side][..rows.count],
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

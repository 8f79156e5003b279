//! The operands of one run: where each example's rows are, and which of its scores count.

use std::ops::Range;

use crate::backend::{Address, Call};
use crate::cpu::simd::{MAX_LANES, Real, Stored, Vector};
use crate::cpu::transfer::{Blend, Strided, Vectors, load_integer, narrow_rows, widen_rows};
use crate::error::{Result, ensure};
use crate::op::attention::dropout::{Draws, kept_scale};
use crate::op::attention::{AttentionProblem, Bias, Diagonal, MAX_LENGTH, Mask, Pages, Sequence, Table, slot};

/// A call whose tables have been checked.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub problem: &'a AttentionProblem,
    call: &'a Call,
}

/// An example's queries or keys. `first` is 0 unless they are ragged.
#[derive(Clone, Copy)]
pub(super) struct Span {
    first: usize,
    pub count: usize,
}

/// Query `i` keeps the keys from `i + low` to `i + high`.
#[derive(Clone, Copy)]
pub(super) struct Example {
    pub number: usize,
    pub queries: Span,
    pub keys: Span,
    pub low: isize,
    pub high: isize,
}

/// What two ranges have in common, which starts no later than it ends.
pub(super) fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let end = a.end.min(b.end);
    a.start.max(b.start).min(end)..end
}

/// `range` in pieces of `size`.
pub(super) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

impl Example {
    /// The keys that some of `queries` keep.
    pub fn keys_seen(&self, queries: &Range<usize>) -> Range<usize> {
        let end = if queries.is_empty() { 0 } else { queries.end.saturating_add_signed(self.high) };
        let start = if self.low > self.high { end } else { queries.start.saturating_add_signed(self.low) };
        common(&(start..end), &(0..self.keys.count))
    }
}

impl<'a> Run<'a> {
    /// Refuses a length, an offset or a page that is impossible.
    ///
    /// # Safety
    /// `call` is valid for `problem`, as [`PlannedKernel::run`](crate::backend::PlannedKernel::run) has it.
    pub unsafe fn checked(problem: &'a AttentionProblem, call: &'a Call) -> Result<Self> {
        let run = Self { problem, call };
        for number in 0..problem.batch {
            let [_, keys] = run.spans(number)?;
            for (name, slot) in [("key", slot::K), ("value", slot::V)] {
                let Some(pages @ Pages { count, .. }) = run.pages(slot) else { continue };
                for entry in 0..keys.count.div_ceil(pages.rows) {
                    let page = run.page(slot, pages, number, entry);
                    ensure!(
                        (0..count as i64).contains(&page),
                        "{name} page {entry} of example {number} is {page}, but there are {count} pages"
                    );
                }
            }
        }
        Ok(run)
    }

    pub fn workspace(&self) -> Address {
        self.call.workspace
    }

    pub fn scale(&self) -> f64 {
        self.call.args[slot::SCALE].alpha
    }

    pub fn example(&self, number: usize) -> Example {
        const FAR: f64 = 2.0 * MAX_LENGTH as f64;
        let [queries, keys] = self.spans(number).expect("the tables were checked");
        let bound = |slot: usize| FAR.min(self.call.args[slot].alpha).max(-FAR) as isize;
        let (diagonal, before, after) = match self.problem.mask {
            Mask::None => (Diagonal::TopLeft, FAR as isize, FAR as isize),
            Mask::Causal(diagonal) => (diagonal, FAR as isize, 0),
            Mask::Window(diagonal) => (diagonal, bound(slot::BEFORE), bound(slot::AFTER)),
        };
        let diagonal = if diagonal == Diagonal::TopLeft { 0 } else { keys.count as isize - queries.count as isize };
        Example { number, queries, keys, low: diagonal - before, high: diagonal + after }
    }

    /// A head's dropout, and the factor on what it keeps.
    pub fn draws(&self, example: &Example, head: usize) -> Option<(Draws, f64)> {
        let ([seed, offset], keep) = (self.problem.dropout?, self.call.args[slot::KEEP].alpha);
        let [seed, offset] = [(slot::SEED, seed), (slot::OFFSET, offset)]
            .map(|(slot, dtype)| self.entry(slot, Table { dtype, stride: 0 }, 0));
        Some((Draws::new(seed, offset, example.number * self.problem.heads + head, keep), kept_scale(keep)))
    }

    /// The rows from `row` of the tensor in `slot`, as far as its page goes. `head` is one of the tensor's own.
    pub fn rows(&self, slot: usize, example: &Example, head: usize, row: usize) -> Strided {
        let (outer, row) = match self.pages(slot) {
            Some(pages) => (self.page(slot, pages, example.number, row / pages.rows) as usize, row % pages.rows),
            None => (example.number, row + if slot::is_of_keys(slot) { example.keys } else { example.queries }.first),
        };
        self.strided(
            slot,
            Bias { dtype: self.problem.dtype, strides: self.problem.strides(slot) },
            [outer, head, row, 0],
        )
    }

    /// The bias or its gradient, or any other tensor, from `[example, head, row, column]`.
    pub fn strided(&self, slot: usize, Bias { dtype, strides }: Bias, index: [usize; 4]) -> Strided {
        let offset =
            index[0] * strides.batch + index[1] * strides.head + index[2] * strides.row + index[3] * strides.column;
        let start = self.call.args[slot].address.plus(offset * dtype.size());
        Strided { dtype, start, pitch: strides.row, step: strides.column }
    }

    /// Where a query's statistic is, if it has one. The query may lie past the example's end.
    pub fn statistic<T: Real>(&self, example: &Example, head: usize, query: usize) -> Option<*mut T> {
        let statistics = self.problem.statistics.filter(|it| !it.is_ragged || query < example.queries.count)?;
        let row = query + if statistics.is_ragged { example.queries.first } else { 0 };
        let tensor = Bias { dtype: T::DTYPE, strides: statistics.strides };
        Some(self.strided(slot::STATISTICS, tensor, [example.number, head, row, 0]).start.pointer())
    }

    /// Copies rows of the input in `slot`, and fills each up to a whole vector.
    ///
    /// # Safety
    /// The rows are the example's, and `to` has room for them, `pitch` apart.
    pub unsafe fn stage<V: Vector>(
        &self,
        (slot, example, head): (usize, &Example, usize),
        rows: Range<usize>,
        (to, pitch): (*mut V::Real, usize),
    ) {
        let mut row = rows.start;
        while row < rows.end {
            let end = self.pages(slot).map_or(rows.end, |pages| rows.end.min((row + 1).next_multiple_of(pages.rows)));
            let (from, sizes) = (self.rows(slot, example, head, row), [end - row, self.problem.width_of(slot)]);
            // SAFETY: these rows lie in one page, which was checked.
            unsafe { widen_rows::<V>(&from, (to.add((row - rows.start) * pitch), pitch), sizes, true) };
            row = end;
        }
    }

    /// Zeroes those of `rows` of an output that lie past the example's end, unless the output is ragged.
    ///
    /// # Safety
    /// The rows are below the longest length, and no other thread has them.
    pub unsafe fn clear_padding<V: Vector>(
        &self,
        (slot, example, head): (usize, &Example, usize),
        rows: &Range<usize>,
    ) {
        let (sequence, span) = match slot::is_of_keys(slot) {
            true => (self.problem.keys, example.keys),
            false => (self.problem.queries, example.queries),
        };
        let rows = common(rows, &(span.count..sequence.longest));
        if sequence.ragged.is_none() && !rows.is_empty() {
            let mut zeros = [V::Real::ZERO; MAX_LANES];
            let from = Vectors { start: zeros.as_mut_ptr(), pitch: 0, stride: 0 };
            let (to, sizes) = (self.rows(slot, example, head, rows.start), [rows.len(), self.problem.width_of(slot)]);
            // SAFETY: a dense tensor has the rows up to the longest, and `from` repeats one vector.
            unsafe { narrow_rows::<V>(&from, &to, sizes, Blend::NONE, false) };
        }
        for query in rows.filter(|_| slot == slot::OUT) {
            if let Some(statistic) = self.statistic::<V::Real>(example, head, query) {
                // SAFETY: the forward pass writes it, and it is that of one of this thread's rows.
                unsafe { *statistic = Stored::from_f64(f64::NEG_INFINITY) };
            }
        }
    }

    pub fn pages(&self, slot: usize) -> Option<Pages> {
        match slot {
            slot::K => self.problem.key_pages,
            slot::V => self.problem.value_pages,
            _ => None,
        }
    }

    fn page(&self, slot: usize, Pages { table, batch_stride, .. }: Pages, number: usize, entry: usize) -> i64 {
        let slot = if slot == slot::K { slot::KEY_PAGES } else { slot::VALUE_PAGES };
        self.entry(slot, Table { stride: 1, ..table }, number * batch_stride + entry * table.stride)
    }

    fn entry(&self, slot: usize, table: Table, index: usize) -> i64 {
        // SAFETY: the call is valid, and this file asks only for the entries that the problem gives the table.
        unsafe { load_integer(self.call.args[slot].address, table.dtype, index * table.stride) }
    }

    fn spans(&self, number: usize) -> Result<[Span; 2]> {
        assert!(number < self.problem.batch);
        Ok([
            self.span("query", self.problem.queries, [slot::QUERY_LENGTHS, slot::QUERY_OFFSETS], number)?,
            self.span("key", self.problem.keys, [slot::KEY_LENGTHS, slot::KEY_OFFSETS], number)?,
        ])
    }

    fn span(&self, side: &str, sequence: Sequence, [lengths, offsets]: [usize; 2], number: usize) -> Result<Span> {
        let (mut first, mut room) = (0, sequence.longest as i64);
        if let Some(ragged) = sequence.ragged {
            let [start, end] = [0, 1].map(|next| self.entry(offsets, ragged.table, number + next));
            let (per_row, rows) = (ragged.per_row as i64, ragged.rows as i64);
            ensure!(
                0 <= start && start <= end && end / per_row <= rows,
                "the {side} offsets of example {number} are {start} and {end}; expected them in order from 0 to {}",
                rows.saturating_mul(per_row)
            );
            (first, room) = (start / per_row, end / per_row - start / per_row);
        }
        let count = sequence.lengths.map_or(room, |given| {
            let entry = |index| self.entry(lengths, given.table, index);
            if given.is_cumulative { entry(number + 1).saturating_sub(entry(number)) } else { entry(number) }
        });
        let most = room.min(sequence.longest as i64);
        ensure!((0..=most).contains(&count), "the {side} length of example {number} is {count}; expected 0 to {most}");
        Ok(Span { first: first as usize, count: count as usize })
    }
}

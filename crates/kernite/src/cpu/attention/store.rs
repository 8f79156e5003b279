//! A worker's copy of keys and values, in the type of the arithmetic and without gaps.
//!
//! Rows that lie a page or more apart are slow to gather. So a worker keeps a whole head if that fits, for its next
//! block of queries, and otherwise one block of keys.

use std::ops::Range;

use super::run::{Example, Run};
use super::tile::Rows;
use crate::backend::Address;
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Part, Scratch};
use crate::cpu::simd::Vector;
use crate::cpu::{cost, threads};
use crate::op::attention::{AttentionProblem, slot};

const SLOTS: [usize; 2] = [slot::K, slot::V];

pub(super) struct Store {
    /// Of a key and of a value: an odd number of cache lines, so that a column spreads over all of the cache's sets.
    pub pitches: [usize; 2],
    capacity: usize,
    contents: Part<Contents>,
    rows: [Part; 2],
}

#[derive(Default)]
struct Contents {
    /// The example, and the heads of the keys and of the values.
    source: (usize, [usize; 2]),
    keys: Range<usize>,
}

impl Store {
    /// For blocks of `key_block`, which a task's neighbours may want again if they are `reused`.
    pub fn new<V: Vector>(problem: &AttentionProblem, key_block: usize, reused: bool, scratch: &mut Scratch) -> Self {
        let (bytes, keys) = (size_of::<V::Real>(), problem.keys.longest);
        let pitches = SLOTS.map(|slot| (problem.width_of(slot).div_ceil(64 / bytes) | 1) * (64 / bytes));
        let most = (cost::SHARED_CACHE_BYTES / 2).min(cost::DEFAULT_LIMIT / threads::count());
        let capacity = if reused && keys * (pitches[0] + pitches[1]) * bytes <= most { keys } else { key_block };
        let rows = pitches.map(|pitch| scratch.reserve(capacity * pitch * bytes));
        Self { pitches, capacity, contents: scratch.one(), rows }
    }

    /// Starts a run with nothing.
    ///
    /// # Safety
    /// `scratch` is a worker's, and no other thread has it.
    pub unsafe fn clear(&self, scratch: Address) {
        // SAFETY: it has room for them.
        unsafe { self.contents.within(scratch).write(Contents::default()) };
    }

    /// A block of the keys and values that query head `head` reads, and the memory of the next block, up to `end`.
    ///
    /// # Safety
    /// As for `clear`, which this run has called. The block is the example's.
    pub unsafe fn get<V: Vector>(
        &self,
        (run, example, head): (&Run<'_>, &Example, usize),
        (block, end): (&Range<usize>, usize),
        scratch: Address,
    ) -> ([Rows<V::Real>; 2], Ahead) {
        // SAFETY: `clear` has initialised them.
        let (held, heads) = (unsafe { &mut *self.contents.within(scratch) }, run.problem.heads_read_by(head));
        let continues =
            held.source == (example.number, heads) && (held.keys.start..=held.keys.end).contains(&block.start);
        if !continues || block.end - held.keys.start > self.capacity {
            *held = Contents { source: (example.number, heads), keys: block.start..block.start };
        }
        let (missing, next, mut ahead) =
            (held.keys.end..block.end, block.end..end.min(block.end + block.len()), Ahead::NOTHING);
        held.keys.end = held.keys.end.max(block.end);
        let rows = [0, 1].map(|side| {
            let (slot, pitch, width) = (SLOTS[side], self.pitches[side], run.problem.width_of(SLOTS[side]));
            let at =
                |key: usize| self.rows[side].reals::<V::Real>(scratch).wrapping_add((key - held.keys.start) * pitch);
            // SAFETY: the rows end within the capacity.
            unsafe { run.stage::<V>((slot, example, heads[side]), missing.clone(), (at(missing.start), pitch)) };
            if next.end <= held.keys.end {
                ahead = ahead.and(Ahead::new(at(next.start), next.len() * pitch));
            } else if run.pages(slot).is_none() {
                let from = run.rows(slot, example, heads[side], next.start);
                let axes = [(next.len(), from.pitch), (width, from.step)];
                ahead = ahead.and(Ahead::block(from.start.offset, from.dtype.size(), axes));
            }
            Rows { start: at(block.start).cast_const(), pitch, count: block.len(), width }
        });
        (rows, ahead)
    }
}

//! The offsets of a tile's filters, rows and vectors in its three staged matrices.

use std::array::from_fn;
use std::iter::once;

use super::form::{FILTER, Form, GROUP, INDICES, LANE, Phases, ROW, Sizes, Staged, has, run};
use crate::cpu::gemm::runs::{ALONG, Entry, IMAGE, Runs};
use crate::cpu::simd::Vector;

/// They serve every tile of the same sizes.
pub(super) struct Tables {
    pub sizes: Sizes,
    start: *mut Entry,
    /// The filters, the rows, the whole vectors and the ends of the runs follow each other.
    lens: [usize; 4],
    rest: usize,
    group: Entry,
}

impl Tables {
    /// # Safety
    /// `start` has room for the entries, and is left alone while they are in use.
    pub unsafe fn new(form: &Form, sizes: Sizes, staged: &[Staged; 3], lanes: usize, start: *mut Entry) -> Self {
        let step = |index: usize, at: usize| -> Entry {
            let mut offsets = from_fn(|matrix| if has(matrix, index) { at * staged[matrix].strides[index] } else { 0 });
            if (ROW + 1..LANE).contains(&index) {
                let (axis, strides) = (index - ROW - 1, &staged[IMAGE].strides);
                let Phases { count, advance, .. } = form.phases(axis, &sizes);
                offsets[IMAGE] = at % count * strides[index] + at / count * advance * strides[LANE + 1 + axis];
            }
            offsets.map(|offset| offset as u32)
        };
        let mut end = start;
        // Every sum of one of `firsts` and a step along each of `indices`, the first of which changes fastest.
        let mut table = |firsts: &mut dyn Iterator<Item = Entry>, indices: &mut dyn Iterator<Item = usize>| {
            let mut len = 0;
            // SAFETY: there is room, and each entry is written before it is read.
            unsafe {
                for first in firsts {
                    end.add(len).write(first);
                    len += 1;
                }
                for index in indices {
                    for (at, step) in (1..sizes[index]).map(|at| (at, step(index, at))) {
                        for earlier in 0..len {
                            let entry = *end.add(earlier);
                            end.add(at * len + earlier).write(from_fn(|matrix| entry[matrix] + step[matrix]));
                        }
                    }
                    len *= sizes[index];
                }
                end = end.add(len);
            }
            len
        };
        let filters = table(&mut once([0; 3]), &mut once(FILTER));
        // Rows that are added to the image keep apart, so that a load seldom overlaps a recent store.
        let order = if form.written == IMAGE { [0, 1, 2, 3] } else { [3, 2, 1, 0] };
        let rows = table(&mut once([0; 3]), &mut order.into_iter().map(|axis| ROW + axis));
        let (run, is_taken) = run(form, &sizes, &staged[IMAGE], &staged[ALONG]);
        let (others, rest) = ((LANE..INDICES).rev().filter(|index| !is_taken[index - LANE]), run % lanes);
        let [whole, ends] = [0..run - rest, run - rest..run]
            .map(|part| table(&mut part.step_by(lanes).map(|at| [at as u32, at as u32, 0]), &mut others.clone()));
        Self { sizes, start, lens: [filters, rows, whole, ends], rest, group: step(GROUP, 1) }
    }

    /// Adds a tile's products to the matrix that is `written`.
    ///
    /// # Safety
    /// The matrices are initialised as they were staged for these tables, and for a vector beyond.
    pub unsafe fn multiply<V: Vector>(&self, matrices: [*mut V::Real; 3], written: usize) {
        // SAFETY: `new` wrote these.
        let entries = unsafe { std::slice::from_raw_parts(self.start, self.lens.iter().sum()) };
        let (filters, entries) = entries.split_at(self.lens[0]);
        let (rows, vectors) = entries.split_at(self.lens[1]);
        for group in 0..self.sizes[GROUP] {
            let matrices = from_fn(|matrix| matrices[matrix].wrapping_add(group * self.group[matrix] as usize));
            // SAFETY: a tile is never empty, and the tables name its elements.
            unsafe {
                Runs { matrices, filters, rows, vectors, whole: self.lens[2], rest: self.rest }.add_to::<V>(written)
            };
        }
    }
}

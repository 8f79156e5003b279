//! Laying out tensors in one stretch of memory, which those that never live at once share.
//!
//! ```
//! use kernite::arena::{Arena, Block};
//!
//! // A chain of three tensors. Step 1 reads the first and writes the second, and so on.
//! let blocks = [0..2, 1..3, 2..4].map(|steps| Block { steps, bytes: 1000 });
//! let arena = Arena::plan(&blocks, None)?;
//! assert_eq!((arena.offsets(), arena.bytes()), (&[0, 1024, 0][..], 2048));
//! # Ok::<(), kernite::Error>(())
//! ```
//!
//! [`Tensor::alias`](crate::Tensor::alias) makes a tensor at an offset.

use std::cmp::Reverse;
use std::ops::Range;

use crate::error::{Result, ensure, error};

/// Every offset is a multiple of this many bytes, which suits every engine.
pub const ALIGNMENT: usize = 256;

/// Blocks are searched in runs of this many, so that the runs that are dead cost nothing.
const RUN: usize = 64;

/// The memory that one tensor needs, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// From the step that first writes it to past the one that last reads it.
    pub steps: Range<usize>,
    /// Its size.
    pub bytes: usize,
}

/// A place for each block, apart from every other that lives at the same step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arena {
    offsets: Vec<usize>,
    bytes: usize,
}

impl Arena {
    /// Places the blocks, largest first, each in the tightest gap that it fits.
    ///
    /// With a `page`, a multiple of [`ALIGNMENT`], no block crosses a multiple of it. So each page can be an allocation
    /// of its own, on a device that [limits their size](crate::Device::largest_allocation).
    pub fn plan(blocks: &[Block], page: Option<usize>) -> Result<Self> {
        let page = page.unwrap_or(usize::MAX / ALIGNMENT * ALIGNMENT);
        ensure!(
            page > 0 && page.is_multiple_of(ALIGNMENT),
            "the page is {page} bytes; expected a multiple of {ALIGNMENT}"
        );
        let mut by_start: Vec<_> = blocks.iter().enumerate().collect();
        by_start.sort_by_key(|(_, block)| block.steps.start);
        let last_end = |run: &[(usize, &Block)]| run.iter().map(|(_, block)| block.steps.end).max();
        let runs: Vec<_> = by_start.chunks(RUN).map(|run| (run, last_end(run).unwrap_or(0))).collect();
        let mut by_size = by_start.clone();
        by_size.sort_by_key(|(_, block)| Reverse(block.bytes));

        let (mut places, mut taken) = (vec![0..0; blocks.len()], Vec::new());
        for (index, &Block { ref steps, bytes }) in by_size {
            ensure!(OutOfMemory: bytes <= page, "a tensor has {bytes} bytes, but one allocation may have only {page}");
            let begun = runs.iter().take_while(|(run, _)| run[0].1.steps.start < steps.end);
            let nearby = begun.filter(|(_, end)| *end > steps.start).flat_map(|(run, _)| *run);
            let alive = nearby.filter(|(_, other)| other.steps.start < steps.end && steps.start < other.steps.end);
            taken.clear();
            taken.extend(alive.map(|(other, _)| places[*other].clone()).filter(|place| !place.is_empty()));
            taken.sort_unstable_by_key(|place| place.start);
            places[index] = tightest_gap(&taken, bytes.next_multiple_of(ALIGNMENT), page)
                .ok_or_else(|| error!(OutOfMemory, "the tensors need more bytes than an address can count"))?;
        }
        let bytes = places.iter().map(|place| place.end).max().unwrap_or(0);
        Ok(Self { offsets: places.into_iter().map(|place| place.start).collect(), bytes })
    }

    /// Where each block starts, in bytes and in the order that they were given.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// The size of the whole.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// A place among those that are `taken`, which are in the order of their starts, or else above them.
fn tightest_gap(taken: &[Range<usize>], bytes: usize, page: usize) -> Option<Range<usize>> {
    let place_from = |free: usize| {
        let start = if bytes <= page - free % page { free } else { free.checked_next_multiple_of(page)? };
        Some(start..start.checked_add(bytes)?)
    };
    let (mut free, mut best) = (0, None);
    for next in taken {
        if let Some(place) = place_from(free).filter(|place| place.end <= next.start)
            && best.as_ref().is_none_or(|(gap, _)| next.start - free < *gap)
        {
            best = Some((next.start - free, place));
        }
        free = free.max(next.end);
    }
    best.map(|(_, place)| place).or_else(|| place_from(free))
}

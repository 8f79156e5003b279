//! Fetching the memory that a task will want next while it computes, a few lines at a time.

use super::simd::prefetch_far;

pub(super) const LINE_BYTES: usize = 64;
const MAX_REGIONS: usize = 4;
const FEW_LINES: usize = 4;

/// Runs of cache lines on a grid. Each level is a count and a pitch in bytes, from the inner one.
#[derive(Clone, Copy, Default)]
struct Region {
    start: usize,
    lines: usize,
    levels: [(usize, usize); 2],
}

impl Region {
    fn runs(&self) -> usize {
        self.levels[0].0 * self.levels[1].0
    }
}

/// Memory to fetch, the most urgent first. No address need be valid.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    regions: [Region; MAX_REGIONS],
    count: usize,
}

impl Ahead {
    pub const NOTHING: Self =
        Self { regions: [Region { start: 0, lines: 0, levels: [(0, 0); 2] }; MAX_REGIONS], count: 0 };

    pub fn new<T>(start: *const T, len: usize) -> Self {
        Self::of(Region {
            start: start.addr(),
            lines: (len * size_of::<T>()).div_ceil(LINE_BYTES),
            levels: [(1, 0); 2],
        })
    }

    /// A block of elements of `bytes` each, whose axes are sizes and strides. Beyond three that leave gaps, the
    /// coarsest are left out.
    pub fn block<const N: usize>(start: usize, bytes: usize, mut axes: [(usize, usize); N]) -> Self {
        if axes.iter().any(|&(size, _)| size == 0) {
            return Self::NOTHING;
        }
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let (mut span, mut levels, mut used) = (bytes, [(1, 0); 2], 0);
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size > 1) {
            let (stride, (count, pitch)) = (stride * bytes, levels[used.max(1) - 1]);
            if used == 0 && stride <= span + LINE_BYTES {
                span += (size - 1) * stride;
            } else if used > 0 && stride == count * pitch {
                levels[used - 1].0 *= size;
            } else if used < levels.len() {
                (levels[used], used) = ((size, stride), used + 1);
            }
        }
        let is_ragged = levels.iter().any(|(_, pitch)| pitch % LINE_BYTES > 0);
        let before = if is_ragged { LINE_BYTES - bytes } else { start % LINE_BYTES };
        Self::of(Region { start, lines: (before + span).div_ceil(LINE_BYTES), levels })
    }

    fn of(region: Region) -> Self {
        Self { regions: [region; MAX_REGIONS], count: usize::from(region.lines * region.runs() > 0) }
    }

    /// This and then `later`, as far as there is room.
    pub fn and(mut self, later: Self) -> Self {
        for &region in later.regions[..later.count].iter().take(MAX_REGIONS - self.count) {
            (self.regions[self.count], self.count) = (region, self.count + 1);
        }
        self
    }

    /// Spreads the fetching evenly over `steps`, with at most `most` lines in each.
    pub fn over(&self, steps: usize, most: usize) -> Fetcher<'_> {
        let regions = &self.regions[..self.count];
        let lines: usize = regions.iter().map(|region| region.lines * region.runs()).sum();
        Fetcher { regions, rate: lines.div_ceil(steps.max(1)).min(most), next: 0, left: 0, run: [0; 2] }
    }
}

#[derive(Clone)]
pub(super) struct Fetcher<'a> {
    regions: &'a [Region],
    /// The lines of a step.
    rate: usize,
    next: usize,
    /// The lines left in this run.
    left: usize,
    /// The place of the next run in the first region.
    run: [usize; 2],
}

impl Fetcher<'_> {
    /// For `len` neighbouring elements, in so many `steps`.
    #[inline]
    pub fn along<T>(start: *const T, len: usize, steps: usize) -> Self {
        let left = (len * size_of::<T>()).div_ceil(LINE_BYTES);
        Self { regions: &[], rate: left.div_ceil(steps.max(1)), next: start.addr(), left, run: [0; 2] }
    }

    /// One from [`along`](Self::along), moved on by `bytes`.
    #[inline]
    pub fn after(self, bytes: usize) -> Self {
        Self { next: self.next.wrapping_add(bytes), ..self }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.rate == 0
    }

    /// Makes no call, which would have the caller's vectors leave their registers.
    #[inline(always)]
    pub fn step(&mut self) {
        let mut wanted = self.rate;
        // The usual few lines, without the loops.
        if wanted <= FEW_LINES && wanted <= self.left {
            for line in 0..FEW_LINES {
                if line < wanted {
                    prefetch_far(self.next.wrapping_add(line * LINE_BYTES));
                }
            }
            (self.next, self.left) = (self.next.wrapping_add(wanted * LINE_BYTES), self.left - wanted);
            return;
        }
        while wanted > 0 {
            if self.left == 0 {
                let [Region { start, lines, levels: [inner, outer] }, later @ ..] = self.regions else {
                    self.rate = 0;
                    return;
                };
                (self.next, self.left) = (start.wrapping_add(self.run[0] * inner.1 + self.run[1] * outer.1), *lines);
                self.run[0] += 1;
                if self.run[0] == inner.0 {
                    self.run = [0, self.run[1] + 1];
                    if self.run[1] == outer.0 {
                        (self.regions, self.run) = (later, [0; 2]);
                    }
                }
            }
            let lines = wanted.min(self.left);
            let end = self.next.wrapping_add(lines * LINE_BYTES);
            while self.next != end {
                prefetch_far(self.next);
                self.next = self.next.wrapping_add(LINE_BYTES);
            }
            (wanted, self.left) = (wanted - lines, self.left - lines);
        }
    }
}

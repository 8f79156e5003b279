//! How a norm is cut into tiles and rectangles.
//!
//! Sums are kept for *cells*: the rows of a layer norm, or each example's channels for a group norm. They run over a
//! cell's *points*. A tile is some neighbouring cells, in whole groups, and is read twice while it is in the cache.

use std::array::from_fn;
use std::ops::Range;

use crate::cpu::blocks::Cut;
use crate::cpu::pointwise::{self, INPUTS, TENSORS};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::split::{self, stepped};
use crate::cpu::threads;
use crate::op::nest::{Axes, Axis, Nest};
use crate::op::norm::NormProblem;

// The tensors of the loops. Those of an epilogue are where it expects them, with `x` in the place of its result.
pub(super) const X: usize = pointwise::RESULT;
pub(super) const OUT: usize = pointwise::OUT;
/// The residual going forward, and `dy` going backward.
pub(super) const OTHER: usize = TENSORS;
pub(super) const SUM: usize = TENSORS + 1;
pub(super) const STATISTICS: usize = TENSORS + 2;
pub(super) const PARAMETERS: usize = TENSORS + 3;
pub(super) const N: usize = TENSORS + 4;

/// The most elements of a rectangle, with its rows rounded up to [`MAX_LANES`]. It stays in the first-level cache.
pub(super) const RECTANGLE: usize = 4096;
/// The most cells that lanes go across in one rectangle, and the most rows that it sums in the arithmetic's type.
const WIDEST: usize = 512;
const TALLEST: usize = 128;
/// The elements of a tile that a core's own cache holds beside the next tile's.
const CACHED: usize = 48 << 10;

pub(super) struct Tiling {
    pub outer: Nest<N>,
    /// Its stride in the statistics is that between groups.
    pub cells: Axis<N>,
    pub points: Nest<N>,
    /// The cells that share their statistics.
    pub group: usize,
    /// Whether lanes go across cells, and rows through points. Otherwise it is the other way round.
    pub across: bool,
    /// The cells of each tile.
    pub width: Cut,
    /// Into how many tasks each tile's points are cut, where tiles are too few to share out.
    pub parts: usize,
    /// The most cells and points of a rectangle.
    strip: usize,
    piece: usize,
}

pub(super) struct Tile {
    pub start: [usize; N],
    pub cells: Range<usize>,
}

pub(super) struct Rectangle {
    pub start: [usize; N],
    /// Counted from the tile's first.
    pub cells: Range<usize>,
    pub points: Range<usize>,
}

impl Tiling {
    pub fn new(problem: &NormProblem) -> Self {
        let NormProblem { x, reduced, .. } = problem;
        let mut tensors = [x; N];
        let inputs = problem.epilogue.iter().flat_map(|program| program.inputs());
        tensors[INPUTS..].iter_mut().zip(inputs).for_each(|(tensor, input)| *tensor = &input.layout);
        tensors[OUT] = &problem.out;
        tensors[OTHER] = problem.residual.as_ref().or(problem.dy.as_ref()).unwrap_or(x);
        tensors[SUM] = problem.sum.as_ref().unwrap_or(x);
        tensors[STATISTICS] = &problem.statistics;
        tensors[PARAMETERS] = if problem.has_parameters() { &problem.parameters } else { x };

        let (outer, cells, points, group) = if problem.is_grouped() {
            let group = x.sizes()[2];
            let axis = |tensor: usize| if group == 1 || tensor == STATISTICS { 1 } else { 2 };
            let strides = from_fn(|tensor| tensors[tensor].strides()[axis(tensor)]);
            let (outer, points) = (Nest::new(tensors, Axes::of([0])), Nest::new(tensors, Axes::of(0..3).others()));
            (outer, Axis { size: x.sizes()[1] * group, strides }, points, group)
        } else {
            let mut outer = Nest::new(tensors, reduced.others());
            let cells = outer.innermost();
            outer.axes.pop();
            if outer.axes.is_empty() {
                outer.axes.push(Axis { size: 1, strides: [0; N] });
            }
            (outer, cells, Nest::new(tensors, *reduced), 1)
        };

        let (run, threads) = (points.innermost(), threads::count());
        let across = run.size == 1 || (1..run.strides[X]).contains(&cells.strides[X]);
        let padded = |len: usize| len.next_multiple_of(MAX_LANES);
        let (width, strip, piece) = if across {
            // Channels stay together, since a few of each pixel's would waste most of what is fetched.
            let shared = (cells.size * outer.len()).div_ceil(split::task_count(x.len()).min(threads));
            let most = if problem.is_grouped() { RECTANGLE } else { (CACHED / points.len()).min(shared).max(128) };
            let width = Cut::at_most(cells.size, most.min(RECTANGLE), if group > 1 { group } else { MAX_LANES });
            let strip = Cut::at_most(width.size, WIDEST, MAX_LANES).size;
            (width, strip, (RECTANGLE / padded(strip)).min(TALLEST))
        } else {
            let piece = Cut::at_most(run.size, RECTANGLE, MAX_LANES).size;
            let strip = (RECTANGLE / padded(piece)).min(TALLEST);
            (Cut::at_most(cells.size, strip, group), strip, piece)
        };
        let (tiles, mut parts) = (outer.len() * width.count(), 1);
        if !tiles.is_multiple_of(threads) && tiles < 4 * threads {
            let least = if across { 32 } else { 512 };
            parts = split::task_count(x.len() / tiles).min(threads).min(points.len().div_ceil(least));
        }
        Self { outer, cells, points, group, across, width, parts, strip, piece }
    }

    pub fn tiles(&self) -> usize {
        self.outer.len() * self.width.count()
    }

    pub fn tile(&self, index: usize) -> Tile {
        let (outer, cells) = (index / self.width.count(), self.width.get(index % self.width.count()));
        let corner = self.outer.offsets(outer);
        let mut start = stepped(corner, self.cells.strides, cells.start);
        start[STATISTICS] = corner[STATISTICS] + cells.start / self.group * self.cells.strides[STATISTICS];
        Tile { start, cells }
    }

    /// The points of one of the [`parts`](Self::parts).
    pub fn part(&self, index: usize) -> Range<usize> {
        let (len, unit) = (self.points.len(), if self.across { 1 } else { MAX_LANES });
        let units = threads::share(len.div_ceil(unit), self.parts, index);
        units.start * unit..len.min(units.end * unit)
    }

    /// Whether each tile is one rectangle, so that what was staged for its sums still serves for its results.
    pub fn has_small_tiles(&self) -> bool {
        let is_one_piece = self.points.axes.len() == 1 && self.points.len() <= self.piece;
        self.parts == 1 && is_one_piece && self.width.size <= self.strip
    }

    /// Each tensor's strides between the rows of a rectangle, and between its lanes.
    pub fn sides(&self) -> [[usize; N]; 2] {
        let (cells, points) = (self.cells.strides, self.points.innermost().strides);
        if self.across { [points, cells] } else { [cells, points] }
    }

    /// The rows of a rectangle, and their length.
    pub fn shape(&self, Rectangle { cells, points, .. }: &Rectangle) -> [usize; 2] {
        if self.across { [points.len(), cells.len()] } else { [cells.len(), points.len()] }
    }

    /// Whether a core's own cache holds a tile beside the next.
    pub fn has_cached_tiles(&self) -> bool {
        self.width.size * self.points.len() / self.parts <= 2 * CACHED
    }

    /// Each tensor's usual distance to what is worth fetching ahead: the next tile if that stays, or else a rectangle.
    pub fn to_upcoming(&self) -> [usize; N] {
        match self.width.count() {
            _ if !self.has_cached_tiles() => stepped([0; N], self.points.innermost().strides, self.piece),
            1 => self.outer.innermost().strides,
            _ => stepped([0; N], self.cells.strides, self.width.size),
        }
    }

    /// Visits `points` of each of a tile's cells, nearly in the order of memory.
    pub fn for_rectangles(&self, tile: &Tile, points: Range<usize>, visit: &mut dyn FnMut(&Rectangle)) {
        let (count, steps) = (tile.cells.len(), self.points.innermost().strides);
        let band = if self.across { count } else { self.strip };
        for first_of_band in (0..count).step_by(band) {
            let (end, mut point) = (count.min(first_of_band + band), points.start);
            for (run, len) in split::runs(&self.points, points.clone()) {
                for first in (0..len).step_by(self.piece) {
                    let corner = stepped(stepped(tile.start, run, 1), steps, first);
                    for cell in (first_of_band..end).step_by(self.strip) {
                        visit(&Rectangle {
                            start: stepped(corner, self.cells.strides, cell),
                            cells: cell..end.min(cell + self.strip),
                            points: point + first..point + len.min(first + self.piece),
                        });
                    }
                }
                point += len;
            }
        }
    }
}

//! A transform along the height and the width, between a tile and the points.

use std::ops::Range;

use super::lines::{self, Grid, Kind};
use crate::cpu::simd::Vector;

/// Values at the points of a transform: a matrix for each point, with a row for each tile or channel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Points {
    pub row: usize,
    pub point: usize,
    pub len: usize,
}

/// The pixels of a tile, or the taps of a filter.
pub(super) struct Tile<T> {
    /// It may lie outside the image.
    pub corner: *mut T,
    pub steps: [isize; 2],
    /// The rows and the columns that are in the image.
    pub inside: [Range<usize>; 2],
}

pub(super) struct Square<V: Vector> {
    lines: [lines::Lines<V::Real>; 2],
    size: [usize; 2],
    /// The size of a tile.
    narrow: [usize; 2],
    halfway: *mut V::Real,
}

#[inline]
fn bits(range: &Range<usize>) -> u8 {
    (((1u32 << range.end) - 1) >> range.start << range.start) as u8
}

impl<V: Vector> Square<V> {
    pub fn new(size: [usize; 2], narrow: [usize; 2], kind: fn(usize) -> Kind, halfway: *mut V::Real) -> Self {
        Self { lines: [0, 1].map(|axis| lines::select::<V>(size[axis], kind(narrow[axis]))), size, narrow, halfway }
    }

    /// A tile that has all its values.
    #[inline]
    pub fn whole(&self, corner: *mut V::Real, steps: [isize; 2]) -> Tile<V::Real> {
        Tile { corner, steps, inside: [0..self.narrow[0], 0..self.narrow[1]] }
    }

    /// The tile and the halfway values by the columns that are inside, then the halfway values and the points by rows.
    #[inline]
    fn grids(&self, tile: &Tile<V::Real>, points: (*mut V::Real, Points), vectors: usize) -> [Grid<V::Real>; 4] {
        let (right, point, first) =
            ((vectors * V::LANES) as isize, points.1.point as isize, tile.inside[1].start as isize);
        let ([along, across], down) = (tile.steps, right * self.narrow[1] as isize);
        [
            Grid { start: tile.corner.wrapping_offset(first * across), along, across },
            Grid { start: self.halfway.wrapping_offset(first * right), along: down, across: right },
            Grid { start: self.halfway, along: right, across: down },
            Grid { start: points.0, along: point, across: point * self.size[1] as isize },
        ]
    }

    /// # Safety
    /// Filled up to whole vectors, `channels` are initialised at each value of the tile that is inside, and have room
    /// at each point and as many times in `halfway`. That room is this thread's alone. A filter is whole.
    #[inline]
    pub unsafe fn spread(&self, tile: &Tile<V::Real>, points: (*mut V::Real, Points), channels: usize) {
        let (vectors, [down, across]) = (channels.div_ceil(V::LANES), &tile.inside);
        let [tile, columns, rows, points] = self.grids(tile, points, vectors);
        // SAFETY: the first pass writes the columns that are inside, and the second reads no other.
        unsafe {
            self.lines[0](tile, columns, across.len(), vectors, bits(down));
            self.lines[1](rows, points, self.size[0], vectors, bits(across));
        }
    }

    /// # Safety
    /// As for [`spread`](Self::spread), with the roles of the tile and the points exchanged.
    #[inline]
    pub unsafe fn collect(&self, points: (*mut V::Real, Points), tile: &Tile<V::Real>, channels: usize) {
        let (vectors, [down, across]) = (channels.div_ceil(V::LANES), &tile.inside);
        let [tile, columns, rows, points] = self.grids(tile, points, vectors);
        // SAFETY: the first pass writes all that the second reads.
        unsafe {
            self.lines[1](points, rows, self.size[0], vectors, u8::MAX);
            self.lines[0](columns, tile, across.len(), vectors, bits(down));
        }
    }
}

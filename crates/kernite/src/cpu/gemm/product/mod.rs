//! The matrix product of one thread, on blocks that its caller has sized for the cache.
//!
//! The left matrix is addressed through a table of row offsets and a table of depth offsets. That is all that implicit
//! GEMM needs: with pixels as rows and taps as depth it is a convolution, and the other way round a filter gradient.

mod finish;
mod tile;

pub(in crate::cpu) use finish::{Beside, Finish, Finisher};

use crate::cpu::ahead::{Ahead, Fetcher};
use crate::cpu::cost::Registers;
use crate::cpu::simd::{Real, Vector};

/// A step of a tile takes as long as this many multiplications, since each waits for the last in its sum.
pub(super) const LATENCY: usize = 8;

/// Rows that are swept over all panels together should stay in the first-level cache.
const SWEEP_BYTES: usize = 12 << 10;

impl Registers {
    /// The width of the panels that `columns` are best cut into: a whole number of vectors.
    pub fn panel_width(self, columns: usize) -> usize {
        let vectors = columns.div_ceil(self.lanes);
        vectors.div_ceil(vectors.div_ceil(tile::max_vectors(self.count))) * self.lanes
    }

    /// The time of [`Product::run`], in units of one vector multiplication.
    pub fn product_cost(self, rows: usize, depth: usize, columns: usize, panel_width: usize) -> f64 {
        let panel = |width: usize| {
            let vectors = width.div_ceil(self.lanes);
            let (tiles, rows) = (rows.div_ceil(tile::max_rows(self.count, vectors, false)), rows.next_multiple_of(2));
            let (products, loads) = (rows * vectors, rows + 2 * tiles * vectors);
            // Each row of a panel that ends within a vector is stored under a mask.
            let ragged = if width.is_multiple_of(self.lanes) { 0 } else { 4 * rows };
            (depth + 4) as f64 * products.max(loads).max(LATENCY * tiles) as f64 + (40 * tiles + ragged) as f64
        };
        let rest = columns % panel_width;
        (columns / panel_width) as f64 * panel(panel_width) + if rest > 0 { panel(rest) } else { 0.0 }
    }
}

/// `c = alpha * a * b + beta * c`. With `beta` 0, `c` is not read. Offsets and pitches count elements.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Product<'a, T> {
    /// Element `(row, k)` is at `a_rows[row] + a_depth[k]`.
    pub a: *const T,
    pub a_rows: &'a [usize],
    pub a_depth: &'a [usize],
    /// Whether each element of `a` is a whole vector, which makes as many separate products as there are lanes.
    pub lanewise: bool,
    /// Panels of `panel_width` columns, `panel_pitch` apart, whose rows are `b_pitch` apart and padded to whole vectors.
    pub b: *const T,
    pub b_pitch: usize,
    pub panel_width: usize,
    pub panel_pitch: usize,
    /// Each row is `columns` neighbouring elements, at its offset in `c_rows`.
    pub c: *mut T,
    pub c_rows: &'a [usize],
    pub columns: usize,
    pub alpha: T,
    pub beta: T,
    /// Fetched while it computes.
    pub ahead: Ahead,
}

impl<T: Real> Product<'_, T> {
    /// # Safety
    /// Every element that the fields describe is valid, and nothing else uses `c`. `panel_width` is a whole number of
    /// vectors, and no more than [`Registers::panel_width`] can give.
    pub unsafe fn run<V: Vector<Real = T>>(&self) {
        // SAFETY: the contract is the same.
        unsafe { self.run_and_finish::<V>(None) }
    }

    /// # Safety
    /// As for `run`. With a `finish`, `alpha` is 1 and `beta` is 0 or 1, and each of its inputs has an element for each
    /// of `c`'s.
    pub unsafe fn run_and_finish<V: Vector<Real = T>>(&self, finish: Option<&Finish<T>>) {
        // SAFETY: the contract is the same.
        unsafe { self.run_fetching::<V>(finish, &mut self.fetcher::<V>(&self.ahead, 1)) }
    }

    /// Spreads the fetching of `ahead` over so many products like this one.
    #[inline]
    pub fn fetcher<'a, V: Vector<Real = T>>(&self, ahead: &'a Ahead, products: usize) -> Fetcher<'a> {
        let height = tile::max_rows(V::REGISTERS, self.panel_width / V::LANES, self.lanewise);
        let tiles = self.a_rows.len().div_ceil(height) * self.columns.div_ceil(self.panel_width);
        ahead.over(products * tiles * self.a_depth.len().div_ceil(tile::STRETCH), 4 * tile::STRETCH)
    }

    /// Advances `fetcher`, in place of fetching its own `ahead`.
    ///
    /// # Safety
    /// As for `run_and_finish`.
    pub unsafe fn run_fetching<V: Vector<Real = T>>(&self, finish: Option<&Finish<T>>, fetcher: &mut Fetcher<'_>) {
        let (rows, depth) = (self.a_rows.len(), self.a_depth.len());
        let height = tile::max_rows(V::REGISTERS, self.panel_width / V::LANES, self.lanewise);
        let panels = self.columns.div_ceil(self.panel_width);
        let (in_tile, later) = (finish.filter(|it| it.fits_tile()), finish.filter(|it| !it.fits_tile()));
        let reread = if panels > 1 { depth } else { 0 }.max(if later.is_some() { self.columns } else { 0 });
        let sweep = (SWEEP_BYTES / size_of::<T>()).checked_div(reread).map_or(rows, |it| (it / height).max(1) * height);
        let select = if self.lanewise { tile::select::<V, true> } else { tile::select::<V, false> };
        for first in (0..rows).step_by(sweep) {
            let end = rows.min(first + sweep);
            // Tiles of two heights, so that none is too short to hide the latency of its sums.
            let pairs = (end - first).div_ceil(2);
            let tiles = pairs.div_ceil(height / 2);
            let (short, tall_tiles) = (pairs / tiles * 2, pairs % tiles);
            let middle = first + tall_tiles * (short + 2);
            for panel in 0..panels {
                let column = panel * self.panel_width;
                let columns = self.panel_width.min(self.columns - column);
                let (b, c) = (self.b.wrapping_add(panel * self.panel_pitch), self.c.wrapping_add(column));
                for &(height, start, end) in &[(short + 2, first, middle), (short, middle, end)] {
                    if start < end {
                        let (a_rows, c_rows) = (&self.a_rows[start..end], &self.c_rows[start..end]);
                        let part = tile::Panel { a_rows, c_rows, b, c, column, columns, finish: in_tile };
                        // SAFETY: the part lies within the whole.
                        unsafe { select(height, columns.div_ceil(V::LANES))(self, &part, fetcher) };
                    }
                }
            }
            if let Some(finish) = later {
                // SAFETY: the tiles have just stored these rows.
                unsafe { finish.over_rows::<V>(self.c, &self.c_rows[first..end], self.columns) };
            }
        }
    }
}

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

/// Beyond this depth too few rows would stay there, and it is better to keep to one panel.
const SHALLOW: usize = 200;

/// The cache lines that a tile fetches in one of its stretches.
pub(in crate::cpu) const MOST_FETCHED: usize = 4 * tile::STRETCH;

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
        let (cover, ahead) = (self.cover::<V>(finish), &self.ahead);
        // SAFETY: the contract is the same.
        unsafe { self.run_covered::<V>(&cover, finish, &mut ahead.over(cover.stretches, MOST_FETCHED)) }
    }

    /// The steps that a fetcher takes in its tiles.
    pub fn stretches<V: Vector<Real = T>>(&self) -> usize {
        self.cover::<V>(None).stretches
    }

    /// Runs `count` products like this one, whose `a`, `b` and `c` are `steps` apart.
    ///
    /// With `fetches_b` each fetches the next one's `b`, and `fetcher` takes one step for each. Otherwise it takes
    /// one for each of their [stretches](Self::stretches).
    ///
    /// # Safety
    /// As for `run`, for each of them.
    pub unsafe fn run_series<V: Vector<Real = T>>(
        mut self,
        (count, [a, b, c]): (usize, [usize; 3]),
        (fetcher, fetches_b): (&mut Fetcher<'_>, bool),
    ) {
        let cover = self.cover::<V>(None);
        let mut next = Fetcher::along(self.b, b, cover.stretches);
        for _ in 0..count {
            next = next.after(b * size_of::<T>());
            // SAFETY: the contract is the same.
            unsafe {
                if fetches_b {
                    fetcher.step();
                    self.run_covered::<V>(&cover, None, &mut next.clone());
                } else {
                    self.run_covered::<V>(&cover, None, fetcher);
                }
            }
            (self.a, self.b, self.c) = (self.a.wrapping_add(a), self.b.wrapping_add(b), self.c.wrapping_add(c));
        }
    }

    #[inline]
    fn cover<V: Vector<Real = T>>(&self, finish: Option<&Finish<T>>) -> Cover {
        let (rows, depth) = (self.a_rows.len(), self.a_depth.len());
        let height = tile::max_rows(V::REGISTERS, self.panel_width / V::LANES, self.lanewise);
        let panels = self.columns.div_ceil(self.panel_width);
        let reread = if panels > 1 && depth <= SHALLOW { depth } else { 0 };
        let reread = reread.max(if finish.is_some_and(|it| !it.fits_tile()) { self.columns } else { 0 });
        let full = (SWEEP_BYTES / size_of::<T>()).checked_div(reread).map_or(rows, |it| (it / height).max(1) * height);
        let stretches = rows.div_ceil(height) * panels * depth.div_ceil(tile::STRETCH);
        let sweep = |rows: usize| {
            // Tiles of two heights, so that none is too short to hide the latency of its sums.
            let pairs = rows.div_ceil(2).max(1);
            let tiles = pairs.div_ceil(height / 2);
            let short = pairs / tiles * 2;
            Sweep { rows, short, tall_rows: pairs % tiles * (short + 2) }
        };
        Cover { panels, sweeps: [sweep(full), sweep(rows.checked_rem(full).unwrap_or(0))], stretches }
    }

    /// # Safety
    /// As for `run_and_finish`, and `cover` is for these sizes and this `finish`.
    #[inline(always)]
    unsafe fn run_covered<V: Vector<Real = T>>(
        &self,
        cover: &Cover,
        finish: Option<&Finish<T>>,
        fetcher: &mut Fetcher<'_>,
    ) {
        let (in_tile, later) = (finish.filter(|it| it.fits_tile()), finish.filter(|it| !it.fits_tile()));
        let select = if self.lanewise { tile::select::<V, true> } else { tile::select::<V, false> };
        let (rows, mut first) = (self.a_rows.len(), 0);
        while first < rows {
            let Sweep { rows, short, tall_rows } = cover.sweeps[usize::from(rows - first < cover.sweeps[0].rows)];
            let (middle, end) = (first + tall_rows, first + rows);
            for panel in 0..cover.panels {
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
            first = end;
        }
    }
}

/// How tiles cover a product.
struct Cover {
    panels: usize,
    /// A full one, and a shorter last one.
    sweeps: [Sweep; 2],
    stretches: usize,
}

/// Rows that pass over all panels together. The first `tall_rows` are in tiles that have two more than `short`.
#[derive(Clone, Copy)]
struct Sweep {
    rows: usize,
    short: usize,
    tall_rows: usize,
}

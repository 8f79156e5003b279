//! Tiles of the images and the filter, to and from the points of the transform.
//!
//! With dilation, a tile takes pixels that are as far apart as the taps. The tiles that interleave make a cell.

use std::ops::Range;

use super::lines::{self, Grid, Kind, SIZES};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, Cut, Part, Scratch, offsets, row_major, staggered, unravel};
use crate::cpu::conv::correlation::{Correlation, Slide};
use crate::cpu::conv::panels::FilterMatrix;
use crate::cpu::conv::patch::{Layout, Margins, Patch};
use crate::cpu::conv::sums::Sums;
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::Vector;

/// The channels that are transformed together.
const BAND_BYTES: usize = 256;

/// The widest run of pixels that is staged at once, unless one cell is wider.
const RUN_PIXELS: usize = 64;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up the transfer of a run and its transforms.
const RUN: f64 = 2.0 * cost::CALL;
/// Setting up one tile's transform.
const TILE: f64 = 200.0;
/// Moving one vector through a pass of a transform.
const VALUE: f64 = 1.5;
/// Its arithmetic, for each of the tile's rows.
const VALUE_TERM: f64 = 0.25;

/// The sizes of transform that an axis can have.
pub(super) fn sizes(slide: &Slide) -> impl Iterator<Item = usize> + Clone {
    let taps = slide.taps;
    [1].into_iter().chain(SIZES).filter(move |&size| if taps == 1 { size == 1 } else { size > taps })
}

/// The cells along an axis.
pub(super) fn cells(slide: &Slide, size: usize) -> usize {
    slide.target.div_ceil((size + 1 - slide.taps) * slide.dilation)
}

/// Values at the points of a transform: a matrix for each point, with a row for each tile or channel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Points {
    pub row: usize,
    pub point: usize,
    pub len: usize,
}

/// The transforms of one correlation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    pub correlation: Correlation,
    pub registers: Registers,
    pub matrix: FilterMatrix,
    /// Of the transform, along the height and the width.
    pub size: [usize; 2],
    outputs: [usize; 2],
    dilation: [usize; 2],
    /// The cells along each axis.
    grid: [usize; 4],
    /// The most cells that are staged at once.
    run: usize,
    pub panel_width: usize,
    /// The target's channels, in pieces of whole panels.
    pub bands: Cut,
    /// A band, filled up to whole vectors.
    pub band_width: usize,
    source: Patch,
    target: Patch,
}

/// The scratch memory that transforms use.
#[derive(Debug)]
pub(super) struct Staging {
    patch: Part,
    halfway: Part,
    pub taps: Part,
}

impl Tiles {
    pub fn new(correlation: &Correlation, registers: Registers, size: [usize; 2]) -> Self {
        let [batch, depth, height, width] = correlation.slides;
        let (outputs, dilation) =
            ([size[0] + 1 - height.taps, size[1] + 1 - width.taps], [height.dilation, width.dilation]);
        let grid = [batch.target, depth.target, cells(&height, size[0]), cells(&width, size[1])];
        let run = Cut::at_most(grid[3], RUN_PIXELS / (outputs[1] * dilation[1]), 1).size;
        let (widest, panel_width) = (BAND_BYTES / registers.lane_bytes, registers.panel_width(correlation.filters));
        let bands = Cut::at_most(correlation.filters, widest, panel_width);
        let staged = [1, 1, outputs[0] * dilation[0], run * outputs[1] * dilation[1]];
        Self {
            correlation: *correlation,
            registers,
            matrix: FilterMatrix::new(correlation, 1),
            size,
            outputs,
            dilation,
            grid,
            run,
            panel_width,
            bands,
            band_width: bands.size.next_multiple_of(registers.lanes),
            source: Patch::new(
                correlation.source_image(),
                Layout::Vectors,
                staged,
                correlation.channels.min(widest),
                registers,
            ),
            target: Patch::new(correlation.target_image(), Layout::Vectors, staged, bands.size, registers),
        }
    }

    pub fn points(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// The channels that are transformed together.
    pub fn widest_band(&self) -> usize {
        BAND_BYTES / self.registers.lane_bytes
    }

    /// The memory of the source of the first runs of `cells`.
    pub fn source_ahead(&self, call: &Call, cells: &Range<usize>, channels: &Channels) -> Ahead {
        self.runs(cells).take(3).fold(Ahead::NOTHING, |all, (run, _)| all.and(self.source.ahead(call, &run, channels)))
    }

    pub fn cells(&self) -> usize {
        self.grid.iter().product()
    }

    pub fn per_cell(&self) -> usize {
        self.dilation[0] * self.dilation[1]
    }

    /// The taps along the depth, which count as channels.
    pub fn planes(&self) -> usize {
        self.correlation.slides[1].taps
    }

    /// Room for `rows` of `width`. An odd number of bands between points spreads them over the cache.
    pub fn layout(&self, rows: usize, width: usize) -> Points {
        let band = self.widest_band();
        let point = (rows.saturating_mul(width).div_ceil(band) | 1).saturating_mul(band);
        Points { row: width, point, len: point.saturating_mul(self.points()) }
    }

    /// Room for the source of `cells`, with `channels` in each plane.
    pub fn source_layout(&self, cells: usize, channels: usize) -> Points {
        let width = self.planes() * channels.next_multiple_of(self.registers.lanes);
        self.layout(cells * self.per_cell(), staggered(width, self.registers.lane_bytes))
    }

    /// Where each row of a transformed filter of `channels` finds its source, in a layout for `all` channels.
    pub fn source_offsets(&self, channels: usize, all: usize) -> Vec<usize> {
        offsets([channels, self.planes()], [1, all.next_multiple_of(self.registers.lanes)])
    }

    /// With room for the taps of `channels` of a band.
    pub fn staging(&self, scratch: &mut Scratch, channels: usize) -> Staging {
        let mut reserve = |len: usize| scratch.reserve(len.saturating_mul(self.registers.lane_bytes));
        Staging {
            patch: reserve(self.source.len.max(self.target.len)),
            halfway: reserve(self.points() * self.widest_band()),
            taps: reserve(channels * self.correlation.taps() * self.band_width),
        }
    }

    /// The cost of transforming the source of one cell.
    pub fn source_cost(&self, channels: usize) -> f64 {
        let bands = channels as f64 / self.correlation.channels.min(self.widest_band()) as f64;
        let lines = (self.per_cell() * self.planes()) as f64 * self.lines_cost(self.size, channels);
        bands * (RUN + self.source.cost) / self.run as f64 + lines
    }

    /// The cost of transforming one cell of one band of the target, either way.
    pub fn target_cost(&self) -> f64 {
        (RUN + self.target.cost) / self.run as f64
            + self.per_cell() as f64 * self.lines_cost(self.outputs, self.band_width)
    }

    /// The cost of transforming `channels` of one band of the filter, either way.
    pub fn filter_cost(&self, channels: usize) -> f64 {
        let lines = (channels * self.planes()) as f64 * self.lines_cost(self.window(), self.band_width);
        self.matrix.cost(self.registers, channels, self.bands.size) + lines
    }

    fn lines_cost(&self, narrow: [usize; 2], channels: usize) -> f64 {
        let values = self.size[0] * (self.size[1] + narrow[1]);
        TILE + (values * channels.div_ceil(self.registers.lanes)) as f64 * (VALUE + VALUE_TERM * narrow[0] as f64)
    }

    fn window(&self) -> [usize; 2] {
        [2, 3].map(|axis| self.correlation.slides[axis].taps)
    }

    /// Each run of `cells` within one row, as a block of pixels, with the number of its first tile.
    fn runs(&self, cells: &Range<usize>) -> impl Iterator<Item = (Block, usize)> {
        let (first, end, mut next) = (cells.start, cells.end, cells.start);
        let [height, width] = [0, 1].map(|axis| self.outputs[axis] * self.dilation[axis]);
        std::iter::from_fn(move || {
            let [image, depth, row, column] = unravel(Some(next).filter(|&next| next < end)?, self.grid);
            let (count, tile) = (self.run.min(self.grid[3] - column).min(end - next), (next - first) * self.per_cell());
            next += count;
            Some((
                Block { start: [image, depth, row * height, column * width], size: [1, 1, height, count * width] },
                tile,
            ))
        })
    }

    /// The offset of each tile of a run in its patch, and the steps between the pixels of a tile.
    fn tiles_of(&self, run: &Block, patch: &Patch) -> (impl Iterator<Item = usize> + use<>, [isize; 2]) {
        let ([_, _, down, right], [rows, columns]) = (patch.steps, self.dilation);
        let cells = (0..run.size[3]).step_by(self.outputs[1] * columns);
        let tiles = cells.flat_map(move |cell| {
            (0..rows).flat_map(move |row| (cell..cell + columns).map(move |x| row * down + x * right))
        });
        (tiles, [down * rows, right * columns].map(|step| step as isize))
    }

    /// Transforms some channels of the source into `to`, a layout for `all` channels.
    ///
    /// # Safety
    /// See [`Place`]. `to` has a row of a [`source_layout`](Self::source_layout) for each tile of `cells`, which no
    /// other thread uses, and there are at most `all` channels.
    pub unsafe fn spread_source<V: Vector>(
        &self,
        (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        Channels { groups, channels }: &Channels,
        (to, points): (*mut V::Real, Points),
        all: usize,
    ) {
        let square = Square::<V>::new(self, staging, scratch, self.size, |_| Kind::Interpolate);
        let (band, mut margins) = (self.widest_band(), Margins::default());
        for (run, first_tile) in self.runs(cells) {
            for first in channels.clone().step_by(band) {
                let part = Channels { groups: groups.clone(), channels: first..channels.end.min(first + band) };
                // SAFETY: the patch is sized for a run and a band, and only these loads write it, so `margins` follows
                // it.
                let patch =
                    unsafe { self.source.load::<V>(call, &run, &part, staging.patch.reals(scratch), &mut margins) };
                let (tiles, steps) = self.tiles_of(&run, &self.source);
                for (tile, offset) in (first_tile..).zip(tiles) {
                    for plane in 0..self.planes() {
                        let from = offset + self.correlation.entry([0, plane, 0, 0])[1] * self.source.taps[1];
                        let at = tile * points.row + plane * all.next_multiple_of(V::LANES) + first - channels.start;
                        // SAFETY: the patch holds the run's tiles in whole vectors, and `at` is in this tile's row.
                        unsafe {
                            square.spread(
                                (patch.add(from).cast_mut(), steps),
                                (to.add(at), points),
                                part.channels.len(),
                            )
                        };
                    }
                }
            }
        }
    }

    /// Transforms a band of the target.
    ///
    /// # Safety
    /// See [`Place`]. At each point, `to` has a row of `band_width` for each tile of `cells`, which no other thread
    /// uses.
    pub unsafe fn spread_target<V: Vector>(
        &self,
        (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        band: &Channels,
        (to, points): (*mut V::Real, Points),
    ) {
        let (square, mut margins) =
            (Square::<V>::new(self, staging, scratch, self.outputs, Kind::Evaluate), Margins::default());
        for (run, first_tile) in self.runs(cells) {
            let (tiles, steps) = self.tiles_of(&run, &self.target);
            // SAFETY: the patch is sized for a run of a band, and only these loads write it. It then holds the run's
            // tiles in whole vectors, and each has a row of `to`.
            unsafe {
                let patch =
                    self.target.load::<V>(call, &run, band, staging.patch.reals(scratch), &mut margins).cast_mut();
                for (tile, offset) in (first_tile..).zip(tiles) {
                    square.spread((patch.add(offset), steps), (to.add(tile * points.row), points), band.channels.len());
                }
            }
        }
    }

    /// Finishes a band of the target from its sums at the points.
    ///
    /// # Safety
    /// See [`Place`]. At each point, `from` has the band's sums, in whole vectors, for each tile of `cells`. No other
    /// thread uses that part of the target.
    pub unsafe fn collect_target<V: Vector>(
        &self,
        (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        band: &Channels,
        (from, points): (*mut V::Real, Points),
    ) {
        let square = Square::<V>::new(self, staging, scratch, self.outputs, Kind::Collect);
        let (patch, sizes) = (staging.patch.reals::<V::Real>(scratch), self.correlation.sizes());
        let sums = Sums { start: patch.cast_const(), pixels: self.target.steps, channel: 1, group: 1 };
        for (run, first_tile) in self.runs(cells) {
            let (tiles, steps) = self.tiles_of(&run, &self.target);
            let inside =
                Block { size: std::array::from_fn(|axis| run.size[axis].min(sizes[axis] - run.start[axis])), ..run };
            let ahead = self.correlation.epilogue_ahead(call, &inside, band);
            let mut fetcher = ahead.over(run.len() / (self.outputs[0] * self.outputs[1]), usize::MAX);
            // SAFETY: the patch is sized for a run of a band. The tiles fill it, and `inside` is its part in the
            // target.
            unsafe {
                for (tile, offset) in (first_tile..).zip(tiles) {
                    fetcher.step();
                    square.collect(
                        (from.add(tile * points.row), points),
                        (patch.add(offset), steps),
                        band.channels.len(),
                    );
                }
                self.correlation.finish::<V>(call, &inside, band, &sums, self.correlation.blend(call));
            }
        }
    }

    /// Transforms some channels of a band of the filter.
    ///
    /// # Safety
    /// See [`Place`], whose staging has taps for one vector's count of channels. At each point, `to` has a row of
    /// `band_width` for each channel and plane, which no other thread uses.
    pub unsafe fn spread_filter<V: Vector>(
        &self,
        (call, staging, scratch): Place<'_>,
        Channels { groups, channels }: &Channels,
        band: &Range<usize>,
        (to, points): (*mut V::Real, Points),
    ) {
        let (square, taps) =
            (Square::<V>::new(self, staging, scratch, self.window(), Kind::Evaluate), staging.taps.reals(scratch));
        for first in channels.clone().step_by(V::LANES) {
            let part = Channels { groups: groups.clone(), channels: first..channels.end.min(first + V::LANES) };
            let (windows, steps) = self.windows(part.channels.len());
            // SAFETY: the part fits the staging's taps, and `read` fills their rows up to whole vectors. Each window
            // has a row of `to`.
            unsafe {
                self.matrix.read::<V>(call, &part, band.clone(), taps, self.band_width);
                for (row, offset) in ((first - channels.start) * self.planes()..).zip(windows) {
                    square.spread((taps.add(offset), steps), (to.add(row * points.row), points), band.len());
                }
            }
        }
    }

    /// Turns the sums for `channels` of a band into rows of the [`FilterMatrix`], `band_width` apart.
    ///
    /// # Safety
    /// See [`Place`]. At each point, `from` has the sums of `filters`, in whole vectors, for each channel and plane.
    /// `taps` has a row for each channel and tap, which no other thread uses.
    pub unsafe fn collect_filter<V: Vector>(
        &self,
        (_, staging, scratch): Place<'_>,
        [channels, filters]: [usize; 2],
        (from, points): (*mut V::Real, Points),
        taps: *mut V::Real,
    ) {
        let (square, (windows, steps)) =
            (Square::<V>::new(self, staging, scratch, self.window(), Kind::Collect), self.windows(channels));
        for (row, offset) in windows.enumerate() {
            // SAFETY: each window is a row of `from` and one channel's plane of `taps`, and a band fits `BAND_BYTES`.
            unsafe { square.collect((from.add(row * points.row), points), (taps.add(offset), steps), filters) };
        }
    }

    /// The first tap of each channel and plane in a block of the [`FilterMatrix`], and the steps between taps.
    fn windows(&self, channels: usize) -> (impl Iterator<Item = usize> + use<>, [isize; 2]) {
        let ((channel, [_, plane, down, right]), width, planes) =
            (self.matrix.row_strides(channels), self.band_width, self.planes());
        let [_, _, top, left] = self.correlation.entry([0; 4]);
        let first = move |index: usize| {
            (0..planes).map(move |z| (index * channel + z * plane + top * down + left * right) * width)
        };
        let sign = if self.correlation.reversed { -1 } else { 1 };
        ((0..channels).flat_map(first), [down, right].map(|rows| sign * (rows * width) as isize))
    }
}

/// A run's operands, and a worker's scratch memory with its layout.
///
/// # Safety
/// A function that takes one needs the operands that it names to be valid in the call. The memory holds the [`Staging`]
/// that these tiles laid out, and is this thread's alone.
pub(super) type Place<'a> = (&'a Call, &'a Staging, Address);

/// A transform along the height and the width, between a tile of `narrow` values and the points.
struct Square<V: Vector> {
    lines: [lines::Lines<V::Real>; 2],
    size: [usize; 2],
    narrow: [usize; 2],
    halfway: *mut V::Real,
}

impl<V: Vector> Square<V> {
    fn new(tiles: &Tiles, staging: &Staging, scratch: Address, narrow: [usize; 2], kind: fn(usize) -> Kind) -> Self {
        let lines = [0, 1].map(|axis| lines::select::<V>(tiles.size[axis], kind(narrow[axis])));
        Self { lines, size: tiles.size, narrow, halfway: staging.halfway.reals(scratch) }
    }

    /// The tile and the halfway values by columns, then the halfway values and the points by rows.
    fn grids(
        &self,
        tile: (*mut V::Real, [isize; 2]),
        points: (*mut V::Real, Points),
        vectors: usize,
    ) -> [Grid<V::Real>; 4] {
        let [down, right] = row_major(self.narrow, vectors * V::LANES).map(|step| step as isize);
        let point = points.1.point as isize;
        [
            Grid { start: tile.0, along: tile.1[0], across: tile.1[1] },
            Grid { start: self.halfway, along: down, across: right },
            Grid { start: self.halfway, along: right, across: down },
            Grid { start: points.0, along: point, across: point * self.size[1] as isize },
        ]
    }

    /// # Safety
    /// `channels` take at most [`BAND_BYTES`]. Filled up to whole vectors, they are initialised at each value of the
    /// tile, and have room at each point. That room and `halfway` are this thread's alone.
    unsafe fn spread(&self, tile: (*mut V::Real, [isize; 2]), points: (*mut V::Real, Points), channels: usize) {
        let vectors = channels.div_ceil(V::LANES);
        let [tile, columns, rows, points] = self.grids(tile, points, vectors);
        // SAFETY: `halfway` has `BAND_BYTES` for each point, and the first pass writes all that the second reads.
        unsafe {
            self.lines[0](tile, columns, self.narrow[1], vectors);
            self.lines[1](rows, points, self.size[0], vectors);
        }
    }

    /// # Safety
    /// As for [`spread`](Self::spread), with the roles of the tile and the points exchanged.
    unsafe fn collect(&self, points: (*mut V::Real, Points), tile: (*mut V::Real, [isize; 2]), channels: usize) {
        let vectors = channels.div_ceil(V::LANES);
        let [tile, columns, rows, points] = self.grids(tile, points, vectors);
        // SAFETY: `halfway` has `BAND_BYTES` for each point, and the first pass writes all that the second reads.
        unsafe {
            self.lines[1](points, rows, self.size[0], vectors);
            self.lines[0](columns, tile, self.narrow[1], vectors);
        }
    }
}

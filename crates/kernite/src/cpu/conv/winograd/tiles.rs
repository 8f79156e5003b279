//! Tiles of the images and the filter, to and from the points of the transform.
//!
//! With dilation, a tile takes pixels that are as far apart as the taps. The tiles that interleave make a cell.

use std::ops::Range;

use super::lines::{Kind, SIZES};
use super::square::{Points, Square, Tile};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, Cut, Part, Scratch, offsets, staggered, unravel};
use crate::cpu::conv::correlation::{Correlation, Slide};
use crate::cpu::conv::panels::FilterMatrix;
use crate::cpu::conv::patch::{Layout, Margins, Patch};
use crate::cpu::conv::sums::Sums;
use crate::cpu::cost::{self, Registers};
use crate::cpu::gemm::{Finish, Finisher};
use crate::cpu::simd::Vector;
use crate::winograd::MAX_SIZE;

/// The channels that are transformed together.
const BAND_BYTES: usize = 256;

/// The filter's channels that are staged at once: a cache line of f32, and whole vectors of every width.
pub(super) const STAGED_CHANNELS: usize = 16;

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

    /// The memory of the source of the first rows of `cells`.
    pub fn source_ahead(&self, call: &Call, cells: &Range<usize>, channels: &Channels) -> Ahead {
        let rows = self.runs_of(self.grid[3], cells).take(2);
        rows.fold(Ahead::NOTHING, |all, (run, _)| all.and(self.source.ahead(call, &run, channels)))
    }

    /// The same of the target.
    pub fn target_ahead(&self, call: &Call, cells: &Range<usize>, band: &Channels) -> Ahead {
        let rows = self.runs_of(self.grid[3], cells).take(2);
        rows.fold(Ahead::NOTHING, |all, (run, _)| all.and(self.target.ahead(call, &run, band)))
    }

    /// Whether the transforms can read the source where it lies.
    fn reads_in_place(&self) -> bool {
        let Correlation { source, channels, .. } = &self.correlation;
        self.correlation.is_wide() && source.channel == 1 && channels.is_multiple_of(self.registers.lanes)
    }

    /// The epilogue, if the transforms can write to the target itself.
    pub fn finisher(&self) -> Option<Finisher> {
        let is_whole = self.correlation.filters.is_multiple_of(self.registers.lanes);
        self.correlation.finisher(|operand| operand.channel).filter(|_| is_whole)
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

    fn square<V: Vector>(
        &self,
        (_, staging, scratch): Place<'_>,
        tile: [usize; 2],
        kind: fn(usize) -> Kind,
    ) -> Square<V> {
        Square::new(self.size, tile, kind, staging.halfway.reals(scratch))
    }

    /// The runs that can be staged.
    fn runs(&self, cells: &Range<usize>) -> impl Iterator<Item = (Block, usize)> {
        self.runs_of(self.run, cells)
    }

    /// Each run of at `most` so many `cells` within one row, as a block of pixels, with the number of its first tile.
    fn runs_of(&self, most: usize, cells: &Range<usize>) -> impl Iterator<Item = (Block, usize)> {
        let (first, end, mut next) = (cells.start, cells.end, cells.start);
        let [height, width] = [0, 1].map(|axis| self.outputs[axis] * self.dilation[axis]);
        std::iter::from_fn(move || {
            let [image, depth, row, column] = unravel(Some(next).filter(|&next| next < end)?, self.grid);
            let (count, tile) = (most.min(self.grid[3] - column).min(end - next), (next - first) * self.per_cell());
            next += count;
            Some((
                Block { start: [image, depth, row * height, column * width], size: [1, 1, height, count * width] },
                tile,
            ))
        })
    }

    /// The row and the column of each tile of a run, from the run's own corner.
    fn corners(&self, run: &Block) -> impl Iterator<Item = [usize; 2]> + use<> {
        let [rows, columns] = self.dilation;
        let cells = (0..run.size[3]).step_by(self.outputs[1] * columns);
        cells.flat_map(move |cell| (0..rows).flat_map(move |row| (cell..cell + columns).map(move |x| [row, x])))
    }

    /// The steps between the pixels of a tile, in an image of these strides.
    fn steps(&self, [_, _, down, right]: [usize; 4]) -> [isize; 2] {
        [(down * self.dilation[0]) as isize, (right * self.dilation[1]) as isize]
    }

    /// The offset of each tile of a run in its patch, and the steps between the pixels of a tile.
    fn tiles_of(&self, run: &Block, patch: &Patch) -> (impl Iterator<Item = usize> + use<>, [isize; 2]) {
        let [_, _, down, right] = patch.steps;
        (self.corners(run).map(move |[row, column]| row * down + column * right), self.steps(patch.steps))
    }

    /// The source of the tile whose first result is at `place`, for one of the planes.
    #[inline]
    fn source_tile<T>(&self, start: *mut T, [image, deep, row, column]: [usize; 4], plane: usize) -> Tile<T> {
        let Correlation { slides: [_, depth, height, width], source, .. } = &self.correlation;
        let (top, left) = (height.position(row, 0), width.position(column, 0));
        let front = depth.position(deep, self.correlation.entry([0, plane, 0, 0])[1]);
        let rows =
            if (front as usize) < depth.source { height.inside(top, height.dilation, self.size[0]) } else { 0..0 };
        let [between, through, down, right] = source.axes.map(|stride| stride as isize);
        Tile {
            corner: start.wrapping_offset(image as isize * between + front * through + top * down + left * right),
            steps: self.steps(source.axes),
            inside: [rows, width.inside(left, width.dilation, self.size[1])],
        }
    }

    /// Transforms some channels of the source into `to`, a layout for `all` channels.
    ///
    /// # Safety
    /// See [`Place`]. `to` has a row of a [`source_layout`](Self::source_layout) for each tile of `cells`, which no
    /// other thread uses, and there are at most `all` channels.
    pub unsafe fn spread_source<V: Vector>(
        &self,
        place @ (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        Channels { groups, channels }: &Channels,
        (to, points): (*mut V::Real, Points),
        all: usize,
    ) {
        let (square, Correlation { dtype, source, .. }) =
            (self.square::<V>(place, self.size, |_| Kind::Interpolate), &self.correlation);
        let (band, mut margins, is_in_place) = (self.widest_band(), Margins::default(), self.reads_in_place());
        let ([.., down, right], steps) = (self.source.steps, self.steps(self.source.steps));
        for (run, first_tile) in self.runs(cells) {
            for first in channels.clone().step_by(band) {
                let part = Channels { groups: groups.clone(), channels: first..channels.end.min(first + band) };
                let start = match is_in_place {
                    true => source.address(call, *dtype, source.index(groups.start, first, [0; 4])).pointer(),
                    // SAFETY: the patch is sized for a run and a band, and only these loads write it, so `margins`
                    // follows it.
                    false => unsafe {
                        self.source.load::<V>(call, &run, &part, staging.patch.reals(scratch), &mut margins).cast_mut()
                    },
                };
                for (number, [row, column]) in (first_tile..).zip(self.corners(&run)) {
                    for plane in 0..self.planes() {
                        let tile = if is_in_place {
                            let [image, deep, top, left] = run.start;
                            self.source_tile(start, [image, deep, top + row, left + column], plane)
                        } else {
                            let front = self.correlation.entry([0, plane, 0, 0])[1] * self.source.taps[1];
                            square.whole(start.wrapping_add(front + row * down + column * right), steps)
                        };
                        let at = number * points.row + plane * all.next_multiple_of(V::LANES) + first - channels.start;
                        // SAFETY: the source or the patch has the tile in whole vectors, and `at` is in the tile's row.
                        unsafe { square.spread(&tile, (to.add(at), points), part.channels.len()) };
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
        place @ (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        band: &Channels,
        (to, points): (*mut V::Real, Points),
    ) {
        let (square, mut margins) = (self.square::<V>(place, self.outputs, Kind::Evaluate), Margins::default());
        for (run, first_tile) in self.runs(cells) {
            let (tiles, steps) = self.tiles_of(&run, &self.target);
            // SAFETY: the patch is sized for a run of a band, and only these loads write it. It then holds the run's
            // tiles in whole vectors, and each has a row of `to`.
            unsafe {
                let patch =
                    self.target.load::<V>(call, &run, band, staging.patch.reals(scratch), &mut margins).cast_mut();
                for (tile, offset) in (first_tile..).zip(tiles) {
                    square.spread(
                        &square.whole(patch.add(offset), steps),
                        (to.add(tile * points.row), points),
                        band.channels.len(),
                    );
                }
            }
        }
    }

    /// Finishes a band of the target from its sums at the points.
    ///
    /// # Safety
    /// See [`Place`]. At each point, `from` has the band's sums, in whole vectors, for each tile of `cells`. No other
    /// thread uses that part of the target. The finisher is these tiles' own.
    pub unsafe fn collect_target<V: Vector>(
        &self,
        place @ (call, staging, scratch): Place<'_>,
        cells: &Range<usize>,
        band: &Channels,
        (from, points): (*mut V::Real, Points),
        finisher: Option<&Finisher>,
    ) {
        let square = self.square::<V>(place, self.outputs, Kind::Collect);
        let corner = [band.groups.start, band.channels.start];
        if let Some(finish) = self.correlation.finish_in_target(finisher, call, corner, [0; 4]) {
            // SAFETY: the contract is the same, and the tiles gave a finisher.
            return unsafe { self.collect_in_place(call, &square, (cells, band), (from, points), &finish) };
        }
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
                        &square.whole(patch.add(offset), steps),
                        band.channels.len(),
                    );
                }
                self.correlation.finish::<V>(call, &inside, band, &sums, self.correlation.blend(call));
            }
        }
    }

    /// # Safety
    /// As for [`collect_target`](Self::collect_target), with a `finish` from the first pixel of the band.
    unsafe fn collect_in_place<V: Vector>(
        &self,
        call: &Call,
        square: &Square<V>,
        (cells, band): (&Range<usize>, &Channels),
        (from, points): (*mut V::Real, Points),
        finish: &Finish<V::Real>,
    ) {
        let Correlation { dtype, target, slides: [.., height, width], .. } = &self.correlation;
        let start = target.address(call, *dtype, target.index(band.groups.start, band.channels.start, [0; 4]));
        let (start, steps, mut pixels) =
            (start.pointer::<V::Real>(), self.steps(target.axes), [0; MAX_SIZE * MAX_SIZE]);
        for (Block { start: [image, deep, top, left], size }, first_tile) in self.runs_of(self.grid[3], cells) {
            for (number, [row, column]) in (first_tile..).zip(self.corners(&Block { start: [0; 4], size })) {
                let (row, column) = (top + row, left + column);
                let rows = height.target.saturating_sub(row).div_ceil(height.dilation).min(self.outputs[0]);
                let columns = width.target.saturating_sub(column).div_ceil(width.dilation).min(self.outputs[1]);
                let corner = target.index(0, 0, [image, deep, row, column]) - target.offset;
                for down in 0..rows {
                    for (right, pixel) in pixels[down * columns..][..columns].iter_mut().enumerate() {
                        *pixel = corner + down * steps[0] as usize + right * steps[1] as usize;
                    }
                }
                let tile = Tile { corner: start.wrapping_add(corner), steps, inside: [0..rows, 0..columns] };
                // SAFETY: the tile is cut to the target, whose channels are whole vectors, and `pixels` are its own.
                unsafe {
                    square.collect((from.add(number * points.row), points), &tile, band.channels.len());
                    finish.over_rows::<V>(start, &pixels[..rows * columns], band.channels.len());
                }
            }
        }
    }

    /// Transforms some channels of a band of the filter.
    ///
    /// # Safety
    /// See [`Place`], whose staging has taps for [`STAGED_CHANNELS`]. At each point, `to` has a row of
    /// `band_width` for each channel and plane, which no other thread uses.
    pub unsafe fn spread_filter<V: Vector>(
        &self,
        place @ (call, staging, scratch): Place<'_>,
        Channels { groups, channels }: &Channels,
        band: &Range<usize>,
        (to, points): (*mut V::Real, Points),
    ) {
        let (square, taps) = (self.square::<V>(place, self.window(), Kind::Evaluate), staging.taps.reals(scratch));
        for first in channels.clone().step_by(STAGED_CHANNELS) {
            let part = Channels { groups: groups.clone(), channels: first..channels.end.min(first + STAGED_CHANNELS) };
            let next = Channels { channels: part.channels.end..part.channels.end + STAGED_CHANNELS, ..part.clone() };
            let ahead = self.matrix.ahead(call, &next, band.clone());
            let mut fetcher = ahead.over(part.channels.len() * self.planes(), usize::MAX);
            let (windows, steps) = self.windows(part.channels.len());
            // SAFETY: the part fits the staging's taps, and `read` fills their rows up to whole vectors. Each window
            // has a row of `to`.
            unsafe {
                self.matrix.read::<V>(call, &part, band.clone(), taps, self.band_width);
                for (row, offset) in ((first - channels.start) * self.planes()..).zip(windows) {
                    fetcher.step();
                    square.spread(
                        &square.whole(taps.add(offset), steps),
                        (to.add(row * points.row), points),
                        band.len(),
                    );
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
        place: Place<'_>,
        [channels, filters]: [usize; 2],
        (from, points): (*mut V::Real, Points),
        taps: *mut V::Real,
    ) {
        let (square, (windows, steps)) =
            (self.square::<V>(place, self.window(), Kind::Collect), self.windows(channels));
        for (row, offset) in windows.enumerate() {
            // SAFETY: each window is a row of `from` and one channel's plane of `taps`, and a band fits `BAND_BYTES`.
            unsafe {
                square.collect((from.add(row * points.row), points), &square.whole(taps.add(offset), steps), filters)
            };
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

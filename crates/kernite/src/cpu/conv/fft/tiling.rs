//! Choosing the transforms' lengths and the blocks by the cost model, and laying out the workspace for them.

use std::ops::Range;

use super::transform::radices;
use crate::cpu::blocks::{Block, Blocks, Cut, Part, Scratch};
use crate::cpu::conv::Setting;
use crate::cpu::conv::correlation::{Correlation, Operand, Slide};
use crate::cpu::conv::stages::Costs;
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::threads;

/// The longest transform of a whole image, and of a tile.
pub(super) const MAX_LEN: usize = 4096;
const MAX_TILE_LEN: usize = 96;

/// The most tiles in a chunk, and the most input channels in one product.
const MAX_TILES: usize = 128;
const MAX_DEPTH: usize = 64;

/// What the pixels of a task that transforms rows should fit in.
const PATCH_BYTES: usize = 64 << 10;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Setting up one pass of a transform.
const PASS: f64 = 30.0;
/// Moving one complex vector through a pass.
const PASS_VALUE: f64 = 4.0;
/// Its arithmetic, for each unit of the radix.
const PASS_TERM: f64 = 0.6;
/// Folding and twisting one complex vector of a row.
const ROW_VALUE: f64 = 8.0;
/// Moving one complex vector to or from the spectra.
const SPECTRUM_VALUE: f64 = 2.0 * cost::MEMORY;
/// Gathering one complex vector of a column.
const COLUMN_VALUE: f64 = 4.0;
/// The count of forms that it has in a stack.
const FORMS: f64 = 3.0;
/// Moving one form to or from a stack in a core's cache.
const FORM: f64 = 3.0;
/// The count of moves through memory that a form adds if it does not stay there.
const SPILT_MOVES: f64 = 2.0;
/// Setting up one of the products of a stack.
const PRODUCT: f64 = cost::CALL / 2.0;
/// One vector of taps at one frequency, either way.
const TAP: f64 = 4.0;
/// Loading and storing one complex vector of a gradient's rows.
const GRADIENT_ROW: f64 = 4.0 * cost::MEMORY;

/// Tiles along one axis, each transformed at length `len` and giving `valid` outputs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub len: usize,
    valid: usize,
    count: usize,
}

impl Span {
    /// The shortest transform, in multiples of `unit`, for each number of tiles that is worth trying.
    fn choices(slide: Slide, unit: usize, whole: bool) -> Vec<Self> {
        // One tile's windows may wrap round from the padding after the image into that before it.
        let (reach, lead) = (slide.reach(slide.target), (-slide.origin).max(0) as usize);
        let data_end = ((slide.source as isize - slide.origin).max(0) as usize).min(reach);
        let single = data_end.max(reach.saturating_sub(lead)).max(slide.target).max(slide.taps);
        let lengths = if whole { single..MAX_LEN + 1 } else { single.min(2 * slide.taps)..MAX_TILE_LEN + 1 };
        let mut spans: Vec<Self> = Vec::new();
        for len in lengths.filter(|&len| len.is_multiple_of(unit) && radices(len).product::<usize>() == len) {
            let valid = if len >= single { slide.target } else { len + 1 - slide.taps };
            let count = slide.target.div_ceil(valid);
            if spans.last().is_none_or(|last| count < last.count) {
                spans.push(Self { len, valid, count });
            }
            if count == 1 || len > 16 * slide.taps {
                break;
            }
        }
        spans
    }
}

/// Where the tiles lie along one axis of one image: the segments of overlap-save.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segments {
    origin: isize,
    step: usize,
    extent: usize,
    size: usize,
}

impl Segments {
    /// The pixels that `count` tiles from `first` cover.
    fn pixels(&self, first: usize, count: usize) -> Range<usize> {
        let within = |at: usize| (self.origin + at as isize).clamp(0, self.size as isize) as usize;
        within(first * self.step)..within((first + count - 1) * self.step + self.extent)
    }

    /// The places in a tile's transform that hold pixels, and the first one's distance from the pixel `start`.
    pub fn tile(&self, tile: usize, start: usize) -> (Range<usize>, usize) {
        let pixels = self.pixels(tile, 1);
        let lead = (pixels.start as isize - self.origin - (tile * self.step) as isize) as usize;
        if pixels.is_empty() { (0..0, 0) } else { (lead..lead + pixels.len(), pixels.start - start) }
    }
}

/// The source or the target, and the spectra of its rows.
///
/// Those are complex vectors, indexed by frequency, image, tile across, vector of channels, and row.
pub(super) struct Side {
    pub operand: Operand,
    pub channels: usize,
    pub vectors: usize,
    pub segments: [Segments; 2],
    pub spectra: Part,
    pub frequency_pitch: usize,
    /// The most rows and columns of pixels in a chunk.
    sizes: [usize; 2],
    /// The most rows, and vectors of channels, that one task transforms.
    pub band: usize,
    pub width: usize,
}

impl Side {
    fn new(
        operand: Operand,
        channels: usize,
        segments: [Segments; 2],
        chunk: Block,
        Registers { lanes, lane_bytes, .. }: Registers,
        frequencies: usize,
        shared: &mut Scratch,
    ) -> Self {
        let ([images, _, down, across], vectors, vector_bytes) =
            (chunk.size, channels.div_ceil(lanes), lanes * lane_bytes);
        let sizes = [(segments[0], down), (segments[1], across)]
            .map(|(segments, tiles)| segments.size.min((tiles - 1) * segments.step + segments.extent));
        // An odd pitch keeps the frequencies of a row out of each other's cache sets.
        let frequency_pitch = (images * across * sizes[0]).saturating_mul(vectors) | 1;
        let spectra = shared.reserve(frequency_pitch.saturating_mul(frequencies * 2 * vector_bytes));
        let width = Cut::at_most(vectors, if operand.channel == 1 { 4 } else { 1 }, 1).size;
        let bands = (2 * threads::count()).div_ceil(images * vectors.div_ceil(width));
        let band = (PATCH_BYTES / (sizes[1] * width * vector_bytes)).min(sizes[0].div_ceil(bands));
        Self {
            operand,
            channels,
            vectors,
            segments,
            spectra,
            frequency_pitch,
            sizes,
            band: Cut::at_most(sizes[0], band, 1).size,
            width,
        }
    }

    /// The rows and the columns of pixels that a chunk covers.
    pub fn pixels(&self, tiles: &Block) -> [Range<usize>; 2] {
        [0, 1].map(|axis| self.segments[axis].pixels(tiles.start[axis + 2], tiles.size[axis + 2]))
    }

    /// Where the rows of one image, tile across and vector start, within a frequency.
    pub fn column(&self, tiles: &Block, image: usize, across: usize, vector: usize) -> usize {
        ((image * tiles.size[3] + across) * self.vectors + vector) * self.sizes[0]
    }

    fn patch_vectors(&self) -> usize {
        self.band * self.sizes[1] * self.width
    }

    /// The elapsed cost of the rows of a full chunk.
    fn cost(&self, chunk: Block, frequencies: usize, registers: Registers) -> f64 {
        let ([images, _, _, across], [rows, columns]) = (chunk.size, self.sizes);
        let transfer =
            cost::transfer(registers, (self.channels, self.operand.channel), (columns, self.operand.axes[3]));
        let transforms = (across * self.vectors) as f64
            * (transform_cost(frequencies) + frequencies as f64 * (ROW_VALUE + SPECTRUM_VALUE));
        let tasks = images * rows.div_ceil(self.band) * self.vectors.div_ceil(self.width);
        cost::elapsed(tasks, (images * rows) as f64 * (transfer + transforms) + tasks as f64 * cost::CALL)
    }
}

fn transform_cost(len: usize) -> f64 {
    radices(len).map(|radix| PASS + len as f64 * (PASS_VALUE + PASS_TERM * radix as f64)).sum()
}

/// One real matrix for each of the three forms of each frequency down the columns.
pub(super) struct Stack {
    pub part: Part,
    /// The elements between rows, and between matrices.
    pub row: usize,
    pub matrix: usize,
}

pub(super) struct Tiling {
    pub correlation: Correlation,
    pub is_gradient: bool,
    pub registers: Registers,
    /// Down and across.
    pub spans: [Span; 2],
    pub chunks: Blocks,
    pub source: Side,
    pub target: Side,
    /// The vectors of filters that one task takes, and that one product takes.
    pub shares: Cut,
    pub panel: usize,
    /// The input channels of one product.
    pub depths: Cut,
    pub shared: Scratch,
    /// The rows of a filter gradient, still transformed across.
    pub gradient: Part,
    /// The memory of each worker.
    pub own: Scratch,
    pub patch: Part,
    /// The windows of a filter gradient that the patch takes at once.
    pub patch_windows: usize,
    pub sequence: Part,
    /// The left factors, the right factors and the products.
    pub stacks: [Stack; 3],
    pub costs: Costs,
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        self.costs.run
    }

    fn bytes(&self) -> usize {
        self.costs.workspace.saturating_add(self.costs.packed)
    }
}

impl Tiling {
    pub fn choose(setting: &Setting, correlation: &Correlation, is_gradient: bool, whole: bool) -> Option<Self> {
        let (registers, batch) = (setting.registers, correlation.slides[0].target);
        let (down, across) =
            (Span::choices(correlation.slides[2], 1, whole), Span::choices(correlation.slides[3], 2, whole));
        let tiling =
            |spans, tiles, panel, shares| Self::new(correlation, is_gradient, registers, spans, tiles, panel, shares);
        let most_tiles = |[down, across]: [Span; 2]| (batch * down.count * across.count).min(MAX_TILES);
        // First the lengths, with middling blocks, and then the blocks.
        let pairs = down.iter().flat_map(|&down| across.iter().map(move |&across| [down, across]));
        let rough = pairs.flat_map(|spans| {
            [48, 16, 1].map(|tiles| tiling(spans, tiles, 2, threads::count().div_ceil(spans[1].len / 2)))
        });
        let spans = Self::best(rough, setting.limit)?.spans;
        let blocks = cost::halvings(most_tiles(spans))
            .flat_map(|tiles| (1..=registers.count / 8).map(move |panel| (tiles, panel)));
        let shares = cost::halvings(threads::count().min(correlation.filters.div_ceil(registers.lanes)));
        let fine = blocks.flat_map(|(tiles, panel)| shares.clone().map(move |shares| (tiles, panel, shares)));
        Self::best(fine.map(|(tiles, panel, shares)| tiling(spans, tiles, panel, shares)), setting.limit)
    }

    fn new(
        &correlation: &Correlation,
        is_gradient: bool,
        registers: Registers,
        spans: [Span; 2],
        most_tiles: usize,
        panel: usize,
        shares: usize,
    ) -> Self {
        let Correlation { groups, channels, filters, slides, .. } = correlation;
        let (lanes, vector_bytes, frequencies) =
            (registers.lanes, registers.lanes * registers.lane_bytes, spans[1].len / 2);
        let chunks = Blocks::at_most([slides[0].target, 1, spans[0].count, spans[1].count], most_tiles);
        let (chunk, mut shared, mut own) = (chunks.full(), Scratch::default(), Scratch::default());
        let segments = |axis: usize, origin, extent, size| Segments { origin, step: spans[axis].valid, extent, size };
        let read = [0, 1].map(|axis| segments(axis, slides[axis + 2].origin, spans[axis].len, slides[axis + 2].source));
        let written = [0, 1].map(|axis| segments(axis, 0, spans[axis].valid, slides[axis + 2].target));
        let source = Side::new(correlation.source, channels, read, chunk, registers, frequencies, &mut shared);
        let target = Side::new(correlation.target, filters, written, chunk, registers, frequencies, &mut shared);
        let filter_bytes = (target.vectors * slides[2].taps * vector_bytes).saturating_mul(channels);
        let gradient = shared.reserve(if is_gradient { filter_bytes.saturating_mul(2 * frequencies) } else { 0 });

        let shares = Cut::at_most(target.vectors, target.vectors.div_ceil(shares), 1);
        let (panel, depths) = (Cut::at_most(shares.size, panel, 1).size, Cut::at_most(channels, MAX_DEPTH, 1));
        let patch_windows = (PATCH_BYTES / vector_bytes / correlation.taps()).clamp(1, lanes);
        let patch = own.reserve(
            source.patch_vectors().max(target.patch_vectors()).max(patch_windows * correlation.taps()) * vector_bytes,
        );
        let sequence = own.reserve(4 * spans[0].len.max(frequencies) * vector_bytes);
        let (rows, depth) = if is_gradient { (depths.size, chunk.len()) } else { (chunk.len(), depths.size) };
        let stacks = [(chunk.len(), source.vectors), (depth, panel), (rows, panel)].map(|(rows, vectors)| {
            let (matrices, matrix) = (3 * spans[0].len, (rows * vectors) | 1);
            Stack {
                part: own.reserve((matrices * vector_bytes).saturating_mul(matrix)),
                row: vectors * lanes,
                matrix: matrix * lanes,
            }
        });
        let packed = if is_gradient { 0 } else { filter_bytes.saturating_mul(groups * slides[3].taps) };
        let workspace = own.bytes.saturating_mul(threads::count()).saturating_add(shared.bytes);
        let costs = Costs { workspace, packed, ..Costs::default() };
        let mut tiling = Self {
            correlation,
            is_gradient,
            registers,
            spans,
            chunks,
            source,
            target,
            shares,
            panel,
            depths,
            shared,
            gradient,
            own,
            patch,
            patch_windows,
            sequence,
            stacks,
            costs,
        };
        (tiling.costs.run, tiling.costs.pack) = tiling.estimate();
        tiling
    }

    pub fn frequencies(&self) -> usize {
        self.spans[1].len / 2
    }

    /// The costs of a run and of packing.
    fn estimate(&self) -> (f64, f64) {
        let Self { correlation, registers, source, target, shares, depths, .. } = self;
        let (chunk, len, frequencies, lanes) =
            (self.chunks.full(), self.spans[0].len, self.frequencies(), registers.lanes);
        // Stacks that overflow a core's cache make each of their vectors dearer.
        let spilt = (1.0 - cost::own_cache_bytes() as f64 / self.own.bytes as f64).max(0.0);
        let column =
            transform_cost(len) + len as f64 * (COLUMN_VALUE + FORMS * (FORM + SPILT_MOVES * spilt * cost::MEMORY));
        let image_column = |side: &Side| column + SPECTRUM_VALUE * len.min(side.segments[0].extent) as f64;
        let (rows, depth) = if self.is_gradient { (depths.size, chunk.len()) } else { (chunk.len(), depths.size) };
        let product = PRODUCT + registers.product_cost(rows, depth, self.panel * lanes, self.panel * lanes);
        let products = (3 * len * depths.count()) as f64 * product * shares.size as f64 / self.panel as f64;
        let filter_rows = if self.is_gradient {
            GRADIENT_ROW * correlation.slides[2].taps as f64
        } else {
            TAP * correlation.taps() as f64
        };
        let task = (chunk.len() * source.vectors) as f64 * image_column(source)
            + (chunk.len() * shares.size) as f64 * image_column(target)
            + shares.size as f64 * correlation.channels as f64 * (column + filter_rows)
            + products;
        let tasks = frequencies * shares.count();
        let each = cost::elapsed(tasks, tasks as f64 * task)
            + source.cost(chunk, frequencies, *registers)
            + target.cost(chunk, frequencies, *registers);
        let filter_vectors = (target.vectors * correlation.taps()) as f64 * correlation.channels as f64;
        let taps = (
            correlation.channels * correlation.taps(),
            correlation.filter.axes[3].min(correlation.filter.channel).max(1),
        );
        let moving = cost::transfer(*registers, (correlation.filters, correlation.filter.axes[0]), taps);
        let filter = |cost: f64| correlation.groups as f64 * cost::elapsed(target.vectors * correlation.channels, cost);
        let run = correlation.groups as f64 * self.chunks.count() as f64 * each;
        if self.is_gradient {
            (run + filter(moving + TAP * filter_vectors * frequencies as f64), 0.0)
        } else {
            (run, filter(moving))
        }
    }
}

//! Cutting each channel's plane into bands of rows, and where a band's vectors and taps lie in scratch memory.

use std::ops::Range;

use crate::cpu::blocks::{Cut, Part, Scratch};
use crate::cpu::conv::correlation::{Correlation, Operand};
use crate::cpu::conv::depthwise::Stencil;
use crate::cpu::cost::{self, Registers};
use crate::cpu::threads;
use crate::op::conv::Pass;

/// What a band of the source and its results should fit in, to stay in the first-level cache.
const BAND_BYTES: usize = 28 << 10;

/// The most that a window may span, and the longest row.
const MAX_EXTENT: usize = 64;
const MAX_WIDTH: usize = 1 << 14;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Loading and multiplying one tap of a vector of results.
const TAP: f64 = 1.5;
/// Storing that vector.
const RESULT: f64 = 6.0;
/// Setting up the copy of a row.
const ROW: f64 = 20.0;
/// Moving one vector of the source or the results, which is fetched ahead.
const MOVED: f64 = 0.5 * cost::MEMORY;

/// One axis. Results that are `period` apart meet the same taps, at source positions that are `advance` apart.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub stencil: Stencil,
    pub period: usize,
    pub advance: usize,
    /// The least source position that is held, which is 0 or in the padding.
    pub first: isize,
}

impl Side {
    fn new(stencil: Stencil) -> Self {
        let slide = stencil.slide;
        let (period, advance) = if stencil.backward { (slide.step, 1) } else { (1, slide.step) };
        let least = (-slide.position(0, slide.taps - 1)).div_euclid(slide.step as isize);
        Self { stencil, period, advance, first: if stencil.backward { least.min(0) } else { slide.origin } }
    }

    /// The source positions to hold for `results`.
    fn held(&self, results: usize) -> usize {
        let Stencil { slide, backward } = self.stencil;
        let last = (results - 1 + slide.origin.unsigned_abs()) / slide.step;
        if backward { last + 1 + self.first.unsigned_abs() } else { slide.reach(results) }
    }

    /// Each tap that `result` meets, and the place among the held positions where it does.
    fn taps(&self, result: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let met = move |tap| Some((tap, (self.stencil.meeting(result, tap)? - self.first) as usize));
        (0..self.stencil.slide.taps).filter_map(met)
    }
}

/// The results of a band that meet the same taps, as vectors. Offsets count elements.
pub(super) struct Class {
    /// The band's first row of this class.
    pub row: usize,
    pub sources: Vec<usize>,
    pub results: Vec<usize>,
    /// Its part of [`Bands::tap_sources`] and [`Bands::tap_weights`].
    pub taps: Range<usize>,
}

pub(super) struct Bands {
    /// The forward pass, with the source and the target exchanged for the data gradient.
    pub correlation: Correlation,
    pub registers: Registers,
    pub high: Side,
    pub wide: Side,
    pub rows: Cut,
    pub held_rows: usize,
    /// A held row is a run of this length for each of the `wide.advance` phases of its columns.
    pub run: usize,
    /// The vectors in one row of a class.
    pub vectors: usize,
    /// For the filter's gradient, the tasks that share one channel.
    pub splits: Option<usize>,
    pub scratch: Scratch,
    /// The source, the weights or their sums, the classes of columns before they are interleaved, and the results.
    pub parts: [Part; 4],
    pub classes: Vec<Class>,
    pub tap_sources: Vec<usize>,
    pub tap_weights: Vec<usize>,
}

impl Bands {
    pub fn new(forward: &Correlation, pass: Pass, registers: Registers) -> Option<Self> {
        let (Correlation { source, target, slides: [batch, deep, high, wide], .. }, lanes) =
            (*forward, registers.lanes);
        let is_plane = |image: Operand, width: usize| image.axes[3] == 1 && image.axes[2] == width;
        let fits = forward.is_wide()
            && [forward.channels, forward.filters, deep.source, deep.target, deep.taps] == [1; 5]
            && deep.origin == 0
            && is_plane(source, wide.source)
            && is_plane(target, wide.target)
            && [high, wide].iter().all(|slide| slide.step <= 2 && slide.reach(1) <= MAX_EXTENT)
            && wide.source.max(wide.target) <= MAX_WIDTH
            && high.origin.unsigned_abs() <= MAX_EXTENT;
        if !fits {
            return None;
        }
        let backward = pass == Pass::BackwardData;
        let correlation = if backward { Correlation { source: target, target: source, ..*forward } } else { *forward };
        let [high, wide] = [high, wide].map(|slide| Side::new(Stencil { slide, backward }));
        let (height, width) = (high.stencil.results(), wide.stencil.results());
        let vectors = width.div_ceil(wide.period).div_ceil(lanes);
        let columns = wide.held(vectors * lanes * wide.period).max(wide.stencil.sources() + wide.first.unsigned_abs());
        // Whole vectors are stored, from any start.
        let run = (columns.div_ceil(wide.advance) + lanes).next_multiple_of(lanes);

        let row_bytes = (run * wide.advance * high.advance / high.period + width) * registers.lane_bytes;
        let shared_out = height.div_ceil((4 * threads::count()).div_ceil(batch.target * forward.groups));
        let rows = Cut::at_most(height, (BAND_BYTES / row_bytes).min(shared_out).max(8), high.period);
        let (held_rows, padded) = (high.held(rows.size), rows.size * vectors * lanes);
        let lens = [held_rows * run * wide.advance, forward.taps() * lanes, padded * wide.period, rows.size * width];
        let mut scratch = Scratch::default();
        let parts = lens.map(|len| scratch.reserve(len * registers.lane_bytes));
        let splits = (pass == Pass::BackwardFilter)
            .then(|| (8 * threads::count()).div_ceil(forward.groups).min(batch.target * rows.count()));
        let (classes, tap_sources, tap_weights) = Default::default();
        let mut bands = Self {
            correlation,
            registers,
            high,
            wide,
            rows,
            held_rows,
            run,
            vectors,
            splits,
            scratch,
            parts,
            classes,
            tap_sources,
            tap_weights,
        };
        (0..high.period * wide.period).for_each(|class| bands.add_class(class / wide.period, class % wide.period));
        Some(bands)
    }

    fn add_class(&mut self, row: usize, column: usize) {
        let (&Self { high, wide, run, vectors, .. }, lanes) = (&*self, self.registers.lanes);
        let (pitch, width, first_tap) = (run * wide.advance, wide.stencil.results(), self.tap_sources.len());
        for (down, held_row) in high.taps(row) {
            for (along, held) in wide.taps(column) {
                self.tap_sources.push(held_row * pitch + held % wide.advance * run + held / wide.advance);
                self.tap_weights.push(self.correlation.filter.index(0, 0, self.correlation.entry([0, 0, down, along])));
            }
        }
        let (mut sources, mut results) = (Vec::new(), Vec::new());
        for (index, row) in (row..self.rows.size).step_by(high.period).enumerate() {
            for start in (0..vectors).map(|vector| vector * lanes) {
                // A row's last vector overlaps the one before, which is quicker than a mask.
                let is_final = wide.period == 1 && self.splits.is_none();
                let start = if is_final { start.min(width.saturating_sub(lanes)) } else { start };
                sources.push(index * high.advance * pitch + start);
                results
                    .push(start + if is_final { row * width } else { (row * wide.period + column) * vectors * lanes });
            }
        }
        self.classes.push(Class { row, sources, results, taps: first_tap..self.tap_sources.len() });
    }

    /// The bands of one channel.
    pub fn per_channel(&self) -> usize {
        self.correlation.slides[0].target * self.rows.count()
    }

    pub fn items(&self) -> usize {
        self.correlation.groups * self.per_channel()
    }

    pub fn tasks(&self) -> usize {
        self.splits.map_or(self.items().min(8 * threads::count()), |splits| splits * self.correlation.groups)
    }

    /// The first source row that is held for a band. It may lie in the padding.
    pub fn top(&self, rows: &Range<usize>) -> isize {
        self.high.first + (rows.start / self.high.period * self.high.advance) as isize
    }

    pub fn cost(&self) -> f64 {
        let product =
            |class: &Class| cost::CALL + class.sources.len() as f64 * (TAP * class.taps.len() as f64 + RESULT);
        let source = self.held_rows * self.wide.stencil.sources().div_ceil(self.registers.lanes);
        let moved = (source + self.rows.size * self.vectors * self.wide.period) as f64;
        let band = self.classes.iter().map(product).sum::<f64>() + ROW * self.held_rows as f64;
        cost::elapsed(self.tasks(), self.items() as f64 * (cost::CALL + band + MOVED * moved))
    }
}

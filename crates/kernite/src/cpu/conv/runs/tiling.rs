//! Cutting the ten indices into tasks and tiles, by a descent on the cost model.

use std::array::from_fn;
use std::ops::Range;

use super::form::{FILTER, Form, GROUP, INDICES, LANE, ROW, Sizes, Staged, has, run};
use crate::cpu::blocks::{Cut, Part, Scratch};
use crate::cpu::conv::correlation::Slide;
use crate::cpu::conv::partials::ADDING;
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::gemm::runs::{ACROSS, ALONG, Entry, IMAGE, tile};
use crate::cpu::threads;
use crate::op::nest::Axis;

/// What a worker's scratch memory may come to, to stay in its core's cache.
const SCRATCH_BYTES: usize = cost::BUFFER_BYTES * 3 / 2;

/// Trimming a tile, laying it out and setting up its transfers.
const TILE: f64 = 12.0 * cost::CALL;

/// Writing one entry of a table.
const ENTRY: f64 = 8.0;

/// The longest side of a tile.
const MAX_SIZE: usize = 1 << 16;

/// A round of trading one size for another takes about this long, so it is only worth it for a longer run.
const TRADE_COST: f64 = 2e6;

/// The tiles along each side of an axis that an estimate looks at.
const SAMPLES: usize = 5;

/// The sizes of a tile, and then the extent of a task's region of the input.
type Choice = [usize; INDICES + 3];

pub(super) struct Tiling {
    pub form: Form,
    pub registers: Registers,
    choice: Choice,
    /// What a task takes of each index and then of each spatial axis of the input.
    pub cells: [Cut; INDICES + 3],
    /// The tasks that share the tiles of one cell. If there are several, their sums are shared too.
    pub splits: usize,
    pub sums: Staged,
    /// A whole number of vectors.
    pub sums_len: usize,
    pub scratch: Scratch,
    /// Each matrix of a tile, and the sums.
    pub parts: [Part; 4],
    pub tables: Part<Entry>,
    cost: f64,
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn bytes(&self) -> usize {
        let shared = if self.splits > 1 { self.tasks().saturating_mul(self.registers.lane_bytes) } else { 0 };
        self.own_bytes().saturating_add(shared.saturating_mul(self.sums_len))
    }
}

impl Tiling {
    /// Halves whichever size gains the most until the scratch memory fits, and then trades sizes for each other.
    pub fn search(form: &Form, registers: Registers, limit: usize) -> Option<Self> {
        let (lens, free) = (lens(form), if form.written == IMAGE { INDICES + 3 } else { INDICES });
        let excess = |tiling: &Self| {
            let ratio = |bytes: usize, most: usize| bytes as f64 / most.max(1) as f64;
            ratio(tiling.scratch.bytes, SCRATCH_BYTES).max(ratio(tiling.bytes(), limit)).max(1.0)
        };
        // The choice with one size at `most` or a little under, if that is a change.
        let resized = |mut choice: Choice, index: usize, most: usize| {
            let unit = if most >= registers.lanes { registers.lanes } else { 1 };
            let size = Cut::at_most(lens[index], most.min(MAX_SIZE), unit).size;
            (std::mem::replace(&mut choice[index], size) != size).then_some(choice)
        };
        let halved = |choice: Choice, index: usize| {
            let half = choice[index].div_ceil(2);
            let most = if half >= registers.lanes { half.next_multiple_of(registers.lanes) } else { half };
            resized(choice, index, most.min(choice[index] - 1).max(1))
        };
        let cheapest = |choices: &mut dyn Iterator<Item = Choice>, score: &dyn Fn(&Self) -> f64| {
            let tilings = choices.map(|choice| Self::new(form, registers, choice));
            tilings.min_by(|a, b| score(a).total_cmp(&score(b)))
        };

        let whole = from_fn(|index| if index < free { lens[index].min(MAX_SIZE) } else { lens[index] });
        let mut best = Self::new(form, registers, whole);
        while excess(&best) > 1.0 {
            let mut smaller = (0..free).filter_map(|index| halved(best.choice, index));
            best = cheapest(&mut smaller, &|tiling| tiling.cost * excess(tiling))?;
        }
        let fitting = |tiling: &Self| if excess(tiling) > 1.0 { f64::INFINITY } else { tiling.cost };
        let mut effort = TRADE_COST;
        loop {
            let choice = best.choice;
            let halvings = |choice: Choice| (0..free).filter_map(move |index| halved(choice, index));
            let mut next = cheapest(&mut halvings(choice), &fitting).filter(|next| fitting(next) < best.cost);
            if next.is_none() && best.cost > effort {
                let doubled = (0..free).filter_map(|index| resized(choice, index, 2 * choice[index]));
                let mut trades = doubled.flat_map(|larger| std::iter::once(larger).chain(halvings(larger)));
                next = cheapest(&mut trades, &fitting).filter(|next| fitting(next) < 0.99 * best.cost);
                effort += TRADE_COST;
            }
            match next {
                Some(next) => best = next,
                None => return Some(best),
            }
        }
    }

    fn new(form: &Form, registers: Registers, choice: Choice) -> Self {
        let (Registers { lanes, lane_bytes, .. }, lens) = (registers, lens(form));
        let is_cut = |index: usize| match form.written {
            IMAGE => [GROUP, ROW, LANE].contains(&index) || index >= INDICES,
            matrix => index < INDICES && has(matrix, index),
        };
        let cells: [_; INDICES + 3] =
            from_fn(|index| Cut { len: lens[index], size: if is_cut(index) { choice[index] } else { lens[index] } });
        let (mut tile, extent): (Sizes, _) = (from_fn(|index| choice[index]), from_fn(|axis| choice[INDICES + axis]));
        let sums = form.sums(tile, extent, lane_bytes);

        // The tiles that have work, and the sizes of a typical one.
        let mut typical = tile.map(|size| size as f64);
        let mut tiles = 1.0;
        for index in [GROUP, FILTER, ROW, LANE] {
            let count = lens[index].div_ceil(tile[index]) as f64;
            (tiles, typical[index]) = (tiles * count, lens[index] as f64 / count);
        }
        for (axis, slide) in form.slides.iter().enumerate() {
            let (rows, lanes) = (ROW + 1 + axis, LANE + 1 + axis);
            // No tile is larger than what meets one region.
            let reach = |other: usize, step: usize| extent[axis] - 1 + (other - 1) * step;
            tile[rows] = tile[rows].min(reach(tile[lanes], slide.dilation) / slide.step + 1);
            tile[lanes] = tile[lanes].min(reach(tile[rows], slide.step) / slide.dilation + 1);
            let (count, sizes) = sample(slide, cells[INDICES + axis], [choice[rows], choice[lanes]]);
            (tiles, typical[rows], typical[lanes]) = (tiles * count, sizes[0], sizes[1]);
        }

        let (mut scratch, sums_len) = (Scratch::default(), sums.capacity(lanes).div_ceil(lanes).saturating_mul(lanes));
        let held = |matrix| match matrix == IMAGE || matrix != form.written {
            true => form.staged(matrix, tile, lane_bytes).capacity(lanes),
            false => 0,
        };
        let held = [held(IMAGE), held(ALONG), held(ACROSS), sums_len];
        let parts = held.map(|len| scratch.reserve(len.saturating_mul(lane_bytes)));
        let points = |first: usize| tile[first..first + 4].iter().fold(1usize, |all, &size| all.saturating_mul(size));
        // Staggering can part runs that would otherwise join, so only the innermost index counts as one.
        let inner = form.run_order().iter().find(|&&index| choice[index] > 1).map_or(1, |&index| tile[index]);
        let entries =
            points(ROW).saturating_add(tile[FILTER]).saturating_add(points(LANE).div_ceil(inner.min(lanes / 2)));
        let tables = scratch.reserve(entries.saturating_mul(size_of::<Entry>()));

        let mut tiling = Self {
            form: *form,
            registers,
            choice,
            cells,
            splits: 1,
            sums,
            sums_len,
            scratch,
            parts,
            tables,
            cost: 0.0,
        };
        let cells = tiling.tasks();
        tiling.splits = threads::count().div_ceil(cells).min((tiles / cells as f64) as usize).max(1);
        tiling.cost = tiling.estimate(tiles, typical);
        tiling
    }

    fn estimate(&self, tiles: f64, typical: [f64; INDICES]) -> f64 {
        let (Self { form, registers, sums, .. }, tasks) = (self, self.tasks() as f64);
        let sizes = typical.map(|size| (size.round() as usize).max(1));
        let rounding: f64 = typical.iter().zip(sizes).map(|(exact, rounded)| exact / rounded as f64).product();
        let staged = [IMAGE, ALONG, ACROSS].map(|matrix| form.staged(matrix, sizes, registers.lane_bytes));
        let points = |first: usize| sizes[first..first + 4].iter().map(|&size| size as f64).product::<f64>();
        let (run, _) = run(form, &sizes, &staged[IMAGE], &staged[ALONG]);
        let vectors = points(LANE) / run as f64 * run.div_ceil(registers.lanes) as f64;
        let products = tile(form.written, [sizes[FILTER] as f64, points(ROW), vectors]).1;
        // Tables are kept while tiles have the same sizes, which trimming changes.
        let is_trimmed = form.written == IMAGE || form.slides.iter().any(Slide::has_padding);
        let tables = ENTRY * (points(ROW) + vectors) * if is_trimmed { 1.0 } else { (2.0 * tasks / tiles).min(1.0) };
        let each = TILE + tables + sizes[GROUP] as f64 * (cost::CALL + products * rounding);

        let moving = |block: &Staged, tensor: Sizes, is_far: bool| {
            let axes =
                from_fn(|index| Axis { size: block.sizes[index], strides: [block.strides[index], tensor[index]] });
            cost::block::<INDICES>(*registers, axes, is_far)
        };
        let clearing = |block: &Staged| 1.5 * block.len as f64 / registers.lanes as f64;
        let mut total = tiles * each + tasks * (TILE + clearing(sums));
        for (matrix, block) in staged.iter().enumerate() {
            let is_piece = |index: usize| has(matrix, index) && self.choice[index] < self.cells[index].size;
            let loads = if (0..INDICES).any(is_piece) { tiles } else { tasks.min(tiles) };
            let is_far = cost::is_far(*registers, form.len(matrix));
            total += match (matrix, form.written) {
                (IMAGE, IMAGE) => {
                    let each = clearing(block) + 2.0 * moving(block, form.stepped(sums.strides), false);
                    each * tiles / form.sizes[FILTER].div_ceil(self.choice[FILTER]) as f64
                }
                (IMAGE, _) if form.slides.iter().any(Slide::has_padding) => {
                    loads * (clearing(block) + moving(block, block.tensor, is_far))
                }
                (_, written) if written == matrix => 0.0,
                _ => loads * moving(block, block.tensor, is_far),
            };
        }
        let cells = self.tasks() / self.splits;
        let writing = cells as f64 * 1.5 * moving(sums, sums.tensor, true);
        if self.splits == 1 {
            return cost::elapsed(cells, total + writing);
        }
        let adding = cost::elapsed(threads::count(), ADDING * tasks * (sums.len / registers.lanes) as f64);
        cost::elapsed(self.tasks(), total) + adding + cost::elapsed(cells, writing)
    }

    pub fn tile(&self) -> Sizes {
        from_fn(|index| self.choice[index])
    }

    pub fn tasks(&self) -> usize {
        self.cells.iter().fold(self.splits, |tasks, cut| tasks.saturating_mul(cut.count()))
    }

    /// Where the shared sums start in the workspace.
    pub fn own_bytes(&self) -> usize {
        self.scratch.bytes.saturating_mul(cost::workers(self.tasks()))
    }
}

fn lens(form: &Form) -> Choice {
    from_fn(|index| if index < INDICES { form.sizes[index] } else { form.slides[index - INDICES].source })
}

/// How many tiles of `sizes` have work along one axis, and their mean sizes once trimmed, from a sample of them.
fn sample(slide: &Slide, regions: Cut, sizes: [usize; 2]) -> (f64, [f64; 2]) {
    let spread = |range: &Range<usize>, size: usize, most: usize| {
        let (cut, start) = (Cut { len: range.len(), size }, range.start);
        let taken = cut.count().min(most);
        let piece = move |index: usize| cut.get((2 * index + 1) * cut.count() / (2 * taken));
        let pieces = (0..taken).map(piece).map(move |piece| start + piece.start..start + piece.end);
        (pieces, cut.count() as f64 / taken as f64)
    };
    let (mut count, mut rows, mut area) = (0.0, 0.0, 0.0);
    let (regions, region_weight) = spread(&(0..regions.len), regions.size, 3);
    for slide in regions.map(|region| slide.cropped(&region)) {
        let Some(live) = slide.live(&(0..slide.target), &(0..slide.taps)) else { continue };
        let (row_pieces, row_weight) = spread(&live.0, sizes[0], SAMPLES);
        for piece in row_pieces {
            let Some(live) = slide.live(&piece, &live.1) else { continue };
            let (lane_pieces, lane_weight) = spread(&live.1, sizes[1], 3);
            for (across, along) in lane_pieces.filter_map(|lanes| slide.live(&piece, &lanes)) {
                let weight = region_weight * row_weight * lane_weight;
                count += weight;
                rows += weight * across.len() as f64;
                area += weight * across.len() as f64 * along.len() as f64;
            }
        }
    }
    // Work that the sample missed is taken to be spread evenly.
    let whole = |len: usize, size: usize| len.div_ceil(size) as f64;
    match count > 0.0 {
        true => (count, [rows / count, area / rows]),
        false => (whole(slide.target, sizes[0]) * whole(slide.taps, sizes[1]), sizes.map(|size| size as f64)),
    }
}

//! The filter gradient. Rows are filters, columns one tap's channels, and the depth a grid's positions.
//!
//! A position of a block's first half is paired with its like in the second, so that a tap is still a plain offset.

use std::array::from_fn;

use super::caching_factor;
use super::grid::{Grid, Room};
use crate::DType;
use crate::backend::{Address, Arg, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Cut, Part, Scratch, row_major, staggered, unravel};
use crate::cpu::conv::correlation::Correlation;
use crate::cpu::conv::partials::{ADDING, add_up};
use crate::cpu::conv::{Costs, Setting, Stage};
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::gemm::pairs::{Line, Multiplier, SIDE, Square, TILE, paired};
use crate::cpu::simd::Vector;
use crate::cpu::simd::avx512::Singles;
use crate::cpu::threads::{self, parallel_for, share};
use crate::cpu::transfer::{AXES, write};
use crate::op::nest::Axis;

const MOST_PIXELS: usize = 2048;
/// Of a task's filters, and of its channels.
const MOST_PANELS: usize = 8;

// In the units of `cost`.
const BLOCK: f64 = 8.0 * cost::CALL;
/// Pairing a line, and doing that and turning it.
const PAIRED_LINE: f64 = 6.0;
const TURNED_LINE: f64 = 12.0;
/// Fetching a square of sums to add to.
const ADDED_SQUARE: f64 = 250.0;

#[derive(Clone, Copy)]
struct Tiling {
    groups: usize,
    blocks: Blocks,
    filters: Cut,
    channels: Cut,
    splits: usize,
    source: Grid,
    gradient: Grid,
    cost: f64,
}

struct Parts {
    source: Room,
    gradient: Room,
    left: Part<Line>,
    right: Part<Line>,
    sums: Part<f32>,
}

struct FilterGradient {
    correlation: Correlation,
    multiplier: Multiplier,
    tiling: Tiling,
    /// The offset of each step in a panel of the gradient.
    steps: Vec<usize>,
    entries: Vec<(usize, usize)>,
}

pub(super) fn plan(setting: &Setting, correlation: &Correlation, multiplier: Multiplier) -> Option<Box<dyn Stage>> {
    let cuts = |len: usize| {
        cost::halvings(len.div_ceil(SIDE).min(MOST_PANELS)).map(move |it| Cut::at_most(len, it * SIDE, SIDE))
    };
    let mut tilings = Vec::new();
    for pixels in cost::halvings(correlation.pixels().min(MOST_PIXELS)).take(5) {
        let blocks = Blocks::at_most(correlation.sizes(), pixels);
        for (filters, channels) in
            cuts(correlation.filters).flat_map(|it| cuts(correlation.channels).map(move |channels| (it, channels)))
        {
            let Some(source) = Grid::of_source(correlation, blocks.full().size, channels.size) else { continue };
            let gradient = source.beside(correlation, blocks.full().size, filters.size);
            let whole = Tiling {
                groups: correlation.groups,
                blocks,
                filters,
                channels,
                splits: 1,
                source,
                gradient,
                cost: 0.0,
            };
            let filling = threads::count().div_ceil(whole.cell_count());
            for splits in [1, filling, threads::count()] {
                let tiling = Tiling { splits: splits.min(blocks.count()), ..whole };
                tilings.push(tiling.costed(correlation, multiplier, setting.registers));
            }
        }
    }
    let tiling = Tiling::best(tilings.into_iter(), setting.limit)?;
    let steps = (0..tiling.source.positions).step_by(SIDE).collect();
    let entries = tiling.source.entries().collect();
    Some(Box::new(FilterGradient { correlation: *correlation, multiplier, tiling, steps, entries }))
}

impl Tiling {
    /// The parts of the filter.
    fn cells(&self) -> [usize; 3] {
        [self.groups, self.filters.count(), self.channels.count()]
    }

    fn cell_count(&self) -> usize {
        self.cells().iter().product()
    }

    fn tasks(&self) -> usize {
        self.splits * self.cell_count()
    }

    /// Of a filter's sums, which have each entry's chunks in turn.
    fn pitch(&self) -> usize {
        staggered(self.source.taps() * self.source.chunks() * SIDE, size_of::<f32>())
    }

    fn sums_len(&self) -> usize {
        self.filters.size.next_multiple_of(SIDE) * self.pitch()
    }

    /// Of the pairs of 16 channels in one plane.
    fn paired_lines(&self) -> usize {
        (self.source.positions.next_multiple_of(SIDE) / 2 + self.source.reach) | 1
    }

    fn scratch(&self) -> (Scratch, Parts) {
        let (mut scratch, Self { source, gradient, .. }) = (Scratch::default(), self);
        let parts = Parts {
            source: source.reserve(&mut scratch),
            gradient: gradient.reserve(&mut scratch),
            left: scratch.reserve(gradient.chunks() * source.positions.next_multiple_of(SIDE) * size_of::<Line>()),
            right: scratch.reserve(source.chunks() * source.planes() * 2 * self.paired_lines() * size_of::<Line>()),
            sums: scratch.reserve(if self.splits == 1 { self.sums_len() * size_of::<f32>() } else { 0 }),
        };
        (scratch, parts)
    }

    /// What the workers have, after which come the sums that they share.
    fn own_bytes(&self) -> usize {
        self.scratch().0.bytes.saturating_mul(cost::workers(self.tasks()))
    }

    /// From the sums of so many filters and channels to the filter.
    fn axes(&self, correlation: &Correlation, filters: usize, channels: usize) -> [Axis<2>; AXES] {
        let (filter, mut pitches) = (correlation.filter, row_major(self.source.window(), self.source.chunks() * SIDE));
        pitches[3] = self.source.folded.unwrap_or(pitches[3]);
        from_fn(|axis| match axis {
            0 => Axis { size: filters, strides: [self.pitch(), filter.axes[0]] },
            4 => Axis { size: channels, strides: [1, filter.channel] },
            5 => Axis { size: 1, strides: [0; 2] },
            _ => Axis { size: correlation.slides[axis].taps, strides: [pitches[axis], filter.axes[axis]] },
        })
    }

    fn costed(self, correlation: &Correlation, multiplier: Multiplier, registers: Registers) -> Self {
        let Self { source, gradient, filters, channels, splits, .. } = self;
        let (steps, squares) = (source.positions.div_ceil(SIDE), source.taps() * source.chunks());
        let columns = if source.folded.is_some() { SIDE } else { channels.size.min(SIDE) };
        let multiplying = squares as f64
            * (multiplier.cost([filters.size, columns], steps) + ADDED_SQUARE * gradient.chunks() as f64);
        let pairing = PAIRED_LINE * (source.chunks() * source.planes() * 2 * self.paired_lines()) as f64
            + TURNED_LINE * (gradient.chunks() * steps * SIDE) as f64;
        let block = BLOCK + source.cost(registers) + gradient.cost(registers) + pairing + multiplying;
        let shared_sums = if splits > 1 { self.sums_len() * size_of::<f32>() } else { 0 };
        let bytes = self.scratch().0.bytes + shared_sums + source.image_bytes() + gradient.image_bytes();
        let task = self.blocks.count().div_ceil(splits) as f64 * block * caching_factor(bytes);
        let writing = cost::block(registers, self.axes(correlation, filters.size, channels.size), true);
        let adding = ADDING * (splits - 1) as f64 * (self.sums_len() / TILE) as f64;
        let cells = self.cell_count();
        let cost = cost::elapsed(self.tasks(), self.tasks() as f64 * task)
            + cost::elapsed(cells, cells as f64 * (writing + adding));
        Self { cost, ..self }
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn bytes(&self) -> usize {
        let shared = if self.splits > 1 { self.tasks().saturating_mul(self.sums_len() * size_of::<f32>()) } else { 0 };
        self.own_bytes().saturating_add(shared)
    }
}

impl Stage for FilterGradient {
    fn costs(&self) -> Costs {
        Costs { run: self.tiling.cost, workspace: self.tiling.bytes(), ..Costs::default() }
    }

    unsafe fn run(&self, call: &Call) {
        let (tiling, (scratch, parts), cells) = (&self.tiling, self.tiling.scratch(), self.tiling.cell_count());
        let shared = call.workspace.plus(tiling.own_bytes());
        let shared_sums = |task: usize| shared.pointer::<f32>().wrapping_add(task * tiling.sums_len());
        parallel_for(tiling.tasks(), |task, worker| {
            let own = scratch.of(worker, call.workspace);
            let sums = if tiling.splits == 1 { parts.sums.within(own) } else { shared_sums(task) };
            let (cell, blocks) = (self.cell(task % cells), share(tiling.blocks.count(), tiling.splits, task / cells));
            // SAFETY: the contract is the same, there is a multiplier, and `Tiling::bytes` counts scratch memory for
            // each worker and, if they are shared, sums for each task.
            unsafe {
                for block in blocks.clone() {
                    let next = tiling.blocks.get((block + 1) % tiling.blocks.count());
                    self.add_block(
                        call,
                        [&tiling.blocks.get(block), &next],
                        &cell,
                        (&parts, own),
                        (sums, block > blocks.start),
                    );
                }
                if tiling.splits == 1 {
                    self.write(call, &cell, sums);
                }
            }
        });
        if tiling.splits > 1 {
            // SAFETY: each split has the sums of all cells, which are whole vectors.
            unsafe { add_up::<Singles>(shared, cells * tiling.sums_len(), tiling.splits) };
            // SAFETY: the first split now has each cell's whole sums.
            parallel_for(cells, |cell, _| unsafe { self.write(call, &self.cell(cell), shared_sums(cell)) });
        }
    }
}

impl FilterGradient {
    /// The source's channels and the gradient's.
    fn cell(&self, cell: usize) -> [Channels; 2] {
        let [group, filters, channels] = unravel(cell, self.tiling.cells());
        let ranges = [self.tiling.channels.get(channels), self.tiling.filters.get(filters)];
        ranges.map(|channels| Channels { groups: group..group + 1, channels })
    }

    /// # Safety
    /// The filter is valid in `call`, `sums` are the cell's, and no other thread writes it.
    unsafe fn write(&self, call: &Call, [source, gradient]: &[Channels; 2], sums: *const f32) {
        let filter = &self.correlation.filter;
        let first = filter.index(source.groups.start, source.channels.start, [gradient.channels.start, 0, 0, 0]);
        let target = Arg { address: filter.address(call, DType::BF16, first), ..call.args[filter.slot] };
        let axes = self.tiling.axes(&self.correlation, gradient.channels.len(), source.channels.len());
        // SAFETY: the axes are the cell's.
        unsafe { write::<Singles>(sums, DType::BF16, target, axes) }
    }

    /// Sets a cell's sums to those over a block, or adds to them, and meanwhile fetches the next.
    ///
    /// # Safety
    /// As for [`Stage::run`], with a multiplier present. The scratch memory is as `Tiling::scratch` lays it out, and is
    /// this thread's alone, as the sums are.
    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
    unsafe fn add_block(
        &self,
        call: &Call,
        [block, next]: [&Block; 2],
        [channels, filters]: &[Channels; 2],
        (parts, scratch): (&Parts, Address),
        (sums, adds): (*mut f32, bool),
    ) {
        let Tiling { source, gradient, .. } = &self.tiling;
        let (steps, paired_lines) = (source.positions_of(block).div_ceil(SIDE), self.tiling.paired_lines());
        let (half, left, right) = (steps * TILE, parts.left.within(scratch), parts.right.within(scratch));
        let (chunks, panels) = (source.chunks_of(channels.channels.len()), filters.channels.len().div_ceil(SIDE));
        // SAFETY: the grids were made for full blocks and cells. Each plane has lines for both halves and their taps,
        // and the operands have room for their pairs.
        unsafe {
            source.stage(call, block, channels, &parts.source, scratch);
            for plane in 0..chunks * source.planes() {
                let (from, to) =
                    (parts.source.lines.within(scratch).add(plane * source.lines), right.add(2 * plane * paired_lines));
                for line in 0..half + source.reach {
                    [*to.add(line), *to.add(paired_lines + line)] = paired(*from.add(line), *from.add(half + line));
                }
            }
            gradient.stage(call, block, filters, &parts.gradient, scratch);
            for square in 0..panels * steps {
                let from =
                    parts.gradient.lines.within(scratch).add(square / steps * gradient.lines + square % steps * TILE);
                for side in 0..2 {
                    let mut tile = [Singles::zero(); TILE];
                    for (line, row) in tile.iter_mut().enumerate() {
                        *row = Singles::load(paired(*from.add(line), *from.add(half + line)).as_ptr().add(side).cast());
                    }
                    Singles::transpose(&mut tile);
                    left.add(square * SIDE + side * TILE).cast::<[Singles; TILE]>().write(tile);
                }
            }
        }

        let ahead = source.ahead(call, next, channels).and(gradient.ahead(call, next, filters));
        let strips = self.multiplier.strips(filters.channels.len());
        let mut images = ahead.over(strips * chunks * self.entries.len() * steps, 32);
        let (pitch, values) =
            (self.tiling.pitch(), if source.folded.is_some() { chunks * SIDE } else { channels.channels.len() });
        // SAFETY: a task calls no other.
        let claim = unsafe { self.multiplier.claim() };
        for panel in 0..panels {
            for chunk in 0..chunks {
                for (entry, &(plane, offset)) in self.entries.iter().enumerate() {
                    let square = Square {
                        size: [SIDE.min(filters.channels.len() - panel * SIDE), SIDE.min(values - chunk * SIDE)],
                        left: left.wrapping_add(panel * steps * SIDE),
                        steps: &self.steps[..steps],
                        right: right.wrapping_add(2 * (chunk * source.planes() + plane) * paired_lines + offset),
                        right_step: TILE,
                        right_half: paired_lines,
                        sums: sums.wrapping_add(panel * SIDE * pitch + (entry * source.chunks() + chunk) * SIDE),
                        pitch,
                        adds,
                    };
                    // SAFETY: both operands are paired, and the sums have whole squares.
                    unsafe { claim.multiply(&square, (&mut images, &mut Ahead::NOTHING.over(0, 0))) };
                }
            }
        }
    }
}

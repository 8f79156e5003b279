//! The forward pass and the data gradient. Rows are a grid's positions, and columns a panel of the filter.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::mem::MaybeUninit;

use super::caching_factor;
use super::grid::{Grid, Room};
use crate::DType;
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Cut, Part, Scratch, row_major, unravel};
use crate::cpu::conv::correlation::{Correlation, Operand};
use crate::cpu::conv::sums::Sums;
use crate::cpu::conv::{Costs, Setting, Stage};
use crate::cpu::cost::{self, Estimate, Registers};
use crate::cpu::gemm::pairs::{Line, Multiplier, SIDE, Square, TILE, first_values, narrow};
use crate::cpu::simd::avx512::Singles;
use crate::cpu::threads::parallel_for;
use crate::cpu::transfer::read;
use crate::op::nest::Axis;

const MOST_PIXELS: usize = 2048;
const MOST_STEPS: usize = 1 << 16;
/// The filter's entries and channels that are packed at a time.
const PACKED_ROWS: usize = 256;

// In the units of `cost`.
const TASK: f64 = 8.0 * cost::CALL;
/// Rounding a row of sums straight into the target.
const STORED_ROW: f64 = 8.0;
/// Packing one channel of one entry of a panel.
const PACKED_ROW: f64 = 22.0;
/// A line of the filter from beyond the core's cache, which multiplying hides as far as it lasts.
const FAR_LINE: f64 = 20.0;

#[derive(Clone, Copy)]
struct Tiling {
    groups: usize,
    blocks: Blocks,
    filters: Cut,
    grid: Grid,
    cost: f64,
}

struct Gather {
    correlation: Correlation,
    multiplier: Multiplier,
    tiling: Tiling,
    /// The offset of each step in the staged lines.
    steps: Vec<usize>,
    /// If sums can go straight to the target: each position's number among a block's pixels, and its offset.
    targets: Option<Vec<(usize, usize)>>,
}

pub(super) fn plan(setting: &Setting, correlation: &Correlation, multiplier: Multiplier) -> Option<Box<dyn Stage>> {
    let Correlation { groups, channels, filters, target, .. } = *correlation;
    let tilings = cost::halvings(correlation.pixels().min(MOST_PIXELS)).take(7).flat_map(|pixels| {
        let blocks = Blocks::at_most(correlation.sizes(), pixels);
        let grid = Grid::of_source(correlation, blocks.full().size, channels);
        let grid = grid.filter(|grid| grid.chunks().saturating_mul(grid.taps()) <= MOST_STEPS);
        cost::halvings(filters.div_ceil(SIDE)).filter_map(move |panels| {
            let filters = Cut::at_most(filters, panels * SIDE, SIDE);
            Some(Tiling { groups, blocks, filters, grid: grid?, cost: 0.0 }.costed(
                correlation,
                multiplier,
                setting.registers,
            ))
        })
    });
    let tiling @ Tiling { grid, blocks, .. } = Tiling::best(tilings, setting.limit)?;
    let in_chunk =
        |chunk: usize| grid.entries().map(move |(plane, offset)| (chunk * grid.planes() + plane) * grid.lines + offset);
    let steps = (0..grid.chunks()).flat_map(in_chunk).collect();
    let size = blocks.full().size;
    let target_of = |position: usize| {
        let place = grid.place(position);
        let number = Operand { axes: row_major(size, 1), ..Operand::default() }.index(0, 0, place);
        (
            if (0..4).all(|axis| place[axis] < size[axis]) { number } else { usize::MAX },
            target.index(0, 0, place) - target.offset,
        )
    };
    let targets = stores_directly(correlation).then(|| (0..grid.positions).map(target_of).collect());
    Some(Box::new(Gather { correlation: *correlation, multiplier, tiling, steps, targets }))
}

fn stores_directly(correlation: &Correlation) -> bool {
    correlation.target.channel == 1 && !correlation.has_epilogue()
}

impl Tiling {
    fn tasks(&self) -> [usize; 3] {
        [self.groups, self.filters.count(), self.blocks.count()]
    }

    fn task_count(&self) -> usize {
        self.tasks().iter().product()
    }

    fn panel_lines(&self) -> usize {
        self.grid.chunks() * self.grid.taps() * SIDE
    }

    /// With the parts for the source and for one panel's sums.
    fn scratch(&self) -> (Scratch, Room, Part<f32>) {
        let mut scratch = Scratch::default();
        let room = self.grid.reserve(&mut scratch);
        let sums = scratch.reserve(self.grid.positions.next_multiple_of(SIDE) * SIDE * size_of::<f32>());
        (scratch, room, sums)
    }

    /// Of a task's source, its target and the next task's source.
    fn image_bytes(&self) -> usize {
        self.scratch().0.bytes + self.grid.image_bytes() + 2 * self.blocks.full().len() * self.filters.size
    }

    /// Whether a task finds the panels that the one before it used.
    fn keeps_panels(&self) -> bool {
        let panels = self.filters.size.div_ceil(SIDE).saturating_mul(self.panel_lines() * size_of::<Line>());
        caching_factor(panels.saturating_add(self.image_bytes())) == 1.0
    }

    fn costed(self, correlation: &Correlation, multiplier: Multiplier, registers: Registers) -> Self {
        let (Self { grid, filters, .. }, block, target) = (self, self.blocks.full(), correlation.target);
        let panels = filters.size.div_ceil(SIDE) as f64;
        let multiplying = multiplier.cost([grid.positions, filters.size], self.panel_lines() / SIDE);
        let axes: [_; 5] = from_fn(|axis| match axis {
            4 => Axis { size: filters.size.min(SIDE), strides: [1, target.channel] },
            _ => Axis { size: block.size[axis], strides: [SIDE * grid.pitches()[axis], target.axes[axis]] },
        });
        let finishing = match stores_directly(correlation) {
            true => STORED_ROW * grid.positions as f64,
            false => cost::block(registers, axes, false),
        };
        let storing = panels * (finishing + cost::PREFETCHED_MEMORY * block.len() as f64);
        let far_lines = if self.keeps_panels() { 0.0 } else { panels * self.panel_lines() as f64 };
        let task = TASK
            + grid.cost(registers)
            + multiplying.max(FAR_LINE * far_lines)
            + cost::OVERLAPPED_MEMORY * far_lines
            + storing;
        // The last block along an axis may be short.
        let filled = (1.0 + correlation.pixels() as f64 / (block.len() * self.blocks.count()) as f64) / 2.0;
        let all = self.task_count() as f64 * task * filled * caching_factor(self.image_bytes());
        Self { cost: cost::elapsed(self.task_count(), all), ..self }
    }
}

impl Estimate for Tiling {
    fn cost(&self) -> f64 {
        self.cost
    }

    fn bytes(&self) -> usize {
        self.scratch().0.bytes.saturating_mul(cost::workers(self.task_count()))
    }
}

impl Stage for Gather {
    fn costs(&self) -> Costs {
        let (panels, lines) = (self.panels(), self.tiling.panel_lines());
        let rows = (self.correlation.channels * self.correlation.taps()) as f64;
        Costs {
            run: self.tiling.cost,
            pack: cost::elapsed(
                panels,
                panels as f64 * (4.0 * cost::CALL + PACKED_ROW * rows + cost::MEMORY * lines as f64),
            ),
            workspace: self.tiling.bytes(),
            packed: panels.saturating_mul(lines * size_of::<Line>()),
        }
    }

    fn packed_form(&self) -> Option<String> {
        let Correlation { groups, channels, filters, filter, .. } = self.correlation;
        Some(format!("pairs {:?}", (groups, channels, filters, filter, self.correlation.window())))
    }

    unsafe fn pack(&self, call: &Call) {
        // SAFETY: the contract is the same, there is a multiplier, and each task has a panel of its own.
        parallel_for(self.panels(), |panel, _| unsafe { self.pack_panel(call, panel) });
    }

    unsafe fn run(&self, call: &Call) {
        let (scratch, room, sums) = self.tiling.scratch();
        parallel_for(self.tiling.task_count(), |task, worker| {
            let own = scratch.of(worker, call.workspace);
            // SAFETY: the contract is the same, there is a multiplier, and no two running tasks share a worker.
            unsafe { self.run_task(call, task, (&room, own), sums.within(own)) }
        });
    }
}

impl Gather {
    /// Of all groups.
    fn panels(&self) -> usize {
        self.correlation.groups * self.correlation.filters.div_ceil(SIDE)
    }

    fn panel(&self, call: &Call, number: usize) -> *mut Line {
        call.packed.pointer::<Line>().wrapping_add(number * self.tiling.panel_lines())
    }

    /// # Safety
    /// As for [`Stage::pack`], with a multiplier present. Nothing else uses this panel.
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn pack_panel(&self, call: &Call, number: usize) {
        let (Correlation { channels, filters, filter, .. }, grid) = (self.correlation, &self.tiling.grid);
        let [group, panel] = unravel(number, [self.correlation.groups, filters.div_ceil(SIDE)]);
        let (to, columns) = (self.panel(call, number), SIDE.min(filters - panel * SIDE));
        if !channels.is_multiple_of(SIDE) {
            // SAFETY: `costs` asked for room for these lines.
            unsafe { to.write_bytes(0, self.tiling.panel_lines()) };
        }
        let mut widened = MaybeUninit::<[[__m512; 2]; PACKED_ROWS]>::uninit();
        let (widened, mask) = (widened.as_mut_ptr().cast::<f32>(), first_values(columns));
        let (boxes, entry_pitches) = (Blocks::at_most(self.correlation.window(), TILE), row_major(grid.window(), 1));
        // Rows lie in the filter's own order, so that its entries and channels merge into long runs.
        let has_channels_inside = filter.axes[1..].iter().all(|&stride| stride == 0 || stride > filter.channel);
        for entries in (0..boxes.count()).map(|index| boxes.get(index)) {
            for own in Cut::at_most(channels, PACKED_ROWS / entries.len(), TILE).iter() {
                let [entry_pitch, channel_pitch] =
                    if has_channels_inside { [own.len(), 1] } else { [1, entries.len()] };
                let pitches = row_major(entries.size, entry_pitch * SIDE);
                let axes = from_fn(|axis| match axis {
                    0 => Axis { size: columns, strides: [1, filter.axes[0]] },
                    4 => Axis { size: own.len(), strides: [channel_pitch * SIDE, filter.channel] },
                    5 => Axis { size: 1, strides: [0; 2] },
                    _ => Axis { size: entries.size[axis], strides: [pitches[axis], filter.axes[axis]] },
                });
                let [_, depth, height, width] = entries.start;
                let first = filter.index(group, own.start, [panel * SIDE, depth, height, width]);
                // SAFETY: the filter has this block, and `widened` has a row for each of its entries and channels.
                unsafe { read::<Singles>(DType::BF16, filter.address(call, DType::BF16, first), widened, axes, true) };
                for entry in 0..entries.len() {
                    let place = unravel(entry, entries.size);
                    let [_, depth, height, width] = from_fn(|axis| entries.start[axis] + place[axis]);
                    let tap = depth * entry_pitches[1] + height * entry_pitches[2];
                    let (tap, first_value) = grid.folded.map_or((tap + width, 0), |values| (tap, width * values));
                    let taps = grid.taps();
                    for channel in own.clone() {
                        let (row, value) =
                            (entry * entry_pitch + (channel - own.start) * channel_pitch, first_value + channel);
                        let line = (value / SIDE * taps + tap) * SIDE + value % SIDE / 2;
                        for half in 0..2 {
                            // SAFETY: `read` filled the row's columns, and the panel has a tile for each half.
                            unsafe {
                                let from = widened.add(row * SIDE + half * TILE).cast();
                                let words = _mm512_maskz_loadu_epi32((mask >> (half * TILE)) as u16, from);
                                let both = _mm512_or_si512(words, _mm512_srli_epi32::<16>(words));
                                _mm512_mask_storeu_epi16(
                                    to.add(line + half * TILE).cast(),
                                    0x5555_5555 << (value % 2),
                                    both,
                                );
                            }
                        }
                    }
                }
            }
        }
    }

    /// A task's block, and the channels that it reads and writes.
    fn task(&self, task: usize) -> (Block, [Channels; 2]) {
        let [group, piece, block] = unravel(task, self.tiling.tasks());
        let channels = [0..self.correlation.channels, self.tiling.filters.get(piece)];
        (self.tiling.blocks.get(block), channels.map(|channels| Channels { groups: group..group + 1, channels }))
    }

    /// # Safety
    /// As for [`Stage::run`], with a multiplier present. The scratch memory is as `Tiling::scratch` lays it out, and is
    /// this thread's alone, as the task's part of the target is.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    unsafe fn run_task(&self, call: &Call, task: usize, (room, scratch): (&Room, Address), sums: *mut f32) {
        let (correlation, Tiling { grid, .. }) = (&self.correlation, &self.tiling);
        let (block, [channels, own]) = self.task(task);
        let (group, positions, filters) = (own.groups.start, grid.positions_of(&block), own.channels.clone());
        // SAFETY: the grid was made for full blocks and all of the channels.
        unsafe { grid.stage(call, &block, &channels, room, scratch) };

        let mut images = correlation.target.ahead(call, DType::BF16, &block, &own);
        if task + 1 < self.tiling.task_count() {
            let (block, [channels, _]) = self.task(task + 1);
            images = images.and(grid.ahead(call, &block, &channels));
        }
        let panel_steps = self.multiplier.strips(positions) * self.steps.len();
        let mut images = images.over(panel_steps * filters.len().div_ceil(SIDE), 32);
        let targets = self.targets.as_ref().filter(|_| correlation.blend(call) == (1.0, 0.0));
        let is_far = block.start == [0; 4] || !self.tiling.keeps_panels();
        // SAFETY: a task calls no other.
        let claim = unsafe { self.multiplier.claim() };
        for filter in filters.clone().step_by(SIDE) {
            let (number, columns) =
                (group * correlation.filters.div_ceil(SIDE) + filter / SIDE, SIDE.min(filters.end - filter));
            let next = Ahead::new(self.panel(call, number + 1), if is_far { self.tiling.panel_lines() } else { 0 });
            let mut panels = next.over(panel_steps, 32);
            let start =
                correlation.target.address(call, DType::BF16, correlation.target.index(group, filter, block.start));
            for first in (0..positions).step_by(SIDE) {
                let rows = SIDE.min(positions - first);
                let square = Square {
                    size: [rows, columns],
                    left: room.lines.within(scratch).wrapping_add(first),
                    steps: &self.steps,
                    right: self.panel(call, number),
                    right_step: SIDE,
                    right_half: TILE,
                    sums: sums.wrapping_add(if targets.is_some() { 0 } else { first * SIDE }),
                    pitch: SIDE,
                    adds: false,
                };
                // SAFETY: each plane has lines for whole blocks of positions and their taps, and the panel is packed.
                unsafe { claim.multiply(&square, (&mut images, &mut panels)) };
                let Some(targets) = targets else { continue };
                let (pixels, mask) = (block.len(), first_values(columns));
                for (row, &(pixel, offset)) in targets[first..first + rows].iter().enumerate() {
                    if pixel < pixels {
                        // SAFETY: the pixels of a short block are the first ones of a full block.
                        unsafe { narrow(sums.add(row * SIDE), start.pointer::<u16>().add(offset), mask) };
                    }
                }
            }
            if targets.is_none() {
                let own = Channels { groups: own.groups.clone(), channels: filter..filter + columns };
                let sums =
                    Sums { start: sums.cast_const(), pixels: grid.pitches().map(|it| it * SIDE), channel: 1, group: 0 };
                // SAFETY: each pixel of the block has its sums at its position.
                unsafe { correlation.finish::<Singles>(call, &block, &own, &sums, correlation.blend(call)) };
            }
        }
    }
}

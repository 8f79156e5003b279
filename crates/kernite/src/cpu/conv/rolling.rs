//! The forward pass of a depthwise layer that is channels-last and has a square window of 3, 5 or 7.
//!
//! A vector of channels goes along a row of the target. Each column of the source is read once, and added to the few
//! sums whose windows hold it, which then move on by one.

use std::ops::Range;

use super::correlation::{Correlation, Slide};
use super::sums::Sums;
use super::{Costs, Setting, Stage};
use crate::backend::Call;
use crate::cpu::blocks::{Block, Channels, offsets, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::gemm::Finisher;
use crate::cpu::simd::{Vector, dispatch, prefetch_far, vectorized};
use crate::cpu::threads::{self, parallel_for, share};

const MAX_TAPS: usize = 7;

/// The longest row of the source, which the padding has one of too.
const MAX_ROW_BYTES: usize = 8 << 20;

/// With so many channels for each pixel, the layers around have more filter than image and divide their work by
/// channels. Dividing it alike leaves each core with the data that it has.
const CHANNELS_FOR_EACH_PIXEL: usize = 8;

const TASKS_FOR_EACH_THREAD: usize = 4;

// Terms of the estimate, in the units of `cost`.
/// Setting up one vector's way along a row.
const ROW: f64 = 10.0;
/// A step of that way, besides its products.
const STEP: f64 = 2.0;

struct Rolling {
    correlation: Correlation,
    registers: Registers,
    /// The tasks along the vectors of channels, and along the rows.
    grid: [usize; 2],
    finisher: Option<Finisher>,
    /// The offset of each pixel in a row of the target.
    pixels: Vec<usize>,
    /// Zeros, which stand in for a row of the source.
    padding: Vec<u64>,
    /// Whether the images lie outside the core's cache.
    is_far: bool,
    pack: unsafe fn(&Self, &Call),
    run_task: unsafe fn(&Self, &Call, usize, usize),
}

pub(super) fn plan(setting: &Setting, correlation: &Correlation) -> Option<Box<dyn Stage>> {
    let Correlation { dtype, groups, channels, filters, slides: [_, depth, height, width], source, target, .. } =
        *correlation;
    let registers = setting.registers;
    let is_depthwise = channels == 1 && filters == 1 && groups >= registers.lanes && !correlation.reversed;
    let is_square = height.taps == width.taps && [3, 5, 7].contains(&width.taps);
    let has_window = is_square && depth == Slide::identity(depth.target);
    let has_step = width.step == 1 || (width.step, width.dilation) == (2, 1);
    let row_bytes = width.source.checked_mul(source.axes[3])?.checked_add(groups)?.checked_mul(dtype.size())?;
    let has_layout = correlation.is_wide() && source.group == 1 && target.group == 1 && row_bytes <= MAX_ROW_BYTES;
    if !(is_depthwise && has_window && has_step && has_layout) {
        return None;
    }
    let (pixels, most) = (correlation.pixels(), TASKS_FOR_EACH_THREAD * threads::count());
    let (vectors, rows) = (groups / registers.lanes, pixels / width.target);
    let grid = match pixels.saturating_mul(CHANNELS_FOR_EACH_PIXEL) < groups {
        true => [vectors.min(most), 1],
        false => [vectors.min(threads::count().div_ceil(rows)), rows.min(most)],
    };
    let (pack, run_task) = dispatch!(setting.isa, dtype, V => (
        Rolling::pack_with::<V> as unsafe fn(&Rolling, &Call),
        Rolling::run_task::<V> as unsafe fn(&Rolling, &Call, usize, usize),
    ));
    let elements = (pixels * height.step * width.step + pixels) as f64 * groups as f64;
    let mut stage = Rolling {
        correlation: *correlation,
        registers,
        grid,
        finisher: correlation.finisher(|operand| operand.group),
        pixels: offsets([width.target], [target.axes[3]]),
        padding: vec![0; row_bytes.div_ceil(size_of::<u64>())],
        is_far: cost::is_far(registers, elements / (2 * threads::count()) as f64),
        pack,
        run_task,
    };
    if stage.work() < cost::elapsed(stage.tasks(), stage.work()) {
        stage.grid = [1, 1];
    }
    Some(Box::new(stage))
}

impl Stage for Rolling {
    fn costs(&self) -> Costs {
        let weights = self.vectors() * self.correlation.taps() * self.registers.lanes;
        Costs {
            run: cost::elapsed(self.tasks(), self.work()),
            pack: weights as f64,
            workspace: cost::workers(self.tasks()) * self.scratch_bytes(),
            packed: weights * self.registers.lane_bytes,
        }
    }

    fn packed_form(&self) -> Option<String> {
        let Correlation { groups, filter, .. } = self.correlation;
        Some(format!("rolling {:?}", (groups, filter, self.correlation.taps(), self.registers.lanes)))
    }

    unsafe fn pack(&self, call: &Call) {
        // SAFETY: the contract is the same, and `plan` chose the vector.
        unsafe { (self.pack)(self, call) }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: `plan` chose the vector, and no two running tasks share a worker.
        parallel_for(self.tasks(), |task, worker| unsafe { (self.run_task)(self, call, task, worker) });
    }
}

impl Rolling {
    fn tasks(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The last one ends with the channels, so it may overlap the one before.
    fn vectors(&self) -> usize {
        self.correlation.groups.div_ceil(self.registers.lanes)
    }

    /// A row of sums, for an epilogue or a blend that cannot be done in the target.
    fn scratch_bytes(&self) -> usize {
        (self.pixels.len() * self.correlation.groups * self.registers.lane_bytes).next_multiple_of(128)
    }

    /// The cost on one core.
    fn work(&self) -> f64 {
        let [_, _, height, width] = self.correlation.slides;
        let moving = cost::OVERLAPPED_MEMORY * (height.step * width.step + 1) as f64;
        let step = self.correlation.taps() as f64 + STEP + moving;
        let row = self.vectors() as f64 * (ROW * width.dilation as f64 + step * width.target as f64);
        (self.correlation.pixels() / width.target) as f64 * row + self.tasks() as f64 * cost::CALL
    }

    /// # Safety
    /// As for [`Stage::pack`].
    unsafe fn pack_with<V: Vector>(&self, call: &Call) {
        let Correlation { dtype, groups, filter, slides: [.., width], .. } = self.correlation;
        let (from, mut to) = (filter.address(call, dtype, 0).pointer::<V::Real>(), call.packed.pointer::<V::Real>());
        for first in (0..groups).step_by(V::LANES).map(|first| first.min(groups - V::LANES)) {
            for tap in 0..self.correlation.taps() {
                let start = filter.index(first, 0, [0, 0, tap / width.taps, tap % width.taps]);
                for lane in 0..V::LANES {
                    // SAFETY: the filter has this group and tap, and `costs` asked for room for each vector's.
                    unsafe { *to = *from.add(start + lane * filter.group) };
                    to = to.wrapping_add(1);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Stage::run`], and no other running task has this `worker`.
    unsafe fn run_task<V: Vector>(&self, call: &Call, task: usize, worker: usize) {
        let correlation = &self.correlation;
        let Correlation { dtype, groups, slides: [batch, depth, height, width], source, target, .. } = correlation;
        let [part, band] = unravel(task, self.grid);
        let vectors = share(groups / V::LANES, self.grid[0], part);
        let channels = vectors.start * V::LANES..if part + 1 < self.grid[0] { vectors.end * V::LANES } else { *groups };
        let roll: unsafe fn(&Row<V::Real>) = match (width.taps, width.step) {
            (3, 1) => roll::<V, 3, 1>,
            (3, _) => roll::<V, 3, 2>,
            (5, 1) => roll::<V, 5, 1>,
            (5, _) => roll::<V, 5, 2>,
            (_, 1) => roll::<V, MAX_TAPS, 1>,
            _ => roll::<V, MAX_TAPS, 2>,
        };
        let scratch = call.workspace.plus(worker * self.scratch_bytes()).pointer::<V::Real>();
        for number in share(correlation.pixels() / width.target, self.grid[1], band) {
            let [image, plane, row] = unravel(number, [batch.target, depth.target, height.target]);
            let start = [image, plane, row, 0];
            let finish = correlation.finish_in_target(self.finisher.as_ref(), call, [channels.start, 0], start);
            let (sums, sums_pitch) = match finish {
                Some(_) => (target.address(call, *dtype, target.index(0, 0, start)).pointer(), target.axes[3]),
                None => (scratch, *groups),
            };
            let mut lines = [self.padding.as_ptr().cast::<V::Real>(); MAX_TAPS];
            for tap in height.inside(height.position(row, 0), height.dilation, height.taps) {
                let index = source.index(0, 0, [image, plane, height.position(row, tap) as usize, 0]);
                lines[tap] = source.address(call, *dtype, index).pointer::<V::Real>();
            }
            let row = Row {
                lines,
                source_pitch: source.axes[3],
                sums,
                sums_pitch,
                weights: call.packed.pointer::<V::Real>(),
                channels: channels.clone(),
                width: *width,
                ahead: self.is_far.then_some([height.step * source.axes[2], target.axes[2]]),
            };
            // SAFETY: each line is a row of the source or as many zeros. The sums are this task's part of the target, or
            // its worker's scratch memory, and are filled before they are finished.
            unsafe {
                roll(&row);
                let first = sums.add(channels.start);
                if let Some(finish) = finish {
                    finish.over_rows::<V>(first, &self.pixels, channels.len());
                    continue;
                }
                let sums = Sums { start: first.cast_const(), pixels: [0, 0, 0, sums_pitch], channel: 0, group: 1 };
                let (block, own) = (
                    Block { start, size: [1, 1, 1, width.target] },
                    Channels { groups: channels.clone(), channels: 0..1 },
                );
                correlation.finish::<V>(call, &block, &own, &sums, correlation.blend(call));
            }
        }
    }
}

/// One row of the target. Each pointer is to channel 0, and pitches are between pixels.
struct Row<T> {
    /// The row of the source for each row of the window.
    lines: [*const T; MAX_TAPS],
    source_pitch: usize,
    sums: *mut T,
    sums_pitch: usize,
    weights: *const T,
    /// At least a vector, from the start of one.
    channels: Range<usize>,
    width: Slide,
    /// How far on the source and the sums of the next row are, if they should be fetched.
    ahead: Option<[usize; 2]>,
}

/// # Safety
/// The first `TAPS` lines have the channels at each position of the source, and the sums have room for them at each of
/// the target, which is this thread's alone. The weights are packed. `TAPS` and `STEP` are the slide's.
unsafe fn roll<V: Vector, const TAPS: usize, const STEP: usize>(row: &Row<V::Real>) {
    vectorized!(V, {
        let &Row { lines, source_pitch, sums_pitch, width, ahead, .. } = row;
        let (Range { start, end }, held) = (row.channels.clone(), TAPS.div_ceil(STEP));
        let (source_step, sums_step) = (width.dilation * source_pitch, width.dilation * sums_pitch);
        for vector in start / V::LANES..end.div_ceil(V::LANES) {
            let (channel, weights) =
                ((vector * V::LANES).min(end - V::LANES), row.weights.wrapping_add(vector * TAPS * TAPS * V::LANES));
            let (mut kept, keeps) = ([[V::zero(); TAPS]; TAPS], TAPS * TAPS + held < V::REGISTERS);
            for (tap, weight) in kept.as_flattened_mut().iter_mut().enumerate() {
                // SAFETY: the vector has a weight for each tap.
                *weight = if keeps { unsafe { V::load(weights.add(tap * V::LANES)) } } else { V::zero() };
            }
            // With dilation, results that are as far apart as the taps share their columns.
            for phase in 0..width.dilation.min(width.target) {
                let mut position = width.position(phase, 0) as usize;
                let mut offset = position.wrapping_mul(source_pitch).wrapping_add(channel);
                let (mut sums, mut to) = ([V::zero(); TAPS], row.sums.wrapping_add(phase * sums_pitch + channel));
                let (mut result, mut waiting) = (phase, held - 1);
                while result < width.target {
                    for part in 0..STEP {
                        if position < width.source {
                            for (down, (line, kept)) in lines.iter().zip(&kept).enumerate() {
                                let from = line.wrapping_add(offset);
                                // SAFETY: the position is inside the line.
                                let value = unsafe { V::load(from) };
                                for (age, sum) in sums.iter_mut().enumerate() {
                                    let across = age * STEP + part;
                                    if across < TAPS {
                                        let at = weights.wrapping_add((down * TAPS + across) * V::LANES);
                                        // SAFETY: this is one of the vector's weights.
                                        let weight = if keeps { kept[across] } else { unsafe { V::load(at) } };
                                        *sum = value.mul_add(weight, *sum);
                                    }
                                }
                            }
                            if let Some([next, _]) = ahead {
                                for line in &lines[TAPS - STEP..TAPS] {
                                    prefetch_far(line.wrapping_add(offset.wrapping_add(next)).addr());
                                }
                            }
                        }
                        (position, offset) = (position.wrapping_add(width.dilation), offset.wrapping_add(source_step));
                    }
                    if waiting > 0 {
                        waiting -= 1;
                    } else {
                        // SAFETY: `to` is at `result`, which is in the target.
                        unsafe { sums[held - 1].store(to) };
                        if let Some([_, next]) = ahead {
                            prefetch_far(to.wrapping_add(next).addr());
                        }
                        (result, to) = (result + width.dilation, to.wrapping_add(sums_step));
                    }
                    let older = sums;
                    for (age, sum) in sums.iter_mut().enumerate() {
                        *sum = if age == 0 { V::zero() } else { older[age - 1] };
                    }
                }
            }
        }
    })
}

//! Strided layers with few channels, as a network's first is. Each phase of the stride becomes channels of its own,
//! which leaves a smaller window at stride 1, and products that are deep enough for Winograd's method.

use std::ops::Range;

use crate::backend::{Address, Arg, Call, SCRATCH_ALIGNMENT};
use crate::cpu::blocks::{Cut, row_major, unravel};
use crate::cpu::conv::correlation::{Correlation, Operand, Slide};
use crate::cpu::conv::{Costs, Setting, Stage};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::{Vector, dispatch};
use crate::cpu::threads::parallel_for;
use crate::cpu::transfer::{AXES, read, write};
use crate::op::conv::{Pass, slot};
use crate::op::nest::Axis;

/// With more channels than this after folding, each phase is deep enough by itself.
const MOST_CHANNELS: usize = 64;
/// The images that are folded at a time should stay in the last-level cache.
const ROUND_BYTES: usize = cost::SHARED_CACHE_BYTES / 2;
/// The folded rows of one task.
const BAND: usize = 8;

struct Folded {
    whole: Correlation,
    /// For the images of one round.
    folded: Correlation,
    pass: Pass,
    registers: Registers,
    inner: Box<dyn Stage>,
    /// Of the folded images, which the workspace starts with, and of the folded filter. That starts the packed memory,
    /// or if it is a gradient follows the images.
    bytes: [usize; 2],
    pack: unsafe fn(&Self, &Call),
    run: unsafe fn(&Self, &Call),
}

pub(super) fn applies(whole: &Correlation) -> bool {
    let [_, depth, height, width] = whole.slides;
    let phases = height.step.saturating_mul(width.step);
    let is_plain = whole.is_wide() && whole.groups == 1 && depth == Slide::identity(1);
    let has_every_phase = [height, width].iter().all(|slide| slide.dilation == 1 && slide.taps >= slide.step);
    is_plain && has_every_phase && phases > 1 && phases.saturating_mul(whole.channels) <= MOST_CHANNELS
}

/// `inner` plans the same pass for the folded layer, given in its forward form.
pub(super) fn plan(
    setting: &Setting,
    whole: &Correlation,
    pass: Pass,
    inner: impl Fn(&Correlation) -> Option<Box<dyn Stage>>,
) -> Option<Box<dyn Stage>> {
    let mut folded = *whole;
    for slide in &mut folded.slides[2..] {
        let taps = slide.taps.div_ceil(slide.step);
        let padded = slide.source + origin(slide, whole.reversed).unsigned_abs();
        folded.channels *= slide.step;
        let source = padded.div_ceil(slide.step).max(slide.target + taps - 1);
        *slide = Slide { source, taps, ..Slide::identity(slide.target) };
    }
    let (Correlation { channels, filters, slides: [batch, _, height, width], .. }, size) =
        (folded, setting.registers.lane_bytes);
    let [image, row, _] = row_major([1, height.source, width.source], channels);
    let fitting = ROUND_BYTES / image.checked_mul(size)?;
    let images = (1..=fitting.min(batch.target)).rfind(|&it| batch.target.is_multiple_of(it)).unwrap_or(1);
    folded.slides[0] = Slide::identity(images);
    // A row has its channels inside or outside, as the images do.
    let [channel, column] = if whole.source.channel == 1 { [1, channels] } else { [width.source, 1] };
    folded.source = Operand { slot: slot::X, channel, axes: [image, 0, row, column], ..Operand::default() };
    let [len, down, right, channel] = row_major([1, height.taps, width.taps, channels], filters);
    folded.filter = Operand { slot: slot::W, channel, axes: [1, 0, down, right], ..Operand::default() };
    let aligned = |len: usize| len.checked_mul(size)?.checked_next_multiple_of(SCRATCH_ALIGNMENT);
    Some(Box::new(Folded {
        whole: *whole,
        folded,
        pass,
        registers: setting.registers,
        inner: inner(&folded)?,
        bytes: [aligned(images * image)?, aligned(len)?],
        pack: dispatch!(setting.isa, whole.dtype, V => Folded::pack_with::<V>),
        run: dispatch!(setting.isa, whole.dtype, V => Folded::run_with::<V>),
    }))
}

/// Zeros fill the filter up to whole strides. They follow its last entry, so a reversed window starts with them.
fn origin(slide: &Slide, is_reversed: bool) -> isize {
    slide.origin - if is_reversed { (slide.taps.next_multiple_of(slide.step) - slide.taps) as isize } else { 0 }
}

/// A block of one phase: where it starts in the folded tensor and in the whole one, and its axes with both strides.
type Piece = ([usize; 2], [Axis<2>; AXES]);

impl Stage for Folded {
    fn costs(&self) -> Costs {
        let (inner, [images, filter], rounds) = (self.inner.costs(), self.bytes, self.rounds() as f64);
        let cost = |(_, axes): Piece| cost::block(self.registers, axes, false);
        let streaming = cost::MEMORY * (images / self.registers.lane_bytes / self.registers.lanes) as f64;
        let band: f64 = self.image_pieces(0, self.bands().get(self.bands().count() / 2)).map(cost).sum();
        let folding = cost::elapsed(self.tasks(), self.tasks() as f64 * band + streaming);
        let (run, filtering) = (rounds * (folding + inner.run), self.filter_pieces().map(cost).sum::<f64>());
        let workspace = inner.workspace.saturating_add(images);
        match self.pass {
            Pass::BackwardFilter => {
                Costs { run: run + filtering, workspace: workspace.saturating_add(filter), ..Costs::default() }
            }
            _ => Costs { run, pack: filtering + inner.pack, workspace, packed: inner.packed.saturating_add(filter) },
        }
    }

    fn packed_form(&self) -> Option<String> {
        let Correlation { channels, filter, slides, .. } = self.whole;
        let form = (channels, filter, slides.map(|slide| [slide.taps, slide.step]));
        Some(format!("folded {form:?} {}", self.inner.packed_form()?))
    }

    unsafe fn pack(&self, call: &Call) {
        if self.pass != Pass::BackwardFilter {
            // SAFETY: the contract is the same, and `plan` chose the vector.
            unsafe { (self.pack)(self, call) }
        }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: the contract is the same, and `plan` chose the vector.
        unsafe { (self.run)(self, call) }
    }
}

impl Folded {
    fn rounds(&self) -> usize {
        self.whole.slides[0].target / self.folded.slides[0].target
    }

    fn bands(&self) -> Cut {
        Cut::at_most(self.folded.slides[2].source, BAND, 1)
    }

    fn tasks(&self) -> usize {
        self.folded.slides[0].target * self.bands().count()
    }

    /// Each phase's first channel in the folded layer, and its place in the stride along the height and the width.
    fn phases(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        let steps = [2, 3].map(|axis| self.whole.slides[axis].step);
        (0..steps[0] * steps[1]).map(move |phase| (phase * self.whole.channels, unravel(phase, steps)))
    }

    /// `counts` are along the outermost axis, the height and the width.
    fn axes(&self, [folded, whole]: [&Operand; 2], counts: [usize; 3]) -> [Axis<2>; AXES] {
        let mut axes = [Axis { size: 1, strides: [0; 2] }; AXES];
        for (axis, size) in [0, 2, 3].into_iter().zip(counts) {
            axes[axis] = Axis { size, strides: [folded.axes[axis], self.whole.slides[axis].step * whole.axes[axis]] };
        }
        axes[4] = Axis { size: self.whole.channels, strides: [folded.channel, whole.channel] };
        axes
    }

    fn filter_pieces(&self) -> impl Iterator<Item = Piece> {
        let (Correlation { filter, slides: [.., height, width], .. }, folded) = (&self.whole, &self.folded.filter);
        self.phases().map(move |(channel, [row, column])| {
            let taps = [(height.taps - row).div_ceil(height.step), (width.taps - column).div_ceil(width.step)];
            let starts = [folded.index(0, channel, [0; 4]), filter.index(0, 0, [0, 0, row, column])];
            (starts, self.axes([folded, filter], [self.whole.filters, taps[0], taps[1]]))
        })
    }

    /// The pixels of some folded `rows` of one image of the first round, without the padding.
    fn image_pieces(&self, image: usize, rows: Range<usize>) -> impl Iterator<Item = Piece> {
        let (Correlation { source, slides, reversed, .. }, folded) = (&self.whole, &self.folded.source);
        let ranges = [rows, 0..self.folded.slides[3].source];
        self.phases().filter_map(move |(channel, phase)| {
            let [(top, row, height), (left, column, width)] = [0, 1].map(|axis| {
                let (slide, range) = (&slides[2 + axis], &ranges[axis]);
                let phase = if *reversed { slide.step - 1 - phase[axis] } else { phase[axis] };
                let first = origin(slide, *reversed) + (range.start * slide.step + phase) as isize;
                let inside = slide.inside(first, slide.step, range.len());
                (range.start + inside.start, (first + (inside.start * slide.step) as isize) as usize, inside.len())
            });
            (height * width > 0).then(|| {
                let starts =
                    [folded.index(0, channel, [image, 0, top, left]), source.index(0, 0, [image, 0, row, column])];
                (starts, self.axes([folded, source], [1, height, width]))
            })
        })
    }

    /// The call for the inner stage.
    fn inner_call(&self, call: &Call) -> Call {
        let (mut inner, [images, filter]) = (call.clone(), self.bytes);
        let own = |address| Arg { address, alpha: 1.0, beta: 0.0 };
        (inner.args[slot::X], inner.workspace) = (own(call.workspace), call.workspace.plus(images));
        let holder = if self.pass == Pass::BackwardFilter { &mut inner.workspace } else { &mut inner.packed };
        (inner.args[slot::W], *holder) = (own(*holder), holder.plus(filter));
        inner
    }

    /// # Safety
    /// As for [`Stage::pack`], in a pass that reads the filter.
    unsafe fn pack_with<V: Vector>(&self, call: &Call) {
        // SAFETY: the packed memory holds the folded filter, and after it what the inner stage asked for.
        unsafe {
            call.packed.pointer::<u8>().write_bytes(0, self.bytes[1]);
            self.fold::<V>(call.args[slot::W].address, call.packed, self.filter_pieces());
            self.inner.pack(&self.inner_call(call));
        }
    }

    /// # Safety
    /// As for [`Stage::run`].
    unsafe fn run_with<V: Vector>(&self, call: &Call) {
        let (Correlation { dtype, source, target, epilogue, .. }, bands) = (&self.whole, self.bands());
        let (mut inner, mut images, count) = (self.inner_call(call), call.args[slot::X], self.folded.slides[0].target);
        let (folded, Operand { axes: [image_len, _, row_len, _], .. }) = (call.workspace, self.folded.source);
        let each_band = |visit: &(dyn Fn(usize, Range<usize>) + Sync)| {
            parallel_for(self.tasks(), |task, _| visit(task / bands.count(), bands.get(task % bands.count())))
        };
        for _ in 0..self.rounds() {
            // SAFETY: each task has a band of its own in both tensors. The inner stage was planned for a round's
            // folded images and the folded filter, and every other operand starts at the round's first image.
            unsafe {
                if self.pass != Pass::BackwardData {
                    each_band(&|image, rows| {
                        let band = folded.pointer::<V::Real>().add(image * image_len + rows.start * row_len);
                        band.write_bytes(0, rows.len() * row_len);
                        self.fold::<V>(images.address, folded, self.image_pieces(image, rows));
                    });
                }
                self.inner.run(&inner);
                if self.pass == Pass::BackwardData {
                    each_band(&|image, rows| self.unfold::<V>(folded, images, self.image_pieces(image, rows)));
                }
            }
            images.address = images.address.plus(count * source.axes[0] * dtype.size());
            let inputs = epilogue.iter().flat_map(|it| it.inputs.iter().zip(it.schedule.inputs().map(|input| input.1)));
            for (operand, dtype) in inputs.chain([(target, *dtype)]) {
                let address = &mut inner.args[operand.slot].address;
                *address = address.plus(count * operand.axes[0] * dtype.size());
            }
            inner.args[slot::W].beta = f64::from(self.pass == Pass::BackwardFilter);
        }
        if self.pass == Pass::BackwardFilter {
            // SAFETY: the rounds have summed the folded gradient.
            unsafe { self.unfold::<V>(inner.args[slot::W].address, call.args[slot::W], self.filter_pieces()) };
        }
    }

    /// # Safety
    /// Both tensors have the `pieces`, and no other thread uses those of the folded one.
    unsafe fn fold<V: Vector>(&self, whole: Address, folded: Address, pieces: impl Iterator<Item = Piece>) {
        for ([to, from], axes) in pieces {
            let (dtype, to) = (self.whole.dtype, folded.pointer::<V::Real>().wrapping_add(to));
            // SAFETY: the axes are the piece's.
            unsafe { read::<V>(dtype, whole.plus(from * dtype.size()), to, axes, false) };
        }
    }

    /// # Safety
    /// Both tensors have the `pieces`, and no other thread uses those of the whole one.
    unsafe fn unfold<V: Vector>(&self, folded: Address, whole: Arg, pieces: impl Iterator<Item = Piece>) {
        for ([from, to], axes) in pieces {
            let (dtype, from) = (self.whole.dtype, folded.pointer::<V::Real>().wrapping_add(from));
            // SAFETY: the axes are the piece's.
            unsafe { write::<V>(from, dtype, Arg { address: whole.address.plus(to * dtype.size()), ..whole }, axes) };
        }
    }
}

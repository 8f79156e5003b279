//! The one form that the engines see every pass in.

use std::array::from_fn;
use std::ops::Range;

use crate::DType;
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::pointwise::Schedule;
use crate::op::conv::{ConvProblem, ConvStrides, slot};
use crate::op::pointwise::{MAX_INPUTS, Program};

/// How the window moves along one axis: target position `o` and tap `t` meet `origin + o * step + t * dilation`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slide {
    pub source: usize,
    pub target: usize,
    pub taps: usize,
    pub step: usize,
    pub dilation: usize,
    pub origin: isize,
}

impl Slide {
    /// An axis whose positions map straight across.
    pub fn identity(len: usize) -> Self {
        Self { source: len, target: len, taps: 1, step: 1, dilation: 1, origin: 0 }
    }

    /// The source positions that `count` targets reach across.
    pub fn reach(&self, count: usize) -> usize {
        (count - 1) * self.step + (self.taps - 1) * self.dilation + 1
    }

    pub fn position(&self, target: usize, tap: usize) -> isize {
        self.origin + (target * self.step + tap * self.dilation) as isize
    }

    /// Which of `count` positions, `step` apart from `first`, lie in the source.
    pub fn inside(&self, first: isize, step: usize, count: usize) -> Range<usize> {
        let before = |limit: isize| ((limit - first).max(0) as usize).div_ceil(step).min(count);
        before(0)..before(self.source as isize)
    }

    /// The source positions that the windows of `count` targets from `first` reach across.
    pub fn covered(&self, first: usize, count: usize) -> Range<usize> {
        let clipped = |position: isize| (position.max(0) as usize).min(self.source);
        clipped(self.position(first, 0))..clipped(self.position(first + count - 1, self.taps - 1) + 1)
    }

    /// The targets whose windows reach across any of `count` source positions from `first`.
    pub fn reaching(&self, first: usize, count: usize) -> Range<usize> {
        let before = |distance: isize| (distance.max(0) as usize).div_ceil(self.step).min(self.target);
        before(first as isize - self.position(0, self.taps - 1))..before((first + count) as isize - self.origin)
    }

    /// The phases of the step that some tap reaches.
    pub fn phases(&self) -> usize {
        self.taps.min(self.step / common_factor(self.step, self.dilation))
    }

    /// The same windows over a part of the source.
    pub fn cropped(&self, part: &Range<usize>) -> Self {
        Self { source: part.len(), origin: self.origin - part.start as isize, ..*self }
    }

    /// `targets` and `taps` without those at their ends that meet only padding, if any are left.
    pub fn live(&self, targets: &Range<usize>, taps: &Range<usize>) -> Option<(Range<usize>, Range<usize>)> {
        // A step is live unless its last position is before the source or its first is after it.
        let trimmed = |range: &Range<usize>, step: usize, [first, last]: [isize; 2]| {
            let [start, end] = [self.inside(last, step, range.len()).start, self.inside(first, step, range.len()).end];
            (start < end).then(|| range.start + start..range.start + end)
        };
        let targets =
            trimmed(targets, self.step, [taps.start, taps.end - 1].map(|tap| self.position(targets.start, tap)))?;
        let ends = [targets.start, targets.end - 1].map(|target| self.position(target, taps.start));
        Some((targets, trimmed(taps, self.dilation, ends)?))
    }

    pub fn has_padding(&self) -> bool {
        self.origin < 0 || self.position(self.target - 1, self.taps - 1) >= self.source as isize
    }
}

/// Where the elements of an operand are. For a filter, the first of `axes` steps through the target's channels.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Operand {
    pub slot: usize,
    pub offset: usize,
    pub group: usize,
    pub channel: usize,
    pub axes: [usize; 4],
}

impl Operand {
    fn new(slot: usize, ConvStrides { outer, group, channel, spatial: [depth, height, width] }: ConvStrides) -> Self {
        Self { slot, offset: 0, group, channel, axes: [outer, depth, height, width] }
    }

    #[inline]
    pub fn index(&self, group: usize, channel: usize, [image, plane, row, column]: [usize; 4]) -> usize {
        let pixel = image * self.axes[0] + plane * self.axes[1] + row * self.axes[2] + column * self.axes[3];
        self.offset + group * self.group + channel * self.channel + pixel
    }

    pub fn address(&self, call: &Call, dtype: DType, index: usize) -> Address {
        call.args[self.slot].address.plus(index * dtype.size())
    }

    /// About how many elements lie between its first and its last.
    pub fn span(&self, sizes: [usize; 4], (channels, groups): (usize, usize)) -> f64 {
        let axes = sizes.into_iter().zip(self.axes).chain([(channels, self.channel), (groups, self.group)]);
        axes.map(|(size, stride)| size as f64 * stride as f64).fold(0.0, f64::max)
    }

    /// The cost of moving a row of pixels, of a length and a stride, with a lane for each group.
    pub fn groups_cost(&self, registers: Registers, (channels, groups): (usize, usize), row: (usize, usize)) -> f64 {
        /// Each vector of neighbouring groups passes over the same lines again, which the prefetcher serves less well.
        const REPEATED_PASSES: f64 = 1.5;
        /// Setting up the transposition of one pixel.
        const PIXEL: f64 = 1.5 * cost::CALL;

        let lanes = (registers.lanes, self.group);
        let by_pixels = channels as f64 * cost::transfer(registers, lanes, row);
        let by_channels = row.0 as f64 * (PIXEL + cost::transfer(registers, lanes, (channels, self.channel)));
        let short = if groups < registers.lanes { cost::SHORT_RUN * row.0 as f64 } else { 0.0 };
        (by_pixels.min(by_channels) + short) * if self.group == 1 { REPEATED_PASSES } else { 1.0 }
    }

    /// The memory of a block.
    pub fn ahead(&self, call: &Call, dtype: DType, block: &Block, Channels { groups, channels }: &Channels) -> Ahead {
        let axes: [_; 6] = from_fn(|axis| match axis {
            4 => (channels.len(), self.channel),
            5 => (groups.len(), self.group),
            _ => (block.size[axis], self.axes[axis]),
        });
        let start = self.address(call, dtype, self.index(groups.start, channels.start, block.start));
        Ahead::block(start.offset, dtype.size(), axes)
    }
}

/// What happens to each sum after the blend.
#[derive(Clone, Copy, Debug)]
pub(super) struct Epilogue {
    pub schedule: Schedule,
    /// Strided as the target is. Those that the schedule lacks have strides of 0.
    pub inputs: [Operand; MAX_INPUTS],
}

impl Epilogue {
    fn new(program: &Program<ConvStrides>) -> Self {
        let mut inputs = program.inputs().map(|input| Operand::new(input.slot, input.layout));
        Self { schedule: Schedule::new(program), inputs: from_fn(|_| inputs.next().unwrap_or_default()) }
    }

    /// With each input's strides rewritten, as the target's are.
    pub fn laid_out(self, layout: impl Fn(Operand) -> Operand) -> Self {
        Self { inputs: self.inputs.map(layout), ..self }
    }
}

/// `target[g, k, o] = sum over c and t of source[g, c, slide(o, t)] * filter[g, k, c, t]`. The batch is the first axis.
///
/// A data gradient is one of these for each phase of the stride. A filter gradient reads the target and writes the
/// filter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Correlation {
    pub dtype: DType,
    pub groups: usize,
    pub channels: usize,
    pub filters: usize,
    pub slides: [Slide; 4],
    /// Tap `t` uses the filter's entry `taps - 1 - t`.
    pub reversed: bool,
    pub source: Operand,
    pub filter: Operand,
    pub target: Operand,
    pub epilogue: Option<Epilogue>,
}

impl Correlation {
    pub fn forward(problem: &ConvProblem) -> Self {
        let ConvProblem { dtype, groups, channels, filters, geometry, .. } = *problem;
        let slide = |axis: usize| Slide {
            source: geometry.input[axis],
            target: geometry.output[axis],
            taps: geometry.window[axis],
            step: geometry.stride[axis],
            dilation: if geometry.window[axis] > 1 { geometry.dilation[axis] } else { 1 },
            origin: -(geometry.pad[axis] as isize),
        };
        Self {
            dtype,
            groups,
            channels,
            filters,
            slides: [Slide::identity(problem.batch), slide(0), slide(1), slide(2)],
            reversed: problem.flip,
            source: Operand::new(slot::X, problem.x),
            filter: Operand::new(slot::W, problem.w),
            target: Operand::new(slot::Y, problem.y),
            epilogue: problem.epilogue.as_ref().map(Epilogue::new),
        }
    }

    /// The data gradient, as one correlation for each phase of the stride that some tap reaches.
    pub fn phases(&self) -> Vec<Self> {
        let mut filter = self.filter;
        std::mem::swap(&mut filter.channel, &mut filter.axes[0]);
        let (channels, filters, source, target) = (self.filters, self.channels, self.target, self.source);
        let mut phases = vec![Self { channels, filters, source, target, filter, reversed: !self.reversed, ..*self }];
        for axis in 1..4 {
            let firsts = 0..self.slides[axis].phases();
            let split = |whole: Self| firsts.clone().filter_map(move |first| whole.phase(axis, first));
            phases = phases.into_iter().flat_map(split).collect();
        }
        phases
    }

    /// Turns `axis` round, for the positions that the tap `first` reaches.
    fn phase(mut self, axis: usize, first: usize) -> Option<Self> {
        let old = self.slides[axis];
        let factor = common_factor(old.step, old.dilation);
        let (period, dilation) = (old.step / factor, old.dilation / factor);
        let (reached, taps) = (old.position(0, first), (old.taps - first).div_ceil(period));
        let phase = reached.rem_euclid(old.step as isize) as usize;
        let target = old.source.checked_sub(phase).filter(|&left| left > 0)?.div_ceil(old.step);
        let origin = -reached.div_euclid(old.step as isize) - ((taps - 1) * dilation) as isize;
        let dilation = if taps > 1 { dilation } else { 1 };
        self.slides[axis] = Slide { source: old.target, target, taps, step: 1, dilation, origin };
        let entry = if self.reversed { first } else { old.taps - 1 - first - (taps - 1) * period };
        self.filter.offset += entry * self.filter.axes[axis];
        self.filter.axes[axis] *= if taps > 1 { period } else { 0 };
        self.target.offset += phase * self.target.axes[axis];
        self.target.axes[axis] *= if target > 1 { old.step } else { 0 };
        Some(self)
    }

    /// Correlations at stride 1 over the height and the width, each with the taps that meet one phase of the source,
    /// and with no epilogue. None if a phase lies wholly in the padding.
    pub fn source_phases(&self) -> Option<Vec<Self>> {
        let (whole, counts) = (Self { epilogue: None, ..*self }, [2, 3].map(|axis| self.slides[axis].phases()));
        let firsts = (0..counts[0] * counts[1]).map(|number| unravel(number, counts));
        firsts.map(|[row, column]| whole.source_phase(2, row)?.source_phase(3, column)).collect()
    }

    /// The taps along `axis` that meet the same phase as the tap `first`.
    fn source_phase(mut self, axis: usize, first: usize) -> Option<Self> {
        let old = self.slides[axis];
        let factor = common_factor(old.step, old.dilation);
        let (period, reached) = (old.step / factor, old.position(0, first));
        let (phase, taps) = (reached.rem_euclid(old.step as isize) as usize, (old.taps - first).div_ceil(period));
        let source = old.source.checked_sub(phase).filter(|&left| left > 0)?.div_ceil(old.step);
        let (origin, dilation) =
            (reached.div_euclid(old.step as isize), if taps > 1 { old.dilation / factor } else { 1 });
        self.slides[axis] = Slide { source, target: old.target, taps, step: 1, dilation, origin };
        let entry = if self.reversed { old.taps - 1 - first - (taps - 1) * period } else { first };
        self.filter.offset += entry * self.filter.axes[axis];
        self.filter.axes[axis] *= if taps > 1 { period } else { 0 };
        self.source.offset += phase * self.source.axes[axis];
        self.source.axes[axis] *= if source > 1 { old.step } else { 0 };
        Some(self)
    }

    /// The same sums, without the taps at the window's edges that meet only padding.
    pub fn trimmed(mut self) -> Self {
        for (slide, stride) in self.slides.iter_mut().zip(&mut self.filter.axes).skip(1) {
            let taps = slide.live(&(0..slide.target), &(0..slide.taps)).map_or(0..1, |(_, taps)| taps);
            self.filter.offset += *stride * if self.reversed { slide.taps - taps.end } else { taps.start };
            *slide = Slide { origin: slide.position(0, taps.start), taps: taps.len(), ..*slide };
            if taps.len() == 1 {
                (slide.dilation, *stride) = (1, 0);
            }
        }
        self
    }

    /// The same sums, with neighbouring axes that have no window merged into the inner one.
    pub fn flattened(mut self) -> Self {
        for (slide, stride) in self.slides.iter_mut().zip(&mut self.source.axes) {
            if slide.taps == 1 && slide.origin == 0 && !slide.has_padding() {
                *stride *= if slide.target > 1 { slide.step } else { 0 };
                *slide = Slide::identity(slide.target);
            }
        }
        let mut inner = 3;
        for outer in (0..3).rev() {
            let (outer_len, inner_len) = (self.slides[outer].target, self.slides[inner].target);
            let is_plain = |axis: usize| self.slides[axis] == Slide::identity(self.slides[axis].target);
            let inputs = self.epilogue.iter_mut().flat_map(|epilogue| &mut epilogue.inputs);
            let mut images: Vec<_> = [&mut self.source, &mut self.target].into_iter().chain(inputs).collect();
            let continues = images.iter().all(|image| image.axes[outer] == image.axes[inner] * inner_len);
            if is_plain(outer) && outer_len == 1 {
                continue;
            }
            if !is_plain(outer) || !is_plain(inner) || !(continues || inner_len == 1) {
                inner = outer;
                continue;
            }
            if inner_len == 1 {
                images.iter_mut().for_each(|image| image.axes[inner] = image.axes[outer]);
            }
            (self.slides[outer], self.slides[inner]) = (Slide::identity(1), Slide::identity(outer_len * inner_len));
        }
        self
    }

    /// A flattened pointwise correlation with its source and its filter exchanged, so that pixels become channels.
    pub fn transposed(&self) -> Option<Self> {
        let [batch, _, _, pixels] = self.slides.map(|slide| slide.target);
        if self.slides != [batch, 1, 1, pixels].map(Slide::identity) || (batch > 1 && self.groups > 1) {
            return None;
        }
        let group = |image: Operand| if batch > 1 { image.axes[0] } else { image.group };
        let turned = |image: Operand| Operand {
            group: group(image),
            channel: image.axes[3],
            axes: [0, 0, 0, image.channel],
            ..image
        };
        Some(Self {
            groups: batch * self.groups,
            filters: pixels,
            slides: [1, 1, 1, self.filters].map(Slide::identity),
            source: Operand { axes: [0, 0, 0, self.filter.axes[0]], ..self.filter },
            filter: Operand { group: group(self.source), axes: [self.source.axes[3], 0, 0, 0], ..self.source },
            target: turned(self.target),
            epilogue: self.epilogue.map(|epilogue| epilogue.laid_out(turned)),
            ..*self
        })
    }

    pub fn sizes(&self) -> [usize; 4] {
        self.slides.map(|slide| slide.target)
    }

    pub fn pixels(&self) -> usize {
        self.sizes().iter().product()
    }

    pub fn window(&self) -> [usize; 4] {
        self.slides.map(|slide| slide.taps)
    }

    pub fn taps(&self) -> usize {
        self.window().iter().product()
    }

    /// The tap that uses each entry of the filter, or the other way round.
    pub fn entry(&self, tap: [usize; 4]) -> [usize; 4] {
        if self.reversed { from_fn(|axis| self.slides[axis].taps - 1 - tap[axis]) } else { tap }
    }

    /// Whether tensors are already in the type of the arithmetic.
    pub fn is_wide(&self) -> bool {
        self.dtype == self.dtype.accumulator()
    }

    pub fn has_epilogue(&self) -> bool {
        self.epilogue.is_some()
    }
}

/// The greatest common divisor.
pub(super) fn common_factor(mut a: usize, mut b: usize) -> usize {
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}

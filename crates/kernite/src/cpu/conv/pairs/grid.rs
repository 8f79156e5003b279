//! The source of a block of pixels as lines of 32 channels, in an order that makes each tap a plain offset.
//!
//! A **grid** has a position for each pixel of the block, and some more at the end of each row, whose results are
//! thrown away. Each phase of the stride has a plane of its own. Where channels are few, a line instead holds those of
//! neighbouring taps.

use std::arch::x86_64::*;
use std::array::from_fn;
use std::ops::Range;

use crate::DType;
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Blocks, Channels, Part, Scratch, row_major, unravel};
use crate::cpu::conv::correlation::{Correlation, Operand, Slide};
use crate::cpu::cost::{self, Registers};
use crate::cpu::gemm::pairs::{Line, SIDE, TILE, first_values, narrow};
use crate::cpu::simd::avx512::Singles;
use crate::cpu::transfer::{AXES, read};
use crate::op::nest::Axis;

/// Beyond so many positions or taps, other engines do better.
const MOST: usize = 1 << 16;
/// The pixels that are turned at a time, where channels are not contiguous.
const TURNED_PIXELS: usize = 128;

// In the units of `cost`.
/// Copying a line, a further tap into it, and starting a row of them.
const LINE: f64 = 6.0;
const FOLDED_TAP: f64 = 4.0;
const ROW: f64 = 40.0;

#[derive(Clone, Copy)]
pub(super) struct Grid {
    image: Operand,
    slides: [Slide; 4],
    is_reversed: bool,
    /// The most that are staged at a time.
    channels: usize,
    /// The values of a line that each tap along the width has, if they share lines.
    pub folded: Option<usize>,
    sizes: [usize; 4],
    /// The planes along each axis. Plane `i` begins with what tap `i` meets.
    phases: [usize; 4],
    /// Those of a full block, up to its last pixel.
    pub positions: usize,
    /// From a position to that of its last tap.
    pub reach: usize,
    /// Of one chunk of channels in one plane.
    pub lines: usize,
    covered: [usize; 4],
}

/// A grid's scratch memory.
pub(super) struct Room {
    pub lines: Part<Line>,
    turned: Part<u16>,
    widened: Part<f32>,
}

impl Grid {
    /// For so many `channels` of the source of blocks up to the size of `block`.
    pub fn of_source(correlation: &Correlation, block: [usize; 4], channels: usize) -> Option<Self> {
        let (slides, folds) = (correlation.slides, Self::folds(correlation));
        let own = |axis: usize| if axis == 3 && folds { Slide { taps: 1, ..slides[3] } } else { slides[axis] };
        let shifts: [usize; 4] = from_fn(|axis| (own(axis).taps - 1) * own(axis).dilation / own(axis).step);
        let (sizes, covered) = (from_fn(|axis| block[axis] + shifts[axis]), from_fn(|i| slides[i].reach(block[i])));
        let volume = |sizes: [usize; 4]| sizes.into_iter().fold(1, usize::saturating_mul);
        if volume(sizes).max(volume(covered) / 16).max(correlation.taps()) > MOST {
            return None;
        }
        let position = |place: [usize; 4]| place.into_iter().zip(row_major(sizes, 1)).map(|(i, step)| i * step).sum();
        let (positions, reach): (usize, usize) = (position(block.map(|size| size - 1)) + 1, position(shifts));
        Some(Self {
            image: correlation.source,
            slides,
            is_reversed: correlation.reversed,
            channels,
            folded: folds.then(|| correlation.channels.next_power_of_two()),
            sizes,
            phases: from_fn(|axis| own(axis).phases()),
            positions,
            reach,
            // An odd count spreads the chunks over the cache's sets.
            lines: (positions.next_multiple_of(SIDE) + reach) | 1,
            covered,
        })
    }

    /// For so many `channels` of the target, at the same positions. Those that are no pixel's hold zeros.
    pub fn beside(&self, correlation: &Correlation, block: [usize; 4], channels: usize) -> Self {
        let slides = correlation.sizes().map(Slide::identity);
        Self { image: correlation.target, slides, channels, folded: None, phases: [1; 4], covered: block, ..*self }
    }

    pub fn folds(correlation: &Correlation) -> bool {
        correlation.channels <= TILE && correlation.slides[3].taps > 1
    }

    pub fn pitches(&self) -> [usize; 4] {
        row_major(self.sizes, 1)
    }

    /// The place in a block of a position, which may lie past the block's end.
    pub fn place(&self, position: usize) -> [usize; 4] {
        unravel(position, self.sizes)
    }

    /// The positions of a block up to its last pixel.
    pub fn positions_of(&self, block: &Block) -> usize {
        block.size.into_iter().zip(self.pitches()).map(|(size, pitch)| (size - 1) * pitch).sum::<usize>() + 1
    }

    /// The lines that a position has in each plane, for so many channels.
    pub fn chunks_of(&self, channels: usize) -> usize {
        self.folded.map_or(channels, |values| values * self.slides[3].taps).div_ceil(SIDE)
    }

    pub fn chunks(&self) -> usize {
        self.chunks_of(self.channels)
    }

    pub fn planes(&self) -> usize {
        self.phases.iter().product()
    }

    /// The filter's entries that have lines of their own.
    pub fn window(&self) -> [usize; 4] {
        from_fn(|axis| if axis == 3 && self.folded.is_some() { 1 } else { self.slides[axis].taps })
    }

    pub fn taps(&self) -> usize {
        self.window().iter().product()
    }

    /// For each of those entries, its plane and how many positions further on it reads. A chunk has all its planes
    /// side by side.
    pub fn entries(&self) -> impl Iterator<Item = (usize, usize)> {
        let (window, planes, pitches) = (self.window(), row_major(self.phases, 1), self.pitches());
        (0..self.taps()).map(move |entry| {
            let entry = unravel(entry, window);
            (0..4).fold((0, 0), |(plane, offset), axis| {
                let Slide { step, dilation, .. } = self.slides[axis];
                let tap = if self.is_reversed { window[axis] - 1 - entry[axis] } else { entry[axis] };
                (plane + tap % self.phases[axis] * planes[axis], offset + tap * dilation / step * pitches[axis])
            })
        })
    }

    fn is_channels_last(&self) -> bool {
        self.image.channel == 1 || self.channels == 1
    }

    pub fn reserve(&self, scratch: &mut Scratch) -> Room {
        let turns = usize::from(!self.is_channels_last());
        Room {
            lines: scratch.reserve(self.chunks().saturating_mul(self.planes() * self.lines * size_of::<Line>())),
            turned: scratch.reserve(turns * self.image_bytes()),
            widened: scratch.reserve(turns * TURNED_PIXELS * SIDE * size_of::<f32>()),
        }
    }

    /// Of what a full block reads.
    pub fn image_bytes(&self) -> usize {
        self.covered.iter().product::<usize>().saturating_mul(2 * self.channels)
    }

    /// Of staging a full block.
    pub fn cost(&self, registers: Registers) -> f64 {
        let (volume, planes) = (self.sizes.iter().product::<usize>(), self.planes() as f64);
        let taps = if self.folded.is_some() { self.slides[3].taps } else { 0 };
        let position = LINE * self.chunks() as f64 + FOLDED_TAP * taps as f64;
        let copying = planes * (volume as f64 * position + ROW * (volume / self.sizes[3]) as f64);
        let fetching = cost::PREFETCHED_MEMORY * self.image_bytes() as f64 / size_of::<Line>() as f64;
        if self.is_channels_last() {
            return copying + fetching;
        }
        let pieces = Blocks::at_most(self.covered, TURNED_PIXELS);
        let piece = cost::block(registers, self.axes(pieces.full().size, self.channels.min(SIDE)), false);
        let each = piece + LINE * pieces.full().len() as f64;
        copying + fetching + each * pieces.count() as f64 * self.channels.div_ceil(SIDE) as f64
    }

    fn reached(&self, block: &Block) -> Block {
        Block::of(from_fn(|axis| self.slides[axis].covered(block.start[axis], block.size[axis])))
    }

    pub fn ahead(&self, call: &Call, block: &Block, channels: &Channels) -> Ahead {
        self.image.ahead(call, DType::BF16, &self.reached(block), channels)
    }

    /// For reading a piece of the image as pixels of [`SIDE`] channels.
    fn axes(&self, piece: [usize; 4], channels: usize) -> [Axis<2>; AXES] {
        let pitches = row_major(piece, SIDE);
        from_fn(|axis| match axis {
            4 => Axis { size: channels, strides: [1, self.image.channel] },
            5 => Axis { size: 1, strides: [0; 2] },
            _ => Axis { size: piece[axis], strides: [pitches[axis], self.image.axes[axis]] },
        })
    }

    /// Fills every line of the chunks that `channels` of one group have.
    ///
    /// # Safety
    /// The processor has a `Multiplier`. The image is valid in `call` and has these channels, which are no more than
    /// the grid was made for, as the block is no larger. `scratch` has the `room`, and is this thread's alone.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    pub unsafe fn stage(&self, call: &Call, block: &Block, channels: &Channels, room: &Room, scratch: Address) {
        let (reached, count) = (self.reached(block), channels.channels.len());
        let first = self.image.index(channels.groups.start, channels.channels.start, reached.start);
        let (mut start, mut strides) = (self.image.address(call, DType::BF16, first).pointer::<u16>(), self.image.axes);
        if !self.is_channels_last() && reached.len() > 0 {
            (start, strides) = (room.turned.within(scratch), row_major(reached.size, count));
            // SAFETY: the block reaches no more pixels than `turned` has room for.
            unsafe { self.turn(call, &reached, channels, room.widened.within(scratch), start) };
        }
        let (chunk_pitch, volume) = (self.planes() * self.lines, self.sizes.iter().product::<usize>());
        // The windows of this block, over the part of the image that it reaches.
        let slides: [Slide; 4] = from_fn(|axis| {
            let slide = self.slides[axis].cropped(&(reached.start[axis]..reached.start[axis] + reached.size[axis]));
            Slide { origin: slide.position(block.start[axis], 0), ..slide }
        });
        for plane in 0..self.planes() {
            let phase = unravel(plane, self.phases);
            let firsts: [isize; 4] = from_fn(|axis| {
                slides[axis].origin + (phase[axis] * slides[axis].dilation % slides[axis].step) as isize
            });
            let inside: [Range<usize>; 4] = from_fn(|i| slides[i].inside(firsts[i], slides[i].step, self.sizes[i]));
            let mut to = room.lines.within(scratch).wrapping_add(plane * self.lines);
            for place in (Block { start: [0; 4], size: self.sizes }).rows() {
                let (mut from, mut exists) = (start.cast_const(), true);
                for axis in 0..3 {
                    let position = firsts[axis] + (place[axis] * slides[axis].step) as isize;
                    from = from.wrapping_offset(position.wrapping_mul(strides[axis] as isize));
                    exists &= inside[axis].contains(&place[axis]);
                }
                let row = Row { from, stride: strides[3], channels: count, to, len: self.sizes[3], chunk_pitch };
                // SAFETY: only pixels that the block reaches are read, and each chunk has this row of the plane.
                unsafe {
                    match self.folded {
                        Some(values) => row.fold(
                            &Slide { source: if exists { slides[3].source } else { 0 }, ..slides[3] },
                            values,
                            self.is_reversed,
                        ),
                        None => row.copy(firsts[3], slides[3].step, if exists { inside[3].clone() } else { 0..0 }),
                    }
                }
                to = to.wrapping_add(self.sizes[3]);
            }
            for chunk in 0..self.chunks_of(count) {
                // SAFETY: these are the plane's last lines.
                unsafe { to.add(chunk * chunk_pitch).write_bytes(0, self.lines - volume) };
            }
        }
    }

    /// Copies a block of the image to `to`, channels-last and without gaps.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage). `to` has room for that, and `widened` for the pixels that are turned at a time.
    #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
    unsafe fn turn(
        &self,
        call: &Call,
        block: &Block,
        Channels { groups, channels }: &Channels,
        widened: *mut f32,
        to: *mut u16,
    ) {
        let pieces = Blocks::at_most(block.size, TURNED_PIXELS);
        for channel in channels.clone().step_by(SIDE) {
            let (count, mut to) = (SIDE.min(channels.end - channel), to.wrapping_add(channel - channels.start));
            for piece in (0..pieces.count()).map(|index| pieces.get(index)) {
                let first = self.image.index(groups.start, channel, from_fn(|i| block.start[i] + piece.start[i]));
                let (from, axes) = (self.image.address(call, DType::BF16, first), self.axes(piece.size, count));
                // SAFETY: the piece lies in the block, whose pixels the pieces take in order.
                unsafe {
                    read::<Singles>(DType::BF16, from, widened, axes, true);
                    for pixel in 0..piece.len() {
                        narrow(widened.add(pixel * SIDE), to, first_values(count));
                        to = to.wrapping_add(channels.len());
                    }
                }
            }
        }
    }
}

/// A row of an image whose channels are contiguous, and the row of a plane that it fills.
struct Row {
    from: *const u16,
    stride: usize,
    channels: usize,
    to: *mut Line,
    len: usize,
    chunk_pitch: usize,
}

impl Row {
    /// Takes every `step`th pixel from `first` on, of which those `inside` exist.
    ///
    /// # Safety
    /// Those are valid to read, and each chunk's lines to write.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn copy(&self, first: isize, step: usize, inside: Range<usize>) {
        let (whole, last) = (self.channels.div_ceil(SIDE) - 1, first_values((self.channels - 1) % SIDE + 1));
        for position in 0..self.len {
            let from =
                self.from.wrapping_offset((first + (position * step) as isize).wrapping_mul(self.stride as isize));
            let exists = inside.contains(&position);
            for chunk in 0..whole + 1 {
                let mask = if chunk < whole { u32::MAX } else { last };
                // SAFETY: the mask keeps to the channels of a pixel that exists.
                unsafe {
                    let line = if exists {
                        _mm512_maskz_loadu_epi16(mask, from.add(chunk * SIDE).cast())
                    } else {
                        _mm512_setzero_si512()
                    };
                    self.to.add(chunk * self.chunk_pitch + position).write(line);
                }
            }
        }
    }

    /// Puts each window's pixels side by side, so many `values` apart, in the order of the filter's entries.
    ///
    /// # Safety
    /// The slide's source is valid to read, and each chunk's lines to write.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn fold(&self, slide: &Slide, values: usize, is_reversed: bool) {
        let (each, mask) = (SIDE / values, first_values(self.channels));
        for chunk in 0..slide.taps.div_ceil(each) {
            for position in 0..self.len {
                let mut line = _mm512_setzero_si512();
                for entry in chunk * each..slide.taps.min((chunk + 1) * each) {
                    let pixel =
                        slide.position(position, if is_reversed { slide.taps - 1 - entry } else { entry }) as usize;
                    if pixel < slide.source {
                        let lane = entry * values % SIDE;
                        let from = self.from.wrapping_add(pixel * self.stride).wrapping_sub(lane);
                        // SAFETY: the mask keeps to the channels of a pixel that exists.
                        line = unsafe { _mm512_mask_loadu_epi16(line, mask << lane, from.cast()) };
                    }
                }
                // SAFETY: the chunk has this position.
                unsafe { self.to.add(chunk * self.chunk_pitch + position).write(line) };
            }
        }
    }
}

//! The pixels that a block's windows cover, with their padding written out.

use std::array::from_fn;

use super::correlation::{Correlation, Operand, Slide};
use super::transfer::read;
use crate::DType;
use crate::backend::Call;
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, offsets, row_major, staggered, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::Vector;
use crate::op::nest::Axis;

/// An operand, with the windows that slide over it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Image {
    pub dtype: DType,
    pub operand: Operand,
    pub groups: usize,
    pub slides: [Slide; 4],
}

impl Correlation {
    pub fn source_image(&self) -> Image {
        Image { dtype: self.dtype, operand: self.source, groups: self.groups, slides: self.slides }
    }

    pub fn target_image(&self) -> Image {
        Image {
            dtype: self.dtype,
            operand: self.target,
            groups: self.groups,
            slides: self.sizes().map(Slide::identity),
        }
    }
}

/// How a patch is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    /// Not copied: the tensor has no padding and needs no conversion.
    InPlace,
    /// One channel after another.
    Planes,
    /// The channels of a pixel together.
    Pixels,
    /// The same, with each pixel filled up to whole vectors.
    Vectors,
    /// The channels of a pixel together, each a vector with a lane for each group.
    Groups,
}

/// For each axis: the padding before a block, the padding after it, and its size. Blocks with the same margins have
/// their zeros in the same places. The default matches no block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Margins([[usize; 3]; 4]);

/// Output `o`, tap `t` and channel `c` of a block are at `o * steps + t * taps + c * channel`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Patch {
    image: Image,
    pub layout: Layout,
    /// Axes where each tap has a copy of its own, since that is smaller than the gaps between them.
    unfolded: [bool; 4],
    pitches: [usize; 4],
    pub steps: [usize; 4],
    pub taps: [usize; 4],
    pub channel: usize,
    /// The elements of scratch memory that it needs.
    pub len: usize,
    /// The cost of loading a full block.
    pub cost: f64,
}

impl Patch {
    /// For blocks of at most `size` outputs and `channels`.
    pub fn new(image: Image, layout: Layout, size: [usize; 4], channels: usize, registers: Registers) -> Self {
        let Image { operand, slides, .. } = image;
        let separate = |axis: usize| size[axis] * slides[axis].taps;
        let unfolded = from_fn(|axis| layout != Layout::InPlace && separate(axis) < slides[axis].reach(size[axis]));
        let extent: [_; 4] =
            from_fn(|axis| if unfolded[axis] { separate(axis) } else { slides[axis].reach(size[axis]) });
        let pixels = extent.iter().fold(1usize, |pixels, &len| pixels.saturating_mul(len));
        let Registers { lanes, lane_bytes, .. } = registers;
        let interleaved = |pitch: usize, channel| {
            let pitch = staggered(pitch, lane_bytes);
            (row_major(extent, pitch), channel, pixels.saturating_mul(pitch))
        };
        let (pitches, channel, len) = match layout {
            Layout::InPlace => (operand.axes, operand.channel, 0),
            Layout::Planes => {
                let plane = staggered(pixels.next_multiple_of(lanes), lane_bytes);
                (row_major(extent, 1), plane, plane.saturating_mul(channels))
            }
            Layout::Pixels => interleaved(channels, 1),
            Layout::Vectors => interleaved(channels.next_multiple_of(lanes), 1),
            Layout::Groups => interleaved(channels * lanes, lanes),
        };
        let step = |axis: usize| if unfolded[axis] { 1 } else { slides[axis].step };
        let tap = |axis: usize| if unfolded[axis] { size[axis] } else { slides[axis].dilation };
        let steps = from_fn(|axis| if size[axis] > 1 { step(axis) * pitches[axis] } else { 0 });
        let taps = from_fn(|axis| tap(axis) * pitches[axis]);

        let row = (extent[3], operand.axes[3] * if unfolded[3] { slides[3].step } else { 1 });
        let rows = (pixels / extent[3]) as f64;
        let cost = rows
            * match layout {
                Layout::InPlace => 0.0,
                Layout::Planes => cost::transfer(registers, row, (channels, operand.channel)),
                Layout::Pixels | Layout::Vectors => cost::transfer(registers, (channels, operand.channel), row),
                Layout::Groups => operand.groups_cost(registers, (channels, image.groups), row),
            };
        // Each tap of an unfolded axis is a transfer of its own, whose rows are short.
        let copies: f64 = (0..4).map(|axis| if unfolded[axis] { slides[axis].taps as f64 } else { 1.0 }).product();
        let runs = if unfolded[3] { rows * slides[3].taps as f64 } else { rows };
        let runs = runs * if layout == Layout::Planes { channels as f64 } else { 1.0 };
        let cost = cost + if copies > 1.0 { 2.0 * cost::CALL * copies + 2.0 * cost::SHORT_RUN * runs } else { 0.0 };
        Self { image, layout, unfolded, pitches, steps, taps, channel, len, cost }
    }

    /// The offset of each output of a block of `size`.
    pub fn outputs(&self, size: [usize; 4]) -> Vec<usize> {
        offsets(size, self.steps)
    }

    /// The start of the patch for `block`, which is copied to `scratch` unless it is in place.
    ///
    /// # Safety
    /// The operand is valid in `call`, `scratch` has room for `len` elements, and `margins` is either the default or as
    /// the last load into `scratch` left it.
    pub unsafe fn load<V: Vector>(
        &self,
        call: &Call,
        block: &Block,
        Channels { groups, channels }: &Channels,
        scratch: *mut V::Real,
        margins: &mut Margins,
    ) -> *const V::Real {
        let Image { dtype, operand, slides, .. } = self.image;
        let address = |position| operand.address(call, dtype, operand.index(groups.start, channels.start, position));
        if self.layout == Layout::InPlace {
            return address(from_fn(|axis| slides[axis].position(block.start[axis], 0) as usize)).pointer();
        }
        let needed = self.margins(block);
        if std::mem::replace(margins, needed) != needed && needed.0.iter().any(|[before, after, _]| before + after > 0)
        {
            // SAFETY: `scratch` has room for that many.
            unsafe { scratch.write_bytes(0, self.len) };
        }
        let copies: [_; 4] = from_fn(|axis| if self.unfolded[axis] { slides[axis].taps } else { 1 });
        'copies: for copy in 0..copies.iter().product() {
            let mut axes = [Axis { size: channels.len(), strides: [self.channel, operand.channel] }; 6];
            axes[5] = Axis { size: groups.len(), strides: [1, operand.group] };
            let (mut position, mut offset) = ([0; 4], 0);
            for (axis, tap) in unravel(copy, copies).into_iter().enumerate() {
                let (slide, size) = (&slides[axis], block.size[axis]);
                let (step, count) = if self.unfolded[axis] { (slide.step, size) } else { (1, slide.reach(size)) };
                let first = slide.position(block.start[axis], tap);
                let inside = slide.inside(first, step, count);
                if inside.is_empty() {
                    continue 'copies;
                }
                position[axis] = (first + (inside.start * step) as isize) as usize;
                offset += tap * self.taps[axis] + inside.start * self.pitches[axis];
                axes[axis] =
                    Axis { size: inside.len(), strides: [self.pitches[axis], step.wrapping_mul(operand.axes[axis])] };
            }
            let whole_vectors = matches!(self.layout, Layout::Vectors | Layout::Groups);
            // SAFETY: the positions lie inside both the source and the patch.
            unsafe { read::<V>(dtype, address(position), scratch.add(offset), axes, whole_vectors) };
        }
        scratch
    }

    /// The memory that loading `block` reads.
    pub fn ahead(&self, call: &Call, block: &Block, channels: &Channels) -> Ahead {
        let Image { dtype, operand, slides, .. } = self.image;
        let covered = Block::of(from_fn(|axis| slides[axis].covered(block.start[axis], block.size[axis])));
        operand.ahead(call, dtype, &covered, channels)
    }

    fn margins(&self, block: &Block) -> Margins {
        Margins(from_fn(|axis| {
            let (slide, size) = (&self.image.slides[axis], block.size[axis]);
            let first = slide.position(block.start[axis], 0);
            let after = first + slide.reach(size) as isize - slide.source as isize;
            [(-first).max(0) as usize, after.max(0) as usize, size]
        }))
    }
}

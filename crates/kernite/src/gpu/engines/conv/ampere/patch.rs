//! Boxes of a channels-last image in shared memory: the host's side of `patch.h`.

use std::array::from_fn;

use super::even_part;
use crate::DType;
use crate::gpu::engines::require;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::NARROW_EXTENT;
use crate::op::conv::{ConvProblem, slot};

/// Along the width, the height, the depth and the batch.
pub(super) type Sizes = [usize; 4];

/// A position has seven bits for each axis.
pub(super) const LONGEST_SIDE: usize = 126;
/// What copying a pixel of a patch costs, as a share of multiplying a pixel of its tile.
const COPIED_SHARE: f64 = 0.1;

pub(super) fn inward([d, h, w]: [usize; 3], batch: usize) -> Sizes {
    [w, h, d, batch]
}

pub(super) fn volume(sizes: Sizes) -> usize {
    sizes.iter().product()
}

pub(super) fn parts(whole: Sizes, part: Sizes) -> Sizes {
    from_fn(|axis| whole[axis].div_ceil(part[axis]))
}

/// Adds what `BOX_OF(name)` needs.
pub(super) fn bind_box(launch: KernelLaunch, name: &str, sizes: Sizes) -> KernelLaunch {
    (0..4).fold(launch, |launch, axis| launch.divisor(format!("{name}{axis}"), sizes[axis]))
}

/// The tile of `most` pixels or less, with a `halo`, that covers `whole` most cheaply. `paid` pads a tile's pixels.
pub(super) fn best_tile(whole: Sizes, halo: Sizes, most: usize, paid: impl Fn(usize) -> usize) -> Option<Sizes> {
    let limit = |axis: usize, most: usize| whole[axis].min(most).min(LONGEST_SIDE.saturating_sub(halo[axis]));
    let sides = |axis, most| (1..=limit(axis, most)).filter(move |&side| side == even_part(whole[axis], side));
    let planes = sides(0, most).flat_map(|w| sides(1, most / w).map(move |h| (w, h)));
    // Images past the last have numbers too, where the pixels are padded.
    let tiles = planes.flat_map(|(w, h)| {
        sides(2, most / (w * h)).map(move |d| [w, h, d, even_part(whole[3], (most / (w * h * d)).min(64))])
    });
    let cost = |tile: Sizes| {
        let copied = volume(from_fn(|axis| tile[axis] + halo[axis]));
        volume(parts(whole, tile)) as f64 * (paid(volume(tile)) as f64 + COPIED_SHARE * copied as f64)
    };
    tiles.min_by_key(|&tile| cost(tile).to_bits())
}

#[derive(Clone, Copy)]
pub(super) struct Image {
    slot: usize,
    dtype: DType,
    pub sizes: Sizes,
    strides: Sizes,
    group_stride: usize,
    /// Of 16 bytes, in a group's channels.
    pub vectors: usize,
    pub bytes: f64,
}

/// A box of an image, as it lies in shared memory.
#[derive(Clone, Copy)]
pub(super) struct Patch {
    sizes: Sizes,
    /// Those that are copied, which may run on past the box.
    pub pixels: usize,
    /// In vectors of 16 bytes.
    pub pitches: Sizes,
    pub bytes: usize,
}

impl Image {
    pub fn of(problem: &ConvProblem, slot: usize) -> Result<Self, String> {
        let (channels, sizes, given) = match slot {
            slot::X => (problem.channels, problem.geometry.input, problem.x),
            _ => (problem.filters, problem.geometry.output, problem.y),
        };
        let (dtype, sizes, strides) = (problem.dtype, inward(sizes, problem.batch), inward(given.spatial, given.outer));
        let lanes = 16 / dtype.size();
        let is_in_vectors = strides.into_iter().chain([channels, given.group]).all(|it| it.is_multiple_of(lanes));
        require!(given.channel == 1 && is_in_vectors, "needs contiguous channels in multiples of 16 bytes");
        let bytes = (volume(sizes) * problem.groups * channels * dtype.size()) as f64;
        Ok(Self { slot, dtype, sizes, strides, group_stride: given.group, vectors: channels / lanes, bytes })
    }

    /// The patch of a `tile` with a `halo`, and with so many `vectors` in a pixel, if its offsets can be counted.
    ///
    /// Any eight pixels that follow each other in the tile meet every bank, since a pixel's pitch is odd, and each other
    /// pitch differs from a gapless tile's by whole turns of the banks.
    pub fn patch(&self, tile: Sizes, halo: Sizes, vectors: usize) -> Option<Patch> {
        let sizes: Sizes = from_fn(|axis| tile[axis] + halo[axis]);
        let (mut gapless, mut end) = (vectors | 1, vectors | 1);
        let pitches = from_fn(|axis| {
            let pitch = end + gapless.wrapping_sub(end) % 8;
            (gapless, end) = (gapless * tile[axis], pitch * sizes[axis]);
            pitch
        });
        let span: usize = (0..4).map(|axis| (sizes[axis] - 1) * self.strides[axis]).sum();
        let fits = span < NARROW_EXTENT && end <= u16::MAX.into();
        fits.then_some(Patch { sizes, pixels: volume(sizes), pitches, bytes: 16 * end })
    }

    /// Adds the image as `name`, with what `PATCH_OF(name, ...)` needs.
    pub fn bind(&self, launch: KernelLaunch, name: &'static str, patch: &Patch) -> KernelLaunch {
        let per_axis = |launch: KernelLaunch, axis: usize| {
            launch
                .index(format!("{name}_limit{axis}"), self.sizes[axis])
                .index(format!("{name}_stride{axis}"), self.strides[axis])
        };
        (0..4)
            .fold(bind_box(launch, &format!("{name}_size"), patch.sizes), per_axis)
            .input(name, self.dtype, self.slot)
            .index(format!("{name}_group"), self.group_stride)
            .index(format!("{name}_pixels"), patch.pixels)
            .bits(format!("{name}_pitches"), patch.pitches.iter().rev().fold(0, |all, &it| all << 16 | it as u64))
    }
}

impl Patch {
    /// With zeros after a tile that has no halo, up to a `multiple` of pixels.
    pub fn padded(self, multiple: usize) -> Self {
        let pixels = self.pixels.next_multiple_of(multiple);
        Self { pixels, bytes: 16 * pixels * self.pitches[0], ..self }
    }

    /// Of the list of its pixels' sites.
    pub fn list_bytes(&self) -> usize {
        8 * self.pixels
    }
}

//! A convolution's operands as TMA addresses them, or the reason that it cannot.

use super::LOWERCASE_AXES;
use crate::DType;
use crate::gpu::engines::conv::phase::{Gather, GatherAxis, Phase, forward_axis};
use crate::gpu::engines::product::output::{flat_stride, prefixed};
use crate::gpu::engines::product::tma::{Addressable, Right};
use crate::gpu::engines::require;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::tensor_map::BoxShape;
use crate::op::conv::{ConvProblem, ConvStrides, slot};

/// One of a problem's two images.
#[derive(Clone, Copy, Debug)]
pub(super) struct Image {
    pub slot: usize,
    dtype: DType,
    batch: usize,
    groups: usize,
    pub channels: usize,
    pub sizes: [usize; 3],
    strides: ConvStrides,
}

impl Image {
    pub fn of(problem: &ConvProblem, slot: usize) -> Self {
        let (channels, sizes, strides) = match slot {
            slot::X => (problem.channels, problem.geometry.input, problem.x),
            _ => (problem.filters, problem.geometry.output, problem.y),
        };
        Self { slot, dtype: problem.dtype, batch: problem.batch, groups: problem.groups, channels, sizes, strides }
    }

    pub fn pixels(&self) -> usize {
        self.batch * self.sizes.iter().product::<usize>()
    }

    pub fn bytes(&self) -> f64 {
        (self.pixels() * self.groups * self.channels * self.dtype.size()) as f64
    }

    /// As channels, pixels and groups.
    pub fn flat(&self) -> Result<Addressable, String> {
        let axes = [(self.channels, self.strides.channel), self.all_pixels()?, (self.groups, self.strides.group)];
        Addressable::new("an image", self.dtype, &axes)
    }

    /// As pixels, channels, groups and the batch.
    pub fn planes(&self) -> Result<Addressable, String> {
        let pixel =
            flat_stride(self.sizes.into_iter().zip(self.strides.spatial)).ok_or("needs evenly spaced pixels")?;
        let ConvStrides { outer, group, channel, .. } = self.strides;
        Addressable::new(
            "an image",
            self.dtype,
            &[
                (self.sizes.iter().product(), pixel),
                (self.channels, channel),
                (self.groups, group),
                (self.batch, outer),
            ],
        )
    }

    /// As the width, the channels of all groups, the height, the depth and the batch.
    pub fn rows(&self) -> Result<Addressable, String> {
        let ConvStrides { outer, group, channel, spatial } = self.strides;
        let channel = flat_stride([(self.groups, group), (self.channels, channel)].into_iter())
            .ok_or("needs evenly spaced channels")?;
        let [d, h, w] = std::array::from_fn(|axis| (self.sizes[axis], spatial[axis]));
        Addressable::new(
            "an image",
            self.dtype,
            &[w, (self.groups * self.channels, channel), h, d, (self.batch, outer)],
        )
    }

    /// As the pixels of the whole batch, channels and groups.
    pub fn flat_planes(&self) -> Result<Addressable, String> {
        Addressable::new(
            "an image",
            self.dtype,
            &[self.all_pixels()?, (self.channels, self.strides.channel), (self.groups, self.strides.group)],
        )
    }

    fn all_pixels(&self) -> Result<(usize, usize), String> {
        let axes = prefixed(self.batch, self.sizes).into_iter().zip(prefixed(self.strides.outer, self.strides.spatial));
        Ok((self.pixels(), flat_stride(axes).ok_or("needs evenly spaced pixels")?))
    }

    /// As the channels of all groups, the last `rank` spatial axes from the innermost, and the batch.
    pub fn spatial(&self, rank: usize) -> Result<Addressable, String> {
        let ConvStrides { outer, group, channel, spatial } = self.strides;
        let is_lined_up = group == self.channels && (group * self.dtype.size()).is_multiple_of(16);
        require!(self.groups == 1 || is_lined_up, "needs groups of a multiple of 16 bytes, side by side");
        let pixels = (3 - rank..3).rev().map(|axis| (self.sizes[axis], spatial[axis]));
        let axes: Vec<_> =
            [(self.groups * self.channels, channel)].into_iter().chain(pixels).chain([(self.batch, outer)]).collect();
        Addressable::new("an image", self.dtype, &axes)
    }
}

/// The source of a gather as runs of pixels, one tap at a time: the host's side of `im2col.h`.
#[derive(Clone, Debug)]
pub(super) struct Windows {
    pub image: Image,
    tensor: Addressable,
    /// 0 where each result meets just its own pixel.
    pub rank: usize,
    /// The results of the largest phase.
    pub grid: [usize; 3],
    lower: [isize; 3],
    upper: [isize; 3],
    stride: [usize; 3],
    source_step: [isize; 3],
}

impl Windows {
    pub fn new(image: Image, axes: &[GatherAxis; 3]) -> Result<Self, String> {
        let reaches = |axis: &GatherAxis| {
            axis.phases.iter().filter(|phase| phase.taps > 0).map(|phase| axis.reach(phase)).collect::<Vec<_>>()
        };
        let lower = axes.each_ref().map(|axis| reaches(axis).iter().map(|reach| reach.0).min().unwrap_or(0));
        let last = axes.each_ref().map(|axis| reaches(axis).iter().map(|reach| reach.1).max().unwrap_or(0));
        let grid = axes.each_ref().map(|axis| axis.phases[0].results);
        let stride: [usize; 3] = std::array::from_fn(|i| if grid[i] > 1 { axes[i].stride } else { 1 });
        let upper =
            std::array::from_fn(|i| lower[i] + ((grid[i] - 1) * stride[i] + 1) as isize - image.sizes[i] as isize);
        let is_plain = |i: usize| [lower[i], last[i], upper[i]] == [0; 3] && stride[i] == 1;
        let flat = image.flat().ok().filter(|_| (0..3).all(is_plain));
        let rank = match flat {
            Some(_) => 0,
            None if is_plain(0) && grid[0] == 1 => 2,
            None => 3,
        };
        // The corners and a tap's offset share a few bits among the axes.
        let limit = if rank == 3 { 16 } else { 128 };
        let fits = |i: usize| {
            [lower[i], upper[i]].iter().all(|corner| (-limit..limit).contains(corner)) && last[i] - lower[i] < 2 * limit
        };
        require!(
            (0..3).all(|i| fits(i) && stride[i] <= 8),
            "needs strides up to 8 and windows within {limit} of the image"
        );
        let tensor = flat.map_or_else(|| image.spatial(rank), Ok)?;
        Ok(Self {
            image,
            tensor,
            rank,
            grid,
            lower,
            upper,
            stride,
            source_step: axes.each_ref().map(|axis| axis.source_step),
        })
    }

    /// Whether a ragged last chunk of channels would run into the next group.
    pub fn needs_whole_chunks(&self) -> bool {
        self.rank > 0 && self.image.groups > 1
    }

    /// How far the first tap of `phase` is into the window, along `axis`.
    pub fn offset(&self, axis: usize, phase: &Phase) -> isize {
        if phase.taps > 0 { phase.source - self.lower[axis] } else { 0 }
    }

    /// As `bind`, for a kernel that finds any tap of a forward pass by its number.
    pub fn bind_every_tap(
        &self,
        launch: KernelLaunch,
        problem: &ConvProblem,
        row_bytes: usize,
        pixels: usize,
    ) -> KernelLaunch {
        (0..3).fold(self.bind(launch, row_bytes, pixels).define("SPATIAL_RANK", self.rank), |launch, i| {
            let offset = self.offset(i, &forward_axis(problem, i).phases[0]);
            launch
                .divisor(format!("window_{}", LOWERCASE_AXES[i]), problem.geometry.window[i])
                .signed(format!("offset_{}", LOWERCASE_AXES[i]), offset)
        })
    }

    /// Adds `source`, loaded as `pixels` rows of `row_bytes`.
    pub fn bind(&self, launch: KernelLaunch, row_bytes: usize, pixels: usize) -> KernelLaunch {
        let channels = row_bytes / self.image.dtype.size();
        let mut map = self.tensor.tiled(&[channels, pixels]);
        if self.rank > 0 {
            let inward = || (3 - self.rank..3).rev();
            let [lower, upper] = [self.lower, self.upper].map(|corner| inward().map(|axis| corner[axis]).collect());
            map.shape = BoxShape::Im2col { lower, upper, channels, pixels };
            map.steps = [1].into_iter().chain(inward().map(|axis| self.stride[axis])).chain([1]).collect();
        }
        let per_axis = |launch: KernelLaunch, i: usize| {
            launch
                .index(format!("stride_{}", LOWERCASE_AXES[i]), self.stride[i])
                .signed(format!("source_step_{}", LOWERCASE_AXES[i]), self.source_step[i])
                .divisor(format!("grid_{}", LOWERCASE_AXES[i]), self.grid[i])
                .signed(format!("lower_{}", LOWERCASE_AXES[i]), self.lower[i])
        };
        (0..3)
            .fold(launch, per_axis)
            .header(include_str!("../../../kernels/sm90/im2col.h"))
            .define("ROW_BYTES", row_bytes)
            .tensor_map("source", map, self.image.slot)
            .index("group_channels", self.image.channels)
    }
}

/// The filter of a gather, one tap at a time.
#[derive(Clone, Debug)]
pub(super) struct Filter {
    pub operand: Right,
    pub bytes: f64,
}

impl Filter {
    pub fn new(problem: &ConvProblem, gather: &Gather, columns: usize) -> Result<Self, String> {
        let (strides, taps, dtype) = (gather.filter, problem.geometry.taps(), problem.dtype);
        let tap =
            flat_stride(problem.geometry.window.into_iter().zip(strides.spatial)).ok_or("needs evenly spaced taps")?;
        let axes =
            [(gather.depth, strides.channel), (columns, strides.outer), (taps, tap), (problem.groups, strides.group)];
        let bytes = (problem.groups * columns * gather.depth * taps * dtype.size()) as f64;
        Ok(Self { operand: Right::new("the filter", dtype, axes)?, bytes })
    }

    /// Adds `filter`, loaded as `columns` by `row_bytes` of depth.
    pub fn bind(&self, launch: KernelLaunch, row_bytes: usize, columns: usize) -> KernelLaunch {
        self.operand.bind(launch, "filter", slot::W, [row_bytes, columns])
    }
}

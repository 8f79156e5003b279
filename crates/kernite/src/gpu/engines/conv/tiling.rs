//! A convolution at stride 1 as overlapping tiles, which Winograd's and Fourier's methods transform.

use super::images::{Images, Target, pair};
use crate::gpu::engines::require;
use crate::gpu::launch::KernelLaunch;
use crate::op::conv::{ConvProblem, Pass, slot};

/// Any pass as a correlation of `source` with `other`. The data gradient is one with the filter mirrored.
#[derive(Clone, Copy, Debug)]
pub(super) struct TiledLayer {
    pub problem: ConvProblem,
    pub source: Images,
    /// The filter, with an image for each channel of the source; or for the filter gradient, the output's gradient.
    pub other: Images,
    pub target: Target,
    pub is_filter_gradient: bool,
    pub window: [usize; 2],
    pub dilation: [usize; 2],
    pub pad: [isize; 2],
}

impl TiledLayer {
    pub fn of(problem: &ConvProblem) -> Result<Self, String> {
        let geometry = &problem.geometry;
        require!(pair(geometry.stride) == [1; 2], "needs stride 1");
        require!(
            (1..3).all(|axis| geometry.extent(axis) < 1 << 20),
            "needs a filter that spans fewer than 2^20 pixels"
        );
        let [x, w, y] = [slot::X, slot::W, slot::Y].map(|slot| Images::of(problem, slot));
        let pad = pair(geometry.pad).map(|pad| pad as isize);
        let (source, other, pad) = match problem.pass {
            Pass::Forward => (x, w.transposed(), pad),
            Pass::BackwardData => {
                (y, w.mirrored(), [0, 1].map(|axis| geometry.extent(axis + 1) as isize - 1 - pad[axis]))
            }
            Pass::BackwardFilter => (x, y, pad),
        };
        Ok(Self {
            problem: *problem,
            source,
            other,
            target: Target::of(problem),
            is_filter_gradient: problem.pass == Pass::BackwardFilter,
            window: pair(geometry.window),
            dilation: pair(geometry.dilation),
            pad,
        })
    }

    /// The images that tiles cover without overlap.
    pub fn tiled(&self) -> &Images {
        if self.is_filter_gradient { &self.other } else { &self.target.images }
    }

    /// The points of a cyclic transform that takes a whole axis as one tile. The padding at its two ends may overlap.
    pub fn cycle(&self, axis: usize) -> usize {
        let (outputs, taps) = (self.tiled().size[axis].div_ceil(self.dilation[axis]), self.window[axis]);
        let padded = outputs + taps - 1;
        match usize::try_from(self.pad[axis]) {
            Ok(pad) if self.dilation[axis] == 1 => {
                (pad + self.source.size[axis]).max(padded.saturating_sub(pad)).max(outputs).max(taps).min(padded)
            }
            _ => padded,
        }
    }

    /// All the tiles of a transform of `size` points along each axis.
    pub fn tiles(&self, size: [usize; 2], is_cyclic: bool) -> Tiles {
        let span = [0, 1].map(|axis| match is_cyclic && size[axis] >= self.cycle(axis) {
            true => self.tiled().size[axis].div_ceil(self.dilation[axis]),
            false => size[axis] + 1 - self.window[axis],
        });
        let counts = [0, 1].map(|axis| {
            let (pixels, dilation) = (self.tiled().size[axis], self.dilation[axis]);
            pixels / (span[axis] * dilation) * dilation + (pixels % (span[axis] * dilation)).min(dilation)
        });
        let count = self.source.count * counts[0] * counts[1];
        Tiles { first: 0, count, counts, outputs: span, span, dilation: self.dilation, pad: [0; 2] }
    }
}

/// A run of the tiles of some images. Those past the last image hold zeros.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiles {
    first: usize,
    pub count: usize,
    /// In each image.
    pub counts: [usize; 2],
    outputs: [usize; 2],
    /// The pixels that are read or written of each.
    pub span: [usize; 2],
    pub dilation: [usize; 2],
    pad: [isize; 2],
}

impl Tiles {
    /// Each image of a filter is one tile.
    pub fn of_filter(filter: &Images) -> Self {
        let (ones, span) = ([1; 2], filter.size);
        Self { first: 0, count: filter.count, counts: ones, outputs: span, span, dilation: ones, pad: [0; 2] }
    }

    pub fn run(self, first: usize, count: usize) -> Self {
        Self { first, count, ..self }
    }

    /// The overlapping tiles of the source that give these outputs.
    pub fn of_source(self, size: [usize; 2], pad: [isize; 2]) -> Self {
        Self { span: size, pad, ..self }
    }

    /// Adds what `LOCATE_TILE` needs, and `first_tile`, `tile_count`, `pad_h` and `pad_w`.
    pub fn bind(&self, launch: KernelLaunch) -> KernelLaunch {
        let launch = launch.index("first_tile", self.first).divisor("tile_count", self.count);
        ["h", "w"].into_iter().enumerate().fold(launch, |launch, (axis, name)| {
            launch
                .divisor(format!("tiles_{name}"), self.counts[axis])
                .divisor(format!("dilation_{name}"), self.dilation[axis])
                .index(format!("tile_step_{name}"), self.outputs[axis] * self.dilation[axis])
                .signed(format!("pad_{name}"), self.pad[axis])
        })
    }
}

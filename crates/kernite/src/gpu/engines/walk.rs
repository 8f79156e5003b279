//! How the memory-bound kernels find their elements: loop nests, image strides and vector widths.

use std::fmt::Write;

use super::Context;
use crate::backend::OPERAND_ALIGNMENT;
use crate::gpu::capabilities::Capabilities;
use crate::gpu::launch::KernelLaunch;
use crate::op::nest::{Axes, Axis, Nest};
use crate::op::pointwise::MAX_INPUTS;
use crate::op::window::ImageStrides;
use crate::{DType, TensorDesc};

pub(super) const THREADS: usize = 256;

/// The most tensors in one walk, which a norm with an epilogue has.
const TENSORS: usize = MAX_INPUTS + 6;

/// How closely a kernel is compiled to its problem. Small problems gain nothing from a kernel of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fit {
    /// One element at a time, by a kernel that most shapes share.
    Loose,
    Tight,
}

impl Fit {
    /// The time to move `bytes`, biased so that a tight fit wins from about 100 KB.
    pub fn seconds(self, device: &Capabilities, bytes: usize) -> f64 {
        device.memory_seconds(match self {
            Self::Loose => 1.4 * bytes as f64,
            Self::Tight => 1.1 * bytes as f64 + 3e4,
        })
    }

    /// The most lanes that a vector of `dtype` may have.
    pub fn lanes(self, context: Context<'_>, dtype: DType) -> usize {
        if self == Self::Tight && context.aligned { OPERAND_ALIGNMENT / dtype.size() } else { 1 }
    }
}

/// The largest power of two, up to `most`, that divides all of `numbers`.
pub(super) fn dividing(most: usize, numbers: impl IntoIterator<Item = usize>) -> usize {
    1 << numbers.into_iter().fold(most, |bits, number| bits | number).trailing_zeros()
}

/// A loop nest over named tensors, in the memory order of the first.
#[derive(Clone, Debug)]
pub(super) struct Walk {
    names: Vec<&'static str>,
    pub nest: Nest<TENSORS>,
}

impl Walk {
    pub fn new(tensors: &[(&'static str, TensorDesc)], axes: Axes) -> Self {
        let descs = std::array::from_fn(|index| &tensors.get(index).unwrap_or(&tensors[0]).1);
        Self { names: tensors.iter().map(|&(name, _)| name).collect(), nest: Nest::new(descs, axes) }
    }

    pub fn len(&self) -> usize {
        self.nest.len()
    }

    /// The stride of each tensor along the innermost loop.
    pub fn steps(&self) -> Vec<usize> {
        self.nest.innermost().strides[..self.names.len()].into()
    }

    /// The strides of the tensor numbered `tensor` along every loop.
    pub fn strides(&self, tensor: usize) -> impl DoubleEndedIterator<Item = usize> {
        self.nest.axes.iter().map(move |axis| axis.strides[tensor])
    }

    /// The widest vector, up to `most`, in which the innermost loop can move `tensor`.
    pub fn lanes(&self, tensor: usize, most: usize) -> usize {
        let Axis { size, strides } = self.nest.innermost();
        if strides[tensor] == 1 { dividing(most, self.strides(tensor).rev().skip(1).chain([size])) } else { 1 }
    }

    /// The same nest with `lanes` elements in each step of the innermost loop.
    pub fn in_vectors(mut self, lanes: usize) -> Self {
        if let Some(Axis { size, strides }) = self.nest.axes.last_mut() {
            (*size, *strides) = (*size / lanes, strides.map(|stride| stride * lanes));
        }
        self
    }
}

/// The row-major position over `axes` of each element of `like`, as the offsets of a tensor.
pub(super) fn positions(like: &TensorDesc, axes: Axes) -> TensorDesc {
    let sizes = like.sizes().iter().enumerate().map(|(axis, &size)| if axes.contains(axis) { size } else { 1 });
    let numbered = TensorDesc::new(DType::I64, &sizes.collect::<Vec<_>>());
    numbered.and_then(|desc| desc.broadcast_to(like.sizes())).expect("it has no more elements than `like`")
}

/// A tensor with three spatial axes.
pub(super) fn image_desc(dtype: DType, sizes: [usize; 5], strides: ImageStrides) -> Result<TensorDesc, String> {
    let ImageStrides { batch, channel, spatial: [d, h, w] } = strides;
    TensorDesc::strided(dtype, &sizes, &[batch, channel, d, h, w]).map_err(|error| error.to_string())
}

/// Whether neighbouring threads should take neighbouring channels of an image.
pub(super) fn channels_are_inner(image: ImageStrides) -> bool {
    image.channel > 0 && image.spatial.iter().all(|&stride| stride == 0 || stride > image.channel)
}

/// The widest vector of channels, up to `most`, that all of `images` allow.
pub(super) fn channel_lanes(most: usize, channels: usize, images: &[ImageStrides]) -> usize {
    let strides = images.iter().flat_map(|image| image.spatial.into_iter().chain([image.batch]));
    if images.iter().all(|image| image.channel == 1) { dividing(most, strides.chain([channels])) } else { 1 }
}

/// How many channels a thread takes, and of each of `images` how many it moves at a time: see `kernels/channels.h`.
pub(super) fn lanes_of_channels<const N: usize>(
    context: Context<'_>,
    dtype: DType,
    channels: usize,
    images: [ImageStrides; N],
) -> (usize, [usize; N]) {
    let widths = images.map(|image| channel_lanes(Fit::Tight.lanes(context, dtype), channels, &[image]));
    // Channels that are apart still share the work of finding their pixels.
    let apart = [8, 4, 3, 2].into_iter().find(|&lanes| channels.is_multiple_of(lanes)).unwrap_or(1);
    let lanes = widths.into_iter().filter(|&width| width > 1).min().unwrap_or(apart);
    (lanes, widths.map(|width| width.min(lanes)))
}

impl KernelLaunch {
    /// `LOCATE_name(i)`, which declares the offset `t_name` of the point numbered `i` in each tensor `t`.
    pub(super) fn walk(mut self, name: &str, walk: &Walk, fit: Fit) -> Self {
        let mut axes: Vec<_> = walk.nest.axes.iter().rev().copied().collect();
        if fit == Fit::Loose {
            axes.resize(axes.len().next_multiple_of(4), Axis { size: 1, strides: [0; TENSORS] });
        }
        let mut code = format!("index_t {name}_rest = (i), {name}_digit");
        for tensor in &walk.names {
            let _ = write!(code, ", {tensor}_{name} = 0");
        }
        for (depth, axis) in axes.iter().enumerate() {
            if depth + 1 < axes.len() {
                self = self.divisor(format!("{name}_size{depth}"), axis.size);
                let _ = write!(code, "; {name}_digit = take_digit(&{name}_rest, {name}_size{depth})");
            } else {
                let _ = write!(code, "; {name}_digit = {name}_rest");
            }
            for (tensor, stride) in walk.names.iter().zip(axis.strides) {
                self = self.index(format!("{tensor}_{name}{depth}"), stride);
                let _ = write!(code, "; {tensor}_{name} += {name}_digit * {tensor}_{name}{depth}");
            }
        }
        self.define(format!("LOCATE_{name}(i)"), code)
    }

    /// The strides `name_n`, `name_c`, `name_d`, `name_h` and `name_w`.
    pub(super) fn image(self, name: &str, strides: ImageStrides) -> Self {
        let launch = self.index(format!("{name}_n"), strides.batch).index(format!("{name}_c"), strides.channel);
        launch.per_axis(name, strides.spatial)
    }

    /// As [`image`](Self::image), with the `lanes` that [`lanes_of_channels`] gives it.
    pub(super) fn channels(self, name: &str, strides: ImageStrides, lanes: usize) -> Self {
        self.image(name, strides).define(format!("{name}_lanes"), lanes)
    }

    /// `name_d`, `name_h` and `name_w`.
    pub(super) fn per_axis(self, name: &str, values: [usize; 3]) -> Self {
        let named = ["d", "h", "w"].into_iter().zip(values);
        named.fold(self, |launch, (axis, value)| launch.index(format!("{name}_{axis}"), value))
    }

    /// Compiles in `NAME_H` and `NAME_W`.
    pub(super) fn define_pair(self, name: &str, [h, w]: [usize; 2]) -> Self {
        self.define(format!("{name}_H"), h).define(format!("{name}_W"), w)
    }

    /// A thread for each vector of `lanes` channels at each of `cells` places in each image, for `LOCATE_CELL`.
    pub(super) fn cells(self, cells: Cells, threads: usize) -> Self {
        let Cells { vectors, lanes, counts: [_, rows, columns], .. } = cells;
        let (inner, outer) = if cells.channels_are_inner { (vectors, 1) } else { (1, vectors) };
        self.header(include_str!("../kernels/cells.h"))
            .define("LANES", lanes)
            .index("cell_count", cells.len())
            .divisor("inner_vectors", inner)
            .divisor("outer_vectors", outer)
            .divisor("cell_columns", columns)
            .divisor("cell_rows", rows)
            .divisor("cell_slices", cells.counts[0])
            .cover(cells.len(), threads)
    }
}

/// A batch of images, cut into one piece of work for each thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cells {
    pub batch: usize,
    pub vectors: usize,
    pub lanes: usize,
    pub counts: [usize; 3],
    pub channels_are_inner: bool,
}

impl Cells {
    pub fn len(&self) -> usize {
        self.batch * self.vectors * self.counts.iter().product::<usize>()
    }
}

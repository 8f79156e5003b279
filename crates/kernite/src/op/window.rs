//! The sliding window that convolution and pooling share.

use crate::TensorDesc;
use crate::error::{Result, ensure};

/// The most that a window, stride, dilation or padding may be, so that products of them cannot overflow.
const MAX_SETTING: usize = (1 << 31) - 1;

/// A setting for each spatial axis, or `None` for the default on all of them.
pub(crate) type PerAxis = Option<Vec<usize>>;

/// Three spatial axes, outermost first. Problems with fewer have leading axes of size 1.
///
/// Output position `o` and tap `t` meet input position `o * stride + t * dilation - pad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub input: [usize; 3],
    pub output: [usize; 3],
    pub window: [usize; 3],
    pub stride: [usize; 3],
    pub dilation: [usize; 3],
    /// The padding before the first element.
    pub pad: [usize; 3],
}

impl Geometry {
    pub fn taps(&self) -> usize {
        self.window.iter().product()
    }

    pub fn input_pixels(&self) -> usize {
        self.input.iter().product()
    }

    pub fn output_pixels(&self) -> usize {
        self.output.iter().product()
    }

    /// The input positions that one window reaches across.
    pub fn extent(&self, axis: usize) -> usize {
        (self.window[axis] - 1) * self.dilation[axis] + 1
    }

    /// The most positions that the padded input, or one step of the window or of a tap, covers.
    pub fn reach(&self, axis: usize) -> usize {
        let windows = (self.output[axis] - 1) * self.stride[axis] + self.extent(axis);
        windows.max(self.input[axis] + self.pad[axis]).max(self.stride[axis]).max(self.dilation[axis])
    }
}

/// The strides of an image, with three spatial axes. An axis of size 1 has stride 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ImageStrides {
    pub batch: usize,
    pub channel: usize,
    pub spatial: [usize; 3],
}

impl ImageStrides {
    pub fn of(desc: &TensorDesc) -> Self {
        let strides = desc.strides();
        Self { batch: strides[0], channel: strides[1], spatial: three(&strides[2..], 0) }
    }
}

/// `values` as the last of three, with `filler` before them.
pub(crate) fn three(values: &[usize], filler: usize) -> [usize; 3] {
    let mut all = [filler; 3];
    all[3 - values.len()..].copy_from_slice(values);
    all
}

/// Checks that `desc` is a batch of images, and gives the number of spatial axes.
pub(crate) fn spatial_rank(name: &str, desc: &TensorDesc) -> Result<usize> {
    ensure!(
        (3..=5).contains(&desc.rank()),
        "{name} has {} axes; expected batch, channels and one to three spatial axes",
        desc.rank()
    );
    ensure!(!desc.sizes()[1..].contains(&0), "{name} has sizes {:?}; only the batch may be 0", desc.sizes());
    Ok(desc.rank() - 2)
}

/// A setting for `rank` spatial axes, which is `least` by default and never less.
pub(crate) fn setting(name: &str, given: &PerAxis, rank: usize, least: usize) -> Result<[usize; 3]> {
    let Some(values) = given else { return Ok([least; 3]) };
    ensure!(values.len() == rank, "{name} is {values:?}; expected one value for each of {rank} spatial axes");
    ensure!(
        values.iter().all(|value| (least..=MAX_SETTING).contains(value)),
        "{name} is {values:?}; expected values from {least} to {MAX_SETTING}"
    );
    Ok(three(values, least))
}

/// The sizes of an image: `batch`, `channels` and the last `rank` of `spatial`.
pub(crate) fn image_sizes(batch: usize, channels: usize, spatial: [usize; 3], rank: usize) -> Vec<usize> {
    [&[batch, channels], &spatial[3 - rank..]].concat()
}

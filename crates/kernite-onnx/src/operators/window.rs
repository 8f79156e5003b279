//! The attributes that convolution and pooling share.

use crate::error::{Result, ensure, error};
use crate::graph::{Node, sizes_from};
use crate::trace::Symbol;

/// The most that a window, stride, dilation or padding may be, so that their products do not overflow.
const MAX_SETTING: usize = 1 << 30;

/// One entry for each spatial axis.
#[derive(Clone)]
pub(super) struct Window {
    pub sizes: Vec<usize>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub before: Vec<usize>,
    pub after: Vec<usize>,
}

/// Where `auto_pad` puts the odd one of its zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Same {
    Upper,
    Lower,
}

/// An attribute of `count` values, each `least` by default and never less.
pub(super) fn setting(node: &Node, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
    let Some(given) = node.ints(name)?.filter(|given| !given.is_empty()) else { return Ok(vec![least; count]) };
    let values = sizes_from(name, given)?;
    ensure!(
        values.len() == count && values.iter().all(|value| (least..=MAX_SETTING).contains(value)),
        "{name} is {values:?}; expected {count} values from {least} to {MAX_SETTING}"
    );
    Ok(values)
}

/// The sizes of the spatial axes of a batch of images.
pub(super) fn spatial(x: &Symbol) -> Result<&[usize]> {
    ensure!(x.rank() >= 3, "an input is {x}; expected a batch, channels and spatial axes");
    ensure!(Unsupported: x.rank() <= 5, "an input is {x}, but the limit is three spatial axes");
    Ok(&x.sizes()[2..])
}

impl Window {
    /// With the padding that `pads` spells out, and what `auto_pad` asks for in its place.
    pub fn read(node: &Node, sizes: &[usize]) -> Result<(Self, Option<Same>)> {
        let rank = sizes.len();
        ensure!(!sizes.contains(&0), "the window is {sizes:?}; expected no empty axis");
        let (strides, dilations) = (setting(node, "strides", rank, 1)?, setting(node, "dilations", rank, 1)?);
        let mut before = setting(node, "pads", 2 * rank, 0)?;
        let same = match node.text("auto_pad")?.unwrap_or("NOTSET") {
            "NOTSET" | "" | "VALID" => None,
            "SAME_UPPER" => Some(Same::Upper),
            "SAME_LOWER" => Some(Same::Lower),
            other => return Err(error!("auto_pad is {other:?}; expected NOTSET, VALID, SAME_UPPER or SAME_LOWER")),
        };
        let after = before.split_off(rank);
        Ok((Self { sizes: sizes.to_vec(), strides, dilations, before, after }, same))
    }

    /// The window that slides over `image`.
    pub fn over(node: &Node, sizes: &[usize], image: &[usize]) -> Result<Self> {
        ensure!(sizes.len() == image.len(), "the window is {sizes:?}, but the image is {image:?}");
        let (mut window, same) = Self::read(node, sizes)?;
        for (axis, &size) in image.iter().enumerate() {
            let reach =
                size.div_ceil(window.strides[axis]).saturating_sub(1) * window.strides[axis] + window.extent(axis);
            same.inspect(|&same| window.share_padding(axis, reach.saturating_sub(size), same));
        }
        Ok(window)
    }

    /// The positions that it reaches across.
    pub fn extent(&self, axis: usize) -> usize {
        (self.sizes[axis] - 1) * self.dilations[axis] + 1
    }

    pub fn share_padding(&mut self, axis: usize, total: usize, same: Same) {
        self.before[axis] = if same == Same::Upper { total / 2 } else { total.div_ceil(2) };
        self.after[axis] = total - self.before[axis];
    }
}

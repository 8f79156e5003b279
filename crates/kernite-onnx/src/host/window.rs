//! Where a sliding window lies along each spatial axis.

use std::ops::Range;

use super::arguments::{choice, positive};
use crate::error::{Result, ensure};
use crate::graph::Node;

/// A window along one axis. Every length is under 2^31, so that no product of two overflows.
#[derive(Clone, Copy, Default)]
pub(super) struct Slide {
    pub taps: i64,
    stride: i64,
    pub dilation: i64,
    before: i64,
    after: i64,
    input: i64,
    pub output: usize,
}

impl Slide {
    /// The windows that a node's attributes describe, with no input yet.
    pub fn unplaced(node: &Node, kernel: &[i64]) -> Result<Vec<Self>> {
        let listed = |name: &str, values: Option<&[i64]>, count: usize, least: i64| {
            let values = values.filter(|values| !values.is_empty()).map_or_else(|| vec![least; count], <[_]>::to_vec);
            let fits = values.len() == count && values.iter().all(|value| (least..=i32::MAX.into()).contains(value));
            ensure!(fits, "{name} is {values:?}; expected {count} values from {least} to {}", i32::MAX);
            Ok(values)
        };
        let rank = positive("the number of spatial axes", kernel.len() as i64)?;
        let kernel = listed("the kernel's shape", Some(kernel), rank, 1)?;
        let strides = listed("strides", node.ints("strides")?, rank, 1)?;
        let dilations = listed("dilations", node.ints("dilations")?, rank, 1)?;
        let pads = listed("pads", node.ints("pads")?, 2 * rank, 0)?;
        let slide = |axis: usize| Self {
            taps: kernel[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            before: pads[axis],
            after: pads[rank + axis],
            ..Self::default()
        };
        Ok((0..rank).map(slide).collect())
    }

    /// The windows over an input of these spatial sizes.
    pub fn all(node: &Node, kernel: &[i64], sizes: &[usize]) -> Result<Vec<Self>> {
        ensure!(kernel.len() == sizes.len(), "the kernel is {kernel:?}, but the spatial axes are {sizes:?}");
        let padding = choice(node, "auto_pad", &["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
        let (rounds_up, mut slides) = (node.flag("ceil_mode", false)?, Self::unplaced(node, kernel)?);
        for (slide, &size) in slides.iter_mut().zip(sizes) {
            let (input, span, stride) = (size as i64, slide.span(), slide.stride);
            ensure!(span <= i32::MAX.into(), "a window spans {span} elements");
            if padding.starts_with("SAME") {
                let total = ((size.div_ceil(stride as usize) as i64 - 1) * stride + span - input).max(0);
                slide.before = (total + i64::from(padding == "SAME_LOWER")) / 2;
                slide.after = total - slide.before;
            } else if padding == "VALID" {
                (slide.before, slide.after) = (0, 0);
            }
            let room = input + slide.before + slide.after - span + if rounds_up { stride - 1 } else { 0 };
            ensure!(room >= 0, "a window of {span} does not fit an axis of {size} with its padding");
            // Rounding up adds no window that starts past the input.
            let starts_outside = rounds_up && room / stride * stride >= input + slide.before;
            (slide.input, slide.output) = (input, (room / stride + 1 - i64::from(starts_outside)) as usize);
        }
        Ok(slides)
    }

    fn span(&self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// The least input that gives this many windows.
    pub fn input_for(&self, output: usize) -> usize {
        ((output as i64 - 1) * self.stride).saturating_add(self.span() - self.before - self.after).max(0) as usize
    }

    /// Where a tap of a window lies in the input. The padding is outside it.
    pub fn position(&self, window: usize, tap: i64) -> i64 {
        window as i64 * self.stride - self.before + tap * self.dilation
    }

    /// The taps of a window that lie in the input, or in it and its padding.
    pub fn taps_of(&self, window: usize, with_padding: bool) -> Range<i64> {
        let (start, end) = if with_padding { (-self.before, self.input + self.after) } else { (0, self.input) };
        let first_from = |edge: i64| ((edge - self.position(window, 0)).max(0) + self.dilation - 1) / self.dilation;
        first_from(start).min(self.taps)..first_from(end).min(self.taps)
    }
}

//! Cropping and scaling in one pass, with the anti-aliasing filters that PyTorch's users train with.

use std::f64::consts::PI;

use super::picture::Picture;
use crate::settings::named;

named! {
    /// The filter that scales a picture. All but `Nearest` widen when it shrinks, as Pillow's do.
    Interpolation, "interpolation" {
        /// A triangle.
        #[default]
        Bilinear = "bilinear",
        /// The Catmull-Rom spline.
        Bicubic = "bicubic",
        /// A sinc of three lobes.
        Lanczos = "lanczos",
        /// The mean of the pixels that are covered.
        Box = "box",
        /// The nearest pixel.
        Nearest = "nearest",
    }
}

/// The stretch of one axis that the result covers, in the picture's pixels. A negative length mirrors it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: f64,
    pub len: f64,
}

impl Span {
    pub fn whole(len: usize) -> Self {
        Self { start: 0.0, len: len as f64 }
    }

    /// The input position under the middle of each output position.
    pub fn nearest(self, inputs: usize, outputs: usize) -> Vec<usize> {
        let step = self.len / outputs as f64;
        (0..outputs).map(|output| ((self.start + (output as f64 + 0.5) * step) as usize).min(inputs - 1)).collect()
    }
}

/// For each output position, the first input position that it draws on and the weights from there.
fn taps(span: Span, inputs: usize, outputs: usize, filter: Interpolation) -> Vec<(usize, Vec<f32>)> {
    let step = span.len / outputs as f64;
    let reach = match filter {
        Interpolation::Nearest => return span.nearest(inputs, outputs).into_iter().map(|at| (at, vec![1.0])).collect(),
        Interpolation::Box => 0.5,
        Interpolation::Bilinear => 1.0,
        Interpolation::Bicubic => 2.0,
        Interpolation::Lanczos => 3.0,
    };
    let (width, sinc) = (step.abs().max(1.0), |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) });
    let kernel = |x: f64| match filter {
        Interpolation::Box | Interpolation::Nearest => 1.0,
        _ if x >= reach => 0.0,
        Interpolation::Lanczos => sinc(x) * sinc(x / reach),
        Interpolation::Bilinear => 1.0 - x,
        Interpolation::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        Interpolation::Bicubic => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
    };
    let tap = |output: usize| {
        let centre = span.start + (output as f64 + 0.5) * step;
        let [first, end] = [-reach, reach].map(|side| ((centre + side * width + 0.5) as usize).min(inputs));
        let weights = (first..end).map(|input| kernel((input as f64 + 0.5 - centre).abs() / width));
        let sum: f64 = weights.clone().sum();
        (first, weights.map(|weight| (weight / sum) as f32).collect())
    };
    (0..outputs).map(tap).collect()
}

/// The part of `picture` within two spans, at `height` by `width`, with the picture's own channels.
pub(super) fn resample(
    picture: &Picture,
    [rows, columns]: [Span; 2],
    [height, width]: [usize; 2],
    filter: Interpolation,
) -> Vec<u8> {
    let [channels, source_height, source_width] = picture.shape;
    let columns = taps(columns, source_width, width, filter);
    let left = columns.iter().map(|(first, _)| *first).min().unwrap_or(0);
    let right = columns.iter().map(|(first, weights)| first + weights.len()).max().unwrap_or(0);
    let (mut line, mut result) =
        (vec![0.0f32; (right - left) * channels], Vec::with_capacity(height * width * channels));
    // Rows first, since that pass meets the most pixels and vectorises.
    for (first, weights) in taps(rows, source_height, height, filter) {
        line.fill(0.0);
        for (row, weight) in (first..).zip(weights) {
            let source = &picture.pixels[(row * source_width + left) * channels..];
            line.iter_mut().zip(source).for_each(|(sum, &value)| *sum += weight * f32::from(value));
        }
        if channels == 3 {
            across::<3>(&line, left, &columns, &mut result)
        } else {
            across::<1>(&line, left, &columns, &mut result)
        }
    }
    result
}

fn across<const CHANNELS: usize>(line: &[f32], left: usize, columns: &[(usize, Vec<f32>)], result: &mut Vec<u8>) {
    for (first, weights) in columns {
        let mut sums = [0.5; CHANNELS];
        for (pixel, weight) in line.as_chunks::<CHANNELS>().0[first - left..].iter().zip(weights) {
            sums.iter_mut().zip(pixel).for_each(|(sum, value)| *sum += weight * value);
        }
        result.extend(sums.map(|sum| sum as u8));
    }
}

//! Resizing images by nearest, linear or cubic interpolation.

use std::array::from_fn;
use std::ops::RangeInclusive;

use super::Problem;
use super::spec::{Parameters, Spec, is_float, operation, same_type};
use super::window::{ImageStrides, spatial_rank};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    /// `x` going forward, and `dy` going backward.
    pub const SOURCE: usize = 0;
    pub const OUT: usize = 1;
}

/// The most pixels along an axis. Engines keep a table for each axis.
const MAX_SIZE: usize = 1 << 24;

/// How far from 0 a coordinate may be, so that it fits 32 bits and their fraction.
const MAX_COORDINATE: f64 = (1 << 28) as f64;

/// How many times its image the pixels of an antialiased axis may span, which bounds the taps of all of them.
const MAX_ANTIALIASED_SPAN: f64 = 8.0;

/// A coordinate that is this near to a tie counts as on it, so a ratio such as 1/49 need not be exact.
const TIE: f64 = 1.0 / (1 << 27) as f64;

/// Which pixel [`Resize::nearest`] takes for a coordinate between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// The one before.
    Down,
    /// The one after.
    Up,
    /// The nearer, and of two as near the one before.
    HalfDown,
    /// The nearer, and of two as near the one after.
    HalfUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

/// What every filter comes to where the coordinates are whole numbers.
const COPY: Filter = Filter::Nearest(Rounding::Down);

/// The settings of a resizing.
///
/// Along each spatial axis, result `i` is interpolated at the source coordinate `i * scale + offset`, where pixel `j`
/// has its centre at `j`. By default the two images' outer edges meet: `scale` is `source / result` pixels, and
/// `offset` is `(scale - 1) / 2`. The pixels at the edges repeat outside.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::Resize};
///
/// let device = Device::open("auto")?;
/// let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[1, 1, 2])?, &[0.0f32, 4.0])?;
/// let resize = Resize::linear().forward(x.desc(), [4])?;
/// let mut y = Tensor::zeros(&device, resize.output())?;
/// device.plan(&resize)?.run(x.view(), y.view_mut())?;
/// assert_eq!(y.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Resize {
    filter: Filter,
    coordinates: Option<Vec<(f64, f64)>>,
    align_corners: bool,
    exclude_outside: bool,
    antialias: bool,
}

impl Resize {
    /// Copies one pixel.
    pub fn nearest(rounding: Rounding) -> Self {
        Self::by(Filter::Nearest(rounding))
    }

    /// Weighs two pixels along each axis.
    pub fn linear() -> Self {
        Self::by(Filter::Linear)
    }

    /// Weighs four pixels along each axis by Keys's kernel, whose `coefficient` is usually -0.75 or -0.5.
    pub fn cubic(coefficient: f64) -> Self {
        Self::by(Filter::Cubic(coefficient))
    }

    fn by(filter: Filter) -> Self {
        Self { filter, coordinates: None, align_corners: false, exclude_outside: false, antialias: false }
    }

    /// Gives each spatial axis its `(scale, offset)`, in place of those that follow from the sizes.
    pub fn coordinates(self, coordinates: impl AsRef<[(f64, f64)]>) -> Self {
        Self { coordinates: Some(coordinates.as_ref().into()), ..self }
    }

    /// Has the centres of the two images' first pixels meet, and those of their last.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Leaves out the taps that fall outside the source, and scales the others up to a sum of 1.
    ///
    /// Coordinates then stay within half a pixel of the outer centres, or half the scale if that widens the filter.
    pub fn exclude_outside(self, exclude_outside: bool) -> Self {
        Self { exclude_outside, ..self }
    }

    /// Widens a linear or cubic filter by the scale, along the axes that shrink.
    pub fn antialias(self, antialias: bool) -> Self {
        Self { antialias, ..self }
    }

    /// Resizes `x` to these sizes of its spatial axes.
    pub fn forward(&self, x: &TensorDesc, sizes: impl AsRef<[usize]>) -> Result<ResizeForward> {
        let sizes = sizes.as_ref();
        let spec = Spec::new("resize", self.resolve(x, sizes, false)?).input(slot::SOURCE, "x", x);
        Ok(ResizeForward(spec.output(slot::OUT, "y", &x.resized(&[&x.sizes()[..2], sizes].concat())?)))
    }

    /// The gradient of `x`, which only lends its shape and layout.
    pub fn backward(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<ResizeBackward> {
        spatial_rank("x", x)?;
        spatial_rank("dy", dy)?;
        same_type("dy", dy, x.dtype())?;
        let (leading, expected) = (&dy.sizes()[..2], &x.sizes()[..2]);
        ensure!(leading == expected, "dy has a batch and channels of {leading:?}, but x of {expected:?}");
        let spec = Spec::new("resize backward", self.resolve(x, &dy.sizes()[2..], true)?).input(slot::SOURCE, "dy", dy);
        Ok(ResizeBackward(spec.output(slot::OUT, "dx", &x.resized(x.sizes())?)))
    }

    fn resolve(&self, x: &TensorDesc, sizes: &[usize], is_backward: bool) -> Result<Resolved> {
        let (rank, filter) = (spatial_rank("x", x)?, self.filter);
        is_float("x", x)?;
        ensure!(sizes.len() == rank, "the result's sizes are {sizes:?}; expected one for each of {rank} spatial axes");
        for (name, sizes) in [("x", &x.sizes()[2..]), ("the result", sizes)] {
            ensure!(!sizes.contains(&0), "{name} has the spatial sizes {sizes:?}; expected 1 or more");
            let fits = sizes.iter().all(|&size| size <= MAX_SIZE);
            ensure!(Unsupported: fits, "{name} has the spatial sizes {sizes:?}; the limit is {MAX_SIZE}");
        }
        if let Filter::Cubic(a) = filter {
            ensure!((-3.0..=0.0).contains(&a), "the cubic coefficient is {a}; expected a number from -3 to 0");
        }
        if let Some(given) = &self.coordinates {
            ensure!(given.len() == rank, "coordinates is {given:?}; expected a pair for each of {rank} spatial axes");
            ensure!(!self.align_corners, "both coordinates and align_corners are set; expected one of them");
        }
        let mut axes = [Sampling::of(COPY, 1, 1, (1.0, 0.0)); 3];
        for (axis, (&input, &output)) in x.sizes()[2..].iter().zip(sizes).enumerate() {
            let ratio = input as f64 / output as f64;
            let (scale, offset) = match &self.coordinates {
                Some(given) => given[axis],
                None if self.align_corners && output == 1 => (0.0, 0.0),
                None if self.align_corners => ((input - 1) as f64 / (output - 1) as f64, 0.0),
                None => (ratio, (ratio - 1.0) / 2.0),
            };
            let span = scale.abs() * output as f64;
            ensure!(
                span + offset.abs() <= MAX_COORDINATE,
                "axis {} has scale {scale} and offset {offset}; expected coordinates within {MAX_COORDINATE} of 0",
                axis + 2
            );
            let filter = if (scale, offset) == (1.0, 0.0) { COPY } else { filter };
            let mut sampling = Sampling::of(filter, input, output, (scale, offset));
            if !matches!(filter, Filter::Nearest(_)) {
                sampling.excludes_outside = self.exclude_outside;
                sampling.stretch = if self.antialias { scale.abs().max(1.0) } else { 1.0 };
            }
            ensure!(
                Unsupported: sampling.stretch == 1.0 || span <= MAX_ANTIALIASED_SPAN * input as f64,
                "axis {} spans {span} of {input} pixels; antialiasing's limit is {MAX_ANTIALIASED_SPAN} times those",
                axis + 2
            );
            axes[3 - rank + axis] = sampling;
        }
        Ok(Resolved { axes, is_backward })
    }
}

operation! {
    /// A resizing: see [`Resize::forward`].
    ResizeForward
}

operation! {
    /// The gradient of a resizing: see [`Resize::backward`].
    ResizeBackward
}

/// One axis of the forward pass, from `input` pixels to `output`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sampling {
    pub filter: Filter,
    pub input: usize,
    pub output: usize,
    pub scale: f64,
    /// For the nearest pixel, it is such that rounding down finds that.
    pub offset: f64,
    /// What widens the filter: 1 or more.
    pub stretch: f64,
    pub excludes_outside: bool,
}

impl Sampling {
    fn of(filter: Filter, input: usize, output: usize, (scale, offset): (f64, f64)) -> Self {
        let rounding = match filter {
            Filter::Nearest(Rounding::Down) => TIE,
            Filter::Nearest(Rounding::Up) => 1.0 - TIE,
            Filter::Nearest(Rounding::HalfDown) => 0.5 - TIE,
            Filter::Nearest(Rounding::HalfUp) => 0.5 + TIE,
            Filter::Linear | Filter::Cubic(_) => 0.0,
        };
        Self { filter, input, output, scale, offset: offset + rounding, stretch: 1.0, excludes_outside: false }
    }

    /// The taps of one result, counted from the pixel at or before its coordinate. Some may have no weight.
    pub fn taps(&self) -> RangeInclusive<i64> {
        let reach = match self.filter {
            Filter::Nearest(_) => return 0..=0,
            Filter::Linear => self.stretch.ceil() as i64,
            Filter::Cubic(_) => (2.0 * self.stretch).ceil() as i64,
        };
        1 - reach..=reach
    }

    /// Appends the weights of the neighbouring pixels that result `index` is made of, and gives the first of them.
    pub fn weights(&self, index: usize, weights: &mut Vec<f64>) -> usize {
        let (mut coordinate, last) = (index as f64 * self.scale + self.offset, self.input as i64 - 1);
        if self.excludes_outside {
            coordinate = coordinate.clamp(-self.stretch / 2.0, last as f64 + self.stretch / 2.0);
        }
        let (whole, taps, start) = (coordinate.floor() as i64, self.taps(), weights.len());
        let [first, end] = [taps.start(), taps.end()].map(|tap| (whole + tap).clamp(0, last));
        weights.resize(start + (end - first) as usize + 1, 0.0);
        let own = &mut weights[start..];
        for pixel in taps.map(|tap| whole + tap).filter(|pixel| !self.excludes_outside || (0..=last).contains(pixel)) {
            let distance = (pixel as f64 - coordinate).abs() / self.stretch;
            own[(pixel.clamp(0, last) - first) as usize] += match self.filter {
                Filter::Nearest(_) => 1.0,
                Filter::Linear => (1.0 - distance).max(0.0),
                Filter::Cubic(a) if distance < 1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
                Filter::Cubic(a) => a * (distance - 1.0) * (2.0 - distance).max(0.0).powi(2),
            };
        }
        let total: f64 = own.iter().sum();
        own.iter_mut().for_each(|weight| *weight /= total);
        first as usize
    }
}

#[derive(Debug)]
struct Resolved {
    axes: [Sampling; 3],
    is_backward: bool,
}

/// Either pass of a resizing, with three spatial axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ResizeProblem {
    pub dtype: DType,
    pub is_backward: bool,
    pub batch: usize,
    pub channels: usize,
    pub axes: [Sampling; 3],
    pub source: ImageStrides,
    pub out: ImageStrides,
}

impl ResizeProblem {
    /// The spatial sizes of what this pass reads, and of what it writes.
    pub fn sizes(&self) -> [[usize; 3]; 2] {
        let (input, output) = (from_fn(|axis| self.axes[axis].input), from_fn(|axis| self.axes[axis].output));
        if self.is_backward { [output, input] } else { [input, output] }
    }
}

impl Parameters for Resolved {
    fn problem(&self, spec: &Spec) -> Problem {
        let (Self { axes, is_backward }, [source, out]) = (self, [slot::SOURCE, slot::OUT].map(|slot| spec.desc(slot)));
        Problem::Resize(ResizeProblem {
            dtype: out.dtype(),
            is_backward: *is_backward,
            batch: out.sizes()[0],
            channels: out.sizes()[1],
            axes: *axes,
            source: ImageStrides::of(source),
            out: ImageStrides::of(out),
        })
    }
}

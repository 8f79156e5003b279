//! Sampling images at the points of a grid, and the grids of affine maps.

use super::Problem;
use super::spec::{Parameters, Role, Spec, is_float, operation, same_shape, same_type};
use super::window::ImageStrides;
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    /// The image, or the matrices of an affine grid. A backward pass of that writes their gradient here.
    pub const X: usize = 0;
    /// A backward pass of an affine grid reads its gradient here.
    pub const GRID: usize = 1;
    /// Written going forward. Going backward, its gradient is read here.
    pub const Y: usize = 2;
    pub const DX: usize = 3;
    pub const DGRID: usize = 4;
}

/// The most pixels along a side, which an f32 still tells apart.
const MAX_SIDE: usize = 1 << 24;

/// The most points of one example's grid, which engines number in 32 bits.
const MAX_POINTS: usize = 1 << 30;

/// What [`GridSample`] finds outside the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel of the image.
    Border,
    /// The image, mirrored at the coordinates -1 and 1.
    Reflection,
}

/// The settings of a sampler: each result is the image, interpolated bilinearly, at a point that a grid gives.
///
/// The grid is `[batch, height, width, 2]`, with each point's horizontal coordinate first. The image spans -1 to 1.
///
/// ```
/// use kernite::{DType, Device, Tensor, TensorDesc, op::GridSample};
///
/// let device = Device::open("auto")?;
/// let tensor = |values: [f32; 2]| Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[1, 1, 1, 2])?, &values);
/// let (x, grid) = (tensor([4.0, 8.0])?, tensor([0.5, 0.0])?);
/// let sample = GridSample::new().align_corners(true).forward(x.desc(), grid.desc())?;
/// let mut y = Tensor::zeros(&device, sample.output())?;
/// device.plan(&sample)?.run(x.view(), grid.view(), y.view_mut())?;
/// assert_eq!(y.to_vec::<f32>()?, [7.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct GridSample {
    pub(crate) align_corners: bool,
    pub(crate) padding: GridPadding,
    pub(crate) nearest: bool,
}

impl GridSample {
    /// Bilinear, with -1 and 1 at the image's outer edges and zeros beyond.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts -1 and 1 at the centres of the outer pixels.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// What lies outside the image.
    pub fn padding(self, padding: GridPadding) -> Self {
        Self { padding, ..self }
    }

    /// Takes the nearest pixel, and of two as near the even one.
    pub fn nearest(self, nearest: bool) -> Self {
        Self { nearest, ..self }
    }

    /// Samples `x`, which is `[batch, channels, height, width]`.
    pub fn forward(&self, x: &TensorDesc, grid: &TensorDesc) -> Result<GridSampleForward> {
        let (spec, y) = self.spec("grid sample", x, grid)?;
        Ok(GridSampleForward(spec.output(slot::Y, "y", &y)))
    }

    /// The gradients of `x` and of the grid. The grid's is contiguous.
    pub fn backward(&self, x: &TensorDesc, grid: &TensorDesc, dy: &TensorDesc) -> Result<GridSampleBackward> {
        let (spec, y) = self.spec("grid sample backward", x, grid)?;
        same_shape("dy", dy, &y)?;
        let spec = spec.input(slot::Y, "dy", dy).operand(slot::DGRID, "dgrid", &grid.contiguous(), Role::Output);
        Ok(GridSampleBackward(spec.output(slot::DX, "dx", &x.resized(x.sizes())?)))
    }

    /// The inputs that both passes have, and the shape of `y`.
    fn spec(&self, name: &'static str, x: &TensorDesc, grid: &TensorDesc) -> Result<(Spec, TensorDesc)> {
        let sizes = x.sizes();
        ensure!(x.rank() == 4, "x has sizes {sizes:?}; expected batch, channels, height and width");
        ensure!(!sizes[1..].contains(&0), "x has sizes {sizes:?}; only the batch may be 0");
        ensure!(Unsupported: sizes[2].max(sizes[3]) <= MAX_SIDE, "x has sizes {sizes:?}; a side is at most {MAX_SIDE}");
        is_float("x", x)?;
        let [batch, height, width] = grid_sizes("grid", grid)?;
        ensure!(batch == sizes[0], "grid has a batch of {batch}, but x of {}", sizes[0]);
        same_type("grid", grid, x.dtype())?;
        let spec = Spec::new(name, *self).input(slot::X, "x", x).input(slot::GRID, "grid", grid);
        Ok((spec, x.resized(&[batch, sizes[1], height, width])?))
    }

    /// The pixels that a coordinate of 1 lies past the middle of a side of `size`.
    pub(crate) fn reach(&self, size: usize) -> f64 {
        (size - usize::from(self.align_corners)) as f64 / 2.0
    }
}

/// The batch, the height and the width.
fn grid_sizes(name: &str, grid: &TensorDesc) -> Result<[usize; 3]> {
    let sizes = grid.sizes();
    ensure!(matches!(sizes, [_, _, _, 2]), "{name} has sizes {sizes:?}; expected [batch, height, width, 2]");
    let fits = sizes[1] * sizes[2] <= MAX_POINTS;
    ensure!(Unsupported: fits, "{name} has sizes {sizes:?}; the limit is {MAX_POINTS} points for each example");
    is_float(name, grid)?;
    Ok([sizes[0], sizes[1], sizes[2]])
}

operation! {
    /// A sampler: see [`GridSample::forward`].
    GridSampleForward
}

operation! {
    /// The gradients of a sampler: see [`GridSample::backward`]. The main output is `dx`.
    GridSampleBackward
}

impl GridSampleBackward {
    /// Has runs give `dx` alone.
    #[must_use]
    pub fn without_grid_gradient(self) -> Self {
        Self(self.0.without(slot::DGRID))
    }
}

/// Either pass of a sampler. Pairs have the height first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GridSampleProblem {
    pub settings: GridSample,
    pub dtype: DType,
    pub batch: usize,
    pub channels: usize,
    pub input: [usize; 2],
    pub output: [usize; 2],
    pub x: ImageStrides,
    /// As an image whose two channels are the coordinates.
    pub grid: ImageStrides,
    pub y: ImageStrides,
    /// Makes it a backward pass.
    pub dx: Option<ImageStrides>,
    pub dgrid: Option<ImageStrides>,
}

fn as_image(grid: &TensorDesc) -> TensorDesc {
    grid.permute(&[0, 3, 1, 2]).expect("a grid has four axes")
}

impl Parameters for GridSample {
    fn problem(&self, spec: &Spec) -> Problem {
        let [x, grid, y] = [slot::X, slot::GRID, slot::Y].map(|slot| spec.desc(slot));
        let [input, output] = [x, y].map(|image| [image.sizes()[2], image.sizes()[3]]);
        Problem::GridSample(GridSampleProblem {
            settings: *self,
            dtype: x.dtype(),
            batch: x.sizes()[0],
            channels: x.sizes()[1],
            input,
            output,
            x: ImageStrides::of(x),
            grid: ImageStrides::of(&as_image(grid)),
            y: ImageStrides::of(y),
            dx: spec.get(slot::DX).map(ImageStrides::of),
            dgrid: spec.get(slot::DGRID).map(|dgrid| ImageStrides::of(&as_image(dgrid))),
        })
    }
}

operation! {
    /// The grid with which [`GridSample`] applies an affine map: `theta * [u, v, 1]` at each result's `(u, v)`.
    AffineGrid
}

impl AffineGrid {
    /// `theta` is `[batch, 2, 3]`, and `sizes` the result's height and width. `align_corners` is as for the sampler.
    pub fn new(theta: &TensorDesc, sizes: [usize; 2], align_corners: bool) -> Result<Self> {
        ensure!(matches!(theta.sizes(), [_, 2, 3]), "theta has sizes {:?}; expected [batch, 2, 3]", theta.sizes());
        is_float("theta", theta)?;
        let grid = TensorDesc::new(theta.dtype(), &[theta.sizes()[0], sizes[0], sizes[1], 2])?;
        grid_sizes("the grid", &grid)?;
        let spec = Spec::new("affine grid", Affine { align_corners }).input(slot::X, "theta", theta);
        Ok(Self(spec.output(slot::GRID, "grid", &grid)))
    }
}

operation! {
    /// The gradient of the matrices of an [`AffineGrid`].
    AffineGridBackward
}

impl AffineGridBackward {
    /// `dgrid` is `[batch, height, width, 2]`.
    pub fn new(dgrid: &TensorDesc, align_corners: bool) -> Result<Self> {
        let [batch, ..] = grid_sizes("dgrid", dgrid)?;
        let spec = Spec::new("affine grid backward", Affine { align_corners }).input(slot::GRID, "dgrid", dgrid);
        Ok(Self(spec.output(slot::X, "dtheta", &TensorDesc::new(dgrid.dtype(), &[batch, 2, 3])?)))
    }
}

#[derive(Debug)]
struct Affine {
    align_corners: bool,
}

/// Either pass of an affine grid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AffineGridProblem {
    pub is_backward: bool,
    pub theta: TensorDesc,
    /// As an image whose two channels are the coordinates.
    pub grid: TensorDesc,
    /// Row `i` has the coordinate `(i - middles[0]) * spacings[0]`, and columns likewise.
    pub middles: [f64; 2],
    pub spacings: [f64; 2],
}

impl Parameters for Affine {
    fn problem(&self, spec: &Spec) -> Problem {
        let grid = as_image(spec.desc(slot::GRID));
        let sides = [grid.sizes()[2], grid.sizes()[3]].map(|side| side as f64);
        Problem::AffineGrid(AffineGridProblem {
            is_backward: spec.main_output == slot::X,
            theta: *spec.desc(slot::X),
            grid,
            middles: sides.map(|side| (side - 1.0) / 2.0),
            spacings: sides.map(|side| 2.0 / (side - f64::from(self.align_corners)).max(1.0)),
        })
    }
}

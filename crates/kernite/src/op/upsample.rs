//! Nearest-neighbour upsampling, which engines see as a broadcast, and its gradient, which they see as a sum.

use super::Problem;
use super::map::{self, MapProblem};
use super::nest::Axes;
use super::reduce::{self, ReduceProblem, Reduction};
use super::spec::{Parameters, Spec, is_float, operation};
use super::window::{image_sizes, setting, spatial_rank, three};
use crate::TensorDesc;
use crate::error::{Result, ensure};

operation! {
    /// Repeats each pixel a whole number of times along each spatial axis.
    Upsample
}

impl Upsample {
    /// One factor for each spatial axis of `x`.
    pub fn new(x: &TensorDesc, factors: impl AsRef<[usize]>) -> Result<Self> {
        let (rank, factors) = checked_factors("x", x, factors.as_ref())?;
        let small = three(&x.sizes()[2..], 1);
        let large = std::array::from_fn(|axis| small[axis].saturating_mul(factors[axis]));
        let y = x.resized(&image_sizes(x.sizes()[0], x.sizes()[1], large, rank))?;
        let spec = Spec::new("upsample", Repeat { factors, backward: false });
        Ok(Self(spec.input(map::slot::A, "x", x).output(map::slot::OUT, "y", &y)))
    }
}

operation! {
    /// The gradient of [`Upsample`]: the sum of each block.
    UpsampleBackward
}

impl UpsampleBackward {
    /// The factors must divide the spatial sizes of `dy`.
    pub fn new(dy: &TensorDesc, factors: impl AsRef<[usize]>) -> Result<Self> {
        let (rank, factors) = checked_factors("dy", dy, factors.as_ref())?;
        let large = three(&dy.sizes()[2..], 1);
        ensure!(
            (0..3).all(|axis| large[axis].is_multiple_of(factors[axis])),
            "factors {:?} do not divide the sizes of dy, {:?}",
            &factors[3 - rank..],
            &dy.sizes()[2..]
        );
        let small = std::array::from_fn(|axis| large[axis] / factors[axis]);
        let dx = dy.resized(&image_sizes(dy.sizes()[0], dy.sizes()[1], small, rank))?;
        let spec = Spec::new("upsample backward", Repeat { factors, backward: true });
        Ok(Self(spec.input(reduce::slot::X, "dy", dy).output(reduce::slot::Y, "dx", &dx)))
    }
}

fn checked_factors(name: &str, image: &TensorDesc, factors: &[usize]) -> Result<(usize, [usize; 3])> {
    let rank = spatial_rank(name, image)?;
    is_float(name, image)?;
    Ok((rank, setting("factors", &Some(factors.into()), rank, 1)?))
}

#[derive(Debug)]
struct Repeat {
    factors: [usize; 3],
    backward: bool,
}

/// `image` with each of three spatial axes split into blocks and the positions within a block.
fn in_blocks(image: &TensorDesc, block: [usize; 3]) -> TensorDesc {
    let (sizes, [d, h, w]) = (image.sizes(), three(&image.sizes()[2..], 1));
    let split = [sizes[0], sizes[1], d / block[0], block[0], h / block[1], block[1], w / block[2], block[2]];
    image.reshape(&split).expect("splitting an axis needs no copy")
}

impl Parameters for Repeat {
    fn problem(&self, spec: &Spec) -> Problem {
        if self.backward {
            let x = in_blocks(spec.desc(reduce::slot::X), self.factors);
            let y = in_blocks(spec.desc(reduce::slot::Y), [1; 3]);
            return Problem::Reduce(ReduceProblem { reduction: Reduction::Sum, axes: Axes::of([3, 5, 7]), x, y });
        }
        let out = in_blocks(spec.desc(map::slot::OUT), self.factors);
        Problem::Map(MapProblem::copy(&in_blocks(spec.desc(map::slot::A), [1; 3]), &out))
    }
}

//! Reductions along any set of axes.

use super::Problem;
use super::nest::Axes;
use super::spec::{Parameters, Spec, is_float, is_index, operation, same_shape};
use crate::TensorDesc;
use crate::error::{Result, ensure};

/// Operand slots.
pub(crate) mod slot {
    pub const X: usize = 0;
    pub const Y: usize = 1;
    pub const FACTORS: usize = 2;
}

/// How many elements become one. A NaN makes the result NaN, and the first NaN wins a search for a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The mean.
    Mean,
    /// The product.
    Product,
    /// The product of the elements that are not 0.
    ProductOfNonZeros,
    /// The least.
    Minimum,
    /// The greatest.
    Maximum,
    /// The greatest absolute value.
    MaximumMagnitude,
    /// The sum of the absolute values.
    Norm1,
    /// The square root of the sum of the squares.
    Norm2,
    /// The position of the first least element, counted row-major over the reduced axes.
    ArgMinimum,
    /// The position of the first greatest element.
    ArgMaximum,
    /// The position of the first element of the greatest absolute value.
    ArgMaximumMagnitude,
}

impl Reduction {
    pub(crate) fn finds_position(self) -> bool {
        matches!(self, Self::ArgMinimum | Self::ArgMaximum | Self::ArgMaximumMagnitude)
    }
}

operation! {
    /// Reduces `x` along the axes where `y` has size 1. The gradient of a bias is the sum over all axes but 1.
    ///
    /// ```
    /// use kernite::{DType, Device, Tensor, TensorDesc, op::{Reduce, Reduction}};
    ///
    /// let device = Device::open("auto")?;
    /// let x = Tensor::from_slice(&device, &TensorDesc::new(DType::F32, &[2, 2])?, &[1.0f32, 2.0, 3.0, 4.0])?;
    /// let mut rows = Tensor::zeros(&device, &TensorDesc::new(DType::F32, &[2, 1])?)?;
    /// device.plan(&Reduce::new(Reduction::Sum, x.desc(), rows.desc())?)?.run(x.view(), rows.view_mut())?;
    /// assert_eq!(rows.to_vec::<f32>()?, [3.0, 7.0]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    Reduce
}

impl Reduce {
    /// `y` has the axes of `x`, each at its size or at 1. It is of any floating-point type, or i32 or i64 for positions.
    pub fn new(reduction: Reduction, x: &TensorDesc, y: &TensorDesc) -> Result<Self> {
        ensure!(
            x.rank() == y.rank() && x.sizes().iter().zip(y.sizes()).all(|(&from, &to)| to == from || to == 1),
            "y has sizes {:?}; expected those of x, {:?}, with 1 on the reduced axes",
            y.sizes(),
            x.sizes()
        );
        is_float("x", x)?;
        if reduction.finds_position() {
            is_index("y", y)?;
            let count = x.len() / y.len().max(1);
            ensure!(y.dtype().size() == 8 || i32::try_from(count).is_ok(), "i32 cannot number {count} elements");
        } else {
            is_float("y", y)?;
        }
        ensure!(
            !x.is_empty() || y.is_empty() || reduction.value_of_nothing(slot::Y).is_some(),
            "x is empty, and nothing has no {reduction:?}"
        );
        Spec::new("reduce", reduction).input(slot::X, "x", x).output(slot::Y, "y", y).checked().map(Self)
    }
}

operation! {
    /// Sums `x * factors` along the axes where `y` has size 1: the gradient of a factor that was broadcast.
    Dot
}

impl Dot {
    /// `factors` has the type and the sizes of `x`. `y` is as for a [`Reduce`] that sums.
    pub fn new(x: &TensorDesc, factors: &TensorDesc, y: &TensorDesc) -> Result<Self> {
        Reduce::new(Reduction::Sum, x, y)?;
        same_shape("factors", factors, x)?;
        let spec = Spec::new("dot", SumOfProducts).input(slot::X, "x", x).input(slot::FACTORS, "factors", factors);
        spec.output(slot::Y, "y", y).checked().map(Self)
    }
}

#[derive(Debug)]
struct SumOfProducts;

impl Parameters for SumOfProducts {
    fn problem(&self, spec: &Spec) -> Problem {
        Problem::Dot(DotProblem { sum: ReduceProblem::of(Reduction::Sum, spec), factors: *spec.desc(slot::FACTORS) })
    }

    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        Some(0.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DotProblem {
    /// What it would be if every factor were 1.
    pub sum: ReduceProblem,
    pub factors: TensorDesc,
}

/// Computed in f64 if `x` is f64, and otherwise in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReduceProblem {
    pub reduction: Reduction,
    /// The axes that are reduced.
    pub axes: Axes,
    pub x: TensorDesc,
    pub y: TensorDesc,
}

impl ReduceProblem {
    fn of(reduction: Reduction, spec: &Spec) -> Self {
        let (x, y) = (*spec.desc(slot::X), *spec.desc(slot::Y));
        Self { reduction, axes: Axes::of((0..x.rank()).filter(|&axis| y.sizes()[axis] == 1)), x, y }
    }
}

impl Parameters for Reduction {
    fn problem(&self, spec: &Spec) -> Problem {
        Problem::Reduce(ReduceProblem::of(*self, spec))
    }

    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        match self {
            Self::Sum | Self::Norm1 | Self::Norm2 | Self::MaximumMagnitude => Some(0.0),
            Self::Product | Self::ProductOfNonZeros => Some(1.0),
            _ => None,
        }
    }
}

//! Layers that users write.

use std::fmt;

use kernite::{Device, View, ViewMut};

use crate::random::Random;
use crate::{Array, Result, Shape};

/// A layer of your own, which puts Kernite's operations or custom kernels on the device's default stream.
///
/// `forward` and `backward` are called once for each batch size, and what they queue is replayed at every step, so they
/// may plan and allocate freely but cannot copy to or from the host. Images are `[batch, channels, height, width]`,
/// channels-last. Parameters are contiguous and of the same element type.
///
/// ```
/// use kernite::op::{Binary, BinaryFn::Multiply};
/// use kernite::{Device, View, ViewMut};
/// use kernite_nn::{Model, Result, layer::{Custom, Layer}};
///
/// #[derive(Debug)]
/// struct Square;
///
/// impl Custom for Square {
///     fn forward(&self, device: &Device, x: View, _: &[View], y: ViewMut) -> Result<()> {
///         Ok(device.plan(&Binary::new(Multiply, x.desc(), x.desc(), y.desc())?)?.run(x, x, y)?)
///     }
///
///     fn backward(&self, device: &Device, x: View, _: &[View], dy: View, dx: ViewMut, _: Vec<ViewMut>) -> Result<()> {
///         Ok(device.plan(&Binary::new(Multiply, x.desc(), dy.desc(), dx.desc())?)?.run(x.scaled(2.0), dy, dx)?)
///     }
/// }
///
/// assert_eq!(Model::new([3, 8, 8], [Layer::custom(Square)])?.output(), [3, 8, 8]);
/// # Ok::<(), kernite_nn::Error>(())
/// ```
pub trait Custom: fmt::Debug + Send + Sync {
    /// The shape of the output, by default that of the input, or why the input does not fit.
    fn output(&self, input: Shape) -> Result<Shape> {
        Ok(input)
    }

    /// What it learns, by default nothing.
    fn parameters(&self, _input: Shape) -> Vec<Parameter> {
        Vec::new()
    }

    /// Writes all of `y`.
    fn forward(&self, device: &Device, x: View<'_>, parameters: &[View<'_>], y: ViewMut<'_>) -> Result<()>;

    /// Writes all of `dx`, and of each parameter's gradient summed over the batch.
    fn backward(
        &self,
        device: &Device,
        x: View<'_>,
        parameters: &[View<'_>],
        dy: View<'_>,
        dx: ViewMut<'_>,
        dparameters: Vec<ViewMut<'_>>,
    ) -> Result<()>;
}

/// The first values of a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f32),
    /// Uniform between this bound and its negative.
    Uniform(f32),
}

/// An array that a layer learns.
#[derive(Clone, Debug)]
pub struct Parameter {
    pub(crate) name: String,
    pub(crate) sizes: Vec<usize>,
    pub(crate) init: Init,
    pub(crate) role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Read in the activations' type. On the device, each block of so many channels by pixels is transposed.
    Operand { channels: usize, pixels: usize },
    /// Read at the master weights' precision.
    Exact,
    /// As `Exact`, but measured rather than learned.
    Statistic,
}

impl Parameter {
    /// It is stored as `LAYER.name`.
    pub fn new(name: &str, sizes: &[usize], init: Init) -> Self {
        Self { name: name.into(), sizes: sizes.into(), init, role: Role::Operand { channels: 1, pixels: 1 } }
    }

    pub(crate) fn len(&self) -> usize {
        self.sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The first values of the model's parameter at `position`, which do not depend on how its name is spelt.
    pub(crate) fn draw(&self, seed: u64, position: usize) -> Array {
        let mut random = Random::new(seed, "weights").fork(position);
        let draw = |_| match self.init {
            Init::Constant(value) => value,
            Init::Uniform(bound) => bound * random.between(-1.0, 1.0) as f32,
        };
        Array { sizes: self.sizes.clone(), values: (0..self.len()).map(draw).collect() }
    }

    /// The sides of the blocks that are transposed on the device.
    pub(crate) fn block(&self) -> (usize, usize) {
        match self.role {
            Role::Operand { channels, pixels } => (channels, pixels),
            Role::Exact | Role::Statistic => (1, 1),
        }
    }
}

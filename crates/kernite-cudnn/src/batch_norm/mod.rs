//! Batch normalisation. The plain calls are the Ex calls with nothing fused and no workspace.

mod backward;
mod forward;
mod normalization;

use std::ffi::c_int;

use kernite::TensorDesc;
use kernite::op::BatchNorm;

use crate::activation::Activation;
use crate::ffi::{Data, In, Out, Owned, Real, store, variant};
use crate::handle::Handle;
use crate::operands::Operand;
use crate::shape::{Shape, same_type, with_rank};
use crate::status::{Result, Status, guard, require};

/// Size queries are not told epsilon, which no workspace depends on.
const USUAL_EPSILON: f64 = 1e-5;

/// What an Ex call applies after normalising.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Fusion {
    residual: Option<TensorDesc>,
    activation: Option<Activation>,
}

impl Fusion {
    fn new(operations: c_int, name: &str, residual: &In<Shape>, activation: &In<Activation>) -> Result<Self> {
        const ACTIVATION: c_int = 1;
        const ADD_AND_ACTIVATION: c_int = 2;
        let operations = variant("the fused operations", operations, 3)?;
        let activation = (operations >= ACTIVATION).then(|| activation.settings()).transpose()?;
        Ok(Self {
            residual: (operations == ADD_AND_ACTIVATION).then(|| residual.desc(name).copied()).transpose()?,
            activation: activation.filter(|activation| activation.fused().is_some()),
        })
    }

    fn residual_at(&self, name: &'static str, data: Data) -> Result<Option<Operand>> {
        self.residual.map(|desc| Operand::new(name, &desc, data)).transpose()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Norm {
    mode: c_int,
    epsilon: Real,
    x: TensorDesc,
    parameters: TensorDesc,
    fusion: Fusion,
}

impl Norm {
    fn new(mode: c_int, epsilon: f64, x: &In<Shape>, parameters: &In<Shape>) -> Result<Self> {
        let (x, parameters) = (*x.desc("x")?, *parameters.desc("the scale and bias")?);
        Ok(Self { mode, epsilon: Real::new(epsilon), x, parameters, fusion: Fusion::default() })
    }

    fn operation(&self) -> Result<BatchNorm> {
        let norm = of_mode(self.mode)?.epsilon(self.epsilon.get());
        let (given, expected) = (&self.parameters, norm.parameters(&self.x)?);
        let fits = with_rank(given, expected.rank()).is_ok_and(|given| given.sizes() == expected.sizes());
        require!(fits, "the scale and bias have sizes {:?}; expected {:?}", given.sizes(), expected.sizes());
        same_type("the scale", given, expected.dtype())?;
        require!(NOT_SUPPORTED: given.is_contiguous(), "the scale and bias are {given}; expected them contiguous");
        let norm = self.fusion.residual.iter().fold(norm, BatchNorm::residual);
        Ok(self.fusion.activation.iter().filter_map(Activation::fused).fold(norm, BatchNorm::activation))
    }

    /// A tensor in the shape of the scale.
    fn small(&self, name: &'static str, data: Data) -> Result<Operand> {
        Operand::new(name, &self.parameters, data)
    }

    /// Two statistics, which are both given or both null.
    fn pair(&self, names: [&'static str; 2], [mean, spread]: [Data; 2]) -> Result<Option<[Operand; 2]>> {
        if mean.is_null() && spread.is_null() {
            return Ok(None);
        }
        Ok(Some([self.small(names[0], mean)?, self.small(names[1], spread)?]))
    }
}

const SAVED: [&str; 2] = ["the saved mean", "the saved inverse variance"];

/// The persistent mode is the spatial one.
fn of_mode(mode: c_int) -> Result<BatchNorm> {
    Ok(BatchNorm::new().per_activation(variant("the batch norm mode", mode, 3)? == 0))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDeriveBNTensorDescriptor(derived: Owned<Shape>, x: In<Shape>, mode: c_int) -> Status {
    guard(|| derived.set(Shape::contiguous(&of_mode(mode)?.parameters(x.desc("x")?)?)?))
}

/// The backward pass needs nothing from the forward pass but the saved statistics.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    activation: In<Activation>,
    x: In<Shape>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        handle.open()?;
        of_mode(mode)?.parameters(x.desc("x")?)?;
        Fusion::new(operations, "x", &x, &activation)?;
        store!(size = 0)
    })
}

//! Activation functions.

use std::ffi::c_int;

use kernite::op;

use crate::ffi::{Data, In, Out, Owned, Real, Scalar, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::shape::Shape;
use crate::status::{Result, Status, failure, guard};

const SIGMOID: c_int = 0;
const RELU: c_int = 1;
const TANH: c_int = 2;
const CLIPPED_RELU: c_int = 3;
const ELU: c_int = 4;
const SWISH: c_int = 6;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Activation {
    mode: c_int,
    propagate_nan: bool,
    coefficient: Real,
    swish_beta: Real,
}

impl Default for Activation {
    fn default() -> Self {
        Self { mode: SIGMOID, propagate_nan: false, coefficient: Real::new(0.0), swish_beta: Real::new(1.0) }
    }
}

impl Activation {
    /// What to fuse into another operation: nothing for the identity.
    pub fn fused(&self) -> Option<op::Activation> {
        let function = match self.mode {
            SIGMOID => op::Activation::sigmoid(),
            RELU => op::Activation::relu(),
            TANH => op::Activation::tanh(),
            CLIPPED_RELU => op::Activation::clipped_relu(self.coefficient.get()),
            ELU => op::Activation::elu(self.coefficient.get()),
            SWISH => op::Activation::swish(self.swish_beta.get()),
            _ => return None,
        };
        Some(function.propagate_nan(self.propagate_nan))
    }

    fn alone(&self) -> Result<op::Activation> {
        self.fused().ok_or_else(|| failure!(BAD_PARAM, "the activation mode is IDENTITY, which only fused calls take"))
    }

    /// Clients that ran the forward pass in place have lost x, which only the ReLUs can do without.
    fn slope_comes_from_y(&self) -> bool {
        matches!(self.mode, SIGMOID | TANH) || self.mode == ELU && self.coefficient.get() >= 0.0
    }
}

impl In<Activation> {
    pub fn settings(&self) -> Result<Activation> {
        self.get("the activation descriptor").copied()
    }
}

lifecycle!(Activation: cudnnCreateActivationDescriptor, cudnnDestroyActivationDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetActivationDescriptor(
    activation: Owned<Activation>,
    mode: c_int,
    nan: c_int,
    coefficient: f64,
) -> Status {
    guard(|| {
        let (mode, propagate_nan) = (variant("the activation mode", mode, 7)?, flag("the NaN option", nan)?);
        activation.change(|old| *old = Activation { mode, propagate_nan, coefficient: Real::new(coefficient), ..*old })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetActivationDescriptor(
    activation: In<Activation>,
    mode: Out<c_int>,
    nan: Out<c_int>,
    coefficient: Out<f64>,
) -> Status {
    guard(|| {
        let held = activation.settings()?;
        store!(mode = held.mode, nan = held.propagate_nan.into(), coefficient = held.coefficient.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetActivationDescriptorSwishBeta(activation: Owned<Activation>, beta: f64) -> Status {
    guard(|| activation.change(|old| old.swish_beta = Real::new(beta)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetActivationDescriptorSwishBeta(activation: In<Activation>, beta: Out<f64>) -> Status {
    guard(|| store!(beta = activation.settings()?.swish_beta.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnActivationForward(
    handle: In<Handle>,
    activation: In<Activation>,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, x, y) = (handle.open()?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        let plan = handle.plan(&(activation.settings()?, x.desc, y.desc), |(activation, x, y)| {
            Ok(activation.alone()?.forward(x)?.with_output(y)?)
        })?;
        let blend = y.blend(&alpha, &beta)?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.output_over(&y, blend, &[&x])?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnActivationBackward(
    handle: In<Handle>,
    activation: In<Activation>,
    alpha: Scalar,
    y_desc: In<Shape>,
    y: Data,
    dy_desc: In<Shape>,
    dy: Data,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    dx_desc: In<Shape>,
    dx: Data,
) -> Status {
    guard(|| {
        let (handle, activation) = (handle.open()?, activation.settings()?);
        let (dy, dx) = (dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        x_desc.resembles("x", &dy)?;
        y_desc.resembles("y", &dy)?;
        let at = if activation.slope_comes_from_y() { y_desc.at("y", y)? } else { x_desc.at("x", x)? };
        let plan = handle.plan(&(activation, at.desc, dy.desc, dx.desc), |(activation, at, dy, dx)| {
            let gradient = match activation.slope_comes_from_y() {
                true => activation.alone()?.backward_from_output(at, dy)?,
                false => activation.alone()?.backward(at, dy)?,
            };
            Ok(gradient.with_output(dx)?)
        })?;
        let blend = dx.blend(&alpha, &beta)?;
        handle.run(|io| {
            Ok(plan.run_with(io.launch(), io.input(&at)?, io.input(&dy)?, io.output_over(&dx, blend, &[&at, &dy])?)?)
        })
    })
}

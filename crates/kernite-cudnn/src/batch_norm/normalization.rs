//! The `Normalization` calls, which are batch norm's with their arguments in another order.

use std::ffi::c_int;

use super::backward::{self, Backward, Fused};
use super::forward::{self, Training};
use super::{Fusion, Norm, USUAL_EPSILON, of_mode};
use crate::activation::Activation;
use crate::ffi::{Data, In, Out, Owned, Scalar, store, variant};
use crate::handle::Handle;
use crate::operands::Workspace;
use crate::shape::{Shape, same_shape};
use crate::status::{Result, Status, guard, require};

/// The mode, as batch norm numbers it too. Both algorithms are the same here.
fn checked_mode(mode: c_int, algorithm: c_int, groups: c_int) -> Result<c_int> {
    variant("the algorithm", algorithm, 2)?;
    require!(NOT_SUPPORTED: groups == 1, "the group count is {groups}; expected 1");
    variant("the normalisation mode", mode, 2)
}

/// The statistics need no descriptor if none is passed.
fn norm(mode: c_int, epsilon: f64, fusion: Fusion, [x, parameters, statistics]: [&In<Shape>; 3]) -> Result<Norm> {
    let norm = Norm { fusion, ..Norm::new(mode, epsilon, x, parameters)? };
    if statistics.optional().is_some() {
        let (name, desc) = ("the mean and variance", statistics.desc("the mean and variance")?);
        same_shape(name, desc, &norm.parameters)?;
        require!(NOT_SUPPORTED: desc.is_contiguous(), "{name} are {desc}; expected them contiguous");
    }
    Ok(norm)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDeriveNormTensorDescriptor(
    parameters: Owned<Shape>,
    statistics: Owned<Shape>,
    x: In<Shape>,
    mode: c_int,
    groups: c_int,
) -> Status {
    guard(|| {
        let derived = of_mode(checked_mode(mode, 0, groups)?)?.parameters(x.desc("x")?)?;
        parameters.set(Shape::contiguous(&derived)?)?;
        statistics.set(Shape::contiguous(&derived)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnNormalizationForwardInference(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    alpha: Scalar,
    beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    statistics: In<Shape>,
    mean: Data,
    variance: Data,
    z_desc: In<Shape>,
    z: Data,
    activation: In<Activation>,
    y_desc: In<Shape>,
    y: Data,
    epsilon: f64,
    groups: c_int,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "z", &z_desc, &activation)?;
        let norm = norm(checked_mode(mode, algorithm, groups)?, epsilon, fusion, [&x_desc, &parameters, &statistics])?;
        let (x, y) = (x_desc.at("x", x)?, y_desc.at("y", y)?);
        forward::infer(handle.open()?, &norm, [&x, &y], z, [scale, bias, mean, variance], y.blend(&alpha, &beta)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnNormalizationForwardTraining(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    alpha: Scalar,
    beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    momentum: f64,
    statistics: In<Shape>,
    running_mean: Data,
    running_variance: Data,
    epsilon: f64,
    saved_mean: Data,
    saved_inverse: Data,
    activation: In<Activation>,
    z_desc: In<Shape>,
    z: Data,
    y_desc: In<Shape>,
    y: Data,
    workspace: Data,
    workspace_size: usize,
    _reserve: Data,
    _reserve_size: usize,
    groups: c_int,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "z", &z_desc, &activation)?;
        let norm = norm(checked_mode(mode, algorithm, groups)?, epsilon, fusion, [&x_desc, &parameters, &statistics])?;
        let (x, y) = (x_desc.at("x", x)?, y_desc.at("y", y)?);
        let (running, saved) = ([running_mean, running_variance], [saved_mean, saved_inverse]);
        let training = Training { norm, x, y, z, scale, bias, momentum, running, saved };
        training.run(handle.open()?, y.blend(&alpha, &beta)?, Workspace { data: workspace, bytes: workspace_size })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnNormalizationBackward(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    alpha: Scalar,
    beta: Scalar,
    parameter_alpha: Scalar,
    parameter_beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    y_desc: In<Shape>,
    y: Data,
    dy_desc: In<Shape>,
    dy: Data,
    dz_desc: In<Shape>,
    dz: Data,
    dx_desc: In<Shape>,
    dx: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    dscale: Data,
    dbias: Data,
    epsilon: f64,
    statistics: In<Shape>,
    saved_mean: Data,
    saved_inverse: Data,
    activation: In<Activation>,
    workspace: Data,
    workspace_size: usize,
    _reserve: Data,
    _reserve_size: usize,
    groups: c_int,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "dz", &dz_desc, &activation)?;
        let norm = norm(checked_mode(mode, algorithm, groups)?, epsilon, fusion, [&x_desc, &parameters, &statistics])?;
        let fused = Fused::new(&norm, &y_desc, [y, dz, bias], Workspace { data: workspace, bytes: workspace_size })?;
        let (x, dy, dx) = (x_desc.at("x", x)?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        let (gradients, saved) = ([dscale, dbias], [saved_mean, saved_inverse]);
        let blends = [alpha, beta, parameter_alpha, parameter_beta];
        Backward { norm, x, dy, dx, scale, gradients, saved, blends }.run(handle.open()?, fused)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetNormalizationForwardTrainingWorkspaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    x: In<Shape>,
    z: In<Shape>,
    y: In<Shape>,
    parameters: In<Shape>,
    activation: In<Activation>,
    statistics: In<Shape>,
    size: Out<usize>,
    groups: c_int,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "z", &z, &activation)?;
        let norm = norm(checked_mode(mode, algorithm, groups)?, USUAL_EPSILON, fusion, [&x, &parameters, &statistics])?;
        store!(size = forward::planned(handle.open()?, &norm, y.desc("y")?, true, true)?.workspace_size())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetNormalizationBackwardWorkspaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    x: In<Shape>,
    y: In<Shape>,
    dy: In<Shape>,
    dz: In<Shape>,
    dx: In<Shape>,
    parameters: In<Shape>,
    activation: In<Activation>,
    statistics: In<Shape>,
    size: Out<usize>,
    groups: c_int,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "dz", &dz, &activation)?;
        let norm = norm(checked_mode(mode, algorithm, groups)?, USUAL_EPSILON, fusion, [&x, &parameters, &statistics])?;
        let plan =
            backward::planned(handle.open()?, &norm, fusion.forward_output(&y)?, dy.desc("dy")?, dx.desc("dx")?)?;
        store!(size = plan.workspace_size())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetNormalizationTrainingReserveSpaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    algorithm: c_int,
    activation: In<Activation>,
    x: In<Shape>,
    size: Out<usize>,
    groups: c_int,
) -> Status {
    guard(|| {
        handle.open()?;
        of_mode(checked_mode(mode, algorithm, groups)?)?.parameters(x.desc("x")?)?;
        Fusion::new(operations, "x", &x, &activation)?;
        store!(size = 0)
    })
}

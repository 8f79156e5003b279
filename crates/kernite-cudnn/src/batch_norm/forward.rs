//! The forward passes.

use std::ffi::c_int;

use kernite::op::BatchNormTraining;
use kernite::{AnyPlan, Plan, TensorDesc, ViewMut};

use super::{Fusion, Norm, SAVED, USUAL_EPSILON};
use crate::activation::Activation;
use crate::ahead;
use crate::ffi::{Data, In, Out, Scalar, store};
use crate::handle::Handle;
use crate::operands::{Operand, Operands, Workspace};
use crate::shape::Shape;
use crate::status::{Result, Status, guard};

pub fn planned(
    handle: &Handle,
    norm: &Norm,
    y: &TensorDesc,
    saves: bool,
    tracks: bool,
) -> Result<Plan<BatchNormTraining>> {
    handle.cached(&(*norm, *y, saves, tracks), |handle, &(norm, y, saves, tracks)| {
        let training = norm.operation()?.training(&norm.x)?.with_output(&y)?;
        let training = if saves { training } else { training.without_saved_statistics() };
        let training = if tracks { training.with_running_statistics() } else { training };
        let device = handle.device.clone();
        ahead::if_training(&handle.device, move || {
            let backward = norm.operation()?.backward(&norm.x, &y)?.with_output(&norm.x)?;
            Ok(AnyPlan::from(device.plan(&backward)?).prepare()?)
        });
        Ok(handle.device.plan(&training)?)
    })
}

pub struct Training {
    pub norm: Norm,
    pub x: Operand,
    pub y: Operand,
    pub z: Data,
    pub scale: Data,
    pub bias: Data,
    pub momentum: f64,
    pub running: [Data; 2],
    pub saved: [Data; 2],
}

impl Training {
    pub fn run(&self, handle: &Handle, blend: (f64, f64), workspace: Workspace) -> Result {
        let Self { norm, x, y, momentum, .. } = self;
        let (scale, bias) = (norm.small("the scale", self.scale)?, norm.small("the bias", self.bias)?);
        let running = norm.pair(["the running mean", "the running variance"], self.running)?;
        let (saved, z) = (norm.pair(SAVED, self.saved)?, norm.fusion.residual_at("z", self.z)?);
        let plan = planned(handle, norm, &y.desc, saved.is_some(), running.is_some())?;
        ahead::sign_of_training();
        handle.run(|io| {
            Ok(plan.run_with(
                io.launch_in(workspace, plan.workspace_size())?,
                io.input(x)?,
                io.input(&scale)?,
                io.input(&bias)?,
                z.map(|z| io.input(&z)).transpose()?,
                io.output_over(y, blend, &[x, z.as_ref().unwrap_or(x)])?,
                outputs(io, saved, (1.0, 0.0))?,
                outputs(io, running, (*momentum, 1.0 - momentum))?,
            )?)
        })
    }
}

fn outputs<'a>(
    io: &'a Operands<'_>,
    pair: Option<[Operand; 2]>,
    blend: (f64, f64),
) -> Result<Option<(ViewMut<'a>, ViewMut<'a>)>> {
    pair.map(|[mean, spread]| Ok((io.output(&mean, blend)?, io.output(&spread, blend)?))).transpose()
}

pub fn infer(
    handle: &Handle,
    norm: &Norm,
    [x, y]: [&Operand; 2],
    z: Data,
    [scale, bias, mean, variance]: [Data; 4],
    blend: (f64, f64),
) -> Result {
    let z = norm.fusion.residual_at("z", z)?;
    let plan =
        handle.plan(&(*norm, y.desc), |(norm, y)| Ok(norm.operation()?.inference(&norm.x)?.with_output(y)?))?;
    handle.run(|io| {
        let small = |name, data| io.input(&norm.small(name, data)?);
        let (scale, bias) = (small("the scale", scale)?, small("the bias", bias)?);
        let statistics = (small("the mean", mean)?, small("the variance", variance)?);
        let y = io.output_over(y, blend, &[x, z.as_ref().unwrap_or(x)])?;
        let z = z.map(|z| io.input(&z)).transpose()?;
        Ok(plan.run_with(io.launch(), io.input(x)?, scale, bias, statistics, z, y)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBatchNormalizationForwardInference(
    handle: In<Handle>,
    mode: c_int,
    alpha: Scalar,
    beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    y_desc: In<Shape>,
    y: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    mean: Data,
    variance: Data,
    epsilon: f64,
) -> Status {
    guard(|| {
        let (norm, x, y) = (Norm::new(mode, epsilon, &x_desc, &parameters)?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        infer(handle.open()?, &norm, [&x, &y], Data::default(), [scale, bias, mean, variance], y.blend(&alpha, &beta)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBatchNormalizationForwardTraining(
    handle: In<Handle>,
    mode: c_int,
    alpha: Scalar,
    beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    y_desc: In<Shape>,
    y: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    momentum: f64,
    running_mean: Data,
    running_variance: Data,
    epsilon: f64,
    saved_mean: Data,
    saved_inverse: Data,
) -> Status {
    guard(|| {
        let (norm, x, y) = (Norm::new(mode, epsilon, &x_desc, &parameters)?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        let (running, saved) = ([running_mean, running_variance], [saved_mean, saved_inverse]);
        let training = Training { norm, x, y, z: Data::default(), scale, bias, momentum, running, saved };
        training.run(handle.open()?, y.blend(&alpha, &beta)?, Workspace::default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBatchNormalizationForwardTrainingEx(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    alpha: Scalar,
    beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    z_desc: In<Shape>,
    z: Data,
    y_desc: In<Shape>,
    y: Data,
    parameters: In<Shape>,
    scale: Data,
    bias: Data,
    momentum: f64,
    running_mean: Data,
    running_variance: Data,
    epsilon: f64,
    saved_mean: Data,
    saved_inverse: Data,
    activation: In<Activation>,
    workspace: Data,
    workspace_size: usize,
    _reserve: Data,
    _reserve_size: usize,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "z", &z_desc, &activation)?;
        let norm = Norm { fusion, ..Norm::new(mode, epsilon, &x_desc, &parameters)? };
        let (x, y) = (x_desc.at("x", x)?, y_desc.at("y", y)?);
        let (running, saved) = ([running_mean, running_variance], [saved_mean, saved_inverse]);
        let training = Training { norm, x, y, z, scale, bias, momentum, running, saved };
        training.run(handle.open()?, y.blend(&alpha, &beta)?, Workspace { data: workspace, bytes: workspace_size })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    x: In<Shape>,
    z: In<Shape>,
    y: In<Shape>,
    parameters: In<Shape>,
    activation: In<Activation>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "z", &z, &activation)?;
        let norm = Norm { fusion, ..Norm::new(mode, USUAL_EPSILON, &x, &parameters)? };
        store!(size = planned(handle.open()?, &norm, y.desc("y")?, true, true)?.workspace_size())
    })
}

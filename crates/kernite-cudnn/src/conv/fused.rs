//! Convolution with a bias, a residual and an activation.

use std::ffi::c_int;

use kernite::op::{ConvForward, ConvFused, Epilogue};
use kernite::{Algorithm, Plan, PlanOptions, TensorDesc};

use super::algorithms::Problem;
use super::descriptor::Convolution;
use crate::activation::Activation;
use crate::ffi::{Data, In, Scalar};
use crate::handle::Handle;
use crate::operands::Workspace;
use crate::shape::Shape;
use crate::status::{Result, Status, guard};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Fused {
    problem: Problem,
    algorithm: c_int,
    bias: TensorDesc,
    residual: Option<TensorDesc>,
    activation: Activation,
}

/// Callers size the workspace, and choose the algorithm, for the plain forward pass.
fn planned(handle: &Handle, fused: &Fused) -> Result<(Plan<ConvFused>, usize)> {
    let (Problem { conv, operands: [x, w, y] }, device) = (&fused.problem, &handle.device);
    let engine = fused.problem.engine::<ConvForward>(handle, fused.algorithm)?;
    let epilogue = fused.residual.iter().fold(Epilogue::new().bias(&fused.bias), Epilogue::residual);
    let epilogue = fused.activation.fused().into_iter().fold(epilogue, Epilogue::activation);
    let operation = conv.operation().fused(x, w, &epilogue)?.with_output(y)?;
    let family = PlanOptions::new().algorithm(engine.family.unwrap_or(Algorithm::ImplicitGemm));
    let plan = device.plan_with(&operation, &engine.options()).or_else(|_| device.plan_with(&operation, &family))?;
    Ok((plan, engine.workspace))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnConvolutionBiasActivationForward(
    handle: In<Handle>,
    alpha1: Scalar,
    x_desc: In<Shape>,
    x: Data,
    w_desc: In<Shape>,
    w: Data,
    conv: In<Convolution>,
    algorithm: c_int,
    workspace: Data,
    workspace_size: usize,
    alpha2: Scalar,
    z_desc: In<Shape>,
    z: Data,
    bias_desc: In<Shape>,
    bias: Data,
    activation: In<Activation>,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, problem) = (handle.open()?, Problem::new::<ConvForward>(&conv, [&x_desc, &w_desc, &y_desc])?);
        let (x, w, y, bias) = (x_desc.at("x", x)?, w_desc.at("w", w)?, y_desc.at("y", y)?, bias_desc.at("bias", bias)?);
        let (alpha1, alpha2) = (alpha1.factor("alpha1", y.desc.dtype())?, alpha2.factor("alpha2", y.desc.dtype())?);
        z_desc.resembles("z", &y)?;
        let z = (alpha2 != 0.0).then(|| z_desc.at("z", z)).transpose()?;
        z.as_ref().map(|z| y.may_replace(z)).transpose()?;
        // A residual that is already in y is a blend.
        let z = z.filter(|z| z.data != y.data);
        let blend = (alpha1, if z.is_some() { 0.0 } else { alpha2 });

        let (residual, activation) = (z.map(|z| z.desc), activation.settings()?);
        let (plan, needed) =
            handle.cached(&Fused { problem, algorithm, bias: bias.desc, residual, activation }, planned)?;
        let workspace = Workspace { data: workspace, bytes: workspace_size };
        workspace.require("the workspace", needed)?;
        handle.run(|io| {
            let launch = io.launch_in(workspace, plan.workspace_size())?;
            let (bias, z) = (io.input(&bias)?, z.map(|z| io.input(&z)).transpose()?.map(|z| z.scaled(alpha2)));
            Ok(plan.run_with(launch, io.input(&x)?, io.input(&w)?, Some(bias), z, io.output(&y, blend)?)?)
        })
    })
}

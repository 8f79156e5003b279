//! The backward pass.

use std::ffi::c_int;

use kernite::op::BatchNormBackward;
use kernite::{Plan, Tensor, TensorDesc, View};

use super::{Fusion, Norm, SAVED, USUAL_EPSILON, forward};
use crate::activation::Activation;
use crate::ffi::{Data, In, Out, Scalar, store};
use crate::handle::Handle;
use crate::operands::{Operand, Operands, Workspace};
use crate::shape::Shape;
use crate::status::{Result, Status, guard, lock};

pub fn planned(
    handle: &Handle,
    norm: &Norm,
    y: Option<TensorDesc>,
    dy: &TensorDesc,
    dx: &TensorDesc,
) -> Result<Plan<BatchNormBackward>> {
    handle.plan(&(*norm, y, *dy, *dx), |(norm, y, dy, dx)| {
        let backward = norm.operation()?.backward(&norm.x, dy)?.with_output(dx)?;
        Ok(y.iter().try_fold(backward, BatchNormBackward::with_forward_output)?)
    })
}

impl Fusion {
    /// After a residual, only the forward output tells the slope of the activation.
    pub fn forward_output(&self, y: &In<Shape>) -> Result<Option<TensorDesc>> {
        self.activation.and(self.residual).map(|_| y.desc("y").copied()).transpose()
    }
}

pub struct Backward {
    pub norm: Norm,
    pub x: Operand,
    pub dy: Operand,
    pub dx: Operand,
    pub scale: Data,
    pub gradients: [Data; 2],
    pub saved: [Data; 2],
    /// The alpha and beta of dx, and those of the parameters' gradients.
    pub blends: [Scalar; 4],
}

/// The operands that only an Ex call has.
#[derive(Default)]
pub struct Fused {
    y: Option<Operand>,
    dz: Option<Operand>,
    bias: Option<Operand>,
    workspace: Workspace,
}

impl Fused {
    pub fn new(norm: &Norm, y_desc: &In<Shape>, [y, dz, bias]: [Data; 3], workspace: Workspace) -> Result<Self> {
        let needs_bias = norm.fusion.activation.is_some() && norm.fusion.residual.is_none();
        Ok(Self {
            y: norm.fusion.forward_output(y_desc)?.map(|desc| Operand::new("y", &desc, y)).transpose()?,
            dz: norm.fusion.residual_at("dz", dz)?,
            bias: needs_bias.then(|| norm.small("the bias", bias)).transpose()?,
            workspace,
        })
    }
}

impl Backward {
    pub fn run(&self, handle: &Handle, Fused { y, dz, bias, workspace }: Fused) -> Result {
        let Self { norm, x, dy, dx, blends, .. } = self;
        let (blend, parameter_blend) = (dx.blend(&blends[0], &blends[1])?, dx.blend(&blends[2], &blends[3])?);
        let (scale, saved) = (norm.small("the scale", self.scale)?, norm.pair(SAVED, self.saved)?);
        let dscale = norm.small("the gradient of the scale", self.gradients[0])?;
        let dbias = norm.small("the gradient of the bias", self.gradients[1])?;
        let plan = planned(handle, norm, y.map(|y| y.desc), &dy.desc, &dx.desc)?;
        handle.run(|io| {
            let optional = |operand: Option<Operand>| operand.map(|operand| io.input(&operand)).transpose();
            let (inputs, scale, bias, y) =
                ((io.input(x)?, io.input(dy)?), io.input(&scale)?, optional(bias)?, optional(y)?);
            let gradients = (io.output(&dscale, parameter_blend)?, io.output(&dbias, parameter_blend)?);
            let (dz, dx) = (dz.map(|dz| io.output(&dz, blend)).transpose()?, io.output_over(dx, blend, &[x, dy])?);
            let mut spares;
            let statistics = match &saved {
                Some([mean, inverse]) => (io.input(mean)?, io.input(inverse)?),
                None => {
                    spares = lock(&io.lane.spares);
                    self.recompute(handle, io, (inputs.0, scale), &mut spares)?
                }
            };
            let launch = io.launch_in(workspace, plan.workspace_size())?;
            Ok(plan.run_with(launch, inputs, scale, statistics, bias, y, dx, gradients, dz)?)
        })
    }

    /// Finds the statistics again by a forward pass whose output, blended by 0 and 1, leaves dx as it is.
    fn recompute<'a>(
        &self,
        handle: &Handle,
        io: &Operands<'_>,
        (x, scale): (View<'_>, View<'_>),
        spares: &'a mut Vec<Tensor>,
    ) -> Result<(View<'a>, View<'a>)> {
        let (norm, small) = (Norm { fusion: Fusion::default(), ..self.norm }, &self.norm.parameters);
        let (dtype, room) = (small.dtype(), small.len().next_power_of_two().max(4));
        let fits = |spare: &Tensor| spare.desc().dtype() == dtype && spare.desc().len() >= 2 * room;
        let index = spares.iter().position(fits).unwrap_or(spares.len());
        if index == spares.len() {
            spares.push(Tensor::zeros(io.device, &TensorDesc::new(dtype, &[2 * room])?)?);
        }
        let (mean, inverse) = spares[index].view_mut().split_at(0, room)?;
        let saved = Some((mean.part(small, 0)?, inverse.part(small, 0)?));
        let plan = forward::planned(handle, &norm, &self.dx.desc, true, false)?;
        plan.run_with(io.launch(), x, scale, scale, None, io.scribble(&self.dx)?.blend(0.0, 1.0), saved, None)?;
        Ok((spares[index].view().part(small, 0)?, spares[index].view().part(small, room)?))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBatchNormalizationBackward(
    handle: In<Handle>,
    mode: c_int,
    alpha: Scalar,
    beta: Scalar,
    parameter_alpha: Scalar,
    parameter_beta: Scalar,
    x_desc: In<Shape>,
    x: Data,
    dy_desc: In<Shape>,
    dy: Data,
    dx_desc: In<Shape>,
    dx: Data,
    parameters: In<Shape>,
    scale: Data,
    dscale: Data,
    dbias: Data,
    epsilon: f64,
    saved_mean: Data,
    saved_inverse: Data,
) -> Status {
    guard(|| {
        let (norm, blends) =
            (Norm::new(mode, epsilon, &x_desc, &parameters)?, [alpha, beta, parameter_alpha, parameter_beta]);
        let (x, dy, dx) = (x_desc.at("x", x)?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        let (gradients, saved) = ([dscale, dbias], [saved_mean, saved_inverse]);
        Backward { norm, x, dy, dx, scale, gradients, saved, blends }.run(handle.open()?, Fused::default())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBatchNormalizationBackwardEx(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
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
    saved_mean: Data,
    saved_inverse: Data,
    activation: In<Activation>,
    workspace: Data,
    workspace_size: usize,
    _reserve: Data,
    _reserve_size: usize,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "dz", &dz_desc, &activation)?;
        let norm = Norm { fusion, ..Norm::new(mode, epsilon, &x_desc, &parameters)? };
        let workspace = Workspace { data: workspace, bytes: workspace_size };
        let fused = Fused::new(&norm, &y_desc, [y, dz, bias], workspace)?;
        let (x, dy, dx) = (x_desc.at("x", x)?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        let (gradients, saved) = ([dscale, dbias], [saved_mean, saved_inverse]);
        let blends = [alpha, beta, parameter_alpha, parameter_beta];
        Backward { norm, x, dy, dx, scale, gradients, saved, blends }.run(handle.open()?, fused)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    handle: In<Handle>,
    mode: c_int,
    operations: c_int,
    x: In<Shape>,
    y: In<Shape>,
    dy: In<Shape>,
    dz: In<Shape>,
    dx: In<Shape>,
    parameters: In<Shape>,
    activation: In<Activation>,
    size: Out<usize>,
) -> Status {
    guard(|| {
        let fusion = Fusion::new(operations, "dz", &dz, &activation)?;
        let norm = Norm { fusion, ..Norm::new(mode, USUAL_EPSILON, &x, &parameters)? };
        let planned = planned(handle.open()?, &norm, fusion.forward_output(&y)?, dy.desc("dy")?, dx.desc("dx")?)?;
        store!(size = planned.workspace_size())
    })
}

//! Spatial transformers: an affine grid, and bilinear sampling at it. -1 and 1 are the centres of the edge pixels.

use std::ffi::c_int;

use kernite::TensorDesc;
use kernite::op::{AffineGrid, AffineGridBackward, GridSample};

use crate::ffi::{Data, In, Ints, Owned, Scalar, at_least, lifecycle, variant};
use crate::handle::Handle;
use crate::operands::Operand;
use crate::shape::{Shape, dtype, same_shape};
use crate::status::{Result, Status, failure, guard, require};

/// The contiguous tensors that go with an output of the sizes that were set.
#[derive(Clone, Copy)]
struct Transform {
    theta: TensorDesc,
    grid: TensorDesc,
}

#[derive(Default)]
pub struct SpatialTransformer(Option<Transform>);

impl In<SpatialTransformer> {
    fn transform(&self) -> Result<Transform> {
        let held = self.get("the spatial transformer descriptor")?.0;
        held.ok_or_else(|| failure!(BAD_PARAM, "the spatial transformer descriptor has not been set"))
    }
}

fn sampler() -> GridSample {
    GridSample::new().align_corners(true)
}

lifecycle!(SpatialTransformer: cudnnCreateSpatialTransformerDescriptor, cudnnDestroySpatialTransformerDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetSpatialTransformerNdDescriptor(
    transformer: Owned<SpatialTransformer>,
    sampler: c_int,
    data_type: c_int,
    axes: c_int,
    sizes: Ints,
) -> Status {
    guard(|| {
        variant("the sampler type", sampler, 1)?;
        require!(NOT_SUPPORTED: axes == 4, "the number of axes is {axes}; expected 4");
        let (dtype, sizes) = (dtype("the data type", data_type)?, sizes.get("sizes", 4)?);
        let size = |axis: usize| at_least("a size", sizes[axis], 0);
        let theta = TensorDesc::new(dtype, &[size(0)?, 2, 3])?;
        let grid = TensorDesc::new(dtype, &[size(0)?, size(2)?, size(3)?, 2])?;
        transformer.set(SpatialTransformer(Some(Transform { theta, grid })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSpatialTfGridGeneratorForward(
    handle: In<Handle>,
    transformer: In<SpatialTransformer>,
    theta: Data,
    grid: Data,
) -> Status {
    guard(|| {
        let (handle, transform) = (handle.open()?, transformer.transform()?);
        let (theta, grid) =
            (Operand::new("theta", &transform.theta, theta)?, Operand::new("grid", &transform.grid, grid)?);
        let plan = handle.plan(&(theta.desc, grid.desc), |(theta, grid)| {
            Ok(AffineGrid::new(theta, [grid.sizes()[1], grid.sizes()[2]], true)?)
        })?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&theta)?, io.output(&grid, (1.0, 0.0))?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSpatialTfGridGeneratorBackward(
    handle: In<Handle>,
    transformer: In<SpatialTransformer>,
    dgrid: Data,
    dtheta: Data,
) -> Status {
    guard(|| {
        let (handle, Transform { theta, grid }) = (handle.open()?, transformer.transform()?);
        let (dgrid, dtheta) = (Operand::new("dgrid", &grid, dgrid)?, Operand::new("dtheta", &theta, dtheta)?);
        let plan = handle.plan(&grid, |grid| Ok(AffineGridBackward::new(grid, true)?))?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&dgrid)?, io.output(&dtheta, (1.0, 0.0))?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSpatialTfSamplerForward(
    handle: In<Handle>,
    transformer: In<SpatialTransformer>,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    grid: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, grid) = (handle.open()?, Operand::new("grid", &transformer.transform()?.grid, grid)?);
        let (x, y) = (x_desc.at("x", x)?, y_desc.at("y", y)?);
        let plan = handle
            .plan(&(x.desc, grid.desc, y.desc), |(x, grid, y)| Ok(sampler().forward(x, grid)?.with_output(y)?))?;
        let blend = y.blend(&alpha, &beta)?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.input(&grid)?, io.output(&y, blend)?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSpatialTfSamplerBackward(
    handle: In<Handle>,
    transformer: In<SpatialTransformer>,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    dx_desc: In<Shape>,
    dx: Data,
    grid_alpha: Scalar,
    dy_desc: In<Shape>,
    dy: Data,
    grid: Data,
    grid_beta: Scalar,
    dgrid: Data,
) -> Status {
    guard(|| {
        let (handle, points) = (handle.open()?, transformer.transform()?.grid);
        let (grid, dgrid) = (Operand::new("grid", &points, grid)?, Operand::new("dgrid", &points, dgrid)?);
        let (x, dx, dy) = (x_desc.at("x", x)?, dx_desc.at("dx", dx)?, dy_desc.at("dy", dy)?);
        same_shape("dx", &dx.desc, &x.desc)?;
        let plan = handle.plan(&(x.desc, points, dy.desc, dx.desc), |(x, grid, dy, dx)| {
            Ok(sampler().backward(x, grid, dy)?.with_output(dx)?)
        })?;
        let (blend, grid_blend) = (dx.blend(&alpha, &beta)?, dgrid.blend(&grid_alpha, &grid_beta)?);
        handle.run(|io| {
            let (x, grid, dy) = (io.input(&x)?, io.input(&grid)?, io.input(&dy)?);
            Ok(plan.run_with(io.launch(), x, grid, dy, io.output(&dx, blend)?, Some(io.output(&dgrid, grid_blend)?))?)
        })
    })
}

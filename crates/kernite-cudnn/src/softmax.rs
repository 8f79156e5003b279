//! Softmax.

use std::ffi::c_int;

use kernite::TensorDesc;
use kernite::op::Softmax;

use crate::ffi::{Data, In, Scalar, flag, variant};
use crate::handle::Handle;
use crate::shape::Shape;
use crate::status::{Result, Status, guard};

/// The fast and the accurate algorithm are the same one.
fn softmax(algorithm: c_int, mode: c_int, at: &TensorDesc) -> Result<Softmax> {
    const LOG: c_int = 2;
    let end = if flag("the softmax mode", mode)? { 2 } else { at.rank() };
    Ok(Softmax::over(Vec::from_iter(1..end)).log(variant("the softmax algorithm", algorithm, 3)? == LOG))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSoftmaxForward(
    handle: In<Handle>,
    algorithm: c_int,
    mode: c_int,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, x, y) = (handle.open()?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        let plan = handle.plan(&(algorithm, mode, x.desc, y.desc), |(algorithm, mode, x, y)| {
            Ok(softmax(*algorithm, *mode, x)?.forward(x)?.with_output(y)?)
        })?;
        let blend = y.blend(&alpha, &beta)?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.output_over(&y, blend, &[&x])?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSoftmaxBackward(
    handle: In<Handle>,
    algorithm: c_int,
    mode: c_int,
    alpha: Scalar,
    y_desc: In<Shape>,
    y: Data,
    dy_desc: In<Shape>,
    dy: Data,
    beta: Scalar,
    dx_desc: In<Shape>,
    dx: Data,
) -> Status {
    guard(|| {
        let (handle, y, dy, dx) = (handle.open()?, y_desc.at("y", y)?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        let plan = handle.plan(&(algorithm, mode, y.desc, dy.desc, dx.desc), |(algorithm, mode, y, dy, dx)| {
            Ok(softmax(*algorithm, *mode, y)?.backward(y, dy)?.with_output(dx)?)
        })?;
        let blend = dx.blend(&alpha, &beta)?;
        handle.run(|io| {
            Ok(plan.run_with(io.launch(), io.input(&y)?, io.input(&dy)?, io.output_over(&dx, blend, &[&y, &dy])?)?)
        })
    })
}

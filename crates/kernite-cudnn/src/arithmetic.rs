//! Element-wise work on tensors: transform, add, scale, set and OpTensor.

use std::ffi::c_int;

use kernite::op::{Binary, BinaryFn, Convert, Fill, Unary, UnaryFn};

use crate::ffi::{Data, In, Out, Owned, Real, Scalar, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::operands::Operand;
use crate::shape::{Shape, dtype, same_sizes, same_type, with_rank};
use crate::status::{Result, Status, guard};

/// `y = alpha * x + beta * y`, with `x` broadcast.
fn convert(handle: &Handle, x: &Operand, y: &Operand, blend: (f64, f64)) -> Result {
    let plan = handle.plan(&(x.desc, y.desc), |(x, y)| Ok(Convert::new(&with_rank(x, y.rank())?, y)?))?;
    handle.run(|io| Ok(plan.run_with(io.launch(), io.input(x)?, io.output_over(y, blend, &[x])?)?))
}

/// `y = alpha * value + beta * y`.
fn fill(handle: &Handle, y: &Operand, value: f64, blend: (f64, f64)) -> Result {
    let plan = handle.plan(&(y.desc, Real::new(value)), |(y, value)| Ok(Fill::new(y, value.get())?))?;
    handle.run(|io| Ok(plan.run_with(io.launch(), io.output(y, blend)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnTransformTensor(
    handle: In<Handle>,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (x, y) = (x_desc.at("x", x)?, y_desc.at("y", y)?);
        same_sizes("y", &y.desc, x.desc.sizes())?;
        convert(handle.open()?, &x, &y, y.blend(&alpha, &beta)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnAddTensor(
    handle: In<Handle>,
    alpha: Scalar,
    a_desc: In<Shape>,
    a: Data,
    beta: Scalar,
    c_desc: In<Shape>,
    c: Data,
) -> Status {
    guard(|| {
        let (a, c) = (a_desc.at("A", a)?, c_desc.at("C", c)?);
        same_type("A", &a.desc, c.desc.dtype())?;
        convert(handle.open()?, &a, &c, c.blend(&alpha, &beta)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensor(handle: In<Handle>, y_desc: In<Shape>, y: Data, value: Scalar) -> Status {
    guard(|| {
        let y = y_desc.at("y", y)?;
        let value = value.value("the value", y.desc.dtype())?;
        // As a blend, every value shares one plan. Integers have no blend.
        let (constant, factor) = if y.desc.dtype().is_float() { (1.0, value) } else { (value, 1.0) };
        fill(handle.open()?, &y, constant, (factor, 0.0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnScaleTensor(handle: In<Handle>, y_desc: In<Shape>, y: Data, alpha: Scalar) -> Status {
    guard(|| {
        let y = y_desc.at("y", y)?;
        fill(handle.open()?, &y, 0.0, (1.0, alpha.factor("alpha", y.desc.dtype())?))
    })
}

#[derive(Default)]
pub struct OpTensor {
    operation: c_int,
    compute_type: c_int,
    propagate_nan: bool,
}

enum Function {
    Binary(BinaryFn),
    Unary(UnaryFn),
}

impl OpTensor {
    fn function(&self) -> Function {
        match (self.operation, self.propagate_nan) {
            (0, _) => Function::Binary(BinaryFn::Add),
            (1, _) => Function::Binary(BinaryFn::Multiply),
            (2, true) => Function::Binary(BinaryFn::Minimum),
            (2, false) => Function::Binary(BinaryFn::MinimumNumber),
            (3, true) => Function::Binary(BinaryFn::Maximum),
            (3, false) => Function::Binary(BinaryFn::MaximumNumber),
            (4, _) => Function::Unary(UnaryFn::Sqrt),
            _ => Function::Unary(UnaryFn::Complement),
        }
    }
}

lifecycle!(OpTensor: cudnnCreateOpTensorDescriptor, cudnnDestroyOpTensorDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetOpTensorDescriptor(
    descriptor: Owned<OpTensor>,
    operation: c_int,
    compute_type: c_int,
    nan: c_int,
) -> Status {
    guard(|| {
        dtype("the compute type", compute_type)?;
        let (operation, propagate_nan) = (variant("the operation", operation, 6)?, flag("the NaN option", nan)?);
        descriptor.set(OpTensor { operation, compute_type, propagate_nan })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetOpTensorDescriptor(
    descriptor: In<OpTensor>,
    operation: Out<c_int>,
    compute_type: Out<c_int>,
    nan: Out<c_int>,
) -> Status {
    guard(|| {
        let held = descriptor.get("the descriptor")?;
        store!(operation = held.operation, compute_type = held.compute_type, nan = held.propagate_nan.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnOpTensor(
    handle: In<Handle>,
    descriptor: In<OpTensor>,
    alpha1: Scalar,
    a_desc: In<Shape>,
    a: Data,
    alpha2: Scalar,
    b_desc: In<Shape>,
    b: Data,
    beta: Scalar,
    c_desc: In<Shape>,
    c: Data,
) -> Status {
    guard(|| {
        let (handle, a, c) = (handle.open()?, a_desc.at("A", a)?, c_desc.at("C", c)?);
        let (alpha1, blend) = (alpha1.factor("alpha1", c.desc.dtype())?, (1.0, beta.factor("beta", c.desc.dtype())?));
        match descriptor.get("the descriptor")?.function() {
            Function::Unary(function) => {
                let plan = handle.plan(&(function, a.desc, c.desc), |(function, a, c)| {
                    Ok(Unary::new(*function, &with_rank(a, c.rank())?, c)?)
                })?;
                handle.run(|io| {
                    Ok(plan.run_with(io.launch(), io.input(&a)?.scaled(alpha1), io.output_over(&c, blend, &[&a])?)?)
                })
            }
            Function::Binary(function) => {
                let (b, alpha2) = (b_desc.at("B", b)?, alpha2.factor("alpha2", c.desc.dtype())?);
                let plan = handle.plan(&(function, a.desc, b.desc, c.desc), |(function, a, b, c)| {
                    Ok(Binary::new(*function, &with_rank(a, c.rank())?, &with_rank(b, c.rank())?, c)?)
                })?;
                handle.run(|io| {
                    let out = io.output_over(&c, blend, &[&a, &b])?;
                    Ok(plan.run_with(io.launch(), io.input(&a)?.scaled(alpha1), io.input(&b)?.scaled(alpha2), out)?)
                })
            }
        }
    })
}

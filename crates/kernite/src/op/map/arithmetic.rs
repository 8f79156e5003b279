//! Filling, conversion, and arithmetic on one or two tensors.

use super::{Formula, compute_type, slot};
use crate::TensorDesc;
use crate::error::{Result, ensure};
use crate::op::Expression;
use crate::op::spec::{Role, Spec, is_float, operation};

operation! {
    /// Sets every element to one value. With a blend it also scales a tensor, or adds a scalar to it.
    Fill
}

impl Fill {
    /// An integer tensor takes the nearest value that it can hold.
    pub fn new(out: &TensorDesc, value: f64) -> Result<Self> {
        Spec::new("fill", Formula::fill(value, out.dtype())).output(slot::OUT, "out", out).checked().map(Self)
    }
}

operation! {
    /// Copies to another layout or type, broadcasting if need be. With a blend it is `y = alpha * x + beta * y`.
    ///
    /// Floats round to the nearest, ties to even. Integers saturate, and take NaN as 0.
    ///
    /// ```
    /// use kernite::{DType, Device, Tensor, TensorDesc, op::Convert};
    ///
    /// let device = Device::open("auto")?;
    /// let bytes = Tensor::from_slice(&device, &TensorDesc::new(DType::U8, &[2])?, &[0u8, 128])?;
    /// let mut unit = Tensor::zeros(&device, &bytes.desc().with_dtype(DType::F32))?;
    /// let plan = device.plan(&Convert::new(bytes.desc(), unit.desc())?)?;
    /// plan.run(bytes.view(), unit.view_mut().blend(1.0 / 256.0, 0.0))?;
    /// assert_eq!(unit.to_vec::<f32>()?, [0.0, 0.5]);
    /// # Ok::<(), kernite::Error>(())
    /// ```
    Convert
}

impl Convert {
    /// `x` must [broadcast](TensorDesc::broadcast_to) to the sizes of `y`.
    pub fn new(x: &TensorDesc, y: &TensorDesc) -> Result<Self> {
        x.broadcast_to(y.sizes())?;
        let spec = Spec::new("convert", Formula::new("Copy", Expression::input(0)));
        spec.input(slot::A, "x", x).output(slot::OUT, "y", y).checked().map(Self)
    }
}

/// A function of one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UnaryFn {
    /// The square root.
    Sqrt,
    /// `1 - x`.
    Complement,
}

operation! {
    /// A function of each element of `x`, which may be [`scaled`](crate::View::scaled).
    Unary
}

impl Unary {
    /// Both are floating-point tensors, of any two types, and `x` broadcasts to `y`.
    pub fn new(function: UnaryFn, x: &TensorDesc, y: &TensorDesc) -> Result<Self> {
        x.broadcast_to(y.sizes())?;
        is_float("x", x)?;
        is_float("y", y)?;
        let expression = match function {
            UnaryFn::Sqrt => Expression::input(0).sqrt(),
            UnaryFn::Complement => Expression::real(1.0) - Expression::input(0),
        };
        let formula = Formula::new(format!("Unary({function:?})"), expression);
        let spec = Spec::new("unary", formula).operand(slot::A, "x", x, Role::ScalableInput);
        spec.output(slot::OUT, "y", y).checked().map(Self)
    }
}

/// A function of two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BinaryFn {
    /// `a + b`.
    Add,
    /// `a - b`.
    Subtract,
    /// `a * b`.
    Multiply,
    /// `a / b`, for floating-point results only.
    Divide,
    /// The lesser, or NaN if either is.
    Minimum,
    /// The greater, or NaN if either is.
    Maximum,
    /// The lesser, passing over a NaN.
    MinimumNumber,
    /// The greater, passing over a NaN.
    MaximumNumber,
}

operation! {
    /// A function of each pair of elements. For a floating-point result, `a` and `b` may be
    /// [`scaled`](crate::View::scaled).
    Binary
}

impl Binary {
    /// `a` and `b` [broadcast](TensorDesc::broadcast_to) to `out`, and all three may differ in type.
    ///
    /// An integer result needs integer operands. It is computed in i64, wrapping, and saturates when stored.
    pub fn new(function: BinaryFn, a: &TensorDesc, b: &TensorDesc, out: &TensorDesc) -> Result<Self> {
        a.broadcast_to(out.sizes())?;
        b.broadcast_to(out.sizes())?;
        let is_float = out.dtype().is_float();
        ensure!(
            Unsupported: is_float || !(a.dtype().is_float() || b.dtype().is_float() || function == BinaryFn::Divide),
            "{function:?} of {} and {} needs a floating-point output, not {}",
            a.dtype(),
            b.dtype(),
            out.dtype()
        );
        let role = if is_float { Role::ScalableInput } else { Role::Input };
        let computed = compute_type([a, b, out].map(TensorDesc::dtype));
        let [first, second] = [0, 1].map(|index| Expression::input(index).cast(computed));
        let expression = match function {
            BinaryFn::Add => first + second,
            BinaryFn::Subtract => first - second,
            BinaryFn::Multiply => first * second,
            BinaryFn::Divide => first / second,
            BinaryFn::Minimum => first.minimum(second),
            BinaryFn::Maximum => first.maximum(second),
            BinaryFn::MinimumNumber => first.minimum_number(second),
            BinaryFn::MaximumNumber => first.maximum_number(second),
        };
        let formula = Formula::new(format!("Binary({function:?})"), expression);
        let spec = Spec::new("binary", formula).operand(slot::A, "a", a, role);
        spec.operand(slot::B, "b", b, role).output(slot::OUT, "out", out).checked().map(Self)
    }
}

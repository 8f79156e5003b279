//! The element-wise operations that have names of their own. Each is an [`Expression`].

use super::pointwise::Program;
use super::spec::{Parameters, Role, Spec, is_float, operation};
use super::{Expression, Problem};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    pub const A: usize = 0;
    pub const B: usize = 1;
    pub const OUT: usize = 2;
}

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

/// An operation that is one expression of the operands in `slot::A` and `slot::B`, which are inputs 0 and 1.
pub(crate) struct Formula {
    /// How tuning files know it.
    name: String,
    expression: Expression,
}

impl Formula {
    pub fn new(name: impl Into<String>, expression: Expression) -> Self {
        Self { name: name.into(), expression }
    }

    pub fn fill(value: f64, dtype: DType) -> Self {
        // A real would lose the last digits of a large integer.
        let whole = Expression::integer(value.round_ties_even() as i64);
        Self::new(format!("Fill({value:?})"), if dtype.is_float() { Expression::real(value) } else { whole })
    }
}

impl std::fmt::Debug for Formula {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
}

impl Parameters for Formula {
    fn problem(&self, spec: &Spec) -> Problem {
        let inputs: Vec<_> = [slot::A, slot::B].into_iter().filter_map(|slot| spec.get(slot)).collect();
        Problem::Map(MapProblem::of(&self.expression, &inputs, spec.desc(slot::OUT)))
    }
}

/// `out = alpha * program + beta * out`, in `slot::OUT`. The output may be exactly one of the inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MapProblem {
    /// Its inputs have the sizes of `out`.
    pub program: Program<TensorDesc>,
    pub out: TensorDesc,
}

impl MapProblem {
    /// From `slot::A`, which broadcasts to `out`, times that slot's `alpha`.
    pub fn copy(from: &TensorDesc, out: &TensorDesc) -> Self {
        Self::of(&Expression::input(0), &[from], out)
    }

    pub fn zeros(out: &TensorDesc) -> Self {
        Self::of(&Expression::integer(0), &[], out)
    }

    fn of(formula: &Expression, inputs: &[&TensorDesc], out: &TensorDesc) -> Self {
        let types: Vec<_> = (slot::A..).zip(inputs.iter().map(|input| input.dtype())).collect();
        let program = Program::of(formula, &types, out.dtype())
            .placed(|input| inputs[input.slot - slot::A].broadcast_to(out.sizes()).expect("every input broadcasts"));
        Self { program, out: *out }
    }
}

/// i64 for integers alone, f64 if any type is f64, and otherwise f32.
pub(crate) fn compute_type(dtypes: impl IntoIterator<Item = DType>) -> DType {
    dtypes
        .into_iter()
        .filter(|dtype| dtype.is_float())
        .map(DType::accumulator)
        .max_by_key(|dtype| dtype.size())
        .unwrap_or(DType::I64)
}

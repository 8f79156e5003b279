//! What a graph becomes: one main operation, any light steps around it, and where their operands come from.

use std::ops::{Add, Mul, Neg, RangeInclusive};

use kernite::op::{Convert, Expression, Fill, Operation, Pointwise};
use kernite::{AnyPlan, Candidate, DType, Device, Plan, PlanOptions, TensorDesc, bf16, f16};

use super::attribute::Attribute::TENSOR_CONSTANT_VALUE;
use super::flow::Tensor;
use super::layer::{Layer, Pass};
use crate::status::{Result, failure, require};

/// Of the temporaries in the workspace.
pub const ALIGNMENT: usize = 256;

/// An operation of any type.
pub trait Plannable: Send + Sync {
    fn candidates(&self, device: &Device) -> Vec<Candidate>;

    fn plan(&self, device: &Device, options: &PlanOptions) -> kernite::Result<AnyPlan>;
}

impl<O: Operation + Send + Sync> Plannable for O
where
    Plan<O>: Into<AnyPlan>,
{
    fn candidates(&self, device: &Device) -> Vec<Candidate> {
        device.candidates(self, &PlanOptions::new())
    }

    fn plan(&self, device: &Device, options: &PlanOptions) -> kernite::Result<AnyPlan> {
        device.plan_with(self, options).map(Into::into)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The caller's tensor with this id.
    Tensor(i64),
    /// So many bytes into the workspace.
    Temporary(usize),
    /// The caller's `tensor`, unless that has the address of `output`. Then it is a copy in the workspace.
    Spared { tensor: i64, output: i64, copy: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub place: Place,
    pub desc: TensorDesc,
}

impl Binding {
    pub fn of(tensor: Tensor<'_>) -> Result<Self> {
        Ok(Self { place: Place::Tensor(tensor.id()), desc: tensor.desc()? })
    }

    pub fn seen_as(self, desc: TensorDesc) -> Self {
        Self { desc, ..self }
    }
}

/// A number that is worked out on the host at each execution, from tensors that are passed by value.
#[derive(Clone, Debug, PartialEq)]
pub enum Number {
    Constant(f64),
    Given(i64, DType),
    /// [`Self::DIGIT_BITS`] bits of an integer, from this bit up. An f32 holds them exactly.
    Digit(i64, DType, u32),
    Sum(Box<[Number; 2]>),
    Product(Box<[Number; 2]>),
    Floor(Box<Number>),
}

impl Number {
    pub const DIGIT_BITS: u32 = 22;

    pub fn of(tensor: Tensor<'_>) -> Result<Self> {
        require!(NOT_SUPPORTED: tensor.is_by_value(), "{tensor} is not passed by value, as this number must be");
        let is_single = tensor.sizes().iter().all(|&size| size == 1);
        require!(NOT_SUPPORTED: is_single, "{tensor} is passed by value, but is not one element");
        let dtype = tensor.dtype()?;
        let constant = tensor.0.number(TENSOR_CONSTANT_VALUE).map(|bits| Self::Constant(real(bits, dtype)));
        Ok(constant.unwrap_or(Self::Given(tensor.id(), dtype)))
    }

    pub fn floor(self) -> Self {
        if let Self::Constant(value) = self { Self::Constant(value.floor()) } else { Self::Floor(Box::new(self)) }
    }

    /// `bits` reads a tensor, as [`real`] takes it.
    pub fn value(&self, bits: &impl Fn(i64, DType) -> Result<i64>) -> Result<f64> {
        Ok(match self {
            Self::Constant(value) => *value,
            Self::Given(id, dtype) => real(bits(*id, *dtype)?, *dtype),
            Self::Digit(id, dtype, shift) => ((bits(*id, *dtype)? >> shift) & ((1 << Self::DIGIT_BITS) - 1)) as f64,
            Self::Sum(terms) => terms[0].value(bits)? + terms[1].value(bits)?,
            Self::Product(factors) => factors[0].value(bits)? * factors[1].value(bits)?,
            Self::Floor(number) => number.value(bits)?.floor(),
        })
    }
}

/// The value of an element. An integer's `bits` are the integer itself.
fn real(bits: i64, dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::from_bits(bits as u64),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::BF16 => bf16::from_bits(bits as u16).into(),
        _ => bits as f64,
    }
}

impl Add for Number {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        match (self, other) {
            (Self::Constant(a), Self::Constant(b)) => Self::Constant(a + b),
            (Self::Constant(0.0), other) | (other, Self::Constant(0.0)) => other,
            (a, b) => Self::Sum(Box::new([a, b])),
        }
    }
}

impl Mul for Number {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        match (self, other) {
            (Self::Constant(a), Self::Constant(b)) => Self::Constant(a * b),
            (Self::Constant(1.0), other) | (other, Self::Constant(1.0)) => other,
            (a, b) => Self::Product(Box::new([a, b])),
        }
    }
}

impl Neg for Number {
    type Output = Self;

    fn neg(self) -> Self {
        self * Self::Constant(-1.0)
    }
}

/// Something that the matcher took for granted of a number that it could not know.
pub struct Expectation {
    pub what: &'static str,
    pub number: Number,
    pub range: RangeInclusive<f64>,
}

/// An operation, and its operands in the order of an [`AnyPlan`].
pub struct Step {
    pub operation: Box<dyn Plannable>,
    pub inputs: Vec<Binding>,
    pub outputs: Vec<Binding>,
    pub scalars: Vec<Number>,
    /// Of every output.
    pub blend: (f64, f64),
}

impl Step {
    pub fn new(operation: impl Plannable + 'static, inputs: &[Binding], outputs: &[Binding]) -> Self {
        let (inputs, outputs) = (inputs.into(), outputs.into());
        Self { operation: Box::new(operation), inputs, outputs, scalars: Vec::new(), blend: (1.0, 0.0) }
    }

    pub fn pointwise(expression: &Expression, inputs: &[Binding], output: Binding) -> Result<Self> {
        Ok(Self::new(Pointwise::new(expression, &descs(inputs), &output.desc)?, inputs, &[output]))
    }

    pub fn copy(from: Binding, to: Binding) -> Result<Self> {
        Ok(Self::new(Convert::new(&from.desc, &to.desc)?, &[from], &[to]))
    }
}

pub fn descs(bindings: &[Binding]) -> Vec<TensorDesc> {
    bindings.iter().map(|binding| binding.desc).collect()
}

#[derive(Default)]
pub struct Program {
    pub steps: Vec<Step>,
    /// The step whose engines are the graph's.
    pub main: usize,
    pub expectations: Vec<Expectation>,
    /// The bytes that the temporaries take.
    temporaries: usize,
    /// The type that a convolution or a product multiplies.
    pub product_type: Option<DType>,
    pub is_ragged: bool,
    /// The convolution, if it has no epilogue.
    pub layer: Option<(Layer, Pass)>,
}

impl Program {
    pub fn push_main(&mut self, step: Step) {
        self.main = self.steps.len();
        self.steps.push(step);
    }

    /// The bytes at the start of the workspace that the temporaries need, wherever it starts.
    pub fn reserved(&self) -> usize {
        if self.temporaries > 0 { self.temporaries + ALIGNMENT } else { 0 }
    }

    fn reserve(&mut self, desc: &TensorDesc) -> Result<usize> {
        let end = self.temporaries.checked_add(desc.span_bytes().next_multiple_of(ALIGNMENT));
        let end = end.filter(|&end| end <= isize::MAX as usize / 4);
        let end = end.ok_or_else(|| failure!(NOT_SUPPORTED, "no workspace can hold {desc}"))?;
        Ok(std::mem::replace(&mut self.temporaries, end))
    }

    pub fn temporary(&mut self, desc: TensorDesc) -> Result<Binding> {
        Ok(Binding { place: Place::Temporary(self.reserve(&desc)?), desc })
    }

    /// `input`, made safe to read while a step that cannot work in place writes `output` over it.
    pub fn spared(&mut self, input: Binding, output: Binding) -> Result<Binding> {
        let (Place::Tensor(tensor), Place::Tensor(id)) = (input.place, output.place) else { return Ok(input) };
        if input.desc != output.desc {
            return Ok(input);
        }
        let place = Place::Spared { tensor, output: id, copy: self.reserve(&input.desc)? };
        self.steps.push(Step::copy(input, Binding { place, ..input })?);
        Ok(Binding { place, ..input })
    }

    /// The numbers below `count`, in a temporary. Each step doubles those that are there.
    pub fn indices(&mut self, count: usize) -> Result<Binding> {
        let list = |len| TensorDesc::new(DType::I32, &[len]);
        let start = self.reserve(&list(count)?)?;
        let part = |at: usize, len| list(len).map(|desc| Binding { place: Place::Temporary(start + 4 * at), desc });
        let first = part(0, count.min(1))?;
        self.steps.push(Step::new(Fill::new(&first.desc, 0.0)?, &[], &[first]));
        for done in (0..usize::BITS).map(|power| 1 << power).take_while(|&done| done < count) {
            // As a scalar, the shift leaves one kernel for all the steps.
            let (len, shifted) =
                (done.min(count - done), Expression::input(0) + Expression::scalar(0).cast(DType::I64));
            let step = Step::pointwise(&shifted, &[part(0, len)?], part(done, len)?)?;
            self.steps.push(Step { scalars: vec![Number::Constant(done as f64)], ..step });
        }
        Ok(part(0, count)?)
    }
}

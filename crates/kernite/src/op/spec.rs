//! What all operations share: a table of operands, and the macro that gives each its type.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use super::Problem;
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Something that [`Device::plan`](crate::Device::plan) can plan. Its `Display` form names the whole problem.
///
/// Every operation is `Eq` and `Hash`, by its settings and its operands.
pub trait Operation: sealed::HasSpec + fmt::Display {}

pub(crate) mod sealed {
    pub trait HasSpec {
        fn spec(&self) -> &super::Spec;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Input,
    /// An input that engines may pack ahead of the runs. One packed form serves all the constants of an operation.
    Constant,
    /// A number that is given with each run, and has no memory.
    Scalar,
    /// An input that takes [`View::scaled`](crate::View::scaled).
    ScalableInput,
    /// An output that takes [`ViewMut::blend`](crate::ViewMut::blend).
    Output,
    /// An output that does not: indices, masks and state.
    PlainOutput,
}

pub(crate) type Name = Cow<'static, str>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub name: Name,
    pub desc: TensorDesc,
    pub role: Role,
}

impl Operand {
    pub fn is_output(&self) -> bool {
        matches!(self.role, Role::Output | Role::PlainOutput)
    }

    /// Whether it is a tensor that is only read.
    pub fn is_input(&self) -> bool {
        !self.is_output() && !self.is_scalar()
    }

    pub fn is_constant(&self) -> bool {
        self.role == Role::Constant
    }

    pub fn is_scalar(&self) -> bool {
        self.role == Role::Scalar
    }
}

/// A loop that a [`Problem`] has no room for.
#[derive(Clone, Debug)]
pub(crate) struct Repeat {
    pub count: usize,
    /// Each slot that moves along it, and by how many bytes.
    pub steps: Vec<(usize, usize)>,
}

/// An operation's parameters, which make a [`Problem`] once the layout of every operand is settled.
///
/// The `Debug` form is the key of cached plans and of tuning files, so it must show every setting.
pub(crate) trait Parameters: fmt::Debug + Send + Sync {
    fn problem(&self, spec: &Spec) -> Problem;

    /// The loops around the problem, which the planner runs.
    fn repeats(&self, _spec: &Spec) -> Vec<Repeat> {
        Vec::new()
    }

    /// Refuses layouts that the operation does not take.
    fn check_layouts(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// What the output in `slot` is when an input is empty, or `None` to leave it as it was.
    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        Some(0.0)
    }

    /// Whether the `Debug` form leaves something out, so that only clones of the operation are equal to it.
    fn is_opaque(&self) -> bool {
        false
    }
}

/// Parameters, with their `Debug` form once it has been needed. Unlike `==` on floats, it tells -0 from 0.
#[derive(Clone)]
struct Settings {
    parameters: Arc<dyn Parameters>,
    text: Arc<OnceLock<String>>,
}

impl Settings {
    fn of(parameters: impl Parameters + 'static) -> Self {
        Self { parameters: Arc::new(parameters), text: Arc::default() }
    }

    fn text(&self) -> &str {
        self.text.get_or_init(|| format!("{:?}", self.parameters))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

impl PartialEq for Settings {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.text, &other.text) || !self.parameters.is_opaque() && self.text() == other.text()
    }
}

impl Eq for Settings {}

impl Hash for Settings {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text().hash(state);
    }
}

/// A checked operation. Public only to the sealed trait; it cannot be named outside the crate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub(crate) name: &'static str,
    settings: Settings,
    /// By slot.
    operands: Vec<Option<Operand>>,
    pub(crate) main_output: usize,
}

impl Spec {
    pub(crate) fn new(name: &'static str, parameters: impl Parameters + 'static) -> Self {
        Self { name, settings: Settings::of(parameters), operands: Vec::new(), main_output: 0 }
    }

    pub(crate) fn with_parameters(self, parameters: impl Parameters + 'static) -> Self {
        Self { settings: Settings::of(parameters), ..self }
    }

    pub(crate) fn parameters(&self) -> &dyn Parameters {
        &*self.settings.parameters
    }

    pub(crate) fn operand(mut self, slot: usize, name: impl Into<Name>, desc: &TensorDesc, role: Role) -> Self {
        self.operands.resize(self.operands.len().max(slot + 1), None);
        self.operands[slot] = Some(Operand { name: name.into(), desc: *desc, role });
        self
    }

    pub(crate) fn without(mut self, slot: usize) -> Self {
        self.operands.get_mut(slot).and_then(Option::take);
        self
    }

    pub(crate) fn input(self, slot: usize, name: impl Into<Name>, desc: &TensorDesc) -> Self {
        self.operand(slot, name, desc, Role::Input)
    }

    pub(crate) fn constant(self, slot: usize, name: impl Into<Name>, desc: &TensorDesc) -> Self {
        self.operand(slot, name, desc, Role::Constant)
    }

    /// Adds a run-time scalar, which engines find in `call.args[slot].alpha`.
    pub(crate) fn scalar(self, slot: usize, name: impl Into<Name>) -> Self {
        let number = TensorDesc::new(DType::F64, &[]).expect("one element is within every limit");
        self.operand(slot, name, &number, Role::Scalar)
    }

    /// Adds the main output, which blends unless it holds integers.
    pub(crate) fn output(self, slot: usize, name: impl Into<Name>, desc: &TensorDesc) -> Self {
        let role = if desc.dtype().is_float() { Role::Output } else { Role::PlainOutput };
        self.operand(slot, name, desc, role).with_main_output(slot)
    }

    pub(crate) fn with_main_output(self, main_output: usize) -> Self {
        Self { main_output, ..self }
    }

    pub(crate) fn when(self, condition: bool, add: impl FnOnce(Self) -> Self) -> Self {
        if condition { add(self) } else { self }
    }

    /// Ends the building: no output may overlap itself.
    pub(crate) fn checked(self) -> Result<Self> {
        for Operand { name, desc, .. } in self.present().map(|(_, operand)| operand).filter(|o| o.is_output()) {
            ensure!(!desc.may_overlap(), "the output {name} overlaps itself: it is {desc}");
        }
        self.parameters().check_layouts(&self)?;
        Ok(self)
    }

    pub(crate) fn get(&self, slot: usize) -> Option<&TensorDesc> {
        self.at(slot).map(|operand| &operand.desc)
    }

    pub(crate) fn at(&self, slot: usize) -> Option<&Operand> {
        self.operands.get(slot)?.as_ref()
    }

    /// The descriptor of an operand that this operation always has.
    pub(crate) fn desc(&self, slot: usize) -> &TensorDesc {
        self.get(slot).expect("the operation was built with this operand")
    }

    pub(crate) fn present(&self) -> impl Iterator<Item = (usize, &Operand)> + Clone {
        self.operands.iter().enumerate().filter_map(|(slot, operand)| Some((slot, operand.as_ref()?)))
    }

    /// The slots of the operands that engines may pack.
    pub(crate) fn constants(&self) -> impl Iterator<Item = usize> + Clone {
        self.present().filter(|(_, operand)| operand.is_constant()).map(|(slot, _)| slot)
    }

    /// Gives the operand in `slot` other strides.
    pub(crate) fn with_layout(mut self, slot: usize, desc: &TensorDesc) -> Result<Self> {
        if let Some(Some(operand)) = self.operands.get_mut(slot) {
            same_type(&operand.name, desc, operand.desc.dtype())?;
            same_sizes(&operand.name, desc, operand.desc.sizes())?;
            operand.desc = *desc;
        }
        self.checked()
    }

    pub(crate) fn problem(&self) -> Problem {
        self.parameters().problem(self)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name, self.settings)?;
        self.present().try_for_each(|(_, operand)| write!(f, "; {} {}", operand.name, operand.desc))
    }
}

pub(crate) fn is_float(name: &str, desc: &TensorDesc) -> Result<()> {
    ensure!(Unsupported: desc.dtype().is_float(), "{name} is {}; expected f32, f64, f16 or bf16", desc.dtype());
    Ok(())
}

pub(crate) fn is_index(name: &str, desc: &TensorDesc) -> Result<()> {
    let dtype = desc.dtype();
    ensure!(Unsupported: matches!(dtype, DType::I32 | DType::I64), "{name} is {dtype}; expected i32 or i64");
    Ok(())
}

pub(crate) fn same_type(name: &str, desc: &TensorDesc, dtype: DType) -> Result<()> {
    ensure!(Unsupported: desc.dtype() == dtype, "{name} is {}; expected {dtype}", desc.dtype());
    Ok(())
}

pub(crate) fn same_sizes(name: &str, desc: &TensorDesc, sizes: &[usize]) -> Result<()> {
    ensure!(desc.sizes() == sizes, "{name} has sizes {:?}; expected {sizes:?}", desc.sizes());
    Ok(())
}

/// `desc` has the type and sizes of `like`, in any layout.
pub(crate) fn same_shape(name: &str, desc: &TensorDesc, like: &TensorDesc) -> Result<()> {
    same_sizes(name, desc, like.sizes())?;
    same_type(name, desc, like.dtype())
}

/// Defines an operation's type. Its `run` is an entry in `plan/typed.rs`.
macro_rules! operation {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub struct $name($crate::op::spec::Spec);

        impl $name {
            /// The shape and layout of the main output.
            pub fn output(&self) -> &$crate::TensorDesc {
                self.0.desc(self.0.main_output)
            }

            /// Gives the main output other strides. The type and sizes must stay.
            pub fn with_output(self, desc: &$crate::TensorDesc) -> $crate::Result<Self> {
                let slot = self.0.main_output;
                self.0.with_layout(slot, desc).map(Self)
            }
        }

        impl $crate::op::Operation for $name {}

        impl $crate::op::spec::sealed::HasSpec for $name {
            fn spec(&self) -> &$crate::op::spec::Spec {
                &self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, f)
            }
        }
    };
}

pub(crate) use operation;

//! What all operations share: a table of operands, and the macro that gives each its typed `run`.

use std::fmt;

use super::Problem;
use crate::backend::MAX_SLOTS;
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Something that [`Device::plan`](crate::Device::plan) can plan. Its `Display` form names the whole problem.
pub trait Operation: sealed::HasSpec + fmt::Display {}

pub(crate) mod sealed {
    pub trait HasSpec {
        fn spec(&self) -> &super::Spec;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Input,
    /// An input that takes [`View::scaled`](crate::View::scaled).
    ScalableInput,
    /// An output that takes [`ViewMut::blend`](crate::ViewMut::blend).
    Output,
    /// An output that does not: indices, masks and state.
    PlainOutput,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub role: Role,
}

impl Operand {
    pub fn is_output(&self) -> bool {
        matches!(self.role, Role::Output | Role::PlainOutput)
    }
}

/// An operation's parameters, which make a [`Problem`] once the layout of every operand is settled.
pub(crate) trait Parameters: fmt::Debug + Send + Sync {
    fn problem(&self, spec: &Spec) -> Problem;

    /// Refuses layouts that the operation does not take.
    fn check_layouts(&self, _spec: &Spec) -> Result<()> {
        Ok(())
    }

    /// What the output in `slot` is when an input is empty, or `None` to leave it as it was.
    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        Some(0.0)
    }
}

/// A checked operation. Public only to the sealed trait; it cannot be named outside the crate.
#[derive(Clone, Debug)]
pub struct Spec {
    pub(crate) name: &'static str,
    pub(crate) parameters: std::sync::Arc<dyn Parameters>,
    pub(crate) operands: Box<[Option<Operand>; MAX_SLOTS]>,
    pub(crate) main_output: usize,
}

impl Spec {
    pub(crate) fn new(name: &'static str, parameters: impl Parameters + 'static) -> Self {
        let parameters = std::sync::Arc::new(parameters);
        Self { name, parameters, operands: Box::new([None; MAX_SLOTS]), main_output: 0 }
    }

    pub(crate) fn operand(mut self, slot: usize, name: &'static str, desc: &TensorDesc, role: Role) -> Self {
        self.operands[slot] = Some(Operand { name, desc: *desc, role });
        self
    }

    pub(crate) fn input(self, slot: usize, name: &'static str, desc: &TensorDesc) -> Self {
        self.operand(slot, name, desc, Role::Input)
    }

    /// Adds the main output, which blends unless it holds integers.
    pub(crate) fn output(self, slot: usize, name: &'static str, desc: &TensorDesc) -> Self {
        let role = if desc.dtype().is_float() { Role::Output } else { Role::PlainOutput };
        Self { main_output: slot, ..self.operand(slot, name, desc, role) }
    }

    pub(crate) fn when(self, condition: bool, add: impl FnOnce(Self) -> Self) -> Self {
        if condition { add(self) } else { self }
    }

    /// Ends the building: no output may overlap itself.
    pub(crate) fn checked(self) -> Result<Self> {
        for Operand { name, desc, .. } in self.present().map(|(_, operand)| operand).filter(|o| o.is_output()) {
            ensure!(!desc.may_overlap(), "the output {name} overlaps itself: it is {desc}");
        }
        self.parameters.check_layouts(&self)?;
        Ok(self)
    }

    pub(crate) fn get(&self, slot: usize) -> Option<&TensorDesc> {
        self.operands[slot].as_ref().map(|operand| &operand.desc)
    }

    /// The descriptor of an operand that this operation always has.
    pub(crate) fn desc(&self, slot: usize) -> &TensorDesc {
        self.get(slot).expect("the operation was built with this operand")
    }

    pub(crate) fn present(&self) -> impl Iterator<Item = (usize, &Operand)> {
        self.operands.iter().enumerate().filter_map(|(slot, operand)| Some((slot, operand.as_ref()?)))
    }

    /// Gives the operand in `slot` other strides.
    pub(crate) fn with_layout(mut self, slot: usize, desc: &TensorDesc) -> Result<Self> {
        if let Some(operand) = &mut self.operands[slot] {
            same_type(operand.name, desc, operand.desc.dtype())?;
            same_sizes(operand.name, desc, operand.desc.sizes())?;
            operand.desc = *desc;
        }
        self.checked()
    }

    pub(crate) fn problem(&self) -> Problem {
        self.parameters.problem(self)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name, self.parameters)?;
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

/// Defines an operation's type and its plan's `run` and `run_with`, from each operand's type and slot.
macro_rules! operation {
    ($(#[$doc:meta])* $name:ident($($operand:ident: $type:ty = $slot:expr),+ $(,)?)) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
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

        $crate::op::spec::runs!(
            /// Runs on the device's default stream.
            $name::run, run_with($($operand: $type = [$slot]),+)
        );
    };
}

/// Defines a pair of run methods. An operand with two slots is both read and written.
macro_rules! runs {
    ($(#[$doc:meta])* $name:ident::$run:ident, $run_with:ident($($operand:ident: $type:ty = [$($slot:expr),+]),+)) => {
        impl $crate::Plan<$name> {
            $(#[$doc])*
            pub fn $run(&self, $($operand: $type),+) -> $crate::Result<()> {
                self.$run_with($crate::Launch::on(self.device().stream()), $($operand),+)
            }

            #[doc = concat!("As `", stringify!($run), "`, on a chosen stream or with the caller's workspace.")]
            pub fn $run_with(&self, launch: $crate::Launch<'_>, $($operand: $type),+) -> $crate::Result<()> {
                let mut operands = $crate::plan::Operands::default();
                $($($crate::plan::Bind::bind(&$operand, $slot, &mut operands);)+)+
                self.launch(launch, &operands)
            }
        }
    };
}

pub(crate) use {operation, runs};

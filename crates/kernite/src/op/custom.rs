//! A user's kernel: its source, its arguments and its grid.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::Problem;
use super::spec::{Parameters, Role, Spec};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// A GPU kernel in Kernite's dialect, with its arguments and its grid.
///
/// The source holds `KERNEL { .. }`, which takes the arguments named here as its parameters. It is compiled on the
/// first run and kept in the disk cache. Only its text, its macros, its types and `threads` are compiled in.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    pub(crate) name: &'static str,
    pub(crate) source: Cow<'static, str>,
    /// By slot.
    pub(crate) operands: Vec<Parameter>,
    pub(crate) values: Vec<(&'static str, Value)>,
    pub(crate) blocks: usize,
    pub(crate) threads: usize,
}

/// A tensor that a kernel takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parameter {
    pub name: &'static str,
    pub desc: TensorDesc,
    pub is_output: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Macro(String),
    Index(usize),
    Bits(u64),
    Scalar(f64),
}

impl Kernel {
    /// The kernel `kernite_{name}`, as one thread with no arguments.
    pub fn new(name: &'static str, source: impl Into<Cow<'static, str>>) -> Self {
        Self { name, source: source.into(), operands: Vec::new(), values: Vec::new(), blocks: 1, threads: 1 }
    }

    /// A tensor to read, as a pointer to its first element. It is aligned to one element only.
    pub fn input(self, name: &'static str, desc: &TensorDesc) -> Self {
        self.operand(name, desc, false)
    }

    /// A tensor to write, and to read if need be. It takes no blend.
    pub fn output(self, name: &'static str, desc: &TensorDesc) -> Self {
        self.operand(name, desc, true)
    }

    /// An `index_t`, which has 64 bits when some tensor, index or grid is large, and otherwise 32.
    pub fn index(self, name: &'static str, value: usize) -> Self {
        self.value(name, Value::Index(value))
    }

    /// A `u64`.
    pub fn bits(self, name: &'static str, value: u64) -> Self {
        self.value(name, Value::Bits(value))
    }

    /// A `real`, which is f64 if any tensor is, and otherwise f32.
    pub fn scalar(self, name: &'static str, value: f64) -> Self {
        self.value(name, Value::Scalar(value))
    }

    /// A macro. Each new value costs a compilation.
    pub fn define(self, name: &'static str, value: impl fmt::Display) -> Self {
        self.value(name, Value::Macro(value.to_string()))
    }

    /// `blocks` blocks of `threads` threads.
    pub fn grid(self, blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, ..self }
    }

    /// Enough blocks of `threads` for one thread to each item.
    pub fn cover(self, items: usize, threads: usize) -> Self {
        self.grid(items.div_ceil(threads.max(1)), threads)
    }

    pub(crate) fn spec(self, on_cpu: Box<dyn Any + Send + Sync>) -> Result<Spec> {
        self.check()?;
        let operands = self.operands.clone();
        let mut spec = Spec::new(self.name, Arc::new(CustomProblem { kernel: self, on_cpu }));
        for (slot, Parameter { name, desc, is_output }) in operands.into_iter().enumerate() {
            spec = spec.operand(slot, name, &desc, if is_output { Role::PlainOutput } else { Role::Input });
        }
        spec.checked()
    }

    pub(crate) fn real(&self) -> DType {
        if self.operands.iter().any(|operand| operand.desc.dtype() == DType::F64) { DType::F64 } else { DType::F32 }
    }

    fn operand(mut self, name: &'static str, desc: &TensorDesc, is_output: bool) -> Self {
        self.operands.push(Parameter { name, desc: *desc, is_output });
        self
    }

    fn value(mut self, name: &'static str, value: Value) -> Self {
        self.values.push((name, value));
        self
    }

    fn check(&self) -> Result<()> {
        let Self { name: kernel, operands, threads, .. } = self;
        let names: Vec<_> = operands.iter().map(|one| one.name).chain(self.values.iter().map(|one| one.0)).collect();
        for name in names.iter().chain([kernel]) {
            let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            ensure!(is_word && name.starts_with(|c: char| !c.is_ascii_digit()), "the name {name:?} is no C identifier");
            ensure!(
                names.iter().filter(|other| *other == name).count() <= 1,
                "{kernel} has two arguments named {name}"
            );
        }
        ensure!(self.source.matches("KERNEL {").count() == 1, "the source of {kernel} must hold `KERNEL {{` once");
        ensure!((1..=1024).contains(threads), "threads is {threads}; expected 1 to 1024");
        ensure!(operands.iter().any(|operand| operand.is_output), "{kernel} has no output");
        if let Some(Parameter { name, .. }) = operands.iter().find(|operand| operand.desc.is_empty()) {
            let has_work = operands.iter().any(|operand| operand.is_output && !operand.desc.is_empty());
            ensure!(!has_work, "{name} is empty, which it may be only if every output of {kernel} is");
        }
        Ok(())
    }
}

pub(crate) struct CustomProblem {
    pub kernel: Kernel,
    /// The Rust body, whose type only the CPU back end knows.
    pub on_cpu: Box<dyn Any + Send + Sync>,
}

impl fmt::Debug for CustomProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} blocks of {} with {:?}", self.kernel.blocks, self.kernel.threads, self.kernel.values)
    }
}

impl Parameters for Arc<CustomProblem> {
    fn problem(&self, _spec: &Spec) -> Problem {
        Problem::Custom(self.clone())
    }

    fn is_opaque(&self) -> bool {
        true
    }
}

//! Operations of your own: one source for CUDA and OpenCL, and a Rust body for the CPU.
//!
//! ```
//! use kernite::{DType, Device, Tensor, TensorDesc, custom::Kernel};
//!
//! let row = TensorDesc::new(DType::F32, &[3])?;
//! let kernel = Kernel::new("cube", "KERNEL { if (GLOBAL_ID < n) y[GLOBAL_ID] = pow(x[GLOBAL_ID], 3.0f); }")
//!     .input("x", &row)
//!     .output("y", &row)
//!     .index("n", row.len())
//!     .cover(row.len(), 64);
//! // SAFETY: each thread stays below `n`, and writes an element of its own.
//! let cube = unsafe {
//!     kernel.build(|host| {
//!         let (x, y) = (host.input::<f32>("x")?, host.output::<f32>("y")?);
//!         y.iter_mut().zip(x).for_each(|(y, x)| *y = x.powi(3));
//!         Ok(())
//!     })?
//! };
//!
//! let device = Device::open("auto")?;
//! let (x, mut y) = (Tensor::from_slice(&device, &row, &[0.0f32, 1.0, -1.0])?, Tensor::zeros(&device, &row)?);
//! device.plan(&cube)?.run(&[x.view()], &mut [y.view_mut()])?;
//! assert_eq!(y.to_vec::<f32>()?, [0.0, 1.0, -1.0]);
//! # Ok::<(), kernite::Error>(())
//! ```

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use crate::backend::MAX_SLOTS;
pub use crate::cpu::custom::Host;
use crate::error::{Result, ensure};
use crate::op::spec::sealed::HasSpec;
use crate::op::spec::{Operand, Parameters, Role, Spec};
use crate::op::{Operation, Problem};
use crate::plan::{Bind, Operands};
use crate::{DType, Launch, Plan, TensorDesc, View, ViewMut};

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
    pub(crate) operands: Vec<Operand>,
    pub(crate) values: Vec<(&'static str, Value)>,
    pub(crate) blocks: usize,
    pub(crate) threads: usize,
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
        self.operand(name, desc, Role::Input)
    }

    /// A tensor to write, and to read if need be. It takes no blend.
    pub fn output(self, name: &'static str, desc: &TensorDesc) -> Self {
        self.operand(name, desc, Role::PlainOutput)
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

    /// Makes the operation. `on_cpu` does there what the source does on a GPU.
    ///
    /// # Safety
    /// Nothing checks the source. With whatever contents it is run, and with zeros if its plan is measured, it must
    /// stay within the spans of its tensors, write only outputs, have no data race, and reach each barrier with all
    /// threads of a block.
    pub unsafe fn build(self, on_cpu: impl Fn(&Host<'_>) -> Result<()> + Send + Sync + 'static) -> Result<Custom> {
        self.check()?;
        let operands = self.operands.clone();
        let mut spec = Spec::new(self.name, Arc::new(CustomProblem { kernel: self, on_cpu: Box::new(on_cpu) }));
        for (slot, Operand { name, desc, role }) in operands.iter().enumerate() {
            spec = spec.operand(slot, name, desc, *role);
        }
        spec.checked().map(Custom)
    }

    pub(crate) fn real(&self) -> DType {
        if self.operands.iter().any(|operand| operand.desc.dtype() == DType::F64) { DType::F64 } else { DType::F32 }
    }

    fn operand(mut self, name: &'static str, desc: &TensorDesc, role: Role) -> Self {
        self.operands.push(Operand { name, desc: *desc, role });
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
        ensure!(operands.len() <= MAX_SLOTS, "{kernel} has {} tensors; the limit is {MAX_SLOTS}", operands.len());
        ensure!(operands.iter().any(Operand::is_output), "{kernel} has no output");
        if let Some(Operand { name, .. }) = operands.iter().find(|operand| operand.desc.is_empty()) {
            let has_work = operands.iter().any(|operand| operand.is_output() && !operand.desc.is_empty());
            ensure!(!has_work, "{name} is empty, which it may be only if every output of {kernel} is");
        }
        Ok(())
    }
}

type Body = dyn Fn(&Host<'_>) -> Result<()> + Send + Sync;

pub(crate) struct CustomProblem {
    pub kernel: Kernel,
    pub on_cpu: Box<Body>,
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
}

/// A custom operation, to plan like any other: see [`Kernel::build`].
#[derive(Clone, Debug)]
pub struct Custom(Spec);

impl Operation for Custom {}

impl HasSpec for Custom {
    fn spec(&self) -> &Spec {
        &self.0
    }
}

impl fmt::Display for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Plan<Custom> {
    /// Runs on the device's default stream, with the inputs and the outputs each in the order that they were declared.
    pub fn run(&self, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>]) -> Result<()> {
        self.run_with(Launch::on(self.device().stream()), inputs, outputs)
    }

    /// Compiles the source as CUDA, whatever the plan's device, and gives the compiler's warnings.
    ///
    /// It needs NVRTC but no GPU, so a test can find the mistakes that OpenCL lets pass.
    #[cfg(feature = "cuda")]
    pub fn check_cuda(&self) -> Result<String> {
        let Problem::Custom(problem) = self.spec().problem() else { unreachable!("the plan is of a custom kernel") };
        crate::gpu::check_cuda(&problem.kernel)
    }

    /// As `run`, on a chosen stream.
    pub fn run_with(&self, launch: Launch<'_>, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>]) -> Result<()> {
        let (spec, mut operands) = (self.spec(), Operands::default());
        let slots =
            |is_output| spec.present().filter(move |(_, one)| one.is_output() == is_output).map(|(slot, _)| slot);
        let (taken, given) = ((slots(false).count(), slots(true).count()), (inputs.len(), outputs.len()));
        ensure!(taken == given, "{} takes (inputs, outputs) = {taken:?}, but is given {given:?}", spec.name);
        slots(false).zip(inputs).for_each(|(slot, view)| view.bind(slot, &mut operands));
        slots(true).zip(&*outputs).for_each(|(slot, view)| view.bind(slot, &mut operands));
        self.launch(launch, &operands)
    }
}

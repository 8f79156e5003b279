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

use std::fmt;

use crate::cpu::custom::Body;
pub use crate::cpu::custom::Host;
use crate::op::Operation;
pub use crate::op::custom::Kernel;
use crate::op::spec::Spec;
use crate::op::spec::sealed::HasSpec;
use crate::plan::{Bind, Operands};
use crate::{AnyPlan, Launch, Plan, Result, View, ViewMut};

impl Kernel {
    /// Makes the operation. `on_cpu` does there what the source does on a GPU.
    ///
    /// # Safety
    /// Nothing checks the source. With whatever contents it is run, and with zeros if its plan is measured, it must
    /// stay within the spans of its tensors, write only outputs, have no data race, and reach each barrier with all
    /// threads of a block.
    pub unsafe fn build(self, on_cpu: impl Fn(&Host<'_>) -> Result<()> + Send + Sync + 'static) -> Result<Custom> {
        self.spec(Box::new(Body(Box::new(on_cpu)))).map(Custom)
    }
}

/// A custom operation, to plan like any other: see [`Kernel::build`]. Only its clones are equal to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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

impl From<Plan<Custom>> for AnyPlan {
    fn from(plan: Plan<Custom>) -> Self {
        Self::new(plan, &[], false)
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
        let crate::op::Problem::Custom(problem) = self.spec().problem() else {
            unreachable!("the plan is of a custom kernel")
        };
        crate::gpu::check_cuda(&problem.kernel)
    }

    /// As `run`, on a chosen stream.
    pub fn run_with(&self, launch: Launch<'_>, inputs: &[View<'_>], outputs: &mut [ViewMut<'_>]) -> Result<()> {
        let mut operands = Operands::of(self.spec());
        inputs.bind(&[0], &mut operands)?;
        outputs.bind(&[0], &mut operands)?;
        self.launch(launch, &operands)
    }
}

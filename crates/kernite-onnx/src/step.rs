//! What a trace is made of: buffers, and the steps that read and write them.

use std::rc::Rc;
use std::sync::Arc;

use kernite::op::{Expression, Operation as CoreOperation, Pointwise};
use kernite::{Algorithm, AnyPlan, DType, Device, Plan, PlanCache, PlanOptions, TensorDesc};

use crate::array::Array;
use crate::error::Result;
use crate::region::Region;

pub(crate) struct Buffer {
    pub origin: Origin,
    pub dtype: DType,
    pub len: usize,
}

pub(crate) enum Origin {
    /// The array may be of another type than the buffer. A lasting one lives as long as the session.
    Known {
        array: Array,
        is_lasting: bool,
    },
    /// The input with this number, row-major.
    Given(usize),
    Computed,
    /// Computed, and handed to the caller as it lies.
    Exported,
}

/// The node that a step came from, for errors and profiles.
#[derive(Debug, Default)]
pub(crate) struct Label {
    pub operator: String,
    pub name: String,
}

#[derive(Clone)]
pub(crate) struct Step {
    pub operation: Operation,
    /// Those of a formula have the sizes of the output. An epilogue's follow the kernel's own.
    pub inputs: Vec<Region>,
    pub outputs: Vec<Region>,
    pub label: Arc<Label>,
}

#[derive(Clone)]
pub(crate) enum Operation {
    Pointwise(Formula),
    Kernel(Kernel),
}

/// An expression of its arguments, which may be another's.
#[derive(Clone)]
pub(crate) struct Formula {
    pub build: Rc<BuildFormula>,
    pub form: Form,
    /// How many formulas it was made of.
    pub parts: usize,
}

type BuildFormula = dyn Fn(&[Expression]) -> Expression;

/// What fusion needs to know of a formula.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Copy,
    /// Its one input times this.
    Scale(f64),
    Sum,
    /// Its first input chooses between its second and a value that drowns any score.
    Mask,
    /// 0 in place of NaN.
    ZeroForNan,
    Other,
}

/// One of the core's operations, which takes its operands in any layout.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub plan: Rc<PlanKernel>,
    pub role: Role,
    pub scalars: Vec<f64>,
    /// Whether a convolution must be the plain sum of products, which is exact for small integers.
    pub is_direct: bool,
    /// How many inputs are the kernel's own, and a formula of the result and the others.
    pub epilogue: Option<(usize, Formula)>,
}

type PlanKernel = dyn Fn(&Operands<'_>) -> Result<AnyPlan>;

/// What fusion needs to know of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// These three take an epilogue.
    MatMul,
    Conv,
    Norm,
    /// Over the last axis.
    Softmax,
    Other,
}

/// The layouts that a kernel is planned for.
pub(crate) struct Operands<'a> {
    pub inputs: &'a [TensorDesc],
    pub outputs: &'a [TensorDesc],
    pub epilogue: Option<(Expression, &'a [TensorDesc])>,
    planner: &'a Planner<'a>,
    is_direct: bool,
}

pub(crate) struct Planner<'a> {
    pub device: &'a Device,
    pub cache: &'a PlanCache,
    /// Whether the operation's constants will be packed ahead.
    pub packs: bool,
}

impl Planner<'_> {
    pub fn plan<O: CoreOperation + 'static>(&self, operation: &O, options: PlanOptions) -> Result<AnyPlan>
    where
        AnyPlan: From<Plan<O>>,
    {
        Ok(self.cache.plan_with(self.device, operation, &options.packed_filter(self.packs))?.into())
    }
}

impl Operands<'_> {
    pub fn plan<O: CoreOperation + 'static>(&self, operation: O) -> Result<AnyPlan>
    where
        AnyPlan: From<Plan<O>>,
    {
        let options = PlanOptions::new();
        self.planner.plan(&operation, if self.is_direct { options.algorithm(Algorithm::ImplicitGemm) } else { options })
    }
}

/// Plans an operation that has `with_output` and `then`.
macro_rules! plan_with_epilogue {
    ($operands:expr, $operation:expr) => {{
        let operation = $operation.with_output(&$operands.outputs[0])?;
        match &$operands.epilogue {
            Some((epilogue, inputs)) => $operands.plan(operation.then(epilogue, inputs)?),
            None => $operands.plan(operation),
        }
    }};
}

pub(crate) use plan_with_epilogue;

impl Formula {
    pub fn new(form: Form, build: impl Fn(&[Expression]) -> Expression + 'static) -> Self {
        Self { build: Rc::new(build), form, parts: 1 }
    }

    pub fn copy() -> Self {
        Self::new(Form::Copy, |x| x[0].clone())
    }

    /// The operation that stores it, unless it is past the limits of an expression.
    pub fn pointwise(&self, inputs: &[Region], output: &Region) -> Result<Pointwise> {
        let expression = (self.build)(&Vec::from_iter((0..inputs.len()).map(Expression::input)));
        Ok(Pointwise::new(&expression, &descs(inputs), &output.desc)?)
    }
}

impl Kernel {
    pub fn new(role: Role, plan: impl Fn(&Operands<'_>) -> Result<AnyPlan> + 'static) -> Self {
        Self { plan: Rc::new(plan), role, scalars: Vec::new(), is_direct: false, epilogue: None }
    }
}

impl Step {
    pub fn formula(&self) -> Option<&Formula> {
        match &self.operation {
            Operation::Pointwise(formula) => Some(formula),
            Operation::Kernel(_) => None,
        }
    }

    pub fn kernel(&self) -> Option<&Kernel> {
        match &self.operation {
            Operation::Pointwise(_) => None,
            Operation::Kernel(kernel) => Some(kernel),
        }
    }

    pub fn scalars(&self) -> &[f64] {
        self.kernel().map_or(&[], |kernel| &kernel.scalars)
    }

    pub fn plan(&self, planner: &Planner<'_>) -> Result<AnyPlan> {
        let kernel = match &self.operation {
            Operation::Pointwise(formula) => {
                return planner.plan(&formula.pointwise(&self.inputs, &self.outputs[0])?, PlanOptions::new());
            }
            Operation::Kernel(kernel) => kernel,
        };
        let (all, outputs) = (descs(&self.inputs), descs(&self.outputs));
        let (inputs, others) = all.split_at(kernel.epilogue.as_ref().map_or(all.len(), |(own, _)| *own));
        let epilogue = kernel.epilogue.as_ref().map(|(_, formula)| {
            let arguments = [Expression::result()].into_iter().chain((0..others.len()).map(Expression::input));
            ((formula.build)(&Vec::from_iter(arguments)), others)
        });
        (kernel.plan)(&Operands { inputs, outputs: &outputs, epilogue, planner, is_direct: kernel.is_direct })
    }
}

fn descs(regions: &[Region]) -> Vec<TensorDesc> {
    regions.iter().map(|region| region.desc).collect()
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.operator, self.name)
    }
}

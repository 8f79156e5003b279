//! Following a graph with tensors whose shapes are known, and noting the steps that compute it.

mod compute;
mod fold;
mod symbol;

use std::ops::Deref;
use std::sync::Arc;

use kernite::{DType, TensorDesc};
pub(crate) use symbol::Symbol;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Node;
use crate::region::{Region, row_major};
use crate::runtime::{Precision, Runtime};
use crate::step::{Buffer, Formula, Kernel, Label, Operation, Origin, Step};

/// An operator's meaning: its outputs, from its inputs. It may give more or fewer outputs than the node uses.
///
/// After an `Unsupported` error, the host's operator of the same name takes over if there is one.
pub(crate) type Operator = fn(&mut Tracer<'_>, &Call<'_>) -> Result<Vec<Symbol>>;

/// A node with its inputs.
pub(crate) struct Call<'a> {
    pub node: &'a Node,
    pub given: &'a [Option<Symbol>],
}

/// Indices that a run must find within `-bound..bound`.
pub(crate) struct IndexCheck {
    pub indices: Symbol,
    pub bound: usize,
    pub label: Arc<Label>,
}

pub(crate) struct Tracer<'a> {
    pub runtime: &'a Runtime,
    pub precision: Precision,
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    pub checks: Vec<IndexCheck>,
    /// Of the node that is being traced.
    pub label: Arc<Label>,
}

impl Call<'_> {
    pub fn optional(&self, index: usize) -> Option<Symbol> {
        *self.given.get(index)?
    }

    pub fn input(&self, index: usize) -> Result<Symbol> {
        self.optional(index).ok_or_else(|| error!("input {index} is missing"))
    }

    /// The first `N` inputs, which must be of one type.
    pub fn alike<const N: usize>(&self) -> Result<[Symbol; N]> {
        let mut inputs = [self.input(0)?; N];
        for (index, input) in inputs.iter_mut().enumerate().skip(1) {
            *input = self.input(index)?;
        }
        same_element(&inputs).map(|_| inputs)
    }

    /// Every input. There must be at least one, and all of one type.
    pub fn all(&self) -> Result<Vec<Symbol>> {
        let inputs: Vec<_> = (0..self.given.len().max(1)).map(|index| self.input(index)).collect::<Result<_>>()?;
        same_element(&inputs).map(|_| inputs)
    }
}

impl Deref for Call<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

/// The type of all of `symbols`, of which there is at least one.
pub(crate) fn same_element(symbols: &[Symbol]) -> Result<ElementType> {
    let first = symbols[0].element;
    for other in symbols {
        ensure!(other.element == first, "one input is {first} and another {}; expected one type", other.element);
    }
    Ok(first)
}

impl<'a> Tracer<'a> {
    pub fn new(runtime: &'a Runtime) -> Self {
        let (buffers, steps, checks, label) = Default::default();
        Self { runtime, precision: runtime.precision, buffers, steps, checks, label }
    }

    /// A new buffer, laid out as `desc`, which has no gaps.
    pub fn buffer(&mut self, origin: Origin, element: ElementType, desc: TensorDesc) -> Symbol {
        self.buffers.push(Buffer { origin, dtype: desc.dtype(), len: desc.len() });
        Symbol { element, region: Region { buffer: self.buffers.len() - 1, offset: 0, desc } }
    }

    /// A tensor for steps to write, laid out as `desc`, which has no gaps.
    pub fn fresh(&mut self, element: ElementType, desc: TensorDesc) -> Symbol {
        self.buffer(Origin::Computed, element, desc)
    }

    /// Values that were worked out while tracing.
    pub fn known(&mut self, array: Array) -> Result<Symbol> {
        self.holding(array, false)
    }

    /// Values that live as long as the session, so that its programs share one copy on the device.
    pub fn weight(&mut self, array: Array) -> Result<Symbol> {
        self.holding(array, true)
    }

    fn holding(&mut self, array: Array, is_lasting: bool) -> Result<Symbol> {
        let (element, desc) = (array.element_type(), row_major(array.element_type().stored(), array.sizes())?);
        Ok(self.buffer(Origin::Known { array, is_lasting }, element, desc))
    }

    /// One value, repeated to fill `sizes`.
    pub fn filled(&mut self, element: ElementType, value: f64, sizes: &[usize]) -> Result<Symbol> {
        self.known(Array::from_reals(element, &[], [value].into_iter())?)?.broadcast_to(sizes)
    }

    pub fn is_known(&self, symbol: &Symbol) -> bool {
        matches!(self.buffers[symbol.region.buffer].origin, Origin::Known { .. }) || symbol.len() == 0
    }

    /// Adds a step. Each element of a buffer is written by just one, and nothing reads it before all have.
    pub fn emit(&mut self, operation: Operation, inputs: &[Symbol], outputs: &[Symbol]) {
        if outputs.iter().any(|output| output.len() > 0) {
            let [inputs, outputs] = [inputs, outputs].map(|all| all.iter().map(|symbol| symbol.region).collect());
            self.steps.push(Step { operation, inputs, outputs, label: self.label.clone() });
        }
    }

    /// A kernel's one output, laid out as `desc`.
    pub fn launch(&mut self, kernel: Kernel, inputs: &[Symbol], element: ElementType, desc: TensorDesc) -> Symbol {
        let output = self.fresh(element, desc);
        self.emit(Operation::Kernel(kernel), inputs, &[output]);
        output
    }

    /// Writes `from` to `to`, which has its sizes and is all or part of a fresh tensor.
    pub fn copy(&mut self, from: Symbol, to: Symbol) {
        self.emit(Operation::Pointwise(Formula::copy()), &[from], &[to]);
    }

    /// The same values in a tensor of `dtype`.
    pub fn stored_as(&mut self, x: Symbol, dtype: DType) -> Result<Symbol> {
        if x.dtype() == dtype {
            return Ok(x);
        }
        let Buffer { origin, len, .. } = &self.buffers[x.region.buffer];
        if let Origin::Known { array, is_lasting } = origin {
            let origin = Origin::Known { array: array.clone(), is_lasting: *is_lasting };
            self.buffers.push(Buffer { origin, dtype, len: *len });
            let (buffer, desc) = (self.buffers.len() - 1, x.desc().with_dtype(dtype));
            return Ok(Symbol { region: Region { buffer, desc, ..x.region }, ..x });
        }
        let y = self.fresh(x.element, x.layout_for(dtype, x.sizes())?);
        self.copy(x, y);
        Ok(y)
    }

    /// An operand of a product, in the type that the session's precision asks for.
    pub fn multiplicand(&mut self, x: Symbol) -> Result<Symbol> {
        x.check_float()?;
        self.stored_as(x, if x.element == ElementType::F32 { self.precision.dtype() } else { x.element.stored() })
    }

    pub fn allows_tf32(&self) -> bool {
        self.precision == Precision::Tf32
    }
}

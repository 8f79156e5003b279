//! Turning a run of nodes into a program for the shapes that have arrived.

use std::collections::BTreeSet;
use std::sync::Arc;

use kernite::ErrorKind;
use rustc_hash::FxHashMap;

use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Graph, Model, Node, ValueId};
use crate::program::{Held, Program, Weights};
use crate::region::row_major;
use crate::runtime::Runtime;
use crate::step::{Label, Origin};
use crate::trace::{Call, IndexCheck, Symbol, Tracer};
use crate::uses::Uses;
use crate::{control, fuse, host, operators};

/// The most elements of a value that a program is specialised on.
const MAX_BAKED: usize = 16;

/// Up to here the host's loop is done before a kernel could be planned.
const MAX_HOST_ELEMENTS: usize = 4096;

/// Nodes that one program computes, for as long as their inputs pass its guards.
pub(crate) struct Segment {
    pub guards: Vec<(ValueId, Guard)>,
    /// Past its last node.
    pub end: usize,
    /// The values that the program takes, in order.
    pub inputs: Vec<ValueId>,
    pub program: Arc<Program>,
    /// What later nodes read.
    pub outputs: Vec<(ValueId, Source)>,
    pub checks: Vec<(Source, usize, Arc<Label>)>,
}

pub(crate) enum Guard {
    Shape(ElementType, Box<[usize]>),
    Values(Array),
    NoTensor,
}

pub(crate) enum Source {
    Known(Array),
    Input(usize),
    Export(usize),
}

impl Guard {
    pub fn admits(&self, held: &Held) -> bool {
        match self {
            Self::Shape(element, sizes) => held.shape() == Some((*element, sizes)),
            Self::Values(array) => held.host_array() == Some(array),
            Self::NoTensor => held.shape().is_none(),
        }
    }
}

pub(crate) fn unsupported_operators(graph: &Graph) -> BTreeSet<String> {
    let is_known =
        |name| operators::find(name).is_some() || host::find(name).is_some() || control::OPERATORS.contains(&name);
    let own = graph.nodes.iter().filter(|node| !is_known(&node.operator)).map(|node| node.operator.clone());
    own.chain(graph.nodes.iter().flat_map(Node::graphs).flat_map(unsupported_operators)).collect()
}

/// The outputs of a node with no graphs, computed now on the CPU.
pub(crate) fn evaluate(runtime: &Runtime, node: &Node, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
    let on_host = || host::find(&node.operator).map(|operator| operator(node, inputs));
    let symbols = |t: &mut Tracer<'_>| {
        let symbol = |input: &Option<Value>| input.as_ref().map(|it| t.known(it.array()?.clone())).transpose();
        inputs.iter().map(symbol).collect::<Result<Vec<_>>>()
    };
    if operators::find(&node.operator).is_none() || inputs.iter().flatten().any(|input| input.array().is_err()) {
        return match (node.operator.as_str(), inputs) {
            ("Identity", [Some(value)]) => Ok(vec![value.clone()]),
            _ => on_host().unwrap_or_else(|| Err(error!("an input is not a tensor"))),
        };
    }
    let mut tracer = Tracer::new(runtime);
    let given = symbols(&mut tracer)?;
    fold(&mut tracer, node, &given)?.into_iter().map(|output| tracer.array(output).map(Value::Array)).collect()
}

/// The outputs of a node whose inputs are all known.
pub(crate) fn fold(t: &mut Tracer<'_>, node: &Node, given: &[Option<Symbol>]) -> Result<Vec<Symbol>> {
    let on_host = |t: &mut Tracer<'_>| {
        let operator = host::find(&node.operator).ok_or_else(Error::pending)?;
        let inputs = given.iter().map(|input| input.map(|it| t.array(it).map(Value::Array)).transpose());
        let outputs = operator(node, &inputs.collect::<Result<Vec<_>>>()?)?;
        outputs.iter().map(|output| t.known(output.array().map_err(|_| Error::pending())?.clone())).collect()
    };
    let Some(operator) = operators::find(&node.operator) else { return on_host(t) };
    // The host reads only the rows that it gathers, however large their table is.
    let mut read_whole = given.iter().flatten().skip(usize::from(node.operator == "Gather"));
    let is_light = matches!(node.operator.as_str(), "Concat" | "Gather" | "Slice")
        && read_whole.all(|input| input.len() <= MAX_HOST_ELEMENTS);
    if is_light && host::find(&node.operator).is_some() {
        return on_host(t);
    }
    let (steps, checks) = (t.steps.len(), t.checks.len());
    match t.folded(|t| operator(t, &Call { node, given })) {
        Err(fault) if fault.kind() == ErrorKind::Unsupported && host::find(&node.operator).is_some() => {
            t.steps.truncate(steps);
            t.checks.truncate(checks);
            on_host(t)
        }
        outcome => outcome,
    }
}

/// The values around a segment.
pub(crate) type Lookup<'a> = dyn Fn(ValueId) -> Option<&'a Held> + 'a;

pub(crate) struct Specialiser<'a> {
    tracer: Tracer<'a>,
    model: &'a Model,
    uses: &'a Uses,
    around: &'a Lookup<'a>,
    /// A sequence or an optional has no symbol.
    symbols: FxHashMap<ValueId, Option<Symbol>>,
    guards: Vec<(ValueId, Guard)>,
    inputs: Vec<(ValueId, Symbol)>,
    exports: Vec<Symbol>,
}

impl<'a> Specialiser<'a> {
    pub fn new(runtime: &'a Runtime, model: &'a Model, uses: &'a Uses, around: &'a Lookup<'a>) -> Self {
        let (symbols, guards, inputs, exports) = Default::default();
        Self { tracer: Tracer::new(runtime), model, uses, around, symbols, guards, inputs, exports }
    }

    /// The nodes from `start` up to the first that needs values which only a run can give. There may be none.
    pub fn segment(mut self, graph: &Graph, start: usize, weights: &mut Weights) -> Result<Segment> {
        let mut end = start;
        for node in &graph.nodes[start..] {
            let (steps, checks) = (self.tracer.steps.len(), self.tracer.checks.len());
            match self.trace(node) {
                Ok(()) => end += 1,
                Err(fault) if fault.is_pending() => {
                    self.tracer.steps.truncate(steps);
                    self.tracer.checks.truncate(checks);
                    break;
                }
                Err(fault) => return Err(fault),
            }
        }
        let mut outputs = Vec::new();
        for node in &graph.nodes[start..end] {
            for &value in node.outputs.iter().flatten().filter(|&&value| self.uses.is_read_from(value, end)) {
                self.tracer.label = label(node);
                let symbol = self.symbol(value)?;
                outputs.push((value, self.export(symbol)?));
            }
        }
        let mut checks = Vec::new();
        for IndexCheck { indices, bound, label } in std::mem::take(&mut self.tracer.checks) {
            checks.push((self.export(indices)?, bound, label));
        }
        let Tracer { runtime, mut buffers, steps, .. } = self.tracer;
        let steps = fuse::fuse(&mut buffers, steps);
        let program = Arc::new(Program::new(runtime, weights, &buffers, &steps, &self.exports)?);
        let inputs = self.inputs.into_iter().map(|(value, _)| value).collect();
        Ok(Segment { guards: self.guards, end, inputs, program, outputs, checks })
    }

    fn symbol(&mut self, value: ValueId) -> Result<Symbol> {
        if let Some(symbol) = self.symbols.get(&value) {
            return symbol.ok_or_else(Error::pending);
        }
        let symbol = match self.model.constants.get(&value) {
            Some(array) => Some(self.tracer.weight(array.clone())?),
            None => self.enter(value, (self.around)(value).ok_or_else(|| error!("an input has no value"))?)?,
        };
        self.symbols.insert(value, symbol);
        symbol.ok_or_else(Error::pending)
    }

    /// The symbol of a value from outside the segment.
    fn enter(&mut self, value: ValueId, held: &Held) -> Result<Option<Symbol>> {
        let Some((element, sizes)) = held.shape() else {
            self.guards.push((value, Guard::NoTensor));
            return Ok(None);
        };
        if let Some(array) = held.host_array().filter(|array| array.len() <= MAX_BAKED && self.uses.shapes(value)) {
            // The caller's memory may change after the run.
            let array = Array::from_bytes(element, sizes, array.as_bytes().to_vec())?;
            self.guards.push((value, Guard::Values(array.clone())));
            return self.tracer.known(array).map(Some);
        }
        self.guards.push((value, Guard::Shape(element, sizes.into())));
        let symbol = self.tracer.buffer(Origin::Given(self.inputs.len()), element, row_major(element.stored(), sizes)?);
        self.inputs.push((value, symbol));
        Ok(Some(symbol))
    }

    fn trace(&mut self, node: &Node) -> Result<()> {
        let outputs = if node.operator == "If" { self.branch(node) } else { self.apply(node) };
        let outputs = outputs.map_err(|fault| fault.within(node))?;
        for (index, value) in node.outputs.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?))) {
            let symbol = outputs.get(index).ok_or_else(|| error!(Unsupported: "{node} has no output {index}"))?;
            self.symbols.insert(value, Some(*symbol));
        }
        Ok(())
    }

    fn apply(&mut self, node: &Node) -> Result<Vec<Symbol>> {
        if node.graphs().next().is_some() || host::is_random(node) {
            return Err(Error::pending());
        }
        let given = node.inputs.iter().map(|input| input.map(|value| self.symbol(value)).transpose());
        let (given, t) = (given.collect::<Result<Vec<_>>>()?, &mut self.tracer);
        if given.iter().flatten().all(|input| t.is_known(input)) {
            return fold(t, node, &given);
        }
        let operator = operators::find(&node.operator).ok_or_else(Error::pending)?;
        t.label = label(node);
        operator(t, &Call { node, given: &given }).map_err(|fault| {
            let has_fallback = fault.kind() == ErrorKind::Unsupported && host::find(&node.operator).is_some();
            if has_fallback { Error::pending() } else { fault }
        })
    }

    /// The outputs of an `If` whose condition is known.
    fn branch(&mut self, node: &Node) -> Result<Vec<Symbol>> {
        let condition = self.symbol(node.input(0).ok_or_else(|| error!("the condition is missing"))?)?;
        let condition = self.tracer.ints(condition)?;
        ensure!(condition.len() == 1, "the condition has {} elements; expected 1", condition.len());
        let graph = node.required(if condition[0] != 0 { "then_branch" } else { "else_branch" }, Node::graph)?;
        graph.nodes.iter().try_for_each(|inner| self.trace(inner))?;
        graph.outputs.iter().map(|&value| self.symbol(value)).collect()
    }

    /// Has a run give the values of `symbol`, row-major and in their own type.
    fn export(&mut self, symbol: Symbol) -> Result<Source> {
        let (t, desc) = (&mut self.tracer, row_major(symbol.element.stored(), symbol.sizes())?);
        if t.is_known(&symbol) {
            // A weight may lie in the model's file, which a run does not touch.
            let array = t.array(symbol)?;
            return Ok(Source::Known(Array::from_bytes(symbol.element, symbol.sizes(), array.as_bytes().to_vec())?));
        }
        let buffer = &t.buffers[symbol.region.buffer];
        let whole = match buffer.origin {
            Origin::Given(number) if self.inputs[number].1 == symbol => return Ok(Source::Input(number)),
            Origin::Computed if *symbol.desc() == desc && buffer.len == desc.len() => symbol,
            _ => {
                let copy = t.fresh(symbol.element, desc);
                t.copy(symbol, copy);
                copy
            }
        };
        t.buffers[whole.region.buffer].origin = Origin::Exported;
        self.exports.push(whole);
        Ok(Source::Export(self.exports.len() - 1))
    }
}

pub(crate) fn label(node: &Node) -> Arc<Label> {
    Arc::new(Label { operator: node.operator.clone(), name: node.name.clone() })
}

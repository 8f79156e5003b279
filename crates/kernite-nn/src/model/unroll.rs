//! Unrolling layers, with their branches, into a graph.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use super::fit::check_shape;
use super::graph::{Graph, Node};
use crate::Shape;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::layer::{Kind, Layer, Linear, Parameter, Role, Tuning};

const MAX_LAYERS: usize = 4096;
const MAX_PARAMETERS: usize = 1 << 30;
/// What `output-of` calls the model's input, unless a layer has that name.
const INPUT: &str = "input";

/// A numbered value, and its shape.
type Value = (usize, Shape);

/// What the names in a list of layers start with.
#[derive(Clone, Default)]
pub(super) struct Scope {
    named: String,
    unnamed: String,
}

impl Scope {
    /// The full name of the layer at `position`.
    pub fn name(&self, own: Option<&str>, position: usize) -> String {
        own.map_or_else(|| format!("{}{position}", self.unnamed), |own| format!("{}{own}", self.named))
    }

    /// That of a branch of the block with this full name. A join with no name leaves the names in it as they are.
    pub fn branch(&self, block: &str, is_prefix: bool, label: impl std::fmt::Display) -> Self {
        let named = if is_prefix { format!("{block}.") } else { self.named.clone() };
        Self { named, unnamed: format!("{block}.{label}.") }
    }
}

struct Unroller {
    graph: Graph,
    /// What each layer so far gives, by its full name.
    outputs: HashMap<String, Value>,
}

impl Graph {
    pub fn new(input: Shape, layers: &[Layer]) -> Result<Self> {
        check_shape("the input", input)?;
        let mut unroller = Unroller { graph: Self { nodes: Vec::new() }, outputs: [(INPUT.into(), (0, input))].into() };
        let (output, _) = unroller.add_all(layers, &Scope::default(), Tuning::default(), (0, input))?;
        let mut graph = unroller.graph;
        ensure!(Model: !graph.nodes.is_empty(), "the model has no layers");
        for index in 0..graph.nodes.len() {
            if graph.is_flatten_for_linear(index) {
                let [channels, height, width] = graph.nodes[index].from;
                graph.nodes[index + 1].parameters[0].role = Role::Operand { channels, pixels: height * width };
            }
        }
        let read: HashSet<_> = graph.nodes.iter().flat_map(Node::reads).chain([output]).collect();
        let (mut names, mut arrays, mut total) = (HashSet::new(), HashSet::new(), 0usize);
        for node in &graph.nodes {
            ensure!(Model: names.insert(&node.name), "two layers are named {}", node.name);
            ensure!(Model: read.contains(&node.output), "nothing reads the output of {node}");
            for Parameter { name, .. } in &node.parameters {
                ensure!(Model: arrays.insert(name), "two arrays are named {name}");
            }
            total = node.parameters.iter().map(Parameter::len).fold(total, usize::saturating_add);
            ensure!(Model: total <= MAX_PARAMETERS, "{node} takes the model past the limit of {MAX_PARAMETERS} parameters");
        }
        Ok(graph)
    }
}

impl Unroller {
    fn add_all(&mut self, layers: &[Layer], scope: &Scope, outer: Tuning, mut value: Value) -> Result<Value> {
        for (position, layer) in layers.iter().enumerate() {
            let name = scope.name(layer.name.as_deref(), position);
            value = self.add(layer, &name, scope, layer.tuning.within(outer), value)?;
            let is_first = self.outputs.insert(name.clone(), value).is_none();
            ensure!(Model: is_first || name == INPUT, "two layers are named {name}");
        }
        Ok(value)
    }

    fn add(&mut self, layer: &Layer, name: &str, scope: &Scope, tuning: Tuning, x: Value) -> Result<Value> {
        let mut kind = layer.kind.clone();
        if let Some(branches) = kind.branches().map(take) {
            let count = branches.len();
            ensure!(Model: count > 1, "layer {name} ({}) needs at least 2 branches, but has {count}", kind.type_name());
            let ends = branches.iter().enumerate().map(|(index, branch)| {
                self.add_all(branch, &scope.branch(name, layer.name.is_some(), index), tuning, x)
            });
            let ends = ends.collect::<Result<Vec<_>>>()?;
            return self.join(name, kind, tuning, &ends);
        }
        match &mut kind {
            Kind::OutputOf { layer } => self.output_of(layer, name),
            Kind::Resize { like } => {
                let like = self.output_of(like, name)?;
                self.push(name.into(), kind, tuning, x, &[like])
            }
            Kind::Residual { body, shortcut } => {
                // The shortcut runs first, so that the sum can be fused into the body's last layer.
                let addend = self.add_all(&take(shortcut), &scope.branch(name, true, "shortcut"), tuning, x)?;
                let x = self.add_all(&take(body), &scope.branch(name, true, "body"), tuning, x)?;
                self.push(name.into(), kind, tuning, x, &[addend])
            }
            Kind::Attention { qkv_bias, .. } => {
                let channels = x.1[0];
                let linear = |features, bias| Kind::Linear(Linear::new(features).bias(bias).per_position());
                let qkv = linear(3 * channels, *qkv_bias != Some(false));
                let x = self.push(format!("{name}.qkv"), qkv, tuning, x, &[])?;
                let x = self.push(name.into(), kind, tuning, x, &[])?;
                self.push(format!("{name}.proj"), linear(channels, true), tuning, x, &[])
            }
            _ => self.push(name.into(), kind, tuning, x, &[]),
        }
    }

    fn join(&mut self, name: &str, kind: Kind, tuning: Tuning, ends: &[Value]) -> Result<Value> {
        if let Kind::Concat { .. } = kind {
            return self.push(name.into(), kind, tuning, ends[0], &ends[1..]);
        }
        let mut total = ends[0];
        for (index, &end) in ends.iter().enumerate().skip(1) {
            let (name, kind) = match &kind {
                _ if index + 1 == ends.len() => (name.into(), kind.clone()),
                Kind::Sum { .. } => (format!("{name}.to{index}"), Kind::Sum { branches: Vec::new(), factor: None }),
                _ => (format!("{name}.to{index}"), kind.clone()),
            };
            // The later value is the input, so that a sum can be fused into the layer that makes it.
            total = self.push(name, kind, tuning, total.max(end), &[total.min(end)])?;
        }
        Ok(total)
    }

    fn output_of(&self, layer: &str, reader: &str) -> Result<Value> {
        let found = self.outputs.get(layer).copied();
        found.ok_or_else(|| error!(Model, "layer {reader}: no earlier layer has the full name {layer:?}"))
    }

    fn push(&mut self, name: String, kind: Kind, tuning: Tuning, x: Value, others: &[Value]) -> Result<Value> {
        let ((input, from), output) = (x, self.graph.nodes.len() + 1);
        ensure!(Model: output <= MAX_LAYERS, "the model has more than the limit of {MAX_LAYERS} layers");
        let (mut others, shapes): (Vec<_>, Vec<_>) = others.iter().copied().unzip();
        if let Kind::Resize { .. } = kind {
            others.clear();
        }
        let mut node =
            Node { name, kind, tuning, input, others, undoes: None, output, from, to: from, parameters: Vec::new() };
        let fitted = self.graph.fit(&mut node, &shapes);
        fitted
            .map_err(|cause| Error::new(ErrorKind::Model, format_args!("{node}, on an input of {from:?}: {cause}")))?;
        self.graph.nodes.push(node);
        Ok((output, self.graph.last().to))
    }
}

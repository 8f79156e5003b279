//! Turns decoded messages into a [`Model`]: numbers the values, gathers the constants and expands the functions.

use prost::Message;
use rustc_hash::FxHashMap;

use super::contrib::spell_out;
use super::functions::Functions;
use super::sort::sorted;
use super::survey::MAX_NESTING;
use super::tensor::Tensors;
use super::upgrade::{OPSETS, upgrade};
use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::{Attribute, Graph, Model, Node, ValueId, empty_output_name};
use crate::info::{Dimension, Metadata, ValueInfo};
use crate::proto::{
    AttributeProto, DimensionProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto,
    ValueInfoProto, attribute_type,
};

/// The most attributes of one node, and the most domains of one model.
const MAX_ENTRIES: usize = 256;

pub(super) fn model(proto: &ModelProto, tensors: Tensors) -> Result<Model> {
    let main = proto.graph.as_ref().ok_or_else(|| error!("this is not a whole ONNX model: it has no graph"))?;
    ensure!(!proto.opset_import.is_empty(), "the model names no opset; it may be truncated");
    let mut functions = Functions::new(&proto.functions);
    functions.count(&main.node, 0)?;
    let mut builder = Builder { model: Model::default(), tensors, functions, opsets: &proto.opset_import };
    let top = Scope { opsets: &proto.opset_import, ..Scope::default() };
    let (graph, inputs) = builder.graph(main, &top)?;
    let described = |role: &str, value: &ValueInfoProto| {
        value_info(value).map_err(|error| error.within(format_args!("the {role} {:?}", value.name)))
    };
    let inputs: Vec<_> = inputs.into_iter().map(|input| described("input", input)).collect::<Result<_>>()?;
    if let Some(untyped) = inputs.iter().find(|input| input.element_type.is_none()) {
        return Err(error!("the input {:?} has no element type", untyped.name));
    }
    let outputs = main.output.iter().map(|output| described("output", output)).collect::<Result<_>>()?;
    let metadata = Metadata {
        producer: proto.producer_name.clone(),
        graph_name: main.name.clone(),
        description: String::from_utf8_lossy(&proto.doc_string).into(),
        version: proto.model_version,
        opset: version_of("", &proto.opset_import).unwrap_or(0),
        properties: proto.metadata_props.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect(),
    };
    Ok(Model { graph, inputs, outputs, metadata, ..builder.model })
}

fn value_info(value: &ValueInfoProto) -> Result<ValueInfo> {
    // An optional that has a value is that value.
    let declared = value.r#type.as_ref();
    let declared = declared.and_then(|outer| outer.optional_type.as_ref()?.elem_type.as_deref()).or(declared);
    let is_other = declared.is_some_and(|it| it.sequence_type.or(it.map_type).or(it.sparse_tensor_type).is_some());
    ensure!(Unsupported: !is_other, "it is a sequence, a map or sparse; only dense tensors are supported");
    let tensor = declared.and_then(|declared| declared.tensor_type.as_ref());
    let code = tensor.map(|tensor| i64::from(tensor.elem_type)).filter(|&code| code != 0);
    // Paddle writes -1 for a free axis.
    let dimension = |axis: &DimensionProto| match axis.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Dimension::Fixed(size),
        _ => Dimension::Free(axis.dim_param.clone().unwrap_or_default()),
    };
    Ok(ValueInfo {
        name: value.name.clone(),
        element_type: code.map(ElementType::from_code).transpose()?,
        shape: tensor.and_then(|tensor| tensor.shape.as_ref()).map(|shape| shape.dim.iter().map(dimension).collect()),
    })
}

/// The default domain has two names.
fn domain_name(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

fn version_of(domain: &str, opsets: &[OperatorSetIdProto]) -> Option<i64> {
    let named = opsets.iter().take(MAX_ENTRIES).filter(|opset| domain_name(&opset.domain) == domain);
    named.map(|opset| opset.version).max()
}

/// The names that a graph or a function's body sees.
#[derive(Default)]
struct Scope<'a> {
    /// A function's input that its caller leaves out is `None`.
    values: FxHashMap<&'a str, Option<ValueId>>,
    outer: Option<&'a Scope<'a>>,
    opsets: &'a [OperatorSetIdProto],
    /// The attributes of the call, within a function.
    arguments: Option<&'a Node>,
    depth: usize,
}

impl<'a> Scope<'a> {
    fn define(&mut self, name: &'a str, value: ValueId) -> Result<ValueId> {
        ensure!(self.values.insert(name, Some(value)).is_none(), "the value {name:?} is defined twice");
        Ok(value)
    }

    fn find(&self, name: &str) -> Result<Option<ValueId>> {
        let found = std::iter::successors(Some(self), |scope| scope.outer).find_map(|scope| scope.values.get(name));
        ensure!(found.is_some() || name.is_empty(), "nothing defines the value {name:?}");
        Ok(found.copied().flatten())
    }

    fn output(&self, name: &str) -> Result<ValueId> {
        self.find(name)?.ok_or_else(|| error!("the output {name:?} has no value"))
    }

    fn deeper(&self) -> Result<usize> {
        ensure!(self.depth <= MAX_NESTING, "graphs and functions are nested past the limit of {MAX_NESTING} deep");
        Ok(self.depth + 1)
    }
}

struct Builder<'a, 'files> {
    model: Model,
    tensors: Tensors<'files>,
    functions: Functions<'a>,
    /// The model's own, for a function that does not name a domain.
    opsets: &'a [OperatorSetIdProto],
}

impl<'a> Builder<'a, '_> {
    /// The graph, and those of its declared inputs that are not initialisers.
    fn graph(&mut self, proto: &'a GraphProto, outer: &Scope) -> Result<(Graph, Vec<&'a ValueInfoProto>)> {
        let mut scope = Scope { values: FxHashMap::default(), outer: Some(outer), depth: outer.deeper()?, ..*outer };
        // As in other runtimes, the last initialiser of a name counts.
        for tensor in &proto.initializer {
            scope.values.insert(&tensor.name, Some(self.model.new_constant(self.tensors.dense(tensor)?)));
        }
        for tensor in &proto.sparse_initializer {
            let name = tensor.values.as_ref().map_or("", |values| &values.name);
            scope.define(name, self.model.new_constant(self.tensors.sparse(tensor)?))?;
        }
        scope.values.remove("");
        let declared = Vec::from_iter(proto.input.iter().filter(|input| !scope.values.contains_key(&*input.name)));
        let mut graph = Graph::default();
        for input in &declared {
            ensure!(!input.name.is_empty(), "an input of the graph has no name");
            graph.inputs.push(scope.define(&input.name, self.model.new_value())?);
        }
        self.nodes(&proto.node, &mut scope, &mut graph.nodes)?;
        graph.outputs = proto.output.iter().map(|output| scope.output(&output.name)).collect::<Result<_>>()?;
        Ok((Graph { nodes: sorted(graph.nodes)?, ..graph }, declared))
    }

    fn nodes<'s>(&mut self, protos: &'a [NodeProto], scope: &mut Scope<'s>, nodes: &mut Vec<Node>) -> Result<()>
    where
        'a: 's,
    {
        for name in protos.iter().flat_map(|proto| &proto.output).filter(|name| !name.is_empty()) {
            scope.define(name, self.model.new_value())?;
        }
        for proto in protos {
            let name = if proto.name.is_empty() { proto.output.first().unwrap_or(&proto.name) } else { &proto.name };
            let place = format_args!("{} {name:?}", proto.op_type);
            self.node(proto, name, scope, nodes).map_err(|error| error.within(place))?;
        }
        Ok(())
    }

    fn node(&mut self, proto: &'a NodeProto, name: &str, scope: &Scope, nodes: &mut Vec<Node>) -> Result<()> {
        ensure!(proto.attribute.len() <= MAX_ENTRIES, "it is past the limit of {MAX_ENTRIES} attributes");
        let domain = domain_name(&proto.domain);
        let find_all = |names: &[String]| names.iter().map(|name| scope.find(name)).collect::<Result<Vec<_>>>();
        let mut node = Node {
            name: name.into(),
            operator: if domain.is_empty() { proto.op_type.clone() } else { format!("{domain}.{}", proto.op_type) },
            opset: version_of(domain, scope.opsets).or_else(|| version_of(domain, self.opsets)).unwrap_or(0),
            inputs: find_all(&proto.input)?,
            outputs: find_all(&proto.output)?,
            attributes: Vec::new(),
        };
        for attribute in &proto.attribute {
            node.attributes.extend(self.attribute(attribute, scope)?.map(|value| (attribute.name.clone(), value)));
        }
        if let Some(function) = self.functions.called_by(proto) {
            return self.expand(function, node, scope, nodes);
        }
        ensure!(
            Unsupported: !domain.is_empty() || OPSETS.contains(&node.opset),
            "its opset is {}; {} to {} are supported", node.opset, OPSETS.start(), OPSETS.end()
        );
        match &*node.operator {
            "Constant" => {
                let array = constant(&node)?;
                self.model.constants.extend(node.outputs.iter().flatten().map(|&value| (value, array.clone())));
                return Ok(());
            }
            "Loop" | "Scan" => node.attributes.extend(empty_outputs(proto)),
            _ => upgrade(&mut node, &mut self.model)?,
        }
        spell_out(node, &mut self.model, nodes)
    }

    fn expand(
        &mut self,
        function: &'a FunctionProto,
        mut call: Node,
        outer: &Scope,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let fits = call.inputs.len() <= function.input.len() && call.outputs.len() <= function.output.len();
        ensure!(fits, "it has more inputs or outputs than its function");
        ensure!(function.attribute_proto.len() <= MAX_ENTRIES, "it is past the limit of {MAX_ENTRIES} attributes");
        self.tensors.spend(function.encoded_len().saturating_mul(8))?;
        for default in &function.attribute_proto {
            if call.attribute(&default.name).is_none() && default.g.is_none() {
                call.attributes.extend(self.attribute(default, outer)?.map(|value| (default.name.clone(), value)));
            }
        }
        ensure!(Unsupported: call.graphs().next().is_none(), "a graph cannot be passed to a function");
        let mut scope = Scope {
            values: function.input.iter().enumerate().map(|(index, name)| (&**name, call.input(index))).collect(),
            outer: None,
            opsets: &function.opset_import,
            arguments: Some(&call),
            depth: outer.deeper()?,
        };
        scope.values.remove("");
        self.nodes(&function.node, &mut scope, nodes)?;
        for (name, &output) in function.output.iter().zip(&call.outputs).filter(|(_, output)| output.is_some()) {
            nodes.push(Node {
                name: name.clone(),
                operator: "Identity".into(),
                opset: *OPSETS.end(),
                inputs: vec![Some(scope.output(name)?)],
                outputs: vec![output],
                attributes: Vec::new(),
            });
        }
        Ok(())
    }

    /// `None` for a kind that no operator reads, and for a function's attribute that its caller leaves out.
    fn attribute(&mut self, proto: &'a AttributeProto, scope: &Scope) -> Result<Option<Attribute>> {
        if !proto.ref_attr_name.is_empty() {
            let passed = scope.arguments.and_then(|call| call.attribute(&proto.ref_attr_name));
            self.tensors.spend(passed.map_or(0, copied_bytes))?;
            return Ok(passed.cloned());
        }
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let missing = || error!("the attribute {} has no value", proto.name);
        Ok(Some(match proto.r#type {
            attribute_type::FLOAT => Attribute::Float(proto.f.unwrap_or(0.0).into()),
            attribute_type::INT => Attribute::Int(proto.i.unwrap_or(0)),
            attribute_type::STRING => Attribute::Text(text(proto.s.as_deref().unwrap_or_default())),
            attribute_type::FLOATS => Attribute::Floats(proto.floats.iter().map(|&value| value.into()).collect()),
            attribute_type::INTS => Attribute::Ints(proto.ints.clone()),
            attribute_type::STRINGS => Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect()),
            attribute_type::TENSOR => Attribute::Array(self.tensors.dense(proto.t.as_ref().ok_or_else(missing)?)?),
            attribute_type::SPARSE_TENSOR => {
                Attribute::Array(self.tensors.sparse(proto.sparse_tensor.as_ref().ok_or_else(missing)?)?)
            }
            attribute_type::GRAPH => Attribute::Graph(self.graph(proto.g.as_ref().ok_or_else(missing)?, scope)?.0),
            0 => return Err(error!("the attribute {} has no type", proto.name)),
            _ => return Ok(None),
        }))
    }
}

fn copied_bytes(attribute: &Attribute) -> usize {
    match attribute {
        Attribute::Ints(values) => size_of_val(&**values),
        Attribute::Floats(values) => size_of_val(&**values),
        Attribute::Text(text) => text.len(),
        Attribute::Texts(texts) => texts.iter().map(|text| size_of::<String>() + text.len()).sum(),
        Attribute::Int(_) | Attribute::Float(_) | Attribute::Array(_) | Attribute::Graph(_) => 0,
    }
}

fn constant(node: &Node) -> Result<Array> {
    match &*node.attributes {
        [(_, Attribute::Array(array))] => Ok(array.clone()),
        [(_, Attribute::Int(value))] => Ok(Array::scalar(*value)),
        [(_, Attribute::Ints(values))] => Ok(Array::list(values.iter().copied())),
        [(_, Attribute::Float(value))] => Ok(Array::scalar(*value as f32)),
        [(_, Attribute::Floats(values))] => {
            Array::from_reals(ElementType::F32, &[values.len()], values.iter().copied())
        }
        [(_, Attribute::Text(_) | Attribute::Texts(_))] => Err(error!(Unsupported: "strings are not supported")),
        _ => Err(error!("it must have exactly one value")),
    }
}

/// What a loop that never runs gives for each output of its body, by the declared type. Free axes have no elements.
fn empty_outputs(proto: &NodeProto) -> impl Iterator<Item = (String, Attribute)> {
    let body = proto.attribute.iter().find_map(|attribute| attribute.g.as_ref());
    body.into_iter().flat_map(|body| body.output.iter().take(MAX_ENTRIES).enumerate()).filter_map(|(index, output)| {
        let declared = value_info(output).ok()?;
        let size = |axis: &Dimension| if let Dimension::Fixed(size) = axis { *size } else { 0 };
        let sizes = Vec::from_iter([0].into_iter().chain(declared.shape.iter().flatten().map(size)));
        let empty = Array::new(declared.element_type?, &sizes, Default::default()).ok()?;
        Some((empty_output_name(index), Attribute::Array(empty)))
    })
}

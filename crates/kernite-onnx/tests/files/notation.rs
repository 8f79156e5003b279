//! A short notation for tensors, nodes and models.
//!
//! A tensor is a type, its sizes, and perhaps its values: `f[2,2]=1,2,3,4`. `i=1,2` is a list, `i[]=3` is a scalar,
//! and `-` is an input that is left out. An attribute is `axis:1`, `pads:[0,1]`, `alpha:0.5` or `mode:edge`.

use kernite::f16;
use kernite_onnx::proto::*;
use kernite_onnx::{Array, Device, ElementType, ModelFile, Result, Session};

pub const NEWEST: i64 = 29;

fn numbers<T: std::str::FromStr>(text: &str) -> Option<Vec<T>> {
    text.split(',').filter(|part| !part.is_empty()).map(|part| part.parse().ok()).collect()
}

/// With no values given, it has small ones with no pattern to speak of.
pub fn array(text: &str) -> Array {
    let (head, values) = text.split_once('=').map_or((text, None), |(head, values)| (head, numbers::<f64>(values)));
    let (letter, sizes) = head.split_once('[').map_or((head, None), |(letter, rest)| (letter, rest.strip_suffix(']')));
    let sizes = sizes.map_or_else(|| vec![values.as_ref().unwrap().len()], |sizes| numbers(sizes).unwrap());
    let made_up =
        |at: usize| if "fdh".contains(letter) { (at * 37 % 23) as f64 / 8.0 - 1.25 } else { (at * 7 % 5 % 2) as f64 };
    from_values(letter, &sizes, &values.unwrap_or_else(|| (0..sizes.iter().product()).map(made_up).collect()))
}

pub fn from_values(letter: &str, sizes: &[usize], values: &[f64]) -> Array {
    macro_rules! converted {
        ($convert:expr) => {
            Array::from_vec(sizes, values.iter().copied().map($convert).collect())
        };
    }
    let array = match letter {
        "f" => converted!(|value| value as f32),
        "d" => converted!(|value| value),
        "h" => converted!(f16::from_f64),
        "i" => converted!(|value| value as i64),
        "j" => converted!(|value| value as i32),
        "u" => converted!(|value| value as u8),
        "s" => converted!(|value| value as i8),
        "b" => {
            Array::from_bytes(ElementType::Bool, sizes, Vec::from_iter(values.iter().map(|&it| u8::from(it != 0.0))))
        }
        _ => panic!("{letter} is no type"),
    };
    array.unwrap()
}

pub fn values(array: &Array) -> Vec<f64> {
    macro_rules! converted {
        ($($type:ty: $convert:expr),*) => {
            None$(.or_else(|| Some(array.elements::<$type>().ok()?.iter().copied().map($convert).collect())))*
        };
    }
    let found = converted!(f32: f64::from, f64: f64::from, f16: f64::from, i64: |it| it as f64, i32: f64::from, u8: f64::from, i8: f64::from);
    found.unwrap()
}

fn attribute(name: &str, value: &str) -> AttributeProto {
    let (list, is_list) = (value.trim_matches(['[', ']']), value.starts_with('['));
    match (numbers::<i64>(list), numbers::<f32>(list), is_list) {
        (Some(values), _, true) => AttributeProto::from_ints(name, &values),
        (Some(values), _, false) => AttributeProto::from_int(name, values[0]),
        (_, Some(values), true) => AttributeProto::from_floats(name, &values),
        (_, Some(values), false) => AttributeProto::from_float(name, values[0]),
        (.., true) => AttributeProto::from_texts(name, &Vec::from_iter(list.split(','))),
        (.., false) => AttributeProto::from_text(name, value),
    }
}

/// `y z = Operator a b axis:1`. The operator's domain may come before it, with a dot.
pub fn node(text: &str) -> NodeProto {
    let (outputs, rest) = text.split_once(" = ").unwrap();
    let mut words = rest.split_whitespace();
    let operator = words.next().unwrap();
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    let (attributes, inputs): (Vec<_>, Vec<_>) = words.partition(|word| word.contains(':'));
    let attributes =
        attributes.iter().filter_map(|word| word.split_once(':')).map(|(name, value)| attribute(name, value));
    let inputs = Vec::from_iter(inputs.into_iter().map(|name| name.trim_start_matches('-')));
    let node = NodeProto::new(operator, &inputs, &Vec::from_iter(outputs.split(' ')), attributes.collect());
    NodeProto { domain: domain.into(), ..node }
}

pub fn with_graphs(text: &str, graphs: Vec<(&str, GraphProto)>) -> NodeProto {
    let mut node = node(text);
    node.attribute.extend(graphs.into_iter().map(|(name, graph)| AttributeProto::from_graph(name, graph)));
    node
}

/// Its inputs and outputs have no types.
pub fn graph(inputs: &str, nodes: &[&str], outputs: &str) -> GraphProto {
    let untyped =
        |names: &str| names.split_whitespace().map(|name| ValueInfoProto { name: name.into(), r#type: None }).collect();
    let node = nodes.iter().map(|text| node(text)).collect();
    GraphProto { node, input: untyped(inputs), output: untyped(outputs), ..GraphProto::default() }
}

pub fn opsets(version: i64) -> Vec<OperatorSetIdProto> {
    vec![OperatorSetIdProto { domain: String::new(), version }]
}

/// The inputs of `graph` are f32 of any shape.
pub fn model(opset: i64, mut graph: GraphProto) -> ModelProto {
    graph.input.iter_mut().for_each(|input| *input = ValueInfoProto::tensor(&input.name, ElementType::F32, None));
    ModelProto { ir_version: 10, opset_import: opsets(opset), graph: Some(graph), ..ModelProto::default() }
}

/// Runs `model` with these inputs, whose types it is made to declare.
pub fn run_on(device: &Device, model: &ModelProto, inputs: &[Array]) -> Result<Vec<Array>> {
    let mut model = model.clone();
    let declared = &mut model.graph.as_mut().unwrap().input;
    let names = Vec::from_iter(declared.iter().map(|input| input.name.clone()));
    for (input, array) in declared.iter_mut().zip(inputs) {
        *input = ValueInfoProto::tensor(&input.name, array.element_type(), None);
    }
    Session::from_bytes(device, model.encode_to_vec())?.run(names.iter().zip(inputs))
}

pub fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

pub fn run(model: &ModelProto, inputs: &str) -> Result<Vec<Array>> {
    run_on(&cpu(), model, &arrays(inputs))
}

pub fn arrays(text: &str) -> Vec<Array> {
    text.split_whitespace().map(array).collect()
}

/// One node with its inputs' values in place of their names: `Operator f[2,3] i=1 axis:1`, or `Operator@11 ..`.
#[derive(Clone, Debug)]
pub struct Single {
    pub opset: i64,
    pub node: NodeProto,
    pub inputs: Vec<Option<Array>>,
}

impl Single {
    pub fn new(text: &str, outputs: usize) -> Self {
        let outputs = Vec::from_iter((0..outputs).map(|index| format!("y{index}"))).join(" ");
        let mut node = node(&format!("{outputs} = {text}"));
        let written = node.op_type.clone();
        let (operator, opset) =
            written.split_once('@').map_or((&*written, NEWEST), |(name, at)| (name, at.parse().unwrap()));
        node.op_type = operator.into();
        let inputs = node.input.drain(..).map(|word| (!word.is_empty()).then(|| array(&word))).collect();
        Self { opset, node, inputs }
    }

    /// The inputs from `constants_from` on are initialisers.
    pub fn run(&self, device: &Device, constants_from: usize) -> Result<Vec<Array>> {
        let (mut graph, mut node, mut fed) =
            (graph("", &[], &self.node.output.join(" ")), self.node.clone(), Vec::new());
        for (index, input) in self.inputs.iter().enumerate() {
            let name = input.as_ref().map_or(String::new(), |_| format!("x{index}"));
            match input {
                Some(array) if index >= constants_from => graph.initializer.push(TensorProto::from_array(&name, array)),
                Some(array) => {
                    graph.input.push(ValueInfoProto { name: name.clone(), r#type: None });
                    fed.push(array.clone());
                }
                None => {}
            }
            node.input.push(name);
        }
        graph.node.push(node);
        run_on(device, &model(self.opset, graph), &fed)
    }
}

#[track_caller]
pub fn assert_close(found: &[Array], expected: &[Array], context: &str) {
    assert_eq!(format!("{found:?}"), format!("{expected:?}"), "{context}");
    for (found, expected) in found.iter().zip(expected) {
        let tolerance = if expected.element_type().name().contains("float") { 2e-5 } else { 0.0 };
        let (found, expected) = (values(found), values(expected));
        let agree = |(a, b): (&f64, &f64)| {
            a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= tolerance * b.abs().clamp(1.0, 1e30)
        };
        assert!(found.iter().zip(&expected).all(agree), "{context}: {found:?}, not {expected:?}");
    }
}

#[track_caller]
pub fn assert_gives(model: &ModelProto, inputs: &str, outputs: &str) {
    assert_close(&run(model, inputs).unwrap(), &arrays(outputs), inputs);
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, cause: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

pub fn read(model: &ModelProto) -> Result<ModelFile> {
    ModelFile::from_bytes(model.encode_to_vec())
}

/// A model that adds the tensor `w` to its input.
pub fn adding(weights: TensorProto) -> ModelProto {
    let initializer = vec![TensorProto { name: "w".into(), ..weights }];
    model(NEWEST, GraphProto { initializer, ..graph("x", &["y = Add x w"], "y") })
}

/// `count` f32 in another file.
pub fn external(count: i64, entries: &[(&str, &str)]) -> TensorProto {
    let entry = |&(key, value): &(&str, &str)| StringStringEntryProto { key: key.into(), value: value.into() };
    let external_data = entries.iter().map(entry).collect();
    TensorProto { dims: vec![count], data_type: 1, data_location: 1, external_data, ..TensorProto::default() }
}

/// A function of the domain `own`.
pub fn function(name: &str, body: GraphProto) -> FunctionProto {
    let names = |values: &[ValueInfoProto]| values.iter().map(|value| value.name.clone()).collect();
    let (input, output, opset_import) = (names(&body.input), names(&body.output), opsets(NEWEST));
    let (name, domain) = (name.into(), "own".into());
    FunctionProto { name, domain, input, output, opset_import, node: body.node, ..FunctionProto::default() }
}

/// A loop that doubles `x` while its least element is under `limit`, at most `most` times, and lists each stage.
pub fn doubling() -> ModelProto {
    let nodes =
        ["next = Add v v", "least = ReduceMin next keepdims:0", "again = Less least limit", "stage = Identity next"];
    let mut body = graph("step going v", &nodes, "again next stage");
    body.output[2] = ValueInfoProto::tensor("stage", ElementType::F32, Some(&[kernite_onnx::Dimension::Fixed(2)]));
    let node = vec![with_graphs("y stages = Loop most - x", vec![("body", body)])];
    model(NEWEST, GraphProto { node, ..graph("x most limit", &[], "y stages") })
}

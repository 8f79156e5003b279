//! A model as the reader leaves it: sorted nodes over numbered values.

use std::fmt;

use rustc_hash::FxHashMap;

use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::info::{Metadata, ValueInfo};

/// Names a value in the whole model, nested graphs included. One node, input or constant defines each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ValueId(pub usize);

#[derive(Default)]
pub(crate) struct Model {
    pub graph: Graph,
    /// Initialisers and `Constant` nodes, of every graph.
    pub constants: FxHashMap<ValueId, Array>,
    /// Every [`ValueId`] is below this.
    pub value_count: usize,
    /// One for each input of `graph`. An initialiser that is listed as an input is not among them.
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    pub metadata: Metadata,
}

impl Model {
    pub fn new_value(&mut self) -> ValueId {
        self.value_count += 1;
        ValueId(self.value_count - 1)
    }

    pub fn new_constant(&mut self, array: Array) -> ValueId {
        let value = self.new_value();
        self.constants.insert(value, array);
        value
    }
}

/// Each node comes after those that it reads from. A nested graph may read the values around it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

/// An operator with the inputs and attributes of the newest opset, whatever the file's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    /// Its own name, or else that of its first output.
    pub name: String,
    /// One outside the default domain has its domain in front: `com.microsoft.Attention`.
    pub operator: String,
    /// The file's version of the domain, for the few meanings that no rewriting can carry.
    pub opset: i64,
    /// An optional one that is left out is `None`.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: Vec<(String, Attribute)>,
}

#[derive(Clone, Debug)]
pub(crate) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f64),
    Floats(Vec<f64>),
    Text(String),
    Texts(Vec<String>),
    Array(Array),
    Graph(Graph),
}

macro_rules! getters {
    ($($method:ident -> $type:ty, $expected:literal, $pattern:pat => $value:expr;)*) => {$(
        pub fn $method(&self, name: &str) -> Result<Option<$type>> {
            match self.attribute(name) {
                None => Ok(None),
                Some($pattern) => Ok(Some($value)),
                Some(_) => Err(error!("the attribute {name} is not {}", $expected)),
            }
        }
    )*};
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, attribute)| attribute)
    }

    getters! {
        int -> i64, "an integer", Attribute::Int(value) => *value;
        ints -> &[i64], "a list of integers", Attribute::Ints(values) => values;
        float -> f64, "a number", Attribute::Float(value) => *value;
        floats -> &[f64], "a list of numbers", Attribute::Floats(values) => values;
        text -> &str, "a string", Attribute::Text(text) => text;
        texts -> &[String], "a list of strings", Attribute::Texts(texts) => texts;
        array -> &Array, "a tensor", Attribute::Array(array) => array;
        graph -> &Graph, "a graph", Attribute::Graph(graph) => graph;
    }

    /// An integer attribute that means yes or no.
    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    /// What a getter gives, which must be there: `node.required("to", Node::int)`.
    pub fn required<'a, T>(&'a self, name: &str, get: fn(&'a Self, &str) -> Result<Option<T>>) -> Result<T> {
        get(self, name)?.ok_or_else(|| error!("the attribute {name} is missing"))
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        *self.inputs.get(index)?
    }

    pub fn has_output(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(Option::is_some)
    }

    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    pub fn graphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        })
    }

    /// Visits each value that it reads, or that anything in its graphs does.
    pub fn for_each_read(&self, visit: &mut dyn FnMut(ValueId)) {
        self.inputs.iter().flatten().for_each(|&value| visit(value));
        for graph in self.graphs() {
            graph.nodes.iter().for_each(|node| node.for_each_read(visit));
            graph.outputs.iter().for_each(|&value| visit(value));
        }
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.operator, self.name)
    }
}

/// The axis that `axis` names among `rank`, counting from the end if it is negative.
pub(crate) fn axis_among(axis: i64, rank: usize) -> Result<usize> {
    let counted = if axis < 0 { axis + rank as i64 } else { axis };
    let found = usize::try_from(counted).ok().filter(|&counted| counted < rank);
    found.ok_or_else(|| error!("the axis is {axis}, but there are {rank} axes"))
}

/// The place that `index` names among `size`, counting from the end if it is negative.
#[inline]
pub(crate) fn place(index: i64, size: usize) -> Result<usize> {
    let counted = if index < 0 { index + size as i64 } else { index };
    ensure!((counted as u64) < size as u64, "the index {index} is out of range for an axis of size {size}");
    Ok(counted as usize)
}

/// `values` as sizes, of which none may be negative.
pub(crate) fn sizes_from(name: &str, values: &[i64]) -> Result<Vec<usize>> {
    let sizes: Option<_> = values.iter().map(|&value| usize::try_from(value).ok()).collect();
    sizes.ok_or_else(|| error!("{name} is {values:?}; expected no negative value"))
}

/// The sizes that both stretch to, by NumPy's rule.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut sizes = long.to_vec();
    for (size, &other) in sizes.iter_mut().rev().zip(short.iter().rev()) {
        match (*size, other) {
            (1, _) => *size = other,
            (_, 1) => {}
            _ if *size == other => {}
            _ => return Err(error!("sizes {a:?} and {b:?} do not broadcast")),
        }
    }
    Ok(sizes)
}

/// The attribute in which the reader leaves what a loop that never runs gives for an output of its body.
pub(crate) fn empty_output_name(index: usize) -> String {
    format!("empty output {index}")
}

//! A model as a list of nodes, each with its shapes and parameters.

use std::fmt;

use kernite::{DType, TensorDesc};

use crate::layer::{Kind, Parameter, Tuning};
use crate::{Result, Shape};

/// Nodes in the order that they run. They pass numbered values, of which 0 is the model's input.
#[derive(Clone, Debug)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub name: String,
    pub kind: Kind,
    pub tuning: Tuning,
    pub input: usize,
    /// A join's further inputs.
    pub others: Vec<usize>,
    /// The output of the pool that an unpool undoes.
    pub undoes: Option<usize>,
    pub output: usize,
    pub from: Shape,
    pub to: Shape,
    pub parameters: Vec<Parameter>,
}

/// A batch as it lies on the device.
pub(crate) fn image_desc(dtype: DType, batch: usize, [channels, height, width]: Shape) -> Result<TensorDesc> {
    Ok(TensorDesc::new(dtype, &[batch, channels, height, width])?.channels_last())
}

impl Graph {
    pub fn last(&self) -> &Node {
        self.nodes.last().expect("a model has layers")
    }

    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.nodes.iter().flat_map(|node| &node.parameters)
    }

    /// The node that makes `value`, which is not the model's input.
    pub fn maker(&self, value: usize) -> &Node {
        &self.nodes[self.nodes.partition_point(|node| node.output < value)]
    }

    pub fn shape(&self, value: usize) -> Shape {
        if value == 0 { self.nodes[0].from } else { self.maker(value).to }
    }

    /// The value that `node` adds to its input, if that is all it does and the two are of one shape.
    pub fn addend(&self, node: &Node) -> Option<usize> {
        let is_sum = matches!(node.kind, Kind::Residual { .. } | Kind::Sum { factor: None, .. });
        node.others.first().copied().filter(|&other| is_sum && self.shape(other) == node.from)
    }

    /// The node after the one at `index`, if it alone takes that one's output.
    pub fn sole_reader(&self, index: usize) -> Option<&Node> {
        let value = self.nodes[index].output;
        let reads = self.nodes[index..].iter().flat_map(Node::reads).filter(|&read| read == value).count();
        self.nodes.get(index + 1).filter(|next| next.input == value && reads == 1)
    }

    /// Whether the node at `index` need not run, since the linear layer after it can read its input as it lies.
    pub fn is_flatten_for_linear(&self, index: usize) -> bool {
        matches!(self.nodes[index].kind, Kind::Flatten {})
            && self
                .sole_reader(index)
                .is_some_and(|next| matches!(&next.kind, Kind::Linear(linear) if linear.flattens()))
    }
}

impl Node {
    pub fn reads(&self) -> impl Iterator<Item = usize> {
        [self.input].into_iter().chain(self.others.iter().copied())
    }

    pub fn learns(&self) -> bool {
        !self.parameters.is_empty() && !self.tuning.is_frozen()
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "layer {} ({})", self.name, self.kind.type_name())
    }
}

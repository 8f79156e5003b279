//! Grouping nodes into what one operation can do.

use kernite::op::Activation;
use kernite::{DType, TensorDesc};

use crate::layer::Kind;
use crate::model::{Graph, Node};

/// A node, with the residual sum and the activation after it if they can be fused in.
#[derive(Clone, Copy)]
pub(crate) struct Stage<'a> {
    /// The node, and those fused into it.
    pub nodes: &'a [Node],
    pub node: &'a Node,
    pub input: usize,
    pub addend: Option<usize>,
    pub activation: Option<Activation>,
    pub output: usize,
    /// Whether a batch norm takes each channel's mean out of the output, so that a bias has no gradient.
    pub is_centred: bool,
}

pub(crate) fn stages(graph: &Graph) -> Vec<Stage<'_>> {
    let (mut stages, mut first) = (Vec::new(), 0);
    while first < graph.nodes.len() {
        let input = graph.nodes[first].input;
        first += usize::from(graph.is_flatten_for_linear(first));
        let (node, mut last) = (&graph.nodes[first], first);
        let (mut addend, mut activation) = (None, None);
        let takes_activation = matches!(node.kind, Kind::Conv(_) | Kind::Linear(_) | Kind::BatchNorm(_));
        if takes_activation || matches!(node.kind, Kind::Scale { .. } | Kind::StochasticDepth { .. }) {
            addend = graph.sole_reader(last).and_then(|next| graph.addend(next));
            last += usize::from(addend.is_some());
        }
        if takes_activation {
            // Only a batch norm without a residual can find the activation's input again.
            let keeps_input = matches!(node.kind, Kind::BatchNorm(_)) && addend.is_none();
            let can_fuse = |activation: &Activation| keeps_input || output_gives_slope(activation);
            activation = graph.sole_reader(last).and_then(|next| next.kind.activation()).filter(can_fuse);
            last += usize::from(activation.is_some());
        }
        let centres = |next: &Node| matches!(next.kind, Kind::BatchNorm(_)) && next.learns();
        let (nodes, is_centred) = (&graph.nodes[first..=last], graph.sole_reader(first).is_some_and(centres));
        stages.push(Stage { nodes, node, input, addend, activation, output: graph.nodes[last].output, is_centred });
        first = last + 1;
    }
    stages
}

fn output_gives_slope(activation: &Activation) -> bool {
    TensorDesc::new(DType::F32, &[1, 1]).and_then(|any| activation.backward_from_output(&any, &any)).is_ok()
}

impl Stage<'_> {
    pub fn reads(&self) -> impl Iterator<Item = usize> {
        [self.input].into_iter().chain(self.node.others.iter().copied()).chain(self.addend)
    }

    /// Such as `batch-norm + relu`.
    pub fn operations(&self) -> String {
        self.nodes.iter().map(|node| node.kind.type_name()).collect::<Vec<_>>().join(" + ")
    }
}

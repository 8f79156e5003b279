//! How long each value is needed, and for what.

use crate::graph::{Graph, Model, Node, ValueId};
use crate::operators;

pub(crate) struct Uses {
    /// Past the last node of its own graph that reads it.
    until: Vec<usize>,
    /// Whether the sizes of some tensor follow from it by arithmetic on short lists.
    shapes: Vec<bool>,
}

impl Uses {
    pub fn of(model: &Model) -> Self {
        let mut uses = Self { until: vec![0; model.value_count], shapes: vec![false; model.value_count] };
        uses.visit(&model.graph, &mut vec![0; model.value_count], 1);
        uses
    }

    /// `depths` has the nesting of the graph that defines each value, once that graph has been entered.
    fn visit(&mut self, graph: &Graph, depths: &mut [usize], depth: usize) {
        let own = graph.inputs.iter().chain(graph.nodes.iter().flat_map(|node| node.outputs.iter().flatten()));
        own.for_each(|value| depths[value.0] = depth);
        for (place, node) in graph.nodes.iter().enumerate().rev() {
            node.graphs().for_each(|inner| self.visit(inner, depths, depth + 1));
            node.for_each_read(&mut |value| {
                if depths[value.0] == depth {
                    self.until[value.0] = self.until[value.0].max(place + 1);
                }
            });
            let passes_on = is_light(node) && node.outputs.iter().flatten().any(|output| self.shapes[output.0]);
            let named = operators::inputs_that_shape(&node.operator);
            for (index, input) in node.inputs.iter().enumerate() {
                input.inspect(|input| self.shapes[input.0] |= passes_on || named.contains(&index));
            }
        }
        let own_outputs = graph.outputs.iter().filter(|value| depths[value.0] == depth);
        own_outputs.for_each(|value| self.until[value.0] = usize::MAX);
    }

    /// Whether its graph gives it out, or the node at `place` or a later one reads it.
    pub fn is_read_from(&self, value: ValueId, place: usize) -> bool {
        self.until[value.0] > place
    }

    pub fn shapes(&self, value: ValueId) -> bool {
        self.shapes[value.0]
    }
}

/// Whether exporters use it to work out sizes.
fn is_light(node: &Node) -> bool {
    const LIGHT: &[&str] = &[
        "Abs",
        "Add",
        "And",
        "Cast",
        "Ceil",
        "Clip",
        "Concat",
        "Div",
        "Equal",
        "Expand",
        "Floor",
        "Gather",
        "Greater",
        "Less",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Not",
        "Or",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Sub",
        "Transpose",
        "Unsqueeze",
        "Where",
    ];
    LIGHT.contains(&node.operator.as_str())
}

//! Rewriting a model once, before any shape is known.

mod activations;
mod constants;
mod convolutions;
mod dead;
mod norms;
mod patterns;

use patterns::Rule;

use crate::graph::{Graph, Model};
use crate::runtime::Runtime;

const RULES: &[Rule] = &[
    activations::gelu,
    activations::gelu_tanh,
    activations::swish,
    activations::hard_swish,
    activations::mish,
    activations::zero_for_nan,
    norms::norm,
];

pub(crate) fn simplify(model: &mut Model, runtime: &Runtime) {
    let mut graph = std::mem::take(&mut model.graph);
    simplify_graph(&mut graph, model, runtime);
    model.graph = graph;
    dead::drop_constants(model);
}

fn simplify_graph(graph: &mut Graph, model: &mut Model, runtime: &Runtime) {
    dead::drop_nodes(graph);
    constants::fold(graph, model, runtime);
    for inner in graph.nodes.iter_mut().flat_map(|node| node.graphs_mut()) {
        simplify_graph(inner, model, runtime);
    }
    patterns::rewrite(graph, model, RULES);
    convolutions::absorb(graph, model, runtime);
    dead::drop_nodes(graph);
}

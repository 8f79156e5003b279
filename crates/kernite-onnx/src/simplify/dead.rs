//! Dropping what no output depends on.

use rustc_hash::FxHashSet;

use crate::graph::{Graph, Model};

/// Also leaves out the outputs that nothing reads, so that operators need not compute them.
pub(super) fn drop_nodes(graph: &mut Graph) {
    let mut live = FxHashSet::from_iter(graph.outputs.iter().copied());
    graph.nodes.reverse();
    graph.nodes.retain_mut(|node| {
        node.outputs.iter_mut().for_each(|output| *output = output.filter(|value| live.contains(value)));
        let is_live = node.outputs.iter().any(Option::is_some);
        if is_live {
            node.for_each_read(&mut |value| _ = live.insert(value));
        }
        is_live
    });
    graph.nodes.reverse();
}

pub(super) fn drop_constants(model: &mut Model) {
    let mut live = FxHashSet::from_iter(model.graph.outputs.iter().copied());
    model.graph.nodes.iter().for_each(|node| node.for_each_read(&mut |value| _ = live.insert(value)));
    model.constants.retain(|value, _| live.contains(value));
}

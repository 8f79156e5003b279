//! A model's own functions, and the number of nodes that they expand to.

use rustc_hash::FxHashMap;

use super::survey::MAX_NESTING;
use crate::error::{Result, ensure};
use crate::proto::{FunctionProto, NodeProto};

/// The most nodes in a model, with its functions expanded.
const MAX_NODES: usize = 1 << 20;

/// A function's domain, name and overload.
type Key<'a> = (&'a str, &'a str, &'a str);

pub(super) struct Functions<'a> {
    known: FxHashMap<Key<'a>, &'a FunctionProto>,
    node_counts: FxHashMap<Key<'a>, usize>,
}

fn key(node: &NodeProto) -> Key<'_> {
    (&node.domain, &node.op_type, &node.overload)
}

impl<'a> Functions<'a> {
    pub fn new(functions: &'a [FunctionProto]) -> Self {
        let known = functions.iter().map(|it| ((&*it.domain, &*it.name, &*it.overload), it)).collect();
        Self { known, node_counts: FxHashMap::default() }
    }

    pub fn called_by(&self, node: &'a NodeProto) -> Option<&'a FunctionProto> {
        self.known.get(&key(node)).copied()
    }

    /// The nodes that these expand to, within the limit. Each function is visited once, however often it is called.
    pub fn count(&mut self, nodes: &'a [NodeProto], depth: usize) -> Result<usize> {
        ensure!(
            depth <= MAX_NESTING,
            "graphs and functions are nested past the limit of {MAX_NESTING} deep, or a function calls itself"
        );
        let mut total = 0;
        for node in nodes {
            total += 1;
            for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
                total = self.count(&graph.node, depth + 1)?.saturating_add(total);
            }
            if let Some(&count) = self.node_counts.get(&key(node)) {
                total += count;
            } else if let Some(function) = self.called_by(node) {
                let count = self.count(&function.node, depth + 1)?;
                self.node_counts.insert(key(node), count);
                total += count;
            }
            ensure!(total <= MAX_NODES, "the model is past the limit of {MAX_NODES} nodes, with functions expanded");
        }
        Ok(total)
    }
}

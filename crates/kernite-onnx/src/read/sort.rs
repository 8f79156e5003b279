//! Puts a graph's nodes in an order in which they can run.

use rustc_hash::FxHashMap;

use crate::error::{Result, error};
use crate::graph::Node;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unseen,
    /// On the path that is being followed.
    Open,
    Placed,
}

/// Each node after those that it reads from. Nodes that are in such an order keep it.
pub(super) fn sorted(mut nodes: Vec<Node>) -> Result<Vec<Node>> {
    let mut producers = FxHashMap::default();
    for (index, node) in nodes.iter().enumerate() {
        producers.extend(node.outputs.iter().flatten().map(|&value| (value, index)));
    }
    let mut states = vec![State::Unseen; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    // Each entry is a node, and whether all that it reads has been placed.
    let mut stack = Vec::from_iter((0..nodes.len()).rev().map(|index| (index, false)));
    while let Some((index, is_ready)) = stack.pop() {
        match states[index] {
            State::Placed => {}
            State::Open if is_ready => {
                states[index] = State::Placed;
                order.push(std::mem::take(&mut nodes[index]));
            }
            State::Open => return Err(error!("the graph has a cycle through {}", nodes[index])),
            State::Unseen => {
                states[index] = State::Open;
                stack.push((index, true));
                nodes[index].for_each_read(&mut |value| stack.extend(producers.get(&value).map(|&from| (from, false))));
            }
        }
    }
    Ok(order)
}

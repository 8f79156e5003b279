//! Nodes that read only constants become constants.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::array::Array;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Model, Node, ValueId};
use crate::runtime::Runtime;
use crate::trace::Tracer;
use crate::{host, specialise};

/// A repeated value is spelled out up to this many elements. Past it, a view costs less.
const MAX_REPEATED: usize = 1 << 12;

pub(super) fn fold(graph: &mut Graph, model: &mut Model, runtime: &Runtime) {
    // For each value, how many nodes read it and how many of those are products.
    let mut readers = FxHashMap::<ValueId, [usize; 2]>::default();
    for node in &graph.nodes {
        let is_product = usize::from(matches!(node.operator.as_str(), "MatMul" | "Gemm"));
        node.for_each_read(&mut |value| {
            let [all, products] = readers.entry(value).or_default();
            (*all, *products) = (*all + 1, *products + is_product);
        });
    }
    graph.outputs.iter().for_each(|&value| readers.entry(value).or_default()[0] += 1);
    let mut made = FxHashSet::default();
    graph.nodes.retain(|node| {
        // A product reads its weights in any order, so their transpose needs no copy.
        let only_products = |value: &ValueId| readers.get(value).is_some_and(|[all, products]| all == products);
        let is_free = node.operator == "Transpose" && node.outputs.iter().flatten().all(only_products);
        let is_constant = node.inputs.iter().flatten().all(|value| model.constants.contains_key(value));
        if !is_constant || is_free || node.graphs().next().is_some() || host::is_random(node) {
            return true;
        }
        // A node that fails says why if a run ever reaches it.
        let Ok(outputs) = outputs(node, model, runtime) else { return true };
        made.extend(outputs.iter().map(|(value, _)| *value));
        model.constants.extend(outputs);
        for value in node.inputs.iter().flatten() {
            readers.entry(*value).or_default()[0] -= 1;
            let is_spent = |array: &&Array| readers[value][0] == 0 && array.len() > MAX_REPEATED;
            if let Some(array) = model.constants.get(value).filter(is_spent) {
                runtime.files.release(array.as_bytes());
                if made.contains(value) {
                    model.constants.remove(value);
                }
            }
        }
        false
    });
}

fn outputs(node: &Node, model: &Model, runtime: &Runtime) -> Result<Vec<(ValueId, Array)>> {
    let mut tracer = Tracer::new(runtime);
    let given = node.inputs.iter().map(|input| input.map(|value| tracer.known(model.constants[&value].clone())));
    let given: Vec<_> = given.map(Option::transpose).collect::<Result<_>>()?;
    let symbols = specialise::fold(&mut tracer, node, &given)?;
    let wanted = node.outputs.iter().enumerate().filter_map(|(index, value)| Some((index, (*value)?)));
    let array = |(index, value): (usize, ValueId)| {
        let symbol = *symbols.get(index).ok_or_else(|| error!("an output is missing"))?;
        ensure!(!symbol.region.is_broadcast() || symbol.len() <= MAX_REPEATED, "it is better left as a view");
        Ok((value, tracer.array(symbol)?))
    };
    wanted.map(array).collect()
}

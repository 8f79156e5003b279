//! A convolution takes in the zero padding before it and the batch norm after it.

use rustc_hash::FxHashMap;

use crate::array::Array;
use crate::element::ElementType;
use crate::graph::{Attribute, Graph, Model, Node, ValueId};
use crate::runtime::Runtime;

pub(super) fn absorb(graph: &mut Graph, model: &mut Model, runtime: &Runtime) {
    let (mut reads, mut producers) = (FxHashMap::<ValueId, usize>::default(), FxHashMap::default());
    graph.outputs.iter().for_each(|&value| *reads.entry(value).or_default() += 1);
    for (place, node) in graph.nodes.iter().enumerate() {
        node.for_each_read(&mut |value| *reads.entry(value).or_default() += 1);
        producers.extend(node.outputs.iter().flatten().map(|&value| (value, place)));
    }
    for place in 0..graph.nodes.len() {
        let node = &graph.nodes[place];
        let Some((input, &before)) = node.input(0).and_then(|value| Some((value, producers.get(&value)?))) else {
            continue;
        };
        let before = &graph.nodes[before];
        let merged = match (before.operator.as_str(), node.operator.as_str()) {
            ("Pad", "Conv") => padded(node, before, model),
            ("Conv", "BatchNormalization") if reads[&input] == 1 => normalised(before, node, model, runtime),
            _ => None,
        };
        // The node before is dropped later, unless another reads it.
        merged.into_iter().for_each(|conv| graph.nodes[place] = conv);
    }
}

fn padded(conv: &Node, pad: &Node, model: &Model) -> Option<Node> {
    let constant = |index| model.constants.get(&pad.input(index)?);
    let is_zero = pad.input(2).is_none() || constant(2)?.reals().iter().all(|&value| value == 0.0);
    let is_plain = pad.text("mode").ok()?.is_none_or(|mode| mode == "constant") && pad.input(3).is_none();
    let is_spelled_out = conv.text("auto_pad").ok()?.is_none_or(|mode| matches!(mode, "NOTSET" | "VALID"));
    let amounts = constant(1)?.ints().ok()?;
    let (before, after) = amounts.split_at(amounts.len() / 2);
    let mut pads = [before.strip_prefix(&[0, 0])?, after.strip_prefix(&[0, 0])?].concat();
    let own = conv.ints("pads").ok()?.map_or(vec![0; pads.len()], Vec::from);
    let are_amounts = own.len() == pads.len() && pads.iter().chain(&own).all(|amount| (0..1 << 20).contains(amount));
    if !(is_zero && is_plain && is_spelled_out && are_amounts) {
        return None;
    }
    pads.iter_mut().zip(own).for_each(|(amount, own)| *amount += own);
    let mut conv = conv.clone();
    conv.inputs[0] = pad.input(0);
    conv.attributes.retain(|(name, _)| name != "pads" && name != "auto_pad");
    conv.attributes.push(("pads".into(), Attribute::Ints(pads)));
    Some(conv)
}

fn normalised(conv: &Node, norm: &Node, model: &mut Model, runtime: &Runtime) -> Option<Node> {
    let filter = model.constants.get(&conv.input(1)?).filter(|filter| filter.len() > 0)?;
    let (weights, filters) = (filter.elements::<f32>().ok()?, *filter.sizes().first()?);
    let list = |value| model.constants.get(&value).filter(|array| array.sizes() == [filters]).map(Array::reals);
    let [scale, shift, mean, variance] = [1, 2, 3, 4].map(|index| list(norm.input(index)?));
    let (scale, shift, mean, variance) = (scale?, shift?, mean?, variance?);
    let bias = conv.input(2).map_or(Some(vec![0.0; filters]), list)?;
    let epsilon = norm.float("epsilon").ok()?.unwrap_or(1e-5);
    if norm.flag("training_mode", false).ok()? || norm.outputs.iter().skip(1).any(Option::is_some) {
        return None;
    }
    let factors = Vec::from_iter((0..filters).map(|it| scale[it] / (variance[it] + epsilon).sqrt()));
    let mut scaled = weights.into_owned();
    for (row, &factor) in scaled.chunks_mut(filter.len() / filters).zip(&factors) {
        row.iter_mut().for_each(|weight| *weight *= factor as f32);
    }
    runtime.files.release(filter.as_bytes());
    let bias = (0..filters).map(|it| (bias[it] - mean[it]) * factors[it] + shift[it]);
    let arrays =
        [Array::from_vec(filter.sizes(), scaled).ok()?, Array::from_reals(ElementType::F32, &[filters], bias).ok()?];
    let [filter, bias] = arrays.map(|array| Some(model.new_constant(array)));
    Some(Node { inputs: vec![conv.input(0), filter, bias], outputs: norm.outputs.clone(), ..conv.clone() })
}

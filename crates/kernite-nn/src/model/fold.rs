//! Folding batch norms into the layers before them, for prediction.

use std::borrow::Cow;

use super::{Graph, Model};
use crate::error::Result;
use crate::layer::{Init, Kind, Parameter};
use crate::{Array, Weights, room};

/// The model's graph and weights, frozen, without each batch norm that follows a convolution or a linear layer.
pub(crate) fn folded(model: &Model, weights: &Weights) -> Result<(Graph, Weights)> {
    let weights = &*model.adopt(Cow::Borrowed(weights))?;
    room::require(2 * weights.bytes(), "folding batch norms")?;
    let (mut nodes, mut result) = (Vec::new(), weights.clone());
    let mut remaining = model.graph.nodes.iter().cloned().enumerate();
    while let Some((index, mut node)) = remaining.next() {
        if let (Kind::Conv(_) | Kind::Linear(_), Some(next)) = (&node.kind, model.graph.sole_reader(index))
            && let Kind::BatchNorm(norm) = &next.kind
        {
            let values = |parameter: &Parameter| weights.values(&parameter.name, &parameter.sizes);
            let [scale, shift, mean, variance] = [0, 1, 2, 3].map(|index| values(&next.parameters[index]));
            let (scale, shift, mean, variance) = (scale?, shift?, mean?, variance?);
            let mut filter = values(&node.parameters[0])?.to_vec();
            let mut bias = node.parameters.get(1).map(values).transpose()?.map_or(vec![0.0; scale.len()], Vec::from);
            let row = filter.len() / scale.len();
            for (channel, row) in filter.chunks_mut(row).enumerate() {
                let factor = f64::from(scale[channel]) / (f64::from(variance[channel]) + norm.epsilon).sqrt();
                row.iter_mut().for_each(|weight| *weight = (f64::from(*weight) * factor) as f32);
                bias[channel] = (f64::from(bias[channel] - mean[channel]) * factor + f64::from(shift[channel])) as f32;
            }
            node.parameters.truncate(1);
            node.parameters.push(Parameter::new(&format!("{}.bias", node.name), &[bias.len()], Init::Constant(0.0)));
            for (parameter, values) in node.parameters.iter().zip([filter, bias]) {
                result.insert(&parameter.name, Array::new(&parameter.sizes, values)?);
            }
            node.output = next.output;
            remaining.next();
        }
        node.tuning.frozen = Some(true);
        nodes.push(node);
    }
    Ok((Graph { nodes }, result))
}

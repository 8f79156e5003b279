//! Bringing position embeddings to another size of picture, as timm does.

use kernite::op::Resize;
use kernite::{DType, Device, Tensor};

use super::graph::{Graph, image_desc};
use crate::layer::Kind;
use crate::{Array, Result, Weights};

/// Resizes each embedding that was learned for another square of patches. Those of the tokens before them stay.
pub(super) fn resize_embeddings(graph: &Graph, weights: &mut Weights) -> Result<()> {
    for node in graph.nodes.iter().filter(|node| matches!(node.kind, Kind::PositionEmbedding {})) {
        let mut first = node;
        while first.input > 0 && matches!(graph.maker(first.input).kind, Kind::Tokens { .. }) {
            first = graph.maker(first.input);
        }
        let (parameter, [channels, height, width]) = (&node.parameters[0], first.from);
        let tokens = parameter.sizes[1] - height * width;
        let Some(Array { sizes, values }) = weights.get(&parameter.name) else { continue };
        let side = sizes.get(1).map_or(0, |positions| positions.saturating_sub(tokens).isqrt());
        if *sizes == parameter.sizes || side == 0 || *sizes != [1, tokens + side * side, channels] {
            continue;
        }
        let (device, (kept, patches)) = (Device::open("cpu")?, values.split_at(tokens * channels));
        let as_image = |sides: [usize; 2]| image_desc(DType::F32, 1, [channels, sides[0], sides[1]]);
        let (from, to) = (as_image([side; 2])?, as_image([height, width])?);
        let resize = Resize::cubic(-0.5).antialias(true).exclude_outside(true).forward(&from, [height, width])?;
        let x = Tensor::from_slice(&device, &from.contiguous().reshape(&[from.len()])?, patches)?;
        let mut y = Tensor::zeros(&device, &to.contiguous().reshape(&[to.len()])?)?;
        device.plan(&resize.with_output(&to)?)?.run(x.view().part(&from, 0)?, y.view_mut().part(&to, 0)?)?;
        let resized = Array::new(&parameter.sizes, [kept, &y.to_vec()?].concat())?;
        weights.insert(&parameter.name, resized);
    }
    Ok(())
}

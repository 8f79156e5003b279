//! A model's layers and input as a file or a name gives them, before data fills in what they leave open.

use super::Model;
use super::zoo::{Architecture, classic};
use crate::data::Preprocess;
use crate::error::Result;
use crate::layer::{Kind, Layer};
use crate::{Loss, Shape};

#[derive(Clone, Debug)]
pub(super) struct Description {
    pub layers: Layers,
    pub input: Option<Shape>,
    /// The side that pictures are brought to if nothing else says.
    pub side: usize,
    pub loss: Loss,
    pub classes: Vec<String>,
    pub preprocess: Preprocess,
    pub architecture: Option<Architecture>,
}

#[derive(Clone, Debug)]
pub(super) enum Layers {
    Listed(Vec<Layer>),
    /// Its decoder depends on the input's shape.
    Autoencoder,
}

impl Description {
    pub fn of(layers: Vec<Layer>) -> Self {
        let (loss, classes, preprocess, architecture) = Default::default();
        Self { layers: Layers::Listed(layers), input: None, side: 64, loss, classes, preprocess, architecture }
    }

    pub fn built_in(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "cnn" => Self::of(classic::cnn()),
            "alexnet" => Self { input: Some([3, 224, 224]), ..Self::of(classic::alexnet()) },
            "autoencoder" => Self { layers: Layers::Autoencoder, loss: Loss::SquaredError, ..Self::of(Vec::new()) },
            "unet" => Self { side: 128, ..Self::of(classic::unet()) },
            name => {
                let architecture = Architecture { name: name.into(), arguments: Default::default() };
                let network = architecture.network().ok()??;
                Self { side: network.side, architecture: Some(architecture), ..Self::of(network.layers) }
            }
        })
    }

    /// Leaves the width of the last layer to the data.
    pub fn open_head(&mut self) {
        if let Layers::Listed(layers) = &mut self.layers {
            heads(layers).into_iter().for_each(|(_, width)| *width = None);
        }
    }

    /// The model for this input and these classes.
    pub fn model(&self, input: Shape, classes: Vec<String>) -> Result<Model> {
        let mut layers = match &self.layers {
            Layers::Listed(layers) => layers.clone(),
            Layers::Autoencoder => classic::autoencoder(input),
        };
        for (_, width) in heads(&mut layers).into_iter().filter(|_| !classes.is_empty()) {
            width.get_or_insert(classes.len());
        }
        let model = Model::new(input, layers)?.with_loss(self.loss).with_preprocess(self.preprocess.clone())?;
        let model = Model { architecture: self.architecture.clone(), ..model };
        if self.loss.classifies() { model.with_classes(classes) } else { Ok(model) }
    }
}

/// The name and the width of the last layer with weights, if it is linear or a 1x1 convolution.
///
/// A model that ends in a sum of linear layers has several.
pub(super) fn heads(layers: &mut [Layer]) -> Vec<(Option<&str>, &mut Option<usize>)> {
    let is_linear = |layer: &Layer| matches!(layer.kind, Kind::Linear(_));
    let has_several = matches!(
        layers.last().map(|last| &last.kind),
        Some(Kind::Sum { branches, .. }) if branches.iter().all(|branch| branch.last().is_some_and(is_linear))
    );
    let Some(Layer { kind, name, .. }) = layers.iter_mut().rfind(|layer| layer.kind.may_have_weights()) else {
        return Vec::new();
    };
    match kind {
        Kind::Linear(linear) => vec![(name.as_deref(), &mut linear.features)],
        Kind::Conv(conv) if conv.kernel == 1.into() => vec![(name.as_deref(), &mut conv.channels)],
        Kind::Sum { branches, .. } if has_several => branches.iter_mut().flat_map(|branch| heads(branch)).collect(),
        _ => Vec::new(),
    }
}

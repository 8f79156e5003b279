//! A model's layers and input as a file or a name gives them, before data fills in what they leave open.

use super::{Model, zoo};
use crate::data::Preprocess;
use crate::error::Result;
use crate::layer::{Kind, Layer, Linear};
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
}

#[derive(Clone, Debug)]
pub(super) enum Layers {
    Listed(Vec<Layer>),
    /// Its decoder depends on the input's shape.
    Autoencoder,
}

impl Description {
    pub fn of(layers: Vec<Layer>) -> Self {
        let (loss, preprocess) = Default::default();
        Self { layers: Layers::Listed(layers), input: None, side: 64, loss, classes: Vec::new(), preprocess }
    }

    pub fn built_in(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "cnn" => Self::of(zoo::cnn()),
            "alexnet" => Self { input: Some([3, 224, 224]), ..Self::of(zoo::alexnet()) },
            "autoencoder" => Self { layers: Layers::Autoencoder, loss: Loss::SquaredError, ..Self::of(Vec::new()) },
            name => Self { side: 224, ..Self::of(zoo::ResNet::named(name)?.layers()) },
        })
    }

    /// Leaves the width of the last layer to the data.
    pub fn open_head(&mut self) {
        if let Layers::Listed(layers) = &mut self.layers
            && let Some(head) = head(layers)
        {
            head.features = None;
        }
    }

    /// The model for this input and these classes.
    pub fn model(&self, input: Shape, classes: Vec<String>) -> Result<Model> {
        let mut layers = match &self.layers {
            Layers::Listed(layers) => layers.clone(),
            Layers::Autoencoder => zoo::autoencoder(input),
        };
        if let Some(head) = head(&mut layers).filter(|_| !classes.is_empty()) {
            head.features.get_or_insert(classes.len());
        }
        let model = Model::new(input, layers)?.with_loss(self.loss).with_preprocess(self.preprocess.clone())?;
        if self.loss.classifies() { model.with_classes(classes) } else { Ok(model) }
    }
}

/// The last layer with weights, if it is linear.
fn head(layers: &mut [Layer]) -> Option<&mut Linear> {
    let has_weights = |kind: &Kind| {
        matches!(
            kind,
            Kind::Conv(_)
                | Kind::ConvTranspose(_)
                | Kind::Linear(_)
                | Kind::BatchNorm(_)
                | Kind::Residual { .. }
                | Kind::Custom(_)
        )
    };
    match &mut layers.iter_mut().rfind(|layer| has_weights(&layer.kind))?.kind {
        Kind::Linear(linear) => Some(linear),
        _ => None,
    }
}

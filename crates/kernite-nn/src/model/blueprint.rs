//! Finding a model by name, and fitting it to data.

use std::path::Path;

use super::{DESCRIPTION_FILE, Loss, Model, WEIGHTS_FILE, hub, timm, zoo};
use crate::error::{Result, ensure, error};
use crate::layer::{Kind, Layer, Linear, Parameter};
use crate::{Dataset, Preprocess, Shape, Weights, files};

const BUILT_IN: &str = "cnn, alexnet, resnet18, resnet34, resnet50, resnet101, resnet152, autoencoder";

/// A model before it meets data: its input and its number of classes may be open, and it may come with weights.
#[derive(Clone, Debug)]
pub struct Blueprint {
    pub(super) layers: Layers,
    pub(super) input: Option<Shape>,
    /// The side that pictures are brought to if nothing else says.
    pub(super) side: usize,
    pub(super) loss: Loss,
    pub(super) classes: Vec<String>,
    pub(super) preprocess: Preprocess,
    pub(super) weights: Option<Weights>,
}

#[derive(Clone, Debug)]
pub(super) enum Layers {
    Listed(Vec<Layer>),
    /// Its decoder depends on the input's shape.
    Autoencoder,
}

impl Blueprint {
    pub(super) fn of(layers: Layers) -> Self {
        let (loss, preprocess) = Default::default();
        Self { layers, input: None, side: 64, loss, classes: Vec::new(), preprocess, weights: None }
    }

    /// Looks `name` up as a built-in network, a model file, the folder of a run or of a timm model, or a Hugging Face id.
    ///
    /// An id is downloaded unless it is in the cache.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if let Some(built_in) = Self::built_in(name) {
            Ok(built_in)
        } else if path.is_dir() {
            Self::from_folder(path)
        } else if path.exists() || name.ends_with(".toml") {
            Self::from_file(path)
        } else if hub::is_id(name) {
            // The small file first, so that an unknown architecture costs no download.
            timm::read(&hub::fetch(name, timm::CONFIG_FILE)?)?.with_weights(hub::fetch(name, WEIGHTS_FILE)?)
        } else {
            Err(error!(
                Model,
                "no model is named {name:?}; expected {BUILT_IN}, a TOML file, a folder or a Hugging Face id"
            ))
        }
    }

    /// Starts from the weights in a safetensors file.
    pub fn with_weights(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { weights: Some(Weights::load(path)?), ..self })
    }

    /// What training it minimises.
    pub fn loss(&self) -> Loss {
        self.loss
    }

    /// Whether it comes with weights.
    pub fn is_trained(&self) -> bool {
        self.weights.is_some()
    }

    /// The input that it takes from a folder of pictures, or with pictures of this side.
    pub fn picture_input(&self, side: Option<usize>) -> Shape {
        sized(self.input.unwrap_or([3, self.side, self.side]), side)
    }

    /// A trained model as it is.
    pub fn load(mut self) -> Result<(Model, Weights)> {
        let weights = self.weights.take();
        let weights = weights.ok_or_else(|| {
            error!(Model, "the model has no weights; expected the folder of a run or a Hugging Face id")
        })?;
        let model = self.described()?;
        model.check_weights(&weights)?;
        Ok((model, weights))
    }

    /// The model and its first weights for `data`, with inputs of `side` by `side` if that is given.
    ///
    /// A trained classifier gets a new last layer, drawn from `seed`, unless its classes are those of the data.
    pub fn fit(self, data: &Dataset, side: Option<usize>, seed: u64) -> Result<(Model, Weights)> {
        self.fit_head(data, side, seed).map(|(model, weights, _)| (model, weights))
    }

    /// As [`fit`](Self::fit), and whether the last layer is new.
    pub(crate) fn fit_head(mut self, data: &Dataset, side: Option<usize>, seed: u64) -> Result<(Model, Weights, bool)> {
        let input = sized(self.input.or(data.train().shape()).unwrap_or(self.picture_input(None)), side);
        let is_classifier = self.loss == Loss::CrossEntropy;
        let classes = if is_classifier { data.classes().to_vec() } else { Vec::new() };
        ensure!(Data: !is_classifier || classes.len() > 1, "a classifier needs at least two classes, but the data has {}", classes.len());
        let has_other_classes = self.is_trained() && !self.classes.is_empty() && self.classes != classes;
        if has_other_classes
            && let Layers::Listed(layers) = &mut self.layers
            && let Some(head) = head(layers)
        {
            head.features = None;
        }
        let model = self.model(input, classes)?;
        model.check_room()?;
        let Some(mut weights) = self.weights else {
            let weights = model.initial_weights(seed);
            return Ok((model, weights, false));
        };
        // Where the classes have no names, a last layer of the right width is taken to be for those of the data.
        let has_other_width = |filter: &Parameter| {
            weights.get(&filter.name).is_some_and(|array| array.sizes.first() != filter.sizes.first())
        };
        let head =
            model.head().filter(|head| is_classifier && (has_other_classes || has_other_width(&head.parameters[0])));
        for (position, parameter) in head.iter().flat_map(|head| &head.parameters).enumerate() {
            weights.insert(&parameter.name, parameter.draw(seed, position));
        }
        let is_new = head.is_some();
        model.check_weights(&weights)?;
        Ok((model, weights, is_new))
    }

    /// The model as its file describes it.
    pub(crate) fn described(&self) -> Result<Model> {
        self.model(self.picture_input(None), self.classes.clone())
    }

    fn from_file(path: &Path) -> Result<Self> {
        Self::from_toml(&files::read_text(path)?).map_err(|error| error.within(path.display()))
    }

    /// The model for this input and these classes.
    fn model(&self, input: Shape, classes: Vec<String>) -> Result<Model> {
        let mut layers = match &self.layers {
            Layers::Listed(layers) => layers.clone(),
            Layers::Autoencoder => zoo::autoencoder(input),
        };
        if let Some(head) = head(&mut layers).filter(|_| !classes.is_empty()) {
            head.features.get_or_insert(classes.len());
        }
        let model = Model::new(input, layers)?.with_loss(self.loss).with_preprocess(self.preprocess.clone())?;
        if self.loss == Loss::CrossEntropy { model.with_classes(classes) } else { Ok(model) }
    }

    pub(crate) fn built_in(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().as_str() {
            "cnn" => Self::of(Layers::Listed(zoo::cnn())),
            "alexnet" => Self { input: Some([3, 224, 224]), ..Self::of(Layers::Listed(zoo::alexnet())) },
            "autoencoder" => Self { loss: Loss::SquaredError, ..Self::of(Layers::Autoencoder) },
            name => Self { side: 224, ..Self::of(Layers::Listed(zoo::resnet(name)?)) },
        })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let blueprint = match [DESCRIPTION_FILE, timm::CONFIG_FILE].map(|name| folder.join(name)) {
            [description, _] if description.exists() => Self::from_file(&description)?,
            [_, config] if config.exists() => timm::read(&config)?,
            _ => {
                return Err(error!(
                    Model,
                    "{} has neither {DESCRIPTION_FILE} nor {}",
                    folder.display(),
                    timm::CONFIG_FILE
                ));
            }
        };
        blueprint.with_weights(folder.join(WEIGHTS_FILE))
    }
}

fn sized(shape: Shape, side: Option<usize>) -> Shape {
    side.map_or(shape, |side| [shape[0], side, side])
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

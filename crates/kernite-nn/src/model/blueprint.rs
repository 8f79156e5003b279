//! Finding a model by name, and fitting it to data.

use std::borrow::Cow;
use std::path::Path;

use super::description::Description;
use super::embedding::resize_embeddings;
use super::zoo::FAMILIES;
use super::{BEST_FILE, DESCRIPTION_FILE, Model, WEIGHTS_FILE, hub, text, timm};
use crate::error::{Result, ensure, error};
use crate::format::Format;
use crate::layer::Parameter;
use crate::{Dataset, Loss, Shape, Weights, files};

/// These are built in even where a folder has the name. Any other name of timm's yields to a folder.
const RESERVED: [&str; 9] =
    ["cnn", "alexnet", "autoencoder", "unet", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"];

/// A model before it meets data: its input and its number of classes may be open, and it may come with weights.
#[derive(Clone, Debug)]
pub struct Blueprint {
    description: Description,
    weights: Option<Weights>,
}

impl Blueprint {
    /// Looks `name` up as a built-in network, a model file, the folder of a run or of a timm model, or a Hugging Face id.
    ///
    /// `RUN/best.safetensors` is a run with the weights of its best epoch. An id is downloaded unless it is in the cache.
    pub fn find(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if let Some(description) = Self::built_in(name) {
            Ok(Self { description, weights: None })
        } else if path.is_dir() {
            Self::from_folder(path)
        } else if let Some(run) =
            path.parent().filter(|_| path.ends_with(BEST_FILE) || path.ends_with(files::name_for_timm(BEST_FILE)))
        {
            Ok(Self {
                description: Self::run_description(run)?,
                weights: Some(files::read_saved(run, BEST_FILE, |path| Weights::load(path))?),
            })
        } else if path.exists() || name.ends_with(".toml") {
            Self::from_file(path)
        } else if hub::is_id(name) {
            // The small file first, so that an unknown architecture costs no download.
            let config = hub::fetch(name, timm::CONFIG_FILE, timm::Config::read)?;
            Self::from_timm(config, hub::fetch(name, WEIGHTS_FILE, Weights::read)?)
        } else {
            Err(error!(
                Model,
                "no model is named {name:?}; expected cnn, alexnet, autoencoder, unet, a TOML file, a folder, \
                 a Hugging Face id, or {FAMILIES}"
            ))
        }
    }

    /// Reads the text of a model file.
    pub fn from_toml(text: &str) -> Result<Self> {
        Ok(Self { description: text::read(text)?, weights: None })
    }

    /// Starts from the weights in a safetensors file.
    pub fn with_weights(self, path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { weights: Some(Weights::load(path)?), ..self })
    }

    /// Starts from weights that are in memory: see [`Weights::from_bytes`].
    #[must_use]
    pub fn with_arrays(self, weights: Weights) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// What training it minimises.
    pub fn loss(&self) -> Loss {
        self.description.loss
    }

    /// Whether it comes with weights.
    pub fn is_trained(&self) -> bool {
        self.weights.is_some()
    }

    /// The input that it takes from a folder of pictures, or with pictures of this side.
    pub fn picture_input(&self, side: Option<usize>) -> Shape {
        let Description { input, side: usual, .. } = self.description;
        sized(input.unwrap_or([3, usual, usual]), side)
    }

    /// A trained model as it is.
    pub fn load(mut self) -> Result<(Model, Weights)> {
        let weights = self.weights.take();
        let weights = weights.ok_or_else(|| {
            error!(
                Model,
                "the model has no weights; expected a Hugging Face id, or the folder of a run, such as ./unet"
            )
        })?;
        let is_headless =
            self.description.architecture.is_some() && weights.iter().any(|(_, array)| array.values.is_empty());
        ensure!(Model: !is_headless, "num_classes is 0, so the model has no classifier; training gives it one");
        let model = self.described()?;
        let weights = model.adopt(Cow::Owned(weights))?.into_owned();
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
        let input = sized(self.description.input.or(data.train().shape()).unwrap_or(self.picture_input(None)), side);
        let is_classifier = self.loss().classifies();
        let classes = if is_classifier { data.classes().to_vec() } else { Vec::new() };
        ensure!(Data: !is_classifier || classes.len() > 1, "a classifier needs at least two classes, but the data has {}", classes.len());
        let known = &self.description.classes;
        let has_other_classes = self.is_trained() && !known.is_empty() && *known != classes;
        if has_other_classes {
            self.description.open_head();
        }
        let model = self.description.model(input, classes)?;
        model.check_room()?;
        let Some(mut weights) = self.weights.map(|weights| model.unwrapped(weights)) else {
            let weights = model.initial_weights(seed);
            return Ok((model, weights, false));
        };
        // Where the classes have no names, a last layer of the right width is taken to be for those of the data.
        let has_other_width = |filter: &Parameter| {
            weights.get(&filter.name).is_some_and(|array| array.sizes.first() != filter.sizes.first())
        };
        let mut heads = model.heads();
        heads.retain(|head| is_classifier && (has_other_classes || has_other_width(&head.parameters[0])));
        for (position, parameter) in heads.iter().flat_map(|head| &head.parameters).enumerate() {
            weights.insert(&parameter.name, parameter.draw(seed, position));
        }
        let is_new = !heads.is_empty();
        resize_embeddings(&model.graph, &mut weights)?;
        let weights = model.adopt(Cow::Owned(weights))?.into_owned();
        Ok((model, weights, is_new))
    }

    /// The model as its file describes it.
    pub(crate) fn described(&self) -> Result<Model> {
        self.description.model(self.picture_input(None), self.description.classes.clone())
    }

    pub(crate) fn is_built_in(name: &str) -> bool {
        Self::built_in(name).is_some()
    }

    fn built_in(name: &str) -> Option<Description> {
        let is_reserved = RESERVED.contains(&&*name.to_lowercase());
        let has_weights =
            || [WEIGHTS_FILE, timm::CONFIG_FILE].iter().any(|file| files::is_saved(Path::new(name), file));
        Description::built_in(name).filter(|_| is_reserved || !has_weights())
    }

    fn from_file(path: &Path) -> Result<Self> {
        let text = Format::Toml.expect(path).and_then(|()| files::read_text(path));
        text.and_then(|text| Self::from_toml(&text)).map_err(|error| error.in_file(path.display()))
    }

    fn run_description(run: &Path) -> Result<Description> {
        let Self { description, .. } = files::read_saved(run, DESCRIPTION_FILE, Self::from_file)?;
        let config = files::read_saved(run, timm::CONFIG_FILE, timm::Config::read).ok();
        Ok(Description { architecture: config.and_then(|config| config.description.architecture), ..description })
    }

    fn from_folder(folder: &Path) -> Result<Self> {
        let weights = || {
            let pickle = folder.join("pytorch_model.bin");
            // Reading it says how to convert it.
            let is_pickled = pickle.exists() && !files::is_saved(folder, WEIGHTS_FILE);
            files::read_saved(folder, WEIGHTS_FILE, |path| Weights::load(if is_pickled { &pickle } else { path }))
        };
        if files::is_saved(folder, DESCRIPTION_FILE) {
            return Ok(Self { description: Self::run_description(folder)?, weights: Some(weights()?) });
        }
        let (config, folder) = (folder.join(timm::CONFIG_FILE), folder.display());
        ensure!(Model: config.exists(), "{folder} has neither {DESCRIPTION_FILE} nor {}", timm::CONFIG_FILE);
        Self::from_timm(timm::Config::read(&config).map_err(|error| error.in_file(config.display()))?, weights()?)
    }

    fn from_timm(config: timm::Config, mut weights: Weights) -> Result<Self> {
        config.adapt(&mut weights)?;
        Ok(Self { description: config.description, weights: Some(weights) })
    }
}

fn sized(shape: Shape, side: Option<usize>) -> Shape {
    side.map_or(shape, |side| [shape[0], side, side])
}

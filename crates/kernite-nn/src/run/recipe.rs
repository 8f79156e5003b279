//! The options that decide a run's result, their defaults, and `run.json`.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{from_json, to_json};
use crate::data::Formats;
use crate::error::{Result, ensure, error};
use crate::{Blueprint, Dataset, Loss, Model, Optimizer, Precision, Schedule, Settings, Weights};

const VERSION: u64 = 1;
const DEFAULT_MODEL: &str = "cnn";
const DEFAULT_EPOCHS: usize = 5;
/// Trained layers start this much slower than usual. At 10, a few hundred pictures are far from learnt in five epochs.
const TRAINED_SLOWDOWN: f64 = 2.0;
const NEW_HEAD_FACTOR: f64 = 10.0;
/// How many times the smallest class the largest must be to get a warning: in examples, and in pixels.
const UNEVEN: [u64; 2] = [5, 50];

/// The options of `kernite train`. What is left as `None` takes its default, or on resuming the value that it had.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Recipe {
    /// See [`Blueprint::find`]. The default is `cnn`.
    pub model: Option<String>,
    /// A safetensors file to start from.
    pub weights: Option<PathBuf>,
    /// See [`Dataset::open`]. The default is [`Dataset::sample`].
    pub data: Option<PathBuf>,
    /// The side that pictures are brought to.
    pub image_size: Option<usize>,
    /// 5 by default.
    pub epochs: Option<usize>,
    /// By default 128 for examples in memory that fit the model, and otherwise 32.
    pub batch_size: Option<usize>,
    /// 0 by default.
    pub seed: Option<u64>,
    /// See [`Settings::precision`].
    pub precision: Option<Precision>,
    /// See [`Settings::optimizer`].
    pub optimizer: Option<Optimizer>,
    /// By default the optimiser's usual rate, or half of it from trained weights.
    pub rate: Option<f64>,
    /// A factor on the rate of the last layer with weights: by default 10 if that layer replaces a trained one.
    pub head_rate_factor: Option<f64>,
    /// See [`Settings::momentum`].
    pub momentum: Option<f64>,
    /// See [`Settings::weight_decay`].
    pub weight_decay: Option<f64>,
    /// See [`Settings::schedule`].
    pub schedule: Option<Schedule>,
    /// See [`Settings::warmup`].
    pub warmup: Option<f64>,
    /// See [`Settings::accumulate`].
    pub accumulate: Option<usize>,
    /// The layers and blocks to freeze.
    pub freeze: Option<Vec<String>>,
    /// See [`Settings::augment`].
    pub augment: Option<bool>,
    /// See [`Settings::crop`].
    pub crop: Option<bool>,
    /// See [`Settings::flip`].
    pub flip: Option<bool>,
    /// See [`Settings::color_jitter`].
    pub color_jitter: Option<f64>,
    /// See [`Settings::mixup`].
    pub mixup: Option<f64>,
    /// See [`Settings::label_smoothing`].
    pub label_smoothing: Option<f64>,
    /// See [`Settings::balance`].
    pub balance: Option<bool>,
    /// Another loss than the model's own, for a model that classifies or segments.
    pub loss: Option<Loss>,
    /// Stops once so many epochs in a row have not been the best.
    pub patience: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct File {
    version: u64,
    processes: usize,
    options: Recipe,
}

impl Recipe {
    /// The model that it names.
    pub fn blueprint(&self) -> Result<Blueprint> {
        let blueprint = Blueprint::find(self.model.as_deref().unwrap_or(DEFAULT_MODEL))?;
        self.weights.iter().try_fold(blueprint, Blueprint::with_weights)
    }

    /// The trainer's settings.
    pub fn settings(&self) -> Settings {
        fn with<T>(settings: Settings, option: Option<T>, set: fn(Settings, T) -> Settings) -> Settings {
            option.into_iter().fold(settings, set)
        }
        let mut settings = Settings::new().schedule(self.schedule.unwrap_or_default(), self.epoch_count());
        settings = with(settings, self.batch_size, Settings::batch_size);
        settings = with(settings, self.seed, Settings::seed);
        settings = with(settings, self.precision, Settings::precision);
        settings = with(settings, self.optimizer, Settings::optimizer);
        settings = with(settings, self.rate, Settings::rate);
        settings = with(settings, self.momentum, Settings::momentum);
        settings = with(settings, self.weight_decay, Settings::weight_decay);
        settings = with(settings, self.warmup, Settings::warmup);
        settings = with(settings, self.accumulate, Settings::accumulate);
        settings = with(settings, self.crop, Settings::crop);
        settings = with(settings, self.flip, Settings::flip);
        settings = with(settings, self.color_jitter, Settings::color_jitter);
        settings = with(settings, self.mixup, Settings::mixup);
        settings = with(settings, self.label_smoothing, Settings::label_smoothing);
        settings = with(settings, self.balance, Settings::balance);
        with(settings, self.augment, Settings::augment)
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(Settings: self.patience != Some(0), "patience is 0; expected at least 1");
        self.settings().check()
    }

    pub(super) fn epoch_count(&self) -> usize {
        self.epochs.unwrap_or(DEFAULT_EPOCHS)
    }

    /// With paths that mean the same from any working folder.
    pub(super) fn anchored(self) -> Self {
        let anchor = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let is_path = |model: &String| Path::new(model).exists() && !Blueprint::is_built_in(model);
        let model =
            self.model.map(|model| if is_path(&model) { anchor(model.into()).display().to_string() } else { model });
        Self { model, weights: self.weights.map(anchor), data: self.data.map(anchor), ..self }
    }

    fn data(&self, blueprint: &Blueprint, formats: Formats, warn: &mut dyn FnMut(String)) -> Result<Dataset> {
        let open = |path: &PathBuf| Dataset::read(path, blueprint.loss(), self.seed.unwrap_or(0), formats, warn);
        self.data.as_ref().map_or_else(Dataset::sample, open)
    }

    /// The data of a run that goes on. One that began when fewer formats were read goes on without the others.
    pub(super) fn same_data(
        &self,
        blueprint: &Blueprint,
        fingerprint: &str,
        warn: &mut dyn FnMut(String),
    ) -> Result<Dataset> {
        let is_same = |data: &Result<Dataset>| data.as_ref().is_ok_and(|data| data.fingerprint() == fingerprint);
        let data = self.data(blueprint, Formats::All, warn);
        if is_same(&data) {
            return data;
        }
        let earlier = self.data(blueprint, Formats::First, &mut drop);
        if is_same(&earlier) {
            return earlier;
        }
        data.and(Err(error!(Data, "the data has changed since the run began, so it cannot go on")))
    }

    /// What a new run starts from. The defaults are filled in, so that a resumed run never depends on them.
    pub(super) fn begin(&mut self, warn: &mut dyn FnMut(String)) -> Result<(Dataset, Model, Weights)> {
        let blueprint = self.blueprint()?;
        if let Some(loss) = self.loss {
            let own = blueprint.loss();
            ensure!(Settings: loss.classifies() == own.classifies(), "the loss is {loss}, but the model is made for {own}");
        }
        let (data, slowdown) =
            (self.data(&blueprint, Formats::All, warn)?, if blueprint.is_trained() { TRAINED_SLOWDOWN } else { 1.0 });
        let usual = Settings::new();
        let (model, weights, has_new_head) =
            blueprint.fit_head(&data, self.image_size, *self.seed.get_or_insert(usual.seed))?;
        self.model.get_or_insert(DEFAULT_MODEL.into());
        self.epochs.get_or_insert(DEFAULT_EPOCHS);
        self.batch_size.get_or_insert(if data.train().shape() == Some(model.input) { usual.batch_size } else { 32 });
        self.precision.get_or_insert(usual.precision);
        self.rate.get_or_insert(self.optimizer.get_or_insert(usual.optimizer).usual_rate() / slowdown);
        self.head_rate_factor.get_or_insert(if has_new_head { NEW_HEAD_FACTOR } else { 1.0 });
        self.momentum.get_or_insert(usual.momentum);
        self.schedule.get_or_insert_default();
        self.warmup.get_or_insert_default();
        self.accumulate.get_or_insert(usual.accumulate);
        self.augment.get_or_insert(true);
        if self.balance.is_none() && self.loss.unwrap_or(model.loss) != Loss::Dice {
            imbalance(&data).into_iter().for_each(warn);
        }
        Ok((data, model, weights))
    }

    pub(super) fn adjust(&self, model: &mut Model) -> Result<()> {
        model.loss = self.loss.unwrap_or(model.loss);
        model.preprocess = model.framing();
        let heads: Vec<_> = model.heads().iter().map(|head| head.name.clone()).collect();
        for (head, factor) in heads.into_iter().zip(self.head_rate_factor.into_iter().cycle()) {
            model.scale_rate(&head, factor)?;
        }
        self.freeze.iter().flatten().try_for_each(|name| model.freeze(name.trim()))
    }

    /// The stored recipe, which this one may only give more epochs, another patience, or the new place of its data.
    pub(super) fn continuing(self, stored: &Self) -> Result<Self> {
        let (given, kept) =
            (Self { epochs: None, patience: None, data: None, ..self.clone() }.options(), stored.options());
        if let Some((name, value)) = given.iter().find(|(name, value)| kept.get(*name) != Some(value)) {
            let (flag, old) = (name.replace('_', "-"), kept.get(name).map_or("none".into(), Value::to_string));
            return Err(error!(
                Settings,
                "{flag} is {value}, but the run began with {old}; a resumed run keeps its options"
            ));
        }
        let (epochs, patience) = (self.epochs.or(stored.epochs), self.patience.or(stored.patience));
        Ok(Self { epochs, patience, data: self.data.or(stored.data.clone()), ..stored.clone() })
    }

    /// Those that are set.
    pub(super) fn options(&self) -> serde_json::Map<String, Value> {
        let Ok(Value::Object(mut options)) = serde_json::to_value(self) else { return Default::default() };
        options.retain(|_, value| !value.is_null());
        options
    }

    pub(super) fn to_bytes(&self, processes: usize) -> Result<Vec<u8>> {
        Ok((to_json(&File { version: VERSION, processes, options: self.clone() })? + "\n").into())
    }

    pub(super) fn from_bytes(bytes: &[u8], processes: usize) -> Result<Self> {
        let file: File = from_json(bytes, VERSION)?;
        ensure!(Settings: file.processes == processes, "the run began with {} processes, but now has {processes}", file.processes);
        Ok(file.options)
    }
}

/// A warning, if some class is so rare that a model may never predict it.
fn imbalance(data: &Dataset) -> Option<String> {
    let (sizes, has_masks) = (data.train().class_sizes(), data.train().has_masks());
    let present = || sizes.iter().zip(data.classes()).filter(|&(&size, _)| size > 0);
    let ((least, rare), (most, common)) = (present().min()?, present().max()?);
    let unit = if has_masks { "pixels" } else { "pictures" };
    (most / least >= UNEVEN[usize::from(has_masks)]).then(|| {
        format!(
            "the classes are uneven: {rare:?} has {least} {unit} to train on and {common:?} has {most}, so the rare ones \
             may be missed; --balance makes up for that"
        )
    })
}

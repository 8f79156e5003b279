//! timm's `model_args`, and what its families make of them alike.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};
use crate::layer::Layer;

/// These bear only on how timm loads, initialises or regularises a model.
const IDLE: [&str; 16] = [
    "attn_drop_rate",
    "cache_dir",
    "checkpoint_path",
    "drop_block_rate",
    "dynamic_img_size",
    "exportable",
    "fix_init",
    "head_init_scale",
    "no_jit",
    "patch_drop_rate",
    "pos_drop_rate",
    "pretrained",
    "proj_drop_rate",
    "scriptable",
    "weight_init",
    "zero_init_last",
];

/// A JSON object, in which null is as good as nothing.
pub struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let read = |value: Value| Option::deserialize(value).map_err(|cause| error!(Model, "{key}: {cause}"));
        self.0.remove(key).map_or(Ok(None), read)
    }
}

/// The arguments that a family has not yet taken, and what it says about itself.
pub(super) struct Arguments {
    fields: Fields,
    pub side: usize,
    pub pool: String,
}

impl Arguments {
    pub fn new(given: Map<String, Value>) -> Self {
        Self { fields: Fields(given), side: 224, pool: "avg".into() }
    }

    pub fn or<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T> {
        Ok(self.fields.take(key)?.unwrap_or(default))
    }

    /// For an argument whose null turns something off.
    pub fn nullable<T: DeserializeOwned>(&mut self, key: &str, default: Option<T>) -> Result<Option<T>> {
        if self.fields.0.contains_key(key) { self.fields.take(key) } else { Ok(default) }
    }

    pub fn activation(&mut self, default: Layer) -> Result<Layer> {
        let Some(name) = self.fields.take::<String>("act_layer")? else { return Ok(default) };
        Ok(match &*name.to_lowercase() {
            "relu" => Layer::relu(),
            "relu6" => Layer::clipped_relu(6.0),
            "leaky_relu" => Layer::leaky_relu(0.01),
            "elu" => Layer::elu(1.0),
            "gelu" => Layer::gelu(),
            "silu" | "swish" => Layer::silu(),
            "mish" => Layer::mish(),
            "hard_swish" => Layer::hard_swish(),
            "hard_sigmoid" => Layer::hard_sigmoid(1.0 / 6.0),
            "sigmoid" => Layer::sigmoid(),
            "tanh" => Layer::tanh(),
            other => return Err(error!(Model, "act_layer is {other:?}, which Kernite does not have")),
        })
    }

    pub fn global_pool(&mut self) -> Result<Layer> {
        self.pool = self.or("global_pool", self.pool.clone())?;
        match &*self.pool {
            "avg" | "fast" | "fastavg" => Ok(Layer::global_average_pool()),
            "max" | "fastmax" => Ok(Layer::global_max_pool()),
            other => Err(error!(Model, "global_pool is {other:?}; expected avg or max")),
        }
    }

    /// What comes before the classifier.
    pub fn dropout(&mut self) -> Result<Option<Layer>> {
        let probability = self.or("drop_rate", 0.0)?;
        Ok((probability != 0.0).then(|| Layer::dropout(probability)))
    }

    /// What ends the branch of each block, from none at block 0 to `drop_path_rate` at block `last`.
    pub fn stochastic_depth(&mut self, last: usize) -> Result<impl Fn(usize) -> Option<Layer> + use<>> {
        let rate = self.or("drop_path_rate", 0.0)?;
        ensure!(Model: (0.0..=1.0).contains(&rate), "drop_path_rate is {rate}; expected 0 to 1");
        Ok(move |block: usize| {
            (rate > 0.0 && block > 0).then(|| Layer::stochastic_depth(rate * (block as f64 / last as f64)))
        })
    }

    /// Refuses any argument that is left, unless it has the value that `defaults` gives it.
    pub fn finish(&self, defaults: &Value) -> Result<()> {
        let matters = |(key, value): &(&String, &Value)| {
            let is_default = if *key == "features_only" { **value == false } else { defaults[key] == **value };
            !value.is_null() && !IDLE.contains(&key.as_str()) && !is_default
        };
        let unknown = self.fields.0.iter().find(matters);
        unknown.map_or(Ok(()), |(key, value)| Err(error!(Model, "{key} is {value}, which Kernite cannot apply")))
    }
}

/// The nearest multiple of 8, or the next if that is below `least_share` of `channels`.
pub(super) fn rounded(channels: f64, least_share: f64) -> usize {
    let nearest = ((channels + 4.0) as usize / 8 * 8).max(8);
    if (nearest as f64) < least_share * channels { nearest + 8 } else { nearest }
}

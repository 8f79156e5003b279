//! The `config.json` that timm saves beside a model's weights, read in each form that its loader takes.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Model;
use super::description::{Description, heads};
use super::zoo::{Architecture, FAMILIES, Fields};
use crate::data::{Interpolation, Preprocess};
use crate::error::{Result, ensure, error};
use crate::format::Format;
use crate::layer::{Kind, Pair};
use crate::{Array, Shape, Weights, files};

pub(crate) const CONFIG_FILE: &str = "config.json";

const IMAGENET_CLASSES: &str = include_str!("../../data/imagenet-classes.txt");
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];
const MAX_CLASSES: usize = 1 << 20;

pub(super) struct Config {
    pub description: Description,
    /// The first rows of the stored classifier, which the model leaves out.
    label_offset: usize,
    /// The names of the classifier's arrays.
    head: Vec<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of names, or a dictionary from index to name")]
enum Labels {
    Listed(Vec<String>),
    Indexed(BTreeMap<String, String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a list of numbers")]
enum Statistic {
    All(f64),
    Each(Vec<f64>),
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        Format::Json.expect(path)?;
        let text = files::read_text(path)?;
        let fields = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        Self::parse(Fields(fields.map_err(|cause| error!(Model, "not the config of a timm model: {cause}"))?))
    }

    /// Brings stored weights to what the description says.
    pub fn adapt(&self, weights: &mut Weights) -> Result<()> {
        for name in &self.head {
            if self.description.classes.is_empty() {
                // A classifier of no classes, which any data replaces.
                weights.insert(name, Array::new(&[0], Vec::new())?);
            }
            let is_wrapped =
                |full: &str| full.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
            for (name, Array { sizes, values }) in weights.0.iter_mut().filter(|(full, _)| is_wrapped(full)) {
                let offset = self.label_offset;
                let Some(rows) = sizes.first_mut().filter(|_| offset > 0) else { continue };
                ensure!(Model: offset < *rows, "label_offset is {offset}, but {name} has {rows} rows");
                values.drain(..values.len() / *rows * offset);
                *rows -= offset;
            }
        }
        Ok(())
    }

    fn parse(mut top: Fields) -> Result<Self> {
        let architecture: Option<String> = top.take("architecture")?;
        let architecture =
            architecture.ok_or_else(|| error!(Model, "not the config of a timm model: it has no architecture"))?;
        let mut arguments = Fields(top.take("model_args")?.unwrap_or_default());
        let (count, names, noted_pool) = (top.take("num_classes")?, top.take("label_names")?, top.take("global_pool")?);
        // Early releases wrote one flat object.
        let mut pretrained = top.take("pretrained_cfg")?.map_or(top, Fields);

        let built_count = arguments.take("num_classes")?;
        let count = count.or(pretrained.take("num_classes")?).or(built_count).unwrap_or(1000);
        ensure!(Model: count <= MAX_CLASSES, "num_classes is {count}; expected at most {MAX_CLASSES}");
        if let Some(built) = built_count.filter(|&built| built != count) {
            return Err(error!(Model, "model_args: num_classes is {built}, but the weights are for {count}"));
        }
        let names = names.or(pretrained.take("label_names")?).or(pretrained.take("labels")?);

        let (channels, sides) = (arguments.take("in_chans")?, arguments.take::<Pair>("img_size")?);
        let has_pool = arguments.0.get("global_pool").is_some_and(|pool| !pool.is_null());
        let built = Architecture { name: plain_name(&architecture).into(), arguments: arguments.0 };
        let mut network = (built.network().map_err(|error| error.within("model_args"))?)
            .ok_or_else(|| error!(Model, "architecture is {architecture:?}; expected {FAMILIES}"))?;
        // timm builds by its arguments alone, so such a file does not say what the weights were trained with.
        let is_built = |noted: &str| has_pool || noted == network.pool || (noted, &*network.pool) == ("fast", "avg");
        if let Some(noted) = noted_pool.filter(|noted: &String| !is_built(noted)) {
            return Err(error!(
                Model,
                "global_pool is {noted:?}, but model_args lacks it; add it there if it is right"
            ));
        }
        let [usual, height, width]: Shape = pretrained.take("input_size")?.unwrap_or([3, network.side, network.side]);
        let [height, width] = sides.map_or([height, width], |sides| sides.0);
        let input = [channels.unwrap_or(usual), height, width];

        let names_of_arrays = |name: &str| ["weight", "bias"].map(|array| format!("{name}.{array}"));
        let head =
            heads(&mut network.layers).into_iter().filter_map(|(name, _)| name).flat_map(names_of_arrays).collect();
        let description = Description {
            input: Some(input),
            classes: classes(count, names)?,
            preprocess: preprocess(&mut pretrained, input[0])?,
            architecture: Some(built),
            ..Description::of(network.layers)
        };
        Ok(Self { description, label_offset: pretrained.take("label_offset")?.unwrap_or(0), head })
    }
}

impl Model {
    /// The text of a config from which timm builds it, if it began as one of timm's.
    pub(crate) fn timm_config(&self) -> Option<String> {
        let (architecture, preprocess, count) = (self.architecture.as_ref()?, json!(self.preprocess), self.output()[0]);
        let for_each_channel = |key: &str| -> Vec<&Value> {
            preprocess[key].as_array().into_iter().flatten().cycle().take(self.input[0]).collect()
        };
        let pretrained = json!({
            "input_size": self.input,
            "fixed_input_size": self.graph.nodes.iter().any(|node| matches!(node.kind, Kind::PositionEmbedding {})),
            "interpolation": preprocess["interpolation"],
            "crop_pct": preprocess["crop"],
            "crop_mode": if preprocess["squash"] == true { "squash" } else { "center" },
            "mean": for_each_channel("mean"),
            "std": for_each_channel("std"),
            "num_classes": count,
            "classifier": self.heads().iter().map(|head| &head.name).collect::<Vec<_>>(),
        });
        let config = json!({
            "architecture": architecture.name,
            "num_classes": count,
            "label_names": (0..count).map(|index| self.class(index)).collect::<Vec<_>>(),
            "model_args": architecture.arguments,
            "pretrained_cfg": pretrained,
        });
        Some(format!("{config:#}\n"))
    }
}

/// Whether the file is the config of a timm model, and so no user's own.
pub(crate) fn is_config(path: &Path) -> bool {
    let fields = files::read_text(path).ok().and_then(|text| serde_json::from_str::<Value>(&text).ok());
    fields.is_some_and(|fields| fields["architecture"].is_string() && fields["pretrained_cfg"].is_object())
}

/// Without the tag of its weights, or their maker's name, which early releases put first.
fn plain_name(architecture: &str) -> &str {
    let name = architecture.split('.').next().unwrap_or_default();
    let gluon = || name.strip_prefix("gluon_")?.strip_suffix("_v1b");
    ["tv_", "ssl_", "swsl_"].iter().find_map(|maker| name.strip_prefix(maker)).or_else(gluon).unwrap_or(name)
}

/// timm itself takes a thousand unnamed classes to be ImageNet's.
pub(crate) fn imagenet_classes(count: usize) -> Option<Vec<String>> {
    (count == 1000).then(|| IMAGENET_CLASSES.lines().map(String::from).collect())
}

/// What timm does where a config says nothing.
pub(crate) fn imagenet_preprocess(channels: usize) -> Result<Preprocess> {
    preprocess(&mut Fields(Default::default()), channels)
}

fn classes(count: usize, names: Option<Labels>) -> Result<Vec<String>> {
    let named: Vec<_> = match names {
        Some(Labels::Listed(names)) => names.into_iter().enumerate().collect(),
        Some(Labels::Indexed(names)) => {
            let indexed = |(key, name): (String, String)| {
                let index = key.trim().parse();
                Ok((index.map_err(|_| error!(Model, "label_names has the key {key:?}; expected an index"))?, name))
            };
            names.into_iter().map(indexed).collect::<Result<_>>()?
        }
        None => Vec::new(),
    };
    if let Some(classes) = imagenet_classes(count).filter(|_| named.is_empty()) {
        return Ok(classes);
    }
    let mut classes: Vec<_> = (0..count).map(|index| index.to_string()).collect();
    for (index, name) in named.into_iter().filter(|_| count > 0) {
        ensure!(Model: index < count, "label_names names class {index}, but num_classes is {count}");
        classes[index] = name;
    }
    Ok(classes)
}

fn preprocess(pretrained: &mut Fields, channels: usize) -> Result<Preprocess> {
    let [mean, std] = [("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)].map(|(key, usual)| {
        Ok::<_, crate::Error>(match pretrained.take(key)?.unwrap_or(Statistic::Each(usual.into())) {
            Statistic::All(value) => vec![value],
            Statistic::Each(values) if values.len() == channels || values.is_empty() => values,
            Statistic::Each(values) => vec![values.iter().sum::<f64>() / values.len() as f64],
        })
    });
    let filter = match pretrained.take::<String>("interpolation")?.as_deref() {
        None | Some("") => Interpolation::Bicubic,
        Some(name) => name.parse().map_err(|cause| error!(Model, "{cause}"))?,
    };
    let crop = pretrained.take("crop_pct")?.unwrap_or(0.875);
    ensure!(Model: (0.01..=1.0).contains(&crop), "crop_pct is {crop}; expected 0.01 to 1");
    let mode: String = pretrained.take("crop_mode")?.unwrap_or_default();
    ensure!(Model: ["", "center", "squash"].contains(&&*mode), "crop_mode is {mode:?}; expected center or squash");
    Ok(Preprocess::new().normalise(&mean?, &std?).crop(crop).interpolation(filter).squash(mode == "squash"))
}

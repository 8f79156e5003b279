//! The `config.json` that timm saves beside a model's weights, in each form that its loader takes.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::description::Description;
use super::zoo::ResNet;
use crate::data::{Interpolation, Preprocess};
use crate::error::{Result, ensure, error};
use crate::format::Format;
use crate::layer::Layer;
use crate::{Array, Shape, Weights, files};

pub(super) const CONFIG_FILE: &str = "config.json";

const IMAGENET_CLASSES: &str = include_str!("../../data/imagenet-classes.txt");
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];
const MAX_CLASSES: usize = 1 << 20;

pub(super) struct Config {
    pub description: Description,
    /// The first rows of the stored classifier, which the model leaves out.
    label_offset: usize,
}

/// A JSON object, in which null is as good as nothing.
struct Fields(Map<String, Value>);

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

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let read = |value: Value| Option::deserialize(value).map_err(|cause| error!(Model, "{key}: {cause}"));
        self.0.remove(key).map_or(Ok(None), read)
    }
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
        for name in ["fc.weight", "fc.bias"] {
            if self.description.classes.is_empty() {
                // A classifier of no classes, which any data replaces.
                weights.insert(name, Array::new(&[0], Vec::new())?);
            }
            for (name, Array { sizes, values }) in weights.0.iter_mut().filter(|(full, _)| full.ends_with(name)) {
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
        let mut resnet = ResNet::named(plain_name(&architecture))
            .ok_or_else(|| error!(Model, "architecture is {architecture:?}; expected resnet18, 34, 50, 101 or 152"))?;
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

        let mut input: Shape = pretrained.take("input_size")?.unwrap_or([3, 224, 224]);
        input[0] = arguments.take("in_chans")?.unwrap_or(input[0]);
        let pool = arguments.take("global_pool")?;
        // timm builds by its arguments alone, so such a file does not say what the weights were trained with.
        if let Some(noted) = noted_pool.filter(|noted: &String| pool.is_none() && !["avg", "fast"].contains(&&**noted))
        {
            return Err(error!(
                Model,
                "global_pool is {noted:?}, but model_args lacks it; add it there if it is right"
            ));
        }
        apply(arguments, pool, &mut resnet).map_err(|error| error.within("model_args"))?;

        let (classes, preprocess) = (classes(count, names)?, preprocess(&mut pretrained, input[0])?);
        let description = Description { input: Some(input), classes, preprocess, ..Description::of(resnet.layers()) };
        Ok(Self { description, label_offset: pretrained.take("label_offset")?.unwrap_or(0) })
    }
}

/// Without the tag of its weights, or their maker's name, which early releases put first.
fn plain_name(architecture: &str) -> &str {
    let name = architecture.split('.').next().unwrap_or_default();
    let gluon = || name.strip_prefix("gluon_")?.strip_suffix("_v1b");
    ["tv_", "ssl_", "swsl_"].iter().find_map(|maker| name.strip_prefix(maker)).or_else(gluon).unwrap_or(name)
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
    if named.is_empty() && count == 1000 {
        // timm itself takes a thousand unnamed classes to be ImageNet's.
        return Ok(IMAGENET_CLASSES.lines().map(String::from).collect());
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

/// Applies the arguments of timm's `ResNet`, and refuses any other that could change an answer.
fn apply(mut arguments: Fields, pool: Option<String>, resnet: &mut ResNet) -> Result<()> {
    resnet.depths = arguments.take("layers")?.unwrap_or(resnet.depths);
    resnet.widths = arguments.take("channels")?.unwrap_or(resnet.widths);
    resnet.dropout = arguments.take("drop_rate")?.unwrap_or(resnet.dropout);
    resnet.output_stride = arguments.take("output_stride")?.unwrap_or(resnet.output_stride);
    let stride = resnet.output_stride;
    ensure!(Model: [8, 16, 32].contains(&stride), "output_stride is {stride}; expected 8, 16 or 32");
    if let Some(bottleneck) = &mut resnet.bottleneck {
        bottleneck.groups = arguments.take("cardinality")?.unwrap_or(bottleneck.groups);
        bottleneck.group_width = arguments.take("base_width")?.unwrap_or(bottleneck.group_width);
    }
    resnet.pool = match pool.as_deref() {
        None | Some("avg" | "fast" | "fastavg") => Layer::global_average_pool(),
        Some("max" | "fastmax") => Layer::global_max_pool(),
        Some(other) => return Err(error!(Model, "global_pool is {other:?}; expected avg or max")),
    };
    resnet.activation = match arguments.take::<String>("act_layer")?.map(|name| name.to_lowercase()).as_deref() {
        None | Some("relu") => Layer::relu(),
        Some("relu6") => Layer::clipped_relu(6.0),
        Some("leaky_relu") => Layer::leaky_relu(0.01),
        Some("elu") => Layer::elu(1.0),
        Some("gelu") => Layer::gelu(),
        Some("silu" | "swish") => Layer::silu(),
        Some("mish") => Layer::mish(),
        Some("hard_swish") => Layer::hard_swish(),
        Some("hard_sigmoid") => Layer::hard_sigmoid(1.0 / 6.0),
        Some("sigmoid") => Layer::sigmoid(),
        Some("tanh") => Layer::tanh(),
        Some(other) => return Err(error!(Model, "act_layer is {other:?}, which Kernite does not have")),
    };

    // These bear only on how timm loads, initialises or regularises the model.
    let idle = [
        "cache_dir",
        "checkpoint_path",
        "drop_block_rate",
        "drop_path_rate",
        "exportable",
        "no_jit",
        "pretrained",
        "scriptable",
        "zero_init_last",
    ];
    let defaults = json!({
        "avg_down": false, "base_width": 64, "block_args": {}, "block_reduce_first": 1, "cardinality": 1,
        "down_kernel_size": 1, "features_only": false, "norm_layer": "batchnorm2d", "replace_stem_pool": false,
        "stem_type": "", "stem_width": 64,
    });
    let matters =
        |(key, value): &(String, Value)| !value.is_null() && !idle.contains(&&**key) && defaults[key] != *value;
    let unknown = arguments.0.into_iter().find(matters);
    unknown.map_or(Ok(()), |(key, value)| Err(error!(Model, "{key} is {value}, which Kernite cannot apply")))
}

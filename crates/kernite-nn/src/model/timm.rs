//! The `config.json` that timm saves beside a model's weights.

use std::path::Path;

use serde::Deserialize;

use super::blueprint::{Blueprint, Layers};
use super::zoo;
use crate::error::{Result, ensure, error};
use crate::{Interpolation, Preprocess, Shape, files};

pub(super) const CONFIG_FILE: &str = "config.json";

const IMAGENET_CLASSES: &str = include_str!("../../data/imagenet-classes.txt");
const MAX_CLASSES: usize = 1 << 20;

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: usize,
    label_names: Option<Vec<String>>,
    global_pool: Option<String>,
    pretrained_cfg: Pictures,
}

#[derive(Deserialize)]
struct Pictures {
    input_size: Shape,
    interpolation: Interpolation,
    crop_pct: f64,
    crop_mode: Option<String>,
    mean: Vec<f64>,
    std: Vec<f64>,
}

pub(super) fn read(path: &Path) -> Result<Blueprint> {
    parse(&files::read_text(path)?).map_err(|error| error.within(path.display()))
}

fn parse(text: &str) -> Result<Blueprint> {
    let Config { architecture, num_classes, label_names, global_pool, pretrained_cfg } =
        serde_json::from_str(text).map_err(|cause| error!(Model, "not the config of a timm model: {cause}"))?;
    let Pictures { input_size, interpolation, crop_pct, crop_mode, mean, std } = pretrained_cfg;
    let layers = zoo::resnet(&architecture)
        .ok_or_else(|| error!(Model, "architecture is {architecture:?}; expected resnet18, 34, 50, 101 or 152"))?;
    for (name, value, expected) in [("crop_mode", crop_mode, "center"), ("global_pool", global_pool, "avg")] {
        let value = value.as_deref().unwrap_or(expected);
        ensure!(Model: value == expected, "{name} is {value:?}; expected {expected:?}");
    }
    ensure!(Model: (1..=MAX_CLASSES).contains(&num_classes), "num_classes is {num_classes}; expected 1 to {MAX_CLASSES}");
    let classes = label_names.unwrap_or_else(|| match num_classes {
        // timm itself takes a thousand unnamed classes to be ImageNet's.
        1000 => IMAGENET_CLASSES.lines().map(String::from).collect(),
        _ => (0..num_classes).map(|index| index.to_string()).collect(),
    });
    let preprocess = Preprocess::new().normalise(&mean, &std).crop(crop_pct).interpolation(interpolation);
    Ok(Blueprint { input: Some(input_size), classes, preprocess, ..Blueprint::of(Layers::Listed(layers)) })
}

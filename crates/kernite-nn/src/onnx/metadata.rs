//! The entries of an ONNX file's metadata that say how to use it on pictures.

use std::collections::BTreeMap;

use kernite::{Device, View, ViewMut};
use kernite_onnx::proto::StringStringEntryProto;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::error::{Result, ensure, error};
use crate::layer::{Custom, Layer};
use crate::model::{imagenet_classes, imagenet_preprocess};
use crate::{Loss, Model, Shape};

const VERSION: u64 = 1;
const VERSION_KEY: &str = "kernite.version";
const CLASSES_KEY: &str = "kernite.classes";
const PREPROCESS_KEY: &str = "kernite.preprocess";
const LOSS_KEY: &str = "kernite.loss";

/// Each value is JSON.
pub(super) fn entries(model: &Model) -> Vec<StringStringEntryProto> {
    let classes = Vec::from_iter((0..model.class_count()).map(|index| model.class(index)));
    let values = [
        (VERSION_KEY, json!(VERSION)),
        (CLASSES_KEY, json!(classes)),
        (PREPROCESS_KEY, json!(model.framing())),
        (LOSS_KEY, json!(model.loss)),
    ];
    values.map(|(key, value)| StringStringEntryProto { key: key.into(), value: value.to_string() }).into()
}

/// A model that has a file's shapes, classes and preprocessing, and one layer that stands for its graph.
pub(crate) fn described(
    entries: &BTreeMap<String, String>,
    [input, output]: [Shape; 2],
    warn: &mut dyn FnMut(String),
) -> Result<Model> {
    let version = entry(entries, VERSION_KEY)?.unwrap_or(VERSION);
    ensure!(Model: version == VERSION, "{VERSION_KEY} is {version}, but this release reads version {VERSION}");
    let loss: Loss = entry(entries, LOSS_KEY)?.unwrap_or_default();
    let preprocess = match entry(entries, PREPROCESS_KEY)? {
        Some(preprocess) => preprocess,
        None => {
            warn(format!(
                "the model has no {PREPROCESS_KEY} in its metadata, so pictures are prepared as for ImageNet"
            ));
            imagenet_preprocess(input[0])?
        }
    };
    let model = Model::new(input, [Layer::custom(Opaque(output)).named("onnx")])?.with_loss(loss);
    let model = model.with_preprocess(preprocess).map_err(|error| error.within(PREPROCESS_KEY))?;
    let classes = entry(entries, CLASSES_KEY)?.or_else(|| imagenet_classes(output[0])).unwrap_or_default();
    if loss.classifies() { model.with_classes(classes).map_err(|error| error.within(CLASSES_KEY)) } else { Ok(model) }
}

fn entry<T: DeserializeOwned>(entries: &BTreeMap<String, String>, key: &str) -> Result<Option<T>> {
    let read = |text: &String| serde_json::from_str(text).map_err(|cause| error!(Model, "{key}: {cause}"));
    entries.get(key).map(read).transpose()
}

/// A graph that only its session can run, with the shape of its output.
#[derive(Debug)]
struct Opaque(Shape);

impl Custom for Opaque {
    fn output(&self, _: Shape) -> Result<Shape> {
        Ok(self.0)
    }

    fn forward(&self, _: &Device, _: View<'_>, _: &[View<'_>], _: ViewMut<'_>) -> Result<()> {
        Err(error!(Model, "a model from an ONNX file runs only in the predictor that read it"))
    }

    fn backward(
        &self,
        device: &Device,
        x: View,
        parameters: &[View],
        _: View,
        dx: ViewMut,
        _: Vec<ViewMut>,
    ) -> Result<()> {
        self.forward(device, x, parameters, dx)
    }
}

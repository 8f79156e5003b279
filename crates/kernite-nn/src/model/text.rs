//! A model's description as TOML.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::Model;
use super::description::Description;
use super::unroll::Scope;
use crate::error::{Result, ensure, error};
use crate::layer::{Kind, Layer, Tuning};
use crate::settings::keyword;
use crate::{Loss, Preprocess};

const VERSION: i64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<i64>,
    input: Option<Vec<usize>>,
    #[serde(default)]
    loss: Loss,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    classes: Vec<String>,
    #[serde(default)]
    preprocess: Preprocess,
    layers: Vec<Table>,
}

pub(super) fn read(text: &str) -> Result<Description> {
    let table: Table = text.parse().map_err(|cause: toml::de::Error| {
        let line =
            cause.span().map_or(1, |span| 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
        error!(Model, "line {line}: {}", cause.message())
    })?;
    let version = table.get("version").and_then(Value::as_integer).unwrap_or(VERSION);
    ensure!(Model: version == VERSION, "version is {version}, but this release reads version {VERSION}");
    let File { input, loss, classes, preprocess, layers, .. } = typed(table.into())?;
    let input = input.map(<[usize; 3]>::try_from).transpose();
    let input = input.map_err(|input| error!(Model, "input is {input:?}; expected [channels, height, width]"))?;
    Ok(Description { input, loss, classes, preprocess, ..Description::of(read_layers(layers, &Scope::default())?) })
}

impl Model {
    /// The text of a model file, which cannot hold a custom layer. It leaves out `freeze` and `scale_rate`.
    pub fn to_toml(&self) -> Result<String> {
        let file = File {
            version: Some(VERSION),
            input: Some(self.input.into()),
            loss: self.loss,
            classes: self.classes.clone(),
            preprocess: self.preprocess.clone(),
            layers: write_layers(&self.layers)?,
        };
        toml::to_string(&file).map_err(|cause| error!(Model, "{cause}"))
    }
}

fn typed<T: DeserializeOwned>(value: Value) -> Result<T> {
    value.try_into().map_err(|cause| {
        let replacements = [
            ("variant", "type"),
            ("field", "key"),
            ("usize", "a whole number, 0 or more"),
            ("i64", "a whole number"),
            ("f64", "a number"),
        ];
        let plain = replacements
            .iter()
            .fold(cause.to_string(), |text, (term, plain)| text.replace(&format!(" {term}"), &format!(" {plain}")));
        error!(Model, "{plain}")
    })
}

/// Removes a key that any layer may have.
fn take<T: DeserializeOwned>(table: &mut Table, key: &str) -> Result<Option<T>> {
    table.remove(key).map(typed).transpose().map_err(|error| error.within(key))
}

fn read_layers(tables: Vec<Table>, scope: &Scope) -> Result<Vec<Layer>> {
    let read = |(position, mut table): (usize, Table)| {
        let name = scope.name(table.get("name").and_then(Value::as_str), position);
        let (mut layer, lists) = read_layer(&mut table).map_err(|error| error.within(format_args!("layer {name}")))?;
        let (mut lists, is_named) = (lists.into_iter(), layer.name.is_some());
        if let Kind::Residual { body, shortcut } = &mut layer.kind {
            for (layers, label) in [(body, "body"), (shortcut, "shortcut")] {
                *layers = read_layers(lists.next().unwrap_or_default(), &scope.branch(&name, true, label))?;
            }
        } else if let Some(branches) = layer.kind.branches() {
            let read = |(index, list)| read_layers(list, &scope.branch(&name, is_named, index));
            *branches = lists.enumerate().map(read).collect::<Result<_>>()?;
        }
        Ok(layer)
    };
    tables.into_iter().enumerate().map(read).collect()
}

/// A layer, and the tables of each of its branches.
fn read_layer(table: &mut Table) -> Result<(Layer, Vec<Vec<Table>>)> {
    let kind = keyword(&take::<String>(table, "type")?.ok_or_else(|| error!(Model, "type is missing"))?);
    let name = take(table, "name")?;
    let tuning = Tuning {
        optimizer: take(table, "optimizer")?,
        rate_factor: take(table, "rate_factor")?,
        frozen: take(table, "frozen")?,
    };
    let branches = match kind.as_str() {
        "residual" => vec![
            take(table, "body")?.ok_or_else(|| error!(Model, "body is missing"))?,
            take(table, "shortcut")?.unwrap_or_default(),
        ],
        "concat" | "sum" | "product" => take(table, "branches")?.ok_or_else(|| error!(Model, "branches is missing"))?,
        _ => Vec::new(),
    };
    let kind = typed(Table::from_iter([(kind, std::mem::take(table).into())]).into())?;
    Ok((Layer { kind, name, tuning }, branches))
}

fn write_layers(layers: &[Layer]) -> Result<Vec<Table>> {
    let write = |layer: &Layer| {
        let (kind, fields) =
            layer.kind.fields().ok_or_else(|| error!(Model, "a model file cannot hold a custom layer"))?;
        let mut table = Table::from_iter([("type".into(), kind.into())]);
        table.extend(layer.name.clone().map(|name| ("name".into(), name.into())));
        table.extend(fields.into_iter().chain(Table::try_from(layer.tuning).unwrap_or_default()));
        if let Kind::Residual { body, shortcut } = &layer.kind {
            table.insert("body".into(), write_layers(body)?.into());
            table.insert("shortcut".into(), write_layers(shortcut)?.into());
        } else if let Kind::Concat { branches } | Kind::Sum { branches, .. } | Kind::Product { branches } = &layer.kind
        {
            let branches = branches.iter().map(|branch| write_layers(branch));
            table.insert("branches".into(), branches.collect::<Result<Vec<_>>>()?.into());
        }
        Ok(table)
    };
    layers.iter().map(write).collect()
}

//! The settings of both models, as a TOML file.

use std::io::Read;
use std::path::Path;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, failure, require};
use crate::kernels::MOST_STEPS;
use crate::model::Model;
use crate::{field, lif};

/// Version 1 lacks only `model`, `seed`, `steps` and `[drive]`, so it reads as this one does.
const VERSION: u32 = 2;
const MOST_BYTES: u64 = 1 << 20;

/// Every parameter of both models. A file names only what it changes.
///
/// ```
/// let config: kernite_cells::Config = "seed = 7\n[cuba.dynamics]\nrefractory_ms = 2".parse()?;
/// assert_eq!((config.cuba.dynamics.refractory_ms, config.cuba.cells, config.seed()), (2.0, 4000, Some(7)));
/// # Ok::<(), kernite_cells::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    model: Option<Model>,
    seed: Option<u64>,
    steps: Option<usize>,
    /// The table `[field]`.
    pub field: field::Settings,
    /// The table `[cuba]`.
    pub cuba: lif::Cuba,
    drive: lif::Drive,
    #[serde(skip)]
    subject: Subject,
}

/// The one model whose tables a file has. It says how the settings were written, so it makes no two differ.
#[derive(Clone, Copy, Debug, Default)]
struct Subject(Option<Model>);

impl PartialEq for Subject {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// What a file of any version has at its top.
#[derive(Deserialize)]
struct Outline {
    version: Option<u32>,
    field: Option<IgnoredAny>,
    cuba: Option<IgnoredAny>,
    drive: Option<IgnoredAny>,
}

impl Default for Config {
    fn default() -> Self {
        let (model, seed, steps, field, cuba, drive, subject) = Default::default();
        Self { version: VERSION, model, seed, steps, field, cuba, drive, subject }
    }
}

impl Config {
    /// Reads a TOML file of at most 1 MiB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut text) = (path.as_ref(), String::new());
        let read = std::fs::File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text));
        let bytes = read.map_err(|cause| failure!(Io, "cannot read {}: {cause}", path.display()))?;
        require!(bytes as u64 <= MOST_BYTES, "{} is larger than the limit of 1 MiB", path.display());
        text.parse().map_err(|cause| failure!(Settings, "{}: {cause}", path.display()))
    }

    /// The model to run: `asked`, or else the file's `model`, or else the only one that the file has tables for.
    ///
    /// It is an error if none is known, or if the run would ignore every table of the file.
    pub fn model(&self, asked: Option<Model>) -> Result<Model> {
        let model = asked.or(self.model).or(self.subject.0);
        let model = model.ok_or_else(|| failure!(Settings, "no model is named; pass --model field or --model cuba"))?;
        let (name, subject) = (model.name(), self.subject.0.unwrap_or(model).name());
        require!(name == subject, "the settings are all for {subject}, so the model {name} would ignore them");
        Ok(model)
    }

    /// The file's `seed`.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The file's `steps`.
    pub fn steps(&self) -> Option<usize> {
        self.steps
    }

    /// The table `[drive]`, which is for the cells of `[cuba]`.
    pub fn drive(&self) -> &lif::Drive {
        &self.drive
    }

    /// The same, to change.
    pub fn drive_mut(&mut self) -> &mut lif::Drive {
        &mut self.drive
    }

    /// The file that repeats a run. One that has not begun has no length to repeat.
    pub(crate) fn to_toml(&self, model: Model, seed: u64, steps: usize) -> Result<String> {
        let (model, seed, steps) = (Some(model), Some(seed), Some(steps).filter(|&steps| steps > 0));
        toml::to_string(&Self { version: VERSION, model, seed, steps, ..self.clone() })
            .map_err(|cause| failure!(Settings, "the settings have no TOML form: {cause}"))
    }
}

impl std::str::FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Outline { version, field, cuba, drive } = parse(text)?;
        let version = version.unwrap_or(VERSION);
        require!((1..=VERSION).contains(&version), "version is {version}; this release reads 1 to {VERSION}");
        let subject = Subject(match (field, cuba.or(drive)) {
            (Some(_), None) => Some(Model::Field),
            (None, Some(_)) => Some(Model::Cuba),
            _ => None,
        });
        let config = Self { version: VERSION, subject, ..parse(text)? };
        config.field.check().and(config.cuba.check()).and(config.drive.check_with(&config.cuba.dynamics))?;
        config.steps.map_or(Ok(()), check_steps).map(|()| config)
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        failure!(Settings, "line {line}: {}", error.message().trim().replace('\n', "; "))
    })
}

pub(crate) fn check_steps(steps: usize) -> Result {
    require!((1..=MOST_STEPS).contains(&steps), "steps is {steps}; expected 1 to {MOST_STEPS}");
    Ok(())
}

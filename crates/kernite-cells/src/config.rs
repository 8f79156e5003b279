//! The settings of both models, as a TOML file.

use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Result, failure, require};
use crate::{field, lif};

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 1 << 20;

/// Defines settings with public fields, each with a default that a file may leave out.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }
    };
}

/// As `settings!`, for numbers that each have a range, which `check` enforces.
macro_rules! constants {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident = $default:expr, $range:expr;)+ }) => {
        $crate::config::settings!($(#[$doc])* $name { $($(#[$field_doc])* $field: f64 = $default,)+ });

        impl $name {
            pub(crate) fn check(&self) -> $crate::Result {
                $($crate::error::within(stringify!($field), self.$field, $range)?;)+
                Ok(())
            }
        }
    };
}

pub(crate) use {constants, settings};

/// Wide enough for any model, and narrow enough that f32 holds its products.
pub(crate) const ANY: std::ops::RangeInclusive<f64> = -1e6..=1e6;
pub(crate) const POSITIVE: std::ops::RangeInclusive<f64> = 1e-6..=1e6;

/// Every parameter of both models. A file names only what it changes.
///
/// ```
/// let config: kernite_cells::Config = "[cuba.dynamics]\nrefractory_ms = 2".parse()?;
/// assert_eq!((config.cuba.dynamics.refractory_ms, config.cuba.cells), (2.0, 4000));
/// # Ok::<(), kernite_cells::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    /// The table `[field]`.
    pub field: field::Settings,
    /// The table `[cuba]`.
    pub cuba: lif::Cuba,
}

impl Default for Config {
    fn default() -> Self {
        Self { version: VERSION, field: field::Settings::default(), cuba: lif::Cuba::default() }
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

    pub(crate) fn to_toml(&self) -> Result<String> {
        toml::to_string(self).map_err(|cause| failure!(Settings, "the settings have no TOML form: {cause}"))
    }
}

impl std::str::FromStr for Config {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text).map_err(|error| {
            let start = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
            failure!(Settings, "line {line}: {}", error.message().trim().replace('\n', "; "))
        })?;
        require!(config.version == VERSION, "version is {}; this release reads {VERSION}", config.version);
        config.field.check().and(config.cuba.check()).map(|()| config)
    }
}

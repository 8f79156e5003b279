//! The models by name.

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result, failure};

/// A model with a table in the [`Config`](crate::Config).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Model {
    /// A [grown](crate::field::Field::grow) field.
    Field,
    /// The [CUBA](crate::lif::Lif::cuba) network.
    Cuba,
}

impl Model {
    /// The length of a run unless the user gives one.
    pub fn usual_steps(self) -> usize {
        if self == Self::Field { 1_000 } else { 10_000 }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Field => "field",
            Self::Cuba => "cuba",
        }
    }
}

impl std::str::FromStr for Model {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().as_str() {
            "field" => Ok(Self::Field),
            "cuba" => Ok(Self::Cuba),
            _ => Err(failure!(Settings, "unknown model {text:?}; expected field or cuba")),
        }
    }
}

impl<'de> Deserialize<'de> for Model {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

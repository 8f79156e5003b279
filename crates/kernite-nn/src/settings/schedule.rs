//! How the rate changes over a run.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::keyword;
use crate::error::{Error, Result, error};

/// How the rate changes over a run. It prints as, and parses from, `constant`, `cosine`, `linear` or `step:EPOCHS:FACTOR`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Schedule {
    /// It does not.
    #[default]
    Constant,
    /// Along half a cosine wave, to 0 at the end of the last epoch.
    Cosine,
    /// Along a straight line, to 0 at the end of the last epoch.
    Linear,
    /// By a factor at fixed intervals.
    Step {
        /// The interval.
        epochs: usize,
        /// The factor.
        factor: f64,
    },
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant => f.write_str("constant"),
            Self::Cosine => f.write_str("cosine"),
            Self::Linear => f.write_str("linear"),
            Self::Step { epochs, factor } => write!(f, "step:{epochs}:{factor}"),
        }
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let step = |epochs: &str, factor: &str| {
            Some(Self::Step { epochs: epochs.parse().ok()?, factor: factor.parse().ok()? })
        };
        let schedule = match keyword(text).split(':').collect::<Vec<_>>()[..] {
            ["constant"] => Some(Self::Constant),
            ["cosine"] => Some(Self::Cosine),
            ["linear"] => Some(Self::Linear),
            ["step", epochs, factor] => step(epochs, factor),
            _ => None,
        };
        schedule.ok_or_else(|| {
            error!(Settings, "unknown schedule {text:?}; expected constant, cosine, linear or step:EPOCHS:FACTOR")
        })
    }
}

impl From<Schedule> for String {
    fn from(schedule: Schedule) -> Self {
        schedule.to_string()
    }
}

impl TryFrom<String> for Schedule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

//! The one error type.

use std::fmt;

/// The result of every call that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an edge is out of range, or makes the potentials diverge.
    Settings,
    /// The network or its record does not fit in memory.
    TooLarge,
    /// Reading or writing a file failed.
    Io,
    /// The device failed or refused an operation.
    Device,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    pub(crate) kind: ErrorKind,
    pub(crate) message: String,
}

impl Error {
    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<kernite::Error> for Error {
    fn from(error: kernite::Error) -> Self {
        let is_full = error.kind() == kernite::ErrorKind::OutOfMemory;
        Self { kind: if is_full { ErrorKind::TooLarge } else { ErrorKind::Device }, message: error.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

macro_rules! failure {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error { kind: $crate::error::ErrorKind::$kind, message: format!($($message)+) }
    };
}

/// Fails, for a reason of the settings, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::failure!(Settings, $($message)+)),
        }
    };
}

pub(crate) use {failure, require};

/// Checks that the setting `name` lies in `range`, which no NaN does.
pub(crate) fn within(name: &str, value: f64, range: std::ops::RangeInclusive<f64>) -> Result {
    require!(range.contains(&value), "{name} is {value}; expected {:?} to {:?}", range.start(), range.end());
    Ok(())
}

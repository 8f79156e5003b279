//! The one error type.

use std::fmt;
use std::path::Path;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The layers do not fit each other, or the weights do not fit the layers.
    Model,
    /// The examples are damaged, or do not fit the model.
    Data,
    /// A setting is out of range, or at odds with the run that it continues.
    Settings,
    /// Reading, writing or downloading a file failed.
    Io,
    /// The device failed or refused an operation.
    Device,
    /// The loss or a weight is no longer a number.
    Diverged,
}

/// A failure, with a one-line message that names its cause.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of a [custom layer](crate::layer::Custom) or of [`Peers`](crate::Peers).
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let lines = message.to_string();
        Self { kind, message: lines.lines().map(str::trim).collect::<Vec<_>>().join(" ") }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says which file or layer the failure is in.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {self}"))
    }

    /// Says what to do about it.
    pub(crate) fn advising(self, advice: &str) -> Self {
        Self::new(self.kind, format_args!("{self}; {advice}"))
    }

    /// Says which file has the faulty contents. A failure to read it says so already.
    pub(crate) fn in_file(self, file: impl fmt::Display) -> Self {
        if self.kind == ErrorKind::Io { self } else { self.within(file) }
    }
}

impl From<kernite::Error> for Error {
    fn from(error: kernite::Error) -> Self {
        Self::new(ErrorKind::Device, error)
    }
}

impl From<kernite_onnx::Error> for Error {
    fn from(error: kernite_onnx::Error) -> Self {
        let kind = match error.kind() {
            kernite::ErrorKind::InvalidArgument | kernite::ErrorKind::Unsupported => ErrorKind::Model,
            kernite::ErrorKind::Io => ErrorKind::Io,
            _ => ErrorKind::Device,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// For `map_err`: the failure to do `action` to `path`.
pub(crate) fn cannot<E: fmt::Display>(action: &str, path: &Path) -> impl Fn(E) -> Error {
    move |cause| Error::new(ErrorKind::Io, format_args!("cannot {action} {}: {cause}", path.display()))
}

/// An [`Error`] of the named kind, from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an error of the named kind unless the condition holds.
macro_rules! ensure {
    ($kind:ident: $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($kind, $($message)+)),
        }
    };
}

pub(crate) use {ensure, error};

//! The one error type.

use std::fmt;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A parameter is out of range, or the operands do not fit each other.
    InvalidArgument,
    /// The request makes sense, but this element type, algorithm or device cannot serve it.
    Unsupported,
    /// The device, or the driver that it needs, is not there.
    DeviceUnavailable,
    /// The device has no room for an allocation. It is still usable.
    OutOfMemory,
    /// A kernel did not compile. The message holds the compiler's.
    Compilation,
    /// The driver reported a failure.
    Driver,
    /// Reading or writing a file failed.
    Io,
}

/// A failure, with a message that names the parameter, its value and what was expected.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into() }
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print this form, so it reads as a sentence too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] of the named kind, from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an error unless the condition holds: `InvalidArgument`, or the kind that comes first.
macro_rules! ensure {
    ($kind:ident: $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($kind, $($message)+)),
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::ensure!(InvalidArgument: $condition, $($message)+)
    };
}

pub(crate) use {ensure, error};

//! The one error type.

use std::fmt;

use kernite::ErrorKind;

/// The result of every call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message that names the node or the input and the cause.
#[derive(Clone)]
pub struct Error {
    /// `None` never reaches a caller: see [`Error::pending`].
    kind: Option<ErrorKind>,
    message: Box<str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind: Some(kind), message: message.into().into() }
    }

    /// Says that an operator needs values that the steps before it have yet to compute.
    pub(crate) fn pending() -> Self {
        Self { kind: None, message: "a value is needed before it is computed".into() }
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.kind.is_none()
    }

    /// The same failure, with the place where it happened in front.
    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message).into(), ..self }
    }

    /// The class of the failure. A malformed model is an `InvalidArgument`.
    pub fn kind(&self) -> ErrorKind {
        self.kind.unwrap_or(ErrorKind::Unsupported)
    }
}

impl From<kernite::Error> for Error {
    fn from(error: kernite::Error) -> Self {
        Self::new(error.kind(), error.to_string())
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
        write!(f, "{:?}: {}", self.kind(), self.message)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] from a format string: `InvalidArgument`, or the kind that comes first.
macro_rules! error {
    ($kind:ident: $($message:tt)+) => {
        $crate::error::Error::new(kernite::ErrorKind::$kind, format!($($message)+))
    };
    ($($message:tt)+) => {
        $crate::error::error!(InvalidArgument: $($message)+)
    };
}

/// Returns such an error unless the condition holds.
macro_rules! ensure {
    ($kind:ident: $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error::error!($kind: $($message)+)),
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::error::ensure!(InvalidArgument: $condition, $($message)+)
    };
}

pub(crate) use {ensure, error};

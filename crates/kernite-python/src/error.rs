//! Kernite's errors as Python's exceptions.

use kernite::ErrorKind;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyOSError, PyRuntimeError, PyValueError};

/// An exception, which `?` makes from any error that a binding meets.
pub struct Raised(PyErr);

pub type Result<T> = std::result::Result<T, Raised>;

fn raise(kind: ErrorKind, message: String) -> Raised {
    Raised(match kind {
        ErrorKind::InvalidArgument => PyValueError::new_err(message),
        ErrorKind::Unsupported => PyNotImplementedError::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Io => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    })
}

pub fn invalid(message: impl Into<String>) -> Raised {
    raise(ErrorKind::InvalidArgument, message.into())
}

impl From<kernite::Error> for Raised {
    fn from(error: kernite::Error) -> Self {
        raise(error.kind(), error.to_string())
    }
}

impl From<kernite_onnx::Error> for Raised {
    fn from(error: kernite_onnx::Error) -> Self {
        raise(error.kind(), error.to_string())
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

//! Statuses, and the guard that every exported function runs in.

use std::cell::RefCell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use kernite::{ErrorKind, log};

use crate::callback::{self, Severity};

pub type Status = c_int;

pub const SUCCESS: Status = 0;
pub const NOT_INITIALIZED: Status = 1001;
pub const BAD_PARAM: Status = 2000;
pub const NOT_SUPPORTED: Status = 3000;
pub const INTERNAL_ERROR: Status = 4000;
pub const ALLOCATION_FAILED: Status = 4004;
pub const EXECUTION_FAILED: Status = 5000;

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl From<kernite::Error> for Failure {
    fn from(error: kernite::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::InvalidArgument => BAD_PARAM,
            ErrorKind::Unsupported => NOT_SUPPORTED,
            ErrorKind::DeviceUnavailable => NOT_INITIALIZED,
            ErrorKind::OutOfMemory => ALLOCATION_FAILED,
            ErrorKind::Driver => EXECUTION_FAILED,
            _ => INTERNAL_ERROR,
        };
        Self { status, message: error.to_string() }
    }
}

/// A [`Failure`] with the named status, from a format string.
macro_rules! failure {
    ($status:ident, $($message:tt)+) => {
        $crate::status::Failure { status: $crate::status::$status, message: format!($($message)+) }
    };
}

/// Fails unless the condition holds: with `BAD_PARAM`, or the status that comes first.
macro_rules! require {
    ($status:ident: $condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::status::failure!($status, $($message)+)),
        }
    };
    ($condition:expr, $($message:tt)+) => {
        $crate::status::require!(BAD_PARAM: $condition, $($message)+)
    };
}

pub(crate) use {failure, require};

thread_local!(static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) });

pub fn take_last_error() -> String {
    LAST_ERROR.try_with(RefCell::take).unwrap_or_default()
}

/// Runs the body of an exported function. A failure or a panic becomes a status and this thread's last error.
pub fn guard<F: FnOnce() -> Result>(body: F) -> Status {
    // The path of a closure holds the name of the function around it.
    let function = || std::any::type_name::<F>().rsplit("::").nth(1).unwrap_or("cudnn");
    callback::tell(Severity::Info, SUCCESS, || format!("{} is called", function()));
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return SUCCESS,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            failure!(INTERNAL_ERROR, "a bug in Kernite: {}", text.unwrap_or("it panicked"))
        }
    };
    report(function(), failure)
}

pub fn report(function: &str, Failure { status, message }: Failure) -> Status {
    let message = format!("{function}: {message}");
    log(format_args!("{message} (status {status})"));
    callback::tell(Severity::Error, status, || message.clone());
    // Clients free their descriptors while threads exit, when the slot may be gone.
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    status
}

/// The guard has reported any panic, so a lock that it poisoned still serves.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(guard(|| panic!("on purpose")), INTERNAL_ERROR);
        assert_eq!(take_last_error(), "a_panic_becomes_a_status: a bug in Kernite: on purpose");
    }
}

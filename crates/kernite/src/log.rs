//! `KERNITE_LOG`: lines on standard error.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::LazyLock;

pub(crate) fn is_enabled() -> bool {
    static ENABLED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("KERNITE_LOG").is_some_and(|value| !value.is_empty() && value != "0"));
    *ENABLED
}

/// Adds a line to the log in which each run names its engine: standard error, if `KERNITE_LOG` is set.
pub fn log(text: Arguments<'_>) {
    if is_enabled() {
        // One write keeps the lines of threads apart.
        let _ = std::io::stderr().write_all(format!("kernite: {text}\n").as_bytes());
    }
}

//! `kernite bench`, `kernite run` and `kernite simulate`, as a user runs them.

mod bench;
#[cfg(target_os = "linux")]
mod memory;
mod run;
mod simulate;

use std::path::Path;
use std::process::Command;

/// Standard output if the command succeeds, and else standard error.
fn kernite(folder: &Path, line: &str) -> Result<String, String> {
    let output =
        Command::new(env!("CARGO_BIN_EXE_kernite")).args(line.split(' ')).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[track_caller]
fn assert_refused(folder: &Path, line: &str, words: &str) {
    let message = kernite(folder, line).unwrap_err();
    assert!(message.contains(words) && message.lines().count() == 1, "{message}");
}

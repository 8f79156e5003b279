//! Failing a command at each of its changes to the disk, from outside it.

use std::cell::Cell;
use std::path::Path;
use std::process::{Command, Output};
use std::{fmt, fs};

/// One error; an error, and then no room for anything new; and SIGKILL in place of the call.
const KINDS: [&str; 3] = ["an error", "a full disk", "a kill"];

/// One way to fail at one creation, write, sync, rename or removal.
pub struct Failure<'a> {
    folder: &'a Path,
    kind: &'static str,
    change: usize,
    has_struck: Cell<bool>,
}

impl Failure<'_> {
    /// Runs the command to its end, which must be a success, a clear error or the kill.
    #[track_caller]
    pub fn run(&self, command: &mut Command) -> Output {
        let mark = self.folder.join("mark");
        command.env("LD_PRELOAD", self.folder.join("disk.so")).env("FAIL_MARK", &mark);
        let output = command.env("FAIL_AS", self.kind).env("FAIL_AT", self.change.to_string()).output().unwrap();
        let call = fs::read_link(&mark).ok().inspect(|_| fs::remove_file(&mark).unwrap());
        self.has_struck.set(call.is_some());
        println!("{self}, which is {call:?}: {}", String::from_utf8_lossy(&output.stderr).trim());
        let is_killed = call.is_some() && self.kind == "a kill";
        assert!(is_killed || matches!(output.status.code(), Some(0 | 1)), "{self}: {output:?}");
        output
    }
}

impl fmt::Display for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at change {}", self.kind, self.change)
    }
}

/// Calls `trial` with every failure in turn, until its command ends before the failure is due.
///
/// Each trial sets a folder up, calls [`Failure::run`] once, and checks what is left. It needs `cc`, and sees only the
/// calls that go through the C library, as all of `std::fs` does.
pub fn fail_at_each_write(mut trial: impl FnMut(&Failure<'_>)) {
    let folder = tempfile::tempdir().unwrap();
    let (folder, source) = (folder.path(), concat!(env!("CARGO_MANIFEST_DIR"), "/src/disk.c"));
    let built =
        Command::new("cc").args(["-shared", "-fPIC", source, "-ldl", "-o"]).arg(folder.join("disk.so")).status();
    assert!(built.unwrap().success());
    for kind in KINDS {
        let strikes = |&change: &usize| {
            let failure = Failure { folder, kind, change, has_struck: Cell::new(false) };
            trial(&failure);
            failure.has_struck.get()
        };
        assert!((1..).take_while(strikes).count() > 0, "the command changed nothing on the disk");
    }
}

//! Progress on a terminal: the commands' own bars, and a line while kernels compile.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar};

const INTERVAL: Duration = Duration::from_millis(100);

/// The looks in a row that find a kernel compiling before it is worth a line.
const QUIET_LOOKS: usize = 5;

static LINES: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// A bar that shares the terminal with the line about kernels.
pub fn bar(length: usize) -> ProgressBar {
    LINES.add(ProgressBar::new(length as u64))
}

/// Shows long compilations until it is dropped.
pub struct Compilations(Option<(Sender<()>, JoinHandle<()>)>);

impl Compilations {
    pub fn watch() -> Self {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (mut line, mut busy_looks) = (None::<ProgressBar>, 0);
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let kernels = kernite::compilations();
                busy_looks = if kernels.is_empty() { 0 } else { busy_looks + 1 };
                if busy_looks >= QUIET_LOOKS {
                    let text =
                        format!("Compiling kernels, which later runs take from the cache: {} done", kernels.start);
                    line.get_or_insert_with(|| LINES.add(ProgressBar::new_spinner())).set_message(text);
                } else if let Some(line) = line.take() {
                    line.finish_and_clear();
                }
            }
            line.iter().for_each(ProgressBar::finish_and_clear);
        };
        let watcher = io::stderr().is_terminal().then(|| thread::Builder::new().spawn(watch).ok()).flatten();
        Self(watcher.map(|watcher| (stop, watcher)))
    }
}

impl Drop for Compilations {
    fn drop(&mut self) {
        if let Some((stop, watcher)) = self.0.take() {
            drop(stop);
            drop(watcher.join());
        }
    }
}

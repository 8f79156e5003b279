//! Reading files within a limit, and replacing them atomically.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::error::{Result, cannot, ensure};
use crate::room::has_room;

/// The most bytes in a model's description or a run's options.
const MAX_TEXT: u64 = 16 << 20;

/// Reads a file of arrays, which as f32 may take twice its size beside it.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::metadata(path).map_err(cannot("read", path))?.len();
    ensure!(Io: has_room(bytes.saturating_mul(3)), "the host has no room to read the {bytes} bytes of {}", path.display());
    fs::read(path).map_err(cannot("read", path))
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_TEXT + 1).read_to_string(&mut text));
    let bytes = read.map_err(cannot("read", path))? as u64;
    ensure!(Io: bytes <= MAX_TEXT, "{} is larger than the limit of {} MiB", path.display(), MAX_TEXT >> 20);
    Ok(text)
}

/// Replaces the file, so that a crash or a full disk leaves either the old one or the new one.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // A fixed name lets the next write clear up after a crash.
    let partial = path.with_added_extension("partial");
    let write = || -> io::Result<()> {
        let mut file = File::create(&partial)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&partial, path)
    };
    write().map_err(cannot("write", path)).inspect_err(|_| drop(fs::remove_file(&partial)))
}

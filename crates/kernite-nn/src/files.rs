//! Reading files within a limit, and replacing them atomically.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use crate::error::{Result, cannot, ensure, error};
use crate::room::has_room;

/// The most bytes in a model's description or a run's options.
const MAX_TEXT: u64 = 16 << 20;

/// In a run's folder, the files of a save that is committed and not yet all in place.
pub(crate) const SAVED_FOLDER: &str = ".saved";

/// What a run that timm is to load calls a file. timm takes a folder with one `.safetensors`, and no more.
pub(crate) fn name_for_timm(name: &str) -> String {
    if name.starts_with("model.") { name.into() } else { name.replace(".safetensors", ".tensors") }
}

/// What this run calls a file.
pub(crate) fn name_in(run: &Path, name: &str) -> String {
    let (other, saved) = (name_for_timm(name), run.join(SAVED_FOLDER));
    let is_other = saved.join(&other).exists() || (!saved.join(name).exists() && run.join(&other).exists());
    if is_other { other } else { name.into() }
}

/// Reads a file of a run, wherever its last save has left it. It takes no lock, and changes nothing.
pub(crate) fn read_saved<T>(run: &Path, name: &str, read: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let name = &name_in(run, name);
    let waiting = run.join(SAVED_FOLDER).join(name);
    match read(&waiting) {
        Err(_) if !waiting.exists() => read(&run.join(name)),
        outcome => outcome,
    }
}

pub(crate) fn is_saved(run: &Path, name: &str) -> bool {
    let name = &name_in(run, name);
    run.join(SAVED_FOLDER).join(name).exists() || run.join(name).exists()
}

/// Reads a file of arrays, which as f32 may take twice its size beside it.
pub(crate) fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::metadata(path).map_err(cannot("read", path))?.len();
    ensure!(Io: has_room(bytes.saturating_mul(3)), "the host has no room to read the {bytes} bytes of {}", path.display());
    fs::read(path).map_err(cannot("read", path))
}

/// Reads a model's description. The caller names the file in an error of its contents.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT + 1).read_to_end(&mut bytes)).map_err(cannot("read", path))?;
    let len = bytes.len() as u64;
    ensure!(Io: len <= MAX_TEXT, "{} is larger than the limit of {} MiB", path.display(), MAX_TEXT >> 20);
    String::from_utf8(bytes).map_err(|_| error!(Model, "it is not text in UTF-8"))
}

/// Replaces the file, so that a crash or a full disk leaves either the old one or the new one.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // A fixed name lets the next write clear up after a crash.
    let partial = path.with_added_extension("partial");
    let replaced = write_through(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    replaced.map_err(cannot("write", path)).inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Returns once the bytes are on the disk.
pub(crate) fn write_through(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

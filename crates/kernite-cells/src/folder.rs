//! The folder of a run, whose files are replaced all together or not at all.
//!
//! No system swaps several files at once, so [`replace`] works in steps that [`settle`] can undo from any point:
//!
//! 1. The new files are written to `.saving/new`.
//! 2. The old ones move to `.saving/old`, which is then renamed `.saving/replaced`.
//! 3. The new ones move into the folder. The summary comes last, and with it the new run stands.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, failure};

pub(crate) const CONFIG: &str = "config.toml";
pub(crate) const SPIKES: &str = "spikes.npy";
pub(crate) const PROBES: &str = "probes.npy";
pub(crate) const POSITIONS: &str = "positions.npy";
pub(crate) const REPORT: &str = "report.html";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const FILES: [&str; 6] = [CONFIG, SPIKES, PROBES, POSITIONS, REPORT, SUMMARY];

/// Training locks the same name, so the two keep out of each other's folders.
const LOCK: &str = ".lock";
const SAVING: &str = ".saving";

/// A folder to [save](crate::Run::save) a run in, which no other process can claim while this one holds it.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The system frees it however the process ends.
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be, and puts back a run that a killed process was replacing.
    ///
    /// It is an error if another process holds the folder or, unless `overwrite` is set, if a run is there.
    pub fn claim(path: impl Into<PathBuf>, overwrite: bool) -> Result<Self> {
        let path = path.into();
        let lock = fs::create_dir_all(&path).and_then(|()| File::create(path.join(LOCK))).map_err(unwritable(&path))?;
        // Some network file systems have no locks, which is no reason to refuse them.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(failure!(Io, "another run is using {}", path.display()));
        }
        // A folder that cannot take the results says so now, and not after the run.
        let probe = path.join(SAVING);
        settle(&path)
            .and_then(|()| fs::create_dir(&probe))
            .and_then(|()| fs::remove_dir(&probe))
            .map_err(unwritable(&path))?;
        if let Some(name) = present(&path).next().filter(|_| !overwrite) {
            let file = path.join(name);
            return Err(failure!(Io, "{} is already there; choose another --out, or pass --overwrite", file.display()));
        }
        Ok(Self { path, _lock: lock })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// The files of a run that does not stand yet.
pub(crate) struct Draft<'a>(&'a Path);

impl Draft<'_> {
    pub fn write(&self, name: &str, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result {
        let file = File::create(stages(self.0)[0].join(name));
        let written = file.and_then(|mut file| fill(&mut file).and_then(|()| file.sync_all()));
        written.map_err(|cause| failure!(Io, "cannot write {}: {cause}", self.0.join(name).display()))
    }
}

/// Replaces the run in `folder` with the files that `write` makes, among which is the summary.
pub(crate) fn replace(folder: &Path, write: impl FnOnce(&Draft<'_>) -> Result) -> Result {
    let [new, old, replaced] = stages(folder);
    let prepare = || {
        settle(folder)?;
        [&folder.join(SAVING), &new, &old].into_iter().try_for_each(fs::create_dir)
    };
    let swap = || {
        move_files(folder, &old, present(folder).rev())?;
        fs::rename(&old, &replaced)?;
        move_files(&new, folder, present(&new))
    };
    let written = prepare().map_err(unwritable(folder)).and_then(|()| write(&Draft(folder)));
    let outcome = written.and_then(|()| swap().map_err(unwritable(folder)));
    // What cannot be settled now is settled by the next claim.
    drop(settle(folder));
    outcome
}

/// Undoes a replacement that did not finish, or clears up after one that did.
fn settle(folder: &Path) -> io::Result<()> {
    let [_, old, replaced] = stages(folder);
    if !folder.join(SAVING).try_exists()? {
        return Ok(());
    }
    if replaced.try_exists()? && !present(folder).any(|name| name == SUMMARY) {
        present(folder).try_for_each(|name| fs::remove_file(folder.join(name)))?;
        fs::rename(&replaced, &old)?;
    }
    move_files(&old, folder, present(&old))?;
    // The moves reach the disk before the other run leaves it, where the system can sync a folder.
    drop(File::open(folder).and_then(|folder| folder.sync_all()));
    fs::remove_dir_all(folder.join(SAVING))
}

fn stages(folder: &Path) -> [PathBuf; 3] {
    ["new", "old", "replaced"].map(|stage| folder.join(SAVING).join(stage))
}

/// Those of a run's files that are in `folder`. A folder of the same name is someone else's.
fn present(folder: &Path) -> impl DoubleEndedIterator<Item = &'static str> {
    FILES.into_iter().filter(|name| folder.join(name).symlink_metadata().is_ok_and(|entry| !entry.is_dir()))
}

fn move_files(from: &Path, to: &Path, mut names: impl Iterator<Item = &'static str>) -> io::Result<()> {
    names.try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}

fn unwritable(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| failure!(Io, "cannot write to the folder {}: {cause}", folder.display())
}

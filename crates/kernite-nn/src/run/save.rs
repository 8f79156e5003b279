//! Replacing several files of a run as one.
//!
//! They are written into a folder of their own, whose renaming commits them, and are then moved into place. What a
//! crash leaves of that is read where it lies ([`files::read_saved`]), and moved by the next process to hold the run.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::error::{Result, cannot};
use crate::files::{self, SAVED_FOLDER};

/// The files of a save that is not yet committed.
const SAVING_FOLDER: &str = ".unsaved";
/// The run that this one overwrote, until this one has finished.
pub(super) const REPLACED_FOLDER: &str = ".replaced";
/// In a save, it has the replaced run removed.
const FINISHED_MARK: &str = ".finished";
/// In a save, this before a name has that file removed.
const REMOVAL_MARK: &str = ".remove-";

/// Dropping it leaves the run as it was.
pub(super) struct Save<'a> {
    pub run: &'a Path,
    saving: PathBuf,
    /// See [`files::name_for_timm`].
    is_for_timm: bool,
}

impl<'a> Save<'a> {
    pub fn begin(run: &'a Path, is_for_timm: bool) -> Result<Self> {
        settle(run)?;
        let saving = run.join(SAVING_FOLDER);
        remove(&saving).and_then(|()| fs::create_dir(&saving)).map_err(cannot("write to the folder", run))?;
        Ok(Self { run, saving, is_for_timm })
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let for_timm = files::name_for_timm(name);
        let (name, other) = if self.is_for_timm { (&*for_timm, name) } else { (name, &*for_timm) };
        if other != name && self.run.join(other).exists() {
            self.discard(other)?;
        }
        self.write_as(name, bytes)
    }

    pub fn discard(&self, name: &str) -> Result<()> {
        self.write_as(&format!("{REMOVAL_MARK}{name}"), &[])
    }

    fn write_as(&self, name: &str, bytes: &[u8]) -> Result<()> {
        files::write_through(&self.saving.join(name), bytes).map_err(cannot("write", &self.run.join(name)))
    }

    /// Keeps these files of the old run. One that is kept already stays instead, since its successor never finished.
    pub fn keep_replaced(&self, names: &[&str]) -> Result<()> {
        if self.run.join(REPLACED_FOLDER).exists() {
            return Ok(());
        }
        let kept = self.saving.join(REPLACED_FOLDER);
        let keep = |name: String| {
            let (old, copy) = (self.run.join(&name), kept.join(name));
            // Not every file system has links.
            fs::hard_link(&old, &copy).or_else(|_| files::write_through(&copy, &fs::read(&old)?))
        };
        let mut present =
            names.iter().map(|name| files::name_in(self.run, name)).filter(|name| self.run.join(name).exists());
        fs::create_dir(&kept).and_then(|()| present.try_for_each(keep)).map_err(cannot("keep the run in", self.run))?;
        sync(&kept);
        Ok(())
    }

    pub fn discard_replaced(&self) -> Result<()> {
        self.write(FINISHED_MARK, &[])
    }

    pub fn commit(self) -> Result<()> {
        sync(&self.saving);
        fs::rename(&self.saving, self.run.join(SAVED_FOLDER)).map_err(cannot("write to the folder", self.run))?;
        sync(self.run);
        settle(self.run)
    }
}

impl Drop for Save<'_> {
    fn drop(&mut self) {
        // A full disk gets its room back.
        _ = remove(&self.saving);
    }
}

/// Moves the files of a committed save into place. It may be cut short and begun again at any point.
pub(super) fn settle(run: &Path) -> Result<()> {
    let saved = run.join(SAVED_FOLDER);
    let settle = || {
        for entry in fs::read_dir(&saved)?.collect::<io::Result<Vec<_>>>()? {
            let name = entry.file_name();
            match name.to_string_lossy().strip_prefix(REMOVAL_MARK) {
                Some(old) if run.join(old).exists() => fs::remove_file(run.join(old))?,
                Some(_) => {}
                None if name == FINISHED_MARK => remove(&run.join(REPLACED_FOLDER))?,
                None => fs::rename(entry.path(), run.join(&name))?,
            }
        }
        sync(run);
        remove(&saved)
    };
    if saved.exists() { settle().map_err(cannot("move the files of", &saved)) } else { Ok(()) }
}

fn remove(folder: &Path) -> io::Result<()> {
    fs::remove_dir_all(folder).or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

/// Has a folder's entries outlast a power cut, on the systems that can.
fn sync(folder: &Path) {
    _ = File::open(folder).and_then(|folder| folder.sync_all());
}

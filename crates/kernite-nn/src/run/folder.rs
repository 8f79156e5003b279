//! The folder of a run, which one process holds at a time.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::save::{self, Save};
use crate::error::{Result, cannot, ensure, error};
use crate::files;
use crate::model::{BEST_FILE, CONFIG_FILE, DESCRIPTION_FILE, WEIGHTS_FILE, is_config};

pub(super) const RECIPE_FILE: &str = "run.json";
pub(super) const CHECKPOINT_FILE: &str = "checkpoint.safetensors";
pub(super) const METRICS_FILE: &str = "metrics.jsonl";
pub(super) const REPORT_FILE: &str = "report.html";
const LOCK_FILE: &str = ".lock";

const FILES: [&str; 7] =
    [CHECKPOINT_FILE, WEIGHTS_FILE, BEST_FILE, METRICS_FILE, REPORT_FILE, RECIPE_FILE, DESCRIPTION_FILE];

/// Where a run goes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// A new folder within this one, numbered after those that are there.
    Within(PathBuf),
    /// This folder, unless it holds a run.
    New(PathBuf),
    /// This folder, in place of any run that it holds.
    ///
    /// That run stays as it is until the new one has finished an epoch, and then in `.replaced` until its last.
    Overwrite(PathBuf),
    /// The run in this folder, from its last checkpoint.
    Resume(PathBuf),
}

#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    /// Whether it still holds the run that is to be overwritten.
    has_old_run: bool,
    /// The system frees it however the process ends.
    _lock: File,
}

impl Folder {
    /// Refuses a destination before the slow work. Only the folder of a run to resume is taken now.
    pub fn inspect(destination: &Destination) -> Result<Option<Self>> {
        match destination {
            Destination::New(path) => check_vacant(path).map(|()| None),
            Destination::Resume(path) => {
                ensure!(Settings: files::is_saved(path, RECIPE_FILE), "{} has no run to resume", path.display());
                let folder = Self::lock(path.clone())?;
                // Without any of these it stopped within its first epoch, and starts again.
                let has = |name| folder.file(name).exists();
                ensure!(
                    Settings: has(CHECKPOINT_FILE) || ![WEIGHTS_FILE, METRICS_FILE].into_iter().any(has),
                    "{0} has results but no {CHECKPOINT_FILE}, so it cannot resume; `--model {0}` trains on from its \
                     weights in a new run", path.display()
                );
                Ok(Some(folder))
            }
            Destination::Within(_) | Destination::Overwrite(_) => Ok(None),
        }
    }

    /// The folder, ready to be written. `held` is what [`inspect`](Self::inspect) gave.
    pub fn claim(destination: &Destination, held: Option<Self>) -> Result<Self> {
        let (Destination::Within(path)
        | Destination::New(path)
        | Destination::Overwrite(path)
        | Destination::Resume(path)) = destination;
        fs::create_dir_all(path).map_err(cannot("create the folder", path))?;
        let path = if matches!(destination, Destination::Within(_)) { numbered(path)? } else { path.clone() };
        let mut folder = held.map_or_else(|| Self::lock(path), Ok)?;
        match destination {
            Destination::Overwrite(path) => folder.has_old_run = check_vacant(path).is_err(),
            Destination::New(path) => check_vacant(path)?,
            Destination::Within(_) | Destination::Resume(_) => {}
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_old_run(&self) -> bool {
        self.has_old_run
    }

    /// Replaces the files that `write` gives, all or none. To replace an old run it must give every one.
    pub fn save(
        &mut self,
        is_finished: bool,
        is_for_timm: bool,
        write: impl FnOnce(&Save<'_>) -> Result<()>,
    ) -> Result<()> {
        let save = Save::begin(&self.path, is_for_timm)?;
        write(&save)?;
        if is_finished {
            save.discard_replaced()?;
        } else if self.has_old_run && [WEIGHTS_FILE, CHECKPOINT_FILE].iter().any(|name| self.file(name).exists()) {
            save.keep_replaced(&run_files(&self.path))?;
        }
        let committed = save.commit();
        self.has_old_run &= committed.is_err() && !self.file(files::SAVED_FOLDER).exists();
        committed
    }

    /// What it keeps after a failure.
    pub fn kept(&self) -> Option<String> {
        let (path, replaced) = (self.path.display(), self.file(save::REPLACED_FOLDER));
        if self.has_old_run {
            return Some(format!("The earlier run is still in {path}"));
        }
        let replaced = replaced.exists().then(|| format!(", and the run that it replaced in {}", replaced.display()));
        files::is_saved(&self.path, CHECKPOINT_FILE)
            .then(|| format!("The last good checkpoint is still in {path}{}", replaced.unwrap_or_default()))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.path.join(files::name_in(&self.path, name))
    }

    /// Nothing, if the file is not there.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.file(name);
        let bytes = if file.exists() { files::read(&file)? } else { return Ok(Vec::new()) };
        ensure!(Io: !bytes.is_empty(), "{} is empty", file.display());
        Ok(bytes)
    }

    fn lock(path: PathBuf) -> Result<Self> {
        let lock = File::create(path.join(LOCK_FILE)).map_err(cannot("write to the folder", &path))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Err(error!(Io, "another run is using {}", path.display())),
            // Some network file systems have no locks, which is no reason to refuse them.
            _ => save::settle(&path).map(|()| Self { path, has_old_run: false, _lock: lock }),
        }
    }
}

/// A `config.json` that is not timm's is the user's own.
fn run_files(path: &Path) -> Vec<&'static str> {
    FILES.into_iter().chain(is_config(&path.join(CONFIG_FILE)).then_some(CONFIG_FILE)).collect()
}

fn check_vacant(path: &Path) -> Result<()> {
    run_files(path).into_iter().find(|name| files::is_saved(path, name)).map_or(Ok(()), |name| {
        Err(error!(
            Settings,
            "{} already has a {}; pass --resume to continue its run or --overwrite to replace it",
            path.display(),
            files::name_in(path, name)
        ))
    })
}

fn numbered(parent: &Path) -> Result<PathBuf> {
    let entries = fs::read_dir(parent).map_err(cannot("read the folder", parent))?;
    let last = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()).max();
    let mut number = u64::from(last.unwrap_or(0));
    loop {
        number += 1;
        let path = parent.join(number.to_string());
        match fs::create_dir(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            outcome => return outcome.map_err(cannot("create the folder", &path)).map(|()| path.clone()),
        }
    }
}

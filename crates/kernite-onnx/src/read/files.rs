//! The mapped files that hold a model's weights.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use memmap2::Mmap;
use rustc_hash::FxHashMap;

use crate::error::{Error, Result, ensure, error};

/// A file or a tensor of fewer bytes is copied, so that shapes and axes never depend on a mapping.
pub(super) const COPIED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Files {
    /// Where external data may lie. A model that came as bytes has no folder.
    folder: Option<PathBuf>,
    mapped: Vec<Mapped>,
    contents: FxHashMap<PathBuf, Bytes>,
}

struct Mapped {
    path: PathBuf,
    file: File,
    stamp: Stamp,
    map: Arc<Mmap>,
}

type Stamp = (u64, Option<SystemTime>);

fn stamp(metadata: &Metadata) -> Stamp {
    (metadata.len(), metadata.modified().ok())
}

struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| error!(Io: "cannot read {}: {cause}", path.display())
}

impl Files {
    pub(super) fn beside(model: &Path) -> Self {
        Self { folder: model.parent().map(Path::to_owned), ..Self::default() }
    }

    /// All of a file.
    #[allow(unsafe_code)]
    pub(super) fn open(&mut self, path: &Path) -> Result<Bytes> {
        if let Some(bytes) = self.contents.get(path) {
            return Ok(bytes.clone());
        }
        // Opening a pipe would wait for its writer.
        ensure!(Io: path.metadata().map_err(unreadable(path))?.is_file(), "{} is not a plain file", path.display());
        let mut file = File::open(path).map_err(unreadable(path))?;
        let stamp = stamp(&file.metadata().map_err(unreadable(path))?);
        let bytes = if stamp.0 < COPIED_BYTES as u64 {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map_err(unreadable(path))?;
            Bytes::from(bytes)
        } else {
            // SAFETY: the mapping is only read. It is sound while nothing rewrites the file in place, which the manual
            // asks of users, and which `check_unchanged` tests before each use.
            let map = Arc::new(unsafe { Mmap::map(&file) }.map_err(unreadable(path))?);
            self.mapped.push(Mapped { path: path.into(), file, stamp, map: map.clone() });
            Bytes::from_owner(Shared(map))
        };
        self.contents.insert(path.into(), bytes.clone());
        Ok(bytes)
    }

    /// All of the file that a tensor names. The path is judged as it is written, since download caches hold links.
    pub(super) fn external(&mut self, location: &str) -> Result<Bytes> {
        let Some(folder) = &self.folder else {
            return Err(error!("its data is in the file {location:?}, so the model must be opened by its path"));
        };
        // A model that was saved on Windows may use either separator.
        let relative = PathBuf::from(location.replace('\\', "/"));
        let is_inside = relative.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, "its data is at {location:?}, which is outside the model's folder");
        self.open(&folder.join(relative))
    }

    /// Fails if a mapped file was rewritten in place. One that was replaced or deleted keeps its old contents here.
    pub fn check_unchanged(&self) -> Result<()> {
        for Mapped { path, file, stamp: opened, .. } in &self.mapped {
            let is_same = stamp(&file.metadata().map_err(unreadable(path))?) == *opened;
            ensure!(Io: is_same, "{} has changed since the model was opened; open it again", path.display());
        }
        Ok(())
    }

    /// Drops the resident pages of `bytes`, if they lie in a mapping. They are read again when they are next used.
    #[allow(unsafe_code)]
    pub fn release(&self, bytes: &[u8]) {
        let holds = |mapped: &&Mapped| !bytes.is_empty() && mapped.map.as_ptr_range().contains(&bytes.as_ptr());
        let Some(_mapped) = self.mapped.iter().find(holds) else { return };
        #[cfg(unix)]
        {
            let offset = bytes.as_ptr().addr() - _mapped.map.as_ptr().addr();
            // SAFETY: the mapping is of a file and is never written, so a dropped page comes back as it was.
            // The call is only advice, and nothing depends on its success.
            let _ =
                unsafe { _mapped.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, bytes.len()) };
        }
    }

    /// Ends the reading: closes the files that no tensor lies in, and drops the pages that decoding touched.
    pub(super) fn release_all(&mut self) {
        self.contents.clear();
        self.mapped.retain(|mapped| Arc::strong_count(&mapped.map) > 1);
        self.mapped.iter().for_each(|mapped| self.release(&mapped.map));
    }
}

//! The disk cache of compiled kernels and tuning results. Whatever goes wrong here only costs a recomputation.

use std::io::Write;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

/// One folder of the cache, with a file for each key.
pub(crate) struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    /// `name` carries the version of the format, so that releases can share a cache.
    pub fn open(name: &str) -> Self {
        let chosen = std::env::var_os("KERNITE_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("kernite")));
        Self { folder: root.map(|root| root.join(name)) }
    }

    #[cfg(test)]
    pub fn at(folder: &Path) -> Self {
        Self { folder: Some(folder.into()) }
    }

    pub fn load(&self, key: &str) -> Option<Vec<u8>> {
        let file = std::fs::read(entry(self.folder.as_ref()?, key)).ok()?;
        let (header, payload) = file.split_at_checked(HEADER_BYTES)?;
        (header == checksum(payload).as_bytes()).then(|| payload.to_vec())
    }

    pub fn store(&self, key: &str, payload: &[u8]) {
        let publish = |folder: &PathBuf| -> std::io::Result<()> {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[checksum(payload).as_bytes(), payload].concat())?;
            file.persist(entry(folder, key))?;
            Ok(())
        };
        let _ = self.folder.as_ref().map(publish);
    }
}

const HEADER_BYTES: usize = 33;

fn checksum(payload: &[u8]) -> String {
    format!("{:032x}\n", xxh3_128(payload))
}

fn entry(folder: &Path, key: &str) -> PathBuf {
    folder.join(format!("{:032x}", xxh3_128(key.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path());
        cache.store("key", b"payload");
        assert_eq!(cache.load("key").unwrap(), b"payload");
        assert_eq!(cache.load("other"), None);

        let path = entry(folder.path(), "key");
        let whole = std::fs::read(&path).unwrap();
        for length in [0, 10, whole.len() - 1] {
            std::fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(cache.load("key"), None);
        }
    }

    #[test]
    fn an_unwritable_folder_is_a_miss() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = Cache::at(file.path());
        cache.store("key", b"payload");
        assert_eq!(cache.load("key"), None);
    }
}

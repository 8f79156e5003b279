//! The release of cuDNN that the library says it is. Each PyTorch demands a newer one, so an install can change it.

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::status::{Result, failure};

/// The release whose API this is: major, minor and patch.
pub const OWN: [c_int; 3] = [9, 29, 0];

const VARIABLE: &str = "KERNITE_CUDNN_VERSION";
/// In the library's own folder.
const FILE: &str = "kernite-cudnn-version";

pub fn reported() -> Result<[c_int; 3]> {
    static REPORTED: LazyLock<Result<[c_int; 3]>> = LazyLock::new(|| {
        if let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
            return parse(VARIABLE, text.as_encoded_bytes());
        }
        let Some(path) = library().map(|library| library.with_file_name(FILE)).filter(|path| path.exists()) else {
            return Ok(OWN);
        };
        let name = path.display().to_string();
        parse(&name, &std::fs::read(&path).map_err(|error| failure!(NOT_INITIALIZED, "cannot read {name}: {error}"))?)
    });
    REPORTED.clone()
}

/// Takes `9.31`, `9.31.1` or `93101`, and ignores the fourth number of a wheel's version.
fn parse(source: &str, bytes: &[u8]) -> Result<[c_int; 3]> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}').trim();
    let numbers: Option<Vec<c_int>> = text.split('.').map(|number| number.parse().ok()).collect();
    match *numbers.unwrap_or_default() {
        [whole @ 90_000..100_000] => Ok([9, whole / 100 % 100, whole % 100]),
        [9, minor @ 0..100] => Ok([9, minor, 0]),
        [9, minor @ 0..100, patch @ 0..100] | [9, minor @ 0..100, patch @ 0..100, _] => Ok([9, minor, patch]),
        _ => Err(failure!(NOT_INITIALIZED, "{source} says {text:.40?}; expected a version of cuDNN 9, such as 9.29.0")),
    }
}

#[cfg(unix)]
fn library() -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    // SAFETY: zeros are a valid `Dl_info`, and the name that `dladdr` gives lives as long as this library is loaded.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(FILE.as_ptr().cast(), &mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

#[cfg(not(unix))]
fn library() -> Option<PathBuf> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_as_people_write_it() {
        for text in ["9.31.1", "93101", "9.31.1.40", "\u{feff} 9.31.1\r\n"] {
            assert_eq!(parse("the file", text.as_bytes()).unwrap(), [9, 31, 1]);
        }
        assert_eq!(parse("the file", b"9.20\n").unwrap(), [9, 20, 0]);
        for text in [&b""[..], b"8.9.7", b"9", b"9.100", b"9.-1", b"nine", b"\xff\xfe9\0"] {
            assert!(parse("the file", text).unwrap_err().message.starts_with("the file says"));
        }
    }
}

//! Files from the Hugging Face hub, by way of a cache.

#[cfg(feature = "hub")]
mod download;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

#[cfg(feature = "hub")]
use self::download::download;
use crate::error::{ErrorKind, Result, cannot, ensure, error};

/// Whether `name` has the form `owner/model`.
pub(super) fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    // `runs/7` beside a folder `runs` is a mistyped path, which the hub need not hear of.
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model) && !Path::new(owner).is_dir())
}

/// Reads a model's file: the copy that Hugging Face's own client keeps, or else ours. Only what `read` takes is cached.
pub(super) fn fetch<T>(id: &str, file: &str, read: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache?.join("huggingface")));
    let home = home.ok_or_else(|| error!(Io, "there is no home folder to keep {id} in; set HF_HOME"))?;
    let theirs = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    let theirs = theirs.join(format!("models--{}", id.replace('/', "--")));
    let snapshot = fs::read_to_string(theirs.join("refs/main"))
        .map(|commit| theirs.join("snapshots").join(commit.trim()).join(file));
    let ours = home.join("kernite").join(id).join(file);
    let is_offline =
        variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    for cached in snapshot.into_iter().chain([ours.clone()]).filter(|path| path.is_file()) {
        match read(&cached) {
            // A damaged copy is fetched again.
            Err(error) if error.kind() == ErrorKind::Model && !is_offline => {}
            outcome => return outcome.map_err(|error| error.in_file(cached.display())),
        }
    }
    ensure!(Io: !is_offline, "{id} is not a folder and not in the cache, and HF_HUB_OFFLINE is set");

    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = format!("{}/{id}/resolve/main/{file}", endpoint.trim_end_matches('/'));
    let token_file = variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from);
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
    // Several processes may fetch the same file at once, and any may be cut short.
    let folder = ours.parent().unwrap_or(&ours);
    let partial = fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
    let mut partial = partial.map_err(cannot("write to the folder", folder))?;
    download(&url, token.as_deref().map(str::trim).filter(|token| !token.is_empty()), partial.as_file_mut())
        .map_err(|cause| error!(Io, "{id} is not a folder, and downloading {url} failed: {cause}"))?;
    let contents = read(partial.path()).map_err(|error| error.within(&url))?;
    partial.as_file().sync_all().and_then(|()| Ok(partial.persist(&ours)?)).map_err(cannot("write", &ours))?;
    Ok(contents)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

#[cfg(not(feature = "hub"))]
fn download(_url: &str, _token: Option<&str>, _file: &mut fs::File) -> Result<(), &'static str> {
    Err("this build lacks the hub feature")
}

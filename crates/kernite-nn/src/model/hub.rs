//! Files from the Hugging Face hub, by way of a cache.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Result, ensure, error};

/// Whether `name` has the form `owner/model`.
pub(super) fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    // `runs/7` beside a folder `runs` is a mistyped path, which the hub need not hear of.
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model) && !Path::new(owner).is_dir())
}

/// The local copy of a model's file: the one that Hugging Face's own client keeps, or else ours.
pub(super) fn fetch(id: &str, file: &str) -> Result<PathBuf> {
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache?.join("huggingface")));
    let home = home.ok_or_else(|| error!(Io, "there is no home folder to keep {id} in; set HF_HOME"))?;
    let theirs = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
    let theirs = theirs.join(format!("models--{}", id.replace('/', "--")));
    let snapshot = fs::read_to_string(theirs.join("refs/main"))
        .map(|commit| theirs.join("snapshots").join(commit.trim()).join(file));
    let ours = home.join("kernite").join(id).join(file);
    if let Some(cached) = snapshot.into_iter().chain([ours.clone()]).find(|path| path.is_file()) {
        return Ok(cached);
    }
    let is_offline =
        variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    ensure!(Io: !is_offline, "{id} is not a folder and not in the cache, and HF_HUB_OFFLINE is set");
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
    let url = format!("{}/{id}/resolve/main/{file}", endpoint.trim_end_matches('/'));
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
    download(&url, token.as_deref(), &ours)
        .map_err(|cause| error!(Io, "{id} is not a folder, and downloading {url} failed: {cause}"))?;
    Ok(ours)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

#[cfg(feature = "hub")]
fn download(url: &str, token: Option<&str>, target: &Path) -> Result<(), Box<dyn std::error::Error>> {
    use std::time::Duration;
    use ureq::tls::{RootCerts, TlsConfig};

    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    let provider = rustls::crypto::ring::default_provider().into();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    let patience = Duration::from_secs(
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok()).unwrap_or(30).into(),
    );
    let config = ureq::config::Config::builder()
        .tls_config(tls.build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(patience))
        .timeout_recv_response(Some(patience));
    let mut request = config.build().new_agent().get(url);
    if let Some(token) = token {
        request = request.header("authorization", format!("Bearer {}", token.trim()));
    }
    let mut body = request.call()?.into_body().into_reader();
    let folder = target.parent().unwrap_or(target);
    fs::create_dir_all(folder)?;
    // Several processes may fetch the same file at once, and any may be cut short.
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut body, &mut partial)?;
    partial.as_file().sync_all()?;
    partial.persist(target)?;
    Ok(())
}

#[cfg(not(feature = "hub"))]
fn download(_url: &str, _token: Option<&str>, _target: &Path) -> Result<(), &'static str> {
    Err("this build lacks the hub feature")
}

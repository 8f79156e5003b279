//! Downloading one file over a line that may stall, break or be busy.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::time::Duration;

use ureq::config::{Config, RedirectAuthHeaders};
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

use super::variable;

/// It gives up after so many failures in a row that brought the file no further.
const ATTEMPTS: u32 = 5;
/// The wait doubles with each of them.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// The hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

enum Failure {
    Final(String),
    /// With the wait that the server asks for.
    Passing(String, Option<Duration>),
}

struct Download<'a> {
    agent: Agent,
    url: &'a str,
    token: Option<&'a str>,
    file: &'a mut File,
    /// The bytes in the file, and the server's tag for what they are part of.
    len: u64,
    tag: Option<String>,
}

/// Fills an empty file, or says why it cannot.
pub(super) fn download(url: &str, token: Option<&str>, file: &mut File) -> Result<(), String> {
    let mut download = Download { agent: agent(url)?, url, token, file, len: 0, tag: None };
    let (mut failures, mut furthest) = (0, 0);
    loop {
        let (cause, asked) = match download.attempt() {
            Ok(()) => return Ok(()),
            Err(Failure::Final(cause)) => return Err(cause),
            Err(Failure::Passing(cause, asked)) => (cause, asked),
        };
        failures = if download.len > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(download.len);
        match asked.unwrap_or(FIRST_WAIT * (1 << (failures - 1))) {
            _ if failures == ATTEMPTS => return Err(format!("{cause}, after {ATTEMPTS} attempts")),
            wait if wait > LONGEST_WAIT => return Err(format!("{cause}; try again in {} s", wait.as_secs())),
            wait => std::thread::sleep(wait),
        }
    }
}

impl Download<'_> {
    /// Asks for what the file lacks.
    fn attempt(&mut self) -> Result<(), Failure> {
        let mut request = self.agent.get(self.url);
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if self.len > 0 {
            request = request.header("range", format!("bytes={}-", self.len));
        }
        let response = request.call()?;
        let tag = header(&response, "etag").map(String::from);
        let goes_on = |range: &str| range.starts_with(&format!("bytes {}-", self.len)) && tag == self.tag;
        match response.status() {
            StatusCode::OK => self.restart(tag)?,
            StatusCode::PARTIAL_CONTENT if header(&response, "content-range").is_some_and(goes_on) => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                self.restart(None)?;
                return Err(Failure::Passing("the file changed on the server".into(), None));
            }
            _ => return Err(refusal(&response)),
        }
        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 16]);
        while let count @ 1.. = body.read(&mut buffer).map_err(|cause| Failure::Passing(cause.to_string(), None))? {
            self.file.write_all(&buffer[..count]).map_err(unwritable)?;
            self.len += count as u64;
        }
        Ok(())
    }

    fn restart(&mut self, tag: Option<String>) -> Result<(), Failure> {
        (self.len, self.tag) = (0, tag);
        self.file.set_len(0).and_then(|()| self.file.rewind()).map_err(unwritable)
    }
}

impl From<ureq::Error> for Failure {
    /// No route, no such host and a bad certificate will not pass by waiting.
    fn from(error: ureq::Error) -> Self {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
        let is_cut = |kind| matches!(kind, BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof);
        match &error {
            ureq::Error::Timeout(_) => Self::Passing(error.to_string(), None),
            ureq::Error::Io(cause) if is_cut(cause.kind()) => Self::Passing(cause.to_string(), None),
            _ => Self::Final(error.to_string()),
        }
    }
}

fn unwritable(cause: io::Error) -> Failure {
    Failure::Final(format!("cannot write to the cache: {cause}"))
}

fn refusal(response: &Response<Body>) -> Failure {
    let cause = format!("the server answered {}", response.status());
    // The hub's own header ends in the seconds until its count starts again.
    let seconds = header(response, "retry-after").or_else(|| Some(header(response, "ratelimit")?.rsplit_once("t=")?.1));
    match response.status().as_u16() {
        408 | 429 | 500 | 502..=504 => Failure::Passing(cause, seconds.and_then(duration)),
        401 | 403 => Failure::Final(cause + "; check the name, and for a private or gated model set HF_TOKEN"),
        _ => Failure::Final(cause),
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn duration(seconds: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds.trim().parse::<f64>().ok()?.min(u32::MAX.into())).ok()
}

fn agent(url: &str) -> Result<Agent, String> {
    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    let provider = rustls::crypto::ring::default_provider().into();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").as_deref().and_then(duration).filter(|time| !time.is_zero());
    let timeout = timeout.or(Some(DEFAULT_TIMEOUT));
    let config = Config::builder()
        .tls_config(tls.build())
        .proxy(proxy(&url.parse().map_err(|cause| format!("HF_ENDPOINT is not an address: {cause}"))?)?)
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_write(timeout)
        .timeout_per_read(timeout);
    Ok(config.build().new_agent())
}

/// The proxy for the address's own scheme, as curl and Python choose it. `ureq` would take any, and `ALL_PROXY` first.
fn proxy(address: &Uri) -> Result<Option<Proxy>, String> {
    let either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let names = [format!("{}_proxy", address.scheme_str().unwrap_or("https")), "all_proxy".into()];
    let Some((name, value)) = names.iter().find_map(|name| Some((name.to_uppercase(), either_case(name)?))) else {
        return Ok(None);
    };
    let invalid = |_| format!("{name} is not the address of a proxy");
    let given = Proxy::new(&value).map_err(invalid)?;
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    proxy = given.username().into_iter().fold(proxy, |proxy, name| proxy.username(name));
    proxy = given.password().into_iter().fold(proxy, |proxy, password| proxy.password(password));
    for host in either_case("no_proxy").unwrap_or_default().split(',').map(str::trim).filter(|host| !host.is_empty()) {
        let domain = host.trim_start_matches('.');
        proxy = proxy.no_proxy(domain).no_proxy(&format!(".{domain}"));
    }
    let proxy = proxy.build().map_err(invalid)?;
    match proxy.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
        _ if proxy.is_no_proxy(address) => Ok(None),
        _ => Err(format!("{name} names a SOCKS proxy; set HTTPS_PROXY to an HTTP one")),
    }
}

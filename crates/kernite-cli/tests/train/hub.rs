//! Models by id, from a stand-in for the hub.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use kernite_nn::Model;
use kernite_nn::layer::{BatchNorm, Conv, Layer, Linear};
use tempfile::TempDir;

use crate::{fails, json_lines, kernite, succeeds, workshop};

/// A ResNet with no blocks.
const CONFIG: &[u8] = br#"{"architecture": "resnet18", "num_classes": 2, "label_names": ["cat", "dog"],
    "model_args": {"layers": [0, 0, 0, 0]}, "pretrained_cfg": {"input_size": [3, 32, 32]}}"#;
const PAGE: &[u8] = b"<!DOCTYPE html><title>Sign in</title>";

struct Answer {
    /// The status and the headers.
    head: String,
    body: Vec<u8>,
    /// Whether the line then stays open, and silent.
    stalls: bool,
}

fn status(head: &str) -> Answer {
    Answer { head: format!("{head}\r\ncontent-length: 0"), body: Vec::new(), stalls: false }
}

fn whole(file: &[u8]) -> Answer {
    part(file, 0, file.len())
}

/// The file from `start`, cut at `end`.
fn part(file: &[u8], start: usize, end: usize) -> Answer {
    let (len, last) = (file.len(), file.len() - 1);
    let status =
        if start == 0 { "200 OK".into() } else { format!("206 -\r\ncontent-range: bytes {start}-{last}/{len}") };
    let head = format!("{status}\r\netag: \"one\"\r\ncontent-length: {}", len - start);
    Answer { head, body: file[start..end].into(), stalls: false }
}

/// Answers each request in turn, as a server or as a proxy. Gives its address, and the requests in lower case.
fn serve(answers: Vec<Answer>) -> (String, Receiver<String>) {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (Answer { head, body, stalls }, stream) in answers.into_iter().zip(listener.incoming()) {
            let mut stream = &stream.unwrap();
            let read = || {
                Vec::from_iter(BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()))
            };
            let (mut request, mut writer) = (read(), stream);
            if request[0].starts_with("CONNECT") {
                writer.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                request.extend(read());
            }
            _ = sender.send(request.join("\n").to_lowercase());
            if !head.is_empty() {
                _ = write!(writer, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n")
                    .and_then(|()| writer.write_all(&body));
            }
            if stalls {
                _ = stream.read(&mut [0]);
            }
        }
    });
    (address, requests)
}

struct User {
    folder: TempDir,
    weights: Vec<u8>,
}

impl User {
    fn new() -> Self {
        let stem = [Conv::new(64, 7).bias(false).named("conv1"), BatchNorm::new().named("bn1")];
        let layers = stem.into_iter().chain([Layer::global_average_pool(), Linear::new(2).named("fc")]);
        let folder = workshop();
        Model::new([3, 8, 8], layers).unwrap().initial_weights(0).save(folder.path().join("weights")).unwrap();
        Self { weights: fs::read(folder.path().join("weights")).unwrap(), folder }
    }

    /// With none of the tester's own tokens, caches or proxies.
    fn predict(&self, endpoint: &str) -> Command {
        let mut command = kernite(self.folder.path(), "predict --model someone/tiny --json pictures/red/0.png");
        let is_setting = |name: &String| name.starts_with("HF_") || name.to_lowercase().ends_with("_proxy");
        std::env::vars().map(|(name, _)| name).filter(is_setting).for_each(|name| _ = command.env_remove(name));
        command.env("HF_ENDPOINT", endpoint).env("HF_HOME", self.folder.path().join("cache"));
        command
    }

    fn cache(&self) -> std::path::PathBuf {
        self.folder.path().join("cache/kernite/someone/tiny")
    }

    fn cached(&self) -> Vec<Vec<u8>> {
        let mut paths = Vec::from_iter(fs::read_dir(self.cache()).unwrap().map(|entry| entry.unwrap().path()));
        paths.sort();
        paths.iter().map(|path| fs::read(path).unwrap()).collect()
    }

    fn model(&self) -> Vec<Answer> {
        vec![whole(CONFIG), whole(&self.weights)]
    }
}

#[test]
fn a_model_is_downloaded_once() {
    let user = User::new();
    let (hub, _) = serve(user.model());
    fails(user.predict(&hub).env("HF_HUB_OFFLINE", "1"), &["someone/tiny", "HF_HUB_OFFLINE"]);
    let downloaded = succeeds(&mut user.predict(&hub));
    assert!(["cat", "dog"].contains(&json_lines(&downloaded)[0]["top"][0]["label"].as_str().unwrap()));
    assert_eq!(succeeds(user.predict(&hub).env("HF_HUB_OFFLINE", "1")), downloaded);
}

#[test]
fn a_download_that_is_busy_stalls_or_is_cut_goes_on_where_it_was() {
    let user = User::new();
    let (file, silence) = (&user.weights, Answer { head: String::new(), body: Vec::new(), stalls: true });
    let (hub, requests) = serve(vec![
        status("429 -\r\nretry-after: 0"),
        silence,
        status("503 -\r\nratelimit: \"resolvers\";r=0;t=0"),
        whole(CONFIG),
        part(file, 0, 1000),
        Answer { stalls: true, ..part(file, 1000, 3000) },
        part(file, 3000, file.len()),
    ]);
    succeeds(user.predict(&hub).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"));
    assert!(user.cached() == [CONFIG, file]);
    let requests = Vec::from_iter(requests.try_iter());
    assert!(
        !requests[4].contains("range") && requests[5].contains("bytes=1000-") && requests[6].contains("bytes=3000-")
    );
}

#[test]
fn a_file_that_changes_or_comes_without_ranges_is_fetched_from_its_start() {
    let user = User::new();
    let (file, earlier) = (&user.weights, vec![7; user.weights.len()]);
    let changed = part(file, 1000, file.len());
    let changed = Answer { head: changed.head.replace("one", "two"), ..changed };
    let (hub, _) = serve(vec![part(CONFIG, 0, 9), whole(CONFIG), part(&earlier, 0, 1000), changed, whole(file)]);
    succeeds(&mut user.predict(&hub));
    assert!(user.cached() == [CONFIG, file]);
}

#[test]
fn nothing_bad_is_cached() {
    let user = User::new();
    let unmeasured = Answer { head: "200 OK".into(), ..part(&user.weights, 0, 1000) };
    let faults = [
        (vec![status("404 -")], ["someone/tiny/resolve/main/config.json", "404"]),
        (vec![status("401 -")], ["401", "HF_TOKEN"]),
        (Vec::from_iter((0..5).map(|_| status("429 -\r\nretry-after: 0"))), ["429", "5 attempts"]),
        (vec![status("429 -\r\nretry-after: 3600")], ["429", "3600 s"]),
        (vec![whole(PAGE)], ["config.json", "web page"]),
        (vec![whole(br#"{"error": "blocked"}"#)], ["config.json", "architecture"]),
        (vec![whole(CONFIG), whole(PAGE)], ["model.safetensors", "web page"]),
        (vec![unmeasured], ["model.safetensors", "not whole"]),
    ];
    for (answers, words) in faults {
        fails(&mut user.predict(&serve(answers).0), &words);
        assert!(user.cached().iter().all(|file| file == CONFIG), "{words:?}");
    }
    // An earlier release may have cached a page.
    fs::write(user.cache().join("config.json"), PAGE).unwrap();
    succeeds(&mut user.predict(&serve(user.model()).0));
    assert!(user.cached() == [CONFIG, &user.weights]);
}

#[test]
fn the_token_comes_from_its_variable_or_its_file() {
    let user = User::new();
    fs::write(user.folder.path().join("secret"), "from-file\r\n").unwrap();
    for (variable, sent) in [("", "from-file"), ("from-variable", "from-variable")] {
        let (hub, requests) = serve(vec![status("404 -")]);
        fails(user.predict(&hub).env("HF_TOKEN_PATH", "secret").env("HF_TOKEN", variable), &["404"]);
        assert!(requests.recv().unwrap().lines().any(|line| line == format!("authorization: bearer {sent}")));
    }
}

#[test]
fn the_proxy_of_the_scheme_is_taken_unless_the_host_is_exempt() {
    let user = User::new();
    let cases: [(&[&str], &str, &str); 5] = [
        (&["http_proxy", "ALL_PROXY"], "", "411"),
        (&["HTTP_PROXY"], "", "411"),
        (&["all_proxy"], "", "411"),
        (&["HTTPS_PROXY"], "", "410"),
        (&["HTTP_PROXY"], "localhost, 127.0.0.1", "410"),
    ];
    for (variables, exempt, answer) in cases {
        let [hub, proxies @ ..] = ["410 -", "411 -", "412 -"].map(|head| serve(vec![status(head)]).0);
        fails(
            user.predict(&hub).envs(variables.iter().zip(proxies)).env("NO_PROXY", exempt),
            &[&format!("answered {answer}")],
        );
    }
}

//! Models by id, from a stand-in for the hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use kernite_nn::{Blueprint, Dataset};

use crate::{fails, json_lines, kernite, succeeds, workshop};

const CONFIG: &str = r#"{"architecture": "resnet18", "num_classes": 2, "label_names": ["cat", "dog"], "pretrained_cfg":
    {"input_size": [3, 32, 32], "interpolation": "bicubic", "crop_pct": 0.9, "mean": [0.5, 0.5, 0.5], "std": [0.2, 0.2, 0.2]}}"#;

/// Answers each request in turn with a status, a stated length and a body. Gives its address.
fn serve(answers: Vec<(u16, usize, Vec<u8>)>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for ((status, len, body), stream) in answers.into_iter().zip(listener.incoming()) {
            let mut stream = stream.unwrap();
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {len}\r\n\r\n").unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    address
}

#[test]
fn a_model_is_downloaded_once_and_a_cut_download_is_not_kept() {
    let workshop = workshop();
    let folder = workshop.path();
    let data = Dataset::open(folder.join("pictures"), Default::default(), 0, &mut drop).unwrap();
    Blueprint::find("resnet18").unwrap().fit(&data, None, 0).unwrap().1.save(folder.join("weights")).unwrap();
    let weights = std::fs::read(folder.join("weights")).unwrap();
    let endpoint = serve(vec![
        (404, 0, Vec::new()),
        (200, CONFIG.len(), CONFIG.into()),
        (200, weights.len(), weights[..1000].into()),
        (200, weights.len(), weights),
    ]);
    let predict = |offline: &str| {
        let mut command = kernite(folder, "predict --model someone/tiny --json pictures/red/0.png");
        command.env("HF_ENDPOINT", &endpoint).env("HF_HOME", folder.join("cache")).env("HF_HUB_OFFLINE", offline);
        command.env("NO_PROXY", "*").env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command
    };
    fails(&mut predict("1"), &["someone/tiny", "HF_HUB_OFFLINE"]);
    fails(&mut predict("0"), &["someone/tiny/resolve/main/config.json", "404"]);
    fails(&mut predict("0"), &["model.safetensors failed"]);
    let downloaded = succeeds(&mut predict("0"));
    assert!(["cat", "dog"].contains(&json_lines(&downloaded)[0]["top"][0]["label"].as_str().unwrap()));
    assert_eq!(succeeds(&mut predict("1")), downloaded);
}

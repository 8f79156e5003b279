use std::fs;

use kernite::{Device, Tensor};
use serde_json::Value;

use crate::{assert_refused, kernite};

#[test]
fn the_files_agree_and_the_saved_settings_repeat_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, cpu) = (folder.path(), Device::open("cpu").unwrap());
    for (model, first, second) in [("field", 1, 2), ("cuba", 3, 4)] {
        let line = format!("simulate --model {model} --steps 301 --seed 7 --device cpu");
        kernite(folder, &format!("{line} --cells 900")).unwrap();
        kernite(folder, &format!("{line} --config runs/simulation-{first}/config.toml")).unwrap();
        let read = |run: u32, name: &str| fs::read(folder.join(format!("runs/simulation-{run}/{name}"))).unwrap();
        assert!(read(first, "spikes.npy") == read(second, "spikes.npy"));

        let summary: Value = serde_json::from_slice(&read(first, "summary.json")).unwrap();
        let spikes = Tensor::from_npy(&cpu, &read(first, "spikes.npy")).unwrap().to_vec::<i32>().unwrap();
        let fired = std::collections::HashSet::<i32>::from_iter(spikes.chunks(2).map(|spike| spike[1]));
        assert!(summary["cells"] == 900 && summary["spikes"] == spikes.len() / 2, "{summary}");
        assert!(summary["cells_fired"] == fired.len() && !fired.is_empty(), "{summary}");
        assert_eq!(summary["mean_rate_hz"].is_f64(), model == "cuba");
        assert_eq!(Tensor::from_npy(&cpu, &read(first, "probes.npy")).unwrap().desc().sizes(), [301, 3]);
        let page = String::from_utf8(read(first, "report.html")).unwrap();
        assert!(page.contains(r#""cells":900"#) && !page.contains("src=") && !page.contains("http"));
    }
}

#[test]
fn refusals_are_one_line_and_lose_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, line) = (folder.path(), "simulate --model field --steps 5 --device cpu");
    kernite(folder, &format!("{line} --out old")).unwrap();
    fs::write(folder.join("bad.toml"), "[field]\nrech = 1").unwrap();
    let before = fs::read(folder.join("old/summary.json")).unwrap();
    for (options, words) in [
        ("--out old", "--overwrite"),
        ("--out old --overwrite --cells 900000000000", "synapses"),
        ("--out old --overwrite --config bad.toml", "bad.toml: line 2: unknown field `rech`"),
        ("--config none.toml", "cannot read none.toml"),
        ("--out bad.toml/inside", "cannot write to the folder bad.toml/inside"),
    ] {
        assert_refused(folder, &format!("{line} {options}"), words);
    }
    assert!(fs::read(folder.join("old/summary.json")).unwrap() == before && !folder.join("runs").exists());
    kernite(folder, "simulate --model cuba --steps 5 --device cpu --out old --overwrite").unwrap();
    assert!(!folder.join("old/positions.npy").exists());
}

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use kernite::{Device, DeviceKind, Tensor};
use kernite_cells::Run;
use serde_json::Value;

use crate::{assert_refused, kernite};

/// What each of a run's files holds.
fn results(folder: &Path) -> Vec<Option<Vec<u8>>> {
    Run::FILES.iter().map(|name| fs::read(folder.join(name)).ok()).collect()
}

fn simulate(folder: &Path, options: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kernite"));
    command.args(["simulate", "--device", "cpu"]).args(options.split(' ')).current_dir(folder);
    command
}

#[test]
fn the_files_agree_and_the_saved_settings_repeat_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, cpu) = (folder.path(), Device::open("cpu").unwrap());
    for (model, first, second) in [("field", 1, 2), ("cuba", 3, 4)] {
        let options = format!("--model {model} --steps 301 --seed {} --cells 900", u64::MAX);
        kernite(folder, &format!("simulate --device cpu {options}")).unwrap();
        kernite(folder, &format!("simulate --device cpu --config runs/simulation-{first}/config.toml")).unwrap();
        let read = |run: u32, name: &str| fs::read(folder.join(format!("runs/simulation-{run}/{name}"))).unwrap();
        assert!(["spikes.npy", "config.toml"].iter().all(|name| read(first, name) == read(second, name)));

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
    let (folder, line) = (folder.path(), "simulate --model field --steps 20 --device cpu");
    kernite(folder, &format!("{line} --out old")).unwrap();
    fs::write(folder.join("bad.toml"), "[field]\nrech = 1").unwrap();
    fs::write(folder.join("cuba.toml"), "[cuba]\ncells = 10").unwrap();
    fs::write(folder.join("wild.toml"), "[field.dynamics]\novershoot_gain = 1e6").unwrap();
    let before = results(&folder.join("old"));
    for (options, words) in [
        ("--out old", "--overwrite"),
        ("--out old --overwrite --cells 900000000000", "synapses"),
        ("--out old --overwrite --config bad.toml", "bad.toml: line 2: unknown field `rech`"),
        ("--config cuba.toml", "cuba.toml: the settings are all for cuba"),
        ("--out old --overwrite --config wild.toml", "the dynamics diverge"),
        ("--config none.toml", "cannot read none.toml"),
        ("--out bad.toml/inside", "cannot write to the folder bad.toml/inside"),
    ] {
        assert_refused(folder, &format!("{line} {options}"), words);
    }
    assert!(results(&folder.join("old")) == before && !folder.join("runs").exists());
    kernite(folder, "simulate --model cuba --steps 5 --device cpu --out old --overwrite").unwrap();
    assert!(!folder.join("old/positions.npy").exists());
}

#[test]
fn a_driven_network_fires_and_its_report_has_the_rate() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let rates = |drive: &str| {
        let settings = format!("steps = 1005\ncuba = {{ cells = 500, dynamics.rest_mv = -65 }}\n[drive]\n{drive}");
        fs::write(folder.join("driven.toml"), settings).unwrap();
        kernite(folder, "simulate --device cpu --config driven.toml --out run --overwrite").unwrap();
        let page = fs::read_to_string(folder.join("run/report.html")).unwrap();
        let data = page.split_once(r#"id="data">"#).unwrap().1.split_once("</script>").unwrap().0;
        let data: Value = serde_json::from_str(data).unwrap();
        let hz = Vec::from_iter(data["rate"]["hz"].as_array().unwrap().iter().flat_map(Value::as_f64));
        // A hundred bins of ten steps, and one of five.
        assert_eq!(hz.len(), 101);
        ((hz.iter().sum::<f64>() - hz[100] / 2.0) / 100.5, data["summary"]["mean_rate_hz"].as_f64().unwrap())
    };
    assert_eq!(rates(""), (0.0, 0.0));
    for (binned, mean) in ["current_mv = 20", "poisson_hz = 2500"].map(rates) {
        assert!(mean > 2.0 && (binned - mean).abs() < 1e-4, "{binned} and {mean} Hz");
    }
}

#[test]
fn a_folder_serves_one_command_at_a_time() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, options) = (folder.path(), "--model cuba --cells 50 --out run");
    let mut first = simulate(folder, &format!("{options} --steps 1000000000")).stdout(Stdio::piped()).spawn().unwrap();
    // It speaks once it holds the folder.
    BufReader::new(first.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let line = format!("simulate --device cpu --steps 5 {options}");
    let seconds = [kernite(folder, &line), kernite(folder, &format!("{line} --overwrite"))];
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(seconds.iter().all(|second| *second == Err("error: another run is using run\n".into())), "{seconds:?}");
    kernite(folder, &line).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn no_failed_write_loses_the_earlier_run() {
    let root = tempfile::tempdir().unwrap();
    let (root, out) = (root.path(), root.path().join("run"));
    // Only a field has positions, so one order must remove them and the other must take them back.
    for models in [["field", "cuba"], ["cuba", "field"]] {
        let options = models.map(|model| format!("--model {model} --cells 60 --steps 3 --out run --overwrite"));
        let [new, old] = [&options[1], &options[0]].map(|options| {
            assert!(simulate(root, options).output().unwrap().status.success());
            results(&out)
        });
        testkit::fail_at_each_write(|failure| {
            fs::remove_dir_all(&out).and_then(|()| fs::create_dir(&out)).unwrap();
            let files = Run::FILES.iter().zip(&old).filter_map(|(name, bytes)| Some((name, bytes.as_ref()?)));
            files.for_each(|(name, bytes)| fs::write(out.join(name), bytes).unwrap());
            let output = failure.run(&mut simulate(root, &options[1]));
            let left = results(&out);
            // The report and the summary hold times.
            let is_new = left[..4] == new[..4] && left[4..].iter().zip(&old[4..]).all(|(a, b)| a.is_some() && a != b);
            match output.status.code() {
                Some(0) => assert!(is_new, "{failure}"),
                Some(_) => assert!(left == old && output.stderr.starts_with(b"error: cannot write"), "{failure}"),
                None if is_new => {}
                None => {
                    // Killed between two renames, it leaves no summary, and the next command puts the old run back.
                    assert!(left == old || left[5].is_none(), "{failure}");
                    assert_refused(root, "simulate --model field --out run", "--overwrite");
                    assert!(results(&out) == old, "{failure}");
                }
            }
        });
    }
}

#[test]
#[cfg(target_os = "linux")]
fn no_memory_limit_loses_the_earlier_run() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, line) = (folder.path(), "simulate --device cpu --config busy.toml --out run --overwrite");
    // Every cell spikes on every step: 24 MB of spikes.
    let settings = "cuba = { cells = 1000, probability = 0, dynamics = { threshold_mv = -99, refractory_ms = 0 } }";
    fs::write(folder.join("busy.toml"), settings).unwrap();
    kernite(folder, &format!("{line} --steps 2")).unwrap();
    let (old, mut refusals) = (results(&folder.join("run")), Vec::new());
    for megabytes in (16..200).step_by(8) {
        let script = format!(r#"ulimit -d {megabytes}000; RAYON_NUM_THREADS=1 exec "$0" {line} --steps 3000"#);
        let arguments = ["-c", &script, env!("CARGO_BIN_EXE_kernite")];
        let output = Command::new("sh").args(arguments).current_dir(folder).output().unwrap();
        if output.status.success() {
            break;
        }
        assert!(output.status.code() == Some(1) && results(&folder.join("run")) == old, "{megabytes} MB: {output:?}");
        refusals.push(String::from_utf8(output.stderr).unwrap());
    }
    assert!(["record", "report"].iter().all(|what| refusals.concat().contains(what)), "{refusals:?}");
    assert!(fs::metadata(folder.join("run/spikes.npy")).unwrap().len() > 24_000_000);
}

#[test]
fn a_device_with_small_blocks_gives_the_same_spikes() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let Some(device) = testkit::devices().iter().find(|device| device.kind() == DeviceKind::OpenCl) else { return };
    for model in ["field", "cuba"] {
        // PoCL reads the limit. Another driver just runs twice.
        let [usual, small] = ["1024", "64"].map(|limit| {
            let options = format!("--model {model} --cells 700 --steps 130 --out run --overwrite");
            let mut command = Command::new(env!("CARGO_BIN_EXE_kernite"));
            command.args(["simulate", "--device", device.name()]).args(options.split(' ')).current_dir(folder);
            let output = command.env("POCL_MAX_WORK_GROUP_SIZE", limit).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            fs::read(folder.join("run/spikes.npy")).unwrap()
        });
        assert!(usual == small && usual.len() > 400, "{model}");
    }
}

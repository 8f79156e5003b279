//! `kernite train` and `kernite predict`, as a user runs them.

#[cfg(target_os = "linux")]
mod failures;
mod hub;
#[cfg(feature = "mpi")]
mod mpi;
mod options;
mod resume;
mod segment;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use image::{Rgb, RgbImage};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

/// A class whose name would be markup, if the report let it.
const ODD_CLASS: &str = "é & co";

const SMALL_MODEL: &str = r#"
input = [3, 12, 12]
layers = [
  { type = "conv", channels = 4, kernel = 3 }, { type = "batch-norm" }, { type = "relu" },
  { type = "dropout", probability = 0.1 }, { type = "linear" },
]"#;

fn workshop() -> TempDir {
    workshop_of(20)
}

/// A folder with `small.toml`, and so many `pictures` of each of two colours, in mixed sizes.
fn workshop_of(count: u32) -> TempDir {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("small.toml"), SMALL_MODEL).unwrap();
    for (channel, class) in ["red", ODD_CLASS].into_iter().enumerate() {
        let class = folder.path().join("pictures").join(class);
        fs::create_dir_all(&class).unwrap();
        for number in 0..count {
            let pixel =
                |x, y| Rgb([0, 1, 2].map(|index| ((x * 3 + y * number) % 90) as u8 + 150 * u8::from(index == channel)));
            RgbImage::from_fn(14 + number, 30 - number, pixel).save(class.join(format!("{number}.png"))).unwrap();
        }
    }
    folder
}

fn kernite(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kernite"));
    let (subcommand, rest) = line.split_once(' ').unwrap();
    command
        .current_dir(folder)
        .arg(subcommand)
        .args((!line.contains("--device") && subcommand != "export").then_some("--device=cpu"))
        .args(rest.split(' '));
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert_eq!((status.code(), message.lines().count()), (Some(1), 1), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn metrics(run: &Path) -> Vec<Value> {
    json_lines(&fs::read_to_string(run.join("metrics.jsonl")).unwrap())
}

/// The files in a folder, if it is there, without hidden ones.
fn files_of(folder: &Path) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(Result::unwrap);
    let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    shown.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
}

fn copy_run(from: &Path, to: &Path) {
    _ = fs::remove_dir_all(to);
    fs::create_dir(to).unwrap();
    files_of(from).into_iter().for_each(|(name, bytes)| fs::write(to.join(name), bytes).unwrap());
}

#[test]
fn the_built_in_sample_trains_to_80_percent_in_a_fresh_folder() {
    let folder = tempdir().unwrap();
    fs::create_dir_all(folder.path().join("runs/7")).unwrap();
    succeeds(&mut kernite(folder.path(), "train --seed 0"));
    let lines = metrics(&folder.path().join("runs/8"));
    assert_eq!(lines.iter().map(|line| line["epoch"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    let last = |key: &str| lines[4][key].as_f64().unwrap();
    assert!(last("test_accuracy") >= 0.8 && last("train_loss") < 0.5 && last("images_per_s") > 0.0, "{}", lines[4]);
}

#[test]
fn a_picture_folder_gives_a_model_that_predicts() {
    let folder = workshop();
    let printed = succeeds(&mut kernite(
        folder.path(),
        "train --model small.toml --data pictures --batch-size 4 --out run --profile",
    ));
    assert!(printed.contains("batch-norm + relu"), "{printed}");
    let report = fs::read_to_string(folder.path().join("run/report.html")).unwrap();
    assert!(report.contains("é &amp; co") && !report.contains(ODD_CLASS) && !report.contains("http"));

    let output = kernite(folder.path(), "predict --model run --json small.toml pictures/red/3.png").output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("skipping small.toml"));
    let [line] = &json_lines(&String::from_utf8(output.stdout).unwrap())[..] else { panic!("expected one line") };
    assert_eq!(
        (&line["file"], &line["top"][0]["index"], &line["top"][0]["label"]),
        (&"pictures/red/3.png".into(), &0.into(), &"red".into())
    );
    let [best, other] = [0, 1].map(|place| line["top"][place]["probability"].as_f64().unwrap());
    assert!(best > 0.9 && (best + other - 1.0).abs() < 1e-9, "{line}");

    fs::write(folder.path().join("pictures/red/Thumbs.db"), "junk").unwrap();
    let lines =
        json_lines(&succeeds(&mut kernite(folder.path(), "predict --model run --json pictures pictures/red/3.png")));
    assert_eq!((lines.len(), &lines[0]["file"], &lines[40]["file"]), (41, &"pictures/red/0.png".into(), &line["file"]));
    fails(&mut kernite(folder.path(), "predict --model run run"), &["run has no pictures"]);
}

#[test]
fn an_export_predicts_as_its_run_does() {
    let workshop = workshop_of(5);
    let folder = workshop.path();
    succeeds(&mut kernite(folder, "train --model small.toml --data pictures --epochs 1 --out run"));
    succeeds(&mut kernite(folder, "export --model run --out small.onnx"));
    let predict = |model| succeeds(&mut kernite(folder, &format!("predict --model {model} --json --raw pictures")));
    assert_eq!(predict("small.onnx"), predict("run"));

    let before = files_of(&folder.join("run"));
    fails(&mut kernite(folder, "export --model run --out run/model.safetensors"), &["only a .onnx file"]);
    assert!(files_of(&folder.join("run")) == before);
    fails(&mut kernite(folder, "export --model unet --out unet.onnx"), &["no weights"]);
    fails(&mut kernite(folder, "export --model run --out absent/small.onnx"), &["cannot write", "absent"]);
    fails(&mut kernite(folder, "predict --model absent.onnx pictures"), &["absent.onnx"]);
    let whole = fs::read(folder.join("small.onnx")).unwrap();
    fs::write(folder.join("cut.onnx"), &whole[..whole.len() / 2]).unwrap();
    fails(&mut kernite(folder, "predict --model cut.onnx pictures"), &["cut.onnx"]);
}

#[test]
fn an_autoencoder_learns_a_flat_folder() {
    let folder = workshop();
    succeeds(&mut kernite(
        folder.path(),
        "train --model autoencoder --data pictures/red --image-size 14 --batch-size 2 --epochs 8 --out run",
    ));
    let lines = metrics(&folder.path().join("run"));
    assert!(lines[7]["test_loss"].as_f64().unwrap() < 0.3 * lines[0]["train_loss"].as_f64().unwrap(), "{lines:?}");
    assert!(fs::read_to_string(folder.path().join("run/report.html")).unwrap().contains("alt=\"error\""));
}

#[test]
#[cfg(target_os = "linux")]
fn a_network_that_memory_cannot_hold_is_refused() {
    let folder = workshop();
    let mut capped = Command::new("sh");
    let script = r#"ulimit -v 2000000; exec "$0" train --device cpu --image-size 1200"#;
    fails(capped.current_dir(&folder).args(["-c", script, env!("CARGO_BIN_EXE_kernite")]), &["no room", "parameters"]);

    // Each of these layers keeps 2.7 GB, and they have few weights.
    let layers = "{type='conv', channels=1, kernel=1}, {type='upsample', factor=16},".to_owned()
        + &"{type='conv', channels=1, kernel=1},".repeat(4000);
    let model = format!("layers = [{layers} {{type='global-max-pool'}}, {{type='linear'}}]");
    fs::write(folder.path().join("deep.toml"), model).unwrap();
    fails(&mut kernite(folder.path(), "train --device cpu --model deep.toml --batch-size 3400"), &["layer", "bytes"]);
}

#[test]
fn faults_are_one_line_and_leave_nothing_behind() {
    let folder = workshop();
    let faults: [(&str, &[&str]); 9] = [
        ("--device tpu", &["tpu"]),
        ("--data nowhere", &["nowhere"]),
        ("--model resnet19", &["resnet19", "resnet18"]),
        ("--model missing.toml", &["missing.toml"]),
        ("--model alexnet --image-size 20", &["layer 7 (max-pool)"]),
        ("--freeze conv9", &["conv9", "conv1"]),
        ("--epochs 0", &["epochs is 0"]),
        ("--out small.toml/run", &["small.toml/run"]),
        ("--out pictures --resume", &["pictures has no run"]),
    ];
    for (options, words) in faults {
        fails(&mut kernite(folder.path(), &format!("train {options}")), words);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
#[cfg(not(feature = "mpi"))]
fn ranks_that_slurm_starts_through_pmix_do_not_train_apart() {
    let folder = workshop();
    let mut rank = kernite(folder.path(), "train --model small.toml --data pictures --epochs 1");
    succeeds(rank.env("SLURM_STEP_NUM_TASKS", "4").env("SLURM_LOCALID", "1"));
    fails(rank.env("PMIX_RANK", "1"), &["4 processes", "--features mpi"]);
}

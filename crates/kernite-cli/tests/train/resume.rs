//! A run outlives signals, divergence and mistaken commands.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

use crate::{copy_run, fails, files_of, kernite, metrics, succeeds, workshop};

const TRAIN: &str = "train --model small.toml --data pictures --batch-size 3 --rate 0.0001";

fn read(folder: &Path, file: &str) -> Vec<u8> {
    fs::read(folder.join(file)).unwrap()
}

/// A run that has no end in sight, once it has printed this many lines.
fn running(folder: &Path, line: &str, lines: usize) -> Child {
    let mut child = kernite(folder, &format!("{line} --epochs 1000000"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().take(lines).count(), lines);
    child
}

#[test]
fn a_run_that_is_killed_or_interrupted_ends_with_the_same_bits() {
    let workshop = workshop();
    let folder = workshop.path();
    for (line, lines) in [(&*format!("{TRAIN} --out run"), 1), ("train --resume --out run", 3)] {
        let mut child = running(folder, line, lines);
        fails(&mut kernite(folder, "train --resume --out run"), &["another run"]);
        child.kill().unwrap();
        child.wait().unwrap();
    }
    #[cfg(unix)]
    {
        let child = running(folder, "train --resume --out run", 2);
        succeeds(std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
        assert!(String::from_utf8_lossy(&child.wait_with_output().unwrap().stderr).contains("the run is saved"));
    }
    let epochs = metrics(&folder.join("run")).len() + 2;
    succeeds(&mut kernite(folder, &format!("train --resume --out run --epochs {epochs}")));
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out alone --epochs {epochs}")));
    assert!(read(folder, "run/model.safetensors") == read(folder, "alone/model.safetensors"));
    assert_eq!(metrics(&folder.join("run")).len(), epochs);
}

#[test]
fn a_run_of_one_of_timms_models_is_a_folder_in_timms_form() {
    let workshop = workshop();
    let (folder, train) = (workshop.path(), "train --model mobilenetv2_035 --data pictures --image-size 16");
    let files = |run: &str| {
        let names = files_of(&folder.join(run)).into_keys().map(|name| name.into_string().unwrap());
        Vec::from_iter(names.filter(|name| name.ends_with("tensors") || name == "config.json")).join(" ")
    };
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out run --epochs 1")));
    succeeds(&mut kernite(folder, &format!("{train} --out run --epochs 1 --overwrite")));
    succeeds(&mut kernite(folder, "train --resume --out run --epochs 2"));
    assert_eq!(files("run"), "best.tensors checkpoint.tensors config.json model.safetensors");

    fs::create_dir(folder.join("alone")).unwrap();
    fs::write(folder.join("alone/config.json"), "{\"mine\": 1}").unwrap();
    succeeds(&mut kernite(folder, &format!("{train} --out alone --epochs 2")));
    assert!(read(folder, "run/model.safetensors") == read(folder, "alone/model.safetensors"));
    assert_eq!(read(folder, "alone/config.json"), b"{\"mine\": 1}");

    succeeds(&mut kernite(folder, "train --model run/best.tensors --data pictures --out next --epochs 1"));
    assert_eq!(read(folder, "next/config.json"), read(folder, "run/config.json"));
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out run --epochs 1 --overwrite")));
    assert_eq!(files("run"), "best.safetensors checkpoint.safetensors model.safetensors");
}

/// `auto` loads the OpenCL drivers, which may bring signal handlers of their own.
#[cfg(unix)]
#[test]
fn a_signal_saves_the_run_whatever_drivers_are_loaded() {
    let workshop = workshop();
    for signal in ["INT", "TERM"] {
        let child = running(workshop.path(), &format!("{TRAIN} --device auto --out {signal}"), 2);
        succeeds(std::process::Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
        let output = child.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("the run is saved"), "SIG{signal}: {output:?}");
    }
}

#[test]
fn an_earlier_run_is_kept_until_told_otherwise() {
    let workshop = workshop();
    let folder = workshop.path();
    let train = |options: &str| kernite(folder, &format!("{TRAIN} --out run {options}"));
    succeeds(&mut train("--epochs 1"));
    let saved = read(folder, "run/checkpoint.safetensors");
    fails(&mut train("--epochs 1"), &["--resume", "--overwrite"]);
    fails(&mut train("--overwrite --data nowhere"), &["nowhere"]);
    fails(&mut train("--resume --seed 1"), &["seed is 1", "began with 0"]);

    fs::rename(folder.join("pictures/red/0.png"), folder.join("0.png")).unwrap();
    fails(&mut train("--resume"), &["data has changed"]);
    fs::rename(folder.join("0.png"), folder.join("pictures/red/0.png")).unwrap();

    assert!(succeeds(&mut train("--resume --epochs 1")).contains("finished with epoch 1"));
    succeeds(&mut train("--resume --epochs 2"));
    fails(&mut train("--resume --epochs 1"), &["epochs is 1", "finished 2"]);

    fs::write(folder.join("run/checkpoint.safetensors"), &saved[..saved.len() - 1]).unwrap();
    fails(&mut train("--resume"), &["checkpoint.safetensors"]);

    fs::remove_file(folder.join("run/checkpoint.safetensors")).unwrap();
    let left = files_of(&folder.join("run"));
    fails(&mut train("--resume"), &["no checkpoint.safetensors", "--model run"]);
    assert!(files_of(&folder.join("run")) == left);
    succeeds(&mut train("--overwrite --epochs 1 --seed 1"));
}

#[test]
fn a_run_that_diverges_leaves_the_one_that_it_was_to_overwrite() {
    let workshop = workshop();
    let (folder, run) = (workshop.path(), workshop.path().join("run"));
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out run --epochs 1")));
    let old = files_of(&run);
    let overwrite =
        |options: &str| kernite(folder, &format!("{TRAIN} --out run --overwrite --optimizer sgd {options}"));
    for model in ["run", "small.toml"] {
        fails(&mut overwrite(&format!("--model {model} --rate 1e30")), &["epoch 1", "earlier run is still in run"]);
        assert!(files_of(&run) == old);
    }
    for _ in 0..2 {
        fails(&mut overwrite("--model run --schedule step:2:1e35"), &["epoch 3", ".replaced"]);
        assert!(files_of(&run.join(".replaced")) == old);
    }
    succeeds(&mut overwrite("--model run/.replaced --epochs 2"));
    assert!(!run.join(".replaced").exists());
}

#[test]
fn a_second_process_cannot_overwrite_a_run_in_progress() {
    let workshop = workshop();
    let mut child = running(workshop.path(), &format!("{TRAIN} --out run"), 2);
    fails(&mut kernite(workshop.path(), &format!("{TRAIN} --out run --overwrite")), &["another run"]);
    succeeds(&mut kernite(workshop.path(), "predict --model run pictures/red/0.png"));
    child.kill().unwrap();
    child.wait().unwrap();
}

#[cfg(unix)]
#[test]
fn an_overwrite_that_is_interrupted_in_its_first_epoch_keeps_the_old_run() {
    let workshop = workshop();
    let folder = workshop.path();
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out run --epochs 1")));
    let old = files_of(&folder.join("run"));
    let child = running(folder, "train --batch-size 1 --out run --overwrite", 1);
    succeeds(std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    assert!(String::from_utf8_lossy(&child.wait_with_output().unwrap().stderr).contains("earlier run is still in"));
    assert!(files_of(&folder.join("run")) == old);
}

/// Earlier releases left these formats out, so their runs have the fingerprint of the other pictures alone.
#[test]
fn a_run_goes_on_without_the_pictures_that_could_not_be_read_when_it_began() {
    let workshop = workshop();
    let folder = workshop.path();
    succeeds(&mut kernite(folder, &format!("{TRAIN} --out run --epochs 1")));
    copy_run(&folder.join("run"), &folder.join("alone"));
    succeeds(&mut kernite(folder, "train --resume --out alone --epochs 2"));
    for name in ["new.tiff", "new.ppm"] {
        image::RgbImage::new(9, 9).save(folder.join("pictures/red").join(name)).unwrap();
    }
    succeeds(&mut kernite(folder, "train --resume --out run --epochs 2"));
    assert!(read(folder, "run/model.safetensors") == read(folder, "alone/model.safetensors"));
}

#[test]
fn a_loss_that_turns_nan_stops_the_run_and_keeps_the_last_epoch() {
    let workshop = workshop();
    let folder = workshop.path();
    let options = "--optimizer sgd --schedule step:2:1e35 --out run";
    fails(&mut kernite(folder, &format!("{TRAIN} {options}")), &["epoch 3", "lower rate", "last good checkpoint"]);
    succeeds(&mut kernite(folder, &format!("{TRAIN} {options} --out good --epochs 2")));
    assert!(read(folder, "run/model.safetensors") == read(folder, "good/model.safetensors"));
    assert_eq!(metrics(&folder.join("run")).len(), 2);
}

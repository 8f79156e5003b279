//! No failing write, kill or memory limit loses a result.

use std::fs;
use std::path::Path;
use std::process::Command;

use kernite_nn::{Blueprint, Weights};
use testkit::fail_at_each_write;

use crate::{SMALL_MODEL, copy_run, files_of, kernite, metrics, succeeds, workshop_of};

const TRAIN: &str = "train --data pictures --batch-size 32 --out run";

/// What `predict` would run.
fn weights(run: &Path) -> Weights {
    Blueprint::find(run.to_str().unwrap()).unwrap().load().unwrap().1
}

/// The weights after each of two epochs. The run after the first is kept as `name`.
fn two_epochs(folder: &Path, name: &str) -> [Weights; 2] {
    succeeds(&mut kernite(folder, &format!("{TRAIN} --model {name}.toml --epochs 1 --overwrite")));
    copy_run(&folder.join("run"), &folder.join(name));
    succeeds(&mut kernite(folder, "train --resume --out run --epochs 2"));
    [weights(&folder.join(name)), weights(&folder.join("run"))]
}

/// The run goes on to the bits of one that nothing disturbed, and leaves only its own files.
#[track_caller]
fn assert_resumes_to(folder: &Path, expected: &Weights) {
    succeeds(&mut kernite(folder, "train --resume --out run --epochs 2"));
    let run = folder.join("run");
    assert!(Weights::load(run.join("model.safetensors")).unwrap() == *expected);
    assert_eq!((metrics(&run).len(), fs::read_dir(&run).unwrap().count()), (2, 8));
}

#[test]
fn an_overwritten_run_is_whole_until_its_successor_has_finished() {
    let workshop = workshop_of(3);
    let (folder, run) = (workshop.path(), workshop.path().join("run"));
    fs::write(folder.join("wide.toml"), SMALL_MODEL.replace("channels = 4", "channels = 5")).unwrap();
    let (old, new) = (two_epochs(folder, "small"), two_epochs(folder, "wide"));
    fail_at_each_write(|failure| {
        copy_run(&folder.join("small"), &run);
        let output = failure.run(&mut kernite(folder, &format!("{TRAIN} --model wide.toml --epochs 2 --overwrite")));
        let found = weights(&run);
        if found != new[1] {
            assert!(!output.status.success() && (found == old[0] || found == new[0]), "{failure}");
            let places = if found == old[0] { &["."][..] } else { &[".replaced", ".saved/.replaced"] };
            let is_kept = |place: &&str| files_of(&run.join(place)) == files_of(&folder.join("small"));
            assert!(places.iter().any(is_kept), "{failure}");
        }
        assert_resumes_to(folder, if found == old[0] { &old[1] } else { &new[1] });
    });
}

#[test]
fn a_resumed_run_keeps_its_last_epoch() {
    let workshop = workshop_of(3);
    let (folder, run) = (workshop.path(), workshop.path().join("run"));
    let epochs = two_epochs(folder, "small");
    fail_at_each_write(|failure| {
        copy_run(&folder.join("small"), &run);
        let output = failure.run(&mut kernite(folder, "train --resume --out run --epochs 2"));
        assert!(epochs[usize::from(output.status.success())..].contains(&weights(&run)), "{failure}");
        assert_resumes_to(folder, &epochs[1]);
    });
}

#[test]
fn a_new_run_either_resumes_or_has_not_begun() {
    let workshop = workshop_of(3);
    let (folder, run) = (workshop.path(), workshop.path().join("run"));
    let epochs = two_epochs(folder, "small");
    let train = || kernite(folder, &format!("{TRAIN} --model small.toml --epochs 1"));
    fail_at_each_write(|failure| {
        fs::remove_dir_all(&run).unwrap();
        failure.run(&mut train());
        if !["run.json", ".saved"].iter().any(|name| run.join(name).exists()) {
            succeeds(&mut train());
        }
        assert_resumes_to(folder, &epochs[1]);
    });
}

/// The search ends at the limits on both sides of the least that runs, where an abort would be.
#[test]
fn a_memory_limit_brings_a_run_or_a_refusal_before_training() {
    let workshop = workshop_of(3);
    let folder = workshop.path();
    let model = "layers = [{type='conv', channels=32, kernel=1}, {type='batch-norm'},
        {type='linear', features=384}, {type='linear'}]";
    fs::write(folder.join("heavy.toml"), format!("input = [3, 16, 16]\n{model}")).unwrap();
    let runs_within = |mebibytes: usize| {
        let train = kernite(folder, &format!("{TRAIN} --model heavy.toml --epochs 1 --overwrite"));
        let (mut capped, before) = (Command::new("sh"), files_of(&folder.join("run")));
        capped.args(["-c", &format!(r#"ulimit -v {}; exec "$@""#, mebibytes << 10), "-"]).arg(train.get_program());
        let output = capped.args(train.get_args()).env("RAYON_NUM_THREADS", "2").current_dir(folder).output().unwrap();
        let is_refused = output.status.code() == Some(1)
            && output.stdout.is_empty()
            && String::from_utf8_lossy(&output.stderr).contains("no room")
            && files_of(&folder.join("run")) == before;
        assert!(output.status.success() || is_refused, "{mebibytes} MiB: {output:?}");
        output.status.success()
    };
    let (mut refused, mut enough) = (96, 352);
    assert!(runs_within(enough) && !runs_within(refused));
    while enough - refused > 4 {
        let middle = (refused + enough) / 2;
        *(if runs_within(middle) { &mut enough } else { &mut refused }) = middle;
    }
}

//! Runs that earlier releases stored, whole and damaged. `tests/stored` has one for each version of the format.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use kernite_nn::run::{Destination, Environment, Recipe, Run};
use kernite_nn::{Blueprint, Dataset, Loss, Precision, Predictor, Result};
use tempfile::TempDir;
use testkit::{Random, fuzz};

use crate::{assert_close, cpu};

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

fn copy_of(name: &str) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in stored(name).read_dir().unwrap().map(|file| file.unwrap()) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

fn data() -> Dataset {
    Dataset::open(stored("idx"), Loss::CrossEntropy, 0, &mut drop).unwrap()
}

fn resume(folder: &Path) -> Result<Run> {
    let mut recipe = Recipe::default();
    (recipe.data, recipe.epochs) = (Some(stored("idx")), Some(3));
    Run::open(&cpu(), recipe, &Destination::Resume(folder.into()), &Environment::default(), &mut drop)
}

/// Damages a safetensors file, mostly within its header, whose stated length stays right.
fn damaged_safetensors(random: &mut Random, bytes: &[u8]) -> Vec<u8> {
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, payload) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = random.damaged(header);
    let sealed = [&(header.len() as u64).to_le_bytes(), &header[..], payload].concat();
    if random.chance(0.8) { sealed } else { random.damaged(bytes) }
}

#[test]
fn a_run_of_version_1_predicts_and_resumes() -> Result<()> {
    let (model, weights) = Blueprint::find(stored("run-v1").to_str().unwrap())?.load()?;
    let loss = Predictor::new(&cpu(), &model, &weights, 4, Precision::F32)?.evaluate(data().test())?.loss;
    let folder = copy_of("run-v1");
    let mut run = resume(folder.path())?;
    assert_eq!(run.epochs(), (2, 3));
    assert_close("the stored test loss", &[loss as f32], &[run.history()[1].test_loss as f32], 1e-5);

    assert!(run.epoch(&mut |_| ControlFlow::Continue(()))?.is_continue());
    assert_close("the third epoch's test loss", &[run.history()[2].test_loss as f32], &[1.07819], 1e-4);
    Ok(())
}

#[test]
fn a_checkpoint_whose_counts_disagree_is_refused() {
    let whole = fs::read(stored("run-v1/checkpoint.safetensors")).unwrap();
    for (key, words) in [(r#"position\":{\"epoch\":"#, "after 9 epochs"), (r#"updates\":"#, "9 updates")] {
        let (folder, mut bytes) = (copy_of("run-v1"), whole.clone());
        bytes[whole.windows(key.len()).position(|at| at == key.as_bytes()).unwrap() + key.len()] = b'9';
        fs::write(folder.path().join("checkpoint.safetensors"), bytes).unwrap();
        let message = resume(folder.path()).map(drop).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn fuzz_idx() {
    let folder = copy_of("idx");
    let mut names = Vec::from_iter(folder.path().read_dir().unwrap().map(|file| file.unwrap().path()));
    names.sort();
    fuzz("IDX", 3000, |random| {
        let path = random.pick(&names);
        let whole = fs::read(&path).unwrap();
        fs::write(&path, random.damaged(&whole)).unwrap();
        let read = Dataset::open(folder.path(), Loss::CrossEntropy, 0, &mut drop);
        fs::write(&path, whole).unwrap();
        // One file alone cannot change a count that two of them state.
        read.map(|data| assert_eq!((data.train().len(), data.test().len()), (12, 6))).is_ok()
    });
}

#[test]
fn fuzz_model_files() {
    let data = data();
    let texts = [
        include_str!("../every-layer.toml"),
        include_str!("../every-join.toml"),
        include_str!("../stored/run-v1/model.toml"),
    ];
    fuzz("model files", 3000, |random| {
        let whole = random.pick(&texts);
        let text = random.damaged_text(whole);
        let Ok((model, weights)) = Blueprint::from_toml(&text).and_then(|read| read.fit(&data, None, 0)) else {
            return false;
        };
        let written = model.to_toml().unwrap();
        let (again, _) = Blueprint::from_toml(&written).unwrap().fit(&data, None, 0).unwrap();
        assert_eq!(again.to_toml().unwrap(), written);
        Predictor::new(&cpu(), &model, &weights, 1, Precision::F32).is_ok()
    });
}

#[test]
fn fuzz_checkpoints() {
    fuzz("checkpoints", 1000, |random| {
        let (folder, name) = (copy_of("run-v1"), random.pick(&["checkpoint.safetensors", "run.json"]));
        let whole = fs::read(stored("run-v1").join(name)).unwrap();
        let bytes = if name == "run.json" { random.damaged(&whole) } else { damaged_safetensors(random, &whole) };
        fs::write(folder.path().join(name), bytes).unwrap();
        resume(folder.path()).and_then(|mut run| run.epoch(&mut |_| ControlFlow::Continue(()))).is_ok()
    });
}

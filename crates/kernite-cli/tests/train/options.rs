//! The best epoch, patience, balancing, the final test and `kernite eval`.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use kernite_nn::run::{Destination, Environment, Recipe, Run};

use crate::{ODD_CLASS, copy_run, fails, json_lines, kernite, metrics, succeeds, workshop};

const TRAIN: &str = "train --model small.toml --batch-size 4";

/// Stops after the first epoch, and again within the second.
pub fn assert_resumes_exactly(folder: &Path, train: &str) {
    succeeds(&mut kernite(folder, &format!("{train} --epochs 3 --out alone")));
    succeeds(&mut kernite(folder, &format!("{train} --epochs 1 --out run")));
    let (mut recipe, cpu) = (Recipe::default(), kernite::Device::open("cpu").unwrap());
    recipe.epochs = Some(3);
    let mut run =
        Run::open(&cpu, recipe, &Destination::Resume(folder.join("run")), &Environment::default(), &mut drop).unwrap();
    assert!(run.epoch(&mut |_| ControlFlow::Break(())).unwrap().is_break());
    drop(run);
    succeeds(&mut kernite(folder, "train --resume --out run"));
    for file in ["model.safetensors", "best.safetensors"] {
        assert!(fs::read(folder.join("run").join(file)).unwrap() == fs::read(folder.join("alone").join(file)).unwrap());
    }
}

#[test]
fn a_rare_class_gets_a_warning_and_every_option_resumes_exactly() {
    let workshop = workshop();
    let (folder, train) = (workshop.path(), format!("{TRAIN} --data pictures"));
    (3..20).for_each(|number| fs::remove_file(folder.join(format!("pictures/red/{number}.png"))).unwrap());
    let warnings = |options: &str| kernite(folder, &format!("{train} --epochs 1{options}")).output().unwrap().stderr;
    assert!(
        String::from_utf8(warnings("")).unwrap().contains(r#""red" has 2 pictures"#)
            && warnings(" --balance").is_empty()
    );
    assert_resumes_exactly(
        folder,
        &format!("{train} --balance --mixup 0.4 --color-jitter 0.3 --label-smoothing 0.1 --no-crop"),
    );
    fails(&mut kernite(folder, "train --resume --out run --mixup 0.2"), &["mixup", "0.4"]);
    for (option, word) in [
        ("--mixup -1", "mixup"),
        ("--patience 0", "patience"),
        ("--loss dice", "masks"),
        ("--loss squared-error", "made for"),
    ] {
        fails(&mut kernite(folder, &format!("{train} {option}")), &[word]);
    }
}

#[test]
fn patience_stops_after_the_best_epoch_whose_weights_take_the_final_test() {
    let workshop = workshop();
    let folder = workshop.path();
    // With its classes swapped, `val` gets worse as the model learns.
    for (part, classes) in [("train", ["red", ODD_CLASS]), ("val", [ODD_CLASS, "red"]), ("test", ["red", ODD_CLASS])] {
        fs::create_dir_all(folder.join("data").join(part)).unwrap();
        for (from, to) in ["red", ODD_CLASS].into_iter().zip(classes) {
            copy_run(&folder.join("pictures").join(from), &folder.join("data").join(part).join(to));
        }
    }
    let printed = succeeds(&mut kernite(folder, &format!("{TRAIN} --data data --epochs 50 --patience 2 --out run")));
    let lines = metrics(&folder.join("run"));
    assert!(
        lines.len() == 3 && printed.contains("best epoch was 1") && lines[2]["final_test"]["epoch"] == 1,
        "{printed}"
    );
    let scores =
        |model| json_lines(&succeeds(&mut kernite(folder, &format!("eval --model {model} --data data --json"))));
    let (best, last) = (scores("run/best.safetensors"), scores("run"));
    for (found, stored) in [
        (&best[0], &lines[0]["test_loss"]),
        (&best[1], &lines[2]["final_test"]["loss"]),
        (&last[0], &lines[2]["test_loss"]),
    ] {
        assert!((found["loss"].as_f64().unwrap() - stored.as_f64().unwrap()).abs() < 1e-5, "{found} is not {stored}");
    }
    assert!(succeeds(&mut kernite(folder, "train --resume --out run")).contains("a greater --patience"));
    succeeds(&mut kernite(folder, "train --resume --out run --patience 3"));
    assert_eq!(metrics(&folder.join("run")).len(), 4);

    fs::remove_dir_all(folder.join("pictures/red")).unwrap();
    let table = succeeds(&mut kernite(folder, "eval --model run --data pictures"));
    assert!(
        table.contains("20 pictures") && table.contains("accuracy 100.00%") && table.contains(ODD_CLASS),
        "{table}"
    );
    fs::rename(folder.join("pictures").join(ODD_CLASS), folder.join("pictures/blue")).unwrap();
    fails(&mut kernite(folder, "eval --model run --data pictures"), &["blue", "red"]);
    fails(&mut kernite(folder, "predict --model run --out masks pictures"), &["does not segment"]);
}

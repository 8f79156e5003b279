//! Tuning and the files that remember it. The cache's folder is a setting of the process, so children do the tuning.

use std::path::{Path, PathBuf};
use std::process::Command;

use kernite::PlanOptions;

use super::{Layer, cpu};

/// The engine that a new process tunes its way to.
fn tuned(cache: &Path) -> String {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "api::tuning::child", "--ignored", "--nocapture"]).env("KERNITE_CACHE_DIR", cache);
    let output = child.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().split('|').nth(1).unwrap().into()
}

#[test]
#[ignore = "the other tests here run it"]
fn child() {
    let layer = Layer::new(&cpu(), 9);
    let plan = cpu().plan_with(&layer.operation, &PlanOptions::new().tune(true)).unwrap();
    layer.run(&plan);
    assert!(!plan.measure().unwrap().is_zero());
    println!("|{}|", plan.engine());
}

fn the_record(cache: &Path) -> PathBuf {
    let records: Vec<_> = cache.join("tuning-v1").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(records.len(), 1);
    records[0].clone()
}

#[test]
fn the_winner_is_remembered_and_a_damaged_file_is_replaced() {
    let cache = tempfile::tempdir().unwrap();
    let (winner, record) = (tuned(cache.path()), the_record(cache.path()));
    let (whole, written) = (std::fs::read(&record).unwrap(), record.metadata().unwrap().modified().unwrap());
    assert_eq!(tuned(cache.path()), winner);
    assert_eq!(record.metadata().unwrap().modified().unwrap(), written);

    let altered: Vec<_> = whole.iter().map(|&byte| if byte == b'{' { b'[' } else { byte }).collect();
    for damaged in [&[][..], &whole[..whole.len() / 2], &[0xff; 100], &altered] {
        std::fs::write(&record, damaged).unwrap();
        let engine = tuned(cache.path());
        let text = std::fs::read_to_string(the_record(cache.path())).unwrap();
        assert!(text.contains(r#"{"version":1"#) && text.contains(&format!(r#""engine":"{engine}""#)), "{text}");
    }
}

#[test]
fn tuning_needs_no_writable_cache() {
    assert!(!tuned(tempfile::NamedTempFile::new().unwrap().path()).is_empty());
}

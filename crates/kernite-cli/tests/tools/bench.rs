use std::path::Path;

use serde_json::Value;

use crate::{assert_refused, kernite};

#[test]
fn every_family_is_timed_and_checked_in_every_pass() {
    for pass in ["fwd", "dgrad", "wgrad"] {
        let line = format!("bench {pass} nhwc n=2 c=8 k=12 size=10x9 window=3 pad=1 --device cpu --json");
        let report: Value = serde_json::from_str(&kernite(Path::new("."), &line).unwrap()).unwrap();
        let rows = report["algorithms"].as_array().unwrap();
        assert_eq!((rows.len(), rows.iter().filter(|row| row["default"] == true).count()), (5, 1), "{report}");
        for row in rows {
            let number = |key: &str| row[key].as_f64().unwrap_or_else(|| panic!("no {key} in {row}"));
            assert!(number("error") > 0.0 && number("error") < 2e-4, "{row}");
            let operations = f64::from(2 * 2 * 8 * 12 * 90 * 9);
            assert!((number("gflops") * 1e9 * number("seconds") / operations - 1.0).abs() < 1e-9, "{row}");
        }
    }
}

#[test]
fn the_table_says_why_a_family_declines_and_mistakes_are_named() {
    let here = Path::new(".");
    let table = kernite(here, "bench f16,c=3,k=4,size=9,window=3,stride=2 --device cpu").unwrap();
    assert!(table.contains("* implicit-gemm"), "{table}");
    assert!(table.lines().any(|line| line.contains("winograd") && line.contains("declines")), "{table}");
    assert_refused(here, "bench c=3 k=4 size=9", "window= is missing");
    assert_refused(here, "bench n=1000000 c=1000 k=4 size=1000 window=1 --device cpu", "but the host has");
}

//! `KERNITE_LOG`: lines on standard error.

use std::fmt::Arguments;
use std::io::Write;
use std::sync::LazyLock;

use kernite::op::Operation;
use kernite::{Plan, PlanOptions};

static ENABLED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("KERNITE_LOG").is_some_and(|value| !value.is_empty() && value != "0"));

pub fn line(text: Arguments<'_>) {
    if *ENABLED {
        let _ = std::io::stderr().write_all(format!("kernite: {text}\n").as_bytes());
    }
}

/// With the log on: the problem, its engine, and what became of the other engines.
pub fn account<O: Operation>(operation: &O, plan: &Plan<O>) -> Option<String> {
    ENABLED.then(|| {
        let candidates = plan.device().candidates(operation, &PlanOptions::new());
        let lines = candidates.iter().map(|candidate| {
            let engine = candidate.engine();
            match (candidate.refusal(), candidate.estimate()) {
                (Some(reason), _) => format!("\n    {engine} declines: {reason}"),
                (_, estimate) => format!("\n    {engine} is estimated at {:.1?}", estimate.unwrap_or_default()),
            }
        });
        format!("{operation} -> {} on {}{}", plan.engine(), plan.device().name(), lines.collect::<String>())
    })
}

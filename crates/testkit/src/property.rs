//! Running a property over seeds and devices, and reporting what failed.

use std::sync::LazyLock;

use kernite::{Device, DeviceKind};

use crate::report::Report;
use crate::settings::setting;
use crate::{Random, Trial};

const ALL_DEVICES: [&str; 7] = ["cpu", "cpu@avx2", "cpu@portable", "opencl", "cuda", "cuda@sm80", "cuda@portable"];

/// A property stops after this many, since more would only repeat them.
const MOST_FAILURES: usize = 16;

/// The devices that `KERNITE_TEST_DEVICES` names, or else all that open but PoCL, which compiles for many minutes.
pub fn devices() -> &'static [Device] {
    static DEVICES: LazyLock<Result<Vec<Device>, String>> = LazyLock::new(|| match setting::<String>("DEVICES") {
        Some(list) => {
            list.split(',').map(|name| Device::open(name).map_err(|error| format!("{name}: {error}"))).collect()
        }
        None => Ok(ALL_DEVICES.iter().filter_map(|name| Device::open(name).ok()).filter(|it| !is_pocl(it)).collect()),
    });
    DEVICES.as_ref().unwrap_or_else(|error| panic!("KERNITE_TEST_DEVICES names {error}"))
}

fn is_pocl(device: &Device) -> bool {
    device.capabilities().iter().any(|capability| capability.contains("PoCL"))
}

/// Of `cases`, those that a device gets by default. On a GPU nearly every case compiles kernels.
fn share(device: &Device, cases: usize) -> usize {
    match device.kind() {
        DeviceKind::Cpu => cases,
        DeviceKind::Cuda => cases.div_ceil(4),
        _ => cases.div_ceil(40),
    }
}

/// Runs `property` on `cases` seeds, and panics afterwards if any engine failed, or if none took a problem.
pub fn check(name: &str, cases: usize, property: impl Fn(&mut Trial<'_>) -> kernite::Result<()>) {
    let (asked, first) = (setting::<usize>("CASES"), setting::<u64>("SEED").unwrap_or(0));
    let salt = name.bytes().fold(0, |salt: u64, byte| salt.wrapping_mul(131).wrapping_add(byte.into()));
    let mut report = Report::default();
    for case in 0..asked.unwrap_or(cases) {
        let is_due = |device: &&Device| asked.is_some() || case < share(device, cases) || !report.has_run(device);
        let devices: Vec<_> = devices().iter().filter(is_due).collect();
        if devices.is_empty() || report.failures.len() >= MOST_FAILURES {
            break;
        }
        let seed = first + case as u64;
        let mut trial = Trial::new(seed, Random::new(salt.wrapping_add(seed)), devices, &mut report);
        if let Err(error) = property(&mut trial) {
            report.failures.push(format!("seed {seed}: the operation was refused: {error}"));
        }
    }
    let runs: Vec<_> =
        report.runs.iter().map(|((device, engine), count)| format!("{device} {engine} x{count}")).collect();
    println!("{name} ran {}", runs.join(", "));
    assert!(
        report.failures.is_empty(),
        "{name} failed {} times; to repeat one, set KERNITE_TEST_CASES=1 and KERNITE_TEST_SEED\n\n{}\n",
        report.failures.len(),
        report.failures.join("\n\n")
    );
    // Someone who names an engine runs every property, and most are about other operations.
    let is_filtered = setting::<String>("ENGINE").is_some();
    for device in devices().iter().filter(|_| !is_filtered) {
        assert!(
            report.has_run(device),
            "{name} checked nothing: no engine of {} took any of its problems",
            device.name()
        );
    }
    assert!(!devices().is_empty(), "{name} checked nothing: no device opens");
}

#[cfg(test)]
mod tests {
    use kernite::DType;
    use kernite::op::Softmax;

    use super::check;
    use crate::Accuracy;

    #[test]
    #[should_panic(expected = "checked nothing")]
    fn a_property_that_reaches_no_engine_fails() {
        check("empty tensors", 3, |trial| {
            let (x, y) = (trial.input("x", DType::F32, &[0, 2])?, trial.output("y", DType::F32, &[0, 2])?);
            trial.expect(&y, &x.values, Accuracy::EXACT);
            let operation = Softmax::over([1]).forward(&x.desc)?.with_output(&y.desc)?;
            trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
            Ok(())
        });
    }
}

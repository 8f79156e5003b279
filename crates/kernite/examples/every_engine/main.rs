//! Runs every engine of a device on small, ragged problems, for a tool that looks for races and stray accesses.
//!
//! Each operand is an allocation of its exact size. The arguments are the device, and optionally `I/N` to run only the
//! `I`th of every `N` problems, from 0, so that several processes can share the work.
//!
//! ```sh
//! cargo build --release -p kernite --example every_engine
//! compute-sanitizer --tool racecheck target/release/examples/every_engine cuda
//! OCL_ICD_VENDORS=/usr/lib/oclgrind/liboclgrind-rt-icd.so OCLGRIND_DATA_RACES=1 OCLGRIND_UNIFORM_WRITES=1 \
//!     OCLGRIND_BUILD_OPTIONS=-O1 target/release/examples/every_engine opencl
//! ```

mod sample;

use std::collections::HashSet;

use kernite::op::Operation;
use kernite::{Device, DeviceKind, PlanOptions};
use sample::Sample;

struct Runner {
    device: Device,
    share: (usize, usize),
    problems: usize,
}

impl Sample for Runner {
    fn run(&mut self, operation: &impl Operation) -> kernite::Result<()> {
        self.problems += 1;
        if self.problems % self.share.1 != self.share.0 {
            return Ok(());
        }
        let mut kinds = HashSet::new();
        for candidate in self.device.candidates(operation, &PlanOptions::new()) {
            // Names that differ only in their numbers are one kernel with other tiles.
            if candidate.refusal().is_none() && kinds.insert(candidate.engine().replace(char::is_numeric, "")) {
                println!("{}: {operation}", candidate.engine());
                self.device.plan_with(operation, &PlanOptions::new().engine(candidate.engine()))?.measure()?;
            }
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let device = Device::open(&arguments.next().unwrap_or("auto".into()))?;
    let share = arguments.next().unwrap_or("0/1".into());
    let (index, count) = share.split_once('/').ok_or("expected a share such as 0/4")?;
    let share = (index.parse()?, count.parse::<std::num::NonZero<usize>>()?.get());
    let mut runner = Runner { device, share, problems: 0 };
    runner.for_portable_kernels()?;
    if runner.device.kind() == DeviceKind::Cuda {
        runner.for_tensor_cores()?;
    }
    Ok(())
}

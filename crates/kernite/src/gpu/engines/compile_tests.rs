//! Compiles, with no GPU, the CUDA kernels that an H100 would choose.
//!
//! `KERNITE_TEST_NVRTC=1` makes a missing NVRTC a failure, and its warnings too. Those depend on its version, which CI
//! pins. `KERNITE_TEST_DUMP=FOLDER` keeps each source and CUBIN.

use std::collections::HashSet;

use super::{Context, bids};
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::cuda::nvrtc::Nvrtc;
use crate::gpu::recipe::Recipe;
use crate::gpu::source;
use crate::op::Operation;

fn is_strict() -> bool {
    std::env::var_os("KERNITE_TEST_NVRTC").is_some()
}

/// The size of a section of a 64-bit ELF file, or 0 if it has none.
fn section_bytes(elf: &[u8], name: &str) -> usize {
    let read =
        |at: usize, bytes: usize| elf[at..at + bytes].iter().rev().fold(0, |all, &it| all << 8 | usize::from(it));
    let header = |section: usize| read(0x28, 8) + section * read(0x3a, 2);
    let names = read(header(read(0x3e, 2)) + 0x18, 8);
    let is_named = |&at: &usize| elf[names + read(at, 4)..].starts_with(name.as_bytes());
    (0..read(0x3c, 2)).map(header).find(is_named).map_or(0, |at| read(at + 0x20, 8))
}

pub(super) struct Compiler {
    nvrtc: Option<Nvrtc>,
    seen: HashSet<String>,
    /// An epilogue spends the last registers on loads in flight, and may spill a few.
    pub may_spill: bool,
}

impl Compiler {
    pub fn new() -> Self {
        let nvrtc = Nvrtc::find(13, 90).inspect_err(|missing| {
            assert!(!is_strict(), "{missing}");
            eprintln!("not compiling CUDA kernels: {missing}");
        });
        Self { nvrtc: nvrtc.ok(), seen: HashSet::new(), may_spill: false }
    }

    /// The willing engines of an H100 that is capped to `level`, best first.
    pub fn ranked(operation: &impl Operation, level: Level) -> Vec<(String, Recipe)> {
        let device = &Capabilities::h100(level);
        let all = bids(&operation.spec().problem(), Context { device, aligned: true, workspace_limit: None });
        let fitted = |bid: super::Bid| Some((bid.engine, bid.outcome.ok()?.fitted(device, 0).ok()?));
        let mut willing: Vec<_> = all.into_iter().filter_map(fitted).collect();
        willing.sort_by(|a, b| a.1.seconds().total_cmp(&b.1.seconds()));
        assert!(!willing.is_empty(), "no engine takes {operation}");
        willing
    }

    /// Compiles the first choice, which should give no warning and spill no register.
    pub fn check_best(&mut self, operation: &impl Operation, level: Level) {
        self.check(&Self::ranked(operation, level)[0].1, level);
    }

    pub fn check(&mut self, recipe: &Recipe, level: Level) {
        let architecture = match level {
            Level::Sm90 => "sm_90a",
            Level::Sm80 => "sm_80",
            _ => "sm_75",
        };
        self.check_for(recipe, &Capabilities::h100(level), architecture);
    }

    /// The same for any card, whose shared memory must hold what the kernel declares and what its launch adds.
    pub fn check_for(&mut self, recipe: &Recipe, device: &Capabilities, architecture: &str) {
        let Some(nvrtc) = &self.nvrtc else { return };
        for launch in recipe.launches() {
            let (name, text) = (source::kernel_name(launch), source::assemble(launch, device.level));
            if !self.seen.insert(format!("{architecture}{text}")) {
                continue;
            }
            let dump = |extension: &str, bytes: &[u8]| {
                let Some(folder) = std::env::var_os("KERNITE_TEST_DUMP") else { return };
                let file = format!("{name}-{:04x}.{extension}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()) as u16);
                std::fs::write(std::path::Path::new(&folder).join(file), bytes).unwrap();
            };
            dump("cu", text.as_bytes());
            let compiled = nvrtc.compile(&name, &text, architecture).unwrap_or_else(|error| panic!("{error}"));
            dump("cubin", &compiled.cubin);
            let is_clean = compiled.log.lines().all(|line| self.may_spill && line.contains("spill"));
            assert!(is_clean || !is_strict(), "{name} with {:?}: {}", launch.defines, compiled.log);
            // From Hopper on, that section also holds the 1 KiB that the driver takes.
            let reserved = if matches!(architecture, "sm_90a" | "sm_100" | "sm_120") { 1024 } else { 0 };
            let declared = section_bytes(&compiled.cubin, &format!(".nv.shared.{name}")).saturating_sub(reserved);
            assert!(declared + launch.dynamic_shared <= device.shared, "{name} with {:?} is too large", launch.defines);
        }
    }
}

//! The sample that sanitizers run must reach every kernel.

#[path = "../../../examples/every_engine/sample.rs"]
mod sample;

use std::collections::HashSet;
use std::path::Path;

use sample::Sample;

use super::compile_tests::Compiler;
use crate::gpu::capabilities::Level;
use crate::op::Operation;

struct Reached {
    level: Level,
    texts: HashSet<String>,
}

impl Sample for Reached {
    fn run(&mut self, operation: &impl Operation) -> crate::Result<()> {
        for (_, recipe) in Compiler::ranked(operation, self.level) {
            self.texts.extend(recipe.launches().flat_map(|launch| &launch.texts).map(|text| text.to_string()));
        }
        Ok(())
    }
}

impl Reached {
    fn missing(&self, folders: &[&str]) -> Vec<std::path::PathBuf> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/gpu/kernels");
        let files = folders.iter().flat_map(|folder| root.join(folder).read_dir().unwrap());
        let paths = files.map(|file| file.unwrap().path());
        paths.filter(|path| !self.texts.contains(&std::fs::read_to_string(path).unwrap())).collect()
    }
}

#[test]
fn the_sample_reaches_every_kernel() -> crate::Result<()> {
    let mut portable = Reached { level: Level::Cuda, texts: HashSet::new() };
    portable.for_portable_kernels()?;
    let mut all = Reached { level: Level::Sm80, texts: HashSet::new() };
    all.for_tensor_cores()?;
    all.level = Level::Sm90;
    all.for_portable_kernels().and(all.for_tensor_cores())?;
    let missing = [portable.missing(&["portable"]), all.missing(&["portable", "sm80", "sm90"])];
    assert!(missing.iter().all(Vec::is_empty), "{missing:#?}");
    Ok(())
}

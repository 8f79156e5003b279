//! Both models against naive references on every device, and their settings.

mod field;
mod lif;
mod settings;

use kernite::Device;
use kernite_cells::{Config, Model, Run, Summary};

#[track_caller]
fn assert_near(what: &str, got: &[f32], right: impl IntoIterator<Item = f64>, bound: f64) {
    let right = Vec::from_iter(right);
    assert_eq!(got.len(), right.len(), "{what}");
    for (index, (&got, right)) in got.iter().zip(right).enumerate() {
        assert!((f64::from(got) - right).abs() <= bound, "{what}: value {index} is {got}, not {right}");
    }
}

fn usual_run(device: &Device, model: Model, seed: u64) -> Summary {
    let mut run = Run::new(device, model, &Config::default(), model.usual_steps(), seed).unwrap();
    run.advance(usize::MAX).unwrap();
    run.summary()
}

//! The layer framework, through its public API.

mod data;
mod gradients;
mod losses;
mod models;
mod onnx;
mod stored;
mod targets;
mod timm;
mod training;

use kernite::{Device, DeviceKind};
use kernite_nn::{Examples, Shape, Weights};
use testkit::Random;

/// One device of each kind under test. Their instruction sets are the engines' tests' concern.
fn devices() -> Vec<Device> {
    let mut devices = testkit::devices().to_vec();
    devices.dedup_by_key(|device| device.kind());
    devices
}

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// For what is the same code on every device, where compiling OpenCL kernels would only take time.
fn quick_devices() -> Vec<Device> {
    devices().into_iter().filter(|device| device.kind() != DeviceKind::OpenCl).collect()
}

fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut random = Random::new(seed);
    (0..count).map(|_| random.real(-1.0, 1.0) as f32).collect()
}

/// Noise, labelled with three classes in turn.
fn examples(shape: Shape, count: usize) -> Examples {
    let labels: Vec<_> = (0..count).map(|index| index % 3).collect();
    Examples::from_values(shape, &noise(1, count * shape.iter().product::<usize>()))
        .unwrap()
        .with_labels(&labels)
        .unwrap()
}

#[track_caller]
fn assert_close(name: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len(), "{name}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{name}[{index}] is {found}; expected {expected}");
    }
}

#[track_caller]
fn assert_same_weights(found: &Weights, expected: &Weights, tolerance: f32) {
    for (name, array) in expected.iter() {
        assert_close(name, found.get(name).unwrap().values(), array.values(), tolerance);
    }
}

#[track_caller]
fn assert_fails<T>(result: kernite_nn::Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("expected an error with {words:?}") };
    let message = error.to_string();
    assert!(
        words.iter().all(|word| message.contains(word)) && !message.contains('\n'),
        "{message:?} lacks one of {words:?}"
    );
}

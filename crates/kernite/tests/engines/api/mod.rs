//! What holds whichever engine runs: descriptors, views, streams, plans and errors.

mod allocation;
mod cache;
mod cliffs;
#[cfg(target_arch = "x86_64")]
mod denormals;
mod descriptors;
mod erased;
mod faults;
mod fuzz;
mod plans;
mod refusals;
mod streams;
mod tuning;
mod views;

use std::fmt::Debug;

use kernite::op::{Conv, ConvForward};
use kernite::{DType, Device, ErrorKind, Plan, Result, Tensor, TensorDesc};
use testkit::{Array, Random, reference};

fn floats(sizes: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, sizes).unwrap()
}

fn tensor(device: &Device, sizes: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_slice(device, &floats(sizes), values).unwrap()
}

fn filled(device: &Device, sizes: &[usize], value: f32) -> Tensor {
    tensor(device, sizes, &vec![value; sizes.iter().product()])
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

/// The result must be an error of `kind` whose message has `words`.
#[track_caller]
fn refused<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
}

#[track_caller]
fn invalid<T: Debug>(result: Result<T>, words: &str) {
    refused(result, ErrorKind::InvalidArgument, words);
}

/// A 3x3 layer that every family of algorithms takes, with its operands and its right output.
struct Layer {
    operation: ConvForward,
    x: Tensor,
    w: Tensor,
    right: Array,
}

impl Layer {
    fn new(device: &Device, seed: u64) -> Self {
        let (conv, mut random) = (reference::Conv::uniform(2, 1, 1), Random::new(seed));
        let [x, w] = [[2, 16, 12, 12], [32, 16, 3, 3]]
            .map(|sizes| Array::filled(&sizes, 0.0).map(|_| random.size(0..=8) as f64 / 4.0 - 1.0));
        let right = conv.forward(&x, &w);
        let [x, w] = [x, w].map(|array| {
            tensor(device, &array.sizes, &array.values.iter().map(|&value| value as f32).collect::<Vec<_>>())
        });
        Self { operation: Conv::new().padding([1, 1]).forward(x.desc(), w.desc()).unwrap(), x, w, right }
    }

    fn blank(&self) -> Tensor {
        filled(self.x.device(), &self.right.sizes, f32::NAN)
    }

    #[track_caller]
    fn expect(&self, y: &Tensor) {
        let bound = 2e-4 * self.right.magnitude();
        let is_near = |(&got, right): (&f32, &f64)| (f64::from(got) - right).abs() < bound;
        assert!(values(y).iter().zip(&self.right.values).all(is_near), "wrong on {:?}", y.device());
    }

    #[track_caller]
    fn run(&self, plan: &Plan<ConvForward>) {
        let mut y = self.blank();
        plan.run(self.x.view(), self.w.view(), y.view_mut()).unwrap();
        self.expect(&y);
    }
}

//! One epoch of SGD in f64, for holding a network's gradients to another library's.
//!
//!     cargo run --release -p kernite-nn --example step_in_f64 MODEL DATA RATE OUT DEVICE
//!
//! In f32 a few values fall on the other side of a ReLU's corner, which moves the gradients by about a hundredth.

use std::ops::ControlFlow;

use kernite::Device;
use kernite_nn::run::{Destination, Environment, Recipe, Run};
use kernite_nn::{Optimizer, Precision};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = <[String; 5]>::try_from(Vec::from_iter(std::env::args().skip(1)));
    let [model, data, rate, out, device] = arguments.map_err(|_| "expected MODEL DATA RATE OUT DEVICE")?;
    let mut recipe = Recipe::default();
    (recipe.model, recipe.data, recipe.rate) = (Some(model), Some(data.into()), Some(rate.parse()?));
    (recipe.epochs, recipe.optimizer, recipe.precision) = (Some(1), Some(Optimizer::Sgd), Some(Precision::F64));
    let (device, destination) = (Device::open(&device)?, Destination::Overwrite(out.into()));
    let mut run = Run::open(&device, recipe, &destination, &Environment::default(), &mut |text| eprintln!("{text}"))?;
    Ok(run.epoch(&mut |_| ControlFlow::Continue(())).map(drop)?)
}

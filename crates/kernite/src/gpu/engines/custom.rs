//! A user's kernel, as one launch.

use super::Bid;
use crate::custom::{Kernel, Value};
use crate::gpu::launch::Launch;
use crate::gpu::recipe::Recipe;

pub(super) fn bids(kernel: &Kernel) -> Vec<Bid> {
    let mut launch = Launch::new(kernel.name, kernel.source.clone(), kernel.real()).grid(kernel.blocks, kernel.threads);
    for (slot, operand) in kernel.operands.iter().enumerate() {
        let add = if operand.is_output() { Launch::output } else { Launch::input };
        launch = add(launch, operand.name, operand.desc.dtype(), slot);
    }
    for &(name, ref value) in &kernel.values {
        launch = match *value {
            Value::Macro(ref text) => launch.define(name, text),
            Value::Index(index) => launch.index(name, index),
            Value::Bits(bits) => launch.bits(name, bits),
            Value::Scalar(scalar) => launch.scalar(name, scalar),
        };
    }
    vec![Bid::new("custom", Ok(Recipe::single(launch, 0.0)))]
}

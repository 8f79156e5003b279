//! A user's kernel, as one launch.

use super::Bid;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::custom::{Kernel, Value};

pub(super) fn bids(kernel: &Kernel) -> Vec<Bid> {
    vec![Bid::new("custom", Ok(Recipe::single(launch(kernel), 0.0)))]
}

/// Compiles the kernel for sm_90a, and gives the compiler's warnings.
#[cfg(feature = "cuda")]
pub(crate) fn check_cuda(kernel: &Kernel) -> crate::Result<String> {
    use crate::gpu::{capabilities::Level, cuda::nvrtc::Nvrtc, source};
    let launch = launch(kernel);
    let text = source::assemble(&launch, Level::Sm90);
    Ok(Nvrtc::find(13, 90)?.compile(&source::kernel_name(&launch), &text, "sm_90a")?.log)
}

fn launch(kernel: &Kernel) -> KernelLaunch {
    let mut launch =
        KernelLaunch::new(kernel.name, kernel.source.clone(), kernel.real()).grid(kernel.blocks, kernel.threads);
    for (slot, operand) in kernel.operands.iter().enumerate() {
        let add = if operand.is_output { KernelLaunch::output } else { KernelLaunch::input };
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
    launch
}

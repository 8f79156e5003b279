//! The state on the device, and the kernels that step it.
//!
//! The kernels trust the indices in their tensors, which are private to this module and come from checked networks.

#![allow(unsafe_code)]

/// Passes each named field of `constants` to a kernel, as a scalar of that name.
macro_rules! with_scalars {
    ($kernel:ident, $constants:ident: $($name:ident)+) => {
        $kernel$(.scalar(stringify!($name), $constants.$name.into()))+
    };
}

mod emission;
pub(crate) mod field;
mod field_cpu;
pub(crate) mod lif;
mod poisson;
pub(crate) mod probes;

use kernite::custom::Kernel;
use kernite::{DType, Device, Element, Result, Tensor, TensorDesc};

use crate::diagonals::TILE;

/// Kernels count steps, and the steps that a cell is held beyond them, in an i32.
pub(crate) const MOST_STEPS: usize = 1_000_000_000;

/// A step's spikes are one bit for each cell, in words of this many.
pub(crate) const WORD: usize = 32;

/// The threads of a block: a power of two, and at least a word's.
fn threads(device: &Device) -> usize {
    1 << device.max_block_threads().clamp(WORD, TILE).ilog2()
}

/// A kernel with one thread for each of `items`, which takes the number of the step and marks `cells` that spike.
fn stepping(device: &Device, name: &'static str, source: &str, cells: usize, items: usize) -> Result<Kernel> {
    let kernel = Kernel::new(name, [include_str!("spikes.h"), "#line 1\n", source].concat());
    let kernel = kernel.input("now", &TensorDesc::new(DType::I32, &[1])?).index("cells", cells);
    Ok(kernel.output("spikes", &TensorDesc::new(DType::I32, &[cells.div_ceil(WORD)])?).cover(items, threads(device)))
}

/// A kernel takes no empty tensor, so one that would be gets an element that nothing reads.
pub(crate) fn upload<T: Element>(device: &Device, values: &[T]) -> Result<Tensor> {
    let filler = [T::default()];
    let values = if values.is_empty() { &filler } else { values };
    Tensor::from_slice(device, &TensorDesc::new(T::DTYPE, &[values.len()])?, values)
}

fn upload_indices<'a>(device: &Device, indices: impl IntoIterator<Item = &'a u32>) -> Result<Tensor> {
    upload(device, &Vec::from_iter(indices.into_iter().map(|&index| index as i32)))
}

fn zeros(device: &Device, dtype: DType, len: usize) -> Result<Tensor> {
    Tensor::zeros(device, &TensorDesc::new(dtype, &[len])?)
}

/// The buffer that a step reads, and the one that it writes. They swap each step.
fn turn([even, odd]: &mut [Tensor; 2], step: usize) -> (&mut Tensor, &mut Tensor) {
    if step.is_multiple_of(2) { (even, odd) } else { (odd, even) }
}

/// Calls `visit` with the number of each set bit.
pub(crate) fn for_each_spike(words: &[i32], mut visit: impl FnMut(usize)) {
    for (index, &word) in words.iter().enumerate() {
        let mut word = word as u32;
        while word != 0 {
            visit(index * WORD + word.trailing_zeros() as usize);
            word &= word - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::field::{Field, Settings};
    use crate::lif::{Cuba, Lif};

    #[test]
    fn every_kernel_compiles_as_cuda() -> crate::Result {
        let (cpu, grown) = (Device::open("cpu")?, Field::grow(&Settings::default(), 0)?);
        let field = field::State::new(&cpu, &grown, &grown.places())?;
        let lif = lif::State::new(&cpu, &Lif::cuba(&Cuba::default(), 0)?)?;
        let (probes, camera) =
            (probes::Probes::new(&lif.potentials, &[vec![0]])?, probes::Camera::new(&cpu, &field, &[0])?);
        for plan in [field.plan, lif.plan, probes.plan, camera.plan] {
            testkit::assert_compiles_as_cuda(plan.check_cuda());
        }
        Ok(())
    }
}

//! From scratch memory to a tensor, through the blend and the epilogue.

use std::mem::MaybeUninit;

use super::{AXES, Loops, SCRATCH, TENSOR, load_strided, stepped, store_strided, transpose, with_stored};
use crate::DType;
use crate::backend::Address;
use crate::cpu::activation::activate;
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::op::Activation;
use crate::op::nest::Axis;

const BIAS: usize = 2;
const RESIDUAL: usize = 3;

/// The run of each row that is transposed at a time.
const RUN: usize = 128;

/// `target = activation(alpha * sum + beta * target + bias + factor * residual)`, with addresses at a block's start.
#[derive(Clone, Copy)]
pub(in crate::cpu::conv) struct Finish {
    pub dtype: DType,
    pub target: Address,
    pub alpha: f64,
    pub beta: f64,
    pub bias: Option<Address>,
    pub residual: Option<(Address, f64)>,
    pub activation: Option<Activation>,
}

impl Finish {
    fn only_scales(&self) -> bool {
        self.beta == 0.0 && self.bias.is_none() && self.residual.is_none() && self.activation.is_none()
    }
}

/// Finishes a block of sums whose axes have `[scratch, target, bias, residual]` strides.
///
/// # Safety
/// All four are valid, and `V` is the vector that the type computes in. `sums` may be the target itself.
pub(in crate::cpu::conv) unsafe fn write<V: Vector>(sums: *const V::Real, finish: &Finish, axes: [Axis<4>; AXES]) {
    // SAFETY: the caller's promise.
    unsafe { with_stored!(finish.dtype, S => write_as::<V, S<V>>(sums, finish, &Loops::new(axes))) }
}

unsafe fn write_as<V: Vector, S: Stored<Wide = V::Real>>(sums: *const V::Real, finish: &Finish, loops: &Loops<4>) {
    let Loops { lanes, rows, .. } = *loops;
    if !loops.transposes(2) {
        // SAFETY: the rows lie within the block.
        return loops.for_each(&mut |at| unsafe { finish_rows::<V, S>(sums, finish, at, rows, lanes) });
    }
    let mut turned = MaybeUninit::<[V; RUN]>::uninit();
    let turned = turned.as_mut_ptr().cast::<V::Real>();
    loops.for_each_strip(V::LANES, &mut |strip, count| {
        for start in (0..rows.size).step_by(RUN) {
            let (mut at, len) = (stepped(strip, &rows, start), RUN.min(rows.size - start));
            let (mut across, along) = (Axis { size: count, ..lanes }, Axis { size: len, ..rows });
            // SAFETY: the strip lies within the block, and `turned` holds a run for each lane.
            unsafe {
                for first in (0..len).step_by(V::LANES) {
                    let from = (sums.add(at[SCRATCH] + first * rows.strides[SCRATCH]), rows.strides[SCRATCH]);
                    transpose::<V, V::Real>(
                        from,
                        (turned.add(first), RUN),
                        [V::LANES.min(len - first), count, V::LANES],
                    );
                }
                (at[SCRATCH], across.strides[SCRATCH]) = (0, RUN);
                finish_rows::<V, S>(turned, finish, at, across, along);
            }
        }
    });
}

/// `run` is contiguous in `sums`, whatever its stride there says.
#[inline(never)]
unsafe fn finish_rows<V: Vector, S: Stored<Wide = V::Real>>(
    sums: *const V::Real,
    finish: &Finish,
    start: [usize; 4],
    rows: Axis<4>,
    mut run: Axis<4>,
) {
    run.strides[SCRATCH] = 1;
    let (target, stride, only_scales) = (finish.target.pointer::<S>(), run.strides[TENSOR], finish.only_scales());
    // The whole vectors of the usual epilogue, with channels last, get a loop with little to decide.
    let Finish { bias, residual, activation, .. } = *finish;
    let are_neighbours = stride == 1
        && bias.is_none_or(|_| run.strides[BIAS] == 1)
        && residual.is_none_or(|_| run.strides[RESIDUAL] == 1);
    let is_usual = are_neighbours && finish.beta == 0.0 && activation.is_none_or(|given| given == Activation::relu());
    let plain = if is_usual { run.size / V::LANES * V::LANES } else { 0 };
    vectorized!(V, {
        let (alpha, beta) = (V::of(finish.alpha), V::of(finish.beta));
        for row in 0..rows.size {
            let row = stepped(start, &rows, row);
            if only_scales {
                for first in (0..run.size).step_by(V::LANES) {
                    let count = V::LANES.min(run.size - first);
                    // SAFETY: the caller's promise.
                    unsafe {
                        let value = alpha * Stored::load_first(sums.add(row[SCRATCH] + first), count);
                        store_strided(value, target.add(row[TENSOR] + first * stride), stride, count);
                    }
                }
                continue;
            }
            for first in (0..plain).step_by(V::LANES) {
                // SAFETY: the caller's promise.
                unsafe {
                    let mut value = alpha * V::load(sums.add(row[SCRATCH] + first));
                    if let Some(bias) = bias {
                        value = value + S::load_first(bias.pointer::<S>().add(row[BIAS] + first), V::LANES);
                    }
                    if let Some((residual, factor)) = residual {
                        let residual = S::load_first(residual.pointer::<S>().add(row[RESIDUAL] + first), V::LANES);
                        value = V::of(factor).mul_add(residual, value);
                    }
                    if activation.is_some() {
                        value = activate(Activation::relu(), value);
                    }
                    S::store_first(value, target.add(row[TENSOR] + first), V::LANES);
                }
            }
            for first in (plain..run.size).step_by(V::LANES) {
                let (at, count) = (stepped(row, &run, first), V::LANES.min(run.size - first));
                // SAFETY: the caller's promise.
                unsafe {
                    let mut value = alpha * Stored::load_first(sums.add(at[SCRATCH]), count);
                    if finish.beta != 0.0 {
                        value = beta.mul_add(load_strided(target.add(at[TENSOR]), stride, count), value);
                    }
                    if let Some(bias) = finish.bias {
                        value = value + load_strided(bias.pointer::<S>().add(at[BIAS]), run.strides[BIAS], count);
                    }
                    if let Some((residual, factor)) = finish.residual {
                        let residual = residual.pointer::<S>().add(at[RESIDUAL]);
                        value = V::of(factor).mul_add(load_strided(residual, run.strides[RESIDUAL], count), value);
                    }
                    if let Some(activation) = finish.activation {
                        value = activate(activation, value);
                    }
                    store_strided(value, target.add(at[TENSOR]), stride, count);
                }
            }
        }
    })
}

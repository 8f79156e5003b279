//! Softmax, its gradient and the cross-entropy loss over short rows.

use super::ShortRows;
use crate::TensorDesc;
use crate::backend::Proposal;
use crate::cpu::math::{exp, ln};
use crate::cpu::port::Port;
use crate::cpu::simd::{Isa, Vector, dispatch};
use crate::cpu::{proposal, split};
use crate::op::nest::Axes;
use crate::op::softmax::{CrossEntropyProblem, SoftmaxProblem, loss_slot, slot};

pub(in crate::cpu) fn propose(isa: Isa, problem: &SoftmaxProblem) -> Result<Proposal, String> {
    dispatch!(isa, problem.at.dtype(), V => plan::<V>(*problem))
}

pub(in crate::cpu) fn propose_loss(isa: Isa, problem: &CrossEntropyProblem) -> Result<Proposal, String> {
    dispatch!(isa, problem.logits.dtype(), V => plan_loss::<V>(*problem))
}

fn plan<V: Vector>(SoftmaxProblem { log, axes, at, dy, out }: SoftmaxProblem) -> Result<Proposal, String> {
    const AT: usize = 0;
    const DY: usize = 1;
    const OUT: usize = 2;
    let rows = ShortRows::new::<V>([&at, &dy.unwrap_or(at), &out], axes)?;
    let overhead = rows.overhead::<V>(if dy.is_some() { &[AT, DY, OUT] } else { &[AT, OUT] });
    let (dtype, steps, len, is_backward) = (at.dtype(), rows.steps(), rows.len, dy.is_some());
    Ok(proposal(split::seconds(2 * at.len()) + overhead, 0, move |call| {
        let at = Port::<V>::input(call.args[slot::AT], dtype, steps[AT]);
        let dy = Port::input(call.args[slot::DY], dtype, steps[DY]);
        let out = Port::output(call.args[slot::OUT], dtype, steps[OUT]);
        rows.for_blocks(
            #[inline(always)]
            // SAFETY: the ports are those of the tensors that the rows were made from. A block is read whole before it
            // is written, so the output may be an input.
            |block, [values, gradients]| unsafe {
                let values = block.fetch(AT, &at, values);
                if is_backward {
                    let gradients = block.fetch(DY, &dy, gradients);
                    for (y, dy) in values.chunks_exact_mut(len).zip(gradients.chunks_exact(len)) {
                        backward(y, dy, log);
                    }
                } else {
                    for row in values.chunks_exact_mut(len) {
                        forward(row, log);
                    }
                }
                block.flush(OUT, &out, values);
            },
        );
    }))
}

#[inline(always)]
fn greatest<V: Vector>(row: &[V]) -> V {
    let mut greatest = V::of(f64::NEG_INFINITY);
    for x in row {
        greatest = x.max(greatest);
    }
    greatest
}

#[inline(always)]
fn forward<V: Vector>(row: &mut [V], log: bool) {
    let (greatest, mut sum) = (greatest(row), V::zero());
    for x in &mut *row {
        let (shifted, power) = (*x - greatest, exp(*x - greatest));
        (*x, sum) = (if log { shifted } else { power }, sum + power);
    }
    let norm = if log { ln(sum) } else { V::of(1.0) / sum };
    for x in row {
        *x = if log { *x - norm } else { *x * norm };
    }
}

/// Replaces `y` with the gradient of the input.
#[inline(always)]
fn backward<V: Vector>(y: &mut [V], dy: &[V], log: bool) {
    let mut sum = V::zero();
    for (&y, &dy) in y.iter().zip(dy) {
        sum = sum + if log { dy } else { dy * y };
    }
    for (y, &dy) in y.iter_mut().zip(dy) {
        *y = if log { dy - exp(*y) * sum } else { *y * (dy - sum) };
    }
}

fn plan_loss<V: Vector>(
    CrossEntropyProblem { logits, labels, gradient }: CrossEntropyProblem,
) -> Result<Proposal, String> {
    const LOGITS: usize = 0;
    const GRADIENT: usize = 1;
    const LABELS: usize = 2;
    const LOSSES: usize = 3;
    let (dtype, batch) = (logits.dtype(), logits.sizes()[0]);
    let column = |dtype, stride| TensorDesc::strided(dtype, &[batch, 1], &[stride, 0]).map_err(|it| it.to_string());
    let (labels, losses) = (column(labels.dtype(), labels.strides()[0])?, column(dtype.accumulator(), 1)?);
    let rows = ShortRows::new::<V>([&logits, &gradient, &labels, &losses], Axes::of([1]))?;
    let (overhead, steps, classes) = (rows.overhead::<V>(&[LOGITS, GRADIENT, LABELS, LOSSES]), rows.steps(), rows.len);
    Ok(proposal(split::seconds(2 * logits.len()) + overhead, 0, move |call| {
        let logits = Port::<V>::input(call.args[loss_slot::LOGITS], dtype, steps[LOGITS]);
        let gradient = Port::output(call.args[loss_slot::GRADIENT], dtype, steps[GRADIENT]);
        let labels = Port::input(call.args[loss_slot::LABELS], labels.dtype(), steps[LABELS]);
        let losses = Port::output(call.args[loss_slot::LOSS], losses.dtype(), steps[LOSSES]);
        rows.for_blocks(
            #[inline(always)]
            // SAFETY: the ports are those of the tensors that the rows were made from, and a label is only compared.
            |block, [values, numbers]| unsafe {
                let (values, numbers) = (block.fetch(LOGITS, &logits, values), block.fetch(LABELS, &labels, numbers));
                for (row, number) in values.chunks_exact_mut(classes).zip(&mut *numbers) {
                    *number = loss(row, *number);
                }
                block.flush(GRADIENT, &gradient, values);
                block.flush(LOSSES, &losses, numbers);
            },
        );
    }))
}

/// Replaces the logits with their gradient. A label that is no class gives zeros, and rounding makes none a class.
#[inline(always)]
fn loss<V: Vector>(row: &mut [V], label: V) -> V {
    let (zero, one, greatest) = (V::zero(), V::of(1.0), greatest(row));
    let (mut class, mut sum, mut labelled) = (zero, zero, zero);
    for x in &mut *row {
        labelled = V::select(class.eq(label), *x - greatest, labelled);
        *x = exp(*x - greatest);
        (class, sum) = (class + one, sum + *x);
    }
    let (is_class, norm) = (zero.le(label) & label.lt(class), one / sum);
    class = zero;
    for x in row {
        *x = V::select(is_class, *x * norm - V::select(class.eq(label), one, zero), zero);
        class = class + one;
    }
    V::select(is_class, ln(sum) - labelled, zero)
}

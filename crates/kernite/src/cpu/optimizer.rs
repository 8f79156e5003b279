//! Optimiser steps.

use std::ops::Range;

use super::port::{Port, vectors};
use super::simd::{Isa, Stored, Vector, dispatch, vectorized};
use super::{proposal, split};
use crate::backend::{Call, Proposal};
use crate::op::Optimizer;
use crate::op::optimizer::{OptimizerProblem, Rule, slot};

pub(super) fn propose(isa: Isa, &problem: &OptimizerProblem) -> Proposal {
    let kernel = dispatch!(isa, problem.dtype, V => step::<V> as unsafe fn(&_, &_, _));
    proposal(split::seconds(3 * problem.len), 0, move |call| {
        // SAFETY: the call matches the problem, and the parts write different elements.
        split::for_elements(problem.len, &|elements| unsafe { kernel(&problem, call, elements) });
    })
}

/// # Safety
/// The call is valid for the problem, and `elements` are below its `len` and no other thread's.
unsafe fn step<V: Vector>(problem: &OptimizerProblem, call: &Call, elements: Range<usize>) {
    let Optimizer { rule, first_decay, second_decay, epsilon, weight_decay } = problem.optimizer;
    let [schedule, weights, state] =
        [slot::SCHEDULE, slot::WEIGHTS, slot::STATE].map(|slot| call.args[slot].address.pointer::<V::Real>());
    // SAFETY: the schedule is three values of the weights' type.
    let [rate, number, factor] = unsafe { *schedule.cast::<[V::Real; 3]>() }.map(Stored::to_f64);
    let gradients = Port::<V>::input(call.args[slot::GRADIENT], problem.gradient, 1);
    let copy = problem.copy.map(|dtype| Port::<V>::output(call.args[slot::COPY], dtype, 1));
    let (adam_rate, unbiasing) =
        (rate / (1.0 - first_decay.powf(number)), (1.0 - second_decay.powf(number)).sqrt().recip());
    // SAFETY: all operands are contiguous, with `len` elements in each row.
    vectorized!(V, unsafe {
        let (first, second) =
            ([V::of(first_decay), V::of(1.0 - first_decay)], [V::of(second_decay), V::of(1.0 - second_decay)]);
        let epsilon = V::of(epsilon);
        for (lane, count) in vectors::<V>(elements.len()) {
            let at = elements.start + lane;
            let row = |index: usize| state.wrapping_add(index * problem.len + at);
            let mut weight: V = Stored::load_first(weights.add(at), count);
            let mut gradient = gradients.load(at, count) * V::of(factor);
            if rule == Rule::AdamW {
                weight = weight * V::of(1.0 - rate * weight_decay);
            } else if weight_decay != 0.0 {
                gradient = weight.mul_add(V::of(weight_decay), gradient);
            }
            let change = match rule {
                Rule::Plain => gradient * V::of(rate),
                Rule::Momentum => decay(row(0), count, [first[0], V::of(1.0)], gradient) * V::of(rate),
                Rule::AdaDelta => {
                    let squares = decay(row(0), count, first, gradient * gradient);
                    let steps: V = Stored::load_first(row(1), count);
                    let step = gradient * ((steps + epsilon) / (squares + epsilon)).sqrt();
                    decay(row(1), count, first, step * step);
                    step * V::of(rate)
                }
                Rule::Adam | Rule::AdamW | Rule::AmsGrad => {
                    let mean = decay(row(0), count, first, gradient);
                    let mut squares = decay(row(1), count, second, gradient * gradient);
                    if rule == Rule::AmsGrad {
                        squares = V::max(Stored::load_first(row(2), count), squares);
                        Stored::store_first(squares, row(2), count);
                    }
                    mean * V::of(adam_rate) / squares.sqrt().mul_add(V::of(unbiasing), epsilon)
                }
            };
            Stored::store_first(weight - change, weights.add(at), count);
            if let Some(copy) = &copy {
                copy.store(at, count, weight - change);
            }
        }
    });
}

/// Replaces a running value with `kept * old + taken * new`, and returns that.
///
/// The value of a dead unit would decay into subnormal numbers and stay, and many processors are slow at those.
///
/// # Safety
/// `count` elements at `running`, at most a vector's, may be read and written.
#[inline(always)]
unsafe fn decay<V: Vector>(running: *mut V::Real, count: usize, [kept, taken]: [V; 2], new: V) -> V {
    let least = V::of(if size_of::<V::Real>() == 4 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE });
    // SAFETY: both accesses take the first `count` elements.
    unsafe {
        let value = kept.mul_add(Stored::load_first(running, count), taken * new);
        let value = V::select(value.abs().lt(least), V::zero(), value);
        Stored::store_first(value, running, count);
        value
    }
}

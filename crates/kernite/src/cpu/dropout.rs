//! Seeded dropout.

use std::ops::Range;

use super::port::{Port, vectors};
use super::simd::{Isa, MAX_LANES, Real, Vector, dispatch, vectorized};
use super::{proposal, split};
use crate::DType;
use crate::backend::{Call, Proposal};
use crate::op::dropout::{DropoutProblem, draw, draw_key, slot};
use crate::op::nest::{Axes, Nest};

pub(super) fn propose(isa: Isa, problem: &DropoutProblem) -> Proposal {
    let (problem, DropoutProblem { x, y, mask, .. }) = (*problem, problem);
    // An offset in the last of these is an element's row-major index.
    let nest = Nest::new([y, x, mask, &y.contiguous()], Axes::ALL);
    let kernel = dispatch!(isa, x.dtype(), V => drop_elements::<V> as unsafe fn(&_, &_, &_, _, _));
    proposal(split::seconds(2 * nest.len()), 0, move |call| {
        // SAFETY: the state is two i64 that nothing else uses during the run.
        let [seed, count] = unsafe { &mut *call.args[slot::STATE].address.pointer::<[u64; 2]>() };
        let key = draw_key(*seed, *count);
        *count = count.wrapping_add(1);
        // SAFETY: the call matches the problem, and the parts write different elements.
        split::for_elements(nest.len(), &|elements| unsafe { kernel(&problem, &nest, call, key, elements) });
    })
}

/// # Safety
/// The call is valid for the problem that `nest` was made from, and `elements` are points of it that no other thread
/// has.
unsafe fn drop_elements<V: Vector>(
    problem: &DropoutProblem,
    nest: &Nest<4>,
    call: &Call,
    key: u64,
    elements: Range<usize>,
) {
    let (steps, dtype) = (nest.innermost().strides, problem.x.dtype());
    let (y, x) =
        (Port::<V>::output(call.args[slot::Y], dtype, steps[0]), Port::<V>::input(call.args[slot::X], dtype, steps[1]));
    let mask = Port::<V>::output(call.args[slot::MASK], DType::U8, steps[2]);
    vectorized!(
        V,
        for (start, len) in split::runs(nest, elements) {
            for (lane, count) in vectors::<V>(len) {
                let (at, mut kept) = (split::stepped(start, steps, lane), [V::Real::ZERO; MAX_LANES]);
                for (lane, kept) in kept[..V::LANES].iter_mut().enumerate() {
                    let is_kept = draw(key, (at[3] + lane * steps[3]) as u64) >= problem.threshold;
                    *kept = if is_kept { V::Real::ONE } else { V::Real::ZERO };
                }
                let kept = V::from_lanes(&kept);
                // SAFETY: the offsets come from the operands' own nest.
                unsafe {
                    let scaled = x.load(at[1], count) * V::of(problem.kept_scale);
                    y.store(at[0], count, V::select(V::zero().lt(kept), scaled, V::zero()));
                    mask.store(at[2], count, kept);
                }
            }
        }
    );
}

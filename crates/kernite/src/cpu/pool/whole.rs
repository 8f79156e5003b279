//! An average over the whole of each channels-last image, read a few pixels at a time in the order of memory.

use crate::Element;
use crate::backend::{Call, Proposal};
use crate::cpu::math::Sum;
use crate::cpu::port::{Port, vectors};
use crate::cpu::simd::{Isa, Stored, Vector, dispatch, vectorized};
use crate::cpu::{proposal, split, threads};
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::window::Geometry;

/// The most vectors of channels that are summed together, which keeps their sums in the first-level cache.
const COLUMNS: usize = 128;

/// The pixels that are read together. Their lines often share one of the cache's sets, which has eight ways.
const PIXELS: usize = 6;

pub(in crate::cpu) fn propose(isa: Isa, problem: &PoolProblem) -> Result<Proposal, String> {
    let PoolProblem { kind, direction, dtype, batch, channels, geometry, x, .. } = *problem;
    let Geometry { input, output, window, pad, .. } = geometry;
    if !matches!((kind, direction), (PoolKind::Average { .. }, Direction::Forward)) {
        return Err("it takes only the forward pass of an average".into());
    }
    let is_even =
        |axis: usize| input[axis] == 1 || x.spatial[axis] == input[axis + 1..].iter().product::<usize>() * x.spatial[2];
    if window != input || pad != [0; 3] || output != [1; 3] || x.channel != 1 || !(0..2).all(is_even) {
        return Err("it takes one window over evenly spaced pixels with channels last".into());
    }
    dispatch!(isa, dtype, V => {
        if dtype != <V as Vector>::Real::DTYPE {
            return Err("it takes f32 and f64".into());
        }
        let pieces = channels.div_ceil(COLUMNS * V::LANES).max(threads::count().div_ceil(batch));
        let width = channels.div_ceil(pieces).next_multiple_of(2 * V::LANES);
        let (problem, pieces, weight) = (*problem, channels.div_ceil(width), width * geometry.input_pixels());
        Ok(proposal(0.5 * split::seconds(batch * pieces * weight), 0, move |call| {
            split::for_items(batch * pieces, weight, &|items, _| {
                // SAFETY: the call matches the problem, and items write different channels.
                items.for_each(|item| unsafe { average::<V>(&problem, call, item / pieces, item % pieces * width, width) });
            });
        }))
    })
}

/// # Safety
/// The call is valid for a problem that `propose` takes. `image` and the channel `first` are within it, and no other
/// thread writes the `width` channels from there.
unsafe fn average<V: Vector>(problem: &PoolProblem, call: &Call, image: usize, first: usize, width: usize) {
    let PoolProblem { dtype, channels, geometry, x, y, .. } = *problem;
    let (width, pixels, pitch) = (width.min(channels - first), geometry.input_pixels(), x.spatial[2]);
    let source = call.args[slot::X].address.pointer::<V::Real>().wrapping_add(image * x.batch + first);
    let port = Port::<V>::output(call.args[slot::Y], dtype, y.channel);
    // SAFETY: the image's pixels are `pitch` apart, and `width` is clipped to its channels.
    vectorized!(V, unsafe {
        let mut sums = [Sum::of(V::zero()); COLUMNS];
        for start in (0..pixels).step_by(PIXELS) {
            macro_rules! add {
                ($pixels:expr) => {
                    for (sum, (lane, count)) in sums.iter_mut().zip(vectors::<V>(width)) {
                        let mut part = V::zero();
                        for pixel in 0..$pixels {
                            part = part + Stored::load_first(source.add((start + pixel) * pitch + lane), count);
                        }
                        sum.add(part);
                    }
                };
            }
            if start + PIXELS <= pixels { add!(PIXELS) } else { add!(pixels - start) }
        }
        for (sum, (lane, count)) in sums.iter().zip(vectors::<V>(width)) {
            port.store(image * y.batch + (first + lane) * y.channel, count, sum.total() / V::of(pixels as f64));
        }
    })
}

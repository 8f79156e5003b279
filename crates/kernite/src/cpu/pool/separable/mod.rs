//! Pooling one axis at a time, in time that does not grow with the window.
//!
//! The innermost axis goes first, so the first of equal maxima in row-major order wins. The gradient of a maximum finds
//! the indices so, and then unpools. A few images go through all passes together, which bounds the workspace.

mod line;
mod pass;

use std::ops::Range;

use line::{Rule, Slide, Windows};
use pass::Pass;

use super::indexed::Indexed;
use super::working_type;
use crate::backend::{Arg, Call, Proposal, SCRATCH_ALIGNMENT};
use crate::cpu::simd::{Isa, Vector, dispatch};
use crate::cpu::{proposal, threads};
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::window::{Geometry, ImageStrides};
use crate::{DType, Element, TensorDesc};

/// The elements that one thread has of a round, where images are small: what its cache holds.
const ROUND_ELEMENTS: usize = 1 << 16;

/// Signals of one axis have no lines but their channels and the batch, so a round has enough for a pass's lanes.
const LEAST_LINES: usize = 32;

pub(in crate::cpu) fn propose(isa: Isa, problem: &PoolProblem) -> Result<Proposal, String> {
    let PoolProblem { direction, batch, channels, geometry, .. } = *problem;
    if matches!(direction, Direction::Unpool | Direction::Select) {
        return Err("it follows no given indices".into());
    } else if i32::try_from(geometry.input_pixels()).is_err() {
        return Err("it takes images of fewer than 2^31 pixels".into());
    }
    let (elements, longest) = (channels * geometry.input_pixels(), geometry.input.into_iter().fold(1, usize::max));
    let images =
        (ROUND_ELEMENTS * threads::count() / elements).max(LEAST_LINES.div_ceil(elements / longest)).min(batch);
    dispatch!(isa, working_type(problem), V => {
        let round = |images: usize| Round::new::<V>(isa, problem, images).map_err(|error| error.to_string());
        let count = batch.div_ceil(images);
        let (whole, last) = (round(images)?, round(batch - (count - 1) * images)?);
        let seconds = (count - 1) as f64 * whole.seconds::<V>() + last.seconds::<V>();
        let unpooling = whole.unpooling.as_ref().map_or(0.0, |(indexed, _)| indexed.seconds());
        Ok(proposal(seconds + unpooling, whole.workspace::<V>().max(last.workspace::<V>()), move |call| {
            for first in (0..batch).step_by(images) {
                let round = if first + images < batch { &whole } else { &last };
                // SAFETY: the call matches the problem, which has these images, and the workspace suits both rounds.
                unsafe { round.run::<V>(call, first..first + round.images) };
            }
        }))
    })
}

/// A round's part of a tensor, with three spatial axes.
#[derive(Clone, Copy)]
struct Part {
    desc: TensorDesc,
    home: Home,
}

#[derive(Clone, Copy)]
enum Home {
    /// With the bytes from one image to the next.
    Operand {
        slot: usize,
        pitch: usize,
    },
    Workspace {
        offset: usize,
    },
}

/// The passes over so many images.
struct Round {
    images: usize,
    passes: Vec<(Pass, [Option<Home>; 4])>,
    /// For the gradient of a maximum, with where the passes leave the indices.
    unpooling: Option<(Indexed, Home)>,
    /// The workspace that lies between the passes. Their own follows it.
    bytes: usize,
}

impl Round {
    fn new<V: Vector>(isa: Isa, problem: &PoolProblem, images: usize) -> crate::Result<Self> {
        let PoolProblem { kind, direction, dtype, channels, geometry, x, y, guide, .. } = *problem;
        let Geometry { input, output, window, stride, pad, .. } = geometry;
        let sizes = |[depth, height, width]: [usize; 3]| [images, channels, depth, height, width];
        let operand = |slot, dtype: DType, ImageStrides { batch, channel, spatial: [d, h, w] }, sides| {
            let home = Home::Operand { slot, pitch: batch * dtype.size() };
            TensorDesc::strided(dtype, &sizes(sides), &[batch, channel, d, h, w]).map(|desc| Some(Part { desc, home }))
        };
        let (mut bytes, is_channels_last) = (0, x.channel == 1 && channels >= V::LANES);
        let mut temporary = |dtype, sides @ [_, height, width]: [usize; 3]| -> crate::Result<_> {
            let pixels = sides.iter().product::<usize>();
            let [channel, pixel] = if is_channels_last { [1, channels] } else { [pixels, 1] };
            let strides = [channels * pixels, channel, height * width * pixel, width * pixel, pixel];
            let (desc, offset) = (TensorDesc::strided(dtype, &sizes(sides), &strides)?, bytes);
            bytes += desc.span_bytes().next_multiple_of(SCRATCH_ALIGNMENT);
            Ok(Some(Part { desc, home: Home::Workspace { offset } }))
        };

        let (large, small) = (operand(slot::X, dtype, x, input)?, operand(slot::Y, dtype, y, output)?);
        let (source, results) = match (direction, guide) {
            (Direction::Backward, Some(guide)) => {
                (operand(slot::GUIDE, dtype, guide, input)?, [None, temporary(DType::I32, output)?])
            }
            (Direction::Backward, None) => (small, [large, None]),
            (_, Some(guide)) => (large, [small, operand(slot::GUIDE, DType::I32, guide, output)?]),
            (_, None) => (large, [small, None]),
        };
        let is_spread = direction == Direction::Backward && guide.is_none();
        let (mut from, mut sides, mut passes) = ([source, None], if is_spread { output } else { input }, Vec::new());
        let mut axes = Vec::from_iter((0..3).rev().filter(|&axis| input[axis] > 1 || window[axis] > 1));
        axes.extend(axes.is_empty().then_some(2));
        for (index, &axis) in axes.iter().enumerate() {
            let rule = match kind {
                PoolKind::Average { count_padding } if is_spread => Rule::Spread { count_padding },
                PoolKind::Average { count_padding } => Rule::Mean { count_padding },
                PoolKind::Max { propagate_nan } if guide.is_none() => Rule::Max { propagate_nan },
                PoolKind::Max { propagate_nan } => {
                    Rule::Winner { propagate_nan, step: input[axis + 1..].iter().product() }
                }
            };
            let [input, output, window, stride, pad] = [input, output, window, stride, pad].map(|all| all[axis]);
            let slide = Slide { windows: Windows { input, output, window, stride, pad }, rule };
            sides[axis] = slide.lens()[1];
            let mut to = results;
            if index + 1 < axes.len() {
                to = [
                    temporary(V::Real::DTYPE, sides)?,
                    if guide.is_some() { temporary(V::Real::DTYPE, sides)? } else { None },
                ];
            }
            let parts = [from[0], from[1], to[0], to[1]];
            let pass = Pass::new::<V>(slide, axis + 2, parts.map(|part| Some(part?.desc)));
            passes.push((pass, parts.map(|part| Some(part?.home))));
            from = to;
        }
        let indices = results[1].filter(|_| direction == Direction::Backward);
        let unpooling = indices.map(|Part { desc, home }| (Indexed::new(isa, problem, ImageStrides::of(&desc)), home));
        Ok(Self { images, passes, unpooling, bytes })
    }

    /// Of the passes alone.
    fn seconds<V: Vector>(&self) -> f64 {
        self.passes.iter().map(|(pass, _)| pass.seconds::<V>()).sum()
    }

    fn workspace<V: Vector>(&self) -> usize {
        let unpooling = self.unpooling.as_ref().map_or(0, |(indexed, _)| indexed.workspace(self.images));
        self.bytes + self.passes.iter().map(|(pass, _)| pass.workspace::<V>()).fold(unpooling, usize::max)
    }

    /// # Safety
    /// The call is valid for the round's problem, has `images`, which are as many as the round was made for, and has
    /// the bytes that [`workspace`](Self::workspace) gives. `V` is the type that the round was made with.
    unsafe fn run<V: Vector>(&self, call: &Call, images: Range<usize>) {
        let arg = |home: Home| match home {
            Home::Operand { slot, pitch } => {
                Arg { address: call.args[slot].address.plus(images.start * pitch), ..call.args[slot] }
            }
            Home::Workspace { offset } => Arg { address: call.workspace.plus(offset), alpha: 1.0, beta: 0.0 },
        };
        let scratch = call.workspace.plus(self.bytes);
        for (pass, homes) in &self.passes {
            // SAFETY: each part is an operand's or has bytes of its own before the scratch, and an earlier pass has
            // written those that this one reads.
            unsafe { pass.run::<V>(homes.map(|home| home.map(arg).unwrap_or_default()), scratch) };
        }
        if let Some((indexed, indices)) = &self.unpooling {
            // SAFETY: the last pass has written the indices of these images, and is done with the scratch.
            unsafe { indexed.run(call, images.clone(), arg(*indices).address, scratch) };
        }
    }
}

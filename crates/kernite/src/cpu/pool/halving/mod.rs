//! Max pooling over 2x2 or 3x3 windows at stride 2, with lanes along whichever of channels and columns are neighbours.

mod gradient;
mod search;

use std::array::from_fn;
use std::ops::Range;

use self::gradient::{Line, NO_TAP};
use crate::Element;
use crate::backend::{Call, Proposal};
use crate::cpu::port::Port;
use crate::cpu::simd::{Isa, Stored, Vector, dispatch};
use crate::cpu::{proposal, split, threads};
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::window::{Geometry, ImageStrides};

/// The most scratch memory of one thread, past which it would not stay in the core's cache.
const SCRATCH_BYTES: usize = 512 << 10;

pub(in crate::cpu) fn propose(isa: Isa, problem: &PoolProblem) -> Result<Proposal, String> {
    let Geometry { input, window, stride, pad, .. } = problem.geometry;
    let halves = |axis: usize| stride[axis] == 2 && pad[axis] <= 1 && window[axis] == window[2];
    let is_flat = input[0] == 1 && window[0] == 1;
    let PoolKind::Max { propagate_nan } = problem.kind else { return Err("it takes only maxima".into()) };
    if !(is_flat && halves(1) && halves(2) && matches!(window[2], 2 | 3)) {
        return Err("it takes only 2x2 and 3x3 windows at stride 2".into());
    }
    let source = match (problem.direction, problem.guide) {
        (Direction::Forward, _) => problem.x,
        (Direction::Backward, Some(input)) => input,
        _ => return Err("it takes no indices".into()),
    };
    let all = |test: fn(&ImageStrides) -> bool| [source, problem.x, problem.y].iter().all(test);
    let along_row = all(|strides| strides.spatial[2] == 1);
    if !(along_row || problem.direction == Direction::Backward && all(|strides| strides.channel == 1)) {
        return Err("it takes rows without gaps, or a gradient with channels last".into());
    }
    dispatch!(isa, problem.dtype, V => {
        let layer = Halving::new::<V>(problem, source, along_row, propagate_nan);
        let bytes = 4 * layer.line_len * size_of::<<V as Vector>::Real>();
        if problem.dtype != <V as Vector>::Real::DTYPE || bytes > SCRATCH_BYTES {
            return Err("it takes f32 and f64, in rows that fit the cache".into());
        }
        let run = match (window[2], along_row) {
            (2, true) => Halving::run::<V, 2, true>,
            (2, false) => Halving::run::<V, 2, false>,
            (_, true) => Halving::run::<V, 3, true>,
            (_, false) => Halving::run::<V, 3, false>,
        };
        let (items, elements) = (layer.items(), problem.batch * problem.channels * problem.geometry.input_pixels());
        let across = if along_row { problem.geometry.output[2] } else { problem.channels };
        let waste = across.next_multiple_of(V::LANES) as f64 / across as f64;
        Ok(proposal(0.6 * waste * split::seconds(elements), items.min(threads::count()) * bytes, move |call| {
            split::for_items(items, elements.div_ceil(items), &|items, worker| {
                // SAFETY: the call matches the problem, items write different rows, and scratch is the worker's.
                unsafe { run(&layer, call, items, call.workspace.plus(worker * bytes).pointer()) }
            });
        }))
    })
}

/// The unsafe methods that `run` calls work on one plane. They need `source`, `gradients` and `base` in `port` to be
/// where it starts in their tensors, rows to be among its items and this thread's alone, and each [`Line`] to lie in
/// scratch of `line_len`. `SIDE` and `ALONG_ROW` are the problem's.
#[derive(Clone, Copy)]
struct Halving {
    problem: PoolProblem,
    /// The forward pass's input.
    source: ImageStrides,
    propagate_nan: bool,
    /// The planes of an image that are done apart.
    planes: usize,
    /// The items of a plane: rows of windows, or for the gradient pairs of padded rows.
    rows: usize,
    /// Between windows in a [`Line`].
    pitch: usize,
    line_len: usize,
}

impl Halving {
    fn new<V: Vector>(problem: &PoolProblem, source: ImageStrides, along_row: bool, propagate_nan: bool) -> Self {
        let Geometry { input, output, pad, .. } = problem.geometry;
        let is_backward = problem.direction == Direction::Backward;
        let (planes, pitch) =
            if along_row { (problem.channels, 1) } else { (1, problem.channels.next_multiple_of(V::LANES)) };
        let len = (input[2] / 2 + 3).saturating_mul(pitch).min(SCRATCH_BYTES).next_multiple_of(V::LANES) + 2 * V::LANES;
        let (rows, line_len) = if is_backward { ((input[1] + pad[1]).div_ceil(2), len) } else { (output[1], 0) };
        Self { problem: *problem, source, propagate_nan, planes, rows, pitch, line_len }
    }

    fn items(&self) -> usize {
        self.problem.batch * self.planes * self.rows
    }

    /// # Safety
    /// The call is valid for the problem, no other thread has `items`, and `scratch` is four lines that are this
    /// thread's.
    unsafe fn run<V: Vector, const SIDE: usize, const ALONG_ROW: bool>(
        &self,
        call: &Call,
        items: Range<usize>,
        scratch: *mut V::Real,
    ) {
        let PoolProblem { dtype, batch, channels, geometry, x, y, direction, .. } = self.problem;
        let is_backward = direction == Direction::Backward;
        let (read, written, target) = if is_backward { (slot::GUIDE, slot::X, x) } else { (slot::X, slot::Y, y) };
        // A cache line that gets both kinds of store is very slow.
        let across = if ALONG_ROW { [geometry.input[2], x.channel] } else { [channels, x.spatial[2]] };
        let is_whole = across.iter().chain(&[x.batch, x.spatial[1]]).all(|len| len.is_multiple_of(V::LANES));
        let streamed = if is_backward && is_whole { batch * channels * geometry.input_pixels() } else { 0 };
        let port = Port::<V>::output(call.args[written], dtype, 1).streaming(streamed, &[]);
        let is_tiled = (1..3).all(|axis| geometry.pad[axis] == 0 && geometry.input[axis] == 2 * geometry.output[axis]);
        let mut lines: [Line<V::Real>; 2] = from_fn(|line| {
            let winners = scratch.wrapping_add(2 * line * self.line_len + self.pitch.max(V::LANES));
            Line { winners, gradients: winners.wrapping_add(self.line_len) }
        });
        // SAFETY: the planes and rows are those of `items`, and `find` gets only rows that have windows.
        unsafe {
            (0..4 * self.line_len).for_each(|at| *scratch.add(at) = Stored::from_f64(NO_TAP));
            for plane in items.start / self.rows..items.end.div_ceil(self.rows) {
                let start =
                    |strides: ImageStrides| plane / self.planes * strides.batch + plane % self.planes * strides.channel;
                let source = call.args[read].address.pointer::<V::Real>().add(start(self.source));
                let (first, base) = (items.start.saturating_sub(plane * self.rows), start(target));
                let rows = first..self.rows.min(items.end - plane * self.rows);
                if ALONG_ROW && !is_backward {
                    self.maxima::<V, SIDE>(source, rows, &port, base);
                    continue;
                }
                let gradients = call.args[slot::Y].address.pointer::<V::Real>().add(start(y));
                if ALONG_ROW && SIDE == 2 && is_tiled {
                    self.spread::<V>(source, gradients, rows, &port, base);
                    continue;
                }
                for row in first.saturating_sub(SIDE - 2)..rows.end {
                    lines.swap(0, 1);
                    if row < geometry.output[1] {
                        self.find::<V, SIDE, ALONG_ROW>(source, gradients.add(row * y.spatial[1]), row, lines[1]);
                    }
                    if row >= first {
                        self.gather::<V, SIDE, ALONG_ROW>(source, row, lines, &port, base);
                    }
                }
            }
        }
        port.finish();
    }
}

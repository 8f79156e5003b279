//! Depthwise layers and small groups, with lanes across the channels of all groups.

mod stencil;
mod tile;
mod tiling;
mod weights;

use stencil::Polyphase;
pub(super) use stencil::Stencil;
use tile::{Line, Placed, RESULTS, Tile};
use tiling::{PACKED_WEIGHT, Piece, Tiling};
use weights::Weights;

use super::correlation::{Correlation, Operand};
use super::partials::add_up;
use super::sums::Sums;
use super::transfer::read;
use super::{Costs, Setting, Stage};
use crate::backend::{Address, Call};
use crate::cpu::ahead::Ahead;
use crate::cpu::blocks::{Block, Channels, row_major};
use crate::cpu::cost;
use crate::cpu::cost::Estimate;
use crate::cpu::simd::{Vector, dispatch, order_streams, vectorized};
use crate::cpu::threads::{parallel_for, share};
use crate::op::conv::Pass;
use crate::op::nest::Axis;

/// The most rows that a window may have, and the most phases and subfilters that its width may make.
const MAX_LINES: usize = 64;
const MAX_PHASES: usize = 64;
const MAX_SUBFILTERS: usize = 32;

/// Takes groups with as many results as channels, where that is a power of two within a vector.
pub(super) fn plan(setting: &Setting, forward: &Correlation, pass: Pass) -> Option<Box<dyn Stage>> {
    let Correlation { groups, channels, filters, slides, .. } = *forward;
    let (lanes, backward) = (setting.registers.lanes, pass == Pass::BackwardData);
    let stencils = slides.map(|slide| Stencil { slide, backward });
    // Lanes run on from one group into the next, which in a batch of matrices lies elsewhere.
    let adjoins = |operand: &Operand| channels == 1 || operand.group == channels * operand.channel;
    let fit_lanes = groups > 1 && channels == filters && lanes.is_multiple_of(channels);
    let has_small_groups = fit_lanes && adjoins(&forward.source) && adjoins(&forward.target);
    let has_usual_window = slides[1].taps * slides[2].taps <= MAX_LINES
        && slides[3].taps <= MAX_SUBFILTERS * stencil::MAX_TAPS
        && stencils[3].spacings().iter().all(|&spacing| spacing <= MAX_PHASES);
    let polyphase = (has_small_groups && has_usual_window).then(|| stencils[3].polyphase())?;
    if polyphase.subfilters.iter().any(|subfilters| subfilters.len() > MAX_SUBFILTERS) {
        return None;
    }
    let tiling = Tiling::best(Tiling::all(setting.registers, forward, pass, stencils), setting.limit)?;
    let (pack, run) = dispatch!(setting.isa, forward.dtype, V => (
        Depthwise::pack_with::<V> as unsafe fn(&Depthwise, &Call),
        if pass == Pass::BackwardFilter { Depthwise::sum_filter::<V> } else { Depthwise::sum_results::<V> },
    ));
    Some(Box::new(Depthwise {
        weights: Weights::new(forward, backward, lanes, &polyphase.order),
        tiling,
        polyphase,
        pack,
        run,
    }))
}

struct Depthwise {
    tiling: Tiling,
    polyphase: Polyphase,
    weights: Weights,
    pack: unsafe fn(&Self, &Call),
    run: unsafe fn(&Self, &Call),
}

/// Pixels whose channels are neighbours. `origin` is where the first pixel of the batch would be.
#[derive(Clone, Copy)]
struct Plane<T> {
    origin: *mut T,
    strides: [usize; 4],
}

impl<T> Plane<T> {
    fn in_place(call: &Call, operand: &Operand, piece: &Piece) -> Self {
        let start = call.args[operand.slot].address.pointer::<T>();
        Self { origin: start.wrapping_add(operand.index(0, piece.channels.start, [0; 4])), strides: operand.axes }
    }

    fn staged(scratch: *mut T, block: &Block, pitch: usize) -> Self {
        let strides = row_major(block.size, pitch);
        let corner: usize = (0..4).map(|axis| block.start[axis] * strides[axis]).sum();
        Self { origin: scratch.wrapping_sub(corner), strides }
    }
}

impl Stage for Depthwise {
    fn costs(&self) -> Costs {
        let mut costs = Costs { run: self.tiling.cost(), workspace: self.tiling.bytes(), ..Costs::default() };
        if self.tiling.splits.is_none() {
            let len = self.tiling.weights_len();
            costs.packed = len.saturating_mul(self.tiling.registers.lane_bytes);
            costs.pack = cost::elapsed(self.tiling.vectors(), PACKED_WEIGHT * len as f64);
        }
        costs
    }

    unsafe fn pack(&self, call: &Call) {
        if self.tiling.splits.is_none() {
            // SAFETY: only the filter's gradient has splits, and `plan` chose the vector.
            unsafe { (self.pack)(self, call) }
        }
    }

    unsafe fn run(&self, call: &Call) {
        // SAFETY: `plan` chose the function for the pass, and the vector.
        unsafe { (self.run)(self, call) }
    }
}

impl Depthwise {
    /// # Safety
    /// As for [`Stage::pack`], in the forward pass or the data gradient.
    unsafe fn pack_with<V: Vector>(&self, call: &Call) {
        // SAFETY: `costs` asked for a pitch of weights for each vector, and each task takes one.
        parallel_for(self.tiling.vectors(), |vector, _| unsafe {
            self.weights.read::<V>(call, vector, call.packed.pointer::<V::Real>().add(vector * self.weights.pitch()));
        });
    }

    /// # Safety
    /// As for [`Stage::run`], in the forward pass or the data gradient.
    unsafe fn sum_results<V: Vector>(&self, call: &Call) {
        let Tiling { flat, pitch, .. } = &self.tiling;
        let is_direct = self.tiling.results_in_place && flat.blend(call) == (1.0, 0.0);
        let sources: usize = self.tiling.stencils.iter().map(Stencil::sources).product();
        let is_large = (sources + flat.pixels()) * flat.filters * size_of::<V::Real>() >= 2 * cost::SHARED_CACHE_BYTES;
        let is_aligned = flat.target.axes.iter().all(|stride| stride.is_multiple_of(V::LANES))
            && call.args[flat.target.slot].address.pointer::<V>().is_aligned();
        // Half a cache line at a time would defeat the purpose.
        let streams = is_direct && is_large && is_aligned && size_of::<V>() == 64;
        parallel_for(self.tiling.tasks(), |task, worker| {
            let (piece, next) = (self.tiling.piece(task), self.tiling.piece((task + 1) % self.tiling.tasks()));
            let scratch = self.tiling.scratch.of(worker, call.workspace);
            let (sums, written) = (self.tiling.parts[1].reals(scratch), if is_direct { &next } else { &piece });
            let results = if is_direct {
                Plane::in_place(call, &flat.target, &piece)
            } else {
                Plane::staged(sums, &piece.results, *pitch)
            };
            let written =
                if streams { Ahead::NOTHING } else { self.ahead(call, &flat.target, &written.results, written) };
            let ahead = self.ahead(call, &flat.source, &next.source, &next).and(written);
            // SAFETY: the tasks cut up the target. The worker's memory is sized for a piece, and the sweep fills the
            // sums that are finished. Streams are aligned, as checked above, and then ordered.
            unsafe {
                let source = self.source::<V>(call, &piece, scratch);
                self.sweep::<V, false>(&piece, [source, results], call.packed.pointer(), streams, &ahead);
                if streams {
                    order_streams();
                } else if !is_direct {
                    let sums = Sums { start: sums.cast_const(), pixels: results.strides, channel: 1, group: 1 };
                    flat.finish::<V>(call, &piece.results, &piece.all(), &sums, flat.blend(call));
                }
            }
        });
    }

    /// # Safety
    /// As for [`Stage::run`], for the filter's gradient.
    unsafe fn sum_filter<V: Vector>(&self, call: &Call) {
        let Tiling { flat, channels, blocks, .. } = &self.tiling;
        let (splits, len) = (self.tiling.splits.unwrap_or(1), self.tiling.weights_len());
        let shared = call.workspace.plus(self.tiling.own_bytes());
        let piece = |task: usize, block: usize| self.tiling.piece(block * channels.count() + task % channels.count());
        let own_blocks = |task: usize| share(blocks.count(), splits, task / channels.count() % splits);
        parallel_for(self.tiling.tasks(), |task, worker| {
            let (scratch, own) =
                (self.tiling.scratch.of(worker, call.workspace), channels.get(task % channels.count()));
            let sums = shared.pointer::<V::Real>().wrapping_add(task / channels.count() * len);
            let [first, end] = [own.start, own.end].map(|channel| channel.div_ceil(V::LANES) * self.weights.pitch());
            // SAFETY: the workspace has a copy of the filter for each split, and this part of it is the task's.
            unsafe { sums.add(first).write_bytes(0, end - first) };
            for block in own_blocks(task) {
                let is_last = block + 1 == own_blocks(task).end;
                let next = if is_last { piece(task + 1, own_blocks(task + 1).start) } else { piece(task, block + 1) };
                let ahead = self.ahead(call, &flat.source, &next.source, &next);
                let (piece, ahead) =
                    (piece(task, block), ahead.and(self.ahead(call, &flat.target, &next.results, &next)));
                // SAFETY: the worker's memory is sized for a piece's source and results. The sweep adds only to this
                // task's part of the sums, which it has just cleared.
                unsafe {
                    let results = match self.tiling.results_in_place {
                        true => Plane::in_place(call, &flat.target, &piece),
                        false => self.stage::<V>(
                            call,
                            &flat.target,
                            &piece.results,
                            &piece,
                            self.tiling.parts[1].reals(scratch),
                        ),
                    };
                    self.sweep::<V, true>(
                        &piece,
                        [self.source::<V>(call, &piece, scratch), results],
                        sums,
                        false,
                        &ahead,
                    );
                }
            }
        });
        if splits > 1 {
            // SAFETY: the tasks have ended, and between them they filled a copy of whole vectors for each split.
            unsafe { add_up::<V>(shared, len, splits) };
        }
        // SAFETY: the first copy holds the total, and each task writes the weights of one vector of channels.
        parallel_for(self.tiling.vectors(), |vector, _| unsafe {
            self.weights.write::<V>(call, vector, shared.pointer::<V::Real>().add(vector * self.weights.pitch()));
        });
    }

    fn ahead(&self, call: &Call, operand: &Operand, block: &Block, piece: &Piece) -> Ahead {
        operand.ahead(call, self.tiling.flat.dtype, block, &piece.all())
    }

    /// # Safety
    /// The source is valid in `call`, the piece is the tiling's, and `scratch` is this worker's memory.
    unsafe fn source<V: Vector>(&self, call: &Call, piece: &Piece, scratch: Address) -> Plane<V::Real> {
        let Tiling { flat, parts, source_in_place, .. } = &self.tiling;
        if *source_in_place {
            return Plane::in_place(call, &flat.source, piece);
        }
        // SAFETY: a piece's source is clipped to the tensor, and the first part is sized for the longest.
        unsafe { self.stage::<V>(call, &flat.source, &piece.source, piece, parts[0].reals(scratch)) }
    }

    /// Copies a block of the piece's channels to `to`.
    ///
    /// # Safety
    /// The operand is valid in `call` and has the block. `to` has `pitch` elements for each of its pixels, which no
    /// other thread uses.
    unsafe fn stage<V: Vector>(
        &self,
        call: &Call,
        operand: &Operand,
        block: &Block,
        Piece { channels, .. }: &Piece,
        to: *mut V::Real,
    ) -> Plane<V::Real> {
        let (plane, dtype) = (Plane::staged(to, block, self.tiling.pitch), self.tiling.flat.dtype);
        let axes = std::array::from_fn(|axis| match axis {
            4 => Axis { size: channels.len(), strides: [1, operand.channel] },
            5 => Axis { size: 1, strides: [0; 2] },
            _ => Axis { size: block.size[axis], strides: [plane.strides[axis], operand.axes[axis]] },
        });
        if block.len() > 0 {
            let from = operand.address(call, dtype, operand.index(0, channels.start, block.start));
            // SAFETY: the block is not empty, and `pitch` is a piece's channels filled up to whole vectors.
            unsafe { read::<V>(dtype, from, to, axes, true) };
        }
        plane
    }

    /// Runs every tile of a piece.
    ///
    /// # Safety
    /// The planes hold the piece's source and results, and `weights` those of all channels. The piece's part of what is
    /// written, and results that stream, are as for a [`Tile`].
    unsafe fn sweep<V: Vector, const GRADIENT: bool>(
        &self,
        Piece { results: block, channels, .. }: &Piece,
        [source, results]: [Plane<V::Real>; 2],
        weights: *mut V::Real,
        streams: bool,
        ahead: &Ahead,
    ) {
        let (&Tiling { rounds, taps, .. }, Polyphase { spacing, pitch, .. }) = (&self.tiling, &self.polyphase);
        let tiles = block.len() / block.size[3] * spacing * block.size[3].div_ceil(spacing * RESULTS);
        let mut fetcher = ahead.over(tiles * channels.len().div_ceil(V::LANES), 64);
        let weights = weights.wrapping_add(channels.start / V::LANES * self.weights.pitch());
        let (mut lines, mut placed) = ([Line::default(); MAX_LINES], [Placed::default(); MAX_SUBFILTERS]);
        let mut ranges = [(0, 0); MAX_PHASES];
        for (phase, range) in ranges[..*spacing].iter_mut().enumerate() {
            let before = |column: usize| column.saturating_sub(phase).div_ceil(*spacing);
            *range = (before(block.start[3]), before(block.start[3] + block.size[3]));
        }
        vectorized!(V, {
            for row in block.rows() {
                let lines = self.lines(row, source.strides, &mut lines);
                let row: usize = (0..3).map(|axis| row[axis] * results.strides[axis]).sum();
                for (phase, (subfilters, &(start, end))) in self.polyphase.subfilters.iter().zip(&ranges).enumerate() {
                    for result in (start..end).step_by(RESULTS) {
                        let count = RESULTS.min(end - result);
                        for (placed, subfilter) in placed.iter_mut().zip(subfilters) {
                            let first = subfilter.first + result as isize;
                            let below = |place: isize| {
                                (1 << (place - first).clamp(0, (count + subfilter.taps - 1) as isize)) - 1
                            };
                            let column = (first as usize).wrapping_mul(*pitch).wrapping_add(subfilter.offset);
                            *placed = Placed {
                                source: column.wrapping_mul(source.strides[3]),
                                slot: subfilter.slot,
                                taps: subfilter.taps,
                                inside: below(subfilter.len as isize) & !below(0),
                            };
                        }
                        let tile = Tile {
                            source: source.origin,
                            source_pitch: pitch.wrapping_mul(source.strides[3]),
                            lines,
                            subfilters: &placed[..subfilters.len()],
                            results: results.origin.wrapping_add(row + (phase + result * spacing) * results.strides[3]),
                            results_pitch: spacing.wrapping_mul(results.strides[3]),
                            count,
                            streams,
                            channels: channels.len(),
                            weights,
                            rounds,
                            taps,
                        };
                        // SAFETY: the results lie in the piece. `lines` and `inside` leave out the padding and whatever
                        // these results do not meet, so the rest lies within the piece's source.
                        unsafe { tile.run::<V, GRADIENT>(&mut fetcher) };
                    }
                }
            }
        })
    }

    /// The rows of the source that a row of results meets.
    fn lines<'a>(&self, [image, plane, row]: [usize; 3], strides: [usize; 4], lines: &'a mut [Line]) -> &'a [Line] {
        let ([_, deep, high, wide], mut count) = (&self.tiling.stencils, 0);
        let inside = |stencil: &Stencil, result, tap| {
            stencil
                .meeting(result, tap)
                .map(|position| position as usize)
                .filter(|&position| position < stencil.sources())
        };
        for depth in 0..deep.slide.taps {
            let Some(plane) = inside(deep, plane, depth) else { continue };
            for height in 0..high.slide.taps {
                let Some(row) = inside(high, row, height) else { continue };
                let source = image * strides[0] + plane * strides[1] + row * strides[2];
                lines[count] = Line { source, weights: (depth * high.slide.taps + height) * wide.slide.taps };
                count += 1;
            }
        }
        &lines[..count]
    }
}

impl Piece {
    fn all(&self) -> Channels {
        Channels { groups: 0..1, channels: self.channels.clone() }
    }
}

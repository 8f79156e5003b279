//! The grid sampler. Points are located a run at a time, and each run serves all channels.
//!
//! The image's gradient is added up in scratch memory, point by point, and each task has channels of its own.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::blocks::{Cut, Part, Scratch, unravel};
use super::port::vectors;
use super::simd::{Isa, MAX_LANES, Real, Stored, Vector, dispatch, vectorized};
use super::transfer::{self, AXES, Blend};
use super::{proposal, split, threads};
use crate::backend::{Call, Proposal};
use crate::op::GridPadding;
use crate::op::grid_sample::{GridSample, GridSampleProblem, slot};
use crate::op::nest::Axis;
use crate::op::window::ImageStrides;

/// The most points that are located at a time.
const RUN: usize = 512;

pub(super) fn propose(isa: Isa, problem: &GridSampleProblem) -> Proposal {
    let GridSampleProblem { dtype, batch, channels, input, mut output, grid, y, dx, dgrid, .. } = *problem;
    // Long runs use more of each line that a channel fetches, so rows that follow on from each other become one.
    let follows_on = |image: ImageStrides| image.spatial[1] == output[1] * image.spatial[2];
    if follows_on(grid) && follows_on(y) && dgrid.is_none_or(follows_on) {
        output = [1, output[0] * output[1]];
    }
    let problem = GridSampleProblem { output, ..*problem };
    let block = Cut::at_most(channels, (batch * channels).div_ceil(threads::count()).min(MAX_LANES), 1);
    let (mut scratch, bytes) = (Scratch::default(), block.size * dtype.accumulator().size());
    let parts = [input[0] * input[1], RUN].map(|pixels| scratch.reserve(pixels * bytes));
    let workers = if dx.is_some() { threads::count().min(batch * block.count()) } else { 0 };
    let seconds = split::seconds(4 * batch * channels * output[0] * output[1]);
    dispatch!(isa, dtype, V, S => {
        let engine = Engine::<V, S> { problem, block, scratch, parts, types: PhantomData };
        // SAFETY: the call matches the problem, and has that workspace.
        proposal(seconds, workers.saturating_mul(scratch.bytes), move |call| unsafe { engine.run(call) })
    })
}

/// Where a coordinate lies along one side: `past` the pixel `first`. It moves by `slope` for each unit of the grid's.
#[derive(Clone, Copy, Default)]
struct Coordinate {
    first: isize,
    past: f64,
    slope: f64,
}

impl Coordinate {
    #[inline(always)]
    fn of(settings: &GridSample, value: f64, size: usize) -> Self {
        let (reach, last) = (settings.reach(size), size as f64 - 1.0);
        let (mut value, mut slope) = (value, reach);
        if settings.padding == GridPadding::Reflection && value.abs() > 1.0 {
            let phase = (value + 1.0).rem_euclid(4.0);
            (value, slope) = if phase < 2.0 { (phase - 1.0, slope) } else { (3.0 - phase, -slope) };
        }
        let mut at = value * reach + last / 2.0;
        if settings.padding != GridPadding::Zeros && (at <= 0.0 || at >= last) {
            (at, slope) = (at.clamp(0.0, last), 0.0);
        }
        if settings.nearest {
            (at, slope) = (at.round_ties_even(), 0.0);
        }
        match at >= -1.0 && at < size as f64 {
            true => Self { first: at.floor() as isize, past: at - at.floor(), slope },
            false => Self { first: -2, past: 0.0, slope: 0.0 },
        }
    }
}

/// A point among the four pixels around it, in row-major order.
#[derive(Clone, Copy, Default)]
struct Point<T> {
    /// The offsets of those that are inside the image. The others have 0.
    corners: [usize; 4],
    is_inside: [bool; 4],
    weights: [T; 4],
    /// Of the row's coordinate and the column's.
    pasts: [T; 2],
    slopes: [T; 2],
}

impl<T: Real> Point<T> {
    /// # Safety
    /// `plane` is a channel of the image that the corners are for.
    #[inline(always)]
    unsafe fn values<S: Stored<Wide = T>, const IS_INSIDE: bool>(&self, plane: *const S) -> [T; 4] {
        let mut values = [T::ZERO; 4];
        for (corner, value) in values.iter_mut().enumerate() {
            if IS_INSIDE || self.is_inside[corner] {
                // SAFETY: the corner is a pixel of the plane.
                *value = T::from_f64(unsafe { *plane.add(self.corners[corner]) }.to_f64());
            }
        }
        values
    }
}

/// Some neighbouring points of one row of a grid.
#[derive(Clone)]
struct Run {
    image: usize,
    row: usize,
    columns: Range<usize>,
}

impl Run {
    fn start(&self, strides: &ImageStrides) -> usize {
        self.image * strides.batch + self.row * strides.spatial[1] + self.columns.start * strides.spatial[2]
    }
}

/// Its unsafe methods need a call that is valid for the problem, whose type is `S`, and outputs that are this thread's.
struct Engine<V, S> {
    problem: GridSampleProblem,
    /// The channels of a task that adds up the image's gradient.
    block: Cut,
    scratch: Scratch,
    /// For those sums and for a run of `dy`, both with channels last.
    parts: [Part; 2],
    types: PhantomData<fn() -> (V, S)>,
}

impl<V: Vector, S: Stored<Wide = V::Real>> Engine<V, S> {
    fn columns(&self) -> Cut {
        Cut::at_most(self.problem.output[1], RUN, 1)
    }

    unsafe fn run(&self, call: &Call) {
        let (GridSampleProblem { batch, channels, output, dx, dgrid, .. }, columns) = (self.problem, self.columns());
        let counts = [batch, output[0], columns.count()];
        if dx.is_none() || dgrid.is_some() {
            split::for_items(counts.iter().product(), 4 * channels * columns.size, &|runs, _| {
                let mut points = [Point::default(); RUN];
                for [image, row, piece] in runs.map(|run| unravel(run, counts)) {
                    let run = Run { image, row, columns: columns.get(piece) };
                    // SAFETY: each run is one task's.
                    unsafe {
                        let points = self.locate(call, &run, self.problem.x.spatial, &mut points);
                        match &dgrid {
                            Some(dgrid) => self.grid_gradient(call, &run, points, dgrid),
                            None => self.forward(call, &run, points),
                        }
                    }
                }
            });
        }
        if let Some(dx) = &dx {
            threads::parallel_for(batch * self.block.count(), |task, worker| {
                let buffers = self.parts.each_ref().map(|part| part.reals(self.scratch.of(worker, call.workspace)));
                let (image, channels) = (task / self.block.count(), self.block.get(task % self.block.count()));
                // SAFETY: each task has channels of its own, and each worker its buffers.
                unsafe { self.image_gradient(call, image, channels, buffers, dx) };
            });
        }
    }

    /// The points of a run, in an image with these spatial `strides`.
    unsafe fn locate<'a>(
        &self,
        call: &Call,
        run: &Run,
        strides: [usize; 3],
        points: &'a mut [Point<V::Real>; RUN],
    ) -> &'a [Point<V::Real>] {
        let (GridSampleProblem { settings, input, grid, .. }, points) =
            (&self.problem, &mut points[..run.columns.len()]);
        let (pairs, located) =
            (call.args[slot::GRID].address.pointer::<S>().wrapping_add(run.start(grid)), &mut *points);
        vectorized!(
            V,
            for (index, point) in located.iter_mut().enumerate() {
                // SAFETY: the grid has both coordinates of each point of the run.
                let (u, v) = unsafe {
                    (*pairs.add(index * grid.spatial[2]), *pairs.add(index * grid.spatial[2] + grid.channel))
                };
                let (row, column) =
                    (Coordinate::of(settings, v.to_f64(), input[0]), Coordinate::of(settings, u.to_f64(), input[1]));
                point.pasts = [Stored::from_f64(row.past), Stored::from_f64(column.past)];
                point.slopes = [Stored::from_f64(row.slope), Stored::from_f64(column.slope)];
                let (of_rows, of_columns) = ([1.0 - row.past, row.past], [1.0 - column.past, column.past]);
                for corner in 0..4 {
                    let (h, w) =
                        ((row.first + corner as isize / 2) as usize, (column.first + corner as isize % 2) as usize);
                    let is_inside = h < input[0] && w < input[1] && (corner == 0 || !settings.nearest);
                    point.is_inside[corner] = is_inside;
                    point.corners[corner] = if is_inside { h * strides[1] + w * strides[2] } else { 0 };
                    point.weights[corner] = Stored::from_f64(of_rows[corner / 2] * of_columns[corner % 2]);
                }
            }
        );
        points
    }

    /// Calls `visit(index, values, offset)` for each channel of each point, with the values at its corners and its
    /// offset in `y`, in the order that suits the layout.
    #[inline(always)]
    unsafe fn for_values(
        &self,
        call: &Call,
        run: &Run,
        points: &[Point<V::Real>],
        mut visit: impl FnMut(usize, [V::Real; 4], usize),
    ) {
        let GridSampleProblem { channels, x, y, .. } = self.problem;
        let (image, start) =
            (call.args[slot::X].address.pointer::<S>().wrapping_add(run.image * x.batch), run.start(&y));
        // SAFETY: each plane is a channel of the run's image.
        unsafe {
            if (x.channel, y.channel) == (1, 1) {
                for (index, &point) in points.iter().enumerate() {
                    let start = start + index * y.spatial[2];
                    if point.is_inside == [true; 4] {
                        for channel in 0..channels {
                            visit(index, point.values::<S, true>(image.add(channel)), start + channel);
                        }
                    } else {
                        for channel in 0..channels {
                            visit(index, point.values::<S, false>(image.add(channel)), start + channel);
                        }
                    }
                }
                return;
            }
            for channel in 0..channels {
                let (plane, start) = (image.add(channel * x.channel), start + channel * y.channel);
                for (index, point) in points.iter().enumerate() {
                    let is_inside = point.is_inside == [true; 4];
                    let values =
                        if is_inside { point.values::<S, true>(plane) } else { point.values::<S, false>(plane) };
                    visit(index, values, start + index * y.spatial[2]);
                }
            }
        }
    }

    unsafe fn forward(&self, call: &Call, run: &Run, points: &[Point<V::Real>]) {
        let (y, blend) = (call.args[slot::Y].address.pointer::<S>(), Blend::of(call.args[slot::Y]));
        macro_rules! through {
            ($blend:expr) => {
                // SAFETY: the offsets are the run's in `y`.
                vectorized!(V, unsafe {
                    self.for_values(
                        call,
                        run,
                        points,
                        #[inline(always)]
                        move |index, [a, b, c, d], offset| {
                            let weights = &points.get_unchecked(index).weights;
                            $blend.store(
                                y.add(offset),
                                (a * weights[0] + b * weights[1]) + (c * weights[2] + d * weights[3]),
                            );
                        },
                    )
                })
            };
        }
        if blend == Blend::NONE { through!(Blend::NONE) } else { through!(blend) }
    }

    unsafe fn grid_gradient(&self, call: &Call, run: &Run, points: &[Point<V::Real>], strides: &ImageStrides) {
        let [dy, dgrid] = [slot::Y, slot::DGRID].map(|slot| call.args[slot].address.pointer::<S>());
        // For each point, the gradients of its row's coordinate and its column's, in pixels.
        let (mut sums, blend) = ([[V::Real::ZERO; 2]; RUN], Blend::of(call.args[slot::DGRID]));
        let growing = &mut sums;
        // SAFETY: the offsets are the run's in `dy` and in `dgrid`.
        unsafe {
            vectorized!(
                V,
                self.for_values(
                    call,
                    run,
                    points,
                    #[inline(always)]
                    move |index, [a, b, c, d], offset| {
                        let (gradient, [down, across]) =
                            (V::Real::from_f64((*dy.add(offset)).to_f64()), points[index].pasts);
                        let twist = (d - c) - (b - a);
                        growing[index][0] += gradient * (c - a + across * twist);
                        growing[index][1] += gradient * (b - a + down * twist);
                    },
                )
            );
            for (index, (point, sums)) in points.iter().zip(sums).enumerate() {
                let pair = dgrid.add(run.start(strides) + index * strides.spatial[2]);
                for (side, to) in [pair.add(strides.channel), pair].into_iter().enumerate() {
                    let slope = point.slopes[side];
                    blend.store(to, if slope == V::Real::ZERO { slope } else { sums[side] * slope });
                }
            }
        }
    }

    unsafe fn image_gradient(
        &self,
        call: &Call,
        image: usize,
        channels: Range<usize>,
        [sums, staged]: [*mut V::Real; 2],
        dx: &ImageStrides,
    ) {
        let (GridSampleProblem { dtype, input, output, y, .. }, len) = (self.problem, channels.len());
        let axes = |used: [(usize, [usize; 2]); 3]| -> [Axis<2>; AXES] {
            from_fn(|axis| {
                used.get(axis).map_or(Axis { size: 1, strides: [0; 2] }, |&(size, strides)| Axis { size, strides })
            })
        };
        let (mut points, pitch) = ([Point::default(); RUN], input[1] * len);
        // SAFETY: the buffers hold these channels of an image and of a run, and the corners are pixels of the first.
        unsafe {
            sums.write_bytes(0, input[0] * pitch);
            for run in
                (0..output[0]).flat_map(|row| self.columns().iter().map(move |columns| Run { image, row, columns }))
            {
                let from = call.args[slot::Y].address.plus((run.start(&y) + channels.start * y.channel) * dtype.size());
                let block = axes([(len, [1, y.channel]), (run.columns.len(), [len, y.spatial[2]]), (1, [0; 2])]);
                transfer::read::<V>(dtype, from, staged, block, false);
                let points = self.locate(call, &run, [0, pitch, len], &mut points);
                vectorized!(
                    V,
                    for (index, point) in points.iter().enumerate() {
                        for (lane, count) in vectors::<V>(len) {
                            let gradient: V = Stored::load_first(staged.add(index * len + lane), count);
                            for corner in (0..4).filter(|&corner| point.is_inside[corner]) {
                                let sum = sums.add(point.corners[corner] + lane);
                                let more =
                                    gradient.mul_add(V::splat(point.weights[corner]), Stored::load_first(sum, count));
                                Stored::store_first(more, sum, count);
                            }
                        }
                    }
                );
            }
            let mut target = call.args[slot::DX];
            target.address = target.address.plus((image * dx.batch + channels.start * dx.channel) * dtype.size());
            let block =
                axes([(len, [1, dx.channel]), (input[1], [len, dx.spatial[2]]), (input[0], [pitch, dx.spatial[1]])]);
            transfer::write::<V>(sums, dtype, target, block);
        }
    }
}

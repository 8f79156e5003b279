//! Resizing, as a weighted sum of source rows for each row of the result, and then of that sum's columns.
//!
//! The gradient is the same work with transposed tables. While columns are mixed, lanes go across channels where those
//! are neighbours. Otherwise they go along a row, if a few shuffles bring each lane its taps, or else across several
//! rows, which are transposed there and back.

mod kernels;
mod shuffles;
mod table;

use std::array::from_fn;

use kernels::{Store, mix_columns, mix_rows};
use shuffles::Shuffles;
use table::{Run, Table};

use super::blocks::{Cut, Part, Scratch, unravel};
use super::port::{Port, STREAMED_BYTES, transpose};
use super::simd::{Isa, MAX_LANES, Real, Vector, dispatch, order_streams};
use super::transfer::{Blend, Strided, Vectors, narrow_rows, widen_rows};
use super::{proposal, split, threads};
use crate::backend::{Call, Proposal};
use crate::op::nest::{Axes, Nest};
use crate::op::resize::{ResizeProblem, slot};
use crate::{Element, TensorDesc};

/// The elements that are mixed at a time, which stay in the first-level cache, and the most channels among them.
const BUFFERED: usize = 4096;
const CHANNELS: usize = 512;

/// The shuffled terms that take as long as transposing and mixing a vector of results, and transposing one of pixels.
const TERMS_PER_RESULTS: usize = 5;
const TERMS_PER_PIXELS: usize = 2;

/// Narrower vectors have no shuffle of their own, and the terms of longer rows would not stay in the cache.
const LEAST_SHUFFLED_LANES: usize = 8;
const MOST_SHUFFLED_RESULTS: usize = 1 << 13;

pub(super) fn propose(isa: Isa, problem: &ResizeProblem) -> Proposal {
    dispatch!(isa, problem.dtype, V => {
        let engine = Engine::<V>::new(problem);
        let workspace = split::task_count(engine.elements).min(threads::count()).saturating_mul(engine.scratch.bytes);
        // SAFETY: the call matches the problem, and has that workspace.
        proposal(split::seconds(engine.elements), workspace, move |call| unsafe { engine.run(call) })
    })
}

/// Its unsafe methods need a call that is valid for the problem, and buffers and results that are this thread's alone.
struct Engine<V: Vector> {
    problem: ResizeProblem,
    tables: [Table<V::Real>; 3],
    runs: Vec<Run>,
    /// For each run, unless its rows are transposed.
    shuffles: Vec<Option<Shuffles<V::Real>>>,
    /// Whether lanes go across channels.
    is_packed: bool,
    /// The result's rows, with a row for each channel unless it is packed.
    rows: Nest<1>,
    /// The channels that lanes go across at a time, or else the rows of the innermost loop.
    lanes: Cut,
    /// Of the source and the result together.
    elements: usize,
    scratch: Scratch,
    /// For mixed rows, for what is staged or transposed on the way in, and on the way out.
    buffers: [Part; 3],
}

impl<V: Vector> Engine<V> {
    fn new(problem: &ResizeProblem) -> Self {
        let ResizeProblem { dtype, batch, channels, out, .. } = *problem;
        let [source_sizes, sizes] = problem.sizes();
        let is_packed = channels > 1 && (sizes[2] == 1 || out.channel < out.spatial[2]);
        let (own_channels, [d, h, _]) = (if is_packed { 1 } else { channels }, out.spatial);
        let rows =
            TensorDesc::strided(dtype, &[batch, own_channels, sizes[0], sizes[1]], &[out.batch, out.channel, d, h]);
        let rows = Nest::row_major([&rows.expect("it is a part of the result")], Axes::ALL);
        let lanes = match is_packed {
            true => Cut::at_most(channels, CHANNELS, MAX_LANES),
            false => Cut { len: rows.innermost().size, size: MAX_LANES },
        };
        let tables: [_; 3] = from_fn(|axis| Table::new(&problem.axes[axis], problem.is_backward));
        let runs = tables[2].runs(BUFFERED / lanes.size);
        let may_shuffle = !is_packed && V::LANES >= LEAST_SHUFFLED_LANES && sizes[2] <= MOST_SHUFFLED_RESULTS;
        let shuffles = Vec::from_iter(runs.iter().map(|run| {
            let most = (TERMS_PER_RESULTS * run.results.len() + TERMS_PER_PIXELS * run.pixels.len()).div_ceil(V::LANES);
            may_shuffle.then(|| Shuffles::new(&tables[2], run, V::LANES, most)).flatten()
        }));
        let longest = runs.iter().map(|run| run.pixels.len().max(run.results.len())).max().unwrap_or(0);
        let mut scratch = Scratch::default();
        let buffers = from_fn(|_| scratch.reserve(longest * lanes.size * size_of::<V::Real>()));
        let elements =
            [source_sizes, sizes].iter().map(|sizes| batch * channels * sizes.iter().product::<usize>()).sum();
        Self { problem: *problem, tables, runs, shuffles, is_packed, rows, lanes, elements, scratch, buffers }
    }

    unsafe fn run(&self, call: &Call) {
        let stretches = self.rows.len() / if self.is_packed { 1 } else { self.lanes.len };
        let counts = [stretches, self.lanes.count(), self.runs.len()];
        let (items, tasks) = (counts.iter().product(), split::task_count(self.elements));
        threads::parallel_for(tasks.min(items), |task, worker| {
            let buffers = self.buffers.each_ref().map(|part| part.reals(self.scratch.of(worker, call.workspace)));
            for item in threads::share(items, tasks.min(items), task) {
                let [stretch, piece, run] = unravel(item, counts);
                let lanes = self.lanes.get(piece);
                // SAFETY: each item has results of its own, and each worker its buffers.
                unsafe {
                    match self.is_packed {
                        true => self.packed(call, buffers, stretch, (lanes.start, lanes.len()), &self.runs[run]),
                        false => self.planar(call, buffers, (stretch * self.lanes.len + lanes.start, lanes.len()), run),
                    }
                }
            }
            order_streams();
        });
    }

    /// The source from `offset`, if it can be read where it lies with this `step` between lanes.
    fn direct(&self, call: &Call, offset: usize, step: usize) -> Option<*mut V::Real> {
        let start = call.args[slot::SOURCE].address.pointer::<V::Real>().wrapping_add(offset);
        (self.problem.dtype == V::Real::DTYPE && step == 1).then_some(start)
    }

    /// As [`direct`](Self::direct), for the source row that the result's slice `d` and row `h` copy, if they do.
    fn lone_row(&self, call: &Call, (offset, [d, h]): (usize, [usize; 2]), step: usize) -> Option<*mut V::Real> {
        let ((slice, &[a]), (row, &[b])) = (self.tables[0].taps(d), self.tables[1].taps(h)) else { return None };
        let [slice_step, row_step, _] = self.problem.source.spatial;
        self.direct(call, offset + slice * slice_step + row * row_step, step).filter(|_| a * b == V::Real::ONE)
    }

    /// Stores in `to` the mixture of source rows for the result's slice `d` and row `h`.
    ///
    /// Each row is `shape[0]` lines of `shape[1]` elements, with these `strides`. `offset` leads to those of the first.
    unsafe fn mixed_row(
        &self,
        call: &Call,
        [to, staged]: [*mut V::Real; 2],
        (offset, [d, h]): (usize, [usize; 2]),
        (shape, [pitch, step]): ([usize; 2], [usize; 2]),
    ) {
        let (ResizeProblem { dtype, source, .. }, mut store) = (&self.problem, Store::Plain);
        let ((first_slice, of_slices), (first_row, of_rows)) = (self.tables[0].taps(d), self.tables[1].taps(h));
        // SAFETY: the tables name only rows that the source has, and both buffers hold one.
        unsafe {
            if of_slices.is_empty() || of_rows.is_empty() {
                return to.write_bytes(0, shape[0] * shape[1]);
            }
            for (slice, &factor) in (first_slice..).zip(of_slices) {
                let offset = offset + slice * source.spatial[0] + first_row * source.spatial[1];
                if let Some(start) = self.direct(call, offset, step) {
                    let from = (Vectors::new::<V>(start, pitch), source.spatial[1]);
                    mix_rows::<V>(from, (of_rows, factor), to, shape, std::mem::replace(&mut store, Store::Added));
                    continue;
                }
                for (row, weight) in of_rows.chunks(1).enumerate() {
                    let start = call.args[slot::SOURCE].address.plus((offset + row * source.spatial[1]) * dtype.size());
                    widen_rows::<V>(&Strided { dtype: *dtype, start, pitch, step }, (staged, shape[1]), shape, false);
                    let (from, shape) = ((Vectors::new::<V>(staged, 0), 0), [1, shape[0] * shape[1]]);
                    mix_rows::<V>(from, (weight, factor), to, shape, std::mem::replace(&mut store, Store::Added));
                }
            }
        }
    }

    /// A run of the result's row numbered `row`, for `len` channels from `channel`.
    unsafe fn packed(
        &self,
        call: &Call,
        [mixed, staged, results]: [*mut V::Real; 3],
        row: usize,
        (channel, len): (usize, usize),
        run: &Run,
    ) {
        let (ResizeProblem { dtype, batch, channels, source, out, .. }, [_, sizes]) =
            (&self.problem, self.problem.sizes());
        let ([image, d, h], (pitch, step)) =
            (unravel(row, [*batch, sizes[0], sizes[1]]), (source.spatial[2], source.channel));
        let offset = image * source.batch + channel * step + run.pixels.start * pitch;
        let lone_row = self.lone_row(call, (offset, [d, h]), step);
        let arg = call.args[slot::OUT];
        let corner = self.rows.offsets(row)[0] + channel * out.channel + run.results.start * out.spatial[2];
        let target = Strided {
            dtype: *dtype,
            start: arg.address.plus(corner * dtype.size()),
            pitch: out.spatial[2],
            step: out.channel,
        };
        let blend = Blend::of(arg);
        // SAFETY: the run's pixels and results lie within the rows, and each buffer holds either for these channels.
        unsafe {
            let from = lone_row.map_or(Vectors::new::<V>(mixed, len), |start| Vectors::new::<V>(start, pitch));
            if lone_row.is_none() {
                let shape = if pitch == len * step { [1, run.pixels.len() * len] } else { [run.pixels.len(), len] };
                self.mixed_row(call, [mixed, staged], (offset, [d, h]), (shape, [pitch, step]));
            }
            let (from, table) = ((from, run.pixels.start), &self.tables[2]);
            let Some(to) = target.direct::<V>().filter(|_| blend == Blend::NONE) else {
                let to = Vectors::new::<V>(results, len);
                mix_columns::<V>(from, table, (to, run.results.clone()), len, Store::Plain);
                let is_flat = target.pitch == len * target.step;
                let shape = if is_flat { [1, run.results.len() * len] } else { [run.results.len(), len] };
                return narrow_rows::<V>(&to, &target, shape, blend, false);
            };
            // Streaming a part of a cache line is slow.
            let has_whole_lines =
                [to.start.addr(), to.pitch * dtype.size(), len * dtype.size()].map(|bytes| bytes % 64) == [0; 3];
            let is_large = self.rows.len() * sizes[2] * channels * dtype.size() >= STREAMED_BYTES;
            let store = if has_whole_lines && is_large { Store::Streamed } else { Store::Plain };
            mix_columns::<V>(from, table, (to, run.results.clone()), len, store);
        }
    }

    /// A run of `count` evenly spaced rows of the result, from the one numbered `first`.
    unsafe fn planar(
        &self,
        call: &Call,
        [mixed, turned, results]: [*mut V::Real; 3],
        (first, count): (usize, usize),
        run: usize,
    ) {
        let (ResizeProblem { dtype, batch, channels, source, out, .. }, [_, sizes]) =
            (&self.problem, self.problem.sizes());
        let (shuffles, run, len) = (&self.shuffles[run], &self.runs[run], self.rows.len() * sizes[2]);
        let (sizes, pixels, step) = ([*batch, *channels, sizes[0], sizes[1]], run.pixels.len(), source.spatial[2]);
        let (mut place, mut rows) = (unravel(first, sizes), [mixed; MAX_LANES]);
        let target = Port::output(call.args[slot::OUT], *dtype, out.spatial[2]);
        let corner = self.rows.offsets(first)[0] + run.results.start * out.spatial[2];
        let pitch = self.rows.innermost().strides[0];
        // SAFETY: as in `packed`, with a lane for each row. The lanes past `count` are never stored.
        unsafe {
            for (row, own) in rows[..count].iter_mut().enumerate() {
                let [image, channel, d, h] = place;
                let offset = image * source.batch + channel * source.channel + run.pixels.start * step;
                let lone_row = self.lone_row(call, (offset, [d, h]), step).filter(|_| shuffles.is_some());
                *own = lone_row.unwrap_or(mixed.add(row * pixels));
                if lone_row.is_none() {
                    self.mixed_row(call, [*own, turned], (offset, [d, h]), ([1, pixels], [0, step]));
                }
                for (index, size) in place.iter_mut().zip(sizes).rev() {
                    *index = if *index + 1 == size { 0 } else { *index + 1 };
                    if *index > 0 {
                        break;
                    }
                }
            }
            if let Some(shuffles) = shuffles {
                // Streaming a part of a cache line is slow.
                let has_whole_lines = [corner, pitch, run.results.len()].map(|it| it * dtype.size() % 64) == [0; 3];
                let target = if has_whole_lines { target.streaming(len, &[]) } else { target };
                return shuffles.mix::<V>(&rows[..count], &target, [corner, pitch, out.spatial[2]]);
            }
            transpose::<V>((&Port::plain(mixed), 0, pixels), (&Port::plain(turned), 0, MAX_LANES), [count, pixels]);
            let (from, to) = (Vectors::new::<V>(turned, MAX_LANES), Vectors::new::<V>(results, MAX_LANES));
            let (results, len) = ((to, run.results.clone()), count.next_multiple_of(V::LANES));
            mix_columns::<V>((from, run.pixels.start), &self.tables[2], results, len, Store::Plain);
            let target = (&target, corner, pitch);
            transpose::<V>((&Port::plain(to.start), 0, MAX_LANES), target, [run.results.len(), count]);
        }
    }
}

//! Pooling a tensor along one axis. A task copies a stretch of some lines to scratch, a lane for each, and slides
//! there.

use std::ops::Range;

use super::line::{GROUP, Group, Slide, Stretch, Windows};
use crate::backend::{Address, Arg};
use crate::cpu::port::{Port, transpose, vectors};
use crate::cpu::simd::{Vector, vectorized};
use crate::cpu::split::{self, GATHER_SECONDS, stepped};
use crate::cpu::threads;
use crate::op::nest::{Axes, Axis, Nest};
use crate::{DType, TensorDesc};

// A pass's tensors. Those of values are even, and their positions follow them.
const FROM: usize = 0;
const FROM_POSITIONS: usize = 1;
const TO: usize = 2;
const TO_POSITIONS: usize = 3;

/// A stretch is at least this long, and this many windows, so that little of it is read again for the next.
const STRETCH: usize = 512;
const WINDOWS_PER_STRETCH: usize = 4;

// Terms of the cost model, in seconds on one core: time windows along rows alone, and along columns, to measure them.
/// Starting a task.
const TASK_SECONDS: f64 = 1e-7;
/// Scanning one vector.
const SCAN_SECONDS: f64 = 3e-9;
/// Copying one vector as it lies, and with a transposition.
const COPY_SECONDS: f64 = 2.5e-9;
const TRANSPOSE_SECONDS: f64 = 3e-9;

pub(super) struct Pass {
    slide: Slide,
    dtypes: [Option<DType>; 4],
    /// From one element of a line to the next.
    steps: [usize; 4],
    /// The loop that lanes go along, and the others.
    lanes: Axis<4>,
    outer: Nest<4>,
    /// The results of a whole stretch.
    stretch: usize,
}

impl Pass {
    /// The tensors have the same sizes but along `axis`. [`FROM`] is there.
    pub fn new<V: Vector>(slide: Slide, axis: usize, tensors: [Option<TensorDesc>; 4]) -> Self {
        let descs = tensors.each_ref().map(|tensor| tensor.as_ref().or(tensors[FROM].as_ref()).expect("it is there"));
        let (loops, steps) = (Nest::new(descs, Axes::of([axis]).others()), descs.map(|desc| desc.strides()[axis]));
        let (Windows { input, window, .. }, [_, results]) = (slide.windows, slide.lens());
        let stretch = results.div_ceil(input.div_ceil(STRETCH.max(WINDOWS_PER_STRETCH * window)));
        let dtypes = tensors.map(|tensor| tensor.map(|desc| desc.dtype()));
        let choices = (0..loops.axes.len()).map(|choice| {
            let mut outer = loops.clone();
            Self { slide, dtypes, steps, lanes: outer.axes.remove(choice), outer, stretch }
        });
        choices.min_by(|a, b| a.seconds::<V>().total_cmp(&b.seconds::<V>())).expect("a nest has a loop")
    }

    pub fn seconds<V: Vector>(&self) -> f64 {
        let (lens, filled) = (self.lens(), self.lanes.size.min(GROUP * V::LANES));
        let access = |tensor: usize| {
            let scan = if tensor < TO { GROUP as f64 * SCAN_SECONDS } else { 0.0 };
            let copy = match self.lanes.strides[tensor] {
                _ if self.transposes(tensor) => filled.div_ceil(V::LANES) as f64 * TRANSPOSE_SECONDS,
                0 | 1 => filled.div_ceil(V::LANES) as f64 * COPY_SECONDS,
                _ => filled as f64 * GATHER_SECONDS + COPY_SECONDS,
            };
            lens[tensor] as f64 * (scan + copy)
        };
        let task = TASK_SECONDS + (0..4).filter(|&tensor| self.dtypes[tensor].is_some()).map(access).sum::<f64>();
        split::seconds(0) + split::shared(self.tasks::<V>() as f64 * task)
    }

    /// The bytes that [`run`](Self::run) needs.
    pub fn workspace<V: Vector>(&self) -> usize {
        self.tasks::<V>().min(threads::count()) * self.scratch_bytes::<V>()
    }

    fn scratch_bytes<V: Vector>(&self) -> usize {
        (self.lens().iter().sum::<usize>() * size_of::<Group<V>>()).next_multiple_of(128)
    }

    /// The most elements of each tensor in a stretch.
    fn lens(&self) -> [usize; 4] {
        let read = self.slide.most_reached(self.stretch);
        let has_positions = usize::from(self.dtypes[TO_POSITIONS].is_some());
        [read, read * has_positions, self.stretch, self.stretch * has_positions]
    }

    /// The tasks along the outer loops, along a line, and across the lanes.
    fn counts<V: Vector>(&self) -> [usize; 3] {
        [self.outer.len(), self.slide.lens()[1].div_ceil(self.stretch), self.lanes.size.div_ceil(GROUP * V::LANES)]
    }

    fn tasks<V: Vector>(&self) -> usize {
        self.counts::<V>().iter().product()
    }

    fn transposes(&self, tensor: usize) -> bool {
        self.steps[tensor] == 1 && self.lanes.strides[tensor] != 1
    }

    /// # Safety
    /// Each of the pass's tensors is valid at its place in `args`, and those that it writes overlap no other.
    /// `workspace` is aligned and has the bytes that [`workspace`](Self::workspace) gives.
    pub unsafe fn run<V: Vector>(&self, args: [Arg; 4], workspace: Address) {
        let ([_, stretches, groups], lens, width) = (self.counts::<V>(), self.lens(), GROUP * V::LANES);
        let ports: [_; 4] = std::array::from_fn(|tensor| {
            let step = if self.transposes(tensor) { 1 } else { self.lanes.strides[tensor] };
            let port = if tensor < TO { Port::<V>::input } else { Port::output };
            self.dtypes[tensor].map(|dtype| port(args[tensor], dtype, step))
        });
        split::for_items(self.tasks::<V>(), width * (lens[FROM] + lens[TO]), &|tasks, worker| {
            let scratch = workspace.plus(worker * self.scratch_bytes::<V>()).pointer::<Group<V>>();
            // SAFETY: this worker's part of the workspace has that many aligned groups, and any bits are a vector.
            let mut rest = unsafe { std::slice::from_raw_parts_mut(scratch, lens.iter().sum()) };
            let mut buffers = lens.map(|len| rest.split_off_mut(..len).expect("the lengths are its sum"));
            for task in tasks {
                let (lane, first) = (task % groups * width, task / groups % stretches * self.stretch);
                let start = stepped(self.outer.offsets(task / groups / stretches), self.lanes.strides, lane);
                let written = first..self.slide.lens()[1].min(first + self.stretch);
                let read = self.slide.reach(first).start..self.slide.reach(written.end - 1).end;
                let copy = |tensor: usize, elements: &Range<usize>, buffer: &mut [Group<V>]| {
                    let (start, lines) =
                        (start[tensor] + elements.start * self.steps[tensor], width.min(self.lanes.size - lane));
                    match &ports[tensor] {
                        // SAFETY: the offsets come from the tensor's strides, and no other task has these results.
                        Some(port) => unsafe { self.copy(tensor, port, start, lines, buffer) },
                        None if tensor == FROM_POSITIONS => vectorized!(V, buffer.fill([V::zero(); GROUP])),
                        None => {}
                    }
                };
                let [from, from_positions, to, to_positions] = &mut buffers;
                let (from, to) = (&mut from[..read.len()], &mut to[..written.len()]);
                let from_positions = from_positions.get_mut(..read.len()).unwrap_or_default();
                let to_positions = to_positions.get_mut(..written.len()).unwrap_or_default();
                copy(FROM, &read, from);
                copy(FROM_POSITIONS, &read, from_positions);
                self.slide.run(
                    Stretch { first: read.start, values: from, positions: from_positions },
                    Stretch { first, values: to, positions: to_positions },
                );
                copy(TO, &written, to);
                copy(TO_POSITIONS, &written, to_positions);
            }
        });
    }

    /// Fills `buffer` from a tensor that is read, or stores it to one that is written.
    ///
    /// # Safety
    /// From the offset `start`, `port` has so many `lines`, each of as many elements as `buffer`.
    unsafe fn copy<V: Vector>(
        &self,
        tensor: usize,
        port: &Port<V>,
        start: usize,
        lines: usize,
        buffer: &mut [Group<V>],
    ) {
        let (step, pitch, len) = (self.steps[tensor], self.lanes.strides[tensor], buffer.len());
        let (port, scratch) = (*port, Port::plain(buffer.as_mut_ptr().cast::<V::Real>()));
        let (there, here) = ((&port, start, pitch), (&scratch, 0, GROUP * V::LANES));
        // SAFETY: only those lines are touched, and each group of the buffer has a lane for every one.
        unsafe {
            match (self.transposes(tensor), tensor < TO) {
                (true, true) => transpose(there, here, [lines, len]),
                (true, false) => transpose(here, there, [len, lines]),
                (false, is_read) => vectorized!(
                    V,
                    for (element, group) in buffer.iter_mut().enumerate() {
                        for (vector, (lane, count)) in group.iter_mut().zip(vectors::<V>(lines)) {
                            let at = start + element * step + lane * pitch;
                            // The next task takes the next lines, and the processor cannot foresee so long a step.
                            port.prefetch(at + GROUP * V::LANES * pitch);
                            if is_read { *vector = port.load(at, count) } else { port.store(at, count, *vector) }
                        }
                    }
                ),
            }
        }
    }
}

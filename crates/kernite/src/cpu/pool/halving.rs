//! Max pooling over 2x2 or 3x3 windows at stride 2, with lanes along whichever of channels and columns are neighbours.
//!
//! The gradient finds the winners of one row of windows, and then gathers two rows of results from that row and the one
//! before. So each result is stored once, and nothing is cleared or transposed.

use std::array::from_fn;
use std::ops::Range;

use super::beats;
use crate::Element;
use crate::backend::{Call, Proposal};
use crate::cpu::port::{Port, vectors};
use crate::cpu::simd::{Isa, Mask, Stored, Vector, dispatch, prefetch, vectorized};
use crate::cpu::{proposal, split, threads};
use crate::op::pool::{Direction, PoolKind, PoolProblem, slot};
use crate::op::window::{Geometry, ImageStrides};

/// The most scratch memory of one thread, past which it would not stay in the core's cache.
const SCRATCH_BYTES: usize = 512 << 10;

/// The number of a tap that no window has.
const NO_TAP: f64 = -1.0;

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

/// A row of windows in scratch memory, with a margin on both sides whose windows have [`NO_TAP`].
#[derive(Clone, Copy)]
struct Line<T> {
    /// The number of each window's winning tap, which is `4 * row + column`.
    winners: *mut T,
    gradients: *mut T,
}

/// The greatest of some taps, and its number.
type Best<V> = (V, V);

#[inline(always)]
fn chosen<V: Vector>(takes_new: V::Mask, new: Best<V>, old: Best<V>) -> Best<V> {
    (V::select(takes_new, new.0, old.0), V::select(takes_new, new.1, old.1))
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
    /// The call is valid, and `scratch` is this thread's.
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
        // SAFETY: the caller's promise.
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

    /// The position and the number of each tap of window `index`. One in the padding repeats its neighbour.
    #[inline(always)]
    fn taps<const SIDE: usize>(&self, axis: usize, index: usize) -> [(usize, f64); SIDE] {
        let Geometry { input, pad, .. } = &self.problem.geometry;
        let mut taps = [(0, 0.0); SIDE];
        for (tap, place) in taps.iter_mut().enumerate() {
            let position = (2 * index + tap).saturating_sub(pad[axis]).min(input[axis] - 1);
            *place = (position, (position + pad[axis] - 2 * index) as i32 as f64);
        }
        taps
    }

    /// The first greatest tap of a vector of windows, given how to load each of their rows.
    #[inline(always)]
    fn search<V: Vector, const SIDE: usize>(
        &self,
        rows: &[(usize, f64); SIDE],
        columns: [V; SIDE],
        load: impl Fn(usize) -> [V; SIDE],
    ) -> Best<V> {
        macro_rules! search {
            (|$new:ident, $best:ident| $wins:expr) => {{
                let (mut window, mut sum) = ((V::zero(), V::zero()), V::zero());
                for (index, &(row, number)) in rows.iter().enumerate() {
                    let values = load(row * self.source.spatial[1]);
                    let (mut line, mut line_sum) = ((values[0], columns[0]), values[0]);
                    for tap in 1..SIDE {
                        let ($new, $best) = (values[tap], line.0);
                        (line, line_sum) = (chosen($wins, ($new, columns[tap]), line), line_sum + $new);
                    }
                    let (line, $new, $best) = ((line.0, line.1 + V::of(4.0 * number)), line.0, window.0);
                    (window, sum) =
                        if index == 0 { (line, line_sum) } else { (chosen($wins, line, window), sum + line_sum) };
                }
                (window, sum)
            }};
        }
        let (window, sum) = search!(|new, best| best.lt(new));
        if sum.is_nan().bits() == 0 {
            return window;
        }
        search!(|new, best| beats(new, best, self.propagate_nan)).0
    }

    /// The windows from column `first`, with a lane for each.
    #[inline(always)]
    unsafe fn search_along_row<V: Vector, const SIDE: usize>(
        &self,
        source: *const V::Real,
        rows: &[(usize, f64); SIDE],
        first: usize,
    ) -> Best<V> {
        let Geometry { input, pad, .. } = &self.problem.geometry;
        let (before, end) = (pad[2].saturating_sub(2 * first), input[2] + pad[2] - 2 * first);
        let source = source.wrapping_add(2 * first).wrapping_sub(pad[2]);
        let mut columns = [V::zero(); SIDE];
        for (tap, number) in columns.iter_mut().enumerate() {
            *number = V::of(tap as f64);
        }
        macro_rules! search {
            (|$from:ident, $at:ident| $load:expr, |$values:ident| $mend:expr) => {
                self.search(
                    rows,
                    columns,
                    #[inline(always)]
                    |row| {
                        let mut $values = [V::zero(); SIDE];
                        let mut loaded = [V::zero(); 4];
                        for (part, loaded) in loaded[..2 * SIDE - 2].iter_mut().enumerate() {
                            let $at = part % 2 * V::LANES + part / 2 * 2;
                            let $from = source.wrapping_add(row + $at);
                            // SAFETY: the lanes that are loaded lie within the row.
                            *loaded = unsafe { $load };
                        }
                        $values[SIDE - 1] = loaded[2].deinterleave(loaded[3]).0;
                        ($values[0], $values[1]) = loaded[0].deinterleave(loaded[1]);
                        $mend;
                        $values
                    },
                )
            };
        }
        if before == 0 && end >= 2 * V::LANES + 2 * (SIDE - 2) {
            return search!(|from, at| V::load(from), |values| {});
        }
        let (inside, has_first) = (((1u64 << end.min(63)) - 1) & !(before as u64), V::mask(!(before as u32)));
        columns[0] = V::select(has_first, columns[0], columns[1]);
        search!(|from, at| V::load_masked(from, V::mask((inside >> at) as u32)), |values| {
            values[0] = V::select(has_first, values[0], values[1]);
            for tap in 1..SIDE {
                let lanes = V::first(((end + 1 - tap) / 2).min(V::LANES));
                values[tap] = V::select(lanes, values[tap], values[tap - 1]);
            }
        })
    }

    /// The forward pass over some rows of a plane.
    unsafe fn maxima<V: Vector, const SIDE: usize>(
        self,
        source: *const V::Real,
        rows: Range<usize>,
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { geometry, y, .. }, port) = (self.problem, *port);
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            for row in rows {
                let taps = self.taps::<SIDE>(1, row);
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (best, _) = self.search_along_row::<V, SIDE>(source, &taps, first);
                    port.store(base + row * y.spatial[1] + first, count, best);
                }
            }
        })
    }

    /// The gradient over some rows of 2x2 windows that cover a plane exactly, and so need no scratch memory.
    unsafe fn spread<V: Vector>(
        self,
        source: *const V::Real,
        gradients: *const V::Real,
        rows: Range<usize>,
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { geometry, x, y, .. }, port) = (self.problem, *port);
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            for row in rows {
                let taps = self.taps::<2>(1, row);
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (_, winners) = self.search_along_row::<V, 2>(source, &taps, first);
                    let gradient: V = Stored::load_first(gradients.add(row * y.spatial[1] + first), count);
                    for (phase, number) in [(0, 0.0), (1, 4.0)] {
                        let even = V::select(winners.eq(V::of(number)), gradient, V::zero());
                        let odd = V::select(winners.eq(V::of(number + 1.0)), gradient, V::zero());
                        let ((low, high), at) =
                            (even.interleave(odd), base + (2 * row + phase) * x.spatial[1] + 2 * first);
                        port.store(at, V::LANES.min(2 * count), low);
                        if 2 * count > V::LANES {
                            port.store(at + V::LANES, 2 * count - V::LANES, high);
                        }
                    }
                }
            }
        })
    }

    /// Fills `line` with the windows of `row`.
    unsafe fn find<V: Vector, const SIDE: usize, const ALONG_ROW: bool>(
        &self,
        source: *const V::Real,
        gradients: *const V::Real,
        row: usize,
        line: Line<V::Real>,
    ) {
        let (layer, rows) = (*self, self.taps::<SIDE>(1, row));
        let PoolProblem { channels, geometry, y, .. } = layer.problem;
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            if ALONG_ROW {
                for (first, count) in vectors::<V>(geometry.output[2]) {
                    let (_, winners) = layer.search_along_row::<V, SIDE>(source, &rows, first);
                    V::select(V::first(count), winners, V::of(NO_TAP)).store(line.winners.add(first));
                    <V::Real as Stored>::load_first::<V>(gradients.add(first), count).store(line.gradients.add(first));
                }
                return;
            }
            for column in 0..geometry.output[2] {
                let (taps, mut numbers) = (layer.taps::<SIDE>(2, column), [V::zero(); SIDE]);
                for (number, tap) in numbers.iter_mut().zip(taps) {
                    *number = V::of(tap.1);
                }
                for (first, count) in vectors::<V>(channels) {
                    let (_, winners) = layer.search(
                        &rows,
                        numbers,
                        #[inline(always)]
                        |row| {
                            let mut values = [V::zero(); SIDE];
                            for (value, tap) in values.iter_mut().zip(taps) {
                                *value = Stored::load_first(
                                    source.add(row + tap.0 * layer.source.spatial[2] + first),
                                    count,
                                );
                            }
                            values
                        },
                    );
                    let (at, gradient) = (column * layer.pitch + first, gradients.add(column * y.spatial[2] + first));
                    winners.store(line.winners.add(at));
                    <V::Real as Stored>::load_first::<V>(gradient, count).store(line.gradients.add(at));
                }
            }
        })
    }

    /// Writes the two rows of results where the windows of `row` start. `lines` has the row before, and this one.
    unsafe fn gather<V: Vector, const SIDE: usize, const ALONG_ROW: bool>(
        &self,
        source: *const V::Real,
        row: usize,
        lines: [Line<V::Real>; 2],
        port: &Port<V>,
        base: usize,
    ) {
        let (PoolProblem { channels, geometry: Geometry { input, output, pad, .. }, x, .. }, port) =
            (self.problem, *port);
        let (pitch, steps) = (self.pitch, self.source.spatial);
        // SAFETY: the caller's promise.
        vectorized!(V, unsafe {
            // Local copies stay in registers, where captured ones are read again after each store.
            let (port, pitch) = (port, if ALONG_ROW { 1 } else { pitch });
            // The numbers of a row of windows that is missing match no winner.
            let number = |exists: bool, number: f64| if exists { number } else { f64::NAN };
            let above = V::of(number((1..=output[1]).contains(&row), 8.0));
            // The results at a padded column, or at every other one from there.
            macro_rules! sum {
                ($phase:literal, $own:ident, $column:expr, $lane:expr) => {{
                    let (at, tap) = ($column / 2 * pitch + $lane, $column % 2);
                    let own = lines[1].share::<V, SIDE>(at, pitch, $own, tap);
                    if SIDE == 3 && $phase == 0 { own + lines[0].share::<V, SIDE>(at, pitch, above, tap) } else { own }
                }};
            }
            macro_rules! phase {
                ($phase:literal) => {
                    if let Some(place) = (2 * row + $phase).checked_sub(pad[1]).filter(|&place| place < input[1]) {
                        let own = V::of(number(row < output[1], f64::from(4 * $phase)));
                        let (start, ahead) =
                            (base + place * x.spatial[1], source.wrapping_add((place + SIDE) * steps[1]));
                        if ALONG_ROW {
                            write_pairs(
                                &port,
                                start,
                                input[2],
                                ahead,
                                #[inline(always)]
                                |first| {
                                    let (even, odd) =
                                        (sum!($phase, own, 0, first + pad[2]), sum!($phase, own, 1, first));
                                    if pad[2] == 0 { (even, odd) } else { (odd, even) }
                                },
                            );
                        } else {
                            for column in 0..input[2] {
                                for (first, count) in vectors::<V>(channels) {
                                    prefetch(ahead.wrapping_add(column * steps[2] + first));
                                    let sum = sum!($phase, own, column + pad[2], first);
                                    port.store(start + column * x.spatial[2] + first, count, sum);
                                }
                            }
                        }
                    }
                };
            }
            phase!(0);
            phase!(1);
        })
    }
}

/// Writes a row of `len` results, which `pairs` gives as those at even and at odd columns, and fetches as many `ahead`.
#[inline(always)]
unsafe fn write_pairs<V: Vector>(
    port: &Port<V>,
    start: usize,
    len: usize,
    ahead: *const V::Real,
    pairs: impl Fn(usize) -> (V, V),
) {
    macro_rules! write {
        ($port:ident, $at:expr, $count:expr) => {{
            let (even, odd) = pairs($at / 2);
            let (low, high) = even.interleave(odd);
            (0..2 * size_of::<V>())
                .step_by(64)
                .for_each(|line| prefetch(ahead.wrapping_add($at).wrapping_byte_add(line)));
            // SAFETY: the caller's promise.
            unsafe {
                $port.store(start + $at, $count.min(V::LANES), low);
                if $count > V::LANES {
                    $port.store(start + $at + V::LANES, $count - V::LANES, high);
                }
            }
        }};
    }
    let (direct, step) = (port.known_direct(), 2 * V::LANES);
    let whole = if port.direct().is_some() { len / step } else { 0 };
    for index in 0..whole {
        write!(direct, index * step, step);
    }
    for index in whole..len.div_ceil(step) {
        write!(port, index * step, step.min(len - index * step));
    }
}

impl<T> Line<T> {
    /// What the windows at `at`, and those before them, give to their tap in column `tap` of the row numbered `row`.
    #[inline(always)]
    unsafe fn share<V: Vector<Real = T>, const SIDE: usize>(self, at: usize, pitch: usize, row: V, tap: usize) -> V {
        macro_rules! won {
            ($back:expr, $number:expr) => {{
                let places = [self.winners, self.gradients].map(|part| part.wrapping_add(at).wrapping_sub($back));
                // SAFETY: the line has a margin on both sides.
                let (winners, gradients) = unsafe { (V::load(places[0]), V::load(places[1])) };
                V::select(winners.eq(row + V::of($number)), gradients, V::zero())
            }};
        }
        match tap {
            0 if SIDE == 3 => won!(0, 0.0) + won!(pitch, 2.0),
            0 => won!(0, 0.0),
            _ => won!(0, 1.0),
        }
    }
}

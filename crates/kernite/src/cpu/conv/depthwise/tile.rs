//! The innermost loop: a few results of one phase stay in registers while the source slides past them.
//!
//! A group of several channels takes one round for each. In round `r`, lane `l` of the source meets lane `l ^ r` of the
//! results, so it is the results that change lanes, once for all taps, and the source is read as it lies.

use super::stencil::MAX_TAPS;
use crate::cpu::ahead::Fetcher;
use crate::cpu::simd::Vector;

pub(super) const RESULTS: usize = 8;

/// A row of the window that lies inside the source: its offsets there, and in the vectors of a round's weights.
#[derive(Clone, Copy, Default)]
pub(super) struct Line {
    pub source: usize,
    pub weights: usize,
}

/// A subfilter, as one tile meets it.
#[derive(Clone, Copy, Default)]
pub(super) struct Placed {
    /// Of the run's first element from the start of a line. It wraps, and may lie in the padding.
    pub source: usize,
    pub slot: usize,
    pub taps: usize,
    /// A bit for each element of the run that may be read.
    pub inside: u32,
}

/// Some results of one phase. Offsets and pitches count elements.
///
/// # Safety
/// To run one, on every line each element that a subfilter marks as inside has `channels` initialised values. So does
/// each of the `count` results, or it has room for them if it is written. The weights are initialised whole vectors.
/// What is written, the results or else the weights, is this thread's alone. Results that stream are aligned to a
/// vector, and [`order_streams`](crate::cpu::simd::order_streams) follows.
pub(super) struct Tile<'a, T> {
    pub source: *const T,
    pub source_pitch: usize,
    pub lines: &'a [Line],
    pub subfilters: &'a [Placed],
    /// For the filter's gradient, these are read and the weights are added to.
    pub results: *mut T,
    pub results_pitch: usize,
    pub count: usize,
    pub streams: bool,
    pub channels: usize,
    /// A vector for each tap, of each round, of each vector of channels.
    pub weights: *mut T,
    pub rounds: usize,
    pub taps: usize,
}

impl<T: Copy> Tile<'_, T> {
    /// # Safety
    /// See [`Tile`].
    #[inline(always)]
    pub unsafe fn run<V: Vector<Real = T>, const GRADIENT: bool>(&self, fetcher: &mut Fetcher<'_>) {
        let (whole, rest) = (self.channels / V::LANES, self.channels % V::LANES);
        for vector in 0..whole {
            fetcher.step();
            // SAFETY: all its lanes are below `channels`.
            unsafe { self.vector::<V, GRADIENT>(vector, None) };
        }
        if rest > 0 {
            fetcher.step();
            // SAFETY: the mask stops at `channels`.
            unsafe { self.vector::<V, GRADIENT>(whole, Some(V::first(rest))) };
        }
    }

    /// # Safety
    /// See [`Tile`]. The `lanes` of `vector`, or all if there is no mask, are below `channels`.
    #[inline(always)]
    unsafe fn vector<V: Vector<Real = T>, const GRADIENT: bool>(&self, vector: usize, lanes: Option<V::Mask>) {
        let (source, results) =
            (self.source.wrapping_add(vector * V::LANES), self.results.wrapping_add(vector * V::LANES));
        let mut held = [V::zero(); RESULTS];
        // SAFETY: only the first `count` results are touched, and only in `lanes`. Each subfilter gets its own run, its
        // own weights of this round and its own number of taps.
        unsafe {
            for (index, held) in held.iter_mut().enumerate() {
                if GRADIENT && index < self.count {
                    *held = load(results.add(index * self.results_pitch), lanes);
                }
            }
            let mut exchanged = 0;
            for round in (0..self.rounds).rev() {
                if round != exchanged {
                    for held in &mut held {
                        *held = held.exchange(round ^ exchanged);
                    }
                }
                exchanged = round;
                let weights = self.weights.add((vector * self.rounds + round) * self.taps * V::LANES);
                for subfilter in self.subfilters {
                    let at = (source.wrapping_add(subfilter.source), weights.add(subfilter.slot * V::LANES));
                    match subfilter.taps {
                        1 => self.subfilter::<V, 1, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        2 => self.subfilter::<V, 2, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        3 => self.subfilter::<V, 3, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        4 => self.subfilter::<V, 4, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        5 => self.subfilter::<V, 5, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        6 => self.subfilter::<V, 6, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                        _ => self.subfilter::<V, MAX_TAPS, GRADIENT>(&mut held, at, subfilter.inside, lanes),
                    }
                }
            }
            for (index, held) in held.into_iter().enumerate() {
                let to = results.wrapping_add(index * self.results_pitch);
                match lanes {
                    _ if GRADIENT || index >= self.count => {}
                    Some(_) => held.store_first(to, self.channels % V::LANES),
                    None if self.streams => held.stream(to),
                    None => held.store(to),
                }
            }
        }
    }

    /// # Safety
    /// As for [`slide`](Self::slide).
    #[inline(always)]
    unsafe fn subfilter<V: Vector<Real = T>, const TAPS: usize, const GRADIENT: bool>(
        &self,
        held: &mut [V; RESULTS],
        at: (*const T, *mut T),
        inside: u32,
        lanes: Option<V::Mask>,
    ) {
        let all = (1 << (RESULTS + TAPS - 1)) - 1;
        // SAFETY: both arms pass the same elements and lanes.
        unsafe {
            // With few taps, testing each element would cost more than its products.
            if TAPS <= 3 && lanes.is_none() && inside == all {
                self.slide::<V, TAPS, GRADIENT>(held, at, all, None)
            } else {
                self.slide::<V, TAPS, GRADIENT>(held, at, inside, lanes)
            }
        }
    }

    /// # Safety
    /// From each line's offsets, `source` has the `lanes` of each element that is `inside`, and `weights` has `TAPS`
    /// vectors, which for the gradient are this thread's alone.
    #[inline(always)]
    unsafe fn slide<V: Vector<Real = T>, const TAPS: usize, const GRADIENT: bool>(
        &self,
        held: &mut [V; RESULTS],
        (source, weights): (*const T, *mut T),
        inside: u32,
        lanes: Option<V::Mask>,
    ) {
        for line in self.lines {
            let (mut next, weights) = (source.wrapping_add(line.source), weights.wrapping_add(line.weights * V::LANES));
            let mut taps = [V::zero(); TAPS];
            if !GRADIENT {
                for (tap, weight) in taps.iter_mut().enumerate() {
                    // SAFETY: the line has `TAPS` weights.
                    *weight = unsafe { V::load(weights.add(tap * V::LANES)) };
                }
            }
            macro_rules! slide {
                ($($place:literal)*) => {$(
                    if const { $place + 1 < RESULTS + TAPS } && inside & (1 << $place) != 0 {
                        // SAFETY: `next` is element `$place` of the run, which is inside.
                        let value: V = unsafe { load(next, lanes) };
                        for (tap, weight) in taps.iter_mut().enumerate() {
                            match held.get_mut(usize::wrapping_sub($place, tap)) {
                                Some(held) if GRADIENT => *weight = value.mul_add(*held, *weight),
                                Some(held) => *held = value.mul_add(*weight, *held),
                                None => {}
                            }
                        }
                    }
                    next = next.wrapping_add(self.source_pitch);
                )*};
            }
            slide!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
            _ = next;
            if GRADIENT {
                for (tap, sum) in taps.into_iter().enumerate() {
                    // SAFETY: the line has `TAPS` weights, which are this thread's.
                    unsafe { (V::load(weights.add(tap * V::LANES)) + sum).store(weights.add(tap * V::LANES)) };
                }
            }
        }
    }
}

/// # Safety
/// The `lanes` at `from`, or all if there is no mask, are valid for reading.
#[inline(always)]
unsafe fn load<V: Vector>(from: *const V::Real, lanes: Option<V::Mask>) -> V {
    // SAFETY: each arm reads just those lanes.
    unsafe {
        match lanes {
            Some(lanes) => V::load_masked(from, lanes),
            None => V::load(from),
        }
    }
}

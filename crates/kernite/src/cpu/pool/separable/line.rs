//! Sliding a window along lines, at a cost for each element that does not depend on the window.
//!
//! This is van Herk's method, for any windows whose ends never move back. A window is a suffix of some earlier window,
//! and a prefix of what follows that. The suffixes are found in one backward scan, and the prefix grows as the window
//! moves. Nothing is subtracted, so a sum is as accurate as the plain one, and an infinity reaches only its own
//! windows.

use std::ops::Range;

use crate::cpu::pool::beats;
use crate::cpu::simd::{Vector, vectorized};

/// The vectors of lines that slide together, to hide latency and to use whole cache lines.
pub(super) const GROUP: usize = 2;

/// One element of each line.
pub(super) type Group<V> = [V; GROUP];

/// The windows along one axis.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub input: usize,
    pub output: usize,
    pub window: usize,
    pub stride: usize,
    pub pad: usize,
}

impl Windows {
    /// The inputs in the window of an output.
    #[inline(always)]
    fn taps(&self, output: usize) -> Range<usize> {
        let start = output * self.stride;
        start.saturating_sub(self.pad)..(start + self.window - self.pad).min(self.input)
    }

    /// The outputs whose windows have an input, which may be none.
    #[inline(always)]
    fn takers(&self, input: usize) -> Range<usize> {
        let (past, end) = ((input + self.pad + 1).saturating_sub(self.window), input + self.pad + 1);
        let [first, end] = if self.stride == 1 { [past, end] } else { [past, end].map(|at| at.div_ceil(self.stride)) };
        first.min(self.output)..end.min(self.output)
    }
}

/// What a window becomes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    Mean {
        count_padding: bool,
    },
    /// The gradient of a mean, which reads outputs and writes inputs.
    Spread {
        count_padding: bool,
    },
    Max {
        propagate_nan: bool,
    },
    /// The maximum and its position in the image, where neighbours along the line are `step` apart.
    Winner {
        propagate_nan: bool,
        step: usize,
    },
}

/// A stretch of each line, from element `first` on. Only [`Rule::Winner`] has positions.
pub(super) struct Stretch<'a, V> {
    pub first: usize,
    pub values: &'a mut [Group<V>],
    pub positions: &'a mut [Group<V>],
}

#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub windows: Windows,
    pub rule: Rule,
}

impl Slide {
    /// The elements of a line that is read, and of one that is written.
    pub fn lens(&self) -> [usize; 2] {
        let Windows { input, output, .. } = self.windows;
        if matches!(self.rule, Rule::Spread { .. }) { [output, input] } else { [input, output] }
    }

    /// The elements that one result takes in. Neither end falls as `result` rises.
    #[inline(always)]
    pub fn reach(&self, result: usize) -> Range<usize> {
        if matches!(self.rule, Rule::Spread { .. }) { self.windows.takers(result) } else { self.windows.taps(result) }
    }

    /// The most elements that so many neighbouring results take in.
    pub fn most_reached(&self, results: usize) -> usize {
        let Windows { input, output, window, stride, .. } = self.windows;
        match self.rule {
            Rule::Spread { .. } => (results + window - 1).div_ceil(stride).min(output),
            _ => ((results - 1) * stride + window).min(input),
        }
    }

    /// Fills `to` from `from`, which has the reach of each of its results and is overwritten.
    ///
    /// The positions in `from` count only the axes within this one, and this one's are added.
    pub fn run<V: Vector>(self, mut from: Stretch<'_, V>, mut to: Stretch<'_, V>) {
        vectorized!(V, {
            match self.rule {
                Rule::Mean { count_padding } => {
                    self.scan::<V, SUM>(&mut from, &mut to, false);
                    self.divide(&mut to, count_padding);
                }
                Rule::Spread { count_padding } => {
                    self.divide(&mut from, count_padding);
                    self.scan::<V, SUM>(&mut from, &mut to, false);
                }
                Rule::Max { propagate_nan } => self.scan::<V, MAX>(&mut from, &mut to, propagate_nan),
                Rule::Winner { propagate_nan, step } => {
                    let mut own = V::of((from.first * step) as f64);
                    for group in &mut *from.positions {
                        for position in group {
                            *position = *position + own;
                        }
                        own = own + V::of(step as f64);
                    }
                    self.scan::<V, WINNER>(&mut from, &mut to, propagate_nan);
                }
            }
        });
    }

    /// Divides each output by the number of taps that count.
    #[inline(always)]
    fn divide<V: Vector>(&self, outputs: &mut Stretch<'_, V>, count_padding: bool) {
        let Windows { input, window, stride, pad, .. } = self.windows;
        for (group, output) in outputs.values.iter_mut().zip(outputs.first..) {
            let padded = window.min(input + 2 * pad - output * stride);
            let share = V::of(1.0 / if count_padding { padded } else { self.windows.taps(output).len() } as i64 as f64);
            for value in group {
                *value = *value * share;
            }
        }
    }

    #[inline(always)]
    fn scan<V: Vector, const KIND: u8>(&self, from: &mut Stretch<'_, V>, to: &mut Stretch<'_, V>, propagate_nan: bool) {
        let zeros = [V::zero(); GROUP];
        // Elements before `middle` have become suffixes, and `prefix` covers those from there to `done`.
        let (mut middle, mut done, mut prefix) = (0, 0, Part::<V, KIND> { values: zeros, positions: zeros });
        for result in 0..to.values.len() {
            let reach = self.reach(to.first + result);
            let (start, end) = (reach.start - from.first, reach.end - from.first);
            let window = if start >= end {
                Part { values: zeros, positions: zeros }
            } else if start >= middle {
                let mut suffix = Part::read(from, end - 1);
                for at in (start..end - 1).rev() {
                    suffix = Part::read(from, at).then(suffix, propagate_nan);
                    suffix.write(from, at);
                }
                (middle, done) = (end, end);
                suffix
            } else {
                for at in done..end {
                    let next = Part::read(from, at);
                    prefix = if at == middle { next } else { prefix.then(next, propagate_nan) };
                }
                done = end;
                let suffix = Part::read(from, start);
                if end == middle { suffix } else { suffix.then(prefix, propagate_nan) }
            };
            window.write(to, result);
        }
    }
}

// The kinds of part.
const SUM: u8 = 0;
const MAX: u8 = 1;
const WINNER: u8 = 2;

/// What some neighbouring elements of each line come to.
#[derive(Clone, Copy)]
struct Part<V, const KIND: u8> {
    values: Group<V>,
    positions: Group<V>,
}

impl<V: Vector, const KIND: u8> Part<V, KIND> {
    #[inline(always)]
    fn read(stretch: &Stretch<'_, V>, at: usize) -> Self {
        let values = stretch.values[at];
        Self { values, positions: if KIND == WINNER { stretch.positions[at] } else { values } }
    }

    #[inline(always)]
    fn write(self, stretch: &mut Stretch<'_, V>, at: usize) {
        stretch.values[at] = self.values;
        if KIND == WINNER {
            stretch.positions[at] = self.positions;
        }
    }

    /// These elements and the `later` ones. The first of equal maxima stays, however they are grouped.
    #[inline(always)]
    fn then(mut self, later: Self, propagate_nan: bool) -> Self {
        for vector in 0..GROUP {
            let (old, new) = (self.values[vector], later.values[vector]);
            let wins = beats(new, old, propagate_nan);
            self.values[vector] = if KIND == SUM { old + new } else { V::select(wins, new, old) };
            self.positions[vector] = V::select(wins, later.positions[vector], self.positions[vector]);
        }
        self
    }
}

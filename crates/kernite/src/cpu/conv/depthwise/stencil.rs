//! Which taps and source positions each result meets along one axis, in the forward pass or the data gradient.
//!
//! This is the polyphase decomposition. Whatever the stride and the dilation, results fall into evenly spaced *phases*
//! and taps into *subfilters*, such that result `i` of a phase and tap `j` of a subfilter meet source `i + j` of an
//! evenly spaced run. One loop then serves all.

use std::ops::Range;

use crate::cpu::blocks::Cut;
use crate::cpu::conv::correlation::{Slide, common_factor};

/// The most taps in a subfilter.
pub(super) const MAX_TAPS: usize = 7;

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu::conv) struct Stencil {
    /// Of the forward pass.
    pub slide: Slide,
    /// Whether the results are the slide's source.
    pub backward: bool,
}

/// Taps that meet neighbours in a run of the source.
#[derive(Clone, Copy, Debug)]
pub(super) struct Subfilter {
    /// The place of the first in [`Polyphase::order`].
    pub slot: usize,
    pub taps: usize,
    /// The run starts at this position, which is below the pitch, and has `len` inside the source.
    pub offset: usize,
    pub len: usize,
    /// The place in the run that the phase's first result and the first tap meet.
    pub first: isize,
}

pub(super) struct Polyphase {
    /// The subfilters of the phase that starts at each result below `spacing`.
    pub subfilters: Vec<Vec<Subfilter>>,
    pub spacing: usize,
    /// Between the neighbours of a run.
    pub pitch: usize,
    /// The taps, with those of each subfilter together.
    pub order: Vec<usize>,
}

impl Stencil {
    pub fn results(&self) -> usize {
        if self.backward { self.slide.source } else { self.slide.target }
    }

    pub fn sources(&self) -> usize {
        if self.backward { self.slide.target } else { self.slide.source }
    }

    /// The source position where `result` and `tap` meet, if they do. It may lie in the padding.
    #[inline(always)]
    pub fn meeting(&self, result: usize, tap: usize) -> Option<isize> {
        if !self.backward {
            return Some(self.slide.position(result, tap));
        }
        let distance = result as isize - self.slide.position(0, tap);
        match self.slide.step as isize {
            1 => Some(distance),
            2 => (distance & 1 == 0).then_some(distance >> 1),
            step => (distance % step == 0).then(|| distance / step),
        }
    }

    /// The source positions that `count` results from `first` meet.
    pub fn span(&self, first: usize, count: usize) -> Range<usize> {
        if self.backward { self.slide.reaching(first, count) } else { self.slide.covered(first, count) }
    }

    /// The longest span of `count` results.
    pub fn longest_span(&self, count: usize) -> usize {
        let Slide { taps, step, dilation, .. } = self.slide;
        let span = if self.backward { (count + (taps - 1) * dilation).div_ceil(step) } else { self.slide.reach(count) };
        span.min(self.sources())
    }

    /// The distance between the results of a phase, and that between the neighbours of a run.
    pub fn spacings(&self) -> [usize; 2] {
        let targets = self.slide.dilation / common_factor(self.slide.step, self.slide.dilation);
        let sources = targets.saturating_mul(self.slide.step);
        if self.backward { [sources, targets] } else { [targets, sources] }
    }

    pub(super) fn polyphase(&self) -> Polyphase {
        let ([spacing, pitch], taps) = (self.spacings(), self.slide.taps);
        let period = self.slide.step / common_factor(self.slide.step, self.slide.dilation);
        let (mut order, mut slots) = (Vec::new(), Vec::new());
        for first in 0..period.min(taps) {
            let start = order.len();
            order.extend((first..taps).step_by(period));
            if self.backward {
                order[start..].reverse();
            }
            let pieces = Cut::at_most(order.len() - start, MAX_TAPS, 1);
            slots.extend(pieces.iter().map(|piece| start + piece.start..start + piece.end));
        }
        let subfilter = |result: usize, slots: &Range<usize>| {
            let position = self.meeting(result, order[slots.start])?;
            let (first, offset) = (position.div_euclid(pitch as isize), position.rem_euclid(pitch as isize) as usize);
            let len = self.sources().saturating_sub(offset).div_ceil(pitch);
            Some(Subfilter { slot: slots.start, taps: slots.len(), offset, len, first })
        };
        let phase = |result| slots.iter().filter_map(|slots| subfilter(result, slots)).collect();
        Polyphase { subfilters: (0..spacing).map(phase).collect(), spacing, pitch, order }
    }
}

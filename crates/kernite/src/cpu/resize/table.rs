//! What each result of a resizing reads along one axis.

use std::ops::Range;

use crate::cpu::simd::Real;
use crate::op::resize::Sampling;

/// For each result, the weights of some neighbouring pixels of the source.
pub(super) struct Table<T> {
    /// The first pixel of each result, and where its weights start. One more entry marks their end.
    entries: Vec<(usize, usize)>,
    weights: Vec<T>,
}

impl<T: Real> Table<T> {
    pub fn new(sampling: &Sampling, is_backward: bool) -> Self {
        let (mut entries, mut weights, mut own) = (Vec::with_capacity(sampling.output + 1), Vec::new(), Vec::new());
        for index in 0..sampling.output {
            own.clear();
            let first = sampling.weights(index, &mut own);
            // Without the taps that weigh nothing, an axis that keeps its size is a copy.
            let start = own.iter().position(|&weight| weight != 0.0).unwrap_or(0);
            let end = own.iter().rposition(|&weight| weight != 0.0).unwrap_or(0);
            entries.push((first + start, weights.len()));
            weights.extend(own[start..=end].iter().map(|&weight| T::from_f64(weight)));
        }
        entries.push((0, weights.len()));
        let forward = Self { entries, weights };
        if is_backward { forward.transposed(sampling.input) } else { forward }
    }

    /// For each of the source's `pixels`, the results that it went into.
    fn transposed(&self, pixels: usize) -> Self {
        let mut users = vec![0..0; pixels];
        for result in 0..self.len() {
            for users in &mut users[self.reach(result)] {
                *users = if users.end == 0 { result } else { users.start }..result + 1;
            }
        }
        let (mut entries, mut weights) = (Vec::with_capacity(pixels + 1), Vec::new());
        for (pixel, users) in users.into_iter().enumerate() {
            entries.push((users.start, weights.len()));
            weights.extend(users.map(|result| {
                let (first, own) = self.taps(result);
                own.get(pixel.wrapping_sub(first)).copied().unwrap_or(T::ZERO)
            }));
        }
        entries.push((0, weights.len()));
        Self { entries, weights }
    }

    fn len(&self) -> usize {
        self.entries.len() - 1
    }

    /// A result's first pixel, and the weights from there on. Going backward there may be none.
    #[inline(always)]
    pub fn taps(&self, result: usize) -> (usize, &[T]) {
        let ((first, start), (_, end)) = (self.entries[result], self.entries[result + 1]);
        (first, &self.weights[start..end])
    }

    fn reach(&self, result: usize) -> Range<usize> {
        let (first, weights) = self.taps(result);
        first..first + weights.len()
    }

    /// Runs of at most `most` results, which read about as many pixels at most, unless the filter is wider.
    pub fn runs(&self, most: usize) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for result in 0..self.len() {
            let own = self.reach(result);
            let joined = |pixels: &Range<usize>| match (pixels.is_empty(), own.is_empty()) {
                (true, _) => own.clone(),
                (_, true) => pixels.clone(),
                _ => pixels.start.min(own.start)..pixels.end.max(own.end),
            };
            match runs.last_mut() {
                Some(run) if run.results.len() < most && joined(&run.pixels).len() <= most.max(4 * own.len()) => {
                    (run.results.end, run.pixels) = (result + 1, joined(&run.pixels));
                }
                _ => runs.push(Run { results: result..result + 1, pixels: own }),
            }
        }
        runs
    }
}

/// Neighbouring results, and all the pixels that they read.
pub(super) struct Run {
    pub results: Range<usize>,
    pub pixels: Range<usize>,
}

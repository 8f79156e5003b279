//! Mixing the columns of a row with lanes along it, where a vector of results reads few vectors of pixels.

use super::table::{Run, Table};
use crate::cpu::port::Port;
use crate::cpu::simd::{MAX_LANES, Real, Vector, vectorized};

/// One tap for each of some lanes, all among the same neighbouring pixels.
struct Term<T> {
    /// Counted from the run's first.
    first_pixel: usize,
    pixels: usize,
    /// A bit for each lane that has a tap, and for each lane its pixel among these and its weight.
    mask: u32,
    picks: [u32; MAX_LANES],
    weights: [T; MAX_LANES],
}

/// The terms of each vector of a run's results.
pub(super) struct Shuffles<T> {
    terms: Vec<Term<T>>,
    counts: Vec<usize>,
    results: usize,
}

impl<T: Real> Shuffles<T> {
    /// Gives up if the run takes more than `most_terms`.
    pub fn new(table: &Table<T>, run: &Run, lanes: usize, most_terms: usize) -> Option<Self> {
        let (mut terms, mut counts) = (Vec::new(), Vec::new());
        for first in run.results.clone().step_by(lanes) {
            let mut left = Vec::from_iter((first..run.results.end.min(first + lanes)).map(|result| table.taps(result)));
            let before = terms.len();
            while let Some(start) = left.iter().filter(|(_, weights)| !weights.is_empty()).map(|taps| taps.0).min() {
                if terms.len() == most_terms {
                    return None;
                }
                let (first_pixel, pixels) = (start - run.pixels.start, lanes.min(run.pixels.end - start));
                let mut term =
                    Term { first_pixel, pixels, mask: 0, picks: [0; MAX_LANES], weights: [T::ZERO; MAX_LANES] };
                for (lane, taps) in left.iter_mut().enumerate().filter(|(_, taps)| taps.0 < start + lanes) {
                    let (pixel, [weight, rest @ ..]) = *taps else { continue };
                    (term.picks[lane], term.weights[lane]) = ((pixel - start) as u32, *weight);
                    term.mask |= 1 << lane;
                    *taps = (pixel + 1, rest);
                }
                terms.push(term);
            }
            counts.push(terms.len() - before);
        }
        Some(Self { terms, counts, results: run.results.len() })
    }

    /// Stores the run's results for each of `rows`, which have `step` between results and `pitch` between them.
    ///
    /// # Safety
    /// Each row has the run's pixels. The target has the results from `corner` on, and `V` the terms' lanes.
    pub unsafe fn mix<V: Vector<Real = T>>(
        &self,
        rows: &[*mut T],
        target: &Port<V>,
        [corner, pitch, step]: [usize; 3],
    ) {
        // SAFETY: a term's pixels are among the run's, and it picks among those.
        vectorized!(V, unsafe {
            for (row, &pixels) in rows.iter().enumerate() {
                let mut terms = self.terms.iter();
                for (vector, &count) in self.counts.iter().enumerate() {
                    let (mut sum, first) = (V::zero(), vector * V::LANES);
                    for term in terms.by_ref().take(count) {
                        let picked = V::load_first(pixels.add(term.first_pixel), term.pixels).permute(&term.picks);
                        sum = V::select(V::mask(term.mask), picked.mul_add(V::from_lanes(&term.weights), sum), sum);
                    }
                    target.store(corner + row * pitch + first * step, V::LANES.min(self.results - first), sum);
                }
            }
        });
    }
}

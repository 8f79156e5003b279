//! Cutting the target of a widely dilated layer into regions, each without the taps that meet only padding there.

use super::correlation::{Correlation, Slide};

/// The most that may be left of the products. Each region packs a filter of its own.
const MOST_LIVE_SHARE: f64 = 0.6;

/// Along one axis.
const MAX_REGIONS: usize = 3;

impl Correlation {
    /// Correlations that cover the target between them, if they have far fewer products.
    pub fn regions(&self) -> Option<Vec<Self>> {
        let mut regions = vec![*self];
        for axis in (1..4).filter(|&axis| self.slides[axis].dilation > 1) {
            let edges = edges(&self.slides[axis])?;
            let parts = |whole: Self| edges.windows(2).map(move |ends| whole.part(axis, ends[0], ends[1] - ends[0]));
            regions = regions.into_iter().flat_map(parts).collect();
        }
        let products = |it: &Self| it.pixels() as f64 * it.trimmed().taps() as f64;
        (regions.iter().map(products).sum::<f64>() <= MOST_LIVE_SHARE * products(self)).then_some(regions)
    }

    fn part(mut self, axis: usize, start: usize, len: usize) -> Self {
        self.slides[axis] = Slide { target: len, origin: self.slides[axis].position(start, 0), ..self.slides[axis] };
        let inputs = self.epilogue.iter_mut().flat_map(|epilogue| &mut epilogue.inputs);
        inputs.chain([&mut self.target]).for_each(|image| image.offset += start * image.axes[axis]);
        self
    }
}

/// The ends of the target, and the positions at which a tap enters the source or leaves it, if they are few.
fn edges(slide: &Slide) -> Option<Vec<usize>> {
    let reached = (0..slide.taps).map(|tap| slide.inside(slide.position(0, tap), slide.step, slide.target));
    let mut edges = Vec::from_iter(reached.flat_map(|targets| [targets.start, targets.end]).chain([0, slide.target]));
    edges.sort_unstable();
    edges.dedup();
    (edges.len() <= MAX_REGIONS + 1).then_some(edges)
}

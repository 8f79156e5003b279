//! Answers that are more than one label for each example: masks, smoothed labels, and mixtures of two examples.

use kernite::op::Expression;
use kernite::{DType, Device};

use super::gather::gather;
use crate::data::IGNORED;
use crate::exec::{Answers, Math, Slot};
use crate::random::Random;
use crate::{Examples, Model, Result, Settings};

/// A class of `n` examples has a margin of this over `√n`, up to a limit. Of 12 beside 300, it is then about 5.
const MARGIN_SCALE: f64 = 22.0;
const WIDEST_MARGIN: f64 = 8.0;

/// Turns labels into shares of each class.
pub(super) struct Shares {
    /// The class that each output stands for.
    classes: Slot,
    /// By label. One that has no entry, as an ignored pixel's, counts for nothing.
    weights: Slot,
    margins: Slot,
    /// The share of the right class, and of each other.
    right: f64,
    wrong: f64,
}

impl Shares {
    pub fn new(device: &Device, model: &Model, examples: &Examples, settings: &Settings) -> Result<Self> {
        let (outputs, count) = (model.output()[0], model.class_count());
        let (mut weights, mut margins) = (vec![1.0; count], vec![0.0; outputs]);
        if settings.balance && model.segments() {
            weights = balancing_weights(&examples.class_sizes(), count);
        } else if settings.balance {
            margins = balancing_margins(&examples.class_sizes(), count, outputs);
        }
        weights.truncate(if model.segments() { IGNORED.into() } else { count });
        let classes = Vec::from_iter((count - outputs..count).map(|class| class as f32));
        let wrong = settings.label_smoothing / count as f64;
        Ok(Self {
            classes: Slot::holding(device, &[1, 1, outputs], &classes)?,
            weights: Slot::holding(device, &[weights.len()], &weights)?,
            margins: Slot::holding(device, &[1, 1, outputs], &margins)?,
            right: 1.0 - settings.label_smoothing + wrong,
            wrong,
        })
    }

    /// `labels` is i32, with one or more for each of `batch` examples.
    pub fn of(&self, labels: &Slot, batch: usize, math: &mut Math<'_>) -> Result<Answers> {
        let (len, real) = (labels.desc.len(), Expression::real);
        let weights = math.take([batch, len / batch, 1])?;
        gather(math.device, &self.weights, &labels.part(0, &[len])?, None, &weights.part(0, &[len])?, 1.0)?;
        let labels = labels.part(0, weights.desc.sizes())?;
        let shares = math.map(&[&labels, &self.classes, &weights], |[label, class, weight]| {
            label.equal(class).select(real(self.right), real(self.wrong)) * weight
        })?;
        Ok(Answers::Shares { shares, weights, margins: self.margins.clone().into() })
    }
}

/// One over the root of each class's pixels, with a mean of 1 over all pixels. The full inverse would have a model
/// paint a rare class far too wide.
fn balancing_weights(sizes: &[u64], count: usize) -> Vec<f32> {
    let least = sizes.iter().copied().filter(|&size| size > 0).min().unwrap_or(1);
    let root = |class: usize| (sizes.get(class).copied().unwrap_or(0).max(least) as f64).sqrt();
    let roots: f64 = sizes.iter().map(|&size| (size as f64).sqrt()).sum();
    (0..count).map(|class| (sizes.iter().sum::<u64>().max(1) as f64 / roots.max(1.0) / root(class)) as f32).collect()
}

/// By how much more each output must win than the largest class's. A model soon knows a few pictures by heart, however
/// often they are drawn, and would then miss most others of their class.
fn balancing_margins(sizes: &[u64], count: usize, outputs: usize) -> Vec<f32> {
    let of_size = |size: u64| MARGIN_SCALE / (size as f64).sqrt();
    let least = of_size(sizes.iter().copied().max().unwrap_or(1));
    let margin = |class: usize| match sizes.get(class) {
        None | Some(0) => 0.0,
        Some(&size) => (of_size(size) - least).min(WIDEST_MARGIN) as f32,
    };
    // A lone output is class 1's logit less class 0's.
    if outputs < count { vec![margin(1) - margin(0)] } else { (0..count).map(margin).collect() }
}

/// Mixes each example of a batch with the one as far from its other end.
pub(super) struct Mixup {
    alpha: f64,
    /// How much each example keeps of itself, in the order of this peer's epoch.
    kept: Slot,
    places: Slot,
    /// The rows of the largest batch, from its last.
    backwards: Slot,
}

impl Mixup {
    pub fn new(device: &Device, alpha: f64, examples: usize, batch: usize) -> Result<Self> {
        Ok(Self {
            alpha,
            kept: Slot::zeros(device, DType::F32, &[examples])?,
            places: Slot::counting(device, examples)?,
            backwards: Slot::holding(device, &[batch], &Vec::from_iter((0..batch as i32).rev()))?,
        })
    }

    /// Sets the shares for these draws, which come next.
    pub fn begin(&self, random: &Random, draws: &[usize]) -> Result<()> {
        self.kept.store(&Vec::from_iter(draws.iter().map(|&draw| random.fork(draw).beta(self.alpha) as f32)))
    }

    /// Queues the mixing, in place, of each slot's `batch` rows.
    pub fn mix(&self, slots: &[&Slot], batch: usize, cursor: &Slot, math: &mut Math<'_>) -> Result<()> {
        let (kept, partners) =
            (math.take([batch, 1, 1])?, self.backwards.part(self.backwards.desc.len() - batch, &[batch])?);
        gather(math.device, &self.kept, &self.places, Some(cursor), &kept.part(0, &[batch])?, 1.0)?;
        for slot in slots {
            let own = slot.part(0, &[batch, 1, slot.desc.len() / batch])?;
            let other = math.pool.take(&own.desc)?;
            gather(math.device, &own, &partners, None, &other, 1.0)?;
            let mixed = math.map(&[&own, &other, &kept], |[own, other, kept]| (own - other.clone()) * kept + other)?;
            own.blend(&mixed, 1.0, 0.0)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn balancing_weights_have_a_mean_of_1_and_an_absent_class_counts_as_the_rarest() {
        assert_eq!(balancing_weights(&[900, 0, 100], 4), [25.0 / 30.0, 2.5, 2.5, 2.5]);
    }

    #[test]
    fn margins_grow_as_classes_shrink_and_an_absent_class_has_none() {
        assert_eq!(balancing_margins(&[484, 121, 0, 16, 1], 6, 6), [0.0, 1.0, 0.0, 4.5, 8.0, 0.0]);
        assert_eq!(balancing_margins(&[7, 7], 2, 2), [0.0; 2]);
        assert_eq!(balancing_margins(&[16, 484], 2, 1), [-4.5]);
    }
}

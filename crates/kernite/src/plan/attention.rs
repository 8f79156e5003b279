//! The operands and numbers that both passes of attention read.

use super::operands::{Bind, Operands};
use crate::View;
use crate::error::{Result, ensure};
use crate::op::attention::slot;

pub(super) const INPUT_SLOTS: [usize; slot::OUT] = [
    slot::Q,
    slot::K,
    slot::V,
    slot::BIAS,
    slot::QUERY_LENGTHS,
    slot::KEY_LENGTHS,
    slot::QUERY_OFFSETS,
    slot::KEY_OFFSETS,
    slot::KEY_PAGES,
    slot::VALUE_PAGES,
    slot::SEED,
    slot::OFFSET,
];

/// What a run of [`Attention`](crate::op::Attention) reads. It must have the parts that the operation has, and no more.
///
/// An [`AnyPlan`](crate::AnyPlan) takes the tensors in the order of these methods. Its scalars are the scale, the
/// window's two bounds, and the probability of *keeping*.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionInputs<'a> {
    /// By slot.
    views: [Option<View<'a>>; slot::OUT],
    scale: f64,
    window: Option<(f64, f64)>,
    keep: Option<f64>,
}

impl<'a> AttentionInputs<'a> {
    /// `scale` multiplies the products of queries and keys, and is usually `1 / sqrt(width)`.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>, scale: f64) -> Self {
        let empty = Self { views: Default::default(), scale, window: None, keep: None };
        empty.with(slot::Q, [q, k, v].map(Some))
    }

    /// What is added to the scaled scores.
    pub fn bias(self, bias: View<'a>) -> Self {
        self.with(slot::BIAS, [Some(bias)])
    }

    /// The tables of [`Attention::lengths`](crate::op::Attention::lengths).
    pub fn lengths(self, queries: Option<View<'a>>, keys: Option<View<'a>>) -> Self {
        self.with(slot::QUERY_LENGTHS, [queries, keys])
    }

    /// The offsets of ragged queries, and of ragged keys.
    pub fn offsets(self, queries: Option<View<'a>>, keys: Option<View<'a>>) -> Self {
        self.with(slot::QUERY_OFFSETS, [queries, keys])
    }

    /// The tables of [`Attention::paged`](crate::op::Attention::paged).
    pub fn pages(self, keys: Option<View<'a>>, values: Option<View<'a>>) -> Self {
        self.with(slot::KEY_PAGES, [keys, values])
    }

    /// Drops with `probability`. The backward pass needs the same three as the forward one.
    pub fn dropout(self, probability: f64, seed: View<'a>, offset: View<'a>) -> Self {
        Self { keep: Some(1.0 - probability), ..self }.with(slot::SEED, [Some(seed), Some(offset)])
    }

    /// Keeps the keys from `before` places before the diagonal to `after` places after it. `None` is no bound.
    ///
    /// A causal window of `n` keys is `(Some(n - 1), Some(0))`.
    pub fn window(self, before: Option<i64>, after: Option<i64>) -> Self {
        let bound = |bound: Option<i64>| bound.map_or(f64::INFINITY, |bound| bound as f64);
        Self { window: Some((bound(before), bound(after))), ..self }
    }

    fn with<const N: usize>(mut self, first: usize, views: [Option<View<'a>>; N]) -> Self {
        self.views[first..].iter_mut().zip(views).for_each(|(place, view)| *place = view);
        self
    }
}

impl Bind for AttentionInputs<'_> {
    fn bind<'a>(&'a self, slots: &[usize], operands: &mut Operands<'a>) -> Result<()> {
        if let Some(keep) = self.keep {
            ensure!((0.0..=1.0).contains(&keep), "the probability of dropout is {}; expected 0 to 1", 1.0 - keep);
        }
        self.views.iter().zip(slots).try_for_each(|(view, &slot)| view.bind(&[slot], operands))?;
        self.scale.bind(&[slot::SCALE], operands)?;
        self.window.bind(&[slot::BEFORE, slot::AFTER], operands)?;
        self.keep.bind(&[slot::KEEP], operands)
    }
}

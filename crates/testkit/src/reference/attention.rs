//! Attention, with every probability stored.

use super::elementwise::split_mix;
use crate::{Array, indices};

/// The settings of a run. Arrays are `[batch, heads, length, width]`, and what lies past an example's end is not read.
#[derive(Clone, Debug)]
pub struct Attention {
    /// The factor on the products of queries and keys.
    pub scale: f64,
    /// It broadcasts to the scores.
    pub bias: Option<Array>,
    /// Each example's queries and keys.
    pub lengths: Vec<[usize; 2]>,
    /// Whether the last query is at the last key, rather than the first at the first.
    pub is_bottom_right: bool,
    /// How far before and after the diagonal keys are kept.
    pub bounds: [Option<i64>; 2],
    /// The probability of a drop, the seed and the offset.
    pub dropout: Option<(f64, i64, i64)>,
}

/// What the forward pass of [`Attention`] makes.
#[derive(Clone, Debug)]
pub struct Attended {
    /// The result.
    pub out: Array,
    /// `[batch, heads, queries]`.
    pub statistics: Array,
    /// `[batch, heads, queries, keys]`, before dropout.
    pub probabilities: Array,
}

/// Where the row is that `head`, of `heads`, reads.
fn row(array: &Array, [example, head, heads]: [usize; 3], row: usize) -> std::ops::Range<usize> {
    let start = array.position(&[example, head * array.sizes[1] / heads, row, 0]);
    start..start + array.sizes[3]
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sums: &mut [f64], weight: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
}

impl Attention {
    /// The keys that query `i` of an example keeps.
    fn kept(&self, example: usize, i: usize) -> Vec<usize> {
        let ([queries, keys], [before, after]) = (self.lengths[example], self.bounds);
        let place = i as i64 + if self.is_bottom_right { keys as i64 - queries as i64 } else { 0 };
        let is_near =
            |j: i64| before.is_none_or(|most| place - j <= most) && after.is_none_or(|most| j - place <= most);
        (0..keys).filter(|&j| i < queries && is_near(j as i64)).collect()
    }

    /// What dropout multiplies a probability by.
    fn factor(&self, [example, head, heads]: [usize; 3], i: usize, j: usize) -> f64 {
        let Some((probability, seed, offset)) = self.dropout else { return 1.0 };
        let hash = |bits: u32| {
            let rounds = [(16, 0x85eb_ca6b), (13, 0xc2b2_ae35), (16, 1)];
            rounds.into_iter().fold(bits, |bits, (shift, factor)| (bits ^ (bits >> shift)).wrapping_mul(factor))
        };
        let (key, keep) = (split_mix(split_mix(seed as u64, 1), offset as u64), 1.0 - probability);
        let bits = |side: usize, index: usize| {
            let start = split_mix(key, (2 * (example * heads + head) + side) as u64) >> 32;
            hash((start + index as u64) as u32)
        };
        let limit = (f64::from(keep as f32) * 2f64.powi(24)).floor();
        if f64::from(hash(bits(0, i) ^ bits(1, j)) >> 8) < limit { 1.0 / keep } else { 0.0 }
    }

    /// The forward pass.
    pub fn forward(&self, [q, k, v]: [&Array; 3]) -> Attended {
        let (rows, heads) = (&q.sizes[..3], q.sizes[1]);
        let mut out = Array::filled(&[rows, &[v.sizes[3]]].concat(), 0.0);
        let mut probabilities = Array::filled(&[rows, &[k.sizes[2]]].concat(), 0.0);
        let statistics = Array::from_fn(rows, |index| {
            let (b, h, i) = (index[0], index[1], index[2]);
            let (head, kept) = ([b, h, heads], self.kept(b, i));
            let score = |&j: &usize| {
                let bias = self.bias.as_ref().map_or(0.0, |bias| bias.at(&[b, h, i, j]));
                self.scale * dot(&q.values[row(q, head, i)], &k.values[row(k, head, j)]) + bias
            };
            let scores = Vec::from_iter(kept.iter().map(score));
            let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            if greatest == f64::NEG_INFINITY {
                return greatest;
            }
            let (total, sums) = (scores.iter().map(|score| (score - greatest).exp()).sum::<f64>(), row(&out, head, i));
            for (j, score) in kept.into_iter().zip(scores) {
                let probability = (score - greatest).exp() / total;
                *probabilities.at_mut(&[b, h, i, j]) = probability;
                add(&mut out.values[sums.clone()], probability * self.factor(head, i, j), &v.values[row(v, head, j)]);
            }
            greatest + total.ln()
        });
        Attended { out, statistics, probabilities }
    }

    /// The gradients of `q`, `k`, `v` and the scores. The output in `forward` may have been rounded.
    pub fn backward(&self, [q, k, v]: [&Array; 3], forward: &Attended, dout: &Array) -> [Array; 4] {
        let Attended { out, probabilities, .. } = forward;
        let [mut dq, mut dk, mut dv, mut dscores] = [q, k, v, probabilities].map(|of| Array::filled(&of.sizes, 0.0));
        for index in indices(&q.sizes[..3]) {
            let (b, h, i) = (index[0], index[1], index[2]);
            let head = [b, h, q.sizes[1]];
            let (query, dout) = (row(q, head, i), &dout.values[row(dout, head, i)]);
            let mean = dot(dout, &out.values[row(out, head, i)]);
            for j in self.kept(b, i) {
                let (probability, factor) = (probabilities.at(&[b, h, i, j]), self.factor(head, i, j));
                let (key, value) = (row(k, head, j), row(v, head, j));
                let slope = probability * (factor * dot(dout, &v.values[value.clone()]) - mean);
                *dscores.at_mut(&[b, h, i, j]) = slope;
                add(&mut dq.values[query.clone()], self.scale * slope, &k.values[key.clone()]);
                add(&mut dk.values[key], self.scale * slope, &q.values[query.clone()]);
                add(&mut dv.values[value], probability * factor, dout);
            }
        }
        [dq, dk, dv, dscores]
    }
}

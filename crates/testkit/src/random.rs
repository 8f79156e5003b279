//! Seeded random choices.

use std::ops::RangeInclusive;

use kernite::DType;

/// A permuted congruential generator. The same seed gives the same choices on every machine.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// Neighbouring seeds give unrelated choices.
    pub fn new(seed: u64) -> Self {
        let mut scrambler = Self(seed);
        scrambler.bits();
        Self(scrambler.bits())
    }

    /// 64 uniform bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let word = ((self.0 >> ((self.0 >> 59) + 5)) ^ self.0).wrapping_mul(12_605_985_483_714_917_081);
        (word >> 43) ^ word
    }

    /// A whole number in `range`.
    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + (self.bits() % (range.end() - range.start() + 1) as u64) as usize
    }

    /// `count` whole numbers in `range`.
    pub fn sizes(&mut self, count: usize, range: RangeInclusive<usize>) -> Vec<usize> {
        (0..count).map(|_| self.size(range.clone())).collect()
    }

    /// A number from `low` up to `high`.
    pub fn real(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// True with this probability.
    pub fn chance(&mut self, probability: f64) -> bool {
        self.real(0.0, 1.0) < probability
    }

    /// One of `choices`.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)].clone()
    }

    /// A floating-point type, most often f32.
    pub fn float_type(&mut self) -> DType {
        self.pick(&[DType::F32, DType::F32, DType::F32, DType::F16, DType::F16, DType::BF16, DType::F64])
    }

    /// The numbers below `count` in any order.
    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..count).collect();
        (1..count).for_each(|last| order.swap(last, self.size(0..=last)));
        order
    }
}

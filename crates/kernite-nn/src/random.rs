//! Random numbers that are a function of the seed and their purpose alone, so a resumed run draws the same ones.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// One stream of numbers. Stored runs resume with these, so they never change.
#[derive(Clone)]
pub(crate) struct Random {
    key: u64,
    draws: u64,
}

impl Random {
    pub fn new(seed: u64, purpose: &str) -> Self {
        Self { key: xxh3_64_with_seed(purpose.as_bytes(), seed), draws: 0 }
    }

    /// An independent stream for each `index`.
    pub fn fork(&self, index: usize) -> Self {
        Self { key: xxh3_64_with_seed(&(index as u128).to_le_bytes(), self.key), draws: 0 }
    }

    pub fn bits(&mut self) -> u64 {
        self.draws += 1;
        xxh3_64_with_seed(&self.draws.to_le_bytes(), self.key)
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * ((self.bits() >> 11) as f64 / (1u64 << 53) as f64)
    }

    /// From the beta distribution with both parameters `alpha`, by Jöhnk's method, which suits small ones.
    pub fn beta(&mut self, alpha: f64) -> f64 {
        loop {
            let [x, y] = [(); 2].map(|()| self.between(1.0, 0.0).ln() / alpha);
            if x.exp() + y.exp() <= 1.0 {
                return 1.0 / (1.0 + (y - x).exp());
            }
        }
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, ((u128::from(self.bits()) * (last as u128 + 1)) >> 64) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beta_has_its_variance() {
        for alpha in [0.001, 0.2, 1.0, 4.0] {
            let mut random = Random::new(0, "beta");
            let variance = (0..20_000).map(|_| (random.beta(alpha) - 0.5).powi(2)).sum::<f64>() / 20_000.0;
            assert!((variance * (8.0 * alpha + 4.0) - 1.0).abs() < 0.03, "{alpha}: {variance}");
        }
    }
}

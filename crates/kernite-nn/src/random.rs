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

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, ((u128::from(self.bits()) * (last as u128 + 1)) >> 64) as usize);
        }
    }
}

//! Seeded random numbers. A seed names a network, so the sequence never changes.

const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The number at `position` in the SplitMix64 sequence of `seed`. `kernels/spikes.h` has the same function.
pub(crate) fn draw(seed: u64, position: u64) -> u64 {
    let bits = seed.wrapping_add(position.wrapping_add(1).wrapping_mul(GOLDEN_STEP));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

pub(crate) struct Random {
    seed: u64,
    position: u64,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed: draw(seed, 0), position: 0 }
    }

    /// From 0 up to, but never, 1.
    pub fn unit(&mut self) -> f64 {
        self.position += 1;
        (draw(self.seed, self.position) >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.unit()
    }

    /// A uniform point of a ball.
    pub fn point(&mut self, centre: [f64; 3], radius: f64) -> [f32; 3] {
        loop {
            let offset = [(); 3].map(|()| self.between(-1.0, 1.0));
            if offset.iter().map(|x| x * x).sum::<f64>() < 1.0 {
                return [0, 1, 2].map(|axis| (centre[axis] + radius * offset[axis]) as f32);
            }
        }
    }
}

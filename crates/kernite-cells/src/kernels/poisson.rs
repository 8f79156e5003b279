//! Poisson counts, drawn with whole numbers alone so that every device gets the same ones.

use crate::random::draw;

/// The bits of a draw that are used: as many as an f64 probability has.
pub(super) const BITS: u32 = 53;

/// The chance of a count of at most 0, 1, 2 and so on, out of 2^[`BITS`], as far as a draw can tell them from 1.
pub(super) fn bounds(mean: f64) -> Vec<i64> {
    // In logarithms, since the chance of 0 underflows for a large mean.
    let (mut log_chance, mut sum, scale) = (-mean, 0.0, (1u64 << BITS) as f64);
    let counts = 0..(mean + 9.0 * mean.sqrt() + 12.0) as u32;
    let sums = Vec::from_iter(counts.map(|count| {
        sum += log_chance.exp();
        log_chance += (mean / f64::from(count + 1)).ln();
        sum
    }));
    sums.into_iter().map(|part| (part / sum * scale) as i64).take_while(|&bound| bound < 1 << BITS).collect()
}

/// The count at `position` in the sequence of `seed`. `lif.cl` does the same.
#[inline(always)]
pub(super) fn count(bounds: &[i64], seed: u64, position: u64) -> usize {
    let drawn = (draw(seed, position) >> (64 - BITS)) as i64;
    bounds.partition_point(|&bound| bound <= drawn)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_have_the_mean_and_the_variance_of_their_distribution() {
        const DRAWS: f64 = 40_000.0;
        assert!(bounds(0.0).is_empty());
        for mean in [0.01, 0.7, 30.0, 1e4] {
            let bounds = bounds(mean);
            let gaps = (0..DRAWS as u64).map(|position| count(&bounds, 5, position) as f64 - mean);
            let (first, second) = gaps.fold((0.0, 0.0), |(a, b), gap| (a + gap / DRAWS, b + gap * gap / DRAWS));
            assert!(f64::abs(first) < 4.0 * (mean / DRAWS).sqrt(), "{mean}: {first}");
            assert!(f64::abs(second - mean) < 4.0 * ((mean + 2.0 * mean * mean) / DRAWS).sqrt(), "{mean}: {second}");
        }
    }
}

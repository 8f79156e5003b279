//! Random shapes and values for the memory-bound operations.

use std::ops::RangeInclusive;

use testkit::Random;

/// Sizes with a number of axes in `ranks`: mostly small and ragged, and sometimes those of a network's activations.
pub fn any(random: &mut Random, ranks: RangeInclusive<usize>) -> Vec<usize> {
    if ranks.contains(&4) && random.chance(0.25) {
        return image(random, 2);
    }
    let rank = random.size(ranks);
    let mut sizes = random.sizes(rank, 1..=if rank > 4 { 3 } else { 6 });
    if rank > 0 {
        let most = random.pick(&[9, 40, 150, 60_000 / sizes.iter().product::<usize>()]);
        sizes[random.size(0..=rank - 1)] = random.size(1..=most.max(1));
    }
    sizes
}

/// A batch of images with `rank` spatial axes, large enough for several threads and blocks.
pub fn image(random: &mut Random, rank: usize) -> Vec<usize> {
    let channels = random.pick(&[3, 8, 16, 24, 32, 32, 64, 64, 96, 100, 128, 256, 288, 1100]);
    let batch = random.size(1..=5);
    let most = (120_000.0 / (batch * channels) as f64).powf(1.0 / rank as f64) as usize;
    let sides = random.sizes(rank, most.div_ceil(3)..=most);
    let even = if random.chance(0.5) { vec![sides[0].next_multiple_of(4).min(most); rank] } else { sides };
    [vec![batch, channels], even].concat()
}

/// `sizes` with 1 along some axes.
pub fn collapsed(random: &mut Random, sizes: &[usize]) -> Vec<usize> {
    let way = random.size(0..=5);
    let mut is_kept = |axis: usize| match way {
        0 => axis == 1,
        1 => axis != 1,
        2 => axis == 0,
        _ => random.chance(0.5),
    };
    sizes.iter().enumerate().map(|(axis, &size)| if is_kept(axis) { size } else { 1 }).collect()
}

/// A source of values up to `range`. In some cases they tie often, and in some a few are NaN or infinite.
pub fn awkward(random: &mut Random, range: f64) -> impl Fn(&mut Random) -> f64 + Copy + use<> {
    let (ties, specials) = (random.chance(0.3), random.pick(&[0.0, 0.0, 0.0, 0.01, 0.4]));
    move |random| match random.real(-1.0, 1.0) {
        _ if random.chance(specials) => random.pick(&[f64::NAN, f64::NAN, f64::NEG_INFINITY, f64::INFINITY]),
        value if ties => (value * 4.0).round() / 4.0 * range,
        value => value * range,
    }
}

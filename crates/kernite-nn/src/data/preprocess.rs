//! How a picture becomes a model's input.

use serde::{Deserialize, Serialize};

use super::jitter::luma;
use super::picture::Picture;
use super::resample::{Interpolation, Span, resample};
use crate::Shape;
use crate::error::{Result, ensure};
use crate::random::Random;

/// The least share of the largest possible crop that a random one covers.
const LEAST_AREA: f64 = 0.5;
/// The most that a random crop is stretched.
const MOST_STRETCH: f64 = 4.0 / 3.0;

/// The part of a picture that becomes the input.
pub(crate) enum Crop {
    Central,
    /// A random one, which may be flipped.
    Anywhere(Chance),
    /// The same, but within the central one, over which a target lies.
    Within(Chance),
}

/// The random numbers of one crop, and what they may decide.
pub(crate) struct Chance {
    pub random: Random,
    pub crops: bool,
    pub flips: bool,
}

impl Crop {
    /// The part of a channels-last target that lies over this crop of an `input`, with the sides of `to`.
    pub fn of_target<T: Copy>(self, target: &[T], [channels, height, width]: Shape, to: Shape, input: Shape) -> Vec<T> {
        let mut spans = [Span::whole(height), Span::whole(width)];
        if let Self::Within(chance) = self {
            spans = part_of(spans, sides(input), chance);
        }
        let [rows, columns] = [spans[0].nearest(height, to[1]), spans[1].nearest(width, to[2])];
        let pixels = rows.iter().flat_map(|row| columns.iter().map(move |column| row * width + column));
        pixels.flat_map(|pixel| &target[pixel * channels..][..channels]).copied().collect()
    }
}

/// A picture is scaled to cover the input and cropped at its centre. Each byte then becomes `(byte / 255 - mean) / std`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Preprocess {
    mean: Vec<f64>,
    std: Vec<f64>,
    crop: f64,
    interpolation: Interpolation,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    squash: bool,
}

impl Default for Preprocess {
    fn default() -> Self {
        Self::new()
    }
}

impl Preprocess {
    /// The largest crop that fits, with values from 0 to 1.
    pub fn new() -> Self {
        Self { mean: vec![0.0], std: vec![1.0], crop: 1.0, interpolation: Interpolation::default(), squash: false }
    }

    /// One value for each channel, or one for all.
    pub fn normalise(self, mean: &[f64], std: &[f64]) -> Self {
        Self { mean: mean.into(), std: std.into(), ..self }
    }

    /// The share of the shorter side that the crop keeps.
    pub fn crop(self, crop: f64) -> Self {
        Self { crop, ..self }
    }

    /// The filter.
    pub fn interpolation(self, interpolation: Interpolation) -> Self {
        Self { interpolation, ..self }
    }

    /// Whether the central crop takes the same share of both sides, stretched to the input's proportions.
    pub(crate) fn squash(self, squash: bool) -> Self {
        Self { squash, ..self }
    }

    pub(crate) fn check(&self, channels: usize) -> Result<()> {
        let Self { mean, std, crop, .. } = self;
        for (name, values) in [("mean", mean), ("std", std)] {
            let fits = [1, channels].contains(&values.len()) && values.iter().all(|value| value.is_finite());
            ensure!(Model: fits, "{name} is {values:?}; expected one number, or one for each of {channels} channels");
        }
        ensure!(Model: std.iter().all(|&std| std > 0.0), "std is {std:?}; expected positive numbers");
        ensure!(Model: (0.01..=1.0).contains(crop), "crop is {crop}; expected 0.01 to 1");
        Ok(())
    }

    /// Whether it does more than divide by 255.
    pub(crate) fn normalises(&self) -> bool {
        self.mean.iter().any(|&mean| mean != 0.0) || self.std.iter().any(|&std| std != 1.0)
    }

    /// The mean and the deviation in bytes of each channels-last value in turn, without end.
    pub(crate) fn statistics(&self) -> impl Iterator<Item = (f32, f32)> {
        let (mean, std) = (self.mean.iter().cycle(), self.std.iter().cycle());
        mean.zip(std).map(|(mean, std)| ((255.0 * mean) as f32, (255.0 * std) as f32))
    }

    pub(crate) fn normalised(&self, pixels: &[u8]) -> Vec<f32> {
        pixels.iter().zip(self.statistics()).map(|(&byte, (mean, std))| (f32::from(byte) - mean) / std).collect()
    }

    /// The reverse of [`normalised`](Self::normalised).
    pub(crate) fn restore(&self, values: &[f32]) -> Vec<u8> {
        values.iter().zip(self.statistics()).map(|(value, (mean, std))| (value * std + mean).round() as u8).collect()
    }

    /// The channels-last bytes of a crop.
    pub(crate) fn fit(&self, picture: &Picture, shape @ [channels, height, width]: Shape, crop: Crop) -> Vec<u8> {
        let (from, to) = (sides(picture.shape), sides(shape));
        let spans = match crop {
            Crop::Central => self.central(from, to),
            Crop::Anywhere(chance) if chance.crops => anywhere(from, to, chance),
            Crop::Anywhere(chance) | Crop::Within(chance) => part_of(self.central(from, to), to, chance),
        };
        let pixels = resample(picture, spans, [height, width], self.interpolation);
        match (picture.shape[0], channels) {
            (1, 3) => pixels.into_iter().flat_map(|grey| [grey; 3]).collect(),
            (3, 1) => pixels.as_chunks().0.iter().map(|rgb: &[u8; 3]| (luma(rgb.map(f32::from)) + 0.5) as u8).collect(),
            _ => pixels,
        }
    }

    /// Rounds as torchvision's `Resize` and `CenterCrop` do.
    fn central(&self, from: [f64; 2], to: [f64; 2]) -> [Span; 2] {
        let least = to.map(|side| (side / self.crop).floor());
        let tight = usize::from(least[1] * from[0] > least[0] * from[1]);
        [0, 1].map(|axis| {
            let scaled = if self.squash { least[axis] } else { (least[tight] * from[axis] / from[tight]).floor() };
            let scaled = scaled.max(to[axis]);
            let (margin, step) = (((scaled - to[axis]) / 2.0).round_ties_even(), from[axis] / scaled);
            Span { start: margin * step, len: to[axis] * step }
        })
    }
}

fn sides([_, height, width]: Shape) -> [f64; 2] {
    [height as f64, width as f64]
}

/// A random part of a frame that has the input's proportions. The same numbers pick the same part of any frame.
fn part_of(frame: [Span; 2], input: [f64; 2], chance: Chance) -> [Span; 2] {
    let part = anywhere(input, input, chance);
    [0, 1].map(|axis| {
        let step = frame[axis].len / input[axis];
        Span { start: frame[axis].start + part[axis].start * step, len: part[axis].len * step }
    })
}

fn anywhere(from: [f64; 2], to: [f64; 2], Chance { mut random, crops, flips }: Chance) -> [Span; 2] {
    let scale = (from[0] / to[0]).min(from[1] / to[1]) * random.between(LEAST_AREA, 1.0).sqrt();
    let stretch = MOST_STRETCH.powf(random.between(-0.5, 0.5));
    let [rows, columns] = [(0, stretch), (1, stretch.recip())].map(|(axis, stretch)| {
        let len = if crops { (to[axis] * scale * stretch).min(from[axis]) } else { from[axis] };
        Span { start: random.between(0.0, from[axis] - len), len }
    });
    let mirrored = Span { start: columns.start + columns.len, len: -columns.len };
    [rows, if random.bits().is_multiple_of(2) || !flips { columns } else { mirrored }]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_central_crop_of_a_wide_picture_is_its_middle() {
        let picture = Picture { shape: [1, 2, 6], pixels: (0..12).collect() };
        for filter in [Interpolation::Bilinear, Interpolation::Bicubic] {
            assert_eq!(Preprocess::new().interpolation(filter).fit(&picture, [1, 2, 2], Crop::Central), [2, 3, 8, 9]);
        }
    }

    #[test]
    fn a_squashed_picture_keeps_its_sides() {
        let picture = Picture { shape: [1, 2, 6], pixels: (0..12).collect() };
        let squashed = Preprocess::new().interpolation(Interpolation::Nearest).squash(true);
        assert_eq!(squashed.fit(&picture, [1, 2, 2], Crop::Central), [1, 4, 7, 10]);
    }

    #[test]
    fn shrinking_averages_fine_stripes() {
        let picture = Picture { shape: [1, 64, 64], pixels: [0, 200].repeat(64 * 32) };
        // The picture's edges cut the outer windows short. PyTorch's anti-aliased scaling gives the same values.
        assert_eq!(Preprocess::new().fit(&picture, [1, 4, 4], Crop::Central), [98, 100, 100, 102].repeat(4));
    }

    #[test]
    fn random_crops_vary_and_half_are_flipped() {
        let ramp = Picture { shape: [1, 50, 50], pixels: (0..2500).map(|index| (index % 50 * 5) as u8).collect() };
        let moved = |index, crops, flips| {
            let chance = Chance { random: Random::new(1, "crop").fork(index), crops, flips };
            Preprocess::new().fit(&ramp, [1, 8, 8], Crop::Anywhere(chance))
        };
        let crop = |index| moved(index, true, true);
        assert!((0..50).map(|index| moved(index, true, false)).all(|crop| crop[0] < crop[7]));
        assert_eq!(std::collections::HashSet::<_>::from_iter((0..50).map(|index| moved(index, false, true))).len(), 2);
        let crops: std::collections::HashSet<_> = (0..200).map(crop).collect();
        assert!(crops.len() > 100);
        let flipped = crops.iter().filter(|crop| crop[0] > crop[7]).count() as f64 / crops.len() as f64;
        assert!((0.35..0.65).contains(&flipped), "{flipped}");
        assert_eq!(crop(3), crop(3));
    }
}

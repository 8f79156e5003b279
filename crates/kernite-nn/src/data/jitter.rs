//! Colour jitter.

use crate::random::Random;

pub(super) fn luma([red, green, blue]: [f32; 3]) -> f32 {
    0.299 * red + 0.587 * green + 0.114 * blue
}

/// Scales the brightness, contrast and saturation of grey or RGB pixels, each by 1 give or take `strength`.
pub(crate) fn jitter(mut pixels: Vec<u8>, channels: usize, strength: f64, mut random: Random) -> Vec<u8> {
    if strength == 0.0 {
        return pixels;
    }
    let [brightness, contrast, saturation] = [(); 3].map(|()| random.between(1.0 - strength, 1.0 + strength) as f32);
    let grey = |pixel: &[u8]| <[u8; 3]>::try_from(pixel).map_or(pixel[0].into(), |rgb| luma(rgb.map(f32::from)));
    let sum: f64 = pixels.chunks(channels).map(|pixel| f64::from(grey(pixel))).sum();
    let mean = (sum / (pixels.len() / channels) as f64) as f32;
    for pixel in pixels.chunks_mut(channels) {
        let grey = grey(pixel);
        for value in pixel {
            let saturated = grey + saturation * (f32::from(*value) - grey);
            *value = (brightness * (mean + contrast * (saturated - mean)) + 0.5) as u8;
        }
    }
    pixels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grey_stays_grey_and_within_the_strength() {
        let levels = (0..200).map(|draw| {
            let pixels = jitter(vec![100; 6], 3, 0.4, Random::new(0, "colour").fork(draw));
            assert_eq!(pixels, [pixels[0]; 6]);
            pixels[0]
        });
        assert!(matches!((levels.clone().min(), levels.max()), (Some(60..65), Some(135..=140))));
    }
}

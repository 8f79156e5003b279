//! Masks drawn over their pictures.

use crate::Shape;
use crate::data::IGNORED;

/// How much of a pixel's colour comes from its class.
const TINT: f32 = 0.55;

/// Hues that lie a golden angle apart, so that classes with near numbers differ most.
pub(super) fn colour(class: usize) -> [u8; 3] {
    let hue = (class as f32 * 0.618_034 + 0.48).fract() * 6.0;
    [3.0, 2.0, 4.0].map(|peak: f32| {
        let distance = (hue - peak).abs();
        (30.0 + 225.0 * if peak == 3.0 { distance - 1.0 } else { 2.0 - distance }.clamp(0.0, 1.0)) as u8
    })
}

/// The picture in RGB. Class 0 is left as it is, and ignored pixels are white. `mask` has the sides of `mask_shape`.
pub(super) fn overlay(pixels: &[u8], [channels, height, width]: Shape, mask: &[u8], mask_shape: Shape) -> Vec<u8> {
    let [_, rows, columns] = mask_shape;
    let pixel = |(index, pixel): (usize, &[u8])| {
        let own = [0, 1, 2].map(|channel| pixel[channel % channels]);
        match mask[index / width * rows / height * columns + index % width * columns / width] {
            0 => own,
            IGNORED => [255; 3],
            class => {
                let tint = colour(class.into());
                [0, 1, 2]
                    .map(|channel| (f32::from(own[channel]) * (1.0 - TINT) + f32::from(tint[channel]) * TINT) as u8)
            }
        }
    };
    pixels.chunks(channels).enumerate().flat_map(pixel).collect()
}

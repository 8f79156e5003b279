//! Decoding a picture into what its owner sees.

use std::error::Error;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use crate::Shape;
use crate::error::{Result, ensure, error};
use crate::room::has_room;

const MAX_PIXELS: u64 = 100_000_000;
const MAX_FILE_BYTES: u64 = 512 << 20;

/// Grey or RGB bytes, channels-last.
pub(crate) struct Picture {
    pub shape: Shape,
    pub pixels: Vec<u8>,
}

pub(crate) fn check_channels(shape: Shape) -> Result<()> {
    ensure!(Data: matches!(shape[0], 1 | 3), "a picture has 1 or 3 channels, so it cannot be or become {shape:?}");
    Ok(())
}

/// The picture upright, in 8 bits, and over white where it is transparent.
pub(crate) fn read(path: &Path) -> Result<Picture> {
    decode(path).map_err(|cause| error!(Data, "{}: {cause}", path.display()))
}

fn decode(path: &Path) -> Result<Picture, Box<dyn Error>> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20).into());
    }
    let mut bytes = Vec::new();
    file.by_ref().take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    let format = image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or("it is not a JPEG, PNG, WebP, GIF or BMP picture")?;
    let mut decoder = ImageReader::with_format(Cursor::new(&bytes[..]), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!("it has {width} x {height} pixels; the limit is {} million", MAX_PIXELS / 1_000_000).into());
    }
    // The decoder's own buffers, and turning or converting its result.
    if !has_room(3 * decoder.total_bytes()) {
        return Err(format!("the host has no room to decode its {width} x {height} pixels").into());
    }
    if format == ImageFormat::Jpeg && !has_jpeg_end(&bytes) {
        return Err("the file is truncated".into());
    }
    let orientation = decoder.orientation();
    let mut image = DynamicImage::from_decoder(decoder)?;
    // Damaged metadata leaves the picture as it is stored, as viewers do.
    orientation.into_iter().for_each(|orientation| image.apply_orientation(orientation));

    let (height, width, color) = (image.height() as usize, image.width() as usize, image.color());
    let samples = match color.bytes_per_pixel() / color.channel_count() {
        1 => image.into_bytes(),
        _ => image
            .as_bytes()
            .as_chunks()
            .0
            .iter()
            .map(|&wide| (f32::from(u16::from_ne_bytes(wide)) / 257.0 + 0.5) as u8)
            .collect(),
    };
    let channels = if color.has_color() { 3 } else { 1 };
    let pixels = if color.has_alpha() { over_white(&samples, channels) } else { samples };
    Ok(Picture { shape: [channels, height, width], pixels })
}

fn over_white(samples: &[u8], channels: usize) -> Vec<u8> {
    let blend = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
    samples
        .chunks_exact(channels + 1)
        .flat_map(|pixel| pixel[..channels].iter().map(move |&value| blend(value, pixel[channels])))
        .collect()
}

/// Whether an end marker follows the first scan. The decoder would silently fill a missing part with grey.
fn has_jpeg_end(mut rest: &[u8]) -> bool {
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9]),
            // Skipping whole segments passes over the markers of a thumbnail.
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

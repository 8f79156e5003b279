//! Decoding a picture into what its owner sees.

mod jpeg;
mod mask;
mod orientation;

use std::error::Error;
use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Mutex;

use image::codecs::png::PngEncoder;
use image::{ColorType, DynamicImage, ImageDecoder, ImageEncoder, ImageFormat, ImageReader};

pub(crate) use mask::read_mask;

use super::loader;
use crate::Shape;
use crate::error::{Result, ensure, error};
use crate::room::has_room;

const MAX_PIXELS: u64 = 100_000_000;
const MAX_FILE_BYTES: u64 = 512 << 20;

/// Held while decoding a picture that not every worker would have room for.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Grey or RGB bytes, channels-last.
pub(crate) struct Picture {
    pub shape: Shape,
    pub pixels: Vec<u8>,
}

/// Which pictures are read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Formats {
    All,
    /// Those that the first stored runs were trained on: no TIFF, no Netpbm, and no JPEG without its end marker.
    First,
}

pub(crate) fn check_channels(shape: Shape) -> Result<()> {
    ensure!(Data: matches!(shape[0], 1 | 3), "a picture has 1 or 3 channels, so it cannot be or become {shape:?}");
    Ok(())
}

/// The picture upright, in 8 bits, and over white where it is transparent.
pub(crate) fn read(path: &Path, formats: Formats) -> Result<Picture> {
    let picture = read_file(path).and_then(|bytes| decode(&bytes, formats));
    picture.map_err(|cause| error!(Data, "{}: {cause}", path.display()))
}

/// The same from the bytes of a file.
pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Picture> {
    decode(bytes, Formats::All).map_err(|cause| error!(Data, "cannot read the picture: {cause}"))
}

/// The bytes of a PNG of grey or RGB pixels.
pub(crate) fn png([channels, height, width]: Shape, pixels: &[u8]) -> Result<Vec<u8>> {
    let (mut bytes, color) = (Vec::new(), if channels == 3 { ColorType::Rgb8 } else { ColorType::L8 });
    let written = PngEncoder::new(&mut bytes).write_image(pixels, width as u32, height as u32, color.into());
    written.map(|()| bytes).map_err(|cause| error!(Io, "cannot encode a picture: {cause}"))
}

/// Decodes a file in a way of its own, or gives `None` for the usual one.
type Special = fn(&[u8], ImageFormat) -> Result<Option<DynamicImage>, Box<dyn Error>>;

fn read_file(path: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(format!("the file is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20).into());
    }
    let mut bytes = Vec::new();
    file.by_ref().take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn decode_upright(bytes: &[u8], formats: Formats, special: Special) -> Result<DynamicImage, Box<dyn Error>> {
    let big_tiff = matches!(bytes.get(..4), Some(b"II+\0" | b"MM\0+")).then_some(ImageFormat::Tiff);
    let format = image::guess_format(bytes).ok().or(big_tiff).filter(ImageFormat::reading_enabled);
    let format =
        format.filter(|format| formats == Formats::All || !matches!(format, ImageFormat::Tiff | ImageFormat::Pnm));
    let format = format.ok_or("it is not a JPEG, PNG, WebP, GIF, BMP, TIFF or Netpbm picture")?;
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!("it has {width} x {height} pixels; the limit is {} million", MAX_PIXELS / 1_000_000).into());
    }
    // The decoder's own buffers, and turning or converting its result.
    let needed = 3 * decoder.total_bytes();
    let _turn = (!has_room(needed * loader::workers() as u64)).then(|| ONE_AT_A_TIME.lock());
    if !has_room(needed) {
        return Err(format!("the host has no room to decode its {width} x {height} pixels").into());
    }
    if matches!(decoder.color_type(), ColorType::Rgb32F | ColorType::Rgba32F) {
        return Err("its samples are floating-point, so their range is unknown; save it in 8 or 16 bits".into());
    }
    let orientation = orientation::find(bytes, format, &mut decoder);
    let mut image = if let Some(image) = special(bytes, format)? {
        image
    } else if format == ImageFormat::Jpeg && !jpeg::has_end(bytes) {
        let mended = jpeg::mended(bytes).filter(|_| formats == Formats::All);
        image::load_from_memory_with_format(&mended.ok_or("the file is truncated")?, format)?
    } else {
        DynamicImage::from_decoder(decoder)?
    };
    orientation.into_iter().for_each(|orientation| image.apply_orientation(orientation));
    Ok(image)
}

fn decode(bytes: &[u8], formats: Formats) -> Result<Picture, Box<dyn Error>> {
    let image = decode_upright(bytes, formats, |_, _| Ok(None))?;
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

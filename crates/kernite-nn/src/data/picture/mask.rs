//! Decoding a picture of class numbers.

use std::error::Error;
use std::io::Cursor;
use std::path::Path;

use image::{DynamicImage, GrayImage, ImageFormat};

use super::{Formats, Picture, decode_upright, read_file};
use crate::error::{Result, error};

/// A grey picture's values or a palette's indices, upright.
pub(crate) fn read_mask(path: &Path) -> Result<Picture> {
    decode(path).map_err(|cause| error!(Data, "the mask {}: {cause}", path.display()))
}

fn decode(path: &Path) -> Result<Picture, Box<dyn Error>> {
    let image = decode_upright(&read_file(path)?, Formats::All, |bytes, format| match format {
        ImageFormat::Jpeg => Err("it is a JPEG, which does not keep exact class numbers; save it as a PNG".into()),
        ImageFormat::Png => palette_indices(bytes),
        _ => Ok(None),
    })?;
    let (color, shape) = (image.color(), [1, image.height() as usize, image.width() as usize]);
    let (channels, colours) = (usize::from(color.channel_count()), if color.has_color() { 3 } else { 1 });
    let narrow = |wide: &[u8; 2]| match u16::from_ne_bytes(*wide) {
        u16::MAX => Ok(u8::MAX),
        value => u8::try_from(value).map_err(|_| format!("it has the value {value}; class numbers go up to 254")),
    };
    let samples = match color.bytes_per_pixel() / color.channel_count() {
        1 => image.into_bytes(),
        _ => image.as_bytes().as_chunks().0.iter().map(narrow).collect::<Result<_, _>>()?,
    };
    if samples.chunks(channels).any(|pixel| pixel[..colours].iter().any(|&sample| sample != pixel[0])) {
        return Err("it is in colour; expected class numbers, as a grey picture or a PNG with a palette".into());
    }
    Ok(Picture { shape, pixels: samples.into_iter().step_by(channels).collect() })
}

/// Nothing, if the PNG has no palette.
fn palette_indices(bytes: &[u8]) -> Result<Option<DynamicImage>, Box<dyn Error>> {
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info()?;
    if reader.info().color_type != png::ColorType::Indexed {
        return Ok(None);
    }
    let mut packed = vec![0; reader.output_buffer_size().ok_or("it is too large")?];
    let frame = reader.next_frame(&mut packed)?;
    let bits = frame.bit_depth as usize;
    let index = |column: u32, row: u32| {
        let bit = column as usize * bits;
        [packed[row as usize * frame.line_size + bit / 8] << (bit % 8) >> (8 - bits)].into()
    };
    Ok(Some(GrayImage::from_fn(frame.width, frame.height, index).into()))
}

//! Which way up a picture is, from wherever its writer put that.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{ImageDecoder, ImageFormat};

/// The most text in one chunk of a PNG that is unpacked.
const MAX_TEXT: usize = 1 << 22;

/// EXIF decides, and XMP where that is silent. Damaged metadata says nothing, as in viewers.
pub(super) fn find(bytes: &[u8], format: ImageFormat, decoder: &mut impl ImageDecoder) -> Option<Orientation> {
    let number = match format {
        ImageFormat::Png => in_png(bytes),
        ImageFormat::Tiff => decoder.orientation().ok().map(Orientation::to_exif).filter(|&number| number != 1),
        _ => decoder.exif_metadata().ok().flatten().and_then(|exif| in_exif(&exif)),
    };
    Orientation::from_exif(number.or_else(|| in_xmp(&String::from_utf8_lossy(&decoder.xmp_metadata().ok()??)))?)
}

fn in_exif(exif: &[u8]) -> Option<u8> {
    // Many writers carry the name of JPEG's segment over into other formats.
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let fields = exif::Reader::new().continue_on_error(true).read_raw(tiff.into());
    let fields = fields.or_else(|error| error.distill_partial_result(drop)).ok()?;
    fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)?.try_into().ok()
}

/// It is an attribute or an element.
fn in_xmp(xmp: &str) -> Option<u8> {
    let value = xmp.split_once("tiff:Orientation")?.1.trim_start_matches(['=', '"', '\'', '>', ' ']);
    value.get(..1)?.parse().ok()
}

/// The chunk may follow the pixels, and ImageMagick and Exiv2 may write it as text.
fn in_png(bytes: &[u8]) -> Option<u8> {
    let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().ok()?;
    _ = reader.finish();
    let info = reader.info();
    let is_exif = |keyword: &str| matches!(keyword, "Raw profile type exif" | "Raw profile type APP1");
    let plain = info.uncompressed_latin1_text.iter().filter(|chunk| is_exif(&chunk.keyword));
    let packed = info.compressed_latin1_text.iter().filter(|chunk| is_exif(&chunk.keyword)).cloned();
    let packed =
        packed.flat_map(|mut chunk| chunk.decompress_text_with_limit(MAX_TEXT).and_then(|()| chunk.get_text()));
    let mut profiles = plain.map(|chunk| chunk.text.clone()).chain(packed);
    let xmp = info.utf8_text.iter().filter(|chunk| chunk.keyword == "XML:com.adobe.xmp").cloned();
    let mut xmp = xmp.flat_map(|mut chunk| chunk.decompress_text_with_limit(MAX_TEXT).and_then(|()| chunk.get_text()));
    (info.exif_metadata.as_deref().and_then(in_exif))
        .or_else(|| profiles.find_map(|text| in_exif(&raw_profile(&text)?)))
        .or_else(|| xmp.find_map(|text| in_xmp(&text)))
}

/// A name and a length, and then lines of hexadecimal.
fn raw_profile(text: &str) -> Option<Vec<u8>> {
    let digits: String = text.split_whitespace().skip(2).collect();
    (0..digits.len() / 2).map(|index| u8::from_str_radix(digits.get(2 * index..2 * index + 2)?, 16).ok()).collect()
}

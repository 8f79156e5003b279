//! Telling a whole JPEG from a cut one, whose missing part the decoder would silently fill with grey.

use image::{DynamicImage, ImageFormat};

const END: [u8; 2] = [0xff, 0xd9];
const START_OF_SCAN: u8 = 0xda;

/// Whether an end marker follows the first scan.
pub(super) fn has_end(bytes: &[u8]) -> bool {
    let scan = Segments(bytes).find(|segment| segment.marker == START_OF_SCAN);
    scan.is_some_and(|scan| scan.rest.windows(2).rev().any(|pair| pair == END))
}

/// A file that has no end marker, with one in place of whatever follows its last scan. Nothing, if it is cut short.
pub(super) fn mended(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut segments = Segments(bytes);
    let frame = segments.find(|segment| matches!(segment.marker, 0xc0..=0xc2))?;
    let mut missing = 64 * usize::from(*frame.body.get(5)?);
    while missing > 0 {
        // A scan that reaches the lowest bit finishes a band of coefficients for each of its components.
        let scan = segments.find(|segment| segment.marker == START_OF_SCAN)?;
        let &[components, .., first, last, bits] = scan.body else { return None };
        let band = if frame.marker == 0xc2 { usize::from(last.checked_sub(first)?) + 1 } else { 64 };
        missing = missing.saturating_sub(if bits & 0xf == 0 { usize::from(components) * band } else { 0 });
    }
    let is_marker = |pair: &[u8]| pair[0] == 0xff && !matches!(pair[1], 0 | 0xd0..=0xd7);
    let data = &segments.0[..segments.0.windows(2).position(is_marker).unwrap_or(segments.0.len())];
    // A scan may end in a zero. More are padding, or the unwritten part of a download.
    let padding = data.iter().rev().take_while(|&&byte| byte == 0).count().saturating_sub(1);
    let scans = &bytes[..bytes.len() - segments.0.len() + data.len() - padding];

    // The last scan is whole if the picture does not depend on what follows it: more data, or a restart and more.
    let decoded = |tail: &[u8]| {
        let image = image::load_from_memory_with_format(&[scans, tail, &END].concat(), ImageFormat::Jpeg);
        image.ok().map(DynamicImage::into_bytes)
    };
    let restarts = data.windows(2).filter(|pair| matches!(pair, [0xff, 0xd0..=0xd7])).count();
    let (plain, noise) = (decoded(&[])?, [0x5a, 0xc3, 0x96].repeat(64));
    let restart = [0xff, 0xd0 + (restarts % 8) as u8];
    let tails = [vec![0; 64], [&restart[..], &[0; 64]].concat(), [&restart[..], &noise].concat(), noise];
    tails.iter().all(|tail| decoded(tail).as_ref() == Some(&plain)).then(|| [scans, &END].concat())
}

struct Segment<'a> {
    marker: u8,
    body: &'a [u8],
    rest: &'a [u8],
}

/// The segments that state a length. Skipping each whole passes over the markers of a thumbnail.
struct Segments<'a>(&'a [u8]);

impl<'a> Iterator for Segments<'a> {
    type Item = Segment<'a>;

    fn next(&mut self) -> Option<Segment<'a>> {
        loop {
            if let [0xff, marker @ (0xc0..=0xcf | 0xda..=0xfe), high, low, ref rest @ ..] = *self.0 {
                let (body, rest) =
                    rest.split_at_checked(usize::from(u16::from_be_bytes([high, low])).saturating_sub(2))?;
                self.0 = rest;
                return Some(Segment { marker, body, rest });
            }
            self.0 = self.0.get(1..)?;
        }
    }
}

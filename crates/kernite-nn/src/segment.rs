//! The class of each pixel of a picture, at the picture's own size.

use std::path::Path;

use crate::data::picture::{self, Picture};
use crate::data::{Crop, Formats, in_parallel, len};
use crate::error::{Result, ensure};
use crate::evaluate::best_class;
use crate::{Predictor, Shape, files};

/// The class of each pixel of one upright picture.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mask {
    /// Its rows.
    pub height: usize,
    /// Its columns.
    pub width: usize,
    /// Row by row.
    pub classes: Vec<u8>,
}

impl Mask {
    /// Writes a grey PNG of the class numbers, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (count, shape) = (self.classes.len(), [1, self.height, self.width]);
        ensure!(Data: count == len(shape), "{count} classes do not fill {} x {} pixels", self.width, self.height);
        files::replace(path.as_ref(), &picture::png(shape, &self.classes)?)
    }

    /// Scales channels-last logits bilinearly, which gives smoother borders than scaling the classes would.
    fn from_logits(logits: &[f32], [channels, rows, columns]: Shape, [_, height, width]: Shape) -> Self {
        let between = |position: usize, from: usize, to: usize| {
            let at = ((position as f32 + 0.5) * from as f32 / to as f32 - 0.5).clamp(0.0, (from - 1) as f32);
            ([at as usize, (at as usize + 1).min(from - 1)], at.fract())
        };
        let mix = |out: &mut [f32], all: &[f32], (ends, share): ([usize; 2], f32)| {
            let [first, second] = ends.map(|end| &all[end * out.len()..][..out.len()]);
            out.iter_mut().zip(first.iter().zip(second)).for_each(|(out, (a, b))| *out = a + share * (b - a));
        };
        let (mut line, mut pixel) = (vec![0.0; columns * channels], vec![0.0; channels]);
        let mut classes = Vec::with_capacity(height * width);
        for row in 0..height {
            mix(&mut line, logits, between(row, rows, height));
            classes.extend((0..width).map(|column| {
                mix(&mut pixel, &line, between(column, columns, width));
                best_class(&pixel) as u8
            }));
        }
        Self { height, width, classes }
    }
}

impl Predictor {
    /// The mask of each picture, or why it cannot be read, from a model that [segments](crate::Model::segments).
    pub fn segment(&self, pictures: &[impl AsRef<Path> + Sync]) -> Result<Vec<Result<Mask>>> {
        self.masks(pictures, |path| picture::read(path.as_ref(), Formats::All))
    }

    /// As [`segment`](Self::segment), from the bytes of each picture's file.
    pub fn segment_bytes(&self, pictures: &[impl AsRef<[u8]> + Sync]) -> Result<Vec<Result<Mask>>> {
        self.masks(pictures, |bytes| picture::from_bytes(bytes.as_ref()))
    }

    fn masks<T: Sync>(&self, pictures: &[T], read: impl Fn(&T) -> Result<Picture> + Sync) -> Result<Vec<Result<Mask>>> {
        let (input, output, framing) = (self.model.input, self.model.output(), self.model.framing());
        ensure!(Model: self.model.segments(), "the model does not segment: it gives {output:?}, for {}", self.model.loss);
        self.model.check_classes(0)?;
        picture::check_channels(input)?;
        let mut masks = Vec::new();
        for sources in pictures.chunks(self.batch) {
            self.require_room()?;
            let inputs: Vec<Result<_>> = in_parallel(sources, |source| {
                let picture = read(source)?;
                Ok((picture.shape, framing.normalised(&framing.fit(&picture, input, Crop::Central))))
            });
            let readable = || inputs.iter().flatten();
            let outputs = self.run_batch(&Vec::from_iter(readable().map(|(_, input)| &input[..])).concat())?;
            let each = Vec::from_iter(readable().map(|(own, _)| *own).zip(outputs.chunks(len(output))));
            let mut made = in_parallel(&each, |&(own, logits)| Mask::from_logits(logits, output, own)).into_iter();
            masks.extend(inputs.into_iter().map(|input| input.map(|_| made.next().expect("a mask for each input"))));
        }
        Ok(masks)
    }
}

//! The class of each pixel of each example.

use std::path::PathBuf;

use super::picture::{Picture, read_mask};
use crate::Result;

/// The value of a pixel that is neither learnt from nor scored.
pub(crate) const IGNORED: u8 = 255;

/// How many pixels have each value.
pub(super) type Histogram = [u64; 256];

pub(super) fn histogram(values: &[u8]) -> Histogram {
    let mut counts = [0; 256];
    values.iter().for_each(|&value| counts[usize::from(value)] += 1);
    counts
}

pub(super) struct Masks {
    pub store: Store,
    /// Whether 255 stands for class 1.
    is_binary: bool,
    /// The pixels of each class, up to the last that has any.
    pub class_sizes: Vec<u64>,
}

pub(super) enum Store {
    /// The height and width of each, and all of them.
    Values([usize; 2], Vec<u8>),
    Files(Vec<PathBuf>),
}

impl Masks {
    pub fn new(store: Store, counts: &Histogram, is_binary: bool) -> Self {
        let mut class_sizes = counts[..IGNORED.into()].to_vec();
        class_sizes[1] += if is_binary { counts[usize::from(IGNORED)] } else { 0 };
        class_sizes.truncate(class_sizes.iter().rposition(|&size| size > 0).map_or(0, |last| last + 1));
        Self { store, is_binary, class_sizes }
    }

    pub fn get(&self, index: usize) -> Result<Picture> {
        let mut mask = match &self.store {
            &Store::Values([height, width], ref all) => {
                Picture { shape: [1, height, width], pixels: all[index * height * width..][..height * width].into() }
            }
            Store::Files(paths) => read_mask(&paths[index])?,
        };
        if self.is_binary {
            mask.pixels.iter_mut().for_each(|value| *value = (*value).min(1));
        }
        Ok(mask)
    }
}

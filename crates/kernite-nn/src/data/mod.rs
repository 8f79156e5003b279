//! Examples to learn from: arrays in memory, or pictures that are decoded as they are needed.

mod folder;
mod idx;
mod loader;
pub(crate) mod picture;
mod preprocess;
mod resample;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

pub use folder::find_pictures;
pub(crate) use loader::{Loader, in_parallel};
pub(crate) use picture::Formats;
pub(crate) use preprocess::Crop;
pub use preprocess::Preprocess;
pub use resample::Interpolation;

use crate::error::{Result, ensure};
use crate::random::Random;
use crate::weights::transposed;
use crate::{Loss, Shape, room};

/// Inputs, with a label or a target for each. Clones share their memory.
#[derive(Clone)]
pub struct Examples {
    pub(crate) inputs: Inputs,
    pub(crate) labels: Option<Arc<Vec<i32>>>,
    targets: Option<Arc<Vec<f32>>>,
}

/// Arrays are channels-last.
#[derive(Clone)]
pub(crate) enum Inputs {
    Pixels(Shape, Arc<Vec<u8>>),
    Values(Shape, Arc<Vec<f32>>),
    Files(Arc<Vec<PathBuf>>),
}

impl Examples {
    /// Pictures of one shape, as `[example, channel, row, column]`. The model's [`Preprocess`] applies to them.
    pub fn from_pixels(shape: Shape, pixels: &[u8]) -> Result<Self> {
        Ok(Self::of(Inputs::Pixels(shape, channels_last(shape, pixels)?.into())))
    }

    /// Inputs of the model's own shape, as `[example, channel, row, column]`. It takes them as they are.
    pub fn from_values(shape: Shape, values: &[f32]) -> Result<Self> {
        Ok(Self::of(Inputs::Values(shape, channels_last(shape, values)?.into())))
    }

    /// Picture files, which are decoded at each use.
    pub fn from_files(paths: Vec<PathBuf>) -> Self {
        Self::of(Inputs::Files(paths.into()))
    }

    /// Gives each example the index of its class, for [`Loss::CrossEntropy`].
    pub fn with_labels(self, labels: &[usize]) -> Result<Self> {
        ensure!(Data: labels.len() == self.len(), "there are {} labels for {} examples", labels.len(), self.len());
        let labels: Vec<_> = labels.iter().map(|&label| label.try_into().unwrap_or(i32::MAX)).collect();
        Ok(Self { labels: Some(labels.into()), ..self })
    }

    /// A random order in which each class is spread evenly, so that no batch pulls the model towards a few.
    pub(crate) fn shuffled(&self, random: &mut Random) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.len()).collect();
        random.shuffle(&mut order);
        let Some(labels) = &self.labels else { return order };
        order.sort_by_key(|&example| labels[example]);
        let mut placed = Vec::with_capacity(order.len());
        for class in order.chunk_by(|&a, &b| labels[a] == labels[b]) {
            let place = |(rank, &example)| ((rank as f64 + random.between(0.0, 1.0)) / class.len() as f64, example);
            placed.extend(class.iter().enumerate().map(place));
        }
        placed.sort_by(|a, b| a.0.total_cmp(&b.0));
        placed.into_iter().map(|(_, example)| example).collect()
    }

    /// Gives each example an output to aim for, in row-major order, for [`Loss::SquaredError`].
    ///
    /// For a picture file, a target with rows and columns lies over the central crop, as a mask does. If its sides are
    /// whole multiples or fractions of the input's, it is cropped and flipped with the picture, to the nearest value.
    /// With other targets, such as coordinates, pictures stay still unless [`augment`](crate::Settings::augment) is
    /// set.
    #[must_use]
    pub fn with_targets(self, targets: Vec<f32>) -> Self {
        Self { targets: Some(targets.into()), ..self }
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        match &self.inputs {
            Inputs::Pixels(shape, pixels) => pixels.len() / len(*shape),
            Inputs::Values(shape, values) => values.len() / len(*shape),
            Inputs::Files(paths) => paths.len(),
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of each, unless they are files.
    pub fn shape(&self) -> Option<Shape> {
        match self.inputs {
            Inputs::Pixels(shape, _) | Inputs::Values(shape, _) => Some(shape),
            Inputs::Files(_) => None,
        }
    }

    fn of(inputs: Inputs) -> Self {
        Self { inputs, labels: None, targets: None }
    }

    /// Refuses examples that cannot become inputs of this shape.
    pub(crate) fn check_inputs(&self, input: Shape) -> Result<()> {
        let count = self.len();
        ensure!(Data: (1..1 << 30).contains(&count), "there are {count} examples; expected 1 to 2^30");
        match self.inputs {
            Inputs::Values(shape, _) => {
                ensure!(Data: shape == input, "the examples are {shape:?}, but the model takes {input:?}")
            }
            Inputs::Pixels(shape, _) if shape == input => {}
            _ => self.shape().into_iter().chain([input]).try_for_each(picture::check_channels)?,
        }
        Ok(())
    }

    pub(crate) fn has_targets(&self) -> bool {
        self.targets.is_some()
    }

    /// Refuses targets of another shape.
    pub(crate) fn check_targets(&self, shape: Shape) -> Result<()> {
        let (count, Some(values)) = (self.len(), self.targets.as_ref().map(|all| all.len())) else { return Ok(()) };
        ensure!(
            Data: values == count * len(shape),
            "there are {values} target values; expected {shape:?} for each of {count} examples"
        );
        Ok(())
    }

    /// The targets of these examples, channels-last.
    pub(crate) fn targets(&self, examples: Range<usize>, shape: Shape) -> Result<Vec<f32>> {
        let all = self.targets.as_deref().map_or(&[][..], Vec::as_slice);
        channels_last(shape, &all[examples.start * len(shape)..examples.end * len(shape)])
    }

    /// One example as a channels-last picture of the model's input shape. Only one from a file takes the `crop`.
    pub(crate) fn pixels(&self, index: usize, shape: Shape, preprocess: &Preprocess, crop: Crop) -> Result<Vec<u8>> {
        match &self.inputs {
            Inputs::Pixels(own, pixels) if *own == shape => Ok(row(pixels, shape, index).into()),
            Inputs::Pixels(own, pixels) => {
                let picture = picture::Picture { shape: *own, pixels: row(pixels, *own, index).into() };
                Ok(preprocess.fit(&picture, shape, Crop::Central))
            }
            Inputs::Files(paths) => Ok(preprocess.fit(&picture::read(&paths[index], Formats::All)?, shape, crop)),
            Inputs::Values(_, values) => Ok(preprocess.restore(row(values, shape, index))),
        }
    }

    /// One example as the model's channels-last input.
    pub(crate) fn input(&self, index: usize, shape: Shape, preprocess: &Preprocess) -> Result<Vec<f32>> {
        match &self.inputs {
            Inputs::Values(_, values) => Ok(row(values, shape, index).into()),
            _ => Ok(preprocess.normalised(&self.pixels(index, shape, preprocess, Crop::Central)?)),
        }
    }

    /// The file's name with that of its folder, or the example's number.
    pub(crate) fn name(&self, index: usize) -> String {
        let Inputs::Files(paths) = &self.inputs else { return format!("example {index}") };
        let path = &paths[index];
        path.ancestors().nth(2).and_then(|above| path.strip_prefix(above).ok()).unwrap_or(path).display().to_string()
    }

    fn hash(&self, hash: &mut Xxh3) {
        match &self.inputs {
            Inputs::Pixels(_, pixels) => hash.update(pixels),
            Inputs::Values(_, values) => hash.update(bytemuck::cast_slice(values)),
            Inputs::Files(paths) => paths.iter().for_each(|path| {
                hash.update(path.file_name().unwrap_or_default().as_encoded_bytes());
                hash.update(&path.metadata().map_or(0, |file| file.len()).to_le_bytes());
            }),
        }
        self.labels.iter().flat_map(|labels| labels.iter()).for_each(|label| hash.update(&label.to_le_bytes()));
    }
}

impl fmt::Debug for Examples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Examples({})", self.len())
    }
}

/// The values in one example.
pub(crate) fn len(shape: Shape) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

fn row<T>(all: &[T], shape: Shape, index: usize) -> &[T] {
    &all[index * len(shape)..][..len(shape)]
}

pub(crate) fn channels_last<T: Copy>(shape: Shape, values: &[T]) -> Result<Vec<T>> {
    ensure!(Data: len(shape) > 0 && values.len().is_multiple_of(len(shape)), "{} values are not a whole number of {shape:?}", values.len());
    room::require(size_of_val(values), "a copy of the examples")?;
    Ok(transposed(values, shape[0], len(shape) / shape[0]).into())
}

/// Examples to train on, others held out to test on, and the names of their classes.
#[derive(Clone, Debug)]
pub struct Dataset {
    train: Examples,
    test: Examples,
    classes: Vec<String>,
}

impl Dataset {
    /// Your own examples.
    pub fn new(train: Examples, test: Examples, classes: Vec<String>) -> Self {
        Self { train, test, classes }
    }

    /// 3,400 training and 1,000 test pictures of [Fashion-MNIST](https://github.com/zalandoresearch/fashion-mnist),
    /// copyright 2017 Zalando SE, under the MIT licence.
    pub fn sample() -> Result<Self> {
        idx::sample()
    }

    /// Reads a folder of MNIST-style IDX files, or of pictures with a subfolder for each class.
    ///
    /// For [`Loss::SquaredError`] the pictures need no subfolders. Without `train` and `val` or `test` folders, `seed`
    /// picks a fifth of each class to test on. Each picture is decoded once here; `warn` hears of those left out.
    pub fn open(folder: impl AsRef<Path>, loss: Loss, seed: u64, warn: &mut dyn FnMut(String)) -> Result<Self> {
        Self::read(folder.as_ref(), loss, seed, Formats::All, warn)
    }

    pub(crate) fn read(
        folder: &Path,
        loss: Loss,
        seed: u64,
        formats: Formats,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self> {
        let entries = folder::entries(folder)?;
        match idx::open(folder, &entries)? {
            Some(data) => Ok(data),
            None => folder::open(folder, &entries, loss == Loss::CrossEntropy, seed, formats, warn),
        }
    }

    /// The examples to train on.
    pub fn train(&self) -> &Examples {
        &self.train
    }

    /// The examples to test on.
    pub fn test(&self) -> &Examples {
        &self.test
    }

    /// The name of each label.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Tells whether a resumed run has the data that it began with, wherever that now lies.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        [&self.train, &self.test].into_iter().for_each(|examples| examples.hash(&mut hash));
        format!("{:016x}", hash.digest())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shuffle_has_each_example_once_and_spreads_each_class_evenly() -> Result<()> {
        let labels = Vec::from_iter((0..400).map(|example| usize::from(example >= 300)));
        let examples = Examples::from_values([1, 1, 1], &[0.0; 400])?.with_labels(&labels)?;
        let [mut order, other] = [0, 1].map(|seed| examples.shuffled(&mut Random::new(seed, "order")));
        assert_ne!(order, other);
        for batch in order.chunks(40) {
            assert_eq!(batch.iter().filter(|&&example| labels[example] == 1).count(), 10);
        }
        order.sort_unstable();
        assert!(order.into_iter().eq(0..400));
        Ok(())
    }
}
